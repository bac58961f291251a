"""Wrong targets under robust losses, the coverage of quantiles, and units in splines and trees."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.datasets import make_friedman1

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor

ROBUST = ["absolute_error", sk.Huber(0.5), sk.Quantile(0.75)]
TREES = sk.Boosting(30, 0.2, 8)


def noisy(curve, loss=None, seed=3):
    """Return rows, targets, and the curve that the loss aims at."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, (500, 4))
    aim = curve(X) + 0.5 * norm.ppf(getattr(loss, "level", 0.5))
    return X, curve(X) + 0.5 * rng.normal(size=500), aim


def wave(X):
    return 3 * np.sin(X[:, 0])


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@pytest.mark.parametrize("loss", ROBUST, ids=str)
@pytest.mark.parametrize(
    ("model", "curve", "limit"),
    [
        ("linear", lambda X: X[:, 0], 0.12),
        ("spline", wave, 0.2),
        ("boosting", wave, 0.5),
        (sk.MLP(8), lambda X: X[:, 0], 0.3),
    ],
    ids=["linear", "spline", "boosting", "mlp"],
)
def test_a_few_wrong_targets_of_any_size_do_no_harm(model, curve, limit, loss):
    X, y, aim = noisy(curve, loss)
    for size in [1e12] if isinstance(model, sk.MLP) else [1e3, 1e7, 1e12]:
        wrong = y + np.pad([size, size, -size, 3 * size], (0, len(y) - 4))
        fitted = Regressor(None, model=model, loss=loss, random_state=0).fit(X, wrong)
        assert rmse(fitted.predict(X), aim) < limit


@pytest.mark.parametrize("loss", ROBUST, ids=str)
def test_wrong_targets_do_not_choose_the_pair(loss):
    X, y, _ = noisy(lambda X: (X[:, 1] - 5) * (X[:, 3] - 5) / 10)
    y[:3] = 1e9
    model = Regressor(None, model=sk.Spline(interactions=1), loss=loss).fit(X, y)
    assert model.model_.features.effects[-1].inputs == (1, 3)


@pytest.mark.parametrize("model", ["spline", sk.Boosting(min_child_samples=2)], ids=str)
def test_a_small_group_of_far_targets_is_not_taken_for_wrong(model):
    X, y, _ = noisy(lambda X: 1e5 * (X[:, 1] > 9.2))
    X[:, 1] = is_far = X[:, 1] > 9.2
    found = Regressor(None, model=model, loss="absolute_error").fit(X, y).predict(X)
    assert_allclose(np.median(found[is_far]), 1e5, rtol=0.01)


@pytest.mark.parametrize("level", [0.1, 0.9])
@pytest.mark.parametrize("model", ["spline", "boosting"])
def test_a_quantile_has_its_share_of_old_and_new_rows_below_it(model, level):
    X, y = make_friedman1(6000, 6, noise=3.0, random_state=7)
    fitted = Regressor(None, model=model, loss=sk.Quantile(level)).fit(X[:1000], y[:1000])
    is_below = y <= fitted.predict(X)
    assert is_below[:1000].mean() == pytest.approx(level, abs=0.03)
    assert is_below[1000:].mean() == pytest.approx(level, abs=0.05)


def test_a_spline_sees_a_column_that_moves_only_the_tails():
    X, noise, _ = noisy(lambda X: 0 * X[:, 0])
    model = Regressor(None, model="spline", loss=sk.Quantile(0.9)).fit(X, noise * X[:, 0])
    aim = 0.5 * norm.ppf(0.9) * X[:, 0]
    assert rmse(model.predict(X), aim) < aim.std() / 2


WEIGHTS = {
    "whole": np.random.default_rng(0).integers(1, 5, 500),
    "real": np.random.default_rng(0).uniform(2e3, 5e4, 500),
}


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("loss", ["squared_error", *ROBUST, "poisson", "gamma"], ids=str)
@pytest.mark.parametrize("model", [sk.Spline(interactions=1), TREES], ids=["spline", "boosting"])
def test_no_unit_changes_a_regression(model, loss, weight):
    X, y, _ = noisy(wave)

    def fitted(x_unit, y_unit, weight_unit):
        own = sk.Huber(loss.delta * y_unit) if isinstance(loss, sk.Huber) else loss
        regressor = Regressor(None, model=model, loss=own, random_state=0)
        regressor.fit(X * x_unit, (y + 6) * y_unit, WEIGHTS[weight] * weight_unit)
        return regressor.predict(X * x_unit) / y_unit

    expected, units = fitted(1, 1, 1), np.array([1e-36, 3e-4, 7.0, 1e30])
    assert_allclose(fitted(units, 1e-36, 1e7 / 3), expected, rtol=1e-5)
    assert_allclose(fitted(units[::-1], 1e30, 1e-9), expected, rtol=1e-5)


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("cuts", [[0], [-1, 2]])
@pytest.mark.parametrize("model", ["spline", TREES], ids=["spline", "boosting"])
def test_no_unit_changes_a_classification(model, cuts, weight):
    X, y, _ = noisy(wave)
    expected, found = (
        Classifier(model=model, random_state=0)
        .fit(X * x_unit, np.digitize(y, cuts), WEIGHTS[weight] * weight_unit)
        .predict_proba(X * x_unit)
        for x_unit, weight_unit in [(1, 1), (np.array([1e-36, 3e-4, 7.0, 1e30]), 1e-3 / 7)]
    )
    assert_allclose(found, expected, atol=1e-5)
