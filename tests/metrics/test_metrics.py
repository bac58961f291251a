import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.optimize import linprog
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_iris, make_multilabel_classification, make_regression
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import log_loss, max_error, mean_absolute_error
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skeverywhere import (
    Invariance,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Relative,
    Shift,
)
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere.metrics import (
    mean_violation,
    tail_error,
    tail_scorer,
    violation_rate,
    violation_scorer,
    worst_group_error,
    worst_group_scorer,
)
from skeverywhere.model_selection._inputs import Data, make_fitter

X, Y = make_regression(100, 3, noise=10, random_state=0)
X[:, 0] = np.arange(100) % 3
WEIGHT = np.random.default_rng(0).integers(0, 4, size=100)
RIDGE = Ridge().fit(X, Y)
ERRORS = np.abs(RIDGE.predict(X) - Y)
IRIS, SPECIES = load_iris().data, load_iris().target_names[load_iris().target]
LOGISTIC = LogisticRegression(solver="newton-cholesky").fit(IRIS, SPECIES)
SCORERS = {
    "tail": tail_scorer(0.13),
    "rate": violation_scorer(20.0),
    "size": violation_scorer(20.0, measure="size"),
    "group": worst_group_scorer(0, fraction=0.5),
}


@pytest.mark.parametrize("fraction", [0.001, 0.05, 0.123, 1.0])
def test_tail_error_is_the_worst_reweighting_of_bounded_density(fraction):
    limits = [(0, weight / WEIGHT.sum() / fraction) for weight in WEIGHT]
    worst = linprog(-ERRORS, A_eq=np.ones((1, 100)), b_eq=[1], bounds=limits)
    found = tail_error(RIDGE, X, Y, fraction=fraction, sample_weight=WEIGHT)
    assert found == pytest.approx(-worst.fun)


def test_tail_error_runs_from_the_largest_error_to_the_mean():
    predictions = RIDGE.predict(X)
    assert tail_error(RIDGE, X, Y, fraction=1e-9) == pytest.approx(max_error(Y, predictions))
    assert tail_error(RIDGE, X, Y) == pytest.approx(np.sort(ERRORS)[-5:].mean())
    assert tail_error(RIDGE, X, Y[:, None], fraction=1) == pytest.approx(
        mean_absolute_error(Y, predictions)
    )


@pytest.mark.parametrize("model", [LOGISTIC, DecisionTreeClassifier(random_state=0)])
@pytest.mark.parametrize("first", [0, 50])
def test_classifiers_are_judged_by_log_loss(model, first):
    rows, labels = IRIS[first:], SPECIES[first:]
    model = clone(model).fit(rows[::2], labels[::2])
    expected = log_loss(labels, model.predict_proba(rows))
    assert tail_error(model, rows, pd.Categorical(labels), fraction=1) == pytest.approx(expected)


def test_several_targets_have_the_norm_of_their_errors():
    targets = np.column_stack([3 * Y, 4 * Y])
    found = tail_error(Ridge().fit(X, targets), X, targets)
    assert found == pytest.approx(5 * tail_error(RIDGE, X, Y))


def test_log_losses_of_several_labels_add():
    rows, labels = make_multilabel_classification(60, 5, n_classes=3, random_state=0)
    forest = RandomForestClassifier(5, max_depth=2, random_state=0).fit(rows, labels)
    expected = sum(map(log_loss, labels.T, forest.predict_proba(rows)))
    assert tail_error(forest, rows, labels, fraction=1) == pytest.approx(expected)
    each = OneVsRestClassifier(LOGISTIC).fit(rows, labels)
    expected = sum(map(log_loss, labels.T, each.predict_proba(rows).T))
    assert tail_error(each, rows, labels, fraction=1) == pytest.approx(expected)


@pytest.mark.parametrize("name", SCORERS)
def test_a_weight_counts_as_copies_also_after_pickling(name):
    scorer = pickle.loads(pickle.dumps(SCORERS[name]))
    copies = scorer(RIDGE, X.repeat(WEIGHT, axis=0), Y.repeat(WEIGHT))
    assert copies < 0
    assert scorer(RIDGE, X, Y, sample_weight=WEIGHT) == pytest.approx(copies)


