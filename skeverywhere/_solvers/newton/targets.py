"""Several targets that no term ties together, as one problem for each.

Solved as one, a target in small units would vanish in the gap that the large ones allow.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skeverywhere._core.losses.logits import Shortfall
from skeverywhere._core.losses.residual import SquaredError
from skeverywhere._core.problem import BOUND, Feasibility, Function, Problem, Solution, Term
from skeverywhere._models.linear import LinearFunction


def split(problem: Problem) -> list[Problem]:
    """Return a problem for each target, or none if they are tied or no bound tells them apart."""
    task, terms = problem.task, problem.in_force
    if task.is_classification or task.n_outputs == 1:
        return []
    owners = {key: _owner(term) for key, term in terms.items() if term.constrained}
    if not owners or None in owners.values():
        return []
    problems = []
    for k in range(task.n_outputs):
        own = {key: _of_target(term, k) for key, term in terms.items() if owners.get(key, k) == k}
        free = replace(_of_target(problem.terms[BOUND], k), tolerance=None, cost=0.0)
        y = problem.y[:, k]
        problems.append(replace(problem, terms={BOUND: free} | own, task=task.of_target(k), y=y))
    return problems


def _owner(term: Term) -> int | None:
    """Return the only target that a bound reads."""
    if not isinstance(term.loss, Shortfall):
        return term.loss.output
    (read,) = np.nonzero(term.target.any(dim=0).numpy())
    return int(read[0]) if len(read) == 1 else None


def _of_target(term: Term, k: int) -> Term:
    loss = SquaredError() if isinstance(term.loss, SquaredError) else term.loss
    return replace(term, loss=loss, target=term.target[:, k : k + 1])


def starts(start: Solution | None, n_targets: int) -> Sequence[Solution | None]:
    """Return where each target's solve may start."""
    if not (start and isinstance(start.cache, list)):
        return [None] * n_targets
    known = start.multipliers  # They have followed any terms that gained rows.
    return [
        replace(each, multipliers={key: known[key] for key in each.multipliers.keys() & known})
        for each in start.cache
    ]


def joined(solutions: list[Solution]) -> Solution:
    return Solution(
        _stacked([each.function for each in solutions]),
        {key: values for each in solutions for key, values in each.multipliers.items()},
        max(each.n_iter for each in solutions),
        sum(each.bound for each in solutions),
        next((each.advice for each in solutions if each.advice), None),
        lacks_room=any(each.lacks_room for each in solutions),
        cache=solutions,
    )


def hardest(findings: list[Feasibility]) -> Feasibility:
    conflicts = (each.conflict for each in findings if each.conflict)
    worst = max(conflicts, key=lambda conflict: conflict.factor, default=None)
    return Feasibility(worst, _stacked([each.nearest for each in findings]))


def _stacked(functions: list[Function]) -> LinearFunction:
    parts = [each for each in functions if isinstance(each, LinearFunction)]
    coef, intercept = np.vstack([f.coef for f in parts]), np.hstack([f.intercept for f in parts])
    return LinearFunction(coef, intercept, parts[0].features)
