"""The exact solver's fast paths and its proofs, each against a plainer route to the answer."""

import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import linprog
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures

from skeverywhere import (
    Huber,
    InfeasibleToleranceError,
    Invariance,
    Kernel,
    Monotonic,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    RequiredCases,
    Shift,
    gamma_path,
    smallest_tolerance,
    tolerance_path,
)
from skeverywhere._fitting import shifts
from skeverywhere._solvers.newton import systems
from skeverywhere._solvers.newton.envelopes import project_on_capped_simplex
from skeverywhere._solvers.newton.settings import NewtonSettings
from skeverywhere._solvers.newton.solver import Newton


def make(n_rows, n_columns, n_classes=0, **parameters):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.6)
    scores = X @ rng.standard_normal((n_columns, max(n_classes, 1))) / np.sqrt(n_columns)
    if n_classes:
        y = (3 * scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        return PointwiseConstrainedClassifier(**parameters), X, y
    y = scores[:, 0] + rng.uniform(-1, 1, n_rows) ** 3
    return PointwiseConstrainedRegressor(**parameters), X, y


def with_settings(estimator, **settings):
    return estimator.set_params(solver=Newton(NewtonSettings(**settings)))


def assert_same_optimum(fitted, expected):
    assert fitted.certificate_.status == expected.certificate_.status == "optimal"
    assert fitted.certificate_.primal == pytest.approx(expected.certificate_.primal, rel=3e-8)
    assert_allclose(fitted.coef_, expected.coef_, atol=2e-4 * np.abs(expected.coef_).max())


PROBLEMS = {
    "squared": {"tolerance": 0.6},
    "hard": {"tolerance": 1.0, "gamma": np.inf},
    "one side": {"tolerance": 0.5, "side": "over"},
    "absolute": {"tolerance": 0.6, "loss": "absolute_error", "alpha": 1e-2},
    "two classes": {"n_classes": 2, "tolerance": 1.5},
    "two classes, hard": {"n_classes": 2, "tolerance": 2.5, "gamma": np.inf},
    "three classes": {"n_classes": 3, "tolerance": 1.5},
    "invariance": {"tolerance": 0.6, "constraints": {"a": Invariance(Shift(0, 1.0), 0.01)}},
    "per row": {"tolerance": lambda X, y: np.where(y > 0, 0.5, np.inf)},
}
each_problem = pytest.mark.parametrize("parameters", PROBLEMS.values(), ids=PROBLEMS)


@each_problem
def test_screening_and_stale_hessians_change_nothing(parameters):
    estimator, X, y = make(12_000, 3, **parameters)
    expected = with_settings(clone(estimator), cheap_hessian=np.inf, max_qp_rounds=0).fit(X, y)
    with_settings(estimator, cheap_hessian=0, fewest_screened_rows=1000, max_qp_rounds=0)
    assert_same_optimum(estimator.fit(X, y), expected)
    if parameters.keys().isdisjoint(["loss", "constraints"]):
        assert estimator.n_iter_ < expected.n_iter_


@pytest.mark.parametrize("near_qp_rows", [2, 100])
@pytest.mark.parametrize(
    "parameters",
    [
        *(PROBLEMS[name] for name in ("squared", "hard", "invariance", "per row")),
        {"tolerance": 0.3, "gamma": 100.0},
        {"tolerance": 0.3, "constraints": {"a": Invariance(Shift(0, 1.0), 0.01, gamma=3.0)}},
    ],
)
def test_a_quadratic_program_takes_one_step_after_the_active_set_method(parameters, near_qp_rows):
    estimator, X, y = make(3000, 3, **parameters)
    expected = with_settings(clone(estimator), max_qp_rounds=0).fit(X, y)
    with_settings(estimator, near_qp_rows=near_qp_rows, max_qp_rounds=500)
    assert_same_optimum(estimator.fit(X, y), expected)
    assert estimator.n_iter_ == len(estimator.history_["gap"]) == 2 < expected.n_iter_


@pytest.mark.parametrize("constraints", [None, {"a": Invariance(Shift(0, 1.0), 0.01, gamma=3.0)}])
@pytest.mark.parametrize(
    ("path", "name", "grid"),
    [
        (gamma_path, "gamma", [0.5, 1.0, 2.0, 4.0, 50.0, 60.0]),
        (tolerance_path, "tolerance", [0.7, 0.6, 0.5, 0.45, 0.3, 0.25]),
        (tolerance_path, "tolerance", [0.6, 0.5, 0.4, PROBLEMS["per row"]["tolerance"], 0.5, 0.4]),
    ],
)
def test_a_path_of_quadratic_programs_ends_where_cold_fits_do(path, name, grid, constraints):
    estimator, X, y = make(3000, 3, tolerance=0.6, constraints=constraints)
    weight = 1 + np.arange(len(y)) % 3
    table = path(estimator, X, y, grid, sample_weight=weight)
    assert set(table.status) == {"optimal"} and table.n_iter.max() == 2
    with_settings(estimator, max_qp_rounds=0)
    cold = [estimator.set_params(**{name: value}).fit(X, y, weight).predict(X) for value in grid]
    losses = np.average(np.square(cold - y), axis=1, weights=weight)
    assert_allclose(table.mean_loss, losses, rtol=1e-5)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "parameters",
    [
        {"tolerance": 1.5},
        {"tolerance": 1.5, "gamma": 100.0},
        {"tolerance": 2.5, "gamma": np.inf},
        {"tolerance": lambda X, y: np.where(y > 0, 1.0, np.inf)},
        {"tolerance": 1.5, "constraints": {"a": Invariance(Shift(0, 1.0), 0.01)}},
    ],
)
def test_two_classes_take_fewer_steps_after_the_active_set_method(parameters, is_weighted):
    estimator, X, y = make(3000, 3, n_classes=2, **parameters)
    weight = np.arange(len(y)) % 4 if is_weighted else None
    expected = with_settings(clone(estimator), max_qp_rounds=0).fit(X, y, weight)
    assert_same_optimum(estimator.fit(X, y, weight), expected)
    assert estimator.n_iter_ < expected.n_iter_


