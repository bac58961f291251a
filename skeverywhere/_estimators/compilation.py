"""From an estimator's objective and constraints to terms."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.problem import ERROR_BOUND, OBJECTIVE, Key, Term
from skeverywhere._core.sample import Sample
from skeverywhere.constraints import Constraint, positive_where_hard
from skeverywhere.objectives import Objective
from skeverywhere.tolerances import Tolerance, evaluate_tolerance

BOUND = (ERROR_BOUND, 0)


@dataclass(frozen=True, eq=False)
class Requirements:
    """What a fit asked of each row, kept so that other rows can be checked against it."""

    loss: RowLoss
    tolerance: Tolerance
    constraints: Mapping[str, Constraint]

    def terms(self, sample: Sample, name: str | None) -> list[Term]:
        if name is None:
            return [sample.term(self.loss, tolerance=evaluate_tolerance(self.tolerance, sample))]
        if name not in self.constraints:
            raise ValueError(
                f"There is no constraint {name!r}; the fitted ones are {list(self.constraints)}."
            )
        return self.constraints[name]._terms(sample)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In constraint {name!r}: {error}") from error


def compile_constraints(constraints: Mapping[str, Constraint], train: Sample) -> dict[Key, Term]:
    terms: dict[Key, Term] = {}
    for name, constraint in constraints.items():
        with _blaming(name):
            parts = constraint._terms(constraint._own_sample(train))
        terms.update({(name, part): term for part, term in enumerate(parts)})
        binds = any(term.threshold.isfinite().any() for term in parts)
        if not any(train.group.gather(binds)):
            warnings.warn(
                f"Constraint {name!r} asks nothing of any training row. If it has a transform, "
                "check that its columns and values occur in the rows and reach the model.",
                stacklevel=2,
            )
    return terms


def compile_objective(objective: Any, train: Sample) -> Term:
    if isinstance(objective, Objective):
        return objective._term(train)
    return train.term(train.task.loss if objective is None else CallableLoss(objective), cost=1.0)


def with_error_bound(
    objective: Term, errors: Term, train: Sample, tolerance: float | np.ndarray, gamma: float
) -> dict[Key, Term]:
    """Return the terms of the objective and the error bound: one, if they share their loss."""
    bounds = None
    if np.isfinite(tolerance).any() or np.ndim(tolerance):
        bounds = train.per_row(positive_where_hard(tolerance, gamma))
    bound = replace(errors, cost=0.0, tolerance=bounds, gamma=gamma)
    if errors is objective:
        return {BOUND: replace(bound, cost=objective.cost)}
    return {(OBJECTIVE, 0): objective, BOUND: bound}
