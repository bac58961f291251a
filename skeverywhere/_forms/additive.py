"""Lines and splines: their proofs, and the linear conditions under which those succeed.

An additive model's extreme is a sum of one-column extremes. Axes that interact form a clique, whose
largest control value bounds it, which suffices for a proof but is not necessary.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._core.rows import DenseRows
from skeverywhere._forms.additive_curves import spans_knots
from skeverywhere._forms.additive_peaks import find_peaks
from skeverywhere._forms.additive_tables import (
    Block,
    Tables,
    linear_tables,
    spline_tables,
)
from skeverywhere._forms.base import Conditions, Form, Scope
from skeverywhere._forms.claim import Attempt, Claim, Indifference, Unsupported
from skeverywhere._forms.spline_basis import CurveBasis
from skeverywhere._forms.spline_features import SplineFeatures, row_products
from skeverywhere._table.domain import Domain

N_SUSPECTS = 16
N_RUNNERS_UP = 2  # Of each clique, to put in place of its worst point.
MOST_VARIED = 100  # Cliques whose runners-up are tried, since each makes a whole row.
LARGEST_TABLE = 2**24
FAILS = "It fails at its worst point, or holds there by less than the rounding error."
LOOSE = (
    "With interactions a proof rests on the spline's coefficients, and their bound is too loose "
    "here. A wider margin may allow one, and interactions=0 needs none."
)

Clique = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tabulated(Form):
    """f(x) = coef·features(x) + intercept, for features that can be tabulated over the raw axes."""

    coef: np.ndarray  # (n_outputs, n_features)
    intercept: np.ndarray  # (n_outputs,)

    is_decidable = True

    @abstractmethod
    def _features(self, inputs: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _tabulate(self, claim: Claim, scope: Scope) -> Tables:
        """Return the tables of the derivative that a claim is about."""

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        return self._features(inputs) @ self.coef.T + self.intercept

    def rounding(self, inputs: np.ndarray) -> float:
        return 1e-12 * (abs(self._features(inputs)) @ abs(self.coef.T) + abs(self.intercept)).max()

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        domain = scope.domain
        if domain.is_too_short(claim.axis, claim.order):
            return Attempt.success(domain)
        try:
            tables = self._tabulate(claim, scope)
            uppers = _upper_tables(tables, self.coef, claim)
        except Unsupported as error:
            return Attempt.failure(domain, str(error))
        if claim.axis is None:
            bound, suspects = _largest_value(tables, uppers, domain)
            # `predict` adds the intercept last, so a large one is rounded only once.
            size = abs(claim.weights) @ abs(self.intercept)
            bound += claim.weights @ self.intercept + (len(claim.weights) + 2) * EPS * size
            limit = claim.limit
        else:
            bound, suspects = _largest_derivative(tables, uppers, domain, claim.axis)
            limit = min(claim.limit, 0.0) if tables.grids[claim.axis].kinked else claim.limit
        reason = "" if bound <= limit else _excuse(uppers)
        is_kinked = claim.axis is not None and tables.grids[claim.axis].kinked
        return Attempt(not reason, suspects, reason, math.nan if is_kinked else float(bound))

    def prove_indifference(self, claim: Indifference, scope: Scope) -> Attempt:
        """Terms without the columns cancel. Of the others, take the highest less the lowest."""
        domain, axes = scope.domain, set(claim.axes)
        sides = [Claim(sign * claim.weights, None, 0, math.inf) for sign in (1, -1)]
        try:
            grids, blocks = self._tabulate(sides[0], scope)
            tables = Tables(grids, [block for block in blocks if axes & set(block.axes)])
            ups, downs = (_upper_tables(tables, self.coef, side) for side in sides)
        except Unsupported as error:
            return Attempt.failure(domain, str(error))
        own = [clique for clique in ups if axes >= set(clique)]
        (top, highs), (bottom, lows) = (
            _largest_value(tables, {clique: side[clique] for clique in own}, domain)
            for side in (ups, downs)
        )
        ranks = np.indices((min(len(highs), N_SUSPECTS), min(len(lows), N_SUSPECTS)))
        pairs = np.stack([lows[ranks[1].ravel()], highs[ranks[0].ravel()]], axis=1)
        bound = top + bottom
        for clique in (clique for clique in ups if clique not in own):
            swapped = tuple(k for k, j in enumerate(clique) if j in axes)
            up, down = (side[clique].max(axis=swapped, keepdims=True) for side in (ups, downs))
            bound += (up + down).max()
            is_worst = up + down == (up + down).max()
            for row, side in enumerate((downs[clique], ups[clique])):
                peak = np.unravel_index(np.where(is_worst, side, -np.inf).argmax(), side.shape)
                for j, k in zip(clique, peak, strict=True):
                    pairs[:, slice(row, row + 1 if j in axes else None), j] = grids[j].points[k]
        reason = "" if bound <= claim.limit else _excuse(ups)
        return Attempt(not reason, pairs[:, 1], reason, float(bound), pairs)

    def conditions(self, claim: Claim, scope: Scope, *, nearest: bool) -> Conditions | None:
        """With interactions there are too many to list.

        The rows are then a first set, or with `nearest` those that these weights come nearest to
        breaking, which imply the claim for these weights.
        """
        domain, n_features = scope.domain, self.coef.shape[1]
        if (axis := claim.axis) is None:
            return None
        if domain.is_too_short(claim.axis, claim.order):
            return Conditions(np.empty((0, n_features)), np.empty((0, len(domain.axes))), True)
        try:
            tables = self._tabulate(claim, scope)
            cliques = _cliques(tables, axis)
            uppers = _upper_tables(tables, self.coef, claim) if nearest else None
        except Unsupported:
            return None
        if tables.grids[axis].kinked and claim.limit > 0:
            return None

        own, picks = _choose(tables, cliques, axis, uppers)
        rows, sizes = np.zeros((2, len(own), n_features))
        points = np.tile(domain.low, (len(own), 1))
        for clique, pick in zip(cliques, picks, strict=True):
            controls = _controls(tables, clique, axis, own, pick)
            for j in clique:
                points[:, j] = tables.grids[j].points[controls[j]]
            for block in cliques[clique]:
                balls = [ball.take(controls.get(j, 0 * own)) for j, ball in block.factors.items()]
                columns = block.columns.ravel()
                rows[:, columns] = row_products([ball.value for ball in balls])
                sizes[:, columns] = row_products([abs(ball.value) + ball.radius for ball in balls])
        # No fit can leave a margin in a row that is zero, or rounding error alone.
        kept = (2 * abs(rows) > sizes).any(axis=1) | (claim.limit < 0)
        others = [j for clique in cliques for j in clique if j != axis]
        attained = all(tables.grids[j].degree <= 1 for j in [axis, *others])
        return Conditions(rows[kept], points[kept], attained and len(others) == len(set(others)))


class Line(Tabulated):
    """f(x) = coef·x + intercept."""

    is_additive = is_straight = True

    def _features(self, inputs: np.ndarray) -> np.ndarray:
        return inputs

    def _tabulate(self, claim: Claim, scope: Scope) -> Tables:
        if (key := (Line, claim.axis, claim.order)) not in scope.memory:
            scope.memory[key] = linear_tables(scope.readout, scope.domain, claim)
        return scope.memory[key]

    def extends(self, claim: Claim, scope: Scope, *, along: bool) -> bool:
        return claim.order > 0


@dataclass(frozen=True, eq=False)
class SplineExpansion(Tabulated):
    """A sum of curves and effects of labels, and of products of those."""

    features: SplineFeatures

    @property
    def is_additive(self) -> bool:  # type: ignore[override]
        return all(len(effect.inputs) == 1 for effect in self.features.effects)

    @property
    def learned_missing(self) -> list[int]:  # type: ignore[override]
        bases = enumerate(self.features.bases)
        return [i for i, basis in bases if isinstance(basis, CurveBasis) and basis.has_missing]

    def _features(self, inputs: np.ndarray) -> np.ndarray:
        return self.features(DenseRows(inputs)).data

    def _tabulate(self, claim: Claim, scope: Scope) -> Tables:
        # The features stay the same from round to round of a fit.
        key = SplineExpansion, claim.axis, claim.order
        if key not in scope.memory or scope.memory[key][0] is not self.features:
            tables = spline_tables(self.features, scope.readout, scope.domain, claim)
            scope.memory[key] = self.features, tables
        return scope.memory[key][1]

    def extends(self, claim: Claim, scope: Scope, *, along: bool) -> bool:
        if claim.axis is None or not self.is_additive:
            return False
        readout, axis = scope.readout, scope.domain.axes[claim.axis]
        for i in readout.inputs(claim.axis).tolist() if along else ():
            basis, line = self.features.bases[i], (readout.base[i], readout.slopes[i])
            if readout.slopes[i] and isinstance(basis, CurveBasis):
                is_kept = basis.continues or claim.survives_flattening
                if not (is_kept and spans_knots(basis, axis, *line, readout.error)):
                    return False
        return True


def _excuse(cliques: Iterable[Clique]) -> str:
    return LOOSE if any(len(clique) > 1 for clique in cliques) else FAILS


def _cliques(tables: Tables, axis: int | None) -> dict[Clique, list[Block]]:
    """Put each block with a widest one that has all its axes, which tightens the bound."""
    cliques: dict[Clique, list[Block]] = {}
    wide: list[Clique] = []
    for block in sorted(tables.blocks, key=lambda block: -len(block.axes)):
        clique = next((c for c in wide if set(block.axes) <= set(c)), block.axes)
        if clique not in cliques and len(clique) > 1:
            if math.prod(_shape(tables, clique)) > LARGEST_TABLE:
                raise Unsupported("An interaction has too many pieces to bound. Use fewer n_knots.")
            wide.append(clique)
        cliques.setdefault(clique, []).append(block)
    return cliques or {() if axis is None else (axis,): []}


def _shape(tables: Tables, axes: Iterable[int]) -> list[int]:
    return [len(tables.grids[j].points) for j in axes]


def _upper_tables(tables: Tables, weights: np.ndarray, claim: Claim) -> dict[Clique, np.ndarray]:
    """Return each clique's control values, raised by all that rounding can have taken off."""
    coef, size = claim.weights @ weights, abs(claim.weights) @ abs(weights)
    # Each operation loses at most EPS/2. A bound on values must also allow for `predict`'s sum.
    n_sums = len(claim.weights) + len(tables.blocks) + (claim.order == 0) * len(coef)
    uppers = {}
    for clique, blocks in _cliques(tables, claim.axis).items():
        uppers[clique] = upper = np.zeros(_shape(tables, clique))
        for block in blocks:
            value, near, far = coef[block.columns], size[block.columns], size[block.columns]
            for ball in block.factors.values():  # Each takes the first dimension, and adds a last.
                value = np.tensordot(value, ball.value, (0, 1))
                near = np.tensordot(near, abs(ball.value), (0, 1))
                far = np.tensordot(far, abs(ball.value) + ball.radius, (0, 1))
            shape = [n if j in block.axes else 1 for j, n in zip(clique, upper.shape, strict=True)]
            rounding = (n_sums + 2 * sum(block.columns.shape) + 8) * EPS
            upper += (value + (far - near) + rounding * far).reshape(shape)
    if not all(np.isfinite(array).all() for array in [coef, *uppers.values()]):
        raise Unsupported("The model's weights or inputs are not finite on the whole domain.")
    return uppers


