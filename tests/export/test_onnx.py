"""Exported ONNX, run in ONNX Runtime and compared with the estimator."""

import json
import sys

import numpy as np
import onnx
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession, SessionOptions
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

import skeverywhere as sk
from skeverywhere import export_onnx
from tests.export import test_export as numeric
from tests.mixed_models import (
    CASES,
    JOB,
    ROWS,
    TREES,
    UP,
    X,
    classifier,
    fitted,
    quietly,
    regressor,
    y,
)

KEPT = ["pipeline", "mirrored", "broken line", "held linear", "held spline", "search"]
NUMERIC = numeric.BEYOND | {name: numeric.MODELS[name] for name in KEPT}


def run(model, rows, gap=""):
    """Return the outputs by name."""
    onnx.checker.check_model(graph := export_onnx(model), full_check=True)
    options = SessionOptions()
    options.intra_op_num_threads = 1
    session, feeds = InferenceSession(graph.SerializeToString(), options), {}
    for port in session.get_inputs():
        values = rows if port.name == "X" else rows[[port.name]].astype(object)
        if port.type == "tensor(string)":
            feeds[port.name] = np.where(values != values, gap, values)
        else:
            feeds[port.name] = np.array(values, dtype=float)
    return dict(zip((p.name for p in session.get_outputs()), session.run(None, feeds), strict=True))


def check(model, rows, given=None, gap=""):
    found = run(model, rows if given is None else given, gap)
    if hasattr(model, "classes_"):
        assert list(found) == ["label", "probabilities"]
        assert_array_equal(found["label"], quietly(model.predict, rows))
        assert_allclose(found["probabilities"], quietly(model.predict_proba, rows), 1e-9, 1e-300)
    else:
        assert_allclose(found["prediction"], quietly(model.predict, rows), 1e-9, 1e-12, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_graph_is_the_model_on_any_rows(name):
    check(fitted(name), ROWS)


@pytest.mark.parametrize("name", NUMERIC)
def test_held_clamped_and_continued_columns(name):
    rows = numeric.X.astype(float)
    model = clone(NUMERIC[name]).fit(rows, numeric.y)
    check(model, rows + rows.std().to_numpy() * np.random.default_rng(0).normal(0, 3, rows.shape))


@pytest.mark.parametrize("name", ["spline", "trees"])
@pytest.mark.parametrize("gap", ["", None, np.nan])
def test_gaps_that_training_lacked_and_their_spellings(name, gap):
    rows = X[:60].astype({"zone": float, "flag": float})
    check(fitted(name), rows.mask(np.resize(np.eye(6, dtype=bool), rows.shape)), gap=gap)


@pytest.mark.parametrize(("name", "slack"), [("trees", 0), ("spline", 1e-14)])
def test_a_bound_and_a_direction_hold(name, slack):
    grid = np.r_[-1e300, np.linspace(-1, 9, 100), 1e300]
    rows = ROWS.loc[ROWS.index.repeat(len(grid))].assign(income=np.tile(grid, len(ROWS)))
    values = list(run(fitted(name), rows).values())[-1].reshape(len(ROWS), len(grid), -1)[..., -1]
    low, high = (0.3, 3.1) if name == "trees" else (0.05, 0.9)
    assert low <= values.min() < low + 1e-3 and high - 1e-3 < values.max() <= high
    assert np.diff(values).min() >= -slack


def test_the_inputs_are_the_columns_and_the_metadata_has_the_verdicts():
    graph = export_onnx(fitted("linear"))  # It drops the column of grades.
    kinds = {port.name: port.type.tensor_type.elem_type for port in graph.graph.input}
    text, double = onnx.TensorProto.STRING, onnx.TensorProto.DOUBLE
    assert kinds == {name: text if name in (JOB, "grade") else double for name in X}
    metadata = {each.key: each.value for each in export_onnx(fitted("spline")).metadata_props}
    up = json.loads(metadata["requirements"])["up"]
    assert up["verdict"] == "proved" and up["statement"].endswith("never falls as income rises")


@pytest.mark.parametrize("model", [sk.Spline(4), TREES], ids=["spline", "trees"])
def test_arrays_and_polars(model):
    numbers, mixed = (ROWS[names].to_numpy() for names in (["income", "age"], ["income", JOB]))
    for rows in numbers, mixed:
        check(classifier(model).fit(rows[:300], y > 2), rows)
    frame = pl.from_pandas(some := ROWS[["income", JOB, "flag"]])
    check(regressor(model).fit(frame[:300], y), frame, some)


def test_trees_on_many_labels():
    rng = np.random.default_rng(0)
    rows = rng.integers(70, size=(3000, 2))
    target = rng.normal(size=70)[rows].prod(axis=1)
    rows = np.char.add("k", rows.astype(str)).astype(object)
    check(regressor(sk.Boosting(8, min_child_samples=5)).fit(rows, target), rows)


def test_an_offset_costs_no_digits():
    x = 1e12 + np.arange(100.0)[:, None] / 3
    check(regressor(preprocessor=StandardScaler()).fit(x, np.sqrt(np.arange(100))), x + 0.1)


def test_what_predict_refuses_gives_nan():
    encoder = make_column_transformer((OneHotEncoder(), [JOB, "zone"]), ("passthrough", ["age"]))
    model = regressor(preprocessor=encoder, constraints={"b": sk.Bounded(0, 3)}).fit(X, y)
    rows = ROWS.assign(age=ROWS.age.mask(ROWS.index % 9 == 0))
    refused = (rows[JOB] == "pilot") | (rows.zone == 7) | rows.age.isna()
    assert_array_equal(np.isnan(run(model, rows)["prediction"]), refused)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (regressor("kernel"), "age", "this model is Kernel"),
        (make_pipeline(PolynomialFeatures(), regressor()), "age", "PolynomialFeatures"),
        (regressor(), "prediction", "name 'prediction'"),
    ],
)
def test_what_cannot_be_exported_is_named(model, name, message):
    with pytest.raises(ValueError, match=message):
        export_onnx(model.fit(X[["age"]].set_axis([name], axis=1), y))


