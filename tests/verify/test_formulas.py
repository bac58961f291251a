"""Proofs of an error against a formula: what is read, and what must never be "proved"."""

import math
import pickle
import sys

import numpy as np
import pytest
import xgboost as xgb
from scipy.special import erf, expit
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler

from skeverywhere import (
    Approximates,
    Bounded,
    Box,
    Increasing,
    InfeasibleToleranceError,
    Polynomial,
    Relative,
    Spline,
    approximate,
    export_c,
    verify,
)
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere._readers.formula import trace

LINE, SQUARE = Box({0: (0, 1)}), Box({0: (0, 1), 1: (0, 1)})
NAMED = Box({"a": (0, 1), "b": (0, 1)})
POINTS = np.linspace(0, 1, 50_001)[:, None]
PLACE = 0.31415926


def exp(X):
    return np.exp(X[:, 0])


def spike(x, width=1e-8):
    return np.exp(-(((x - PLACE) / width) ** 2))


def verdict(model):
    return model.certificate_.verdicts["function"]


@pytest.fixture(scope="module")
def fitted():
    return approximate(exp, LINE, 1e-6)


def judged(model, function, tolerance=1e-6, box=LINE):
    return verify(model, Approximates(function, tolerance), box, max_evaluations=1000)


@pytest.mark.parametrize(
    ("curve", "tolerance", "model"),
    [
        (np.exp, 1e-10, None),
        (np.exp, Relative(1e-7), None),
        (erf, "smallest", Polynomial(6)),
        (np.sin, Relative(1e-3, minimum=1e-5), None),
        (np.sqrt, 0.03, None),
        (lambda x: np.sqrt(1 - x * x), 0.03, None),
        (np.arcsin, 0.03, None),
        (lambda x: np.where(x < 0.3, x, 0.02 + x**2 / 0.3), 0.03, None),
        (lambda x: np.tanh(5 * x), 1e-2, Spline(12, 1)),
        (lambda x: 1 / (x + 0.1), Relative(1e-3), Spline(30, 3)),
    ],
)
def test_the_bound_is_just_above_the_worst_error(curve, tolerance, model):
    fit = approximate(lambda X: curve(X[:, 0]), LINE, tolerance, model=model)
    x = np.vstack([POINTS, verdict(fit).rows])
    y = curve(x[:, 0])
    scales = tolerance(None, y) / tolerance.fraction if isinstance(tolerance, Relative) else 1
    worst = (abs(fit.predict(x) - y) / scales).max()
    assert verdict(fit).status == "proved" and "error is at most" in repr(verdict(fit))
    assert worst <= verdict(fit).bound <= 1.1 * worst
    assert verdict(fit).bound <= getattr(fit.tolerance, "fraction", fit.tolerance)


def test_kinks_along_planes_are_proved():
    cube = Box(dict.fromkeys(range(3), (0, 1)))
    fit = approximate(lambda X: X.max(axis=1), cube, 0.1, max_evaluations=8000)
    rows = cube.sample(20_000, random_state=0)
    assert verdict(fit).status == "proved"
    assert abs(fit.predict(rows) - rows.max(axis=1)).max() <= verdict(fit).bound


def test_a_column_with_a_set_of_values_and_a_clipped_model():
    def function(X):
        return np.where(X.n == 2, 1, X.x) ** 2

    box = Box({"x": (0, 1), "n": {1, 2, 5}})
    fit = approximate(function, box, 1e-3, constraints={"range": Bounded(0, 1)})
    assert verdict(fit).status == "proved"


def test_a_model_behind_a_scaler_and_a_link():
    x = 100 + 10 * POINTS[::500]
    box, options = Box({0: (100, 110)}), {"preprocessor": StandardScaler(), "alpha": 0}
    counts = Regressor(None, loss="poisson", **options).fit(x, np.exp(x[:, 0] / 10 - 10))
    found = judged(counts, lambda X: np.exp(X[:, 0] / 10 - 10) + 0.01, 0.02, box)
    assert (found.status, found.bound) == ("proved", pytest.approx(0.0102, abs=3e-4))
    labels = Classifier(None, **options).fit(x, np.arange(len(x)) % 20 + x[:, 0] > 115)
    worst = abs(labels.predict_proba(x)[:, 1] - expit(x[:, 0] - 105)).max()
    found = judged(labels, lambda X: expit(X[:, 0] - 105), 0.9, box)
    assert found.status == "proved" and worst <= found.bound <= 1.1 * worst


