"""The full-batch solver, against the certified one and against scikit-learn."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, PoissonRegressor, Ridge

from skeverywhere import LBFGS, MLP, CustomConstraint
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere._core.group import Group
from skeverywhere._solvers.training.quasi_newton import QuasiNewton
from tests.gradient_problems import PROBLEMS, Z, fit, two, y


def squared(output, y):
    return (output - y) ** 2


@pytest.mark.parametrize("name", PROBLEMS)
def test_reaches_the_certified_optimum(name):
    exact, model = fit(name, solver="newton"), fit(name, solver="lbfgs")
    assert model.certificate_.status == "local"
    assert np.isnan(model.certificate_.dual)
    assert_allclose(model.certificate_.primal, exact.certificate_.primal, rtol=1e-5)
    assert_allclose(model.dual_coef_, exact.dual_coef_, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("gamma", [0.1, 5.0])
@pytest.mark.parametrize(("kind", "band"), [("linear", 1e-4), (MLP(8, activation="tanh"), 0.2)])
def test_clipping(kind, band, gamma):
    model = Regressor(60.0, gamma, model=kind, solver="lbfgs", alpha=0.01, max_iter=600)
    errors = np.abs(model.set_params(random_state=0).fit(Z, y).predict(Z) - y)
    outside, inside = errors > 60 * (1 + band), errors < 60 * (1 - band)
    assert outside.any() and inside.any()
    assert (model.dual_coef_[outside] == gamma).all()
    assert (model.dual_coef_[inside] == 0).all()
    assert ((model.dual_coef_ >= 0) & (model.dual_coef_ <= gamma)).all()


def test_multipliers_are_sample_weights():
    model = Regressor(70.0**2, loss=squared, alpha=0.1).fit(Z, y)
    ridge = Ridge(alpha=0.1 * len(y) / 2).fit(Z, y, 1 + model.dual_coef_)
    assert_allclose(model.coef_, ridge.coef_, rtol=1e-4)


def test_poisson_loss_matches_scikit_learn():
    counts = np.random.default_rng(0).poisson(np.exp(Z[:, 0]))
    model = Regressor(None, loss=lambda z, y: z.exp() - y * z, alpha=0.1).fit(Z, counts)
    expected = PoissonRegressor(alpha=0.1, tol=1e-10).fit(Z, counts)
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-5)


def test_callable_loss_of_classes():
    def log_loss(logit, label):
        return torch.nn.functional.softplus(logit) - label * logit

    expected = Classifier(0.8).fit(Z, two)
    assert_allclose(Classifier(0.8, loss=log_loss).fit(Z, two).coef_, expected.coef_, atol=1e-3)


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e12])
def test_custom_constraint_in_other_units_than_the_loss(unit):
    over = {"over": CustomConstraint(lambda output, y: output - y, 20 * unit)}
    model = Regressor(None, constraints=over).fit(Z, y * unit)
    expected = Regressor(20.0, np.inf, side="over").fit(Z, y)
    assert (model.predict(Z) - y * unit).max() <= 20 * unit
    assert_allclose(model.coef_ / unit, expected.coef_, rtol=1e-3)


def test_constant_and_repeated_columns_without_a_penalty():
    X = np.column_stack([Z, Z[:, 0], np.full(len(Z), 7.0)])
    model = Regressor(None, solver="lbfgs", alpha=0).fit(X, y)
    assert_allclose(model.predict(X), LinearRegression().fit(Z, y).predict(Z), rtol=1e-7)
    assert_allclose(Regressor(None, solver="lbfgs", alpha=0).fit(X[:, -1:], y).intercept_, y.mean())


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_rows_too_wide_to_whiten(container):
    X = np.random.default_rng(0).normal(size=(10, 3000))
    model = Regressor(None, solver="lbfgs", alpha=1.0).fit(container(X), y[:10])
    assert_allclose(model.predict(X), Ridge(alpha=5.0).fit(X, y[:10]).predict(X), rtol=1e-6)


def test_chunks_do_not_change_the_result():
    whole, chunked = (fit("soft", solver=LBFGS(size)) for size in (None, 50))
    assert_allclose(chunked.coef_, whole.coef_, rtol=1e-4)


def test_warm_start_resumes_at_the_solution():
    model = fit("soft", solver="lbfgs", warm_start=True)
    coef, n_iter = model.coef_, model.n_iter_
    model.fit(*PROBLEMS["soft"][1:])
    assert model.n_iter_ < n_iter / 2
    assert_allclose(model.coef_, coef, rtol=1e-4)


def test_too_few_passes_are_reported():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        model = fit("soft", solver="lbfgs", max_iter=3)
    assert (model.certificate_.status, model.n_iter_) == ("not_converged", 3)


def test_infeasible_bound_is_not_called_met():
    with pytest.warns(ConvergenceWarning, match="may be infeasible"):
        model = Regressor(50.0, np.inf, solver="lbfgs").fit(Z, y)
    assert not model.certificate_.feasible


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"solver": LBFGS(0)}, "chunk_size"),
        ({"solver": "lbfgs", "model": MLP(dropout=0.1)}, "dropout needs batches"),
        ({"solver": "lbfgs", "model": Ridge()}, "use 'reweight'"),
        ({"loss": lambda z, y: (z - y).detach().abs()}, "gives no gradient"),
        ({"loss": lambda z, y: (z - y).log()}, "not finite before training"),
    ],
)
def test_refusals(parameters, message):
    with pytest.raises(ValueError, match=message):
        Regressor(1.0, **parameters).fit(Z, y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2,
        lambda x: 8 * (x[1] - x[0] ** 2).abs() + (1 - x[0]) ** 2,
        lambda x: (x - (x + 2).log() * 3).sum() * 50,
    ],
    ids=["curved valley", "valley with a kink", "NaN beyond a wall"],
)
def test_minimizer_finds_the_point_one_one(function):
    def value_and_gradient(x):
        gradient, value = torch.func.grad_and_value(function)(x)
        return value.item(), gradient

    start = torch.tensor([-1.2, 30.0], dtype=torch.float64)
    x, is_stationary = QuasiNewton(value_and_gradient, Group()).minimize(start, 2000, 1e-15)
    assert is_stationary
    assert_allclose(x, 1, atol=1e-4)
