"""Verdicts on other libraries' models, against brute force through their own predictions."""

import pickle
from itertools import product

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from skeverywhere import Bounded, Box, Decreasing, Increasing, Indifferent, Slope, verify
from tests.libraries import PLAIN, extreme, fitted, histogram, light, small

VALUES = [-1.0, 0.0, 1.0, 2.0]
BETWEEN = [*np.arange(-1, 2.1, 0.25), np.nan]  # Has a value in every cell of the fitted trees.
MODELS = {
    "forest": lambda sign: small(ensemble.RandomForestRegressor, monotonic_cst=[sign, 0, 0]),
    "histogram": lambda sign: histogram(monotonic_cst=[sign, 0, 0], min_samples_leaf=2),
    "lightgbm": lambda sign: light(monotone_constraints=[sign, 0, 0]),
    "lightgbm zero": lambda sign: light(zero_as_missing=True, monotone_constraints=[sign, 0, 0]),
    "xgboost": lambda sign: extreme(monotone_constraints=(sign, 0, 0)),
    "xgboost zero": lambda sign: extreme(missing=0, monotone_constraints=(sign, 0, 0)),
}


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([1, 0]))
def test_verdicts_match_brute_force(name, seed, sign):
    rng = np.random.default_rng(seed)
    X = rng.choice(VALUES if name == "forest" else [*VALUES, np.nan], (80, 3))
    model = MODELS[name](sign).fit(X, rng.normal(size=80) + np.nan_to_num(X[:, 0]))
    values = BETWEEN[:-1] if name == "forest" else BETWEEN
    table = model.predict(np.array(list(product(values, repeat=3)))).reshape([len(values)] * 3)
    table, box = table.astype(float), Box.from_rows(X)

    falls = np.diff(table[: len(BETWEEN) - 1], axis=0).min() < 0
    verdict = verify(model, Increasing(0), box, max_evaluations=500)
    assert verdict.status == ("refuted" if falls else "proved")
    assert not falls or np.diff(model.predict(verdict.rows)) < 0
    for state, exact in [
        (lambda limit: Indifferent(1, limit), np.ptp(table, axis=1).max()),
        (lambda limit: Bounded(upper=limit), table.max()),
    ]:
        assert verify(model, state(exact + 1e-4), box, max_evaluations=500).status == "proved"
        verdict = verify(model, state(exact - 1e-4), box, max_evaluations=500)
        assert (verdict.status, verdict.worst) == ("refuted", pytest.approx(exact, abs=1e-5))


def test_a_dip_one_float32_wide_is_found():
    X = (np.float32(1000) + np.spacing(np.float32(1000)) * np.arange(5.0))[:, None]
    for model in DecisionTreeRegressor(), extreme(learning_rate=1, min_child_weight=0):
        model.fit(X.repeat(9, axis=0), np.repeat([0, 2, 1, 3, 4], 9))
        verdict = verify(model, Increasing(0), Box({0: (0, 1e6)}))
        assert verdict.status == "refuted"
        assert np.diff(model.predict(verdict.rows)) < 0


def test_a_box_may_end_on_a_threshold():
    X = np.repeat([0.0, 1.0], 20)[:, None]
    tree, boosted = (m.fit(X, -X[:, 0]) for m in (DecisionTreeRegressor(), extreme()))
    assert verify(tree, Increasing(0), Box({0: (0, 0.5)})).status == "proved"
    assert verify(tree, Increasing(0), Box({0: (0.5, 1)})).status == "refuted"
    assert verify(boosted, Increasing(0), Box({0: (0, 1)})).status == "refuted"
    assert verify(boosted, Increasing(0), Box({0: (1, 2)})).status == "proved"


def test_a_failure_where_no_training_row_lies_is_found():
    X = np.repeat([[0, 0], [1, 0], [1, 1]], 20, axis=0).astype(float)
    model = light(n_estimators=1, learning_rate=1.0).fit(X, np.repeat([0, 1, -9], 20))
    assert verify(model, Increasing(0), Box.from_rows(X)).status == "proved"
    model = light(n_estimators=1, learning_rate=1.0).fit(X, np.repeat([0, 9, 8], 20))
    leaf = model.predict(X[-1:], pred_leaf=True).item()
    model.booster_.set_leaf_output(0, leaf, -1.0)
    verdict = verify(model, Increasing(0), Box.from_rows(X))
    assert verdict.status == "refuted"
    assert verdict.rows[0, 0] < 0.5 and verdict.rows[0, 1] > 0


