"""Objectives and multipliers of the exact solver, against Clarabel and HiGHS."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

from skeverywhere import (
    Huber,
    InfeasibleToleranceError,
    Invariance,
    Monotonic,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Quantile,
    RequiredCases,
    Shift,
    StayClose,
    TotalVariation,
    smallest_tolerance,
)
from tests.campaign import FALSE_CLAIMS, judge, summarise
from tests.oracle import Case, Oracle
from tests.random_problems import lopsided_case, random_case, widened_case

N_ROWS = 60
GAMMAS = [0.0, 0.5, 5.0, np.inf]


def problem(n_classes=0, n_outputs=1, **parameters):
    """Return a case whose hard bound is feasible, and binds."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((N_ROWS, 4))
    weight = rng.uniform(0.5, 2, N_ROWS)
    if n_classes:
        logits = X @ rng.standard_normal((4, n_classes)) + rng.gumbel(size=(N_ROWS, n_classes))
        estimator = PointwiseConstrainedClassifier(1.2 * np.log(n_classes), alpha=1e-2)
        return Case(estimator.set_params(**parameters), X, logits.argmax(axis=1), weight)
    noise = rng.uniform(-1, 1, (N_ROWS, n_outputs))
    y = X @ np.tile([[1.0], [-0.2], [0.5], [0.0]], n_outputs) + noise
    estimator = PointwiseConstrainedRegressor(np.linalg.norm(noise, axis=1).max(), alpha=1e-2)
    return Case(estimator.set_params(**parameters), X, y.squeeze(), weight)


def assert_matches(case, solver="CLARABEL", multipliers=True):
    fitted, oracle = case.fit(), Oracle(case)
    certificate, answer = fitted.certificate_, oracle.solve(solver)
    assert certificate.status == "optimal"
    assert certificate.primal == pytest.approx(answer.value, rel=1e-6)
    assert certificate.dual <= oracle.mended_value(answer.model) * (1 + 1e-9) < np.inf
    ours = {name: c.dual_coef_ for name, c in fitted.constraints_.items()} | {
        None: fitted.dual_coef_
    }
    for name, expected in answer.multipliers.items() if multipliers else ():
        assert_allclose(ours[name], expected, atol=2e-3 * max(1, expected.max()))
    return fitted


@pytest.mark.parametrize("gamma", GAMMAS)
@pytest.mark.parametrize("side", ["both", "over", "under"])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", Huber(0.4)], ids=str)
def test_regression(loss, side, gamma):
    fitted = assert_matches(
        problem(loss=loss, side=side, gamma=gamma, tolerance=0.98 if side == "both" else 0.6)
    )
    assert fitted.dual_coef_.any() == (gamma > 0)


def lopsided_problem(loss, **parameters):
    case = problem(loss=loss, **parameters)
    case.y = np.exp(case.y / 2 + 0.5)
    case.y = case.y.round() if loss == "poisson" else case.y
    return case


@pytest.mark.parametrize("gamma", [0.5, np.inf])
@pytest.mark.parametrize("side", ["both", "over", "under"])
@pytest.mark.parametrize("loss", ["poisson", "gamma", Quantile(0.8)], ids=str)
def test_losses_that_differ_by_side(loss, side, gamma):
    case = lopsided_problem(loss, side=side, gamma=gamma, tolerance=0.7)
    if side == "both" and np.isinf(gamma):
        smallest = smallest_tolerance(case.estimator, case.X, case.y)
        case.estimator.tolerance = 0.999 * smallest
        assert judge(case) == "infeasible"
        case.estimator.tolerance = 1.001 * smallest
    assert assert_matches(case, multipliers=np.isfinite(gamma)).dual_coef_.any()


@pytest.mark.parametrize("gamma", GAMMAS)
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", [{"n_classes": 2}, {"n_classes": 3}, {"n_outputs": 2}], ids=str)
def test_classes_and_several_targets(shape, fit_intercept, gamma):
    assert_matches(problem(**shape, gamma=gamma, fit_intercept=fit_intercept))


