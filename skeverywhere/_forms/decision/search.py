"""Branch and bound on sums of trees: first until a limit is settled, and then for the maximum."""

import math
from bisect import insort
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skeverywhere._forms.base import LATE, Scope
from skeverywhere._forms.claim import Unsupported
from skeverywhere._forms.decision.branching import N_TRIED, Boxes, Brancher
from skeverywhere._forms.decision.leaves import MOST_WORDS, TOO_LARGE, Grid, Leaves, merged
from skeverywhere._forms.decision.table import CAPACITY, Problem, Table, depth_of

# Work is counted in words of masks, of which a core bounds about 10**8 in a second.
BATCH_WORK, ASCENT_WORK, FIT_WORK = 200_000, 1_000_000, 4 * 10**8
ASCENT_SHARE, GLANCE = 0.05, 10**7
MOST_BYTES = 2**27  # Of the open boxes. Beyond that the search goes depth first.
N_KEPT = 32  # Of the best points.
OUT_OF_WORK = "a fit spends only so much on a proof; verify, with its time_limit, may find one"
CLOSE = "it fails, or holds, by less than the rounding of the model's own sums"


class Point(NamedTuple):
    """A cell of a grid, and its score."""

    score: float
    grid: Grid
    cells: tuple[int, ...]


class Peak(NamedTuple):
    """The highest points that were found, highest first, and what is proved of all others."""

    points: list[Point]
    bound: float
    reason: str  # Why the bound is above the limit. It is empty if it is not.
    work: int

    @property
    def score(self) -> float:
        return self.points[0].score if self.points else -math.inf


class Rounding(NamedTuple):
    """How far the model's own value may be from a sum of its leaves, and how far ours may."""

    model: float = 0.0
    own: float = 0.0


def maximise(
    problems: Sequence[Problem],
    limit: float,
    rounding: Rounding,
    scope: Scope,
    patience: float,
    failing: float | None = None,
) -> Peak:
    """Decide whether any problem scores above a limit. Then spend `patience` on the maximum.

    `failing` is what to spend instead if one does.
    """
    searches = [Search(problem, scope, rounding.own) for problem in problems]
    searches.sort(key=lambda search: -search.best)
    goal, most = limit + rounding.own, FIT_WORK if scope.deadline is None else math.inf
    for search in searches:
        if max(each.best for each in searches) <= goal:
            search.run(limit - rounding.model, goal, most)
    is_refuted = max(search.best for search in searches) > goal
    bounds = [search.bound + rounding.model for search in searches]
    for k, search in enumerate(searches):
        # A rounded sum never falls as its terms rise. So rounding counts only where one is above 0.
        if 0 <= limit < bounds[k] and rounding.model and not is_refuted and search.bound <= goal:
            raised = Search(_raised(search.problem, rounding.model), scope, 0.0)
            raised.run(limit, limit, most)
            bounds[k] = min(bounds[k], max(raised.bound, 0.0))
    is_open = any(search.bound > goal for search in searches) and not is_refuted
    is_open |= scope.is_late and not is_refuted
    patience = failing if is_refuted and failing is not None else patience
    left = min(patience, most) if scope.sharpens and not is_open else 0
    # A glance at each finds a high point. The hardest goes last, so that the others are bounded.
    for share, order in (GLANCE, searches), (math.inf, searches[::-1]):
        for search in order if len(searches) > 1 or share > GLANCE else ():
            if left > 0:
                left -= search.run(max(each.best for each in searches), math.inf, min(share, left))
    bounds = [min(b, each.bound + rounding.model) for b, each in zip(bounds, searches, strict=True)]
    reason = CLOSE
    if is_open:
        reason = next((each.excuse for each in searches if each.excuse), LATE)
    points = sorted((p for each in searches for p in each.points()), key=lambda p: -p.score)
    work = sum(search.work for search in searches)
    return Peak(points[:N_KEPT], float(max(bounds)), reason if max(bounds) > limit else "", work)


def _raised(problem: Problem, margin: float) -> Problem:
    (trees,) = problem.sums
    raised = [Leaves(boxes, values + margin * (values > 0)) for boxes, values in trees]
    return problem._replace(sums=[raised])