def _along(upper: np.ndarray, clique: Clique, axis: int) -> np.ndarray:
    """Return a table with a row for each control point of the axis."""
    moved = np.moveaxis(upper, clique.index(axis), 0)
    return moved.reshape(len(moved), -1)


def _controls(
    tables: Tables, clique: Clique, axis: int, own: np.ndarray, pick: np.ndarray
) -> dict[int, np.ndarray]:
    """Return each axis's control points, for rows and columns of the table from `_along`."""
    others = [j for j in clique if j != axis]
    indices = np.unravel_index(pick, _shape(tables, others)) if others else ()
    return {axis: own, **dict(zip(others, indices, strict=True))}


def _largest_derivative(
    tables: Tables, uppers: dict[Clique, np.ndarray], domain: Domain, axis: int
) -> tuple[float, np.ndarray]:
    along = {clique: _along(upper, clique, axis) for clique, upper in uppers.items()}
    peaks = find_peaks(np.sum([t.max(axis=1) for t in along.values()], axis=0), tables.grids[axis])
    own = peaks.controls[:N_SUSPECTS]
    suspects = np.tile(domain.low, (len(own), 1))
    for clique, table in along.items():
        for j, index in _controls(tables, clique, axis, own, table[own].argmax(axis=1)).items():
            suspects[:, j] = tables.grids[j].points[index]
    suspects[:, axis] = peaks.points[:N_SUSPECTS]
    return peaks.bound, suspects


