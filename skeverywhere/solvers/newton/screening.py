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
from skeverywhere.solvers.newton.augmented_lagrangian import Ending, Observer, minimize
from skeverywhere.solvers.newton.envelopes import Pull, dot
from skeverywhere.solvers.newton.program import Part, Program
from skeverywhere.solvers.newton.schedule import Start
from skeverywhere.solvers.newton.systems import DirectSystem, System, flatten, unflatten

FEWEST_ROWS = 30_000
ROWS_PER_PARAMETER = 100  # In a subsample.
NEAR_SHARES = (0.04, 0.01, 0.005, 0.005, 0.005, 0.005)  # Of the rows, in each round.
MAX_STEPS = 80
UNFINISHED = (Ending.STALLED, Ending.OUT_OF_STEPS)


class Taylor(NamedTuple):
    """A quadratic, from its expansion at `origin`."""

    origin: Tensor
    value: float
    gradient: Tensor
    hessian: Tensor

    def expand(self, theta: Tensor) -> tuple[float, Tensor]:
        step = theta - self.origin
        gradient = self.gradient + self.times(step)
        return self.value + dot(self.gradient + gradient, step) / 2, gradient

    def times(self, direction: Tensor) -> Tensor:
        return unflatten(self.hessian @ flatten(direction), direction.shape[1])

    def dense(self, n_outputs: int) -> Tensor:
        return self.hessian


def head_start(program: Program, system: System, start: Start, tol: float) -> Start:
    """Return a better start where that is cheaper than steps on all rows."""
    n_rows = max(design.n_rows for design in program.designs)
    enough = max(FEWEST_ROWS, 4 * ROWS_PER_PARAMETER * start.theta.numel())
    if n_rows < enough or program.group.size > 1 or not isinstance(system, DirectSystem):
        return start
    constrained = any(part.envelope.gamma for part in program.parts)
    quadratic = all(part.envelope.loss.quadratic for part in program.parts)
    if all(known is None for known in start.multipliers) and (constrained or not quadratic):
        start = _solve_subsample(program, start, n_rows)
    # A cost with kinks has no quadratic model.
    smooth = all(part.envelope.cost or part.tolerance is not None for part in program.parts)
    return (
        _solve_near_rows(program, system, start, tol, quadratic)
        if constrained and smooth
        else start
    )


def _restricted(program: Program, indices: Sequence[Tensor | None]) -> Program:
    """Return the parts that have an index, on those rows."""
    parts, designs = [], []
    for part, index in zip(program.parts, indices, strict=True):
        if index is None:
            continue
        envelope, tolerance = part.envelope, part.tolerance
        rows = {name: getattr(envelope, name)[index] for name in ("target", "weight")}
        if tolerance is not None and len(tolerance) > 1:
            tolerance, rows["threshold"] = tolerance[index], envelope.threshold[index]
        parts.append(
            Part(part.key, replace(envelope, **rows), len(designs), tolerance, part.natural_loss)
        )
        designs.append(program.designs[part.source].subset(index))
    return replace(program, parts=parts, designs=designs)


def _solve_subsample(program: Program, start: Start, n_rows: int) -> Start:
    size = max(n_rows // 40, ROWS_PER_PARAMETER * start.theta.numel())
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
    close_enough = _stop_at(2e-4)  # Far below the sampling error.
    outcome = minimize(sample, system, start, 0.0, MAX_STEPS // 2, close_enough)
    return start if outcome.ending in UNFINISHED else start._replace(theta=outcome.theta)


def _stop_at(relative_gap: float) -> Observer:
    return lambda record, theta: record["gap"] < relative_gap * record["objective"]


def _solve_near_rows(
    program: Program, system: DirectSystem, start: Start, tol: float, quadratic: bool
) -> Start:
    best, moved, n_outputs = start, math.inf, start.theta.shape[1]
    for round_number, share in enumerate(NEAR_SHARES):
        outputs = program.outputs(start.theta)
        splits = [
            _split(part, outputs[part.source], known, share, start.theta.numel())
            for part, known in zip(program.parts, start.multipliers, strict=True)
        ]
        start = start._replace(outputs=outputs)
        n_crossed = sum(split.n_crossed for split in splits)
        if round_number and not n_crossed and (quadratic or moved < tol / 10):
            return start
        if any(
            split.near is not None
            and len(split.near) > FEWEST_ROWS + 3 * share * len(outputs[part.source])
            for part, split in zip(program.parts, splits, strict=True)
        ):
            return best  # Rows tie at their bound, and none is settled.

        iterate = program.at(start.theta, [split.frozen for split in splits], outputs)
        hessian = system.smooth_part(iterate)
        model = Taylor(start.theta, iterate.progress.primal, iterate.gradient(), hessian)
        del iterate, outputs
        near = _restricted(program, [split.near for split in splits])
        parts = [part._replace(envelope=replace(part.envelope, cost=0.0)) for part in near.parts]
        near = replace(near, parts=parts, penalty=model)
        known = [
            None if multipliers is None else multipliers[split.near]
            for multipliers, split in zip(start.multipliers, splits, strict=True)
            if split.near is not None
        ]
        guess = Start(start.theta, known, sharpness=min(1 / share, 10 ** (1 + round_number)))
        # The first quadratic model of a curved loss is too rough to be worth solving exactly.
        watch = None if quadratic or round_number else _stop_at(1e-6)
        outcome = minimize(near, DirectSystem(near, n_outputs), guess, tol / 2, MAX_STEPS, watch)
        step = outcome.theta - start.theta
        previous, moved = moved, dot(model.times(step), step) / (model.value or 1.0)
        if outcome.ending in UNFINISHED or moved > max(previous, 1e-4):
            return best
        solved = iter(outcome.resume.multipliers)
        start = outcome.resume._replace(multipliers=[split.joined(solved) for split in splits])
    return start


class Split(NamedTuple):
    """One part's rows: the indices of those near their bound, and the multipliers of the rest."""

    near: Tensor | None
    frozen: Pull | None
    n_crossed: int  # Rows whose multiplier is wrong for the side that they are on.

    def joined(self, solved: Iterator[Tensor | None]) -> Tensor | None:
        if self.near is None or self.frozen is None or (multipliers := next(solved)) is None:
            return None
        return self.frozen.multipliers.index_copy_(0, self.near, multipliers)


def _split(part: Part, z: Tensor, known: Tensor | None, share: float, n_parameters: int) -> Split:
    envelope = part.envelope
    if part.tolerance is None:
        return Split(None, None, 0)
    excess = envelope.loss.error(z, envelope.target).unsqueeze(1) - part.tolerance
    n_crossed, violated = 0, excess > 0
    if known is not None:
        total = row_sum(known)
        wrong = torch.where(violated, total == 0, total >= envelope.gamma)
        n_crossed = int(wrong.count_nonzero())
    hard = math.isinf(envelope.gamma)
    distance = (excess.neg_() if hard else excess.abs_()).ravel()
    probe = distance[:: max(len(distance) // 20_000, 1)]
    wanted = max(share, (20 * n_parameters + 1000) / len(distance))
    cutoff = probe.kthvalue(min(math.ceil(wanted * len(probe)), len(probe))).values
    near = (distance <= cutoff.clamp(max=FAR)).nonzero().ravel()
    if not len(near):
        near = near.new_zeros(1)
    settled = violated.to(z.dtype).mul_(0.0 if hard else envelope.gamma).index_fill_(0, near, 0.0)
    settled = envelope.spread_over_pieces(z, settled)
    return Split(near, Pull(settled, 0.0, settled), n_crossed)
