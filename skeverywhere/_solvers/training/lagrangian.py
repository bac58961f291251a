"""The method of multipliers on all rows at once, with L-BFGS for the inner problems.

With g = ℓ − c and μ = clip(λ + ρg, 0, gamma), a row of the augmented Lagrangian is
cost·ℓ + μg − (μ − λ)²/2ρ, whose slope in ℓ is cost + μ. A round minimises it, and sets λ to μ.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from skeverywhere._core.objective import hinge_and_complementarity
from skeverywhere._solvers.base import Report
from skeverywhere._solvers.training.quasi_newton import QuasiNewton
from skeverywhere._solvers.training.terms import LiveProblem, LiveTerm

GROWTH = 4.0
GREATEST_RELATIVE_RHO = 1e9
STOPPED = "A callback stopped the training."

# From a term's losses on some rows, to values and their slopes in those losses.
RowFunction = Callable[[LiveTerm, Tensor, Tensor], tuple[Tensor, Tensor]]


class Augmentation:
    """One constraint's part of the augmented Lagrangian. Its ρ is `relative_rho` / `scale`."""

    def __init__(self, live: LiveTerm, mean_loss: float) -> None:
        self.live = live
        self._size = live.threshold.abs().nan_to_num(posinf=0.0)
        self.scale = self._size.clamp(min=mean_loss if mean_loss > 1e-9 * live.unit else live.unit)
        self.bound = live.threshold
        self.relative_rho = min(live.cap, 10.0)
        self.moves = [math.inf]  # Each round's largest step of a multiplier, over the relative_rho.

    def follow(self, mean_loss: float) -> None:
        """Let the scale shrink with the losses, by no more than `GROWTH` at a time."""
        self.scale = torch.maximum(self._size.clamp(min=mean_loss), self.scale / GROWTH)

    def leave(self, margin: float) -> None:
        """Aim below a hard threshold, by a fraction of it."""
        if self.live.term.hard:
            size = torch.where(self._size > 0, self._size, self.scale)
            self.bound = self.live.threshold - margin * size

    def penalty(self, losses: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return μg − (μ − λ)²/2ρ and μ, on some rows."""
        rho = self.relative_rho / self.scale.index_select(0, index)
        old = self.live.multipliers.index_select(0, index)
        # Below −λ/ρ the value is constant, which also covers rows that are left free.
        excess = torch.maximum(losses - self.bound.index_select(0, index), -old / rho)
        new = (old + rho * excess).clamp_(0, self.live.cap)
        return new * excess - (new - old).square() / (2 * rho), new

    def step(self) -> float:
        """Set λ to μ, and return the largest move."""
        live = self.live
        excess = live.losses() - self.bound
        new = (live.multipliers + self.relative_rho / self.scale * excess).clamp_(0, live.cap)
        move = (new - live.multipliers).abs().max().item() / self.relative_rho
        live.multipliers.copy_(new)
        return move

    def complementarity(self) -> float:
        live = self.live
        excess = (live.losses() - self.bound).nan_to_num_(neginf=0.0)
        _, gap = hinge_and_complementarity(excess, live.multipliers, live.gamma)
        return torch.dot(live.weight, gap.abs()).item()

    @property
    def is_at_limit(self) -> bool:
        """Whether ρ is as large as rounding allows."""
        return self.relative_rho >= GREATEST_RELATIVE_RHO

    def increase_rho(self) -> None:
        if self.moves[-1] > self.moves[-2] / GROWTH and not self.is_at_limit:
            self.relative_rho *= GROWTH


class AugmentedLagrangian:
    """Evaluated in chunks of rows, so that activations never outgrow a chunk."""

    def __init__(self, live: LiveProblem, chunk_size: int) -> None:
        self._live, self._group = live, live.problem.group
        self._chunks = live.chunks(chunk_size)
        self._minimizer = QuasiNewton(self._value_and_gradient, self._group)
        live.refresh(self._chunks)
        self._parts = {term: Augmentation(term, self._mean_loss(term)) for term in live.constraints}

    @property
    def n_passes(self) -> int:
        return self._minimizer.n_evaluations

    @property
    def is_at_limit(self) -> bool:
        return self._group.total(any(part.is_at_limit for part in self._parts.values())) > 0

    def _mean_loss(self, term: LiveTerm) -> float:
        total = self._group.total(term.losses().abs().sum().item())
        return total / self._group.total(len(term.term))

    def _sum_over_rows(self, position: Tensor, rows: RowFunction) -> float:
        """Return the sum of a function of the losses, and leave this rank's gradient behind."""
        trainable = self._live.trainable
        trainable.move_to(position)
        trainable.clear_gradient()
        values = []
        for cohort, batch in self._chunks:
            roots, slopes = [], []
            for term, losses in cohort.evaluate(batch):
                value, slope = rows(term, losses.detach(), batch.index)
                values.append(value.sum())
                roots.append(losses)
                slopes.append(slope)
            trainable.backward(roots, slopes)
        return self._group.total(torch.stack(values).sum().item())

    def _augmented(self, term: LiveTerm, losses: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        weight = term.weight.index_select(0, index)
        value, slope = term.cost * losses, term.cost * weight
        if term in self._parts:
            penalty, mu = self._parts[term].penalty(losses, index)
            value, slope = value + penalty, slope.addcmul(mu, weight)
        return torch.dot(weight, value), slope

    def _value_and_gradient(self, position: Tensor) -> tuple[float, Tensor]:
        trainable, total = self._live.trainable, self._sum_over_rows(position, self._augmented)
        trainable.complete_gradient()
        return total + trainable.penalty(), trainable.gradient()

    def run_round(self, n_passes: int, margin: float, rtol: float) -> bool:
        """Minimise, then update the multipliers. Return whether the minimum was reached."""
        for part in self._parts.values():
            part.leave(margin)
        trainable = self._live.trainable
        position, is_stationary = self._minimizer.minimize(trainable.position(), n_passes, rtol)
        trainable.move_to(position)
        self._live.refresh(self._chunks)
        for part in self._parts.values():
            part.moves.append(self._group.largest(part.step()))
        return is_stationary

    def restore(self, n_passes: int, margin: float) -> None:
        """Minimise the squared excess over the hard constraints alone, leaving λ as it is."""
        hard = {term: part for term, part in self._parts.items() if term.term.hard}
        for part in hard.values():
            part.leave(margin)

        def excess(term: LiveTerm, losses: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
            if term not in hard:
                return torch.zeros_like(losses), torch.zeros_like(losses)
            scale = hard[term].scale.index_select(0, index)
            over = ((losses - hard[term].bound.index_select(0, index)) / scale).clamp(min=0)
            return over.square() / 2, over / scale

        def value_and_gradient(position: Tensor) -> tuple[float, Tensor]:
            return self._sum_over_rows(position, excess), self._group.sum(trainable.gradient())

        trainable = self._live.trainable
        minimizer = QuasiNewton(value_and_gradient, self._group, margin)
        trainable.move_to(minimizer.minimize(trainable.position(), n_passes, 1e-12)[0])

    def rescale(self) -> None:
        """Keep ρ in step with losses that have fallen since the start."""
        for term, part in self._parts.items():
            part.follow(self._mean_loss(term))

    def increase_rho(self) -> None:
        """Raise ρ wherever the multipliers settle slowly."""
        for part in self._parts.values():
            part.increase_rho()

    def is_complementary(self, objective: float, tol: float) -> bool:
        """Say whether Σ w·|gamma·max(g, 0) − λg| is within `tol` of the objective's size."""
        total = self._group.total(sum(part.complementarity() for part in self._parts.values()))
        return self._live.problem.task.unit * total <= tol * abs(objective)


def finish(live: LiveProblem, chunk_size: int, max_passes: int, report: Report) -> bool:
    """Work on the hard constraints until they hold, and return whether they do.

    Short rounds that aim well inside the bounds usually get there first. Later rounds are longer
    and aim less far inside, in case the bounds leave little room.
    """
    trainable = live.trainable
    lagrangian = AugmentedLagrangian(live, chunk_size)
    length, margin = 15.0, trainable.margin
    while (left := max_passes - lagrangian.n_passes) > 0:
        is_stationary = lagrangian.run_round(min(int(length), left), margin, rtol=1e-10)
        stop = report(live.summary(), 1.0, live.snapshot)
        if live.holds():
            return True
        if stop or (is_stationary and lagrangian.is_at_limit):
            break
        lagrangian.increase_rho()
        length, margin = 1.2 * length, max(0.8 * margin, trainable.margin / 100)
    return False