@pytest.mark.parametrize("gamma", [3.0, np.inf])
def test_equal_rows_and_equal_steps_get_equal_multipliers(gamma):
    estimator, X, y = make(200, 3, tolerance=None, gamma=gamma)
    estimator.tolerance = (1.001 if gamma == np.inf else 0.9) * smallest_tolerance(estimator, X, y)
    once, twice = clone(estimator).fit(X, y), estimator.fit(np.vstack([X, X]), np.r_[y, y])
    assert ((once.dual_coef_ > 0) & (once.dual_coef_ < gamma)).any()
    assert_allclose(twice.dual_coef_, np.tile(once.dual_coef_, 2), rtol=1e-4)
    against = Monotonic(Shift(0, -np.sign(once.coef_[0])))
    steps = estimator.set_params(tolerance=None, constraints={"a": against}).fit(X, y).constraints_
    assert_allclose(steps["a"].dual_coef_, steps["a"].dual_coef_.max())
    assert steps["a"].dual_coef_.max() > 0


@pytest.mark.parametrize("gamma", [0.2, np.inf])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_one_row_stands_for_the_equal_steps_of_a_linear_model(n_classes, gamma, monkeypatch):
    rising = Monotonic([Shift(0, 1.0), Shift(1, -0.5), Shift(2, 0.5)], gamma)
    rising.label = 1 if n_classes else None
    estimator, X, y = make(300, 3, n_classes, tolerance=1.0, constraints={"a": rising})
    weight = np.linspace(1, 2, len(y))
    expected = clone(estimator).fit(X, y, weight)
    monkeypatch.setattr(shifts, "FEWEST_ENTRIES", 0)
    sizes, solve = [], Newton._solve

    def watched(self, problem, *arguments):
        sizes.extend(len(term) for key, term in problem.terms.items() if key[0] == "a")
        return solve(self, problem, *arguments)

    monkeypatch.setattr(Newton, "_solve", watched)
    assert_same_optimum(estimator.fit(X, y, weight), expected)
    assert set(sizes) == {1}
    found, wanted = estimator.constraints_["a"], expected.constraints_["a"]
    assert wanted.dual_coef_.any()
    assert_allclose(found.violation_, wanted.violation_, atol=1e-4)
    assert_allclose(weight @ found.dual_coef_, weight @ wanted.dual_coef_, rtol=1e-3, atol=1e-3)
    assert str(estimator.certificate_).count("300") == str(expected.certificate_).count("300")


@each_problem
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_conjugate_gradients_agree_with_factorisation(parameters, container):
    estimator, X, y = make(200, 8, **parameters)
    expected = clone(estimator).fit(X, y)
    with_settings(estimator, most_whitened_columns=0)
    assert_same_optimum(estimator.fit(container(X), y), expected)


def test_many_classes_need_no_hessian(monkeypatch):
    estimator, X, y = make(300, 6, n_classes=8, tolerance=2.0)
    expected = clone(estimator).fit(X, y)
    with_settings(estimator, largest_hessian=10)
    monkeypatch.setattr(systems, "smooth_hessian", None)
    assert_same_optimum(estimator.fit(X, y), expected)


@pytest.mark.parametrize("offset", [0.0, 1e6])
@pytest.mark.parametrize("n_classes", [0, 3])
def test_streamed_rows_agree_with_a_copy(n_classes, offset):
    estimator, X, y = make(300, 5, n_classes)
    X[:, 0] += offset
    expected = clone(estimator).fit(X, y)
    with_settings(estimator, largest_copy=0)
    assert_same_optimum(estimator.fit(X, y), expected)


