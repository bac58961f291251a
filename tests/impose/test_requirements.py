"""Fits under requirements on the whole domain, as a user meets them."""

import pickle

import cvxpy as cp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler

from skeverywhere import (
    MLP,
    Adam,
    Bounded,
    Box,
    Concave,
    Convex,
    Decreasing,
    Increasing,
    InfeasibleToleranceError,
    Invariance,
    Kernel,
    Monotonic,
    PointwiseConstrainedClassifierCV,
    PointwiseConstrainedRegressorCV,
    Polynomial,
    Relative,
    RequiredCases,
    Shift,
    Slope,
    Spline,
    StayClose,
    gamma_path,
    smallest_tolerance,
    verify,
)
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere.inspection import RequirementDisplay
from tests.dense_search import assert_holds, assert_shows_failure
from tests.fitting.test_progress import StopAfter

rng = np.random.default_rng(0)
GRID = np.linspace(0, 1, 81)
X = np.column_stack([GRID, rng.permutation(GRID)])
y = X[:, 0] + 0.4 * np.sin(9 * X[:, 0]) - X[:, 1] ** 2 + 0.1 * rng.normal(size=len(X))
noisy = y + 0.3 * rng.normal(size=len(X))
TWO = np.where(noisy > np.median(noisy), "yes", "no")
THREE = np.array(["low", "mid", "top"])[np.digitize(noisy, np.quantile(noisy, [1 / 3, 2 / 3]))]
x = X[:, :1]
UP = {"up": Increasing(0)}

SPLINE = Spline(5, smoothing=1e-3)
MODELS = {
    "linear": {"model": "linear"},
    "spline": {"model": SPLINE},
    "pairs": {"model": Spline(4, interactions=[(0, 1)], smoothing=1e-3)},
    "polynomial": {"model": Polynomial(4)},
    "kernel": {"model": Kernel(n_components=20), "random_state": 0},
    "mlp": {"model": MLP(8), "solver": Adam(0.05, finish=50), "max_iter": 20, "random_state": 0},
}
EXACT = ["spline", "polynomial"]  # One with conditions on its weights, and one with a search.
REQUIREMENTS = {
    "increasing": Increasing(0),
    "decreasing": Decreasing(1),
    "slope": Slope(0, 0.1, 0.7),
    "convex": Convex(0),
    "concave": Concave(0),
    "bounded": Bounded(0.2, 0.7),
}
PROMISED = {
    "linear": list(REQUIREMENTS),
    "spline": list(REQUIREMENTS),
    "pairs": ["increasing", "decreasing", "convex", "concave"],
    "polynomial": list(REQUIREMENTS),
    "kernel": ["increasing", "decreasing", "slope", "bounded"],
    "mlp": ["increasing", "decreasing", "bounded"],
}


def regressor(kind, constraints=UP, tolerance=None, **options):
    return Regressor(tolerance, constraints=constraints, **MODELS[kind] | options)


def classifier(kind, constraints=UP, tolerance=None, **options):
    return Classifier(tolerance, constraints=constraints, **MODELS[kind] | options)


def assert_proved(model, names=None):
    verdicts = model.certificate_.verdicts
    assert verdicts
    for name in names or verdicts:
        assert verdicts[name].status == "proved", verdicts[name]
        ends = np.zeros(model.n_features_in_), np.ones(model.n_features_in_)
        assert_holds(model, model.constraints[name], *ends)


def says_narrower(model):
    return "narrower problem" in str(model.certificate_)


@pytest.mark.parametrize(
    ("kind", "name", "task"),
    [(kind, name, "regression") for kind in PROMISED for name in PROMISED[kind]]
    + [(kind, PROMISED[kind][k], "two classes") for kind in PROMISED for k in (0, -1)],
)
def test_what_is_promised_is_proved(kind, name, task):
    make, target = (regressor, y) if task == "regression" else (classifier, TWO)
    model = make(kind, {name: REQUIREMENTS[name]}).fit(X, target)
    assert_proved(model)
    assert model.certificate_.status == ("local" if kind == "mlp" else "optimal")
    assert model.certificate_.feasible


