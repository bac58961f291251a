"""Picklable maps from raw rows to raw rows, for `Invariance` and `Monotonic`."""

import math
from collections.abc import Mapping
from datetime import date, timedelta
from numbers import Real
from typing import Any

import numpy as np

from skeverywhere._core.parameters import Configurable
from skeverywhere._table.changes import Change, change_column
from skeverywhere._table.columns import Column, as_array
from skeverywhere._table.values import is_missing

__all__ = ["Shift", "Swap"]


class Shift(Configurable):
    """Add a constant to one column.

    Parameters
    ----------
    column : str or int
        The column's name in a DataFrame, or its position.
    by : float or timedelta
        The amount to add, in the column's raw units.

    Examples
    --------
    >>> from skeverywhere import Shift
    >>> Shift(1, by=0.5)([[1, 2], [3, 4]])
    array([[1. , 2.5],
           [3. , 4.5]])
    """

    def __init__(self, column: str | int, by: float | timedelta) -> None:
        self.column = column
        self.by = by

    def __call__(self, X: Any) -> Any:
        """Return a copy of `X` with the column shifted."""
        return change_column(X, self.column, self._shifted)

    def _shifted(self, values: np.ndarray) -> np.ndarray:
        if isinstance(self.by, timedelta | np.timedelta64):
            by = np.timedelta64(self.by)
            if values.dtype.kind in "mM":
                return values + by
            is_known = ~Column(values).gaps()
            if all(isinstance(value, date | timedelta) for value in values[is_known]):
                return np.add(values, by.astype("m8[us]").item(), out=values.copy(), where=is_known)
        elif isinstance(self.by, Real) and math.isfinite(self.by):
            if values.dtype == object:
                values = as_array([np.nan if is_missing(value) else value for value in values])
            # NumPy would turn dates, and strings of digits, into floats without complaint.
            if values.dtype.kind in "biuf":
                return values.astype(np.float64) + self.by
        raise ValueError(
            f"Cannot add {self.by!r} to column {self.column!r}. Shift adds a finite number to "
            "numbers, or a timedelta to dates. For categories, use Swap."
        )


class Swap(Configurable):
    """Replace values in some columns, all at once. Other values, missing ones too, stay.

    Parameters
    ----------
    mapping : dict of {column: {old: new}}
        Columns are names in a DataFrame, or positions.

    Examples
    --------
    >>> from skeverywhere import Swap
    >>> Swap({0: {0: 1, 1: 0}})([[0, 5], [1, 6], [2, 7]])
    array([[1, 5],
           [0, 6],
           [2, 7]])
    """

    def __init__(self, mapping: Mapping[str | int, Mapping[Any, Any]]) -> None:
        self.mapping = mapping

    def __call__(self, X: Any) -> Any:
        """Return a copy of `X` with the values replaced."""
        parts = self.mapping.values() if isinstance(self.mapping, Mapping) else [None]
        if not all(isinstance(pairs, Mapping) for pairs in parts):
            raise ValueError(f"Swap takes {{column: {{old: new}}}}; got {self.mapping!r}.")
        for column, pairs in self.mapping.items():
            X = change_column(X, column, _replacing(pairs))
        return X


def _as_stored(pairs: Mapping[Any, Any], dtype: np.dtype) -> Mapping[Any, Any]:
    """Return pairs whose old values are as a column holds them: 0.1 must find a float32's 0.1."""
    if dtype.kind != "f":
        return pairs
    return {dtype.type(k).item(): v for k, v in pairs.items() if isinstance(k, Real)}


def _replacing(pairs: Mapping[Any, Any]) -> Change:
    def replace(values: np.ndarray) -> np.ndarray:
        known = _as_stored(pairs, values.dtype)
        replaced = [known.get(value, value) for value in values.tolist()]
        return np.array(replaced, dtype=object) if values.dtype == object else as_array(replaced)

    return replace
