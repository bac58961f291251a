"""A table's columns and their allowed values, with rows as points of float coordinates."""

import datetime
import difflib
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from skeverywhere._core.checks import is_missing
from skeverywhere._core.rows import column_names, unwrap_tensor

MISSING_SHARE = 0.1  # Of a sample, in each column that may be missing.
DATES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
BOOLEANS = (bool, np.bool_)


class Axis(NamedTuple):
    """One column. A number is its own coordinate, and a label has its position among `labels`."""

    key: Any  # A name, or a position.
    low: float
    high: float
    levels: tuple[float, ...] | None = None  # The allowed coordinates, rising; None: an interval.
    labels: tuple[Any, ...] | None = None
    ordered: bool = True
    missing: bool = False  # Whether a missing value, whose coordinate is NaN, is allowed.
    # How the column was stored, since estimators tell these apart.
    dtype: str = "float"  # Or int, bool, object, str, string, category; null if it had no value.
    categories: tuple[Any, ...] | None = None  # Of a categorical dtype, the unused ones too.
    missing_is_none: bool = False

    @classmethod
    def of(cls, key: Any, column: Any) -> "Axis":
        """Return the range or the categories of a column."""
        values = np.asarray(column)
        _refuse_dates(key, {values.dtype.type})
        categories, ordered = _categories(column)
        if values.dtype.kind in "iuf" and categories is None:
            return cls._of_numbers(key, values)
        distinct = _distinct(key, values)
        known = [plain(value) for value in distinct if not is_missing(value)]
        kinds = set(map(type, known))
        _refuse_dates(key, kinds)
        missing = len(known) < len(distinct)
        axis = cls(key, 0.0, 0.0, missing=missing, missing_is_none=None in distinct)
        if categories:
            dtype = "category" if known else "null"
            axis = axis._replace(dtype=dtype, categories=categories, ordered=ordered)
            return axis.with_values(known or categories[:1])
        if kinds == {bool}:
            return axis._replace(dtype="bool").with_values(known)
        if all(issubclass(kind, Real | Decimal) for kind in kinds):
            return cls._of_numbers(key, np.array([*known, *[np.nan] * missing], dtype=float))
        stored = {"str": "str", "string": "string", "Categorical": "category"}
        dtype = stored.get(str(getattr(column, "dtype", "")).partition("(")[0], "object")
        return axis._replace(dtype=dtype, labels=(), ordered=False).with_values(known)

    @classmethod
    def _of_numbers(cls, key: Any, values: np.ndarray) -> "Axis":
        known = values[~np.isnan(values)]
        missing = len(known) < len(values)
        if not len(known):
            return cls(key, 0.0, 0.0, missing=missing, dtype="null")
        low, high = float(known.min()), float(known.max())
        if not np.isfinite(high - low):
            raise ValueError(
                f"Column {key!r} has an infinite value or range. Clip it, or mark the value as "
                "missing with NaN."
            )
        dtype = "float" if values.dtype.kind == "f" else "int"
        return cls(key, low, high, missing=missing, dtype=dtype)

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or self.categories is not None

    @property
    def allowed(self) -> tuple[Any, ...]:
        """The raw values of an axis with levels."""
        if self.labels is not None:
            return self.labels
        kind = {"bool": bool, "int": int}.get(self.dtype, float)
        levels = self.levels or ()
        return tuple(kind(level) if kind(level) == level else level for level in levels)

    def with_values(self, values: Iterable[Any]) -> "Axis":
        """Return the same kind of column, allowing just these raw values."""
        distinct = set(values)
        if not self.has_labels:
            levels = tuple(sorted(map(float, distinct)))
            return self._replace(low=levels[0], high=levels[-1], levels=levels)
        order = self.categories or sorted(distinct, key=lambda label: (str(label), repr(label)))
        labels = tuple(label for label in order if label in distinct)
        levels = tuple(map(float, range(len(labels))))
        return self._replace(low=0.0, high=levels[-1], levels=levels, labels=labels)

    def union(self, other: "Axis") -> "Axis":
        """Return the axis of two shards of one column."""
        first, second = (other, self) if self.dtype == "null" else (self, other)
        first = first._replace(
            missing=self.missing or other.missing,
            missing_is_none=self.missing_is_none or other.missing_is_none,
        )
        if second.dtype == "null":
            return first
        if first.has_labels != second.has_labels or first.ordered != second.ordered:
            raise ValueError(f"Column {self.key!r} has different types in different shards.")
        if first.categories != second.categories:
            if first.ordered:
                raise ValueError(f"Column {self.key!r} needs the same categories in every shard.")
            both = {*(first.categories or first.allowed), *(second.categories or second.allowed)}
            first = first._replace(categories=tuple(sorted(both, key=str)))
        if first.levels is not None and second.levels is not None:
            return first.with_values(first.allowed + second.allowed)
        low, high = min(self.low, other.low), max(self.high, other.high)
        return first._replace(low=low, high=high, levels=None)

    def coordinates(self, column: Any) -> np.ndarray:
        """Return NaN for a missing value, and −1 for a label that is not among `labels`."""
        if hasattr(column, "cat") and hasattr(column.cat, "codes"):  # pandas, with −1 for missing.
            return np.append(self.coordinates(column.cat.categories), np.nan)[column.cat.codes]
        values = np.asarray(column)
        _refuse_dates(self.key, {values.dtype.type})
        if self.labels is None and values.dtype.kind in "biuf":
            return values.astype(np.float64)
        known = [value for value in _distinct(self.key, values) if not is_missing(value)]
        if self.labels is None:
            for kind in set(map(type, known)):
                if not issubclass(kind, (Real, Decimal, *BOOLEANS)):
                    raise ValueError(f"Column {self.key!r} must hold numbers, not {kind.__name__}.")
            found = dict(zip(known, known, strict=True))
        else:
            found = dict.fromkeys(known, -1) | {label: i for i, label in enumerate(self.labels)}
        return np.array([found.get(value, np.nan) for value in values.tolist()], dtype=np.float64)

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the raw values at coordinates: the inverse of `coordinates`."""
        if self.levels is None:
            return coordinates
        table = self.allowed
        if self.labels is None and (self.dtype != "bool" or not self.missing):
            with np.errstate(invalid="ignore"):
                typed = coordinates.astype(np.array(table).dtype)
            return typed if np.array_equal(typed, coordinates) else coordinates
        gap = None if self.missing_is_none else np.nan
        if not np.isin(coordinates[~np.isnan(coordinates)], self.levels).all():
            raise ValueError(f"Column {self.key!r} has a value that is not among {table}.")
        # NaN sorts last, where the missing value is.
        return np.fromiter((*table, gap), object)[np.searchsorted(self.levels, coordinates)]

    def contains(self, coordinates: np.ndarray) -> np.ndarray:
        if self.levels is None:
            inside = (self.low <= coordinates) & (coordinates <= self.high)
        else:
            inside = np.isin(coordinates, self.levels)
        return inside | (np.isnan(coordinates) & self.missing)


@dataclass(frozen=True)
class Domain:
    """Every column of a table, in the table's order."""

    axes: tuple[Axis, ...]
    container: str = "numpy"  # Or pandas, polars, pyarrow.

    @classmethod
    def of(cls, X: Any) -> Self:
        axes = tuple(Axis.of(key, column) for key, column in columns(X))
        if not axes or not all(axis.missing or axis.dtype != "null" for axis in axes):
            raise ValueError("A domain needs at least one row and one column.")
        if not hasattr(X, "columns"):
            return cls(axes)
        package = type(X).__module__.partition(".")[0]
        return cls(axes, package if package in ("polars", "pyarrow") else "pandas")

    @classmethod
    def merge(cls, shards: Sequence["Domain"]) -> Self:
        """Return the domain of a table, from those of its shards of rows."""
        axes = shards[0].axes
        for shard in shards[1:]:
            if shard.keys != shards[0].keys:
                raise ValueError("Every shard must have the same columns, in the same order.")
            axes = tuple(map(Axis.union, axes, shard.axes))
        return cls(axes, shards[0].container)

    @property
    def keys(self) -> list[Any]:
        return [axis.key for axis in self.axes]

    @property
    def low(self) -> np.ndarray:
        return np.array([axis.low for axis in self.axes], dtype=float)

    @property
    def high(self) -> np.ndarray:
        return np.array([axis.high for axis in self.axes])

    @property
    def _is_boolean(self) -> bool:
        return all(
            a.dtype == "bool" and not a.missing and a.levels in ((0,), (1,), (0, 1))
            for a in self.axes
        )

    def axis(self, column: Any) -> int:
        """Return the position of a column, given by name or by position."""
        return position(column, self.keys)

    def is_too_short(self, axis: int | None, order: int) -> bool:
        """Say whether an axis has too few values for a difference of this order."""
        if axis is None:
            return False
        along = self.axes[axis]
        return along.low == along.high if along.levels is None else len(along.levels) <= order

    def points(self, X: Any) -> np.ndarray:
        """Return the coordinates of rows, of shape (n_rows, n_columns)."""
        found = [column for _, column in columns(X)]
        if len(found) != len(self.axes):
            raise ValueError(f"X has {len(found)} columns, but the domain has {len(self.axes)}.")
        return np.array(list(map(Axis.coordinates, self.axes, found))).T

    def rows(self, points: np.ndarray) -> Any:
        """Return raw rows in the training rows' container, dense where those were sparse."""
        points = np.array(points, dtype=np.float64)
        if self.container == "numpy" and all(axis.labels is None for axis in self.axes):
            return points.astype(bool) if self._is_boolean else points
        values = map(Axis.values, self.axes, points.T)
        if self.container == "numpy":
            return np.column_stack([column.astype(object) for column in values])
        library = importlib.import_module(self.container)
        make, frame = FRAMES[self.container]
        pairs = zip(self.axes, values, strict=True)
        return getattr(library, frame)({a.key: make(library, a, column) for a, column in pairs})

    def at(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the points at these quantiles of each axis, from 0 to 1."""
        low, high = self.low, self.high
        points = low + quantiles * (high - low)
        np.copyto(points, high, where=(quantiles == 1) | (points > high))
        for j, axis in enumerate(self.axes):
            if axis.levels is not None:
                index = (quantiles[:, j] * len(axis.levels)).astype(int)
                points[:, j] = np.take(axis.levels, index, mode="clip")
        return points

    def with_missing(self, points: np.ndarray, rng: Any) -> np.ndarray:
        """Blank a random share of the values that may be missing, in place."""
        for j, axis in enumerate(self.axes):
            if axis.missing:
                points[rng.random(len(points)) < MISSING_SHARE, j] = np.nan
        return points

    def project(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest points of the domain. A value that may not be missing goes low."""
        low = self.low
        points = np.clip(points, low, self.high)
        for j, axis in enumerate(self.axes):
            if axis.levels is not None:
                levels = np.array(axis.levels)
                nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, points[:, j])]
                points[:, j] = np.where(np.isnan(points[:, j]), np.nan, nearest)
        return np.where(np.isnan(points) & [not a.missing for a in self.axes], low, points)


