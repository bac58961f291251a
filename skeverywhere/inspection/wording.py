"""What a requirement asks, and the unit of what it bounds, for plots and reports."""

from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.parameters import Configurable
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.result import Result
from skeverywhere.constraints import (
    CustomConstraint,
    Invariance,
    LinearConstraint,
    Monotonic,
    RequiredCases,
)

TARGET_UNITS = "in the target's units"
SIDES = {"both": "error", "over": "over-prediction", "under": "under-prediction"}
OF_OUTPUTS = {Invariance: "change", Monotonic: "fall", LinearConstraint: "weighted sum"}


class Quantity(NamedTuple):
    """What a tolerance bounds on each row."""

    noun: str
    unit: str

    def __str__(self) -> str:
        return f"{self.noun}, {self.unit}"


def quantity(result: Result, name: str | None) -> Quantity:
    """Name what a constraint on rows measures, or by default the error bound."""
    if name is None:
        if np.ndim(result.tolerance) > 1:
            return Quantity("error of each target", TARGET_UNITS)
        return _error(result.task, result.bounded_loss)
    constraint = result.constraints[name]
    if isinstance(constraint, CustomConstraint):
        return _error(result.task, CallableLoss(constraint.function))
    if isinstance(constraint, RequiredCases):
        if constraint.margin is None:
            return _error(result.task, result.task.loss)
        return Quantity("lead of the best wrong class", "in logits")
    noun = next(noun for kind, noun in OF_OUTPUTS.items() if isinstance(constraint, kind))
    if result.task.is_classification:
        return Quantity(f"{noun} of the score", "in logits")
    return Quantity(f"{noun} of the prediction", result.task.link.unit)


def _error(task: Task, loss: RowLoss) -> Quantity:
    if isinstance(loss, CallableLoss):
        return Quantity(f"value of {described(loss.function)}", "in its own units")
    if task.is_classification:
        return Quantity("log loss", "in nats")
    noun = "error's norm" if task.n_outputs > 1 else SIDES[loss.side]
    return Quantity(noun, TARGET_UNITS)


def described(value: Any) -> str:
    """Return a repr that is on one line, and without rows, `gamma` or memory addresses."""
    if isinstance(value, Configurable):
        given = value.get_params(deep=False)
        changed = (
            f"{name}={text}"
            for name, parameter in signature(type(value)).parameters.items()
            if name in given.keys() - {"X", "y", "gamma"}
            and (text := described(given[name])) != described(parameter.default)
        )
        return f"{type(value).__name__}({', '.join(changed)})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(described, value))}]"
    if callable(value) and not isinstance(value, BaseEstimator):
        return f"{getattr(value, '__name__', type(value).__name__)}(...)"
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return " ".join(map(str.strip, text.splitlines()))
