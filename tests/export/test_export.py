"""Exported C, compiled and compared with the estimator."""

import platform
import re
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    PolynomialFeatures,
    RobustScaler,
    StandardScaler,
)

import skeverywhere as sk
from skeverywhere import Box, Polynomial, Spline, export_c
from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere.export.program import Program

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "a": RNG.uniform(-1, 2, 200),
        "year": RNG.uniform(1990, 2020, 200),
        "gain": RNG.lognormal(0, 2, 200),
        "flag": RNG.random(200) < 0.5,
    }
)
y = np.sin(2 * X.a) * (X.year - 2000) / 10 + np.log1p(X.gain) * (1 + X.a * X.flag)
BOX = Box.from_rows(X)
FLAT = {"up": sk.Increasing("year"), "down": sk.Decreasing("year")}


def regressor(**parameters):
    return sk.PointwiseConstrainedRegressor(**{"tolerance": None} | parameters)


def stated(source):
    return float(re.search(r"estimator was (\S+),", source.replace("\n * ", " "))[1])


def program_of(model, dtype):
    columns = RawColumns.of(model)
    return Program.of(unwrap(model).result, columns, columns.domain(model), np.dtype(dtype))


def selection():
    return make_column_transformer((RobustScaler(), ["gain", "year"]), ("passthrough", ["a"]))


