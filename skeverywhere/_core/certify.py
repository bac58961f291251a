"""From a solution to a certificate. The objective and the violations are measured anew."""

import math
import warnings
from collections.abc import Iterable, Mapping
from functools import reduce
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.certificate import Certificate, Check, Status
from skeverywhere._core.digits import EPS
from skeverywhere._core.objective import cost_and_complementarity, holds, penalty
from skeverywhere._core.problem import (
    BOUND,
    ERROR_BOUND,
    ExactFunction,
    Key,
    Outputs,
    Problem,
    Solution,
    Term,
)
from skeverywhere._core.rows import Rows
from skeverywhere._core.verdict import Verdict

# The error of a prediction, with the margin that keeps it within a bound, in units of its sum.
ROUNDING = 32 * EPS
# What the rounding of a model's own large weights may excuse: a share of the objective, a larger
# one under hard bounds on differences, and an error in units of the targets' spread.
EXCUSED_SHARE, STEP_SHARE, NEGLIGIBLE_ERROR = 1e-6, 1e-3, 1e-9
LEANS_ON_ROUNDING = "The gap is more than tol allows, but within the rounding of the predictions."
NARROWER = (
    "Optimal refers to a narrower problem: to allow a proof, the model keeps a small margin inside "
    "the requirements on the domain, or meets a condition that implies them. The distance to the "
    "best possible is for the requirements themselves."
)
ALPHA_DOMINATES = (
    "The alpha penalty causes over half of the objective. If that is not meant, lower alpha, or "
    "leave it at 'auto'."
)


def certify(
    problem: Problem,
    solution: Solution,
    outputs: Outputs,
    violation: Mapping[Key, np.ndarray],
    tol: float,
    has_alpha: bool = True,
    verdicts: Mapping[str, Verdict] = MappingProxyType({}),
    true_bound: float | None = None,
    remarks: Iterable[str] = (),
) -> Certificate:
    """Judge a solution, given its outputs and the violations of each term.

    `true_bound` is the lower bound to report, where the problem asks for more than the user did.
    """
    owners = dict.fromkeys(key[0] for key in violation if problem.terms[key].tolerance is not None)
    checks = tuple(_check(owner, problem, solution, outputs, violation) for owner in owners)
    cost, complementarity = cost_and_complementarity(problem, outputs, solution.multipliers)
    primal, dual = cost + penalty(problem, solution.function), solution.bound
    is_refuted = any(verdict.status == "refuted" for verdict in verdicts.values())
    if is_refuted or any(check.hard and check.n_violated for check in checks):
        primal = math.inf
    status: Status = "not_converged"
    found: list[str] = []
    if math.isfinite(primal):
        status, dual, found = _optimality(problem, solution, outputs, primal, tol)
        if has_alpha and cost < primal and _alpha_dominates(problem, outputs, cost, primal):
            found.append(ALPHA_DOMINATES)
    if true_bound is not None and math.isfinite(dual):
        dual, found = min(true_bound, primal), [r for r in found if r != LEANS_ON_ROUNDING]
        found += [NARROWER] * bool(status == "optimal" and primal - dual > tol * primal)
    notes = _meaning_of_tolerance(problem), (*found, *remarks)
    return Certificate(status, primal, dual, complementarity, checks, *notes, dict(verdicts))


def _optimality(
    problem: Problem, solution: Solution, outputs: Outputs, primal: float, tol: float
) -> tuple[Status, float, list[str]]:
    """Return the status of a feasible solution, its lower bound, and remarks on the gap."""
    dual, remarks, allowance, rounding = solution.bound, [], tol * abs(primal), 0.0
    if abs(primal - dual) > allowance:
        rounding, excused = _rounding(problem, solution, outputs, primal)
        allowance += excused
        if 0 < primal - dual <= allowance:
            remarks.append(LEANS_ON_ROUNDING)
    if dual - primal > allowance + rounding:
        warnings.warn(
            f"The fitted model, with an objective of {primal:.17g}, disproves the solver's lower "
            f"bound of {dual:.17g}. This is a bug in skeverywhere; please report it. The bound is "
            "withdrawn.",
            RuntimeWarning,
            stacklevel=2,
        )
        dual, allowance = 0.0, -math.inf
    elif dual > primal:  # By rounding. Where that is coarse, the two do not agree either.
        dual = primal if dual - primal <= allowance else max(2 * primal - dual, 0.0)
    if math.isnan(dual) and solution.advice is None:
        return "local", dual, remarks
    return "optimal" if primal - dual <= allowance else "not_converged", dual, remarks


