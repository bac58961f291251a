"""Leaves as boxes of cells, and the trees that come of pairing or merging them.

A box is a row of 64-bit words, with a bit for each cell. Each column has some words of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from skeverywhere._forms.claim import Unsupported
from skeverywhere._forms.decision.cells import Cells, Columns
from skeverywhere._forms.decision.nodes import Nodes

ALL = ~np.uint64(0)
MOST_WORDS = 20_000_000  # In the boxes of all nodes, which take 160 MB.
MOST_PAIRS = 2**23  # Of words, to compare the leaves of two trees.
N_PARTNERS = 6  # The trees that are tried for a merge.
TOO_LARGE = "the trees have too many leaves and thresholds; shallower ones would allow a proof"


def packed(bits: np.ndarray) -> np.ndarray:
    """Return the last dimension as words."""
    octets = np.packbits(bits, axis=-1, bitorder="little")
    words = np.zeros((*bits.shape[:-1], -(-bits.shape[-1] // 64)), dtype="<u8")
    words.view(np.uint8)[..., : octets.shape[-1]] = octets
    return words


def unpacked(words: np.ndarray, count: int) -> np.ndarray:
    octets = np.ascontiguousarray(words, dtype="<u8").view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=count, bitorder="little").view(bool)


@dataclass(frozen=True)
class Grid:
    """The cells of some columns, called its parts, and the ways in which trees split them."""

    axes: list[int]  # Of each part. A column that has a value for each of two rows comes twice.
    cells: list[Cells]
    splits: list[np.ndarray]  # For each part, the cells that go left: (n_splits, n_words).

    @cached_property
    def sizes(self) -> list[int]:
        return [len(cells.first) for cells in self.cells]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each part's words are."""
        ends = np.cumsum([0, *(splits.shape[1] for splits in self.splits)]).tolist()
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.array([span.start for span in self.spans])

    @cached_property
    def whole(self) -> np.ndarray:
        return np.concatenate([packed(np.ones(size, dtype=bool)) for size in self.sizes])

    def has_cells(self, boxes: np.ndarray) -> np.ndarray:
        """Say for each part of each box whether it holds any cell."""
        return np.bitwise_or.reduceat(boxes, self.starts, axis=-1) != 0

    def are_filled(self, boxes: np.ndarray) -> np.ndarray:
        """Mark the boxes that are not empty."""
        return np.asarray(self.has_cells(boxes).all(axis=-1))

    def sides(self, part: int, left: np.ndarray) -> np.ndarray:
        """Return the boxes on the two sides of some splits: (n_splits, 2, n_words)."""
        sides = np.tile(self.whole, (len(left), 2, 1))
        sides[:, :, self.spans[part]] &= np.stack([left, ~left], axis=1)
        return sides

    def doubled(self, n_parts: int) -> "Grid":
        """Return the grid that has its first parts again at the end."""
        return Grid(*([*each, *each[:n_parts]] for each in (self.axes, self.cells, self.splits)))

    def overlaps(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Say which boxes of one array share a cell with which of another. None is empty."""
        meets = np.ones((len(first), len(second)), dtype=bool)
        a, b = (self.has_cells(self.whole & ~np.bitwise_and.reduce(x)) for x in (first, second))
        for part in np.flatnonzero(a & b).tolist():
            span = self.spans[part]
            meets &= (first.T[span, :, None] & second.T[span, None]).any(axis=0)
        return meets


class Leaves(NamedTuple):
    """A tree. Every cell lies in just one of its boxes."""

    boxes: np.ndarray
    values: np.ndarray

    def take(self, index: np.ndarray) -> "Leaves":
        return Leaves(self.boxes[index], self.values[index])

    def times(self, factor: float) -> "Leaves":
        return Leaves(self.boxes, factor * self.values)

    def plus(self, other: "Leaves", meets: np.ndarray) -> "Leaves":
        """Return the sum of two trees, given which of their leaves overlap."""
        i, j = np.nonzero(meets)
        return Leaves(self.boxes[i] & other.boxes[j], self.values[i] + other.values[j])

    @classmethod
    def join(cls, parts: Sequence["Leaves"]) -> "Leaves":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def lay_out(
    nodes: Nodes,
    columns: Columns,
    members: np.ndarray,
    given: Mapping[int, Cells],
    most_words: int = MOST_WORDS,
) -> tuple[Grid, np.ndarray, np.ndarray]:
    """Return a grid, the positions of the members that end a path on it, and their boxes.

    `members` holds the parent and the sibling of each of its nodes. The `given` cells of some
    columns make the grid's first parts.
    """
    has_parent = nodes.parent[members] >= 0
    parents = np.where(has_parent, np.searchsorted(members, nodes.parent[members]), -1)
    inner = np.unique(parents[has_parent])
    sources = columns.sources[nodes.feature[members[inner]]]
    axes = list(dict.fromkeys([*given, *np.unique(sources).tolist()])) or [0]
    places = [inner[sources == j] for j in axes]
    cells = [
        given[j] if j in given else columns.cells(j, nodes, members[own])
        for j, own in zip(axes, places, strict=True)
    ]
    widths = [-(-len(each.first) // 64) for each in cells]
    if len(members) * sum(widths) > most_words:
        raise Unsupported(TOO_LARGE)
    lefts = [np.zeros((len(own), n), np.uint64) for own, n in zip(places, widths, strict=True)]
    for j, each, own, left in zip(axes, cells, places, lefts, strict=True):
        for rows in gen_batches(len(own), 2**18 // left.shape[1] + 1) if len(own) else ():
            left[rows] = packed(columns.goes_left(j, each, nodes, members[own[rows]]))
    grid = Grid(axes, cells, list(map(_distinct, lefts)))

    boxes = np.tile(grid.whole, (len(members), 1))
    for own, span, left in zip(places, grid.spans, lefts, strict=True):
        boxes[np.searchsorted(members, nodes.left[members[own]]), span] &= left
        boxes[np.searchsorted(members, nodes.right[members[own]]), span] &= ~left
    depths = nodes.depth[members]
    for depth in range(2, depths.max(initial=0) + 1):
        level = np.flatnonzero(depths == depth)
        boxes[level] &= boxes[parents[level]]
    ends = np.setdiff1d(np.arange(len(members)), inner, assume_unique=True)
    ends = ends[grid.are_filled(boxes[ends])]
    return grid, ends, boxes[ends]


def by_tree(trees: np.ndarray) -> list[np.ndarray]:
    """Split the positions of a rising array by its values."""
    return np.split(np.arange(len(trees)), np.flatnonzero(np.diff(trees)) + 1)


def differences(
    nodes: Nodes,
    columns: Columns,
    splits: np.ndarray,
    given: Mapping[int, Cells],
    *,
    in_order: bool,
) -> tuple[Grid, np.ndarray, list[Leaves]]:
    """Return a grid of two rows, its root box, and trees that add up to the change between them.

    The rows differ only in the given columns, and part only at these splits. With `in_order`, the
    first row has the first of two cells, and the second row the other.
    """
    members, is_under = nodes.around(splits)
    single, ends, boxes = lay_out(nodes, columns, members, given)
    grid, n_words = single.doubled(len(given)), single.spans[len(given) - 1].stop
    root, free = grid.whole.copy(), np.full((len(boxes), n_words), ALL)
    if in_order:
        root[0], root[-1] = 1, 2
    values, is_under = nodes.value[members[ends]], is_under[ends]
    before = Leaves(root & np.hstack([boxes, free]), -values * is_under)
    after = Leaves(root & np.hstack([free, boxes[:, n_words:], boxes[:, :n_words]]), -before.values)
    has_before, has_after = grid.are_filled(before.boxes), grid.are_filled(after.boxes)
    trees = [Leaves(root[None], np.zeros(1))]
    size = 0
    for own in by_tree(nodes.tree[members[ends]]):
        # Elsewhere both rows end in one leaf, whatever it is.
        same = before.take(own[~is_under[own] & has_before[own]])
        first, second = (
            each.take(own[is_under[own] & has[own]])
            for each, has in ((before, has_before), (after, has_after))
        )
        if first.boxes.size * len(second.values) > MOST_PAIRS:
            trees += [Leaves.join([first, same]), Leaves.join([second, same])]
        elif len(first.values):
            pairs = first.plus(second, grid.overlaps(first.boxes, second.boxes))
            trees += [Leaves.join([pairs, same])] * bool(pairs.values.any())
            size += pairs.boxes.size
        if size > MOST_WORDS:
            raise Unsupported(TOO_LARGE)
    return grid, root, trees


def merged(grid: Grid, trees: list[Leaves], most: int, is_late: Callable[[], bool]) -> list[Leaves]:
    """Add up trees that are alike, as far as each sum has at most so many leaves.

    The best leaves of a sum's terms must then overlap, which makes every bound tighter.
    """
    if N_PARTNERS * most**2 * len(grid.whole) > MOST_PAIRS:
        return trees
    trees = sorted(trees, key=lambda tree: -np.ptp(tree.values))
    counts = np.bitwise_count(grid.whole)
    profiles = np.array([np.bitwise_count(grid.whole & ~t.boxes).mean(axis=0) for t in trees])
    profiles /= counts
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True) + 1e-300
    is_left, sums = np.ones(len(trees), dtype=bool), []
    for k, total in enumerate(trees):
        if not is_left[k]:
            continue
        is_left[k], likeness = False, profiles @ profiles[k]
        while is_left.any() and len(total.values) <= most and not is_late():
            left = np.flatnonzero(is_left)
            partners = left[np.argsort(-likeness[left], kind="stable")[:N_PARTNERS]]
            others = Leaves.join([trees[i] for i in partners])
            ends = np.cumsum([0, *(len(trees[i].values) for i in partners)])
            meets = grid.overlaps(total.boxes, others.boxes)
            sizes = np.add.reduceat(meets.sum(axis=0), ends[:-1])
            if sizes.min() > most:
                break
            best = (sizes - np.diff(ends) + most * (sizes > most)).argmin()
            best = best if sizes[best] <= most else sizes.argmin()
            total = total.plus(trees[partners[best]], meets[:, ends[best] : ends[best + 1]])
            is_left[partners[best]] = False
        sums.append(total)
    return sums


def _distinct(words: np.ndarray) -> np.ndarray:
    rows = np.unique(words.view(f"V{8 * words.shape[1]}"))
    return rows.view(np.uint64).reshape(-1, words.shape[1])