@pytest.mark.parametrize("export", [export_onnx, sk.export_c])
def test_a_subclass_is_refused_only_if_it_predicts_in_its_own_way(export):
    class Named(sk.PointwiseConstrainedRegressor):
        pass

    class InCents(Pipeline):
        def predict(self, X):
            return 100 * super().predict(X)

    model = Named(None).fit(X[["age"]], y)
    assert export(model)
    with pytest.raises(ValueError, match="InCents has a predict of its own"):
        export(InCents([("model", model)]))
    model.predict = np.zeros_like
    with pytest.raises(ValueError, match="Named has a predict of its own"):
        export(make_pipeline(model))


@pytest.mark.parametrize("use", [export_onnx, sk.export_c, sk.inspection.effects])
def test_a_category_that_no_float_holds_is_refused(use):
    rows = X[["age"]].assign(shop=2**62 + 1 + 4096 * (np.arange(len(X)) % 2))
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["shop"]))
    with pytest.raises(ValueError, match=f"'shop' has the category {2**62 + 1}"):
        use(sk.PointwiseConstrainedRegressor(None, preprocessor=encoder).fit(rows, y))


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"skeverywhere\[onnx\]"):
        export_onnx(fitted("linear"))


@pytest.mark.parametrize("model", [sk.Spline(4), TREES], ids=["spline", "trees"])
def test_a_risk_controlled_model_is_exported_with_its_shift(model):
    inner = regressor(model, constraints=UP).set_params(tolerance=0.2, side="under")
    controlled = sk.RiskControlledRegressor(inner, risk=0.1, random_state=0).fit(X, y)
    assert controlled.shift_
    check(controlled, ROWS)
    total = quietly(sk.inspection.contributions, controlled, X).sum(axis=1)
    assert_allclose(total, controlled.predict(X), atol=1e-9)
    assert sk.audit(controlled, X).to_frame().verdict["up"] == "proved"
