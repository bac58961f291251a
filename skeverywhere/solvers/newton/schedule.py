"""The outer iteration: new multipliers, a greater stiffness, and the margin to aim for.

Iterates approach a constraint from outside. To end strictly inside it, the solver aims at a
threshold that is lower by a margin, which is small enough to cost a fraction of the wanted gap.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR, row_sum
from skeverywhere.solvers.newton.envelopes import Point, Pull, dot
from skeverywhere.solvers.newton.program import Iterate, Part, Program

FIRST_MULTIPLIER = 10.0  # A guess at the size of multipliers, where gamma allows it.
GREATEST_SHARPNESS = 1e7
LARGEST_MARGIN = 1e-7  # Relative to the threshold.
NOISE_FACTOR = 4.0  # Rounding errors in a prediction stay below this many typical ones.


class Hinge:
    """What the schedule keeps for one constrained part."""

    def __init__(self, part: Part, program: Program) -> None:
        self.part, self._group, space = part, program.group, program.space
        envelope = part.envelope
        self._first_multiplier = FIRST_MULTIPLIER * space.unit / part.natural_loss
        size = envelope.threshold.abs().masked_fill(envelope.threshold >= FAR, 0.0)
        self._mean_threshold = self._mean(size)
        # A threshold of zero has no scale of its own.
        self._size = size if self._mean_threshold else size + part.natural_loss
        self._least_scale = self._mean_threshold or 1e-3 * part.natural_loss
        self._noise, self._safe = 0.0, envelope.threshold

    def _mean(self, column: Tensor) -> float:
        weight = self.part.envelope.weight
        return self._group.total(dot(weight, column.expand_as(weight)))

    def allow_for(self, noise: float) -> None:
        """Set the loss below which a row complies, whatever the rounding in `predict`."""
        tolerance, loss = self.part.tolerance, self.part.envelope.loss
        if tolerance is None or self._noise / 4 <= noise <= self._noise:
            return
        self._noise = 2 * noise
        room = torch.where(tolerance > 0, tolerance / 4, math.inf)
        shift = (1e-15 * tolerance.abs() + self._noise + loss.resolution).minimum(room)
        self._safe = loss.threshold(tolerance - shift).nan_to_num(nan=FAR).clamp(max=FAR)

    def price(self, multipliers: Tensor) -> float:
        """Return the rise of the objective per unit of relative margin."""
        if self.part.tolerance is None:
            return 0.0
        total = row_sum(multipliers)
        return self._mean(
            total.masked_fill(total >= self.part.envelope.gamma, 0.0).mul_(self._size)
        )

    def pull(self, loss: Tensor, multipliers: Tensor, sharpness: float, margin: float) -> Pull:
        """Return a pull under which μ spans its range as ℓ moves by 1/sharpness of its scale."""
        envelope = self.part.envelope
        typical = envelope.gamma
        if typical > self._first_multiplier:
            largest = self._group.largest(multipliers.max().item())
            typical = min(typical, max(self._first_multiplier, largest))
        scale = self._mean(loss.abs())
        if self.part.tolerance is None:
            aim, scale = envelope.threshold, max(scale, 1e-9 * self.part.natural_loss)
        else:
            aim = torch.minimum(
                2 * self._safe - envelope.threshold, self._safe.add(self._size, alpha=-margin)
            )
            scale = max(scale, self._least_scale)
        stiffness = sharpness * typical / scale
        return Pull(multipliers, stiffness, multipliers.add(aim, alpha=-stiffness))

    def overshoot(self, point: Point) -> float:
        """Return by how much a row whose multiplier could still grow exceeds its safe loss."""
        if self.part.tolerance is None or point.multipliers is None:
            return 0.0
        saturated = row_sum(point.multipliers) >= self.part.envelope.gamma * (1 - 1e-12)
        excess = (point.loss - self._safe).masked_fill_(saturated, 0.0).max().item()
        return self._group.largest(max(excess, 0.0)) / self._least_scale


class Schedule:
    """Turns an iterate's effective multipliers into the next subproblem."""

    def __init__(self, program: Program, tol: float, sharpness: float) -> None:
        self._program, self._tol, self.sharpness = program, tol, sharpness
        self._hinges = [Hinge(p, program) if p.envelope.gamma else None for p in program.parts]
        self.n_updates = 0

    @property
    def constrained(self) -> bool:
        return any(self._hinges)

    def noise(self, theta: Tensor) -> float:
        """Return a generous size for the rounding errors in the outputs."""
        space = self._program.space
        return NOISE_FACTOR * (space.basis.rounding(theta) + 2e-16 * space.spread)

    def first(self, theta: Tensor, multipliers: Sequence[Tensor | None]) -> Iterate:
        """Return the first iterate, from one multiplier per row or one per piece."""
        outputs = self._program.outputs(theta)
        pulls: list[Pull | None] = []
        for part, hinge, start in zip(self._program.parts, self._hinges, multipliers, strict=True):
            if hinge is None:
                pulls.append(None)
                continue
            envelope, z = part.envelope, outputs[part.source]
            start = torch.zeros_like(envelope.weight) if start is None else start
            if start.shape[1] == 1:
                start = envelope.spread_over_pieces(z, start.clamp(max=envelope.gamma))
            loss = envelope.loss.value(z, envelope.target).unsqueeze(1)
            pulls.append(hinge.pull(loss, start, self.sharpness, 0.0))
        return self._program.at(theta, pulls, outputs)

    def next(self, iterate: Iterate, growth: float) -> Iterate:
        """Set λ ← μ and raise the stiffness."""
        self.n_updates += 1
        self.sharpness = min(self.sharpness * growth, GREATEST_SHARPNESS)
        noise, price = self.noise(iterate.theta), 0.0
        for hinge, point in zip(self._hinges, iterate.points, strict=True):
            if hinge is not None and point.multipliers is not None:
                hinge.allow_for(noise)
                price += hinge.price(point.multipliers)
        budget = 0.25 * self._tol * iterate.progress.primal
        margin = min(budget / price, LARGEST_MARGIN) if price else min(self._tol, LARGEST_MARGIN)
        pulls = [
            None
            if hinge is None or point.multipliers is None
            else hinge.pull(point.loss, point.multipliers, self.sharpness, margin)
            for hinge, point in zip(self._hinges, iterate.points, strict=True)
        ]
        return self._program.at(iterate.theta, pulls, iterate.outputs)

    def overshoot(self, iterate: Iterate, *, hard_only: bool = False) -> float:
        """Return the largest relative excess of a row that is not at its cap. Zero is settled."""
        noise, worst = self.noise(iterate.theta), 0.0
        for hinge, point in zip(self._hinges, iterate.points, strict=True):
            if hinge is not None and (math.isinf(point.envelope.gamma) or not hard_only):
                hinge.allow_for(noise)
                worst = max(worst, hinge.overshoot(point))
        return worst
