"""Shift and Swap, on every kind of container."""

import pickle
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

from skeverywhere import Shift, Swap

TABLE = np.array([[0, 5, 1], [1, 0, 0], [2, 7, 1]])
CONTAINERS = {
    "array": np.array,
    "float32": lambda table: table.astype(np.float32),
    "uint8": lambda table: table.astype(np.uint8),
    "list": np.ndarray.tolist,
    "csr_array": sparse.csr_array,
    "csr_matrix": sparse.csr_matrix,
    "pandas": lambda table: pd.DataFrame(table, [9, 9, 4], list("abc")),
    "nullable": lambda table: pd.DataFrame(table, columns=list("abc"), dtype="Int64"),
    "arrow": lambda table: pd.DataFrame(table, columns=list("abc"), dtype="int64[pyarrow]"),
    "category": lambda table: pd.DataFrame(table, columns=list("abc"), dtype="category"),
    "polars": lambda table: pl.DataFrame(table, schema=list("abc")),
    "arrow table": lambda table: pa.table(list(table.T), names=list("abc")),
}


def values(X):
    return X.toarray() if sparse.issparse(X) else np.asarray(X, dtype=float)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (Shift(1, -0.5), [[0, 4.5, 1], [1, -0.5, 0], [2, 6.5, 1]]),
        (Shift(-1, 300), [[0, 5, 301], [1, 0, 300], [2, 7, 301]]),
        (Swap({0: {0: 1, 1: 0}, 2: {0: -0.5}}), [[1, 5, 1], [0, 0, -0.5], [2, 7, 1]]),
    ],
)
def test_a_changed_copy_in_the_same_container(container, transform, expected):
    X = CONTAINERS[container](TABLE)
    changed = pickle.loads(pickle.dumps(transform))(X)
    assert_array_equal(values(changed), expected)
    assert_array_equal(values(X), TABLE)
    assert type(changed) is (np.ndarray if container == "list" else type(X))


@pytest.mark.parametrize("container", ["pandas", "polars"])
def test_columns_by_name(container):
    X = CONTAINERS[container](TABLE)
    assert_array_equal(values(Shift("b", 1)(X)), values(Shift(1, 1)(X)))
    assert list(Swap({"a": {0: 1}})(X).columns) == ["a", "b", "c"]
    with pytest.raises(ValueError, match=r"no column 'z'.*\['a', 'b', 'c'\]"):
        Shift("z", 1)(X)


@pytest.mark.parametrize("dtype", [object, "string", "string[pyarrow]", "category", None])
def test_swap_keeps_a_column_of_strings_and_its_missing_values(dtype):
    def frame(*items):
        return pd.DataFrame({"sex": pd.Series(items, [3, 1, 2, 0], dtype)})

    swapped = Swap({"sex": {"F": "M", "M": "F"}})(frame("F", None, "M", "X"))
    assert_frame_equal(swapped, frame("M", None, "F", "X"))


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "int64[pyarrow]", "boolean", "float32"])
def test_swap_keeps_a_numeric_column_and_its_missing_values(dtype):
    def frame(*items):
        return pd.DataFrame({"a": pd.Series(items, dtype=dtype)})

    assert_frame_equal(Swap({"a": {0: 1, 1: 0}})(frame(0, None, 1)), frame(1, None, 0))


def test_polars_keeps_its_nulls():
    X = pl.DataFrame({"s": ["F", None, "M"], "n": [1, None, 3]})
    changed = Shift("n", 1)(Swap({"s": {"F": "M"}})(X))
    assert changed.to_dict(as_series=False) == {"s": ["M", None, "M"], "n": [2, None, 4]}


def test_shift_keeps_missing_values():
    for dtype in ("Int64", "boolean", "float64"):
        shifted = Shift("a", 0.5)(pd.DataFrame({"a": pd.Series([1, None], dtype=dtype)}))
        assert shifted["a"].isna().tolist() == [False, True]
        assert shifted["a"][0] == 1.5


def test_numbers_beside_strings_stay_numbers():
    assert Shift(0, 1)([[1, "a"], [2, "b"]]).tolist() == [[2, "a"], [3, "b"]]
    assert Swap({0: {"a": "longer"}})(np.array([["a"], ["b"]])).tolist() == [["longer"], ["b"]]


def test_swap_finds_a_decimal_in_float32():
    assert Swap({0: {0.1: 2}})(np.float32([[0.1], [3]])).tolist() == [[2], [3]]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_shift_moves_dates_by_a_timedelta(zone):
    X = pd.DataFrame({"day": pd.to_datetime(["2020-01-31", None]).tz_localize(zone)})
    expected = pd.DataFrame({"day": pd.to_datetime(["2020-02-01", None]).tz_localize(zone)})
    assert_frame_equal(Shift("day", timedelta(days=1))(X), expected)
    with pytest.raises(ValueError, match="a timedelta to dates"):
        Shift("day", 1)(X)


@pytest.mark.parametrize(
    ("transform", "X", "message"),
    [
        (Shift("a", 1), TABLE, "is a name, but the rows are an array.*preprocessor="),
        (Shift(3, 1), TABLE, "no column 3: the rows have 3"),
        (Shift(0, np.nan), TABLE, "finite number"),
        (Shift(0, "1"), TABLE, "finite number"),
        (Shift("a", 1), pd.DataFrame({"a": ["1", "2"]}), "use Swap"),
        (Shift(0, 1), ["some", "texts"], "need a table"),
        (Swap({0: 1, 1: 0}), TABLE, r"\{column: \{old: new\}\}"),
        (Swap([0, 1]), TABLE, r"\{column: \{old: new\}\}"),
    ],
)
def test_refusals(transform, X, message):
    with pytest.raises(ValueError, match=message):
        transform(X)
