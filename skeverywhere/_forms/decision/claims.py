"""States claims about one sum of trees as problems to maximise, and reads off the answers."""

import math
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.base import LATE, Scope
from skeverywhere._forms.claim import Attempt, Unsupported
from skeverywhere._forms.decision.cells import Cells, Columns
from skeverywhere._forms.decision.leaves import MOST_WORDS, Leaves, by_tree, differences, lay_out
from skeverywhere._forms.decision.nodes import LEAF, Nodes
from skeverywhere._forms.decision.search import Peak, Point, Rounding, maximise
from skeverywhere._forms.decision.table import Problem
from skeverywhere._table.domain import Domain

# The work that goes to the worst case once a claim is settled: a few seconds, and a moment.
PATIENCE, SLOPE_PATIENCE = 3 * 10**8, 10**7
STEP_WORK = 10**6  # What it costs to set up the problem of one step.
LARGE_STEP = 5_000  # Nodes. Such steps come last, since a smaller one may refute the claim.
MOST_PAIRED_CELLS = 5  # Up to this many, each pair of a column's cells is a problem of its own.


def rounding_of(nodes: Nodes, eps: float) -> Rounding:
    """Return the rounding of one sum, in whatever order it is added up."""
    sizes = np.maximum(nodes.most, -nodes.least)[nodes.roots]
    size, n_terms = float(sizes.sum()), np.count_nonzero(sizes)
    if n_terms <= 1:
        return Rounding()
    unit = 2.0 ** math.ceil(math.log2(256 * eps * size))
    if not (nodes.value[nodes.feature == LEAF] % unit).any():  # No sum of these is rounded.
        return Rounding()
    own = (n_terms + 8) * EPS * size
    return Rounding((n_terms + 8) * eps * size / 2 + own, own)


def rows_of(point: Point, domain: Domain) -> np.ndarray:
    """Return two rows of the domain. The second has the later part of a column that has two."""
    rows = np.tile(domain.low, (2, 1))
    for part, (j, k) in enumerate(zip(point.grid.axes, point.cells, strict=True)):
        rows[int(part > point.grid.axes.index(j)) :, j] = point.grid.cells[part].example(k)
    return rows


