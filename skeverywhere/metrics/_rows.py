"""The errors of each row under any estimator, and their weighted summaries."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, column_or_1d, indexable

from skeverywhere._core.checks import check_choice, check_number
from skeverywhere._core.losses.residual import SIGNS, SquaredError
from skeverywhere._core.objective import violation
from skeverywhere._core.probabilities import predict_proba
from skeverywhere._core.rows import as_tensor, numeric_targets
from skeverywhere._estimators.unwrap import check_measurable, is_constrained, unwrap
from skeverywhere._fitting.inputs import check_weights
from skeverywhere._fitting.result import Measures
from skeverywhere._table.columns import column_names, is_frame
from skeverywhere._table.values import is_missing
from skeverywhere.tolerances import Tolerance, by_target, row_tolerances, target_names

Grouping = str | int | Callable[[Any], ArrayLike]


def row_errors(estimator: Any, X: Any, y: Any, side: str = "both") -> np.ndarray:
    """Return each row's absolute error or log loss, from any estimator's predictions."""
    check_choice("side", side, SIGNS)
    if y is None:
        raise ValueError("Errors compare predictions with targets: pass y.")
    if side != "both" and (is_classifier(estimator) or np.size(y) != len(y)):
        raise ValueError(f"side={side!r} is for regression with one target.")
    if is_classifier(estimator):
        return _log_losses(estimator, X, y)
    y, z = numeric_targets(y), np.asarray(estimator.predict(X), dtype=np.float64)
    if len(y) != len(z) or y.size != z.size:
        raise ValueError(f"y has shape {y.shape}, but the predictions {z.shape}.")
    loss = SquaredError() if side == "both" else SquaredError().on_side(side)
    errors = loss.error(*(as_tensor(values.reshape(len(y), -1)) for values in (z, y)))
    return errors.nan_to_num_(np.inf, np.inf).clamp_(min=0).numpy()


def measure(estimator: Any, X: Any, y: Any, constraint: str | None) -> Measures:
    """Measure rows by an estimator's own requirement. Other estimators have no tolerance."""
    if not is_constrained(estimator):
        check_measurable(estimator)
        errors = row_errors(estimator, X, y)
        return Measures(errors, np.full(len(errors), np.inf))
    _, result, X = unwrap(estimator, X)
    return result.measure(X, y, constraint)


def row_violations(
    estimator: Any, X: Any, y: Any, tolerance: Tolerance | None, constraint: str | None
) -> np.ndarray:
    """Return max(0, error − tolerance) for each row. None stands for the estimator's tolerance."""
    check_tolerance(tolerance)
    if not is_constrained(estimator) and (tolerance is None or constraint is not None):
        check_measurable(estimator)
        raise TypeError(
            f"{type(estimator).__name__} has no tolerance or constraints of its own: it is not a "
            "constrained estimator, nor a Pipeline or fitted search that ends in one. Pass "
            "tolerance=, and no constraint, to measure its errors."
        )
    is_own_bound = tolerance is None and constraint is None
    if is_own_bound and (fit := unwrap(estimator).result).rule == np.inf:
        raise ValueError(
            "The estimator has no error bound, so no row could violate it. Pass "
            f"tolerance=, or constraint= with one of {list(fit.constraints)}."
        )
    measures = measure(estimator, X, y, constraint)
    if tolerance is None:
        return measures.violation
    names, y = target_names(y), None if y is None else np.asarray(y)
    if isinstance(tolerance, Mapping) and not is_classifier(estimator):
        bounds = by_target(tolerance, names, len(measures.error), math.prod(np.shape(y)[1:]))
    else:
        bounds = np.asarray(row_tolerances(tolerance, X, y, len(measures.error)))
    if bounds.ndim < 2:
        return violation(measures.error, bounds)
    if constraint is not None:
        raise ValueError("With constraint=, tolerance must give one number for each row.")
    return np.max(list(map(violation, np.abs(estimator.predict(X) - y).T, bounds.T)), axis=0)


def tail_mean(values: np.ndarray, fraction: float, sample_weight: ArrayLike | None = None) -> float:
    """Return the mean of the largest values, up to a fraction of the total weight."""
    weight = row_weights(sample_weight, values)
    budget = check_fraction(fraction) * weight.sum()
    if sample_weight is None and budget + 1 < len(values):  # Only the tail needs sorting.
        values = np.partition(values, -int(budget) - 1)[-int(budget) - 1 :]
    order = np.argsort(values)[::-1]
    weight = weight[order]
    spent = np.concatenate([[0.0], weight[:-1].cumsum()])
    return _average(values[order], np.clip(budget - spent, 0.0, weight))


def _log_losses(estimator: Any, X: Any, y: Any) -> np.ndarray:
    if not hasattr(estimator, "predict_proba"):
        raise TypeError(
            f"A classifier's error is its log loss, but this {type(estimator).__name__} has no "
            "predict_proba. Wrap it in CalibratedClassifierCV."
        )
    y, p, classes = np.asarray(y), predict_proba(estimator, X), estimator.classes_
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


def per_row(
    source: Any, X: Any, n_rows: int, parameter: str, noun: str = "values"
) -> tuple[Any, Any]:
    """Return a column of `X`, a function of `X` or given values, and the column's name."""
    values, name = source(X) if callable(source) else source, None
    if isinstance(source, str | Integral):
        table = np.asarray(X) if isinstance(X, list) else indexable(X)[0]
        values = _safe_indexing(table, [source], axis=1)
        name = column_names(values)[0] if is_frame(values) else f"column {source}"
        values = values.toarray() if hasattr(values, "toarray") else values
    if (shape := np.shape(values)) not in [(n_rows,), (n_rows, 1)]:
        raise ValueError(f"{parameter} must give {n_rows} {noun}, one a row; got shape {shape}.")
    return values if len(shape) == 1 else np.asarray(values).ravel(), name


def group_rows(groups: Any, X: Any, n_rows: int) -> list[list[int]]:
    members: dict[Any, list[int]] = {}
    for row, label in enumerate(per_row(groups, X, n_rows, "groups", "labels")[0]):
        members.setdefault(None if is_missing(label) else label, []).append(row)
    return list(members.values())


def row_weights(sample_weight: ArrayLike | None, values: np.ndarray) -> np.ndarray:
    weight = check_weights(sample_weight, values)
    return np.ones(len(values)) if weight is None else weight


def weighted_mean(values: np.ndarray, sample_weight: ArrayLike | None) -> float:
    if sample_weight is None:
        return float(values.mean())
    return _average(values, row_weights(sample_weight, values))


def _average(values: np.ndarray, weight: np.ndarray) -> float:
    counted = weight > 0  # Zero times an infinite error would be NaN.
    return float(np.average(values[counted], weights=weight[counted]))


def check_fraction(fraction: float) -> float:
    if check_number("fraction", fraction, positive=True) > 1:
        raise ValueError(f"fraction is a share of the rows, at most 1; got {fraction!r}.")
    return float(fraction)


def check_tolerance(tolerance: Tolerance | None) -> None:
    if not (tolerance is None or callable(tolerance) or isinstance(tolerance, Mapping)):
        check_number("tolerance", tolerance, infinite=True)