MODELS = {
    "linear": regressor(domain=BOX),
    "scaled": regressor(preprocessor=StandardScaler(), domain=BOX),
    "polynomial": regressor(model=Polynomial(4)),
    "no intercept": regressor(model=Polynomial(2), fit_intercept=False),
    "selected": regressor(model=Polynomial(3), preprocessor=selection()),
    "pipeline": make_pipeline(
        selection(), MinMaxScaler(), regressor(model=Spline(), preprocessor=MaxAbsScaler())
    ),
    "mirrored": regressor(
        model=Spline(),
        preprocessor=selection().set_params(transformer_weights={"robustscaler": -2}),
    ),
    "broken line": regressor(model=Spline(degree=1)),
    "pairs": regressor(model=Spline(6, 5, interactions=2)),
    "triple": regressor(model=Spline(4, 3, [("a", "gain", "flag")], smoothing=1e-4)),
    "held linear": regressor(constraints=FLAT, preprocessor=StandardScaler()),
    "held polynomial": regressor(constraints=FLAT, model=Polynomial(2)),
    "held spline": regressor(constraints=FLAT, model=Spline(4, interactions=[("a", "year")])),
    "search": sk.PointwiseConstrainedRegressorCV(1.0, [0, 1], cv=2, model=Polynomial(2)),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_compiled_function_is_the_model_within_the_stated_rounding(model, compiled):
    model.fit(X, y)
    rows = pd.concat([X, BOX.sample(20_000, random_state=1)])
    expected = model.predict(rows)
    for dtype, digits in (("float32", 1e-4), ("float64", 1e-12)):
        source = export_c(model, dtype=dtype)
        values = compiled(source, rows)
        assert stated(source) / 10 <= abs(values - expected).max() <= 2 * stated(source)
        assert stated(source) < digits * abs(expected).max()
        # The measurement is of this very code.
        program = program_of(model, dtype)
        np.testing.assert_array_equal(values, program(rows.to_numpy(float)))


UP, RANGE = {"up": sk.Increasing("gain")}, {"range": sk.Bounded(0.1, 2.3)}
BEYOND = {
    "clamped and clipped": regressor(model=Polynomial(2), constraints=UP | RANGE),
    "clamped in a pipeline": make_pipeline(
        StandardScaler(), regressor(model=Polynomial(2), constraints={"up": sk.Increasing(2)})
    ),
    "snapped": regressor(model=Spline(4), constraints=UP, domain=Box({"gain": {0, 1, 5, 60}})),
    "continued": regressor(model=Spline(5), constraints={"bend": sk.Concave("gain")}),
    "continued and scaled": regressor(
        model=Spline(5), constraints={"s": sk.Slope("a", 0.1, 2)}, preprocessor=StandardScaler()
    ),
}


@pytest.mark.parametrize("model", BEYOND.values(), ids=BEYOND)
def test_the_compiled_function_is_the_model_beyond_the_domain_too(model, compiled):
    numbers = X.astype(float)
    model.fit(numbers, y)
    rows = numbers + 5 * numbers.std().to_numpy() * np.random.default_rng(0).normal(size=X.shape)
    values = compiled(export_c(model, dtype="float64"), rows)
    np.testing.assert_allclose(values, model.predict(rows), rtol=1e-10, atol=1e-10)
    program = program_of(model, "float32")
    np.testing.assert_array_equal(compiled(export_c(model), rows), program(rows.to_numpy()))
    assert np.isnan(compiled(export_c(model), rows.assign(gain=np.nan))).all()


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_rounding_cannot_break_a_range(loss, compiled):
    model = regressor(loss=loss, constraints={"range": sk.Bounded(1.3, 12.1)}).fit(GRID, CURVE)
    values = compiled(export_c(model), 100 * GRID - 50).astype(float)
    assert 1.3 <= values.min() < 1.30001 and 12.09999 < values.max() <= 12.1


def test_a_spline_is_flat_beyond_its_domain_and_takes_missing_values(compiled):
    gaps = X.assign(a=X.a.mask(X.index % 7 == 0), same=3.0)
    model = regressor(model=Spline(5, interactions=[("a", "gain")])).fit(gaps, y)
    rows = pd.concat([gaps, gaps * 3 - 5, gaps.assign(a=np.nan)]).astype(float)
    source = export_c(model, dtype="float64")
    np.testing.assert_allclose(compiled(source, rows), model.predict(rows), atol=1e-11)
    assert source.count(", or NaN") == 1


@pytest.mark.parametrize("model", ["linear", Polynomial(2), Spline(4, interactions=1)], ids=str)
@pytest.mark.parametrize(
    "kind", [sk.PointwiseConstrainedRegressor, sk.PointwiseConstrainedClassifier]
)
def test_nan_gives_nan_where_training_had_no_missing_value(kind, model, compiled):
    rows = X.assign(same=3.0).astype(float)
    source = export_c(
        kind(None, model=model, constraints=FLAT).fit(rows, y + RNG.normal(size=200) > 1)
    )
    broken = rows[:5].mask(np.eye(5, dtype=bool))
    assert np.isnan(compiled(source, broken)).all() and np.isfinite(compiled(source, rows)).all()


def test_only_the_columns_that_had_missing_values_take_them(compiled):
    gaps = X.assign(a=X.a.mask(X.index % 7 == 0), same=np.where(X.flag, 3, np.nan), none=np.nan)
    model = regressor(model=Spline(4)).fit(gaps, y)
    rows = gaps[:6].astype(float).mask(np.eye(6, dtype=bool))
    source = export_c(model, dtype="float64", domain=Box.from_rows(rows))
    expected = np.where([0, 1, 1, 1, 0, 0], np.nan, model.predict(rows))
    np.testing.assert_allclose(compiled(source, rows), expected, atol=1e-11)
    assert source.count(", or NaN") == 3


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x87")
@pytest.mark.parametrize("model", ["linear", Polynomial(3), Spline()], ids=str)
def test_constants_survive_a_compiler_that_computes_in_extra_precision(model, compiled):
    x = 2.0**30 + 128 * np.arange(1.0, 101)[:, None]  # Their shortest decimals are other numbers.
    model = regressor(model=model, domain=Box.from_rows(x)).fit(x, np.sqrt(np.arange(100)))
    with pytest.warns(UserWarning, match="offset"):
        values = compiled(export_c(model), x, flags=["-mfpmath=387"])
    np.testing.assert_allclose(values, model.predict(x), atol=1e-5)


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()])
def test_a_categorical_of_numbers_is_stated_and_read_by_its_values(preprocessor, compiled):
    term = np.array([12, 36, 60])[np.arange(200) % 3]
    rows = pd.DataFrame({"a": X.a, "term": pd.Categorical(term, ordered=True)})
    model = regressor(constraints={"up": sk.Increasing("term")}, preprocessor=preprocessor)
    model.fit(rows, X.a + term)
    for source in export_c(model), export_c(model, domain=Box.from_rows(rows)):
        assert "one of 12.0, 36.0, 60.0" in source
        assert abs(compiled(source, rows) - model.predict(rows)).max() <= 2 * stated(source)
    source = export_c(model.set_params(model="spline", preprocessor=None).fit(rows, X.a + term))
    assert abs(compiled(source, rows) - model.predict(rows)).max() <= 2 * stated(source)


