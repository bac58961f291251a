"""`preprocessor=` is fitted as a Pipeline's step is, and what is promised holds for `predict`."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor

N = 200
rng = np.random.default_rng(0)
# The column "id" is noise, with so many values that an encoding of it gives the targets away.
X = pd.DataFrame({"id": rng.integers(0, 120, N).astype(str), "x": rng.normal(size=N)})
y = X["x"].to_numpy() + rng.normal(size=N)
REMARK = "fit_transform differs"


def encoder(remainder="passthrough", **options):
    return make_column_transformer(
        (TargetEncoder(**options), ["id"]), remainder=remainder, sparse_threshold=0
    )


TAKES_SPLITTERS = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 9)
ENCODER = encoder(cv=KFold(5)) if TAKES_SPLITTERS else encoder(shuffle=False)
FITTED = clone(ENCODER)
LEARNED, SHOWN = FITTED.fit_transform(X, y), FITTED.transform(X)


@pytest.mark.parametrize(
    "parameters",
    [
        {"gamma": 0},
        {"tolerance": "auto"},
        {"tolerance": 1.0, "side": "over"},
        {"model": sk.Kernel(), "alpha": 0.1},
        {"model": DecisionTreeRegressor(max_depth=2), "max_iter": 3},
        {"model": "mlp", "max_iter": 3},
    ],
    ids=["ordinary", "auto", "one side", "kernel", "tree", "mlp"],
)
def test_a_target_encoder_gives_the_pipelines_model(parameters):
    model = Regressor(random_state=0, **parameters)
    outside = make_pipeline(ENCODER, clone(model)).fit(X, y)
    inside = model.set_params(preprocessor=ENCODER).fit(X, y)
    assert_allclose(inside.predict(X), outside.predict(X), atol=1e-6)
    assert_allclose(inside.violation_, inside.violation(X, y), atol=1e-6)
    assert REMARK in str(pickle.loads(pickle.dumps(inside)).certificate_)


def test_a_classifier_matches_scikit_learn():
    labels = np.array(["a", "b", "c"])[np.digitize(y, [-0.5, 0.5])]
    theirs = make_pipeline(ENCODER, LogisticRegression(C=1 / (0.01 * N), tol=1e-10))
    ours = Classifier(None, alpha=0.01, preprocessor=ENCODER, tol=1e-12)
    expected = theirs.fit(X, labels).predict_proba(X)
    assert_allclose(ours.fit(X, labels).predict_proba(X), expected, atol=1e-5)


def test_a_hard_bound_holds_for_predict_while_the_loss_is_cross_fitted():
    w, b = cp.Variable(2), cp.Variable()
    objective = cp.sum_squares(LEARNED @ w + b - y) / N
    cp.Problem(cp.Minimize(objective), [cp.abs(SHOWN @ w + b - y) <= 2.9]).solve(cp.CLARABEL)
    model = Regressor(2.9, np.inf, alpha=0, preprocessor=ENCODER).fit(X, y)
    assert model.certificate_.status == "optimal"
    assert 2.9 - 1e-5 < np.abs(model.predict(X) - y).max() <= 2.9
    assert_allclose(model.coef_, w.value, atol=1e-4)


def test_the_smallest_tolerance_is_that_of_predict():
    smallest = sk.smallest_tolerance(Regressor(preprocessor=ENCODER), X, y)
    assert smallest == pytest.approx(sk.smallest_tolerance(Regressor(), SHOWN, y))


def test_twins_are_found_among_the_rows_of_predict():
    model = Regressor(0.1, np.inf, model=DecisionTreeRegressor(), preprocessor=ENCODER)
    with pytest.raises(sk.InfeasibleToleranceError, match="identical inputs") as caught:
        model.fit(pd.concat([X, X[:1]]), np.r_[y, y[0] + 1])
    assert_array_equal(caught.value.rows, [0, N])


@pytest.mark.parametrize("weight", [None, np.arange(N) % 3], ids=["plain", "weighted"])
def test_a_constraint_compares_rows_that_are_encoded_alike(weight):
    step = sk.Invariance(sk.Shift("x", 1), 0.25)
    model = Regressor(2.0, preprocessor=ENCODER, constraints={"step": step}).fit(X, y, weight)
    assert model.certificate_.status == "optimal"
    assert model.coef_[1] == pytest.approx(0.25, abs=1e-5)
    assert abs(model.coef_[0]) > 0.01  # Unlike encodings would force it to zero, or use up room.
    assert_allclose(model.violation_, model.violation(X, y), atol=1e-12)


def test_a_requirement_on_the_domain():
    model = Regressor(preprocessor=ENCODER, constraints={"c": sk.Slope("x", upper=0.5)})
    assert model.fit(X, y).coef_[1] == pytest.approx(0.5, abs=0.01)
    flat = {"up": sk.Increasing("x"), "down": sk.Decreasing("x")}
    with pytest.raises(ValueError, match="Drop that column"):
        model.set_params(constraints=flat).fit(X, y)


def test_a_path_from_soft_to_hard_matches_single_fits():
    model, gammas = Regressor(2.9, preprocessor=ENCODER), [0, 5, np.inf]
    fits = [clone(model).set_params(gamma=gamma).fit(X, y) for gamma in gammas]
    path = sk.gamma_path(model, X, y, gammas)
    assert_allclose(path.worst_error, [np.abs(f.predict(X) - y).max() for f in fits], atol=1e-3)
    assert_array_equal(path.feasible, [fit.certificate_.feasible for fit in fits])


def test_the_cv_estimator_scores_as_a_grid_search_of_the_pipeline():
    ours = sk.PointwiseConstrainedRegressorCV(1.0, gammas=[0, 5], cv=2, preprocessor=ENCODER)
    grid = {"pointwiseconstrainedregressor__gamma": [0, 5]}
    pipeline = make_pipeline(ENCODER, Regressor(1.0))
    theirs = GridSearchCV(pipeline, grid, cv=2, scoring=sk.metrics.tail_scorer())
    scores = (search.fit(X, y).cv_results_["mean_test_score"] for search in (ours, theirs))
    assert_allclose(*scores, rtol=1e-3)


def test_the_rows_of_a_reference_stay_out_of_the_training_rows():
    old = make_pipeline(ENCODER, Ridge()).fit(X[20:], y[20:])
    model = Regressor(1.0, objective=sk.StayClose(old, X[20:]), preprocessor=ENCODER)
    assert_allclose(model.fit(X[:20], y[:20]).violation_, model.violation(X[:20], y[:20]))


def test_the_row_report_takes_the_training_rows():
    model = Regressor(1.0, preprocessor=ENCODER).fit(X, y)
    assert_allclose(sk.inspection.row_report(model, X, y)["multiplier"], model.dual_coef_)


def test_random_state_fixes_the_folds_and_spares_the_global_generator():
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    first, again, other = (
        Regressor(preprocessor=encoder(), random_state=seed).fit(X, y).coef_ for seed in (0, 0, 1)
    )
    assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.skipif(not TAKES_SPLITTERS, reason="only an encoder with splitters breaks routing")
def test_weights_that_cannot_be_routed_are_not_dropped_in_silence():
    model = Regressor(preprocessor=encoder(StandardScaler()))
    with pytest.warns(UserWarning, match="fitted without sample_weight"):
        model.fit(X, y, sample_weight=1 + np.arange(N) % 3)


class Squares(BaseEstimator):
    """A step with no fit_transform, which a Pipeline allows."""

    def fit(self, X, y):
        return self

    def transform(self, X):
        return X[["x"]] ** 2


@pytest.mark.parametrize(
    "step",
    [OneHotEncoder(), make_pipeline(OneHotEncoder(sparse_output=False), PCA(3)), Squares()],
    ids=["sparse", "rounding", "no fit_transform"],
)
def test_other_steps_have_one_encoding(step):
    assert REMARK not in str(Regressor(preprocessor=step, alpha=0.1).fit(X, y).certificate_)


@pytest.mark.filterwarnings("ignore:The preprocessor is fitted without sample_weight")
def test_weights_do_not_break_a_target_encoder_beside_a_step_that_takes_them():
    steps = encoder(remainder=StandardScaler())
    model = sk.PointwiseConstrainedRegressor(preprocessor=steps, random_state=0)
    assert model.fit(X, y, sample_weight=1 + np.arange(N) % 2).score(X, y) > 0.4
