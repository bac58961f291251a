"""Any scikit-learn estimator as the model, and the average of several of its fits."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils import InputTags, get_tags, indexable

from skeverywhere._core.probabilities import predict_proba
from skeverywhere._core.rows import DenseRows, Rows, SparseRows
from skeverywhere._core.tasks import Task
from skeverywhere._models.base import Model

SMALLEST_PROBABILITY = 1e-15  # Trees give probabilities of zero, which have no logit.


class RawRows(Rows):
    """Rows in the user's own container, which the wrapped estimator checks for itself."""

    def identities(self) -> np.ndarray:
        if sparse.issparse(self.data):
            return SparseRows(sparse.csr_array(self.data)).identities()
        values = np.asarray(self.data)
        numeric = values.dtype.kind in "biuf"
        return DenseRows(values).identities() if numeric else super().identities()


def response(estimator: Any, rows: Rows, n_classes: int) -> np.ndarray:
    """Return what is averaged: predictions, or with `n_classes` > 0 each class's probability."""
    if n_classes:
        values = np.zeros((len(rows), n_classes))
        seen = np.asarray(estimator.classes_, dtype=np.intp)
        values[:, seen] = predict_proba(estimator, rows.data)
        return values
    return np.asarray(estimator.predict(rows.data), dtype=np.float64).reshape(len(rows), -1)


def to_outputs(values: torch.Tensor, n_classes: int) -> torch.Tensor:
    """Turn a response into the outputs that losses read: predictions, or logits."""
    if not n_classes:
        return values
    logits = values.clamp(min=SMALLEST_PROBABILITY).log()
    return logits[:, 1:] - logits[:, :1] if n_classes == 2 else logits


@dataclass(frozen=True, eq=False, repr=False)
class AverageFunction:
    """A weighted average of fitted estimators' predictions, or of their probabilities."""

    estimators: tuple[Any, ...]  # Classifiers among them know the classes by position.
    weights: np.ndarray
    n_classes: int  # Zero in regression.
    shift: float = 0.0
    output_range = (-math.inf, math.inf)

    def outputs(self, rows: Rows) -> np.ndarray:
        average = sum(
            weight * response(estimator, rows, self.n_classes)
            for weight, estimator in zip(self.weights, self.estimators, strict=True)
        )
        return to_outputs(torch.from_numpy(average), self.n_classes).numpy() + self.shift

    def shifted(self, shift: float) -> Self:
        return replace(self, shift=self.shift + shift)

    def squared_norm(self) -> float:
        return 0.0  # The estimator applies its own penalty, which we cannot see.

    def __repr__(self) -> str:
        name = type(self.estimators[0]).__name__
        return f"AverageFunction({len(self.estimators)} fits of {name})"


class EstimatorModel(Model):
    """The model behind `model=<a scikit-learn estimator>`."""

    _ignores = ("alpha", "fit_intercept")

    def __init__(self, estimator: BaseEstimator) -> None:
        self.estimator = estimator

    @property
    def _accepts_sparse(self) -> bool:  # type: ignore[override]
        return self._input_tags().sparse

    @property
    def _accepts_nan(self) -> bool:  # type: ignore[override]
        return self._input_tags().allow_nan

    def _input_tags(self) -> InputTags:
        try:
            return get_tags(self.estimator).input_tags
        except (AttributeError, TypeError):
            return InputTags()

    def _rows(self, X: Any) -> Rows:
        return RawRows(*indexable(X))

    def _clone(self, task: Task, rng: np.random.Generator) -> Any:
        """Return a seeded clone that knows classes by position: XGBoost takes no other labels."""
        estimator = clone(self.estimator)
        positions = {label: i for i, label in enumerate(task.labels)}
        for name, value in sorted(estimator.get_params().items()):
            parameter = name.rpartition("__")[2]
            if parameter == "random_state" and value is None:
                estimator.set_params(**{name: int(rng.integers(2**31 - 1))})
            elif parameter == "class_weight" and isinstance(value, dict):
                if unknown := [label for label in value if label not in positions]:
                    raise ValueError(f"model's {name} has labels that y lacks: {unknown}.")
                estimator.set_params(**{name: {positions[k]: v for k, v in value.items()}})
        return estimator
