"""How many independent rows a weighted table stands for, whatever the unit of its weights."""

import math
from fractions import Fraction

import numpy as np

from skeverywhere._core.problem import Problem

MOST_COPIES = 10  # Larger multiples are more likely days of exposure, or rounded decimals.
FINEST_UNIT = 10**5  # The most units that the lightest row is thought to hold.


def count_rows(problem: Problem) -> float:
    """Count weights as copies where they look like counts, and otherwise each row once."""
    multiples = None if problem.sample_weight is None else _multiples(problem.sample_weight)
    if multiples is not None and (multiples.max() <= MOST_COPIES or _is_tally(problem)):
        return float(multiples.sum())
    return len(problem.train)


def _multiples(weight: np.ndarray) -> np.ndarray | None:
    """Return the weights as whole multiples of their greatest common divisor, if they have one."""
    ratios = weight / weight.min()
    fractions = (Fraction(r).limit_denominator(FINEST_UNIT) for r in np.unique(ratios)[:32])
    n_units = math.lcm(*(fraction.denominator for fraction in fractions))
    if n_units > FINEST_UNIT:
        return None
    whole = np.rint(n_units * ratios)
    return whole if np.allclose(whole, n_units * ratios, rtol=1e-13, atol=0) else None


def _is_tally(problem: Problem) -> bool:
    """Say whether it is a table of frequencies: a row for each class that some inputs have had."""
    if not problem.task.is_classification:
        return False
    inputs = np.nan_to_num(problem.train.data, nan=np.inf)
    cells = np.unique(inputs, axis=0, return_inverse=True)[1].ravel()
    n_distinct = len(np.unique(cells * len(problem.task.labels) + problem.y))
    return n_distinct == len(cells) and cells.max() + 1 < 0.9 * len(cells)
