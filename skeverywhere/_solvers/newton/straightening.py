"""Hard bounds, restated with equal weights and, on one output, as linear inequalities.

r² ≤ c is ±r ≤ √c, a bound on the log loss of two classes is a margin, and one on a mean is one on
its log. The feasible models are the same, but the gradient of a linear inequality does not vanish
with the tolerance, and Newton's method does not have to follow a curve. Weights mean nothing to a
hard bound, and a light row would need a multiplier as large as its weight is small.
"""

from dataclasses import replace

from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import SmoothLoss
from skeverywhere._core.problem import OBJECTIVE, Key, Problem, Term
from skeverywhere._core.sample import equal_weights


def straighten_term(term: Term, relax: bool = False) -> tuple[Term, Tensor | None]:
    """Return the bound without its cost, and the factor by which that scales its multipliers."""
    line = None
    if isinstance(term.loss, SmoothLoss) and term.tolerance is not None:
        line = term.loss.straightened(term.tolerance, term.target)
        line = line or (term.loss.relaxed(term.tolerance) if relax else None)
    if line is None:
        return replace(term, cost=0.0), None
    slope = line.slope.masked_fill(line.tolerance.isinf(), 1.0)
    target = term.target if line.target is None else line.target
    return replace(term, loss=line.loss, target=target, tolerance=line.tolerance, cost=0.0), slope


def equally_weighted(term: Term, group: Group) -> Term:
    """Return the term with one weight for all its rows, or the term itself if it has that."""
    if group.largest(term.weight.max().item()) == -group.largest(-term.weight.min().item()):
        return term
    return replace(term, weight=equal_weights(len(term), group))


def straighten(problem: Problem) -> tuple[Problem, dict[Key, Tensor]]:
    """Return an equivalent problem, and the factors on the changed terms' multipliers."""
    terms, slopes = dict(problem.terms), {}
    for key, term in problem.hard.items():
        even = equally_weighted(term, problem.group)
        bound, slope = straighten_term(even)
        if even is not term:
            slope = term.weight / even.weight * (1.0 if slope is None else slope)
        if slope is not None:
            terms[key], slopes[key] = bound, slope
            if term.cost:
                terms[OBJECTIVE, 0] = replace(term, tolerance=None, gamma=0.0)
    return replace(problem, terms=terms), slopes
