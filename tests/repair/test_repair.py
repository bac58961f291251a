"""Repairs of other libraries' models, judged through their own predictions."""

import pickle
import subprocess
import sys
from itertools import product

import cvxpy as cp
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy import sparse
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

from skeverywhere import (
    Bounded,
    Box,
    Convex,
    Decreasing,
    Increasing,
    Indifferent,
    InfeasibleToleranceError,
    PointwiseConstrainedRegressor,
    Relative,
    RequiredCases,
    Slope,
    repair,
    verify,
)
from skeverywhere._repair import leaves
from skeverywhere.verification import outputs_of
from tests.libraries import LINES, PLAIN, TARGET, TREES, column, extreme, fitted, label, light

# These are written back just as another is.
ALIKE = {"tree", "forest", "gradient encoded", "histogram on text", "histogram poisson", "tweedie"}
ALIKE |= {f"lightgbm {kind}" for kind in ("codes", "custom", "dart", "no missing", "offset")}
ALIKE |= {"lightgbm of two", "lightgbm sigmoid", "lightgbm poisson", "xgboost", "xgboost poisson"}


def along(model, X, requirement, j, values):
    """Return what a requirement is about, on some real rows with each value in a column."""
    outputs = outputs_of(model, requirement, Box.from_rows(X))
    points = np.repeat(outputs.domain.points(X)[:60, None], len(values), axis=1)
    points[:, :, j] = values
    weights = outputs.response.quantities(requirement.label, "")[0].weights
    return (outputs.evaluate(np.concatenate(points)) @ weights).reshape(60, -1)


@pytest.mark.parametrize("name", [name for name in TREES | LINES if name not in ALIKE])
def test_every_model_that_is_read_is_repaired(name):
    model, X = fitted(name)
    before = pickle.dumps(model)
    # Every line rises with income, and no tree does so everywhere.
    direction = (Increasing, Decreasing)[name in LINES](column(X, "income"), **label(model))
    blind = Indifferent(column(X, "sex"), 0.02, **label(model))
    fixed = pickle.loads(pickle.dumps(repair(model, {"a": direction, "b": blind}, X)))
    assert type(fixed) is type(model)
    assert pickle.dumps(model) == before
    old, new = (np.diff(along(m, X, direction, 0, np.linspace(-2, 2, 30))) for m in (model, fixed))
    assert (direction._sign * old).min() < 0 <= (direction._sign * new).min()
    assert np.ptp(along(fixed, X, blind, 2, [0, 1]), axis=1).max() <= 0.02
    if hasattr(fixed, "predict_proba"):
        probabilities = fixed.predict_proba(X)
        assert probabilities.min() >= 0
        np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost sparse", "extra trees of three", "logistic"])
def test_at_tolerance_zero_some_columns_change_nothing(name):
    model, X = fitted(name)
    fixed = repair(model, {"blind": Indifferent(["code", "net debt"])}, X)
    moved = X.assign(**{key: X[key].array[::-1] for key in ("code", "net debt")})
    predict = getattr(fixed, "predict_proba", fixed.predict)
    np.testing.assert_array_equal(predict(moved), predict(X))
    assert verify(fixed, Indifferent(["code", "net debt"]), Box.from_rows(X)).status == "proved"
    assert np.std(predict(X), axis=0).min() > 0


def test_the_leaves_are_those_of_the_quadratic_program():
    rng, grid = np.random.default_rng(0), np.array(list(product(range(6), range(3))), dtype=float)
    X = grid[rng.integers(len(grid), size=300)]
    model = light().fit(X, np.sin(X[:, 0]) * (1 + X[:, 1]) + X[:, 0] / 2)
    fixed = repair(model, {"up": Increasing(0)}, X)

    reached, cells = (model.predict(rows, pred_leaf=True) for rows in (X, grid))
    change, cost, orders = 0, 0, []
    for t, own in enumerate(reached.T):
        old = np.array([model.booster_.get_leaf_output(t, k) for k in range(own.max() + 1)])
        new, table = cp.Variable(len(old)), cells[:, t].reshape(6, 3)
        change += (new - old)[own]
        cost += leaves.RIDGE * cp.sum_squares((new - old)[own])
        orders.append(new[table[:-1].ravel()] <= new[table[1:].ravel()])
    cp.Problem(cp.Minimize(cp.sum_squares(change) + cost), orders).solve()
    assert change.value.std() > 0.3
    np.testing.assert_allclose(fixed.predict(X) - model.predict(X), change.value, atol=0.01)


def test_the_coefficients_are_those_of_least_squares_under_the_limits():
    X = PLAIN.assign(other=PLAIN["income"] + PLAIN["sex"] + PLAIN["net debt"] ** 2)
    model = LinearRegression().fit(X, TARGET)
    wanted = {"slope": Slope("income", upper=0.1), "sex": Indifferent("sex", 0.01)}
    fixed = repair(model, wanted | {"code": Increasing("code")}, X)
    coef, intercept = cp.Variable(5), cp.Variable()
    cost = cp.sum_squares(X.to_numpy() @ coef + intercept - model.predict(X))
    cp.Problem(cp.Minimize(cost), [coef[0] <= 0.1, cp.abs(coef[2]) <= 0.01, coef[3] >= 0]).solve()
    np.testing.assert_allclose(fixed.coef_, coef.value, atol=1e-5)
    assert fixed.coef_[3] == 0


