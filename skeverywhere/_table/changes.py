"""Reads or changes one column of a table, which is given by its name or its position."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._table.columns import Column, as_array, as_frame, column_names, is_frame
from skeverywhere._table.frames import with_values

Change = Callable[[np.ndarray], np.ndarray]


def read_column(X: Any, column: str | int) -> np.ndarray:
    """Return the values that `change_column` would change."""
    if is_frame(X):
        return Column.of(as_frame(X).get_column(_name(X, column))).values
    if sparse.issparse(X):
        return X.tocsc()[:, [column]].toarray()[:, 0]
    return (X if isinstance(X, np.ndarray) else as_array(X))[:, int(column)]


def change_column(X: Any, column: str | int, change: Change) -> Any:
    """Return a copy of the rows, in the same container, with a function applied to a column."""
    if is_frame(X):
        return with_values(X, _name(X, column), change(read_column(X, column)))
    X = X if sparse.issparse(X) or isinstance(X, np.ndarray) else as_array(X)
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
        values = type(X)(change(read_column(X, position))[:, None])
        return sparse.hstack([X[:, :position], values, X[:, position + 1 :]], format="csr")
    values = change(X[:, position])
    result = X.astype(np.result_type(X, values))
    result[:, position] = values
    return result


def _name(frame: Any, column: str | int) -> Any:
    names = column_names(frame)
    if column not in names and not isinstance(column, Integral):
        raise ValueError(
            f"There is no column {column!r}. The columns are {names}. If a Pipeline renamed them, "
            "pass its steps as preprocessor= instead."
        )
    return column if column in names else names[_position(int(column), len(names))]


def _position(column: int, n_columns: int) -> int:
    if not -n_columns <= column < n_columns:
        raise ValueError(f"There is no column {column}: the rows have {n_columns} columns.")
    return column % n_columns
