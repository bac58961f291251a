"""Convex problems on which the gradient-based solvers must agree with the certified one."""

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from skeverywhere import (
    Huber,
    Invariance,
    Kernel,
    Monotonic,
    RequiredCases,
    Shift,
    StayClose,
)
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor

rng = np.random.default_rng(0)
Z = rng.normal(size=(120, 4))
X = Z * [1, 1e3, 1e-2, 1] + [0, 1e9, 0, 0]  # Badly scaled, and far from the origin.
y = 1e4 + 100 * (Z @ [1, 2, -1, -0.3] + rng.uniform(-1, 1, 120))
noisy = y + rng.normal(scale=80, size=120)
two, three = (noisy > 1e4).astype(int), np.digitize(noisy, [9900, 10100])
weights = rng.integers(0, 4, 120)

several = {
    "same": Invariance(Shift(0, 1.0), 60.0, gamma=1.0),
    "rising": Monotonic(Shift(3, 1.0), gamma=0.1),
    "cases": RequiredCases(Z[:3], y[:3] + 200, 50.0, gamma=0.2),
}
staying = StayClose(LogisticRegression().fit(Z, two), Z)

PROBLEMS = {
    "soft": (Regressor(70.0), X, y),
    "hard": (Regressor(102.0, np.inf), Z, y),
    "weights": (Regressor(70.0), Z, y, weights),
    "strong penalty": (Regressor(70.0, alpha=0.5), Z * [1, 3, 0.3, 1], y),
    "no intercept": (Regressor(70.0, fit_intercept=False), Z + 50, y),
    "one side": (Regressor(70.0, loss=Huber(30.0), side="over"), Z, y),
    "absolute error": (Regressor(70.0, loss="absolute_error"), Z, y),
    "two targets": (Regressor(120.0), Z, np.column_stack([y, noisy])),
    "several constraints": (Regressor(70.0, constraints=several), Z, y),
    "kernel": (Regressor(70.0, model=Kernel(n_components=20), alpha=1e-3), Z, y),
    "two classes": (Classifier(0.8), Z, two),
    "three classes": (Classifier(0.8), Z, three),
    "sparse": (Classifier(0.8), sparse.csr_array(Z * (Z > 0)), two),
    "stay close": (Classifier(0.5, np.inf, objective=staying), Z[:3], 1 - two[:3]),
}


def fit(name, **parameters):
    model, *data = PROBLEMS[name]
    return clone(model).set_params(random_state=0, **parameters).fit(*data)
