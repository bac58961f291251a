"""A table's columns and their allowed values, with rows as points of float coordinates."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from skeverywhere._core.checks import is_missing
from skeverywhere._core.rows import column_names


class Axis(NamedTuple):
    """One column. A number is its own coordinate, and a label has its position among `labels`."""

    key: Any  # A name, or a position.
    low: float
    high: float
    levels: tuple[float, ...] | None = None  # The allowed coordinates, rising; None: an interval.
    labels: tuple[Any, ...] | None = None
    ordered: bool = True
    missing: bool = False  # Whether a missing value, whose coordinate is NaN, is allowed.

    @classmethod
    def of(cls, key: Any, column: Any) -> "Axis":
        """Return the range or the categories of a column."""
        values = np.asarray(column)
        if values.dtype.kind in "iuf" and not hasattr(column, "cat"):
            known = values[~np.isnan(values)]
            low, high = (known.min(), known.max()) if len(known) else (0.0, 0.0)
            return cls(key, float(low), float(high), missing=len(known) < len(values))
        distinct = set(values.tolist())
        known = [value for value in distinct if not is_missing(value)]
        missing = len(known) < len(distinct)
        if hasattr(column, "cat"):
            labels = tuple(label for label in column.cat.categories if label in distinct)
            ordered = bool(column.cat.ordered)
        elif known and all(isinstance(value, bool) for value in known):
            levels = tuple(sorted(map(float, known)))
            return cls(key, levels[0], levels[-1], levels, missing=missing)
        elif all(isinstance(value, Real) for value in known):
            return cls.of(key, np.array([*known, *[np.nan] * missing], dtype=float))
        else:
            labels, ordered = tuple(sorted(known, key=str)), False
        levels = tuple(map(float, range(len(labels))))
        return cls(key, 0.0, len(labels) - 1.0, levels, labels, ordered, missing)

    def coordinates(self, column: Any) -> np.ndarray:
        """Return NaN for a missing value, and −1 for a label that is not among `labels`."""
        values = np.asarray(column)
        if self.labels is None and values.dtype != object:
            return values.astype(np.float64)
        positions = {label: i for i, label in enumerate(self.labels or ())}
        found = {
            value: np.nan if is_missing(value) else positions.get(value, -1 if positions else value)
            for value in set(values.tolist())
        }
        return np.array([found.get(value, np.nan) for value in values.tolist()], dtype=np.float64)


@dataclass(frozen=True)
class Domain:
    """Every column of a table, in the table's order."""

    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, X: Any) -> Self:
        return cls(tuple(Axis.of(key, column) for key, column in _columns(X)))

    def points(self, X: Any) -> np.ndarray:
        """Return the coordinates of rows, of shape (n_rows, n_columns)."""
        pairs = zip(self.axes, _columns(X), strict=True)
        return np.column_stack([axis.coordinates(column) for axis, (_, column) in pairs])


def _columns(X: Any) -> list[tuple[Any, Any]]:
    if hasattr(X, "columns"):
        return [(name, X[name]) for name in column_names(X)]
    return list(enumerate(np.asarray(X).T))
