"""The forms that a tolerance can take, and their values on given rows."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from skeverywhere._core.checks import check_number
from skeverywhere._core.parameters import Configurable
from skeverywhere._core.sample import Sample
from skeverywhere._table.columns import column_names, is_frame, position, unwrap_tensor

__all__ = ["Relative"]

Tolerance = float | Callable[[Any, Any], Any] | Mapping[Any, float]


class Relative(Configurable):
    """A regression tolerance in proportion to the size of each row's target.

    With several targets, it bounds each of them on its own.

    Parameters
    ----------
    fraction : float or "smallest"
        The largest acceptable error, as a fraction of ``|y|``. "smallest" lets the fit find it.
    minimum : float, default=0.0
        The smallest tolerance of any row. Without it, a target of zero must be met exactly.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedRegressor, Relative
    >>> model = PointwiseConstrainedRegressor(Relative(0.1)).fit([[1], [2], [4]], [10, 21, 40])
    >>> model.tolerance_
    array([1. , 2.1, 4. ])
    """

    def __init__(self, fraction: Any, minimum: float = 0.0) -> None:
        self.fraction = fraction
        self.minimum = minimum

    def __call__(self, X: Any, y: Any) -> np.ndarray:
        """Return the tolerance of each row, or of each of its targets."""
        fraction = check_number("The fraction of Relative", self.fraction)
        if y is None:
            raise ValueError("A Relative tolerance depends on the targets: pass y.")
        size = np.abs(np.asarray(y, dtype=np.float64))
        size = size[:, 0] if size.shape[1:] == (1,) else size
        return np.maximum(fraction * size, check_number("The minimum of Relative", self.minimum))


def is_auto(parameter: object) -> bool:
    return isinstance(parameter, str) and parameter == "auto"


def is_quantile(tolerance: object) -> bool:
    """Say whether a tolerance comes from the errors of an ordinary fit."""
    return isinstance(tolerance, str) and tolerance in ("auto", "quantile")


def is_smallest(tolerance: object) -> bool:
    """Say whether a tolerance, or its fraction, is for the fit to make as small as it can."""
    size = tolerance.fraction if isinstance(tolerance, Relative) else tolerance
    asked = isinstance(size, str) and size == "smallest"
    if asked and isinstance(tolerance, Relative) and tolerance.minimum:
        raise ValueError("Relative('smallest') takes no minimum. Give the fraction as a number.")
    return asked


def sized(tolerance: object, size: float) -> float | Relative:
    """Return a tolerance of the same kind, with a number for "smallest"."""
    return Relative(size) if isinstance(tolerance, Relative) else size


def evaluate_tolerance(
    tolerance: Tolerance, sample: Sample, *, signed: bool = False
) -> float | np.ndarray:
    """Return `row_tolerances`, after refusing the forms that do not suit the sample's task."""
    if isinstance(tolerance, Relative) and sample.task.is_classification:
        raise ValueError("Relative is for regression. Give a number, or {class: number}.")
    if isinstance(tolerance, Mapping) and not sample.task.is_classification:
        return by_target(tolerance, sample.task.names, len(sample), sample.task.n_outputs)
    if isinstance(tolerance, Mapping):
        if missing := [label for label in sample.task.labels if label not in tolerance]:
            raise ValueError(
                f"tolerance has no entry for the classes {missing}; its keys are "
                f"{list(tolerance)}. Give np.inf to leave a class free."
            )
        return _by_class(tolerance, sample.task.labels)[sample.task.encode(sample.targets)]
    return row_tolerances(tolerance, sample.X, sample.y, len(sample), signed=signed)


def row_tolerances(
    tolerance: Tolerance, X: Any, y: Any, n_rows: int, *, signed: bool = False
) -> float | np.ndarray:
    """Return one checked number for all the rows, one for each, or one for each of y's entries."""
    lowest = -np.finfo(np.float64).max if signed else 0.0
    if isinstance(tolerance, Mapping):
        return _by_class(tolerance, column_or_1d(y).tolist())
    if signed and isinstance(tolerance, Real) and lowest <= tolerance < 0:
        return float(tolerance)
    if not callable(tolerance):
        return check_number("tolerance", tolerance, infinite=True)
    values = np.array(unwrap_tensor(tolerance(X, y)), dtype=np.float64)
    if values.shape not in [(), (n_rows,), (n_rows, 1), np.shape(y)]:
        raise ValueError(
            f"A tolerance function must return one number for each of the {n_rows} rows; "
            f"got shape {values.shape}."
        )
    if len(bad := np.flatnonzero(~(values >= lowest))):
        row = bad[0] * n_rows // values.size
        raise ValueError(
            f"The tolerance function returned {values.flat[bad[0]]} for row {row}. It must "
            f"give a number{'' if signed else ' >= 0'} for each of the {n_rows} rows; np.inf "
            "leaves a row free."
        )
    return np.full(n_rows, values.ravel()) if values.size <= n_rows else values


def target_names(y: Any) -> tuple[Any, ...]:
    """Return the names of the targets in a frame or a series."""
    if is_frame(y):
        return tuple(column_names(y))
    return (y.name,) if isinstance(getattr(y, "name", None), str) else ()


def by_target(
    tolerance: Mapping[Any, float], names: Sequence[Any], n_rows: int, n_targets: int
) -> np.ndarray:
    """Return the tolerance of each row and target, given them by name or by position."""
    keys = list(names or range(n_targets))
    try:
        given = {position(key, keys): key for key in tolerance}
    except ValueError as error:
        raise ValueError(f"A regressor's dict of tolerances is by target. {error}") from None
    if not len(tolerance) == len(given) == n_targets:
        raise ValueError(
            f"tolerance needs one entry for each of the targets {keys}; its keys are "
            f"{list(tolerance)}. Give np.inf to leave a target free."
        )
    values = _by_class(tolerance, [given[k] for k in range(n_targets)])
    return np.tile(values, (n_rows, 1) if n_targets > 1 else n_rows)


def _by_class(tolerance: Mapping[Any, float], labels: list[Any]) -> np.ndarray:
    classes = dict.fromkeys(labels)
    if missing := [label for label in classes if label not in tolerance]:
        raise ValueError(f"tolerance has no entry for the class {missing[0]!r}.")
    values = {c: check_number(f"tolerance[{c!r}]", tolerance[c], infinite=True) for c in classes}
    return np.array([values[label] for label in labels])
