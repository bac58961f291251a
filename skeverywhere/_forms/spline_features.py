"""The features of a whole row: main effects, and products of them."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from skeverywhere._core.rows import DenseRows, Rows, blocks
from skeverywhere._forms.spline_basis import Basis, CurveBasis


class Effect(NamedTuple):
    """`scale` times every product of one feature from each of the inputs."""

    inputs: tuple[int, ...]
    shape: tuple[int, ...]  # How many of each input's first features take part.
    scale: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class SplineFeatures:
    """Features on which the roughness penalty is half the squared norm of the weights."""

    bases: tuple[Basis, ...]  # One for each input.
    effects: tuple[Effect, ...]

    @property
    def size(self) -> int:
        return sum(effect.size for effect in self.effects)

    @property
    def spans(self) -> list[slice]:
        """Where each effect's features are."""
        ends = accumulate((effect.size for effect in self.effects), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    def penalized(self, penalties: Iterable[float]) -> Self:
        """Return features whose effects add penalty·roughness to the objective."""
        pairs = zip(self.effects, penalties, strict=True)
        return replace(self, effects=tuple(e._replace(scale=(2 * p) ** -0.5) for e, p in pairs))

    def continued(self, inputs: Container[int]) -> Self:
        """Return features whose curves in these inputs go straight on beyond their knots."""
        bases = (
            replace(b, continues=True)
            if i in inputs and isinstance(b, CurveBasis) and b.degree
            else b
            for i, b in enumerate(self.bases)
        )
        return replace(self, bases=tuple(bases))

    def __call__(self, rows: Rows) -> Rows:
        features, spans = np.empty((len(rows), self.size)), self.spans
        for block in blocks(len(rows), len(self.bases)):
            columns = np.array(rows.data[block].T, dtype=np.float64, order="C")
            margins = [basis(x) for basis, x in zip(self.bases, columns, strict=True)]
            for (inputs, shape, scale), span in zip(self.effects, spans, strict=True):
                factors = [margins[i][:, :size] for i, size in zip(inputs, shape, strict=True)]
                np.multiply(row_products(factors), scale, out=features[block, span])
        return DenseRows(features)


def row_products(factors: Sequence[np.ndarray]) -> np.ndarray:
    """Return the Kronecker product of each row of the matrices."""
    product, *others = factors
    for factor in others:
        size = product.shape[1] * factor.shape[1]
        product = (product[:, :, None] * factor[:, None, :]).reshape(len(factor), size)
    return product
