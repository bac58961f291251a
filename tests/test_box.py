import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.base import clone

from skeverywhere._table.domain import Domain
from skeverywhere.box import Box

SIZES = pd.CategoricalDtype(["S", "M", "L", "XL"], ordered=True)
FRAME = pd.DataFrame(
    {
        "hours": [1, 40, 99, 40],
        "gain": [0.5, np.nan, 2.0, 1.0],
        "sex": ["F", "M", "F", "M"],
        "size": pd.Series(["L", "S", "M", None], dtype=SIZES),
        "code": pd.Categorical([30, 10, 30, 10]),
        "owner": [True, False, True, True],
    }
)
TABLES = {
    "pandas": FRAME,
    "nullable": FRAME.assign(maybe=[True, None, False, True]).convert_dtypes(),
    "arrow-backed": FRAME.assign(job=["a", None, "b", "a"]).convert_dtypes(dtype_backend="pyarrow"),
    "object frame": FRAME.astype(object),
    "object array": FRAME.to_numpy(),
    "list": [[1, "a", None], [2.5, None, Decimal(3)]],
    "polars": pl.DataFrame(
        {
            "n": [1, None, 3],
            "text": ["a", None, "b"],
            "flag": [True, None, False],
            "size": pl.Series(["L", "S", None], dtype=pl.Enum(["S", "M", "L"])),
            "kind": pl.Series(["x", "y", "x"], dtype=pl.Categorical),
        }
    ),
    "arrow": pa.table({"n": [1, None, 3], "text": ["a", None, "b"]}),
    "integer names": pd.DataFrame({7: [1.0, 2.0], 0: [3.0, 5.0]}),
    "booleans": np.array([[True, False], [False, False]]),
    "float32": np.float32([[0.1, np.nan], [0.7, np.nan]]),
    "sparse": sparse.csr_matrix([[0, 2.0], [-1, 3.0]]),
}


@pytest.mark.parametrize("X", TABLES.values(), ids=TABLES)
def test_rows_and_points_are_inverses_in_every_container(X):
    box, domain = Box.from_rows(X), Domain.of(X)
    points = domain.points(X)
    rows = domain.rows(points)
    assert type(rows) is (type(X) if hasattr(X, "columns") else np.ndarray)
    np.testing.assert_array_equal(domain.points(rows), points)
    assert box.contains(X).all()
    assert box.contains(box.sample(50, 0)).all()
    assert Box.from_rows(rows) == box
    assert pickle.loads(pickle.dumps(domain)) == domain
    assert b"\x8c\x05numpy\x94\x8c\x05dtype" not in pickle.dumps(domain)


def test_a_frame_gives_its_ranges_categories_and_dtypes():
    assert repr(Box.from_rows(FRAME)) == (
        "Box({'hours': (1.0, 99.0), 'gain': (0.5, 2.0) or missing, 'sex': {'F', 'M'}, "
        "'size': {'S', 'M', 'L', None}, 'code': {10, 30}, 'owner': {False, True}})"
    )
    domain = Domain.of(FRAME)
    assert [axis.ordered for axis in domain.axes] == [True, True, False, True, False, True]
    pd.testing.assert_frame_equal(domain.rows(domain.points(FRAME)), FRAME.astype({"hours": float}))
    assert Box.from_rows(TABLES["sparse"]) == Box({0: (-1, 0), 1: (2, 3)})
    polars = TABLES["polars"]
    assert Box.from_rows(polars).sample(5, 0).dtypes[1:] == polars.dtypes[1:]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.array([["2020-01-01"]], dtype="datetime64[ns]"), "dates"),
        ([[1.0], [np.inf]], "infinite"),
        ([[np.inf]], "infinite"),
        (np.array([[-np.inf, "a"]], dtype=object), "infinite"),
        (np.empty((0, 2)), "at least one row"),
        (np.zeros(3), "table"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "distinct names"),
        (pd.DataFrame({"a": [[1], [2]]}), "numbers or labels"),
    ],
)
def test_rows_that_make_no_domain_are_refused(X, message):
    with pytest.raises(ValueError, match=message):
        Box.from_rows(X)


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_shards_merge_to_the_domain_of_the_whole(cut):
    X = FRAME.assign(late=[None, None, None, "z"], far=[np.nan, np.nan, 5.0, 7.0])
    merged = Domain.merge([Domain.of(X[:cut]), Domain.of(X[cut:])])
    assert merged == Domain.of(X)