def test_a_line_through_the_origin_stays_there():
    model, X = fitted("ridge of two targets")
    assert not np.any(repair(model, {"down": Decreasing("code")}, X).intercept_)


def test_xgboost_s_line_is_repaired():
    model = xgb.XGBRegressor(booster="gblinear", n_jobs=1).fit(PLAIN, TARGET)
    fixed = repair(model, {"a": Slope("income", upper=0.1), "b": Indifferent("code")}, PLAIN)
    assert (fixed.coef_[0], fixed.coef_[3]) == (pytest.approx(0.1, abs=1e-3), 0)


@pytest.mark.parametrize(
    "name", ["lightgbm stopped", "xgboost dart", "forest", "gradient", "poisson"]
)
def test_a_model_that_complies_comes_back_unchanged(name):
    model, X = fitted(name)
    cases = RequiredCases(X[:3], model.predict(X[:3]), 0.01)
    same = repair(model, {"loose": Indifferent("sex", 99), "cases": cases}, X)
    assert same is not model
    np.testing.assert_array_equal(same.predict(X), model.predict(X))


@pytest.mark.parametrize("name", ["lightgbm poisson", "xgboost", "forest", "histogram", "poisson"])
def test_required_cases_of_a_regressor(name):
    model, X = fitted(name)
    wanted = abs(model.predict(X[:2])) * [1.5, 0.7]
    cases = RequiredCases(X[:2], wanted, Relative(0.01))
    fixed = repair(model, {"cases": cases, "up": Increasing("income")}, X)
    assert (abs(fixed.predict(X[:2]) / wanted - 1) <= 0.01).all()


@pytest.mark.parametrize("name", ["lightgbm of three", "extra trees of three", "logistic of three"])
@pytest.mark.parametrize("margin", [0, 0.5])
def test_required_cases_lead_by_their_margin(name, margin):
    model, X = fitted(name)
    wanted = (model.predict(X[:2]) + 1) % 3
    fixed = repair(model, {"cases": RequiredCases(X[:2], wanted, margin=margin)}, X)
    np.testing.assert_array_equal(fixed.predict(X[:2]), wanted)
    *_, second, first = np.sort(fixed.predict_proba(X[:2])).T
    assert (first >= np.exp(margin) * second).all()


@pytest.mark.parametrize("name", ["lightgbm of two", "forest of two classes", "logistic"])
def test_a_classifier_s_tolerance_is_a_log_loss(name):
    model, X = fitted(name)
    fixed = repair(model, {"cases": RequiredCases(X[:2], ["no", "yes"], 0.1)}, X)
    assert (-np.log(np.diag(fixed.predict_proba(X[:2]))) <= 0.1).all()


@pytest.mark.parametrize("name", ["lightgbm offset", "least squares"])
def test_a_conflict_names_its_constraints_and_cases(name):
    model, X = fitted(name)
    rows = PLAIN.iloc[[1, 0, 0]].assign(income=[0.0, -1.0, 1.0])
    wanted = {"cases": RequiredCases(rows, [1, 2, 0], 0.5), "up": Increasing("income")}
    with pytest.raises(InfeasibleToleranceError, match=r"'cases' \(cases \[1, 2\]\) and 'up'") as e:
        repair(model, wanted | {"sex": Indifferent("sex", 50)}, X)
    assert e.value.constraints.keys() == wanted.keys()


def test_slopes_may_conflict():
    model, X = fitted("least squares")
    with pytest.raises(InfeasibleToleranceError, match="'steep' and 'small'"):
        repair(model, {"steep": Slope("sex", lower=2), "small": Indifferent("sex", 1)}, X)


def test_the_domain_limits_what_is_repaired():
    X = np.arange(4.0).repeat(5)[:, None]
    model = DecisionTreeRegressor().fit(X, np.repeat([1, 0, 5, 3], 5))
    fixed = repair(model, {"up": Increasing(0)}, X, domain=Box({0: (0, 2)}))
    np.testing.assert_allclose(fixed.predict(X[::5]), [0.5, 0.5, 5, 3], atol=0.01)


@pytest.mark.parametrize("scale", [1e-8, 1e12])
def test_the_unit_of_the_target_does_not_matter(scale):
    def fixed(unit):
        model = DecisionTreeRegressor(max_depth=4, random_state=0).fit(PLAIN, TARGET)
        model.tree_.value[...] *= unit
        wanted = {"up": Increasing("income"), "sex": Indifferent("sex", 0.1 * unit)}
        return repair(model, wanted, PLAIN).predict(PLAIN) / unit

    np.testing.assert_allclose(fixed(scale), fixed(1), atol=0.01)


