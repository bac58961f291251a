"""The polynomial model, against least squares on scikit-learn's monomials."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

from skeverywhere import PointwiseConstrainedRegressor
from skeverywhere._models.polynomial import Polynomial
from skeverywhere._table.domain import Axis, Domain


def fit(X, y, degree=3, **parameters):
    return PointwiseConstrainedRegressor(None, model=Polynomial(degree), **parameters).fit(X, y)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("n_columns", "degree"), [(1, 1), (2, 6), (5, 3)])
def test_it_is_least_squares_on_the_monomials(n_columns, degree, fit_intercept):
    rng = np.random.default_rng(0)
    X, new = rng.uniform(-1, 2, (2, 3000, n_columns))
    y = np.sin(X.sum(axis=1)) + rng.normal(size=len(X))
    monomials = PolynomialFeatures(degree, include_bias=fit_intercept).fit(X)
    coef = np.linalg.lstsq(monomials.transform(X), y)[0]
    model = fit(X, y, degree, fit_intercept=fit_intercept)
    assert model.model_.coef.shape[1] == monomials.n_output_features_ - fit_intercept
    assert_allclose(model.predict(new), monomials.transform(new) @ coef, atol=1e-7)


def test_a_high_degree_and_a_large_offset_cost_no_accuracy():
    X = 1e9 + np.linspace(0, 4, 400)[:, None]
    y = np.sin(2 * (X[:, 0] - 1e9))
    assert_allclose(fit(X, y, degree=20).predict(X), y, atol=1e-9)


def test_a_column_gets_no_more_powers_than_its_values_tell_apart():
    axes = (Axis(0, 0.0, 1.0), Axis(1, 2.0, 2.0), Axis(2, 0.0, 5.0, (0.0, 1.0, 5.0)))
    problem = SimpleNamespace(domain=Domain(axes), views=[range(10)], intercept=True)
    assert Polynomial(4)._fit_features(problem, 0).exponents.max(axis=0).tolist() == [4, 0, 2]


def test_constant_columns_alone_give_the_mean():
    assert_allclose(fit(np.ones((4, 2)), np.arange(4.0)).predict([[7, 8]]), 1.5)


def test_features_are_equal_on_equal_domains():
    X = np.arange(10.0)[:, None]
    features = fit(X, X[:, 0]).model_.features
    assert pickle.loads(pickle.dumps(features)) == features
    assert fit(X + 1, X[:, 0]).model_.features != features
    assert fit(X, X[:, 0], degree=2).model_.features != features


@pytest.mark.parametrize(
    ("X", "degree", "message"),
    [
        (pd.DataFrame({"a": ["x", "y", "x"]}), 2, "'a' has categories.*OneHotEncoder"),
        ([[0.0], [np.nan], [1.0]], 2, "NaN.*SimpleImputer"),
        ([[0.0], [np.inf], [1.0]], 2, "infinite"),
        (np.tile([[0.0], [1.0], [2.0]], 200), 50, "too many"),
        ([[0.0], [1.0], [2.0]], 10**12, "too many"),
        ([[0.0], [1.0], [2.0]], 0, "degree must be an integer"),
    ],
)
def test_what_it_cannot_fit_is_refused(X, degree, message):
    with pytest.raises(ValueError, match=message):
        fit(X, np.arange(3.0), degree)


def test_predict_refuses_a_missing_value():
    model = fit([[0.0], [1.0], [2.0]], np.arange(3.0), degree=1)
    with pytest.raises(ValueError, match=r"NaN.*SimpleImputer"):
        model.predict([[np.nan]])


@pytest.mark.parametrize("offset", [1, 1e3, 1e6])
def test_without_an_intercept_it_is_least_squares_far_from_the_origin_too(offset):
    u = np.linspace(0, 1, 50)
    x, y = offset + u, np.sqrt(1 + u)
    basis = x[:, None] * np.vander(u, 3)
    model = fit(x[:, None], y, 3, fit_intercept=False)
    assert_allclose(model.predict(x[:, None]), basis @ np.linalg.lstsq(basis, y)[0], atol=1e-9)
    assert abs(model.predict([[0.0]])) < 1e-12 * offset**3


def test_a_constant_column_stands_in_for_the_intercept():
    X = np.c_[np.linspace(1, 2, 20), np.ones(20)]
    assert_allclose(fit(X, 5 - X[:, 0] ** 2, 2, fit_intercept=False).predict(X), 5 - X[:, 0] ** 2)
