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

from skeverywhere._core.losses.base import FAR
from skeverywhere._core.problem import Conflict, Feasibility, Function, Key, Problem, Term
from skeverywhere._core.twins import conflict_of_twins
from skeverywhere._solvers.newton.augmented_lagrangian import minimize
from skeverywhere._solvers.newton.cache import Cache
from skeverywhere._solvers.newton.lower_bound import TRIVIAL, Proof, bound_from_multipliers
from skeverywhere._solvers.newton.minimax import is_small_linear_program, minimax
from skeverywhere._solvers.newton.program import Program
from skeverywhere._solvers.newton.schedule import Start
from skeverywhere._solvers.newton.straightening import equally_weighted, straighten_term


class Evidence(NamedTuple):
    """A positive lower bound on Σ w·μ·(ℓ − c), with each term's w·μ."""

    bound: float
    masses: Mapping[Key, Tensor]
    rows: Mapping[Key, np.ndarray]  # Those whose mass is more than a trace of rounding.


class Prover:
    """Looks for evidence against bounds on one set of rows."""

    def __init__(self, problem: Problem, cache: Cache, relax: bool = False) -> None:
        self._problem, self._relax = replace(problem, alpha=0.0, terms=problem.hard), relax
        # Directions that the penalty or the soft terms outweighed need their own scaling here.
        self._cache = cache.unpenalized(self._problem)
        self._theta, self.settings = self._cache.parameters(None), cache.settings
        self._steps_left = math.inf
        self.is_met = False  # Whether the last search for the least excess reached zero.

    def limit_work(self, multiplications: float) -> None:
        """Allow no more Newton steps, from now on, than this much work pays for."""
        size, n_rows = self._theta.numel(), self._problem.group.total(len(self._problem.train))
        step = (n_rows + size) * size * min(size, self.settings.largest_hessian)
        self._steps_left = min(self._steps_left, multiplications / max(step, 1))

    def evidence(self, terms: Mapping[Key, Term], negligible: float = 0.0) -> Evidence | None:
        """Try to prove that the terms with a finite gamma fail wherever the hard ones hold."""
        straight = {key: self._straight(term) for key, term in terms.items()}
        program = self._cache.program(replace(self._problem, terms=straight))
        if is_small_linear_program(program, self._theta):
            self._theta, duals = minimax(program, self._theta)
            proof = bound_from_multipliers(program, self._theta, duals) if duals else TRIVIAL
        else:
            proof = self._least_total_excess(program, negligible)
        if proof.multipliers is None:
            return None
        pairs = list(zip(program.parts, proof.multipliers, strict=True))
        masses = {part.key: (part.envelope.weight * mu).ravel().cpu() for part, mu in pairs}
        shares = {part.key: masses[part.key].numpy() * part.natural_loss for part, _ in pairs}
        trace = 1e-9 * program.group.largest(max(share.max() for share in shares.values()))
        rows = {key: np.flatnonzero(share > trace) for key, share in shares.items()}
        involved = {key: index for key, index in rows.items() if program.group.total(len(index))}
        return Evidence(proof.bound, masses, involved)

    def function(self) -> Function:
        """Return the model that came nearest to the bounds last tried."""
        return self._cache.function(self._theta)

    def linear_form(self, term: Term) -> Term:
        return straighten_term(term, self._relax)[0]

    def _straight(self, term: Term) -> Term:
        """Return the bound in linear form if it has one. A soft one gets the objective's units."""
        task = self._problem.task
        term = self.linear_form(equally_weighted(term, self._problem.group))
        return replace(term, gamma=term.gamma * task.unit / term.loss.at_error(task.spread))

    def _least_total_excess(self, program: Program, negligible: float) -> Proof:
        def nearly_feasible(record: dict[str, float], theta: Tensor) -> bool:
            return record["objective"] + record["gap"] <= negligible

        start, system = Start.cold(program, self._theta), self._cache.system(program)
        settings = self.settings
        max_iter = int(min(settings.conflict_max_iter, self._steps_left))
        if max_iter < settings.suspect_steps:
            return TRIVIAL
        outcome = minimize(program, system, start, settings.conflict_tol, max_iter, nearly_feasible)
        self._theta, self._steps_left = outcome.theta, self._steps_left - outcome.n_iter
        self.is_met = outcome.primal <= max(negligible, outcome.rounding, 1e-12)
        return outcome.proof if outcome.proof.bound > outcome.rounding else TRIVIAL


