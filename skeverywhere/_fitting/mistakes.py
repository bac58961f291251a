"""Warnings of constraints that cannot do what they seem to. Only a fit gives them."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from numbers import Real

import numpy as np

from skeverywhere._core.problem import Term
from skeverywhere._core.rows import DenseRows
from skeverywhere._core.sample import Sample
from skeverywhere._table.changes import read_column
from skeverywhere.constraints import Constraint
from skeverywhere.transforms import Shift, Swap, _as_stored

LONGEST_SHIFT = 3  # In standard deviations.
BEHIND_A_PIPELINE = "If a Pipeline changed the rows, pass its steps as preprocessor= instead."


def check_transforms(
    name: str, constraint: Constraint, terms: Sequence[Term], sample: Sample
) -> None:
    """Warn of a constraint whose transforms do not suit the rows that it is imposed on."""
    doubts = []
    if not sample.group.total(any(np.isfinite(np.asarray(t.tolerance)).any() for t in terms)):
        doubts.append(
            "asks nothing of any row. If it has a transform, check that its columns and values "
            "occur in the rows and reach the model."
        )
    for transform in constraint._transforms:
        if isinstance(transform, Swap):
            doubts += _unmatched(transform, sample)
        elif isinstance(transform, Shift):
            doubts += _in_raw_units(transform, sample)
    if doubts:
        warnings.warn(f"Constraint {name!r} {' It '.join(doubts)}", stacklevel=4)


def _unmatched(swap: Swap, sample: Sample) -> Iterator[str]:
    for column, pairs in swap.mapping.items():
        values = read_column(sample.X, column)
        present = dict.fromkeys(chain(*sample.group.gather(list(dict.fromkeys(values.tolist())))))
        spellings = {value.strip().lower() for value in present if isinstance(value, str)}
        # One absent value may be a rare category, unless the column spells it in another way.
        absent = [str(v) for v in (*pairs, *pairs.values()) if v not in present]
        is_misspelt = any(value.strip().lower() in spellings for value in absent)
        if is_misspelt or present.keys().isdisjoint(_as_stored(pairs, values.dtype)):
            yield (
                f"swaps {dict(pairs)!r:.200} in column {column!r}, but that column holds "
                f"{str(list(present)[:10])[1:-1]}{' and more' * (len(present) > 10)}. Check the "
                f"spelling and the type. {BEHIND_A_PIPELINE}"
            )


def _in_raw_units(shift: Shift, sample: Sample) -> Iterator[str]:
    if not isinstance(shift.by, Real) or abs(shift.by) <= 1:  # No scaled column is narrower.
        return
    values = read_column(sample.X, shift.column)
    if values.dtype.kind == "f":
        values = values[~np.isnan(values)]
        is_scaled = _looks_scaled(values) and not np.isin(values, [0, 1]).all()
        if is_scaled and abs(shift.by) > min(np.ptp(values), LONGEST_SHIFT):
            yield (
                f"adds {shift.by!r} to column {shift.column!r}, which looks scaled: it runs from "
                f"{values.min():.3g} to {values.max():.3g}. {BEHIND_A_PIPELINE}"
            )


def check_scales(terms: Iterable[Term], train: Sample) -> None:
    """Warn where a Pipeline seems to have scaled the training rows, and not a term's own rows."""
    own = [term.inputs[-1][1] for term in terms]
    own = [rows for rows in own if rows is not train.rows and isinstance(rows, DenseRows)]
    if not own or not isinstance(train.rows, DenseRows):
        return
    data = train.rows.data
    low, high = data.min(axis=0).astype(float), data.max(axis=0).astype(float)
    scaled, width = _looks_scaled(data), high - low
    if not (scaled | (width == 0)).all():
        return
    if any((scaled & ((r.data < low - width) | (r.data > high + width))).any() for r in own):
        warnings.warn(
            "The training rows look scaled, but the X of a constraint or of StayClose lies far "
            f"outside them. {BEHIND_A_PIPELINE}",
            stacklevel=2,
        )


def _looks_scaled(data: np.ndarray) -> np.ndarray:
    """Mark the columns that are as StandardScaler or MinMaxScaler leaves them."""
    if len(data) < 10:
        return np.zeros(data.shape[1:], dtype=bool)
    mean, deviation = data.mean(axis=0, dtype=float), data.std(axis=0, dtype=float)
    standard = np.hypot(mean, deviation - 1) < 1e-6
    return standard | (np.hypot(data.min(axis=0), data.max(axis=0) - 1.0) < 1e-6)
