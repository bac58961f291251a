"""The estimators' parameters and attributes, against scikit-learn and closed forms."""

import pickle

import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import linprog
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import AdaBoostRegressor
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_selection import RFECV, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, QuantileRegressor, Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler

from skeverywhere import (
    Huber,
    InfeasibleToleranceError,
    Kernel,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Relative,
)
from tests.kinds import classification, classifier, every_kind, regression, regressor

X, y = regression()
WEIGHT = np.resize([1.0, 0.0, 3.0, 2.0], len(y))
weights = pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])


def total(weight):
    return len(y) if weight is None else weight.sum()


@weights
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("target", [y, np.c_[y, y**2]], ids=["one", "two"])
def test_gamma_zero_is_ridge(weight, fit_intercept, target):
    model = regressor(gamma=0, alpha=0.1, fit_intercept=fit_intercept).fit(X, target, weight)
    ridge = Ridge(0.1 * total(weight) / 2, fit_intercept=fit_intercept).fit(X, target, weight)
    assert model.coef_.shape == ridge.coef_.shape
    assert_allclose(model.coef_, ridge.coef_, rtol=1e-8)
    assert_allclose(model.intercept_, ridge.intercept_, rtol=1e-8)
    assert model.score(X, target) == pytest.approx(ridge.score(X, target))
    assert not model.dual_coef_.any()


@weights
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_gamma_zero_is_logistic_regression(weight, fit_intercept, n_classes):
    X, y = classification(n_classes=n_classes)
    model = classifier(gamma=0, alpha=0.1, fit_intercept=fit_intercept, tol=1e-13)
    peer = LogisticRegression(C=10 / total(weight), fit_intercept=fit_intercept, tol=1e-10)
    model.fit(X, y, weight), peer.fit(X, y, weight)
    for name in ("coef_", "intercept_", "classes_"):
        assert getattr(model, name).shape == getattr(peer, name).shape
        assert_allclose(getattr(model, name), getattr(peer, name), atol=1e-5)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        assert_allclose(getattr(model, method)(X), getattr(peer, method)(X), atol=1e-5)


def test_gamma_zero_with_absolute_error_is_median_regression():
    model = regressor(gamma=0, alpha=0, loss="absolute_error").fit(X, y)
    assert_allclose(model.coef_, QuantileRegressor(alpha=0).fit(X, y).coef_, atol=1e-5)


def test_a_wide_huber_loss_is_squared_error():
    assert_allclose(
        regressor(loss=Huber(100)).fit(X, y).coef_, regressor().fit(X, y).coef_, atol=1e-4
    )


@weights
@pytest.mark.parametrize("side", ["both", "over", "under"])
@pytest.mark.parametrize("level", [0.8, 0.83, 1])
def test_auto_is_a_quantile_of_the_ordinary_errors(weight, side, level):
    model = regressor("linear", "auto", tolerance_quantile=level, side=side, alpha=1e-4)
    model.fit(X, y, weight)
    r = Ridge(1e-4 * total(weight) / 2).fit(X, y, weight).predict(X) - y
    errors = {"both": np.abs(r), "over": r, "under": -r}[side]
    errors = errors if weight is None else np.repeat(errors, weight.astype(int))
    assert model.tolerance_ == pytest.approx(
        np.quantile(errors, float(level), method="inverted_cdf")
    )


def test_quantile_for_a_classifier_is_one_quantile_of_the_log_loss():
    X, y = classification(n_classes=3)
    model = PointwiseConstrainedClassifier("quantile", alpha=1e-4).fit(X, y)
    log_p = LogisticRegression(C=1e4 / 40, tol=1e-10).fit(X, y).predict_log_proba(X)
    assert model.tolerance_ == pytest.approx(np.sort(-log_p[np.arange(40), y])[37], rel=1e-3)


