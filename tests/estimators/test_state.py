"""Refits, side effects, and life inside scikit-learn's meta-estimators."""

import pickle
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor, StackingClassifier
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.parallel import Parallel, delayed

from skeverywhere import InfeasibleToleranceError, Monotonic, RequiredCases, Shift
from tests.kinds import KINDS, classification, classifier, every_kind, regression, regressor

X, y = regression()
LABELS = classification()[1]
REFITS = {
    "other rows": ({}, regression(seed=1)),
    "one more row": ({}, regression(41)),
    "other columns": ({}, regression(40, 5)),
    "weights of zero": ({}, (X, y, np.arange(40) % 3)),
    "smaller gamma": ({"gamma": 0.5}, (X, y)),
    "gamma zero": ({"gamma": 0.0}, (X, y)),
    "auto": ({"tolerance": "auto"}, (X, y)),
    "preprocessor": ({"preprocessor": PolynomialFeatures()}, (X, y)),
}


@every_kind
@pytest.mark.parametrize("refit", REFITS)
@pytest.mark.filterwarnings("ignore:The columns are collinear")  # A quadratic of a quadratic's are.
def test_a_warm_refit(kind, refit):
    parameters, data = REFITS[refit]
    model = regressor(kind, warm_start=True).fit(X, y).set_params(**parameters).fit(*data)
    assert model.dual_coef_.shape == data[1].shape
    assert np.all((model.dual_coef_ >= 0) & (model.dual_coef_ <= model.gamma))
    assert_array_equal(model.violation_, model.violation(*data[:2]))
    if model.max_iter is None:
        cold = clone(model).fit(*data).certificate_.primal
        assert model.certificate_.primal == pytest.approx(cold, rel=10 * model.tol)
    else:
        assert model.n_iter_ <= model.max_iter


@pytest.mark.parametrize("kind", ["linear", "lbfgs", "mlp"])
def test_a_warm_refit_with_other_classes_or_constraints(kind):
    model = classifier(kind, warm_start=True).fit(X, LABELS)
    assert model.fit(*classification(n_classes=3)).predict_proba(X).shape == (40, 3)
    for constraint in (
        RequiredCases(X[:2], [0, 1], 0.1, 3.0),
        RequiredCases(X[:5], [0, 1, 2, 0, 1], margin=1.0, gamma=1.0),
        Monotonic(Shift(0, 1), 0.1, label=0),
    ):
        model.set_params(constraints={"same name": constraint}).fit(*classification(n_classes=3))
        assert model.constraints_["same name"].dual_coef_.max() <= constraint.gamma
    assert model.set_params(constraints=None).fit(X, LABELS).constraints_ == {}


@every_kind
@pytest.mark.parametrize("earlier", ["linear", "kernel", "mlp", "trees"])
def test_a_warm_refit_with_another_kind_of_model(kind, earlier):
    model = regressor(earlier, warm_start=True).fit(X, y)
    model.set_params(**regressor(kind, warm_start=True).get_params(deep=False)).fit(X, y)
    assert type(model.model_) is type(regressor(kind).fit(X, y).model_)
    assert_array_equal(model.violation_, model.violation(X, y))


def test_multipliers_are_not_reused_on_other_rows():
    """After one epoch on other rows, the multipliers are those of a start from zero."""
    model = regressor("mlp", 0.1, 1e3, warm_start=True, max_iter=30).fit(X, y)
    assert model.dual_coef_.max() > 10
    model.set_params(max_iter=1)
    assert pickle.loads(pickle.dumps(model)).fit(X, y).dual_coef_.max() > 10
    assert model.fit(X[::-1], y).dual_coef_.max() < 10


@every_kind
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["compilation.compile_objective", "reporting.certify"])
def test_a_failed_refit_leaves_the_earlier_model_whole(kind, failure, stage, monkeypatch):
    def fail(*arguments):
        raise failure

    model = regressor(kind, warm_start=True, preprocessor=StandardScaler()).fit(X, y)
    fresh, before = clone(model), pickle.loads(pickle.dumps(model))
    monkeypatch.setattr(f"skeverywhere._fitting.{stage}", fail)
    for data in (regression(30, 5), (X, -y)):
        for estimator in (model, fresh):
            with pytest.raises(failure):
                estimator.fit(*data)
    assert_array_equal(model.predict(X), before.predict(X))
    assert_array_equal(model.dual_coef_, before.dual_coef_)
    assert (model.certificate_, model.n_features_in_) == (before.certificate_, 3)
    assert vars(fresh).keys() == fresh.get_params(deep=False).keys()
    with pytest.raises(NotFittedError):
        fresh.predict(X)