@pytest.mark.parametrize(
    "model", [LinearRegression(), xgb.XGBRegressor(booster="gblinear", base_score=0, n_jobs=1)]
)
def test_the_bound_allows_for_a_line_that_computes_in_float32(model):
    rows = np.random.default_rng(0).uniform(10, 11, (2000, 2)).astype(np.float32)
    model = clone(model).fit(rows, rows[:, 0] - 0.7 * rows[:, 1])
    coef, intercept = np.ravel(model.coef_).astype(float), float(np.ravel(model.intercept_)[0])

    def function(X):
        return X @ coef + intercept

    worst = abs(model.predict(rows) - function(rows)).max()
    found = judged(model, function, worst + 1e-3, Box.from_rows(rows))
    assert found.status == "proved" and worst <= found.bound
    assert judged(model, function, 0.999 * worst, Box.from_rows(rows)).status != "proved"


@pytest.mark.parametrize(
    "flaw",
    [
        spike,
        lambda x: -1e-5 * spike(x, 1e-11),
        lambda x: np.where(abs(x - PLACE) < 1e-9, 1, 0),
        lambda x: np.maximum(0, 1 - 1e8 * abs(x - PLACE)),
        lambda x: 1e-20 / ((x - PLACE) ** 2 + 1e-20),
    ],
)
def test_a_spike_is_refuted_with_its_row(fitted, flaw):
    def function(X):
        return exp(X) + flaw(X[:, 0])

    found = judged(fitted, function)
    assert found.status == "refuted" and found.rows.item() == pytest.approx(PLACE, abs=1e-6)
    assert abs(fitted.predict(found.rows) - function(found.rows)) > 1e-6


def test_a_spike_in_two_columns_is_refuted():
    def function(X):
        return X.sum(axis=1) + spike(X[:, 0]) * spike(1 - X[:, 1])

    plane = approximate(lambda X: X.sum(axis=1), SQUARE, 1e-3)
    assert judged(plane, function, 1e-3, SQUARE).status == "refuted"


def test_the_proof_s_counterexample_reaches_the_fit():
    def function(X):
        return X[:, 0] + 0.15 * spike(X[:, 0])

    fit = approximate(function, LINE, 0.1, model=Polynomial(1))
    assert verdict(fit).status == "proved"
    assert fit.predict([[PLACE]]) >= PLACE + 0.05
    with pytest.raises(InfeasibleToleranceError):
        approximate(function, LINE, 0.05, model=Polynomial(1))


@pytest.mark.parametrize(
    "flaw",
    [
        lambda x: 1e-17 / (x - 1 - 1e-13),  # A pole just outside.
        lambda x: 1e-25 / (x - PLACE),
        lambda x: 1e-25 * np.tan(3 * x),
        lambda x: 1e-25 * np.log(abs(x - PLACE)),
        lambda x: 0 * np.sqrt(abs(x - PLACE) - 1e-14),  # It is undefined in a narrow gap.
        lambda x: (x + 1e12) - 1e12 - x,
        lambda x: 1e-3 * ((x + 1e17) - 1e17),  # Floating point sees nothing of this one.
        lambda x: np.where(x == PLACE, 1, 0),
    ],
)
def test_poles_and_cancellation_are_not_proved(fitted, flaw):
    try:
        with np.errstate(all="ignore"):
            outcome = judged(fitted, lambda X: exp(X) + flaw(X[:, 0])).status
    except ValueError as error:
        outcome = str(error)
    assert outcome in ("refuted", "searched") or "Narrow the domain" in outcome


def test_a_pole_outside_that_does_no_harm_is_proved(fitted):
    assert judged(fitted, lambda X: exp(X) + 1e-17 / (X[:, 0] - 1 - 1e-9)).status == "proved"


