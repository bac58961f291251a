"""Proofs that hard constraints conflict, and the smallest tolerance that can be met.

Hard constraints conflict exactly when their least total excess, F = min Σ w·max(0, ℓ − c), is
positive. That is a problem of our own kind, with no cost and gamma = 1, so its lower bound is the
proof and its multipliers mark the rows. With the error bound's tolerances scaled by t, the same
multipliers prove F(t) > 0 for every t up to the root of Σ w·μ·(c(t) − c) = bound. Solving again at
that root is Newton's method on F, and climbs to the smallest feasible t from below.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq

from skeverywhere._core.problem import ERROR_BOUND, Conflict, Key, Problem, Term
from skeverywhere.solvers.newton.augmented_lagrangian import minimize
from skeverywhere.solvers.newton.schedule import Start
from skeverywhere.solvers.newton.straightening import straighten_term
from skeverywhere.solvers.newton.workspace import Workspace

BOUND = (ERROR_BOUND, 0)
MAX_ROUNDS = 60


class Evidence(NamedTuple):
    """A positive lower bound on the total excess, and the multipliers that prove it."""

    bound: float
    multipliers: Mapping[Key, torch.Tensor]

    def rows(self) -> dict[Key, np.ndarray]:
        found = {key: mu.nonzero().ravel().numpy() for key, mu in self.multipliers.items()}
        return {key: rows for key, rows in found.items() if len(rows)}


class Prover:
    """Solves the excess problems of one set of rows."""

    def __init__(self, problem: Problem, workspace: Workspace) -> None:
        self._problem = replace(problem, alpha=0.0)
        # Without the penalty, directions that it suppressed matter, and need their own scaling.
        self._workspace = workspace.unpenalized(self._problem)
        self._theta = self._workspace.parameters(None)

    def straight(self, term: Term) -> Term:
        """Return the bound in linear form if it has one. A soft one gets the objective's units."""
        task = self._problem.task
        term = straighten_term(term, task.n_outputs)[0]
        return replace(term, gamma=term.gamma * task.unit / term.loss.at_error(task.spread))

    def evidence(self, terms: Mapping[Key, Term], negligible: float = 0.0) -> Evidence | None:
        """Try to prove an excess. Give up once a model has no more than a negligible one."""

        def nearly_feasible(record: dict[str, float], theta: torch.Tensor) -> bool:
            return record["objective"] + record["gap"] <= negligible

        terms = {key: self.straight(term) for key, term in terms.items()}
        program = self._workspace.space.program(replace(self._problem, terms=terms))
        start = Start(self._theta, [None] * len(program.parts))
        outcome = minimize(
            program, self._workspace.system(program), start, 1e-7, 400, nearly_feasible
        )
        self._theta = outcome.theta
        if outcome.proof.multipliers is None or outcome.proof.bound <= outcome.rounding:
            return None
        parts = zip(program.parts, outcome.proof.multipliers, strict=True)
        return Evidence(outcome.proof.bound, {part.key: mu.ravel().cpu() for part, mu in parts})


def find_conflict(problem: Problem, workspace: Workspace) -> Conflict | None:
    """Return a proof that the hard constraints conflict, or None if none is found."""
    hard = {key: term for key, term in problem.terms.items() if term.hard}
    others = {key: term for key, term in hard.items() if key != BOUND}
    prover = Prover(problem, workspace)
    if others and (evidence := _irreducible(prover, others)):
        return Conflict(evidence.rows(), math.inf)
    return _tightest(prover, hard[BOUND], others, problem) if BOUND in hard else None


def _irreducible(prover: Prover, terms: Mapping[Key, Term]) -> Evidence | None:
    """Prove a conflict among as few named constraints as still conflict."""

    def among(names: Collection[str]) -> Evidence | None:
        soft = {key: replace(term, gamma=1.0) for key, term in terms.items() if key[0] in names}
        return prover.evidence(soft) if soft else None

    names = list(dict.fromkeys(key[0] for key in terms))
    evidence = among(names)
    for name in list(names) if evidence else []:
        if smaller := among([other for other in names if other != name]):
            evidence = smaller
            names.remove(name)
    return evidence


def _tightest(
    prover: Prover, bound: Term, others: Mapping[Key, Term], problem: Problem
) -> Conflict | None:
    """Scale the error bound's tolerances up for as long as they are proved infeasible."""
    assert bound.tolerance is not None
    factor, conflict, negligible = 1.0, None, 0.0
    for _ in range(MAX_ROUNDS):
        scaled = replace(bound, tolerance=factor * bound.tolerance, gamma=1.0)
        evidence = prover.evidence({BOUND: scaled, **others}, negligible)
        if evidence is None:
            break
        growth = _proved_growth(scaled, evidence, problem)
        if growth < 1 + 1e-11:
            break
        factor *= growth
        negligible = 1e-11 * evidence.bound / (1 - 1 / growth)  # The excess of a 1e-11 step in t.
        conflict = Conflict(evidence.rows(), factor)
        if math.isinf(factor) or growth < 1 + 1e-9:
            break
    return conflict


def _proved_growth(term: Term, evidence: Evidence, problem: Problem) -> float:
    """Return the factor on the tolerances that uses up the bound."""
    assert term.tolerance is not None
    rows = evidence.multipliers[BOUND].nonzero().ravel()
    mass, tolerance = evidence.multipliers[BOUND][rows] * term.weight[rows], term.tolerance[rows]

    def allowance(growth: float) -> float:
        grown = straighten_term(
            replace(term, tolerance=growth * tolerance), problem.task.n_outputs
        )[0]
        return problem.group.total(torch.dot(mass, grown.loss.threshold(grown.tolerance)).item())

    needed, upper = allowance(1.0) + evidence.bound, 2.0
    while allowance(upper) < needed:
        upper *= 16
        if upper > 1e100:
            return math.inf
    return brentq(lambda growth: allowance(growth) - needed, 1.0, upper, xtol=1e-15, rtol=1e-15)
