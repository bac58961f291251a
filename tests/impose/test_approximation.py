"""Approximations of a function, checked on grids and against the theory of best approximation."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial.chebyshev import chebvander
from scipy.optimize import linprog
from scipy.special import erf, expit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV

from examples.benchmarks import functions
from skeverywhere import (
    Approximates,
    Bounded,
    Box,
    Convex,
    Decreasing,
    Increasing,
    InfeasibleToleranceError,
    Polynomial,
    Relative,
    RequiredCases,
    Spline,
    approximate,
    verify,
)
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor

LINE, SQUARE = Box({0: (0, 1)}), Box({0: (0, 1), 1: (0, 1)})
POINTS = np.linspace(0, 1, 20_001)[:, None]
GRID = np.stack(np.meshgrid(*[np.linspace(0, 1, 151)] * 2), axis=-1).reshape(-1, 2)


def exp(X):
    return np.exp(X[:, 0])


def wave(X):
    return 2 + np.sin(3 * X[:, 0]) * np.cos(4 * X[:, 1]) + X[:, 0]


class Counted:
    def __init__(self, function):
        self.function, self.batches = function, []

    def __call__(self, X):
        self.batches.append(X.copy())
        return self.function(X)


def verdict(model):
    return model.certificate_.verdicts["function"]


def minimax_error(x, y, degree, scales=1.0):
    """Solve the discrete problem as a linear program."""
    A, give = chebvander(2 * x - 1, degree), -np.ones((len(x), 1)) * np.reshape(scales, (-1, 1))
    cost = np.r_[np.zeros(degree + 1), 1]
    return linprog(cost, np.block([[A, give], [-A, give]]), np.r_[y, -y], bounds=(None, None)).fun


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(
    "model", [None, Polynomial(8), Spline(degree=3, interactions=[(0, 1)]), "kernel"], ids=repr
)
def test_the_tolerance_holds_on_a_grid(model, relative):
    fit = approximate(wave, SQUARE, Relative(2e-3) if relative else 2e-3, model=model)
    errors = np.abs(fit.predict(GRID) - wave(GRID)) / (wave(GRID) if relative else 1)
    status = "searched" if model == "kernel" else "proved"
    assert (fit.certificate_.status, verdict(fit).status) == ("optimal", status)
    assert errors.max() <= min(2e-3, 1.02 * verdict(fit).worst)
    assert not errors.max() > verdict(fit).bound


def test_a_network_with_a_shape():
    fit = approximate(exp, LINE, 0.03, model="mlp", constraints={"up": Increasing(0)})
    assert fit.certificate_.verdicts["up"].status == "proved"
    assert np.abs(fit.predict(POINTS) - exp(POINTS)).max() <= 0.03


@pytest.mark.parametrize(
    ("curve", "degree"), [(np.exp, 4), (np.exp, 7), (erf, 6), (np.arctan, 11)], ids=str
)
@pytest.mark.parametrize("relative", [False, True])
def test_the_smallest_error_equioscillates(curve, degree, relative):
    def function(X):
        return curve(X[:, 0] + 0.1)

    tolerance = Relative("smallest") if relative else "smallest"
    fit = approximate(function, LINE, tolerance, model=Polynomial(degree))
    errors = (fit.predict(POINTS) - function(POINTS)) / (function(POINTS) if relative else 1)
    peaks = errors[np.abs(errors) > np.abs(errors).max() / 1.01]
    assert np.count_nonzero(np.diff(np.sign(peaks))) >= degree + 1
    assert np.abs(errors).max() <= getattr(fit.tolerance, "fraction", fit.tolerance)


def test_the_smallest_line_through_a_parabola_misses_by_an_eighth():
    fit = approximate(lambda X: X[:, 0] ** 2, LINE, "smallest", model="linear")
    assert 1 / 8 <= verdict(fit).worst <= fit.tolerance <= 1.01 / 8


def test_the_lowest_degree_for_a_thermocouple():
    box = Box(functions.TYPE_K)
    assert approximate(functions.type_k_temperature, box, 0.05).model.degree == 9
    x = POINTS[::20]
    assert minimax_error(x[:, 0], functions.type_k_temperature(20.644 * x), 8) > 0.05


@pytest.mark.parametrize("relative", [False, True])
def test_a_tolerance_out_of_reach_raises_at_once_with_the_smallest(relative):
    function, x = Counted(exp), POINTS[::20]
    with pytest.raises(InfeasibleToleranceError, match="is at least") as caught:
        approximate(function, LINE, Relative(1e-6) if relative else 1e-6, model=Polynomial(2))
    best = minimax_error(x[:, 0], exp(x), 2, exp(x) if relative else 1.0)
    least = caught.value.smallest_tolerance * (1e-6 if relative else 1)
    assert 0.99 * best <= least <= 1.0001 * best
    assert len(function.batches) == 1
    assert len(caught.value.points["function"]) >= 4


@pytest.mark.parametrize(
    ("function", "box", "model"),
    [
        (lambda X: np.sqrt(X[:, 0] + 0.01), LINE, Spline(30, degree=3)),
        (wave, SQUARE, Spline(8, degree=3, interactions=[(0, 1)])),
    ],
)
def test_a_conflict_is_proved_along_a_spline(function, box, model):
    with pytest.raises(InfeasibleToleranceError, match="is at least"):
        approximate(function, box, 1e-7, model=model)


def test_a_requirement_that_the_function_breaks_is_blamed():
    with pytest.raises(InfeasibleToleranceError, match="together with") as caught:
        approximate(exp, LINE, 0.1, constraints={"down": Decreasing(0)})
    assert caught.value.smallest_tolerance == pytest.approx((np.e - 1) / 2, rel=1e-3)
    assert "function itself" in caught.value.__notes__[0]


@pytest.mark.parametrize(("tolerance", "least"), [(0.1, np.e - 2), (Relative(0.1), 10 - 20 / np.e)])
def test_a_function_outside_its_bounds_rules_out_every_degree(tolerance, least):
    with pytest.raises(InfeasibleToleranceError, match=r"function is 2\.71828 at") as caught:
        approximate(exp, LINE, tolerance, constraints={"cap": Bounded(upper=2)})
    assert caught.value.smallest_tolerance == pytest.approx(least)
    assert caught.value.points["cap"].tolist() == [[1.0]]


def test_a_function_just_outside_its_bounds_is_followed():
    fit = approximate(exp, LINE, 0.1, constraints={"cap": Bounded(upper=2.65)})
    assert fit.certificate_.verdicts["cap"].status == "proved"
    assert np.abs(fit.predict(POINTS) - exp(POINTS)).max() <= 0.1


def test_the_degree_found_is_shown_even_if_it_is_the_default():
    assert repr(approximate(lambda X: X[:, 0] ** 3, LINE, 1e-6).model) == "Polynomial(degree=3)"


def test_a_jump_allows_half_its_height():
    fit = approximate(lambda X: X[:, 0] > 0.3, LINE, "smallest", model=Polynomial(3))
    assert fit.tolerance == pytest.approx(0.5, rel=0.02)


def test_a_call_price_keeps_its_shape():
    shape = {"+": Bounded(0), "falls": Decreasing("strike"), "convex": Convex("strike")}
    box = Box(functions.CALL)
    fit = approximate(functions.call_price, box, 0.5, model=Polynomial(7), constraints=shape)
    assert {fit.certificate_.verdicts[name].status for name in shape} == {"proved"}
    rows = box.sample(5000, random_state=0)
    assert np.abs(fit.predict(rows) - functions.call_price(rows)).max() <= 0.5
    assert list(verdict(fit).rows) == ["strike", "volatility"]


def test_categories_need_a_spline():
    box = Box({"x": (0, 1), "kind": {"a", "b"}})
    fit = approximate(lambda X: X.x**2 + (X.kind == "a"), box, 1e-3, model="spline")
    assert fit.predict(pd.DataFrame({"x": [0.5], "kind": ["a"]})) == pytest.approx(1.25, abs=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("budget", [None, 300, 2000])
def test_evaluations_are_batched_distinct_inside_counted_and_limited(budget):
    function = Counted(wave)
    fit = approximate(function, SQUARE, 0.01, max_evaluations=budget)
    rows = np.vstack(function.batches)
    assert len(np.unique(rows, axis=0)) == len(rows) == verdict(fit).n_evaluations
    assert SQUARE.contains(rows).all()
    assert len(function.batches) < len(rows) / 4
    assert len(rows) <= (budget or np.inf)
    assert verdict(fit).worst == pytest.approx(np.abs(fit.predict(rows) - wave(rows)).max())


def test_a_budget_that_runs_out_says_what_was_reached():
    box = Box(functions.BOREHOLE)
    with pytest.warns(ConvergenceWarning, match="worst error found is .* evaluations ran out"):
        fit = approximate(functions.borehole, box, 2.1, model=Polynomial(3), max_evaluations=400)
    assert (fit.certificate_.status, verdict(fit).status) == ("not_converged", "refuted")
    rows = verdict(fit).rows
    assert abs(fit.predict(rows) - functions.borehole(rows)) > 2.1


def test_degrees_that_the_budget_cannot_pay_for_are_not_called_infeasible():
    assert approximate(wave, SQUARE, 1e-3).model.degree > 6
    with pytest.warns(ConvergenceWarning, match="A higher degree needs more evaluations"):
        fit = approximate(wave, SQUARE, 1e-3, max_evaluations=60)
    assert (fit.certificate_.status, verdict(fit).status) == ("not_converged", "refuted")
    assert fit.tolerance == 1e-3


def test_required_cases_that_a_low_degree_cannot_meet_get_a_higher_one():
    x = np.array([[0.0], [0.5], [1.0]])
    fit = approximate(exp, LINE, 0.2, constraints={"ends": RequiredCases(x, exp(x), 1e-6)})
    assert fit.model.degree == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_check_that_the_budget_cut_short_is_named(seed):
    def cone(X):  # The conversion makes it a black box.
        return np.linalg.norm(np.asarray(X, float) - [0.31, 0.62, 0.47, 0.73], axis=1)

    box = Box(dict.fromkeys(range(4), (0, 1)))
    with pytest.warns(ConvergenceWarning, match="evaluations were left to check"):
        approximate(cone, box, 0.3, max_evaluations=300, random_state=seed)
    assert (
        verdict(approximate(exp, LINE, 1e-3, max_evaluations=300, random_state=seed)).worst < 1e-3
    )


@pytest.mark.parametrize("low", [1.001, 1.00001])
def test_the_smallest_relative_error_beside_a_zero_is_near_the_rounding(low):
    x, digits = np.linspace(low, 2, 2001)[:, None], np.finfo(float).eps / np.log(low)
    options = {"model": Polynomial(16)}
    fits = [
        approximate(lambda X: np.log(X), Box({0: (low, 2)}), Relative("smallest"), **options),
        Regressor(Relative("smallest"), np.inf, **options).fit(x, np.log(x[:, 0])),
    ]
    for fit in fits:
        assert fit.certificate_.feasible
        assert np.abs(fit.predict(x) / np.log(x[:, 0]) - 1).max() < 2e-12 + 8 * digits


@pytest.mark.parametrize("tolerance", [1e-13, 1e-14])
def test_a_tolerance_just_above_the_rounding_is_met(tolerance):
    fit = approximate(exp, LINE, tolerance)
    assert np.abs(fit.predict(POINTS) - exp(POINTS)).max() <= tolerance


@pytest.mark.filterwarnings("ignore:The tolerance reached")
@pytest.mark.parametrize("decades", [4, 7, 8, 10])
@pytest.mark.parametrize("smallest", [False, True])
def test_a_relative_tolerance_is_met_over_many_decades(decades, smallest):
    def power(X):
        return 10 ** (decades * X[:, 0])

    tolerance, model = (
        (Relative("smallest"), Polynomial(20)) if smallest else (Relative(1e-3), None)
    )
    fit = approximate(power, LINE, tolerance, model=model)
    assert np.abs(fit.predict(POINTS) / power(POINTS) - 1).max() <= 1e-3
    assert fit.certificate_.status in (("optimal", "local") if decades > 7 else ("optimal",))


def test_a_miss_too_small_to_prove_ends_the_rounds():
    function = Counted(exp)
    with pytest.warns(ConvergenceWarning, match="near the rounding"):
        fit = approximate(function, LINE, 1e-14, model=Polynomial(10))
    assert verdict(fit).status == "refuted" and len(function.batches) < 50


def test_a_function_may_change_its_argument_and_return_a_column():
    def doubled(X):
        X *= 2
        return X**2

    np.testing.assert_allclose(approximate(doubled, LINE, 1e-6).predict([[0.25]]), 0.25)


@pytest.mark.parametrize(
    ("function", "tolerance", "options", "message"),
    [
        (lambda X: np.where(X[:, 0] < 0.5, np.nan, 1), 0.1, {}, "returned nan at"),
        (lambda X: np.full(len(X), np.inf), 0.1, {}, "returned inf at"),
        (lambda X: X[:3, 0], 0.1, {}, "one number for each row"),
        (lambda X: X[:, 0] - 0.3, Relative(0.1), {}, "Give Relative a minimum"),
        (LinearRegression(), 0.1, {}, "pass its predict"),
        (exp, 0, {}, "> 0"),
        (lambda X: exp(40 * X), Relative("smallest"), {"model": Polynomial(8)}, "logarithm"),
        (exp, 1e-15, {}, "finer than the rounding.*Raise it to"),
        (lambda X: exp(40 * X), Relative(1e-3), {}, "finer than the rounding.*logarithm"),
        (exp, "smallest", {}, "needs a model"),
        (exp, "smallest", {"model": "mlp"}, "can be proved only"),
        (exp, 0.1, {"model": Polynomial(20), "max_evaluations": 30}, "at least 42"),
        (exp, 0.1, {"constraints": {"function": Increasing(0)}}, "leaves the name"),
    ],
)
def test_refusals(function, tolerance, options, message):
    with pytest.raises(ValueError, match=message):
        approximate(function, LINE, tolerance, **options)


def test_the_function_s_own_error_passes_through():
    with pytest.raises(ZeroDivisionError):
        approximate(lambda X: 1 // 0, LINE, 0.1)


def test_the_result_is_reproducible_and_can_be_stored_and_refitted():
    fit = approximate(exp, LINE, 1e-4)
    for other in pickle.loads(pickle.dumps(fit)), approximate(exp, LINE, 1e-4):
        np.testing.assert_array_equal(other.predict(POINTS), fit.predict(POINTS))
        assert verdict(other).worst == verdict(fit).worst
    again = clone(fit).fit(POINTS[::2000], exp(POINTS[::2000]))
    assert np.abs(again.predict(POINTS) - exp(POINTS)).max() <= 1e-4


def test_a_fit_to_other_targets_stays_near_the_function_under_a_search():
    x = POINTS[::500]
    near = {"near": Approximates(exp, 0.05)}
    model = Regressor(model=Polynomial(4), constraints=near, domain=LINE)
    search = GridSearchCV(model, {"gamma": [0, 1]}, cv=2).fit(x, exp(x) + 0.2 * np.sin(9 * x[:, 0]))
    assert 0.04 < np.abs(search.predict(POINTS) - exp(POINTS)).max() <= 0.05
    assert search.best_estimator_.constraints_["near"].dual_coef_.min() > 0


def test_a_classifier_stays_near_a_probability():
    def chance(X):
        return expit(4 * X[:, 0] - 2)

    x = POINTS[::100]
    model = Classifier(None, constraints={"near": Approximates(chance, 0.05)}).fit(x, x[:, 0] > 0.7)
    assert 0.04 < np.abs(model.predict_proba(POINTS)[:, 1] - chance(POINTS)).max() <= 0.05


@pytest.mark.parametrize(("tolerance", "status"), [(0.24, "refuted"), (0.26, "proved")])
def test_verify_measures_another_library_s_model(tolerance, status):
    line = LinearRegression().fit([[0], [1]], [0, 1])
    found = verify(line, Approximates(lambda X: X[:, 0] ** 2, tolerance), LINE)
    assert (found.status, found.worst) == (status, pytest.approx(0.25, rel=1e-4))


@pytest.mark.parametrize("relative", [False, True])
def test_the_smallest_tolerance_on_rows_gives_the_minimax_fit(relative):
    x = POINTS[::200]
    y = exp(x) + np.random.default_rng(0).uniform(-0.1, 0.1, len(x))
    tolerance = Relative("smallest") if relative else "smallest"
    fit = Regressor(tolerance, np.inf, model=Polynomial(2)).fit(x, y)
    errors = np.abs(fit.predict(x) - y) / (y if relative else 1)
    assert fit.certificate_.status == "optimal"
    assert errors.max() == pytest.approx(minimax_error(x[:, 0], y, 2, y**relative), rel=1e-4)


def test_separable_classes_have_no_smallest_tolerance():
    with pytest.raises(ValueError, match="no smallest one"):
        Classifier("smallest", np.inf).fit(POINTS[::500], POINTS[::500, 0] > 0.5)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_a_gap_that_the_requirements_widen_is_not_put_down_to_rounding():
    # Its last solve leans on rounding. The fit is then refuted, or on some CPUs just met.
    box = Box({0: (0, 1), 1: (0, 1)})
    model = approximate(lambda X: np.exp(X.sum(axis=1)), box, 1e-6, max_evaluations=200)
    assert model.certificate_.gap >= 1e-3 * model.certificate_.primal
    assert "within the rounding" not in repr(model.certificate_)


def test_verify_compares_a_classifiers_probability_with_the_function():
    X = np.linspace(0, 1, 20)[:, None]
    model = LogisticRegression().fit(X, X[:, 0] > 0.5)

    def drifting(X):
        return model.predict_proba(X)[:, 1] + 0.1 * X[:, 0]

    for tolerance, status in (0.11, "searched"), (0.09, "refuted"):
        verdict = verify(model, Approximates(drifting, tolerance), Box.from_rows(X))
        assert (verdict.status, verdict.worst) == (status, pytest.approx(0.1))


def test_named_columns_name_the_extra_that_they_need(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"named columns needs pandas.*skeverywhere\[inspect\]"):
        approximate(lambda X: X["a"], Box({"a": (0, 1)}), 0.1)