def in_place(X):
    total, half = np.zeros(len(X)), X[:, 0]
    X /= 2
    for k in range(3):
        total += k * half**k
    total[X[:, 1] > 0.2] = 7
    return total


def with_a_new_column(X):
    X = X.copy()
    X["c"] = X.a * X["b"]
    return (X[["c", "a"]] ** 2).sum(axis=1) + np.exp(X)["b"]


def by_attribute(X):
    X.a += X.b
    return X["a"]


def replaced(X):
    old = X.iloc[:, 0]
    X["a"] = 2 * X["b"]
    return old + X["a"]


def uncopied(X):
    x, is_high = X[:, 0].astype(float, copy=False), (X[:, 1] > 0.5).astype(float, copy=False)
    x += is_high + is_high
    return X[:, 0]


def row_by_row(X):
    totals = []
    for a, b in X:
        a += b
        totals.append(a)
    return totals


@pytest.mark.parametrize(
    ("function", "box"),
    [
        (in_place, SQUARE),
        (by_attribute, NAMED),
        (replaced, NAMED),
        (uncopied, SQUARE),
        (row_by_row, SQUARE),
        (lambda X: (X.to_numpy() if hasattr(X, "columns") else X)[:, 0], SQUARE),
        (lambda X: np.exp(np.asarray(X) @ [1, -2]) ** 0.5, SQUARE),
        (lambda X: np.linalg.norm(X - [0.3, 0.6], axis=1, keepdims=True), SQUARE),
        (lambda X: X.prod(axis=1) + X.mean(axis=-1) - X.max(axis=1) + np.min(X.T, 0), SQUARE),
        (lambda X: np.polyval([1, 2, 3], X[:, 0]) + X.dot(np.array([1, 2])), SQUARE),
        (lambda X: np.polynomial.polynomial.polyval(X[:, 1], [1, 2, 3]), SQUARE),
        (lambda X: np.column_stack([X[:, 1], 2 ** X[:, 0]]).clip(0.5, 1.5).sum(1), SQUARE),
        (lambda X: (X > 0.5).sum(axis=1) + ((X[:, 0] < 0.2) | ~(X[:, 1] <= 0.7)), SQUARE),
        (lambda X: np.select([X[:, 0] < 0.2, X[:, 1] < 0.5], [1, X[:, 0]], 3), SQUARE),
        (lambda X: np.array([np.sin(a) * b for a, b in X]), SQUARE),
        (lambda X: [np.hstack([b, a]) @ [1, 3] for a, b in X], SQUARE),
        (lambda X: np.full(len(X), 2.5), SQUARE),
        (with_a_new_column, NAMED),
        (lambda X: erf(X["a"].to_numpy()) / (1 + X.values[:, 1]) + X.iloc[:, 0], NAMED),
        (lambda X: X.a.clip(upper=0.5).pow(2) + X.b.where(X.a > 0.3, 1).abs(), NAMED),
    ],
)
def test_a_traced_formula_has_the_function_s_values(function, box):
    domain, points = box._to_domain(None), np.random.default_rng(0).random((200, 2))
    formula = trace(function, domain)
    assert not isinstance(formula, str), formula
    np.testing.assert_allclose(formula(points), np.ravel(function(domain.rows(points))), 1e-13)


def looping(X):
    y = exp(X)
    for i in range(len(X)):
        if abs(X[i, 0] - PLACE) < 1e-12:
            y[i] += 1
    return y


def forgiving(X):
    try:
        return exp(X) + spike(np.asarray(X[:, 0], dtype=float), 1e-12)
    except TypeError:
        return exp(X)


def aliased(X):
    extra = np.zeros(len(X))
    np.add(extra, spike(X[:, 0], 1e-12), out=extra)
    return exp(X) + extra


def compared(X):
    peak = np.zeros(len(X))
    np.maximum(peak, spike(X[:, 0], 1e-12), out=peak)
    return exp(X) + (peak > 0.5)


def through_a_view(X):
    parts = np.zeros((len(X), 2))
    last = parts[:, 1]
    last += spike(X[:, 0], 1e-12)
    return exp(X) + np.nansum(parts, axis=1)


