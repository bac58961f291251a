"""Finds our estimator inside pipelines and fitted searches, and the rows that it sees there."""

from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline


def innermost(estimator: Any) -> tuple[list[Any], Any]:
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


def is_constrained(estimator: Any) -> bool:
    """Say whether `unwrap` would find one of our estimators."""
    # By its method, since the estimators' own classes come later in the order of imports.
    return hasattr(innermost(estimator)[1], "_measure")


def _locate(estimator: Any) -> tuple[list[Any], Any]:
    transformers, inner = innermost(estimator)
    if not is_constrained(inner):
        hint = " Fit the search first, with refit set." if hasattr(inner, "refit") else ""
        raise TypeError(
            "Expected a PointwiseConstrainedRegressor or PointwiseConstrainedClassifier, alone, "
            f"at the end of a Pipeline or in a fitted search; found {type(inner).__name__}.{hint}"
        )
    return transformers, inner


def unwrap(estimator: Any, X: Any = None) -> tuple[Any, Any]:
    """Return our estimator, and `X` as the fitted steps before it hand it over."""
    transformers, inner = _locate(estimator)
    if X is not None:
        for transformer in transformers:
            X = transformer.transform(X)
    return inner, X


def cloned_pipeline(transformers: list[Any]) -> Pipeline:
    return Pipeline([(str(position), clone(step)) for position, step in enumerate(transformers)])


def unwrap_for_fit(estimator: Any, X: Any, y: Any) -> tuple[Any, Any]:
    """Return a clone of our estimator, and `X` after fitting clones of the steps before it."""
    transformers, inner = _locate(estimator)
    if transformers:
        X = cloned_pipeline(transformers).fit_transform(X, y)
    return clone(inner), X
