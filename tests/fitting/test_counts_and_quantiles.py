"""Poisson, gamma and quantile regression, as a user meets them."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import GammaRegressor, PoissonRegressor, QuantileRegressor, Ridge
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skeverywhere import (
    MLP,
    Adam,
    Approximates,
    Bounded,
    Box,
    Concave,
    Increasing,
    InfeasibleToleranceError,
    Kernel,
    Quantile,
    RequiredCases,
    Slope,
    StayClose,
    inspection,
    metrics,
    smallest_tolerance,
    verify,
)
from skeverywhere import PointwiseConstrainedRegressor as Regressor

LOG_LOSSES = ["poisson", "gamma"]
PEERS = {"poisson": PoissonRegressor, "gamma": GammaRegressor}
every_loss = pytest.mark.parametrize("loss", [*LOG_LOSSES, Quantile(0.9)], ids=str)
log_losses = pytest.mark.parametrize("loss", LOG_LOSSES)


def data(loss, n=120):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 2))
    mean = np.exp(1.2 + X[:, 0] + 0.5 * np.sin(3 * X[:, 1]))
    return X, rng.poisson(mean) if loss == "poisson" else mean * rng.gamma(8, 1 / 8, n)


def mean_loss(loss, y, predictions):
    if isinstance(loss, Quantile):
        return mean_pinball_loss(y, predictions, alpha=loss.level)
    return mean_tweedie_deviance(y, predictions, power=1 + (loss == "gamma")) / 2


@log_losses
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_without_a_bound_it_is_scikit_learns_fit(loss, fit_intercept, container):
    X, y = data(loss)
    weight, shared = np.arange(len(y)) % 4, {"alpha": 0.05, "fit_intercept": fit_intercept}
    ours = Regressor(None, loss=loss, tol=1e-13, **shared).fit(container(X), y, weight)
    peer = PEERS[loss](solver="newton-cholesky", tol=1e-12, **shared).fit(X, y, weight)
    assert_allclose(ours.coef_, peer.coef_, rtol=1e-6)
    assert_allclose(ours.predict(container(X)), peer.predict(X), rtol=1e-6)


@pytest.mark.parametrize("level", [0.03, 0.5, 0.9])
def test_without_a_bound_it_is_scikit_learns_quantile(level):
    X, y = data("gamma")
    weight = np.arange(len(y)) % 4
    ours = Regressor(None, loss=Quantile(level), alpha=0).fit(X, y, weight)
    peer = QuantileRegressor(quantile=level, alpha=0).fit(X, y, weight)
    assert_allclose(ours.predict(X), peer.predict(X), atol=1e-4)


@log_losses
def test_the_multipliers_are_sample_weights(loss):
    X, y = data(loss)  # Some counts equal the tolerance, so that their bands end at zero.
    ours = Regressor(2.0, loss=loss, alpha=0, tol=1e-12).fit(X, y)
    peer = PEERS[loss](alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y, 1 + ours.dual_coef_)
    assert ours.dual_coef_[ours.predict(X) > y].any() and ours.dual_coef_[ours.predict(X) < y].any()
    assert_allclose(ours.coef_, peer.coef_, rtol=1e-5)


@every_loss
@pytest.mark.parametrize("model", ["linear", Kernel(n_components=15), "spline"], ids=str)
def test_the_smallest_tolerance_is_where_fits_begin(loss, model):
    X, y = data(loss)
    estimator = Regressor(gamma=np.inf, loss=loss, model=model, random_state=0)
    smallest = smallest_tolerance(estimator, X, y)
    estimator.set_params(tolerance=smallest * (1 + 1e-3)).fit(X, y)
    assert estimator.certificate_.status == "optimal"
    assert smallest <= np.abs(estimator.predict(X) - y).max() <= estimator.tolerance
    with pytest.raises(InfeasibleToleranceError):
        estimator.set_params(tolerance=smallest * (1 - 1e-3)).fit(X, y)


@pytest.mark.parametrize("seed", [45, 51, 58, 59])
def test_conflicts_with_tiny_prices_or_with_bands_that_reach_zero(seed):
    rng, loss = np.random.default_rng(seed), ["poisson", "gamma", Quantile(0.9)][seed % 3]
    X = rng.uniform(-1, 1, (rng.choice([40, 150, 500]), 2))
    mean = rng.choice([1, 5, 200]) * np.exp(X[:, 0] + 0.5 * np.sin(3 * X[:, 1]))
    y = rng.poisson(mean) if loss == "poisson" else mean * rng.gamma(8, 1 / 8, len(X))
    estimator = Regressor(gamma=np.inf, loss=loss, model="spline")
    estimator.tolerance = 1.05 * smallest_tolerance(estimator, X, y)
    assert estimator.fit(X, y).certificate_.status == "optimal"


@every_loss
@pytest.mark.parametrize("model", ["linear", MLP((4,))], ids=str)
def test_identical_rows_conflict_in_the_targets_units(loss, model):
    X, y = [[0], [0], [1]], [100, 110, 1]
    with pytest.raises(InfeasibleToleranceError) as caught:
        Regressor(4.0, np.inf, loss=loss, model=model).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(5)
    assert_array_equal(caught.value.rows, [0, 1])
    assert Regressor(4.0, np.inf, loss=loss, side="under").fit(X, y).predict(X)[0] >= 106


@log_losses
@pytest.mark.parametrize("unit", [1e-8, 1e12])
def test_the_targets_unit_does_not_matter(loss, unit):
    X, y = data(loss)
    plain, scaled = (Regressor(2.0 * u, loss=loss, alpha=0).fit(X, u * y) for u in (1, unit))
    assert scaled.certificate_.status == "optimal"
    assert_allclose(scaled.predict(X), unit * plain.predict(X), rtol=1e-3)
    minimax = Regressor("smallest", np.inf, loss=loss, alpha=0).fit(X, unit * y)
    assert minimax.tolerance_ == pytest.approx(unit * smallest_tolerance(plain, X, y), rel=1e-4)


@every_loss
@pytest.mark.parametrize("model", ["linear", "spline"])
@pytest.mark.parametrize("n_rows", [1, 30])
def test_a_constant_target(loss, model, n_rows):
    X, _ = data(loss, n_rows)
    fitted = Regressor(loss=loss, model=model).fit(X, np.full(n_rows, 7))
    assert fitted.certificate_.status == "optimal"
    assert_allclose(fitted.predict(X), 7, rtol=1e-6)


@pytest.mark.parametrize("model", ["linear", "spline"])
def test_a_group_without_events(model):
    X, y = np.repeat([[0], [1]], 20, axis=0), np.r_[np.zeros(20), np.tile([2, 4], 10)]
    fitted = Regressor(None, loss="poisson", model=model).fit(X, y)
    assert fitted.certificate_.status == "optimal"
    assert_allclose(fitted.predict([[0], [1]]), [0, 3], atol=0.05)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("poisson", [1, -2, 3], "0 or more, and y goes down to -2"),
        ("poisson", [0, 0, 0], "y is 0 on every row"),
        ("gamma", [1, 0, 3], "positive values, .* use loss='poisson'"),
        ("gamma", [[1, 2]] * 3, "MultiOutputRegressor"),
        *[(Quantile(level), [1, 2, 3], "level of Quantile") for level in (0, 1, 90, np.nan, "a")],
    ],
    ids=str,
)
def test_bad_targets_and_levels(loss, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Regressor(loss=loss).fit([[0], [1], [2]], y)


def test_other_targets_are_checked_too():
    X, y = data("poisson")
    with pytest.raises(ValueError, match="0 or more"):
        Regressor(loss="poisson", constraints={"c": RequiredCases(X[:1], [-1], 1.0)}).fit(X, y)
    with pytest.raises(ValueError, match="StayClose's reference goes down to"):
        Regressor(loss="poisson", objective=StayClose(Ridge().fit(X, y))).fit(X, y)


@every_loss
def test_everything_reads_predictions(loss):
    X, y = data(loss)
    cases = RequiredCases(X[:2], y[:2] + np.array([3, 0]), 0.1, gamma=0.01)
    model = Regressor(gamma=5, loss=loss, constraints={"cases": cases}).fit(X, y)
    errors = np.abs(model.predict(X) - y)
    assert_allclose(model.violation_, np.maximum(errors - model.tolerance_, 0), atol=1e-12)
    assert_allclose(model.violation(X, y), model.violation_)
    assert metrics.violation_rate(model, X, y) == np.mean(errors > model.tolerance_) > 0
    assert_allclose(np.sort(inspection.row_report(model, X, y)["error"]), np.sort(errors))
    missed = np.maximum(np.abs(model.predict(cases.X) - cases.y) - 0.1, 0)
    assert_allclose(model.constraints_["cases"].violation_, missed)
    assert_allclose(model.constraints_["cases"].dual_coef_, 0.01 * (missed > 0))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    with pytest.raises(ValueError, match="tolerance_path"):
        inspection.sensitivity(model, 0.1)


@log_losses
@pytest.mark.parametrize("model", ["linear", "spline", MLP((8,))], ids=str)
def test_bounded_is_on_the_prediction(loss, model):
    X, y = data(loss)
    fitted = Regressor(None, loss=loss, model=model, constraints={"b": Bounded(2, 6)})
    fitted.set_params(random_state=0, max_iter=50 if isinstance(model, MLP) else None).fit(X, y)
    assert fitted.certificate_.verdicts["b"].status == "proved"
    predictions = fitted.predict(fitted.domain_.sample(2000, 0))
    assert 2 <= predictions.min() < 3 and 5 < predictions.max() <= 6
    assert verify(fitted, Bounded(lower=0)).status == "proved"
    verdict = verify(fitted, Bounded(upper=4))
    assert verdict.status == "refuted"
    assert verdict.worst == pytest.approx(fitted.predict(verdict.rows)[0])
    display = inspection.RequirementDisplay.from_estimator(fitted, Bounded(upper=4))
    heights = np.concatenate([line.get_ydata() for line in np.ravel(display.ax_)[0].lines])
    assert heights.min() >= 2 and heights.max() <= 6
    display.figure_.clear()


@log_losses
def test_shapes_are_on_the_log_mean(loss):
    X, y = data(loss)
    model = Regressor(None, loss=loss, constraints={"slope": Slope(0, upper=0.5)}).fit(X, y)
    assert model.coef_[0] == pytest.approx(0.5)
    assert verify(model, Concave(0)).status == "proved"
    verdict = verify(model, Slope(0, upper=0.4))
    assert verdict.worst == pytest.approx(0.5) and "log of the prediction" in verdict.reason
    pipeline = make_pipeline(StandardScaler(), clone(model).set_params(constraints=None)).fit(X, y)
    assert verify(pipeline, Concave(0), Box.from_rows(X)).status == "proved"


@log_losses
def test_approximates_is_on_the_prediction(loss):
    def simulator(X):
        return 2 * (X[:, 0] + 1) ** 1.5 + 0.5  # Below 0.8, the band reaches zero.

    def fit(function, tolerance):
        near = {"near": Approximates(function, tolerance)}
        return Regressor(None, loss=loss, constraints=near).fit(*data(loss))

    model = fit(simulator, 0.8)
    rows = model.domain_.sample(2000, 0)
    assert 0.6 < np.abs(model.predict(rows) - simulator(rows)).max() <= 0.8
    for verdict in model.certificate_.verdicts["near"], verify(model, Approximates(simulator, 0.8)):
        error = abs(model.predict(verdict.rows) - simulator(verdict.rows))[0]
        assert (verdict.status, verdict.worst) == ("proved", pytest.approx(error))
    with pytest.raises(InfeasibleToleranceError):
        fit(simulator, 0.05)
    with pytest.raises(ValueError, match="needs a number"):
        fit(simulator, "smallest")
    with pytest.raises(ValueError, match="no prediction is negative"):
        fit(lambda X: X[:, 0], 0.8)


@log_losses
def test_the_price_of_a_bound_is_per_unit_of_the_prediction(loss):
    def fit(limits):
        return Regressor(None, loss=loss, constraints={"b": Bounded(*limits)}).fit(*data(loss))

    for limits, looser in [((None, 6), (None, 6.001)), ((2, None), (1.999, None))]:
        tight = fit(limits)
        gain = tight.certificate_.primal - fit(looser).certificate_.primal
        assert tight.constraints_["b"].dual_coef_.sum() == pytest.approx(gain / 0.001, rel=0.01)


def test_bounds_that_no_mean_meets():
    X, y = data("poisson")
    with pytest.raises(ValueError, match="no room for a positive mean"):
        Regressor(loss="poisson", constraints={"b": Bounded(upper=0)}).fit(X, y)
    capped = {"b": Bounded(upper=y.max() - 3)}
    with pytest.raises(InfeasibleToleranceError) as caught:
        Regressor(2, np.inf, loss="poisson", side="under", constraints=capped).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(3, rel=1e-9)


def test_an_increasing_quantile():
    X, y = data("gamma", 400)
    model = Regressor(None, loss=Quantile(0.9), model="spline", constraints={"up": Increasing(1)})
    model.fit(X, y)
    assert model.certificate_.verdicts["up"].status == "proved"
    assert np.diff(model.predict(np.c_[np.zeros(500), np.linspace(-1, 1, 500)])).min() >= 0
    assert np.mean(y <= model.predict(X)) == pytest.approx(0.9, abs=0.02)


@every_loss
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_gradient_solvers_reach_the_exact_optimum(loss, solver):
    X, y = data(loss)
    exact = Regressor(2.0, loss=loss).fit(X, y).certificate_.primal
    fitted = Regressor(2.0, loss=loss, solver=solver, random_state=0).fit(X, y)
    assert fitted.certificate_.primal == pytest.approx(exact, rel=5e-3)


@every_loss
def test_a_network_beats_a_line(loss):
    X, y = data(loss, 300)
    network = Regressor(3.0, 1.0, loss=loss, model=MLP((16,)), random_state=0)
    network.set_params(solver=Adam(validation=0.2))
    line = Regressor(3.0, 1.0, loss=loss)
    ours, theirs = (mean_loss(loss, y, model.fit(X, y).predict(X)) for model in (network, line))
    assert ours < 0.9 * theirs


@every_loss
def test_boosting_meets_a_hard_bound(loss):
    pytest.importorskip("lightgbm")
    X, y = data(loss, 200)
    free = Regressor(None, loss=loss, model="boosting", random_state=0).fit(X, y)
    tolerance = 0.8 * np.abs(free.predict(X) - y).max()
    bounded = clone(free).set_params(tolerance=tolerance, gamma=np.inf).fit(X, y)
    assert np.abs(bounded.predict(X) - y).max() <= tolerance


def test_a_wrapped_estimator():
    X, y = data("gamma")
    trees = HistGradientBoostingRegressor(loss="quantile", quantile=0.9, max_iter=10)
    fitted = Regressor(3.0, loss=Quantile(0.9), model=trees, max_iter=5).fit(X, y)
    free = np.maximum(np.abs(trees.fit(X, y).predict(X) - y) - 3, 0)
    assert fitted.violation_.sum() < free.sum()
    with pytest.raises(ValueError, match="need a model of the log mean"):
        Regressor(loss="gamma", model=GammaRegressor()).fit(X, y)
