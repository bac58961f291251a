"""The audit, against counts taken from `predict`."""

import html
import pickle
import re
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import binomtest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import skeverywhere as sk
from skeverywhere import audit

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.uniform(size=(500, 2)), columns=["a", "<i>$b$"])
TARGETS = np.sin(3 * ROWS.a) + ROWS["<i>$b$"] + RNG.normal(0, 0.1, 500)
X, y, X_test, y_test = ROWS[:100], TARGETS[:100], ROWS[100:], TARGETS[100:]
STEP = sk.Shift("a", 0.1)
MARKUP = "</th><script>温"


def regressor(tolerance=None, **constraints):
    return sk.PointwiseConstrainedRegressor(tolerance, constraints=constraints)


def text(report):
    return " ".join(str(report).split())


@pytest.fixture(scope="module")
def model():
    constraints = {
        "steady": sk.Invariance(STEP, 0.2, gamma=1),
        "cases": sk.RequiredCases(X[:3], y[:3], 0.3),
        MARKUP: sk.Increasing("<i>$b$"),
    }
    return regressor(0.15, **constraints).set_params(model="spline").fit(X, y)


def test_the_table_counts_what_predict_shows(model):
    def excess(X, y):
        change = model.predict(STEP(X)) - model.predict(X)
        return {"tolerance": abs(model.predict(X) - y) - 0.15, "steady": abs(change) - 0.2}

    table = audit(model, X_test, y_test, confidence=0.9).to_frame()
    assert list(table.index) == ["tolerance", "steady", "cases", MARKUP]
    assert list(table["gamma"]) == [5, 1, np.inf, np.inf]
    for name, train in excess(X, y).items():
        count, row = (excess(X_test, y_test)[name] > 0).sum(), table.loc[name]
        assert count and (row.test_violated, row.test_rate) == (count, count / 400)
        bound = binomtest(count, 400, alternative="less").proportion_ci(0.9).high
        assert row.test_upper_bound == pytest.approx(bound)
        assert (row.train_rows, row.train_violated) == (100, (train > 0).sum())
        assert row.train_max_violation == pytest.approx(train.max())
    assert table.loc["cases", "train_rows"] == 3
    assert table["test_upper_bound"].isna().tolist() == [False, False, True, True]
    assert table["verdict"].dropna().to_dict() == {MARKUP: "proved"}


def test_the_notes_bound_the_error_and_the_rows_that_no_verdict_covers(model):
    found = text(audit(model, X_test, y_test))
    stated = float(re.search(r"the error will be at most (\S+),", found)[1])
    assert 0 <= stated - abs(model.predict(X_test) - y_test).max() < 1e-4
    outside = ((X.min() > X_test) | (X.max() < X_test)).any(axis=1).sum()
    assert f"{outside} of 400 held-out rows lie outside the domain" in found
    assert "Caution" not in found
    found = text(audit(model, X, y))
    assert "Caution" in found and "takes 299 held-out rows" in found


def test_the_page_says_what_the_text_says_and_keeps_names_as_text(model):
    report = pickle.loads(pickle.dumps(audit(model, X_test, y_test)))
    page = report.to_html()
    assert page.isascii() and "<script" not in page and "<i>" not in page
    pieces = re.findall(r"<(?:th|td|p|li)\b[^>]*>([^<]+)", page)
    assert MARKUP in map(html.unescape, pieces)
    assert all(html.unescape(piece) in text(report) for piece in pieces)


def test_a_verdict_stays_with_the_requirement_that_was_fitted():
    model = regressor(cap=sk.Bounded(upper=3)).fit(X, y).set_params(constraints__cap__upper=0)
    table = audit(pickle.loads(pickle.dumps(model)), X_test, y_test).to_frame()
    assert table.loc["cap", ["asks", "verdict"]].tolist() == ["Bounded(upper=3)", "proved"]


