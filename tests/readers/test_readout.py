"""A readout gives what the preprocessor gives, or names the step that it cannot read."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_selection import (
    RFE,
    SelectFromModel,
    SelectKBest,
    VarianceThreshold,
    f_regression,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

from skeverywhere import Box, Increasing, Indifferent, repair, verify
from skeverywhere._readers.preprocessor import read
from skeverywhere._table.domain import Axis, Domain

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": rng.uniform(18, 90, 50),
        "pay": np.where(rng.random(50) < 0.2, np.nan, rng.uniform(0, 1e5, 50)),
        "town": rng.choice(list("abcdef"), 50),
        "noise": rng.normal(size=50),
    }
)
DOMAIN = Domain.of(FRAME)


def to_frame(points):
    frame = pd.DataFrame(points, columns=FRAME.columns)
    return frame.assign(town=np.array(DOMAIN.axes[2].labels)[points[:, 2].astype(int)])


def evaluate(readout, domain, points):
    total = np.tile(readout.base, (len(points), 1))
    for j, (axis, column) in enumerate(zip(domain.axes, points.T, strict=True)):
        own = readout.inputs(j)
        for row, x in zip(total, column, strict=True):
            if np.isnan(x):
                row[own] += readout.missing[j][0]
            elif axis.levels is None:
                row[own] += readout.slopes[own] * (x - axis.low)
            else:
                row[own] += readout.tables[j][axis.levels.index(x)]
    return total


@pytest.mark.parametrize("container", ["default", "pandas", "sparse"])
@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler])
def test_it_matches_nested_steps(scaler, container):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), "passthrough", scaler(copy=False))
    columns = ColumnTransformer(
        [
            ("numbers", numbers, ["pay"]),
            ("hot", OneHotEncoder(sparse_output=container == "sparse"), ["town"]),
            ("rank", OrdinalEncoder(), [2]),
            ("unused", PCA(), []),
            ("gone", "drop", ["noise"]),
        ],
        remainder="passthrough",
        sparse_threshold=float(container == "sparse"),
        transformer_weights={"numbers": -3.0},
    ).set_output(transform="pandas" if container == "pandas" else "default")
    expected = columns.fit_transform(FRAME)
    readout = read([FrozenEstimator(columns), FunctionTransformer()], DOMAIN, to_frame)
    expected = expected.toarray() if sparse.issparse(expected) else expected
    assert_allclose(evaluate(readout, DOMAIN, DOMAIN.points(FRAME)), expected, atol=1e-12)
    assert 3 not in readout.sources
    assert 0 < readout.error < 1e-13


def test_with_no_steps_it_is_the_identity():
    readout = read([], DOMAIN, to_frame, DOMAIN)
    assert readout.error == 0
    assert_array_equal(readout.slopes, [1, 1, 0, 1])
    assert_array_equal(readout.sources, range(4))
    assert_array_equal(readout.tables[2][:, 0], range(6))
    assert_array_equal(readout.missing[1], [[np.nan]])


@pytest.mark.parametrize("seed", range(10))
def test_the_error_covers_a_large_offset(seed):
    X = 1e9 + np.random.default_rng(seed).uniform(size=(20, 1))
    first, second = make_pipeline(MinMaxScaler(), StandardScaler()).fit(X)
    readout = read([first, second], Domain.of(X), np.array)
    slope = Fraction(first.scale_[0]) / Fraction(second.scale_[0])
    base = Fraction(X.min()) * Fraction(first.scale_[0]) + Fraction(first.min_[0])
    base = (base - Fraction(second.mean_[0])) / Fraction(second.scale_[0])
    assert abs(Fraction(readout.slopes[0]) / slope - 1) <= readout.error < 1e-5
    assert abs(Fraction(readout.base[0]) - base) <= readout.error * slope * np.ptp(X)


class Subclass(StandardScaler):
    """It might do anything."""


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (PCA(), "PCA"),
        (Subclass(), "Subclass"),
        (MinMaxScaler(clip=True), "clip=False"),
        (SimpleImputer(missing_values=1.0), "replaces the value 1.0"),
        (FunctionTransformer(abs), "FunctionTransformer"),
        (OneHotEncoder(handle_unknown="ignore"), "takes column 0 for categories"),
        (make_column_transformer((make_pipeline(StandardScaler(), PCA()), [1])), "PCA"),
    ],
)
def test_a_step_that_cannot_be_read_is_named(step, words):
    X = np.arange(8.0).reshape(4, 2)
    reason = read([step.fit(X)], Domain.of(X), np.array)
    assert words in reason
    assert reason.endswith("would allow a proof")


def test_lost_digits_and_unknown_categories_give_reasons():
    X, unit = np.array([[0.0], [1.0]]), Domain((Axis(0, 0.0, 1.0),))
    assert "to a point" in read([StandardScaler().fit(1e20 * (X + 1))], unit, np.array)
    assert "digits" in read([StandardScaler().fit(X)], unit, np.float32)
    levels = Domain((Axis(0, 0.0, 2.0, (0.0, 2.0)),))
    assert "unknown categories" in read([OneHotEncoder().fit(X)], levels, np.array)


@pytest.mark.parametrize("wrap", [lambda step: step, make_pipeline, FrozenEstimator])
def test_the_labels_of_a_dropped_id_are_not_tried(wrap):
    frame = pd.DataFrame({"id": [f"c{i}" for i in range(3000)], "town": list("abc") * 1000})
    # A column that one part drops may be read by another.
    step = make_column_transformer(("drop", ["id", "town"]), (OrdinalEncoder(), ["town"]))
    domain, sizes = Domain.of(frame), []

    def to_rows(points):
        sizes.append(len(points))
        return domain.rows(points)

    readout = read([wrap(step.fit(frame))], domain, to_rows)
    assert max(sizes) < 100
    assert_array_equal(readout.at(domain, domain.points(frame)), step.transform(frame))


@pytest.mark.parametrize(
    "selector",
    [
        SelectKBest(f_regression, k=3),
        VarianceThreshold(0.2),
        RFE(Ridge(), n_features_to_select=3),
        SelectFromModel(Ridge()),
    ],
)
def test_a_model_behind_a_selector_is_proved_and_repaired(selector):
    X = FRAME.drop(columns="pay")
    columns = make_column_transformer((OneHotEncoder(), ["town"]), remainder=StandardScaler())
    model = make_pipeline(columns, selector, Ridge()).fit(X, X.noise - X.age / 20)
    domain = Domain.of(X)
    readout = read([model[:-1]], domain, domain.rows)
    assert_allclose(readout.at(domain, domain.points(X)), model[:-1].transform(X), atol=1e-12)
    assert verify(model, Increasing("noise"), Box.from_rows(X)).status == "proved"
    fixed, older = repair(model, {"age": Increasing("age")}, X), X.assign(age=X.age + 1)
    assert (model.predict(older) < model.predict(X)).all()
    assert (fixed.predict(older) >= fixed.predict(X)).all()


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(OneHotEncoder(handle_unknown="ignore", sparse_output=False), Ridge()),
        HistGradientBoostingRegressor(max_iter=5, categorical_features=["shop"]),
    ],
)
def test_categories_that_no_float_holds_are_not_proved_to_have_no_effect(model):
    y = np.arange(100) % 2
    X = pd.DataFrame({"shop": 2**62 + 1 + 4096 * y})
    assert np.ptp(model.fit(X, y).predict(X)) > 0.1
    assert verify(model, Indifferent("shop", 0.1), Box.from_rows(X)).status != "proved"
    X = X.astype(str)
    assert verify(model.fit(X, y), Indifferent("shop", 0.1), Box.from_rows(X)).status == "refuted"
