"""Proofs that hard constraints conflict, and the smallest tolerance that can be met.

Multipliers μ prove a conflict when Σ w·μ·(ℓ − c) is positive for every model, which is a lower
bound of our usual kind. Linear inequalities get theirs from a linear program. Curved ones get them
by minimising the total excess, a problem with no cost and a finite gamma.

With the error bound's tolerances scaled by t, the same multipliers prove a conflict for every t up
to the root of Σ w·μ·(c(t) − c) = bound. Solving again at that root is Newton's method, and climbs
to the smallest feasible t from below.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from skeverywhere._core.problem import BOUND, Conflict, Key, Problem, Term
from skeverywhere.solvers.newton.augmented_lagrangian import minimize
from skeverywhere.solvers.newton.lower_bound import TRIVIAL, Proof, bound_from_multipliers
from skeverywhere.solvers.newton.minimax import is_small_linear_program, minimax
from skeverywhere.solvers.newton.program import Program
from skeverywhere.solvers.newton.schedule import Start
from skeverywhere.solvers.newton.straightening import straighten_term
from skeverywhere.solvers.newton.workspace import Workspace

MAX_ROUNDS = 60


class Evidence(NamedTuple):
    """A positive lower bound on Σ w·μ·(ℓ − c), with each term's w·μ."""

    bound: float
    masses: Mapping[Key, Tensor]
    rows: Mapping[Key, np.ndarray]  # Those whose mass is more than a trace of rounding.


class Prover:
    """Looks for evidence against bounds on one set of rows."""

    def __init__(self, problem: Problem, workspace: Workspace) -> None:
        self._problem = replace(problem, alpha=0.0)
        # Without the penalty, directions that it suppressed matter, and need their own scaling.
        self._workspace = workspace.unpenalized(self._problem)
        self._theta = self._workspace.parameters(None)

    def evidence(self, terms: Mapping[Key, Term], negligible: float = 0.0) -> Evidence | None:
        """Try to prove that the terms with a finite gamma fail wherever the hard ones hold."""
        straight = {key: self._straight(term) for key, term in terms.items()}
        program = self._workspace.space.program(replace(self._problem, terms=straight))
        if is_small_linear_program(program, self._theta):
            self._theta, pulls = minimax(program, self._theta)
            proof = (
                TRIVIAL if pulls is None else bound_from_multipliers(program, self._theta, pulls)
            )
        else:
            proof = self._least_total_excess(program, negligible)
        if proof.multipliers is None:
            return None
        pairs = list(zip(program.parts, proof.multipliers, strict=True))
        masses = {part.key: (part.envelope.weight * mu).ravel().cpu() for part, mu in pairs}
        forces = {part.key: masses[part.key].numpy() * part.natural_loss for part, _ in pairs}
        trace = 1e-9 * program.group.largest(max(force.max() for force in forces.values()))
        rows = {key: np.flatnonzero(force > trace) for key, force in forces.items()}
        involved = {key: index for key, index in rows.items() if program.group.total(len(index))}
        return Evidence(proof.bound, masses, involved)

    def _straight(self, term: Term) -> Term:
        """Return the bound in linear form if it has one. A soft one gets the objective's units."""
        task = self._problem.task
        term = straighten_term(term, task.n_outputs)[0]
        return replace(term, gamma=term.gamma * task.unit / term.loss.at_error(task.spread))

    def _least_total_excess(self, program: Program, negligible: float) -> Proof:
        def nearly_feasible(record: dict[str, float], theta: Tensor) -> bool:
            return record["objective"] + record["gap"] <= negligible

        start = Start(self._theta, [None] * len(program.parts))
        system = self._workspace.system(program)
        outcome = minimize(program, system, start, 1e-7, 400, nearly_feasible)
        self._theta = outcome.theta
        return outcome.proof if outcome.proof.bound > outcome.rounding else TRIVIAL


def find_conflict(problem: Problem, workspace: Workspace) -> Conflict | None:
    """Return a proof that the hard constraints conflict, or None if none is found."""
    hard = {key: term for key, term in problem.terms.items() if term.hard}
    others = {key: term for key, term in hard.items() if key != BOUND}
    prover = Prover(problem, workspace)
    if others and (evidence := _irreducible(prover, others)):
        return Conflict(evidence.rows, math.inf)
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
        growth = 1.0 if evidence is None else _proved_growth(scaled, evidence, problem)
        if evidence is None or growth < 1 + 1e-11:
            break
        factor *= growth
        conflict = Conflict(evidence.rows, factor)
        if math.isinf(factor) or growth < 1 + 1e-9:
            break
        negligible = 1e-11 * evidence.bound / (1 - 1 / growth)  # The excess of a 1e-11 step in t.
    return conflict


def _proved_growth(term: Term, evidence: Evidence, problem: Problem) -> float:
    """Return the factor on the tolerances that uses up the bound."""
    assert term.tolerance is not None
    rows = evidence.masses[BOUND].nonzero().ravel()
    mass, tolerance = evidence.masses[BOUND][rows], term.tolerance[rows]

    def allowance(growth: float) -> float:
        grown = replace(term, tolerance=growth * tolerance)
        grown = straighten_term(grown, problem.task.n_outputs)[0]
        assert grown.tolerance is not None
        return problem.group.total(torch.dot(mass, grown.loss.threshold(grown.tolerance)).item())

    needed, upper = allowance(1.0) + evidence.bound, 2.0
    while allowance(upper) < needed:
        upper *= 16
        if upper > 1e100:
            return math.inf
    return brentq(lambda growth: allowance(growth) - needed, 1.0, upper, xtol=1e-15, rtol=1e-15)
