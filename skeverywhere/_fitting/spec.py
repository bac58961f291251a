"""An estimator's parameters, validated and frozen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import RowLoss
from skeverywhere._core.rows import Table
from skeverywhere._core.tasks import Task
from skeverywhere._models.base import Model
from skeverywhere._solvers.base import Solver
from skeverywhere.box import Box
from skeverywhere.constraints import Constraint
from skeverywhere.objectives import Objective
from skeverywhere.requirements import Requirement


class Transformer(Protocol):
    def transform(self, X: Table) -> Table: ...


class Targets(Protocol):
    """How targets are read: what differs between the regressor and the classifier."""

    def check(self, y: Table) -> np.ndarray:
        """Validate the targets of a fit."""

    def weigh(self, y: np.ndarray, weights: np.ndarray | None, group: Group) -> np.ndarray | None:
        """Return the rows' weights, with any that their targets give them."""

    def fit(self, y: np.ndarray, weight: Tensor, group: Group) -> tuple[Task, RowLoss]:
        """Learn the classes or the scale. Return the task, and the loss that a tolerance bounds."""


@dataclass(frozen=True, eq=False)
class Spec:
    """Everything but `tolerance` and `gamma`, which vary along a path."""

    targets: Targets
    model: Model
    solvers: tuple[Solver, ...]  # The candidates, best first.
    preprocessor: Transformer | None
    objective: Objective | Callable[[Tensor, Tensor], Tensor] | None
    constraints: Mapping[str, Constraint]
    requirements: Mapping[str, Requirement]  # The constraints on the whole domain.
    box: Box | None
    alpha: float | None  # None: on standardised columns and a standardised loss.
    intercept: bool
    tolerance_quantile: float
    tol: float
    max_iter: int | None
    resumable: bool  # Whether a result keeps what a warm start needs.
    device: str | torch.device
    seed: int
    is_seeded: bool  # Whether the seed comes from the user.
    verbose: bool
