"""Checks of an estimator's parameters and of its input."""

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array

from skeverywhere._core.checks import check_choice, check_count, check_number, is_function
from skeverywhere._core.rows import is_numeric_array, unwrap_tensor
from skeverywhere._core.sklearn_private import check_sample_weight
from skeverywhere.constraints import Constraint
from skeverywhere.models.base import Model
from skeverywhere.models.estimator import EstimatorModel
from skeverywhere.models.kernel import Kernel
from skeverywhere.models.linear import Linear
from skeverywhere.models.mlp import MLP
from skeverywhere.models.module import Module
from skeverywhere.objectives import Objective

MODELS: dict[str, type[Model]] = {"linear": Linear, "kernel": Kernel, "mlp": MLP}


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
        "model must be 'linear', 'kernel', 'mlp', Kernel(...), MLP(...), Module(...), a "
        f"torch.nn.Module or a scikit-learn estimator; got {model!r}."
    )


def check_bound(tolerance: Any, gamma: Any) -> None:
    """Check the form of the error bound. Per-row values are checked when they are computed."""
    check_number("gamma", gamma, infinite=True)
    if isinstance(tolerance, Real):
        check_number("tolerance", tolerance, infinite=True)
    elif not (
        is_auto(tolerance)
        or tolerance is None
        or is_function(tolerance)
        or isinstance(tolerance, Mapping)
    ):
        raise ValueError(
            "tolerance must be a number, 'auto', None, Relative(...), {class: number}, or a "
            f"function (X, y) -> one number per row; got {tolerance!r:.60}."
        )


def is_auto(tolerance: Any) -> bool:
    return isinstance(tolerance, str) and tolerance == "auto"


def check_parameters(estimator: Any, model: Model) -> None:
    """Raise a ValueError for the first parameter that no data could make right."""
    check_bound(estimator.tolerance, estimator.gamma)
    check_number("alpha", estimator.alpha)
    check_number("tol", estimator.tol)
    if check_number("tolerance_quantile", estimator.tolerance_quantile) > 1:
        raise ValueError(
            f"tolerance_quantile must be at most 1; got {estimator.tolerance_quantile}."
        )
    if estimator.max_iter is not None:
        check_count("max_iter", estimator.max_iter)
    for flag in ("fit_intercept", "warm_start"):
        check_choice(flag, getattr(estimator, flag), [False, True])
    if not isinstance(estimator.verbose, bool):
        check_count("verbose", estimator.verbose, minimum=0)
    preprocessor, objective = estimator.preprocessor, estimator.objective
    is_transformer = hasattr(preprocessor, "transform") and not isinstance(preprocessor, type)
    if preprocessor is not None and not is_transformer:
        raise ValueError(f"preprocessor must be a transformer or None; got {preprocessor!r}.")
    if not (objective is None or is_function(objective) or isinstance(objective, Objective)):
        raise ValueError(
            "objective must be None, StayClose(...), TotalVariation() or a function "
            f"(output, y) -> one loss per row; got {objective!r}."
        )
    _check_constraints(estimator.constraints)
    model._validate()
    for name in model._ignores:
        default = inspect.signature(type(estimator)).parameters[name].default
        if getattr(estimator, name) != default:
            raise ValueError(
                f"{name}={getattr(estimator, name)!r} would be ignored by this kind of model. "
                f"Leave it at {default!r}, and set it on the model itself."
            )


def _check_constraints(constraints: Any) -> None:
    if constraints is None:
        return
    if not isinstance(constraints, Mapping):
        raise ValueError("constraints must be a dict, such as {'name': Monotonic(...)}, or None.")
    for name, constraint in constraints.items():
        if not isinstance(name, str) or "__" in name:
            raise ValueError(f"A constraint's name must be a string without '__'; got {name!r}.")
        if not isinstance(constraint, Constraint):
            raise ValueError(
                f"constraints[{name!r}] must be an Invariance, Monotonic, RequiredCases or "
                f"CustomConstraint; got {constraint!r}."
            )


def raw_rows(X: Any, model: Model, preprocessed: bool) -> Any:
    """Return `X` in a form that can be indexed. Frames, strings and NaN stay as they are."""
    X = unwrap_tensor(X)
    if sparse.issparse(X):
        return X.tocsr()
    if not model._is_tabular or is_numeric_array(X, 2):
        return X
    if hasattr(X, "columns") or hasattr(X, "iloc"):
        return X
    if preprocessed and isinstance(X, list | tuple):
        return X  # It may hold texts or dicts.
    return check_array(
        X,
        dtype=None,
        ensure_all_finite=False,
        ensure_2d=not preprocessed,
        allow_nd=True,
        input_name="X",
    )


def required_targets(y: Any, estimator: Any) -> Any:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    return unwrap_tensor(y)


def check_weights(sample_weight: Any, y: np.ndarray) -> np.ndarray | None:
    """Return row weights as float64, or None if there are none."""
    if sample_weight is None:
        return None
    weights = check_sample_weight(
        unwrap_tensor(sample_weight), y, dtype=np.float64, ensure_non_negative=True
    )
    if not weights.any():
        raise ValueError("sample_weight is zero on every row; at least one must be non-zero.")
    if weights.max() > np.finfo(np.float64).max / len(weights):
        raise ValueError("sample_weight is too large to add up. Divide it by its largest value.")
    return weights
