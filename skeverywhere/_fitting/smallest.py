"""The tolerances to try on the way to the smallest feasible one, and the one to fit with."""

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._core.tasks import Task

# Relative to the spread of the targets. Any that is infeasible leads to the answer, and the larger
# ones are easier to solve.
TRIALS = (1e-3, 1e-6, 1e-9)
ROUNDING_LEVEL = 1e-12  # The last trial, relative to the size of the targets.
FINEST_LEVEL = 6 * EPS  # The same, for the least tolerance of any row.
# A log loss below log 2 separates the classes, and larger weights then meet any tolerance.
SEPARATING_TRIAL = 0.5


def trials(task: Task, shape: float | np.ndarray, *, separates: bool = False) -> list[float]:
    """Return falling factors on tolerances of this shape."""
    spread = task.spread * task.link_slope
    floor = max(rounding(task), _finest(task, shape) * _largest(shape)) / spread
    sizes = [SEPARATING_TRIAL] if separates else [*(t for t in TRIALS if t > floor), floor]
    return [size * spread / _largest(shape) for size in sizes]


def just_above(least: float, task: Task, shape: float | np.ndarray, room: float) -> float:
    """Return a factor that leaves this share of room above the least, and room for rounding."""
    noise = rounding(task) / _largest(shape)
    return (1 + room) * least + max(noise / 60 if least else 2 * noise, _finest(task, shape))


def rounding(task: Task) -> float:
    return ROUNDING_LEVEL * _size(task)


def last_digits(task: Task) -> float:
    """Return the least error that a fit can be held to. A small prediction sums large terms."""
    return FINEST_LEVEL * _size(task)


def _finest(task: Task, shape: float | np.ndarray) -> float:
    """Return the factor that leaves the tightest row room for the last digits, and no more."""
    return last_digits(task) / (float(np.min(shape)) or 1.0)


def _size(task: Task) -> float:
    return task.link_slope * float(task.spread + np.abs(task.baseline).max())


def _largest(shape: float | np.ndarray) -> float:
    return float(np.max(shape, where=np.isfinite(shape), initial=0.0)) or 1.0
