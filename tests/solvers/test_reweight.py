import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import load_diabetes, make_classification, make_friedman1
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, QuantileRegressor, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

from skeverywhere import (
    CustomConstraint,
    InfeasibleToleranceError,
    Invariance,
    Monotonic,
    RequiredCases,
    Reweight,
    Shift,
    StayClose,
    TotalVariation,
)
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere._core.group import Group
from skeverywhere.metrics import tail_scorer

X, Y = make_friedman1(300, 5, noise=0.5, random_state=0)
LABELS = np.array(["low", "mid", "top"])[np.digitize(Y, [12, 17])]
DIABETES = scale(load_diabetes().data), load_diabetes().target
ALPHA = 1e-3
TREE = DecisionTreeRegressor(max_depth=4, random_state=0)
SMALL = {"n_estimators": 10, "max_depth": 4, "n_jobs": 1, "random_state": 0}
REGRESSORS = [
    HistGradientBoostingRegressor(max_iter=10, learning_rate=0.3, max_depth=4, max_bins=32),
    RandomForestRegressor(**SMALL),
    LGBMRegressor(learning_rate=0.3, verbose=-1, **SMALL),
    XGBRegressor(**SMALL),
]
CLASSIFIERS = [
    HistGradientBoostingClassifier(max_iter=5, learning_rate=0.3, max_depth=4, max_bins=32),
    RandomForestClassifier(**SMALL),
    LGBMClassifier(learning_rate=0.3, verbose=-1, **SMALL),
    XGBClassifier(**SMALL),
]


def name(estimator):
    return type(estimator).__name__


def objective(losses, threshold, gamma=5.0):
    return np.mean(losses + gamma * np.maximum(losses - threshold, 0))


def log_losses(model, X, y):
    return -np.log(model.predict_proba(X)[y[:, None] == model.classes_])


def with_penalty(model):
    """Add the wrapped linear model's own penalty, which the certificate leaves out."""
    squares = [np.sum(fit.coef_**2) for fit in model.model_.estimators]
    return model.certificate_.primal + ALPHA / 2 * model.model_.weights @ squares


def ridge(total_weight=442):
    return Ridge(alpha=ALPHA * total_weight / 2)


class Spy(RegressorMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        self.X_, self.mean_ = X, np.average(y, weights=sample_weight)
        return self

    def predict(self, X):
        return np.full(X.shape[0], self.mean_)


@pytest.mark.parametrize("trees", REGRESSORS, ids=name)
def test_regression_trees_lower_the_objective(trees):
    model = Regressor(model=trees, max_iter=8).fit(X, Y)
    ordinary = (clone(trees).fit(X, Y).predict(X) - Y) ** 2
    found = objective((model.predict(X) - Y) ** 2, model.tolerance_**2)
    assert found < 0.8 * objective(ordinary, model.tolerance_**2)
    assert model.certificate_.primal == pytest.approx(found)
    assert model.certificate_.status == "local"
    assert np.isnan(model.certificate_.dual)
    assert 0 == model.dual_coef_.min() < model.dual_coef_.max() <= 5


@pytest.mark.parametrize("y", [LABELS, np.where(Y > 15, 1, -1)], ids=["three", "two"])
@pytest.mark.parametrize("trees", CLASSIFIERS, ids=name)
def test_classification_trees_lower_the_objective(trees, y):
    model = Classifier(0.5, model=trees, max_iter=10).fit(X, y)
    index = np.unique(y, return_inverse=True)[1]
    ordinary = log_losses(clone(trees).fit(X, index), X, index)
    found = objective(log_losses(model, X, y), 0.5)
    assert found < 0.95 * objective(ordinary, 0.5)
    assert model.certificate_.primal == pytest.approx(found)

    fits = [fit.predict_proba(X) for fit in model.model_.estimators]
    average = np.average(fits, axis=0, weights=model.model_.weights)
    np.testing.assert_allclose(model.predict_proba(X), average, atol=1e-6)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))


def test_gamma_zero_is_one_ordinary_fit():
    model = Regressor(gamma=0, model=REGRESSORS[1]).fit(X, Y)
    np.testing.assert_array_equal(model.predict(X), clone(REGRESSORS[1]).fit(X, Y).predict(X))
    assert model.n_iter_ == 1
    assert not model.dual_coef_.any()


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"gamma": 0.5},
        {"gamma": 50},
        {"tolerance": 40, "side": "over"},
        {"tolerance": 0, "side": "under"},
        {"tolerance": lambda X, y: np.where(X[:, 0] > 0, 60, np.inf)},
        {"tolerance": 135, "gamma": np.inf},
    ],
    ids=", ".join,
)
def test_ridge_comes_within_one_percent_of_the_optimum(parameters):
    exact = Regressor(alpha=ALPHA, **parameters).fit(*DIABETES)
    model = Regressor(model=ridge(), **parameters).fit(*DIABETES)
    assert 1 - 1e-9 <= with_penalty(model) / exact.certificate_.dual < 1.01


