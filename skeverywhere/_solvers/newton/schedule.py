"""The outer iteration: new multipliers, a new ρ, and the margin to aim for.

A greater ρ makes the multipliers converge sooner and the subproblems harder, so it rises
while they are easy and falls when Newton's method takes short steps along a curved constraint.

Iterates approach a constraint from outside. To end strictly inside it, the solver aims at a
threshold that is lower by a margin, which is small enough to cost a fraction of the wanted gap.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR, row_sum
from skeverywhere._core.losses.logits import Shortfall
from skeverywhere._core.problem import BOUND
from skeverywhere._solvers.newton.envelopes import DualState, dot
from skeverywhere._solvers.newton.program import Iterate, Part, Program


class Start(NamedTuple):
    """Where a solve begins."""

    theta: Tensor
    multipliers: Sequence[Tensor | None]  # For each part: one per row, or one per piece.
    relative_rho: float
    margin: float = 0.0  # NaN where the multipliers are good enough to choose one.
    outputs: list[Tensor] | None = None
    is_step: bool = False  # Whether the way there counts as the first iteration.
    is_inside: bool = False  # Whether it is safely within every bound that is not at its cap.

    @classmethod
    def cold(cls, program: Program, theta: Tensor) -> "Start":
        return cls(theta, [None] * len(program.parts), program.settings.first_relative_rho)


class PenaltySchedule:
    """The ρ of one constrained part, and the threshold that it aims at."""

    def __init__(
        self, part: Part, program: Program, loss: Tensor, relative_rho: float, objective: float
    ) -> None:
        self.part, self._group, envelope = part, program.group, part.envelope
        self._settings, self._has_smooth_cost = program.settings, program.has_smooth_cost
        natural, threshold = part.natural_loss, envelope.threshold
        self._total_weight = self._group.total(envelope.weight.sum().item())
        self._size = threshold.abs().masked_fill_(threshold >= FAR, 0.0)
        # The tightest row sets the scale: a bound too loose to matter must not.
        tightest = self._size.masked_fill(self._size == 0, math.inf).min().item()
        self._least_scale = -self._group.largest(-tightest)
        # A threshold of zero has no scale of its own, nor has a small margin around zero.
        is_margin = isinstance(envelope.loss, Shortfall) and part.key != BOUND
        if math.isinf(self._least_scale) or (is_margin and self._least_scale < 0.1 * natural):
            self._size += natural
            self._least_scale = natural * (1e-6 if part.tolerance is None else 0.1)
        # Differences of outputs are zero at a constant model, which says nothing of their size.
        self._scale = max(self._least_scale, self._mean(loss.abs()) or 0.1 * natural)
        first = self._settings.first_multiplier * program.scales.unit / natural
        self._greatest_multiplier = min(envelope.gamma, first)
        self._multiplier = self._expected_multiplier(objective)
        self.rho = relative_rho * self._multiplier / self._scale
        self.at_limit = False
        self._noise, self._safe = 0.0, threshold

    @property
    def relative_rho(self) -> float:
        return self.rho * self._scale / self._multiplier

    def _expected_multiplier(self, objective: float) -> float:
        """Guess the size of the multipliers. They vanish with the objective that they balance."""
        if not self._has_smooth_cost:
            return self._greatest_multiplier
        balance = 10 * self._settings.first_multiplier * objective / self._scale
        return min(max(balance, 1e-12 * self._greatest_multiplier), self._greatest_multiplier)

    def _mean(self, column: Tensor) -> float:
        weight = self.part.envelope.weight
        return self._group.total(dot(weight, column.expand_as(weight))) / self._total_weight

    def allow_for(self, noise: float) -> None:
        self._noise, self._safe = self._safe_for(noise)

    def _safe_for(self, noise: float) -> tuple[float, Tensor]:
        """Return a cover for the noise, and the loss below which rounding cannot break a bound."""
        tolerance, envelope = self.part.tolerance, self.part.envelope
        loss, target = envelope.loss, envelope.target
        if tolerance is None or self._noise / 4 <= noise <= self._noise:
            return self._noise, self._safe
        shift = 1e-15 * tolerance.abs() + loss.error_noise(2 * noise, tolerance, target)
        shift = torch.where(tolerance > 0, shift.minimum(tolerance / 4), shift)
        safe = loss.row_threshold(tolerance - shift, target)
        # A free row stays free, such as a count whose band just reaches zero.
        return 2 * noise, safe.masked_fill(envelope.threshold >= FAR, FAR).clamp_(max=FAR)

    def price(self, multipliers: Tensor) -> float:
        """Return the rise of the objective per unit of relative margin."""
        if self.part.tolerance is None:
            return 0.0
        total = row_sum(multipliers)
        active = total.masked_fill(total >= self.part.envelope.gamma, 0.0)
        return self._mean(active.mul_(self._size)) * self._total_weight

    def increase_rho(
        self, loss: Tensor, multipliers: Tensor, growth: float, objective: float
    ) -> None:
        """Multiply ρ by `growth`, up to where it would swamp the other curvature."""
        if self._scale > self._least_scale:  # The losses may have shrunk.
            scale = min(self._scale, max(self._least_scale, self._mean(loss.abs())))
            growth, self._scale = growth * self._scale / scale, scale
        multiplier = self._expected_multiplier(objective)
        self.rho, self._multiplier = self.rho * growth * multiplier / self._multiplier, multiplier
        self.at_limit = False
        if self.relative_rho > self._settings.greatest_relative_rho:
            largest = max(self._multiplier, self._group.largest(multipliers.max().item()))
            limit = self._settings.greatest_relative_rho * largest / self._scale
            self.rho, self.at_limit = min(self.rho, limit), self.rho >= limit
            diverged = self._settings.diverged_multiplier * self._greatest_multiplier
            self.at_limit |= largest > diverged

    def dual(self, multipliers: Tensor, margin: float) -> DualState:
        aim = self.part.envelope.threshold
        if margin and self.part.tolerance is not None:
            aim = self._safe.add(self._size, alpha=-margin).minimum(aim.lerp(self._safe, 2.0))
        return DualState(multipliers, self.rho, multipliers.add(aim, alpha=-self.rho))

    def overshoot(self, loss: Tensor, multipliers: Tensor, noise: float) -> float:
        """Return by how much a row whose multiplier could still grow exceeds its safe loss."""
        if self.part.tolerance is None:
            return 0.0
        saturated = row_sum(multipliers) >= self.part.envelope.gamma * (1 - 1e-12)
        excess = (loss - self._safe_for(noise)[1]).masked_fill_(saturated, 0.0).max().item()
        return self._group.largest(max(excess, 0.0)) / self._least_scale


class Schedule:
    """Turns an iterate's effective multipliers into the next subproblem."""

    def __init__(self, program: Program, tol: float) -> None:
        self._program, self.tol = program, tol
        self._penalties: dict[int, PenaltySchedule] = {}
        self._margin = 0.0
        self.n_updates = self.n_at_limit = 0
        self.inner_step_limit = program.settings.inner_step_limit

    @property
    def is_exhausted(self) -> bool:
        settings = self._program.settings
        at_limit = self.n_at_limit >= settings.max_updates_at_limit
        return at_limit or self.n_updates >= settings.max_updates

    def first(self, start: Start) -> Iterate:
        program, self._margin = self._program, start.margin
        outputs = start.outputs or program.outputs(start.theta)
        duals: list[DualState | None] = [None] * len(program.parts)
        if not any(part.envelope.gamma for part in program.parts):
            return program.at(start.theta, duals, outputs)
        objective, multipliers = program.objective(start.theta, outputs), {}
        for position, part in enumerate(program.parts):
            envelope, z, known = part.envelope, outputs[part.source], start.multipliers[position]
            if envelope.gamma:
                if known is None and part.tolerance is None:
                    # The multipliers of |r| = max(r, −r) sum to their cap, and none rests at zero.
                    known = torch.full_like(z, envelope.gamma / 2).expand(-1, 2)
                elif known is None:
                    known = torch.zeros_like(envelope.weight)
                if known.shape[1] == 1:
                    known = envelope.spread_over_pieces(z, known.clamp(max=envelope.gamma))
                loss = envelope.loss.value(z, envelope.target).unsqueeze(1)
                penalty = PenaltySchedule(part, program, loss, start.relative_rho, objective)
                self._penalties[position] = penalty
                if start.margin:
                    penalty.allow_for(program.noise(start.theta))
                multipliers[position] = known
        if math.isnan(self._margin):
            self._choose_margin(objective, multipliers)
        for position, known in multipliers.items():
            duals[position] = self._penalties[position].dual(known, self._margin)
        return program.at(start.theta, duals, outputs)

    def next(self, iterate: Iterate, n_steps: int) -> Iterate:
        """Set λ ← μ, after a subproblem that took `n_steps`."""
        primal, complementarity, _ = iterate.progress
        settings = self._program.settings
        states, duals = self._states(iterate), list(iterate.duals)
        if self._margin or complementarity < 1e-4 * primal or self.n_updates > 4:
            noise = iterate.noise
            self._choose_margin(primal, {position: mu for position, _, _, mu in states})
            for penalty in self._penalties.values():
                penalty.allow_for(noise)
        growths = (factor for most_steps, factor in settings.rho_growth if n_steps <= most_steps)
        growth = next(growths, settings.least_rho_growth)
        for position, penalty, loss, multipliers in states:
            penalty.increase_rho(loss, multipliers, growth, primal)
            held = iterate.points[position].active_rows()
            duals[position] = penalty.dual(multipliers, self._margin)._replace(held=held)
        self.n_updates += 1
        self.n_at_limit += all(penalty.at_limit for penalty in self._penalties.values())
        return iterate.under(duals)

    def _choose_margin(self, primal: float, multipliers: Mapping[int, Tensor]) -> None:
        settings = self._program.settings
        price = sum(self._penalties[position].price(mu) for position, mu in multipliers.items())
        budget = settings.margin_share * self.tol * primal / price if price else self.tol
        self._margin = min(max(budget, 1e-300), settings.largest_margin)

    def decrease_rho(self, iterate: Iterate) -> Iterate:
        """Lower ρ, and keep λ."""
        duals = list(iterate.duals)
        self.inner_step_limit += 4  # Lowering and raising ρ must not undo each other for ever.
        for position, penalty in self._penalties.items():
            penalty.rho /= self._program.settings.rho_reduction
            if (dual := duals[position]) is not None:
                duals[position] = penalty.dual(dual.multipliers, self._margin)
        return iterate.under(duals)

    def overshoot(self, iterate: Iterate, *, hard_only: bool = False) -> float:
        """Return the largest relative excess of a row that is not at its cap. Zero is settled."""
        worst = 0.0
        for _, penalty, loss, multipliers in self._states(iterate):
            if math.isinf(penalty.part.envelope.gamma) or not hard_only:
                worst = max(worst, penalty.overshoot(loss, multipliers, iterate.noise))
        return worst

    def resume(self, iterate: Iterate) -> Start:
        """Return the start from which a solve would go on where this one is."""
        relative_rho = min((each.relative_rho for each in self._penalties.values()), default=1.0)
        effective = [point.multipliers for point in iterate.points]
        return Start(iterate.theta, effective, relative_rho, self._margin)

    def _states(self, iterate: Iterate) -> list[tuple[int, PenaltySchedule, Tensor, Tensor]]:
        return [
            (position, self._penalties[position], point.loss, point.multipliers)
            for position, point in enumerate(iterate.points)
            if point.multipliers is not None
        ]