@pytest.mark.parametrize(
    ("tolerance", "bounds"),
    [
        (20, 20),
        (np.inf, np.inf),
        (Relative(0.3), 0.3 * np.abs(Y)),
        (lambda X, y: np.where(X[:, 0] > 0, 5, np.inf), np.where(X[:, 0] > 0, 5, np.inf)),
    ],
)
def test_violations_of_a_given_tolerance(tolerance, bounds):
    assert violation_rate(RIDGE, X, Y, tolerance=tolerance) == np.mean(bounds < ERRORS)
    expected = np.maximum(ERRORS - bounds, 0).mean()
    assert mean_violation(RIDGE, X, Y, tolerance=tolerance) == pytest.approx(expected)


def test_an_error_equal_to_the_tolerance_complies():
    assert violation_rate(RIDGE, X, Y, tolerance=ERRORS.max()) == 0


def test_a_tolerance_for_each_class():
    tolerance = {"setosa": np.inf, "versicolor": np.inf, "virginica": -np.log(0.8)}
    expected = (LOGISTIC.predict_proba(IRIS)[100:, 2] < 0.8).sum() / 150
    assert violation_rate(LOGISTIC, IRIS, SPECIES, tolerance=tolerance) == expected > 0
    with pytest.raises(ValueError, match="no entry for the class 'versicolor'"):
        violation_rate(LOGISTIC, IRIS, SPECIES, tolerance={"setosa": 1.0})


def test_a_constrained_estimator_brings_its_own_tolerance_and_side():
    model = make_pipeline(StandardScaler(), PointwiseConstrainedRegressor(10, side="over"))
    over = model.fit(X, Y).predict(X) - Y
    assert violation_rate(model, X, Y) == np.mean(over > 10) > 0
    assert violation_rate(model, X, Y, tolerance=3) == np.mean(over > 3)
    assert mean_violation(model, X, Y) == pytest.approx(np.maximum(over - 10, 0).mean())


def test_a_constrained_classifier_brings_its_own_tolerance():
    model = PointwiseConstrainedClassifier(-np.log(0.9), gamma=0).fit(IRIS, SPECIES)
    true = model.predict_proba(IRIS)[np.arange(150), load_iris().target]
    assert violation_scorer()(model, IRIS, SPECIES) == -np.mean(true < 0.9) < 0


def test_a_named_constraint_needs_no_targets():
    flat = Invariance(Shift(1, 1.0), tolerance=2.0, gamma=0.01)
    model = PointwiseConstrainedRegressor(None, constraints={"flat": flat}).fit(X, Y)
    change = abs(model.coef_[1])
    assert violation_scorer(constraint="flat")(model, X) == -1
    assert mean_violation(model, X, constraint="flat") == pytest.approx(change - 2)
    assert mean_violation(model, X, constraint="flat", tolerance=1) == pytest.approx(change - 1)


@pytest.mark.parametrize(
    ("rows", "groups"),
    [
        (X, 0),
        (X.tolist(), 0),
        (sparse.csr_array(X), 0),
        (pd.DataFrame(X, columns=list("abc"), index=np.arange(100)[::-1]), "a"),
        (pl.DataFrame(X, schema=list("abc")), "a"),
        (X, lambda X: X[:, 0].astype(str)),
        (X, np.where(X[:, 0] == 1, np.nan, X[:, 0])),
        (X, pd.Series(np.array(["a", None, "c"])[X[:, 0].astype(int)], dtype="string")),
    ],
)
def test_worst_group(rows, groups):
    model = Ridge().fit(rows, Y)
    expected = pd.Series(np.abs(model.predict(rows) - Y)).groupby(X[:, 0]).mean().max()
    assert worst_group_error(model, rows, Y, groups=groups) == pytest.approx(expected)


def test_a_group_without_weight_does_not_count():
    found = worst_group_error(RIDGE, X, Y, groups=0, sample_weight=X[:, 0] == 1)
    assert found == pytest.approx(ERRORS[X[:, 0] == 1].mean())