@pytest.mark.parametrize("n_classes", [2, 3])
def test_logistic_regression_comes_within_one_percent_of_the_optimum(n_classes):
    X, y = make_classification(300, 6, n_informative=4, n_classes=n_classes, random_state=0)
    exact = Classifier("quantile", alpha=ALPHA).fit(X, y)
    linear = LogisticRegression(C=1 / (ALPHA * 300), solver="newton-cholesky")
    model = Classifier(exact.tolerance_, model=linear).fit(X, y)
    assert with_penalty(model) == pytest.approx(exact.certificate_.primal, rel=0.01)


def test_absolute_error_around_a_median_regression():
    X, y = DIABETES[0][:100, :4], DIABETES[1][:100]
    exact = Regressor(70, loss="absolute_error", alpha=0).fit(X, y)
    model = Regressor(70, loss="absolute_error", model=QuantileRegressor(alpha=0)).fit(X, y)
    assert model.certificate_.primal == pytest.approx(exact.certificate_.primal, rel=0.01)


@pytest.mark.parametrize("gamma", [0.1, 5, 30])
def test_multipliers_are_clipped(gamma):
    X, y = DIABETES
    model = Regressor(100, gamma, model=ridge(), max_iter=40).fit(X, y)
    errors, multipliers = np.abs(model.predict(X) - y), model.dual_coef_
    assert set(multipliers[errors > 105]) == {gamma}
    assert set(multipliers[errors < 95]) == {0}
    assert ((multipliers >= 0) & (multipliers <= gamma)).all()


def test_multipliers_of_trees_are_clipped():
    model = Regressor(2.0, 1.0, model=TREE).fit(X, Y)
    errors = np.abs(model.predict(X) - Y)
    assert np.mean(model.dual_coef_[errors > 2.4] == 1) >= 0.9
    assert np.mean(model.dual_coef_[errors < 1] == 0) >= 0.9


def test_weights_are_not_normalised():
    weight = np.arange(300) % 3
    seen = []

    class Recorder(Spy):
        def fit(self, X, y, sample_weight=None):
            seen.append(sample_weight)
            return super().fit(X, y, sample_weight)

    model = Regressor(8.0, model=Recorder(), max_iter=1).fit(X, Y, sample_weight=weight)
    clone(model).set_params(max_iter=2).fit(X, Y, sample_weight=weight)
    assert model.dual_coef_.any()
    np.testing.assert_array_equal(seen[0], weight[weight > 0])
    np.testing.assert_allclose(seen[-1], (weight * (1 + model.dual_coef_))[weight > 0])
    assert not model.dual_coef_[weight == 0].any()


def test_a_weight_counts_as_copies():
    (X, y), weight = DIABETES, np.arange(442) % 3
    weighted = Regressor(model=Ridge(100)).fit(X, y, sample_weight=weight)
    repeated = Regressor(model=Ridge(100)).fit(X.repeat(weight, axis=0), y.repeat(weight))
    np.testing.assert_allclose(weighted.dual_coef_.repeat(weight), repeated.dual_coef_, atol=1e-6)
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), rtol=1e-3)


@pytest.mark.parametrize("factor", [1e-8, 1e12])
def test_the_targets_unit_does_not_matter(factor):
    X, y = DIABETES
    model, scaled = Regressor(model=ridge()).fit(X, y), Regressor(model=ridge()).fit(X, factor * y)
    np.testing.assert_allclose(scaled.dual_coef_, model.dual_coef_, atol=1e-6)
    np.testing.assert_allclose(scaled.predict(X) / factor, model.predict(X), rtol=1e-3)


def test_hard_constraints_hold_as_recomputed():
    regressor = Regressor(3.0, np.inf, model=TREE).fit(X, Y)
    assert (
        np.abs(regressor.predict(X) - Y).max()
        <= 3
        < np.abs(clone(TREE).fit(X, Y).predict(X) - Y).max()
    )
    tree = DecisionTreeClassifier(max_depth=6, random_state=0)
    classifier = Classifier(np.log(2), np.inf, model=tree, max_iter=30).fit(X, LABELS)
    assert classifier.score(X, LABELS) == 1 > clone(tree).fit(X, LABELS).score(X, LABELS)
    assert regressor.certificate_.status == classifier.certificate_.status == "local"


