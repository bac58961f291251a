"""What the libraries of trees have in common: how they turn a table into numbers, and split it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._forms.trees import LEAF, Tree
from skeverywhere._table.columns import Column, columns
from skeverywhere._table.domain import Axis

NO_LABEL = -(2**20)  # The code of a label that is missing, or that training never saw.

Labels = Callable[[int, Column], Sequence[Any] | None]  # Those that a column's codes stand for.


def as_numbers(X: Any, labels: Labels = lambda j, column: None) -> np.ndarray:
    """Return a table as floats. A label has its position among `labels`, or else is missing."""
    if sparse.issparse(X):
        return X.toarray().astype(np.float64)
    found = []
    for j, (key, column) in enumerate(columns(X)):
        known = labels(j, column)
        axis = Axis(key, 0.0, 0.0, labels=None if known is None else tuple(known))
        values = axis.coordinates(column)
        found.append(values if known is None else np.where(values < 0, np.nan, values))
    return np.column_stack(found)


@dataclass(frozen=True)
class Coding:
    """The step by which a model makes one input of each column. A number stays as it is."""

    convert: Callable[[Any], np.ndarray] = as_numbers
    discrete: tuple[int, ...] = ()  # The inputs that are taken for categories.
    is_literal: bool = False  # Whether None may differ from NaN in those.
    encoder: Any = None  # The step of scikit-learn's that `convert` runs, if there is one.

    def transform(self, X: Any) -> np.ndarray:
        inputs = self.convert(X)
        codes = inputs[:, self.discrete]
        inputs[:, self.discrete] = np.where(np.isnan(codes), NO_LABEL, np.trunc(codes))
        return inputs


def discrete_inputs(trees: Iterable[Tree]) -> tuple[int, ...]:
    return tuple(sorted({int(tree.feature[node]) for tree in trees for node in tree.categories}))


def constant(output: int, value: float) -> Tree:
    """Return the tree that is one leaf."""
    zero = np.zeros(1, dtype=int)
    return Tree(
        output, zero + LEAF, np.zeros(1), {}, zero > 0, zero, zero, np.array([value], float)
    )


def changed(old: Sequence[Tree], new: Sequence[Tree]) -> bool:
    """Say whether any leaf of some trees has another value."""
    pairs = zip(old, new, strict=True)
    return any((a.value != b.value)[a.feature == LEAF].any() for a, b in pairs)


def averaged(tree: Tree, weights: np.ndarray) -> np.ndarray:
    """Return the leaves' values, and for each split their mean by the leaves' weights."""
    sums, totals = (tree.value * weights).tolist(), weights.tolist()
    for node in np.flatnonzero(tree.feature != LEAF)[::-1].tolist():
        left, right = tree.left[node], tree.right[node]
        sums[node], totals[node] = sums[left] + sums[right], totals[left] + totals[right]
    return np.where(tree.feature == LEAF, tree.value, sums / np.maximum(totals, 1e-300))


def members(bitset: np.ndarray) -> list[int]:
    """Return the positions of the bits that are set, in words of 32 bits."""
    bits = np.unpackbits(bitset.astype("<u4").view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def last_that_rounds_to(limits: np.ndarray) -> np.ndarray:
    """Return the largest float64 that, as a float32, is at most each limit."""
    with np.errstate(over="ignore"):
        single = np.asarray(limits).astype(np.float32)
        single = np.where(single > limits, np.nextafter(single, np.float32(-np.inf)), single)
        halfway = (single.astype(np.float64) + np.nextafter(single, np.float32(np.inf))) / 2
        rounds_up = halfway.astype(np.float32) > single
    return np.where(rounds_up, np.nextafter(halfway, -np.inf), halfway)