def _check(
    owner: str,
    problem: Problem,
    solution: Solution,
    outputs: Outputs,
    violation: Mapping[Key, np.ndarray],
) -> Check:
    terms = {key: term for key, term in problem.terms.items() if key[0] == owner}
    worst = reduce(np.maximum, (violation[key] for key in terms))
    n_saturated = sum(
        int(np.count_nonzero(solution.multipliers[key] >= term.gamma))
        * (len(worst) // len(term))  # One row may stand for all.
        for key, term in terms.items()
        if term.constrained and key in solution.multipliers
    )
    group, hard = problem.group, [term for term in terms.values() if term.hard]
    return Check(
        name=None if owner == ERROR_BOUND else owner,
        hard=bool(hard),
        n_rows=int(group.total(len(worst))),
        n_violated=int(group.total(int(np.count_nonzero(worst)))),
        max_violation=group.largest(float(worst.max())),
        n_saturated=int(group.total(n_saturated)),
        room=-group.largest(max(_excess(term, outputs) for term in hard)) if hard else math.nan,
    )


def _excess(term: Term, outputs: Outputs) -> float:
    """Return the largest error less its tolerance."""
    assert term.tolerance is not None
    return (term.errors(outputs) - term.tolerance).max().item()


def _rounding(
    problem: Problem, solution: Solution, outputs: Outputs, primal: float
) -> tuple[float, float]:
    """Return the change in the Lagrangian that rounding can make, and the gap that this excuses.

    Huge weights that cancel must not buy a certificate, nor must multipliers that diverge.
    """
    function, group, task = solution.function, problem.group, problem.task
    if not isinstance(function, ExactFunction):
        return 0.0, 0.0

    def change(noise: float) -> tuple[float, float]:
        """Return the parts that come from bounded multipliers, and from those of hard terms."""
        plain = amplified = 0.0
        for key, term in problem.terms.items():
            moves = term.weight * term.loss.variation(term.combine(outputs), term.target, noise)
            known = solution.multipliers.get(key)
            priced = 0.0 if known is None else torch.dot(torch.from_numpy(known), moves).item()
            plain += term.cost * moves.sum().item() + priced * (not term.hard)
            amplified += priced * term.hard
        return group.total(plain), group.total(amplified)

    largest = group.largest(max(function.largest_sum(rows) for rows in problem.views))
    plain, amplified = change(ROUNDING * (largest + task.spread))
    possible = plain + amplified + 10 * ROUNDING * primal
    # Any model has errors in proportion to the targets. A perfect fit may have a few digits more.
    unavoidable, _ = change(4 * ROUNDING * (abs(task.baseline).max() + task.spread))
    negligible = task.loss.at_error(NEGLIGIBLE_ERROR * task.spread) * (not task.is_classification)
    excused = min(plain, unavoidable + negligible) + min(amplified, 1e3 * unavoidable)
    if any(term.constant == 0 for term in problem.hard.values()):
        excused += min(amplified, STEP_SHARE * primal)  # A tiny step must exceed the noise.
    return possible, min(possible, excused + EXCUSED_SHARE * primal)


def _alpha_dominates(problem: Problem, outputs: Outputs, cost: float, primal: float) -> bool:
    """Say whether, without the penalty, a multiple of the weights would halve the objective."""
    center = problem.group.sum(problem.weight.contiguous() @ outputs(problem.train))
    center *= problem.intercept
    factor, previous = 1.0, math.inf
    while primal / 2 <= cost < previous:
        factor *= 2

        def stretched(rows: Rows, factor: float = factor) -> Tensor:
            return center.lerp(outputs(rows), factor)

        previous, cost = cost, cost_and_complementarity(problem, stretched, {})[0]
        if cost < previous and not holds(problem, stretched):
            return False
    return cost < primal / 2


def _meaning_of_tolerance(problem: Problem) -> str:
    """Say what a tolerance asks, where its number alone would mislead."""
    task, bound = problem.task, problem.terms[BOUND]
    if not task.is_classification:
        bounded = (term for term in problem.terms.values() if term.tolerance is not None)
        if task.n_outputs > 1 and any(term.loss.quadratic for term in bounded):
            return f", which bounds the Euclidean norm over its {task.n_outputs} targets"
    elif bound.tolerance is not None and bound.loss.convex:
        least, most = (
            problem.group.largest((sign * bound.tolerance).max().item()) for sign in (-1, 1)
        )
        low, high = f"{math.exp(-most):.4g}", f"{math.exp(least):.4g}"
        asked = low if low == high else f"{low} to {high}"
        return f", a probability of at least {asked} on the true class"
    return ""
