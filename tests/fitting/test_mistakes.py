"""Requests that cannot do what they seem to. Every other warning is an error here."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import skeverywhere as sk
from skeverywhere import Invariance, Monotonic, Shift, Swap
from skeverywhere import PointwiseConstrainedRegressor as Regressor

rng = np.random.default_rng(0)
X = np.column_stack([rng.uniform(20, 80, 40), rng.integers(2, size=40)])
y = X @ [0.1, 1] + rng.normal(size=40)
PEOPLE = {"sex": ["Male", "Female"] * 20, "role": ["a", "a", "b", "b"] * 10}
ROLES = {"role": {"a": "b", "b": "a"}}


def swapping(mapping, **parameters):
    return Regressor(None, constraints={"c": Invariance(Swap(mapping), 0.1)}, **parameters)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    "pairs",
    [{"male": "female", "female": "male"}, {"Male": "Female", "female ": "Male"}, {0: 1, 1: 0}],
    ids=["case", "one value", "type"],
)
def test_a_swap_that_misses_in_one_column(frame, pairs):
    model = swapping({"sex": pairs} | ROLES, preprocessor=OneHotEncoder())
    with pytest.warns(UserWarning, match="column 'sex', but that column holds 'Male', 'Female'"):
        model.fit(frame(PEOPLE), y)


def test_a_swap_may_name_a_category_that_the_rows_lack():
    pairs = {"Male": "Female", "Other": "Female"}
    model = swapping({"sex": pairs}, preprocessor=OneHotEncoder()).fit(pd.DataFrame(PEOPLE), y)
    assert model.certificate_.feasible


@pytest.mark.parametrize("container", [np.float32, sparse.csr_array, np.ndarray.tolist])
def test_a_swap_of_numbers(container):
    rows = container(X / 10)
    swapping({1: {0: 0.1, 0.1: 0}}).fit(rows, y)
    with pytest.warns(UserWarning, match="in column 0"):
        swapping({1: {0: 0.1, 0.1: 0}, 0: {1: 2}}).fit(rows, y)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler()], ids=str)
def test_a_shift_in_raw_units_behind_a_scaler(scaler):
    def model(by):
        return Regressor(None, constraints={"c": Monotonic(Shift(0, by))})

    with pytest.warns(UserWarning, match="adds 10 to column 0, which runs only from"):
        make_pipeline(scaler, model(10)).fit(X, y)
    make_pipeline(scaler, model(1)).fit(X, y)
    model(10).set_params(preprocessor=scaler).fit(X, y)


def test_a_column_of_zeros_and_ones_takes_any_shift():
    model = Regressor(None, constraints={"c": Monotonic(Shift(1, 2))}).fit(X, y)
    assert model.certificate_.feasible


@pytest.mark.parametrize("tolerance", [None, np.inf])
def test_a_search_over_gamma_without_a_bound(tolerance):
    with pytest.warns(UserWarning, match="gamma changes nothing"):
        sk.PointwiseConstrainedRegressorCV(tolerance, gammas=[0, 1], cv=2).fit(X, y)
    with pytest.warns(UserWarning, match="gamma changes nothing"):
        sk.gamma_path(Regressor(tolerance), X, y, [0, 1])
    with pytest.warns(UserWarning, match="gamma changes nothing"):
        GridSearchCV(Regressor(tolerance), {"gamma": [0, 1]}, cv=2).fit(X, y)


def test_searches_that_give_gamma_a_bound_or_do_not_vary_it_are_quiet():
    search = GridSearchCV(Regressor(None), {"tolerance": [None, 1.0], "gamma": [0, 1]}, cv=2)
    assert np.isfinite(search.fit(X, y).cv_results_["mean_test_score"]).all()
    single = sk.PointwiseConstrainedRegressorCV(None, gammas=[2], cv=2).fit(X, y)
    assert single.best_estimator_.gamma == 2


@pytest.mark.parametrize("kernel", [RBF() + WhiteKernel(), 2 * (WhiteKernel() + RBF())], ids=str)
def test_a_white_kernel(kernel):
    with pytest.warns(UserWarning, match="WhiteKernel.*alpha"):
        Regressor(model=sk.Kernel(kernel)).fit(X, y)


def test_the_alpha_that_replaces_a_white_kernel():
    gram = RBF(10)(X)
    expected = gram @ np.linalg.solve(gram + 0.5 * np.eye(40), y)
    model = Regressor(None, model=sk.Kernel(RBF(10)), alpha=2 * 0.5 / 40, fit_intercept=False)
    np.testing.assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-4)


def test_overflow_in_a_prediction():
    model = Regressor().fit(X, 10 * y)
    with pytest.warns(RuntimeWarning, match="1 of 2 rows.*overflow"):
        model.predict([[1, 1], [1e308, 1e308]])
