"""The search for the points of a domain where a claim comes closest to failing."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skeverywhere._forms.claim import Claim, divided_difference
from skeverywhere._table.domain import Domain

Evaluate = Callable[[np.ndarray], np.ndarray]
# From outputs to bounds below and above them, where their rounding is not relative to their size.
Enclose = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

ONE_BATCH = 500  # A budget up to this is spent at once, with no refinement.
LARGEST_BATCH = 25_000
SCAN_LENGTH = 33
NARROWEST = 1e-4  # Of the axis. Only a stencil from a start is narrower.
LADDER = 2.0 ** np.arange(-28, -3)  # Distances from a start, as shares of the axis.
# The rounding of a whole model, relative to the size of its outputs.
ROUNDING = {np.float32: 16 * 2.0**-23, np.float64: 1024 * 2.0**-52}


class Found(NamedTuple):
    """The worst distinct local maxima, worst first, whether or not they break the claim."""

    stencils: np.ndarray  # (m, order + 1, n_axes): points that differ along the axis, rising.
    values: np.ndarray  # (m,): divided-difference estimates of the claimed derivative.
    refutes: np.ndarray  # (m,): whether a value is above the limit by more than its rounding.
    n_evaluations: int
    rounding: np.ndarray  # (m,): how much of each value rounding could explain.


class _Lines(NamedTuple):
    """Points to evaluate, on lines along the claim's axis, and the stencils that share them."""

    points: np.ndarray  # (n_lines, length, n_axes)
    stencils: np.ndarray  # (n_stencils, order + 1): positions on a line.

    @classmethod
    def of(cls, stencils: np.ndarray) -> "_Lines":
        return cls(stencils, np.arange(stencils.shape[1])[None])


class _Pool(NamedTuple):
    """Evaluated stencils."""

    stencils: np.ndarray
    values: np.ndarray
    gains: np.ndarray  # The factor from an error in the outputs to one in the value.
    slack: np.ndarray  # How far the enclosure of the outputs reaches below the value.

    def take(self, index: np.ndarray) -> "_Pool":
        return _Pool(*(field[index] for field in self))

    @classmethod
    def join(cls, *pools: "_Pool") -> "_Pool":
        return cls(*map(np.concatenate, zip(*pools, strict=True)))


