"""From an estimator's objective and constraints to terms."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from torch import Tensor

from skeverywhere._core.losses.base import CallableLoss
from skeverywhere._core.problem import BOUND, OBJECTIVE, Key, Term, error_bound_terms
from skeverywhere._core.rows import DenseRows, SparseRows
from skeverywhere._core.sample import Sample
from skeverywhere._fitting.mistakes import check_transforms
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


def compile_constraints(
    constraints: Mapping[str, Constraint],
    train: Sample,
    *,
    check: bool = True,
    stand_ins: Mapping[str, Sample] = MappingProxyType({}),
) -> dict[Key, Term]:
    """Return the constraints' terms. `check` refuses or warns of what a fit could not use.

    `stand_ins` are fewer rows, on which the constraints that they name ask for just the same.
    """
    shared = (c for k, c in constraints.items() if not (c._has_own_rows or k in stand_ins))
    _check_copies(sum(len(c._transforms) for c in shared), train)
    terms: dict[Key, Term] = {}
    for name, constraint in constraints.items():
        with blaming(name):
            sample = constraint._own_sample(train)
            _check_copies(len(constraint._transforms), stand_ins.get(name, sample))
            parts = constraint._terms(stand_ins.get(name, sample))
            for term in parts if check and constraint._bounds_a_distance else ():
                _refuse_hard_zero(np.asarray(term.tolerance), term.gamma)
        if check:
            check_transforms(name, constraint, parts, sample)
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
            f"{len(train):,} rows. Use at most {allowed} over all constraints, or fewer rows. "
            "Increasing and Decreasing need no copies."
        )


def _refuse_hard_zero(tolerance: float | np.ndarray, gamma: float) -> None:
    if math.isinf(gamma) and np.any(tolerance < NEGLIGIBLE):
        raise ValueError(
            "A tolerance of 0 cannot be met exactly in floating point, as gamma=np.inf demands. "
            "Give every row a small positive tolerance, or use a finite gamma."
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
    terms = error_bound_terms(replace(errors, tolerance=bounds, gamma=gamma))
    if errors is objective and len(terms) == 1:
        return {BOUND: replace(terms[BOUND], cost=objective.cost)}
    return {(OBJECTIVE, 0): objective, **terms}