@pytest.mark.parametrize("kind", MODELS)
def test_three_classes_are_proved_for_a_label(kind):
    requirements = {"up": Increasing(0, label="top"), "down": Decreasing(1, label="top")}
    if kind == "kernel":  # So few components can meet both only as a constant.
        del requirements["down"]
    assert_proved(classifier(kind, requirements).fit(X, THREE))


@pytest.mark.parametrize("requirement", [Decreasing(0, label="no"), Bounded(0.4, label="no")])
def test_a_label_may_be_the_first_of_two_classes(requirement):
    assert_proved(classifier("spline", {"it": requirement}).fit(X, TWO))


@pytest.mark.parametrize("kind", EXACT)
def test_every_target_meets_a_requirement(kind):
    requirements = UP | {"cap": Bounded(upper=0.8)}
    assert_proved(regressor(kind, requirements).fit(X, np.column_stack([y, X[:, 1] - y / 4])))


def test_a_spline_with_interactions_is_never_wrongly_bounded():
    model = regressor("pairs", {"range": Bounded(-0.2, 0.7), "slope": Slope(0, upper=1)}).fit(X, y)
    for name, verdict in model.certificate_.verdicts.items():
        assert verdict.status == "proved" or (verdict.status == "searched" and verdict.reason)
        assert_holds(model, model.constraints[name], [0, 0], [1, 1])


# Against cvxpy


def minimum(objective, constraints):
    problem = cp.Problem(cp.Minimize(objective), constraints)
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-9, tol_gap_rel=1e-9, tol_feas=1e-9)
    assert problem.status == "optimal"
    return problem.value


def mean_loss(f, target):
    if target is TWO:
        return cp.sum(cp.logistic(cp.multiply(np.where(TWO == "yes", -1, 1), f))) / len(X)
    return cp.sum_squares(f - target) / len(X)


def spline_basis(degree):
    """The B-splines on five even knots, which are the quantiles of `GRID`."""
    knots = np.pad(np.linspace(0, 1, 5), degree, mode="edge")
    return BSpline(knots, np.eye(4 + degree), degree)


def roughness(c, basis):
    centres = np.convolve(basis.t[1:-1], np.ones(basis.k) / basis.k, "valid")
    gaps = np.diff(centres)
    bends = cp.diff(cp.multiply(cp.diff(c), 1 / gaps))
    harmonic_gaps = 2 / (1 / gaps[1:] + 1 / gaps[:-1])
    return cp.sum_squares(cp.multiply(harmonic_gaps, bends)) + 0.1 * cp.sum_squares(cp.diff(c))


@pytest.mark.parametrize(
    ("tolerance", "gamma", "target"), [(None, 0, y), (0.3, 5, y), (0.85, np.inf, y), (None, 0, TWO)]
)
def test_a_linear_fit_matches_cvxpy(tolerance, gamma, target):
    requirements = {"slope": Slope(0, upper=0.7), "floor": Bounded(lower=0.15)}
    w, b = cp.Variable(2), cp.Variable()
    floor = np.log(0.15 / 0.85) if target is TWO else -0.45
    if target is y:
        requirements["floor"] = Bounded(lower=floor)
    f = X @ w + b
    objective = mean_loss(f, target) + 0.01 / 2 * cp.sum_squares(w)
    constraints = [w[0] <= 0.7, b + cp.sum(cp.minimum(w, 0)) >= floor]
    if gamma == np.inf:
        constraints.append(cp.abs(f - y) <= tolerance)
    elif gamma:
        objective += gamma * cp.sum(cp.pos(cp.square(f - y) - tolerance**2)) / len(X)
    best = minimum(objective, constraints)
    make = classifier if target is TWO else regressor
    model = make("linear", requirements, tolerance, gamma=gamma, alpha=0.01).fit(X, target)
    assert_proved(model)
    assert model.certificate_.primal == pytest.approx(best, rel=1e-6)
    assert model.certificate_.dual <= best + 1e-8
    np.testing.assert_allclose(model.coef_.ravel(), w.value, atol=1e-4)
    assert not says_narrower(model)