@pytest.mark.parametrize("tolerance", [None, np.inf, 1e3, 1e200, lambda X, y: np.inf + y])
def test_a_bound_that_binds_no_row_gives_the_ordinary_fit(tolerance):
    model = regressor("linear", tolerance, np.inf, alpha=1e-4).fit(X, y)
    assert_allclose(model.coef_, Ridge(1e-4 * 20).fit(X, y).coef_, rtol=1e-8)
    assert model.certificate_.status == "optimal"
    assert not model.dual_coef_.any()
    assert not model.violation(X, y).any()


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [
        (np.float32(0.5), lambda X, y: 0.5),
        (lambda X, y: torch.tensor(y).abs(), lambda X, y: np.abs(y)),
        (Relative(0.3), lambda X, y: 0.3 * np.abs(y)),
        (Relative(0.3, minimum=0.5), lambda X, y: np.maximum(0.3 * np.abs(y), 0.5)),
        (lambda X, y: np.abs(X[:, :1]), lambda X, y: np.abs(X[:, 0])),
        (lambda X, y: np.where(y > 0, 0.5, np.inf), lambda X, y: np.where(y > 0, 0.5, np.inf)),
    ],
)
def test_a_tolerance_means_the_same_on_held_out_rows(tolerance, expected):
    model = regressor("linear", tolerance, preprocessor=StandardScaler()).fit(X, y)
    assert_allclose(model.tolerance_, expected(X, y))
    assert_array_equal(model.violation_, model.violation(X, y))
    X_new, y_new = regression(25, seed=1)
    excess = np.abs(model.predict(X_new) - y_new) - expected(X_new, y_new)
    assert_allclose(model.violation(X_new, y_new), excess.clip(0))


def test_a_tolerance_for_each_class():
    X, y = classification(n_classes=3)
    labels = np.array(["c", "a", "b"])[y]
    model = classifier("linear", {"a": 0.5, "b": np.inf, "c": 5.0}, np.inf).fit(X, labels)
    assert_array_equal(model.tolerance_, np.array([5.0, 0.5, np.inf])[y])
    assert model.predict_proba(X)[labels == "a", 0].min() == pytest.approx(np.exp(-0.5))
    assert not model.dual_coef_[labels == "b"].any()


@pytest.mark.parametrize(("side", "sign"), [("over", 1), ("under", -1)])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", Huber(0.5)], ids=str)
def test_one_side(side, sign, loss):
    model = regressor("linear", 0.2, np.inf, side=side, loss=loss).fit(X, y)
    errors = sign * (model.predict(X) - y)
    assert 0.2 - 1e-6 < errors.max() <= 0.2
    assert errors.min() < -1
    assert_allclose(model.violation(X, y - sign), (errors + 0.8).clip(0))


def test_several_targets_bound_the_norm_of_the_errors():
    Y = np.c_[y, y[::-1]]
    widest = np.linalg.norm(Ridge().fit(X, Y).predict(X) - Y, axis=1).max()
    model = regressor("linear", 0.95 * widest, np.inf, alpha=1e-4).fit(X, Y)
    errors = np.linalg.norm(model.predict(X) - Y, axis=1)
    assert 0.9499 * widest < errors.max() <= 0.95 * widest
    ridge = Ridge(1e-4 * 20).fit(X, Y, 1 + model.dual_coef_)
    assert_allclose(model.coef_, ridge.coef_, atol=1e-4)
    relative = regressor("linear", Relative(0.1)).fit(X, Y)
    assert_allclose(relative.tolerance_, 0.1 * abs(Y))
    for parameters in ({"side": "over"}, {"loss": "absolute_error"}):
        with pytest.raises(ValueError, match="MultiOutputRegressor"):
            regressor(**parameters).fit(X, Y)


@pytest.mark.parametrize("model", ["linear", "kernel"])
def test_a_weight_is_a_number_of_copies(model):
    copies = np.repeat(np.arange(40), WEIGHT.astype(int))
    weighted = PointwiseConstrainedRegressor(model=model, alpha=0.01).fit(X, y, WEIGHT)
    repeated = clone(weighted).fit(X[copies], y[copies])
    assert weighted.tolerance_ == pytest.approx(repeated.tolerance_)
    assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-4)
    mass = np.bincount(copies, repeated.dual_coef_, minlength=40)
    assert_allclose(weighted.dual_coef_ * WEIGHT, mass, atol=1e-2)


