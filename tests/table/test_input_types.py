"""Awkward containers and types give the clean input's model, or an error that names the cause."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags

from skeverywhere import Huber, Kernel, Monotonic, Relative, Shift
from tests.kinds import classification, classifier, every_kind, every_model, regression, regressor
from tests.versions import READS_ANY_FRAME

# Small whole numbers, which every type holds exactly.
X, y = regression()
X, y = np.round(2 * X).clip(-4, 4) + 4, np.round(y)
BITS = (X > 4).astype(float)
LABELS = classification()[1]
WEIGHT = np.resize([1.0, 0.0, 2.0], 40)
INDEX = np.random.default_rng(0).permutation(40)


def frame(X, **options):
    return pd.DataFrame(X, columns=list("abc"), **options)


def read_only(values):
    values = values.copy()
    values.setflags(write=False)
    return values


def as_type(dtype):
    return lambda values: values.astype(dtype)


ANY_ARRAY = {
    **{dtype: as_type(dtype) for dtype in ("float32", "float16", "int64", "int8", ">f8", "object")},
    "longdouble": as_type(np.longdouble),
    "list": np.ndarray.tolist,
    "negative strides": lambda values: np.flip(np.flip(values).copy()),
    "read-only": read_only,
    "tensor": lambda values: torch.tensor(values, requires_grad=True),
    "bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16),
}
ROWS = ANY_ARRAY | {
    "uint16": as_type("uint16"),
    "fortran": np.asfortranarray,
    "shuffled index": lambda X: frame(X, index=INDEX),
    "nullable": lambda X: frame(X).astype({"a": "Int64", "b": "Float64"}),
    "arrow": lambda X: frame(X, dtype="float64[pyarrow]"),
    "polars": lambda X: pl.DataFrame(X, schema=list("abc")),
}
COLUMNS = ANY_ARRAY | {
    "shuffled index": lambda y: pd.Series(y, INDEX),
    "nullable": lambda y: pd.Series(y, dtype="Int64"),
    "arrow": lambda y: pd.Series(y, dtype="float64[pyarrow]"),
    "polars": pl.Series,
}


def settings(kind):
    """Something that reads the raw rows, too."""
    return {} if kind == "trees" else {"constraints": {"up": Monotonic(Shift(1, 1), 0.1)}}


@cache
def clean(kind):
    return regressor(kind, **settings(kind)).fit(X, y, WEIGHT)


def assert_same_model(model, expected, rows=X, clean_rows=X):
    assert_allclose(model.predict(rows), expected.predict(clean_rows), atol=1e-3)
    assert model.certificate_.primal == pytest.approx(expected.certificate_.primal, rel=1e-5)
    assert_array_equal(model.dual_coef_[WEIGHT == 0], 0)


@every_model
@pytest.mark.parametrize("container", {**ROWS, **COLUMNS})
def test_containers_and_types(kind, container):
    rows, column = ROWS.get(container, np.asarray), COLUMNS.get(container, np.asarray)
    model = regressor(kind, **settings(kind)).fit(rows(X), column(y), column(WEIGHT))
    assert_same_model(model, clean(kind), rows(X))
    assert_allclose(model.violation(rows(X), column(y)), model.violation_)


@every_kind
def test_memory_maps(kind, tmp_path):
    def mapped(name, values):
        np.save(tmp_path / name, values)
        return np.load(tmp_path / name, mmap_mode="r")

    arguments = mapped("X.npy", X), mapped("y.npy", y), mapped("w.npy", WEIGHT)
    assert_same_model(regressor(kind, **settings(kind)).fit(*arguments), clean(kind), arguments[0])


@every_kind
def test_boolean_rows_and_a_column_of_targets(kind):
    model = regressor(kind).fit(BITS.astype(bool), y[:, None], WEIGHT)
    assert_same_model(model, regressor(kind).fit(BITS, y, WEIGHT), BITS.astype(bool), BITS)


def split_entries(X):
    """A CSR matrix whose entries are unsorted, and each stored as two halves."""
    indices = np.tile([2, 0, 1, 1, 0, 2], len(X))
    values = X[:, indices[:6]].ravel() / 2
    return sparse.csr_matrix((values, indices, np.arange(len(X) + 1) * 6), X.shape)


@every_kind
@pytest.mark.parametrize("container", [sparse.coo_array, sparse.lil_matrix, split_entries])
def test_sparse_rows_with_weights_of_zero(kind, container):
    rows = container(BITS)
    model = regressor(kind).fit(rows, y, WEIGHT)
    # A perceptron scales sparse columns in another way.
    twin = sparse.csr_array(BITS) if kind == "mlp" else BITS
    assert_same_model(model, regressor(kind).fit(twin, y, WEIGHT), rows, twin)
    assert_allclose(model.violation_, (np.abs(model.predict(rows) - y) - 1).clip(0))
    assert rows.nnz == container(BITS).nnz


@pytest.mark.skipif(not READS_ANY_FRAME, reason="scikit-learn 1.6 cannot take rows of one")
def test_an_arrow_table():
    table = pa.table(frame(X))
    assert_same_model(regressor().fit(table, y, WEIGHT), regressor().fit(X, y, WEIGHT), table)


def test_texts_and_dicts_reach_the_preprocessor():
    texts, labels = ["good film", "bad film", "good", "bad bad"], [1, 0, 1, 0]
    for rows in (texts, np.array(texts), pd.Series(texts, [3, 2, 1, 0]), pl.Series(texts)):
        model = classifier(preprocessor=CountVectorizer()).fit(rows, labels, [1, 1, 0, 1])
        assert model.predict(["bad", "good plot"]).tolist() == [0, 1]
    records = [dict.fromkeys(text.split(), 1) for text in texts]
    model = classifier(preprocessor=DictVectorizer()).fit(records, labels)
    assert model.predict([{"bad": 1}]).tolist() == [0]


@every_kind
def test_other_columns_at_predict(kind):
    model = regressor(kind).fit(frame(X), y)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    for rows in (frame(X)[["b", "a", "c"]], frame(X).rename(columns={"a": "z"})):
        with pytest.raises(ValueError, match="feature names should match"):
            model.predict(rows)
    assert not hasattr(model.fit(X, y), "feature_names_in_")
    with pytest.raises(ValueError, match="expecting 3 features"):
        model.predict(X[:, :2])


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table])
def test_other_columns_in_other_frames(make, monkeypatch):
    monkeypatch.delattr(pl.DataFrame, "__dataframe__", raising=False)  # As in polars 2.
    columns = dict(zip("abc", X.T, strict=True))
    model = regressor().fit(make(columns), y)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert_allclose(model.predict(make(columns)), model.predict(frame(X)))
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(make({name: columns[name] for name in "bac"}))


@cache
def clean_probabilities(kind):
    return classifier(kind).fit(X, LABELS).predict_proba(X)


@every_model
@pytest.mark.parametrize(
    ("classes", "container"),
    [
        (["no", "yes"], list),
        (["no", "yes"], lambda y: pd.Series(y, INDEX, "category")),
        (["no", "yes"], lambda y: pd.Series(y, dtype="string[pyarrow]")),
        (["no", "yes"], pl.Series),
        ([False, True], np.asarray),
        ([False, True], lambda y: pd.Series(y, dtype="boolean")),
        ([-1, 1], torch.tensor),
        ([-1.0, 1.0], np.asarray),
    ],
)
def test_labels(kind, classes, container):
    labels = container([classes[label] for label in LABELS])
    model = classifier(kind, dict.fromkeys(classes, 1.0)).fit(X, labels)
    assert model.classes_.tolist() == classes
    assert_allclose(model.predict_proba(X), clean_probabilities(kind), atol=1e-4)
    assert_array_equal(model.predict(X), np.array(classes)[model.predict_proba(X).argmax(axis=1)])
    assert_array_equal(model.violation(X, labels), model.violation_)


@pytest.mark.parametrize("kind", ["linear", "kernel", "lbfgs", "mlp", "trees"])
def test_a_class_with_one_row(kind):
    model = classifier(kind).fit(X, np.r_[2, LABELS[1:]])
    assert_allclose(model.predict_proba(X) @ np.ones(3), 1)
    assert model.violation_[0] == pytest.approx(max(-model.predict_log_proba(X)[0, 2] - 1, 0))


def with_first(values, first):
    values = values.astype(object if first is None or first is pd.NA else float)
    values.flat[0] = first
    return values


@every_model
@pytest.mark.parametrize("make", [regressor, classifier])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((with_first(X, np.inf), LABELS), "infinit[ye]"),
        ((X, with_first(LABELS, np.nan)), "y contains NaN"),
        ((X, with_first(LABELS, np.inf)), "y contains infinity"),
        ((X, with_first(LABELS, None)), "y contains NaN|missing labels"),
        ((X, pd.Series(with_first(LABELS, None), dtype="Int64")), "y contains NaN|missing labels"),
        ((X, None), "requires y"),
        ((X, LABELS[1:]), "inconsistent numbers"),
        ((X, LABELS, with_first(WEIGHT, np.nan)), "sample_weight contains NaN"),
        ((X, LABELS, with_first(WEIGHT, np.inf)), "sample_weight contains infinity"),
        ((X, LABELS, with_first(WEIGHT, -1)), "Negative values"),
        ((X, LABELS, 0 * WEIGHT), "zero"),
        ((X, LABELS, 8e307 * WEIGHT), "too large to add up"),
        ((X, LABELS, WEIGHT[1:]), "sample_weight.shape"),
        ((X[:0], LABELS[:0]), "0 sample"),
        ((frame(X)[:0], LABELS[:0]), "0 sample"),
        ((X[:, :0], LABELS), "0 feature"),
        ((X[:, 0], LABELS), "Expected 2D array"),
        ((X + 1j, LABELS), "Complex data"),
    ],
)
def test_bad_data_is_refused(kind, make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(kind).fit(*arguments)


@pytest.mark.parametrize("make", [regressor, classifier])
@every_model
def test_text_is_for_the_model_to_accept(kind, make):
    rows = frame(X).assign(a="text")
    if kind in ("spline", "boosting"):
        assert make(kind).fit(rows, LABELS).predict(rows).shape == LABELS.shape
        return
    with pytest.raises(ValueError, match=r"could not convert string|column 'a' has categories"):
        make(kind).fit(rows, LABELS)


@every_kind
def test_missing_values_are_for_the_model_to_accept(kind):
    model = regressor(kind)
    if get_tags(model).input_tags.allow_nan:
        assert np.isfinite(model.fit(with_first(X, np.nan), y).predict(X)).all()
        return
    message = "NaN" if kind == "polynomial" else "X contains NaN"
    with pytest.raises(ValueError, match=message):
        model.fit(with_first(X, np.nan), y)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y).predict(with_first(X, np.nan))
    with pytest.raises(ValueError, match=message):
        model.set_params(preprocessor=FunctionTransformer(lambda X: X * np.nan)).fit(X, y)


@pytest.mark.parametrize(
    ("tolerance", "labels", "weight", "message"),
    [
        (1.0, 0 * LABELS, None, "one class"),
        (1.0, LABELS, LABELS, r"classes \[0\] have no row of positive weight"),
        (1.0, y + 0.5, None, "continuous"),
        (1.0, pd.Series(["a", None] * 20, dtype="string"), None, "missing labels"),
        (1.0, pd.Series(["a", None] * 20, dtype="category"), None, "missing labels"),
        (1.0, np.array(["a", 1] * 20, dtype=object), None, "mixes"),
        (1.0, np.c_[LABELS, LABELS], None, "1d array"),
        ({0: 1.0}, LABELS, None, r"no entry for the classes \[1\]"),
        ({0: 1.0, 1: np.nan}, LABELS, None, r"tolerance\[1\] must be"),
        (Relative(0.1), LABELS, None, "for regression"),
    ],
)
def test_bad_labels_are_refused(tolerance, labels, weight, message):
    with pytest.raises(ValueError, match=message):
        classifier("linear", tolerance).fit(X, labels, weight)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *[
            (name, value, f"{name} must be")
            for name in ("gamma", "tolerance", "alpha", "tol", "tolerance_quantile", "max_iter")
            for value in (np.nan, -1, "big", True, np.ones(40))
        ],
        *[
            (name, value, f"{name} must be")
            for name in ("side", "loss", "model", "solver", "fit_intercept", "warm_start")
            for value in ("other", None, np.ones(2), [1])
        ],
        ("alpha", np.inf, "finite"),
        ("tolerance_quantile", 95, "at most 1"),
        ("tolerance", 0, "tolerance of 0"),
        ("tolerance", 1e-200, "tolerance of 0"),
        ("tolerance", Relative(0.1), "tolerance of 0"),
        ("tolerance", Relative(-1), "fraction of Relative"),
        ("tolerance", {"yes": 1.0}, "by target"),
        ("tolerance", lambda X, y: with_first(y**2, np.nan), "nan for row 0"),
        ("tolerance", lambda X, y: with_first(y**2, -np.inf), "-inf for row 0"),
        ("tolerance", lambda X, y: X, "one number for each of the 40 rows"),
        ("loss", Huber(0), "delta"),
        ("loss", Huber, "loss must be"),
        ("model", Kernel, "model must be"),
        ("model", Kernel("gaussian"), "kernel must be one of"),
        ("model", Kernel(length_scale=0), "length_scale must be"),
        ("model", Kernel(length_scale=np.ones(3)), "length_scale must be"),
        ("model", Kernel("linear", 1.0), "ignores length_scale"),
        ("model", Kernel(n_components=0.5), "n_components must be"),
        ("model", Kernel(kernel_params={"gamma": 1}), "with length_scale"),
        ("model", Kernel(lambda A, B: A), "an entry for each pair"),
        ("preprocessor", "scale", "must be a transformer"),
        ("preprocessor", FunctionTransformer(lambda X: X[1:]), "keep every row"),
        ("device", "abacus", "not available"),
        ("distributed", "yes", "distributed must be"),
        ("distributed", np.True_, "needs a process group"),
        ("random_state", "seed", "seed"),
        ("verbose", "loud", "verbose must be"),
    ],
)
def test_a_bad_parameter_is_named_by_fit_alone(name, value, message):
    model = regressor(gamma=np.inf).set_params(**{name: value})
    assert get_tags(model).estimator_type == "regressor"
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