@pytest.mark.parametrize("target", [y, TWO], ids=["regression", "two classes"])
@pytest.mark.parametrize("name", ["increasing", "slope", "convex", "concave"])
def test_a_spline_fit_matches_cvxpy(name, target):
    basis, c, d = spline_basis(2), cp.Variable(6), cp.Variable(6)
    # The derivative is piecewise linear, so its values at the knots decide.
    slopes = basis(np.linspace(0, 1, 5), nu=1) @ c
    constraints = {
        "increasing": [slopes >= 0],
        "slope": [slopes >= 0.1, slopes <= 0.7],
        "convex": [cp.diff(slopes) >= 0],
        "concave": [cp.diff(slopes) <= 0],
    }[name]
    f = basis(X[:, 0]) @ c + basis(X[:, 1]) @ d
    penalty = 1e-3 * (roughness(c, basis) + roughness(d, basis))
    best = minimum(mean_loss(f, target) + penalty, [*constraints, d[0] == 0])
    make = classifier if target is TWO else regressor
    model = make("spline", {name: REQUIREMENTS[name]}).fit(X, target)
    assert model.certificate_.primal == pytest.approx(best, rel=1e-6)
    assert model.certificate_.dual <= best + 1e-8
    outputs = model.decision_function(X) if target is TWO else model.predict(X)
    np.testing.assert_allclose(outputs, f.value, atol=1e-3)
    assert not says_narrower(model)


@pytest.mark.parametrize("name", ["increasing", "slope", "convex", "bounded"])
@pytest.mark.parametrize("kind", ["cubic spline", "polynomial"])
def test_the_dual_bounds_the_true_problem_and_a_narrower_one_is_said(kind, name):
    if kind == "polynomial":
        model, basis = Polynomial(5), BSpline(np.repeat([0.0, 1.0], 6), np.eye(6), 5)
    else:
        model, basis = Spline(5, degree=3, smoothing=1e-5), spline_basis(3)
    c, points = cp.Variable(len(basis.c)), np.linspace(0, 1, 801)
    values, slopes, bends = (basis(points, nu=n) @ c for n in range(3))
    constraints = {
        "increasing": [slopes >= 0],
        "slope": [slopes >= 0.1, slopes <= 0.7],
        "convex": [bends >= 0],
        "bounded": [values >= 0.2, values <= 0.7],
    }[name]
    target = y + X[:, 1] ** 2
    penalty = 0 if kind == "polynomial" else 1e-5 * roughness(c, basis)
    # A grid asks a little less than the requirement, so this is just below the true optimum.
    best = minimum(mean_loss(basis(GRID) @ c, target) + penalty, constraints)
    fitted = Regressor(None, model=model, constraints={name: REQUIREMENTS[name]}).fit(x, target)
    certificate = fitted.certificate_
    assert_proved(fitted)
    assert certificate.dual <= best * (1 + 2e-5)
    assert best * (1 - 1e-7) <= certificate.primal <= 1.25 * best
    assert certificate.status == "optimal"
    assert says_narrower(fitted) == (certificate.gap > fitted.tol * certificate.primal)


# Attributes


def test_the_verdicts_are_those_of_verify_and_the_domain_is_completed():
    requirements = UP | {"idle": Bounded(-100)}
    model = regressor("spline", requirements | {"step": Monotonic(Shift(0, 0.1))})
    model.set_params(domain=Box({0: (-1, 2)})).fit(X, y)
    assert model.domain_ == Box({0: (-1, 2), 1: (0, 1)})
    assert list(model.certificate_.verdicts) == ["up", "idle"]
    assert "constraint 'up': proved on the whole domain" in str(model.certificate_)
    assert [verify(model, each).status for each in requirements.values()] == ["proved"] * 2
    assert model.constraints_["idle"].points_.shape == (0, 2)
    assert model.constraints_["idle"].dual_coef_.shape == (0,)
    verdict = verify(model, Increasing(1))
    assert_shows_failure(model, Increasing(1), verdict.rows, [-1, 0], [2, 1])


