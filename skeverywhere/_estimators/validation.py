"""Checks of an estimator's parameters."""

import copy
import math
import secrets
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from sklearn.base import clone
from sklearn.utils import check_random_state

from skeverywhere._core.checks import check_choice, check_count, check_number, is_function
from skeverywhere._fitting.automatic import ALPHA
from skeverywhere._fitting.spec import Spec, Targets
from skeverywhere._models.base import Model
from skeverywhere._models.boosting import Boosting
from skeverywhere._models.estimator import EstimatorModel
from skeverywhere._models.kernel import Kernel
from skeverywhere._models.linear import Linear
from skeverywhere._models.mlp import MLP
from skeverywhere._models.module import Module
from skeverywhere._models.spline import Spline
from skeverywhere._solvers.selection import candidate_solvers
from skeverywhere._table.columns import unwrap_tensor
from skeverywhere.box import Box
from skeverywhere.constraints import Constraint
from skeverywhere.objectives import Objective
from skeverywhere.requirements import Requirement
from skeverywhere.tolerances import is_auto

MODELS: dict[str, type[Model]] = {
    "linear": Linear,
    "spline": Spline,
    "kernel": Kernel,
    "mlp": MLP,
    "boosting": Boosting,
}


def resolve_model(model: Any) -> Model:
    """Return the kind of model that the estimator's `model` stands for."""
    if isinstance(model, Model):
        return model
    if isinstance(model, torch.nn.Module):
        return Module(model)
    if hasattr(model, "fit") and not isinstance(model, type):
        return EstimatorModel(model)
    if isinstance(model, str) and model in MODELS:
        return MODELS[model]()
    raise ValueError(
        "model must be 'linear', 'kernel', 'mlp', 'spline', 'boosting', Kernel(...), MLP(...), "
        "Spline(...), Boosting(...), Polynomial(...), Module(...), a torch.nn.Module or a "
        f"scikit-learn estimator; got {model!r}."
    )


def check_bound(tolerance: Any, gamma: Any) -> None:
    """Check the form of the error bound. Per-row values are checked when they are computed."""
    if not is_auto(gamma):
        check_number("gamma", gamma, infinite=True)
    if isinstance(tolerance, Real):
        check_number("tolerance", tolerance, infinite=True)
    elif not (
        (isinstance(tolerance, str) and tolerance in ("auto", "quantile", "smallest"))
        or tolerance is None
        or is_function(tolerance)
        or isinstance(tolerance, Mapping)
    ):
        raise ValueError(
            "tolerance must be a number, 'auto', 'quantile', 'smallest', None, Relative(...), a "
            "dict by class or by target, or a function (X, y) -> one number per row; got "
            f"{tolerance!r:.60}."
        )


def warn_if_no_bound(tolerance: Any) -> None:
    """Warn a caller who varies gamma where it has nothing to act on."""
    if tolerance is None or (isinstance(tolerance, Real) and tolerance == math.inf):
        warnings.warn(
            f"With tolerance={tolerance} there is no error bound, so gamma changes nothing. Give a "
            "tolerance, or tune a constraint's own gamma in GridSearchCV, as "
            "constraints__name__gamma.",
            stacklevel=4,
        )


