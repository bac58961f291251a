"""From a fit's targets to its task."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from skeverywhere._core.checks import check_number
from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.losses.deviance import Deviance
from skeverywhere._core.losses.logits import BinaryLogLoss, MultinomialLogLoss
from skeverywhere._core.robust import Tails, quantile, tails_of
from skeverywhere._core.rows import DenseRows, Table, check_finite, class_labels, numeric_targets
from skeverywhere._core.tasks import Classification, Regression, Task
from skeverywhere._models.moments import column_moments
from skeverywhere._table.columns import unwrap_tensor
from skeverywhere._table.values import is_missing

LARGEST_TARGET = 1e50
FENCE = 10.0  # Times the distance that holds the bulk of the targets: 16 normal deviations.
MOST_LOGITS = 2**27  # Rows times classes: 1 GiB, of which a solver holds about ten.


class RealTargets(NamedTuple):
    loss: RowLoss
    side: str

    @property
    def _takes_several(self) -> bool:
        return self.loss.quadratic or isinstance(self.loss, CallableLoss)

    def check(self, y: Table) -> np.ndarray:
        targets = numeric_targets(unwrap_tensor(y))
        if targets.shape[1:] == (1,) and not self._takes_several:
            targets = column_or_1d(targets, warn=True)
        self.loss.check_targets(targets, "y")
        return targets

    def weigh(self, y: np.ndarray, weights: np.ndarray | None, group: Group) -> np.ndarray | None:
        return weights

    def fit(self, y: np.ndarray, weight: Tensor, group: Group) -> tuple[Task, RowLoss]:
        size = group.largest(float(max(y.max(), -y.min())))
        if size and not 1 / LARGEST_TARGET <= size <= LARGEST_TARGET:
            raise ValueError(
                f"y is of size {size:.1e}, and its errors cannot be squared safely in float64. "
                "Change its units."
            )
        counts = weight.numpy() > 0
        if counts.any() and not counts.all():  # Rows of weight zero must not even change rounding.
            y, weight = y[counts], weight[weight > 0]
        if y.size > len(y) and not (self._takes_several and self.side == "both"):
            raise ValueError(
                f"y has {y.shape[1]} columns. Several targets need loss='squared_error' or a "
                "callable, and side='both'. Otherwise use MultiOutputRegressor."
            )
        if tails := tails_of(self.loss):
            y, center = _fenced(y.ravel(), weight.numpy(), tails, group)
        mean, variance = column_moments(DenseRows(y.reshape(len(y), -1)), weight, group)
        spread = math.sqrt(variance.mean()) or float(np.abs(mean).max()) or 1.0
        task = Regression(
            self.loss, mean, spread, spreads=np.sqrt(variance) if mean[1:].size else None
        )
        if isinstance(self.loss, Deviance):
            task = _in_logs(
                self.loss, group.total(float(weight.numpy() @ y.ravel())), variance.item()
            )
        elif tails:  # Huber's best constant is within delta of the median.
            task = replace(task, baseline=mean.clip(center - tails.delta, center + tails.delta))
        return task, task.loss if self.side == "both" else task.loss.on_side(self.side)


def _in_logs(loss: Deviance, mean: float, variance: float) -> Regression:
    if not mean:
        raise ValueError(
            "y is 0 on every row of positive weight, so its log mean has no best value. Add rows "
            "with events, or use loss='squared_error'."
        )
    spread = math.sqrt(math.log1p(variance / mean**2))  # That of a log-normal with these moments.
    return Regression(replace(loss, mean=mean), np.log([mean]), spread or 1.0)


def _fenced(
    y: np.ndarray, weight: np.ndarray, tails: Tails, group: Group
) -> tuple[np.ndarray, float]:
    """Return the targets with far ones drawn in, and the quantile that the loss aims at."""
    every, weight = map(np.concatenate, zip(*group.gather((y, weight)), strict=True))
    center = quantile(every, tails.level, weight)
    # Targets that differ from it by rounding alone say nothing about the spread.
    errors = np.where(np.isclose(every, center, rtol=1e-13, atol=0), 0.0, every - center)
    fence = FENCE * tails.reach(errors, weight)
    return y.clip(center - fence, center + fence), center


class ClassTargets(NamedTuple):
    loss: RowLoss | None  # None: the log loss.
    objective: object
    class_weight: object = None

    def check(self, y: Table) -> np.ndarray:
        y = class_labels(unwrap_tensor(y), warn=True)
        labels = set(y) if y.dtype == object else ()
        if any(map(is_missing, labels)):
            raise ValueError("y has missing labels, such as None or NaN. Drop those rows.")
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError("y mixes strings and numbers. Convert the labels to one type.")
        check_finite(y, "y")
        # A few small integers are certainly classes, and the check would sort them twice.
        if not (y.dtype.kind in "biu" and len(y) and int(y.max()) - int(y.min()) < 10):
            check_classification_targets(y)
        return y

    def weigh(self, y: np.ndarray, weights: np.ndarray | None, group: Group) -> np.ndarray | None:
        if (asked := self.class_weight) is None:
            return weights
        classes, weights = _classes(y, group), np.ones(len(y)) if weights is None else weights
        positions = np.searchsorted(classes, y)
        if isinstance(asked, Mapping):
            given = {k: check_number(f"class_weight[{k!r}]", v) for k, v in asked.items()}
            factors = compute_class_weight(given, classes=classes, y=classes)
        elif isinstance(asked, str) and asked == "balanced":
            totals = np.sum(group.gather(np.bincount(positions, weights, len(classes))), axis=0)
            factors = totals.mean() / np.where(totals > 0, totals, np.inf)
        else:
            raise ValueError(
                f"class_weight must be None, 'balanced' or a dict by class; got {asked!r:.60}."
            )
        if not group.total(float((weights := weights * factors[positions]).sum())):
            raise ValueError("class_weight leaves every row with a weight of zero.")
        return weights

    def fit(self, y: np.ndarray, weight: Tensor, group: Group) -> tuple[Task, RowLoss]:
        classes = _classes(y, group)
        if self.objective is not None:
            # The few new rows of a fine-tuning may lack some of the reference's classes.
            known = getattr(getattr(self.objective, "reference", None), "classes_", classes)
            classes = known if np.isin(classes, known).all() else classes
        shares = np.bincount(np.searchsorted(classes, y), weight.numpy(), len(classes))
        shares = group.sum(torch.from_numpy(shares)).numpy()
        if len(classes) < 2:
            raise ValueError(
                f"A classifier needs two classes; y has one class, {classes.tolist()}."
            )
        _check_class_count(len(classes), int(group.total(len(y))), group.largest(len(y)))
        if self.objective is None and not shares.all():
            raise ValueError(
                f"The classes {classes[shares == 0].tolist()} have no row of positive weight, so "
                "their probability has no best value. Drop their rows, or give them weight."
            )
        logits = np.log(shares) if shares.all() else np.zeros(len(classes))
        baseline = np.diff(logits) if len(classes) == 2 else logits - logits.mean()
        loss = self.loss or (BinaryLogLoss() if len(classes) == 2 else MultinomialLogLoss())
        return Classification(loss, baseline, 1.0, classes), loss


def _classes(y: np.ndarray, group: Group) -> np.ndarray:
    return np.unique(np.concatenate(group.gather(np.unique(y))))


def _check_class_count(n_classes: int, n_rows: int, largest_shard: float) -> None:
    if n_classes > max(n_rows / 2, 1000):
        raise ValueError(
            f"y has {n_classes:,} classes in {n_rows:,} rows, so it looks like an id or a "
            "measurement. Pass the column of labels, merge rare classes, or use the regressor."
        )
    if n_classes > 2 and n_classes * largest_shard > MOST_LOGITS:
        raise ValueError(
            f"{n_classes:,} classes on {largest_shard:,.0f} rows need too much memory: rows times "
            f"classes may be {MOST_LOGITS:,} at most. Merge rare classes, or use fewer rows."
        )
