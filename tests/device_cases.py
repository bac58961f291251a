"""Small fits that reach every torch solver's code, for real and pretend accelerators."""

import numpy as np
import torch
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.linear_model import LinearRegression

from skeverywhere import (
    MLP,
    Adam,
    Approximates,
    Bounded,
    Concave,
    Convex,
    CustomConstraint,
    Decreasing,
    Huber,
    Increasing,
    Indifferent,
    Invariance,
    Kernel,
    LinearConstraint,
    Module,
    Monotonic,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Polynomial,
    Quantile,
    Relative,
    RequiredCases,
    Shift,
    Slope,
    Spline,
    StayClose,
    TotalVariation,
)

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
y = X @ [1.0, -1.0, 0.5] + rng.uniform(-0.5, 0.5, 40)
two, three = (y > 0).astype(int), np.digitize(y, [-0.7, 0.7])
X_sparse = sparse.csr_array(X * (np.abs(X) > 0.3))
X_wide = sparse.hstack([X_sparse, sparse.random(40, 5000, 0.002, random_state=0)], format="csr")
X_tall = np.random.default_rng(1).normal(size=(7000, 20))  # Too large to be copied whole.


def outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def regressor(*args, X=X, y=y, **kwargs):
    return lambda: (PointwiseConstrainedRegressor(*args, random_state=0, **kwargs), X, y)


def classifier(*args, X=X, y=two, **kwargs):
    return lambda: (PointwiseConstrainedClassifier(*args, random_state=0, **kwargs), X, y)


def excess(output, y):
    return output - y


def plane(X):
    return X @ [1.0, -1.0, 0.5]


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(2, 3)
        self.head = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

    def forward(self, batch):
        return self.head(self.embedding(batch["token"]) * batch["values"])


class Unseeded(torch.nn.Module):
    """A module that each rank draws differently, in every kind of tensor that it holds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.rand(3), persistent=False)
        self.register_buffer("mask", torch.rand(8) < 0.8)
        self.frozen = torch.nn.Linear(3, 8).requires_grad_(False)
        self.head = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))

    def forward(self, X):
        return self.head(self.frozen(X + self.shift).tanh() * self.mask)


def collate(rows):
    return {"token": torch.tensor([int(row[0] > 0) for row in rows]), "values": np.array(rows)}


several = {
    "same": Invariance(Shift(2, 1.0), 0.4, gamma=1.0),
    "rising": Monotonic(Shift(0, 1.0), gamma=1.0),
    "cases": RequiredCases(X[:2], y[:2], 0.1, gamma=1.0),
}
custom = {"under": CustomConstraint(excess, 0.3, gamma=2.0)}
shapes = {"up": Increasing(0), "down": Decreasing(1), "range": Bounded(-20, 20)}
bends = {"convex": Convex(0), "concave": Concave(1), "slope": Slope(2, 0, 0.4)}
small = MLP(8, activation="tanh")
stopping = Adam(batch_size=16, validation=0.25, criterion="accuracy")

CASES = {
    "newton, dense": regressor(0.4, constraints=several),
    "newton, hard": regressor(0.5, np.inf),
    "newton, absolute error": regressor(0.4, loss="absolute_error"),
    "newton, Huber": regressor(0.4, loss=Huber(0.2), side="over"),
    "newton, two classes": classifier(0.3, alpha=0.01),
    "newton, three classes": classifier(0.5, alpha=0.01, y=three),
    "newton, kernel": regressor(0.4, model=Kernel(n_components=8), alpha=0.01),
    "newton, sparse": regressor(0.4, X=X_sparse),
    "newton, wide and sparse": classifier(0.3, X=X_wide, alpha=0.1),
    "newton, Poisson": regressor(1.5, loss="poisson", y=abs(y)),
    "newton, gamma": regressor(1.5, loss="gamma", y=abs(y)),
    "newton, quantile": regressor(0.5, loss=Quantile(0.7)),
    "newton, each target": regressor(Relative(0.5), y=np.c_[y, y + 5]),
    "newton, spline": regressor(model=Spline(4), constraints=shapes | bends),
    "newton, pairs": classifier(model=Spline(3, interactions=1), constraints={"up": Increasing(0)}),
    "newton, polynomial": regressor(model=Polynomial(2), constraints={"up": Increasing(0)}),
    "newton, approximation": regressor(constraints={"near": Approximates(plane, 0.1)}),
    "newton, indifferent": regressor(model=Spline(4), constraints={"same": Indifferent(2, 0.3)}),
    "newton, linear constraint": regressor(constraints={"cap": LinearConstraint([1], [None], 1.0)}),
    "newton, class weights": classifier(0.3, alpha=0.01, class_weight="balanced"),
    "newton, rows in blocks": regressor(0.4, X=X_tall, y=X_tall[:, 0] + np.sin(X_tall[:, 1])),
    "newton, blocks and an offset": regressor(
        Relative(0.5), X=X_tall + 1e4, y=X_tall[:, 0] ** 2 + 1
    ),
    "newton, stay close": regressor(0.6, objective=StayClose(LinearRegression().fit(X, y))),
    "newton, total variation": regressor(0.6, objective=TotalVariation(), X=X[:, :1]),
    "lbfgs, linear": regressor(0.4, constraints=custom, tol=1e-4),
    "lbfgs, sparse": classifier(None, X=X_sparse, solver="lbfgs", alpha=0.1),
    "lbfgs, MLP": regressor(0.5, model=small, solver="lbfgs", max_iter=5),
    "adam, linear": regressor(0.4, solver="adam", max_iter=3),
    "adam, MLP": regressor(model=small, solver=Adam(0.03, 16), constraints=several, max_iter=3),
    "adam, monotone MLP": regressor(model=small, constraints=shapes, max_iter=3),
    "adam, Poisson": regressor(1.5, loss="poisson", y=abs(y), model=small, max_iter=3),
    "adam, finish": regressor(0.9, np.inf, model=small, max_iter=3),
    "adam, early stopping": classifier(0.5, y=three, model=small, solver=stopping, max_iter=3),
    "adam, records": classifier(0.5, X=list(X), model=Module(Tokens, collate), max_iter=3),
}