def test_a_parallel_search_by_the_tail_prefers_a_constrained_fit():
    rows = np.random.default_rng(0).uniform(size=(300, 1))
    search = GridSearchCV(
        Pipeline([("scale", StandardScaler()), ("model", PointwiseConstrainedRegressor(0.15))]),
        {"model__gamma": [0, 20]},
        scoring={"r2": "r2", "tail": tail_scorer(), "size": violation_scorer(measure="size")},
        refit="tail",
        cv=2,
        n_jobs=2,
        error_score="raise",
    ).fit(rows, rows[:, 0] ** 3)
    ranks = [search.cv_results_[f"rank_test_{name}"].tolist() for name in ("r2", "tail", "size")]
    assert ranks == [[1, 2], [2, 1], [2, 1]]


def test_scorers_receive_routed_weights():
    train, test = next(KFold(2).split(X))
    with config_context(enable_metadata_routing=True):
        results = cross_validate(
            Ridge().set_fit_request(sample_weight=False),
            X,
            Y,
            scoring={"tail": tail_scorer(0.5).set_score_request(sample_weight=True)},
            cv=[(train, test)],
            params={"sample_weight": WEIGHT},
        )
    model = Ridge().fit(X[train], Y[train])
    assert results["test_tail"][0] == tail_scorer(0.5)(model, X[test], Y[test], WEIGHT[test])


def test_a_weighted_search_takes_a_dict_of_scorers():
    search = GridSearchCV(Ridge(), {"alpha": [1, 1e3]}, scoring=SCORERS, refit="tail", cv=2)
    assert search.fit(X, Y, sample_weight=WEIGHT).best_params_ == {"alpha": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tail_scorer(0), "fraction"),
        (lambda: tail_scorer(5), "at most 1"),
        (lambda: tail_scorer(np.nan), "fraction"),
        (lambda: violation_scorer(-1), "tolerance"),
        (lambda: violation_scorer("auto"), "tolerance"),
        (lambda: violation_scorer(measure="count"), "measure"),
        (lambda: worst_group_scorer(X[:, 0]), "column of X"),
        (lambda: tail_error(RIDGE, X, None), "pass y"),
        (lambda: tail_error(RIDGE, X, Y[:50]), "shape"),
        (lambda: tail_error(RIDGE, X, Y * np.nan), "NaN"),
        (lambda: tail_error(RIDGE, X, Y, sample_weight=-WEIGHT), "Negative"),
        (lambda: tail_error(RIDGE, X, Y, sample_weight=0 * WEIGHT), "zero"),
        (lambda: tail_error(LOGISTIC, IRIS, load_iris().target), "label 0"),
        (lambda: tail_error(RidgeClassifier().fit(IRIS, SPECIES), IRIS, SPECIES), "predict_proba"),
        (lambda: violation_rate(RIDGE, X, Y), "Pass tolerance="),
        (lambda: violation_rate(RIDGE, X, Y, tolerance=1, constraint="a"), "no constraint"),
        (lambda: violation_rate(RIDGE, X, Y, tolerance=lambda X, y: y * np.nan), "each of the 100"),
        (lambda: worst_group_error(RIDGE, X, Y, groups=[0, 1]), "100 labels"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def nested():
    inner = make_pipeline(PolynomialFeatures(), "passthrough", PointwiseConstrainedRegressor(10))
    search = GridSearchCV(inner, {"polynomialfeatures__degree": [2]}, cv=2)
    return make_pipeline(StandardScaler(), search)


def test_unwrap_goes_through_nested_pipelines_and_searches():
    model = nested().fit(X, Y)
    for wrapper in (model, FrozenEstimator(model)):
        inner, _, rows = unwrap(wrapper, X)
        assert inner is model[-1].best_estimator_[-1]
        np.testing.assert_array_equal(inner.predict(rows), model.predict(X))


def test_a_fitter_of_a_pipeline_leaves_the_original_as_it_is():
    model = nested().fit(X, Y)
    before = model.predict(X)
    fitter, (rows, _, _) = make_fitter(model, Data(X[:50], Y[:50], None))
    expected = make_pipeline(StandardScaler(), PolynomialFeatures()).fit_transform(X[:50])
    np.testing.assert_array_equal(rows, expected)
    fitter.fit("auto", 5.0)
    np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (RIDGE, "found Ridge"),
        (nested(), "Fit the search first"),
        (TransformedTargetRegressor(PointwiseConstrainedRegressor()), "found TransformedTarget"),
    ],
)
def test_unwrap_says_what_it_found(model, message):
    with pytest.raises(TypeError, match=message):
        unwrap(model, X)
