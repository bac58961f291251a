"""Warnings of constraints that cannot do what they seem to. Only a fit gives them."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from numbers import Real

import numpy as np

from skeverywhere._core.problem import Term
from skeverywhere._core.sample import Sample
from skeverywhere._table.changes import read_column
from skeverywhere.constraints import Constraint
from skeverywhere.transforms import Shift, Swap, _as_stored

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
            doubts += _too_long(transform, sample)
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


def _too_long(shift: Shift, sample: Sample) -> Iterator[str]:
    if not isinstance(shift.by, Real) or abs(shift.by) <= 1:
        return
    values = read_column(sample.X, shift.column)
    values = values[~np.isnan(values)] if values.dtype.kind == "f" else np.empty(0)
    if not np.isin(values, [0, 1]).all() and abs(shift.by) > np.ptp(values):
        yield (
            f"adds {shift.by!r} to column {shift.column!r}, which runs only from "
            f"{values.min():.3g} to {values.max():.3g}. {BEHIND_A_PIPELINE}"
        )
