"""Finds where bounds on an additive model's values bind, in any number of columns.

Adding the worst points takes many rounds for each column. But the bound says no more than that each
column's effect is at most some t, and that these add up to at most the limit, which is quick to
solve. That solution is not trusted: it only supplies points, which are imposed like any others.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from skeverywhere._core.problem import Function, Infeasible, Key, Problem, Solution
from skeverywhere._core.rows import CPU, DenseRows
from skeverywhere._fitting.row_fitter import RowFitter
from skeverywhere._impose.oracle import Oracle
from skeverywhere._impose.stencils import Stencils
from skeverywhere._models.linear import Identity, Linear, LinearFunction, featurize

MOST_ROUNDS = 12
LARGEST_MATRIX = 2**26
# Each t is the weight of a feature so large that alpha has little hold on it. With none at all the
# Hessian would be singular, and the solves slow.
T_SCALE = 1e2


def add_binding_points(
    problem: Problem, function: Function, bounds: list[Stencils], oracle: Oracle, fitter: RowFitter
) -> None:
    """Go straight to the points that the bounds need, given a model that breaks one."""
    assert isinstance(function, LinearFunction)
    solver, settings = fitter.configure(problem)

    def solve(lifted: Problem, start: Solution) -> Solution:
        return solver._solve(replace(lifted, is_auxiliary=True), Linear(), start, settings)

    with suppress(Infeasible), fitter.threads():
        found = _binding_points(problem, function, bounds, oracle, solve)
        for each, points in zip(bounds, found, strict=False):
            each.add_stencils(points[:, None])


def _binding_points(
    problem: Problem,
    function: LinearFunction,
    bounds: Sequence[Stencils],
    oracle: Oracle,
    solve: Callable[[Problem, Solution], Solution],
) -> list[np.ndarray]:
    """Return points for each bound, given the problem without them."""
    low, n_features = oracle.domain.low, function.coef.shape[1]
    n_extra = len(bounds) * len(low)
    if (sum(map(len, problem.views)) + 20 * n_extra) * (n_features + n_extra) > LARGEST_MATRIX:
        return []

    def widened(matrix: np.ndarray) -> np.ndarray:
        return np.pad(matrix, ((0, 0), (0, n_extra)))

    wide = {
        rows: DenseRows(widened(featurize(function.features, rows).take(slice(None), CPU).numpy()))
        for rows in problem.views
    }
    terms = {
        key: replace(term, inputs=tuple((sign, wide[rows]) for sign, rows in term.inputs))
        for key, term in problem.terms.items()
    }
    corner = widened(oracle.encode(low[None]).data)
    units = T_SCALE * math.sqrt(problem.alpha or 1.0) * np.eye(n_features + n_extra)[n_features:]
    scale = problem.penalty_scale
    scale = None if scale is None else np.pad(scale, (0, n_extra), constant_values=1.0)
    columns = np.split(units, len(bounds))
    # Each row of these is an axis and a value on it.
    nodes = [np.column_stack([np.arange(len(low)), low]) for _ in bounds]
    solution = Solution(LinearFunction(widened(function.coef), function.intercept, Identity()), {})
    for turn in range(MOST_ROUNDS):
        attempts = [each.probe.prove(oracle.subject(function)) for each in bounds]
        if turn and all(attempt.proved for attempt in attempts):
            break
        for k, (each, attempt) in enumerate(zip(bounds, attempts, strict=True)):
            nodes[k] = _with_nodes_of(nodes[k], attempt.suspects)
            axes = nodes[k][:, 0].astype(int)
            points = np.tile(low, (len(axes), 1))
            points[np.arange(len(axes)), axes] = nodes[k][:, 1]
            effects = DenseRows(widened(oracle.encode(points).data) - corner - columns[k][axes])
            zeros = DenseRows(np.zeros_like(effects.data))
            total = DenseRows(corner + columns[k].sum(axis=0))
            terms[_key(k, 0)] = each.term(((1.0, effects), (-1.0, zeros)), np.zeros(len(axes)))
            terms[_key(k, 1)] = each.term(((1.0, total),), np.array([each.aim]))
        lifted = replace(problem, terms=dict(terms), train=wide[problem.train], penalty_scale=scale)
        solution = solve(lifted, Solution(solution.function, {}))
        found = solution.function
        assert isinstance(found, LinearFunction)
        function = LinearFunction(found.coef[:, :n_features], found.intercept, function.features)
    prices = (solution.multipliers[_key(k, 0)] for k in range(len(bounds)))
    return list(map(_coupled, nodes, prices))


def _key(bound: int, part: int) -> Key:
    return f"__epigraph{bound}", part


def _with_nodes_of(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    axes = np.broadcast_to(np.arange(points.shape[1]), points.shape)
    both = np.vstack([nodes, np.column_stack([axes.ravel(), points.ravel()])])
    # NaN would never equal itself.
    return both[np.unique(np.nan_to_num(both, nan=np.inf), axis=0, return_index=True)[1]]


def _coupled(nodes: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Return the fewest points that can carry these prices on every axis: their joint quantiles."""
    own = [nodes[:, 0] == axis for axis in np.unique(nodes[:, 0])]
    if not all(prices[rows].any() for rows in own):
        return np.empty((0, len(own)))
    shares = [np.cumsum(prices[rows]) / prices[rows].sum() for rows in own]
    edges = np.unique(np.concatenate([[0.0], *shares]).round(9))
    middles = (edges[1:] + edges[:-1]) / 2
    pairs = zip(own, shares, strict=True)
    return np.column_stack([nodes[rows, 1][share.searchsorted(middles)] for rows, share in pairs])
