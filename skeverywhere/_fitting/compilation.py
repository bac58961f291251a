"""From an estimator's objective and constraints to terms."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import CallableLoss
from skeverywhere._core.problem import BOUND, OBJECTIVE, Key, Term
from skeverywhere._core.rows import DenseRows, SparseRows
from skeverywhere._core.sample import Sample
from skeverywhere.constraints import Constraint
from skeverywhere.objectives import Objective

MOST_COPIED_ENTRIES = 300_000_000  # 2.4 GB, and as much again for the differences.
NEGLIGIBLE = 1e-80  # Below the rounding errors of the smallest targets that a fit accepts.


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In constraint {name!r}: {error}") from error


def compile_constraints(constraints: Mapping[str, Constraint], train: Sample) -> dict[Key, Term]:
    _check_copies(sum(c._n_transforms for c in constraints.values()), train)
    terms: dict[Key, Term] = {}
    for name, constraint in constraints.items():
        with blaming(name):
            parts = constraint._terms(constraint._own_sample(train))
        terms.update({(name, part): term for part, term in enumerate(parts)})
    return terms


def _check_copies(n_transforms: int, train: Sample) -> None:
    # Each transform copies the encoded rows, and takes about five vectors of outputs. Shift and the
    # solvers turn real numbers into float64, but a function may keep an image's bytes.
    data = train.rows.data
    is_array = isinstance(train.rows, DenseRows | SparseRows)
    entries = is_array and (data.size // 8 if data.dtype == np.uint8 else data.size)
    entries += 5 * len(train) * train.task.n_outputs
    if n_transforms > (allowed := max(MOST_COPIED_ENTRIES // entries, 2)):
        raise ValueError(
            f"{n_transforms} transforms need too much memory, as each makes a copy of the "
            f"{len(train):,} rows. Use at most {allowed} over all constraints, or fewer rows. For "
            "a linear model, one Shift for each column is enough."
        )


def check_constraints(
    constraints: Mapping[str, Constraint], terms: Mapping[Key, Term], group: Group
) -> None:
    """Refuse a constraint that cannot be met exactly, and warn of one that asks nothing."""
    for name, constraint in constraints.items():
        parts = [term for key, term in terms.items() if key[0] == name]
        tolerances = np.concatenate([np.asarray(term.tolerance) for term in parts])
        if constraint._bounds_a_distance:
            with blaming(name):
                _refuse_hard_zero(tolerances, parts[0].gamma)
        if not any(group.gather(np.isfinite(tolerances).any())):
            warnings.warn(
                f"Constraint {name!r} asks nothing of any training row. If it has a transform, "
                "check that its columns and values occur in the rows and reach the model.",
                stacklevel=4,
            )


def _refuse_hard_zero(tolerance: float | np.ndarray, gamma: float) -> None:
    if math.isinf(gamma) and np.any(tolerance < NEGLIGIBLE):
        raise ValueError(
            "A tolerance of 0 cannot be met exactly in floating point, as gamma=np.inf demands. "
            "Give every row a small positive tolerance, or use a finite gamma."
        )


def check_scales(terms: Iterable[Term], train: Sample) -> None:
    """Warn where a Pipeline seems to have scaled the training rows, and not a term's own rows."""
    own = [term.inputs[0][1] for term in terms if len(term.inputs) == 1]
    own = [rows for rows in own if rows is not train.rows and isinstance(rows, DenseRows)]
    if not own or not isinstance(train.rows, DenseRows):
        return
    data = train.rows.data
    low, high = data.min(axis=0).astype(float), data.max(axis=0).astype(float)
    standard = (np.abs(data.mean(axis=0)) < 1e-6) & (np.abs(data.std(axis=0) - 1) < 1e-6)
    scaled = standard | ((low == 0) & (np.abs(high - 1) < 1e-12))
    width = high - low
    if len(data) < 10 or not (scaled | (width == 0)).all():
        return
    if any((scaled & ((r.data < low - width) | (r.data > high + width))).any() for r in own):
        warnings.warn(
            "The training rows look scaled, but the rows of a RequiredCases or StayClose lie far "
            "outside them. A Pipeline does not transform those: pass its earlier steps as "
            "preprocessor= instead.",
            stacklevel=2,
        )


def compile_objective(
    objective: Objective | Callable[[Tensor, Tensor], Tensor] | None, train: Sample
) -> Term:
    if isinstance(objective, Objective):
        return objective._term(train)
    return train.term(train.task.loss if objective is None else CallableLoss(objective), cost=1.0)


def with_error_bound(
    objective: Term, errors: Term, train: Sample, tolerance: float | np.ndarray, gamma: float
) -> dict[Key, Term]:
    """Return the terms of the objective and the error bound: one, if they share their loss."""
    _refuse_hard_zero(tolerance, gamma)
    bounds = train.per_row(tolerance) if np.ndim(tolerance) or np.isfinite(tolerance) else None
    bound = replace(errors, cost=0.0, tolerance=bounds, gamma=gamma)
    if errors is objective:
        return {BOUND: replace(bound, cost=objective.cost)}
    return {(OBJECTIVE, 0): objective, BOUND: bound}
