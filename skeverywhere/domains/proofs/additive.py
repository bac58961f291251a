"""Proofs for linear and spline models, and the linear conditions under which they succeed.

An additive model's extreme is a sum of one-column extremes. Axes that interact form a clique, whose
largest control value bounds it, which suffices for a proof but is not necessary.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from skeverywhere._core.claim import Attempt, Claim, Readout
from skeverywhere._core.digits import EPS
from skeverywhere._table.domain import Domain
from skeverywhere.domains.proofs.additive_peaks import find_peaks
from skeverywhere.domains.proofs.additive_tables import Block, Tables, Unsupported, tabulate
from skeverywhere.models.linear import FeatureMap, LinearFunction
from skeverywhere.models.spline.features import row_products

N_SUSPECTS = 16
N_RUNNERS_UP = 2  # Of each clique, to put in place of its worst point.
LARGEST_TABLE = 2**24

Clique = tuple[int, ...]
Tabulate = Callable[[FeatureMap, Readout, Domain, Claim], Tables]  # A caller's may remember.


class Conditions(NamedTuple):
    """Rows such that `rows @ coef.T @ claim.weights <= claim.limit` implies a claim.

    If they are `exact`, each is the claimed derivative or divided difference at its point, or the
    jump in the slope at a kink, and so the claim implies them too.
    """

    rows: np.ndarray  # (n_rows, n_features)
    points: np.ndarray  # (n_rows, n_axes): where in the domain each binds.
    exact: bool


def prove(
    function: LinearFunction,
    readout: Readout,
    domain: Domain,
    claim: Claim,
    tabulate: Tabulate = tabulate,
) -> Attempt:
    """Try to prove a claim about a linear or spline model."""
    if domain.is_too_short(claim.axis, claim.order):
        return Attempt.success(domain)
    try:
        tables = tabulate(function.features, readout, domain, claim)
        uppers = _upper_tables(tables, function, claim)
    except Unsupported as error:
        return Attempt.failure(domain, str(error))
    if claim.axis is None:
        bound, suspects = _largest_value(tables, uppers, domain)
        # `predict` adds the intercept last, so a large one is rounded only once.
        size = abs(claim.weights) @ abs(function.intercept)
        bound += claim.weights @ function.intercept + (len(claim.weights) + 2) * EPS * size
        limit = claim.limit
    else:
        bound, suspects = _largest_derivative(tables, uppers, domain, claim.axis)
        limit = min(claim.limit, 0.0) if tables.grids[claim.axis].kinked else claim.limit
    if bound <= limit:
        return Attempt(True, suspects)
    reason = "It fails at its worst point, or holds there by less than the rounding error."
    if any(len(clique) > 1 for clique in uppers):
        reason = (
            "With interactions a proof rests on the spline's coefficients, and their bound is too "
            "loose here. A wider margin may allow one, and interactions=0 needs none."
        )
    return Attempt(False, suspects, reason)


def conditions(
    features: FeatureMap,
    readout: Readout,
    domain: Domain,
    claim: Claim,
    n_features: int,
    function: LinearFunction | None = None,
    tabulate: Tabulate = tabulate,
) -> Conditions | None:
    """Return linear conditions for a claim about a derivative, or None if there are none.

    With interactions there are too many to list. The rows are then those that `function` comes
    nearest to breaking, and imply the claim for that function. Without one they are a first set.
    """
    if (axis := claim.axis) is None:
        return None
    if domain.is_too_short(claim.axis, claim.order):
        return Conditions(np.empty((0, n_features)), np.empty((0, len(domain.axes))), True)
    try:
        tables = tabulate(features, readout, domain, claim)
        cliques = _cliques(tables, axis)
        uppers = None if function is None else _upper_tables(tables, function, claim)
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


def _upper_tables(
    tables: Tables, function: LinearFunction, claim: Claim
) -> dict[Clique, np.ndarray]:
    """Return each clique's control values, raised by all that rounding can have taken off."""
    coef, size = claim.weights @ function.coef, abs(claim.weights) @ abs(function.coef)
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
    sums, ranks = np.zeros(1), np.zeros((1, 0), dtype=int)
    for column in values:
        totals = np.add.outer(sums, column).ravel()
        best = np.argsort(-totals, kind="stable")[:N_SUSPECTS]
        sums = totals[best]
        ranks = np.column_stack([ranks[best // len(column)], best % len(column)])
    ranks = np.unique(np.vstack([ranks, _swaps(list(map(len, values)))]), axis=0)
    sums = np.sum([column[rank] for column, rank in zip(values, ranks.T, strict=True)], axis=0)
    return ranks[np.argsort(-sums, kind="stable")]


def _swaps(sizes: list[int]) -> np.ndarray:
    """Return ranks that are all 0, and those in which one is a runner-up."""
    swaps = np.vstack([rank * np.eye(len(sizes), dtype=int) for rank in range(N_RUNNERS_UP + 1)])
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
