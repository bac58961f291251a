"""Builds tables, in the containers that users give."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skeverywhere._table.columns import (
    Column,
    as_frame,
    column_names,
    container_of,
    is_frame,
    is_series,
)


def table(container: str, columns: Mapping[Any, Column]) -> Any:
    """Return a frame of that library, or for NumPy an array of objects."""
    if container == "numpy":
        return np.column_stack([column.values.astype(object) for column in columns.values()])
    backend = nw.Implementation.from_string(container)
    is_plain = all(c.categories is None and c.values.dtype != object for c in columns.values())
    if is_plain and backend.is_pandas():  # A series for each column takes several times as long.
        return backend.to_native_namespace().DataFrame({k: c.values for k, c in columns.items()})
    series = {key: _series(backend, key, column).to_native() for key, column in columns.items()}
    return nw.from_dict(series, backend=backend).to_native()  # type: ignore[arg-type]


def row_of_positions(X: Any) -> Any:
    """Return one row with the same columns, in which each holds its own position."""
    if not is_frame(X):
        return np.arange(len(X[0]) if isinstance(X, list | tuple) else np.shape(X)[1])[None]
    names = enumerate(column_names(X))
    return table(container_of(X), {name: Column(np.array([j])) for j, name in names})


def with_columns(frame: Any, columns: Mapping[Any, Column]) -> Any:
    """Return a frame with other columns under some of its names."""
    old = as_frame(frame)
    new = [_series(old.implementation, key, column) for key, column in columns.items()]
    return old.with_columns(*new).to_native() if new else frame


def with_values(frame: Any, name: Any, values: np.ndarray) -> Any:
    """Return a frame with other values in a column, whose type stays if it can hold them."""
    old = as_frame(frame)
    column = Column.of(old.get_column(name))._replace(values=values)
    if not old.implementation.is_pandas_like():
        return with_columns(frame, {name: Column(values)})
    if column.categories is not None:
        return with_columns(frame, {name: column})
    new, dtype = _series(old.implementation, name, Column(values)).to_native(), frame[name].dtype
    with suppress(TypeError, ValueError, OverflowError):
        if (kept := new.astype(dtype)).dropna().tolist() == new.dropna().tolist():
            new = kept
    return old.with_columns(nw.from_native(new, series_only=True)).to_native()


def without_dictionaries(X: Any) -> Any:
    """Decode an Arrow table's dictionaries, whose nulls NumPy would take for a category."""
    if not nw.dependencies.is_pyarrow_table(X):
        return X
    coded = [series for series in as_frame(X).iter_columns() if series.dtype == nw.Categorical]
    return with_columns(X, {series.name: Column.of(series) for series in coded})


def expendable(X: Any) -> Any:
    """Copy raw rows for a preprocessor, which may work in place: constraints read them later."""
    return X.copy() if hasattr(X, "copy") else X


def concatenate(parts: Sequence[Any]) -> Any:
    """Join sets of rows, in the kind of container that the first has."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if sparse.issparse(first):
        return sparse.vstack(parts, format="csr")
    if is_series(first) and all(map(is_series, parts)):
        frames = [nw.from_native(part, series_only=True).alias("x").to_frame() for part in parts]
        return _stacked(frames)["x"].alias(getattr(first, "name", "")).to_native()
    if not is_frame(first):
        return np.concatenate(parts)
    if len(libraries := set(map(container_of, parts))) > 1:
        raise ValueError(f"Rows from {' and '.join(sorted(libraries))} cannot be joined. Use one.")
    return _stacked(list(map(as_frame, parts))).to_native()


def _stacked(frames: list[nw.DataFrame]) -> nw.DataFrame:
    first = frames[0]
    if not first.implementation.is_pandas_like():  # The others insist on equal types.
        casts = [
            nw.col(name).cast(nw.Float64 if dtype.is_numeric() else nw.String)
            for name, dtype in first.schema.items()
            if any(frame.schema[name] != dtype for frame in frames)
        ]
        return nw.concat([frame.with_columns(*casts) for frame in frames])
    joined = nw.maybe_reset_index(nw.concat(frames))
    # pandas falls back to text where the parts' categories differ.
    coded = (Column.of(s) for s in first.iter_columns())
    kept = {
        name: column._replace(values=Column.of(joined.get_column(name)).values)
        for name, column in zip(first.columns, coded, strict=True)
        if column.categories is not None
    }
    return as_frame(with_columns(joined.to_native(), kept))


def _series(backend: Any, name: Any, column: Column) -> nw.Series:
    values, categories = column.values, column.categories
    if categories is not None:  # A label that was not declared must not become a missing value.
        categories = tuple(dict.fromkeys([*categories, *_known(column)]))
    if backend.is_pandas_like():
        # narwhals can name neither pandas' kinds of text nor unordered categories.
        pandas, dtype = backend.to_native_namespace(), None
        if categories is not None:
            dtype = pandas.CategoricalDtype(list(categories), column.ordered)
        elif values.dtype == object:
            dtype = "boolean" if column.dtype == "bool" else column.dtype
        return nw.from_native(pandas.Series(values, dtype=dtype, name=name), series_only=True)
    if values.dtype != object:
        series = nw.new_series(name, values, backend=backend)
        return series.fill_nan(None) if values.dtype.kind == "f" else series
    known = _known(column)
    kind: Any = None if known else nw.String
    if column.dtype == "bool":
        kind = nw.Boolean
    elif column.dtype == "category" and backend.is_polars():
        kind = nw.Categorical if categories is None else nw.Enum(categories)
    return nw.new_series(name, list(map(known.get, values.tolist())), kind, backend=backend)


def _known(column: Column) -> dict[Any, Any]:
    """Map each distinct value that is not missing to itself."""
    distinct = Column(np.fromiter(dict.fromkeys(column.values.tolist()), object))
    return {value: value for value in distinct.values[~distinct.gaps()]}
