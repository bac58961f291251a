"""Under a robust loss, a far target adds a constant that drowns the rest of the objective.

A fit within `tol` of that objective can be useless. The same rows pull just as hard from much
nearer, so a second solve with their targets drawn in finds the minimum itself.
"""

from dataclasses import replace

from skeverywhere._core.digits import EPS
from skeverywhere._core.objective import objective
from skeverywhere._core.problem import Problem, Solution
from skeverywhere._core.robust import tails_of


def drawn_in(problem: Problem, n_spreads: float) -> Problem | None:
    """Return the problem with no target further out than this, unless it has none already."""
    task, moved = problem.task, {}
    if tails_of(task.loss) is None:
        return None
    low, high = (task.baseline[0] + side * n_spreads * task.spread for side in (-1, 1))
    for key, term in problem.in_force.items():
        if term.constant == 1 and tails_of(term.loss) and not term.hard:
            target = term.target.clamp(low, high)
            if problem.group.largest(float(not target.equal(term.target))):
                moved[key] = replace(term, target=target)
    return replace(problem, terms={**problem.terms, **moved}) if moved else None


def better(problem: Problem, solution: Solution, nearer: Solution) -> Solution:
    """Take the second solve's model unless it is worse, as it is if the far targets are right."""
    first, second = (objective(problem, each.function) for each in (solution, nearer))
    if nearer.advice or second > first * (1 + 16 * EPS):
        return solution
    return replace(solution, function=nearer.function, multipliers=nearer.multipliers)