class LargestDouble(torch.overrides.TorchFunctionMode):
    """Records the size of the largest float64 tensor that is made."""

    n_bytes = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.n_bytes = max(self.n_bytes, result.nbytes)
        return result


def test_a_float32_memory_map_is_never_converted_whole(tmp_path):
    estimator, X, y = make(125_000, 40)
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    with LargestDouble() as largest:
        estimator.fit(X, y)
    numpy_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert estimator.certificate_.status == "optimal"
    assert max(numpy_peak, largest.n_bytes) < X.nbytes / 2


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_wide_rows_satisfy_strong_duality(container):
    estimator, X, y = make(40, 20_000, tolerance=0.1, alpha=300.0)
    estimator.fit(container(X), y)
    assert estimator.certificate_.status == "optimal"
    assert estimator.dual_coef_.any()
    ridge = Ridge(alpha=300.0 * 40 / 2).fit(X, y, sample_weight=1 + estimator.dual_coef_)
    assert_allclose(estimator.predict(X), ridge.predict(X), atol=1e-5)


def chebyshev(X, y):
    """Return the smallest worst error of a linear model, by HiGHS."""
    A, ones = np.column_stack([X, np.ones(len(y))]), np.ones((len(y), 1))
    cost = np.eye(A.shape[1] + 1)[-1]
    return linprog(cost, np.block([[A, -ones], [-A, -ones]]), np.r_[y, -y], bounds=(None, None)).fun


@pytest.mark.parametrize("distance", [1e-3, 1e-6, 1e-9])
def test_either_side_of_the_smallest_tolerance(distance):
    estimator, X, y = make(100, 4, gamma=np.inf)
    smallest = chebyshev(X, y)
    estimator.set_params(tolerance=smallest * (1 + distance)).fit(X, y)
    assert estimator.certificate_.status == "optimal"
    assert np.abs(estimator.predict(X) - y).max() <= estimator.tolerance
    with pytest.raises(InfeasibleToleranceError) as caught:
        estimator.set_params(tolerance=smallest * (1 - distance)).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(smallest, rel=1e-9)
    assert len(caught.value.rows) == X.shape[1] + 2


@pytest.mark.parametrize("tolerance", [1e-9, 0.05])
def test_the_smallest_tolerance_of_a_degenerate_grid(tolerance):
    grid = np.mgrid[-1:1:21j, -1:1:21j].reshape(2, -1).T
    X, y = PolynomialFeatures(8).fit_transform(grid), np.exp(-8 * ((grid - 0.2) ** 2).sum(axis=1))
    with pytest.raises(InfeasibleToleranceError) as caught:
        PointwiseConstrainedRegressor(tolerance, np.inf).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(chebyshev(X, y), rel=1e-7)


def test_a_tiny_one_sided_bound_is_met():
    X, y = load_diabetes(return_X_y=True)
    fitted = PointwiseConstrainedRegressor(1e-6, np.inf, side="over").fit(X, y)
    assert fitted.certificate_.status == "optimal"
    assert (fitted.predict(X) - y).max() <= 1e-6


def test_large_multipliers_do_not_widen_the_allowance_for_rounding():
    X, y = load_breast_cancer(return_X_y=True)  # Separable, but only by huge weights.
    certificate = PointwiseConstrainedClassifier(0.5, np.inf).fit(X, y).certificate_
    assert certificate.status == "optimal"
    assert certificate.gap <= 3e-8 * certificate.primal


@pytest.mark.parametrize("seed", [13, 41, 46])
def test_a_gap_just_above_tol_is_not_put_down_to_rounding(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 3400, (200, 1)), rng.integers(0, 7000, (200, 1))
    X = np.hstack([*counts, 10 * rng.random((200, 4))])
    y = X[:, 0] + X[:, 1]
    tolerance = np.median(np.abs(Ridge(0.01).fit(X, y).predict(X) - y))
    fitted = PointwiseConstrainedRegressor(tolerance, np.inf, loss=Huber(400.0), alpha=1e-4)
    fitted.fit(X, y)
    assert fitted.certificate_.status == "optimal"
    assert fitted.certificate_.primal == pytest.approx(1e-4, rel=1e-7)  # alpha/2 times 1² + 1².