def test_without_a_use_for_a_domain_there_is_none():
    model = regressor("linear").fit(X, y)
    assert model.domain_ == Box.from_rows(X)
    model.set_params(constraints=None).fit(X, y)
    assert not hasattr(model, "domain_")
    assert model.certificate_.verdicts == {}


@pytest.mark.parametrize("kind", ["linear", "spline", "polynomial", "kernel"])
def test_the_points_are_where_a_bound_binds(kind):
    model = regressor(kind, {"cap": Bounded(upper=0.5)}).fit(X, y)
    binding = model.constraints_["cap"]
    assert len(binding.points_) == len(binding.dual_coef_) > 0
    assert model.domain_.contains(binding.points_).all()
    assert (binding.dual_coef_ > 0).all()
    np.testing.assert_allclose(model.predict(binding.points_), 0.5, atol=0.01)


@pytest.mark.parametrize(
    ("kind", "target", "loosened"),
    [
        ("linear", y, lambda by: Slope(0, upper=0.02 + by)),
        ("linear", y, lambda by: Bounded(upper=0.5 + by)),
        ("spline", y, lambda by: Slope(0, lower=-by)),
        ("spline", y, lambda by: Bounded(lower=-0.2 - by)),
        ("polynomial", y, lambda by: Slope(0, lower=0.1 - by)),
        ("spline", TWO, lambda by: Slope(0, lower=-by)),
        ("linear", TWO, lambda by: Bounded(upper=0.7 + by)),
    ],
)
def test_the_multipliers_price_a_unit_of_the_limit(kind, target, loosened):
    make, by = classifier if target is TWO else regressor, 4e-3
    tight, model, loose = (
        make(kind, {"it": loosened(k * by)}).fit(5 * X, target) for k in (-1, 0, 1)
    )
    saving = (tight.certificate_.primal - loose.certificate_.primal) / (2 * by)
    assert saving > 1e-3
    assert model.constraints_["it"].dual_coef_.sum() == pytest.approx(saving, rel=0.03)


# With everything else


@pytest.mark.parametrize("kind", EXACT)
def test_with_a_soft_and_a_hard_error_bound(kind):
    plain = regressor(kind).fit(X, y)
    tolerance = 0.95 * np.abs(plain.predict(X) - y).max()
    soft, hard = (regressor(kind, UP, tolerance, gamma=g).fit(X, y) for g in (0.1, np.inf))
    for model in (soft, hard):
        assert_proved(model)
        assert model.certificate_.status == "optimal"
    assert soft.dual_coef_.max() == pytest.approx(0.1)
    assert np.abs(hard.predict(X) - y).max() <= tolerance
    assert plain.certificate_.dual < soft.certificate_.primal < hard.certificate_.primal


@pytest.mark.parametrize("name", ["increasing", "bounded"])
@pytest.mark.parametrize("kind", EXACT)
def test_auto_is_a_quantile_of_the_fit_that_meets_the_requirements(kind, name):
    requirements = {name: REQUIREMENTS[name]}
    errors = np.abs(regressor(kind, requirements).fit(X, y).predict(X) - y)
    model = regressor(kind, requirements, "auto").set_params(gamma=5).fit(X, y)
    assert_proved(model)
    expected = np.quantile(errors, 0.95, method="inverted_cdf")
    assert model.tolerance_ == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kind", EXACT)
def test_with_constraints_on_rows(kind):
    constraints = UP | {
        "step": Monotonic(Shift(1, -0.05)),
        "steady": Invariance(Shift(1, 0.01), 0.01),
        "case": RequiredCases([[0.5, 0.5]], [0.4], 0.01),
    }
    model = regressor(kind, constraints).fit(X, y)
    assert_proved(model)
    assert (model.certificate_.status, model.certificate_.feasible) == ("optimal", True)
    assert (model.predict(X - [0, 0.05]) >= model.predict(X)).all()
    assert np.abs(model.predict(X + np.array([0, 0.01])) - model.predict(X)).max() <= 0.01
    assert abs(model.predict([[0.5, 0.5]])[0] - 0.4) <= 0.01


