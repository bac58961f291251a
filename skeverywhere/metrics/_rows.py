"""The errors of each row under any estimator, and their weighted summaries."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, check_array, column_or_1d
from sklearn.utils.validation import check_is_fitted

from skeverywhere._core.checks import check_number
from skeverywhere._core.sklearn_private import check_sample_weight
from skeverywhere._core.unwrap import is_constrained, unwrap

Tolerance = float | Mapping[Any, float] | Callable[[Any, Any], ArrayLike]
Grouping = str | int | Callable[[Any], ArrayLike]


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
    check_tolerance(tolerance)
    if is_constrained(estimator):
        inner, rows = unwrap(estimator, X)
        if tolerance is None:
            check_is_fitted(inner)
            if constraint is None and np.ndim(inner.tolerance_) == 0 and np.isinf(inner.tolerance_):
                raise ValueError(
                    "The estimator has no error bound, so no row could violate it. Pass "
                    f"tolerance=, or constraint= with one of {list(inner.constraints_)}."
                )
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
    weight = row_weights(sample_weight, values)
    budget = check_fraction(fraction) * weight.sum()
    if sample_weight is None and budget + 1 < len(values):  # Only the tail needs sorting.
        values = np.partition(values, -int(budget) - 1)[-int(budget) - 1 :]
    order = np.argsort(values)[::-1]
    weight = weight[order]
    spent = np.concatenate([[0.0], weight[:-1].cumsum()])
    return weighted_mean(values[order], np.clip(budget - spent, 0.0, weight))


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


def group_rows(groups: Any, X: Any, n_rows: int) -> list[list[int]]:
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


def row_weights(sample_weight: ArrayLike | None, values: np.ndarray) -> np.ndarray:
    weight = check_sample_weight(sample_weight, values, dtype=np.float64, ensure_non_negative=True)
    if not weight.any():
        raise ValueError("sample_weight is zero on every row.")
    return weight


def weighted_mean(values: np.ndarray, sample_weight: ArrayLike | None) -> float:
    weight = row_weights(sample_weight, values)
    counted = weight > 0  # Zero times an infinite error would be NaN.
    return float(np.average(values[counted], weights=weight[counted]))


def check_fraction(fraction: float) -> float:
    if check_number("fraction", fraction, positive=True) > 1:
        raise ValueError(f"fraction is a share of the rows, at most 1; got {fraction!r}.")
    return float(fraction)


def check_tolerance(tolerance: Tolerance | None) -> None:
    if not (tolerance is None or callable(tolerance) or isinstance(tolerance, Mapping)):
        check_number("tolerance", tolerance, infinite=True)
