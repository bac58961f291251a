"""The values that each column may take."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state

from skeverywhere._core.checks import check_count
from skeverywhere._table.columns import Column, columns, position
from skeverywhere._table.domain import NARROW, Axis, Domain
from skeverywhere._table.labels import refuse_misspellings
from skeverywhere._table.values import is_missing, listed, plain

__all__ = ["Box"]


class Box:
    """A domain: an interval or a set of values for each raw column, in any combination.

    Parameters
    ----------
    columns : dict
        Keys are names, or positions for arrays. A pair (tuple or list) is an interval of real
        numbers with both its ends, even for a column of integers; equal ends fix the column. A set
        is the allowed values, and allows a missing value if it holds None or NaN. In a fit, a
        column that is not named takes the range or the categories of the training rows and of the
        constraints' rows. Any column allows a missing value if those rows have one there.

    Examples
    --------
    >>> from skeverywhere import Box
    >>> box = Box({"hours": (1, 99), "sex": {"F", "M"}})
    >>> box
    Box({'hours': (1.0, 99.0), 'sex': {'F', 'M'}})
    >>> box.contains(box.sample(3, random_state=0))
    array([ True,  True,  True])
    """

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        if not isinstance(columns, Mapping):
            raise TypeError(
                "Box takes a dict from columns to pairs or sets, such as {'hours': (1, 99)}; got "
                f"{type(columns).__name__}. For the box that rows span, use Box.from_rows."
            )
        axes = tuple(_axis(plain(key), allowed) for key, allowed in columns.items())
        if all(isinstance(axis.key, int) for axis in axes):
            self._domain = Domain(tuple(sorted(axes, key=lambda axis: axis.key)))
        else:
            self._domain = Domain(axes, "pandas")
        self._is_table = False  # Whether it has a table's every column, order and dtypes.

    @classmethod
    def from_rows(cls, X: Any) -> Self:
        """Return the smallest box that holds some rows.

        It keeps their container and dtypes, the order of ordered categories, and which columns
        have missing values. Whole numbers that a model encodes as categories count as a set.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        Box
            The range of each column of numbers, and the values of each other column.

        Examples
        --------
        >>> from skeverywhere import Box
        >>> Box.from_rows([[1, "a"], [3, "b"], [None, "a"]])
        Box({0: (1.0, 3.0) or missing, 1: {'a', 'b'}})
        """
        domain = Domain.of(X, with_codes=True)
        return cls._from_domain(replace(domain, is_sparse=sparse.issparse(X)))

    def sample(self, n: int, random_state: Any = None) -> Any:
        """Draw rows uniformly. A column that may be missing is so in a tenth of them.

        Parameters
        ----------
        n : int
            The number of rows.
        random_state : int, RandomState or None, default=None
            The seed.

        Returns
        -------
        DataFrame or ndarray of shape (n, n_columns)
            The box's own columns: a DataFrame for names, and an array for positions.
        """
        domain, rng = self._domain, check_random_state(random_state)
        if domain.container == "numpy":
            domain = self._to_domain(max([len(domain.axes), *(key + 1 for key in domain.keys)]))
        points = domain.at(rng.random((check_count("n", n, minimum=0), len(domain.axes))))
        return domain.rows(domain.with_missing(points, rng))

    def contains(self, X: Any) -> np.ndarray:
        """Mark the rows that lie in the box. Columns that it does not name may hold anything.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            True for each row inside.
        """
        keys = [key for key, _ in columns(X)]
        named, inside = self._by_position(keys), np.ones(np.shape(X)[0], dtype=bool)
        for j, (_, column) in enumerate(columns(X)):
            if j in named:
                inside &= named[j].contains(named[j].coordinates(column))
        return inside

    @classmethod
    def _from_domain(cls, domain: Domain) -> Self:
        box = cls({})
        box._domain, box._is_table = domain, True
        return box

    def _complete(self, seen: Domain) -> Domain:
        """Fill the unnamed columns from the domain of the training rows."""
        # Rows hold no misspelling, and a training fold may well lack one of their categories.
        for j, axis in ({} if self._is_table else self._by_position(seen.keys)).items():
            known = seen.axes[j].labels
            if known and (unseen := [value for value in axis.allowed if value not in known]):
                raise ValueError(
                    f"The box allows {listed(unseen)} in column {axis.key!r}, which no training "
                    f"row has. They have {listed(known)}."
                )
        return self._over(seen)

    def _over(self, base: Domain) -> Domain:
        """Return another domain, with this box's values in the columns that it names."""
        named = self._by_position(base.keys)
        # An encoder may ignore a misspelt label, and a proof would then be about no real row.
        for j, axis in ({} if self._is_table else named).items():
            if (known := base.axes[j].labels) and not base.axes[j].categories:
                refuse_misspellings(axis.key, known, axis.allowed)
        axes = (_stored_as(named[j], a) if j in named else a for j, a in enumerate(base.axes))
        return replace(base, axes=tuple(axes))

    def _to_domain(self, features: Sequence[Any] | int | None) -> Domain:
        """Lay out the box for an estimator with these feature names, this many, or unknown ones."""
        own = self._domain
        if features is None:
            features = own.keys if own.container != "numpy" else len(own.axes)
        if isinstance(features, Integral | int):
            if self._is_table and len(own.axes) == features:
                return own
            keys, container = list(range(int(features))), "numpy"
        else:
            keys = list(map(plain, features))
            container = "pandas" if own.container == "numpy" else own.container
        if self._is_table and 0 < len(keys) < len(own.axes) and set(keys) < set(own.keys):
            raise ValueError(
                f"The rows have columns that the estimator was not fitted on: "
                f"{listed([key for key in own.keys if key not in keys])}. Leave them out."
            )
        named = self._by_position(keys)
        if unnamed := [key for j, key in enumerate(keys) if j not in named]:
            raise ValueError(
                f"The box must name every column, as there are no rows to complete it from. It "
                f"lacks {listed(unnamed)}. Box.from_rows(X) names them all."
            )
        return Domain(tuple(named[j]._replace(key=key) for j, key in enumerate(keys)), container)

    def _by_position(self, keys: list[Any]) -> dict[int, Axis]:
        named: dict[int, Axis] = {}
        if self._domain.keys == keys:  # Looking each up would take quadratic time.
            return dict(enumerate(self._domain.axes))
        for axis in self._domain.axes:
            j = position(axis.key, keys)
            if named.setdefault(j, axis) is not axis:
                raise ValueError(f"The box names column {keys[j]!r} twice.")
        return named

    def _content(self) -> frozenset[tuple[Any, ...]]:
        return frozenset(
            (a.key, a.low, a.high, a.allowed, a.ordered, a.missing) for a in self._domain.axes
        )

    def __eq__(self, other: object) -> bool:
        return self._content() == other._content() if isinstance(other, Box) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._content())

    def __getstate__(self) -> dict[str, Any]:
        axes = [axis._asdict() for axis in self._domain.axes]
        state = {"axes": axes, "container": self._domain.container, "is_table": self._is_table}
        return state | {"is_sparse": self._domain.is_sparse}

    def __setstate__(self, state: dict[str, Any]) -> None:
        axes = tuple(Axis(**axis) for axis in state["axes"])
        self._domain = Domain(axes, state["container"], state.get("is_sparse", False))
        self._is_table = state["is_table"]

    def __sklearn_clone__(self) -> Self:
        """A box never changes, so clones share it."""
        return self

    def __repr__(self) -> str:
        entries = (f"{axis.key!r}: {_describe(axis)}" for axis in self._domain.axes)
        return f"Box({{{', '.join(entries)}}})"


