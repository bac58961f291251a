"""Finds our estimator inside pipelines and fitted searches, and the rows that it sees there."""

from typing import NamedTuple

from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.multioutput import (
    ClassifierChain,
    MultiOutputClassifier,
    MultiOutputRegressor,
    RegressorChain,
)
from sklearn.pipeline import Pipeline

from skeverywhere._core.rows import Table
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.spec import Transformer

ONE_PER_TARGET = (MultiOutputRegressor, MultiOutputClassifier, RegressorChain, ClassifierChain)


class Fit(NamedTuple):
    """A fitted estimator of ours, its result, and rows as the steps before it hand them over."""

    estimator: BasePointwiseConstrained
    result: Result
    X: Table


def innermost(estimator: BaseEstimator) -> tuple[list[Transformer], BaseEstimator]:
    """Return the transformers on the way in, and the innermost estimator."""
    transformers = []
    while True:
        if isinstance(estimator, FrozenEstimator):
            estimator = estimator.estimator
        elif isinstance(estimator, Pipeline):
            *head, estimator = (step for _, step in estimator.steps)
            transformers += [step for step in head if hasattr(step, "transform")]
        elif hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            return transformers, estimator


def is_constrained(estimator: BaseEstimator) -> bool:
    return isinstance(innermost(estimator)[1], BasePointwiseConstrained)


def check_measurable(estimator: BaseEstimator) -> None:
    """Refuse a wrapper whose errors, taken from its predictions, are not those that ours bounds."""
    inner, has_own_units = innermost(estimator)[1], False
    while isinstance(inner, TransformedTargetRegressor):
        inner, has_own_units = innermost(getattr(inner, "regressor_", None))[1], True
    parts = getattr(inner, "estimators_", []) if isinstance(inner, ONE_PER_TARGET) else []
    if any(map(_holds_ours, parts)):
        raise TypeError(
            f"{type(inner).__name__} bounds each target apart, and this would measure them "
            "together. Pass each of its estimators_, with its own column of y."
        )
    if has_own_units and getattr(inner, "side", "both") != "both":
        raise TypeError(
            "TransformedTargetRegressor hides a one-sided bound, and this would count both sides. "
            "Pass its regressor_, with y as its transformer_ makes it."
        )


def _holds_ours(estimator: BaseEstimator) -> bool:
    parts = [estimator, *estimator.get_params().values()]
    return any(isinstance(part, BasePointwiseConstrained) for part in parts)


def locate(estimator: BaseEstimator) -> tuple[list[Transformer], BasePointwiseConstrained]:
    """Return the transformers on the way in, and our estimator, fitted or not."""
    transformers, inner = innermost(estimator)
    if not isinstance(inner, BasePointwiseConstrained):
        hint = " Fit the search first, with refit set." if hasattr(inner, "refit") else ""
        if isinstance(inner, (TransformedTargetRegressor, *ONE_PER_TARGET)):
            hint = " Pass the estimator inside it, with the targets that it gets there."
        raise TypeError(
            "Expected a PointwiseConstrainedRegressor or PointwiseConstrainedClassifier, alone, "
            f"at the end of a Pipeline or in a fitted search; found {type(inner).__name__}.{hint}"
        )
    return transformers, inner


def unwrap(estimator: BaseEstimator, X: Table = None) -> Fit:
    """The one way in which metrics, inspection and model selection reach a result."""
    transformers, inner = locate(estimator)
    if X is not None:
        for transformer in transformers:
            X = transformer.transform(X)
    return Fit(inner, inner._fitted(X), X)
