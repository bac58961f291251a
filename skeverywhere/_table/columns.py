"""Reads the columns of a table, whatever holds them."""

import difflib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from narwhals.exceptions import DuplicateError
from scipy import sparse

from skeverywhere._table.values import is_missing, listed, plain


class NoSuchColumnError(ValueError):
    """A name or a position that a table does not have."""


class UnreadableValueError(ValueError, TypeError):
    """A value such as a list or a dict, for which scikit-learn raises a TypeError."""


class Column(NamedTuple):
    """A column's values, and how they are stored if they are objects."""

    values: np.ndarray
    dtype: str = "object"  # Or bool, str, string, category, or a type of dates in pandas.
    categories: tuple[Any, ...] | None = None  # Those declared, the unused ones too.
    ordered: bool = False

    @classmethod
    def of(cls, series: Any) -> "Column":
        """Read a series of narwhals."""
        dtype = series.dtype
        if dtype.is_temporal():  # An array of dates would lose their time zone.
            is_pandas = series.implementation.is_pandas()
            values = np.fromiter(series.to_list(), object, len(series))
            return cls(values, str(series.to_native().dtype) if is_pandas else "object")
        if dtype not in (nw.Categorical, nw.Enum):
            # pandas has three kinds of text, each with its own missing value. narwhals has one.
            native = str(getattr(series.to_native(), "dtype", ""))
            return cls(series.to_numpy(), native if native in ("str", "string") else "object")
        # As an array, an Arrow dictionary has a category in place of each null.
        if series.implementation.is_pyarrow() or (values := series.to_numpy()).dtype != object:
            values = np.fromiter(series.to_list(), object, len(series))
        column = cls(values, "category")
        if isinstance(dtype, nw.Enum):
            return column._replace(categories=tuple(map(plain, dtype.categories)), ordered=True)
        # polars shares its categories between columns, and pandas hides those of an Arrow type.
        if not series.implementation.is_polars():
            with suppress(AttributeError):
                categories = tuple(map(plain, series.cat.get_categories().to_list()))
                ordered = nw.is_ordered_categorical(series)
                return column._replace(categories=categories, ordered=ordered)
        return column

    def distinct(self, key: Any) -> set[Any]:
        try:
            return set(self.values.tolist())
        except TypeError as error:
            raise UnreadableValueError(
                f"Column {key!r} must hold numbers or labels: each argument must be a string or a "
                f"number ({error})."
            ) from error

    def gaps(self) -> np.ndarray:
        """Mark the missing values."""
        if self.values.dtype != object:
            return self.values != self.values
        try:
            return (self.values != self.values) | np.equal(self.values, np.array(None))
        except (TypeError, ValueError):  # pandas' NA is neither true nor false.
            return np.fromiter(map(is_missing, self.values), bool, len(self.values))


def unwrap_tensor(values: Any) -> Any:
    """Return a torch tensor as an array, and anything else as it is."""
    if not torch.is_tensor(values):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def is_frame(X: Any) -> bool:
    return type(X) is not np.ndarray and nw.dependencies.is_into_dataframe(X)  # That is slow.


def is_series(X: Any) -> bool:
    return nw.dependencies.is_into_series(X)


def as_frame(X: Any) -> nw.DataFrame:
    try:
        return nw.from_native(X, eager_only=True)
    except DuplicateError as error:
        raise ValueError(f"A table needs columns with distinct names. {error}") from None


def as_array(X: Any) -> np.ndarray:
    """Return an array in which numbers beside text stay numbers."""
    array = np.asarray(unwrap_tensor(X))
    return np.array(X, dtype=object) if array.dtype.kind in "US" else array


def container_of(X: Any) -> str:
    """Name the library of a frame. Any other table counts as NumPy's."""
    return as_frame(X).implementation.value if is_frame(X) else "numpy"


def column_names(frame: Any) -> list[Any]:
    return list(map(plain, as_frame(frame).columns))


def columns(X: Any) -> Iterable[tuple[Any, Column]]:
    """Yield each column with its key. Only one column of a sparse matrix is dense at a time."""
    if is_frame(X):
        return ((plain(series.name), Column.of(series)) for series in as_frame(X).iter_columns())
    if sparse.issparse(X):
        matrix = sparse.csc_array(X)
        return ((j, Column(_dense_column(matrix, j))) for j in range(matrix.shape[1]))
    if (table := as_array(X)).ndim != 2:
        raise ValueError(f"A domain needs a table of rows and columns; got shape {table.shape}.")
    return enumerate(map(Column, table.T))


def condensed_columns(X: Any) -> Iterable[tuple[Any, Column]]:
    """Yield each column's values in any order, with one zero for those that are not stored."""
    if not sparse.issparse(X):
        return columns(X)
    matrix = sparse.csc_array(X, copy=True)
    matrix.sum_duplicates()
    zero, stored = np.zeros(1, matrix.dtype), np.split(matrix.data, matrix.indptr[1:-1])
    return enumerate(Column(np.append(v, zero[: X.shape[0] - len(v)])) for v in stored)


def distinct_values(X: Any, j: int) -> Column:
    """Return the values of the column at a position, with few repeats if that is quick."""
    if not is_frame(X):
        return Column(X.tocsr()[:, [j]].data if sparse.issparse(X) else as_array(X)[:, j])
    series = as_frame(X)[:, j]
    return Column.of(series if series.dtype == nw.Object else series.unique())


def text_columns(X: Any) -> tuple[int, ...]:
    """Return the positions of a frame's columns that hold anything but numbers and booleans."""
    if not is_frame(X):
        return ()

    def is_text(series: Any) -> bool:
        if series.dtype.is_numeric() or series.dtype == nw.Boolean:
            return False
        return not all(isinstance(v, Real) or is_missing(v) for v in series.head(100).to_list())

    return tuple(j for j, series in enumerate(as_frame(X).iter_columns()) if is_text(series))


def _dense_column(matrix: sparse.csc_array, j: int) -> np.ndarray:
    column = np.zeros(matrix.shape[0], dtype=matrix.dtype)
    span = slice(matrix.indptr[j], matrix.indptr[j + 1])
    np.add.at(column, matrix.indices[span], matrix.data[span])
    return column


def records(X: Any) -> Any:
    """Return a frame as a list of dicts and a series as a list, which are read by position."""
    if is_frame(X):
        return as_frame(X).rows(named=True)
    return nw.from_native(X, series_only=True).to_list() if is_series(X) else X


def position(column: Any, keys: Sequence[Any]) -> int:
    """Find a column among a table's keys. A name comes before a position."""
    if not isinstance(column, bool | np.bool_ | float | np.ndarray):
        if column in keys:
            return keys.index(column)
        if isinstance(column, Integral) and -len(keys) <= int(column) < len(keys):
            return int(column) % len(keys)
    hint = f"Give a position from 0 to {len(keys) - 1}"
    if names := [key for key in keys if isinstance(key, str)]:
        close = difflib.get_close_matches(str(column), names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"{hint}, or one of {listed(names)}."
    else:
        hint += ": the columns have no names."
    raise NoSuchColumnError(f"There is no column {column!r}. {hint}")