@pytest.mark.parametrize("gamma", GAMMAS)
@pytest.mark.parametrize("side", ["both", "over"])
def test_linear_programs(side, gamma):
    assert_matches(problem(loss="absolute_error", alpha=0, side=side, gamma=gamma), "HIGHS")


def bend(X):
    """A transform that moves each row differently, so that the multipliers are unique."""
    return X + 0.3 * np.sin(X[:, ::-1]) + [0, 0.4, 0, 0]


def constraints(case, kind, gamma):
    classifies = isinstance(case.estimator, PointwiseConstrainedClassifier)
    wrong = (case.y[:2] + 1) % (case.y.max() + 1) if classifies else case.y[:2] + 1
    every = {
        "invariance": Invariance(bend, 0.2, gamma),
        "monotonic": Monotonic(bend, gamma, label=int(case.y.max() == 1) if classifies else None),
        "cases": RequiredCases(case.X[:2] + 1, wrong, 0.4, gamma),
        "margin": RequiredCases(case.X[:2] + 1, wrong, gamma=gamma, margin=0.5),
    }
    return {name: every[name] for name in kind.split("+")}


@pytest.mark.parametrize("gamma", [0.3, np.inf])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("kind", ["invariance", "monotonic", "cases", "invariance+cases"])
def test_extra_constraints(kind, n_classes, gamma):
    case = problem(n_classes, gamma=2.0)
    case.estimator.constraints = constraints(case, kind, gamma if "+" not in kind else 3.0)
    # A hard monotonic bound can hold a model constant, and then all its rows are active.
    fitted = assert_matches(
        case, multipliers=kind != "monotonic" or (np.isfinite(gamma) and not n_classes)
    )
    assert all(constraint.dual_coef_.any() for constraint in fitted.constraints_.values())


@pytest.mark.parametrize("gamma", [0.05, np.inf])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_cases_by_margin(n_classes, gamma):
    case = problem(n_classes, gamma=2.0)
    case.estimator.constraints = constraints(case, "margin", gamma)
    assert assert_matches(case).constraints_["margin"].dual_coef_.any()


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_every_kind_of_constraint_at_once(loss):
    case = problem(loss=loss, gamma=2.0)
    steps = [Shift(1, 1.0), Shift(3, 0.5)]
    case.estimator.constraints = {
        "monotonic": Monotonic(steps),
        "invariance": Invariance(Shift(0, 1.0), 0.5),
        **constraints(case, "cases", 10.0),
    }
    assert assert_matches(case, multipliers=False).constraints_["monotonic"].dual_coef_.any()


@pytest.mark.parametrize("gamma", [2.0, np.inf])
@pytest.mark.parametrize("own_rows", [False, True])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_stay_close(n_classes, own_rows, gamma):
    case = problem(n_classes, gamma=gamma)
    reference = (LogisticRegression() if n_classes else Ridge()).fit(case.X[:25], case.y[:25])
    case.estimator.objective = StayClose(reference, 2 * case.X[::2] if own_rows else None)
    assert_matches(case)


@pytest.mark.parametrize("gamma", [1.5, np.inf])
def test_total_variation(gamma):
    x = np.random.default_rng(0).uniform(0.1, 0.9, 30)
    estimator = PointwiseConstrainedRegressor(
        0.1, gamma, loss="absolute_error", alpha=0, objective=TotalVariation()
    )
    assert_matches(Case(estimator, x[:, None], np.sin(x)), "HIGHS", multipliers=False)


# Each of these once failed to converge, crawled, overflowed or misled the oracle.
VERDICTS = {
    **dict.fromkeys([10, 12, 15, 58, 87, 153, 158, 174, 199, 223, 262, 276, 1063], "optimal"),
    **dict.fromkeys([18, 197, 219, 259], "infeasible"),
}
WIDENED_VERDICTS = {
    **dict.fromkeys([24, 46, 115, 143, 402], "optimal"),  # Tolerances over many decades.
    **dict.fromkeys([55, 246], "optimal"),  # Monotonic steps.
    **dict.fromkeys([153, 326], "optimal"),  # Targets with an offset.
    271: "optimal",  # Wide data with a timestamp.
    **dict.fromkeys([152, 223], "infeasible"),
}