@pytest.mark.parametrize("kind", EXACT)
def test_staying_close_to_a_model_is_fitting_its_predictions(kind):
    old = Regressor(None, model=Polynomial(5)).fit(X, y)
    repaired = regressor(kind, objective=StayClose(old)).fit(X, y)
    assert_proved(repaired)
    expected = regressor(kind).fit(X, old.predict(X)).predict(X)
    np.testing.assert_allclose(repaired.predict(X), expected, atol=2e-3)


@pytest.mark.parametrize("kind", ["linear", *EXACT])
def test_a_row_of_weight_zero_changes_nothing(kind):
    requirements = UP | {"cap": Bounded(upper=0.6)}
    rows, targets = np.vstack([X, [9, -9]]), np.append(y, -50)
    model = regressor(kind, requirements).fit(rows, targets, np.append(np.ones(len(X)), 0))
    assert model.domain_ == Box.from_rows(X)
    expected = regressor(kind, requirements).fit(X, y).predict(X)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("kind", [*EXACT, "mlp"])
def test_a_warm_start_follows_new_requirements_and_a_new_domain(kind):
    model = regressor(kind, None, warm_start=True).fit(X, y)
    assert_proved(model.set_params(constraints=UP).fit(X, y))
    model.set_params(constraints={"up": Decreasing(1)}, domain=Box({1: (0, 1.5)})).fit(X, y)
    assert model.certificate_.verdicts["up"].status == "proved"
    assert_holds(model, Decreasing(1), [0, 0], [1, 1.5])
    if kind != "mlp":
        cold = clone(model).fit(X, y)
        np.testing.assert_allclose(model.predict(X), cold.predict(X), atol=2e-3)


def test_a_callable_loss():
    kind, requirements = "linear", {"slope": Slope(0, 1, 2)}
    model = regressor(kind, requirements, loss=lambda f, t: ((f - t) ** 2).reshape(-1)).fit(X, y)
    assert_proved(model)
    assert model.certificate_.status == "local"
    expected = regressor(kind, requirements).fit(X, y).score(X, y)
    assert model.score(X, y) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", EXACT)
def test_a_path_matches_separate_fits_even_after_a_conflict(kind):
    model = regressor(kind, UP, 0.2)
    path = gamma_path(model, X, y, [0, np.inf, 5])
    assert list(path.status) == ["optimal", "infeasible", "optimal"]
    for k in (0, 2):
        errors = model.set_params(gamma=path.gamma[k]).fit(X, y).predict(X) - y
        assert path.mean_loss[k] == pytest.approx(np.mean(errors**2), rel=2e-3)


def smallest_increasing_tolerance(kind):
    basis = spline_basis(2) if kind == "spline" else BSpline(np.repeat([0.0, 1], 5), np.eye(5), 4)
    c = cp.Variable(len(basis.c))
    slopes = basis(np.linspace(0, 1, 801), nu=1) @ c
    return minimum(cp.norm_inf(basis(GRID) @ c - (y + X[:, 1] ** 2)), [slopes >= 0])


@pytest.mark.parametrize("kind", EXACT)
def test_the_smallest_tolerance_counts_the_requirements(kind):
    best = smallest_increasing_tolerance(kind)
    smallest = smallest_tolerance(regressor(kind), x, y + X[:, 1] ** 2)
    assert best * (1 - 2e-3) <= smallest <= best * (1 + 1e-5)


@pytest.mark.parametrize("kind", EXACT)
def test_a_tolerance_with_next_to_no_room_is_met(kind):
    tolerance, target = smallest_increasing_tolerance(kind) * (1 + 1e-4), y + X[:, 1] ** 2
    model = regressor(kind, UP, tolerance, gamma=np.inf).fit(x, target)
    assert_proved(model)
    assert np.abs(model.predict(x) - target).max() <= tolerance


