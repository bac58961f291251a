"""The multipliers of a reweighted fit."""

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.dual_step import dual_step
from skeverywhere._core.problem import Outputs, Problem, Term

GROWTH, SHRINKAGE = 3 / 2, 2 / 3  # Of a row's step, when its direction holds and when it turns.
LONGEST_STEP = 3.0  # An outlier's loss says little about the weight that it needs.
LARGEST_MULTIPLIER = 1e8  # Beyond it, other rows vanish from a sum in float32.
MARGIN = 1e-2  # Hard constraints aim this far inside, since the fits hover around their aim.


class Ascent:
    """The multipliers of one term, each with a step size of its own.

    The weight that a row needs is anywhere from 1 to the number of rows, and there are only tens of
    rounds to find it. So a step grows while its direction holds and shrinks when it turns (Rprop).
    """

    def __init__(self, term: Term, problem: Problem, start: np.ndarray | None) -> None:
        self.term = term
        self.loss = problem.task.loss
        self.cap = min(term.gamma, LARGEST_MULTIPLIER)
        self.aim = aimed_threshold(term, MARGIN)
        self.unit = len(term) / len(problem.train)  # The λ that adds one training row's weight.
        self.multipliers = torch.from_numpy(np.zeros(len(term)) if start is None else start.copy())
        self.multipliers.clamp_(max=self.cap).masked_fill_(term.threshold.isinf(), 0.0)
        self.size = torch.full_like(self.multipliers, self.unit)
        self.direction = torch.zeros_like(self.multipliers)

    def step(self, outputs: Outputs) -> bool:
        """Step on the losses at these outputs, and say whether any multiplier moved."""
        term, z = self.term, self.term.combine(outputs)
        losses = self.loss.value(z, term.target)
        mean_loss = (term.weight * losses.abs()).sum()
        # On the side that is left free, a larger error means more room.
        losses = torch.where(term.loss.error(z, term.target) < 0, -losses.abs(), losses)

        direction = (losses - self.aim).sign()
        agreement, self.direction = direction * self.direction, direction
        self.size[agreement > 0] *= GROWTH
        self.size[agreement < 0] *= SHRINKAGE

        before = self.multipliers
        stepped = self.size * dual_step(before / self.size, losses, self.aim, np.inf, mean_loss)
        after = torch.minimum(stepped, before + LONGEST_STEP * self.size).clamp_(max=self.cap)
        at_bound = (after == 0) | (after == self.cap)
        self.size[at_bound] = self.size[at_bound].clamp(max=self.unit)
        self.size.clamp_(min=1e-12 * self.unit)
        self.multipliers = after
        return not torch.equal(before, after)


def aimed_threshold(term: Term, margin: float) -> Tensor:
    return term.threshold * (1 - margin) if term.hard else term.threshold