def test_a_row_of_weight_zero_has_no_constraint():
    wild = np.where(WEIGHT == 0, 100.0, y)
    model = regressor("linear", 3.0, np.inf).fit(X, wild, WEIGHT)
    assert model.certificate_.feasible
    assert_array_equal(model.violation_ > 0, WEIGHT == 0)
    assert not model.dual_coef_[WEIGHT == 0].any()


@pytest.mark.parametrize("model", ["linear", "kernel"])
def test_a_warm_start_on_the_same_rows_saves_steps(model):
    model = regressor("linear", 0.5, model=model, alpha=0.01, warm_start=True).fit(X, y)
    cold, primal = model.n_iter_, model.certificate_.primal
    assert model.fit(X, y).n_iter_ < cold
    assert model.certificate_.primal == pytest.approx(primal, rel=2e-8)


def scalers(preprocessor):
    found = [preprocessor, *preprocessor.get_params().values()]
    found += [step for part in found for _, step, _ in getattr(part, "transformers_", [])]
    found += [step for part in found for _, step in getattr(part, "steps", [])]
    return {step for step in found if isinstance(step, StandardScaler) and hasattr(step, "mean_")}


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "preprocessor",
    [
        StandardScaler(),
        make_pipeline(StandardScaler(), "passthrough", MinMaxScaler()),
        make_union(StandardScaler(), MinMaxScaler()),
        make_column_transformer((StandardScaler(), [0, 1, 2])),
        make_column_transformer((make_pipeline(StandardScaler(), MinMaxScaler()), [0, 1, 2])),
        make_column_transformer(("drop", []), remainder=StandardScaler()),
    ],
)
def test_weights_reach_every_step_of_the_preprocessor(preprocessor, routing):
    before = pickle.dumps(preprocessor)
    with sklearn.config_context(enable_metadata_routing=routing):
        model = regressor(preprocessor=preprocessor).fit(X, y, WEIGHT)
        assert sklearn.get_config()["enable_metadata_routing"] is routing
    (scaler,) = scalers(model.preprocessor_)
    assert_allclose(scaler.mean_, np.average(X, axis=0, weights=WEIGHT))
    assert pickle.dumps(preprocessor) == before


def test_a_step_may_decline_the_weights_or_be_frozen():
    with sklearn.config_context(enable_metadata_routing=True):
        declining = make_pipeline(StandardScaler().set_fit_request(sample_weight=False))
        model = regressor(preprocessor=declining).fit(X, y, WEIGHT)
    assert_allclose(model.preprocessor_[0].mean_, X.mean(axis=0))
    frozen = make_pipeline(FrozenEstimator(StandardScaler().fit(X + 1)), StandardScaler())
    model = regressor(preprocessor=frozen).fit(X, y, WEIGHT)
    assert_allclose(model.preprocessor_[0].mean_, X.mean(axis=0) + 1)
    expected = np.average(frozen[0].transform(X), axis=0, weights=WEIGHT)
    assert_allclose(model.preprocessor_[1].mean_, expected)


@pytest.mark.parametrize(
    "selector", [RFECV(Ridge(), cv=2), SelectFromModel(AdaBoostRegressor(random_state=0))]
)
@pytest.mark.skipif(sklearn.__version__.startswith("1.6"), reason="it routes in another way")
def test_weights_that_cannot_be_routed_are_not_dropped_in_silence(selector):
    with pytest.warns(UserWarning, match="fitted without sample_weight"):
        model = regressor(preprocessor=selector).fit(X, y, WEIGHT)
    assert_array_equal(model.preprocessor_.get_support(), clone(selector).fit(X, y).get_support())


