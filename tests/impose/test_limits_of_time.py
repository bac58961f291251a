"""Fits under requirements take few rounds and few steps, or are refused at once."""

import numpy as np
import pytest

from skeverywhere import Bounded, Convex, Increasing, Polynomial
from skeverywhere import PointwiseConstrainedRegressor as Regressor


@pytest.mark.parametrize(
    ("degree", "n_columns", "constraints", "message"),
    [
        (9000, 1, None, "at most 500.*Spline"),
        (100, 2, None, "more than 2,500 terms.*Lower the degree"),
        (101, 1, {"up": Increasing(0)}, "up to degree 100.*Lower the degree"),
        (2, 65, {"+": Bounded(0)}, "2,000 terms.*fewer columns"),
    ],
)
def test_a_polynomial_too_large_to_fit_or_prove_is_refused(degree, n_columns, constraints, message):
    X = np.random.default_rng(0).random((50, n_columns))
    with pytest.raises(ValueError, match=message):
        Regressor(model=Polynomial(degree), constraints=constraints).fit(X, X[:, 0])


@pytest.mark.parametrize("shape", [Increasing, Convex])
def test_a_quadratic_with_terms_that_the_rows_leave_free_meets_ten_requirements(shape):
    rng = np.random.default_rng(0)
    X = rng.random((400, 9))
    X[:, :3] = X[:, :3].round()  # On the rows, the square of each of these is a line.
    y = np.sin(3 * X).sum(axis=1) + X[:, 0] * X[:, 4] + rng.normal(0, 0.3, 400)
    constraints = {str(j): shape(j) for j in range(9)} | {"range": Bounded(y.min(), y.max())}
    model = Regressor(model=Polynomial(2), constraints=constraints).fit(X, y)
    assert model.certificate_.status == "optimal"
    assert {verdict.status for verdict in model.certificate_.verdicts.values()} == {"proved"}
    assert model.n_iter_ < 300
