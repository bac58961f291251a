"""The start of a gradient-based fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from skeverywhere._core.losses.base import CallableLoss
from skeverywhere._core.problem import OBJECTIVE, Problem, Solution
from skeverywhere._core.rows import DenseRows
from skeverywhere._core.tasks import Task
from skeverywhere._models.base import Model
from skeverywhere._models.linear import Linear
from skeverywhere._models.moments import column_moments
from skeverywhere._models.network import Network
from skeverywhere._solvers.base import Settings
from skeverywhere._solvers.training.linear import TrainableLinear
from skeverywhere._solvers.training.network import TrainableNetwork
from skeverywhere._solvers.training.randomness import seeded
from skeverywhere._solvers.training.terms import LiveProblem, typical_change
from skeverywhere._solvers.training.trainable import Trainable


def objection_to(model: Model) -> str | None:
    """Say why a model cannot be trained by its gradient."""
    if isinstance(model, Linear | Network):
        return None
    return "it needs a linear, kernel or torch model; use 'reweight' for a scikit-learn estimator"


def _on_the_objectives_scale(problem: Problem) -> Problem:
    """Take a regressor's scale from the predictions that its objective asks it to keep.

    The training rows of a fine-tuning may be too few to say anything about it.
    """
    objective = problem.terms.get((OBJECTIVE, 0))
    if objective is None or not problem.task.outputs_are_predictions:
        return problem
    targets = DenseRows(objective.target.numpy())
    mean, variance = column_moments(targets, objective.weight, problem.group)
    if not variance.any():
        return problem
    task = replace(problem.task, baseline=mean, spread=math.sqrt(variance.mean()))
    return replace(problem, task=task)


def _through_the_link(problem: Problem) -> Problem:
    """Shrink a regressor's scale where a user's loss reads the outputs through a link.

    Under exp(output), the mean target is a start from which no optimiser returns.
    """
    task, objective = problem.task, problem.objective
    if task.is_classification or not isinstance(objective.loss, CallableLoss):
        return problem

    def mean_loss(shrunk: Task) -> float:
        z = torch.tensor(shrunk.baseline).repeat(len(objective), 1)
        losses = objective.loss.value(z, objective.target.clone()).detach()
        total = problem.group.total((losses * objective.weight).sum().item())
        return math.inf if math.isnan(total) else total

    def shrink(factor: float) -> Task:
        return replace(task, baseline=factor * task.baseline, spread=factor * task.spread)

    def slopes(shrunk: Task) -> np.ndarray:
        own = (term for term in problem.terms.values() if isinstance(term.loss, CallableLoss))
        changes = [typical_change(term, replace(problem, task=shrunk)) for term in own]
        return np.array(changes) / shrunk.spread

    if math.isfinite(first := mean_loss(task)) and first <= mean_loss(shrink(0.9)):
        return problem
    best = min(map(shrink, 0.9 ** np.arange(200)), key=mean_loss)
    is_steep = math.isinf(first) or (slopes(task) > 10 * slopes(best)).any()
    return replace(problem, task=best) if is_steep and math.isfinite(mean_loss(best)) else problem


def with_scales(problem: Problem) -> Problem:
    """Return the problem with the baseline and the spread from which training should start."""
    return _through_the_link(_on_the_objectives_scale(problem))


@contextmanager
def live_problem(
    problem: Problem, model: Model, start: Solution | None, settings: Settings
) -> Iterator[LiveProblem]:
    """Put a problem on the device, with gradients on and random draws that follow the seed."""
    is_random = isinstance(model, Network) and model._draws_random_numbers
    randomness = seeded(settings.seed, settings.device) if is_random else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), randomness:
        problem = with_scales(problem)
        function = None if start is None else start.function
        trainable: Trainable
        if isinstance(model, Network):
            trainable = TrainableNetwork(problem, model, function, settings)
        else:
            assert isinstance(model, Linear)
            trainable = TrainableLinear(problem, model, function, settings)
        live = LiveProblem(problem, trainable)
        if start is not None and trainable.is_warm:
            for key, term in live.terms.items():
                if term.term.constrained and key in start.multipliers:
                    term.start_from(start.multipliers[key])
        yield live
