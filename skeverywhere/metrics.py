"""Measures of the worst rows, and scorers that let a search choose by them.

A row's error is its absolute error (the Euclidean norm, with several targets), or for a classifier
its log loss in nats. Each function returns a loss, and each scorer returns minus that loss.
"""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, check_array, column_or_1d
from sklearn.utils.metadata_routing import MetadataRequest

from skeverywhere._core.checks import check_choice, check_number
from skeverywhere._core.sklearn_private import check_sample_weight
from skeverywhere._core.unwrap import is_constrained, unwrap

__all__ = [
    "mean_violation",
    "tail_error",
    "tail_scorer",
    "violation_rate",
    "violation_scorer",
    "worst_group_error",
    "worst_group_scorer",
]

Tolerance = float | Mapping[Any, float] | Callable[[Any, Any], ArrayLike]
Grouping = str | int | Callable[[Any], ArrayLike]


def tail_error(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    fraction: float = 0.05,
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
    """
    return tail_mean(row_errors(estimator, X, y), fraction, sample_weight)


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
        `loss` define the error. Given a `tolerance`, any other estimator works too.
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
    return _mean(row_violations(estimator, X, y, tolerance, constraint) > 0, sample_weight)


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
    return _mean(row_violations(estimator, X, y, tolerance, constraint), sample_weight)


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
    weight = _weights(sample_weight, errors)
    return max(
        tail_mean(errors[rows], fraction, weight[rows])
        for rows in _group_rows(groups, X, len(errors))
        if weight[rows].any()
    )


def tail_scorer(fraction: float = 0.05) -> "Scorer":
    """Return a scorer of minus :func:`tail_error`, for any estimator.

    Accuracy and R² favour `gamma=0`, so a search over `gamma` needs a scorer like this one.

    Parameters
    ----------
    fraction : float, default=0.05
        The share of the rows to average over, in (0, 1].

    Returns
    -------
    callable
        A scorer `(estimator, X, y, sample_weight=None)`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from skeverywhere.metrics import tail_scorer
    >>> search = GridSearchCV(Ridge(), {"alpha": [0.1, 10]}, scoring=tail_scorer())
    >>> search.fit(*load_diabetes(return_X_y=True)).best_params_
    {'alpha': 0.1}
    """
    return Scorer(tail_error, fraction=_check_fraction(fraction))


def violation_scorer(
    tolerance: Tolerance | None = None, constraint: str | None = None, *, measure: str = "rate"
) -> "Scorer":
    """Return a scorer of minus :func:`violation_rate`, or minus :func:`mean_violation`.

    Parameters
    ----------
    tolerance : float, dict or callable, default=None
        None judges each estimator by its own tolerance. Give one where the candidates' tolerances
        differ, or the loosest will win.
    constraint : str, default=None
        The name of an extra constraint to measure in place of the error bound.
    measure : {"rate", "size"}, default="rate"
        The share of violating rows, or the mean violation over all rows.

    Returns
    -------
    callable
        A scorer `(estimator, X, y, sample_weight=None)`.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import violation_scorer
    >>> X, y = [[0]] * 4, [1, 2, 3, 10]
    >>> violation_scorer(2, measure="size")(DummyRegressor().fit(X, y), X, y)
    -1.25
    """
    measures = {"rate": violation_rate, "size": mean_violation}
    check_choice("measure", measure, measures)
    _check_tolerance(tolerance)
    return Scorer(measures[measure], tolerance=tolerance, constraint=constraint)


def worst_group_scorer(groups: Grouping, *, fraction: float = 1.0) -> "Scorer":
    """Return a scorer of minus :func:`worst_group_error`, for any estimator.

    Parameters
    ----------
    groups : str, int or callable
        A column of `X` by name or position, or a function from `X` to one label per row.
    fraction : float, default=1.0
        Below 1, each group is judged by its :func:`tail_error` instead of its mean.

    Returns
    -------
    callable
        A scorer `(estimator, X, y, sample_weight=None)`.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import worst_group_scorer
    >>> X, y = [[0], [0], [1], [1]], [1, 2, 3, 10]
    >>> worst_group_scorer(0)(DummyRegressor().fit(X, y), X, y)
    -3.5
    """
    if not (callable(groups) or isinstance(groups, str | Integral)):
        raise ValueError(
            "A scorer sees a different part of the rows in each fold, so groups must be a column "
            f"of X or a function of X; got {type(groups).__name__}."
        )
    return Scorer(worst_group_error, groups=groups, fraction=_check_fraction(fraction))


class Scorer:
    """Minus a loss of `(estimator, X, y)`. `make_scorer` would hide the estimator and `X`."""

    def __init__(self, function: Callable[..., float], **options: Any) -> None:
        self._function = function
        self._options = options
        self._weight_request: bool | str | None = None

    def __call__(
        self, estimator: Any, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> float:
        # Subtracted from zero, since negation would print a perfect score as -0.0.
        return 0.0 - self._function(estimator, X, y, sample_weight=sample_weight, **self._options)

    def __repr__(self) -> str:
        options = "".join(f", {k}={v!r}" for k, v in self._options.items() if v is not None)
        return f"Scorer({self._function.__name__}{options})"

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Ask for weights under metadata routing, as scikit-learn's scorers do."""
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Tell a router whether this scorer wants weights."""
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        # Without routing, a search asks this of each scorer in a dict.
        return True


def row_errors(estimator: Any, X: Any, y: Any) -> np.ndarray:
    """Return each row's absolute error or log loss, under any estimator."""
    if y is None:
        raise ValueError("Errors compare predictions with targets: pass y.")
    if is_classifier(estimator):
        return _log_losses(estimator, X, y)
    y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    predictions = np.asarray(estimator.predict(X), dtype=np.float64)
    if len(y) != len(predictions) or y.size != predictions.size:
        raise ValueError(f"y has shape {y.shape}, but the predictions {predictions.shape}.")
    errors = np.linalg.norm((predictions.reshape(y.shape) - y).reshape(len(y), -1), axis=1)
    return np.where(np.isnan(errors), np.inf, errors)


def row_violations(
    estimator: Any, X: Any, y: Any, tolerance: Tolerance | None, constraint: str | None
) -> np.ndarray:
    """Return max(0, error − tolerance) for each row. None stands for the estimator's tolerance."""
    _check_tolerance(tolerance)
    if is_constrained(estimator):
        inner, rows = unwrap(estimator, X)
        if tolerance is None:
            return inner.violation(rows, y, constraint=constraint)
        errors = inner._measure(rows, y, constraint=constraint).error
    elif tolerance is not None and constraint is None:
        errors = row_errors(estimator, X, y)
    else:
        raise TypeError(
            f"{type(estimator).__name__} has no tolerance or constraints of its own: it is not a "
            "constrained estimator, nor a Pipeline or fitted search that ends in one. Pass "
            "tolerance=, and no constraint, to measure its errors."
        )
    bounds = _row_tolerances(tolerance, X, y, len(errors))
    violated = ~(errors <= bounds) & np.isfinite(bounds)
    return np.subtract(errors, bounds, out=np.zeros(len(errors)), where=violated)


def tail_mean(values: np.ndarray, fraction: float, sample_weight: ArrayLike | None = None) -> float:
    """Return the mean of the largest values, up to a fraction of the total weight."""
    weight = _weights(sample_weight, values)
    budget = _check_fraction(fraction) * weight.sum()
    if sample_weight is None and budget + 1 < len(values):  # Only the tail needs sorting.
        values = np.partition(values, -int(budget) - 1)[-int(budget) - 1 :]
    order = np.argsort(values)[::-1]
    weight = weight[order]
    spent = np.concatenate([[0.0], weight[:-1].cumsum()])
    return _mean(values[order], np.clip(budget - spent, 0.0, weight))


def _log_losses(estimator: Any, X: Any, y: Any) -> np.ndarray:
    if not hasattr(estimator, "predict_proba"):
        raise TypeError(
            f"A classifier's error is its log loss, but this {type(estimator).__name__} has no "
            "predict_proba. Wrap it in CalibratedClassifierCV."
        )
    y, p, classes = np.asarray(y), estimator.predict_proba(X), estimator.classes_
    if isinstance(p, list):  # Several targets, whose losses add.
        parts = zip(p, y.reshape(len(y), -1).T, classes, strict=True)
    elif y.ndim == 2 and y.shape[1] > 1:  # Several yes-or-no labels.
        pairs = np.stack([1 - p.T, p.T], axis=2)
        parts = zip(pairs, y.T, [np.arange(2)] * len(pairs), strict=True)
    else:
        parts = zip([p], [column_or_1d(y)], [classes], strict=True)
    return np.sum([_log_loss(*part) for part in parts], axis=0)


def _log_loss(probabilities: np.ndarray, y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    if len(y) != len(probabilities):
        raise ValueError(f"y has {len(y)} rows, but X has {len(probabilities)}.")
    labels = np.asarray(classes).tolist()
    is_true = np.column_stack([y == label for label in labels])
    if len(unknown := y[~is_true.any(axis=1)]):
        raise ValueError(
            f"y has the label {unknown.tolist()[0]!r}, which is not among the estimator's classes, "
            f"{labels}. Stratify the split."
        )
    # The floor is scikit-learn's. It keeps a tree's probability of zero from swamping a mean.
    true = np.asarray(probabilities, dtype=np.float64)[is_true]
    return -np.log(np.fmax(true, np.finfo(np.float64).eps))


def _row_tolerances(tolerance: Tolerance, X: Any, y: Any, n_rows: int) -> np.ndarray:
    values: Any = tolerance
    if callable(tolerance):
        values = tolerance(X, None if y is None else np.asarray(y))
    elif isinstance(tolerance, Mapping):
        labels = column_or_1d(y).tolist()
        if missing := [label for label in labels if label not in tolerance]:
            raise ValueError(f"tolerance has no entry for the class {missing[0]!r}.")
        values = [tolerance[label] for label in labels]
    bounds = np.asarray(values, dtype=np.float64)
    if bounds.shape not in [(), (n_rows,), (n_rows, 1)] or not (bounds >= 0).all():
        raise ValueError(
            f"tolerance must give one number >= 0 for each of the {n_rows} rows; got shape "
            f"{bounds.shape} with the minimum {bounds.min(initial=np.inf)}."
        )
    return bounds.reshape(-1)


def _group_rows(groups: Any, X: Any, n_rows: int) -> list[list[int]]:
    if callable(groups):
        groups = groups(X)
    elif isinstance(groups, str | Integral):
        column = _safe_indexing(np.asarray(X) if isinstance(X, list) else X, [groups], axis=1)
        groups = column.toarray() if hasattr(column, "toarray") else column
    labels = np.asarray(groups, dtype=object)
    if labels.shape not in [(n_rows,), (n_rows, 1)]:
        raise ValueError(f"groups must give {n_rows} labels, one a row; got shape {labels.shape}.")
    members: dict[Any, list[int]] = {}
    for row, label in enumerate(labels.flat):
        is_nan = isinstance(label, float | np.floating) and np.isnan(label)
        members.setdefault(None if is_nan else label, []).append(row)
    return list(members.values())


def _weights(sample_weight: ArrayLike | None, values: np.ndarray) -> np.ndarray:
    weight = check_sample_weight(sample_weight, values, dtype=np.float64, ensure_non_negative=True)
    if not weight.any():
        raise ValueError("sample_weight is zero on every row.")
    return weight


def _mean(values: np.ndarray, sample_weight: ArrayLike | None) -> float:
    weight = _weights(sample_weight, values)
    counted = weight > 0  # Zero times an infinite error would be NaN.
    return float(np.average(values[counted], weights=weight[counted]))


def _check_fraction(fraction: float) -> float:
    if check_number("fraction", fraction, positive=True) > 1:
        raise ValueError(f"fraction is a share of the rows, at most 1; got {fraction!r}.")
    return float(fraction)


def _check_tolerance(tolerance: Tolerance | None) -> None:
    if not (tolerance is None or callable(tolerance) or isinstance(tolerance, Mapping)):
        check_number("tolerance", tolerance, infinite=True)