@pytest.mark.parametrize(
    ("searcher", "make", "target"),
    [
        (PointwiseConstrainedRegressorCV, regressor, y),
        (PointwiseConstrainedClassifierCV, classifier, TWO),
    ],
)
def test_the_cv_estimators(searcher, make, target):
    splits = [
        (np.arange(0, 81, 2), np.arange(1, 81, 2)),
        (np.arange(1, 81, 2), np.arange(0, 81, 2)),
    ]
    model = searcher(0.4, [0, 5], cv=splits, model=SPLINE, constraints=UP).fit(X, target)
    assert_proved(model)
    assert model.domain_ == Box.from_rows(X)
    assert verify(model, Increasing(0)).status == "proved"
    alone = make("spline", UP, 0.4, gamma=model.gamma_).fit(X, target)
    assert model.certificate_.primal == pytest.approx(alone.certificate_.primal, rel=1e-6)


@pytest.mark.parametrize("kind", ["linear", *EXACT, "kernel"])
def test_behind_a_readable_preprocessor_a_slope_is_in_raw_units(kind):
    requirement = Slope(0, 0.01, 0.05)
    model = regressor(kind, {"it": requirement}, preprocessor=StandardScaler()).fit(10 * X + 3, y)
    assert model.certificate_.verdicts["it"].status == "proved"
    assert_holds(model, requirement, [3, 3], [13, 13])


@pytest.mark.parametrize("kind", ["linear", *EXACT])
def test_an_unreadable_preprocessor_is_searched_and_named(kind):
    step = FunctionTransformer(lambda rows: rows + rows**2)
    model = regressor(kind, preprocessor=step).fit(X, y)
    verdict = model.certificate_.verdicts["up"]
    assert verdict.status == "searched"
    assert "FunctionTransformer" in verdict.reason
    assert "searched, not proved" in str(model.certificate_)
    assert_holds(model, Increasing(0), [0, 0], [1, 1])


def test_a_pipeline_is_verified_in_its_raw_columns():
    rows = 10 * X + 3
    pipeline = make_pipeline(MinMaxScaler(), regressor("spline")).fit(rows, y)
    box = Box.from_rows(rows)
    assert verify(pipeline, Increasing(0), box).status == "proved"
    verdict = verify(pipeline, Decreasing(0), box)
    assert_shows_failure(pipeline, Decreasing(0), verdict.rows, 3, 13)
    with pytest.raises(ValueError, match="Pass domain="):
        verify(pipeline, Increasing(0))


@pytest.mark.parametrize("kind", [*EXACT, "mlp"])
def test_pickling_and_cloning(kind):
    model = regressor(kind, domain=Box({0: (0, 1)})).fit(X, y)
    for twin in (pickle.loads(pickle.dumps(model)), clone(model).fit(X, y)):
        np.testing.assert_array_equal(twin.predict(X), model.predict(X))
        assert (twin.certificate_, twin.domain_) == (model.certificate_, model.domain_)
        np.testing.assert_array_equal(
            twin.constraints_["up"].points_, model.constraints_["up"].points_
        )
        assert verify(twin, Increasing(0)).status == "proved"


# Conflicts, and what only comes near one


@pytest.mark.parametrize("kind", ["linear", "spline", "pairs", "polynomial"])
@pytest.mark.parametrize(
    "pair",
    [
        (Bounded(lower=1), Bounded(upper=0)),
        (Slope(0, lower=1), Decreasing(0)),
        (Slope(0, lower=2), Bounded(0, 1)),
    ],
    ids=repr,
)
def test_a_conflict_names_its_requirements_and_points(kind, pair):
    with pytest.raises(InfeasibleToleranceError, match=r"'a'.*'b'|'b'.*'a'") as caught:
        regressor(kind, dict(zip("ab", pair, strict=True))).fit(X, y)
    error = pickle.loads(pickle.dumps(caught.value))
    assert set(error.points) == set(error.constraints) == {"a", "b"}
    assert (error.smallest_tolerance, len(error.rows)) == (np.inf, 0)
    for name, points in error.points.items():
        assert len(points) == len(error.constraints[name]) > 0
        assert Box.from_rows(X).contains(points).all()


