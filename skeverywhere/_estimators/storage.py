"""The formats of pickled estimators. This is the only code that knows about old ones.

Format 2 holds the parameters, and the result as plain dicts, each tagged with its kind. Classes may
move or change their names. To change their fields, raise the version and add a migration.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.losses import base, deviance, logits, residual
from skeverywhere._core.tasks import Classification, Regression
from skeverywhere._estimators.attributes import FIELDS
from skeverywhere._fitting.encoder import Encoder
from skeverywhere._fitting.result import Predictor, Result
from skeverywhere._table.domain import Axis, Domain
from skeverywhere.models import (
    boosting,
    estimator,
    kernel,
    linear,
    mlp,
    module,
    monotone,
    polynomial,
)
from skeverywhere.models.spline import basis, features

T = TypeVar("T")
State = dict[str, Any]

FORMAT_VERSION = 2
KIND = "__kind__"
KINDS: dict[str, type] = {
    "result": Result,
    "predictor": Predictor,
    "encoder": Encoder,
    "domain": Domain,
    "axis": Axis,
    "regression": Regression,
    "classification": Classification,
    "squared error": residual.SquaredError,
    "absolute error": residual.AbsoluteError,
    "huber error": residual.HuberError,
    "pinball loss": residual.PinballLoss,
    "poisson deviance": deviance.PoissonDeviance,
    "gamma deviance": deviance.GammaDeviance,
    "binary log loss": logits.BinaryLogLoss,
    "multinomial log loss": logits.MultinomialLogLoss,
    "callable loss": base.CallableLoss,
    "linear model": linear.Linear,
    "estimator model": estimator.EstimatorModel,
    "linear function": linear.LinearFunction,
    "identity": linear.Identity,
    "kernel features": kernel.KernelFeatures,
    "similarity": kernel.Similarity,
    "chebyshev features": polynomial.ChebyshevFeatures,
    "spline features": features.SplineFeatures,
    "spline effect": features.Effect,
    "curve basis": basis.CurveBasis,
    "level basis": basis.LevelBasis,
    "average": estimator.AverageFunction,
    "boosted trees": boosting.BoostedFunction,
    "mlp": mlp.MLPFunction,
    "monotone perceptron": monotone.MonotonePerceptron,
    "module": module.ModuleFunction,
}
TAGS = {kind: tag for tag, kind in KINDS.items()}


def new_estimator(cls: type[T], format_version: int) -> T:
    """Begin to unpickle an estimator. This runs before any of its state is read."""
    if format_version > FORMAT_VERSION:
        raise ValueError(
            f"This {cls.__name__} was stored in format {format_version}, and this version of "
            f"skeverywhere reads formats up to {FORMAT_VERSION}. Upgrade skeverywhere to open it."
        )
    return cls.__new__(cls)


def to_plain(value: Any) -> Any:
    """Replace our private objects by dicts."""
    if type(value) is Result:
        value = _with_frames(value, Domain.points)
    if type(value) in TAGS:
        fields = value._asdict() if hasattr(value, "_asdict") else value.__getstate__() or {}
        return {KIND: TAGS[type(value)]} | {k: to_plain(v) for k, v in fields.items()}
    if type(value) is dict:  # Such as a torch module's children.
        return {key: to_plain(item) for key, item in value.items()}
    return tuple(map(to_plain, value)) if type(value) is tuple else value


def from_plain(value: Any) -> Any:
    if type(value) is not dict:
        return tuple(map(from_plain, value)) if type(value) is tuple else value
    fields = {key: from_plain(item) for key, item in value.items()}
    if KIND not in fields:
        return fields
    kind = KINDS[fields.pop(KIND)]
    if issubclass(kind, tuple):
        return kind(**fields)
    made: Any = object.__new__(kind)
    getattr(made, "__setstate__", vars(made).update)(fields)
    return _with_frames(made, _restored) if kind is Result else made


def _with_frames(result: Result, convert: Callable[[Domain, Any], Any]) -> Result:
    """Convert the frames of points of the domain. skops can store them only as coordinates."""
    domain, certificate = result.encoder.domain, result.certificate
    if domain is None or domain.container == "numpy":
        return result
    found = {
        name: Bunch(**each | {"points_": convert(domain, each.points_)})
        for name, each in result.by_constraint.items()
        if "points_" in each
    }
    verdicts = {
        name: each if each.rows is None else replace(each, rows=convert(domain, each.rows))
        for name, each in certificate.verdicts.items()
    }
    certificate = replace(certificate, verdicts=verdicts)
    return replace(result, by_constraint={**result.by_constraint, **found}, certificate=certificate)


def _restored(domain: Domain, stored: Any) -> Any:
    return domain.rows(stored) if isinstance(stored, np.ndarray) else stored  # Format 2 has frames.


def migrated(state: State) -> State:
    """Return an estimator's state in the present format."""
    if "_task" not in state:
        return state
    state = dict(state)
    encoder, asked = state.pop("_encoder"), state.pop("_requirements")
    columns = {name: state.pop(name) for name in list(state) if name.endswith("_in_")}
    fields = {field: state.pop(name) for name, field in FIELDS.items() if name in state}
    fields |= {"encoder": Encoder(**vars(encoder), columns=columns), "task": state.pop("_task")}
    fields.update(bounded_loss=asked.loss, rule=asked.tolerance, constraints=asked.constraints)
    if "certificate" not in fields:  # A callback's snapshot.
        return state | {"_result": Predictor(**fields)}
    fields |= {"sample_weight": state.pop("_sample_weight"), "resume": state.pop("_resume")}
    fields.setdefault("gamma", state.get("gamma"))
    return state | {"_result": Result(**fields)}


# Format 1 names classes by their paths, and unpickling imports them before any migration runs.
MOVED = {
    "skeverywhere._estimators.compilation.Requirements": SimpleNamespace,
    "skeverywhere._estimators.encoder.Encoder": SimpleNamespace,
}
for path, stand_in in MOVED.items():
    home, _, name = path.rpartition(".")
    setattr(sys.modules.setdefault(home, ModuleType(home)), name, stand_in)
