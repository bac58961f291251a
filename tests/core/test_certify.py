"""A certificate and its warnings say what is true, even where a solver does not."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import SplineTransformer

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere._core.rows import DenseRows
from skeverywhere._solvers.newton import cache
from skeverywhere._solvers.newton.solver import Newton

rng = np.random.default_rng(11)
X = rng.normal(size=(120, 3))
EXACT = X @ [1.0, -2.0, 3.0]
y = EXACT + rng.uniform(-1, 1, 120)
POWERS = np.linspace(0, 1, 60)[:, None] ** np.arange(1, 41)
ZIGZAG = (-1.0) ** np.arange(60)


class Misreporting(Newton):
    """Multiplies its lower bound by a factor."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def _solve(self, problem, model, start, settings):
        solution = super()._solve(problem, model, start, settings)
        return replace(solution, bound=self.factor * solution.bound)


@pytest.mark.parametrize("factor", [1 + 1e-6, 2.0, math.inf])
@pytest.mark.parametrize(("kind", "target"), [(Regressor, y), (Classifier, y > 0)])
def test_a_bound_above_the_objective_is_withdrawn_with_a_warning(kind, target, factor):
    with pytest.warns(ConvergenceWarning), pytest.warns(RuntimeWarning, match="disproves"):
        model = kind(0.8, solver=Misreporting(factor)).fit(X, target)
    assert model.certificate_.status == "not_converged"
    assert model.certificate_.dual == 0


def test_a_weak_bound_is_not_optimal_and_an_honest_one_is():
    assert Regressor(0.8, solver=Misreporting(1.0)).fit(X, y).certificate_.status == "optimal"
    with pytest.warns(ConvergenceWarning, match="proved to be within"):
        certificate = Regressor(0.8, solver=Misreporting(1 - 1e-6)).fit(X, y).certificate_
    assert certificate.status == "not_converged"
    assert certificate.gap == pytest.approx(1e-6 * certificate.primal, rel=0.05)


@pytest.mark.parametrize(
    "loss", ["squared_error", "absolute_error", sk.Huber(), sk.Quantile(0.8), "poisson", "gamma"]
)
def test_rounding_leaves_the_bound_of_a_perfect_fit_true(loss):
    for seed in range(100 if loss == "squared_error" else 15):
        draw = np.random.default_rng(seed)
        rows = draw.uniform(0, 3, (draw.integers(6, 40), draw.integers(1, 4)))
        target = rows @ draw.integers(1, 3, rows.shape[1])
        target = np.exp(target) if loss in ("poisson", "gamma") else target
        model = Regressor(None, loss=loss, alpha=0).fit(rows, target * 10.0 ** draw.integers(-6, 7))
        assert model.certificate_.status == "optimal"


@pytest.fixture(params=["basis", "design"])
def lost_direction(request, monkeypatch):
    """Make the solver blind to the last column, without its knowing."""
    fit_basis, make_design = cache.fit_basis, cache.make_design

    def narrow_basis(*args):
        basis = fit_basis(*args)
        return replace(basis, transform=basis.transform[:, :-1], inverse=basis.inverse[:-1])

    def blind_design(view, basis, largest_copy):
        data = sparse.csr_array(view.rows.data).toarray()
        data[:, -1] = basis.mean[-1].item()
        return make_design(view._replace(rows=DenseRows(data)), basis, largest_copy)

    faults = {"basis": ("fit_basis", narrow_basis), "design": ("make_design", blind_design)}
    monkeypatch.setattr(cache, *faults[request.param])


@pytest.mark.usefixtures("lost_direction")
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("alpha", [0, 1e-3, 100])
def test_a_lost_direction_leaves_the_lower_bound_true(container, alpha):
    ridge = (Ridge(alpha * len(y) / 2) if alpha else LinearRegression()).fit(X, y)
    best = np.mean((ridge.predict(X) - y) ** 2) + alpha / 2 * ridge.coef_ @ ridge.coef_
    with pytest.warns(ConvergenceWarning):
        model = Regressor(None, alpha=alpha, max_iter=10).fit(container(X), y)
    assert model.certificate_.status == "not_converged"
    assert model.certificate_.dual <= best < model.certificate_.primal


@pytest.mark.usefixtures("lost_direction")
def test_a_lost_direction_proves_no_conflict():
    with pytest.warns(ConvergenceWarning, match="hard tolerance fails"):
        model = Regressor(0.1, np.inf, max_iter=40).fit(X, EXACT)
    assert model.certificate_.status == "not_converged"


@pytest.mark.usefixtures("lost_direction")
def test_a_lost_direction_gives_no_smallest_tolerance():
    with pytest.warns(ConvergenceWarning, match="NaN"):
        assert math.isnan(sk.smallest_tolerance(Regressor(), X, y))


def test_the_smallest_tolerance_is_nan_where_rounding_hides_it():
    with pytest.warns(ConvergenceWarning, match="orthogonal basis"):
        smallest = sk.smallest_tolerance(Regressor(), POWERS, ZIGZAG)
    assert math.isnan(smallest)
    assert not len(smallest.rows)


def test_the_smallest_tolerance_is_zero_where_a_model_fits_every_row():
    assert sk.smallest_tolerance(Regressor(), X, EXACT) == 0
    assert sk.smallest_tolerance(Classifier(), X, EXACT > 0) == 0


