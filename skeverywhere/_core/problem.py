"""The problem that every objective and constraint compiles to, and its solution."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import RowLoss
from skeverywhere._core.rows import Rows, as_tensor
from skeverywhere._core.tasks import Task
from skeverywhere._table.domain import Domain

# A term's key is (owner, part). The owner is a constraint's name or one of these two, which no
# name can equal. A constraint with several transforms has a part for each. So has a bound for each
# side of a lopsided loss, or each target, and BOUND is then only the first.
Key = tuple[str, int]
ERROR_BOUND = "__tolerance__"
OBJECTIVE = "__objective__"
BOUND: Key = (ERROR_BOUND, 0)

Inputs = tuple[tuple[float, Rows], ...]  # Signs and views.
Outputs = Callable[[Rows], Tensor]


@dataclass(frozen=True, eq=False)
class Term:
    """Σ weight·[cost·ℓ + gamma·max(0, ℓ − threshold)], where ℓ = loss(Σ sign·f(rows), target).

    Tensors are on the CPU and have one entry per row. Weights are positive. An infinite tolerance
    leaves its row free. The target is float64, apart from class indices for a user's function.
    """

    inputs: Inputs
    loss: RowLoss
    target: Tensor
    weight: Tensor
    cost: float = 0.0
    tolerance: Tensor | None = None
    gamma: float = 0.0

    def __len__(self) -> int:
        return self.weight.shape[0]

    @property
    def constrained(self) -> bool:
        return self.tolerance is not None and self.gamma > 0

    @property
    def hard(self) -> bool:
        return self.constrained and math.isinf(self.gamma)

    @cached_property
    def threshold(self) -> Tensor:
        if self.tolerance is None:
            return torch.tensor(math.inf, dtype=torch.float64).expand(len(self))
        if self.tolerance.stride(0) == 0 and self.loss.link.is_identity:  # One number stays one.
            return self.loss.threshold(self.tolerance[:1]).expand(len(self))
        return self.loss.row_threshold(self.tolerance, self.target)

    @property
    def constant(self) -> float:
        """The multiple of the intercept in the loss's argument: 0 for a difference."""
        return math.fsum(sign for sign, _ in self.inputs)

    def sides(self) -> list["Term"]:
        """Return the bound without its cost: one term for each side if lopsided, or each target."""
        losses = [self.loss] if self.tolerance is None else self.loss.sides()
        return [part for loss in losses for part in replace(self, loss=loss, cost=0.0).by_target()]

    def by_target(self) -> list["Term"]:
        """Split a bound whose tolerance has a column for each target. No solver sees such a one."""
        if self.tolerance is None or self.tolerance.ndim == 1:
            return [self]
        columns = enumerate(self.tolerance.T.contiguous())
        return [replace(self, loss=self.loss.on_target(k), tolerance=each) for k, each in columns]

    def extended(self, other: "Term") -> "Term":
        """Return this bound on another's rows too, each of them weighing as much as its own."""
        assert self.tolerance is not None and other.tolerance is not None
        pairs = zip(self.inputs, other.inputs, strict=True)
        share = len(self) / (len(self) + len(other))
        return replace(
            self,
            inputs=tuple((sign, rows.extended(more)) for (sign, rows), (_, more) in pairs),
            target=torch.cat([self.target, other.target]),
            weight=torch.cat([share * self.weight, (1 - share) * other.weight]),
            tolerance=torch.cat([self.tolerance, other.tolerance]),
        )

    def combine(self, outputs: Outputs) -> Tensor:
        """Return the loss's argument, given the model's outputs on each view."""
        first, *rest = (
            sign * outputs(rows) if sign != 1 else outputs(rows) for sign, rows in self.inputs
        )
        return sum(rest, first)

    def losses(self, outputs: Outputs) -> Tensor:
        return self.loss.value(self.combine(outputs), self.target)

    def errors(self, outputs: Outputs) -> Tensor:
        """Return each row's error, in the units of the tolerance."""
        return self.loss.error(self.combine(outputs), self.target)