def test_a_preprocessor_is_a_pipeline_step():
    model = regressor(preprocessor=PolynomialFeatures()).fit(X, y, WEIGHT)
    features = PolynomialFeatures().fit_transform(X)
    assert_allclose(model.predict(X), regressor().fit(features, y, WEIGHT).predict(features))
    assert model.n_features_in_ == 3


@pytest.mark.parametrize(
    ("kernel", "peer"),
    [
        (Kernel(), {"kernel": RBF(X.std(axis=0) * 1.5**0.5)}),
        (Kernel(length_scale=2.0), {"kernel": "rbf", "gamma": 1 / 8}),
        (Kernel("laplacian", 2.0), {"kernel": "laplacian", "gamma": 1 / 2}),
        (
            Kernel("poly", 2.0, kernel_params={"degree": 2}),
            {"kernel": "poly", "gamma": 1 / 4, "degree": 2},
        ),
        (Kernel("linear"), {"kernel": "linear"}),
        (Kernel("cosine"), {"kernel": "cosine"}),
        (Kernel(Matern(2.0)), {"kernel": Matern(2.0)}),
        (Kernel(rbf_kernel, kernel_params={"gamma": 0.3}), {"kernel": "rbf", "gamma": 0.3}),
    ],
)
def test_a_small_kernel_model_is_exact(kernel, peer):
    model = regressor("linear", 0.5, model=kernel, alpha=0.05, fit_intercept=False, tol=1e-12)
    model.fit(X, y)
    assert model.dual_coef_.any()
    ridge = KernelRidge(0.05 * 20, **peer).fit(X, y, 1 + model.dual_coef_)
    X_new = regression(10, seed=1)[0]
    assert_allclose(model.predict(X_new), ridge.predict(X_new), atol=1e-5)
    assert not hasattr(model, "coef_")


def test_landmarks_approach_the_exact_kernel_model_from_above():
    X, y = regression(120, 2)
    primals = [
        regressor(model=Kernel(n_components=m), alpha=0.01).fit(X, y).certificate_.primal
        for m in (5, 80, 120)
    ]
    assert primals[0] > primals[1] >= primals[2] * (1 - 1e-8)
    assert primals[1] == pytest.approx(primals[2], rel=1e-3)


@pytest.mark.parametrize("name", ["rbf", "laplacian", "poly"])
def test_a_kernel_reads_sparse_rows_as_dense_ones(name):
    dense = X.clip(0)
    model = regressor(model=Kernel(name), alpha=0.01)
    expected = model.fit(dense, y).predict(dense)
    assert_allclose(model.fit(sparse.csr_array(dense), y).predict(dense), expected, atol=1e-4)


def chebyshev(X, y, scale):
    """Return the smallest t with |error| ≤ t·scale, and the rows that force it."""
    A = np.c_[X, np.ones(len(y))]
    inequalities = np.r_[np.c_[A, -scale], np.c_[-A, -scale]]
    result = linprog(np.eye(A.shape[1] + 1)[-1], inequalities, np.r_[y, -y], bounds=(None, None))
    return result.fun, np.flatnonzero(result.ineqlin.marginals.reshape(2, -1).sum(axis=0))


@weights
@pytest.mark.parametrize("per_row", [False, True])
def test_an_impossible_tolerance_gives_the_smallest_and_its_rows(weight, per_row):
    kept = np.arange(40) if weight is None else np.flatnonzero(weight)
    scale = 0.1 + 0.1 * np.abs(X[:, 0]) if per_row else np.ones(40)
    with pytest.raises(InfeasibleToleranceError, match="finite gamma") as caught:
        regressor("linear", (lambda X, y: scale) if per_row else 0.1, np.inf).fit(X, y, weight)
    error = pickle.loads(pickle.dumps(caught.value))
    smallest, rows = chebyshev(X[kept], y[kept], scale[kept])
    assert error.smallest_tolerance == pytest.approx(smallest, rel=1e-6)
    assert_array_equal(error.rows, kept[rows])
    assert isinstance(error, ValueError)
    assert str(error) == str(caught.value)


