"""The format of pickled estimators, and the migrations from older ones.

Format 3 holds the parameters, and the result as plain dicts, each tagged with its kind. Classes may
move or change their names. A new field needs a default on its class, which gives the old behaviour.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.losses import base, deviance, logits, residual
from skeverywhere._core.tasks import Classification, Regression
from skeverywhere._estimators.attributes import FIELDS
from skeverywhere._fitting.encoder import Encoder
from skeverywhere._fitting.result import Predictor, Result
from skeverywhere._forms import spline_basis, spline_features
from skeverywhere._models import (
    boosting,
    estimator,
    kernel,
    linear,
    mlp,
    module,
    monotone,
    polynomial,
)
from skeverywhere._table.domain import Axis, Domain
from skeverywhere.tolerances import Relative

T = TypeVar("T")
State = dict[str, Any]

FORMAT_VERSION = 3
KIND, STORED_FORMAT = "__kind__", "_stored_format"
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
    "spline features": spline_features.SplineFeatures,
    "spline effect": spline_features.Effect,
    "curve basis": spline_basis.CurveBasis,
    "level basis": spline_basis.LevelBasis,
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
    made = cls.__new__(cls)
    setattr(made, STORED_FORMAT, format_version)  # Until `restored` takes it.
    return made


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
    return _with_frames(made, _as_rows) if kind is Result else made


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


def _as_rows(domain: Domain, stored: Any) -> Any:
    if not isinstance(stored, np.ndarray):  # Format 2 has frames.
        return stored
    # A service need not have the library whose frames were used for training.
    container = domain.container if find_spec(domain.container) else "numpy"
    return replace(domain, container=container).rows(stored)


def restored(estimator: object, state: State) -> State:
    """Return an estimator's stored state, with its result as an object of the present format."""
    version = vars(estimator).pop(STORED_FORMAT, 1)
    state = _from_format_1(state) if version == 1 else dict(state)
    if "_result" in state:
        result = from_plain(state["_result"])
        state["_result"] = _from_format_2(result) if version <= 2 else result
    return state


def _from_format_1(state: State) -> State:
    if "_task" not in state:
        return dict(state)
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


@dataclass(frozen=True)
class RelativeNorm:
    """What `Relative` meant for a fit of several targets in formats 1 and 2."""

    relative: Relative

    def __call__(self, X: Any, y: Any) -> np.ndarray:
        return self.relative(X, y if y is None else np.linalg.norm(np.asarray(y, float), axis=1))


def _from_format_2(result: Predictor) -> Predictor:
    if result.task.is_classification or result.task.n_outputs == 1:
        return result

    def of_norm(rule: Any) -> Any:
        return RelativeNorm(rule) if isinstance(rule, Relative) else rule

    constraints = {name: copy.copy(each) for name, each in result.constraints.items()}
    for each in constraints.values():
        each.tolerance = of_norm(each.tolerance)
    return replace(result, rule=of_norm(result.rule), constraints=constraints)
