"""A problem's objective and violations, measured through the code that `predict` uses."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.problem import (
    ExactFunction,
    Function,
    Key,
    Outputs,
    Problem,
    Term,
    output_cache,
)


def violation(error: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Return max(0, error − tolerance). An error that is NaN has not been shown to be small."""
    violated = ~(error <= tolerance) & (tolerance < math.inf)
    excess = np.subtract(error, tolerance, out=np.zeros(len(error)), where=violated)
    return np.fmin(excess, math.inf, out=excess)


def violations(term: Term, outputs: Outputs) -> np.ndarray:
    if term.tolerance is None:
        return np.zeros(len(term))
    return violation(term.errors(outputs).numpy(), term.tolerance.numpy())


def hinge_and_complementarity(
    excess: Tensor, multipliers: Tensor | float, gamma: float
) -> tuple[Tensor, Tensor]:
    """Return each row's gamma·max(g, 0), which is 0 for a hard bound, and that less λ·g."""
    hinge = excess.clamp(min=0).mul_(gamma) if gamma < math.inf else torch.zeros_like(excess)
    return hinge, hinge - excess * multipliers


def holds(problem: Problem, outputs: Outputs) -> bool:
    """Say whether every hard constraint holds."""
    return not problem.group.total(any(violations(t, outputs).any() for t in problem.hard.values()))


def penalty(problem: Problem, function: Function) -> float:
    if problem.penalty_scale is None:
        norm = function.squared_norm()
    else:
        norm = float(np.square(cast(ExactFunction, function).coef * problem.penalty_scale).sum())
    return problem.group.broadcast(problem.alpha / 2 * norm)


def cost_and_complementarity(
    problem: Problem, outputs: Outputs, multipliers: Mapping[Key, np.ndarray]
) -> tuple[float, float]:
    """Return the objective without its penalty and its hard constraints, and complementarity."""
    cost = complementarity = 0.0
    for key, term in problem.terms.items():
        losses = term.losses(outputs)
        if term.cost:
            cost += term.cost * (term.weight * losses).sum().item()
        if not term.constrained:
            continue
        excess = (losses - term.threshold).masked_fill_(term.threshold.isinf(), 0.0)
        known = torch.from_numpy(multipliers[key]) if key in multipliers else 0.0
        hinge, gap = hinge_and_complementarity(excess.mul_(term.weight), known, term.gamma)
        cost, complementarity = cost + hinge.sum().item(), complementarity + gap.sum().item()
    return problem.group.total(cost), problem.group.total(complementarity)


def objective(problem: Problem, function: Function) -> float:
    """Return the objective, which is infinite where a hard constraint fails."""
    outputs = output_cache(function)
    if not holds(problem, outputs):
        return math.inf
    return cost_and_complementarity(problem, outputs, {})[0] + penalty(problem, function)
