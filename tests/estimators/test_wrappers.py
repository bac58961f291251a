"""Other libraries' estimators inside ours, and ours inside theirs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    BaggingRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor, RegressorChain
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere.metrics import tail_error, tail_scorer, violation_rate

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 2))
y = X @ [1, 2] + rng.normal(size=120)
Y, LABELS = np.column_stack([y, -y]), (y > 1).astype(int)


def test_raw_scores_are_not_taken_for_probabilities():
    raw = XGBClassifier(objective="binary:logitraw", n_estimators=5, n_jobs=1)
    with pytest.raises(ValueError, match="no probability"):
        Classifier(model=raw).fit(X, LABELS)
    with pytest.raises(ValueError, match="no probability"):
        tail_error(raw.fit(X, LABELS), X, LABELS)
    with pytest.raises(ValueError, match="no probability"):
        Classifier(objective=sk.StayClose(raw, X)).fit(X, LABELS)


@pytest.mark.parametrize(
    "wrapper", [VotingRegressor([("only", Ridge())]), TransformedTargetRegressor(Ridge())], ids=str
)
def test_weights_may_pass_through_keywords(wrapper):
    wrapped, plain = (Regressor(1.0, model=m, max_iter=3).fit(X, y) for m in (wrapper, Ridge()))
    assert_allclose(wrapped.predict(X), plain.predict(X))


@pytest.mark.parametrize("kind", [RandomForestRegressor, BaggingRegressor])
def test_an_ensemble_draws_no_more_rows_as_multipliers_grow(kind):
    draws = []

    class Counting(kind):
        def fit(self, X, y, sample_weight=None):
            super().fit(X, y, sample_weight=sample_weight)
            draws.append(len(self.estimators_samples_[0]))
            return self

    Regressor(0.1, 100, model=Counting(n_estimators=2, max_samples=0.5), max_iter=4).fit(X, y)
    assert_allclose(draws, [60] * 4, atol=1)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(class_weight="balanced"),
        RandomForestClassifier(3, max_depth=1, class_weight="balanced"),
        RandomForestClassifier(3, max_depth=1, class_weight="balanced_subsample"),
    ],
    ids=["logistic", "forest", "subsample"],
)
def test_balanced_class_weights_do_not_cancel_the_multipliers(model):
    bounded = Classifier({0: np.inf, 1: 0.3}, np.inf, model=model, max_iter=20, random_state=0)
    assert bounded.fit(X, LABELS).predict_proba(X)[LABELS == 1, 1].min() >= np.exp(-0.3)


@pytest.mark.parametrize(
    "trees",
    [
        HistGradientBoostingRegressor(max_iter=3, early_stopping=True, random_state=0),
        GradientBoostingRegressor(n_estimators=3, n_iter_no_change=2, random_state=0),
    ],
    ids=["histograms", "exact"],
)
def test_early_stopping_holds_out_other_rows_in_each_round(trees):
    seeds = []

    class Recording(type(trees)):
        def fit(self, X, y, sample_weight=None):
            seeds.append(self.random_state)
            return super().fit(X, y, sample_weight=sample_weight)

    model = Regressor(0.1, np.inf, model=Recording(**trees.get_params()), max_iter=3)
    for _ in range(2):
        with pytest.warns(ConvergenceWarning, match="early_stopping"):
            model.fit(X, y)
    assert len(set(seeds)) == 3
    assert_array_equal(seeds[:3], seeds[3:])  # The trees' own seed still fixes the fit.


@pytest.mark.parametrize(
    "wrap",
    [
        MultiOutputRegressor,
        RegressorChain,
        lambda model: make_pipeline(StandardScaler(), MultiOutputRegressor(make_pipeline(model))),
        lambda model: TransformedTargetRegressor(MultiOutputRegressor(model)),
    ],
    ids=["multi-output", "chain", "pipelines", "transformed"],
)
@pytest.mark.parametrize("tolerance", [None, 3.0])
def test_a_bound_on_each_target_is_not_measured_on_their_norm(wrap, tolerance):
    model = wrap(Regressor(3.0)).fit(X, Y)
    for measure in sk.violation_bound, violation_rate:
        with pytest.raises(TypeError, match="each of its estimators_"):
            measure(model, X, Y, tolerance=tolerance)


def test_a_transformed_target_is_measured_in_its_own_units_or_refused():
    model = TransformedTargetRegressor(Regressor(0.5), transformer=StandardScaler()).fit(X, y)
    assert violation_rate(model, X, y, tolerance=1) == np.mean(np.abs(model.predict(X) - y) > 1)
    with pytest.raises(TypeError, match="Pass tolerance="):
        violation_rate(model, X, y)
    with pytest.raises(TypeError, match="one-sided"):
        violation_rate(model.set_params(regressor__side="over").fit(X, y), X, y, tolerance=1)


@pytest.mark.parametrize("wrap", [TransformedTargetRegressor, MultiOutputRegressor])
@pytest.mark.parametrize(
    "function", [sk.smallest_tolerance, sk.gamma_path, sk.inspection.row_report]
)
def test_what_needs_our_estimator_says_where_it_is(wrap, function):
    with pytest.raises(TypeError, match="estimator inside it"):
        function(wrap(Regressor()).fit(X, Y), X, Y)


def test_a_subclass_may_have_fewer_parameters():
    class Mine(Regressor):
        def __init__(self, tolerance=1.0):
            super().__init__(tolerance, model=Ridge(), max_iter=2)

    expected = Regressor(1.0, model=Ridge(), max_iter=2).fit(X, y).predict(X)
    assert_array_equal(Mine().fit(X, y).predict(X), expected)


def test_metrics_take_a_tolerance_function_that_returns_one_number():
    model = Regressor(lambda X, y: 1.0).fit(X, y)
    assert violation_rate(model, X, y, tolerance=lambda X, y: 1.0) == np.mean(model.violation_ > 0)


@pytest.mark.parametrize(("side", "sign"), [("over", 1), ("under", -1)])
def test_the_tail_of_one_side(side, sign):
    model = Regressor(0.5, side=side).fit(X, y)
    errors = sign * (model.predict(X) - y)
    assert tail_scorer(0.1, side=side)(model, X, y) == pytest.approx(-np.sort(errors)[-12:].mean())
    assert tail_error(model, X, y, fraction=1, side=side) == pytest.approx(errors.clip(0).mean())
    assert tail_error(model, X, y, fraction=1) == pytest.approx(np.abs(errors).mean())


@pytest.mark.parametrize("side", ["over", "under"])
def test_a_one_sided_search_scores_that_side(side):
    search = sk.PointwiseConstrainedRegressorCV(0.5, gammas=[0, 50], cv=2, side=side)
    assert search.fit(X, y).gamma_ == 50
    assert search.set_params(scoring=tail_scorer()).fit(X, y).gamma_ == 0


def test_a_side_needs_one_numeric_target():
    for model, targets in (Ridge(), Y), (LogisticRegression(), LABELS):
        with pytest.raises(ValueError, match="regression with one target"):
            tail_error(model.fit(X, targets), X, targets, side="over")
    with pytest.raises(ValueError, match="side"):
        tail_scorer(side="above")
