"""On messy tables, what is proved holds through `predict`, and what is infeasible is so."""

import itertools
import warnings
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

from skeverywhere import (
    Bounded,
    Box,
    Convex,
    Decreasing,
    Increasing,
    InfeasibleToleranceError,
    PointwiseConstrainedRegressor,
    Polynomial,
    Slope,
    Spline,
    verify,
)
from tests.versions import READS_ANY_FRAME

N = 48
GAPS = [None, np.nan, pd.NA, pd.NaT]
BANDS, GRADES, TOWNS = [1, 2, 5], ["low", "mid", "high", "top"], ["a", "b", "c"]
CONTAINERS = {"pandas": pd.DataFrame.copy, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}
ENCODERS = st.sampled_from(
    [
        OneHotEncoder(sparse_output=False),
        OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
        OneHotEncoder(sparse_output=False, handle_unknown="ignore", drop="first"),
        OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
        ),
    ]
)
ANY_TOWNS = ENCODERS | st.builds(
    make_pipeline, st.just(SimpleImputer(strategy="most_frequent")), ENCODERS
)
SCALERS = st.sampled_from([StandardScaler(), MinMaxScaler(), RobustScaler(), "passthrough"])
SHAPES = st.sampled_from(
    [
        Increasing("x"),
        Decreasing("x"),
        Slope("x", lower=0.1),
        Increasing("band"),
        Increasing("grade"),
    ]
)


class Messy(NamedTuple):
    """Rows in 64 bits with NaN for every gap, and how they were saved."""

    clean: pd.DataFrame
    y: np.ndarray
    dtypes: dict
    gaps: list
    container: str

    def saved(self, rows, gaps=None):
        """Store rows as the table is, or with other gaps in a column of objects."""
        dtypes = self.dtypes if gaps is None else self.dtypes | {"town": object}
        spellings = np.resize(np.array(gaps or self.gaps, dtype=object), len(rows))
        towns = np.where(rows["town"].isna(), spellings, rows["town"].to_numpy(object))
        rows = rows.assign(town=pd.Series(towns, rows.index, object)).astype(dtypes)
        return rows if gaps else CONTAINERS[self.container](rows)

    def grid(self, n_steps):
        """Return every combination of values, with the shape that has an axis for each column."""
        x, has_gap = self.clean["x"], self.clean.isna().any()
        steps = np.linspace(x.min(), x.max(), n_steps)
        steps = steps.round() if "int" in str(self.dtypes["x"]).lower() else steps
        steps = np.unique(pd.Series(steps).astype(self.dtypes["x"]).to_numpy(float))
        values = {
            "x": [*steps, *[np.nan] * int(has_gap["x"])],
            "band": BANDS,
            "grade": [grade for grade in GRADES if grade in set(self.clean["grade"])],
            "town": [*TOWNS, *[np.nan] * int(has_gap["town"])],
        }
        rows = pd.DataFrame(itertools.product(*values.values()), columns=list(values))
        return rows.astype(self.clean.dtypes), tuple(map(len, values.values()))


@st.composite
def tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    container = draw(st.sampled_from(["pandas", "pandas", *["polars", "arrow"] * READS_ANY_FRAME]))
    objects = [object, object] if container == "pandas" else []
    dtypes = {
        "x": draw(st.sampled_from(["float64", "float32", "Float32", "float16", "Int16", *objects])),
        "band": draw(st.sampled_from(["int64", "int8", "float32", "Int64", *objects])),
        "grade": pd.CategoricalDtype(GRADES, ordered=True),
        "town": draw(st.sampled_from(["string", "category", *objects])),
    }
    x = pd.Series(rng.uniform(0, 9, N) + draw(st.sampled_from([0, -4, 100])))
    x = (x.round() if dtypes["x"] == "Int16" else x).astype(dtypes["x"]).astype(float)
    absent = draw(st.sampled_from([*GRADES, None]))
    grades = [grade for grade in GRADES if grade != absent]
    band, grade, town = (rng.permutation(N) % n for n in (3, len(grades), 3 + draw(st.booleans())))
    y = np.sin(x).to_numpy() + sum(rng.normal(size=4)[codes] for codes in (band, grade, town))
    clean = pd.DataFrame(
        {
            "x": x.mask((np.arange(N) % 7 == 0) & draw(st.booleans())),
            "band": np.take(BANDS, band),
            "grade": pd.Series(np.take(grades, grade), dtype=dtypes["grade"]),
            "town": pd.Series(np.array([*TOWNS, np.nan], dtype=object)[town], dtype=object),
        }
    )
    gaps = draw(st.lists(st.sampled_from(GAPS), min_size=1, max_size=2)) if objects else [None]
    return Messy(clean, y, dtypes, gaps if dtypes["town"] is object else [None], container)


@st.composite
def preprocessors(draw, towns=ANY_TOWNS):
    filler = SimpleImputer(strategy=draw(st.sampled_from(["mean", "most_frequent"])))
    parts = [
        ("x", make_pipeline(filler, draw(SCALERS)), ["x"]),
        ("band", draw(ENCODERS | st.just(StandardScaler())), ["band"]),
        ("grade", draw(ENCODERS), ["grade"]),
        ("town", draw(towns), ["town"]),
    ]
    return clone(ColumnTransformer(parts))


