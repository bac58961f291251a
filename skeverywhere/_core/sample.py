"""Rows as the user gave them, with the way from there to a term."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import _safe_indexing
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import RowLoss
from skeverywhere._core.problem import Term
from skeverywhere._core.rows import Rows, as_tensor
from skeverywhere._core.tasks import Task
from skeverywhere._table.columns import unwrap_tensor


def check_lengths(n_rows: int, y: np.ndarray) -> None:
    if n_rows != len(y):
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {n_rows:,} rows and {len(y):,} targets."
        )
    if not n_rows:
        raise ValueError("X has 0 samples, and at least one is needed.")


def equal_weights(n_rows: int, group: Group) -> Tensor:
    return torch.tensor(1 / group.total(n_rows), dtype=torch.float64).expand(n_rows)


def normalized_weights(
    sample_weight: np.ndarray | None, n_rows: int, group: Group
) -> tuple[Tensor, float]:
    """Return row weights that sum to 1 over the group, and the sum that they had."""
    if sample_weight is None:
        return equal_weights(n_rows, group), group.total(n_rows)
    total = group.total(float(sample_weight.sum()))
    return torch.from_numpy(sample_weight / total), total


@dataclass(frozen=True, eq=False)
class Sample:
    """What an objective or a constraint is compiled against."""

    X: Any  # Raw rows.
    y: np.ndarray | None  # Checked targets, with classes as labels.
    rows: Rows
    weight: Tensor
    total_weight: float
    task: Task
    encode: Callable[[Any], Rows]  # From raw rows, through the preprocessor.
    group: Group

    @classmethod
    def of(cls, X: Any, y: Any, task: Task, encode: Callable[[Any], Rows], group: Group) -> Self:
        """Check and encode raw rows of equal weight, with or without targets."""
        X = unwrap_tensor(X)
        rows = encode(X)
        if y is not None:
            y = task.check(unwrap_tensor(y))
            check_lengths(len(rows), y)
        return cls(X, y, rows, *normalized_weights(None, len(rows), group), task, encode, group)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> np.ndarray:
        if self.y is None:
            raise ValueError("This requirement compares predictions with targets: pass y.")
        return self.y

    def other(self, X: Any, y: Any = None) -> Self:
        """Return a sample of other raw rows, equally weighted."""
        other = self.of(X, y, self.task, self.encode, self.group)
        if isinstance(X, list | tuple) and isinstance(self.X, np.ndarray):
            # A user's function of the rows meets one kind of container.
            return replace(other, X=np.asarray(X))
        return other

    def subset(self, index: np.ndarray) -> Self:
        return replace(
            self,
            X=_safe_indexing(self.X, index),
            y=self.targets[index],
            rows=self.rows.subset(index),
            weight=self.weight[index],
        )

    def term(
        self,
        loss: RowLoss,
        *,
        cost: float = 0.0,
        tolerance: float | np.ndarray | None = None,
        gamma: float = 0.0,
    ) -> Term:
        """Return the term for a loss of these rows' outputs against their targets."""
        target = self.task.target(self.targets, loss)
        bounds = None if tolerance is None else self.per_row(tolerance)
        return Term(((1.0, self.rows),), loss, target, self.weight, cost, bounds, gamma)

    def per_row(self, value: float | np.ndarray) -> Tensor:
        """Give each row a value. A column for each target stays as it is."""
        values = as_tensor(np.asarray(value, dtype=np.float64))
        return values if values.ndim == 2 else values.expand(len(self))
