"""Every kind of model and solver, with settings that make a fit take a moment."""

import numpy as np
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from skeverywhere import (
    MLP,
    Adam,
    Boosting,
    Kernel,
    Module,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Polynomial,
    Spline,
)


def line():
    return torch.nn.LazyLinear(1, dtype=torch.float64)


KINDS = {
    "linear": lambda tree: {},
    "kernel": lambda tree: {"model": Kernel(n_components=12)},
    "spline": lambda tree: {"model": Spline(4)},
    "polynomial": lambda tree: {"model": Polynomial(2)},
    "boosting": lambda tree: {"model": Boosting(4, 0.5, min_child_samples=4)},
    "lbfgs": lambda tree: {"solver": "lbfgs", "tol": 1e-4},
    "mlp": lambda tree: {"model": MLP(8), "solver": Adam(finish=0), "max_iter": 4},
    "module": lambda tree: {"model": Module(line), "solver": Adam(finish=0), "max_iter": 4},
    "trees": lambda tree: {"model": tree(max_depth=2), "max_iter": 2},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
# For what happens before a solver sees the rows.
every_model = pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "lbfgs"])


def regressor(kind="linear", tolerance=1.0, gamma=2.0, **parameters):
    settings = {"random_state": 0} | KINDS[kind](DecisionTreeRegressor) | parameters
    return PointwiseConstrainedRegressor(tolerance, gamma, **settings)


def classifier(kind="linear", tolerance=1.0, gamma=2.0, **parameters):
    settings = {"random_state": 0} | KINDS[kind](DecisionTreeClassifier) | parameters
    return PointwiseConstrainedClassifier(tolerance, gamma, **settings)


def regression(n=40, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X @ np.resize([1.0, -1.0, 0.5], d) + rng.normal(size=n)


def classification(n=40, d=3, seed=0, n_classes=2):
    X, y = regression(n, d, seed)
    return X, y.argsort().argsort() * n_classes // n


def with_released_defaults(model):
    """Put the numbers of 0.2.0 in place of "auto", in every estimator of ours that it holds."""
    for part in [model, *model.get_params().values()]:
        if isinstance(part, PointwiseConstrainedRegressor | PointwiseConstrainedClassifier):
            numbers = {"gamma": 5.0, "alpha": 1e-4}.items()
            vars(part).update({k: v for k, v in numbers if getattr(part, k, None) == "auto"})
    return model
