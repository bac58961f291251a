"""Hypothesis strategies for convex problems. Losses and bounds are recomputed from predictions."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import LinAlgWarning
from scipy.special import kl_div, log_softmax

from skeverywhere import (
    Huber,
    Invariance,
    Monotonic,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Quantile,
    RequiredCases,
    Shift,
)

KINDS = ("squared", "absolute", "huber", "poisson", "gamma", "quantile", "binary", "multiclass")
LEVEL = 0.8
NAMES = ("invariant", "monotonic", "cases")
GAMMAS = st.sampled_from([0.1, 1.0, 5.0, 100.0])
# Changes to the columns that keep their span exactly, and leave the two shifted ones alone.
REWRITES = {
    None: lambda X: X,
    "copy": lambda X: np.c_[X, -2 * X[:, -1]],
    "constant": lambda X: np.c_[X, np.full(len(X), 0.1)],
    "magnify": lambda X: np.c_[X[:, :-1], 2.0**50 * X[:, -1]],
    "shrink": lambda X: np.c_[X[:, :-1], 2.0**-50 * X[:, -1]],
}


@dataclass(frozen=True)
class Case:
    """A random problem, with a linear witness that meets every requirement strictly."""

    kind: str
    seed: int
    shape: tuple[int, int]
    x_scale: float
    y_scale: float
    alpha: float | str
    weights: str | None  # "few" values, zero among them, or eight "decades".
    side: str
    decades: int | None  # That the rows' tolerances span, or None for one tolerance.
    names: tuple[str, ...]
    columns: str = "dense"  # Or "sparse", or "one-hot".
    x_offset: float = 0.0  # Both offsets are in units of the scale.
    y_offset: float = 0.0
    rewrite: str | None = None

    @property
    def classifies(self):
        return self.kind in ("binary", "multiclass")

    @property
    def logs(self):
        return self.kind in ("poisson", "gamma")

    @property
    def scale(self):
        return 1.0 if self.classifies else self.y_scale

    @property
    def output_scale(self):
        return 1.0 if self.logs else self.scale

    @cached_property
    def witness(self):
        """Weights on unit columns that ignore column 0, and favour output 0 along column 1."""
        size = self.shape[1], 3 if self.kind == "multiclass" else 1
        coef = np.random.default_rng(self.seed).normal(size=size) * min(1, (10 / size[0]) ** 0.5)
        coef[:2], coef[1, 0] = 0.0, 0.2
        return coef

    def draw(self, n, seed):
        """Rows whose targets follow column 0 and fall along column 1, and errors attainable."""
        rng, d = np.random.default_rng([self.seed, seed]), self.shape[1]
        X = rng.normal(size=(n, d))
        if self.columns == "sparse":
            X *= rng.random((n, d)) < 0.3
        elif self.columns == "one-hot":  # They add up to the intercept.
            X[:, 2:] = rng.integers(max(d - 2, 1), size=(n, 1)) == np.arange(d - 2)
        z = X @ self.witness
        z[:, 0] += X[:, 0] - X[:, 1]
        z += rng.standard_t(4, size=z.shape)
        y = z[:, 0]
        if self.classifies:
            n_classes = max(z.shape[1], 2)
            y = z.argmax(1) if n_classes > 2 else (y > 0).astype(int)
            y[:3] = np.arange(3) % n_classes
            if self.alpha == 0:  # Rows recur in every class, or else no model might be the best.
                X = np.tile(X, (n_classes + 1, 1))
                y = np.r_[y, np.repeat(np.arange(n_classes), n)]
        witnessed = X @ self.witness
        if self.logs:
            y, witnessed = np.exp(y.clip(-6, 6) / 2), np.exp(witnessed / 2)
            if self.kind == "poisson" and self.alpha:  # Or else no model might be the best.
                y[3:] = np.round(y[3:])
        attainable = (self.error(witnessed, y) + 0.05) * self.scale
        if self.columns != "sparse":
            X = X + self.x_offset
        if not self.classifies:
            y = (y + self.y_offset * (not self.logs)) * self.scale
        return REWRITES[self.rewrite](X * self.x_scale), y, attainable

    @cached_property
    def rows(self):
        return self.draw(self.shape[0], 0)

    @cached_property
    def cases(self):
        return tuple(part[:4] for part in self.draw(4, 1))

    @cached_property
    def data(self):
        X, y, _ = self.rows
        rng, weight = np.random.default_rng(self.seed), np.ones(len(y))
        if self.weights == "decades":
            weight[3:] = 10 ** rng.uniform(-8, 0, len(y) - 3)
        elif self.weights == "few":  # A zero could drop one of the recurring rows.
            lightest = 0.1 if self.classifies and self.alpha == 0 else 0
            weight[3:] = rng.choice([lightest, 0.5, 1, 3], len(y) - 3)
        return X, y, weight

    def error(self, z, y, side="both"):
        if not self.classifies:
            r = z[:, 0] - y
            return {"both": np.abs(r), "over": r, "under": -r}[side]
        logits = z if z.shape[1] > 1 else np.hstack([0 * z, z])
        return -log_softmax(logits, axis=1)[np.arange(len(y)), y]

    def loss(self, error):
        """Return the loss of an error. It is only a typical one where its side or y matters."""
        if self.logs:
            return error if self.kind == "poisson" else error / self.scale
        if self.classifies or self.kind in ("absolute", "quantile"):
            return error * (LEVEL if self.kind == "quantile" else 1)
        error, delta = np.maximum(error, 0), self.scale if self.kind == "huber" else np.inf
        return error**2 - np.maximum(error - delta, 0) ** 2

    def losses(self, z, y):
        """Return the loss of each row, given predictions or logits."""
        if self.kind == "quantile":
            return np.maximum((1 - LEVEL) * (z[:, 0] - y), LEVEL * (y - z[:, 0]))
        if self.logs:
            return kl_div(y, z[:, 0]) if self.kind == "poisson" else kl_div(1, y / z[:, 0])
        return self.loss(self.error(z, y))

    def threshold(self, z, y, tolerance):
        """Return c, the loss at the edge of the band that is nearer to each prediction."""
        if not (self.logs or self.kind == "quantile"):
            return self.loss(tolerance)
        edge = (y + np.where(z[:, 0] > y, tolerance, -tolerance))[:, None]
        if not self.logs:
            return self.losses(edge, y)
        exists = (edge > 0) & (edge < np.inf)  # Where it does not, any huge loss will do.
        return np.where(exists[:, 0], self.losses(np.where(exists, edge, 1.0), y), 1e100)

    def excess(self, z, y, tolerance, side="both"):
        """Return each row's error − tolerance, and its ℓ − c."""
        error = self.error(z, y, side)
        losses = np.where(error > 0, self.losses(z, y), 0.0)
        return error - tolerance, losses - self.threshold(z, y, tolerance)

    def approx(self, objective, rel):
        """Allow for the rounding of predictions too, since an optimum may be zero."""
        floor = 1e-12 + 1e-14 * (self.x_offset + self.y_offset * (not self.classifies))
        return pytest.approx(objective, rel=rel, abs=floor * self.loss(self.scale))

    def tolerance(self, gamma):
        """Return a bound that the witness meets, unless it is soft and the same for all rows."""
        attainable = self.rows[2]
        if self.decades is None:
            return attainable.max() if np.isinf(gamma) else 0.5 * np.median(attainable)
        powers = np.random.default_rng([self.seed, 2]).uniform(-1, 1, len(attainable))
        return attainable * 10 ** (self.decades * np.maximum(powers, 0))

    def constraints(self, gamma):
        label, (X, y, attainable) = 0 if self.kind == "multiclass" else None, self.cases
        offered = {
            "invariant": Invariance(Shift(0, self.x_scale), 0.1 * self.output_scale, gamma),
            "monotonic": Monotonic(Shift(1, self.x_scale), gamma, label=label),
            "cases": RequiredCases(self.stored(X), y, lambda X, y: attainable, gamma),
        }
        return {name: offered[name] for name in self.names}

    def stored(self, X):
        return sparse.csr_array(X) if self.columns == "sparse" else X

    def fit(self, gamma, bound=None, rows=slice(None), **parameters):
        bound = self.tolerance(gamma) if bound is None else bound
        tolerance = (lambda X, y: bound[rows]) if np.ndim(bound) else bound
        parameters |= {"alpha": self.alpha, "constraints": self.constraints(gamma)}
        if self.classifies:
            model = PointwiseConstrainedClassifier(tolerance, gamma, **parameters)
        else:
            losses = {"huber": Huber(self.scale), "quantile": Quantile(LEVEL)}
            loss = self.kind if self.logs else losses.get(self.kind, f"{self.kind}_error")
            model = PointwiseConstrainedRegressor(
                tolerance, gamma, loss=loss, side=self.side, **parameters
            )
        X, y, weight = self.data
        with warnings.catch_warnings():
            if self.alpha == 0:  # Redundant columns are then reported, and rightly.
                warnings.simplefilter("ignore", LinAlgWarning)
            return model.fit(self.stored(X[rows]), y[rows], weight[rows] if self.weights else None)

    def outputs(self, model, X):
        respond = model.decision_function if self.classifies else model.predict
        return respond(self.stored(X)).reshape(len(X), -1)

    def change(self, model, column):
        """Return how the outputs, before any link, move with a step along a column."""
        X = self.data[0]
        new, old = (self.outputs(model, rows) for rows in (Shift(column, self.x_scale)(X), X))
        return np.log(new / old) if self.logs else new - old

    def excesses(self, model):
        """Return by name each requirement's error − tolerance, its ℓ − c, and its weights."""
        X, y, weight = self.data
        weight, z = weight / weight.sum(), self.outputs(model, X)
        found = {None: (*self.excess(z, y, model.tolerance_, self.side), weight)}
        if "invariant" in self.names:
            change, bound = self.change(model, 0), 0.1 * self.output_scale
            if z.shape[1] > 1:
                change -= change.mean(axis=1, keepdims=True)
            distance = np.linalg.norm(change, axis=1)
            found["invariant"] = (distance - bound, distance**2 - bound**2, weight)
        if "monotonic" in self.names:
            change = self.change(model, 1)
            fall = (change[:, 1:].max(axis=1) if z.shape[1] > 1 else 0) - change[:, 0]
            found["monotonic"] = (fall, self.slope * fall, weight)
        if "cases" in self.names:
            X, y, tolerance = self.cases
            found["cases"] = (*self.excess(self.outputs(model, X), y, tolerance), np.full(4, 0.25))
        return found

    @property
    def slope(self):
        """The loss of a unit fall, which leaves Monotonic's gamma without a unit."""
        _, y, weight = self.data
        spread = 1.0 if self.classifies else np.sqrt(np.cov(y, aweights=weight, ddof=0))
        if not self.logs:
            return self.loss(spread) / spread
        mean = np.average(y, weights=weight)
        return np.sqrt(np.log1p((spread / mean) ** 2)) / 2 * (mean if self.kind == "poisson" else 1)

    @cached_property
    def ridge(self):
        """The penalty's strength, and the scale of each column whose weight it multiplies."""
        X, y, weight = self.data
        if self.alpha != "auto":
            return self.alpha, np.ones(X.shape[1])
        deviation = np.sqrt(np.diag(np.cov(X.T, aweights=weight, ddof=0)))
        deviation[np.ptp(X[weight > 0], axis=0) == 0] = 1
        spread = 1.0 if self.classifies else np.sqrt(np.cov(y, aweights=weight, ddof=0))
        if self.logs:
            spread = np.sqrt(np.log1p((spread / np.average(y, weights=weight)) ** 2))
        return 1e-4 * self.slope / spread, deviation

    def penalty(self, coef):
        return self.ridge[0] / 2 * np.sum((coef * self.ridge[1]) ** 2)

    def cost(self, model):
        X, y, weight = self.data
        losses = self.losses(self.outputs(model, X), y)
        return np.average(losses, weights=weight) + self.penalty(model.coef_)

    def total_excess(self, model):
        return sum(w @ np.maximum(g, 0) for _, g, w in self.excesses(model).values())

    def objective(self, model, gamma):
        return self.cost(model) + (0 if np.isinf(gamma) else gamma * self.total_excess(model))


