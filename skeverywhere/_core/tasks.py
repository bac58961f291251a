"""What differs between regression and classification: targets, scales and natural losses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_array
from torch import Tensor

from skeverywhere._core.link import LOGIT, Link
from skeverywhere._core.losses import logits, residual
from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.probabilities import predict_proba
from skeverywhere._core.rows import as_tensor, class_labels, numeric_targets
from skeverywhere._table.columns import column_names, is_frame


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """The estimator's loss, and the scales that make solvers indifferent to the target's units."""

    loss: RowLoss
    baseline: np.ndarray  # The best constant outputs, of shape (n_outputs,).
    spread: float  # A typical distance between outputs.
    names: tuple[Any, ...] = field(default=(), kw_only=True)  # Of the targets, if they have any.
    spreads: np.ndarray | None = field(default=None, kw_only=True)  # Of each of several targets.

    is_classification = False

    @property
    def n_outputs(self) -> int:
        return len(self.baseline)

    @property
    def labels(self) -> list[Any]:
        return []

    @property
    def unit(self) -> float:
        """A typical loss."""
        return self.loss.at_error(self.spread)

    @property
    def link(self) -> Link:
        """The map between a regressor's outputs and its predictions."""
        return self.loss.link

    @property
    def response_link(self) -> Link:
        """The same map, or for two classes that to the probability of the second."""
        return LOGIT if self.is_classification and self.n_outputs == 1 else self.link

    @property
    def outputs_are_predictions(self) -> bool:
        """Whether they are neither logits nor logs."""
        return self.link.is_identity and not self.is_classification

    @property
    def link_slope(self) -> float:
        """How far a typical prediction moves with its output."""
        return self.link.slope(self.baseline[0])

    def of_target(self, k: int) -> Self:
        """Return the task of one of several targets, with its own scale."""
        assert self.spreads is not None
        own = self.spreads[k].item() or abs(self.baseline[k].item()) or self.spread
        return replace(self, baseline=self.baseline[k : k + 1], spread=own, spreads=None)

    @abstractmethod
    def check(self, y: Any) -> np.ndarray:
        """Validate targets as a user gives them."""

    @abstractmethod
    def encode(self, y: np.ndarray) -> np.ndarray:
        """Return checked targets as numbers."""

    @abstractmethod
    def target(self, y: np.ndarray, loss: RowLoss) -> Tensor:
        """Return checked targets in the form that `loss` reads, with one row each."""

    @abstractmethod
    def distance(self) -> RowLoss:
        """Return the squared distance between two outputs."""

    @abstractmethod
    def decrease(self, label: Any) -> tuple[RowLoss, Tensor]:
        """Return the loss of a fall in the outputs, and its target for a single row."""

    @abstractmethod
    def closeness(self, reference: Any, X: Any, kl: str) -> tuple[RowLoss, Tensor]:
        """Return the loss of straying from a fitted model on `X`, and its target."""

    def margin(self) -> RowLoss:
        """Return minus the lead of the true class's logit."""
        raise ValueError("margin is for classifiers. Give a regressor's cases a tolerance.")


class Regression(Task):
    """Outputs are predictions in the target's units, or under a link their logs."""

    def check(self, y: Any, name: str = "y") -> np.ndarray:
        given = tuple(column_names(y)) if is_frame(y) else self.names
        if given != self.names and set(given) == set(self.names):
            raise ValueError(
                f"{name} has the columns {list(given)}. Put them in the order of the fit, which "
                f"is {list(self.names)}."
            )
        y = numeric_targets(y)
        self.loss.check_targets(y, name)
        if y.size != len(y) * self.n_outputs:
            raise ValueError(f"y has shape {y.shape}, but the model has {self.n_outputs} outputs.")
        return y.reshape(-1) if self.n_outputs == 1 else y

    def encode(self, y: np.ndarray) -> np.ndarray:
        return y

    def target(self, y: np.ndarray, loss: RowLoss) -> Tensor:
        return as_tensor(y.reshape(len(y), -1))

    def distance(self) -> RowLoss:
        return residual.SquaredError()

    def decrease(self, label: Any) -> tuple[RowLoss, Tensor]:
        if label is not None or self.n_outputs > 1:
            raise ValueError("In regression, Monotonic needs a single target and takes no label.")
        # Scaled to the loss's units, so that gamma has none.
        return logits.Shortfall(self.unit / self.spread), torch.ones(1, 1, dtype=torch.float64)

    def closeness(self, reference: Any, X: Any, kl: str) -> tuple[RowLoss, Tensor]:
        if kl != "forward":
            raise ValueError("kl is for classifiers; a regressor uses the squared distance.")
        # Under a link, the squared distance between predictions is not convex.
        loss = self.distance() if self.link.is_identity else self.loss
        return loss, self.target(self.check(reference.predict(X), "StayClose's reference"), loss)


@dataclass(frozen=True, eq=False)
class Classification(Task):
    """Outputs are logits: one for two classes, and one per class for more."""

    classes: np.ndarray

    is_classification = True

    @property
    def labels(self) -> list[Any]:
        return self.classes.tolist()

    def check(self, y: Any) -> np.ndarray:
        return class_labels(y)

    def encode(self, y: np.ndarray) -> np.ndarray:
        index, known = np.zeros(len(y), dtype=np.int64), np.zeros(len(y), dtype=bool)
        for position, label in enumerate(self.labels):
            match = y == label
            index += position * match
            known |= match
        if not known.all():
            raise ValueError(
                f"y has the label {y[~known].tolist()[0]!r}, which is not among the classes of the "
                f"training rows, {self.labels}."
            )
        return index

    def target(self, y: np.ndarray, loss: RowLoss) -> Tensor:
        index = torch.from_numpy(self.encode(y)).unsqueeze(1)
        if isinstance(loss, CallableLoss):
            return index
        if self.n_outputs == 1:
            return index.double().mul_(2).sub_(1)
        return torch.zeros(len(y), self.n_outputs, dtype=torch.float64).scatter_(1, index, 1.0)

    def distance(self) -> RowLoss:
        return residual.SquaredError() if self.n_outputs == 1 else residual.LogitDistance()

    def margin(self) -> RowLoss:
        return logits.Shortfall() if self.n_outputs == 1 else logits.RivalLead()

    def decrease(self, label: Any) -> tuple[RowLoss, Tensor]:
        if label is None and self.n_outputs > 1:
            raise ValueError(
                "With more than two classes, Monotonic needs the class whose probability must not "
                f"fall: pass label=, one of {self.labels}."
            )
        labels = self.classes[1:] if label is None else np.array([label])
        return self.margin(), self.target(labels, self.margin())

    def closeness(self, reference: Any, X: Any, kl: str) -> tuple[RowLoss, Tensor]:
        classes = getattr(reference, "classes_", self.classes)
        if not hasattr(reference, "predict_proba") or not np.array_equal(classes, self.classes):
            raise ValueError(
                "The reference of StayClose must have predict_proba and the classes of y, "
                f"{self.labels}."
            )
        p = check_array(predict_proba(reference, X), dtype=np.float64, input_name="reference")
        forward = logits.BinaryDivergence if self.n_outputs == 1 else logits.MultinomialDivergence
        loss = forward() if kl == "forward" else logits.ReverseDivergence()
        return loss, torch.from_numpy(p / p.sum(axis=1, keepdims=True))
