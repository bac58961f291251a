"""The method of multipliers on all rows at once, with L-BFGS for the inner problems.

With g = ℓ − c and μ = clip(λ + ρg, 0, gamma), a row of the augmented Lagrangian is
cost·ℓ + μg − (μ − λ)²/2ρ, whose slope in ℓ is cost + μ. A round minimises it, and sets λ to μ.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.certificate import violations
from skeverywhere._core.problem import Function, Problem, output_cache
from skeverywhere.solvers.training.terms import LiveProblem, LiveTerm

GROWTH = 4.0
LARGEST_STIFFNESS = 1e9
HISTORY_SIZE = 20
# torch's L-BFGS drops curvature pairs below a fixed 1e-10, so it gets a magnified objective.
MAGNIFICATION = 1e8


class Augmentation:
    """One constraint's ρ, and its thresholds less the margin that hard constraints keep."""

    def __init__(self, live: LiveTerm, mean_loss: float, margin: float) -> None:
        self.live = live
        size = live.threshold.abs().nan_to_num(posinf=0.0)
        typical = mean_loss if mean_loss > 1e-9 * live.unit else live.unit
        self.scale = size.clamp(min=typical)
        self.bound = live.threshold
        if live.term.hard:
            self.bound = self.bound - margin * torch.where(size > 0, size, self.scale)
        self.stiffness = min(live.cap, 10.0)  # ρ, in units of 1/scale.
        self._last_move = math.inf

    def penalty(self, losses: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the constraint's part of the augmented Lagrangian on some rows, and their μ."""
        rho = self.stiffness / self.scale.index_select(0, index)
        old = self.live.multipliers.index_select(0, index)
        # Below −λ/ρ the value is constant, which also covers rows that are left free.
        excess = torch.maximum(losses - self.bound.index_select(0, index), -old / rho)
        new = (old + rho * excess).clamp_(0, self.live.cap)
        return new * excess - (new - old).square() / (2 * rho), new

    def step(self) -> tuple[float, float]:
        """Set λ to μ. Return how far the rows are from their conditions, and the slackness."""
        live = self.live
        excess = live.losses() - self.bound
        new = (live.multipliers + self.stiffness / self.scale * excess).clamp_(0, live.cap)
        move = (new - live.multipliers).abs().max().item() / self.stiffness
        live.multipliers.copy_(new)
        excess = excess.nan_to_num(neginf=0.0)
        hinge = 0.0 if live.term.hard else live.cap * excess.clamp(min=0)
        return move, torch.dot(live.weight, (hinge - new * excess).abs()).item()

    def stiffen(self, move: float) -> bool:
        """Raise ρ if the multipliers settle slowly. Return whether it could still rise."""
        if move > self._last_move / GROWTH:
            self.stiffness *= GROWTH
        self._last_move = move
        return self.stiffness < LARGEST_STIFFNESS * max(
            1.0, self.live.cap * (not self.live.term.hard)
        )


class Round(NamedTuple):
    """The state after one update of the multipliers."""

    record: dict[str, float]
    n_passes: int  # Over the rows, in all rounds so far.
    is_stationary: bool  # The inner minimisation ended by itself.
    slackness: float  # The complementarity, in the objective's units.
    is_exhausted: bool  # ρ is as large as rounding allows.


class AugmentedLagrangian:
    """Evaluated in chunks of rows, so that memory does not grow with the data."""

    def __init__(self, live: LiveProblem, chunk_size: int, margin: float) -> None:
        self._live, self._group = live, live.problem.group
        self._chunks = live.chunks(chunk_size)
        live.refresh(self._chunks)
        self._augmentations = {
            term: Augmentation(term, self._mean_loss(term), margin) for term in live.constraints
        }

    def _mean_loss(self, term: LiveTerm) -> float:
        total = self._group.total(term.losses().abs().sum().item())
        return total / self._group.total(len(term.term))

    def _value_and_gradient(self, factor: float) -> float:
        trainable = self._live.trainable
        trainable.clear_gradient()
        values = []
        for cohort, batch in self._chunks:
            roots, slopes = [], []
            for term, losses in cohort.evaluate(batch):
                weight = term.weight.index_select(0, batch.index)
                value, slope = term.cost * losses.detach(), term.cost * weight
                if term in self._augmentations:
                    penalty, mu = self._augmentations[term].penalty(losses.detach(), batch.index)
                    value, slope = value + penalty, slope.addcmul(mu, weight)
                values.append(torch.dot(weight, value))
                roots.append(losses)
                slopes.append(slope)
            torch.autograd.backward(roots, slopes)
        trainable.complete_gradient()
        for parameter in trainable.parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        return factor * (self._group.total(torch.stack(values).sum().item()) + trainable.penalty())

    def _minimize(self, max_passes: int) -> int:
        """Run L-BFGS until rounding stops it, or the passes are spent. Return the passes made."""
        trainable, values = self._live.trainable, []

        def closure() -> float:
            value = self._value_and_gradient(MAGNIFICATION)
            if values and not value < values[0] + 1e6 * abs(values[0]):
                # The line search can back away from a wall, but not from NaN.
                value = values[0] + 1e6 * abs(values[0])
                trainable.clear_gradient()
            values.append(value)
            return value

        optimizer = torch.optim.LBFGS(
            trainable.parameters,
            max_iter=max_passes,
            max_eval=max_passes,
            tolerance_grad=0.0,
            tolerance_change=1e-10,
            history_size=HISTORY_SIZE,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(closure)
        return len(values)

    def rounds(self, max_passes: int, passes_per_round: int) -> Iterator[Round]:
        """Alternate minimisation and multiplier updates until the passes are spent."""
        n_passes = 0
        while n_passes < max_passes:
            allowed = min(passes_per_round, max_passes - n_passes)
            used = self._minimize(allowed)
            n_passes += min(used, allowed)
            self._live.refresh(self._chunks)
            slackness, is_exhausted = 0.0, False
            for augmentation in self._augmentations.values():
                move, slack = augmentation.step()
                slackness += self._live.problem.task.unit * self._group.total(slack)
                is_exhausted |= not augmentation.stiffen(self._group.largest(move))
            yield Round(self._live.summary(), n_passes, used < allowed, slackness, is_exhausted)


def holds(function: Function, problem: Problem) -> bool:
    """Check the hard constraints through the code that `predict` uses."""
    outputs = output_cache(function)
    hard = (term for term in problem.terms.values() if term.hard)
    return not problem.group.total(any(violations(term, outputs).any() for term in hard))