def position(column: Any, keys: Sequence[Any]) -> int:
    """Find a column among a table's keys. A name comes before a position."""
    if not isinstance(column, (*BOOLEANS, float, np.ndarray)):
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
    raise ValueError(f"There is no column {column!r}. {hint}")


def listed(values: Sequence[Any], most: int = 10) -> str:
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(repr, values[:most])) + rest


def plain(value: Any) -> Any:
    """Return a NumPy scalar as Python's own."""
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def columns(X: Any) -> Iterable[tuple[Any, Any]]:
    """Return each column with its key. Only one column of a sparse matrix is dense at a time."""
    if hasattr(X, "columns"):
        names = list(map(plain, column_names(X)))
        if len(set(names)) < len(names):
            raise ValueError("A domain needs columns with distinct names.")
        return [(name, X[name]) for name in names]
    if sparse.issparse(X):
        matrix = sparse.csc_array(X)
        return ((j, _dense_column(matrix, j)) for j in range(matrix.shape[1]))
    table = np.asarray(unwrap_tensor(X))
    if table.dtype.kind in "US":  # NumPy would make text of the numbers in a list of mixed rows.
        table = np.asarray(X, dtype=object)
    if table.ndim != 2:
        raise ValueError(f"A domain needs a table of rows and columns; got shape {table.shape}.")
    return enumerate(table.T)


