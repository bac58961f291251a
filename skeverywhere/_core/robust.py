"""Sizes that a few wrong targets cannot inflate, for the losses that promise to ignore them."""

import math
from typing import NamedTuple

import numpy as np

from skeverywhere._core.losses.base import RowLoss
from skeverywhere._core.losses.residual import AbsoluteError, HuberError, PinballLoss

BULK = 0.9  # The share of the rows that is trusted.


class Tails(NamedTuple):
    """How a robust loss reads errors beyond `delta`: as the pinball loss at `level` does."""

    level: float = 0.5
    delta: float = 0.0

    def reach(self, errors: np.ndarray, weight: np.ndarray) -> float:
        """Return the distance that holds the bulk of the errors which are not zero."""
        counted = (errors != 0) & (weight > 0)
        if not counted.any():
            return 0.0
        share = max(BULK, self.level, 1 - self.level)
        return max(quantile(np.abs(errors[counted]), share, weight[counted]), self.delta)


def tails_of(loss: RowLoss) -> Tails | None:
    """Return None for a loss under which a row pulls harder the further away it is."""
    match loss:
        case PinballLoss(level):
            return Tails(level)
        case HuberError(delta) if math.isfinite(delta):
            return Tails(delta=delta)
        case AbsoluteError():
            return Tails()
    return None


def quantile(values: np.ndarray, level: float, weight: np.ndarray) -> float:
    """Return the least value with this share of the weight at or below it."""
    level *= 1 - 1e-9  # Or the rounding of a sum of weights would choose between two rows.
    if weight.min() == weight.max():  # The same, without the time that sorting takes.
        rank = max(math.ceil(level * values.size) - 1, 0)
        return float(np.partition(values, rank)[rank])
    return float(np.quantile(values, level, weights=weight, method="inverted_cdf"))
