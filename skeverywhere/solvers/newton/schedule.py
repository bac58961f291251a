"""The outer iteration: new multipliers, a new stiffness, and the margin to aim for.

A greater stiffness makes the multipliers converge sooner and the subproblems harder, so it rises
while they are easy and falls when Newton's method crawls along a curved constraint.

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

import os
E=lambda k,v: float(os.environ.get(k,v))
FIRST_MULTIPLIER = E("FM",10.0)  # A guess at the size of multipliers, where gamma allows it.
GREATEST_SHARPNESS = E("GS",1e8)
LARGEST_MARGIN = 1e-7  # Relative to the threshold.
NOISE_FACTOR = 4.0  # Rounding errors in a prediction stay below this many typical ones.
G1,G2,G3,S0=E("G1",10),E("G2",4),E("G3",2),E("S0",0.5)


class Hinge:
    """The stiffness of one constrained part, and the threshold that it aims at."""

    def __init__(self, part: Part, program: Program, loss: Tensor, sharpness: float) -> None:
        self.part, self._group, envelope = part, program.group, part.envelope
        size = envelope.threshold.abs().masked_fill(envelope.threshold >= FAR, 0.0)
        self._mean_threshold = self._mean(size)
        # A threshold of zero has no scale of its own.
        self._size = size if self._mean_threshold else size + part.natural_loss
        self._noise, self._safe, self._aim = 0.0, envelope.threshold, envelope.threshold
        self._margin = 0.0
        self._force = min(envelope.gamma, FIRST_MULTIPLIER * program.space.unit / part.natural_loss)
        # Differences of outputs are zero at a constant model, which says nothing of their size.
        mean_loss = self._mean(loss.abs())
        if mean_loss < 1e-6 * part.natural_loss and not envelope.cost:
            mean_loss = max(mean_loss, 0.1 * part.natural_loss * (not self._mean_threshold or not mean_loss))
        self.scale = max(self._mean_threshold, mean_loss) or part.natural_loss
        self.stiffness = S0*sharpness * self._force / self.scale
        self.at_limit = False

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
        return self._mean(total.masked_fill(total >= self.part.envelope.gamma, 0.0).mul_(self._size))

    def aim(self, margin: float) -> None:
        if self.part.tolerance is not None:
            beyond_noise = 2 * self._safe - self.part.envelope.threshold
            self._aim = beyond_noise.minimum(self._safe.add(self._size, alpha=-margin))

    def stiffen(self, point: Point, multipliers: Tensor, growth: float) -> None:
        """Multiply the stiffness by `growth`, up to where rounding would swamp the multipliers."""
        floor = self._mean_threshold or 1e-6 * self.part.natural_loss
        if self.part.tolerance is not None and not self._mean_threshold:
            floor = 0.1 * self.part.natural_loss
        scale = max(floor, self._mean(point.loss.abs()))
        largest = max(self._force, self._group.largest(multipliers.max().item()))
        limit = GREATEST_SHARPNESS * largest / scale
        self.stiffness = min(self.stiffness * growth * max(self.scale / scale, 1.0), limit)
        self.scale, self.at_limit = min(scale, self.scale), self.stiffness == limit

    def pull(self, multipliers: Tensor) -> Pull:
        return Pull(multipliers, self.stiffness, multipliers.add(self._aim, alpha=-self.stiffness))

    def overshoot(self, point: Point) -> float:
        """Return by how much a row whose multiplier could still grow exceeds its safe loss."""
        if self.part.tolerance is None or point.multipliers is None:
            return 0.0
        saturated = row_sum(point.multipliers) >= self.part.envelope.gamma * (1 - 1e-12)
        excess = (point.loss - self._safe).masked_fill_(saturated, 0.0).max().item()
        return self._group.largest(max(excess, 0.0)) / (self._mean_threshold or self.scale)


class Schedule:
    """Turns an iterate's effective multipliers into the next subproblem."""

    def __init__(self, program: Program, tol: float) -> None:
        self._program, self._tol = program, tol
        self._hinges: dict[int, Hinge] = {}
        self.n_updates = self.n_at_limit = 0

    def noise(self, theta: Tensor) -> float:
        """Return a generous size for the rounding errors in the outputs."""
        space = self._program.space
        return NOISE_FACTOR * (space.basis.rounding(theta) + 2e-16 * space.spread)

    def first(self, theta: Tensor, multipliers: Sequence[Tensor | None], sharpness: float) -> Iterate:
        """Return the first iterate, from one multiplier per row or one per piece."""
        program, outputs = self._program, self._program.outputs(theta)
        pulls: list[Pull | None] = [None] * len(program.parts)
        for position, (part, start) in enumerate(zip(program.parts, multipliers, strict=True)):
            envelope, z = part.envelope, outputs[part.source]
            if envelope.gamma:
                start = torch.zeros_like(envelope.weight) if start is None else start
                if start.shape[1] == 1:
                    start = envelope.spread_over_pieces(z, start.clamp(max=envelope.gamma))
                loss = envelope.loss.value(z, envelope.target).unsqueeze(1)
                self._hinges[position] = hinge = Hinge(part, program, loss, sharpness)
                pulls[position] = hinge.pull(start)
        return program.at(theta, pulls, outputs)

    def next(self, iterate: Iterate, n_steps: int) -> Iterate:
        """Set λ ← μ, after a subproblem that took `n_steps`."""
        growth = G1 if n_steps <= 1 else G2 if n_steps <= 4 else G3
        noise, price, pulls = self.noise(iterate.theta), 0.0, iterate.pulls
        effective = {i: iterate.points[i].multipliers for i in self._hinges}
        for position, hinge in self._hinges.items():
            hinge.allow_for(noise)
            price += hinge.price(effective[position])
        budget = 0.25 * self._tol * iterate.progress.primal
        margin = min(budget / price if price else self._tol, LARGEST_MARGIN)
        for position, hinge in self._hinges.items():
            hinge.aim(margin)
            hinge.stiffen(iterate.points[position], effective[position], growth)
            pulls[position] = hinge.pull(effective[position])
        self.n_updates += 1
        self.n_at_limit += all(hinge.at_limit for hinge in self._hinges.values())
        return self._program.at(iterate.theta, pulls, iterate.outputs)

    def soften(self, iterate: Iterate) -> Iterate:
        """Lower the stiffness, and keep λ."""
        pulls = iterate.pulls
        for position, hinge in self._hinges.items():
            hinge.stiffness /= E("SOFT",10)
            pulls[position] = hinge.pull(pulls[position].multipliers)
        return self._program.at(iterate.theta, pulls, iterate.outputs)

    def overshoot(self, iterate: Iterate, *, hard_only: bool = False) -> float:
        """Return the largest relative excess of a row that is not at its cap. Zero is settled."""
        worst = 0.0
        for position, hinge in self._hinges.items():
            if math.isinf(hinge.part.envelope.gamma) or not hard_only:
                hinge.allow_for(self.noise(iterate.theta))
                worst = max(worst, hinge.overshoot(iterate.points[position]))
        return worst
