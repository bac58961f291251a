"""Picklable maps from raw rows to raw rows, for `Invariance` and `Monotonic`."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

__all__ = ["Shift", "Swap"]

Change = Callable[[np.ndarray], np.ndarray]


class Shift(BaseEstimator):
    """Add a constant to one column.

    Parameters
    ----------
    column : str or int
        The column's name in a DataFrame, or its position.
    by : float
        The amount to add, in the column's raw units.

    Examples
    --------
    >>> from skeverywhere import Shift
    >>> Shift(1, by=0.5)([[1, 2], [3, 4]])
    array([[1. , 2.5],
           [3. , 4.5]])
    """

    def __init__(self, column: str | int, by: float) -> None:
        self.column = column
        self.by = by

    def __call__(self, X: Any) -> Any:
        """Return a copy of `X` with the column shifted."""

        def shift(values: np.ndarray) -> np.ndarray:
            try:
                return values.astype(np.float64) + self.by
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"Cannot add {self.by!r} to column {self.column!r}: both must be numeric. "
                    "For categories, use Swap."
                ) from error

        return _change_column(X, self.column, shift)


class Swap(BaseEstimator):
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
        if not all(isinstance(pairs, Mapping) for pairs in self.mapping.values()):
            raise ValueError(f"Swap takes {{column: {{old: new}}}}; got {self.mapping!r}.")
        for column, pairs in self.mapping.items():
            X = _change_column(X, column, _replacing(pairs))
        return X


def _replacing(pairs: Mapping[Any, Any]) -> Change:
    def replace(values: np.ndarray) -> np.ndarray:
        replaced = [pairs.get(value, value) for value in values.tolist()]
        return np.array(replaced, dtype=object if values.dtype == object else None)

    return replace


def _change_column(X: Any, column: str | int, change: Change) -> Any:
    if hasattr(X, "columns"):
        return _change_frame(X, column, change)
    X = X if sparse.issparse(X) else np.asarray(X)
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


def _change_frame(X: Any, column: str | int, change: Change) -> Any:
    names = list(X.columns)
    if column not in names and not isinstance(column, Integral):
        raise ValueError(f"There is no column {column!r}. The columns are {names}.")
    name = column if column in names else names[_position(int(column), len(names))]
    values = change(X[name].to_numpy())
    if hasattr(X, "with_columns"):  # polars
        values = values.tolist() if values.dtype == object else values
        return X.with_columns(type(X[name])(name, values))
    result = X.copy()
    result[name] = values
    if str(X[name].dtype) == "category":  # Trees read the categories from the type.
        known = X[name].cat.categories
        added = result[name].dropna().drop_duplicates()
        categories = [*known, *added[~added.isin(known)]]
        result[name] = result[name].astype(type(X[name].dtype)(categories, X[name].cat.ordered))
    return result


def _position(column: int, n_columns: int) -> int:
    if not -n_columns <= column < n_columns:
        raise ValueError(f"There is no column {column}: the rows have {n_columns} columns.")
    return column % n_columns
