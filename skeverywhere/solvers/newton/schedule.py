"""The outer iteration: new multipliers, a new stiffness, and the margin to aim for.

A greater stiffness makes the multipliers converge sooner and the subproblems harder, so it rises
while they are easy and falls when Newton's method crawls along a curved constraint.

Iterates approach a constraint from outside. To end strictly inside it, the solver aims at a
threshold that is lower by a margin, which is small enough to cost a fraction of the wanted gap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR, row_sum
from skeverywhere.solvers.newton.envelopes import Pull, dot
from skeverywhere.solvers.newton.program import Iterate, Part, Program

FIRST_MULTIPLIER = 10.0  # A guess at the size of multipliers, where gamma allows it.
GREATEST_SHARPNESS = 1e8
LARGEST_MARGIN = 1e-7  # Relative to the threshold.
NOISE_FACTOR = 4.0  # Rounding errors in a prediction stay below this many typical ones.


class Start(NamedTuple):
    """Where a solve begins.

    At a `sharpness` of 1, μ spans its range as the loss moves by its typical size.
    """

    theta: Tensor
    multipliers: Sequence[Tensor | None]  # For each part: one per row, or one per piece.
    sharpness: float = 0.5
    margin: float = 0.0
    outputs: list[Tensor] | None = None


class Hinge:
    """The stiffness of one constrained part, and the threshold that it aims at."""

    def __init__(self, part: Part, program: Program, loss: Tensor, sharpness: float) -> None:
        self.part, self._group, envelope = part, program.group, part.envelope
        natural, threshold = part.natural_loss, envelope.threshold
        self._total_weight = self._group.total(envelope.weight.sum().item())
        self._size = threshold.abs().masked_fill_(threshold >= FAR, 0.0)
        self._least_scale = self._mean(self._size)
        if not self._least_scale:  # A threshold of zero has no scale of its own.
            self._size += natural
            self._least_scale = natural * (1e-6 if part.tolerance is None else 0.1)
        # Differences of outputs are zero at a constant model, which says nothing of their size.
        self._scale = max(self._least_scale, self._mean(loss.abs()) or 0.1 * natural)
        self._force = min(envelope.gamma, FIRST_MULTIPLIER * program.space.unit / natural)
        self.stiffness = sharpness * self._force / self._scale
        self.at_limit = False
        self._noise, self._safe = 0.0, threshold

    @property
    def sharpness(self) -> float:
        return self.stiffness * self._scale / self._force

    def _mean(self, column: Tensor) -> float:
        weight = self.part.envelope.weight
        return self._group.total(dot(weight, column.expand_as(weight))) / self._total_weight

    def allow_for(self, noise: float) -> None:
        """Set the loss below which a row complies, whatever the rounding in `predict`."""
        tolerance, loss = self.part.tolerance, self.part.envelope.loss
        if tolerance is None or self._noise / 4 <= noise <= self._noise:
            return
        self._noise = 2 * noise
        shift = 1e-15 * tolerance.abs() + (self._noise + loss.resolution)
        shift = torch.where(tolerance > 0, shift.minimum(tolerance / 4), shift)
        self._safe = loss.threshold(tolerance - shift).nan_to_num_(nan=FAR).clamp_(max=FAR)

    def price(self, multipliers: Tensor) -> float:
        """Return the rise of the objective per unit of relative margin."""
        if self.part.tolerance is None:
            return 0.0
        total = row_sum(multipliers)
        active = total.masked_fill(total >= self.part.envelope.gamma, 0.0)
        return self._mean(active.mul_(self._size)) * self._total_weight

    def stiffen(self, loss: Tensor, multipliers: Tensor, growth: float, strength: float) -> None:
        """Multiply the stiffness by `growth`, up to where it would swamp the other curvature.

        `strength` is below 1 where the objective, and with it that curvature, has all but vanished.
        """
        if self._scale > self._least_scale:  # The losses may have shrunk.
            scale = min(self._scale, max(self._least_scale, self._mean(loss.abs())))
            growth, self._scale = growth * self._scale / scale, scale
        self.stiffness *= growth
        self.at_limit = False
        if self.sharpness > GREATEST_SHARPNESS * strength:
            largest = max(strength * self._force, self._group.largest(multipliers.max().item()))
            limit = GREATEST_SHARPNESS * largest / self._scale
            self.stiffness, self.at_limit = min(self.stiffness, limit), self.stiffness >= limit

    def pull(self, multipliers: Tensor, margin: float) -> Pull:
        aim = self.part.envelope.threshold
        if margin and self.part.tolerance is not None:
            aim = self._safe.add(self._size, alpha=-margin).minimum(aim.lerp(self._safe, 2.0))
        return Pull(multipliers, self.stiffness, multipliers.add(aim, alpha=-self.stiffness))

    def overshoot(self, loss: Tensor, multipliers: Tensor) -> float:
        """Return by how much a row whose multiplier could still grow exceeds its safe loss."""
        if self.part.tolerance is None:
            return 0.0
        saturated = row_sum(multipliers) >= self.part.envelope.gamma * (1 - 1e-12)
        excess = (loss - self._safe).masked_fill_(saturated, 0.0).max().item()
        return self._group.largest(max(excess, 0.0)) / self._least_scale


class Schedule:
    """Turns an iterate's effective multipliers into the next subproblem."""

    def __init__(self, program: Program, tol: float) -> None:
        self._program, self._tol = program, tol
        self._hinges: dict[int, Hinge] = {}
        self._margin = 0.0
        self.n_updates = self.n_at_limit = 0
        self.crawl = 12  # Steps on one subproblem after which it is made softer.

    def noise(self, theta: Tensor) -> float:
        """Return a generous size for the rounding errors in the outputs."""
        space = self._program.space
        return NOISE_FACTOR * (space.basis.rounding(theta) + 2e-16 * space.spread)

    def first(self, start: Start) -> Iterate:
        program, self._margin = self._program, start.margin
        outputs = start.outputs or program.outputs(start.theta)
        pulls: list[Pull | None] = [None] * len(program.parts)
        for position, (part, known) in enumerate(
            zip(program.parts, start.multipliers, strict=True)
        ):
            envelope, z = part.envelope, outputs[part.source]
            if envelope.gamma:
                known = torch.zeros_like(envelope.weight) if known is None else known
                if known.shape[1] == 1:
                    known = envelope.spread_over_pieces(z, known.clamp(max=envelope.gamma))
                loss = envelope.loss.value(z, envelope.target).unsqueeze(1)
                self._hinges[position] = hinge = Hinge(part, program, loss, start.sharpness)
                if start.margin:
                    hinge.allow_for(self.noise(start.theta))
                pulls[position] = hinge.pull(known, start.margin)
        return program.at(start.theta, pulls, outputs)

    def next(self, iterate: Iterate, n_steps: int) -> Iterate:
        """Set λ ← μ, after a subproblem that took `n_steps`."""
        primal, complementarity, _ = iterate.progress
        states, pulls = self._states(iterate), list(iterate.pulls)
        if self._margin or complementarity < 1e-4 * primal or self.n_updates > 4:
            noise = self.noise(iterate.theta)
            price = sum(hinge.price(multipliers) for _, hinge, _, multipliers in states)
            budget = 0.25 * self._tol * primal / price if price else self._tol
            self._margin = min(max(budget, 1e-300), LARGEST_MARGIN)
            for hinge in self._hinges.values():
                hinge.allow_for(noise)
        growth = 16 if n_steps <= 1 else 6 if n_steps <= 4 else 2
        strength = min(1.0, max(1e2 * primal / self._program.space.unit, 1e-9))
        for position, hinge, loss, multipliers in states:
            hinge.stiffen(loss, multipliers, growth, strength)
            held = iterate.points[position].active_rows()
            pulls[position] = hinge.pull(multipliers, self._margin)._replace(held=held)
        self.n_updates += 1
        self.n_at_limit += all(hinge.at_limit for hinge in self._hinges.values())
        return self._program.at(iterate.theta, pulls, iterate.outputs)

    def soften(self, iterate: Iterate) -> Iterate:
        """Lower the stiffness, and keep λ."""
        pulls = list(iterate.pulls)
        self.crawl += 4  # Softening and stiffening must not undo each other for ever.
        for position, hinge in self._hinges.items():
            hinge.stiffness /= 10
            if (pull := pulls[position]) is not None:
                pulls[position] = hinge.pull(pull.multipliers, self._margin)
        return self._program.at(iterate.theta, pulls, iterate.outputs)

    def overshoot(self, iterate: Iterate, *, hard_only: bool = False) -> float:
        """Return the largest relative excess of a row that is not at its cap. Zero is settled."""
        worst = 0.0
        for _, hinge, loss, multipliers in self._states(iterate):
            if math.isinf(hinge.part.envelope.gamma) or not hard_only:
                hinge.allow_for(self.noise(iterate.theta))
                worst = max(worst, hinge.overshoot(loss, multipliers))
        return worst

    def resume(self, iterate: Iterate) -> Start:
        """Return the start from which a solve would go on where this one is."""
        sharpness = min((hinge.sharpness for hinge in self._hinges.values()), default=1.0)
        effective = [point.multipliers for point in iterate.points]
        return Start(iterate.theta, effective, sharpness, self._margin)

    def _states(self, iterate: Iterate) -> list[tuple[int, Hinge, Tensor, Tensor]]:
        return [
            (position, self._hinges[position], point.loss, point.multipliers)
            for position, point in enumerate(iterate.points)
            if point.multipliers is not None
        ]
