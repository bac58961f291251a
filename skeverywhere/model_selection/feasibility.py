"""The tightest error bound that a model can meet on every row."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from skeverywhere._estimators.validation import check_bound
from skeverywhere.model_selection._inputs import Data, check_estimator, make_fitter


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
        A constrained estimator with a linear, spline, polynomial or kernel model, alone or in a
        pipeline or a fitted search. It is not changed. Its hard extra constraints count; its
        `gamma` does not.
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
    inner = check_estimator(estimator)
    check_bound(inner.tolerance, inner.gamma)
    data = Data.checked(inner, X, y, sample_weight)
    fitter, _ = make_fitter(estimator, data, solver="auto", max_iter=None, verbose=0)
    least, conflict = fitter.smallest_tolerance(inner.tolerance)
    if conflict is not None:
        return SmallestTolerance(least, conflict.rows, conflict.constraints)
    if least == 0:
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
