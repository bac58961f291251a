"""What must hold for every convex problem: feasibility, clipping, and duality."""

import warnings
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor

from tests.strategies import GAMMAS, LEVEL, NAMES, cases, plain_cases


def multipliers(model, name):
    return (model if name is None else model.constraints_[name]).dual_coef_


@given(cases())
def test_hard_constraints_hold_on_every_row(case):
    model = case.fit(np.inf)
    assert model.certificate_.status == "optimal"
    assert model.certificate_.feasible
    for excess, _, weight in case.excesses(model).values():
        assert excess[weight > 0].max() <= 0
    assert model.certificate_.primal == case.approx(case.cost(model), rel=1e-10)


@given(cases(), GAMMAS)
def test_multipliers_are_clipped(case, gamma):
    model = case.fit(gamma)
    assert model.certificate_.status == "optimal"
    assert model.certificate_.primal == case.approx(case.objective(model, gamma), rel=1e-9)
    for name, (excess, _, weight) in case.excesses(model).items():
        dual_coef, clear = multipliers(model, name), 1e-2 * case.scale
        assert np.all((dual_coef >= 0) & (dual_coef <= gamma))
        felt = weight > 1e-6  # A lighter row's multiplier can be anything within the duality gap.
        assert_allclose(dual_coef[(excess > clear) & felt], gamma, rtol=1e-9)
        assert not dual_coef[(excess < -clear) & felt | (weight == 0)].any()
        reported = (model if name is None else model.constraints_[name]).violation_
        assert_allclose(reported, np.maximum(excess, 0), atol=1e-11 * case.scale)


@given(plain_cases(names=(), alpha=["auto"], sides=["both"]), st.sampled_from(["auto", 20.0]))
def test_the_invariants_hold_under_an_automatic_tolerance(case, gamma):
    model = case.fit(gamma, "quantile" if case.logs or case.kind == "quantile" else "auto")
    X, y, weight = case.data
    excess, over, weight = case.excesses(model)[None]
    assert model.certificate_.status == "optimal" and model.gamma_ in (5, 20)
    assert_allclose(model.violation_, np.maximum(excess, 0), atol=1e-11 * case.scale)
    assert np.all((model.dual_coef_ >= 0) & (model.dual_coef_ <= model.gamma_))
    assert_allclose(model.dual_coef_[(excess > 1e-2 * case.scale) & (weight > 0)], model.gamma_)
    z, penalty = ordinary_fit(case, weight * (1 + model.dual_coef_))
    threshold = case.threshold(case.outputs(model, X), y, model.tolerance_)
    dual = weight @ (case.losses(z, y) + model.dual_coef_ * (case.losses(z, y) - threshold))
    primal = case.cost(model) + model.gamma_ * weight @ np.maximum(over, 0)
    assert dual + penalty == case.approx(primal, rel=1e-6)


@given(plain_cases())
def test_a_gamma_above_the_hard_multipliers_gives_the_hard_solution(case):
    hard = case.fit(np.inf)
    largest = max(multipliers(hard, name).max() for name in (None, *case.names))
    soft = case.fit(2 * largest + 1, case.tolerance(np.inf))
    assert soft.certificate_.primal == pytest.approx(hard.certificate_.primal, rel=1e-7)
    assert max(excess[w > 0].max() for excess, _, w in case.excesses(soft).values()) < (
        1e-6 * case.scale
    )


def ordinary_fit(case, weight):
    """Minimise Σ weight·loss + the penalty with another library. Return outputs and penalty."""
    strength, scale = case.ridge
    X, y = case.data[0] / scale, case.data[1]
    x_scale = 1.0 if case.alpha == "auto" else case.x_scale

    def penalty(coef):
        return strength / 2 * np.sum((coef / x_scale) ** 2)

    # A rotation keeps the penalty, and drops the directions that are only rounding.
    U, size, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    Z = (U * size)[:, size > 1e-9 * size[0]] / x_scale
    alpha = strength / x_scale**2
    if case.classifies:
        twin = LogisticRegression(
            C=1 / alpha if alpha else np.inf, solver="newton-cholesky", tol=1e-12
        )
        with warnings.catch_warnings(action="ignore"):  # It may change its method near the optimum.
            twin.fit(Z, y, weight)
        return twin.decision_function(Z).reshape(len(y), -1), penalty(twin.coef_)
    if case.logs:
        kind, unit = PoissonRegressor if case.kind == "poisson" else GammaRegressor, case.scale
        alpha /= weight.sum() * case.loss(unit)
        twin = kind(alpha=alpha, solver="newton-cholesky", tol=1e-13, max_iter=1000)
        with warnings.catch_warnings(action="ignore"):
            twin.fit(Z, y / unit, weight)
        return unit * twin.predict(Z)[:, None], penalty(twin.coef_)

    coef, intercept = cp.Variable(Z.shape[1]), cp.Variable()
    residual = Z @ coef + intercept - (y - y.mean()) / case.scale
    losses = {
        "squared": cp.square(residual),
        "absolute": cp.abs(residual),
        "huber": cp.huber(residual),
        "quantile": cp.maximum((1 / LEVEL - 1) * residual, -residual),
    }[case.kind]
    ridge = alpha / 2 * case.scale**2 / case.loss(case.scale) * cp.sum_squares(coef)
    with warnings.catch_warnings(action="ignore"):  # Inaccuracy shows in the comparison.
        cp.Problem(cp.Minimize(weight @ losses + ridge)).solve(
            "CLARABEL", tol_gap_abs=1e-14, tol_gap_rel=1e-10, tol_feas=1e-12
        )
    return (y + case.scale * residual.value)[:, None], penalty(coef.value * case.scale)