@pytest.mark.parametrize("model", ["linear", Polynomial(2), Spline()])
def test_a_constant_model_compiles(model, compiled):
    model = regressor(model=model).fit(np.ones((5, 1)), np.arange(5))
    np.testing.assert_allclose(compiled(export_c(model), [[1]]), 2, rtol=1e-6)


def test_a_high_degree_stays_accurate_in_single_precision(compiled):
    x = np.linspace(0, 20.644, 2001)[:, None]
    target = 24 * x[:, 0] + 3 * np.sin(x[:, 0] / 2)
    source = export_c(regressor(model=Polynomial(15)).fit(x, target))
    assert abs(compiled(source, x) - target).max() < 4 * np.spacing(np.float32(500))


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()])
@pytest.mark.parametrize("model", ["linear", Polynomial(5), Spline()])
def test_an_offset_costs_only_the_digits_of_the_input(model, preprocessor, compiled):
    x = 2.0**30 + 128 * np.arange(1.0, 101)[:, None]  # float32 holds these exactly.
    model = regressor(model=model, preprocessor=preprocessor, domain=Box.from_rows(x))
    model.fit(x, np.sqrt(np.arange(100)))
    with pytest.warns(UserWarning, match="large against the range.*offset.*float64"):
        single = export_c(model)
    np.testing.assert_allclose(compiled(single, x), model.predict(x), atol=1e-5)
    between = x[:-1] + 63
    assert 0.01 < abs(compiled(single, between) - model.predict(between)).max() <= stated(single)
    double = compiled(export_c(model, dtype=np.float64), between)
    np.testing.assert_allclose(double, model.predict(between), atol=1e-8)


def test_a_domain_far_wider_than_the_rows_does_not_hide_their_rounding(compiled):
    model = regressor(model=Polynomial(3), domain=Box({"a": (-1e4, 1e4)})).fit(X, y)
    with pytest.warns(UserWarning, match="large against the range.*domain near the rows"):
        assert abs(compiled(export_c(model), X) - model.predict(X)).max() > 0.1


def test_a_linear_model_without_a_domain_says_that_nothing_was_measured(compiled):
    model = make_pipeline(StandardScaler(), regressor()).fit(X, y)
    source = export_c(model)
    assert "not measured" in source
    np.testing.assert_allclose(compiled(source, X), model.predict(X), atol=1e-4)
    assert stated(export_c(model, domain=BOX)) < 1e-4
    with pytest.warns(UserWarning, match="large against the range.*guess"):
        export_c(model.fit(X.assign(year=X.year + 1e9), y))


def test_a_classifier_returns_the_second_class_s_probability(compiled):
    labels = np.where(y + RNG.normal(size=200) > 1, "yes", "no")
    model = sk.PointwiseConstrainedClassifier(None, model="spline").fit(X, labels)
    source = export_c(model)
    assert 'probability of the class "yes"' in source
    errors = abs(compiled(source, X) - model.predict_proba(X)[:, 1])
    assert errors.max() <= 2 * stated(source) < 1e-4


def test_names_stay_inside_the_comment(compiled):
    names = ["*/ oops /*", "a\n#error b\\", "??/", "温度 */"]
    cap = {"*/ ??/\n": sk.Bounded(0, 0.999)}
    model = sk.PointwiseConstrainedClassifier(None, constraints=cap)
    model.fit(X.set_axis(names, axis=1), np.where(X.a > 1, "z */", "a"))
    source = export_c(model, "sum")
    assert source.isascii() and source.partition("*/")[2].startswith("\n#include")
    assert compiled(source, X, "sum").max() < 0.99901


@pytest.mark.parametrize("name", ["", "2x", "a b", "f\n", "é", "_f", None, "int", "erf", "expf"])
def test_a_name_that_would_not_compile_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        export_c(regressor().fit(X, y), name)


GRID = np.linspace(0, 1, 101)[:, None]
CURVE = np.exp(3 * GRID[:, 0])


