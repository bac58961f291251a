"""Splits boxes where the best leaves of different trees cannot be reached together."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from skeverywhere._forms.decision.leaves import Leaves, packed, unpacked
from skeverywhere._forms.decision.table import CAPACITY, Table, lowest_bit

N_TRIED = 6  # Splits of each box, whose two sides are bounded before one is chosen.


class Boxes(NamedTuple):
    """Boxes that are still open. A mask has every leaf that reaches into its box."""

    boxes: np.ndarray
    masks: np.ndarray
    uppers: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Boxes":
        return Boxes(*(field[index] for field in self))

    @classmethod
    def join(cls, parts: "list[Boxes]") -> "Boxes":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Outcome(NamedTuple):
    """What became of some boxes."""

    children: Boxes
    solved: Boxes  # In each of these, the score is its bound everywhere.
    dropped: float  # A bound on the rest.


class Brancher:
    """Knows which side of each split every leaf lies on."""

    def __init__(self, table: Table, is_late: Callable[[], bool]) -> None:
        self._table, grid = table, table.grid
        sides, masks, priorities, needs, groups, self._is_ordered = [], [], [], [], [], []
        weights = _importance(Leaves(table.boxes, table.values), table.owners)
        for part, left in enumerate(grid.splits):
            bits = unpacked(left, grid.sizes[part])
            self._is_ordered.append(np.diff(bits).sum(axis=1).max(initial=0) <= 1)
            if (
                not self._is_ordered[-1] and grid.sizes[part] <= CAPACITY
            ):  # One label, or any other.
                bits = np.vstack([bits, np.eye(grid.sizes[part], dtype=bool)])
            bits = bits[np.diff(bits).any(axis=1)]
            left = packed(bits[np.argsort(bits.sum(axis=1), kind="stable")])
            # Each word of splits offers one of them for a trial.
            for rows in gen_batches(len(left), CAPACITY) if len(left) and not is_late() else ():
                both = grid.sides(part, left[rows])
                words = both[:, :, grid.spans[part]].reshape(2 * len(both), -1)
                touched = np.array([table.touching(part, each.tobytes()) for each in words])
                misses = ~table.holds(touched).reshape(len(both), 2, -1)
                priority = np.einsum("sil,l->si", misses, weights).prod(axis=1)
                order = np.argsort(-priority, kind="stable")
                sides.append(both[order])
                masks.append(touched.reshape(-1, 2, *table.shape)[order])
                priorities.append(priority[order])
                needs.append(packed(np.ascontiguousarray(misses[order].T)))
                groups.append(part)
        self._parts = np.repeat(groups, list(map(len, sides))).astype(int)
        self._sides = np.concatenate([np.empty((0, 2, len(grid.whole)), np.uint64), *sides])
        self._masks = np.concatenate([np.empty((0, 2, *table.shape), np.uint64), *masks])
        self._misses = np.concatenate([np.zeros((len(weights), 2, 1), np.uint64), *needs], axis=2)
        # The splits by priority, and the rank of the one that each bit stands for.
        self._order = np.argsort(-np.concatenate([[], *priorities]), kind="stable")
        self._ranks = np.full((len(needs) + 1, 65), len(self._order))
        is_split = np.arange(64) < np.array([0, *map(len, sides)])[:, None]
        self._ranks[:, 1:][is_split] = np.argsort(self._order)
        self.n_tried = min(N_TRIED, len(self._ranks))

    def expand(self, batch: Boxes, cut: float) -> Outcome:
        """Split each box, and drop the parts that cannot score above `cut`."""
        tops = self._table.tops(batch.masks)
        misses = np.bitwise_or.reduce(self._misses.take(tops.T, axis=0))
        self._table.work += tops.size * misses[0].size // 4
        bits = lowest_bit(misses[:, 0] & misses[:, 1])
        ranks = np.sort(self._ranks[np.arange(len(self._ranks)), bits])[:, : self.n_tried]
        is_torn = ranks[:, 0] < len(self._order)
        children, dropped = self._by_splits(batch.take(is_torn), ranks[is_torn], cut)
        others, solved = self._by_leaves(batch.take(~is_torn), tops[~is_torn])
        children = Boxes.join([children, others])
        children = children.take(self._table.grid.are_filled(children.boxes))
        uppers = np.minimum(children.uppers, self._table.upper(children.masks))
        dropped = uppers[uppers <= cut].max(initial=dropped)
        return Outcome(children._replace(uppers=uppers).take(uppers > cut), solved, dropped)

    def _by_splits(self, batch: Boxes, ranks: np.ndarray, cut: float) -> tuple[Boxes, float]:
        """Try splits that have best leaves on both sides, and take the one that costs both most."""
        (boxes, masks, uppers), is_tried = batch, ranks < len(self._order)
        if not len(boxes):
            return batch, -np.inf
        splits = self._order.take(ranks, mode="clip")
        trials = self._masks.take(splits[is_tried], axis=0)
        trials &= masks.repeat(is_tried.sum(axis=1), axis=0)[:, None]
        bounds = np.full((*ranks.shape, 2), np.inf)
        bounds[is_tried] = self._table.upper(trials)
        is_lost = bounds <= cut
        dropped, is_forced = bounds[is_lost].max(initial=-np.inf), np.asarray(is_lost.any(axis=2))
        for k in np.flatnonzero(is_forced.any(axis=0)):
            rows = np.flatnonzero(is_forced[:, k])
            kept = splits[rows, k], is_lost[rows, k, 0].astype(int)
            boxes[rows] &= self._sides[kept]
            masks[rows] &= self._masks[kept]
        losses = (uppers[:, None, None] - bounds.clip(min=cut)).clip(min=0)
        merits = (losses + 0.2 * (uppers - cut)[:, None, None]).prod(axis=2)
        best = np.where(is_tried & ~is_forced, merits, -1).argmax(axis=1)
        uppers = np.minimum(uppers, bounds.max(axis=2).min(axis=1))
        is_split = np.asarray((is_tried & ~is_forced).any(axis=1))
        chosen = splits[is_split, best[is_split]]
        halves = Boxes(
            (boxes[is_split, None] & self._sides[chosen]).reshape(-1, boxes.shape[1]),
            (masks[is_split, None] & self._masks[chosen]).reshape(-1, *masks.shape[1:]),
            uppers[is_split].repeat(2),
        )
        parts = self._parts[chosen].repeat(2)
        self._refresh(halves, np.flatnonzero(~np.take(self._is_ordered, parts)), parts)
        return Boxes.join([halves, Boxes(boxes, masks, uppers).take(~is_split)]), dropped

    def _by_leaves(self, batch: Boxes, tops: np.ndarray) -> tuple[Boxes, Boxes]:
        """Return the children of boxes that no split tears, and those that are solved.

        Sets of labels may meet in pairs and yet have none in common. One of them is then the split.
        """
        grid, leaves = self._table.grid, self._table.boxes[tops]
        common = batch.boxes & np.bitwise_and.reduce(leaves, axis=1)
        is_solved = grid.are_filled(common)
        solved = batch._replace(boxes=common).take(is_solved)
        (boxes, masks, uppers), leaves = batch.take(~is_solved), leaves[~is_solved]
        parts = grid.has_cells(common[~is_solved]).argmin(axis=1)
        is_own = (
            np.searchsorted(grid.starts, np.arange(len(grid.whole)), "right") - 1 == parts[:, None]
        )
        outside = (boxes[:, None] & ~leaves) * is_own[:, None]
        outside = outside[np.arange(len(boxes)), outside.any(axis=2).argmax(axis=1)]
        both = np.concatenate([boxes & ~outside, np.where(is_own, outside, boxes)])
        halves = Boxes(both, np.concatenate([masks, masks]), np.tile(uppers, 2))
        self._refresh(halves, np.arange(len(both)), np.tile(parts, 2))
        return halves, solved

    def _refresh(self, batch: Boxes, rows: np.ndarray, parts: np.ndarray) -> None:
        """Drop the leaves that meet each side of a box in some part, but not the box itself."""
        table, boxes = self._table, batch.boxes
        spans, pairs = table.grid.spans, zip(rows.tolist(), parts[rows].tolist(), strict=True)
        if len(rows):
            batch.masks[rows] &= [table.touching(j, boxes[i, spans[j]].tobytes()) for i, j in pairs]


def _importance(leaves: Leaves, owners: np.ndarray) -> np.ndarray:
    """Return how far each leaf lies above the mean of its tree, over the size of that."""
    sizes = np.bincount(owners)
    above = leaves.values - (np.bincount(owners, leaves.values) / sizes)[owners]
    weights = above.clip(min=0) / sizes[owners]
    return (weights / (weights.max() or 1.0)).astype(np.float32)