def test_a_hard_constraint_out_of_reach_warns():
    with pytest.warns(ConvergenceWarning, match="more capacity"):
        model = Regressor(0.1, np.inf, model=TREE, max_iter=5).fit(X, Y)
    assert model.certificate_.status == "not_converged"


@pytest.mark.parametrize("container", [np.array, pd.DataFrame, sparse.csr_array])
def test_identical_rows_with_distant_targets_are_named(container):
    rows = container(np.array([[0.0], [1.0], [2.0], [1.0]]))
    with pytest.raises(InfeasibleToleranceError) as raised:
        Regressor(1.0, np.inf, model=TREE).fit(rows, [0, 0, 0, 5])
    assert raised.value.rows.tolist() == [1, 3]


@pytest.mark.parametrize("gamma", [0.05, np.inf])
def test_required_cases_come_within_one_percent_of_the_optimum(gamma):
    X, y = DIABETES
    constraints = {"cases": RequiredCases(X[:3], y[:3] + 50, 10.0, gamma)}
    exact = Regressor(None, alpha=ALPHA, constraints=constraints).fit(X[3:], y[3:])
    model = Regressor(None, model=ridge(439), constraints=constraints).fit(X[3:], y[3:])
    assert with_penalty(model) == pytest.approx(exact.certificate_.primal, rel=0.01)
    found, expected = (fit.constraints_["cases"].dual_coef_ for fit in (model, exact))
    np.testing.assert_allclose(found, expected, rtol=0.1, atol=1e-3)


@pytest.mark.parametrize(
    "container", [np.array, sparse.csr_array, pd.DataFrame, lambda X: pl.DataFrame(X, orient="row")]
)
def test_required_cases_in_each_container(container):
    wanted = np.where(LABELS[:4] == "top", "low", "top")
    cases = RequiredCases(container(X[:4]), wanted, tolerance=0.6)
    tree = DecisionTreeClassifier(max_depth=5, random_state=0)
    model = Classifier(None, model=tree, constraints={"cases": cases}, max_iter=12)
    model.fit(container(X[4:]), LABELS[4:])
    assert model.predict(container(X[:4])).tolist() == wanted.tolist()


def mixed_frame():
    frame = pd.DataFrame({"x": X[:, 3], "kind": pd.Categorical(LABELS)}, index=range(300, 0, -1))
    return frame.assign(x=frame["x"].mask(X[:, 4] > 0.8))


def test_categories_and_missing_values_reach_the_trees():
    frame, case = mixed_frame(), pd.DataFrame({"x": [np.nan], "kind": pd.Categorical(["mid"])})
    constraints = {"case": RequiredCases(case, [18.0], 1.0)}
    model = Regressor(None, model=REGRESSORS[0], constraints=constraints, max_iter=15).fit(frame, Y)
    assert model.predict(case) == pytest.approx(18, abs=1)
    assert all(fit.is_categorical_.tolist() == [False, True] for fit in model.model_.estimators)


@pytest.mark.parametrize(
    "rows", [mixed_frame(), sparse.csr_array(X), X.astype(np.float32)], ids=name
)
def test_rows_are_passed_untouched(rows):
    model = Regressor(model=Spy(), max_iter=3).fit(rows, Y)
    assert all(fit.X_ is rows for fit in model.model_.estimators)


def test_several_targets():
    targets = np.column_stack([Y, 10 * X[:, 0]])
    model = Regressor(model=TREE, max_iter=5).fit(X, targets)
    errors = np.linalg.norm(model.predict(X) - targets, axis=1)
    np.testing.assert_allclose(
        model.violation_, np.maximum(errors - model.tolerance_, 0), atol=1e-9
    )
    assert model.history_["objective"][-1] < model.history_["objective"][0]


def test_probabilities_of_zero_give_finite_logits():
    model = Classifier(model=DecisionTreeClassifier(random_state=0)).fit(X, LABELS)
    assert np.isfinite(model.decision_function(X)).all()
    np.testing.assert_allclose(
        model.predict_proba(X), LABELS[:, None] == model.classes_, atol=1e-12
    )


def test_class_weights_keep_their_labels():
    y, linear = np.where(Y > 15, 2, 1), LogisticRegression(class_weight={1: 9, 2: 1})
    model = Classifier(gamma=0, model=linear).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), clone(linear).fit(X, y).predict_proba(X))


