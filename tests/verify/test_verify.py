import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC

from skeverywhere import Monotonic, PointwiseConstrainedClassifier, Shift
from skeverywhere.box import Box
from skeverywhere.requirements import Bounded, Concave, Convex, Decreasing, Increasing, Slope
from skeverywhere.verification import verify

rng = np.random.default_rng(0)
X = rng.random((300, 3))
y = 2 * X[:, 0] - X[:, 1] + rng.normal(0, 0.3, 300)
CUBE = Box(dict.fromkeys(range(3), (0, 1)))
FRAME = pd.DataFrame(
    {
        "work hours": (X[:, 0] * 99).astype(int),
        "gain": np.where(X[:, 2] < 0.1, np.nan, X[:, 1]),
        "job": pd.Categorical(rng.choice(["a", "b", "c"], 300), ["c", "b", "a", "unused"]),
        "size": pd.Categorical.from_codes((X[:, 1] * 3).astype(int), ["S", "M", "L"], ordered=True),
        "owner": X[:, 2] > 0.5,
    }
)


def quick(estimator, requirement, box=CUBE):
    verdict = verify(estimator, requirement, box, max_evaluations=1500)
    assert verdict.n_evaluations <= 1500
    return verdict


def test_a_linear_model_has_its_own_slopes_and_corners():
    model = LinearRegression().fit(X, y)
    a, b, _ = model.coef_
    lowest = model.intercept_ + model.coef_.clip(max=0).sum()
    for requirement, status, worst in [
        (Increasing(0), "proved", a),
        (Increasing(1), "refuted", b),
        (Decreasing(0), "refuted", a),
        (Slope(0, a, a), "searched", a),
        (Slope(1, -9, b - 1e-6), "refuted", b),
        (Convex(0), "proved", 0),
        (Concave(1), "proved", 0),
        (Bounded(0), "refuted", lowest),
        (Bounded(-5, 50), "proved", lowest),
    ]:
        verdict = quick(model, requirement)
        assert (verdict.status, verdict.worst) == (status, pytest.approx(worst, abs=1e-7))
        assert (verdict.rows is None) == (status != "refuted")


def test_a_black_box_is_never_proved():
    verdict = quick(SVR().fit(X, y), Increasing(0), Box({0: (1, 1), 1: (0, 1), 2: (0, 1)}))
    assert verdict.status == "searched"
    assert "black box" in verdict.reason


@pytest.mark.parametrize("kind", [LGBMRegressor, LGBMClassifier])
def test_lightgbm_takes_the_rows_and_fails_only_without_its_own_constraint(kind):
    options = {"n_estimators": 15, "min_child_samples": 3, "verbose": -1, "n_jobs": 1}
    free = kind(**options).fit(FRAME, y > 0.5)
    held = kind(monotone_constraints=[1, 0, 0, 0, 0], **options).fit(FRAME, y > 0.5)
    box = Box.from_rows(FRAME)
    assert quick(held, Increasing("work hours"), box).status == "proved"
    rows = quick(free, Increasing("work hours"), box).rows
    assert box.contains(rows).all()
    assert (rows.nunique(dropna=False) == [2, 1, 1, 1, 1]).all()
    assert rows["work hours"].is_monotonic_increasing
    fewer, more = free.predict(rows, raw_score=True)
    assert more < fewer


@pytest.mark.parametrize("blank", [None, np.nan])
def test_a_searched_pipeline_takes_strings_and_missing_values(blank):
    frame = FRAME.assign(job=pd.Series(np.where(X[:, 2] < 0.2, blank, FRAME["job"]), dtype=object))
    encoder = make_column_transformer(
        (OneHotEncoder(), ["job", "size", "owner"]), (SimpleImputer(), ["work hours"])
    )
    model = GridSearchCV(make_pipeline(encoder, Ridge()), {"ridge__alpha": [1]}, cv=2).fit(frame, y)
    assert quick(model, Decreasing("size"), Box.from_rows(frame)).status == "proved"
    verdict = quick(model, Increasing("size"), Box.from_rows(frame))
    assert verdict.worst == pytest.approx(np.diff(model.predict(verdict.rows))[0])
    assert "between 'S' and 'M'" in verdict.reason or "between 'M' and 'L'" in verdict.reason


