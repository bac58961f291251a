"""Keeps an estimator's own settings from working against the multipliers in its weights."""

from collections.abc import Iterator
from inspect import Parameter, signature
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state
from sklearn.utils.validation import has_fit_parameter

from skeverywhere._core.problem import Problem

BALANCED = ("balanced", "balanced_subsample")
AUTO_STOPPING = 10_000  # Above this many rows, HistGradientBoosting's "auto" means True.


def takes_weights(estimator: Any) -> bool:
    """Say whether `fit` takes `sample_weight`, by name or as a keyword that it passes on."""
    kinds = (parameter.kind for parameter in signature(estimator.fit).parameters.values())
    passes_on = Parameter.VAR_KEYWORD in kinds and not isinstance(estimator, Pipeline)
    return passes_on or has_fit_parameter(estimator, "sample_weight")


def refit(
    estimator: Any, X: Any, y: np.ndarray, weight: np.ndarray, problem: Problem, n_round: int
) -> None:
    """Fit a clone on weights that hold multipliers."""
    given = np.ones(len(problem.y)) if problem.sample_weight is None else problem.sample_weight
    for part, parameters in _parts(estimator):
        if parameters.get("class_weight") in BALANCED:  # It would balance the multipliers away.
            classes = np.unique(problem.y)
            totals = np.bincount(problem.y, given)[classes]
            balanced = totals.mean() / totals
            part.set_params(class_weight=dict(zip(classes.tolist(), balanced, strict=True)))
        if isinstance(parameters.get("max_samples"), float):  # A share of the total weight.
            weight = weight * (given.sum() / weight.sum())
        if _holds_out_rows(parameters, len(y)):  # With one seed, always the same ones.
            seeds = check_random_state(parameters["random_state"]).randint(2**31 - 1, size=n_round)
            part.set_params(random_state=int(seeds[-1]))
    estimator.fit(X, y, sample_weight=weight)


def holds_out_rows(estimator: Any, n_rows: int) -> bool:
    """Say whether early stopping keeps some of the rows out of each fit."""
    return any(_holds_out_rows(parameters, n_rows) for _, parameters in _parts(estimator))


def _holds_out_rows(parameters: dict[str, Any], n_rows: int) -> bool:
    stops = parameters.get("early_stopping", parameters.get("n_iter_no_change"))
    stops = n_rows > AUTO_STOPPING if stops == "auto" else stops
    return bool(stops and parameters.get("validation_fraction") and "random_state" in parameters)


def _parts(estimator: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the estimator and those inside it, each with its own parameters."""
    for part in [estimator, *estimator.get_params().values()]:
        if hasattr(part, "get_params") and not isinstance(part, type):
            yield part, part.get_params(deep=False)
