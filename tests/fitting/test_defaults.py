"""With default settings, a fit is unbiased, and no unit changes it."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from tests.kinds import classification, regression

MODELS = {
    "linear": "linear",
    "spline": "spline",
    "polynomial": sk.Polynomial(2),
    "kernel": sk.Kernel(n_components=20),
    "linear kernel": sk.Kernel("linear", n_components=20),
    "boosting": sk.Boosting(10, min_child_samples=5),
    "mlp": sk.MLP(8),
}
LOSSES = ["squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "log_loss"]
units = st.floats(-8, 8).map(lambda power: 10.0**power)


def rare_classes(seed, offsets, n=3000):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    p = softmax(X @ rng.normal(0, 0.7, (3, len(offsets))) + offsets, axis=1)
    return X, (rng.random((n, 1)) > p.cumsum(axis=1)).sum(axis=1)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=2)
@given(st.lists(units, min_size=5, max_size=5, unique=True))
def test_no_unit_changes_the_predictions(name, loss, factors):
    X, y = regression(80)
    y = np.exp(y / 3) if loss in ("poisson", "gamma") else y
    exposure = np.random.default_rng(1).uniform(0.5, 2, 80)

    def predictions(*factors):
        *columns, unit, years = factors
        options = {"model": MODELS[name], "random_state": 0}
        options |= {"max_iter": 3, "solver": sk.Adam(finish=0)} if name == "mlp" else {}
        if loss == "log_loss":
            model = Classifier(**options).fit(X * columns, y > 0.5, years * exposure)
            return model.predict_proba(X * columns)[:, 1]
        named = {"huber": sk.Huber(unit), "quantile": sk.Quantile(0.8)}.get(loss, loss)
        model = Regressor(loss=named, **options).fit(X * columns, unit * y, years * exposure)
        return model.predict(X * columns) / unit

    assert_allclose(predictions(*factors), predictions(*np.ones(5)), atol=2e-3)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize("shape", [(60, 3), (20, 600)])
def test_auto_alpha_is_a_ridge_on_standardised_columns(shape, solver, container):
    X, y = regression(*shape)
    X = X * np.resize([1e-5, 1, 1e5], shape[1])
    ridge = make_pipeline(StandardScaler(), Ridge(1e-4 * len(y) / 2, solver="svd")).fit(X, y)
    model = Regressor(None, solver=solver).fit(container(X), y)
    norm = 1e-4 / 2 * np.sum(ridge[-1].coef_ ** 2)
    best = np.mean((ridge.predict(X) - y) ** 2) + norm
    if solver == "newton":
        assert model.certificate_.status == "optimal"
        assert model.certificate_.dual <= best * (1 + 1e-12)
        assert_allclose(model.coef_ * X.std(axis=0), ridge[-1].coef_, atol=1e-5)
    assert model.certificate_.primal == pytest.approx(
        best, rel=1e-7, abs=1e-4 * (solver == "lbfgs")
    )


def test_auto_alpha_is_logistic_regression_on_standardised_columns():
    X, y = classification(200, n_classes=3)
    X = X * [1e-4, 1, 1e4]
    logistic = LogisticRegression(C=1 / (1e-4 * 200), tol=1e-10, max_iter=1000)
    expected = make_pipeline(StandardScaler(), logistic).fit(X, y).predict_proba(X)
    assert_allclose(Classifier(None).fit(X, y).predict_proba(X), expected, atol=1e-4)


def test_auto_alpha_follows_the_unit_of_a_loss_of_ones_own():
    X, y = regression()
    model = Regressor(None, loss=lambda output, y: (output - y) ** 2)
    assert_allclose(model.fit(X, 1e-7 * y).coef_ * 1e7, model.fit(X, y).coef_, rtol=1e-4)


def test_a_column_that_only_rounding_moves_gets_no_weight():
    X, y = regression()
    X[:, 1] = np.where(y > 0, 0.1 + 0.2, 0.3)
    assert abs(Regressor().fit(X, y).coef_[1]) < 1e-6


def test_a_rare_indicator_does_not_cut_its_rows_off_from_a_kernel():
    x = np.random.default_rng(0).uniform(0, 3, 300)
    X = np.c_[x, np.arange(300) < 2]
    model = Regressor(None, model="kernel").fit(X, 10 * x)
    low, high = model.predict([[0.5, 1], [2.5, 1]])
    assert high - low > 5  # Of a true 20. Far from every landmark, both would be the intercept.


@settings(max_examples=10)
@given(
    st.integers(0, 1000),
    st.sampled_from([(0, -3.5), (-2, 0), (0, -1, -3.5)]),
    st.sampled_from(["auto", 1.0, 25.0]),
)
def test_mean_probabilities_stay_near_the_rates_of_the_classes(seed, offsets, gamma):
    X, y = rare_classes(seed, offsets)
    model = Classifier(gamma=gamma).fit(X, y)
    assert model.dual_coef_.any() and model.certificate_.status == "optimal"
    assert_allclose(model.predict_proba(X).mean(axis=0), np.bincount(y) / len(y), rtol=0.15)


def test_each_class_gets_the_quantile_of_its_losses_by_their_pull():
    X, y = rare_classes(0, (0, -1, -3), 400)
    copies = 1 + np.arange(400) % 3
    p = Classifier(None).fit(X, y, copies).predict_proba(X)[np.arange(400), y]
    model = Classifier(tolerance_quantile=0.8).fit(X, y, copies)
    for k in range(3):
        losses, pulls = -np.log(p[y == k]), (copies * (1 - p))[y == k]
        expected = min(c for c in losses if pulls[losses <= c].sum() >= 0.8 * pulls.sum())
        assert_allclose(model.tolerance_[y == k], expected, rtol=1e-4)
    assert_allclose(model.violation(X, y), model.violation_)
    single = Classifier("quantile", tolerance_quantile=0.8).fit(X, y, copies).tolerance_
    expected = np.quantile(np.repeat(-np.log(p), copies), 0.8, method="inverted_cdf")
    assert single == pytest.approx(expected, rel=1e-4)


def test_a_network_validates_on_given_rows_under_the_tolerances_of_their_classes():
    X, y = classification(60)
    solver = sk.Adam(validation=(X[:20], y[:20]), finish=0)
    model = Classifier(model=sk.MLP(4), solver=solver, max_iter=3, random_state=0).fit(X, y)
    assert np.isfinite(model.history_["validation_objective"]).all()


@pytest.mark.parametrize(
    "request_",
    [
        {"loss": "poisson"},
        {"loss": "gamma"},
        {"loss": sk.Quantile(0.5)},
        {"constraints": {"up": sk.Increasing(0)}},
        {"constraints": {"up": sk.Monotonic(sk.Shift(0, 1))}},
    ],
    ids=str,
)
def test_asking_for_something_else_adds_no_error_bound(request_):
    X, y = regression(100)
    y = np.exp(y / 2)
    model = Regressor(**request_).fit(X, y)
    assert (model.gamma_, model.tolerance_, model.dual_coef_.any()) == (0, np.inf, False)
    assert_allclose(model.predict(X), Regressor(None, **request_).fit(X, y).predict(X), 1e-6)
    for asked in ({"gamma": 5}, {"tolerance": 1.0}, {"tolerance": "quantile"}):
        bounded = Regressor(**asked, **request_).fit(X, y)
        assert bounded.gamma_ == 5 and bounded.dual_coef_.any()
    path = sk.tolerance_path(Regressor(**request_), X, y, ["auto", 1.0])
    assert_array_equal([path.gamma, path.tolerance], [[0, 5], [np.inf, 1]])


def test_otherwise_auto_gamma_is_five():
    X, y = regression(100)
    model = Regressor().fit(X, y)
    assert model.gamma_ == model.dual_coef_.max() == 5
    assert "tolerance" not in str(Regressor(None).fit(X, y).certificate_)


def two_targets():
    X, y = regression(60)
    return X, pd.DataFrame({"price": 3e4 + 1e3 * y, "share": 1e-2 * np.exp(X[:, 0] / 3)})


@pytest.mark.parametrize("gamma", [2.0, np.inf])
@pytest.mark.parametrize(
    "tolerance",
    [sk.Relative(0.09), {"price": 2400, "share": 1.5e-3}, {1: 1.5e-3, 0: 2400}],
    ids=str,
)
def test_each_target_is_fitted_as_if_it_were_alone(tolerance, gamma):
    X, Y = two_targets()
    is_relative = isinstance(tolerance, sk.Relative)
    tolerance = sk.Relative(0.2) if is_relative and gamma == np.inf else tolerance
    model = Regressor(tolerance, gamma).fit(X, Y)
    assert model.certificate_.status == "optimal" and model.dual_coef_.any()
    for k, (name, number) in enumerate({"price": 2400, "share": 1.5e-3}.items()):
        alone = Regressor(tolerance if is_relative else number, gamma).fit(X, Y[name])
        assert_allclose(model.predict(X)[:, k], alone.predict(X), rtol=1e-3)
        assert_allclose(model.tolerance_[:, k], alone.tolerance_)
    excess = (abs(model.predict(X) - Y.to_numpy()) - model.tolerance_).max(axis=1).clip(0)
    assert_allclose([model.violation_, model.violation(X, Y)], [excess, excess], atol=1e-9)
    rate = sk.metrics.violation_rate(Ridge().fit(X, Y), X, Y, tolerance=tolerance)
    errors = abs(Ridge().fit(X, Y).predict(X) - Y.to_numpy())
    assert rate == (errors > model.tolerance_).any(axis=1).mean()


def test_the_smallest_relative_tolerance_is_that_of_the_hardest_target():
    X, Y = two_targets()
    least = []
    for y in (Y / Y.mean()).to_numpy().T:
        w, b = cp.Variable(3), cp.Variable()
        least.append(cp.Problem(cp.Minimize(cp.max(cp.abs(X @ w + b - y) / y))).solve())
    assert sk.smallest_tolerance(Regressor(sk.Relative(1)), X, Y) == pytest.approx(max(least), 1e-5)
    with pytest.raises(sk.InfeasibleToleranceError):
        Regressor(sk.Relative(0.99 * max(least)), np.inf).fit(X, Y)


def test_identical_rows_conflict_target_by_target():
    X, Y = [[0], [0], [1]], [[0, 0], [1, 10], [3, 3]]
    assert Regressor({0: 0.6, 1: 6}, np.inf).fit(X, Y).certificate_.feasible
    with pytest.raises(sk.InfeasibleToleranceError, match="identical"):
        Regressor({0: 0.6, 1: 4}, np.inf, model=sk.MLP(4)).fit(X, Y)


def test_constraints_and_searches_take_a_tolerance_for_each_target():
    X, Y = two_targets()
    limits = {"price": 100, "share": 1e-4}
    constraints = {
        "blind": sk.Invariance([sk.Shift(0, 1), sk.Shift(1, 1)], limits),
        "cases": sk.RequiredCases(X[:1], Y[:1], sk.Relative(1e-3)),
    }
    model = Regressor(constraints=constraints).fit(X, Y)
    assert_allclose(model.coef_[:, 0], [100, 1e-4], rtol=1e-4)
    assert_allclose(model.predict(X[:1]), Y[:1], rtol=1.001e-3)
    assert model.constraints_["blind"].dual_coef_.shape == (60, 2)
    search = sk.PointwiseConstrainedRegressorCV(limits, [0, 1], cv=2).fit(X, Y)
    assert_array_equal(search.tolerance_[0], [100, 1e-4])
    assert sk.gamma_path(Regressor(limits), X, Y, [1], cv=2).status == ["optimal"]


@pytest.mark.parametrize("model", [sk.MLP(16), sk.Boosting(min_child_samples=2), "spline"], ids=str)
def test_other_models_bound_each_target(model):
    X, _ = regression(40)
    Y = np.c_[3 + np.sin(X[:, 0]), 8 + X[:, 1]]
    fitted = Regressor(sk.Relative(0.05), np.inf, model=model, random_state=0).fit(X, Y)
    assert abs(fitted.predict(X) / Y - 1).max() <= 0.05


@pytest.mark.parametrize(
    ("tolerance", "message"),
    [({"price": 1}, "one entry for each"), ({"prize": 1, "share": 1}, "Did you mean 'price'")],
)
def test_a_dict_must_name_each_target(tolerance, message):
    with pytest.raises(ValueError, match=message):
        Regressor(tolerance).fit(*two_targets())