@pytest.mark.parametrize("distance", [1e-3, 1e-6, 1e-9])
def test_tolerances_next_to_the_smallest(distance):
    smallest, _ = chebyshev(X, y, np.ones(40))
    above = smallest * (1 + distance)
    model = regressor("linear", above, np.inf).fit(X, y)
    assert np.abs(model.predict(X) - y).max() <= above
    assert model.certificate_.status == "optimal"
    with pytest.raises(InfeasibleToleranceError) as caught:
        regressor("linear", smallest * (1 - distance), np.inf).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(smallest, rel=1e-7)


def test_hard_auto_says_why_it_is_infeasible():
    with pytest.raises(InfeasibleToleranceError, match="tolerance='auto' is a quantile"):
        regressor("linear", "auto", np.inf, tolerance_quantile=0.5).fit(X, y)


def test_overlapping_classes_cannot_beat_even_odds():
    X, y = classification()
    model = classifier("linear", np.log(2) * 1.001, np.inf).fit(X, y)
    assert model.certificate_.status == "optimal"
    with pytest.raises(InfeasibleToleranceError) as caught:
        classifier("linear", np.log(2) * 0.999, np.inf).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(np.log(2), rel=1e-6)


@every_kind
def test_identical_rows_with_distant_targets_conflict(kind):
    X, y = np.array([[0.0], [1], [2], [-0.0]]), np.array([0, 1, 1, 4])
    with pytest.raises(InfeasibleToleranceError) as caught:
        regressor(kind, 1.0, np.inf).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(2)
    assert_array_equal(caught.value.rows, [0, 3])
    with pytest.raises(InfeasibleToleranceError) as caught:
        classifier(kind, 0.5, np.inf).fit(X, y > 0)
    assert caught.value.smallest_tolerance == pytest.approx(np.log(2))


def test_a_fit_that_stops_short_warns_and_says_so():
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        model = regressor(max_iter=2).fit(X, y)
    assert model.certificate_.status == "not_converged"
    assert model.n_iter_ == 2


def test_the_certificate_counts_what_the_attributes_hold():
    X, y = load_iris(return_X_y=True)
    model = classifier("linear", -np.log(0.8), 3.0).fit(X, y)
    certificate = model.certificate_
    assert certificate.n_violated == np.count_nonzero(model.violation_) > 0
    assert certificate.n_saturated == np.count_nonzero(model.dual_coef_ == 3)
    assert certificate.max_violation == model.violation_.max()
    assert str(certificate).startswith(
        "Not every row meets its tolerance, a probability of at least 0.8 on the true class."
    )
    assert model.history_["objective"][-1] == pytest.approx(certificate.primal)


@every_kind
def test_only_verbose_prints(kind, capsys):
    regressor(kind).fit(X, y)
    assert capsys.readouterr() == ("", "")
    regressor(kind, verbose=1).fit(X, y)
    assert "100%" in capsys.readouterr().err


def test_setting_parameters_leaves_the_fitted_model_alone():
    model = regressor("linear", Relative(0.1), model=Kernel(Matern())).fit(X, y)
    before = model.violation(X, y)
    model.set_params(tolerance__fraction=5.0, model__kernel__length_scale=9.0, side="over")
    assert_array_equal(model.violation(X, y), before)


def test_an_unfitted_estimator_says_so():
    for use in (lambda m: m.coef_, lambda m: m.classes_, lambda m: m.violation(X, y)):
        with pytest.raises(NotFittedError):
            use(classifier())


def test_scikit_learn_callbacks_can_score_a_fit():
    callback = pytest.importorskip("sklearn.callback")
    monitor = callback.ScoringMonitor(scoring="r2")
    model = regressor().set_callbacks(monitor).fit(X, y)
    scores = [row["r2"] for row in monitor.get_logs().data if "r2" in row]
    assert len(set(scores)) > 2
    assert pytest.approx(model.score(X, y)) in scores
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
