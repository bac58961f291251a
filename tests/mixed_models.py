"""Models of a table with text, codes and gaps, for the exports and the explanations alike."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder

import skeverywhere as sk

JOB, JOBS = 'job "*/\\', ["clerk", "é,1", "none", "smith", "z"]
GRADES = pd.CategoricalDtype(["low", "mid", "unseen", "high"], ordered=True)


def table(n, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "income": rng.lognormal(0, 0.7, n),
            JOB: pd.Series(rng.choice(JOBS, n), dtype=object),
            "age": 2.0 * rng.integers(10, 30, n),
            "zone": rng.choice([3, 10, 40], n),
            "grade": pd.Categorical(rng.choice(["low", "mid", "high"], n), dtype=GRADES),
            "flag": rng.random(n) < 0.4,
        }
    )
    target = np.log(rows.income) * (1 + rows.flag) + np.sin(rows.age / 8) + (rows.zone == 10)
    target += rows[JOB].isin(JOBS[1::2]) * rows.age / 30 + 0.4 * rows.grade.cat.codes
    for name in "income", JOB:
        target += (gaps := rng.random(n) < 0.1)
        rows[name] = rows[name].mask(gaps)
    return rows, target + rng.normal(0, 0.2, n)


X, y = table(300, 0)
# Beyond the box, midway between the ages of training, and with labels and gaps that it lacked.
NEW = table(120, 1)[0]
NEW["income"] *= np.resize([1, 30, -1], 120)
NEW["age"] += np.resize([0, 1, 1, 70, -45], 120)
NEW.loc[::7, JOB], NEW.loc[::11, "zone"], NEW.loc[::13, "grade"] = "pilot", 7, "unseen"
ROWS = pd.concat([X, NEW], ignore_index=True)
UP = {"up": sk.Increasing("income")}


def encoders(*more):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    labels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((numbers, ["income", "age"]), (labels, [JOB, "zone"]), *more)


def regressor(model="linear", **parameters):
    return sk.PointwiseConstrainedRegressor(None, model=model, **parameters)


def classifier(model="linear", **parameters):
    return sk.PointwiseConstrainedClassifier(None, model=model, **parameters)


TREES, RANGE = sk.Boosting(12, 0.4, 8, min_child_samples=5), {"range": sk.Bounded(0.3, 3.1)}
TWO, THREE = np.where(y > 2, "bad", "a good"), np.digitize(y, [1, 2.5])
ORDINAL = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
NUMBERED = make_column_transformer((SimpleImputer(), ["income", "age"]), (ORDINAL, ["grade"]))
FLAT = {f"{k}": k("grade") for k in (sk.Increasing, sk.Decreasing)}
BLIND = {"blind": sk.Indifferent([JOB, "income"])}
CASES = {
    "linear": (regressor(preprocessor=encoders(("passthrough", ["zone", "flag"]))), y),
    "linear pipeline": (make_pipeline(encoders((ORDINAL, ["grade"])), classifier()), TWO),
    "target encoder": (regressor(preprocessor=encoders((TargetEncoder(), ["grade"]))), y),
    "polynomial": (regressor(sk.Polynomial(2), preprocessor=NUMBERED, constraints=RANGE), y),
    "spline": (classifier(sk.Spline(5), constraints=UP | {"p": sk.Bounded(0.05, 0.9)}), TWO),
    "bent spline": (regressor(sk.Spline(5, 3), constraints={"c": sk.Concave("income")}), y),
    "pairs": (regressor(sk.Spline(4, 2, [(JOB, "age"), ("income", "flag")]), constraints=UP), y),
    "held": (regressor(sk.Spline(4), constraints=FLAT | BLIND), y),
    "held linear": (regressor(preprocessor=encoders(), constraints=BLIND), y),
    "held trees": (regressor(TREES, constraints=BLIND), y),
    "snapped": (regressor(preprocessor=encoders(), constraints={"z": sk.Increasing("zone")}), y),
    "spline pipeline": (
        make_pipeline(
            make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough"),
            regressor(sk.Spline(4), loss="poisson", constraints={"u": sk.Increasing(0)}),
        ),
        np.exp(y / 2),
    ),
    "trees": (regressor(TREES, constraints=UP | RANGE), y),
    "encoded trees": (classifier(TREES, preprocessor=encoders()), TWO),
    "three classes": (classifier(sk.Spline(4, interactions=[("age", "zone", "flag")])), THREE),
    "three classes of trees": (classifier(TREES), THREE),
    "two targets": (regressor(preprocessor=encoders()), np.c_[y, y**2]),
}
ONE_OUTPUT = list(CASES)[:-3]


@cache
def fitted(name):
    model, target = CASES[name]
    return model.fit(X, target)


def quietly(function, *arguments):
    """Call it without the warning of labels that training never saw."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model has learned nothing")
        return function(*arguments)


def f(model, rows):
    """Return the outputs before any link."""
    if hasattr(model, "classes_"):
        return quietly(model.decision_function, rows)
    predictions = quietly(model.predict, rows)
    return np.log(predictions) if "'poisson'" in repr(model.get_params()) else predictions