def make_spec(given: Mapping[str, Any], defaults: Mapping[str, Any], targets: Targets) -> Spec:
    """Freeze parameters, or raise a ValueError for the first that no data could make right."""
    model = resolve_model(given["model"])
    preprocessor, objective = given["preprocessor"], given["objective"]
    alpha = None if is_auto(given["alpha"]) else check_number("alpha", given["alpha"])
    if (quantile := check_number("tolerance_quantile", given["tolerance_quantile"])) > 1:
        raise ValueError(f"tolerance_quantile must be at most 1; got {quantile}.")
    for flag in ("fit_intercept", "warm_start", "distributed"):
        check_choice(flag, given.get(flag, False), [False, True])
    if not isinstance(given["verbose"], bool):
        check_count("verbose", given["verbose"], minimum=0)
    is_transformer = hasattr(preprocessor, "transform") and not isinstance(preprocessor, type)
    if preprocessor is not None and not is_transformer:
        raise ValueError(f"preprocessor must be a transformer or None; got {preprocessor!r}.")
    if not (objective is None or is_function(objective) or isinstance(objective, Objective)):
        raise ValueError(
            "objective must be None, StayClose(...), TotalVariation() or a function "
            f"(output, y) -> one loss per row; got {objective!r}."
        )
    named = _cloned_constraints({} if given["constraints"] is None else given["constraints"])
    requirements = {name: c for name, c in named.items() if isinstance(c, Requirement)}
    if not isinstance(given["domain"], Box | None):
        raise ValueError(
            f"domain must be None or a Box, as in Box({{0: (0, 1)}}); got {given['domain']!r:.60}."
        )
    if requirements:
        _check_fits_requirements(model, given)
    model._validate()
    for name in model._ignores:
        # The strength that "auto" stands for is no more of a request than "auto" is.
        if given[name] not in (defaults[name], ALPHA):
            message = (
                f"{name}={given[name]!r} would be ignored by this kind of model. "
                f"Leave it at {defaults[name]!r}, and set it on the model itself."
            )
            if name != "alpha":  # scikit-learn expects any regressor that has an alpha to take one.
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
    return Spec(
        targets=targets,
        model=model,
        solvers=candidate_solvers(given["solver"], model),
        preprocessor=preprocessor,
        objective=objective,
        constraints={name: c for name, c in named.items() if name not in requirements},
        requirements=requirements,
        box=given["domain"],
        alpha=alpha if model._alpha is None else model._alpha,
        intercept=bool(given["fit_intercept"]),
        tolerance_quantile=quantile,
        tol=check_number("tol", given["tol"]),
        max_iter=None if given["max_iter"] is None else check_count("max_iter", given["max_iter"]),
        resumable=bool(given.get("warm_start")),
        device=given["device"],
        seed=draw_seed(given["random_state"]),
        is_seeded=given["random_state"] is not None,
        verbose=bool(given["verbose"]),
    )


def _check_fits_requirements(model: Model, given: Mapping[str, Any]) -> None:
    if isinstance(model, EstimatorModel) or not model._is_tabular:
        raise ValueError(
            "Requirements on the domain need a table of rows, and a linear model, Spline, "
            "Polynomial, Kernel, Boosting or network. Use model='spline' or 'boosting', or check a "
            "model that you have fitted with verify."
        )
    if given.get("distributed"):
        raise ValueError(
            "Requirements on the domain need all rows in one process: set distributed=False."
        )


def _cloned_constraints(constraints: Any) -> dict[str, Any]:
    if not isinstance(constraints, Mapping):
        raise ValueError("constraints must be a dict, such as {'name': Monotonic(...)}, or None.")
    for name, constraint in constraints.items():
        if not isinstance(name, str) or "__" in name:
            raise ValueError(f"A constraint's name must be a string without '__'; got {name!r}.")
        if not isinstance(constraint, Constraint | Requirement):
            raise ValueError(
                f"constraints[{name!r}] must be an Invariance, Monotonic, RequiredCases, "
                f"LinearConstraint, CustomConstraint, or a requirement on the domain such as "
                f"Increasing; got {constraint!r}."
            )
    return {name: clone(constraint) for name, constraint in constraints.items()}


def draw_seed(random_state: Any) -> int:
    """Return a seed, leaving NumPy's global generator and the user's own as they are."""
    if random_state is None:
        return secrets.randbits(31)
    return int(check_random_state(copy.deepcopy(random_state)).randint(2**31 - 1))


def required_targets(y: Any, estimator: Any) -> Any:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    return unwrap_tensor(y)
