"""What the domain of a fit covers, and what a preprocessor makes of it."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    OneHotEncoder,
    OrdinalEncoder,
    SplineTransformer,
    StandardScaler,
)

from skeverywhere import (
    Bounded,
    Box,
    Convex,
    Increasing,
    Invariance,
    Monotonic,
    Polynomial,
    RequiredCases,
    Shift,
    Slope,
    StayClose,
    verify,
)
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from tests.versions import READS_ANY_FRAME

N = 120
x, k = np.random.default_rng(0).uniform(1, 10, N), np.arange(N) % 4
GRADES = ["low", "mid", "high", "top"]
GAPS = [None, np.nan, pd.NA, pd.NaT]


def fit(X, y, requirement=None, **options):
    named = {} if requirement is None else {"it": requirement}
    return Regressor(None, constraints=named, **options).fit(X, y)


def status(model):
    return model.certificate_.verdicts["it"].status


def encoding(column, *steps):
    return make_column_transformer((make_pipeline(*steps), [column]), remainder="passthrough")


def objects(*values):
    return pd.Series(values, dtype=object)


@pytest.mark.parametrize("owner", ["cases", "invariance", "monotonic", "stay close"])
def test_the_domain_covers_the_rows_of_constraints(owner):
    X = pd.DataFrame({"x": x, "c": np.array(list("abab"))[k]})
    rows = pd.DataFrame({"x": [-3, np.nan, 20], "c": ["a", "new", None]})
    old = make_pipeline(make_column_transformer((SimpleImputer(), ["x"])), LinearRegression())
    options = {
        "cases": {"constraints": {"it": RequiredCases(rows, [0, 0, 0], 100.0)}},
        "invariance": {"constraints": {"it": Invariance(Shift("x", 1), 100.0, X=rows)}},
        "monotonic": {"constraints": {"it": Monotonic(Shift("x", 1), 1.0, X=rows)}},
        "stay close": {"objective": StayClose(old.fit(X, x), rows)},
    }
    model = Regressor(None, model="spline", **options[owner]).fit(X, x)
    assert (
        repr(model.domain_) == "Box({'x': (-3.0, 20.0) or missing, 'c': {'a', 'b', 'new', None}})"
    )


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()], ids=repr)
def test_a_case_beyond_the_rows_does_not_pin_the_nearest_row(preprocessor):
    origin = RequiredCases([[0.0]], [0.0], tolerance=1e-6)
    model = fit(x[:, None], np.sqrt(x), origin, model="spline", preprocessor=preprocessor)
    assert_allclose(model.predict([[0.0], [1.0]]), [0, 1], atol=0.25)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_declared_grade_with_no_rows_keeps_its_place(container):
    def frame(codes):
        X = container(pd.DataFrame({"g": pd.Categorical.from_codes(codes, GRADES, ordered=True)}))
        return X.cast(pl.Enum(GRADES)) if isinstance(X, pl.DataFrame) else X

    model = fit(frame(k % 3), k % 3 + x / 100, Increasing("g"), model="spline")
    assert status(model) == "proved"
    assert np.diff(model.predict(frame(np.arange(4)))).min() >= 0


@pytest.mark.parametrize(
    ("encoder", "n_grades"),
    [
        (OneHotEncoder(handle_unknown="ignore"), 4),
        (OrdinalEncoder(categories=[GRADES]), 4),
        (OneHotEncoder(), 3),
        (OneHotEncoder(drop="first", handle_unknown="ignore"), 3),
    ],
    ids=repr,
)
def test_a_declared_grade_is_covered_unless_the_encoder_objects(encoder, n_grades):
    X = pd.DataFrame({"g": pd.Categorical.from_codes(k % 3, GRADES, ordered=True)})
    model = fit(X, k % 3, Increasing("g"), preprocessor=encoder)
    every = pd.DataFrame({"g": pd.Categorical(GRADES, GRADES, ordered=True)})
    assert model.domain_.contains(every).sum() == n_grades
    assert status(model) == "proved"
    assert np.diff(model.predict(every[:n_grades])).min() >= 0
    assert model.score(X, k % 3) > 0.99


@pytest.mark.parametrize("allowed", [(0, 20), {1.0, 5.0, 10.0}], ids=str)
def test_a_named_column_keeps_the_missing_values_of_the_rows(allowed):
    X, y = pd.DataFrame({"x": np.where(k, x, np.nan)}), np.where(k, x / 10, 3)
    box = Box({"x": allowed})
    assert fit(X, y, Bounded(0, 1), model="spline", domain=box).predict(X[:1])[0] <= 1
    assert verify(fit(X, y, model="spline"), Bounded(upper=2), box).status == "refuted"


CODED = pd.DataFrame({"band": np.array([10, 20, 35, 40])[k], "x": x})
STEPS = np.array([0, 3, 2, 4.0])[k] + x


@pytest.mark.parametrize("dtype", ["int64", "int8", "float32", "Int64", object])
@pytest.mark.parametrize(
    "steps",
    [
        [OneHotEncoder()],
        [OneHotEncoder(handle_unknown="ignore")],
        [OrdinalEncoder()],
        [SimpleImputer(), StandardScaler(), OneHotEncoder()],
    ],
    ids=repr,
)
def test_whole_numbers_that_are_encoded_are_a_set(steps, dtype):
    X = CODED.astype({"band": dtype})
    model = fit(X, STEPS, Increasing("band"), preprocessor=encoding("band", *steps))
    assert "'band': {10, 20, 35, 40}" in repr(model.domain_)
    assert status(model) == "proved"
    assert np.diff(model.predict(X[:4].assign(x=1.0))).min() >= 0
    assert verify(model, Increasing("band"), Box.from_rows(X)).status == "proved"


@pytest.mark.parametrize("last", [LinearRegression(), Regressor(None)], ids=["theirs", "ours"])
def test_a_counterexample_has_whole_numbers_where_the_rows_do(last):
    steps = make_column_transformer((SplineTransformer(), ["x"]), (OneHotEncoder(), ["band"]))
    model = make_pipeline(steps, last).fit(CODED, STEPS)
    verdict = verify(model, Increasing("band"), Box.from_rows(CODED))
    assert verdict.rows["band"].tolist() == [20, 35]


def test_a_set_holds_the_rows_codes_and_an_interval_stays_one():
    steps = encoding("band", OneHotEncoder(handle_unknown="ignore"))
    model = fit(CODED, CODED["band"], preprocessor=steps)
    assert verify(model, Increasing("band"), Box.from_rows(CODED)).status == "proved"
    other = CODED.replace({"band": {20: 38}})  # The encoder does not know it.
    assert verify(model, Increasing("band"), Box.from_rows(other)).status == "refuted"
    typed = Box({"band": (10, 40), "x": (1, 10)})
    assert verify(model, Increasing("band"), typed).status != "proved"


NARROW = {
    "array": lambda v: v[:, None].astype("float32"),
    "half": lambda v: v[:, None].astype("float16"),
    "list": lambda v: list(v[:, None].astype("float32")),
    "pandas": lambda v: pd.DataFrame({"x": v}, dtype="float32"),
    "nullable": lambda v: pd.DataFrame({"x": v}).astype("Float32"),
    "polars": lambda v: pl.DataFrame({"x": v.astype("float32")}),
    "arrow": lambda v: pa.table({"x": v.astype("float32")}),
}


@pytest.mark.parametrize("narrow", NARROW.values(), ids=NARROW)
@pytest.mark.parametrize("requirement", [Slope(0, lower=1), Convex(0)], ids=repr)
def test_narrow_rows_through_a_scaler_give_the_fit_of_wide_ones(narrow, requirement):
    X, options = narrow(x), {"model": "spline", "preprocessor": StandardScaler()}
    model, wide = fit(X, x**2, requirement, **options), np.asarray(X, dtype=float)
    assert status(model) == "proved"
    assert model.score(X, x**2) > 0.999
    assert_allclose(model.predict(X), fit(wide, x**2, requirement, **options).predict(wide), 1e-10)


def test_a_proof_through_a_pipeline_allows_for_the_rounding_of_float32():
    X = (1000 + x[:, None]).astype("float32")
    model = make_pipeline(MaxAbsScaler(), Regressor(None, alpha=0)).fit(X, x)
    exact = model.predict(X.astype(float))
    assert abs(model.predict(X) - exact).max() > 1e-6
    tight = Bounded(exact.min() - 1e-7, exact.max() + 1e-7)
    assert verify(model, tight, Box.from_rows(X.astype(float))).status == "proved"
    assert verify(model, tight, Box.from_rows(X)).status == "searched"


LABEL_STEPS = {
    "imputed codes": [
        SimpleImputer(strategy="most_frequent"),
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
    "indicators": [OneHotEncoder(handle_unknown="ignore")],
    "one dropped": [OneHotEncoder(handle_unknown="ignore", drop="first")],
}


@pytest.mark.parametrize("steps", LABEL_STEPS.values(), ids=LABEL_STEPS)
@pytest.mark.parametrize("trained", [[None], [np.nan], GAPS], ids=str)
def test_every_spelling_of_missing_is_one_value_to_a_fit(steps, trained):
    labels = np.where(k < 3, np.array(list("abc?"))[k], np.resize(objects(*trained).repeat(4), N))
    X = pd.DataFrame({"x": x, "c": objects(*labels)})
    model = fit(X, x + 3 * k, Increasing("x"), preprocessor=encoding("c", *steps))
    assert status(model) == "proved"
    rows = [pd.DataFrame({"x": [5.0], "c": objects(gap)}) for gap in GAPS]
    rows += [rows[0].astype({"c": kind}) for kind in ("string", "category", float)]
    if READS_ANY_FRAME:
        rows += [make({"x": [5.0], "c": [None]}) for make in (pl.DataFrame, pa.table)]
    assert_allclose([model.predict(row)[0] for row in rows], model.predict(X[3:4].assign(x=5.0))[0])


@pytest.mark.parametrize("sought", [np.nan, None], ids=str)
def test_an_imputer_finds_none(sought):
    def predictions(gap, missing_values):
        X = pd.DataFrame({"x": x, "c": objects(*np.resize(objects("a", "a", "b", gap), N))})
        imputer = SimpleImputer(strategy="most_frequent", missing_values=missing_values)
        return fit(X, x + k, preprocessor=encoding("c", imputer, OneHotEncoder())).predict(X)

    assert_allclose(predictions(None, sought), predictions("a", np.nan))


@pytest.mark.parametrize("kind", ["linear", "spline", Polynomial(1)], ids=str)
@pytest.mark.parametrize("inside", [False, True], ids=["pipeline", "preprocessor"])
@pytest.mark.filterwarnings("ignore:The columns are collinear")
def test_a_proof_through_steps_covers_every_spelling_of_missing(kind, inside):
    X = pd.DataFrame({"x": x, "c": objects(*np.resize(objects("a", "b", None, np.nan), N))})
    steps, last = encoding("c", OneHotEncoder()), Regressor(None, model=kind)
    model = last.set_params(preprocessor=steps) if inside else make_pipeline(steps, last)
    for odd in (2, 3):
        highest = model.fit(X, x / 10 + 5 * (k == odd)).predict(X).max()
        box = Box.from_rows(X)
        assert verify(model, Bounded(upper=highest - 0.1), box).status != "proved"
        assert verify(model, Bounded(upper=highest + 20), box).status == "proved"
        assert verify(model, Slope("x", -99, 99), box).status == "proved"


def test_a_spelling_that_training_lacked_counts_in_a_proof_through_a_pipeline():
    X = pd.DataFrame({"c": objects(*np.resize(objects("a", "b", "c", np.nan), N))})
    model = make_pipeline(*LABEL_STEPS["imputed codes"], Regressor(None)).fit(X, 1 + 3 * (k % 3))
    assert model.predict(X).min() > 0 > model.predict(pd.DataFrame({"c": objects(None)}))[0]
    assert verify(model, Bounded(lower=0), Box.from_rows(X)).status != "proved"


@pytest.mark.parametrize("preprocessor", [None, MaxAbsScaler()], ids=repr)
@pytest.mark.parametrize("dtype", [float, bool])
def test_a_direction_on_wide_sparse_rows_is_lean(preprocessor, dtype):
    width = 4000
    X = sparse.random_array((N, width), density=0.01, rng=0, format="csr").astype(dtype)
    column = int(X.indices[0])
    tracemalloc.start()
    try:
        model = fit(
            X, x - 9 * X[:, [column]].toarray()[:, 0], Increasing(column), preprocessor=preprocessor
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * width**2  # A quarter of a square matrix.
    assert status(model) == "proved"
    assert model.coef_[column] >= 0


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize(
    "options", [{"constraints": {"up": Increasing("x")}}, {"domain": Box({"x": (0, 1)})}], ids=str
)
def test_a_raw_column_at_the_end_of_a_pipeline_points_to_preprocessor(options, output):
    steps = make_column_transformer((StandardScaler(), ["x"])).set_output(transform=output)
    with pytest.raises(ValueError, match=r"no column 'x'.*Pipeline.*preprocessor="):
        make_pipeline(steps, Regressor(None, **options)).fit(CODED, x)


def test_sparse_rows_span_the_box_of_their_dense_form():
    X = sparse.coo_array(([1.0, 2, -4, 5, 6], ([0, 0, 1, 0, 1], [0, 0, 1, 3, 3])), shape=(2, 4))
    assert Box.from_rows(X) == Box.from_rows(X.toarray())
    assert_array_equal(X.data, [1, 2, -4, 5, 6])