def error_bound_terms(bound: Term) -> dict[Key, Term]:
    return {(ERROR_BOUND, part): term for part, term in enumerate(bound.sides())}


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise the sum of the terms, plus (alpha/2)·‖penalty_scale·weights‖².

    `train` and `weight` are the training rows and their weights, which sum to 1 over the group.
    `sample_weight` holds the same weights as the user gave them, and `y` the targets, with classes
    as indices. Rows of weight zero are left out of all of them.
    """

    terms: Mapping[Key, Term]
    alpha: float
    intercept: bool
    task: Task
    train: Rows
    y: np.ndarray
    weight: Tensor
    sample_weight: np.ndarray | None
    group: Group
    encode: Callable[[Any], Rows]  # From further raw rows, such as a validation set.
    domain: Domain | None = None  # Of the model's inputs, for a model that reads it.
    penalty_scale: np.ndarray | None = None  # For each weight of a linear model; None means 1.
    is_standardized: bool = False  # Whether alpha is meant for standardised columns.
    is_auxiliary: bool = False  # If it only helps to solve the user's, it gives no warning.

    @property
    def error_bound(self) -> dict[Key, Term]:
        """The terms of the bound on the training rows' errors. They share their rows."""
        return {key: term for key, term in self.terms.items() if key[0] == ERROR_BOUND}

    @property
    def hard(self) -> dict[Key, Term]:
        return {key: term for key, term in self.terms.items() if term.hard}

    @property
    def in_force(self) -> dict[Key, Term]:
        """The terms that bear on the solution: all but bounds that are absent or have no gamma."""
        return {key: term for key, term in self.terms.items() if term.cost or term.constrained}

    @property
    def objective(self) -> Term:
        return next(term for term in self.terms.values() if term.cost)

    @property
    def typical(self) -> tuple[Rows, Tensor]:
        """The rows that the objective averages over, and their weights: what sets input scales."""
        objective = self.terms.get((OBJECTIVE, 0))
        if objective is None or len(objective.inputs) > 1:
            return self.train, self.weight
        return objective.inputs[0][1], objective.weight

    @property
    def views(self) -> list[Rows]:
        """The distinct inputs of the model, the training rows first."""
        used = (rows for term in self.terms.values() for _, rows in term.inputs)
        return list(dict.fromkeys([self.train, *used]))

    def without(self, keys: Container[Key]) -> "Problem":
        return replace(self, terms={k: term for k, term in self.terms.items() if k not in keys})


class Function(Protocol):
    """A fitted model, held on the CPU. `predict` and the certificate both go through it."""

    def outputs(self, rows: Rows) -> np.ndarray:
        """Return predictions or logits, as float64 of shape (n_rows, n_outputs)."""

    def squared_norm(self) -> float:
        """Return the ‖weights‖² that alpha multiplies."""


@runtime_checkable
class ExactFunction(Function, Protocol):
    """A model whose fit may come with a lower bound."""

    @property
    def coef(self) -> np.ndarray: ...

    def largest_sum(self, rows: Rows) -> float:
        """Return the largest sum of magnitudes that is added up in an output."""


def output_cache(function: Function) -> Outputs:
    """Wrap a fitted model so that it evaluates each view once."""
    cache: dict[Rows, Tensor] = {}

    def outputs(rows: Rows) -> Tensor:
        if rows not in cache:
            cache[rows] = as_tensor(function.outputs(rows))
        return cache[rows]

    return outputs


@dataclass(frozen=True, eq=False)
class Solution:
    """What a solver found, and where the next solve may start."""

    function: Function
    multipliers: Mapping[Key, np.ndarray]  # A term that is missing has multipliers of zero.
    n_iter: int = 1
    bound: float = math.nan  # A proved lower bound on the optimum, if the solver has one.
    advice: str | None = None  # Why the solver stopped short, and what to change.
    preliminary: bool = False  # The ordinary fit behind tolerance="auto".
    lacks_room: bool = False  # Hard constraints were neither met nor proved to conflict.
    cache: object = field(default=None, repr=False)  # The solver's own; never stored.


@dataclass(frozen=True)
class Conflict:
    """Proof that hard constraints cannot all hold."""

    rows: Mapping[Key, np.ndarray]  # The rows of each term that take part.
    factor: float  # The error bound's tolerances must grow by at least this factor.
    reason: str = ""


class Feasibility(NamedTuple):
    """What a search for a model within the hard constraints found."""

    conflict: Conflict | None
    nearest: Function  # It may meet them, or after a conflict the loosened ones. Check it.


class Infeasible(Exception):
    """Carries a conflict from a solver to the estimator, which words it for the user."""

    def __init__(self, conflict: Conflict) -> None:
        self.conflict = conflict
