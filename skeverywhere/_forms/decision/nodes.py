"""A decision tree, and the nodes of many trees in one set of arrays."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

LEAF = -1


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
        rows, ends = np.arange(len(inputs)), np.zeros(len(inputs), dtype=int)
        while len(rows := rows[self.feature[ends[rows]] != LEAF]):
            nodes = ends[rows]
            x = inputs[rows, self.feature[nodes]]
            goes_left = np.where(np.isnan(x), self.missing_left[nodes], x <= self.threshold[nodes])
            visits = np.bincount(nodes, minlength=len(self.feature)) if self.categories else ()
            for node in (node for node in self.categories if visits[node]):
                here = np.flatnonzero(nodes == node)
                goes_left[here] = (x[here, None] == self.categories[node]).any(axis=1)
            ends[rows] = np.where(goes_left, self.left[nodes], self.right[nodes])
        return self.value[ends]

    def times(self, weight: float) -> "Tree":
        return self._replace(value=weight * self.value)


_ONE = np.zeros(1, dtype=int)
NOTHING = Tree(0, _ONE + LEAF, np.zeros(1), {}, _ONE > 0, _ONE, _ONE, np.zeros(1))


class Nodes:
    """The nodes of some trees, numbered tree after tree. `NOTHING` is added as the last."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        trees = [*trees, NOTHING]

        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(tree, field) for tree in trees])

        sizes = [len(tree.feature) for tree in trees]
        self.roots, self.tree = np.cumsum(sizes) - sizes, np.arange(len(trees)).repeat(sizes)
        self.feature, self.threshold = joined("feature").astype(int), joined("threshold")
        self.missing_left, self.value = joined("missing_left"), joined("value").astype(float)
        self.left, self.right = (
            joined(side).astype(int) + self.roots[self.tree] for side in ("left", "right")
        )
        self.categories = {
            root + node: labels
            for root, tree in zip(self.roots.tolist(), trees, strict=True)
            for node, labels in tree.categories.items()
        }
        self.has_categories = np.zeros(len(self), dtype=bool)
        self.has_categories[list(self.categories)] = True
        self.splits = np.flatnonzero(self.feature != LEAF)
        self.parent = np.full(len(self), -1)
        self.parent[self.left[self.splits]] = self.parent[self.right[self.splits]] = self.splits

        # Of the subtree under each node: its extreme leaves, and its number of nodes.
        self.least, self.most = self.value.copy(), self.value.copy()
        self.size, self.depth = np.ones(len(self), dtype=int), np.zeros(len(self), dtype=int)
        for depth, level in reversed(list(enumerate(self._levels(self.roots)))):
            self.depth[level], inner = depth, level[self.feature[level] != LEAF]
            left, right = self.left[inner], self.right[inner]
            self.least[inner] = np.minimum(self.least[left], self.least[right])
            self.most[inner] = np.maximum(self.most[left], self.most[right])
            self.size[inner] += self.size[left] + self.size[right]

    def __len__(self) -> int:
        return len(self.feature)

    def steps(self, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the most that a tree can gain by going right at each split, and by going left."""
        left, right = self.left[splits], self.right[splits]
        return self.most[right] - self.least[left], self.most[left] - self.least[right]

    def around(self, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes that matter to two rows that part only at these splits, if at all.

        They are those under the splits, those above, and the children of those above. Also mark
        the ones under the splits.
        """
        is_under, is_member = np.zeros((2, len(self)), dtype=bool)
        level = splits
        while len(level := level[~is_under[level]]):
            is_under[level] = True
            level = self._children(level)
        level = splits
        while len(level):
            is_member[level] = is_member[self._children(level)] = True
            level = np.unique(self.parent[level])
            level = level[level >= 0]
        members = np.flatnonzero(is_member | is_under)
        return members, is_under[members]

    def _children(self, nodes: np.ndarray) -> np.ndarray:
        inner = nodes[self.feature[nodes] != LEAF]
        return np.concatenate([self.left[inner], self.right[inner]])

    def _levels(self, level: np.ndarray) -> Iterator[np.ndarray]:
        while len(level):
            yield level
            level = self._children(level)
