"""The fitter below the estimators, and what a user can build from public names."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import PolynomialFeatures

import skeverywhere as sk
from skeverywhere import LinearConstraint, Shift
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere._core.group import Group
from skeverywhere._solvers.newton.envelopes import Envelope
from skeverywhere._solvers.newton.program import Program
from skeverywhere._solvers.newton.settings import NewtonSettings
from skeverywhere._solvers.newton.solver import Newton
from skeverywhere._solvers.newton.termination import Termination

rng = np.random.default_rng(7)
X = rng.uniform(-1, 1, (60, 2))
y = np.sin(3 * X[:, 0]) + X[:, 1] + rng.uniform(-0.2, 0.2, 60)
ALPHA = 1e-2


def fitter_of(model, X, y, sample_weight=None):
    return model._fitter(X, y, sample_weight, Group())


def assert_same_optimum(result, model, X):
    assert result.certificate.status == model.certificate_.status == "optimal"
    assert result.certificate.primal == pytest.approx(model.certificate_.primal)
    np.testing.assert_allclose(result.outputs(X)[:, 0], model.predict(X), atol=1e-3)


def test_a_path_gives_separate_fits_and_goes_on_past_an_infeasible_point():
    points = [("auto", 2.0), (0.9, np.inf), (0.1, np.inf), (0.3, 10.0), (None, 0.0)]
    results = list(fitter_of(Regressor(), X, y).path(points))
    error, _ = results.pop(2), points.pop(2)
    assert isinstance(error, sk.InfeasibleToleranceError)
    assert error.smallest_tolerance == pytest.approx(sk.smallest_tolerance(Regressor(), X, y))
    for point, result in zip(points, results, strict=True):
        assert_same_optimum(result, Regressor(*point).fit(X, y), X)


class NarrowRegressor(Regressor):
    def __init__(self, tolerance=0.5):
        super().__init__(tolerance, alpha=ALPHA)


class NarrowClassifier(Classifier):
    def __init__(self, tolerance=0.5):
        super().__init__(tolerance, alpha=ALPHA)


class NarrowRegressorCV(sk.PointwiseConstrainedRegressorCV):
    def __init__(self, tolerance=0.5):
        super().__init__(tolerance, alpha=ALPHA, gammas=[5.0], cv=2)


class NarrowClassifierCV(sk.PointwiseConstrainedClassifierCV):
    def __init__(self, tolerance=0.5):
        super().__init__(tolerance, alpha=ALPHA, gammas=[5.0], cv=2)


@pytest.mark.parametrize(
    ("narrow", "parent", "target"),
    [
        (NarrowRegressor, Regressor, y),
        (NarrowClassifier, Classifier, y > 0),
        (NarrowRegressorCV, Regressor, y),
        (NarrowClassifierCV, Classifier, y > 0),
    ],
)
def test_a_subclass_with_fewer_parameters_fits_and_pickles(narrow, parent, target):
    model = clone(narrow()).set_params(tolerance=0.4).fit(X, target)
    expected = parent(0.4, alpha=ALPHA).fit(X, target).certificate_.primal
    loaded = pickle.loads(pickle.dumps(model))
    assert type(loaded) is narrow
    assert loaded.get_params() == {"tolerance": 0.4}
    assert loaded.certificate_.primal == pytest.approx(expected)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert loaded.fit(X, target).certificate_.primal == pytest.approx(expected)


def test_a_subclass_with_fewer_parameters_has_a_smallest_tolerance_and_a_path():
    smallest = sk.smallest_tolerance(NarrowRegressor(), X, y)
    assert smallest == pytest.approx(sk.smallest_tolerance(Regressor(), X, y))
    narrow, whole = (
        sk.gamma_path(model, X, y, [0, 5])["mean_loss"]
        for model in (NarrowRegressor(), Regressor(0.5, alpha=ALPHA))
    )
    np.testing.assert_allclose(narrow, whole)


CUBIC = PolynomialFeatures(3, include_bias=False).fit(X)
LINEAR = {
    "ceiling": LinearConstraint([1], [None], 0.8),
    "floor": LinearConstraint([-1], [None], 0.5),
    "negative ceiling": LinearConstraint([1], [None], lambda X, y: X[:, 1] - 0.3),
    "convex": LinearConstraint([-1, 2, -1], [Shift(0, -0.2), None, Shift(0, 0.2)], 0.0),
    "average": LinearConstraint([0.5, 0.5], [Shift(0, 0.3), Shift(1, 0.3)], 0.6),
    "uneven": LinearConstraint([2, -0.5], [Shift(1, 0.5), None], 1.0),
}


def best_under(constraint, target, *, classify=False):
    """Return the optimum of a cubic under a linear constraint, from cvxpy."""
    w, b = cp.Variable(9), cp.Variable()

    def f(step=None):
        return CUBIC.transform(X if step is None else step(X)) @ w + b

    signs = 2.0 * target - 1
    losses = cp.logistic(-cp.multiply(signs, f())) if classify else cp.square(f() - target)
    cost = cp.mean(losses) + ALPHA / 2 * cp.sum_squares(w)
    bound, pairs = (
        constraint.tolerance,
        zip(constraint.coefficients, constraint.transform, strict=True),
    )
    excess = sum(c * f(step) for c, step in pairs) - (bound(X, y) if callable(bound) else bound)
    if np.isinf(constraint.gamma):
        return cp.Problem(cp.Minimize(cost), [excess <= 0]).solve(cp.CLARABEL)
    # Under squared error, the target's spread gives the excess the units of the loss.
    hinge = constraint.gamma * (1 if classify else target.std()) * cp.mean(cp.pos(excess))
    return cp.Problem(cp.Minimize(cost + hinge)).solve(cp.CLARABEL)


@pytest.mark.parametrize("gamma", [0.5, np.inf])
@pytest.mark.parametrize("classify", [False, True], ids=["regressor", "classifier"])
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_constraint_agrees_with_cvxpy(name, classify, gamma):
    constraint = clone(LINEAR[name]).set_params(gamma=gamma)
    kind, target = (Classifier, y > 0) if classify else (Regressor, y)
    model = kind(None, alpha=ALPHA, preprocessor=CUBIC, constraints={"linear": constraint})
    certificate = model.fit(X, target).certificate_
    assert certificate.status == "optimal"
    best = best_under(constraint, target, classify=classify)
    assert certificate.primal == pytest.approx(best, rel=1e-5)
    assert model.constraints_["linear"].dual_coef_.shape == (len(X),)
    assert model.constraints_["linear"].dual_coef_.any()


@pytest.mark.parametrize("offset", [1e3, -1e8])
@pytest.mark.parametrize("name", ["ceiling", "floor", "convex", "average", "uneven"])
def test_a_linear_constraint_on_a_target_with_an_offset(name, offset):
    near = LINEAR[name]
    far = clone(near).set_params(tolerance=near.tolerance + sum(near.coefficients) * offset)
    model = Regressor(None, alpha=ALPHA, preprocessor=CUBIC, constraints={"linear": far})
    certificate = model.fit(X, y + offset).certificate_
    assert certificate.status == "optimal"
    assert certificate.primal == pytest.approx(best_under(near, y), rel=1e-4)


@pytest.mark.parametrize("tolerance", [1e-9, 0.0])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_second_difference_asks_nothing_of_a_line(tolerance):
    # It is zero for every line, apart from the rounding of the shifted rows.
    convex = {"convex": clone(LINEAR["convex"]).set_params(tolerance=tolerance)}
    rows = np.random.default_rng(11).normal(size=(120, 2))
    target = rows.sum(axis=1) + 0.5 * np.cos(np.arange(120))
    best = Regressor(0.6, np.inf).fit(rows, target).certificate_.primal
    certificate = Regressor(0.6, np.inf, constraints=convex).fit(rows, target).certificate_
    assert certificate.dual <= best * (1 + 1e-6)
    assert certificate.status == "optimal" or not tolerance


def test_a_ceiling_above_every_target_changes_nothing():
    ceiling = {"ceiling": LinearConstraint([1], [None], -5.0)}
    free, capped = (Regressor(0.9, np.inf, constraints=c).fit(X, y - 10) for c in (None, ceiling))
    assert capped.certificate_.status == "optimal"
    assert capped.certificate_.primal == pytest.approx(free.certificate_.primal)


def test_a_ceiling_below_a_target_is_a_proved_conflict():
    ceiling = {"ceiling": LinearConstraint([1], [None], y.max() - 5)}
    with pytest.raises(sk.InfeasibleToleranceError) as caught:
        Regressor(1.0, np.inf, constraints=ceiling).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(5)
    assert y.argmax() in caught.value.rows
    assert "ceiling" in caught.value.constraints


def test_a_floor_above_a_ceiling_is_a_proved_conflict():
    bounds = {"ceiling": LINEAR["ceiling"], "floor": LinearConstraint([-2], [None], -1.7)}
    with pytest.raises(sk.InfeasibleToleranceError) as caught:
        Regressor(None, constraints=bounds).fit(X, y)
    assert caught.value.smallest_tolerance == np.inf
    assert caught.value.constraints.keys() == bounds.keys()


@pytest.mark.parametrize(
    ("constraint", "target", "message"),
    [
        (LinearConstraint([1, -1], [None], 0.0), y, "as many transforms"),
        (LinearConstraint([], [], 0.0), y, "not all zero"),
        (LinearConstraint([0.0], [None], 0.0), y, "not all zero"),
        (LinearConstraint([np.nan], [None], 0.0), y, "finite coefficients"),
        (LinearConstraint([1], Shift(0, 1), 0.0), y, "a list of"),
        (LinearConstraint([1], ["up"], 0.0), y, "transforms or None"),
        (LinearConstraint([1], [lambda X: X[:3]], 0.0), y, "keep every row"),
        (LinearConstraint([1], [None], np.nan), y, "tolerance"),
        (LinearConstraint([1], [None], 0.0, gamma=-1), y, "gamma"),
        (LinearConstraint([1], [None], 0.0), np.c_[y, y], "one target"),
    ],
)
def test_a_bad_linear_constraint_is_refused_by_name(constraint, target, message):
    with pytest.raises(ValueError, match=f"In constraint 'bad'.*{message}"):
        Regressor(None, constraints={"bad": constraint}).fit(X, target)


def numbers_in(value):
    """Copy the numbers in tensors and in containers of them."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: numbers_in(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(numbers_in, value))
    # All that a check reads must be seen, but for the program, which every part shares.
    if hasattr(value, "__dict__") and not isinstance(value, Program | Envelope):
        return numbers_in(vars(value))
    return value if isinstance(value, int | float) else None


@pytest.mark.parametrize(
    ("model", "target"),
    [(Regressor(0.8, np.inf, loss="absolute_error"), y), (Classifier(0.3, tol=1e-13), y > 0)],
)
def test_a_termination_check_changes_nothing_that_it_reads(model, target, monkeypatch):
    after, findings = Termination.after, []

    def watched(self, before, line, step, schedule, *, last):
        def state():
            iterates = [(i.theta, i.outputs, i.duals) for i in (before, step.iterate)]
            return repr(numbers_in([self, iterates, line, schedule]))

        earlier = state()
        first, second = (after(self, before, line, step, schedule, last=last) for _ in range(2))
        assert state() == earlier
        assert numbers_in(first) == numbers_in(second)
        findings.append(first.certified)
        return first

    monkeypatch.setattr(Termination, "after", watched)
    model.set_params(solver=Newton(NewtonSettings(max_qp_rounds=0))).fit(X, target)
    assert set(findings) == {False, True}
