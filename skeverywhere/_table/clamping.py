"""Moves numbers to the nearest that a domain allows."""

from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._table.changes import change_column, read_column
from skeverywhere._table.columns import Column, column_names, is_frame
from skeverywhere._table.domain import Axis, Domain


@dataclass(frozen=True)
class Clamping:
    """A step that clamps some columns of numbers. Rows that need none of it are not copied."""

    axes: dict[int, Axis]  # By position.

    def transform(self, X: Any) -> Any:
        axes = self.axes
        if sparse.issparse(X):
            X, axes = self._clip_entries(X.tocsr())
        elif isinstance(X, np.ndarray) and X.dtype.kind in "iuf":
            X, axes = self._clip_array(X)
        for j, axis in axes.items():
            key = column_names(X)[j] if is_frame(X) else j
            if _moved(axis, read_column(X, key)).any():
                X = change_column(X, key, partial(_clamped, axis))
        return X

    def _clip_array(self, X: np.ndarray) -> tuple[np.ndarray, dict[int, Axis]]:
        """Clamp the intervals, all at once. Return the other axes too."""
        others = {j: axis for j, axis in self.axes.items() if axis.levels}
        return _clipped(X, *self._limits(X.shape[1], others)), others

    def _clip_entries(self, X: Any) -> tuple[Any, dict[int, Axis]]:
        """Do the same for the intervals that hold zero, in sparse rows."""
        others = {j: a for j, a in self.axes.items() if a.levels or not a.low <= 0 <= a.high}
        data = _clipped(X.data, *self._limits(X.shape[1], others)[:, X.indices])
        return X if data is X.data else type(X)((data, X.indices, X.indptr), X.shape), others

    def _limits(self, n_columns: int, others: Container[int]) -> np.ndarray:
        limits = np.tile([[-np.inf], [np.inf]], n_columns)
        for j, axis in self.axes.items():
            if j not in others:
                limits[:, j] = axis.low, axis.high
        return limits


def _clipped(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    moved = ((values < low) | (values > high)) & np.isfinite(values)
    return np.where(moved, values.clip(low, high), values) if moved.any() else values


def image(axis: Axis, limit: Axis) -> Axis:
    """Return the values that clamping to `limit` makes of an axis."""
    if limit.low == limit.high:
        return axis.with_values(limit.allowed or [limit.low])
    values = _nearest(limit, np.array(axis.levels or (axis.low, axis.high)))
    if axis.levels is not None:
        return axis.with_values(values.tolist())
    if limit.levels is None:
        return axis._replace(low=float(values[0]), high=float(values[1]))
    between = (level for level in limit.levels if values[0] <= level <= values[1])
    return limit._replace(missing=axis.missing).with_values(between)


def _nearest(axis: Axis, coordinates: np.ndarray) -> np.ndarray:
    alone = Domain((axis._replace(missing=True),))
    return alone.project(coordinates[:, None])[:, 0]


def _moved(axis: Axis, values: np.ndarray) -> np.ndarray:
    """Mark the numbers outside an axis. An infinity stays, and is refused as ever."""
    coordinates = axis.coordinates(Column(values))
    return np.isfinite(coordinates) & ~axis.contains(coordinates)


def _clamped(axis: Axis, values: np.ndarray) -> np.ndarray:
    nearest = _nearest(axis, axis.coordinates(Column(values)))
    return np.where(_moved(axis, values), nearest, values)
