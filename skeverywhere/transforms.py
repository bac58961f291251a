"""Picklable maps from raw rows to raw rows, for `Invariance` and `Monotonic`."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._core.checks import is_missing
from skeverywhere._core.parameters import Configurable
from skeverywhere._core.rows import column_names

__all__ = ["Shift", "Swap"]

Change = Callable[[np.ndarray], np.ndarray]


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
        return _change_column(X, self.column, self._shifted)

    def _shifted(self, values: np.ndarray) -> np.ndarray:
        if isinstance(self.by, timedelta | np.timedelta64):
            if values.dtype.kind in "mM":
                return values + np.timedelta64(self.by)
        elif isinstance(self.by, Real) and math.isfinite(self.by):
            if values.dtype == object:
                values = _array([np.nan if is_missing(value) else value for value in values])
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
            X = _change_column(X, column, _replacing(pairs))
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
        return np.array(replaced, dtype=object) if values.dtype == object else _array(replaced)

    return replace


def _array(values: Any) -> np.ndarray:
    """Make an array in which numbers beside strings stay numbers."""
    array = np.asarray(values)
    return np.array(values, dtype=object) if array.dtype.kind == "U" else array


def _change_column(X: Any, column: str | int, change: Change) -> Any:
    if hasattr(X, "columns"):
        return _change_frame(X, column, change)
    X = X if sparse.issparse(X) or isinstance(X, np.ndarray) else _array(X)
    if X.ndim != 2:
        raise ValueError(f"Shift and Swap need a table; the rows have shape {X.shape}.")
    if not isinstance(column, Integral):
        raise ValueError(
            f"Column {column!r} is a name, but the rows are an array. Give its position. If a "
            "Pipeline made the array, pass its steps as preprocessor= instead."
        )
    position = _position(int(column), X.shape[1])
    if sparse.issparse(X):
        X = X.tocsc()
        values = type(X)(change(X[:, [position]].toarray()[:, 0])[:, None])
        return sparse.hstack([X[:, :position], values, X[:, position + 1 :]], format="csr")
    values = change(X[:, position])
    result = X.astype(np.result_type(X, values))
    result[:, position] = values
    return result


def _read_column(X: Any, column: str | int) -> np.ndarray:
    """Return the values that `_change_column` would change."""
    if hasattr(X, "columns"):
        return X[_name(X, column)].to_numpy()
    if sparse.issparse(X):
        return X.tocsc()[:, [column]].toarray()[:, 0]
    return (X if isinstance(X, np.ndarray) else _array(X))[:, int(column)]


def _name(frame: Any, column: str | int) -> Any:
    names = column_names(frame)
    if column not in names and not isinstance(column, Integral):
        raise ValueError(f"There is no column {column!r}. The columns are {names}.")
    return column if column in names else names[_position(int(column), len(names))]


def _change_frame(X: Any, column: str | int, change: Change) -> Any:
    name = _name(X, column)
    old = X[name]
    values = change(old.to_numpy())
    if hasattr(type(X), "with_columns"):  # polars
        values = values.tolist() if values.dtype == object else values
        return X.with_columns(type(old)(name, values, nan_to_null=old.has_nulls()))
    if hasattr(type(X), "set_column"):  # Arrow
        return X.set_column(column_names(X).index(name), name, [values])
    result = X.copy()
    result[name] = _like_pandas_column(old, values)
    return result


def _like_pandas_column(old: Any, values: np.ndarray) -> Any:
    """Keep a column's type where it holds the values: it carries categories and missing values."""
    new = type(old)(values, index=old.index, dtype=values.dtype)
    if str(old.dtype) == "category":
        added = new.dropna().drop_duplicates()
        categories = [*old.cat.categories, *added[~added.isin(old.cat.categories)]]
        return new.astype(type(old.dtype)(categories, old.cat.ordered))
    with suppress(TypeError, ValueError, OverflowError):
        kept = new.astype(old.dtype)
        if kept.dropna().tolist() == new.dropna().tolist():
            return kept
    return new


def _position(column: int, n_columns: int) -> int:
    if not -n_columns <= column < n_columns:
        raise ValueError(f"There is no column {column}: the rows have {n_columns} columns.")
    return column % n_columns
