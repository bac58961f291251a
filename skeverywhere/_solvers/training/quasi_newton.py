"""L-BFGS with a weak Wolfe line search.

torch's L-BFGS asks for the strong Wolfe conditions. On a function with kinks, such as the loss of
a ReLU network, that search closes in on a kink, where the gradient gives no way down, and stalls.
The weak conditions step across it.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.group import Group

HISTORY_SIZE = 20
DECREASE, CURVATURE = 1e-4, 0.9  # The constants of the two Wolfe conditions.
MOST_TRIALS = 20


class Point(NamedTuple):
    """A position with its value and gradient."""

    x: Tensor
    value: float
    gradient: Tensor


class QuasiNewton:
    """A minimiser that keeps its curvature between calls, for a function that changes little.

    In a group, the first rank chooses every point.
    """

    def __init__(
        self,
        function: Callable[[Tensor], tuple[float, Tensor]],
        group: Group,
        first_step: float = 0.1,
    ) -> None:
        self._function, self._group, self._first_step = function, group, first_step
        self._pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=HISTORY_SIZE)
        self.n_evaluations = 0

    def _at(self, x: Tensor) -> Point:
        self.n_evaluations += 1
        x = self._group.broadcast(x)
        return Point(x, *self._function(x))

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        return self._group.broadcast(a.dot(b))

    def _direction(self, gradient: Tensor) -> Tensor:
        """Return minus the estimated inverse Hessian times the gradient."""
        if not self._pairs:
            return -self._first_step * gradient / gradient.norm().clamp(min=1e-30)
        direction, shares = -gradient, []
        for step, change, curvature in reversed(self._pairs):
            shares.append(step.dot(direction) / curvature)
            direction.addcmul_(change, shares[-1], value=-1)
        _, change, curvature = self._pairs[-1]
        direction *= curvature / change.dot(change)
        for step, change, curvature in self._pairs:
            direction.addcmul_(step, shares.pop() - change.dot(direction) / curvature)
        return direction

    def _search(self, point: Point, smallest_gain: float) -> Point | None:
        """Return a lower point along the next direction, if there is a gain to be had."""
        direction = self._direction(point.gradient)
        slope = self._dot(point.gradient, direction).item()
        short, long, length, best = 0.0, math.inf, 1.0, None
        for _ in range(MOST_TRIALS):
            if not -slope * length > smallest_gain:
                break
            trial = self._at(torch.add(point.x, direction, alpha=length))
            rise = trial.value - point.value
            if not rise <= DECREASE * length * slope:  # NaN counts as too far.
                long = length
            elif self._dot(trial.gradient, direction).item() < CURVATURE * slope:
                short, best = length, trial
            else:
                return trial
            if math.isinf(long):
                length *= 4
            elif short:
                length = (short + long) / 2
            else:  # The lowest point of a parabola, kept away from both ends.
                length *= min(max(0.1, slope * length / (2 * (slope * length - rise))), 0.5)
        return best

    def minimize(self, x: Tensor, budget: int, rtol: float) -> tuple[Tensor, bool]:
        """Return a lower point, and whether no step from it gains `rtol` of the value.

        The last line search may run past the `budget` of evaluations.
        """
        limit = self.n_evaluations + budget
        point = self._at(x)
        while True:
            lower = self._search(point, rtol * abs(point.value))
            if lower is not None:
                step, change = lower.x - point.x, lower.gradient - point.gradient
                if (curvature := self._dot(step, change)) > 0:
                    self._pairs.append((step, change, curvature))
                point = lower
            elif self._pairs:
                self._pairs.clear()  # The curvature may be at fault.
            else:
                return point.x, True
            if self.n_evaluations >= limit:
                return point.x, False