def search(
    evaluate: Evaluate,
    domain: Domain,
    claim: Claim,
    max_evaluations: int,
    rng: np.random.Generator,
    starts: np.ndarray | None = None,
    *,
    enclose: Enclose | None = None,
    known: np.ndarray | None = None,
) -> Found:
    """Maximise the claimed derivative: explore with half of the budget, then climb from the best.

    `evaluate` maps points of the domain to outputs of shape (n_points, n_outputs). `starts` are
    points to look at closely, the most suspect first. They may lie outside the domain. `known` are
    stencils that cost nothing to evaluate again.
    """
    meter = _Meter(evaluate, domain, claim, enclose)
    climbs = max_evaluations > ONE_BATCH or known is not None
    budget = max_evaluations // 2 if climbs else max_evaluations
    n_batches = max(math.ceil(budget / LARGEST_BATCH), 1)
    pool, meter.n_evaluations = meter.measure([] if known is None else [_Lines.of(known)]), 0
    for batch in range(n_batches):
        share = budget // n_batches
        probes = _probes(domain, claim, rng) if not batch and share >= 200 else None
        share -= 0 if probes is None else math.prod(probes.shape[:2])
        lines = _explore(domain, claim, share, rng, None if batch else starts)
        pool = _Pool.join(meter.best(pool, 2_000), meter.measure(lines, probes))
    if len(pool.values):
        walkers = meter.distinct(pool, min(max(max_evaluations // 150, 8), 64), radius=0.1)
        if climbs:
            climbed = _climb(meter, walkers, pool, max_evaluations - meter.n_evaluations, rng)
            # A walker may have left its own peak for a higher one, so its start competes too.
            walkers = meter.distinct(_Pool.join(climbed, walkers), len(walkers.values), radius=0.03)
        pool = walkers
    return meter.found(pool)


def found_at(evaluate: Evaluate, domain: Domain, claim: Claim, points: np.ndarray) -> Found:
    """Measure the claim at points that are known to be the worst, with no search."""
    meter = _Meter(evaluate, domain, claim, None)
    pool = meter.measure([_Lines.of(stencils_at(domain, claim, points, NARROWEST))])
    return meter.found(pool)


def stencils_at(
    domain: Domain, claim: Claim, points: np.ndarray, width: float | np.ndarray
) -> np.ndarray:
    """Return stencils around points, moved into the domain: (n_points, order + 1, n_axes).

    `width` is a share of the axis. On an axis with levels, a stencil takes neighbouring ones.
    """
    return _around(domain, claim, domain.project(points), width, claim.order + 1)


def coefficients(claim: Claim, stencils: np.ndarray) -> np.ndarray:
    """Return the weights of a stencil's points in its estimate of the derivative."""
    if claim.axis is None:
        return np.ones(stencils.shape[:-1])
    return divided_difference(stencils[..., claim.axis])


def _around(
    domain: Domain, claim: Claim, points: np.ndarray, width: float | np.ndarray, length: int
) -> np.ndarray:
    """Return lines of evenly spaced points, or neighbouring levels, around points of the domain."""
    if claim.axis is None:
        return points[:, None]
    axis = domain.axes[claim.axis]
    span = axis.high - axis.low
    centre = np.nan_to_num(points[:, claim.axis], nan=axis.low + span / 2)
    if axis.levels is None:
        finest = 4 * length * np.spacing(max(abs(axis.low), abs(axis.high)))
        size = np.minimum(np.maximum(np.broadcast_to(width, centre.shape) * span, finest), span)
        first = np.clip(centre - size / 2, axis.low, axis.high - size)
        nodes = first[:, None] + size[:, None] * np.linspace(0, 1, length)
        return _along(claim.axis, points, np.clip(nodes, axis.low, axis.high))
    length = min(length, len(axis.levels))
    first = np.searchsorted(axis.levels, centre) - (length - 1) // 2
    index = np.clip(first, 0, len(axis.levels) - length)[:, None] + np.arange(length)
    return _along(claim.axis, points, np.take(axis.levels, index))


def _along(axis: int, points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    lines = np.repeat(points[:, None], nodes.shape[1], axis=1)
    lines[:, :, axis] = nodes
    return lines


def _centres(domain: Domain, claim: Claim, stencils: np.ndarray) -> np.ndarray:
    """Return the points around which `_around` makes these stencils."""
    centres = stencils[:, claim.order // 2].copy()
    if _on_interval(domain, claim):
        centres[:, claim.axis] = stencils[:, :, claim.axis].mean(axis=1)
    return centres


def _on_interval(domain: Domain, claim: Claim) -> bool:
    return claim.axis is not None and domain.axes[claim.axis].levels is None


def _spans(domain: Domain) -> np.ndarray:
    """Return the width of each interval, and zero for an axis with levels."""
    return np.array([0.0 if axis.levels else axis.high - axis.low for axis in domain.axes])


def _log_uniform(rng: np.random.Generator, low: float, high: float, n: int) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), n))


class _Meter:
    """Evaluates stencils, and learns from the outputs how much rounding they carry."""

    def __init__(
        self, evaluate: Evaluate, domain: Domain, claim: Claim, enclose: Enclose | None
    ) -> None:
        self.evaluate, self.domain, self.claim, self.enclose = evaluate, domain, claim, enclose
        self.n_evaluations = 0
        self.single = True  # Until an output shows more digits than float32 has.
        self.size = self.spread = self.roughness = 0.0
        # Columns far from zero lose digits to cancellation, which the outputs' size does not show.
        spans, reach = _spans(domain), np.maximum(np.abs(domain.low), np.abs(domain.high))
        self.offset = (reach[spans > 0] / spans[spans > 0]).max(initial=0.0)

    def measure(self, groups: list[_Lines], probes: np.ndarray | None = None) -> _Pool:
        """Return the worst stencil of each line, from one call of the model."""
        n_axes = len(self.domain.axes)
        pool = _Pool(np.empty((0, self.claim.order + 1, n_axes)), *np.empty((3, 0)))
        groups = [lines for lines in groups if len(lines.points)]
        if not groups:
            return pool
        blocks = [lines.points for lines in groups] + ([] if probes is None else [probes])
        outputs = self._outputs(np.concatenate([block.reshape(-1, n_axes) for block in blocks]))
        parts = np.split(outputs, np.cumsum([math.prod(block.shape[:2]) for block in blocks])[:-1])
        if probes is not None:
            # Over tiny steps, fourth differences are all rounding. The median ignores real jumps.
            values = (parts[-1] @ self.claim.weights).reshape(probes.shape[:2])
            self.roughness = float(np.median(np.abs(np.diff(values, 4)).max(axis=1)))
        return _Pool.join(*map(self._worst_of_lines, groups, parts))

    def found(self, pool: _Pool) -> Found:
        pool = pool.take(np.argsort(-pool.values, kind="stable"))
        rounding = self.rounding(pool)
        refutes = pool.values - rounding > self.claim.limit
        return Found(pool.stencils, pool.values, refutes, self.n_evaluations, rounding)

    def rounding(self, pool: _Pool) -> np.ndarray:
        return pool.slack + pool.gains * self._noise(pool.values)

    def scores(self, pool: _Pool) -> np.ndarray:
        """Rank by what rounding cannot explain, or the narrowest stencils would win on noise."""
        return pool.values - self.rounding(pool)

    def best(self, pool: _Pool, n: int) -> _Pool:
        return pool.take(np.argsort(-self.scores(pool), kind="stable")[:n])

    def distinct(self, pool: _Pool, n: int, radius: float) -> _Pool:
        """Take the best stencil, drop its neighbours, and repeat."""
        pool = self.best(pool, 4_000)
        positions = self.positions(pool)
        norms = np.einsum("ij,ij->i", positions, positions)
        left = np.ones(len(positions), dtype=bool)
        chosen: list[int] = []
        while left.any() and len(chosen) < n:
            chosen.append(i := int(left.argmax()))
            left &= norms + norms[i] - 2 * (positions @ positions[i]) > radius**2
        return pool.take(np.array(chosen, dtype=int))

    def positions(self, pool: _Pool) -> np.ndarray:
        """Return the stencils' centres in the unit cube, with missing values outside it."""
        low, span = self.domain.low, self.domain.high - self.domain.low
        positions = (_centres(self.domain, self.claim, pool.stencils) - low) / (span + (span == 0))
        positions[np.isnan(positions)] = -0.5
        return positions

    def _noise(self, values: np.ndarray) -> float | np.ndarray:
        precision = np.float32 if self.single else np.float64
        if not self.claim.order:  # A bound is on the output itself, so only its last digits count.
            return ROUNDING[precision] * np.abs(values)
        cancellation = 4 * float(np.finfo(precision).eps) * self.offset * self.spread
        return ROUNDING[precision] * self.size + cancellation + 2 * self.roughness

    def _outputs(self, points: np.ndarray) -> np.ndarray:
        outputs = np.asarray(self.evaluate(points), dtype=np.float64).reshape(len(points), -1)
        self.n_evaluations += len(points)
        if not np.isfinite(outputs).all():
            row = self.domain.rows(points[~np.isfinite(outputs).all(axis=1)][:1])
            raise ValueError(f"The model gives NaN or infinity in the domain, at this row:\n{row}")
        with np.errstate(over="ignore"):
            self.single &= bool((outputs.astype(np.float32) == outputs).all())
        self.size = max(self.size, float((np.abs(outputs) @ np.abs(self.claim.weights)).max()))
        self.spread = max(self.spread, float(np.ptp(outputs @ self.claim.weights)))
        return outputs

    def _worst_of_lines(self, lines: _Lines, outputs: np.ndarray) -> _Pool:
        def on_stencils(values: np.ndarray) -> np.ndarray:
            return values.reshape(lines.points.shape[:2])[:, lines.stencils]

        weights, axis = self.claim.weights, self.claim.axis
        nodes = on_stencils(lines.points[:, :, axis or 0])
        # A line that was cut off at an end of the axis has stencils that are not evenly spaced.
        steps = np.diff(nodes)
        valid = np.asarray((steps > 0).all(axis=-1))
        if self.claim.order == 2 and _on_interval(self.domain, self.claim):
            valid &= np.ptp(steps, axis=-1) <= 4 * np.spacing(np.abs(nodes).max(axis=-1))
        usable = valid[..., None] & (axis is not None)
        factors = divided_difference(np.where(usable, nodes, np.arange(nodes.shape[-1])))
        heights = on_stencils(outputs @ weights)
        if self.claim.order:  # So that a flat stretch gives exactly zero.
            heights = heights - heights[..., :1]
        values, gains = (factors * heights).sum(axis=-1), np.abs(factors).sum(axis=-1)
        slack = np.zeros_like(values)
        if self.enclose is not None:
            low, high = self.enclose(outputs)
            plus, minus = np.maximum(weights, 0), np.maximum(-weights, 0)
            down = on_stencils((outputs - low) @ plus + (high - outputs) @ minus)
            up = on_stencils((high - outputs) @ plus + (outputs - low) @ minus)
            slack = (factors * np.where(factors > 0, down, -up)).sum(axis=-1)
        scores = np.where(valid, values - slack - gains * self._noise(values), -np.inf)
        line = np.flatnonzero(valid.any(axis=1))
        worst = scores[line].argmax(axis=1)
        stencils = lines.points[line[:, None], lines.stencils[worst]]
        return _Pool(stencils, values[line, worst], gains[line, worst], slack[line, worst])


def _draw(domain: Domain, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draw points: half inside, a quarter on faces of any dimension, and a quarter at corners."""
    return domain.draw(n, rng.choice([1.0, 1.0, 1.0, 1.0, 1.5, 4.0, 1e12, 1e12], (n, 1)), rng)


def _probes(domain: Domain, claim: Claim, rng: np.random.Generator) -> np.ndarray | None:
    """Return a few very short lines, to measure rounding that the outputs' type does not show."""
    if not _on_interval(domain, claim):
        return None
    return _around(domain, claim, domain.at(rng.random((5, len(domain.axes)))), 3e-5, 8)


def _corners(domain: Domain, most: int) -> np.ndarray:
    """Return every corner at every level, or else just the corners, if there are few enough."""
    ends = [sorted({axis.low, axis.high}) for axis in domain.axes]
    full = [
        [*(axis.levels or pair), *[np.nan] * axis.missing]
        for axis, pair in zip(domain.axes, ends, strict=True)
    ]
    for options in (full, ends):
        if math.prod(map(len, options)) <= most:
            return np.array(list(itertools.product(*options)))
    return np.empty((0, len(domain.axes)))


def _scans(domain: Domain, claim: Claim, points: np.ndarray, width: float | np.ndarray) -> _Lines:
    """Return long lines, with a stencil at each position and every doubling of the step."""
    lines = _around(domain, claim, points, width, SCAN_LENGTH)
    strides = 2 ** np.arange(6) if _on_interval(domain, claim) else [1]
    stencils = [
        np.arange(lines.shape[1] - stride * claim.order)[:, None]
        + stride * np.arange(claim.order + 1)
        for stride in strides
    ]
    return _Lines(lines, np.concatenate(stencils))


def _ladders(domain: Domain, claim: Claim, points: np.ndarray) -> _Lines:
    """Return lines whose steps halve towards each point, so that every scale has its stencils."""
    if claim.axis is None or not _on_interval(domain, claim):
        return _scans(domain, claim, points, 1.0)
    axis, middle = domain.axes[claim.axis], len(LADDER)
    offsets = np.concatenate([-LADDER[::-1], [0], LADDER]) * (axis.high - axis.low)
    centres = np.nan_to_num(points[:, [claim.axis]], nan=axis.low)
    lines = _along(claim.axis, points, np.clip(centres + offsets, axis.low, axis.high))
    k, zero = np.arange(1, middle), np.zeros(middle - 1, dtype=int)
    pairs = [[k, k + 1], [-k - 1, -k], [zero, k], [-k, zero]]
    triples = [[zero, k, k + 1], [-k - 1, -k, zero], [-k, zero, k]]
    shapes = pairs if claim.order == 1 else triples
    return _Lines(lines, middle + np.concatenate([np.column_stack(shape) for shape in shapes]))


def _explore(
    domain: Domain, claim: Claim, budget: int, rng: np.random.Generator, starts: np.ndarray | None
) -> list[_Lines]:
    """Spend a budget on the starts, the corners, line scans and scattered stencils, in turn."""
    groups: list[_Lines] = []
    size = claim.order + 1

    def left() -> int:
        return budget - sum(math.prod(lines.points.shape[:2]) for lines in groups)

    def add(lines: _Lines, share: float) -> None:
        n_lines = int(share * left()) // lines.points.shape[1]
        groups.append(lines._replace(points=lines.points[:n_lines]))

    def plain(points: np.ndarray, narrowest: float, widest: float) -> _Lines:
        widths = _log_uniform(rng, narrowest, widest, len(points))
        return _Lines.of(_around(domain, claim, points, widths, size))

    if starts is not None and len(starts):
        starts = domain.project(starts[: budget // size])
        add(_ladders(domain, claim, starts[: budget // (SCAN_LENGTH if claim.order else 1)]), 0.3)
        add(plain(starts, 2e-7, 1e-6), 0.3 if claim.order else 0.0)
        # A proof's suspect may be a little off in any column.
        n_near = left() // ((10 if claim.order else 3) * size)
        near = starts[_log_uniform(rng, 1, min(len(starts), 30) + 1, n_near).astype(int) - 1]
        shifts = rng.uniform(-1, 1, near.shape) * _log_uniform(rng, 2e-7, 2e-6, n_near)[:, None]
        add(plain(domain.project(near + shifts * _spans(domain)), 1e-7, 1e-6), 1.0)
        add(plain(starts[: budget // (8 * size)], 1e-3, 0.3), 0.2 if claim.order else 0.0)
    add(plain(_corners(domain, left() // (2 * size)), NARROWEST, NARROWEST), 1.0)
    if claim.order:
        n_scans = left() // (2 * SCAN_LENGTH)
        widths = np.minimum(_log_uniform(rng, 0.05, 10, n_scans), 1.0)
        add(_scans(domain, claim, _draw(domain, n_scans, rng), widths), 1.0)
    add(plain(_draw(domain, left() // size, rng), NARROWEST, 1.0), 1.0)
    return groups


def _climb(
    meter: _Meter, walkers: _Pool, pool: _Pool, budget: int, rng: np.random.Generator
) -> _Pool:
    """Improve every walker at once by random moves, with more of them for the better walkers."""
    domain, claim, size = meter.domain, meter.claim, meter.claim.order + 1
    low, high, spans = domain.low, domain.high, _spans(domain)
    n_rounds = max(min(int(math.sqrt(budget) / 4), 30), math.ceil(budget / LARGEST_BATCH))
    n = budget // (n_rounds * size)
    donors = _draw(domain, 2 * n, rng)
    # In many columns no walker would reach the corner that the overall trend points to.
    scores, positions = meter.scores(pool), meter.positions(pool)
    ranks = scores.argsort().argsort() - (len(scores) - 1) / 2
    uphill = domain.at((ranks @ positions > 0)[None].astype(float))
    steps = np.full(len(walkers.values), 0.1)
    for turn in range(n_rounds):
        scores = meter.scores(walkers)
        odds = 1 / (1 + (-scores).argsort().argsort())
        parents = rng.choice(len(odds), n, p=odds / odds.sum())
        stencils = walkers.stencils[parents]
        points = _centres(domain, claim, stencils)
        step = np.minimum(steps[parents] * _log_uniform(rng, 0.03, 5, n), 1.0)
        # Each move changes from one column to all of them: by a step, or to another point's value.
        moved = rng.random(points.shape) < _log_uniform(rng, 0.5 / len(low), 2, n)[:, None]
        moved[np.arange(n), rng.integers(len(low), size=n)] = True
        jumps = rng.random(n) < (0.35 if spans.any() else 1.0)
        stepped = points + rng.uniform(-1, 1, points.shape) * step[:, None] * spans
        stepped[jumps] = donors[rng.integers(len(donors), size=jumps.sum())]
        proposed = np.where(moved, stepped, points)
        widths = np.ones(n)
        if claim.axis is not None and _on_interval(domain, claim):
            span, nodes = spans[claim.axis], stencils[:, :, claim.axis]
            widths = (nodes[:, -1] - nodes[:, 0]) / span
            # Others stay on their line and resize, which closes in on a jump or a narrow dip.
            zooms = rng.random(n) < 0.3
            proposed[zooms] = points[zooms]
            proposed[:, claim.axis] += zooms * rng.uniform(-0.5, 0.5, n) * widths * span
            resized = np.maximum(widths * _log_uniform(rng, 0.1, 3, n), widths.clip(max=NARROWEST))
            widths, jumps = np.where(zooms, resized, widths), jumps | zooms
        if not turn:
            proposed[0], parents[0] = uphill[0], scores.argmin()
        proposed = _around(domain, claim, proposed.clip(low, high), widths, size)
        tried = meter.measure([_Lines.of(proposed)])
        if len(tried.values) < n:  # The axis is too short for floats to hold a stencil.
            break
        both = _Pool.join(walkers, tried)
        owners = np.concatenate([np.arange(len(odds)), parents])
        order = np.lexsort((-meter.scores(both), owners))
        winners = order[np.searchsorted(owners[order], np.arange(len(odds)))]
        stalled = np.where(np.isin(np.arange(len(odds)), parents), steps * 0.7, steps)
        steps = np.concatenate([stalled, np.where(jumps, steps[parents], 2 * step)])[winners]
        walkers = both.take(winners)
    return walkers
