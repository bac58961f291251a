"""Sets of leaves as bits, from which a bound on a sum of trees takes a few operations.

A mask has shape (depth, n_trees). Each tree's leaves are sorted by falling value, so that the
lowest bit of a word is its best leaf. No box can do better than the sum of each tree's best.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from skeverywhere._forms.decision.leaves import ALL, Grid, Leaves, packed, unpacked

CAPACITY = 63  # Leaves in a word. The last bit stands for there being none.
MOST_SWEEPS = 10


class Problem(NamedTuple):
    """To maximise over a box a function of some sums of trees, which never falls as one rises."""

    grid: Grid
    root: np.ndarray
    sums: list[list[Leaves]]
    score: Callable[..., np.ndarray] = np.asarray  # It takes an array for each sum.


def lowest_bit(words: np.ndarray) -> np.ndarray:
    """Return its position, counted from 1. That of an empty word is 64."""
    below = words - np.uint64(1)
    below ^= words
    return np.bitwise_count(below)


def depth_of(sums: list[list[Leaves]]) -> int:
    return -(-max(len(tree.values) for trees in sums for tree in trees) // CAPACITY)


class Table:
    """The leaves of a problem. `work` counts the words that have been bounded."""

    def __init__(self, problem: Problem) -> None:
        self.grid, self._score, self.work = problem.grid, problem.score, 0
        trees = [tree for trees in problem.sums for tree in trees]
        self._firsts = np.cumsum([0, *map(len, problem.sums)])[:-1]
        self.shape = depth, n_trees = depth_of(problem.sums), len(trees)
        leaves, sizes = Leaves.join(trees), np.array([len(tree.values) for tree in trees])
        owners = np.arange(n_trees).repeat(sizes)
        order = np.lexsort((-leaves.values, owners))
        word, bit = np.divmod(np.arange(len(order)) - (np.cumsum(sizes) - sizes)[owners], CAPACITY)
        self._places = np.empty_like(order)  # Of each leaf, among all the bits of a mask.
        self._places[order] = 64 * (word * n_trees + owners) + bit
        self._values = np.full(64 * depth * n_trees, -np.inf)
        self._values[self._places] = leaves.values
        self._leaves = np.zeros(len(self._values), dtype=np.int32)
        self._leaves[self._places] = np.arange(len(order))
        self._offsets = 64 * np.arange(depth * n_trees).reshape(self.shape) - 1
        self.boxes, self.values, self.owners = leaves.boxes, leaves.values, owners
        self.of_cells = [  # For each part, the leaves that hold each of its cells.
            self._of_cells(self.boxes[:, span], size)
            for span, size in zip(self.grid.spans, self.grid.sizes, strict=True)
        ]
        self.every = np.bitwise_or.reduce(self.of_cells[0])
        self.touching = lru_cache(2**22 // self.every.size + 1)(self._touching)

    def _of_cells(self, words: np.ndarray, size: int) -> np.ndarray:
        masks = np.empty((size, *self.shape), dtype=np.uint64)
        for k in range(words.shape[1]):  # A word at a time, since bytes take eight times the room.
            bits = np.zeros((len(masks[64 * k : 64 * k + 64]), len(self._values)), dtype=bool)
            bits[:, self._places] = unpacked(words[:, [k]], len(bits)).T
            masks[64 * k : 64 * k + 64] = packed(bits).reshape(-1, *self.shape)
        return masks

    def _touching(self, part: int, words: bytes) -> np.ndarray:
        """Return the leaves that hold any of some cells of a part."""
        cells = unpacked(np.frombuffer(words, dtype=np.uint64), self.grid.sizes[part])
        return np.bitwise_or.reduce(self.of_cells[part][cells])

    def holds(self, masks: np.ndarray) -> np.ndarray:
        """Say which leaves each mask has: (n_masks, n_leaves)."""
        return unpacked(masks.reshape(len(masks), -1), len(self._values))[:, self._places]

    def upper(self, masks: np.ndarray) -> np.ndarray:
        """Bound the score where only the leaves of a mask are reached."""
        self.work += masks.size
        tops = self._values.take(lowest_bit(masks) + self._offsets, mode="clip")
        tops = tops.max(axis=-2) if self.shape[0] > 1 else tops[..., 0, :]
        if len(self._firsts) == 1:
            return self._score(tops @ np.ones(self.shape[1]))
        sums = np.add.reduceat(tops, self._firsts, axis=-1)
        is_empty = np.isinf(sums).any(axis=-1)
        sums[is_empty] = 0.0
        return np.where(is_empty, -np.inf, self._score(*np.moveaxis(sums, -1, 0)))

    def tops(self, masks: np.ndarray) -> np.ndarray:
        """Return each tree's best leaf: (n_masks, n_trees)."""
        places = lowest_bit(masks) + self._offsets
        best = self._values.take(places).argmax(axis=1, keepdims=True)
        return self._leaves.take(np.take_along_axis(places, best, axis=1)[:, 0])

    def draw(self, boxes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random point in each box, as the number of a cell of each part."""
        parts = zip(self.grid.spans, self.grid.sizes, strict=True)
        odds = (unpacked(boxes[:, s], n) * (1 + rng.random((len(boxes), n))) for s, n in parts)
        return np.column_stack([each.argmax(axis=1) for each in odds])

    def ascend(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Move points uphill in place, one part at a time. Return their scores."""
        each, scores = np.arange(len(points)), np.full(len(points), -np.inf)
        for _ in range(MOST_SWEEPS):
            order = rng.permutation(len(self.of_cells))
            masks = np.array([self.of_cells[part][points[:, part]] for part in order[::-1]])
            later = np.bitwise_and.accumulate(masks)[:-1][::-1]
            earlier, before = np.full_like(masks[0], ALL), scores
            for part, rest in zip(order, [*later, ALL], strict=True):
                cells = rng.permutation(self.grid.sizes[part])  # Ties are broken by chance.
                values = self.upper((earlier & rest)[:, None] & self.of_cells[part])[:, cells]
                best = values.argmax(axis=1)
                points[:, part], scores = cells[best], values[each, best]
                earlier &= self.of_cells[part][points[:, part]]
            if not (scores > before + 1e-9 * abs(scores)).any():
                break
        return scores
