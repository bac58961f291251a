"""What "auto" comes to, for `gamma`, `tolerance` and `alpha`."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch

from skeverywhere._core.digits import EPS
from skeverywhere._core.losses.base import CallableLoss
from skeverywhere._core.losses.logits import log_probabilities
from skeverywhere._core.problem import Function, Problem, output_cache
from skeverywhere._core.robust import quantile
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.spec import Spec
from skeverywhere._models.linear import Linear, LinearFunction
from skeverywhere._solvers.training.start import with_scales
from skeverywhere._solvers.training.terms import typical_change
from skeverywhere.tolerances import Tolerance, is_auto

GAMMA, ALPHA = 5.0, 1e-4


def chosen_bound(spec: Spec, task: Task, tolerance: Any, gamma: Any) -> tuple[Any, float]:
    """Give gamma a number. A bound that nobody asked for must not bias what they did ask for."""
    if not is_auto(gamma):
        return tolerance, float(gamma)
    asks_otherwise = spec.constraints or spec.requirements or len(task.loss.sides()) > 1
    return (None, 0.0) if is_auto(tolerance) and asks_otherwise else (tolerance, GAMMA)


@torch.inference_mode(False)
@torch.enable_grad()
def chosen_alpha(spec: Spec, problem: Problem) -> float:
    """Return the alpha whose strength is `ALPHA` against a standardised loss."""
    # Logits have no unit, and a network's norm has that of the loss already.
    if problem.task.is_classification or not isinstance(spec.model, Linear):
        return ALPHA
    term, spread = problem.objective, problem.task.spread
    if not isinstance(term.loss, CallableLoss):
        return ALPHA * typical_change(term, problem) / spread**2
    if (scaled := with_scales(problem)).task.spread < spread:  # It reads outputs through a link.
        return ALPHA * typical_change(term, scaled) / scaled.task.spread**2
    losses = (term.loss.value(term.target + e, term.target.clone()) for e in (0, -spread, spread))
    exact, *off = (problem.group.total((term.weight * each).sum().item()) for each in losses)
    rise = abs(max(off) - exact)
    return ALPHA * rise / spread**2 if math.isfinite(rise) else ALPHA  # The solver names the fault.


class OrdinaryErrors:
    """The training errors of an ordinary fit, of which an automatic tolerance is a quantile."""

    def __init__(self, problem: Problem, ordinary: Function, level: float) -> None:
        self._task, self._level, group = problem.task, level, problem.group
        outputs, sides = output_cache(ordinary), list(problem.error_bound.values())
        errors = reduce(np.maximum, (side.errors(outputs).numpy() for side in sides))
        weights = problem.sample_weight
        columns = [errors, np.broadcast_to(1.0, len(errors)) if weights is None else weights]
        if self._task.is_classification:
            log_p = log_probabilities(outputs(problem.train)).numpy()
            columns += [problem.y, -np.expm1(log_p[np.arange(len(errors)), problem.y])]
        if group.size > 1:
            columns = list(map(np.concatenate, zip(*group.gather(columns), strict=True)))
        self._errors, self._weights, *self._classes = columns
        # Even a perfect fit leaves rounding errors, and large columns may cancel in a prediction.
        size = 1e3 * sides[0].target.abs().max().item()
        if isinstance(ordinary, LinearFunction):
            some = problem.train.subset(slice(8))
            size += 100 * self._task.link_slope * ordinary.largest_sum(some)
        self._floor = EPS * (group.largest(size) or 1e3)

    def tolerance(self, name: str) -> Tolerance:
        """Return what "auto" or "quantile" stands for."""
        if not (self._classes and is_auto(name)):
            return self._quantile(self._errors, self._weights)
        # A row pulls on its class's intercept by 1 − p. The classes' pulls balance in the ordinary
        # fit, so bounding the same share of each leaves the intercepts where they are.
        y, pulls = self._classes
        weights = self._weights * np.maximum(pulls, np.finfo(float).tiny / EPS)
        return {
            label: self._quantile(self._errors[y == k], weights[y == k])
            for k, label in enumerate(self._task.labels)
        }

    def are_within(self, tolerance: Any) -> bool:
        """Say whether the ordinary fit meets a result of `tolerance` on every row."""
        if isinstance(tolerance, dict):
            tolerance = np.array(list(tolerance.values()))[self._classes[0]]
        return bool((self._errors <= tolerance).all())

    def _quantile(self, errors: np.ndarray, weights: np.ndarray) -> float:
        if not len(errors):  # A class that only StayClose's reference knows.
            return math.inf
        return max(quantile(errors, self._level, weights), self._floor)
