"""Audits of other libraries' models, against brute force through `predict`."""

import html
import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import skeverywhere as sk
from skeverywhere import audit
from skeverywhere.inspection import RequirementDisplay

RNG = np.random.default_rng(0)
SEX = "<b>sex</b>"
X = pd.DataFrame(
    {
        "income": RNG.integers(0, 12, 300).astype(float),
        "debt": RNG.integers(0, 6, 300).astype(float),
        SEX: RNG.choice(["f", "m"], 300),
    }
)
y = X.income / 3 - X.debt + (X[SEX] == "m") * (X.debt > 3) + RNG.normal(0, 0.5, 300)
NUMBERS = X[["income", "debt"]]


def encoded(model):
    columns = make_column_transformer((OneHotEncoder(), [SEX]), remainder="passthrough")
    return make_pipeline(columns, model)


TREE = encoded(DecisionTreeRegressor(max_depth=6, random_state=0)).fit(X, y)
LINES = np.array([TREE.predict(X.assign(income=float(value))) for value in range(12)]).T
RISES, STEPS = LINES - TREE.predict(X)[:, None], np.arange(12) - X[["income"]].to_numpy()
GRID = sk.Box({"income": set(range(12))})


def chord_gaps():
    """Return how far each row lies above a chord of its own curve."""
    gaps = np.zeros(len(X))
    for i, (x, line) in enumerate(zip(X.income.astype(int), LINES, strict=True)):
        chords = [np.interp(x, [a, b], line[[a, b]]) for a in range(x) for b in range(x + 1, 12)]
        gaps[i] = line[x] - min(chords, default=np.inf)
    return gaps


SWAPPED = TREE.predict(X.assign(**{SEX: np.where(X[SEX] == "m", "f", "m")}))
CASES = {
    "the prediction never falls as income rises": (
        sk.Increasing("income"),
        (-np.sign(STEPS) * RISES).max(axis=1),
    ),
    "changes by at most 1 for each unit that income rises": (
        sk.Slope("income", upper=1),
        (np.sign(STEPS) * RISES - abs(STEPS)).max(axis=1),
    ),
    "the slope of the prediction never falls (it is convex)": (sk.Convex("income"), chord_gaps()),
    f"changing only {SEX} moves the prediction by at most 0.3": (
        sk.Indifferent(SEX, 0.3),
        abs(SWAPPED - TREE.predict(X)) - 0.3,
    ),
    "is never below -3, and the prediction is never above 2": (
        sk.Bounded(-3, 2),
        np.maximum(-3 - TREE.predict(X), TREE.predict(X) - 2),
    ),
    "stays within 2 of the given function's value": (
        sk.Approximates(lambda rows: -rows["debt"].to_numpy(), 2),
        abs(TREE.predict(X) + X.debt.to_numpy()) - 2,
    ),
}


@pytest.mark.parametrize("words", CASES)
def test_the_affected_rows_are_those_of_brute_force(words):
    requirement, excess = CASES[words]
    report = audit(TREE, X, constraints={"r": requirement}, domain=GRID)
    row, affected = report.to_frame().loc["r"], excess[excess > 1e-9]
    assert row.verdict == "refuted" and words in row.statement
    assert 0 < row.affected_rows == len(affected) < len(X)
    assert row.affected_share == pytest.approx(len(affected) / len(X))
    assert [row.median_excess, row.max_excess] == pytest.approx(np.quantile(affected, [0.5, 1]))
    position = int(re.search(r"row (\d+), counted", report.to_html())[1])
    assert row.example[0] == X.iloc[position].to_dict()
    assert excess[position] == pytest.approx(excess.max())
    for value in TREE.predict(pd.DataFrame(row.example)):
        assert f"{value:.4g}" in str(report)


def test_the_display_draws_the_example():
    rising = sk.Increasing("income")
    example = pd.DataFrame(audit(TREE, X, constraints={"r": rising}).to_frame().example["r"])
    display = RequirementDisplay.from_estimator(TREE, rising, X=X, ax=Figure().subplots())
    np.testing.assert_allclose(display.marks, np.c_[example.income, TREE.predict(example)])
    (curve,) = display.curves
    np.testing.assert_allclose(np.interp(example.income, display.grid, curve), display.marks[:, 1])


def test_the_page_is_one_file_of_plain_words_with_a_figure_for_each_requirement():
    model = sk.PointwiseConstrainedClassifier(
        None, model="spline", constraints={"own": sk.Decreasing("income")}
    ).fit(X, np.where(y < -1, "bad", "a good"))
    report = audit(model, X, constraints={"fair": sk.Indifferent(SEX)})
    assert report.to_frame()["verdict"].to_dict() == {"own": "proved", "fair": "refuted"}
    page = pickle.loads(pickle.dumps(report)).to_html()
    assert page == report.to_html() and b"audit_entry" not in pickle.dumps(report)
    assert "the probability of class 'bad' never rises as income rises" in html.unescape(page)
    assert "<td>any number from 0 to 11</td>" in page
    assert not re.search(r"Decreasing\(|Box\(|<b>|<script|src=|href=|url\(|http", page)
    figures = [ElementTree.fromstring(text) for text in re.findall("<svg.*?</svg>", page)]
    assert [len(each.findall("circle")) for each in figures] == [0, 2]
    assert SEX in [text.text for text in figures[1].findall("text")]