def excesses(requirement, rows, shape, f):
    """Return how far the values of f on a grid break a requirement, where positive."""
    if isinstance(requirement, Bounded):
        return np.maximum(f - requirement.upper, requirement.lower - f)
    j, index = list(rows).index(requirement.column), np.arange(len(rows)).reshape(shape)
    lines = np.moveaxis(index, j, 0).reshape(shape[j], -1)
    lines = lines[rows[requirement.column].notna().to_numpy()[lines[:, 0]]]
    before, after = lines[:-1].ravel(), lines[1:].ravel()
    rises, runs = f[after] - f[before], rows["x"].to_numpy()[after] - rows["x"].to_numpy()[before]
    if isinstance(requirement, Convex):
        return -np.diff((rises / runs).reshape(-1, lines.shape[1]), axis=0)
    if isinstance(requirement, Decreasing):
        return rises
    return (0.1 * runs if isinstance(requirement, Slope) else 0) - rises


def assert_holds(model, requirement, table, slack, may_refuse):
    rows, shape = table.grid(21)
    if isinstance(requirement, Bounded):
        assert (
            excesses(requirement, rows, shape, model.predict(table.saved(table.clean))).max() <= 0
        )
    for gaps in [None, *([gap] for gap in GAPS)]:
        try:
            f = model.predict(table.saved(rows, gaps))
        except (TypeError, ValueError):
            assert gaps and may_refuse
        else:
            assert excesses(requirement, rows, shape, f).max() <= slack


MODELS = st.sampled_from(["linear", Spline(4, smoothing=1e-2), Polynomial(1)])


@settings(max_examples=settings().max_examples // 2)
@given(
    tables(),
    st.none() | preprocessors(),
    MODELS,
    SHAPES | st.sampled_from([Bounded(-1, 1), Convex("x")]),
)
def test_what_a_fit_proves_holds_for_every_way_to_store_a_row(table, steps, kind, requirement):
    kind = kind if steps else Spline(4, smoothing=1e-2)
    # Codes in the order of the alphabet leave a grade no room to rise, and polars loses the order.
    assume(getattr(requirement, "column", "") != "grade" or table.container != "polars")
    model = PointwiseConstrainedRegressor(
        None, model=kind, preprocessor=steps, constraints={"it": requirement}
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The columns are collinear|The hard constraints have")
        model.fit(table.saved(table.clean), table.y)
    verdict = model.certificate_.verdicts["it"]
    assert verdict.status != "refuted"
    if verdict.status == "proved":
        assert_holds(model, requirement, table, 1e-11, may_refuse=False)


@settings(max_examples=settings().max_examples // 2)
@given(tables(), preprocessors(), MODELS, SHAPES | st.floats(-0.3, 0.3), st.booleans())
def test_what_verify_proves_through_steps_holds(table, steps, kind, requirement, in_pipeline):
    assume(getattr(requirement, "column", "") != "grade" or table.container != "polars")
    # scikit-learn fits its steps on a category in place of each null of an Arrow dictionary.
    assume(not (in_pipeline and table.container == "arrow" and table.dtypes["town"] == "category"))
    X, last = table.saved(table.clean), PointwiseConstrainedRegressor(None, model=kind)
    model = make_pipeline(steps, last) if in_pipeline else last.set_params(preprocessor=steps)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The columns are collinear|Found unknown categories")
        try:
            f = model.fit(X, table.y).predict(table.saved(table.grid(21)[0]))
        except (TypeError, ValueError):
            assume(False)  # scikit-learn's steps refuse some ways to store a gap.
        if isinstance(requirement, float):  # A bound that nearly holds, or barely does.
            requirement = Bounded(f.min() - requirement, f.max() + requirement)
        if verify(model, requirement, Box.from_rows(X), max_evaluations=600).status == "proved":
            # A Pipeline rounds narrow rows.
            assert_holds(model, requirement, table, 1e-4 * in_pipeline + 1e-11, may_refuse=True)


@settings(max_examples=settings().max_examples // 2)
@given(
    tables(),
    preprocessors(st.just(OneHotEncoder(sparse_output=False))),
    SHAPES,
    st.sampled_from([0.98, 1.02]),
)
def test_what_is_infeasible_is_so_for_cvxpy(table, steps, requirement, factor):
    is_complete = table.clean["grade"].nunique() == len(GRADES) and table.container != "polars"
    assume(requirement.column != "grade" or is_complete)
    (rows, shape), features = table.grid(2), clone(steps).fit(table.clean).transform
    coef, intercept = cp.Variable(features(rows).shape[1]), cp.Variable()
    errors = cp.abs(features(table.clean) @ coef + intercept - table.y)
    holds = excesses(requirement, rows, shape, features(rows) @ coef) <= 0
    least = cp.Problem(cp.Minimize(cp.max(errors)), [holds]).solve(cp.CLARABEL)
    model = PointwiseConstrainedRegressor(
        factor * least, np.inf, preprocessor=steps, constraints={"it": requirement}
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The hard constraints have")
            model.fit(table.saved(table.clean), table.y)
    except InfeasibleToleranceError:
        assert factor < 1
    else:
        assert factor > 1
        assert model.certificate_.feasible
