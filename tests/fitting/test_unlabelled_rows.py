"""`Invariance` and `Monotonic` on rows of their own."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures

import skeverywhere as sk
from skeverywhere import Invariance, Monotonic, Shift
from skeverywhere import PointwiseConstrainedRegressor as Regressor

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.uniform(-1, 1, (60, 2)), columns=["a", "b"])
y = (X["a"] * (1 + X["b"]) + 0.1 * rng.normal(size=60)).to_numpy()
OTHERS = pd.DataFrame(rng.uniform(-3, 3, (25, 2)), columns=["a", "b"])
STEP, FEATURES = Shift("a", 0.5), PolynomialFeatures(2, include_bias=False)


def regressor(constraint, **parameters):
    parameters = {"preprocessor": FEATURES, "alpha": 0, "tol": 1e-10} | parameters
    return Regressor(None, constraints={"c": constraint}, **parameters)


@pytest.mark.parametrize("gamma", [0.5, np.inf])
@pytest.mark.parametrize("kind", [Invariance, Monotonic])
def test_against_cvxpy(kind, gamma):
    weight, features = np.arange(60) % 3, clone(FEATURES).fit(X).transform
    w, b = cp.Variable(5), cp.Variable()
    change = (features(STEP(OTHERS)) - features(OTHERS)) @ w
    spread = np.sqrt(np.cov(y, fweights=weight, ddof=0))  # It puts a fall in the loss's units.
    excess = cp.square(change) - 0.3**2 if kind is Invariance else -spread * change
    loss = weight @ cp.square(features(X) @ w + b - y) / weight.sum()
    if gamma == np.inf:
        problem = cp.Problem(cp.Minimize(loss), [excess <= 0])
    else:
        problem = cp.Problem(cp.Minimize(loss + gamma * cp.mean(cp.pos(excess))))
    problem.solve(cp.CLARABEL)

    tolerance = {"tolerance": 0.3} if kind is Invariance else {}
    model = regressor(kind(STEP, gamma=gamma, X=OTHERS, **tolerance)).fit(X, y, weight)
    assert model.certificate_.status == "optimal"
    assert model.certificate_.primal == pytest.approx(problem.value, rel=1e-5)
    assert_allclose(model.coef_, w.value, atol=1e-3)
    fitted = model.constraints_["c"]
    assert fitted.dual_coef_.shape == (25,) and fitted.dual_coef_.any()
    assert_allclose(fitted.violation_, model.violation(OTHERS, constraint="c"), atol=1e-12)
    report = sk.inspection.row_report(model, OTHERS, constraint="c")
    assert_allclose(report["multiplier"], fitted.dual_coef_)


def test_a_network_obeys_where_it_has_no_labels():
    def falls(rows):
        constraints = {"c": Monotonic([STEP, Shift("a", 1)], X=rows)}
        model = Regressor(
            None, model=sk.MLP((16,)), constraints=constraints, max_iter=300, random_state=0
        ).fit(X, y)
        return np.count_nonzero(model.violation(OTHERS, constraint="c"))

    assert falls(None) > falls(OTHERS) == 0


def test_a_conflict_names_the_unlabelled_rows():
    model = regressor(Monotonic(STEP, X=OTHERS)).set_params(tolerance=0.3, gamma=np.inf)
    with pytest.raises(sk.InfeasibleToleranceError) as caught:
        model.fit(X, y, np.arange(60) > 4)
    rows = caught.value.constraints["c"]
    model.set_params(constraints__c__X=OTHERS.iloc[rows])
    with pytest.raises(sk.InfeasibleToleranceError):
        model.fit(X, y, np.arange(60) > 4)


def test_a_tolerance_may_read_the_rows_but_no_targets():
    model = regressor(Invariance(STEP, lambda X, y: 0.1 + X["b"].abs() / 10, X=OTHERS)).fit(X, y)
    change = np.abs(model.predict(STEP(OTHERS)) - model.predict(OTHERS))
    assert -1e-5 < (change - 0.1 - OTHERS["b"].abs() / 10).max() <= 0
    with pytest.raises(ValueError, match="reads targets"):
        model.set_params(constraints__c__tolerance=sk.Relative(0.1)).fit(X, y)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (OTHERS.to_numpy(), "must match"),
        (OTHERS[["b", "a"]], "must match"),
        (OTHERS[:0], "0 sample"),
        (OTHERS * np.nan, "NaN"),
    ],
    ids=["array", "reordered", "empty", "missing"],
)
def test_bad_rows_are_blamed_on_the_constraint(rows, words):
    with pytest.raises(ValueError, match=f"(?s)In constraint 'c'.*{words}"):
        regressor(Monotonic(STEP, X=rows), preprocessor=None).fit(X, y)


def test_clones_share_the_rows_and_nothing_else():
    constraint = Invariance(STEP, 0.3, X=OTHERS)
    copy = clone(constraint).set_params(transform__by=2)
    assert copy.X is OTHERS and constraint.transform.by == 0.5


def test_a_constraint_pickled_without_the_parameter_loads():
    old = Monotonic(STEP)
    del old.X
    assert pickle.loads(pickle.dumps(old)).get_params()["X"] is None


def test_a_wrapped_estimator_points_to_boosting():
    with pytest.raises(ValueError, match="model='boosting'"):
        Regressor(model=Ridge(), constraints={"c": Monotonic(STEP, X=OTHERS)}).fit(X, y)


def test_the_training_rows_as_own_rows_change_nothing():
    own, plain = (regressor(Invariance(STEP, 0.3, 1, X=rows)).fit(X, y) for rows in (X, None))
    assert_allclose(own.coef_, plain.coef_, atol=1e-6)
    assert_array_equal(*(m.constraints_["c"].violation_ > 1e-4 for m in (own, plain)))
