"""One way to store each value, for steps that tell apart what a domain does not.

A scaler rounds float32 to float32, and to an encoder or an imputer None is not NaN.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._table.columns import (
    Column,
    as_array,
    as_frame,
    column_names,
    columns,
    container_of,
    is_frame,
)
from skeverywhere._table.domain import DATES, Axis, Domain
from skeverywhere._table.frames import table, with_columns


@dataclass(frozen=True)
class Storing:
    """A step that stores rows as their domain does: in 64 bits, with one missing value a column.

    It leaves alone the columns of which the domain knows nothing.
    """

    domain: Domain

    @property
    def is_complete(self) -> bool:
        return not any(axis.is_unknown for axis in self.domain.axes)

    def transform(self, X: Any) -> Any:
        if not is_frame(X):
            X = X if sparse.issparse(X) else as_array(X)
            if X.dtype != object or X.ndim != 2:
                return _widened(X)
        keys, axes = column_names(X) if is_frame(X) else range(X.shape[1]), self.domain.axes
        if len(keys) != len(axes):
            return X  # The next step names the fault.
        new = {}
        for key, axis, old in zip(keys, axes, _read(X, axes), strict=True):
            if old is not None and (stored := _stored(axis, old)) is not old:
                new[key] = stored
        if not new:
            return X
        # Only some containers can hold a given missing value among objects.
        has_objects = any(column.values.dtype == object for column in new.values())
        if has_objects and container_of(X) != self.domain.container:
            every = dict(zip(self.domain.keys, (dict(columns(X)) | new).values(), strict=True))
            return table(self.domain.container, every)
        return with_columns(X, new) if is_frame(X) else table("numpy", dict(columns(X)) | new)


def respelled(domain: Domain, point: np.ndarray, j: int, gap: Any) -> Any:
    """Return the row at a point, with this missing value in column j."""
    given = dict(columns(domain.rows(point[None])))
    given[domain.keys[j]] = Column(np.array([gap], dtype=object))
    # No other frame has more than one missing value.
    return table("numpy" if domain.container == "numpy" else "pandas", given)


def _read(X: Any, axes: Sequence[Axis]) -> Iterator[Column | None]:
    """Yield each column, or None where nothing can need to change. Text is slow to read."""
    if not is_frame(X):
        yield from (None if a.is_unknown else Column(v) for a, v in zip(axes, X.T, strict=True))
        return
    for axis, series in zip(axes, as_frame(X).iter_columns(), strict=True):
        is_whole = axis.has_labels and not (series.dtype.is_float() or series.null_count())
        yield None if axis.is_unknown or is_whole else Column.of(series)


def _stored(axis: Axis, column: Column) -> Column:
    """Return the column itself, unless the axis stores it in another way."""
    values, gaps = column.values, column.gaps()
    if axis.has_labels or axis.dtype == "bool":
        # A type of dates has only one missing value.
        if not gaps.any() or (axis.dtype != "object" and isinstance(axis.allowed[0], DATES)):
            return column
        stored = axis.column(np.where(gaps, axis.gap, values.astype(object)))
        # scikit-learn's encoders refuse pandas' NA.
        return Column(stored.values) if axis.dtype == "string" else stored
    if values.dtype == object:
        if not all(issubclass(kind, Real | Decimal) for kind in set(map(type, values[~gaps]))):
            return column  # The next step may drop it.
        return Column(np.where(gaps, np.nan, values).astype(np.float64))
    widened = _widened(values)
    return Column(widened) if widened is not values or gaps.any() else column


def _widened(numbers: Any) -> Any:
    if numbers.dtype.kind not in "iuf" or numbers.dtype.itemsize >= 8:
        return numbers
    return numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64)