def test_a_failure_that_no_real_row_shows_is_said_to_be_so():
    line = LinearRegression().fit(NUMBERS, NUMBERS.income)
    report = audit(
        line, NUMBERS, constraints={"cap": sk.Bounded(upper=20)}, domain=sk.Box({"income": (2, 30)})
    )
    row, text = report.to_frame().loc["cap"], " ".join(str(report).split())
    assert (row.verdict, row.affected_share, row.example) == ("refuted", 0, [])
    outside = (NUMBERS.income < 2).sum()
    assert f"failed at none of {300 - outside} real rows ({outside} more lie outside" in text
    assert f"{outside} of the 300 rows lie outside" in text


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_held_out_rows_with_new_ids_and_later_years_are_tried(container):
    rows = X.assign(id=[f"c{i}" for i in range(300)], year=np.arange(300) // 100)
    columns = make_column_transformer(("passthrough", ["income", "debt", "year"]))
    model = sk.PointwiseConstrainedRegressor(
        preprocessor=columns, constraints={"up": sk.Increasing("income")}
    ).fit(container(rows[:200]), y[:200])
    later, asked = container(rows[200:]), sk.Increasing("debt")
    report = audit(model, later, constraints={"r": asked})
    found = report.to_frame().loc["r"]
    assert found.affected_share == 1
    real, changed = found.example
    assert real == rows.iloc[int(real["id"][1:])].to_dict()
    predictions = model.predict(container(pd.DataFrame([real, changed])))
    assert abs(np.diff(predictions)) == pytest.approx(found.max_excess)
    display = RequirementDisplay.from_estimator(model, asked, X=later, ax=Figure().subplots())
    assert display.marks[:, 1] == pytest.approx(predictions)
    assert "100 of 100 held-out rows lie outside" in " ".join(str(report).split())

    renamed = container(rows[:200].assign(id="new"))
    text = " ".join(str(audit(model, renamed)).split())
    assert " 0 of 200 held-out rows lie outside" in text
    assert f"does not read: {SEX}, id." in text


@pytest.mark.parametrize("is_in_fit", [True, False])
def test_rows_outside_a_given_box_are_not_said_to_have_been_tried(is_in_fit):
    box = sk.Box({"income": (20, 30)})
    model = sk.PointwiseConstrainedRegressor(
        constraints={"up": sk.Increasing("income")}, domain=box if is_in_fit else None
    ).fit(NUMBERS, y)
    asked = {"r": sk.Increasing("debt")}
    report = audit(model, NUMBERS, constraints=asked, domain=None if is_in_fit else box)
    assert report.to_frame().affected_rows["r"] == 0
    assert "so none was tried" in " ".join(str(report).split())


def test_an_effect_of_a_missing_value_is_found_and_drawn():
    rows = NUMBERS.assign(debt=NUMBERS.debt.mask(y > 1))
    model = HistGradientBoostingClassifier(max_iter=3).fit(rows, y > 1)
    report = audit(model, rows, y > 1, constraints={"r": sk.Indifferent("debt")})
    example = pd.DataFrame(report.to_frame().example["r"])
    assert example.debt.isna().sum() == 1 and ">missing</text>" in report.to_html()
    display = RequirementDisplay.from_estimator(
        model, sk.Indifferent("debt"), X=rows, ax=Figure().subplots()
    )
    assert display.marks[:, 0].max() == display.missing_at > 5


@pytest.mark.parametrize("table", [np.asarray, lambda X: pl.DataFrame(dict(X))])
@pytest.mark.parametrize(
    ("model", "label"), [(LogisticRegression(), 2), (LinearSVC(), None)], ids=["three", "no proba"]
)
def test_classifiers_and_containers(model, label, table):
    labels = np.digitize(y, [-2, 0] if label else [0])
    model.fit(rows := table(NUMBERS), labels)
    asked = {"up": sk.Increasing(0, label=label), "down": sk.Decreasing(0, label=label)}
    found = audit(model, rows, labels, constraints=asked).to_frame()
    assert found.verdict["up"] != "refuted" and found.affected_share["down"] == 1


@pytest.mark.parametrize("model", [LogisticRegression(), DecisionTreeClassifier(random_state=0)])
def test_indifference_of_three_classes(model):
    model.fit(NUMBERS, np.digitize(y, [-2, 0]))
    report = audit(model, NUMBERS, constraints={"r": sk.Indifferent("debt")})
    first, second = model.predict_proba(pd.DataFrame(report.to_frame().example["r"]))
    assert abs(first - second).max() > 0.5 and "<svg" in report.to_html()


def test_columns_are_found_by_name():
    asked = {"r": sk.Increasing("income")}
    first, second = (audit(TREE, rows, constraints=asked) for rows in (X, X.iloc[:, ::-1]))
    assert first.to_frame().example["r"] == second.to_frame().example["r"]


def test_a_box_verifies_the_requirements_of_the_fit_again():
    asked = {"near": sk.Approximates(lambda rows: rows["income"] ** 2, 20)}
    model = sk.PointwiseConstrainedRegressor(None, constraints=asked).fit(NUMBERS, X.income**2)
    assert audit(model, NUMBERS).to_frame().verdict["near"] != "refuted"
    wider = sk.Box({"income": (0, 30)})
    assert audit(model, NUMBERS, domain=wider).to_frame().verdict["near"] == "refuted"


@pytest.mark.parametrize(
    ("constraints", "error", "message"),
    [
        (None, TypeError, "Pass constraints="),
        ([sk.Increasing("debt")], TypeError, "must be a dict"),
        ({"m": sk.Monotonic(sk.Shift("debt", 1))}, TypeError, "got Monotonic for 'm'"),
        ({"r": sk.Increasing("incme")}, ValueError, "constraint 'r'.*Did you mean 'income'"),
    ],
)
def test_bad_constraints_are_named(constraints, error, message):
    with pytest.raises(error, match=message):
        audit(TREE, X, constraints=constraints)
