"""A table's columns and their allowed values, with rows as points of float coordinates."""

import datetime
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from skeverywhere._table.columns import Column, columns, condensed_columns, container_of, position
from skeverywhere._table.frames import table
from skeverywhere._table.values import is_missing, listed, plain

MOST_CODES = 10_000  # Whole numbers in a column that an encoder may take for categories.
MISSING_SHARE = 0.1  # Of a sample, in each column that may be missing.
NARROW = ("float16", "float32")  # Steps may compute in the precision of such a column.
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
    # It is float, float32, float16, int, one of `Column.dtype`, or null if there was no value.
    dtype: str = "float"
    categories: tuple[Any, ...] | None = None  # Of a categorical dtype, the unused ones too.
    missing_is_none: bool = False
    codes: tuple[float, ...] | None = None  # The values behind an interval, if they are whole.

    @classmethod
    def of(cls, key: Any, column: Column, *, with_codes: bool = False) -> "Axis":
        """Return the range or the categories of a column."""
        values = column.values
        _refuse_dates(key, values)
        if values.dtype.kind in "iuf":
            return cls._of_numbers(key, values, with_codes)
        distinct = column.distinct(key)
        known = [plain(value) for value in distinct if not is_missing(value)]
        kinds = set(map(type, known))
        missing = len(known) < len(distinct)
        only_none = None in distinct and len(distinct) == len(known) + 1
        axis = cls(key, 0.0, 0.0, missing=missing, missing_is_none=only_none)
        if column.categories:
            # The chunks of an Arrow column each have a dictionary of their own.
            categories = (*column.categories, *sorted({*known} - {*column.categories}, key=str))
            dtype = "category" if known else "null"
            axis = axis._replace(dtype=dtype, categories=categories, ordered=column.ordered)
            return axis.with_values(known or categories[:1])
        if kinds == {bool}:
            return axis._replace(dtype="bool").with_values(known)
        if all(issubclass(kind, Real | Decimal) for kind in kinds):
            numbers = np.array([*known, *[np.nan] * missing], dtype=float)
            axis = cls._of_numbers(key, numbers, with_codes)
            if not known:  # Another shard may show that these are the gaps among labels.
                return axis._replace(missing_is_none=only_none)
            # An encoder that was fitted on objects takes nothing else.
            return axis._replace(dtype="object") if axis.codes else axis
        return axis._replace(dtype=column.dtype, labels=(), ordered=False).with_values(known)

    @classmethod
    def _of_numbers(cls, key: Any, values: np.ndarray, with_codes: bool) -> "Axis":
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
        floats = {2: "float16", 4: "float32"}.get(values.itemsize, "float")
        dtype = floats if values.dtype.kind == "f" else "int"
        codes = _codes(known) if with_codes else None
        return cls(key, low, high, missing=missing, dtype=dtype, codes=codes)

    @property
    def gap(self) -> Any:
        """The missing value among objects."""
        return None if self.missing_is_none else np.nan

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or self.categories is not None

    @property
    def is_unknown(self) -> bool:
        """Whether no value has shown what kind of column it is."""
        return self.dtype == "null" and not self.has_labels

    @property
    def allowed(self) -> tuple[Any, ...]:
        """The raw values of an axis with levels."""
        if self.labels is not None:
            return self.labels
        kind = {"bool": bool, "int": int, "object": int}.get(self.dtype, float)
        levels = self.levels or ()
        return tuple(kind(level) if kind(level) == level else level for level in levels)

    def with_values(self, values: Iterable[Any]) -> "Axis":
        """Return the same kind of column, allowing just these raw values."""
        distinct = set(values)
        if not self.has_labels:
            levels = tuple(sorted(map(float, distinct)))
            return self._replace(low=levels[0], high=levels[-1], levels=levels, codes=None)
        order = self.categories or sorted(distinct, key=lambda label: (str(label), repr(label)))
        labels = tuple(label for label in order if label in distinct)
        levels = tuple(map(float, range(len(labels))))
        return self._replace(low=0.0, high=levels[-1], levels=levels, labels=labels)

    def union(self, other: "Axis") -> "Axis":
        """Return the axis of two shards of one column."""
        first, second = (other, self) if self.dtype == "null" else (self, other)
        gaps = {a.missing_is_none for a in (self, other) if a.missing}
        first = first._replace(
            missing=self.missing or other.missing,
            missing_is_none=gaps == {True},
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
        codes = (
            _codes(np.array(first.codes + second.codes)) if first.codes and second.codes else None
        )
        return first._replace(low=low, high=high, levels=None, codes=codes)

    def covering(self, column: Column) -> "Axis":
        """Return the axis that also allows the values of a column, which may have another type."""
        other = Axis.of(self.key, column, with_codes=self.codes is not None)
        if self.is_unknown:
            return self.union(other)
        axis = self._replace(missing=self.missing or other.missing)
        if other.dtype == "null":
            return axis
        if not self.has_labels:
            numbers = Column(self.coordinates(column))
            if self.levels is None:
                return self.union(Axis.of(self.key, numbers, with_codes=self.codes is not None))
            column = numbers
        # A label that was not declared has no place among the categories, and is left out.
        values = [plain(value) for value in column.distinct(self.key) if not is_missing(value)]
        return axis.with_values([*self.allowed, *values])

    def coordinates(self, column: Column) -> np.ndarray:
        """Return NaN for a missing value, and −1 for a label that is not among `labels`."""
        values = column.values
        _refuse_dates(self.key, values)
        if self.labels is None and values.dtype.kind in "biuf":
            return values.astype(np.float64)
        known = [value for value in column.distinct(self.key) if not is_missing(value)]
        if self.labels is None:
            if others := [v for v in known if not isinstance(v, (Real, Decimal, *BOOLEANS))]:
                raise ValueError(
                    f"Column {self.key!r} must hold numbers, not {type(others[0]).__name__}; it "
                    f"has {listed(sorted(others, key=str), 3)}. Convert them to numbers, with NaN "
                    "for a missing one."
                )
            found = dict(zip(known, known, strict=True))
        else:
            found = dict.fromkeys(known, -1) | {label: i for i, label in enumerate(self.labels)}
        return np.array([found.get(value, np.nan) for value in values.tolist()], dtype=np.float64)

    def column(self, values: np.ndarray) -> Column:
        """Return raw values, stored as the column was."""
        dtype = "category" if self.categories else self.dtype
        if dtype == "object" and self.levels is not None:
            values = values.astype(object)
        return Column(values, dtype, self.categories, self.ordered)

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the raw values at coordinates: the inverse of `coordinates`."""
        if self.levels is None:
            return coordinates
        allowed = self.allowed
        if self.labels is None and (self.dtype != "bool" or not self.missing):
            with np.errstate(invalid="ignore"):
                typed = coordinates.astype(np.array(allowed).dtype)
            return typed if np.array_equal(typed, coordinates) else coordinates
        if not np.isin(coordinates[~np.isnan(coordinates)], self.levels).all():
            raise ValueError(f"Column {self.key!r} has a value that is not among {allowed}.")
        # NaN sorts last, where the missing value is.
        return np.fromiter((*allowed, self.gap), object)[np.searchsorted(self.levels, coordinates)]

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
    is_sparse: bool = field(default=False, compare=False)  # Whether a box's rows were.

    def __getstate__(self) -> dict[str, Any]:
        """Only a box needs `is_sparse`, and it stores that itself."""
        return {"axes": self.axes, "container": self.container}

    @classmethod
    def of(cls, X: Any, *, with_codes: bool = False) -> Self:
        axes = tuple(Axis.of(*pair, with_codes=with_codes) for pair in condensed_columns(X))
        if not axes or not all(axis.missing or axis.dtype != "null" for axis in axes):
            raise ValueError("A domain needs at least one row and one column.")
        return cls(axes, container_of(X))

    @classmethod
    def of_some(cls, X: Any, positions: Container[int]) -> Self:
        """Return a domain that knows only these columns, as far as they can be read."""
        axes = []
        for j, (key, column) in enumerate(condensed_columns(X)):
            axes.append(Axis(key, 0.0, 0.0, dtype="null"))
            with suppress(ValueError):
                axes[j] = Axis.of(key, column) if j in positions else axes[j]
        return cls(tuple(axes), container_of(X))

    @classmethod
    def merge(cls, shards: Sequence["Domain"]) -> Self:
        """Return the domain of a table, from those of its shards of rows."""
        axes = shards[0].axes
        for shard in shards[1:]:
            if shard.keys != shards[0].keys:
                raise ValueError("Every shard must have the same columns, in the same order.")
            axes = tuple(map(Axis.union, axes, shard.axes))
        return cls(axes, shards[0].container)

    def covering(self, X: Any) -> Self:
        """Return the domain that also holds other rows with the same columns."""
        found = (column for _, column in condensed_columns(X))
        return type(self)(tuple(map(Axis.covering, self.axes, found)), self.container)

    def without_codes(self) -> Self:
        return replace(self, axes=tuple(a._replace(codes=None) for a in self.axes))

    @property
    def is_narrow(self) -> bool:
        """Whether steps may compute in float32 or less. One such column narrows its neighbours."""
        return any(axis.dtype in NARROW for axis in self.axes)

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
        pairs = zip(self.axes, points.T, strict=True)
        return table(self.container, {a.key: a.column(a.values(column)) for a, column in pairs})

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

    def draw(self, n: int, stretch: float | np.ndarray, rng: Any) -> np.ndarray:
        """Draw points from the box stretched around its centre, and clip them onto its faces."""
        quantiles = (rng.random((n, len(self.axes))) - 0.5) * stretch + 0.5
        return self.with_missing(self.at(quantiles.clip(0, 1, out=quantiles)), rng)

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


def _codes(numbers: np.ndarray) -> tuple[float, ...] | None:
    if (numbers != np.trunc(numbers)).any() or len(codes := np.unique(numbers)) > MOST_CODES:
        return None
    return tuple(codes.astype(float).tolist())


def _refuse_dates(key: Any, values: np.ndarray) -> None:
    if values.dtype.kind in "mM":
        raise ValueError(
            f"Column {key!r} holds dates or times, which a domain takes only in a frame. Pass one, "
            "or convert them to numbers, such as days since a start."
        )