class Search:
    """The best points of a problem so far, and a bound on all."""

    def __init__(self, problem: Problem, scope: Scope, tie: float) -> None:
        self.problem, self._scope, self._tie = problem, scope, tie
        n_words = depth_of(problem.sums) * sum(map(len, problem.sums))
        if n_words * sum(problem.grid.sizes) > MOST_WORDS:
            raise Unsupported(TOO_LARGE)
        self._table, self._rng = Table(problem), np.random.default_rng(0)
        self._found: dict[tuple[int, ...], float] = {}
        self.best, self.bound = -math.inf, float(self._table.upper(self._table.every[None])[0])
        self.excuse, self._n_boxes, self._ascent_work = "", 0, 0
        self._ascend(problem.root[None])

    @property
    def work(self) -> int:
        return self._table.work

    def points(self) -> list[Point]:
        return [Point(score, self.problem.grid, cells) for cells, score in self._found.items()]

    def run(self, floor: float, goal: float, most: float) -> int:
        """Close in on the maximum, unless it is below `floor`. Stop at a score above `goal`.

        Return the work that it took.
        """
        start = self.work
        if self.bound <= self._cut(floor, goal) or self.best > goal or self._scope.is_late:
            return 0
        if (brancher := self._brancher) is None:
            self.excuse = TOO_LARGE
            return 0
        table = self._table
        size = max(BATCH_WORK // (N_TRIED * table.every.size), 2)
        root = Boxes(self.problem.root[None], table.every[None], table.upper(table.every[None]))
        room = MOST_BYTES // (size * (root.boxes.nbytes + root.masks.nbytes))
        # Batches by rising bound, until there is no room. Then it is a stack.
        batches, dropped, turn = [root], -math.inf, 0
        while batches and self.best <= goal and not self._scope.is_late:
            if self.work - start > most:
                self.excuse = OUT_OF_WORK
                break
            cut, batch, turn = self._cut(floor, goal), batches.pop(), turn + 1
            while batches and len(batch.uppers) + len(batches[-1].uppers) <= size:
                batch = Boxes.join([batch, batches.pop()])
            dropped = batch.uppers[batch.uppers <= cut].max(initial=dropped)
            if not len((batch := batch.take(batch.uppers > cut)).uppers):
                continue
            children, solved, lost = brancher.expand(batch, cut)
            dropped = solved.uppers.max(initial=max(dropped, lost))
            if len(solved.uppers):
                self._ascend(solved.boxes[np.argsort(-solved.uppers)])
            order = np.argsort(children.uppers)
            if len(order) and self._ascent_work < ASCENT_SHARE * self.work:
                self._ascend(children.boxes[order[::-1]])
            for rows in np.array_split(order, -(-len(order) // size)) if len(order) else ():
                if len(batches) < room:
                    insort(batches, children.take(rows), key=lambda each: each.uppers[-1])
                else:
                    batches.append(children.take(rows))
            self._n_boxes += len(batch.uppers)
            if self._scope.progress is not None:
                self._scope.progress(self._n_boxes, 0)
        left = max((batch.uppers[-1] for batch in batches), default=-math.inf)
        self.bound = min(self.bound, float(max(left, dropped, self.best)))
        return self.work - start

    def _cut(self, floor: float, goal: float) -> float:
        """Return the bound up to which a box is dropped."""
        cut = max(self.best + self._tie + 1e-12 * abs(self.best), floor)
        return min(cut, goal) if self.best <= goal else cut

    @cached_property
    def _brancher(self) -> Brancher | None:
        """Prepare for branching, which many problems never need. None: it would take too long."""
        (grid, _, sums, _), work = self.problem, self.work

        def is_late() -> bool:
            return self._scope.is_late

        most = CAPACITY * depth_of(sums)
        n_words, n_splits = self._table.every.size, list(map(len, grid.splits))
        if n_words * sum(n_splits) > MOST_WORDS // 2:
            return None
        if sum(map(len, sums)) > 8:
            sums = [merged(grid, trees, most, is_late) for trees in sums]
            self._table = Table(self.problem._replace(sums=sums))
            self._table.work = work
        return Brancher(self._table, is_late)

    def _ascend(self, boxes: np.ndarray) -> None:
        """Climb from points in the first of some boxes."""
        table, start = self._table, self.work
        count = np.clip(ASCENT_WORK // (4 * table.every.size * sum(table.grid.sizes)), 1, 16)
        points = table.draw(boxes[np.arange(count) % len(boxes)], self._rng)
        scores = table.ascend(points, self._rng)
        found = self._found | dict(zip(map(tuple, points.tolist()), scores.tolist(), strict=True))
        self._found = dict(sorted(found.items(), key=lambda item: -item[1])[:N_KEPT])
        self.best = max(self._found.values())
        self._ascent_work += self.work - start
