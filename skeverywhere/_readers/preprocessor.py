"""Reading through a fitted preprocessor, so that a proof about a model speaks of raw columns."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.claim import Readout
from skeverywhere._readers.origins import dropped_columns
from skeverywhere._readers.steps import (
    UnreadableError,
    Walk,
    dense,
    numbers,
    transformed,
    without_warnings,
)
from skeverywhere._readers.trial_rows import TO_MISSING, TrialRows
from skeverywhere._table.domain import Domain
from skeverywhere._table.storing import respelled
from skeverywhere._table.values import spellings_of_missing

LARGEST_ERROR = 1e-3


def read(
    transformers: Sequence[Any],
    domain: Domain,
    to_rows: Callable[[np.ndarray], Any],
    inputs: Domain | None = None,
) -> Readout | str:
    """Return a model's inputs as a function of the domain's coordinates, or why that is not known.

    The types of the steps show that the function has the form of a `Readout`, and trial rows give
    its numbers.

    Parameters
    ----------
    transformers : sequence of estimators
        The fitted steps between raw rows and the model, in order.
    domain : Domain
        The raw columns.
    to_rows : callable
        Makes raw rows from coordinates.
    inputs : Domain, default=None
        The model's own domain, if it reads coordinates.

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> X = np.array([[1.0], [5.0]])
    >>> read([StandardScaler().fit(X)], Domain.of(X), np.array).slopes
    array([0.5])
    """
    trials = TrialRows.of(domain, dropped_columns(transformers, domain))
    walk = Walk(trials)
    try:
        table = dense(walk.chain(transformers, to_rows(trials.points)))
        if inputs is not None:
            labelled = [axis.labels is not None for axis in inputs.axes]
            walk.check_discrete("the model", numbers(table)[:, labelled])
        values = _coordinates(table, inputs)
    except UnreadableError as error:
        return str(error)
    except (TypeError, ValueError) as error:
        return (
            f"the model cannot read every row of the domain ({error}); a domain of values that it "
            "accepts would allow a proof"
        )
    sources, spelled = trials.sources(values), _spelled(transformers, walk, values, inputs)
    for j, offsets in spelled.items():
        sources[np.any(offsets, axis=0)] = j
    # With no steps an input is its column, which trial rows cannot see if that has one value.
    own = [j for j, axis in enumerate(domain.axes) if axis.levels is None and not transformers]
    sources[own] = own
    readout = trials.readout(values, sources, spelled, walk.error + 8 * EPS * len(transformers))
    readout.slopes[own] = 1.0
    if readout.error > LARGEST_ERROR or not trials.confirm(readout, values):
        return (
            "preprocessing loses too many digits on this domain; float64 columns with smaller "
            "offsets would allow a proof"
        )

    def of_rows(rows: Any) -> np.ndarray:
        return _coordinates(dense(transformed(transformers, rows)), inputs)

    return readout._replace(exactly=lambda points: of_rows(to_rows(points)), of_rows=of_rows)


def _coordinates(table: Any, inputs: Domain | None) -> np.ndarray:
    return np.asarray(table, dtype=np.float64) if inputs is None else inputs.points(table)


def _spelled(
    steps: Sequence[Any], walk: Walk, values: np.ndarray, inputs: Domain | None
) -> dict[int, list[np.ndarray]]:
    """Return what else a missing value may add to the inputs, if it is spelled in another way."""
    domain, found = walk.trials.domain, defaultdict(list)
    steps = without_warnings(steps, strict=False) if walk.literal else steps
    usual = walk.trials.moves(values, TO_MISSING)
    for j in sorted(walk.literal):
        known = [np.where(usual.sources == j, usual.offsets, 0.0)]
        for gap in spellings_of_missing():
            # A row that `predict` would refuse breaks no claim.
            with suppress(ImportError, TypeError, ValueError):
                table = dense(transformed(steps, respelled(domain, domain.low, j, gap)))
                offsets = _coordinates(table, inputs)[0] - values[0]
                is_new = not any(np.array_equal(offsets, k, equal_nan=True) for k in known)
                if is_new and (inputs is not None or np.isfinite(offsets).all()):
                    known.append(offsets)
                    found[j].append(offsets)
    return found