def test_a_conflict_of_requirements_does_not_advise_a_gamma_that_they_lack():
    with pytest.raises(InfeasibleToleranceError) as caught:
        regressor("linear", {"a": Bounded(lower=1), "b": Bounded(upper=0)}).fit(X, y)
    assert "finite gamma" not in str(caught.value)


@pytest.mark.parametrize("kind", ["linear", *EXACT])
@pytest.mark.parametrize(
    "requirements",
    [
        [Slope(0, 0.5, 0.5 + 1e-6)],
        [Slope(0, lower=1), Bounded(0, 1 + 1e-6)],
    ],
    ids=repr,
)
def test_requirements_with_next_to_no_room_are_met(kind, requirements):
    model = regressor(kind, dict(zip("ab", requirements, strict=False)))
    model.fit(x, GRID + 0.1 * np.sin(9 * GRID))
    assert_proved(model)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:The hard constraints have flattened")
def test_requirements_with_no_room_are_no_conflict():
    model = regressor("polynomial", {"a": Slope(0, lower=1), "b": Bounded(0, 1)}).fit(x, y)
    for name, verdict in model.certificate_.verdicts.items():
        if verdict.status == "refuted":
            assert model.certificate_.status == "not_converged"
            assert_shows_failure(model, model.constraints[name], verdict.rows, 0, 1)
        elif verdict.status == "proved":
            assert_proved(model, [name])


@pytest.mark.parametrize(
    ("kind", "requirements"),
    [
        ("linear", [Bounded(0.25, 0.25)]),
        ("polynomial", [Slope(0, 0.5, 0.5)]),
        ("spline", [Convex(0), Concave(0)]),
    ],
    ids=repr,
)
def test_an_exact_equality_is_refused_and_not_called_a_conflict(kind, requirements):
    with pytest.raises(ValueError, match="exact equality") as caught:
        regressor(kind, dict(zip("ab", requirements, strict=False))).fit(X, y)
    assert not isinstance(caught.value, InfeasibleToleranceError)


def test_a_slope_with_next_to_no_room_leaves_the_other_effects_free():
    model = regressor("linear", {"it": Slope(0, 0.5, 0.5 + 1e-7)}, alpha=0).fit(X, y)
    rest = LinearRegression().fit(X[:, 1:], y - 0.5 * X[:, 0])
    np.testing.assert_allclose(model.coef_, [0.5, rest.coef_[0]], atol=1e-6)


# Refusals, warnings and progress


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (Regressor(model=LinearRegression(), constraints=UP), y, "model='spline'.*verify"),
        (Regressor(constraints=UP, domain={0: (0, 1)}), y, "Box"),
        (Regressor(constraints={"it": Increasing(2)}), y, "no column 2"),
        (Regressor(constraints={"it": Increasing(0, label=1)}), y, "takes no label"),
        (Regressor(constraints={"it": Slope(0)}), y, "lower, upper or both"),
        (Classifier(constraints=UP), THREE, "pass label="),
        (Classifier(constraints={"it": Increasing(0, label="maybe")}), TWO, "'maybe'"),
        (Classifier(constraints={"it": Bounded(0.1, label="top")}), THREE, "more than two"),
        (Classifier(constraints={"it": Bounded(upper=2)}), TWO, "from 0 to 1"),
    ],
)
def test_what_cannot_be_fitted_is_refused(model, target, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, target)


def test_a_network_of_ones_own_is_never_proved():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    model = Regressor(None, model=network, constraints=UP, max_iter=20, random_state=0).fit(X, y)
    verdict = model.certificate_.verdicts["up"]
    assert verdict.status == "searched"
    assert "would allow a proof" in verdict.reason
    assert_holds(model, Increasing(0), [0, 0], [1, 1])