def plain_cases(kinds=KINDS, names=NAMES, sides=("both", "both", "over", "under"), **fields):
    """Small, dense and strictly convex problems. `fields` gives others their possible values."""
    fields = {
        "kind": kinds,
        "shape": [(30, 3), (8, 3), (80, 3), (30, 2), (8, 10), (30, 10), (80, 10)],
        "x_scale": [1.0, 0.03, 100.0],
        "y_scale": [1.0, 1e-3, 1e4],
        "alpha": ["auto", 1e-2, 1e-4, 1.0],
        "weights": [None, "few"],
        "side": sides,
        "decades": [None, 0],
    } | fields
    return st.builds(
        Case,
        seed=st.integers(0, 2**32 - 1),
        names=st.sets(st.sampled_from(names)).map(sorted).map(tuple) if names else st.just(()),
        **{name: st.sampled_from(values) for name, values in fields.items()},
    )


def cases(**fields):
    """Problems with the shapes, dependencies and scales that real data has."""
    widened = {
        "shape": [(30, 4), (8, 3), (80, 10), (12, 30), (20, 220), (900, 6)],
        "columns": ["dense", "sparse", "one-hot"],
        "x_offset": [0.0, 0.0, 1e3],
        "y_offset": [0.0, 0.0, 1e6],
        "alpha": ["auto", 1e-2, 0.0, 1e-4, 1.0],
        "weights": [None, "few", "decades"],
        "decades": [None, 0, 3, 9],
    }
    return plain_cases(**widened | fields)
