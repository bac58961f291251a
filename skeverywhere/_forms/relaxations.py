"""Lines that bound an activation over a range."""

from abc import ABC, abstractmethod
from functools import reduce

import numpy as np

TINY = 1e-300


class Relaxation(ABC):
    """A layer's activations, each on its own range: within `gap` of slope·x + offset.

    Where a unit is convex or concave, any tangent bounds it on one side too, and `alpha` in [0, 1]
    chooses one. An activation must be zero at zero, and have slopes in [0, 1].
    """

    slope: np.ndarray
    offset: np.ndarray
    gap: np.ndarray
    side: np.ndarray  # −1 where tangents lie below, 1 where they lie above, and otherwise 0.
    alpha: np.ndarray

    @abstractmethod
    def tangent(self) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the slope and the offset of the chosen tangent."""

    @abstractmethod
    def favor(self, x: np.ndarray, step: float) -> None:
        """Move towards a tangent that is tight at x."""


class ReLURelaxation(Relaxation):
    """`alpha` is the slope of a line through the kink."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        below, above = np.maximum(-low, 0), np.maximum(high, 0)
        self.width = np.maximum(above + below, TINY)
        self.slope = above / self.width
        self.offset = self.gap = self.slope * below / 2
        self.side, self.alpha = -np.sign(self.gap), self.slope.round()

    def tangent(self) -> tuple[np.ndarray, float]:
        return self.alpha, 0.0

    def favor(self, x: np.ndarray, step: float) -> None:
        self.alpha = np.clip(self.alpha + 4 * step * x / self.width, 0, 1)


class TanhRelaxation(Relaxation):
    """`alpha` is how far along the range the tangent touches."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.width = low, np.maximum(high - low, TINY)
        first, last = np.tanh(low), np.tanh(high)
        self.slope = slope = np.clip((last - first) / self.width, TINY, 1)
        # The offset is extreme at an end, or where the tangent has this slope.
        touch = np.arccosh(1 / np.sqrt(slope))
        inner = [np.minimum(np.maximum(x, low), high) for x in (-touch, touch)]
        offsets = [first - slope * low, last - slope * high]
        offsets += [np.tanh(x) - slope * x for x in inner]
        least, most = reduce(np.minimum, offsets), reduce(np.maximum, offsets)
        self.offset, self.gap = (most + least) / 2, (most - least) / 2
        self.side, self.alpha = 1.0 * (low > 0) - (high < 0), np.full_like(low, 0.5)

    def tangent(self) -> tuple[np.ndarray, np.ndarray]:
        touch = self.low + self.alpha * self.width
        value = np.tanh(touch)
        return 1 - value**2, value - (1 - value**2) * touch

    def favor(self, x: np.ndarray, step: float) -> None:
        target = np.clip((x - self.low) / self.width, 0, 1)
        self.alpha += 0.4 * step * (target - self.alpha)


class MixedRelaxation(Relaxation):
    """Tanh units, and then ReLU units."""

    def __init__(self, low: np.ndarray, high: np.ndarray, n_tanh: int) -> None:
        self.n_tanh = n_tanh
        self.tanh = TanhRelaxation(low[:, :n_tanh], high[:, :n_tanh])
        self.relu = ReLURelaxation(low[:, n_tanh:], high[:, n_tanh:])
        self.slope = np.hstack([self.tanh.slope, self.relu.slope])
        self.offset = np.hstack([self.tanh.offset, self.relu.offset])
        self.gap = np.hstack([self.tanh.gap, self.relu.gap])
        self.side = np.hstack([self.tanh.side, self.relu.side])

    def tangent(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.tanh.tangent(), np.broadcast_arrays(*self.relu.tangent())
        return np.hstack([first[0], second[0]]), np.hstack([first[1], second[1]])

    def favor(self, x: np.ndarray, step: float) -> None:
        self.tanh.favor(x[:, : self.n_tanh], step)
        self.relu.favor(x[:, self.n_tanh :], step)