def test_a_failure_only_where_a_value_is_missing():
    X = np.array(list(product([0.0, 1.0], [0.0, 1.0, np.nan]))).repeat(20, axis=0)
    y = np.where(np.isnan(X[:, 1]), 9 - X[:, 0], X[:, 0])
    for model in light(), extreme(), histogram(), DecisionTreeRegressor():
        model.fit(X, y)
        assert verify(model, Increasing(0), Box({0: (0, 1), 1: (0, 1)})).status == "proved"
        assert np.isnan(verify(model, Increasing(0), Box.from_rows(X)).rows[:, 1]).all()


def test_f_comes_before_a_log_link():
    model, X = fitted("poisson")
    slope = model[-1].coef_[-2] / X["income"].std(ddof=0)
    box = Box.from_rows(X)
    verdict = verify(model, Slope("income", 0.999 * slope, 1.001 * slope), box)
    assert (verdict.status, verdict.about) == ("proved", "the log of the prediction")
    verdict = verify(model, Bounded(upper=1), box)
    assert verdict.worst == pytest.approx(model.predict(verdict.rows)[0])


@pytest.mark.parametrize("name", ["logistic", "lightgbm of two", "xgboost of two"])
def test_a_probability_is_bounded_through_its_logit(name):
    model, X = fitted(name)
    verdict = verify(model, Bounded(upper=0.5), box := Box.from_rows(X))
    highest = float(model.predict_proba(verdict.rows)[0, 1])
    assert verdict.worst == pytest.approx(highest, abs=1e-6)
    assert verify(model, Bounded(upper=highest + 1e-5), box).status == "proved"
    assert verify(model, Bounded(upper=highest), box, max_evaluations=500).status != "refuted"


def test_a_steeper_sigmoid_is_not_taken_for_the_logit():
    model, X = fitted("lightgbm sigmoid")
    limit = expit(1.5 * model.predict(X, raw_score=True).max())
    assert verify(model, Bounded(upper=limit), Box.from_rows(X)).status == "refuted"


def test_a_forest_s_f_is_its_probability():
    model, X = fitted("extra trees of three")
    verdict = verify(model, Indifferent("sex", 0.01), box := Box.from_rows(X))
    assert verdict.about == "the probability of each class"
    assert verdict.worst == pytest.approx(np.ptp(model.predict_proba(verdict.rows), axis=0).max())
    assert verify(model, Indifferent("sex", verdict.worst + 1e-6), box).status == "proved"
    with pytest.raises(ValueError, match="pass label="):
        verify(model, Decreasing("income"), box)


@pytest.mark.parametrize("make", [light, extreme])
def test_a_library_s_own_constraint_is_proved_for_a_classifier(make):
    kind = lgb.LGBMClassifier if make is light else xgb.XGBClassifier
    model = make(kind, monotone_constraints=(1, 0, 0, 0)).fit(PLAIN, PLAIN["income"] > PLAIN["sex"])
    assert verify(model, Increasing("income"), Box.from_rows(PLAIN)).status == "proved"


def rising_and_falling(names):
    """Return rows, and a model that rises in the first column and falls in the second."""
    X = pd.DataFrame(np.random.default_rng(0).random((100, 2)), columns=names)
    return X, light(monotone_constraints=[1, -1]).fit(X, X.to_numpy() @ [1, -1])


@pytest.mark.parametrize(
    "wrap", [lambda m: m.booster_, lambda m: Pipeline([("none", "passthrough"), ("model", m)])]
)
def test_a_box_in_another_order_is_matched_by_name(wrap):
    model = wrap(rising_and_falling(["up", "net debt"])[1])
    box = Box({"net debt": (0, 1), "up": (0, 1)})
    assert verify(model, Increasing("up"), box).status == "proved"
    assert verify(model, Increasing("net debt"), box).status == "refuted"


@pytest.mark.parametrize("names", [[1, 0], [1, 2]])
def test_columns_may_be_named_by_numbers(names):
    X, model = rising_and_falling(names)
    verdicts = [verify(model, Increasing(name), Box.from_rows(X)) for name in names]
    assert [verdict.status for verdict in verdicts] == ["proved", "refuted"]


def test_a_booster_of_xgboost_is_refused_with_a_remedy_that_works():
    model, X = fitted("xgboost of two")
    booster, box = model.get_booster(), Box.from_rows(X)
    with pytest.raises(TypeError, match="load_model"):
        verify(booster, Increasing("income"), box)
    model = xgb.XGBClassifier(n_jobs=1)
    model.load_model(booster.save_raw())
    assert verify(model, Indifferent("income", 99), box).status == "proved"


