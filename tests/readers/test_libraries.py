"""Other libraries' models are read as they predict, or else not at all."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor

from skeverywhere import Bounded, Box, Increasing, verify
from skeverywhere._forms.base import Unread
from skeverywhere._readers import sklearn_trees
from skeverywhere._readers.coding import last_that_rounds_to
from skeverywhere.verification import _subject, outputs_of
from tests.libraries import (
    BITS,
    COUNTS,
    GAPS,
    LINES,
    MIXED,
    PLAIN,
    TARGET,
    TEXT,
    THREE,
    TREES,
    column,
    extreme,
    fitted,
    label,
    light,
)


def check_is_read(model, X):
    """Compare the form with the model's predictions on the rows themselves."""
    requirement = Increasing(column(X, "income"), **label(model))
    outputs = outputs_of(model, requirement, Box.from_rows(X))
    subject = _subject(model, outputs)
    assert not isinstance(subject.form, Unread), subject.form.reason
    f = subject.form.outputs(subject.prover.readout.exactly(outputs.domain.points(X)))
    link, labels = outputs.response.link, outputs.response.labels
    if not labels:
        expected = np.reshape(model.predict(X), f.shape)
        np.testing.assert_allclose(link.predictions(f), expected, rtol=1e-5, atol=1e-5)
        return
    chosen = f.argmax(axis=1) if f.shape[1] > 1 else 1 * (f[:, 0] > 0)
    assert (np.take(labels, chosen) == model.predict(X)).mean() > 0.99  # Ties may go either way.
    if not link.is_identity:
        np.testing.assert_allclose(link.predictions(f), model.predict_proba(X)[:, 1:], atol=1e-6)


@pytest.mark.parametrize("name", TREES | LINES)
def test_a_model_is_read(name):
    check_is_read(*fitted(name))


@pytest.mark.parametrize(
    ("objective", "y"),
    [
        ("reg:absoluteerror", TARGET),
        ("reg:pseudohubererror", TARGET),
        ("reg:squaredlogerror", COUNTS),
        ("reg:gamma", COUNTS),
        ("reg:tweedie", COUNTS),
        ("survival:cox", COUNTS),
        ("reg:logistic", BITS),
        ("binary:logitraw", BITS),
    ],
)
@pytest.mark.parametrize("base_score", [None, 0.2])
def test_xgboost_starts_from_its_base_score(objective, y, base_score):
    check_is_read(extreme(objective=objective, base_score=base_score).fit(GAPS, y), GAPS)


def test_early_stopping_did_leave_trees_out():
    model = fitted("xgboost stopped")[0]
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()


def test_xgboost_s_line_is_read_with_missing_values():
    check_is_read(xgb.XGBClassifier(booster="gblinear", n_jobs=1).fit(GAPS, THREE), GAPS)


def test_a_booster_of_lightgbm_is_read():
    check_is_read(fitted("lightgbm poisson")[0].booster_, GAPS)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "histogram"])
def test_categories_may_come_in_another_order(name):
    order = list(MIXED["code"].cat.categories)[::-1]
    check_is_read(fitted(name)[0], MIXED.assign(code=MIXED["code"].cat.reorder_categories(order)))


def test_xgboost_reads_labels_beyond_ascii():
    X = TEXT.astype({"code": "category"})
    check_is_read(extreme(enable_categorical=True).fit(X, TARGET), X)


def test_a_label_that_training_never_saw_is_read():
    check_is_read(fitted("histogram on text")[0], TEXT.replace({"code": {"a": "0 new"}}))
    renamed = MIXED["code"].cat.rename_categories({"e": "new"})
    check_is_read(fitted("lightgbm")[0], MIXED.assign(code=renamed))


@pytest.mark.parametrize("model", [light(), extreme(), DecisionTreeRegressor()])
def test_a_tree_may_be_one_leaf(model):
    model.fit(PLAIN, np.full(len(PLAIN), 3.0))
    assert verify(model, Increasing("income"), Box.from_rows(PLAIN)).status == "proved"


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
@pytest.mark.parametrize(("kind", "y"), [(MLPRegressor, TARGET), (MLPClassifier, BITS)])
def test_a_perceptron_is_read(kind, y, activation):
    with pytest.warns(ConvergenceWarning):
        model = kind(hidden_layer_sizes=(4, 3), activation=activation, max_iter=3, random_state=0)
        model.fit(PLAIN, y)
    check_is_read(model, PLAIN)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.floats(-1e38, 1e38))
def test_a_threshold_is_the_last_float64_that_goes_left(limit):
    last = last_that_rounds_to(np.array([limit]))
    assert float(np.float32(last[0])) <= limit < float(np.float32(np.nextafter(last[0], np.inf)))


class Bent(Ridge):
    def predict(self, X):
        return super().predict(X) - 9 * (X["income"] == 0.123).to_numpy()


class OwnPipeline(Pipeline):
    pass


def patched():
    model = Ridge()
    model.predict = lambda X: Ridge.predict(model, X)
    return model


@pytest.mark.parametrize(
    ("model", "part"),
    [
        (Bent(), "Bent is a black box"),
        (OwnPipeline([("ridge", Ridge())]), "OwnPipeline is a black box"),
        (patched(), "black box"),
        (make_pipeline(PolynomialFeatures(1), Ridge()), "PolynomialFeatures"),
        (GradientBoostingRegressor(n_estimators=2, init=LinearRegression()), "init=LinearRegr"),
        (light(linear_tree=True), "linear_tree"),
        (light(reg_sqrt=True), "regression sqrt"),
        (light(lgb.LGBMRegressor, pred_early_stop=True), "pred_early_stop"),
    ],
)
def test_what_is_not_read_is_searched_and_named(model, part):
    model.fit(PLAIN, TARGET)
    verdict = verify(model, Bounded(-1e3, 1e3), Box.from_rows(PLAIN), max_evaluations=200)
    assert verdict.status == "searched"
    assert part in verdict.reason


def test_an_interval_of_categories_asks_for_a_set():
    box = Box({"income": (-1, 1), "net debt": (0, 1), "sex": {0, 1}, "code": (0, 5)})
    verdict = verify(fitted("lightgbm codes")[0], Bounded(-99), box, max_evaluations=200)
    assert verdict.status == "searched"
    assert "a set of values" in verdict.reason


def test_a_misreading_by_less_than_a_float32_step_is_noticed(monkeypatch):
    model, X = fitted("tree")
    monkeypatch.setattr(sklearn_trees, "last_that_rounds_to", np.array)
    verdict = verify(model, Bounded(-99), Box.from_rows(X), max_evaluations=200)
    assert verdict.status == "searched"
    assert "does not predict as" in verdict.reason


def test_nullable_columns_are_read():
    X = GAPS.astype({"net debt": "Int64", "sex": "boolean"})
    X.loc[::7, "sex"] = pd.NA
    check_is_read(light().fit(X, TARGET), X)
