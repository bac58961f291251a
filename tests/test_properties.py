"""What must hold for every convex problem. Losses and bounds are recomputed from predictions."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from skeverywhere import (
    Huber,
    Invariance,
    Monotonic,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    RequiredCases,
    Shift,
)

KINDS = ("squared", "absolute", "huber", "binary", "multiclass")
NAMES = ("invariant", "monotonic", "cases")
GAMMAS = st.sampled_from([0.1, 1.0, 5.0, 100.0])


@dataclass(frozen=True)
class Case:
    """A random problem, with a linear witness that meets every requirement strictly."""

    kind: str
    seed: int
    n: int
    d: int
    x_scale: float
    y_scale: float
    alpha: float
    weighted: bool
    side: str
    per_row: bool
    names: tuple[str, ...]

    @property
    def classifies(self):
        return self.kind in ("binary", "multiclass")

    @property
    def scale(self):
        return 1.0 if self.classifies else self.y_scale

    @cached_property
    def witness(self):
        """Weights that ignore column 0, and favour output 0 along column 1."""
        coef = np.random.default_rng(self.seed).normal(
            size=(self.d, 3 if self.kind == "multiclass" else 1)
        )
        coef[:2], coef[1, 0] = 0.0, 0.2
        return coef * self.scale / self.x_scale

    def draw(self, n, seed):
        """Rows whose targets follow column 0, and fall along column 1."""
        rng = np.random.default_rng([self.seed, seed])
        X = rng.normal(size=(n, self.d))
        z = X * self.x_scale @ self.witness / self.scale
        z[:, 0] += X[:, 0] - X[:, 1]
        z += rng.standard_t(4, size=z.shape)
        y = z[:, 0] * self.scale
        if self.classifies:
            y = z.argmax(1) if z.shape[1] > 1 else (y > 0).astype(int)
            y[:3] = np.arange(3) % max(z.shape[1], 2)
        return X * self.x_scale, y

    @cached_property
    def data(self):
        weight = np.random.default_rng(self.seed).choice([0, 0.5, 1, 3], self.n)
        weight[:3] = 1
        return *self.draw(self.n, 0), weight if self.weighted else np.ones(self.n)

    @cached_property
    def cases(self):
        return self.draw(4, 1)

    def error(self, z, y, side="both"):
        if not self.classifies:
            r = z[:, 0] - y
            return {"both": np.abs(r), "over": r, "under": -r}[side]
        logits = z if z.shape[1] > 1 else np.hstack([0 * z, z])
        return -log_softmax(logits, axis=1)[np.arange(len(y)), y]

    def loss(self, error):
        if self.classifies or self.kind == "absolute":
            return error
        error, delta = np.maximum(error, 0), self.scale if self.kind == "huber" else np.inf
        return error**2 - np.maximum(error - delta, 0) ** 2

    def attainable(self, X, y):
        return self.error(X @ self.witness, y) + 0.05 * self.scale

    @cached_property
    def tolerance(self):
        X, y, _ = self.data
        return self.attainable if self.per_row else 0.5 * np.median(self.attainable(X, y))

    @property
    def hard_tolerance(self):
        return self.attainable if self.per_row else self.attainable(*self.data[:2]).max()

    def constraints(self, gamma):
        label = 0 if self.kind == "multiclass" else None
        offered = {
            "invariant": Invariance(Shift(0, self.x_scale), 0.1 * self.scale, gamma),
            "monotonic": Monotonic(Shift(1, self.x_scale), gamma, label=label),
            "cases": RequiredCases(*self.cases, self.attainable, gamma),
        }
        return {name: offered[name] for name in self.names}

    def fit(self, tolerance, gamma, order=slice(None), **parameters):
        parameters |= {"alpha": self.alpha, "constraints": self.constraints(gamma)}
        if self.classifies:
            model = PointwiseConstrainedClassifier(tolerance, gamma, **parameters)
        else:
            loss = Huber(self.scale) if self.kind == "huber" else f"{self.kind}_error"
            model = PointwiseConstrainedRegressor(
                tolerance, gamma, loss=loss, side=self.side, **parameters
            )
        X, y, weight = self.data
        return model.fit(X[order], y[order], weight[order] if self.weighted else None)

    def outputs(self, model, X):
        respond = model.decision_function if self.classifies else model.predict
        return respond(X).reshape(len(X), -1)

    def excesses(self, model):
        """Return by name each requirement's error − tolerance, its ℓ − c, and its weights."""
        X, y, weight = self.data
        weight, z = weight / weight.sum(), self.outputs(model, X)
        error = self.error(z, y, self.side)
        found = {None: (error, model.tolerance_, self.loss, weight)}
        if "invariant" in self.names:
            change = self.outputs(model, Shift(0, self.x_scale)(X)) - z
            if z.shape[1] > 1:
                change -= change.mean(axis=1, keepdims=True)
            distance = np.linalg.norm(change, axis=1)
            found["invariant"] = (distance, 0.1 * self.scale, np.square, weight)
        if "monotonic" in self.names:
            change = self.outputs(model, Shift(1, self.x_scale)(X)) - z
            fall = (change[:, 1:].max(axis=1) if z.shape[1] > 1 else 0) - change[:, 0]
            found["monotonic"] = (fall, 0.0, lambda fall: self.slope * fall, weight)
        if "cases" in self.names:
            error = self.error(self.outputs(model, self.cases[0]), self.cases[1])
            found["cases"] = (error, self.attainable(*self.cases), self.loss, np.full(4, 0.25))
        return {
            name: (error - tolerance, loss(error) - loss(tolerance), weight)
            for name, (error, tolerance, loss, weight) in found.items()
        }

    @property
    def slope(self):
        """The loss of a unit fall, which leaves Monotonic's gamma without a unit."""
        _, y, weight = self.data
        spread = 1.0 if self.classifies else np.sqrt(np.cov(y, aweights=weight, ddof=0))
        return self.loss(spread) / spread

    def cost(self, model):
        X, y, weight = self.data
        losses = self.loss(self.error(self.outputs(model, X), y))
        return np.average(losses, weights=weight) + self.alpha / 2 * np.sum(model.coef_**2)

    def total_excess(self, model):
        return sum(w @ np.maximum(g, 0) for _, g, w in self.excesses(model).values())


