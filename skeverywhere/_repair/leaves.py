"""The leaves of a sum of trees, which all move together.

The change δ minimises ‖Aδ‖²/n + RIDGE·Σ d·δ², where A takes n rows to their leaves and d is each
leaf's share of the rows. Without the second term, trees would offset one another on those rows
alone, and the model would change more on new ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.claim import Claim, Indifference
from skeverywhere._forms.decision.cells import Columns
from skeverywhere._forms.decision.claims import rows_of
from skeverywhere._forms.decision.leaves import differences
from skeverywhere._forms.decision.nodes import LEAF, Nodes
from skeverywhere._forms.decision.order import in_order, neighbours
from skeverywhere._forms.decision.search import Point
from skeverywhere._forms.decision.table import Problem, Table
from skeverywhere._forms.trees import TreeEnsemble
from skeverywhere._repair.least_change import least_change
from skeverywhere._repair.unknowns import Inequalities, Unknowns

RIDGE = 0.1
GROUP = 6  # Trees whose leaves are looked up together.
MOST_STARTS, CLIMBING_WORK = 96, 10**7  # Of a search, and its words of masks in each sweep.
DISORDER = 3e-4  # Of the outputs' spread. The solver may leave so much for `in_order` to remove.


class Leaves(Unknowns):
    """The values are those of the leaves, tree after tree. A tree that is one leaf stays."""

    noun, margins = "values of the leaves", (0.03, 0.1, 0.3, 0.6)
    within = " with every tree in order by itself"

    def __init__(self, form: TreeEnsemble, inputs: np.ndarray, scope: Scope) -> None:
        self._form, self._nodes = form, Nodes(form.trees)
        self._columns = Columns(scope.domain, [scope.readout], form.blanks)
        is_leaf = (self._nodes.feature == LEAF) & (self._nodes.tree < len(form.trees))
        self._leaves, self._places = np.flatnonzero(is_leaf), np.cumsum(is_leaf) - 1
        self._values = self._nodes.value[is_leaf]
        self._outputs = np.array([tree.output for tree in form.trees])  # Of each tree.

        reached, size = self._reached(inputs), len(self._values)
        own = [reached[:, self._outputs == k] for k in range(form.n_outputs)]
        super().__init__(scope, np.column_stack([self._values[each].sum(axis=1) for each in own]))
        # The steps are in units that give the Hessian a diagonal of about 1.
        counts = np.bincount(reached.ravel(), minlength=size).clip(min=1)
        self._is_free = self._nodes.parent[is_leaf] >= 0
        self._units = self._is_free * self.spread * np.sqrt(len(inputs) / counts)
        self._cells, self._design = _factors(own, self._is_free / np.sqrt(counts))
        self._step, self._prices = np.zeros(size), list[np.ndarray]()
        self._rng = np.random.default_rng(0)

    def values_of(self, form: Form) -> np.ndarray:
        assert isinstance(form, TreeEnsemble)
        return np.concatenate([tree.value for tree in form.trees])[self._leaves]

    def at(self, inputs: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
        return _rows(self._reached(inputs), weights[..., self._outputs], len(self._values))

    def implying(self, claim: Claim) -> Inequalities:
        assert claim.axis is not None
        pairs = self._neighbours(claim.axis, claim.weights, with_missing=False)
        rises = claim.weights[self._output_of(pairs[:, 0])] < 0
        return self._ordering(np.where(rises[:, None], pairs, pairs[:, ::-1]))

    def ignoring(self, claim: Indifference) -> Inequalities:
        parts = [self._neighbours(j, claim.weights, with_missing=True) for j in claim.axes]
        return self._ordering(np.concatenate([*parts, *(pairs[:, ::-1] for pairs in parts)]))

    def always(self) -> Inequalities:
        return Inequalities.fixing(self._values, np.flatnonzero(~self._is_free))

    def suspects(self, form: Form, claim: Indifference) -> np.ndarray:
        """Climb from many random points, each to a local peak of the change."""
        assert isinstance(form, TreeEnsemble)
        weights, columns = claim.weights, self._columns
        nodes = Nodes(form.weighted(weights))
        sources = columns.sources[nodes.feature[nodes.splits]]
        cells = {j: columns.cells(j, nodes, nodes.splits[sources == j]) for j in claim.axes}
        splits = nodes.splits[np.isin(sources, claim.axes)]
        grid, root, trees = differences(nodes, columns, splits, cells, in_order=False)
        table = Table(Problem(grid, root, [trees]))
        count = int(np.clip(CLIMBING_WORK // (table.every.size * sum(grid.sizes)), 4, MOST_STARTS))
        points = table.draw(np.tile(root, (count, 1)), self._rng)
        scores = table.ascend(points, self._rng)
        distinct = np.unique(scores, return_index=True)[1]
        peaks = (Point(scores[k], grid, tuple(points[k])) for k in distinct)
        return np.array([rows_of(peak, self.scope.domain) for peak in peaks])

    def nearest(self, blocks: Sequence[Inequalities]) -> Form | None:
        rows, limits, sizes = Inequalities.joined(blocks)
        # What `in_order` does to each tree must add up to less than any margin.
        least = 2 * sizes[sizes > 0].min(initial=math.inf) / len(self._outputs)
        slack = np.where(sizes > 0, sizes / 2, min(DISORDER * self.spread, least))
        counts = [len(block.limits) for block in blocks]
        known = zip(self._prices or [np.empty(0)] * len(blocks), counts, strict=True)
        prices = np.concatenate([np.pad(old, (0, n - len(old))) for old, n in known])
        scaled, room = rows @ sparse.diags_array(self._units), limits - rows @ self._values
        if (found := least_change(self._hessian, scaled, room, slack, self._step, prices)) is None:
            return None
        self._step, self._prices = found[0], np.split(found[1], np.cumsum(counts)[:-1])
        order = rows[(sizes == 0) & (np.diff(rows.indptr) == 2) & (limits == 0)]
        pairs = order.indices[order.data > 0], order.indices[order.data < 0]
        return self._with(self._exact(self._values + self._units * self._step, *pairs))

    def _exact(self, values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return in_order(values, lower, upper)

    def _hessian(self, step: np.ndarray) -> np.ndarray:
        return (
            self._design.T @ (self._cells.T @ (self._cells @ (self._design @ step))) + RIDGE * step
        )

    def _reached(self, inputs: np.ndarray) -> np.ndarray:
        """Return the leaf that each row reaches in each tree."""
        numbered = self._with(np.arange(len(self._values), dtype=float)).trees
        trees = [tree._replace(output=t) for t, tree in enumerate(numbered)]
        each = replace(self._form, trees=trees, n_outputs=len(trees))
        return each.outputs(inputs).astype(np.int32)

    def _with(self, values: np.ndarray) -> TreeEnsemble:
        every = self._nodes.value.copy()
        every[self._leaves] = values
        parts = zip(self._form.trees, np.split(every, self._nodes.roots[1:])[:-1], strict=True)
        return replace(self._form, trees=[tree._replace(value=part) for tree, part in parts])

    def _output_of(self, leaves: np.ndarray) -> np.ndarray:
        return self._outputs[self._nodes.tree[self._leaves[leaves]]]

    def _neighbours(self, axis: int, weights: np.ndarray, *, with_missing: bool) -> np.ndarray:
        found = neighbours(self._nodes, self._columns, axis, with_missing=with_missing)
        pairs = self._places[np.concatenate([np.empty((0, 2), dtype=int), *found])]
        return pairs[weights[self._output_of(pairs[:, 0])] != 0]

    def _ordering(self, pairs: np.ndarray) -> Inequalities:
        """The first leaf of each pair is at most the second."""
        return Inequalities.exact(_rows(pairs, np.array([1.0, -1.0]), len(self._values)))


class Probabilities(Leaves):
    """The leaves of a forest of classifiers. Those of each tree's classes stay a distribution."""

    def __init__(self, form: TreeEnsemble, inputs: np.ndarray, scope: Scope) -> None:
        super().__init__(form, inputs, scope)
        outputs = self._output_of(np.arange(len(self._values)))
        self._classes = np.argsort(outputs, kind="stable").reshape(form.n_outputs, -1).T
        self._total = form.n_outputs / len(form.trees)

    def implying(self, claim: Claim) -> Inequalities:
        return super().implying(claim._replace(weights=_mirrored(claim.weights)))

    def ignoring(self, claim: Indifference) -> Inequalities:
        return super().ignoring(claim._replace(weights=_mirrored(claim.weights)))

    def always(self) -> Inequalities:
        size = len(self._values)
        sums, signs = _rows(self._classes, np.ones(1), size), -sparse.eye_array(size)
        limits = np.r_[np.repeat([self._total, -self._total], len(self._classes)), np.zeros(size)]
        rows = sparse.vstack([sums, -sums, signs], format="csr")
        return Inequalities.joined([super().always(), Inequalities(rows, limits, 0 * limits)])

    def _exact(self, values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """The classes with the fewest orders to keep share what the others leave."""
        values = in_order(values, lower, upper).clip(0, self._total)
        counts = np.bincount(self._output_of(lower), minlength=self._form.n_outputs)
        is_free = counts == counts.min() if len(counts) > 2 else np.array([True, False])
        rest = self._total - values[self._classes[:, ~is_free]].sum(axis=1, keepdims=True)
        shares = values[self._classes[:, is_free]] + 1e-300
        shares /= shares.sum(axis=1, keepdims=True)
        values[self._classes[:, is_free]] = rest.clip(min=0) * shares
        return values


def _factors(reached: list[np.ndarray], weights: np.ndarray) -> tuple[sparse.csr_array, ...]:
    """Return A as a product: from rows to the cells of a few trees, and from those to leaves.

    Many rows share each cell, so the two together have far fewer entries than A.
    """
    keys, blocks, parts = np.random.default_rng(0).integers(2**63, size=len(weights)), [], []
    for own in reached:  # For each output.
        cells, n_cells = [], 0
        for group in np.array_split(own, math.ceil(own.shape[1] / GROUP), axis=1):
            _, first, cell = np.unique(
                keys[group].sum(axis=1), return_index=True, return_inverse=True
            )
            parts.append(_rows(group[first], weights[group[first]], len(weights)))
            cells.append(cell + n_cells)
            n_cells += len(first)
        blocks.append(_rows(np.column_stack(cells), np.ones(1), n_cells))
    return sparse.block_diag(blocks, format="csr"), sparse.vstack(parts, format="csr")


def _mirrored(weights: np.ndarray) -> np.ndarray:
    """Of two classes, what is asked of one is asked the other way of the other."""
    return weights - weights[::-1] if len(weights) == 2 else weights


def _rows(index: np.ndarray, entries: np.ndarray, size: int) -> sparse.csr_array:
    """Return a matrix with entries in the columns that each row of `index` names."""
    starts = np.arange(len(index) + 1) * index.shape[1]
    data = np.broadcast_to(entries, index.shape).flatten()
    return sparse.csr_array((data, index.flatten(), starts), shape=(len(index), size))
