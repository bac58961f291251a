"""The leaves of a tree that are neighbours along a column, and how to put them in order."""

from collections.abc import Iterator

import numpy as np

from skeverywhere._forms.decision.cells import Columns
from skeverywhere._forms.decision.leaves import lay_out, packed, unpacked
from skeverywhere._forms.decision.nodes import LEAF, Nodes

BATCH = 20_000  # Nodes. More trees at once have more cells, and so larger boxes.


def neighbours(
    nodes: Nodes, columns: Columns, axis: int, *, with_missing: bool
) -> Iterator[np.ndarray]:
    """Yield the pairs of leaves that a row passes between as one column rises: (n_pairs, 2).

    `with_missing` lets the column go on from its last value to each missing one.
    """
    splits = columns.splits(axis, nodes)
    batches = nodes.roots[nodes.tree[splits]] // BATCH
    for batch in np.unique(batches):
        yield _neighbours(nodes, columns, axis, splits[batches == batch], with_missing)


def _neighbours(
    nodes: Nodes, columns: Columns, axis: int, splits: np.ndarray, with_missing: bool
) -> np.ndarray:
    """Walk down both sides of each split, for as long as one node touches the other."""
    members, cells = nodes.around(splits)[0], columns.cells(axis, nodes, splits)
    cells = cells if with_missing else cells.present
    grid, ends, found = lay_out(nodes, columns, members, {axis: cells})
    left, right = (np.searchsorted(members, side[members]) for side in (nodes.left, nodes.right))
    boxes = np.zeros((len(members), len(grid.whole)), dtype=np.uint64)
    boxes[ends] = found
    is_inner = np.isin(members, nodes.parent[members])
    for depth in reversed(range(nodes.depth[members].max())):
        level = np.flatnonzero(is_inner & (nodes.depth[members] == depth))
        boxes[level] = boxes[left[level]] | boxes[right[level]]
    onward, own = boxes.copy(), unpacked(boxes[:, grid.spans[0]], grid.sizes[0])
    onward[:, grid.spans[0]] = packed(np.pad(own[:, :-1], ((0, 0), (1, 0))))

    tops, pairs = np.searchsorted(members, splits), []
    a, b = np.r_[left[tops], right[tops]], np.r_[right[tops], left[tops]]
    while len(a):
        touches = grid.has_cells(onward[a] & boxes[b]).all(axis=1)
        a, b = members[a[touches]], members[b[touches]]
        is_done = (nodes.feature[a] == LEAF) & (nodes.feature[b] == LEAF)
        pairs.append(np.column_stack([a[is_done], b[is_done]]))
        opens_a = nodes.size[a[~is_done]] >= nodes.size[b[~is_done]]
        a, b = (np.searchsorted(members, each[~is_done]) for each in (a, b))
        a = np.r_[np.where(opens_a, left[a], a), np.where(opens_a, right[a], a)]
        b = np.r_[np.where(opens_a, b, left[b]), np.where(opens_a, b, right[b])]
    return np.concatenate(pairs)


def in_order(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return values with `lower` at most `upper` exactly: the mean of the two envelopes."""
    return (_envelope(values, lower, upper) - _envelope(-values, upper, lower)) / 2


def _envelope(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    values = values.copy()
    while (is_wrong := values[lower] > values[upper]).any():
        np.maximum.at(values, upper[is_wrong], values[lower[is_wrong]])
    return values
