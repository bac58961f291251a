"""The spline model, without requirements on its domain."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline

from skeverywhere import Huber, PointwiseConstrainedClassifier, PointwiseConstrainedRegressor
from skeverywhere._forms.spline_basis import CurveBasis, place_knots, roughness
from skeverywhere._models.spline import Spline
from skeverywhere._table.domain import Axis

pytestmark = pytest.mark.filterwarnings("error")


def regressor(loss="squared_error", **parameters):
    return PointwiseConstrainedRegressor(None, model=Spline(**parameters), loss=loss)


def classifier(**parameters):
    return PointwiseConstrainedClassifier(None, model=Spline(**parameters))


def waves(n_rows=200, noise=0.2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 3))
    return X, np.sin(6 * X[:, 0]) + X[:, 1] ** 2 + noise * rng.normal(size=n_rows)


def scales(model):
    return np.array([effect.scale for effect in model.model_.features.effects])


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("is_classifier", [False, True])
def test_fit_matches_cvxpy_on_scipys_bsplines(degree, is_classifier):
    X, y = waves()
    make, y = (classifier, y > 0.3) if is_classifier else (regressor, y)
    model = make(degree=degree, smoothing=0.003).fit(X, y)
    outputs, penalty = cp.Variable(), 0
    for x, basis in zip(X.T, model.model_.features.bases, strict=True):
        design = BSpline.design_matrix(x, basis.knots, degree)
        coef = cp.Variable(design.shape[1])
        outputs = outputs + design @ coef
        penalty += cp.quad_form(coef, cp.psd_wrap(roughness(basis.knots, degree)))
    losses = cp.logistic(cp.multiply(1 - 2.0 * y, outputs)) if is_classifier else (outputs - y) ** 2
    cp.Problem(cp.Minimize(cp.mean(losses) + 0.003 * penalty)).solve(cp.CLARABEL)
    found = model.decision_function(X) if is_classifier else model.predict(X)
    assert_allclose(found, outputs.value, atol=1e-3 if is_classifier else 1e-6)


def test_labels_match_ridge_on_indicators():
    rng = np.random.default_rng(0)
    index, y = rng.integers(4, size=50), rng.normal(size=50)
    X = pd.DataFrame({"a": pd.Categorical.from_codes(index, list("wxyz"), ordered=True)})
    design = np.column_stack([np.eye(4)[index], np.ones(50)])
    coef = np.linalg.solve(design.T @ design + 50 * np.diag([0.1] * 4 + [0]), design.T @ y)
    assert_allclose(regressor(smoothing=0.1).fit(X, y).predict(X), design @ coef, atol=1e-9)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", Huber(0.1)])
def test_auto_smoothing_finds_the_curve(loss):
    (X, y), (new, truth) = waves(), waves(noise=0, seed=1)
    assert np.std(regressor(loss).fit(X, y).predict(new) - truth) < 0.08


def test_auto_smoothing_does_not_blur_a_noiseless_function():
    X, y = waves(noise=0)
    auto, rough = (
        regressor(n_knots=20, degree=3, smoothing=s).fit(X, y).predict(X) for s in ("auto", 1e-14)
    )
    assert np.std(auto - y) < 1.1 * np.std(rough - y) < 1e-4


@pytest.mark.parametrize("cuts", [[0.3], [-0.2, 0.8]])
def test_auto_smoothing_finds_classes(cuts):
    (X, y), (new, truth) = waves(400), waves(noise=0, seed=1)
    assert classifier().fit(X, np.digitize(y, cuts)).score(new, np.digitize(truth, cuts)) > 0.92


def test_separable_classes_and_several_targets():
    X, y = waves(noise=0)
    assert classifier().fit(X, X[:, 0] > 0.5).score(X, X[:, 0] > 0.5) > 0.98
    targets = np.column_stack([y, X[:, 2]])
    assert regressor(interactions=1).fit(X, targets).score(X, targets) > 0.999


@pytest.mark.parametrize("smoothing", ["auto", 0.01])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_units_and_offsets_change_nothing(loss, smoothing):
    X, y = waves()
    expected = regressor(loss, smoothing=smoothing).fit(X, y).predict(X)
    moved = 1e3 * X + 1e9
    found = regressor(loss, smoothing=smoothing).fit(moved, 1e6 * y + 7).predict(moved)
    assert_allclose((found - 7) / 1e6, expected, atol=1e-4)


@pytest.mark.parametrize("make", [regressor, classifier])
def test_weights_count_as_copies(make):
    X, y = waves()
    y = y if make is regressor else y > 0.3
    weight = np.random.default_rng(0).integers(1, 4, size=len(y))
    weighted = make(interactions=1).fit(X, y, sample_weight=weight)
    copied = make(interactions=1).fit(X.repeat(weight, axis=0), y.repeat(weight))
    assert_allclose(scales(weighted), scales(copied), rtol=1e-6)
    assert_allclose(weighted.model_.coef, copied.model_.coef, atol=1e-5)


@pytest.mark.parametrize("unit", [1, 1e-3])
def test_a_table_of_frequencies_counts_as_its_rows(unit):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.choice(list("wxyz"), 3000), "b": rng.integers(3, size=3000)})
    rows["y"] = rng.random(3000) < 0.2 + 0.1 * rows.b + 0.2 * (rows.a == "x")
    table = rows.value_counts().reset_index()
    X = table[["a", "b"]]
    tallied = classifier().fit(X, table.y, sample_weight=unit * table["count"])
    listed = classifier().fit(rows[["a", "b"]], rows.y)
    assert_allclose(tallied.predict_proba(X), listed.predict_proba(X), atol=1e-6)


def test_whole_days_of_exposure_are_not_copies():
    rng, X = np.random.default_rng(0), waves()[0]
    days = rng.integers(1, 366, len(X))
    rate = rng.poisson(0.02 * days * np.exp(X[:, 0])) / days
    whole, measured = (
        regressor("poisson").fit(X, rate, sample_weight=weight).predict(X)
        for weight in (days, days + 1e-6 * rng.random(len(X)))
    )
    assert_allclose(whole, measured, rtol=1e-4)
    assert np.std(np.log(whole) - X[:, 0]) < np.std(X[:, 0]) / 3


def test_too_many_labels_are_refused():
    names = [f"shop {a}{b}" for a in "abc" for b in range(1000)]
    X = pd.DataFrame({"size": np.arange(9000), "shop": pd.Categorical(names * 3)})
    with pytest.raises(ValueError, match=r"'shop' has 3,000.*TargetEncoder"):
        regressor().fit(X, X["size"])


@pytest.mark.parametrize("make", [regressor, classifier])
def test_the_pair_that_interacts_is_picked(make):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(500, 5)), columns=list("abcde"))
    X["f"] = rng.choice(list("xyz"), size=500)
    y = X.a + X.b * X.d + 2 * X.c * (X.f == "x") + 0.3 * rng.normal(size=500)
    model = make(interactions=2).fit(X, y if make is regressor else y > 0)
    assert [effect.inputs for effect in model.model_.features.effects[6:]] == [(1, 3), (2, 5)]


def test_a_triple_is_a_full_tensor_product():
    X = pd.DataFrame(waves()[0], columns=list("abc"))
    y = X.a * X.b * X.c + X.a * X.b
    model = regressor(n_knots=3, interactions=[("c", 0, "b"), ("a", "b")]).fit(X, y)
    assert model.model_.features.size == 4**3 - 1
    assert_allclose(model.predict(X), y, atol=1e-5)


def test_awkward_columns():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "gain": np.where(rng.random(300) < 0.92, 0, rng.lognormal(8, 1, 300)),
            "few": rng.integers(3, size=300),
            "constant": 5.0,
            "empty": np.nan,
            "flag": rng.random(300) < 0.5,
            "gaps": np.where(rng.random(300) < 0.2, np.nan, rng.random(300)),
            "label": rng.choice(["a", "b", None], size=300),
        }
    )
    y = X.few**2 + X.flag + X.gaps.fillna(3) + X.label.isna() + X.gain / X.gain.max()
    model = regressor(interactions=2).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-3)
    assert len(np.unique(model.model_.features.bases[0].knots)) == 10
    restored = pickle.loads(pickle.dumps(model))
    assert restored.model_.features == model.model_.features
    assert model.model_.features != regressor(interactions=2).fit(X[1:], y[1:]).model_.features


@pytest.mark.parametrize("n_rows", [1, 2, 30])
def test_nothing_to_learn(n_rows):
    X = waves(n_rows)[0]
    assert_allclose(regressor().fit(X, np.full(n_rows, 3.0)).predict(X), 3)
    assert_allclose(regressor(interactions=1).fit(0 * X, X[:, 0]).predict(X), X[:, 0].mean())


def test_new_labels_and_missing_values_are_average_and_far_numbers_are_level():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(60), "label": rng.choice(["a", "b"], size=60)})
    y = X.x + (X.label == "a")
    model = regressor().fit(X, y)
    with pytest.warns(UserWarning, match="never saw: 'new' in column 'label'"):
        average = model.predict(pd.DataFrame({"x": np.nan, "label": ["new", None]}))
    assert_allclose(average, y.mean())
    low, lowest, high, highest = model.predict(
        X[:4].assign(x=[X.x.min(), -9, X.x.max(), 9], label="a")
    )
    assert_allclose([low, high], [lowest, highest], rtol=1e-15)


@pytest.mark.parametrize(("low", "high"), [(-1e6, 1e6), (0.4, 0.6), (-0.01, 1.01), (5.0, 6.0)])
def test_the_outer_knots_are_the_domains_ends(low, high):
    x = np.linspace(0, 1, 100)
    basis = CurveBasis.fit(Axis(0, low, high), x, np.full(100, 0.01), 10, 2)
    assert (basis.knots[0], basis.knots[-1]) == (low, high)
    design, y = np.column_stack([basis(x), np.ones(100)]), np.sin(3 * x.clip(low, high))
    assert_allclose(design @ np.linalg.lstsq(design, y)[0], y, atol=2e-3)


def test_values_that_differ_by_rounding_share_a_knot():
    assert len(place_knots(np.array([0, 0.3, 0.1 + 0.2, 1]), 0, 1, 10)) == 3


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_knots": 1}, "n_knots"),
        ({"degree": 0}, "degree"),
        ({"degree": 6}, "degree"),
        ({"smoothing": 0}, "smoothing"),
        ({"smoothing": "gcv"}, "smoothing"),
        ({"interactions": -1}, "interactions"),
        ({"interactions": True}, "interactions"),
        ({"interactions": "some"}, "interactions"),
        ({"interactions": (0, 1)}, "list of tuples"),
        ({"interactions": [(0, "x")]}, "no column 'x'"),
        ({"interactions": [(0, 0)]}, "repeats"),
        ({"interactions": [(0, 1, 2)], "n_knots": 100}, "fewer interactions"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        regressor(**parameters).fit(*waves())


def test_an_intercept_is_needed():
    with pytest.raises(ValueError, match="fit_intercept"):
        regressor().set_params(fit_intercept=False).fit(*waves())


def test_infinity_is_refused():
    X, y = waves()
    X[0, 1] = np.inf
    with pytest.raises(ValueError, match="infinit"):
        regressor().fit(X, y)