def test_columns_are_found_by_name_and_then_by_position():
    domain = Domain.of(FRAME)
    assert [domain.axis(key) for key in ("sex", 2, np.int64(2), -4)] == [2] * 4
    assert Domain.of(TABLES["integer names"]).axis(0) == 1
    for bad in (6, True, 1.0, None, ["sex"]):
        with pytest.raises(ValueError, match="no column"):
            domain.axis(bad)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"hour": (1, 2)}, "Did you mean 'hours'"),
        ({"hours": (2, 1)}, "low above high"),
        ({"hours": (0, np.inf)}, "finite"),
        ({"hours": (np.nan, 1)}, "finite"),
        ({"hours": {1, np.inf}}, "infinite"),
        ({"hours": (1, 2, 3)}, "pair"),
        ({"sex": ["F", "M"]}, "set of the allowed values"),
        ({"sex": {"F", "X"}}, "'X' in column 'sex', which no training row has"),
        ({"size": {"XXL"}}, "no training row has"),
        ({"sex": set()}, "needs a value"),
        ({"sex": (0, 1)}, "needs a set"),
        ({"hours": {"many"}}, "holds numbers"),
        ({"hours": (1, 2), 0: (1, 3)}, "twice"),
    ],
)
def test_bad_boxes_are_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        Box(columns)._complete(Domain.of(FRAME))


def test_a_box_is_completed_from_the_rows():
    box = Box({"hours": [5, 5], "size": {"L", "S"}, "sex": {"M", None}, 1: {1, 2.5}})
    domain = box._complete(Domain.of(FRAME))
    assert repr(Box._from_domain(domain)) == (
        "Box({'hours': (5.0, 5.0), 'gain': {1.0, 2.5, None}, 'sex': {'M', None}, "
        "'size': {'S', 'L', None}, 'code': {10, 30}, 'owner': {False, True}})"
    )
    rows = Box._from_domain(domain).sample(200, 0)
    assert rows["size"].dtype == SIZES
    assert set(rows["gain"].dropna()) == {1, 2.5}
    assert 0 < rows["sex"].isna().sum() < 50
    assert box.contains(rows.dropna(subset=["gain", "size"])).all()


def test_a_box_from_all_rows_serves_a_fold_that_lacks_a_category():
    assert Box.from_rows(FRAME)._complete(Domain.of(FRAME[:1])).axes[2].labels == ("F", "M")


def test_contains_reads_only_the_named_columns():
    X = FRAME.assign(day=pd.date_range("2020", periods=4))
    assert Box({"hours": (1, 40), "sex": {"M"}}).contains(X).tolist() == [False, True, False, True]
    assert Box({"gain": (0, 1)}).contains(X).tolist() == [True, False, False, True]
    assert Box({1: {2, np.nan}}).contains([[0, 2], [0, 3], [0, np.nan]]).tolist() == [1, 0, 1]


def test_samples_are_uniform_and_in_the_order_of_positions():
    rows = Box({1: (1e9, 1e9 + 1), 0: {1, 2, 5}}).sample(3000, 0)
    assert np.unique(rows[:, 0], return_counts=True)[1] == pytest.approx(1000, abs=100)
    assert np.histogram(rows[:, 1] - 1e9, 3, (0, 1))[0] == pytest.approx(1000, abs=100)
    with pytest.raises(ValueError, match="lacks 0"):
        Box({1: (0, 1)}).sample(1)


def test_a_box_is_a_value():
    box = Box({"a": (0, 1), "b": {"x", float("nan")}})
    same = Box({"b": {None, "x"}, "a": [0.0, 1.0]})
    assert box == same == clone(box) == pickle.loads(pickle.dumps(box)) == eval(repr(box))
    assert hash(box) == hash(same)
    assert Box({"a": (0, 1)}) != Box({"a": {0, 1}})
