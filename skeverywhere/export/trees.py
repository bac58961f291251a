"""Trees as flat arrays, on raw numbers and on ranks, so that no rounding can cross a split."""

from typing import NamedTuple, Self

import numpy as np

from skeverywhere._estimators.encoding import FAR
from skeverywhere._estimators.raw_columns import Affine, RawColumns
from skeverywhere._forms.trees import LEAF, Tree, TreeEnsemble


class Splits(NamedTuple):
    """The splits of all trees. A child k below zero is the leaf ~k."""

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # A number up to it goes left.
    categories: dict[int, list[int]]  # For a split of labels, those that go left.
    missing_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray  # Of each leaf.
    output: np.ndarray  # To which each leaf adds.

    @classmethod
    def of(cls, form: TreeEnsemble) -> Self:
        categories: dict[int, list[int]] = {}
        parts, n_splits, n_leaves = [], 0, 0
        for tree in map(_with_a_split, form.trees):
            is_leaf = tree.feature == LEAF
            inner = np.flatnonzero(~is_leaf)
            place = np.where(is_leaf, ~(n_leaves + is_leaf.cumsum() - 1), 0)
            place[inner] = n_splits + np.arange(len(inner))
            categories |= {int(place[node]): sorted(c) for node, c in tree.categories.items()}
            tests = tree.feature[inner], tree.threshold[inner], tree.missing_left[inner]
            children = place[tree.left[inner]], place[tree.right[inner]]
            leaves = tree.value[is_leaf], np.full(is_leaf.sum(), tree.output)
            parts.append(([n_splits], *tests, *children, *leaves))
            n_splits, n_leaves = n_splits + len(inner), n_leaves + int(is_leaf.sum())
        roots, feature, threshold, *others = map(np.concatenate, zip(*parts, strict=True))
        return cls(roots, feature, threshold.astype(float), categories, *others)


def _with_a_split(tree: Tree) -> Tree:
    """Give a lone leaf a split that changes nothing, as neither language takes an empty array."""
    if tree.feature[0] != LEAF:
        return tree
    zeros, first = np.zeros(3, dtype=int), np.array([1, 0, 0])
    feature, value = first + LEAF, np.full(3, tree.value[0])
    return Tree(tree.output, feature, zeros, {}, zeros > 0, first, 2 * first, value)


def exact_splits(form: TreeEnsemble, columns: RawColumns) -> tuple[Splits, RawColumns]:
    """Return the splits, and columns that take every row to the same leaves with no arithmetic."""
    splits, inputs = Splits.of(form), columns.inputs
    feature, threshold, is_scaled = splits.feature, splits.threshold, inputs.slope != 0
    is_ordered = ~np.isin(np.arange(len(feature)), list(splits.categories))
    is_filled = (is_scaled & ~np.isnan(columns.fill))[feature]
    splits.missing_left[is_filled] = (columns.fill[feature] <= threshold)[is_filled]

    is_raw = (inputs.slope == 1) & (inputs.origin == inputs.offset)
    is_raw[list(columns.clamps)] = False
    if (chosen := (is_scaled & ~is_raw)[feature]).any():
        pairs, index = np.unique(np.c_[feature, threshold][chosen], axis=0, return_inverse=True)
        threshold[chosen] = _raw_thresholds(columns, pairs[:, 0].astype(int), pairs[:, 1])[index]

    lookups, own = {}, columns.encoding.encoder.inputs
    for j, lookup in columns.lookups.items():
        table = lookup.table.copy()
        for i, values in zip(lookup.inputs, table.T, strict=True):
            if own is not None and own.axes[i].labels is not None:
                values[values < 0] = np.nan  # The trees take a new label for a missing one.
            if (chosen := is_ordered & (feature == i)).any():
                cuts, threshold[chosen] = np.unique(threshold[chosen], return_inverse=True)
                values[:] = np.where(np.isnan(values), np.nan, np.searchsorted(cuts, values))
        lookups[j] = lookup._replace(table=table)
    offset, fill = inputs.offset * ~is_scaled, np.where(is_scaled, np.nan, columns.fill)
    signs = Affine(inputs.column, np.sign(inputs.slope), 0 * inputs.origin, offset)
    return splits, columns._replace(inputs=signs, fill=fill, clamps={}, lookups=lookups)


def _raw_thresholds(columns: RawColumns, inputs: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Bisect for the last float at which the steps themselves keep an input within its limit."""
    rows, signs = np.arange(len(inputs)), np.sign(columns.inputs.slope[inputs])
    points = np.tile(columns.encoding.base, (len(inputs), 1))

    def floats(ranks: np.ndarray) -> np.ndarray:  # The bits of floats are in their order.
        return np.sign(ranks) * abs(ranks).view(np.float64)

    end = np.float64(FAR).view(np.int64)
    low, high = np.full(len(inputs), -end), np.full(len(inputs), end)
    while (low + 1 < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        points[rows, columns.sources[inputs]] = signs * floats(middle)
        is_within = columns.encoding(points)[rows, inputs] <= limits
        low, high = np.where(is_within, middle, low), np.where(is_within, high, middle)
    return np.select([low == -end, high == end], [-np.inf, np.inf], floats(low))
