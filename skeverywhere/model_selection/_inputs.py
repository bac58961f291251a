"""What the paths, the searches and `smallest_tolerance` ask of their arguments."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, indexable

from skeverywhere._core.checks import check_number
from skeverywhere._core.group import Group
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._estimators.unwrap import locate
from skeverywhere._estimators.validation import required_targets, warn_if_no_bound
from skeverywhere._fitting.fitter import Fitter
from skeverywhere._fitting.inputs import check_weights
from skeverywhere._table.columns import unwrap_tensor
from skeverywhere.tolerances import target_names

DEFAULT_GAMMAS = (0.0, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0)


class Data(NamedTuple):
    """Raw rows with their targets and weights, which can be split."""

    X: Any
    y: Any
    sample_weight: np.ndarray | None

    @classmethod
    def checked(cls, estimator: Any, X: Any, y: Any, sample_weight: Any) -> "Data":
        y = required_targets(y, estimator)
        X, y = indexable(unwrap_tensor(X), y if target_names(y) else np.asarray(y))
        return cls(X, y, check_weights(sample_weight, y))

    def take(self, rows: np.ndarray) -> "Data":
        weight = None if self.sample_weight is None else self.sample_weight[rows]
        return Data(_safe_indexing(self.X, rows), _safe_indexing(self.y, rows), weight)

    def splits(self, estimator: Any, cv: Any, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        splitter = check_cv(cv, self.y, classifier=is_classifier(estimator))
        if splits := list(splitter.split(self.X, self.y, groups)):
            return splits
        raise ValueError("cv gave no splits. If it is a generator, it may be used up.")


def make_fitter(
    estimator: Any, train: Data, test: Data | None = None, **parameters: Any
) -> tuple[Fitter, Data]:
    """Fit copies of a pipeline's earlier steps. Return a fitter, and the test rows for it."""
    transformers, inner = locate(estimator)
    if transformers:
        head = Pipeline(
            [(str(position), clone(step)) for position, step in enumerate(transformers)]
        )
        train = train._replace(X=head.fit_transform(train.X, train.y))
        test = test and test._replace(X=head.transform(test.X))
    inner = clone(inner)
    vars(inner).update(parameters)
    return inner._fitter(*train, Group()), test or train


def check_estimator(estimator: Any) -> BasePointwiseConstrained:
    """Return our estimator inside `estimator`, if one process can refit it at any gamma."""
    _, inner = locate(estimator)
    if not hasattr(inner, "gamma"):
        raise TypeError(
            f"This {type(inner).__name__} has no gamma yet. Fit it first, or pass the estimator "
            "without CV."
        )
    if inner.distributed:
        raise ValueError("This function needs all rows in one process: set distributed=False.")
    return inner


def check_grid(name: str, values: Any) -> list[Any]:
    """Return the points of a grid as a list."""
    if isinstance(values, str) or not isinstance(values, Iterable) or not (grid := list(values)):
        raise ValueError(f"{name} must be a list with at least one value; got {values!r}.")
    return grid


def check_gammas(gammas: Any, tolerance: Any) -> np.ndarray:
    grid = check_grid("gammas", gammas)
    values = np.array([check_number("Each of gammas", gamma, infinite=True) for gamma in grid])
    if len(grid) > 1:
        warn_if_no_bound(tolerance)
    return values
