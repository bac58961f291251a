"""A problem's objective and violations, measured through the code that `predict` uses."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from skeverywhere._core.problem import Function, Key, Outputs, Problem, Term, output_cache


def violations(term: Term, outputs: Outputs) -> np.ndarray:
    """Return max(0, error − tolerance) for each row of a term."""
    if term.tolerance is None:
        return np.zeros(len(term))
    excess = term.loss.error(term.combine(outputs), term.target) - term.tolerance
    # An error that is not a number has not been shown to be small.
    excess.nan_to_num_(nan=math.inf, posinf=math.inf, neginf=0.0).clamp_(min=0)
    return excess.masked_fill_(term.tolerance.isinf(), 0.0).numpy()


def holds(problem: Problem, outputs: Outputs) -> bool:
    """Say whether every hard constraint holds."""
    hard = (term for term in problem.terms.values() if term.hard)
    return not problem.group.total(any(violations(term, outputs).any() for term in hard))


def penalty(problem: Problem, function: Function) -> float:
    return problem.alpha / 2 * function.squared_norm()


def cost_and_complementarity(
    problem: Problem, outputs: Outputs, multipliers: Mapping[Key, np.ndarray]
) -> tuple[float, float]:
    """Return the objective without its penalty and its hard constraints, and complementarity."""
    cost = complementarity = 0.0
    for key, term in problem.terms.items():
        losses = term.loss.value(term.combine(outputs), term.target)
        if term.cost:
            cost += term.cost * (term.weight * losses).sum().item()
        if not term.constrained:
            continue
        excess = (losses - term.threshold).masked_fill_(term.threshold.isinf(), 0.0)
        excess *= term.weight
        hinge = 0.0 if term.hard else term.gamma * excess.clamp(min=0).sum().item()
        cost += hinge
        complementarity += hinge
        if key in multipliers:
            complementarity -= torch.dot(torch.from_numpy(multipliers[key]), excess).item()
    return problem.group.total(cost), problem.group.total(complementarity)


def objective(problem: Problem, function: Function) -> float:
    """Return the objective, which is infinite where a hard constraint fails."""
    outputs = output_cache(function)
    if not holds(problem, outputs):
        return math.inf
    return cost_and_complementarity(problem, outputs, {})[0] + penalty(problem, function)
