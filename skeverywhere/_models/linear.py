"""Models that are linear in their parameters."""

import math
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from scipy import sparse

from skeverywhere._core.problem import Problem
from skeverywhere._core.products import times
from skeverywhere._core.rows import CPU, FeatureRows, Rows, blocks
from skeverywhere._models.base import Model


class FeatureMap(Protocol):
    """Fixed features of the rows. Equal maps give equal features."""

    def __call__(self, rows: Rows) -> Rows: ...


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
    output_range: tuple[float, float] = (-math.inf, math.inf)  # Outputs are clipped to it.

    def outputs(self, rows: Rows) -> np.ndarray:
        # Such rows are sums and differences of features, and stand for no row of a table.
        if isinstance(rows, FeatureRows) or not np.isfinite(self.output_range).any():
            return self._sums(rows)
        with np.errstate(over="ignore", invalid="ignore"):  # Even terms that overflow stay inside.
            return np.fmax(np.fmin(self._sums(rows), self.output_range[1]), self.output_range[0])

    def clipped(self, output_range: tuple[float, float]) -> Self:
        return replace(self, output_range=output_range)

    def shifted(self, shift: float) -> Self:
        return replace(self, intercept=self.intercept + shift)

    def shrunk(self, anchor: float, share: float) -> Self:
        """Return anchor + share·(f − anchor)."""
        intercept = anchor + share * (self.intercept - anchor)
        return replace(self, coef=share * self.coef, intercept=intercept)

    def _sums(self, rows: Rows) -> np.ndarray:
        result = self._products(rows)
        result += self.intercept
        return result

    def _products(self, rows: Rows) -> np.ndarray:
        if isinstance(rows, FeatureRows) or self.features == Identity():
            is_sparse = sparse.issparse(rows.data)
            return rows.data @ self.coef.T if is_sparse else times(rows.data, self.coef.T)
        # In torch, like most features: NumPy's threads would compete with torch's for the cores.
        weights = torch.tensor(self.coef.T)
        result = np.empty((len(rows), len(self.coef)))
        for block in blocks(len(rows), len(weights)):
            features = self.features(rows.subset(block)).take(slice(None), CPU)
            result[block] = (features @ weights).numpy()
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

    def _keeps_directions(self, *, is_encoded: bool, has_swaps: bool) -> bool:
        return type(self) is Linear

    def _fit_features(self, problem: Problem, seed: int) -> FeatureMap:
        return Identity()


class FixedFeatures(Linear):
    """A linear model on features that are already fitted."""

    def __init__(self, features: FeatureMap) -> None:
        self.features = features

    def _fit_features(self, problem: Problem, seed: int) -> FeatureMap:
        return self.features
