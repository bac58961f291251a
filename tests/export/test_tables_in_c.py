"""Exported C for trees, categories and missing values."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import skeverywhere as sk
from skeverywhere import export_c
from tests.export.test_export import program_of
from tests.mixed_models import JOB, ONE_OUTPUT, ROWS, TREES, X, fitted, quietly, regressor, y

LIKE_OTHERS = ["target encoder", "held linear", "held trees", "encoded trees"]


@pytest.fixture(autouse=True)
def few_points(monkeypatch):
    monkeypatch.setattr("skeverywhere.export.rounding.MOST_POINTS", 2000)


def coded(source, rows):
    """Number the labels as the comment says."""
    numbers = rows.copy()
    for j, name in enumerate(rows):
        line = re.search(rf"^ \*   x\[{j}\].*", source, re.MULTILINE)[0]
        codes = {json.loads(text): int(k) for k, text in re.findall(r'(\d+) for ("[^"]*")', line)}
        if not pd.api.types.is_numeric_dtype(rows[name]):
            numbers[name] = [np.nan if pd.isna(v) else codes.get(v, -1) for v in rows[name]]
    return numbers.to_numpy(float)


@pytest.mark.parametrize("name", [name for name in ONE_OUTPUT if name not in LIKE_OTHERS])
def test_the_function_is_the_model_on_any_rows(name, compiled):
    model = fitted(name)
    is_classifier = hasattr(model, "classes_")
    expected = quietly(model.predict_proba if is_classifier else model.predict, ROWS)
    expected = expected[:, 1] if is_classifier else expected
    for dtype, digits in ("float64", 1e-11), ("float32", 2e-4):
        rows = coded(source := export_c(model, dtype=dtype), ROWS)
        assert_allclose(values := compiled(source, rows), expected, digits, digits)
        assert source.isascii() and "alloc" not in source
    # Only the exponential may differ from the steps with which the rounding is measured.
    assert_allclose(values, program_of(model, dtype)(rows), 1e-6 * ("exp" in source[1000:]))


@pytest.mark.parametrize(("name", "slack"), [("trees", 0), ("spline", 1e-6)])
def test_a_bound_and_a_direction_hold(name, slack, compiled):
    source, grid = export_c(fitted(name)), np.r_[-1e30, np.linspace(-1, 9, 300), 1e30]
    lines = np.repeat(coded(source, ROWS)[:, None], len(grid), axis=1)
    lines[:, :, 0] = grid
    values = compiled(source, np.vstack(lines)).astype(float).reshape(len(ROWS), -1)
    low, high = (0.3, 3.1) if name == "trees" else (0.05, 0.9)
    assert low <= values.min() < low + 1e-3 and high - 1e-3 < values.max() <= high
    assert np.diff(values).min() >= -slack


@pytest.mark.parametrize("weight", [None, 1, -3])
def test_trees_split_exactly_beside_their_thresholds(weight, compiled):
    x = np.random.default_rng(0).normal(7, 1, (200, 1))
    scaler = make_column_transformer((StandardScaler(), [0]))
    scaler.set_params(transformer_weights={"standardscaler": weight})
    model = regressor(sk.Boosting(5, min_child_samples=3), preprocessor=weight and scaler)
    model.fit(x, np.sin(9 * x[:, 0]))
    middles = (np.sort(x, axis=0)[1:] + np.sort(x, axis=0)[:-1]) / 2
    for dtype in np.float32, np.float64:
        near = middles.astype(dtype)
        rows = np.vstack([near + k * np.spacing(near) for k in range(-3, 4)]).astype(float)
        assert_allclose(
            compiled(export_c(model, dtype=dtype), rows), model.predict(rows), atol=1e-6
        )


def test_a_decimal_midway_between_two_goes_the_same_way_in_single_precision(compiled):
    x = np.repeat(np.arange(1, 60, 2) / 10, 5)[:, None]
    model = regressor(sk.Boosting(5, min_child_samples=3)).fit(x, x[:, 0] ** 2)
    between = np.arange(2, 60, 2)[:, None] / 10
    assert_allclose(compiled(export_c(model), between), model.predict(between), rtol=1e-6)


def test_trees_that_single_precision_cannot_tell_apart_are_warned_of():
    x = 2.0**40 + np.arange(200.0)[:, None]
    with pytest.warns(UserWarning, match="float32.*float64"):
        export_c(regressor(TREES).fit(x, np.arange(200)))


def test_trees_without_a_split_compile(compiled):
    model = regressor(TREES).fit(np.ones((9, 1)), np.arange(9))
    assert_allclose(compiled(export_c(model), [[1], [np.nan]]), 4, rtol=1e-6)


def test_what_the_encoder_refuses_gives_nan(compiled):
    model = regressor(preprocessor=make_column_transformer((OneHotEncoder(), [JOB, "zone"])))
    source = export_c(model.fit(X, y))
    is_new = (ROWS[JOB] == "pilot") | (ROWS.zone == 7)
    assert_array_equal(np.isnan(compiled(source, coded(source, ROWS))), is_new)
