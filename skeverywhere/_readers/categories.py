"""Which columns steps take for categories, and which values they accept."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from skeverywhere._readers.origins import dropped_columns
from skeverywhere._readers.steps import ENCODERS, Walk, transformed, without_warnings
from skeverywhere._readers.trial_rows import TrialRows
from skeverywhere._table.domain import Domain
from skeverywhere._table.frames import row_of_positions


class Route(NamedTuple):
    """How a column reaches an encoder."""

    is_named: bool = True  # A selector of dtypes also picks numbers that were read as text.
    wants_nan: bool = False  # An imputer on the way would not take None for a missing value.


def encoded_columns(step: Any, X: Any) -> dict[int, Route]:
    """Find the columns that reach an encoder as they are or after an imputer, before any fit."""
    try:
        return dict(_encoded(step, X, row_of_positions(X), Route()))
    except (IndexError, KeyError, TypeError, ValueError):
        return {}  # The rows are no table, or fitting the step names the fault.


def _encoded(step: Any, X: Any, positions: Any, route: Route) -> Iterator[tuple[int, Route]]:
    match step:
        case FrozenEstimator():  # It may have learned None as a category.
            inner = _encoded(step.estimator, X, positions, route)
            yield from ((j, found._replace(wants_nan=False)) for j, found in inner)
        case Pipeline():
            for _, inner in step.steps:
                if isinstance(inner, SimpleImputer):
                    route = route._replace(wants_nan=inner.missing_values is not None)
                elif not isinstance(inner, str | None):
                    yield from _encoded(inner, X, positions, route)
                    return
        case ColumnTransformer():
            for _, inner, given in step.transformers:
                columns = given(X) if callable(given) else given
                if isinstance(columns, slice) or (np.ndim(columns) and len(columns)):
                    part, own = (_safe_indexing(each, columns, axis=1) for each in (X, positions))
                    onward = route._replace(is_named=route.is_named and not callable(given))
                    yield from _encoded(inner, part, own, onward)
        case _ if type(step) in ENCODERS:
            yield from ((int(j), route) for j in np.asarray(positions)[0])


def with_columns_selected(step: Any, X: Any) -> Any:
    """Return a clone whose selectors have picked their columns, by the dtypes of these rows."""
    first = step = clone(step)
    while isinstance(first, Pipeline):
        first = first.steps[0][1]
    if isinstance(first, ColumnTransformer):
        parts = first.transformers
        first.transformers = [(name, t, c(X) if callable(c) else c) for name, t, c in parts]
    return step


def with_sets(steps: Sequence[Any], domain: Domain) -> Domain:
    """Return the domain with the rows' whole numbers as a set, wherever steps encode them."""
    axes = list(domain.axes)
    while steps and any(axis.codes for axis in axes):
        # The walk ends at the first encoder of an interval, so those behind it take another.
        present = replace(domain, axes=tuple(axis._replace(missing=False) for axis in axes))
        walk = Walk(trials := TrialRows.of(present, dropped_columns(steps, present)))
        with suppress(TypeError, ValueError):
            walk.chain(steps, present.rows(trials.points))
        if not (encoded := [j for j in walk.encoded if axes[j].codes]):
            break
        for j in encoded:
            dtype = "object" if axes[j].dtype == "object" else "int"
            axes[j] = axes[j]._replace(dtype=dtype).with_values(axes[j].codes or ())
    return replace(domain, axes=tuple(axes)).without_codes()


def accepts(steps: Sequence[Any], X: Any) -> bool:
    """Say whether steps take some rows without an error, or a warning of an unknown category."""
    try:
        transformed(without_warnings(steps, strict=True), X)
    except (KeyError, TypeError, ValueError):
        return False
    return True