def remarks(model, X, y):
    printed = str(model.fit(X, y).certificate_)
    return {word for word in ("rounding", "alpha", "norm") if word in printed}


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (Regressor(), y),
        (Regressor(1.2, np.inf, loss="absolute_error"), y),
        (Regressor(None), np.c_[y, -y]),
        (Classifier(), y > 0),
        (Classifier(), np.digitize(y, [-2, 2])),
    ],
)
def test_an_ordinary_fit_has_no_remarks(model, target):
    assert remarks(model, X, target) == set()


def test_a_gap_that_only_rounding_excuses_is_remarked_on():
    model = Regressor(None, alpha=0)
    assert remarks(model, X, EXACT + 0.1) == {"rounding"}
    assert model.certificate_.status == "optimal"
    assert model.certificate_.gap > model.tol * model.certificate_.primal


@pytest.mark.parametrize("offset", [1e7, 1e10, 1e13])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_optimal_means_within_tol_unless_rounding_is_named(offset):
    model = Regressor(0.7, loss=sk.Huber(0.5))
    is_named, certificate = "rounding" in remarks(model, X, y + offset), model.certificate_
    is_within = certificate.gap <= model.tol * certificate.primal
    assert is_named == (certificate.status == "optimal" and not is_within)


@pytest.mark.parametrize(("kind", "target"), [(Regressor, y), (Classifier, y > 0)])
def test_a_penalty_that_spoils_the_fit_is_remarked_on(kind, target):
    assert remarks(kind(None, alpha=1e-4), X / 1e3, target) == {"alpha"}
    assert remarks(kind(None), X / 1e3, target) == set()
    assert remarks(kind(None, alpha=1e-12), X / 1e3, target) == set()


def test_a_bound_on_several_targets_is_called_a_norm_and_is_one():
    targets, model = np.c_[y, EXACT - y], Regressor(1.0)
    assert remarks(model, X, targets) == {"norm"}
    distance = np.linalg.norm(model.predict(X) - targets, axis=1)
    np.testing.assert_allclose(model.violation_, np.maximum(distance - 1, 0), atol=1e-12)


CAUSES = {
    "steps": "raise max_iter",
    "collinear": "nearly collinear",
    "cancellation": "large terms that cancel",
    "no room": "next to no room",
    "passes": "still moving",
    "infeasible": "may be infeasible",
}
BOTH_WAYS = sk.LinearConstraint([1], [None], 0.1), sk.LinearConstraint([-3], [None], -0.3 - 1e-16)


def squared(output, y):
    return (output - y) ** 2


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(
    ("cause", "model", "rows", "target"),
    [
        ("steps", Regressor(0.5, max_iter=2), X, y),
        ("collinear", Regressor(None, alpha=0), POWERS, ZIGZAG),
        ("cancellation", Regressor(0.5, alpha=0), X + np.array([1e12, 0, 0]), y),
        ("no room", Regressor(None, constraints=dict(zip("ab", BOTH_WAYS, strict=True))), X, y),
        ("passes", Regressor(0.2, loss=squared, max_iter=3), X, y),
        ("infeasible", Regressor(0.01, np.inf, loss=squared), X[:20], y[:20]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_warning_names_its_own_cause_and_no_other(cause, model, rows, target):
    with pytest.warns(ConvergenceWarning) as caught:
        model.fit(rows, target)
    assert RuntimeWarning not in {warning.category for warning in caught}
    message = " ".join(str(warning.message) for warning in caught)
    assert {name for name, words in CAUSES.items() if words in message} == {cause}


def poisson(output, y):
    return output.exp() - y * output


def gamma_deviance(output, y):
    return output + y * torch.exp(-output)


@pytest.mark.parametrize("loss", [poisson, gamma_deviance])
def test_lbfgs_does_as_well_as_a_constant_that_meets_the_constraint(loss):
    amounts = np.random.default_rng(0).gamma(4, np.exp(6 + 0.4 * X[:, 0]) / 4)
    covered = {"covered": sk.CustomConstraint(lambda output, y: y - output.exp(), 200)}
    model = Regressor(None, loss=loss, constraints=covered).fit(X, amounts)
    assert model.certificate_.status == "local"
    assert (amounts - np.exp(model.predict(X))).max() <= 200
    constant = torch.tensor(amounts.max() - 200).log()
    assert model.certificate_.primal < loss(constant, torch.tensor(amounts)).mean()


def test_lbfgs_meets_a_monotonic_constraint_under_a_loss_with_a_kink():
    x = np.linspace(0, 6, 60)[:, None]
    target = x[:, 0] + 2 * np.cos(2 * x[:, 0]) + (y - EXACT)[:60]
    common = {"preprocessor": SplineTransformer(4)}
    common["constraints"] = {"up": sk.Monotonic(sk.Shift(0, 0.2))}
    exact = Regressor(None, loss="absolute_error", **common).fit(x, target)
    model = Regressor(None, loss=lambda output, y: (output - y).abs(), tol=1e-3, **common)
    model.fit(x, target)
    assert model.certificate_.status == "local"
    assert (model.predict(x + 0.2) >= model.predict(x)).all()
    assert model.certificate_.primal == pytest.approx(exact.certificate_.primal, rel=1e-2)


@pytest.mark.filterwarnings("ignore:Only a constant model")
def test_lbfgs_meets_steps_that_undo_each_other():
    steps = {"flat": sk.Monotonic([sk.Shift(0, 1), sk.Shift(0, -1)])}
    model = Regressor(None, loss=squared, constraints=steps).fit(X[:40, :1], y[:40])
    assert model.certificate_.status == "local"
    np.testing.assert_allclose(model.predict(X[:40, :1]), y[:40].mean(), atol=1e-5)