@given(cases(names=(), sides=["both"]), GAMMAS | st.just(np.inf))
def test_strong_duality_with_an_ordinary_fit_as_the_dual(case, gamma):
    model = case.fit(gamma)
    X, y, weight = case.data
    weight = weight / weight.sum()
    z, penalty = ordinary_fit(case, weight * (1 + model.dual_coef_))
    losses, threshold = (
        case.losses(z, y),
        case.threshold(case.outputs(model, X), y, model.tolerance_),
    )
    dual = weight @ losses + penalty
    dual += (weight * model.dual_coef_) @ (losses - threshold)
    assert dual == case.approx(model.certificate_.primal, rel=1e-6)
    assert dual == case.approx(model.certificate_.dual, rel=1e-6)


@given(plain_cases(("squared", "binary"), sides=["both"]), GAMMAS | st.just(np.inf))
def test_strong_duality_with_several_constraints(case, gamma):
    case = replace(case, names=NAMES)
    model = case.fit(gamma)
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
            + torch.tensor(required / 4) @ losses(theta, *case.cases[:2])
            - required @ case.loss(case.cases[2]) / 4
            + case.ridge[0] / 2 * (theta[:-1] * torch.tensor(case.ridge[1])).square().sum()
        )

    theta = torch.tensor(np.append(model.coef_, model.intercept_))
    hessian = torch.autograd.functional.hessian(lagrangian, theta)
    for _ in range(3):
        gradient = torch.autograd.functional.jacobian(lagrangian, theta)
        theta = theta - torch.linalg.solve(hessian, gradient)
    assert lagrangian(theta).item() == pytest.approx(model.certificate_.primal, rel=1e-6)


def test_weak_duality_on_fits_stopped_early():
    shares = []

    @given(plain_cases(), GAMMAS | st.just(np.inf), st.integers(1, 12))
    def check(case, gamma, max_iter):
        optimum = case.objective(case.fit(gamma), gamma)
        with warnings.catch_warnings(record=True, action="always") as caught:
            early = case.fit(gamma, max_iter=max_iter).certificate_
        # The certificate withdraws a bound that its own model disproves, and only this shows it.
        assert not any("disproves" in str(warning.message) for warning in caught)
        assert not early.dual > optimum * (1 + 1e-10)
        assert early.primal >= optimum * (1 - 2e-8)
        warned = any(warning.category is ConvergenceWarning for warning in caught)
        assert early.status == ("not_converged" if warned else "optimal")
        assert warned or early.primal <= optimum * (1 + 2e-8)
        if warned:
            shares.append(early.dual / optimum)

    check()
    # A bound of zero would be true, and useless.
    assert np.count_nonzero(np.greater(shares, 0.5)) > len(shares) / 4


@settings(max_examples=settings().max_examples // 2)
@given(plain_cases())
def test_total_excess_never_grows_with_gamma(case):
    models = [case.fit(gamma) for gamma in (0.0, 0.3, 3.0, 30.0)]
    slack = 1e-6 * models[-1].certificate_.primal
    assert np.diff([case.total_excess(model) for model in models]).max() <= slack
    assert np.diff([case.cost(model) for model in models]).min() >= -slack


@given(plain_cases(), GAMMAS, st.sampled_from([0.01, 0.3]))
def test_multipliers_bound_the_effect_of_moving_the_tolerances(case, gamma, size):
    """Lemma 5 of the paper: P(c + u) ≥ P(c) − Σ w·λ·u."""
    model = case.fit(gamma)
    moved = model.tolerance_ * np.exp(size * np.random.default_rng(0).normal(size=case.shape[0]))
    other = case.fit(gamma, moved)
    z, y = case.outputs(model, case.data[0]), case.data[1]
    change = case.threshold(z, y, moved) - case.threshold(z, y, model.tolerance_)
    predicted = np.average(model.dual_coef_ * change, weights=case.data[2])
    primal = model.certificate_.primal
    assert other.certificate_.primal >= primal - predicted - 1e-6 * primal