@pytest.mark.parametrize(("seed", "verdict"), VERDICTS.items())
def test_problems_from_the_campaign(seed, verdict):
    # On some CPUs Clarabel itself stops short of these two. A false claim still fails.
    assert judge(random_case(seed)) in (verdict, f"{verdict}, unconfirmed" * (seed in (199, 262)))


@pytest.mark.parametrize(("seed", "verdict"), WIDENED_VERDICTS.items())
def test_problems_from_the_widened_campaign(seed, verdict):
    assert judge(widened_case(seed)) == verdict


@pytest.mark.parametrize("seed", [58, 90, 423])
def test_counts_of_zero_that_a_model_can_set_apart(seed):
    assert judge(lopsided_case(seed)).startswith("optimal")


@pytest.mark.filterwarnings("ignore:The columns are collinear")
@pytest.mark.parametrize("loss", ["poisson", "gamma"])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e13])
def test_no_positive_bound_where_a_model_fits_every_amount(loss, size):
    for seed in range(50):
        rng = np.random.default_rng(seed)
        X, y = rng.standard_normal((10, 15)), size * np.exp(0.2 * rng.standard_normal(10))
        model = PointwiseConstrainedRegressor(size / 10 if seed % 2 else None, loss=loss, alpha=0)
        certificate = model.fit(X, y).certificate_
        assert (certificate.status, certificate.dual) == ("optimal", 0)


def test_a_huge_gamma_that_clarabel_confirms_on_some_machines_only():
    assert judge(random_case(181)).startswith("optimal")


@pytest.mark.parametrize("seed", [405, 700033, 700194])
def test_optima_near_zero_that_clarabel_stops_short_of(seed):
    case = random_case(seed)
    assert judge(case) == "optimal, unconfirmed"
    assert case.estimator.certificate_.primal < Oracle(case).solve().value


@pytest.mark.parametrize("seed", [370, 3000192, 3000718, 3000866, 3002479])
def test_separable_classes_with_no_penalty_end_at_a_loss_of_rounding(seed):
    certificate = widened_case(seed).fit().certificate_
    assert certificate.status == "optimal"
    assert certificate.primal < 1e-15


@pytest.mark.parametrize("seed", [2001093, 3000250, 4001299, 4002161])
def test_the_penalty_takes_up_a_residual_of_rounding(seed):
    assert judge(widened_case(seed)).startswith("optimal")


@pytest.mark.parametrize("seed", [217, 343, 1077, 1901])
def test_problems_at_the_limit_of_rounding_get_no_false_claim(seed):
    assert Oracle(random_case(seed)).solve().model is not None
    assert judge(random_case(seed)) not in FALSE_CLAIMS


@pytest.mark.parametrize("gamma", [2.0, np.inf])
@pytest.mark.parametrize(
    ("verdict", "factors"),
    [
        ("bound above optimum", {"dual": 1 + 1e-5}),
        ("false optimal", {"primal": 1 + 1e-5}),
        ("wrong objective", {"primal": 1 - 1e-5}),
    ],
)
def test_the_campaign_catches_a_false_certificate(verdict, factors, gamma):
    case = problem(gamma=gamma)
    fitted = case.fit()
    lies = {name: factor * getattr(fitted.certificate_, name) for name, factor in factors.items()}
    fitted.certificate_ = replace(fitted.certificate_, **lies)
    case.fit = lambda: fitted
    assert judge(case) == verdict


@pytest.mark.parametrize("n_classes", [0, 3])
def test_the_campaign_catches_a_false_conflict(n_classes):
    case = problem(n_classes, gamma=np.inf)
    case.fit = Mock(side_effect=InfeasibleToleranceError("No model meets it."))
    assert judge(case) == "false infeasibility"


def test_the_campaign_fails_without_its_oracle(monkeypatch):
    cases = [problem(gamma=2.0), problem(gamma=np.inf, tolerance=0.1)]
    assert summarise(Counter(map(judge, cases)))
    monkeypatch.setattr("tests.oracle._run", lambda problem, solver: False)
    for case in cases:
        assert not summarise(Counter([judge(case)]))