def _dense_column(matrix: sparse.csc_array, j: int) -> np.ndarray:
    column = np.zeros(matrix.shape[0], dtype=matrix.dtype)
    span = slice(matrix.indptr[j], matrix.indptr[j + 1])
    np.add.at(column, matrix.indices[span], matrix.data[span])
    return column


def _categories(column: Any) -> tuple[tuple[Any, ...] | None, bool]:
    """Return the categories of a pandas Categorical or a polars Enum, and if they are ordered."""
    dtype = getattr(column, "dtype", None)
    categories = getattr(dtype, "categories", None)
    if categories is None or not hasattr(categories, "to_list"):
        return None, False
    return tuple(map(plain, categories.to_list())), bool(getattr(dtype, "ordered", True))


def _distinct(key: Any, values: np.ndarray) -> set[Any]:
    try:
        return set(values.tolist())
    except TypeError as error:
        raise ValueError(f"Column {key!r} must hold numbers or labels: {error}.") from error


def _refuse_dates(key: Any, kinds: set[type]) -> None:
    if any(issubclass(kind, DATES) for kind in kinds):
        raise ValueError(
            f"Column {key!r} holds dates or times, which a domain cannot. Convert them to numbers, "
            "such as days since a start."
        )


def _pandas_column(pandas: Any, axis: Axis, values: np.ndarray) -> Any:
    if axis.categories is not None:
        return pandas.Categorical(values, list(axis.categories), ordered=axis.ordered)
    if values.dtype != object:
        return values
    dtype = "boolean" if axis.dtype == "bool" else axis.dtype
    return pandas.Series(values, dtype=dtype)


def _polars_column(polars: Any, axis: Axis, values: np.ndarray) -> Any:
    if values.dtype != object:
        return polars.Series(values, nan_to_null=True)
    dtype = {"bool": polars.Boolean, "category": polars.Categorical}.get(axis.dtype, polars.String)
    if axis.categories is not None:
        dtype = polars.Enum(axis.categories)
    return polars.Series([None if is_missing(value) else value for value in values], dtype=dtype)


def _arrow_column(pyarrow: Any, axis: Axis, values: np.ndarray) -> Any:
    return pyarrow.array(values, from_pandas=True)


FRAMES = {
    "pandas": (_pandas_column, "DataFrame"),
    "polars": (_polars_column, "DataFrame"),
    "pyarrow": (_arrow_column, "table"),
}