@pytest.mark.parametrize("kind", ["linear", *EXACT, "mlp"])
def test_a_flattened_model_warns(kind):
    with pytest.warns(UserWarning, match="flattened"):
        model = regressor(kind, {"wrong": Decreasing(0)}).fit(x, GRID)
    assert_proved(model)


def test_what_the_error_bound_costs_is_not_blamed_on_a_requirement():
    noisy = x[:, 0] + np.random.default_rng(1).normal(0, 0.2, len(x))
    model = Regressor(0.01, np.inf, side="under", constraints=UP).fit(x, noisy)
    assert model.score(x, noisy) < 0 < 0.5 < model.coef_[0]


def test_a_target_that_no_model_explains_does_not_warn():
    assert_proved(regressor("linear").fit(X, np.random.default_rng(1).normal(size=len(X))))


def test_only_a_verbose_fit_shows_its_rounds(capfd):
    model = regressor("polynomial").fit(x, y)
    assert capfd.readouterr() == ("", "")
    model.set_params(verbose=1).fit(x, y)
    out, err = capfd.readouterr()
    assert out == ""
    assert "domain: 100%" in err


@pytest.mark.parametrize("n_iterations", [1, 3])
@pytest.mark.parametrize("kind", EXACT)
def test_a_callback_stops_every_round_and_nothing_false_is_claimed(kind, n_iterations):
    pytest.importorskip("sklearn.callback", reason="Callbacks need scikit-learn 1.9.")
    callback = StopAfter(n_iterations)
    model = regressor(kind).set_callbacks(callback)
    with pytest.warns(ConvergenceWarning, match="callback") as caught:
        model.fit(X, y)
    assert "Loosen it" not in str(caught[0].message)  # The requirement is not to blame.
    assert callback.left >= -1  # The end of the fit is a task too.
    assert model.certificate_.status == "not_converged"
    verdict = model.certificate_.verdicts["up"]
    if verdict.status == "refuted":
        assert_shows_failure(model, Increasing(0), verdict.rows, 0, 1)
        assert model.certificate_.failed == ("up",)
    else:
        assert_holds(model, Increasing(0), [0, 0], [1, 1])


def test_the_display_marks_where_a_fit_binds():
    matplotlib.use("agg")
    model = regressor("spline", {"cap": Bounded(upper=0.5)}).fit(X, y)
    display = RequirementDisplay.from_estimator(model, "cap")
    marks = np.asarray(display.scatter_.get_offsets())
    plt.close(display.figure_)
    np.testing.assert_allclose(marks[:, 0], model.constraints_["cap"].points_[:10, 0])
    np.testing.assert_allclose(marks[:, 1], 0.5, atol=1e-4)
    assert max(line.get_ydata().max() for line in display.lines_) <= 0.5


def test_the_warning_names_a_requirement_whose_margin_training_missed():
    solver, steep = Adam(finish=0), {"steep": Slope(0, lower=50), "loose": Bounded(upper=1e3)}
    model = Regressor(None, solver=solver, max_iter=1, constraints=steep, random_state=0)
    with pytest.warns(ConvergenceWarning, match="misses 'steep', or the margin") as caught:
        model.fit(X, y)
    assert "'loose'" not in str(caught[0].message)


def test_the_smallest_relative_tolerance_under_a_requirement():
    target = 2 + 3 * X[:, 0] ** 2 - 0.3 * X[:, 1]
    model = Regressor(Relative("smallest"), np.inf, constraints={"up": Increasing(1)})
    worst = np.abs(model.fit(X, target).predict(X) / target - 1).max()
    coef, intercept = cp.Variable(2), cp.Variable()
    errors = cp.abs((X @ coef + intercept) / target - 1)
    best = cp.Problem(cp.Minimize(cp.max(errors)), [coef[1] >= 0]).solve()
    assert best * (1 - 1e-6) <= worst <= best * 1.002
    assert model.certificate_.verdicts["up"].status == "proved"