def with_a_fallback(X):
    try:
        return exp(X) + spike(X[:, 0], 1e-12).round(3)
    except AttributeError:
        return exp(X)


def on_a_series(X):
    return X["a"] + (X["a"].between(PLACE, PLACE) if hasattr(X["a"], "between") else 0)


def on_a_view(X):
    column = X.iloc[:, 0]
    column += 1
    return X["a"]


@pytest.mark.parametrize(
    ("function", "words"), [(on_a_series, "between"), (on_a_view, "read-only")]
)
def test_what_a_frame_may_do_in_another_way_is_not_read(function, words):
    assert words in trace(function, NAMED._to_domain(None))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (looping, "a branch on a value"),
        (forgiving, "plain numbers"),
        (aliased, "overwritten"),
        (compared, "overwritten"),
        (through_a_view, "overwritten"),
        (with_a_fallback, "'round'"),
        (lambda X: [math.exp(x) for x in X[:, 0]], "plain numbers"),
        (lambda X: np.interp(X[:, 0], POINTS[:, 0], exp(POINTS)), "interp"),
        (lambda X: exp(X) + np.floor(X[:, 0] / 2), "floor"),
        (lambda X: exp(X).astype(np.float32), "float32"),
        (lambda X: exp(X) + 0 * X.mean(), "over the rows"),
        (lambda X: exp(X) + ((X[:, 0] > 2) + (X[:, 0] > 3)), "add of booleans"),
        (lambda X: exp(X) + 0 * X.nbytes, "'nbytes'"),
        (lambda X: exp(X) + 1e-9 * isinstance(X, np.ndarray), "treats all rows alike"),
        (lambda X: exp(X) + 1e-9 * (X - X.mean(axis=0))[:, 0], "treats all rows alike"),
        (lambda X: exp(X) + 1e-9 * np.random.default_rng(0).random(len(X)), "on every call"),
    ],
)
def test_what_is_no_formula_is_searched_and_the_reason_is_named(fitted, function, words):
    found = judged(fitted, function)
    assert (found.status, math.isnan(found.bound)) == ("searched", True)
    assert words in found.reason


@pytest.mark.parametrize("is_formula", [False, True])
@pytest.mark.parametrize("budget", [20, 300])
@pytest.mark.filterwarnings("ignore:Only .* evaluations were left")
def test_reading_a_function_costs_no_evaluations(budget, is_formula):
    counts, log = [], []

    def function(X):
        counts.append(len(X))
        log.append(X)
        return exp(X if is_formula else np.asarray(X, dtype=float))

    found = verdict(approximate(function, LINE, 0.05, max_evaluations=budget))
    assert found.status == ("proved" if is_formula else "searched")
    assert sum(counts) <= budget
    assert len(np.vstack(log)) == sum(map(len, pickle.loads(pickle.dumps(log))))
    assert len(np.vstack(log)) == found.n_evaluations


def test_without_flint_the_reason_says_what_to_install(fitted, monkeypatch):
    monkeypatch.setitem(sys.modules, "flint", None)
    found = judged(fitted, exp)
    assert found.status == "searched" and "pip install python-flint" in found.reason


def test_a_fit_gives_up_on_a_slow_proof_and_verify_goes_on(monkeypatch):
    def function(X):
        return np.sin(20 * X[:, 0] * X[:, 1]) ** 2 + np.cos(20 * X[:, 0] * X[:, 1]) ** 2

    monkeypatch.setattr("skeverywhere._verify.formula.WORK", 10**6)
    fit = approximate(function, SQUARE, 1e-9, model="linear")
    assert verdict(fit).status == "searched" and "boxes ran out" in verdict(fit).reason
    assert judged(fit, function, 1e-9, SQUARE).status == "proved"


def test_a_hopeless_proof_ends_early(monkeypatch):
    def function(X):
        return np.sin(1e4 * X[:, 0] * X[:, 1]) ** 2 + np.cos(1e4 * X[:, 0] * X[:, 1]) ** 2

    monkeypatch.setattr("skeverywhere._verify.formula.WORK", 3 * 10**7)
    assert "time_limit" in verdict(approximate(function, SQUARE, 1e-6, model="linear")).reason