def examine(problem: Problem, cache: Cache, work: float = math.inf) -> Feasibility:
    """Look for a proof that the hard constraints conflict, and for a model that meets them.

    Once there is a proof, `work` limits the multiplications that go into a stronger one.
    """
    bound = {key: term for key, term in problem.error_bound.items() if term.hard}
    others = {key: term for key, term in problem.hard.items() if key not in bound}
    prover = Prover(problem, cache)
    if others and (evidence := _irreducible(prover, others)):
        return Feasibility(Conflict(evidence.rows, math.inf), prover.function())
    if twins := conflict_of_twins(problem) if problem.group.size == 1 else None:
        prover.limit_work(work)
    conflict = None
    if bound:
        conflict = _tightest(prover, bound, others, problem, work)
        # Where some classes are separable the total excess has no minimum, and may give no proof.
        if not (conflict or twins or prover.is_met) and len(problem.task.labels) > 2:
            conflict = _tightest(Prover(problem, cache, relax=True), bound, others, problem, work)
    # Where the two agree, the multipliers name just the rows that set the factor.
    if twins and not (conflict and conflict.factor > (1 - 1e-6) * twins.factor):
        conflict = twins
    return Feasibility(conflict, prover.function())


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
    prover: Prover,
    bound: Mapping[Key, Term],
    others: Mapping[Key, Term],
    problem: Problem,
    work: float,
) -> Conflict | None:
    """Scale the error bound's tolerances up for as long as they are proved infeasible."""
    factor, conflict, negligible = 1.0, None, 0.0
    for _ in range(prover.settings.max_conflict_rounds):
        scaled = {key: replace(_loosened(term, factor), gamma=1.0) for key, term in bound.items()}
        evidence = prover.evidence({**scaled, **others}, negligible)
        growth = 1.0 if evidence is None else _proved_growth(prover, scaled, evidence, problem)
        if evidence is None or growth < 1 + 1e-11:
            break
        factor *= growth
        conflict = Conflict(evidence.rows, factor)
        # Step past rounding, so that the last model may meet the bound, and past a row whose band
        # is about to lose its lower edge under a link.
        factor *= 1 + 1e-10
        prover.limit_work(work)
        if math.isinf(factor) or growth < 1 + 1e-9:
            break
        negligible = 1e-11 * evidence.bound / (1 - 1 / growth)  # The excess of a 1e-11 step in t.
    return conflict


def _loosened(term: Term, factor: float) -> Term:
    assert term.tolerance is not None
    return replace(term, tolerance=factor * term.tolerance)


def _proved_growth(
    prover: Prover, bound: Mapping[Key, Term], evidence: Evidence, problem: Problem
) -> float:
    """Return the factor on the tolerances that uses up the bound."""
    priced = []  # The rows that have mass, weighted by it.
    for key, term in bound.items():
        assert term.tolerance is not None
        rows = evidence.masses[key].nonzero().ravel()
        target, mass = term.target[rows], evidence.masses[key][rows]
        priced.append(replace(term, target=target, tolerance=term.tolerance[rows], weight=mass))

    def allowance(growth: float) -> float:
        grown = (prover.linear_form(_loosened(term, growth)) for term in priced)
        # Under a link, a band that reaches zero has no lower edge.
        sums = (torch.dot(term.weight, term.threshold.clamp(max=FAR)).item() for term in grown)
        return problem.group.total(sum(sums))

    needed, upper = allowance(1.0) + evidence.bound, 2.0
    while allowance(upper) < needed:
        upper *= 16
        if upper > 1e100:
            return math.inf
    return brentq(
        lambda growth: allowance(growth) - needed, 1.0, upper, xtol=1e-15, rtol=1e-15, maxiter=1000
    )
