"""How often, and by how much, a fitted model will err on new rows, from held-out ones."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from skeverywhere._core.checks import check_number
from skeverywhere._core.digits import rounded_up
from skeverywhere.metrics._rows import Tolerance, measure, row_violations

__all__ = ["ViolationBound", "error_bound", "held_out_rows_needed", "violation_bound"]


@dataclass(frozen=True)
class ViolationBound:
    """The result of :func:`~skeverywhere.violation_bound`. `print` gives it as a sentence.

    Attributes
    ----------
    violation_rate : float
        The share of the held-out rows that violate.
    upper_bound : float
        The probability that a new row violates is at most this, at the given confidence.
    confidence : float
        The probability, over the draw of the held-out rows, that the bound holds.
    n_violated, n_rows : int
        The counts behind `violation_rate`.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere import violation_bound
    >>> model = DummyRegressor().fit([[0]], [0])
    >>> print(violation_bound(model, [[0]] * 100, [0] * 99 + [5], tolerance=1))
    1 of 100 held-out rows violate (1%). With 95% confidence, at most 4.66% of new rows will.
    """

    violation_rate: float
    upper_bound: float
    confidence: float
    n_violated: int
    n_rows: int

    @property
    def _percent(self) -> str:
        return f"{100 * rounded_up(self.upper_bound, 3):.3g}%"

    def __str__(self) -> str:
        return (
            f"{self.n_violated:,} of {self.n_rows:,} held-out rows violate "
            f"({100 * self.violation_rate:.3g}%). With {100 * self.confidence:.12g}% confidence, "
            f"at most {self._percent} of new rows will."
        )


def violation_bound(
    estimator: Any,
    X: Any,
    y: ArrayLike | None = None,
    confidence: float = 0.95,
    constraint: str | None = None,
    *,
    tolerance: Tolerance | None = None,
) -> ViolationBound:
    """Bound the probability that a new row violates its tolerance.

    The bound is the exact one-sided binomial (Clopper–Pearson) one. It holds for any model and any
    distribution, provided that the rows are independent draws from the distribution of future
    rows, and played no part in fitting or choosing the model.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator, alone or in a pipeline or a search. Given a `tolerance`,
        any other estimator works too.
    X : array-like of shape (n_samples, n_features)
        Held-out rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
        Their targets. Constraints that do not read targets need none.
    confidence : float, default=0.95
        Strictly between 0 and 1.
    constraint : str, default=None
        The name of an extra constraint to check in place of the error bound.
    tolerance : float, dict or callable, default=None
        A tolerance to use in place of the estimator's own. Choose it before seeing these rows.

    Returns
    -------
    ViolationBound
        The observed `violation_rate`, and its `upper_bound`.

    See Also
    --------
    error_bound : The error that a given share of new rows will stay within.
    skeverywhere.inspection.held_out_rows_needed : How many rows a wanted bound takes.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, violation_bound
    >>> grid = np.linspace(0, 1, 50)[:, None]
    >>> model = PointwiseConstrainedRegressor(0.13, np.inf).fit(grid, grid[:, 0] ** 2)
    >>> X = np.random.default_rng(0).uniform(size=(300, 1))
    >>> result = violation_bound(model, X, X[:, 0] ** 2)
    >>> result.violation_rate, round(result.upper_bound, 4)
    (0.0, 0.0099)
    """
    confidence = check_probability("confidence", confidence)
    return bound_on_rate(row_violations(estimator, X, y, tolerance, constraint), confidence)


def error_bound(
    estimator: Any, X: Any, y: ArrayLike, coverage: float = 0.99, confidence: float = 0.95
) -> float:
    """Return an error that a share of new rows will stay within, with a given confidence.

    It is the smallest held-out error that does so for any model and any distribution: a one-sided
    tolerance limit. The rows must meet the conditions of :func:`violation_bound`.

    Parameters
    ----------
    estimator : estimator
        Any fitted regressor, or classifier with `predict_proba`. A row's error is its absolute
        error or its log loss. A constrained estimator's own `side` and `loss` define it instead,
        as they do for its `tolerance`.
    X : array-like of shape (n_samples, n_features)
        Held-out rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    coverage : float, default=0.99
        The share of new rows to cover, strictly between 0 and 1.
    confidence : float, default=0.95
        The probability, over the draw of the held-out rows, that at least that share is covered.

    Returns
    -------
    float
        The bound. With one `side`, it is negative if nearly all errors lie on the other.

    Raises
    ------
    ValueError
        If there are too few rows. It says how many are needed: 299 with the defaults.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere import error_bound
    >>> zero = DummyRegressor().fit([[0]], [0])
    >>> error_bound(zero, np.ones((1000, 1)), np.arange(1, 1001))
    996.0
    """
    rate = 1 - check_probability("coverage", coverage)
    confidence = check_probability("confidence", confidence)
    if y is None:
        raise ValueError("Errors compare predictions with targets: pass y.")
    errors = np.sort(measure(estimator, X, y, None).error)
    n_rows = len(errors)
    # The k-th largest error will do as long as k − 1 violations would bound the rate.
    k = violations_allowed(n_rows, rate, confidence) + 1
    if not k:
        raise ValueError(
            f"To cover {100 * coverage:.12g}% of new rows with {100 * confidence:.12g}% confidence "
            f"takes at least {held_out_rows_needed(rate, confidence):,} held-out rows; got "
            f"{n_rows:,}. Hold out more, or lower coverage or confidence."
        )
    return math.inf if np.isnan(errors[-k]) else float(errors[-k])


def held_out_rows_needed(
    upper_bound: float, confidence: float = 0.95, *, violation_rate: float = 0.0
) -> int:
    """Return how many held-out rows :func:`~skeverywhere.violation_bound` needs for a bound.

    Parameters
    ----------
    upper_bound : float
        The wanted bound on the probability of a violation, strictly between 0 and 1.
    confidence : float, default=0.95
        Strictly between 0 and 1.
    violation_rate : float, default=0.0
        The bound is reached if at most this share of the held-out rows violate. The observed
        share exceeds the true one about half of the time, so allow for more than you expect.

    Returns
    -------
    int
        The number of rows.

    Examples
    --------
    >>> from skeverywhere.inspection import held_out_rows_needed
    >>> held_out_rows_needed(0.01)
    299
    >>> held_out_rows_needed(0.01, violation_rate=0.005)
    1146
    """
    wanted = check_probability("upper_bound", upper_bound)
    confidence = check_probability("confidence", confidence)
    rate = check_number("violation_rate", violation_rate)

    def is_enough(n_rows: int) -> bool:
        return binomial_bound(rate * n_rows, n_rows, confidence) <= wanted

    # Doubling keeps to small sizes: on huge ones, some SciPy releases return NaN.
    enough = next((2**k for k in range(50) if rate < wanted and is_enough(2**k)), None)
    if enough is None:
        raise ValueError(
            f"No practical number of rows gives upper_bound={wanted} at violation_rate={rate}. "
            "The bound must lie clearly above the rate."
        )
    return bisect_left(range(enough), True, lo=1, key=is_enough)


def check_probability(name: str, value: float) -> float:
    """Return a parameter that must lie strictly between 0 and 1."""
    if check_number(name, value, positive=True) >= 1:
        raise ValueError(f"{name} must be below 1, such as 0.95 for 95%; got {value!r}.")
    return float(value)


def bound_on_rate(violation: np.ndarray, confidence: float) -> ViolationBound:
    """Bound the probability of an entry that is not zero."""
    n_violated, n_rows = int(np.count_nonzero(violation)), len(violation)
    upper_bound = binomial_bound(n_violated, n_rows, confidence)
    return ViolationBound(n_violated / n_rows, upper_bound, confidence, n_violated, n_rows)


def violations_allowed(n_rows: int, rate: float, confidence: float) -> int:
    """Return the most violations that still bound the rate, or −1 if the rows are too few."""
    return (
        bisect_right(range(n_rows), rate, key=lambda n: binomial_bound(n, n_rows, confidence)) - 1
    )


def binomial_bound(n_violated: float, n_rows: int, confidence: float) -> float:
    """Return the rate at which so few violations have the probability 1 − confidence."""
    if n_violated >= n_rows:
        return 1.0
    return float(betaincinv(n_violated + 1, n_rows - n_violated, confidence))
