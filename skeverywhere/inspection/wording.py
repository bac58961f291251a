"""What a requirement asks, and the unit of what it bounds, for plots and reports."""

from collections.abc import Mapping
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.parameters import Configurable
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.result import Result
from skeverywhere._table.values import column_words
from skeverywhere.constraints import (
    Constraint,
    CustomConstraint,
    Invariance,
    LinearConstraint,
    Monotonic,
    RequiredCases,
)
from skeverywhere.tolerances import Relative
from skeverywhere.transforms import Shift, Swap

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


def statement(constraint: Constraint, measured: Quantity) -> str:
    """Say in plain words what a constraint on rows asks."""
    size = getattr(constraint, "tolerance", 0)
    if (margin := getattr(constraint, "margin", None)) is not None:
        size = -margin
    words = f"the {measured.noun} is at most {amount(size)}, {measured.unit}"
    if not constraint._transforms:
        return f"{words}, on {'each given case' if constraint._has_own_rows else 'each row'}"
    changes = list(map(_change, constraint._transforms))
    if isinstance(constraint, LinearConstraint):
        parts = map("{:g} for the row where {}".format, constraint.coefficients, changes)
        return f"{words}, with the weights {' and '.join(parts)}"
    return f"{words}, when {' or when '.join(changes)}"


def amount(tolerance: Any) -> str:
    """Name a tolerance in plain words."""
    match tolerance:
        case Real():
            return f"{tolerance:.6g}"
        case Relative(fraction=Real()):
            least = f" or {tolerance.minimum:g}, whichever is more" * bool(tolerance.minimum)
            return f"{100 * tolerance.fraction:.6g}% of the target{least}"
        case Mapping():
            return " and ".join(f"{amount(size)} for {key!r}" for key, size in tolerance.items())
    return "the row's own tolerance"


def _change(transform: Any) -> str:
    match transform:
        case None:
            return "nothing changes"
        case Shift():
            return f"{column_words(transform.column)} moves by {transform.by}"
        case Swap():
            return " and ".join(
                f"{column_words(column)} goes "
                + " or ".join(f"from {old!r} to {new!r}" for old, new in pairs.items())
                for column, pairs in transform.mapping.items()
            )
    return f"the row goes through {described(transform).removesuffix('(...)')}"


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