def _describe(axis: Axis) -> str:
    if axis.levels is None:
        return f"({axis.low!r}, {axis.high!r}){' or missing' * axis.missing}"
    return f"{{{listed([*axis.allowed, *[None] * axis.missing], 50)}}}"


def _axis(key: Any, allowed: Any) -> Axis:
    """Read one entry of a box."""
    if isinstance(allowed, Set):
        if all(map(is_missing, allowed)):
            raise ValueError(f"The set for column {key!r} needs a value that is not missing.")
        axis = Axis.of(key, Column(np.fromiter(allowed, object)))
        known = [plain(value) for value in allowed if not is_missing(value)]
        if all(type(value) is int for value in known):
            axis = axis._replace(dtype="int")
        return axis.with_values(known)
    is_pair = isinstance(allowed, tuple | list) and len(allowed) == 2
    if not is_pair or not all(isinstance(end, Real) and type(end) is not bool for end in allowed):
        raise ValueError(
            f"Column {key!r} needs a pair of numbers (low, high), or a set of the allowed values "
            f"in braces, such as {{'a', 'b'}}; got {allowed!r}."
        )
    low, high = map(float, allowed)
    if not math.isfinite(high - low):
        raise ValueError(f"The interval of column {key!r} needs finite ends; got {allowed!r}.")
    if low > high:
        raise ValueError(f"The interval of column {key!r} has low above high: {allowed!r}.")
    return Axis(key, low, high)


def _stored_as(axis: Axis, column: Axis) -> Axis:
    """Give a box's values the name, dtype and order of a table's column, and its gaps."""
    axis = axis._replace(missing=axis.missing or column.missing)
    if column.is_unknown:
        return axis._replace(key=column.key)
    if axis.levels is None:
        if column.has_labels:
            raise ValueError(
                f"Column {column.key!r} holds categories, so it needs a set of values, not an "
                f"interval. It has {listed(column.allowed)}."
            )
        return axis._replace(
            key=column.key, dtype=(column if column.dtype in NARROW else axis).dtype
        )
    if not column.has_labels and not all(isinstance(value, Real) for value in axis.allowed):
        raise ValueError(
            f"Column {column.key!r} holds numbers, but the box allows {listed(axis.allowed)}."
        )
    if column.categories and (new := [v for v in axis.allowed if v not in column.categories]):
        raise ValueError(
            f"The box allows {listed(new)} in column {column.key!r}, whose categories are "
            f"{listed(column.categories)}."
        )
    return column._replace(missing=axis.missing).with_values(axis.allowed)