def _largest_value(
    tables: Tables, uppers: dict[Clique, np.ndarray], domain: Domain
) -> tuple[float, np.ndarray]:
    bound, values, places = 0.0, [], []
    for clique, upper in uppers.items():
        if len(clique) == 1:
            peaks = find_peaks(upper, tables.grids[clique[0]])
            bound += peaks.bound
            values.append(peaks.values[:N_SUSPECTS])
            places.append([peaks.points])
        else:
            best = np.argsort(-upper, axis=None)[:N_SUSPECTS]
            indices = np.unravel_index(best, upper.shape) if clique else ()
            bound += upper.max()
            values.append(upper.ravel()[best])
            places.append([tables.grids[j].points[i] for j, i in zip(clique, indices, strict=True)])
    ranks = _best_sums(values)
    suspects = np.tile(domain.low, (len(ranks), 1))
    for clique, points, rank in zip(uppers, places, ranks.T, strict=True):
        for j, column in zip(clique, points, strict=True):
            suspects[:, j] = column[rank]
    return bound, suspects


def _best_sums(values: list[np.ndarray]) -> np.ndarray:
    """Pick an entry of each falling array: the largest sums, and each runner-up by itself.

    The largest sums alone would only vary the columns that matter least.
    """
    if not values:
        return np.zeros((1, 0), dtype=int)
    sums, picks = np.zeros(1), []
    for column in values:
        totals = np.add.outer(sums, column).ravel()
        picks.append(np.argsort(-totals, kind="stable")[:N_SUSPECTS])
        sums = totals[picks[-1]]
    ranks, earlier = np.zeros((len(sums), len(values)), dtype=int), np.arange(len(sums))
    for k in reversed(range(len(values))):
        earlier, ranks[:, k] = np.divmod(picks[k][earlier], len(values[k]))
    ranks = np.unique(np.vstack([ranks, _swaps(list(map(len, values)))]), axis=0)
    sums = np.sum([column[rank] for column, rank in zip(values, ranks.T, strict=True)], axis=0)
    return ranks[np.argsort(-sums, kind="stable")]


