"""Finds our estimator inside pipelines and fitted searches, and the rows that it sees there."""

from typing import NamedTuple

from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skeverywhere._core.rows import Table
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.spec import Transformer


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


def locate(estimator: BaseEstimator) -> tuple[list[Transformer], BasePointwiseConstrained]:
    """Return the transformers on the way in, and our estimator, fitted or not."""
    transformers, inner = innermost(estimator)
    if not isinstance(inner, BasePointwiseConstrained):
        hint = " Fit the search first, with refit set." if hasattr(inner, "refit") else ""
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
