"""A head start on many rows, from problems that hold few of them.

A subsample puts θ near the solution. From there most rows are settled: far inside their bound or
far outside it, with a multiplier of 0 or gamma. Their part of the objective is smooth, so a
quadratic stands in for them while the rows near their bounds are solved exactly. Nothing here is
trusted: the result is only a start for the solve on all rows, which proves its own bound.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR, row_sum
from skeverywhere._solvers.newton.augmented_lagrangian import Ending, Observer, minimize
from skeverywhere._solvers.newton.design import Design
from skeverywhere._solvers.newton.envelopes import DualState, dot
from skeverywhere._solvers.newton.program import Part, Program
from skeverywhere._solvers.newton.schedule import Start
from skeverywhere._solvers.newton.systems import DirectSystem, System

UNFINISHED = (Ending.STALLED, Ending.OUT_OF_STEPS)


def head_start(program: Program, system: System, start: Start, tol: float) -> Start:
    """Return a better start where that is cheaper than steps on all rows."""
    n_rows = max(design.n_rows for design in program.designs)
    settings, n_parameters = program.settings, start.theta.numel()
    enough = max(settings.fewest_screened_rows, 4 * settings.rows_per_parameter * n_parameters)
    if n_rows < enough or program.group.size > 1 or not isinstance(system, DirectSystem):
        return start
    constrained = any(part.envelope.gamma for part in program.parts)
    quadratic = all(part.envelope.loss.quadratic for part in program.parts)
    if all(known is None for known in start.multipliers) and (constrained or not quadratic):
        start = _solve_subsample(program, start, n_rows)
    # A cost with kinks has no quadratic model.
    smooth = all(part.envelope.cost or part.tolerance is not None for part in program.parts)
    if constrained and smooth:
        return _solve_near_rows(program, system, start, tol, quadratic)
    return start


def _restricted(program: Program, indices: Sequence[Tensor | None]) -> Program:
    """Return the parts that have an index, on those rows."""
    parts: list[Part] = []
    designs: list[Design] = []
    origins: list[Tensor | None] = []
    for part, index in zip(program.parts, indices, strict=True):
        if index is None:
            continue
        envelope, tolerance = part.envelope, part.tolerance
        rows = {name: getattr(envelope, name)[index] for name in ("target", "weight")}
        if tolerance is not None and len(tolerance) > 1:
            tolerance, rows["threshold"] = tolerance[index], envelope.threshold[index]
        parts.append(part.changed(**rows)._replace(source=len(designs), tolerance=tolerance))
        designs.append(program.designs[part.source].subset(index))
        origin = program.origins[part.source]
        origins.append(None if origin is None else origin[index])
    return replace(program, parts=parts, designs=designs, origins=origins, stated=())


def _solve_subsample(program: Program, start: Start, n_rows: int) -> Start:
    settings, n_parameters = program.settings, start.theta.numel()
    size = max(int(settings.subsample_share * n_rows), settings.rows_per_parameter * n_parameters)
    generator = torch.Generator().manual_seed(0)
    indices = []
    for part in program.parts:
        count = len(part.envelope.weight)
        index = torch.randint(count, (size,), generator=generator).sort().values
        indices.append((index if count > size else torch.arange(count)).to(start.theta.device))
    sample = _restricted(program, indices)
    for small, whole in zip(sample.parts, program.parts, strict=True):
        small.envelope.weight.mul_(whole.envelope.weight.sum() / small.envelope.weight.sum())
    system = DirectSystem(sample, start.theta.shape[1])
    close_enough = _stop_at(settings.subsample_gap)
    outcome = minimize(sample, system, start, 0.0, settings.max_screening_steps // 2, close_enough)
    return start if outcome.ending in UNFINISHED else start._replace(theta=outcome.theta)


def _stop_at(relative_gap: float) -> Observer:
    return lambda record, theta: record["gap"] < relative_gap * record["objective"]


def _solve_near_rows(
    program: Program, system: DirectSystem, start: Start, tol: float, quadratic: bool
) -> Start:
    settings = program.settings
    fallback, share, moved = start, settings.first_near_share, math.inf
    for n_rounds in range(settings.max_screening_rounds):
        outputs = program.outputs(start.theta)
        sides = [
            _Sides(part, outputs[part.source], known)
            for part, known in zip(program.parts, start.multipliers, strict=True)
        ]
        if n_rounds:
            crossed = max(side.crossed for side in sides)
            if not crossed and (quadratic or moved < tol / 10):
                return start._replace(outputs=outputs)
            # The next step will be shorter, unless many settled rows were on the wrong side.
            share = max(share / 4, 20 * crossed)
        splits = [side.split(share, start.theta.numel()) for side in sides]
        del sides
        if any(split.is_crowded(settings.fewest_screened_rows) for split in splits):
            return fallback
        model = system.taylor(program.at(start.theta, [s.frozen for s in splits], outputs))
        del outputs

        near = _restricted(program, [split.near for split in splits])
        near = replace(near, parts=[part.changed(cost=0.0) for part in near.parts], penalty=model)
        known = [
            None if multipliers is None else multipliers[split.near]
            for multipliers, split in zip(start.multipliers, splits, strict=True)
            if split.near is not None
        ]
        guess = Start(start.theta, known, relative_rho=1000 if moved < 1e-6 else 1 / share)
        # The first quadratic model of a curved loss is too rough to be worth solving exactly.
        watch = None if quadratic or n_rounds else _stop_at(1e-6)
        near_system = DirectSystem(near, start.theta.shape[1])
        outcome = minimize(near, near_system, guess, tol / 2, settings.max_screening_steps, watch)
        if outcome.ending in UNFINISHED:
            return fallback
        step, solved = outcome.theta - start.theta, iter(outcome.resume.multipliers)
        moved = dot(model.times(step), step) / (model.value or 1.0)
        start = outcome.resume._replace(multipliers=[split.joined(solved) for split in splits])
    return fallback


class _Split(NamedTuple):
    """One part's rows: the indices of those near their bound, and the multipliers of the rest."""

    near: Tensor | None = None
    frozen: DualState | None = None

    def is_crowded(self, fewest_rows: int) -> bool:
        """Say whether so many rows are near that there is nothing to gain."""
        if self.near is None or self.frozen is None:
            return False
        return len(self.near) > max(len(self.frozen.multipliers), fewest_rows) / 2

    def joined(self, solved: Iterator[Tensor | None]) -> Tensor | None:
        if self.near is None or self.frozen is None or (multipliers := next(solved)) is None:
            return None
        return self.frozen.multipliers.index_copy_(0, self.near, multipliers)


