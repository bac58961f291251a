"""Models that are linear in their parameters."""

from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np
import torch
from scipy import sparse

from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import CPU, FeatureRows, Rows, blocks
from skeverywhere.models.base import Model


class FeatureMap(Protocol):
    """Fixed features of the rows. Equal maps give equal features."""

    def __call__(self, rows: Rows) -> Rows: ...


@dataclass(frozen=True, eq=False)
class ByValue:
    """Equality for a record of arrays."""

    def __eq__(self, other: object) -> bool:
        names = (field.name for field in fields(self) if field.compare)
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return type(self) is type(other) and all(np.array_equal(a, b) for a, b in pairs)

    def __hash__(self) -> int:
        return hash(type(self))


def featurize(features: FeatureMap, rows: Rows) -> Rows:
    return rows if isinstance(rows, FeatureRows) else features(rows)


@dataclass(frozen=True)
class Identity:
    """The columns themselves."""

    def __call__(self, rows: Rows) -> Rows:
        return rows


@dataclass(frozen=True, eq=False, repr=False)
class LinearFunction:
    """f(x) = coef·features(x) + intercept."""

    coef: np.ndarray  # (n_outputs, n_features)
    intercept: np.ndarray  # (n_outputs,)
    features: FeatureMap

    def outputs(self, rows: Rows) -> np.ndarray:
        if sparse.issparse(rows.data) and self.features == Identity():
            return rows.data @ self.coef.T + self.intercept
        # In torch, like the solver: NumPy's threads would compete with torch's for the cores.
        weights = torch.tensor(self.coef.T)
        result = np.empty((len(rows), len(self.coef)))
        for block in blocks(len(rows), len(weights)):
            features = featurize(self.features, rows.subset(block)).take(slice(None), CPU)
            result[block] = (features @ weights).numpy()
        result += self.intercept
        return result

    def is_like(self, features: FeatureMap, shape: tuple[int, int]) -> bool:
        """Say whether it can start a fit on these features, with weights of this shape."""
        return self.coef.shape == shape and self.features == features

    def largest_sum(self, rows: Rows) -> float:
        spans = blocks(len(rows), self.coef.shape[1])
        sizes = (
            abs(featurize(self.features, rows.subset(span)).data.astype(np.float64))
            for span in spans
        )
        return float(max((size @ abs(self.coef.T) + abs(self.intercept)).max() for size in sizes))

    def squared_norm(self) -> float:
        return float(np.square(self.coef).sum())

    def __repr__(self) -> str:
        return f"LinearFunction(n_features={self.coef.shape[1]}, n_outputs={len(self.coef)})"


class Linear(Model):
    """The model behind `model="linear"`, and the base of those with other features."""

    _has_trend = False  # Whether the features must span every line, as a direction needs.

    def _fit_features(self, problem: Problem, seed: int) -> FeatureMap:
        return Identity()


class FixedFeatures(Linear):
    """A linear model on features that are already fitted."""

    def __init__(self, features: FeatureMap) -> None:
        self.features = features

    def _fit_features(self, problem: Problem, seed: int) -> FeatureMap:
        return self.features
