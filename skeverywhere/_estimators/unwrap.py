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
from skeverywhere._readers.registry import Reading, black_box, package_of, reading_of

METHODS = {"predict", "predict_proba", "decision_function"}
ONE_PER_TARGET = (MultiOutputRegressor, MultiOutputClassifier, RegressorChain, ClassifierChain)


class Fit(NamedTuple):
    """A fitted estimator of ours, its result, and rows as the steps before it hand them over."""

    estimator: BasePointwiseConstrained
    result: Result
    X: Table


def layers(estimator: BaseEstimator) -> list[BaseEstimator]:
    """Return the wrappers on the way in, and last the innermost estimator."""
    if isinstance(estimator, FrozenEstimator):
        return [estimator, *layers(estimator.estimator)]
    if isinstance(estimator, Pipeline):
        return [estimator, *layers(estimator.steps[-1][1])]
    if hasattr(estimator, "best_estimator_"):
        return [estimator, *layers(estimator.best_estimator_)]
    if hasattr(estimator, "shifted_estimator_"):
        return [estimator, estimator.shifted_estimator_]
    return [estimator]


def innermost(estimator: BaseEstimator) -> tuple[list[Transformer], BaseEstimator]:
    """Return the transformers on the way in, and the innermost estimator."""
    *wrappers, inner = layers(estimator)
    steps = (step for each in wrappers if isinstance(each, Pipeline) for _, step in each.steps[:-1])
    return [step for step in steps if hasattr(step, "transform")], inner


def read_through(estimator: BaseEstimator) -> Reading:
    """Read the innermost model, unless something on the way in may predict in its own way."""
    *wrappers, inner = every = layers(estimator)
    strangers = [each for each in wrappers if package_of(each) != "sklearn"]
    strangers += [each for each in every if METHODS & getattr(each, "__dict__", {}).keys()]
    return black_box(strangers[0]) if strangers else reading_of(inner)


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
