import copy
import pickle

import numpy as np
import pytest
from scipy.optimize import linprog
from sklearn.datasets import load_diabetes, load_iris, make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor

from skeverywhere import (
    Huber,
    InfeasibleToleranceError,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Relative,
    RequiredCases,
    smallest_tolerance,
)

X, y = load_diabetes(return_X_y=True)
X, y = X[:150, :4], y[:150]


def chebyshev(X, y, scale=1.0):
    """Return the least t with |y − Xw − b| ≤ t·scale, and the rows with a multiplier."""
    A = np.column_stack([X, np.ones(len(X))])
    t = -np.broadcast_to(scale, len(X))[:, None]
    cost = np.r_[np.zeros(A.shape[1]), 1.0]
    result = linprog(cost, np.block([[A, t], [-A, t]]), np.r_[y, -y], bounds=(None, None))
    return result.fun, np.flatnonzero(result.ineqlin.marginals.reshape(2, -1).any(axis=0))


@pytest.mark.parametrize(
    ("loss", "unit"),
    [("squared_error", 1e-8), ("squared_error", 1e9), ("absolute_error", 1), (Huber(10.0), 1)],
)
def test_matches_the_chebyshev_program(loss, unit):
    expected, rows = chebyshev(X, y)
    smallest = smallest_tolerance(PointwiseConstrainedRegressor(loss=loss), X, unit * y)
    assert smallest == pytest.approx(unit * expected, rel=1e-6, abs=0)
    np.testing.assert_array_equal(smallest.rows, rows)


def test_is_the_boundary_that_fit_finds():
    model = PointwiseConstrainedRegressor(gamma=np.inf)
    smallest = smallest_tolerance(model, X, y)
    assert not hasattr(model, "model_")
    assert model.set_params(tolerance=1.0001 * smallest).fit(X, y).certificate_.feasible
    with pytest.raises(InfeasibleToleranceError) as caught:
        model.set_params(tolerance=0.9 * smallest).fit(X, y)
    assert smallest == pytest.approx(caught.value.smallest_tolerance, rel=1e-7)
    np.testing.assert_array_equal(smallest.rows, caught.value.rows)


def test_is_a_factor_where_tolerances_differ_by_row():
    smallest = smallest_tolerance(PointwiseConstrainedRegressor(Relative(0.1)), X, y)
    assert smallest == pytest.approx(chebyshev(X, y, 0.1 * y)[0], rel=1e-6)


def test_rows_of_weight_zero_are_left_out_but_counted():
    weight = np.random.default_rng(0).integers(3, size=len(y))
    kept = np.flatnonzero(weight)
    expected, rows = chebyshev(X[kept], y[kept])
    smallest = smallest_tolerance(PointwiseConstrainedRegressor(), X, y, weight)
    assert smallest == pytest.approx(expected, rel=1e-6)
    np.testing.assert_array_equal(smallest.rows, kept[rows])


def test_goes_through_a_search_and_a_pipeline():
    pipeline = make_pipeline(PolynomialFeatures(), PointwiseConstrainedRegressor())
    search = GridSearchCV(pipeline, {"polynomialfeatures__degree": [2]}, cv=2).fit(X, y)
    expected, _ = chebyshev(PolynomialFeatures().fit_transform(X), y)
    assert smallest_tolerance(search, X, y) == pytest.approx(expected, rel=1e-6)


def test_resolves_an_almost_perfect_fit():
    almost = X[:, 0] + 1e-9 * y
    smallest = smallest_tolerance(PointwiseConstrainedRegressor(), X, almost)
    assert smallest == pytest.approx(1e-9 * chebyshev(X, y)[0], rel=1e-4)


def test_overlapping_classes_need_log_two():
    X, y = make_classification(100, 4, flip_y=0.3, random_state=0)
    smallest = smallest_tolerance(PointwiseConstrainedClassifier(), X, y)
    assert smallest == pytest.approx(np.log(2), rel=1e-6)
    assert set(y[smallest.rows]) == {0, 1}
    # A constant model must give the classes probabilities p and p², which sum to 1.
    factor = smallest_tolerance(PointwiseConstrainedClassifier({0: 1, 1: 2}), X, y)
    assert factor == pytest.approx(-np.log((np.sqrt(5) - 1) / 2), rel=1e-6)


@pytest.mark.parametrize(
    ("model", "X", "y"),
    [
        (PointwiseConstrainedRegressor(), X, X[:, 0]),
        (PointwiseConstrainedRegressor(side="over"), X, y),
        (PointwiseConstrainedClassifier(), load_iris().data[:100], load_iris().target[:100]),
    ],
    ids=["perfect fit", "one side", "separable"],
)
def test_is_zero_where_any_tolerance_can_be_met(model, X, y):
    smallest = smallest_tolerance(model, X, y)
    assert smallest == 0
    assert smallest.rows.shape == (0,)


def test_is_infinite_where_other_constraints_conflict():
    cases = RequiredCases(X[[0, 0]], [0.0, 10.0], 1.0)
    smallest = smallest_tolerance(PointwiseConstrainedRegressor(constraints={"c": cases}), X, y)
    assert smallest == np.inf
    np.testing.assert_array_equal(smallest.constraints["c"], [0, 1])


def test_survives_pickle_and_copy():
    smallest = smallest_tolerance(PointwiseConstrainedRegressor(), [[0], [1], [2]], [0, 1, 0])
    for twin in (pickle.loads(pickle.dumps(smallest)), copy.deepcopy(smallest)):
        assert isinstance(twin, float)
        assert twin == smallest
        assert twin.rows.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "parameters",
    [{"model": "mlp"}, {"model": DecisionTreeRegressor()}, {"loss": lambda z, y: (z - y) ** 4}],
)
def test_refuses_what_it_cannot_prove(parameters):
    with pytest.raises(ValueError, match="use tolerance_path"):
        smallest_tolerance(PointwiseConstrainedRegressor(**parameters), X, y)