class _Sides:
    """How far each of a part's rows is from its bound."""

    def __init__(self, part: Part, z: Tensor, known: Tensor | None) -> None:
        self._envelope, self._z, self._excess = part.envelope, z, None
        self.crossed = 0.0  # The share of rows whose multiplier belongs to the other side.
        if part.tolerance is not None:
            errors = part.envelope.loss.error(z, part.envelope.target)
            self._excess = errors[:, None] - part.tolerance
        if self._excess is not None and known is not None:
            total = row_sum(known)
            wrong = torch.where(self._excess > 0, total == 0, total >= part.envelope.gamma)
            self.crossed = wrong.count_nonzero().item() / len(z)

    def split(self, share: float, n_parameters: int) -> _Split:
        envelope, excess, n_rows = self._envelope, self._excess, len(self._z)
        if excess is None:
            return _Split()
        hard = math.isinf(envelope.gamma)
        settled = (excess > 0).to(excess.dtype).mul_(0.0 if hard else envelope.gamma)
        distance = (excess.neg_() if hard else excess.abs_()).ravel()
        probe = distance[:: max(n_rows // 20_000, 1)]
        share = min(max(share, (20 * n_parameters + 500) / n_rows), 1.0)
        cutoff = probe.kthvalue(math.ceil(share * len(probe))).values.clamp(max=FAR)
        near = (distance <= cutoff.maximum(distance.min())).nonzero().ravel()
        settled = envelope.spread_over_pieces(self._z, settled.index_fill_(0, near, 0.0))
        return _Split(near, DualState(settled, 0.0, settled))