def test_a_surrogate_keeps_its_requirement_when_its_function_is_dropped():
    def simulator(rows):  # A local function cannot be pickled.
        return np.exp(rows["a"])

    model = sk.approximate(simulator, sk.Box({"a": (0, 1)}), 1e-3)
    model = pickle.loads(pickle.dumps(model.set_params(constraints=None)))
    row = audit(model, X_test[["a"]], simulator(X_test)).to_frame().loc["function"]
    assert row.asks == "Approximates(function='simulator', tolerance=0.001)"
    assert row.verdict == "proved"
    assert abs(model.predict(X_test[["a"]]) - simulator(X_test)).max() <= row.worst <= 1e-3


@pytest.mark.parametrize("table", [pd.DataFrame, np.asarray, lambda X: pl.DataFrame(dict(X))])
def test_a_refutation_shows_rows_that_reproduce_it(table):
    model = regressor(cap=sk.Bounded(upper=3)).fit(table(X), y)
    verdict = sk.verify(model, sk.Bounded(upper=0))
    certificate = replace(model.certificate_, verdicts={"cap": verdict})
    model._publish(replace(model._result, certificate=certificate))
    report = audit(model, table(X_test), y_test)
    assert '<td class="bad">refuted' in report.to_html()
    for value in np.asarray(verdict.rows).ravel().tolist():
        assert repr(value) in str(report) and repr(value) in report.to_html()


def test_a_search_is_not_called_a_proof():
    squash = make_pipeline(FunctionTransformer(np.tanh), StandardScaler())
    model = regressor(up=sk.Increasing("<i>$b$")).set_params(preprocessor=squash).fit(X, y)
    report = audit(model, X_test, y_test)
    assert "Searched, not proved: no counterexample in" in text(report)
    assert 'class="good"' not in report.to_html()


def test_a_classifier_in_a_pipeline():
    inner = sk.PointwiseConstrainedClassifier(np.log(4), constraints={"up": sk.Increasing(1)})
    labels = np.where(TARGETS > 1.2, "high", "a low")
    model = make_pipeline(StandardScaler(), inner).fit(X, labels[:100])
    report = audit(model, X_test, labels[100:])
    true = model.predict_proba(X_test)[np.arange(400), (labels[100:] == "high").astype(int)]
    assert report.to_frame().loc["tolerance", "test_violated"] == (true < 0.25).sum() > 0
    assert "a probability of at least 0.25 on the true class" in text(report)
    assert "pipeline's last step" in text(report)


def test_a_cross_validated_model_reports_the_gamma_that_it_chose():
    model = sk.PointwiseConstrainedRegressorCV(0.3, [1, 9], cv=2).fit(X, y)
    assert audit(model, X_test, y_test).to_frame().loc["tolerance", "gamma"] == model.gamma_


def test_a_model_without_requirements_claims_none():
    report = audit(regressor().fit(X, y), X_test, y_test)
    assert report.to_frame().empty and "no requirement" in text(report)


def test_only_the_frame_needs_pandas(monkeypatch):
    model = regressor(1).fit(X.to_numpy(), y)
    report = audit(model, X_test.to_numpy(), y_test.to_numpy())
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "0 of 400 violate" in str(report) and "0 of 400 violate" in report.to_html()
    with pytest.raises(ImportError, match="to_frame needs pandas"):
        report.to_frame()


def test_without_targets_it_checks_what_needs_none(model):
    report, whole = audit(model, X_test), audit(model, X_test, y_test).to_frame()
    assert report.to_frame().test_rate.dropna().to_dict() == {"steady": whole.test_rate["steady"]}
    assert "no targets to check it against" in text(report)
    assert "is at most 0.2, in the target's units, when a moves by 0.1" in text(report)


def test_bad_input_is_named(model):
    with pytest.raises(TypeError, match="found Ridge"):
        audit(Ridge().fit(X, y), X_test, y_test)
    with pytest.raises(NotFittedError):
        audit(clone(model), X_test, y_test)
    with pytest.raises(ValueError, match="confidence"):
        audit(model, X_test, y_test, confidence=95)