class Decision:
    """Decides claims about a sum of trees, which the model adds up with this precision."""

    def __init__(self, nodes: Nodes, eps: float, columns: Columns, scope: Scope) -> None:
        self._nodes, self._columns, self._scope, self._domain = nodes, columns, scope, scope.domain
        self._rounding = rounding_of(nodes, eps)
        self._of_change = Rounding(*(2 * each for each in self._rounding))

    def value(self, limit: float) -> Attempt:
        """The sum is at most a limit."""
        nodes, tops = self._nodes, self._nodes.most[self._nodes.roots]
        loose = float(tops.sum()) + self._rounding.model
        loose = loose if (tops > 0).any() else min(loose, 0.0)
        try:
            most = MOST_WORDS // (10 if loose <= limit else 1)
            grid, ends, boxes = lay_out(nodes, self._columns, np.arange(len(nodes)), {}, most)
            trees = list(map(Leaves(boxes, nodes.value[ends]).take, by_tree(nodes.tree[ends])))
            problem = Problem(grid, grid.whole, [trees])
            peak = maximise([problem], limit, self._rounding, self._scope, PATIENCE)
        except Unsupported as error:
            peak = Peak([], loose, str(error) if loose > limit else "", 0)
        return self._attempt(peak, limit + self._rounding.own, n_rows=1)

    def indifference(self, axes: Sequence[int], limit: float) -> Attempt:
        """The sum differs by at most a limit between rows that differ only in some columns."""
        nodes, splits = self._nodes, {j: self._columns.splits(j, self._nodes) for j in axes}
        every = np.concatenate(list(splits.values()))
        gains = np.zeros(len(nodes.roots))
        np.maximum.at(gains, nodes.tree[every], np.maximum(*nodes.steps(every)))
        if not gains.any():
            return Attempt.success(self._domain, 0.0)
        try:
            cells = {j: self._columns.cells(j, nodes, splits[j]) for j in axes}
            if len(axes) == 1 and (n := len(cells[j := axes[0]].first)) <= MOST_PAIRED_CELLS:
                pairs = list(permutations(range(n), 2)) or [(0, 0)]
                problems = [self._step(j, cells[j].take(list(pair)), every) for pair in pairs]
            else:
                grid, root, trees = differences(nodes, self._columns, every, cells, in_order=False)
                problems = [Problem(grid, root, [trees])]
            peak = maximise(
                problems, limit, self._of_change, self._scope, PATIENCE, failing=math.inf
            )
        except Unsupported as error:
            loose = float(gains.sum()) + self._of_change.model
            peak = Peak([], loose, str(error) if loose > limit else "", 0)
        return self._attempt(peak, limit + self._of_change.own, n_rows=2)

    def slope(self, j: int, limit: float) -> Attempt:
        """The sum's slope along a column is at most a limit.

        Each step from a cell to the next is a problem of its own, in the few trees that split
        there. The witnesses come in twos: rows in round numbers, and rows as close as they can be.
        """
        scope, splits = self._scope, self._columns.splits(j, self._nodes)
        cells = self._columns.cells(j, self._nodes, splits).present
        is_interval = self._domain.axes[j].levels is None
        if is_interval and limit < 0:
            widest, rows = (cells.last - cells.first).argmax(), np.tile(self._domain.low, (2, 1))
            rows[:, j] = cells.first[widest], cells.last[widest]
            flat = rows[None][: int(rows[0, j] < rows[1, j])]
            return Attempt(False, rows, "a step function is flat in places", math.nan, flat, True)
        # On an interval any jump is too steep, so it is the jumps that are bounded.
        gaps = np.ones(len(cells.first) - 1) if is_interval else np.diff(cells.first)
        limit, (jumps, sizes) = 0.0 if is_interval else limit, self._loose_steps(j, cells, splits)
        slopes, worst, reason, left = jumps / gaps, -math.inf, "", SLOPE_PATIENCE * scope.sharpens
        found: list[tuple[float, int, Point]] = []
        for turn, k in enumerate(np.lexsort((-slopes, sizes > LARGE_STEP)).tolist()):
            if slopes[k] <= max(limit, worst):
                continue
            if scope.progress is not None:
                scope.progress(turn, len(slopes))
            if scope.is_late or (found and left <= 0):
                reason = reason or LATE
                break
            try:
                problem = self._step(j, cells.take([k, k + 1]), splits)
                failing = left * (sizes[k] <= LARGE_STEP)
                peak = maximise([problem], limit * gaps[k], self._of_change, scope, 0, failing)
            except Unsupported as error:
                reason = str(error)
                continue
            slopes[k], reason = peak.bound / gaps[k], peak.reason or reason
            if peak.score > limit * gaps[k] + self._of_change.own:
                found += [(point.score / gaps[k], k, point) for point in peak.points[:2]]
                worst = max(worst, peak.score / gaps[k])
                left -= peak.work
            left -= (STEP_WORK + 100 * sizes[k]) * bool(found)
        found.sort(key=lambda each: -each[0])
        stencils = [rows for _, k, point in found for rows in self._across(j, cells, k, point)]
        witnesses = np.reshape(stencils, (-1, 2, len(self._domain.axes)))
        bound = float(slopes.max(initial=0.0 if is_interval else -math.inf))
        bound = math.inf if is_interval and reason else bound
        return Attempt(not reason, witnesses[:, 0], reason, bound, witnesses, bool(found))

    def _step(self, j: int, pair: Cells, splits: np.ndarray) -> Problem:
        """Return the problem of the largest rise from one cell of a column to another."""
        first, second = self._columns.goes_left(j, pair, self._nodes, splits).T
        parting = splits[first != second]
        grid, root, trees = differences(
            self._nodes, self._columns, parting, {j: pair}, in_order=True
        )
        return Problem(grid, root, [trees])

    def _loose_steps(
        self, j: int, cells: Cells, splits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bound the rise from each cell to the next, and count the nodes that it involves."""
        nodes, totals = self._nodes, np.zeros((len(cells.first) - 1, 3))
        for x, rows in self._columns.by_input(j, cells, nodes, splits):
            own = splits[rows][np.argsort(nodes.threshold[splits[rows]])]
            ranks, gains = np.searchsorted(nodes.threshold[own], x), nodes.steps(own)
            has_no_order = np.isnan(np.diff(x)) | nodes.has_categories[own].any()
            for gain, sign in zip(gains, (1, -1), strict=True):
                terms = np.column_stack([gain.clip(min=0), gain > 0, nodes.size[own]])
                sums = np.vstack([np.zeros(3), terms.cumsum(axis=0)])
                crossed = (sign * np.diff(sums[ranks], axis=0)).clip(min=0)
                crossed[:, 0] += len(own) * EPS * sums[-1, 0]
                totals += np.where(has_no_order[:, None], sums[-1], crossed)
        rises, counts, sizes = totals.T
        return np.where(counts > 0, rises + self._of_change.model, 0.0), sizes

    def _across(self, j: int, cells: Cells, k: int, point: Point) -> np.ndarray:
        stencils = np.tile(rows_of(point, self._domain), (2, 1, 1))
        stencils[0, :, j] = cells.example(k, 1.0), cells.example(k + 1, 0.0)
        stencils[1, :, j] = cells.last[k], cells.first[k + 1]
        return stencils[: 2 * int((stencils[:, 0, j] < stencils[:, 1, j]).all())]

    def _attempt(self, peak: Peak, goal: float, n_rows: int) -> Attempt:
        rows = [rows_of(point, self._domain)[:n_rows] for point in peak.points]
        witnesses = np.reshape(rows, (-1, n_rows, len(self._domain.axes)))
        is_proved, is_refuted = not peak.reason, bool(peak.score > goal)
        return Attempt(is_proved, witnesses[:, -1], peak.reason, peak.bound, witnesses, is_refuted)