def cases(kinds=KINDS, names=NAMES, sides=("both", "both", "over", "under")):
    return st.builds(
        Case,
        kind=st.sampled_from(kinds),
        seed=st.integers(0, 2**32 - 1),
        n=st.sampled_from([30, 8, 80]),
        d=st.sampled_from([3, 2, 10]),
        x_scale=st.sampled_from([1.0, 0.03, 100.0]),
        y_scale=st.sampled_from([1.0, 1e-3, 1e4]),
        alpha=st.sampled_from([1e-2, 1e-4, 1.0]),
        weighted=st.booleans(),
        side=st.sampled_from(sides),
        per_row=st.booleans(),
        names=st.sets(st.sampled_from(names)).map(sorted).map(tuple) if names else st.just(()),
    )


def multipliers(model, name):
    return (model if name is None else model.constraints_[name]).dual_coef_


@given(cases())
def test_hard_constraints_hold_on_every_row(case):
    model = case.fit(case.hard_tolerance, np.inf)
    assert model.certificate_.status == "optimal"
    assert model.certificate_.feasible
    for excess, _, weight in case.excesses(model).values():
        assert excess[weight > 0].max() <= 0
    assert model.certificate_.primal == pytest.approx(case.cost(model), rel=1e-10)


@given(cases(), GAMMAS)
def test_multipliers_are_clipped(case, gamma):
    model = case.fit(case.tolerance, gamma)
    assert model.certificate_.status == "optimal"
    primal = case.cost(model) + gamma * case.total_excess(model)
    assert model.certificate_.primal == pytest.approx(primal, rel=1e-9)
    for name, (excess, _, weight) in case.excesses(model).items():
        dual_coef, clear = multipliers(model, name), 1e-2 * case.scale
        assert np.all((dual_coef >= 0) & (dual_coef <= gamma))
        assert_allclose(dual_coef[(excess > clear) & (weight > 0)], gamma, rtol=1e-9)
        assert not dual_coef[(excess < -clear) | (weight == 0)].any()
        reported = (model if name is None else model.constraints_[name]).violation_
        assert_allclose(reported, np.maximum(excess, 0), atol=1e-11 * case.scale)


@given(cases())
def test_a_gamma_above_the_hard_multipliers_gives_the_hard_solution(case):
    hard = case.fit(case.hard_tolerance, np.inf)
    largest = max(multipliers(hard, name).max() for name in (None, *case.names))
    soft = case.fit(case.hard_tolerance, 2 * largest + 1)
    assert soft.certificate_.primal == pytest.approx(hard.certificate_.primal, rel=1e-7)
    assert max(excess[w > 0].max() for excess, _, w in case.excesses(soft).values()) < (
        1e-6 * case.scale
    )


@given(cases(("squared", "binary", "multiclass"), (), ["both"]), GAMMAS | st.just(np.inf))
def test_strong_duality_with_scikit_learn_as_the_dual(case, gamma):
    model = case.fit(case.hard_tolerance if np.isinf(gamma) else case.tolerance, gamma)
    X, y, weight = case.data
    weight = weight / weight.sum()
    if case.classifies:
        twin = LogisticRegression(C=1 / case.alpha, solver="newton-cholesky", tol=1e-12)
    else:
        twin = Ridge(alpha=case.alpha / 2, solver="svd")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It may change its method near the optimum.
        twin.fit(X, y, weight * (1 + model.dual_coef_))
    excess = case.loss(case.error(case.outputs(twin, X), y)) - case.loss(model.tolerance_)
    dual = case.cost(twin) + (weight * model.dual_coef_) @ excess
    assert dual == pytest.approx(model.certificate_.primal, rel=1e-6)
    assert dual == pytest.approx(model.certificate_.dual, rel=1e-6)


