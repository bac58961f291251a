import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from sklearn.datasets import load_diabetes, make_classification
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from skeverywhere import (
    InfeasibleToleranceError,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedClassifierCV,
    PointwiseConstrainedRegressor,
    PointwiseConstrainedRegressorCV,
    smallest_tolerance,
)
from skeverywhere.metrics import tail_error, tail_scorer
from skeverywhere.model_selection import best_tail_within

X, y = load_diabetes(return_X_y=True)
X, y = X[:90, :4], y[:90]
REGRESSORS = PointwiseConstrainedRegressorCV, PointwiseConstrainedRegressor
CLASSIFIERS = PointwiseConstrainedClassifierCV, PointwiseConstrainedClassifier
TREE = {"model": DecisionTreeRegressor(max_depth=2), "max_iter": 3, "random_state": 0}


@parametrize_with_checks(
    [kind(gammas=[1.0], cv=2, tol=1e-12) for kind in (REGRESSORS[0], CLASSIFIERS[0])]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("searching", "plain"), [REGRESSORS, CLASSIFIERS])
def test_the_parameters_follow_the_plain_estimator(searching, plain):
    ours, theirs = (inspect.signature(kind).parameters for kind in (searching, plain))
    assert theirs.keys() - ours.keys() == {"gamma", "warm_start", "distributed"}
    assert all(ours[name].default == theirs[name].default for name in ours.keys() & theirs.keys())


@pytest.mark.parametrize(
    ("kinds", "data", "parameters", "scoring"),
    [
        (REGRESSORS, (X, y), {}, None),
        (REGRESSORS, (X, y), TREE, None),
        (CLASSIFIERS, make_classification(90, 4, flip_y=0.2, random_state=0), {}, "neg_log_loss"),
    ],
    ids=["linear", "tree", "classifier"],
)
def test_chooses_what_a_grid_search_would(kinds, data, parameters, scoring):
    (searching, plain), gammas = kinds, [4.0, 0.0, 1.0]
    ours = searching(gammas=gammas, cv=2, scoring=scoring, **parameters).fit(*data)
    theirs = GridSearchCV(
        plain(**parameters), {"gamma": gammas}, cv=2, scoring=scoring or tail_scorer()
    ).fit(*data)
    assert ours.gamma_ == theirs.best_params_["gamma"]
    assert ours.best_score_ == pytest.approx(theirs.best_score_, rel=1e-4)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key in ours.cv_results_.keys() - {"params"}:
        np.testing.assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], 1e-4, 1e-3)
    np.testing.assert_allclose(ours.predict(data[0]), theirs.predict(data[0]))
    np.testing.assert_allclose(ours.dual_coef_, theirs.best_estimator_.dual_coef_)


def test_weights_groups_and_jobs_reach_every_split():
    weight, groups = np.random.default_rng(0).integers(3, size=90), np.arange(90) % 2
    model = PointwiseConstrainedRegressorCV(80.0, [2], cv=GroupKFold(2), n_jobs=2)
    with parallel_config("threading"):
        model.fit(X, y, weight, groups)
    for split, (train, test) in enumerate(GroupKFold(2).split(X, y, groups)):
        cold = PointwiseConstrainedRegressor(80.0, 2).fit(X[train], y[train], weight[train])
        expected = tail_error(cold, X[test], y[test], sample_weight=weight[test])
        assert model.cv_results_[f"split{split}_test_score"][0] == pytest.approx(-expected)


def test_an_infeasible_gamma_ranks_last():
    model = PointwiseConstrainedRegressorCV(50.0, [np.inf, 1], cv=2).fit(X, y)
    assert model.gamma_ == 1
    assert np.isnan(model.cv_results_["mean_test_score"][0])
    assert model.cv_results_["rank_test_score"].tolist() == [2, 1]

    with pytest.raises(InfeasibleToleranceError) as caught:
        model.set_params(gammas=[np.inf]).fit(X, y)
    assert model.gamma_ == 1
    assert caught.value.smallest_tolerance == pytest.approx(smallest_tolerance(model, X, y))


def test_a_refit_forgets_column_names():
    model = PointwiseConstrainedRegressorCV(gammas=[0], cv=2)
    assert model.fit(pd.DataFrame(X, columns=list("abcd")), y).feature_names_in_[0] == "a"
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"gammas": [-1]}, "Each of gammas"),
        ({"scoring": ["r2"]}, "best_tail_within"),
        ({"gammas": [0], "scoring": lambda *_: np.nan}, "No gamma has a score"),
    ],
)
def test_bad_parameters_are_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        PointwiseConstrainedRegressorCV(**parameters).fit(X, y)


@pytest.mark.parametrize(("percent", "expected"), [(0, 1), (2.1, 2), (50, 3)])
def test_the_refit_rule_takes_the_best_tail_near_the_best_mean(percent, expected):
    results = {
        "mean_test_mean": [np.nan, -1.0, -1.02, -1.1, -0.5],
        "mean_test_tail": [0.0, -9.0, -8.0, -7.0, np.nan],
    }
    assert pickle.loads(pickle.dumps(best_tail_within(percent)))(results) == expected


def test_the_refit_rule_takes_positive_scores_by_any_name():
    results = {"mean_test_accuracy": [0.9, 0.895, 0.88], "mean_test_worst": [-3, -2, -1]}
    assert best_tail_within(1, mean="accuracy", tail="worst")(results) == 1
    with pytest.raises(ValueError, match="no scorer named 'mean'"):
        best_tail_within(1)(results)
    with pytest.raises(ValueError, match="No candidate"):
        best_tail_within(1)({"mean_test_mean": [np.nan], "mean_test_tail": [np.nan]})
    with pytest.raises(ValueError, match="percent"):
        best_tail_within(-1)
