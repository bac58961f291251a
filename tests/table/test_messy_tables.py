"""Tables as people save them give the clean table's result, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from skeverywhere import (
    Boosting,
    Box,
    Decreasing,
    Increasing,
    Indifferent,
    RequiredCases,
    Swap,
    audit,
    repair,
    verify,
    violation_bound,
)
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere.inspection import contributions
from tests.versions import READS_ANY_FRAME

N = 120
pay, k = np.random.default_rng(0).uniform(1, 9, N).round(2), np.arange(N) % 3
JOBS = pd.DataFrame({"pay": pay, "job": np.array(["Ab", "Cd", "E f"])[k]})
y = pay + 3 * k
ENCODING = make_column_transformer(
    (StandardScaler(), ["pay"]), (OneHotEncoder(handle_unknown="ignore"), ["job"])
)
READERS = {
    "spline": {"model": "spline"},
    "boosting": {"model": Boosting(5)},
    "encoder": {"preprocessor": ENCODING},
    "encoder and requirement": {"preprocessor": ENCODING, "constraints": {"up": Increasing("pay")}},
}
any_reader = pytest.mark.parametrize("options", READERS.values(), ids=READERS)
CONTAINERS = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


def spline(X, target=y, **options):
    return Regressor(None, model="spline", **options).fit(X, target)


@any_reader
@pytest.mark.parametrize(
    "label", [" Ab", "Ab\t", "AB", "Ab.", "cd", "E  f", "E\N{NO-BREAK SPACE}f"]
)
def test_a_label_in_another_spelling_is_refused(options, label):
    model, messy = Regressor(None, **options), JOBS.copy()
    messy.loc[5, "job"] = label
    with pytest.raises(ValueError, match=r"'job' has .* the training rows spell"):
        model.fit(JOBS, y).predict(messy)
    with pytest.raises(ValueError, match=r"'job' has the labels .* differ only in"):
        model.fit(messy, y)


@pytest.mark.parametrize(
    "label", ["Cafe\N{COMBINING ACUTE ACCENT}", "\uff23af\xe9", "\ufeffCaf\xe9"]
)
def test_a_label_in_other_code_points_is_refused(label):
    with pytest.raises(ValueError, match="the training rows spell"):
        spline(JOBS.replace({"job": {"Ab": "Caf\xe9"}})).predict(JOBS.assign(job=label))


def test_a_misspelt_label_in_a_constraints_rows_is_refused():
    cases = RequiredCases(pd.DataFrame({"pay": [1.0], "job": ["ab"]}), [1.0], 1.0)
    with pytest.raises(ValueError, match="'Ab', 'ab'"):
        spline(JOBS, constraints={"cases": cases})


def test_declared_categories_may_differ_in_case_but_not_in_spaces():
    X = pd.DataFrame({"gene": pd.Categorical.from_codes(k, ["AA", "Aa", "aa"])})
    assert spline(X, k).score(X, k) > 0.99
    with pytest.raises(ValueError, match="differ only in"):
        spline(pd.DataFrame({"gene": pd.Categorical.from_codes(k, ["AA", "Aa", "Aa "])}))


@any_reader
@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (k.astype(str), k),
        (pd.Categorical(k.astype(str)), k * 1.0),
        (pd.Categorical(k), k.astype(str)),
        (k.astype(str), (k * 1.0).astype(str)),
        (np.where(k, "True", "False"), k > 0),
    ],
    ids=["text", "categories", "coded", "through floats", "booleans"],
)
def test_codes_that_come_back_as_another_type_are_refused(options, trained, given):
    model = Regressor(None, **options).fit(JOBS.assign(job=trained), y)
    with pytest.raises(ValueError, match=r"Column 'job' has .* (type|spell)"):
        model.predict(JOBS.assign(job=given))


def test_numbers_that_come_back_as_text_are_refused():
    with pytest.raises(ValueError, match=r"'pay' must hold numbers.*'\?'.*NaN"):
        spline(JOBS).predict(JOBS.assign(pay=["?", *pay[1:]]))


DAYS = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(100 * pay, "D"))
AS_TEXT = {
    "question mark": ["?", *map(str, pay[1:])],
    "question mark among numbers": pd.Series(["?", *pay[1:]], dtype=object),
    "question mark among few": ["?", *map(str, k[1:])],
    "decimal comma": [str(v).replace(".", ",") for v in pay],
    "dollars": [f"${v:,.2f}" for v in 1000 * pay],
    "euros": [f"{v:_.0f} €".replace("_", "\N{NARROW NO-BREAK SPACE}") for v in 1000 * pay],
    "accounts": [f"(£{v})" for v in pay],
    "thousands": [f"{v:,.0f}" for v in 1e6 * pay],
    "per cent": [f"{v - 5:.1f}%" for v in pay],
    "exponents": [f"{v:E}" for v in pay],
    "units": [f"{v} kg" for v in pay],
    "whole": [f"{v:.0f}" for v in 100 * pay],
} | {
    form: DAYS.dt.strftime(form)
    for form in ["%F", "%FT%TZ", "%d.%m.%Y", "%m/%d/%y %I:%M %p", "%d-%b-%Y", "%B %d, %Y", "%Y-%m"]
}


@pytest.mark.parametrize("form", AS_TEXT)
def test_numbers_and_dates_as_text_are_refused(form):
    kind = "dates" if "%" in form else "numbers"
    with pytest.raises(ValueError, match=rf"'pay' holds {kind} as text.*categorical"):
        spline(JOBS.assign(pay=AS_TEXT[form]))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize("model", ["spline", Boosting(5)], ids=str)
def test_a_file_with_a_question_mark_is_refused(read, model):
    text = JOBS.assign(pay=AS_TEXT["question mark"]).to_csv(index=False)
    with pytest.raises(ValueError, match=r"'pay' holds numbers as text.*'\?'.*na_values"):
        Regressor(None, model=model).fit(read(io.StringIO(text)), y)


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_declared_postcodes_are_labels(container):
    code = np.arange(N) % 30
    X = container(pd.DataFrame({"post": pd.Categorical([f"{7 * c:05}" for c in code])}))
    assert spline(X, code % 2).score(X, code % 2) > 0.99


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "2", "3"],
        ["0-17", "18-64", "65+"],
        ["5th-6th", "9th", "10th"],
        ["jan", "may", "dec"],
        ["36 months", "60 months", "?"],
        [f"A{i}" for i in range(30)],
    ],
    ids=lambda labels: labels[0],
)
def test_labels_with_digits_stay_labels(labels):
    code = np.arange(N) % len(labels)
    X = pd.DataFrame({"c": np.array(labels)[code]})
    assert spline(X, code % 2).score(X, code % 2) > 0.99


def test_a_selector_of_dtypes_does_not_declare_labels():
    def fitted(columns):
        steps = make_column_transformer((OneHotEncoder(), columns))
        return Regressor(None, preprocessor=steps).fit(JOBS.assign(pay=AS_TEXT["whole"]), y)

    assert fitted(["pay", "job"]).coef_.size > 100
    with pytest.raises(ValueError, match="'pay' holds numbers as text"):
        fitted(make_column_selector(dtype_exclude="number"))


def test_a_preprocessor_may_clean_the_text_itself():
    def clean(X):
        return X.assign(pay=X["pay"].astype(float), job=X["job"].str.lower())

    messy = JOBS.assign(
        pay=pay.astype(str), job=JOBS["job"].where(pay < 5, JOBS["job"].str.upper())
    )
    model = spline(messy, preprocessor=FunctionTransformer(clean))
    assert_allclose(model.predict(messy), spline(JOBS).predict(JOBS))


@pytest.mark.parametrize("model", ["spline", Boosting(5)], ids=str)
def test_a_list_of_mixed_rows_is_read_as_its_frame(model):
    rows, estimator = JOBS.to_numpy().tolist(), Regressor(None, model=model, random_state=0)
    assert_allclose(estimator.fit(rows, y).predict(rows), estimator.fit(JOBS, y).predict(JOBS))
    with pytest.raises(ValueError, match="Column 0 holds numbers as text"):
        estimator.fit(np.array(rows), y)


@pytest.mark.parametrize("options", READERS.values(), ids=READERS)
def test_a_null_in_an_arrow_dictionary_is_missing(options):
    if "preprocessor" in options and not READS_ANY_FRAME:
        pytest.skip("This scikit-learn's ColumnTransformer takes no Arrow table.")
    X = JOBS.assign(job=pd.Categorical.from_codes(k - 1, ["a", "b"]))
    arrow = pa.Table.from_pandas(X)
    arrow = pa.concat_tables([arrow[:7], arrow[7:]])
    model = Regressor(None, **options)
    expected = model.fit(X, y).predict(X)
    assert_allclose(model.predict(arrow), expected)
    assert_allclose(model.fit(arrow, y).predict(arrow), expected, atol=1e-6)
    assert Swap({"job": {"a": "b"}})(arrow)["job"].null_count == N // 3


def test_a_null_among_coded_numbers_is_not_taken_for_one():
    X = pa.table({"n": pa.array([1, 2, None]).dictionary_encode()})
    with pytest.raises(ValueError, match="NaN"):
        Regressor(None).fit(X, [1, 2, 3])


@pytest.mark.parametrize("kind", ["spline", Boosting(5)], ids=str)
def test_a_label_that_training_never_saw_warns(kind):
    model = Regressor(None, model=kind).fit(JOBS, y)
    with pytest.warns(UserWarning, match="never saw: 'Gh' in column 'job'") as caught:
        predicted = model.predict(JOBS.replace({"job": {"Ab": "Gh"}}))
    assert [warning.filename for warning in caught] == [__file__]
    assert_array_equal(predicted[k > 0], model.predict(JOBS)[k > 0])


def test_a_declared_category_with_no_rows_is_in_the_domain_and_does_not_warn():
    X = JOBS.astype({"job": pd.CategoricalDtype(["Ab", "Cd", "E f", "Gh"])})
    model = spline(X, constraints={"up": Increasing("pay")})
    row = X[:1].assign(job="Gh")
    assert model.domain_.contains(row).all()
    assert_allclose(model.predict(row), model.predict(X.assign(pay=pay[0])).mean())
    assert verify(model, Increasing("pay")).status == "proved"


def test_a_selector_sees_the_dtypes_that_the_user_gave():
    X = JOBS.assign(job=JOBS["job"].where(k > 0)).astype({"pay": "float32", "job": "string"})
    steps = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="float32")),
        (OneHotEncoder(), make_column_selector(dtype_include="string")),
    )
    model = Regressor(None, preprocessor=steps, constraints={"up": Increasing("pay")})
    assert model.fit(X, y).score(X, y) > 0.999


def test_targets_in_another_order_are_refused():
    X, Y = JOBS[["pay"]], pd.DataFrame({"low": pay, "high": pay + 9})
    model, swapped = Regressor(1).fit(X, Y), Y[["high", "low"]]
    assert violation_bound(model, X, Y.set_axis(["a", "b"], axis=1)).n_violated == 0
    with pytest.raises(ValueError, match="order of the fit"):
        violation_bound(model, X, swapped)
    with pytest.raises(ValueError, match="order of the fit"):
        Regressor(constraints={"case": RequiredCases(X[:1], swapped[:1], 1)}).fit(X, Y)


WHEN = pd.Series(pd.date_range("2020", periods=N, freq="5h", tz="Asia/Tokyo")).mask(pay > 8)
DATED = {
    "zoned": JOBS.assign(when=WHEN),
    "days": JOBS.assign(when=WHEN.dt.date),
    "durations": JOBS.assign(when=WHEN - WHEN.min()),
}
if READS_ANY_FRAME:
    DATED["polars"] = pl.from_pandas(DATED["zoned"])


@pytest.mark.parametrize("X", DATED.values(), ids=DATED)
def test_dates_that_the_steps_drop_block_no_job(X):
    model, box = make_pipeline(clone(ENCODING), LinearRegression()).fit(X, y), Box.from_rows(X)
    assert box.contains(X).all()
    assert box.sample(20, 0)["when"].dtype == X["when"].dtype
    assert verify(model, Increasing("pay"), box, max_evaluations=100).status == "proved"
    fixed = repair(model, {"down": Decreasing("pay")}, X)
    assert np.ptp(fixed.predict(X)[k == 0]) < 1e-6

    options = READERS["encoder and requirement"]
    fitted = spline(X, **options)
    assert fitted.certificate_.verdicts["up"].status == "proved"
    assert_allclose(fitted.predict(X), spline(JOBS, **options).predict(JOBS))
    assert_allclose(np.asarray(contributions(fitted, X).sum(axis=1)), fitted.predict(X))
    with pytest.raises(ValueError, match="'when' holds dates or times"):
        spline(X)


def test_dates_reach_a_step_in_their_own_time_zone():
    X = DATED["zoned"].dropna()
    hour = FunctionTransformer(lambda rows: rows.when.dt.hour.to_frame())
    model = make_pipeline(hour, LinearRegression()).fit(X, X.when.dt.hour)
    verdict = verify(model, Indifferent("when"), Box.from_rows(X), max_evaluations=1000)
    assert verdict.status == "refuted"
    assert verdict.rows.when.dtype == X.when.dtype
    assert verdict.worst == pytest.approx(np.ptp(verdict.rows.when.dt.hour))


def test_a_box_that_does_not_suit_the_model_says_why():
    model = make_pipeline(clone(ENCODING), LinearRegression()).fit(JOBS, y)
    asked = {"fair": Indifferent("job")}
    with pytest.raises(ValueError, match="'ab', which the training rows spell 'Ab'"):
        audit(model, JOBS, constraints=asked, domain=Box({"job": {"ab", "cd"}}))
    with pytest.raises(ValueError, match="not fitted on: 'target'"):
        audit(model, JOBS.assign(target=y), constraints=asked)
    coded = make_pipeline(OneHotEncoder(), LinearRegression()).fit(k[:, None], y)
    with pytest.raises(ValueError, match="integer codes needs a set"):
        verify(coded, Increasing(0), Box({0: (0, 2)}))
