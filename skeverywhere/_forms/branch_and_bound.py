"""Branch and bound over a domain, for any form that can bound itself on boxes of its inputs."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.base import LATE, Scope
from skeverywhere._forms.claim import Attempt, Claim, Readout, divided_difference
from skeverywhere._table.domain import Axis, Domain

BATCH_SIZE = 512  # Boxes that are bounded at once.
NARROWEST = 2.0**-45  # The share of an interval below which it is not split. Halving is exact.
N_SUSPECTS = 16
SPACING = 0.1  # Between suspects, as a share of some axis.
MISSING = -1.0  # The position of a missing value.
# A maximum is first bounded this near the largest value seen, in so many tries, with so few boxes.
SHARPNESS, N_SHARP_TRIES, SHARP_SHARE = 1.04, 6, 0.02
# After this share of its boxes, an impatient search stops if it seems to need so many budgets.
TRIAL_SHARE, HOPELESS = 0.1, 3


class Operator(NamedTuple):
    """What to bound: Σ_m coef[m]·∂^orders (weights·f), with the inputs `fixed` set to nodes[m]."""

    orders: np.ndarray  # (n_inputs,), with one entry at most that is not zero.
    fixed: np.ndarray  # (n_fixed,)
    nodes: np.ndarray  # (n_nodes, n_fixed)
    coef: np.ndarray  # (n_nodes,), each right to a few roundings.
    node_error: np.ndarray  # (n_fixed,)
    null_degree: int = 0  # In the fixed inputs, polynomials of a lower degree give exactly zero.


class Bound(Protocol):
    """An operator applied to a model, as a function of the model's inputs."""

    def values(self, points: np.ndarray) -> np.ndarray:
        """Return estimates. They guide the search, and no proof rests on them."""

    def upper(self, center: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each box's bound, rounding included, and how much each input loosens it."""


def branch_and_bound(
    make_bound: Callable[[Operator], Bound | str], claim: Claim, scope: Scope, max_boxes: int
) -> Attempt:
    """Split the domain into boxes until the claim holds on each, or is seen to fail.

    `make_bound` may return the reason why it cannot bound an operator. Along an axis with levels,
    each divided difference is bounded in turn, and a suspect lies at the first of its levels.
    """
    readout, domain = scope.readout, scope.domain
    budget = _Budget(max_boxes if scope.max_boxes is None else scope.max_boxes, scope)
    attempts, parts = [], _parts(readout, domain, claim)
    for part in parts:
        if isinstance(part, Attempt):
            return part
        operator, limit, space = part
        bound = make_bound(operator)
        if isinstance(bound, str):
            return Attempt.failure(domain, bound)
        # An overflow gives an infinite bound or NaN, and neither clears a box.
        with np.errstate(over="ignore", invalid="ignore"):
            attempts.append(_search(bound, limit, space, budget))
        if not attempts[-1][0].proved and budget.left <= 0:
            break
    bounds = [attempt.bound for attempt, _ in attempts] + [math.inf for _ in islice(parts, 1)]
    largest = max(bounds, default=math.nan)
    if claim.order:  # The slope of the readout has an error, as in `_parts`.
        largest *= 1 + math.copysign(4 * (readout.error + EPS), largest)
    failures = [(attempt, excess) for attempt, excess in attempts if not attempt.proved]
    if not failures:
        return Attempt.success(domain, largest)
    suspects = np.vstack([attempt.suspects for attempt, _ in failures])
    order = np.argsort(-np.concatenate([excess for _, excess in failures]), kind="stable")
    return Attempt(False, suspects[order], failures[0][0].reason, largest)


def bound_maximum(
    bound: Bound, limit: float, scope: Scope, max_boxes: int, cuts: Mapping[int, np.ndarray]
) -> Attempt:
    """Prove a limit on a function of the raw columns, and a lower one if that comes cheap.

    Intervals are split first at their `cuts`, which are rising shares of them. If the scope has a
    deadline, that takes the place of `max_boxes`.
    """
    space = _Space(scope.readout, scope.domain.axes, cuts)
    max_boxes = max_boxes if scope.max_boxes is None else scope.max_boxes
    budget, aim = _Budget(int(SHARP_SHARE * max_boxes), scope), 0.0
    peaks = space.coordinates(_climb(bound, space, space.root[None])[0])
    for _ in range(N_SHARP_TRIES):
        peak = bound.upper(peaks, space.error + 0 * peaks)[0].max()
        if not aim < peak < limit / SHARPNESS or budget.left <= 0:
            break
        aim = SHARPNESS * peak
        if (attempt := _search(bound, aim, space, budget)[0]).proved:
            return attempt
        peaks = attempt.suspects
    has_time = scope.deadline is not None
    budget = _Budget(sys.maxsize if has_time else max_boxes, scope, is_impatient=not has_time)
    return _search(bound, limit, space, budget)[0]


def prove_constant(outputs: np.ndarray, domain: Domain, claim: Claim) -> Attempt:
    """Decide exactly a claim about outputs that do not depend on its axis, or on any if none."""
    pairs = zip(claim.weights.tolist(), outputs.tolist(), strict=True)
    value = 0 if claim.order else sum(Fraction(weight) * Fraction(out) for weight, out in pairs)
    bound = float(value) if float(value) >= value else math.nextafter(value, math.inf)
    if value <= float(claim.limit):
        return Attempt.success(domain, bound)
    return Attempt(False, domain.low[None], FAILS, bound)


FAILS = "it fails, or holds by less than the rounding of a proof"
SLOW = "a proof would take long; verify with a large time_limit may find one"


@dataclass
class _Budget:
    total: int
    scope: Scope
    spent: int = 0
    is_impatient: bool = False

    @property
    def left(self) -> int:
        # The first box is bounded in any case, so that there is a bound to report.
        return 0 if self.spent and self.scope.is_late else self.total - self.spent

    @property
    def excuse(self) -> str:
        if self.spent < self.total:
            return LATE
        return (
            f"the budget of {self.total:,} boxes ran out; fewer columns, a smaller domain or a "
            "smoother model would allow a proof"
        )

    def is_hopeless(self, share_left: float) -> bool:
        """Say whether to give up, with this share of the domain still open."""
        is_tried = self.is_impatient and self.spent >= TRIAL_SHARE * self.total
        return is_tried and self.spent > HOPELESS * self.total * (1 - share_left)

    def spend(self, n_boxes: int) -> None:
        self.spent += n_boxes
        if self.scope.progress is not None:
            self.scope.progress(self.spent, self.total)


@dataclass
class _Space:
    """A domain in positions: a share of an interval, the index of a level, or `MISSING`.

    A box is an array of shape (2, n_axes), with the first and the last position on each axis.
    """

    readout: Readout
    axes: tuple[Axis, ...]
    cuts: Mapping[int, np.ndarray] = field(default_factory=dict)  # Where to split intervals first.
    root: np.ndarray = field(init=False)
    reads: np.ndarray = field(init=False)  # (n_axes, n_inputs): which inputs an axis moves.
    error: np.ndarray = field(init=False)  # (n_inputs,): of the readout, and of `hull`.

    def __post_init__(self) -> None:
        self.discrete = np.array([axis.levels is not None for axis in self.axes])
        sources, widths = self.readout.sources, np.array([a.high - a.low for a in self.axes])
        self.moves = self.readout.slopes * widths[sources]
        first = [MISSING if axis.missing else 0.0 for axis in self.axes]
        last = [1.0 if axis.levels is None else len(axis.levels) - 1.0 for axis in self.axes]
        self.root = np.array([first, last])
        span = abs(self.moves)
        for j, table in (*self.readout.tables.items(), *self.readout.missing.items()):
            span[sources == j] = np.maximum(span[sources == j], abs(table).max(axis=0))
        self.reads = (sources == np.arange(len(self.axes))[:, None]) & (span != 0)
        self.error = (self.readout.error + 8 * EPS) * span + 4 * EPS * abs(self.readout.base)

    def within(self, axis: int, first: float, last: float) -> "_Space":
        space = _Space(self.readout, self.axes)
        space.root[:, axis] = first, last
        return space

    def hull(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the centre and the radius of a box of inputs around each box of positions."""
        low = np.zeros((len(first), len(self.readout.base)))
        high = low.copy()
        for j in range(len(self.axes)):
            inputs = self.readout.inputs(j)
            ends = np.maximum([first[:, j], last[:, j]], 0)
            if self.discrete[j]:
                table = self.readout.tables[j]
                keys, which = np.unique(ends[0] + 1j * ends[1], return_inverse=True)
                runs = [table[int(key.real) : int(key.imag) + 1] for key in keys]
                ends = np.stack([(run.min(axis=0), run.max(axis=0)) for run in runs], 1)[:, which]
            else:
                ends = ends[..., None] * self.moves[inputs]
            if self.axes[j].missing:
                missing = self.readout.missing[j][:, None]
                ends[:, last[:, j] == MISSING] = missing[0]
                others = np.where(first[:, j, None] == MISSING, missing, ends[0])
                ends = np.concatenate([ends, others])
            low[:, inputs] += ends.min(axis=0)
            high[:, inputs] += ends.max(axis=0)
        return self.readout.base + (low + high) / 2, (high - low) / 2 + self.error

    def inputs(self, positions: np.ndarray) -> np.ndarray:
        return self.hull(positions, positions)[0]

    def share(self, boxes: np.ndarray) -> float:
        """Return the share of the domain that boxes fill."""
        widths, whole = (np.diff(b, axis=1)[:, 0] + self.discrete for b in (boxes, self.root[None]))
        return float((widths / whole).prod(axis=1).sum())

    def middle(self, boxes: np.ndarray) -> np.ndarray:
        first, last = boxes[:, 0], boxes[:, 1]
        middle = np.where(self.discrete, (first + last) // 2, (first + last) / 2)
        return np.where(first == MISSING, MISSING, middle)

    def split(self, boxes: np.ndarray, looseness: np.ndarray) -> np.ndarray | None:
        """Halve each box along the axis that loosens its bound most. None: one cannot be split."""
        widths = boxes[:, 1] - boxes[:, 0]
        scores = np.nan_to_num(looseness, nan=1e300, posinf=1e300) @ self.reads.T
        scores[(widths <= NARROWEST) | ~self.reads.any(axis=1)] = -1
        if (scores.max(axis=1) < 0).any():
            return None
        each, axis = np.arange(len(boxes)), scores.argmax(axis=1)
        middle = self.middle(boxes)[each, axis]
        for j, cuts in self.cuts.items():
            start = np.searchsorted(cuts, boxes[:, 0, j], side="right")
            stop = np.searchsorted(cuts, boxes[:, 1, j])
            is_cut = (axis == j) & (start < stop)
            middle[is_cut] = cuts[(start + stop)[is_cut] // 2]
        left, right = boxes.copy(), boxes.copy()
        left[each, 1, axis] = middle
        right[each, 0, axis] = middle + (self.discrete[axis] | (middle == MISSING))
        return np.stack([left, right], axis=1).reshape(-1, *boxes.shape[1:])

    def sample(self, n: int) -> np.ndarray:
        """Return positions, many of them on faces and corners, where extremes tend to be."""
        rng = np.random.default_rng(0)
        first, last = np.maximum(self.root[0], 0), self.root[1]
        shares = np.clip(rng.uniform(-0.25, 1.25, (n, len(first))), 0, 1)
        for j, cuts in self.cuts.items():  # Half of them fall evenly among the pieces.
            ends = np.unique(np.r_[0, cuts.clip(0, 1), 1])
            shares[::2, j] = np.interp(shares[::2, j], np.linspace(0, 1, len(ends)), ends)
        positions = first + shares * (last - first)
        positions = np.where(self.discrete, positions.round(), positions)
        return np.where(rng.random(shares.shape) < -0.25 * self.root[0], MISSING, positions)

    def coordinates(self, positions: np.ndarray) -> np.ndarray:
        columns = [
            np.interp(column, [0, 1], [axis.low, axis.high]).clip(axis.low, axis.high)
            if axis.levels is None
            else np.array(axis.levels)[column.astype(int)]
            for axis, column in zip(self.axes, positions.T, strict=True)
        ]
        return np.where(positions == MISSING, np.nan, np.column_stack(columns))


def _parts(
    readout: Readout, domain: Domain, claim: Claim
) -> Iterator[tuple[Operator, float, _Space] | Attempt]:
    """Restate a claim as limits on operators on the inputs, or settle it at once."""
    space = _Space(readout, domain.axes)
    none = np.empty(0, dtype=int)
    value = Operator(np.zeros(len(readout.base), int), none, np.empty((1, 0)), np.ones(1), none)
    if not np.isfinite(space.error).all():
        reason = "the model cannot read missing values; an imputer would allow a proof"
        yield Attempt.failure(domain, reason)
        return
    if claim.axis is None:
        yield value, claim.limit, space
        return
    j, axis = claim.axis, domain.axes[claim.axis]
    table = readout.tables.get(j, readout.slopes[None, readout.inputs(j)])
    moved, table = readout.inputs(j)[table.any(axis=0)], table[:, table.any(axis=0)]
    if axis.low == axis.high and claim.limit != 0:
        reason = f"column {axis.key!r} has one value in the domain, and so no slope"
        yield Attempt.failure(domain, reason)
    elif axis.low == axis.high or not len(moved):
        yield prove_constant(claim.weights, domain, claim)
    elif axis.levels is not None:
        levels, nodes = np.array(axis.levels), readout.base[moved] + table
        is_identity = readout.error == 0 and bool((nodes == levels[:, None]).all())
        error, null_degree = space.error[moved], claim.order if is_identity else 1
        for k in range(len(levels) - claim.order):
            stencil = slice(k, k + claim.order + 1)
            coef = divided_difference(levels[stencil])
            operator = Operator(value.orders, moved, nodes[stencil], coef, error, null_degree)
            yield operator, claim.limit, space.within(j, k, k)
    elif len(moved) > 1:
        reason = f"column {axis.key!r} reaches the model twice; passing it once would allow a proof"
        yield Attempt.failure(domain, reason)
    else:
        value.orders[moved] = claim.order
        # An error in the slope scales the derivative, so it cannot change its sign.
        limit = claim.limit * (1 - np.sign(claim.limit) * 4 * (readout.error + EPS))
        yield value._replace(coef=table[0] ** claim.order), limit, space.within(j, 0, 1)


def _search(
    bound: Bound, limit: float, space: _Space, budget: _Budget
) -> tuple[Attempt, np.ndarray]:
    """Return an attempt on one operator, and by how much each suspect exceeds the limit."""
    boxes, reason = space.root[None], FAILS  # A stack, so that memory stays small.
    inherited, cleared = np.array([np.inf]), -np.inf  # Bounds: on each box, and on those now gone.
    next_climb = budget.spent + BATCH_SIZE
    while len(boxes):
        if (size := min(BATCH_SIZE, budget.left, len(boxes))) <= 0:
            reason = budget.excuse
            break
        batch = boxes[-size:]
        upper, looseness = bound.upper(*space.hull(batch[:, 0], batch[:, 1]))
        budget.spend(size)
        is_open = ~(upper <= limit)
        inherited[-size:] = np.fmin(inherited[-size:], upper)
        cleared = upper[~is_open].max(initial=cleared)
        halves = space.split(batch[is_open], looseness[is_open])
        if halves is None or _fails(bound, limit, space, space.middle(batch[is_open][::8])):
            break
        boxes = np.concatenate([boxes[:-size], halves])
        inherited = np.append(inherited[:-size], inherited[-size:][is_open].repeat(2))
        # Splitting is slow to reach a failure on a face, so climb too, ever less often.
        if len(boxes) and budget.spent >= next_climb:
            next_climb = 3 * budget.spent
            if _fails(bound, limit, space, _climb(bound, space, boxes)[0]):
                break
            if budget.is_hopeless(space.share(boxes)):
                reason = SLOW
                break
    else:
        return Attempt(True, np.empty((0, len(space.axes))), bound=float(cleared)), np.empty(0)
    positions, values = _climb(bound, space, boxes)
    kept = np.flatnonzero(values > limit) if values[0] > limit else slice(None)
    suspects, largest = space.coordinates(positions[kept]), float(inherited.max(initial=cleared))
    return Attempt(False, suspects, reason, largest), values[kept] - limit


def _fails(bound: Bound, limit: float, space: _Space, positions: np.ndarray) -> bool:
    """Say whether the worst of these positions is one that no splitting would clear."""
    if not len(positions):
        return False
    points = space.inputs(positions)
    worst = points[[bound.values(points).argmax()]]
    return not bound.upper(worst, space.error[None])[0][0] <= limit


def _climb(bound: Bound, space: _Space, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return well-spread local maxima and their values, worst first, by compass search."""
    starts = np.vstack([space.middle(boxes[-4 * BATCH_SIZE :]), space.sample(BATCH_SIZE)])
    positions, values = _spread(starts, bound.values(space.inputs(starts)))
    free = np.eye(len(space.axes))[~space.discrete & space.reads.any(axis=1)]
    directions = np.vstack([np.zeros(len(space.axes)), free, -free])
    steps, each = np.full(len(positions), SPACING), np.arange(len(positions))
    for _ in range(30):
        here = positions[:, None]
        moved = np.clip(here + steps[:, None, None] * directions, 0, 1)
        trials = np.where(space.discrete | (here == MISSING), here, moved)
        found = bound.values(space.inputs(np.concatenate(trials))).reshape(len(positions), -1)
        best = found.argmax(axis=1)
        positions, values = trials[each, best], found[each, best]
        steps[best == 0] /= 3
    return _spread(positions, values)


def _spread(positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep the worst positions that are apart from each other, worst first."""
    left, kept = np.argsort(-values, kind="stable"), list[int]()
    while len(left) and len(kept) < N_SUSPECTS:
        kept.append(left[0])
        left = left[abs(positions[left] - positions[left[0]]).max(axis=1) > SPACING]
    return positions[kept], values[kept]
