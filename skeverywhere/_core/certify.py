"""From a solution to a certificate. Only the lower bound is taken on the solver's word."""

import math
import sys
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.certificate import Certificate, Check, Status
from skeverywhere._core.objective import cost_and_complementarity, holds, penalty
from skeverywhere._core.problem import (
    BOUND,
    ERROR_BOUND,
    ExactFunction,
    Key,
    Outputs,
    Problem,
    Solution,
)
from skeverywhere._core.rows import Rows

# The error of a prediction, with the margin that keeps it within a bound, in units of its sum.
ROUNDING = 32 * sys.float_info.epsilon
LEANS_ON_ROUNDING = "The gap is more than tol allows, but within the rounding of the predictions."
ALPHA_DOMINATES = (
    "The alpha penalty causes over half of the objective. If that is not meant, lower alpha, or "
    "scale the columns and the target."
)


def certify(
    problem: Problem,
    solution: Solution,
    outputs: Outputs,
    violation: Mapping[Key, np.ndarray],
    tol: float,
    has_alpha: bool = True,
) -> Certificate:
    """Judge a solution, given its outputs and the violations of each term."""
    owners = dict.fromkeys(key[0] for key in violation if problem.terms[key].tolerance is not None)
    checks = tuple(_check(owner, problem, solution, violation) for owner in owners)
    cost, complementarity = cost_and_complementarity(problem, outputs, solution.multipliers)
    primal, dual = cost + penalty(problem, solution.function), solution.bound
    note = _meaning_of_tolerance(problem)
    if any(check.hard and check.n_violated for check in checks):
        primal = math.inf
    if not math.isfinite(primal):
        return Certificate("not_converged", primal, dual, complementarity, checks, note)

    remarks, allowance = [], tol * abs(primal)
    if abs(primal - dual) > allowance:
        allowance += _rounding(problem, solution, outputs, primal, capped=primal > dual)
        if 0 < primal - dual <= allowance:
            remarks.append(LEANS_ON_ROUNDING)
    if dual - primal > allowance:
        warnings.warn(
            f"The fitted model, with an objective of {primal:.17g}, disproves the solver's lower "
            f"bound of {dual:.17g}. This is a bug in skeverywhere; please report it. The bound is "
            "withdrawn.",
            RuntimeWarning,
            stacklevel=2,
        )
        dual, allowance = 0.0, -math.inf
    elif dual > primal:  # By rounding. Where that is coarse, the two do not agree either.
        if dual - primal <= tol * primal or dual - primal <= _rounding(
            problem, solution, outputs, primal, capped=True
        ):
            dual = primal
        else:
            dual, allowance = max(2 * primal - dual, 0.0), 0.0
    status: Status = "optimal" if primal - dual <= allowance else "not_converged"
    if math.isnan(dual) and solution.advice is None:
        status = "local"
    if has_alpha and cost < primal and _alpha_dominates(problem, outputs, cost, primal):
        remarks.append(ALPHA_DOMINATES)
    return Certificate(status, primal, dual, complementarity, checks, note, tuple(remarks))


def _check(
    owner: str, problem: Problem, solution: Solution, violation: Mapping[Key, np.ndarray]
) -> Check:
    terms = {key: term for key, term in problem.terms.items() if key[0] == owner}
    worst = np.maximum.reduce([violation[key] for key in terms])
    n_saturated = sum(
        int(np.count_nonzero(solution.multipliers[key] >= term.gamma))
        for key, term in terms.items()
        if term.constrained and key in solution.multipliers
    )
    group = problem.group
    return Check(
        name=None if owner == ERROR_BOUND else owner,
        hard=any(term.hard for term in terms.values()),
        n_rows=int(group.total(len(worst))),
        n_violated=int(group.total(int(np.count_nonzero(worst)))),
        max_violation=group.largest(float(worst.max())),
        n_saturated=int(group.total(n_saturated)),
    )


def _rounding(
    problem: Problem, solution: Solution, outputs: Outputs, primal: float, *, capped: bool
) -> float:
    """Return the change in the Lagrangian that rounding in the predictions can make."""
    function, group = solution.function, problem.group
    if not isinstance(function, ExactFunction):
        return 0.0
    spread = problem.task.spread
    largest = group.largest(max(function.largest_sum(rows) for rows in problem.views))
    noise = ROUNDING * (largest + spread)
    if capped:  # Huge weights that cancel must not buy a certificate, nor multipliers that diverge.
        center = torch.tensor(problem.task.baseline)
        reach = max((outputs(rows) - center).abs().max().item() for rows in problem.views)
        allowed = (
            5e-9 * max(group.largest(reach), spread) + 16 * ROUNDING * center.abs().max().item()
        )
        noise = min(noise, allowed)
    plain = amplified = 0.0
    # A tiny step has large multipliers by right, and must be met by more than the noise.
    share = 1e-3 if any(t.hard and t.constant == 0 for t in problem.terms.values()) else 1e-6
    for key, term in problem.terms.items():
        change = term.weight * term.loss.variation(term.combine(outputs), term.target, noise)
        plain += term.cost * change.sum().item()
        if key in solution.multipliers:
            priced = torch.dot(torch.from_numpy(solution.multipliers[key]), change).item()
            plain, amplified = plain + priced * (not term.hard), amplified + priced * term.hard
    plain, amplified = group.total(plain), group.total(amplified)
    return (
        plain
        + min(amplified, 1e3 * plain + share * primal if capped else math.inf)
        + ROUNDING * 10 * primal
    )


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
        if task.n_outputs > 1 and any(term.loss.convex for term in bounded):
            return f", which bounds the Euclidean norm over its {task.n_outputs} targets"
    elif bound.tolerance is not None and bound.loss.convex:
        low, high = (f"{math.exp(-c):.4g}" for c in reversed(bound.tolerance.aminmax()))
        asked = low if low == high else f"{low} to {high}"
        return f", a probability of at least {asked} on the true class"
    return ""