@pytest.mark.parametrize(
    ("name", "tight", "loose"),
    [
        ("the hard tolerance", *({"tolerance": t, "gamma": np.inf} for t in (0.2, 0.5))),
        (
            '"case"',
            *({"constraints": {"case": sk.RequiredCases([[1]], [20], t)}} for t in (0.01, 1)),
        ),
    ],
)
def test_it_warns_only_of_a_hard_bound_without_room(name, tight, loose):
    model = regressor(**{"model": Polynomial(3)} | tight).fit(GRID, CURVE)
    with pytest.warns(UserWarning, match=f"float32, rounding may break {name}"):
        assert f"may break {name}" in export_c(model)
    assert "may break" not in export_c(model, dtype="float64")
    with pytest.warns(UserWarning, match=f"may break {name}"):  # Only a refit changes the bound.
        export_c(model.set_params(**loose))
    assert "may break" not in export_c(model.fit(GRID, CURVE))


def test_it_warns_of_a_tolerance_that_has_no_multiplier_but_little_room(compiled):
    model = regressor(model=Polynomial(9)).fit(GRID, CURVE)
    tolerance = abs(model.predict(GRID) - CURVE).max() + 1e-7
    assert not model.set_params(tolerance=tolerance, gamma=np.inf).fit(GRID, CURVE).dual_coef_.any()
    with pytest.warns(UserWarning, match="hard tolerance"):
        assert abs(compiled(export_c(model), GRID) - CURVE).max() > tolerance
    assert "may break" not in export_c(model.set_params(gamma=5).fit(GRID, CURVE))


def curve(rows):
    return np.exp(3 * rows[:, 0])


@pytest.mark.parametrize("kind", [float, sk.Relative])
def test_it_warns_where_an_approximation_leaves_no_room(kind, compiled):
    def fit(size):
        constraints = {"curve": sk.Approximates(curve, kind(size))}
        return regressor(model=Polynomial(12), constraints=constraints).fit(GRID, CURVE)

    scale = 1 if kind is float else CURVE
    assert (abs(compiled(export_c(fit(1e-4)), GRID) - CURVE) <= 1e-4 * scale).all()
    tight = fit(1e-7)
    assert (abs(compiled(export_c(tight, dtype="float64"), GRID) - CURVE) <= 1e-7 * scale).all()
    with pytest.warns(UserWarning, match='may break "curve"'):
        assert (abs(compiled(export_c(tight), GRID) - CURVE) > 1e-7 * scale).any()


@pytest.mark.parametrize("tolerance", ["smallest", sk.Relative("smallest")])
def test_an_approximation_that_names_no_number_has_no_bound_to_break(tolerance):
    model = regressor(model=Polynomial(3), constraints={"f": sk.Approximates(curve, tolerance)})
    assert "may break" not in export_c(model.fit(GRID, CURVE))


@pytest.mark.parametrize(("loss", "model"), [("poisson", "linear"), ("gamma", Spline(5))])
def test_a_log_link_returns_the_mean(loss, model, compiled):
    fitted = regressor(loss=loss, model=model).fit(GRID, CURVE)
    np.testing.assert_allclose(compiled(export_c(fitted), GRID), fitted.predict(GRID), rtol=1e-6)
    assert "exponential of the sum" in export_c(fitted)


def test_a_dropped_column_keeps_its_place(compiled):
    rows = X.assign(flag=np.where(X.flag, "u", "v"))[["flag", "a", "year", "gain"]]
    model = regressor(model=Polynomial(2), preprocessor=selection()).fit(rows, y)
    source = export_c(model)
    assert 'x[0]  "flag"  not read' in source
    values = compiled(source, rows.assign(flag=np.nan))
    np.testing.assert_allclose(values, model.predict(rows), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "rows", "target", "message"),
    [
        (regressor(model="kernel"), X, y, "this model is Kernel"),
        (regressor(), X, np.c_[y, y], "2 targets"),
        (sk.PointwiseConstrainedClassifier(None), X, np.arange(200) % 3, "3 classes"),
        (regressor(preprocessor=MinMaxScaler(clip=True)), X, y, "clips"),
        (make_pipeline(PolynomialFeatures(), regressor()), X, y, "PolynomialFeatures"),
        (regressor(), X, 1e45 * y, "too large for float32"),
    ],
)
def test_what_has_no_form_in_c_is_refused(model, rows, target, message):
    with pytest.raises(ValueError, match=message):
        export_c(model.fit(rows, target))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="found Ridge"):
        export_c(Ridge().fit(X, y))
    with pytest.raises(NotFittedError):
        export_c(regressor())
    with pytest.raises(ValueError, match="dtype"):
        export_c(regressor().fit(X, y), dtype="float16")