def test_the_copies_ship_without_skeverywhere_and_explain_their_new_leaves(tmp_path):
    wanted, X = {"up": Increasing("income")}, PLAIN
    first, second = (repair(fitted(f"{n} stopped")[0], wanted, X) for n in ("lightgbm", "xgboost"))
    first.booster_.save_model(tmp_path / "model.txt")
    second.save_model(tmp_path / "model.ubj")
    loaded = xgb.XGBRegressor()
    loaded.load_model(tmp_path / "model.ubj")
    assert (lgb.Booster(model_file=tmp_path / "model.txt").predict(X) == first.predict(X)).all()
    assert (loaded.predict(X) == second.predict(X)).all()

    np.testing.assert_allclose(first.predict(X, pred_contrib=True).sum(axis=1), first.predict(X))
    rounds = 0, second.best_iteration + 1
    parts = second.get_booster().predict(xgb.DMatrix(X), pred_contribs=True, iteration_range=rounds)
    np.testing.assert_allclose(parts.sum(axis=1), second.predict(X), atol=1e-5)

    code = "import pickle, sys; sys.modules['skeverywhere'] = None; "
    code += "X, *models = pickle.load(sys.stdin.buffer); [m.predict(X) for m in models]"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps([X, first, second]), check=True)


def test_an_interrupt_leaves_the_original_whole(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model, X = fitted("histogram")
    before = pickle.dumps(model)
    monkeypatch.setattr(leaves, "in_order", interrupt)
    with pytest.raises(KeyboardInterrupt):
        repair(model, {"up": Increasing("income")}, X)
    assert pickle.dumps(model) == before


def test_mistakes_are_named():
    up, trees, X = {"up": Increasing("income")}, fitted("gradient")[0], PLAIN
    soft = RequiredCases(X[:1], [0], 1, gamma=1)
    for error, message, model, constraints in [
        (ValueError, "Clip the predictions", trees, {"range": Bounded(0)}),
        (ValueError, "cannot impose 'bent'", trees, {"bent": Convex("income")}),
        (ValueError, "linear models only", trees, {"slope": Slope("income", 1)}),
        (ValueError, "In constraint 'up'.*no column", trees, {"up": Increasing("incme")}),
        (ValueError, "no finite gamma", trees, {"cases": soft}),
        (ValueError, "tolerance of 0", trees, {"cases": RequiredCases(X[:1], [0], 0)}),
        (TypeError, "must be a dict", trees, [Increasing("income")]),
        (ValueError, "SVR cannot be repaired", SVR().fit(X, TARGET), up),
        (ValueError, "linear_tree", light(linear_tree=True).fit(X, TARGET), up),
        (TypeError, "among its constraints", PointwiseConstrainedRegressor().fit(X, TARGET), up),
        (ValueError, "not fitted", Ridge(), up),
    ]:
        with pytest.raises(error, match=message):
            repair(model, constraints, X)
    rows = sparse.csr_matrix(X.to_numpy())
    with pytest.raises(ValueError, match="zeros of a sparse matrix"):
        repair(extreme().fit(rows, TARGET), {"up": Increasing(0)}, rows)
    with pytest.raises(ValueError, match="in the same order"):
        repair(trees, up, X[X.columns[::-1]])


@pytest.mark.parametrize("seed", range(6))
def test_a_line_on_one_hot_columns_may_lose_some_and_order_another(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.integers([12, 6, 2], size=(300, 3)), columns=["grade", "job", "sex"])
    y = rng.normal(size=12)[X["grade"]] + X["sex"] + rng.normal(size=300)
    model = make_pipeline(OneHotEncoder(), Ridge()).fit(X, y)
    fixed = repair(model, {"up": Increasing("grade"), "fair": Indifferent(["job", "sex"])}, X)
    nearest = IsotonicRegression().fit_transform(X["grade"], model.predict(X))
    np.testing.assert_allclose(fixed.predict(X), nearest, atol=1e-4)


def test_a_conflict_never_rests_on_removing_a_column_that_may_have_an_effect(monkeypatch):
    X = pd.DataFrame({"sex": [0.0, 1.0] * 10, "wed": [0.0, 0.0, 1.0, 1.0] * 5})
    model, pair = LinearRegression().fit(X, 2 * X["sex"] + 40 * X["wed"]), X[:2]
    wanted = {"same": Indifferent(["sex", "wed"], 0.5), "pair": RequiredCases(pair, [5, 5.3], 0.05)}
    np.testing.assert_allclose(repair(model, wanted, X).predict(pair), [5, 5.3], atol=0.05)
    # As where the proof stays open, and the repair falls back on no effect at all.
    monkeypatch.setattr("skeverywhere._repair.demands.Swapping._cut", lambda *_: False)
    with pytest.raises(ValueError, match="too little room for a proof") as caught:
        repair(model, wanted, X)
    assert not isinstance(caught.value, InfeasibleToleranceError)