def _swaps(sizes: list[int]) -> np.ndarray:
    """Return ranks that are all 0, and those in which one is a runner-up."""
    varied = np.arange(0, len(sizes), math.ceil(len(sizes) / MOST_VARIED))
    units = varied[:, None] == np.arange(len(sizes))
    swaps = np.vstack([rank * units for rank in range(N_RUNNERS_UP + 1)])
    return np.unique(swaps[(swaps < sizes).all(axis=1)], axis=0)


def _choose(
    tables: Tables, cliques: Iterable[Clique], axis: int, uppers: dict[Clique, np.ndarray] | None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the row, and a column for each clique, of every condition in the `_along` tables."""
    n_own = len(tables.grids[axis].points)
    sizes = [math.prod(_shape(tables, clique)) // n_own for clique in cliques]
    if uppers is None:  # Each clique runs through its columns, in an order of its own.
        n_each, rng = min(max(sizes), 2 * N_SUSPECTS), np.random.default_rng(0)
        orders = [np.array([rng.permutation(size) for _ in range(n_own)]) for size in sizes]
        ranks = np.arange(n_each)[:, None] % sizes
    else:
        orders = [np.argsort(-_along(upper, clique, axis)) for clique, upper in uppers.items()]
        together = np.arange(min(max(sizes), N_SUSPECTS // 2))[:, None] % sizes
        ranks = np.unique(np.vstack([_swaps(sizes), together]), axis=0)
    picks = [order[:, rank].ravel() for order, rank in zip(orders, ranks.T, strict=True)]
    return np.arange(n_own).repeat(len(ranks)), picks
