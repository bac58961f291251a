"""Sums of decision trees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.claim import Attempt, Claim, Readout
from skeverywhere._forms.signs import Trend, follows

LEAF = -1
NOT_BUILT_IN = (
    "boosted trees are proved only where the fit built it in; Increasing, Decreasing or Bounded "
    "among the constraints would allow a proof"
)


class Tree(NamedTuple):
    """Arrays with an entry for each node. The root is first, and children follow their parent."""

    output: int  # To which it adds.
    feature: np.ndarray  # The input that a node splits, or LEAF.
    threshold: np.ndarray  # A number up to it goes left.
    categories: Mapping[int, list[int]]  # For a node that splits labels, those that go left.
    missing_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray  # Of a leaf.

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        rows, nodes = np.arange(len(inputs)), np.zeros(len(inputs), dtype=int)
        while (inner := self.feature[nodes] != LEAF).any():
            x = inputs[rows, self.feature[nodes]]
            goes_left = np.where(np.isnan(x), self.missing_left[nodes], x <= self.threshold[nodes])
            for node in self.categories.keys() & set(nodes.tolist()):
                goes_left[nodes == node] = np.isin(x[nodes == node], self.categories[node])
            nodes = np.where(inner, np.where(goes_left, self.left[nodes], self.right[nodes]), nodes)
        return self.value[nodes]


@dataclass(frozen=True, eq=False)
class TreeEnsemble(Form):
    """Each output is the sum of its trees."""

    trees: list[Tree]
    n_inputs: int
    n_outputs: int
    eps: float = EPS  # Of the precision in which the model adds up its leaves.
    # By input, the first and the last of the numbers that are taken for a missing value.
    blanks: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        inputs, outputs = inputs.astype(np.float64), np.zeros((len(inputs), self.n_outputs))
        for i, (low, high) in self.blanks.items():
            inputs[(low <= inputs[:, i]) & (inputs[:, i] <= high), i] = np.nan
        for tree in self.trees:
            outputs[:, tree.output] += tree.outputs(inputs)
        return outputs

    def rounding(self, inputs: np.ndarray) -> float:
        size = sum(abs(tree.value[tree.feature == LEAF]).max() for tree in self.trees)
        return (len(self.trees) + 8) * self.eps * float(size)

    def edges(self) -> dict[int, np.ndarray]:
        feature = np.concatenate([[LEAF], *(tree.feature for tree in self.trees)])
        threshold = np.concatenate([[0.0], *(tree.threshold for tree in self.trees)])
        edges = {i: np.unique(threshold[feature == i]) for i in np.unique(feature)[1:].tolist()}
        for i in edges.keys() & self.blanks.keys():
            edges[i] = np.r_[edges[i], np.nextafter(self.blanks[i][0], -np.inf), self.blanks[i][1]]
        return edges

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        if trees_follow(self._trend, scope.readout, claim):
            return Attempt.success(scope.domain)
        return Attempt.failure(scope.domain, NOT_BUILT_IN)

    def extends(self, claim: Claim, scope: Scope, *, along: bool) -> bool:
        return trees_follow(self._trend, scope.readout, claim)

    @cached_property
    def _trend(self) -> Trend:
        """How each output may move with each input.

        Two rows that differ in one input part at a split on it, so it is enough to compare the
        leaves on the two sides of each split. A rounded sum never falls as its terms rise.
        """
        rises, falls = np.zeros((2, self.n_outputs, self.n_inputs), dtype=bool)
        for tree in self.trees:
            least, most = tree.value.tolist(), tree.value.tolist()
            for node in np.flatnonzero(tree.feature != LEAF)[::-1].tolist():
                left, right, at = (
                    tree.left[node],
                    tree.right[node],
                    (tree.output, tree.feature[node]),
                )
                has_no_order = node in tree.categories or at[1] in self.blanks
                rises[at] |= has_no_order or most[right] > least[left]
                falls[at] |= has_no_order or least[right] < most[left]
                least[node], most[node] = (
                    min(least[left], least[right]),
                    max(most[left], most[right]),
                )
        return Trend(rises, falls)


def trees_follow(trend: Trend, readout: Readout, claim: Claim) -> bool:
    """Say whether a claim follows from the trend of each output of some trees in each input."""
    # Trees read missing values, and each tree keeps its direction whatever its other inputs hold.
    return follows(Trend.of(claim.weights).chain(trend), readout._replace(missing={}), claim)