def test_an_ill_conditioned_basis_close_to_the_smallest_tolerance():
    grid = np.stack(np.meshgrid(*2 * [np.linspace(0, 1, 25)]), axis=-1).reshape(-1, 2)
    y = np.exp(-20 * ((grid - 0.3) ** 2).sum(axis=1))
    powers = PolynomialFeatures(8, include_bias=False)
    tolerance = 1.001 * chebyshev(powers.fit_transform(2 * grid - 1), y)
    fitted = PointwiseConstrainedRegressor(tolerance, np.inf, alpha=0, tol=1e-7)
    fitted.fit(powers.fit_transform(grid), y)
    expected = clone(fitted).fit(powers.fit_transform(2 * grid - 1), y)
    assert fitted.certificate_.status == "optimal"
    assert fitted.certificate_.primal == pytest.approx(expected.certificate_.primal, rel=3e-7)


@pytest.mark.parametrize("degree", [8, 12, 16, 20])
def test_monomials_never_get_a_bound_above_the_optimum(degree):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 200)
    y = np.sin(6 * x) + 0.1 * rng.standard_normal(200)
    estimator = PointwiseConstrainedRegressor(0.15, alpha=0)
    best = clone(estimator).fit(np.polynomial.legendre.legvander(2 * x - 1, degree)[:, 1:], y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        certificate = estimator.fit(np.vander(x, degree + 1)[:, :-1], y).certificate_
    assert certificate.dual <= best.certificate_.primal
    if certificate.status == "optimal":
        assert certificate.primal == pytest.approx(best.certificate_.primal, rel=1e-7)
    else:
        assert ConvergenceWarning in [warning.category for warning in caught]


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_columns_whose_squares_underflow_do_not_pass_for_constants(container):
    estimator, X, y = make(50, 3, alpha=0)
    with pytest.raises(ValueError, match="too small to square"):
        estimator.fit(container(1e-200 * X), y)


def test_a_conflict_names_only_the_constraints_that_take_part():
    estimator, X, y = make(50, 3, tolerance=None)
    estimator.constraints = {
        "bystander": RequiredCases(X[1:2], [0.0], 0.1),
        "high": RequiredCases(X[:1], [1.0], 0.1),
        "low": RequiredCases(X[[2, 0]], [0.0, -1.0], 0.1),
    }
    with pytest.raises(InfeasibleToleranceError) as caught:
        estimator.fit(X, y)
    assert {name: rows.tolist() for name, rows in caught.value.constraints.items()} == {
        "high": [0],
        "low": [1],
    }


@pytest.mark.parametrize("cap", [0.5, 3.0, np.inf])
@pytest.mark.parametrize("n_pieces", [1, 2, 5])
def test_projection_on_the_capped_simplex_is_the_nearest_point(n_pieces, cap):
    values = torch.randn(200, n_pieces, generator=torch.Generator().manual_seed(0)).double() * 2
    projected, _ = project_on_capped_simplex(values, cap)
    assert (projected >= 0).all()
    assert (projected.sum(dim=1) <= cap * (1 + 1e-14)).all()
    # No vertex of the set makes an acute angle with the way back to the values.
    vertices = torch.cat([torch.zeros(1, n_pieces), min(cap, 100.0) * torch.eye(n_pieces)]).double()
    angles = torch.einsum("np,nvp->nv", values - projected, vertices - projected.unsqueeze(1))
    assert angles.max() <= 1e-12


@pytest.mark.parametrize("n_classes", [0, 2])
@pytest.mark.parametrize("scale", [1e10, 1e16])
@pytest.mark.parametrize("may_drop_the_start", [True, False])
def test_a_distant_warm_start_proves_nothing_false(n_classes, scale, may_drop_the_start):
    estimator, X, y = make(120, 4, n_classes, tolerance=0.6, warm_start=True, max_iter=100)
    expected = clone(estimator).fit(scale * X, y)
    estimator.fit(X, y)
    if may_drop_the_start:
        assert_same_optimum(estimator.fit(scale * X, y), expected)
        return
    with_settings(estimator, worst_warm_start=np.inf)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        certificate = estimator.fit(scale * X, y).certificate_
    assert certificate.dual <= expected.certificate_.primal
    if certificate.status == "optimal":
        assert_same_optimum(estimator, expected)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_a_tol_of_zero_stops_at_rounding_level(loss):
    estimator, X, y = make(120, 4, tolerance=0.6, tol=0, loss=loss)
    certificate = estimator.fit(X, y).certificate_
    assert estimator.n_iter_ < 100
    assert certificate.gap <= 1e-12 * certificate.primal


def test_a_kernel_that_is_too_smooth_names_the_remedy_that_works():
    x, noise = np.linspace(0, 1, 30)[:, None], np.random.default_rng(0).standard_normal(30)
    with pytest.raises(InfeasibleToleranceError, match="shorter length_scale"):
        PointwiseConstrainedRegressor(0.1, np.inf, model="kernel").fit(x, noise)
    model = PointwiseConstrainedRegressor(0.1, np.inf, model=Kernel(length_scale=0.02))
    assert model.fit(x, noise).certificate_.feasible