def test_what_fails_only_on_sparse_rows_is_not_proved_of_their_box():
    X = np.arange(4.0).repeat(20)[:, None]
    rows = sparse.csr_matrix(X)
    model = extreme(monotone_constraints=(1,)).fit(rows, np.where(X[:, 0], X[:, 0], 9))
    assert np.diff(model.predict(rows)).min() < 0
    box = pickle.loads(pickle.dumps(Box.from_rows(rows)))
    verdict = verify(model, Increasing(0), box, max_evaluations=100)
    assert verdict.status == "searched"
    assert "missing=0" in verdict.reason
    assert verify(model.set_params(missing=0), Increasing(0), box).status == "refuted"


def lower_in_float64(column):
    """Return the first of some columns whose last value a scaler puts higher in float32."""
    for n in range(5, 200):
        x = np.array(column(n), dtype=np.float32)[:, None]
        steps = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit(x)
        if np.float32(steps.transform(x.astype(float))[-1]) < steps.transform(x)[-1]:
            return x[:, 0]
    raise AssertionError


@pytest.mark.parametrize(
    ("dtype", "allowed"),
    [("float32", None), ("int8", None), ("bool", None), ("float32", (0, 1)), ("float32", {0, 1})],
)
def test_a_step_that_only_float32_reaches_is_not_missed(dtype, allowed):
    """XGBoost splits at the scaled 1 itself, and in float64 that 1 is scaled to a little less."""
    sex = lower_in_float64(lambda n: [0] * n + [1] * 20)
    X = pd.DataFrame({"sex": sex.astype(dtype), "other": np.float32(1)})
    model = make_pipeline(StandardScaler(), extreme()).fit(X, 5 * sex)
    assert np.ptp(model.predict(X)) > 1
    box = Box.from_rows(X) if allowed is None else Box({"sex": allowed, "other": (1, 1)})
    assert verify(model, Indifferent("sex", 1), box, max_evaluations=100).status != "proved"
    X = X.astype(float)
    assert (
        verify(model.fit(X, 5 * sex), Indifferent("sex", 1), Box.from_rows(X)).status == "refuted"
    )
    assert (
        verify(model, Indifferent("sex", 6), Box({"sex": {0, 1}, "other": (1, 1)})).status
        == "proved"
    )


def test_an_imputed_value_that_only_float32_puts_beyond_a_split_is_not_missed():
    X = lower_in_float64(lambda n: [0] * 4 + [1] * n + [2, np.nan])[:, None]
    model = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), extreme())
    model.fit(X, 5.0 * (X[:, 0] != 0))
    rows = np.float32([[0], [0.5], [np.nan]])
    assert np.ptp(model.predict(rows)) > 1
    verdict = verify(model, Indifferent(0, 1), Box.from_rows(rows), max_evaluations=100)
    assert verdict.status != "proved"


@pytest.mark.parametrize("make", [light, extreme])
def test_a_split_at_zero_is_read_behind_a_sparse_encoder(make):
    parts = (OneHotEncoder(), ["code"]), ("passthrough", ["net debt"])
    model = make_pipeline(make_column_transformer(*parts, sparse_threshold=1.0), make())
    model.fit(PLAIN, PLAIN["net debt"].abs().clip(upper=1) + (PLAIN["net debt"] > 0))
    span, box = np.ptp(model.predict(PLAIN)), Box.from_rows(PLAIN)
    assert verify(model, Indifferent("net debt", span + 0.1), box).status == "proved"
    assert verify(model, Increasing("net debt"), box).status == "refuted"


@pytest.mark.parametrize(
    "model",
    [
        histogram(),
        make_pipeline(OneHotEncoder(handle_unknown="ignore"), DecisionTreeRegressor()),
    ],
)
def test_a_written_box_must_have_labels_that_the_model_knows(model):
    X = pd.DataFrame({"sex": ["f", "m"] * 50}, dtype="category")
    model.fit(X, [5, 0] * 50)

    def status(labels):
        return verify(model, Indifferent("sex", 0.1), Box({"sex": labels})).status

    assert status({"f", "m"}) == status({"f", "m", "new"}) == "refuted"
    with pytest.raises(ValueError, match="has 'F', which the training rows spell 'f'"):
        status({"F", "M"})
    with pytest.raises(ValueError, match=r"fitted on none of those\. It knows 'f', 'm'"):
        status({"female", "male"})


@pytest.mark.parametrize("model", [light(), extreme(enable_categorical=True)])
def test_a_model_that_needs_categorical_dtypes_is_sent_to_from_rows(model):
    model.fit(pd.DataFrame({"sex": ["f", "m"] * 50}, dtype="category"), [5, 0] * 50)
    with pytest.raises(ValueError, match=r"Box\.from_rows"):
        verify(model, Indifferent("sex"), Box({"sex": {"f", "m"}}))
