"""The tolerances to try on the way to the smallest feasible one, and the one to fit with."""

import numpy as np

from skeverywhere._core.tasks import Task

# Relative to the spread of the targets. Any that is infeasible leads to the answer, and the larger
# ones are easier to solve.
TRIALS = (1e-3, 1e-6, 1e-9)
ROUNDING_LEVEL = 1e-12  # The last trial, relative to the size of the targets.
# A log loss below log 2 separates the classes, and larger weights then meet any tolerance.
SEPARATING_TRIAL = 0.5


def trials(task: Task, shape: float | np.ndarray, *, separates: bool = False) -> list[float]:
    """Return falling factors on tolerances of this shape."""
    largest = float(np.max(shape, where=np.isfinite(shape), initial=0.0)) or 1.0
    spread = task.spread * task.link_slope
    floor = rounding(task) / spread
    sizes = [SEPARATING_TRIAL] if separates else [*(t for t in TRIALS if t > floor), floor]
    return [size * spread / largest for size in sizes]


def just_above(least: float, task: Task, shape: float | np.ndarray, room: float) -> float:
    """Return a factor that leaves this share of room above the least, and room for rounding."""
    noise = rounding(task) / (float(np.min(shape)) or 1.0)
    return (1 + room) * least + noise / 60 if least else 2 * noise


def rounding(task: Task) -> float:
    return ROUNDING_LEVEL * task.link_slope * float(task.spread + np.abs(task.baseline).max())