def test_a_proof_that_runs_out_of_time_claims_nothing(fitted):
    found = verify(fitted, Approximates(exp, 1e-6), max_evaluations=100, time_limit=1e-9)
    assert found.status == "searched" and "time ran out" in found.reason


@pytest.mark.parametrize(
    ("curve", "ends", "tolerance"),
    [
        (expit, (-60, 60), 1e-4),
        (np.sqrt, (0, 1), 1e-4),
        (np.log, (1e-6, 1), 1e-3),
        (np.sqrt, (1e-6, 1), Relative(1e-3)),
        (lambda x: 1 / (1 + 25 * x**2), (-1, 1), 1e-3),  # A polynomial would need degree 32.
    ],
)
def test_knots_follow_the_error(curve, ends, tolerance):
    fit = approximate(lambda X: curve(X[:, 0]), Box({0: ends}), tolerance)
    x = ends[0] + np.ptp(ends) * np.vstack([POINTS, POINTS**6]).clip(0, 1 - 1e-15)
    scales = curve(x[:, 0]) if isinstance(tolerance, Relative) else 1
    assert (fit.certificate_.status, verdict(fit).status) == ("optimal", "proved")
    assert (abs(fit.predict(x) - curve(x[:, 0])) / scales).max() <= verdict(fit).bound
    assert len(fit.model.knots[0]) < 60
    assert clone(fit).model.knots == fit.model.knots


def test_knots_serve_a_black_box_with_a_shape_in_two_columns():
    def function(X):
        a, b = np.asarray(X, dtype=float).T
        return np.tanh(60 * a - 30) * (1 + b)

    fit = approximate(function, NAMED, 0.01, constraints={"up": Increasing("a")})
    rows = NAMED.sample(20_000, random_state=0)
    assert fit.model.interactions == [("a", "b")] and len(fit.model.knots["b"]) == 2
    assert (verdict(fit).status, fit.certificate_.verdicts["up"].status) == ("searched", "proved")
    assert abs(fit.predict(rows) - function(rows)).max() <= 0.01


def test_exported_c_keeps_the_proof_apart_from_its_rounding():
    def comment(function):
        fit = approximate(function, LINE, 1e-3)
        return fit, " ".join(export_c(fit).partition("*/")[0].replace("*", "").split())

    fit, text = comment(exp)
    assert f"{verdict(fit).reason}." in text and text.index("Proved") < text.index("Rounding:")
    assert "may not be" not in text and "may not be" in export_c(fit, domain=Box({0: (0, 2)}))
    assert "Proved" not in comment(lambda X: exp(np.asarray(X, dtype=float)))[1]


def test_knots_are_found_within_a_budget():
    fit = approximate(lambda X: expit(X[:, 0]), Box({0: (-60, 60)}), 1e-3, max_evaluations=2000)
    assert verdict(fit).status == "proved" and verdict(fit).n_evaluations <= 2000


def test_no_spline_crosses_a_jump():
    with pytest.raises(InfeasibleToleranceError, match="up to degree 40") as caught:
        approximate(lambda X: np.asarray(X, dtype=float)[:, 0] > 0.3, LINE, 0.1)
    assert "No spline" in caught.value.__notes__[0]


def test_a_spline_bends_at_the_knots_that_it_is_given():
    x, model = POINTS[::500], Spline(degree=1, smoothing=1e-15, knots={0: [0.3, 7]})
    fit = Regressor(None, model=model).fit(x, abs(x[:, 0] - 0.3))
    np.testing.assert_allclose(fit.predict(POINTS), abs(POINTS[:, 0] - 0.3), atol=1e-9)


@pytest.mark.parametrize("knots", [[0.5], {0: 0.5}, {0: [np.nan]}, {0: ["a"]}, {"x": [0.5]}])
def test_bad_knots_are_refused(knots):
    with pytest.raises(ValueError, match=r"knots must be|'x'"):
        Regressor(model=Spline(knots=knots)).fit(POINTS[::500], exp(POINTS[::500]))