def test_an_unseeded_estimator_follows_random_state():
    forest = RandomForestRegressor(3, max_depth=3)
    before = pickle.dumps((forest, np.random.get_state()))  # noqa: NPY002
    first, again, other = (
        Regressor(model=forest, max_iter=3, random_state=seed).fit(X, Y).predict(X)
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert pickle.dumps((forest, np.random.get_state())) == before  # noqa: NPY002


def test_history_describes_the_average_so_far():
    model = Regressor(model=TREE, max_iter=6).fit(X, Y)
    history, certificate = model.history_, model.certificate_
    assert len(history["objective"]) == model.n_iter_ == 6
    assert (np.diff(history["objective"]) <= 1e-12).all()
    assert history["objective"][-1] == pytest.approx(certificate.primal)
    assert history["loss"][-1] == pytest.approx(np.mean((model.predict(X) - Y) ** 2))
    assert history["max_violation"][-1] == pytest.approx(certificate.max_violation)
    assert history["n_saturated"][-1] == certificate.n_saturated


def test_a_warm_start_resumes_from_the_multipliers():
    model = Regressor(80, 5, model=ridge(), warm_start=True).fit(*DIABETES)
    finished = model.certificate_.primal
    model.set_params(max_iter=1).fit(*DIABETES)
    cold = clone(model).fit(*DIABETES).certificate_.primal
    assert model.certificate_.primal == pytest.approx(finished, rel=0.01)
    assert cold > 1.02 * finished
    assert model.set_params(gamma=0.5).fit(*DIABETES).dual_coef_.max() == 0.5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    model = Classifier(0.5, model=DecisionTreeClassifier(max_depth=3, random_state=0), max_iter=3)
    with mode():
        inside = clone(model).fit(X, LABELS)
    np.testing.assert_array_equal(inside.predict_proba(X), model.fit(X, LABELS).predict_proba(X))


def test_a_search_reaches_the_wrapped_estimators_parameters():
    model = Regressor(model=TREE, max_iter=2)
    search = GridSearchCV(model, {"model__max_depth": [1, 5]}, scoring=tail_scorer(), cv=2)
    assert search.fit(X, Y).best_estimator_.model_.estimators[0].get_depth() == 5


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"model": KNeighborsRegressor()}, "no sample_weight"),
        ({"model": make_pipeline(StandardScaler(), Ridge())}, "preprocessor="),
        ({"model": DecisionTreeClassifier()}, "not a regressor"),
        ({"model": "linear", "solver": "reweight"}, "needs a scikit-learn estimator"),
        ({"fit_intercept": False}, "fit_intercept=False would be ignored"),
        ({"objective": TotalVariation()}, "only its own loss"),
        ({"objective": StayClose(Ridge().fit(X[:, :1], Y))}, "only its own loss"),
        ({"objective": lambda output, y: (output - y).abs()}, "only its own loss"),
        ({"constraints": {"a": Monotonic(Shift(0, 1))}}, "'a' compares two predictions"),
        ({"constraints": {"a": Invariance(Shift(0, 1), 1)}}, "'a' compares two predictions"),
        ({"constraints": {"a": CustomConstraint(lambda z, y: z, 1)}}, "other than the loss"),
    ],
)
def test_what_weights_cannot_express_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        Regressor(**{"model": TREE} | parameters).fit(X[:, :1], Y)


def test_classifiers_need_probabilities_and_take_no_margin():
    with pytest.raises(ValueError, match="CalibratedClassifierCV"):
        Classifier(model=RidgeClassifier()).fit(X, LABELS)
    constraints = {"cases": RequiredCases(X[:2], LABELS[:2], margin=1.0)}
    with pytest.raises(ValueError, match="RequiredCases with a tolerance"):
        Classifier(model=DecisionTreeClassifier(), constraints=constraints).fit(X, LABELS)


def test_several_ranks_are_refused():
    fitter, pair = Regressor(model=TREE)._fitter(X, Y, None, Group()), Group()
    pair.size = 2
    problem = replace(fitter.data.problem(1.0, 5.0), group=pair)
    assert "across ranks" in Reweight()._unsupported(problem, fitter.spec.model)


def test_predictions_that_are_not_finite_blame_the_model():
    class Diverged(Spy):
        def predict(self, X):
            return np.full(len(X), np.nan)

    with pytest.raises(ValueError, match="Diverged gave predictions that are not finite"):
        Regressor(model=Diverged()).fit(X, Y)