@given(cases(("squared", "binary"), sides=["both"]), GAMMAS | st.just(np.inf))
def test_strong_duality_with_several_constraints(case, gamma):
    case = replace(case, names=NAMES)
    model = case.fit(case.hard_tolerance if np.isinf(gamma) else case.tolerance, gamma)
    X, y, weight = case.data
    weight = weight / weight.sum()
    bound, invariant, monotonic, required = (multipliers(model, name) for name in (None, *NAMES))

    def losses(theta, X, y):
        z, y = torch.tensor(X) @ theta[:-1] + theta[-1], torch.tensor(y)
        return -torch.nn.functional.logsigmoid((2 * y - 1) * z) if case.classifies else (z - y) ** 2

    def lagrangian(theta):
        step = theta * case.x_scale
        return (
            torch.tensor(weight * (1 + bound)) @ losses(theta, X, y)
            - np.sum(weight * bound * case.loss(model.tolerance_))
            + weight @ invariant * (step[0] ** 2 - (0.1 * case.scale) ** 2)
            - weight @ monotonic * case.slope * step[1]
            + torch.tensor(required / 4) @ losses(theta, *case.cases)
            - required @ case.loss(case.attainable(*case.cases)) / 4
            + case.alpha / 2 * theta[:-1].square().sum()
        )

    theta = torch.tensor(np.append(model.coef_, model.intercept_))
    hessian = torch.autograd.functional.hessian(lagrangian, theta)
    for _ in range(3):
        gradient = torch.autograd.functional.jacobian(lagrangian, theta)
        theta = theta - torch.linalg.solve(hessian, gradient)
    assert lagrangian(theta).item() == pytest.approx(model.certificate_.primal, rel=1e-6)


@given(cases(), GAMMAS, st.integers(1, 12))
def test_weak_duality_on_fits_stopped_early(case, gamma, max_iter):
    best = case.fit(case.tolerance, gamma)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        early = case.fit(case.tolerance, gamma, max_iter=max_iter).certificate_
    optimum = case.cost(best) + gamma * case.total_excess(best)
    assert not early.dual > optimum * (1 + 1e-10)
    assert early.primal >= optimum * (1 - 2e-8)
    warned = any(warning.category is ConvergenceWarning for warning in caught)
    assert early.status == ("not_converged" if warned else "optimal")
    assert warned or early.primal <= optimum * (1 + 2e-8)


@settings(max_examples=settings().max_examples // 2)
@given(cases())
def test_total_excess_never_grows_with_gamma(case):
    models = [case.fit(case.tolerance, gamma) for gamma in (0.0, 0.3, 3.0, 30.0)]
    slack = 1e-6 * models[-1].certificate_.primal
    assert np.diff([case.total_excess(model) for model in models]).max() <= slack
    assert np.diff([case.cost(model) for model in models]).min() >= -slack


@given(cases(), GAMMAS, st.sampled_from([0.01, 0.3]))
def test_multipliers_bound_the_effect_of_moving_the_tolerances(case, gamma, size):
    """Lemma 5 of the paper: P(c + u) ≥ P(c) − Σ w·λ·u."""
    model = case.fit(case.tolerance, gamma)
    moved = model.tolerance_ * np.exp(size * np.random.default_rng(0).normal(size=case.n))
    other = case.fit(lambda X, y: moved, gamma)
    change = case.loss(moved) - case.loss(model.tolerance_)
    predicted = np.average(model.dual_coef_ * change, weights=case.data[2])
    primal = model.certificate_.primal
    assert other.certificate_.primal >= primal - predicted - 1e-6 * primal


@given(cases(), GAMMAS)
def test_row_order_does_not_matter(case, gamma):
    order = np.random.default_rng(case.seed).permutation(case.n)
    model, shuffled = case.fit(case.tolerance, gamma), case.fit(case.tolerance, gamma, order)
    assert shuffled.certificate_.primal == pytest.approx(model.certificate_.primal, rel=2e-8)
    if case.kind in ("squared", "binary"):  # The other losses may have several minimisers.
        assert_allclose(shuffled.violation_, model.violation_[order], atol=1e-2 * case.scale)
        clear = np.abs(case.excesses(model)[None][0][order]) > 2e-2 * case.scale
        assert_allclose(shuffled.dual_coef_[clear], model.dual_coef_[order][clear], rtol=1e-9)
