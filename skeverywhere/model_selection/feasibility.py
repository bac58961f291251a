"""The tightest error bound that a model can meet on every row."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from skeverywhere._core.group import Group
from skeverywhere._core.objective import holds
from skeverywhere._core.problem import BOUND, Function, output_cache
from skeverywhere._core.unwrap import unwrap_for_fit
from skeverywhere._estimators.training import Training
from skeverywhere.model_selection._inputs import check_estimator

# Trial tolerances, relative to the spread of the targets. Any that is infeasible leads to the
# answer, and the larger ones are easier to solve.
TRIALS = (1e-3, 1e-6, 1e-9)
ROUNDING_LEVEL = 1e-12  # The last trial, relative to the size of the targets.
# A log loss below log 2 separates the classes, and larger weights then meet any tolerance.
SEPARATING_TRIAL = 0.5


class SmallestTolerance(float):
    """The number that :func:`~skeverywhere.smallest_tolerance` returns, with the rows that set it.

    Attributes
    ----------
    rows : ndarray of int
        Positions of the rows whose error bounds conflict at any smaller tolerance.
    constraints : dict of {str: ndarray of int}
        The hard extra constraints that take part, each with its conflicting rows.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedRegressor, smallest_tolerance
    >>> smallest = smallest_tolerance(PointwiseConstrainedRegressor(), [[0], [1], [2]], [0, 1, 0])
    >>> round(2 * smallest, 6), smallest.rows
    (1.0, array([0, 1, 2]))
    """

    rows: np.ndarray
    constraints: dict[str, np.ndarray]

    def __new__(
        cls, value: float, rows: ArrayLike = (), constraints: Mapping[str, Any] | None = None
    ) -> Self:
        number = super().__new__(cls, value)
        number.rows = np.asarray(rows, dtype=np.intp)
        number.constraints = dict(constraints or {})
        return number


def smallest_tolerance(
    estimator: Any, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> SmallestTolerance:
    """Return the tolerance below which `gamma=np.inf` is infeasible on these rows.

    It is a proved lower bound, the same that :class:`InfeasibleToleranceError` gives. It leaves no
    room at all, so fit with a little more.

    Parameters
    ----------
    estimator : estimator
        A constrained estimator with a linear or kernel model, alone or in a pipeline or a fitted
        search. It is not changed. Its hard extra constraints count; its `gamma` does not.
    X : array-like of shape (n_samples, n_features)
        Training rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        Their targets.
    sample_weight : array-like of shape (n_samples,), default=None
        Rows of weight 0 are left out. Other weights do not change a hard bound.

    Returns
    -------
    SmallestTolerance
        A float, with the conflicting `rows`. Where the estimator's tolerance differs by row, it is
        a factor on all of them. It is 0, with no rows, if the classes are separable or a model
        meets about 1e-12 of the targets' size. It is infinite if the extra constraints conflict
        among themselves.

    Warns
    -----
    ConvergenceWarning
        If nothing could be proved. The result is then NaN.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, smallest_tolerance
    >>> X = np.linspace(0, 1, 101)[:, None]
    >>> smallest = smallest_tolerance(PointwiseConstrainedRegressor(), X, X[:, 0] ** 2)
    >>> round(smallest, 6), smallest.rows
    (0.125, array([  0,  50, 100]))
    """
    check_estimator(estimator)
    estimator, X = unwrap_for_fit(estimator, X, y)
    estimator.set_params(solver="auto", max_iter=None, verbose=0)
    training = Training(estimator, X, y, sample_weight, Group())
    solver, _ = training.configure(training.problem(1.0, math.inf))
    if not solver._proves_infeasibility:
        raise ValueError(
            "The smallest tolerance can be proved only for model='linear' or 'kernel', with no "
            "callable loss, objective or constraint. Otherwise, use tolerance_path to see which "
            "tolerances training reaches."
        )

    shape = _tolerance_shape(training)
    one_sided = getattr(estimator, "side", "both") != "both"
    if one_sided and estimator.fit_intercept and not estimator.constraints:
        return SmallestTolerance(0.0)  # The intercept alone can put every row on the free side.
    scalable = training.task.is_classification and not estimator.constraints
    task = training.task
    floor = ROUNDING_LEVEL * (1 + np.abs(task.baseline).max() / task.spread)
    trials = [SEPARATING_TRIAL] if scalable else [*(t for t in TRIALS if t > floor), floor]
    for trial in trials:
        factor = trial * task.spread / _largest_finite(shape)
        error, nearest = training.examine(factor * shape)
        if error is not None:
            value = error.smallest_tolerance * (factor if np.ndim(shape) else 1.0)
            return SmallestTolerance(value, error.rows, error.constraints)
    if _is_met(training, nearest, 1.3 * factor * shape):
        return SmallestTolerance(0.0)
    warnings.warn(
        "No tolerance was proved infeasible, and the smallest ones were not met either, so the "
        "result is NaN. The model may be flexible enough to fit every row, but only with weights "
        "so large that rounding spoils it. Use fewer columns or an orthogonal basis, or use "
        "tolerance_path to see which tolerances a fit reaches.",
        ConvergenceWarning,
        stacklevel=2,
    )
    return SmallestTolerance(math.nan)


def _tolerance_shape(training: Training) -> float | np.ndarray:
    """Return what the answer multiplies: each row's own tolerance, or 1."""
    tolerance = training.estimator.tolerance
    per_row = callable(tolerance) or isinstance(tolerance, Mapping)
    return training.tolerances(tolerance) if per_row else 1.0


def _largest_finite(values: float | np.ndarray) -> float:
    return float(np.max(values, where=np.isfinite(values), initial=0.0)) or 1.0


def _is_met(training: Training, function: Function, tolerance: float | np.ndarray) -> bool:
    problem = training.problem(tolerance, math.inf)
    return holds(replace(problem, terms={BOUND: problem.terms[BOUND]}), output_cache(function))