def test_polars_rows_come_back_as_polars():
    frame = pl.DataFrame({"a": X[:, 0], "b": X[:, 1]})
    model = HistGradientBoostingRegressor(max_iter=3).fit(frame, y)
    assert isinstance(quick(model, Increasing("b"), Box.from_rows(frame)).rows, pl.DataFrame)


def test_a_forest_is_refuted_on_its_probabilities():
    forest = RandomForestClassifier(3, random_state=0).fit(X, np.where(y > 0.5, "yes", "no"))
    before, after = forest.predict_proba(quick(forest, Increasing(0)).rows)[:, 1]
    assert after < before
    verdict = quick(forest, Bounded(upper=0.9, label="no"))
    assert verdict.worst == forest.predict_proba(verdict.rows)[0, 0] == 1


def test_probabilities_that_round_to_zero_or_one_refute_nothing():
    class Steep:
        classes_ = np.array([0, 1])

        def predict_proba(self, X):
            p = np.float32(0.5 + 0.5 * np.tanh(40 * (X[:, 0] - 0.5)))
            return np.column_stack([1 - p, p])

    for requirement in (Increasing(0), Convex(0), Concave(0), Slope(0, 79, 81)):
        assert quick(Steep(), requirement).status == "searched"
    assert quick(Steep(), Slope(0, upper=79)).status == "refuted"


@pytest.mark.parametrize(
    ("model", "status"), [(LogisticRegression(), "proved"), (GaussianNB(), "searched")]
)
def test_three_classes(model, status):
    model.fit(X, np.digitize(y, [0, 1]))
    assert quick(model, Increasing(0, label=2)).status == status
    assert quick(model, Increasing(0, label=1)).status == "refuted"
    verdict = quick(model, Bounded(upper=0.5, label=1))
    assert verdict.worst == pytest.approx(model.predict_proba(verdict.rows)[0, 1])
    assert quick(model, Bounded(upper=0.5)).worst > verdict.worst


def test_our_classifier_is_bounded_on_its_probability():
    model = PointwiseConstrainedClassifier(None).fit(X, y > 0.5)
    verdict = quick(model, Bounded(0.2, label=False))
    assert verdict.worst == pytest.approx(model.predict_proba(verdict.rows)[0, 0])


def test_every_target_is_checked():
    model = Ridge().fit(X, np.column_stack([y, -y]))
    assert quick(model, Increasing(0)).worst == pytest.approx(model.coef_[1, 0])


def test_the_fitted_domain_is_the_default_unless_a_transformer_comes_first():
    model = Ridge().fit(X, y)
    model.domain_ = Box.from_rows(X)
    assert quick(make_pipeline(model), Bounded(-2), None).status == "proved"
    assert quick(model, Bounded(-2), Box({1: (0, 9)})).rows[0, 1] == 9
    with pytest.raises(ValueError, match="columns that its transformers make"):
        verify(make_pipeline(StandardScaler().fit(X), model), Bounded(0))


def test_a_seed_repeats_the_verdict():
    model = SVC().fit(X, y > 0.5)
    assert quick(model, Convex(0)) == quick(model, Convex(0))


def test_mistakes_are_named():
    model = Ridge().fit(pd.DataFrame(X, columns=["a", "b", "c"]), y)
    pairwise = SVC(decision_function_shape="ovo").fit(X, np.digitize(y, [0, 1]))
    for error, message, *arguments in [
        (ValueError, "lacks 'b', 'c'", model, Increasing("a"), Box({"a": (0, 1)})),
        (ValueError, "has no domain_", model, Increasing("a")),
        (ValueError, "have no names", Ridge().fit(X, y), Bounded(0), Box({"a": (0, 1)})),
        (ValueError, "'ovr'", pairwise, Increasing(0, label=0), CUBE),
        (TypeError, "must be a Box", model, Increasing("a"), X),
        (TypeError, "requirement on a domain", model, Monotonic(Shift(0, 1)), CUBE),
        (TypeError, "predict_proba", LinearSVC().fit(X, y > 0), Bounded(0.1), CUBE),
        (NotFittedError, "not fitted", Ridge(), Bounded(0), CUBE),
    ]:
        with pytest.raises(error, match=message):
            verify(*arguments)