def global_state():
    legacy = np.random.get_state()  # noqa: NPY002
    tensor = torch.get_rng_state().tolist()
    return pickle.dumps((legacy, random.getstate(), tensor, torch.get_num_threads()))


@every_kind
@pytest.mark.parametrize("random_state", [None, 0, np.random.RandomState(0)])
def test_fit_changes_nothing_outside_the_estimator(kind, random_state):
    model = regressor(kind, "auto", random_state=random_state, preprocessor=StandardScaler())
    arguments = X.copy(), y.copy(), np.arange(40.0)
    before = global_state(), pickle.dumps((model.get_params(), arguments))
    model.fit(*arguments).predict(arguments[0])
    assert (global_state(), pickle.dumps((model.get_params(), arguments))) == before


def test_a_preprocessor_that_works_in_place_changes_no_rows():
    rows = X.copy()
    constraints = {"up": Monotonic(Shift(1, 1), 0.1)}
    model = regressor(preprocessor=StandardScaler(copy=False), constraints=constraints)
    expected = regressor(preprocessor=StandardScaler(), constraints=constraints).fit(X, y)
    assert_allclose(model.fit(rows, y).predict(rows), expected.predict(X))
    assert_array_equal(rows, X)


def test_a_given_module_is_not_trained():
    module = torch.nn.Linear(3, 1)
    before = [parameter.clone() for parameter in module.parameters()]
    regressor("module", model=module).fit(X, y)
    assert all(map(torch.equal, module.parameters(), before))
    assert module.training


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@every_kind
def test_fit_works_with_gradients_turned_off(kind, mode):
    with mode():
        model = regressor(kind).fit(X, y)
    assert_array_equal(model.predict(X), regressor(kind).fit(X, y).predict(X))


@pytest.mark.parametrize("prefer", ["processes", "threads"])
def test_the_seed_decides_the_model_in_parallel_too(prefer):
    models = [regressor(kind, "auto") for kind in KINDS]
    fits = Parallel(n_jobs=2, prefer=prefer)(delayed(clone(m).fit)(X, y) for m in 2 * models)
    for model, fit in zip(2 * models, fits, strict=True):
        assert_allclose(fit.predict(X), model.fit(X, y).predict(X), rtol=1e-9)
    other = regressor("kernel", "auto", random_state=1).fit(X, y)
    assert not np.allclose(other.predict(X), fits[1].predict(X))


@every_kind
def test_inside_regression_meta_estimators(kind):
    bag = BaggingRegressor(regressor(kind), n_estimators=2, random_state=0).fit(X, y)
    member, drawn = bag.estimators_[0], np.bincount(bag.estimators_samples_[0], minlength=40)
    assert_array_equal(member.predict(X), clone(member).fit(X, y, drawn).predict(X))
    logged = TransformedTargetRegressor(regressor(kind), func=np.log, inverse_func=np.exp)
    expected = np.exp(regressor(kind).fit(X, y).predict(X))
    assert_allclose(logged.fit(X, np.exp(y)).predict(X), expected, rtol=1e-2)


@every_kind
def test_inside_classification_meta_estimators(kind):
    expected = classifier(kind).fit(X, LABELS).predict_proba(X)
    stack = StackingClassifier([("ours", classifier(kind))], cv=2).fit(X, LABELS)
    assert_allclose(stack.transform(X), expected[:, 1:])
    calibrated = CalibratedClassifierCV(classifier(kind), cv=2, ensemble=False).fit(X, LABELS)
    assert_allclose(calibrated.calibrated_classifiers_[0].estimator.predict_proba(X), expected)
    assert_allclose(calibrated.predict_proba(X).sum(axis=1), 1)
    labels = classification(n_classes=3)[1]
    scores = OneVsRestClassifier(classifier(kind)).fit(X, labels).decision_function(X)
    assert_allclose(scores[:, 2], classifier(kind).fit(X, labels == 2).decision_function(X))


def test_an_infeasible_candidate_in_a_parallel_search():
    search = GridSearchCV(regressor(gamma=np.inf), {"tolerance": [0.01, 5.0]}, cv=2, n_jobs=2)
    with (
        pytest.warns(FitFailedWarning, match="smallest feasible"),
        pytest.warns(match="non-finite"),
    ):
        search.fit(X, y)
    assert search.best_params_ == {"tolerance": 5.0}
    with pytest.raises(InfeasibleToleranceError) as caught:
        search.set_params(error_score="raise").fit(X, y)
    assert caught.value.smallest_tolerance > 0.5
    assert len(caught.value.rows) == 5
