"""Indifferent as a constraint of a fit, and its verdicts on lines and splines."""

import pickle
from itertools import product

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR

from skeverywhere import (
    MLP,
    Boosting,
    Box,
    Increasing,
    Indifferent,
    Kernel,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Polynomial,
    Spline,
    verify,
)

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "income": rng.uniform(0, 1, 300),
        "age": np.where(rng.random(300) < 0.1, np.nan, rng.uniform(20, 60, 300)),
        "group": rng.choice(np.array(["a", "b", "c", np.nan], dtype=object), 300),
    }
)
y = 2 * X["income"] + np.sin(X["age"] / 6).fillna(2) + X["group"].map({"a": 1, "b": -1}).fillna(0)
y += 0.1 * rng.normal(size=300)
AGES, GROUPS = [*np.linspace(X["age"].min(), X["age"].max(), 400), np.nan], ["a", "b", "c", np.nan]
ROWS = pd.DataFrame(product([0.1, 0.9], AGES, GROUPS), columns=X.columns)
PLAIN = X.assign(age=X["age"].fillna(40), group=1.0 * (X["group"] == "a")).to_numpy()


def encoder():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    return make_column_transformer((OneHotEncoder(), ["group"]), remainder=numbers)


def effect(model, columns):
    table = model.predict(ROWS).reshape(2, len(AGES), len(GROUPS))
    return np.ptp(table, axis=tuple(map(X.columns.get_loc, columns))).max()


def fit(model, requirement, preprocessor=None, **others):
    constraints = {"fair": requirement, **others}
    return PointwiseConstrainedRegressor(
        model=model, preprocessor=preprocessor, constraints=constraints, random_state=0
    ).fit(X, y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "is_encoded"),
    [
        ("linear", True),
        (Spline(), False),
        (Spline(interactions=1), True),
        (Polynomial(degree=2), True),
        (Kernel(), True),
        (Boosting(), False),
        (MLP((8,)), True),
    ],
)
def test_at_tolerance_zero_no_value_has_any_effect(model, is_encoded):
    model = PointwiseConstrainedRegressor(
        model=model,
        preprocessor=encoder() if is_encoded else None,
        constraints={"fair": Indifferent(["age", "group"])},
        max_iter=2 if isinstance(model, MLP) else None,
    ).fit(X, y)
    verdict = model.certificate_.verdicts["fair"]
    assert (verdict.status, verdict.reach, verdict.bound) == (
        "proved",
        "everywhere",
        pytest.approx(0, abs=1e-6),
    )
    model = pickle.loads(pickle.dumps(model))
    assert effect(model, ["age", "group"]) == pytest.approx(0, abs=1e-6)
    assert effect(model, ["income"]) > 0
    strange = ROWS[:1].assign(age=1e9, group="new")
    assert model.predict(strange) == pytest.approx(model.predict(ROWS[:1]), abs=1e-6)
    assert verify(model, Indifferent("age")).status == "proved"


@pytest.mark.parametrize("columns", [["age"], ["group"], ["age", "group"]])
@pytest.mark.parametrize("model", ["linear", "spline"])
def test_a_positive_tolerance_is_proved_and_used_up(model, columns):
    steps = encoder() if model == "linear" else None
    model = fit(model, Indifferent(columns, 0.5), steps, rising=Increasing("income"))
    verdict = model.certificate_.verdicts["fair"]
    assert (verdict.status, model.certificate_.status) == ("proved", "optimal")
    assert 0.499 < effect(model, columns) <= verdict.bound <= 0.5
    assert verdict.worst == pytest.approx(verdict.bound, abs=1e-8)


def test_a_line_is_the_best_within_the_tolerance():
    model = PointwiseConstrainedRegressor(
        alpha=0, constraints={"fair": Indifferent([1, 2], 0.4)}
    ).fit(PLAIN, y)
    coef, intercept = cp.Variable(3), cp.Variable()
    loss = cp.sum_squares(PLAIN @ coef + intercept - y.to_numpy())
    cp.Problem(cp.Minimize(loss), [np.ptp(PLAIN, axis=0)[1:] @ cp.abs(coef[1:]) <= 0.4]).solve()
    np.testing.assert_allclose(
        model.predict(PLAIN), PLAIN @ coef.value + intercept.value, atol=1e-3
    )


def test_every_pair_of_three_classes_is_limited():
    labels, constraints = pd.qcut(y, 3, labels=False), {"fair": Indifferent(2, 0.3)}
    model = PointwiseConstrainedClassifier(constraints=constraints).fit(PLAIN, labels)
    assert model.certificate_.verdicts["fair"].status == "proved"
    assert 0.299 < np.ptp(model.coef_[:, 2]) <= 0.3
    free = LogisticRegression(max_iter=1000).fit(PLAIN, labels)
    verdict = verify(free, Indifferent(2, 0.3), Box.from_rows(PLAIN))
    assert verdict.worst == pytest.approx(np.ptp(free.coef_[:, 2]))


@pytest.mark.parametrize("columns", [["age"], ["group"], ["age", "group"]])
@pytest.mark.parametrize("kind", ["line", "spline", "interactions"])
def test_the_largest_effect_is_bounded(kind, columns):
    model = make_pipeline(encoder(), LinearRegression())
    if kind != "line":
        model = PointwiseConstrainedRegressor(
            None, model=Spline(interactions=int(kind != "spline"))
        )
    model.fit(X, y)
    verdict, found = (
        verify(model, Indifferent(columns, 0.01), Box.from_rows(X)),
        effect(model, columns),
    )
    assert verdict.status == "refuted"
    assert verdict.worst == pytest.approx(np.diff(model.predict(verdict.rows)).item())
    assert found - 1e-6 <= verdict.worst <= verdict.bound
    assert kind == "interactions" or verdict.bound == pytest.approx(found, abs=1e-3)
    assert (verdict.rows.drop(columns=columns).nunique(dropna=False) == 1).all()
    assert verify(model, Indifferent(columns, verdict.bound), Box.from_rows(X)).status == "proved"


def test_a_black_box_is_only_searched():
    model, box = SVR().fit(PLAIN, y), Box.from_rows(PLAIN)
    verdict = verify(model, Indifferent(2, 99), box, max_evaluations=1000)
    assert verdict.status == "searched" and np.isnan(verdict.bound)
    assert verdict.n_evaluations <= 1000
    assert verify(model, Indifferent(2, verdict.worst / 2), box).status == "refuted"


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        (Indifferent([]), "at least one column"),
        (Indifferent("gruop"), "gruop"),
        (Indifferent("group", -1), "tolerance of Indifferent"),
        (Indifferent("group", np.nan), "tolerance of Indifferent"),
        (Indifferent("group", label=1), "takes no label"),
    ],
)
def test_mistakes_are_named(requirement, message):
    with pytest.raises(ValueError, match=message):
        fit("spline", requirement)
