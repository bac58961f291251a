"""Follows raw columns through fitted steps, to where they are encoded or dropped."""

from collections import UserList
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing

from skeverywhere._readers.coding import Coding
from skeverywhere._readers.steps import ENCODERS, SELECTORS
from skeverywhere._table.columns import Column
from skeverywhere._table.domain import Domain
from skeverywhere._table.frames import table
from skeverywhere._table.labels import refuse_misspellings
from skeverywhere._table.storing import Storing
from skeverywhere._table.values import is_missing, listed, plain

Origins = Mapping[int, int]  # For each column that still holds a raw column's values, which.
Learned = dict[int, list[np.ndarray]]  # By raw column, the categories of each of its encoders.


def follow(steps: Sequence[Any], origins: Origins, learned: Learned) -> Origins:
    """Return the origins of the steps' output, and add to `learned` on the way."""
    for step in steps:
        match step:
            case None | "passthrough" | Storing() | FunctionTransformer():
                pass
            case FrozenEstimator():
                origins = follow([step.estimator], origins, learned)
            case Coding():
                origins = follow([step.encoder], origins, learned)
            case Pipeline():
                origins = follow([inner for _, inner in step.steps], origins, learned)
            case ColumnTransformer():
                origins = _side_by_side(step, origins, learned)
            case SimpleImputer():  # It drops a column of which it saw no value.
                kept = (i for i, value in enumerate(step.statistics_) if not is_missing(value))
                origins = {k: origins[i] for k, i in enumerate(kept) if i in origins}
            case _ if isinstance(step, SELECTORS):
                kept = step.get_support(indices=True).tolist()
                origins = {k: origins[i] for k, i in enumerate(kept) if i in origins}
            case _:
                for i, j in origins.items() if isinstance(step, ENCODERS) else ():
                    learned.setdefault(j, []).append(step.categories_[i])
                origins = {}
    return origins


def refuse_unknown_labels(steps: Sequence[Any], domain: Domain) -> None:
    """Keep a proof from being about labels that no row has, and that an encoder ignores."""
    learned: Learned = {}
    follow(steps, {j: j for j in range(len(domain.axes))}, learned)
    for j, parts in learned.items():
        axis = domain.axes[j]
        known = [plain(value) for part in parts for value in part if not is_missing(value)]
        if known and axis.labels:
            refuse_misspellings(axis.key, known, axis.labels)
            if not {*axis.labels} & {*known}:
                raise ValueError(
                    f"The box allows {listed(axis.labels)} in column {axis.key!r}, and the "
                    f"estimator was fitted on none of those. It knows {listed(known)}."
                )


def _side_by_side(step: ColumnTransformer, origins: Origins, learned: Learned) -> Origins:
    positions: Any = np.arange(step.n_features_in_)[None]
    if names := list(getattr(step, "feature_names_in_", ())):
        positions = table("pandas", dict(zip(names, map(Column, positions.T), strict=True)))
    found: dict[int, int] = {}
    for inner, own, start in _parts(step, positions):
        part = {k: origins[i] for k, i in enumerate(own) if i in origins}
        found |= {start + k: j for k, j in follow([inner], part, learned).items()}
    return found


def dropped_columns(steps: Sequence[Any], domain: Domain) -> set[int]:
    """Return the raw columns that the first step is known never to read, such as an id."""
    first, *rest = steps or [None]
    if type(first) is Storing:
        return dropped_columns(rest, domain)
    if type(first) is Pipeline:
        return dropped_columns([inner for _, inner in first.steps], domain)
    if type(first) is FrozenEstimator:
        return dropped_columns([first.estimator], domain)
    keys = domain.keys
    if type(first) is not ColumnTransformer or first.n_features_in_ != len(keys):
        return set()
    if list(getattr(first, "feature_names_in_", keys)) != keys:  # It would find them by name.
        return set()
    row = table(domain.container, {key: Column(np.array([j])) for j, key in enumerate(keys)})
    return set(range(len(keys))).difference(*(own for _, own, _ in _parts(first, row)))


def _parts(step: ColumnTransformer, positions: Any) -> Iterator[tuple[Any, list[int], int]]:
    """Yield each part that has outputs, the positions that it reads, and its first output's."""
    for name, inner, given in step.transformers_:
        if (span := step.output_indices_[name]).start < span.stop:
            columns = given.data if isinstance(given, UserList) else given
            yield inner, np.ravel(_safe_indexing(positions, columns, axis=1)).tolist(), span.start
