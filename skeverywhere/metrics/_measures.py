"""Measures of a fitted estimator's worst rows."""

from typing import Any

from numpy.typing import ArrayLike

from skeverywhere.metrics._rows import (
    Grouping,
    Tolerance,
    group_rows,
    row_errors,
    row_violations,
    row_weights,
    tail_mean,
    weighted_mean,
)


def tail_error(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    fraction: float = 0.05,
    side: str = "both",
    sample_weight: ArrayLike | None = None,
) -> float:
    """Return the mean error of the worst `fraction` of the rows.

    Parameters
    ----------
    estimator : estimator
        Any fitted regressor, or classifier with `predict_proba`.
    X : array-like of shape (n_samples, n_features)
        The rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    fraction : float, default=0.05
        The share of the total weight to average over, in (0, 1]. The row on the boundary counts
        in part, so that 1 gives the mean error and a tiny fraction the largest.
    side : {"both", "over", "under"}, default="both"
        For regression with one target, "over" counts only `prediction − y`, and "under" only
        `y − prediction`. A row on the other side has no error. The estimator's `side` is not read.
    sample_weight : array-like of shape (n_samples,), default=None
        A row of weight k counts as k copies.

    Returns
    -------
    float
        An absolute error in the target's units, or a log loss.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import tail_error
    >>> X, y = [[0]] * 4, [1, 2, 3, 10]
    >>> tail_error(DummyRegressor().fit(X, y), X, y, fraction=0.5)
    4.5
    >>> tail_error(DummyRegressor().fit(X, y), X, y, fraction=0.5, side="over")
    2.5
    """
    return tail_mean(row_errors(estimator, X, y, side), fraction, sample_weight)


def violation_rate(
    estimator: Any,
    X: Any,
    y: ArrayLike | None = None,
    *,
    tolerance: Tolerance | None = None,
    constraint: str | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Return the share of the rows whose error exceeds their tolerance.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator, alone or in a pipeline or a search. Its own `side` and
        `loss` define the error. Given a `tolerance`, other estimators work too, with the errors of
        :func:`tail_error`. A wrapper that would misstate the bound of a constrained estimator
        inside it, such as `MultiOutputRegressor`, is refused.
    X : array-like of shape (n_samples, n_features)
        The rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
        Their targets. Constraints that do not read targets need none.
    tolerance : float, dict or callable, default=None
        A number, `{class: number}`, or a function `(X, y)` that gives one per row. None means the
        estimator's own.
    constraint : str, default=None
        The name of an extra constraint to measure in place of the error bound.
    sample_weight : array-like of shape (n_samples,), default=None
        A row of weight k counts as k copies.

    Returns
    -------
    float
        A share between 0 and 1.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import violation_rate
    >>> X, y = [[0]] * 4, [1, 2, 3, 10]
    >>> violation_rate(DummyRegressor().fit(X, y), X, y, tolerance=2)
    0.5
    """
    return weighted_mean(row_violations(estimator, X, y, tolerance, constraint) > 0, sample_weight)


def mean_violation(
    estimator: Any,
    X: Any,
    y: ArrayLike | None = None,
    *,
    tolerance: Tolerance | None = None,
    constraint: str | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Return the mean of max(0, error − tolerance), over all rows.

    A finite `gamma` shrinks the size of violations, and may well raise their number.

    Parameters
    ----------
    estimator, X, y, tolerance, constraint, sample_weight
        As in :func:`violation_rate`.

    Returns
    -------
    float
        In the tolerance's units.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import mean_violation
    >>> X, y = [[0]] * 4, [1, 2, 3, 10]
    >>> mean_violation(DummyRegressor().fit(X, y), X, y, tolerance=2)
    1.25
    """
    return weighted_mean(row_violations(estimator, X, y, tolerance, constraint), sample_weight)


def worst_group_error(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    groups: Grouping | ArrayLike,
    fraction: float = 1.0,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Return the largest of the groups' mean errors.

    Parameters
    ----------
    estimator, X, y
        As in :func:`tail_error`.
    groups : str, int, callable or array-like of shape (n_samples,)
        A column of `X` by name or position, a function from `X` to one label per row, or the
        labels themselves. Missing labels form a group of their own.
    fraction : float, default=1.0
        Below 1, each group is judged by its :func:`tail_error` instead of its mean.
    sample_weight : array-like of shape (n_samples,), default=None
        A row of weight k counts as k copies.

    Returns
    -------
    float
        An absolute error in the target's units, or a log loss.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import worst_group_error
    >>> X, y = [[0]] * 4, [1, 2, 3, 10]
    >>> worst_group_error(DummyRegressor().fit(X, y), X, y, groups=["a", "a", "b", "b"])
    3.5
    """
    errors = row_errors(estimator, X, y)
    weight = row_weights(sample_weight, errors)
    return max(
        tail_mean(errors[rows], fraction, weight[rows])
        for rows in group_rows(groups, X, len(errors))
        if weight[rows].any()
    )
