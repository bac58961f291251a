"""The start of a gradient-based fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from skeverywhere._core.problem import OBJECTIVE, Problem, Solution
from skeverywhere._core.rows import DenseRows
from skeverywhere.models.base import Model
from skeverywhere.models.linear import Linear
from skeverywhere.models.moments import column_moments
from skeverywhere.models.network import Network
from skeverywhere.solvers.base import Settings
from skeverywhere.solvers.training.linear import TrainableLinear
from skeverywhere.solvers.training.network import TrainableNetwork
from skeverywhere.solvers.training.randomness import seeded
from skeverywhere.solvers.training.terms import LiveProblem
from skeverywhere.solvers.training.trainable import Trainable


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
    if objective is None or problem.task.is_classification:
        return problem
    targets = DenseRows(objective.target.numpy())
    mean, variance = column_moments(targets, objective.weight, problem.group)
    if not variance.any():
        return problem
    task = replace(problem.task, baseline=mean, spread=math.sqrt(variance.mean()))
    return replace(problem, task=task)


@contextmanager
def live_problem(
    problem: Problem, model: Model, start: Solution | None, settings: Settings
) -> Iterator[LiveProblem]:
    """Put a problem on the device, with gradients on and random draws that follow the seed."""
    problem = _on_the_objectives_scale(problem)
    is_random = isinstance(model, Network) and model._draws_random_numbers
    randomness = seeded(settings.seed, settings.device) if is_random else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), randomness:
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
