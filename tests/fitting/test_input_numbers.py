"""Degenerate and badly scaled numbers give the right model, or say that they did not."""

import tracemalloc

import numpy as np
import pytest
from numpy.polynomial import legendre
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import LinAlgWarning
from sklearn.linear_model import Ridge
from torch.overrides import TorchFunctionMode

from skeverywhere import Huber, InfeasibleToleranceError, Kernel
from tests.kinds import classification, classifier, every_kind, regression, regressor

X, y = regression()
LABELS = classification(n_classes=3)[1]
LOSSES = pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "log_loss"])


def solve(loss, X, y=y, **parameters):
    if loss == "log_loss":
        model = classifier(**parameters).fit(X, LABELS)
    else:
        model = regressor(loss=loss, **parameters).fit(X, y)
    assert model.certificate_.status == "optimal"
    return model


def assert_same_optimum(model, expected, rel=1e-7):
    assert model.certificate_.primal == pytest.approx(expected.certificate_.primal, rel=rel)


@LOSSES
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_constant_and_duplicated_columns(loss, container):
    awkward = np.c_[X, X, np.full(40, 0.1), np.zeros(40)]
    # Two copies of a column share its weight, which halves the penalty.
    model = solve(loss, container(awkward), alpha=0.02)
    assert_same_optimum(model, solve(loss, X, alpha=0.01))
    assert_allclose(model.coef_[..., 6:], 0, atol=1e-6)


def test_collinear_columns_without_a_penalty_warn():
    with pytest.warns(LinAlgWarning, match="alpha"):
        model = solve("squared_error", np.c_[X, X], alpha=0)
    assert_same_optimum(model, solve("squared_error", X, alpha=0))


@pytest.mark.parametrize("model", ["linear", "kernel"])
def test_duplicated_rows(model):
    twice = solve("squared_error", np.r_[X, X], np.r_[y, y], model=model, alpha=0.01)
    assert_same_optimum(twice, solve("squared_error", X, model=model, alpha=0.01))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_more_columns_than_rows(container):
    X, y = regression(15, 60)
    model = solve("squared_error", container(X), y, tolerance=0.3, gamma=np.inf, alpha=5.0)
    assert np.count_nonzero(model.dual_coef_) > 3
    assert_allclose(model.coef_, Ridge(5 * 15 / 2).fit(X, y, 1 + model.dual_coef_).coef_, atol=1e-4)


@LOSSES
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "change",
    [lambda X: X * [1e-6, 1, 1e6], lambda X: X * [1e3, 1, 1] + [1e9, 0, 0]],
    ids=["scales", "timestamp"],
)
def test_the_units_of_columns_do_not_matter_without_a_penalty(loss, container, change):
    assert_same_optimum(solve(loss, container(change(X)), alpha=0), solve(loss, X, alpha=0))


@pytest.mark.parametrize("kind", ["kernel", "lbfgs", "mlp"])
def test_a_timestamp_column_in_other_models(kind):
    stamped = X + np.array([1e9, 0, 0])
    assert_allclose(
        regressor(kind).fit(stamped, y).predict(stamped),
        regressor(kind).fit(X, y).predict(X),
        atol=1e-2,
    )


def test_one_hot_columns_beside_a_large_one():
    rows = np.c_[np.eye(3)[LABELS], 1e5 * X[:, 0]]
    model = solve("squared_error", rows, tolerance=0.5)
    ridge = Ridge(1e-4 * 20, solver="svd").fit(rows, y, 1 + model.dual_coef_)
    assert_allclose(model.predict(rows), ridge.predict(rows), atol=1e-3)


def test_monomials_of_degree_twenty():
    x = np.linspace(-1, 1, 200)
    options = {"y": np.abs(x), "tolerance": 0.02, "gamma": np.inf, "alpha": 0, "tol": 1e-6}
    monomials = solve("squared_error", np.vander(x, 21)[:, :-1], **options)
    orthogonal = solve("squared_error", legendre.legvander(x, 20)[:, 1:], **options)
    assert_same_optimum(monomials, orthogonal, rel=2e-6)
    assert np.abs(monomials.predict(np.vander(x, 21)[:, :-1]) - np.abs(x)).max() <= 0.02


@every_kind
@pytest.mark.parametrize("scale", [2.0**-27, 2.0**40], ids=["1e-8", "1e12"])
def test_the_units_of_the_target_do_not_matter(kind, scale):
    target = y + 3
    if kind == "trees":  # scikit-learn's trees stop splitting below an absolute impurity.
        scale = max(scale, 2.0**-10)
    model = regressor(kind, scale).fit(X, scale * target)
    assert_allclose(model.predict(X) / scale, regressor(kind).fit(X, target).predict(X), atol=1e-2)


@pytest.mark.parametrize("kind", ["linear", "kernel", "lbfgs", "mlp"])
def test_columns_whose_squares_overflow_are_refused(kind):
    with pytest.raises(ValueError, match="Scale the columns"):
        regressor(kind).fit(1e200 * X, y)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_targets_whose_squares_leave_float64_are_refused(scale):
    with pytest.raises(ValueError, match="Change its units"):
        regressor().fit(X, scale * y)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", Huber()], ids=str)
@pytest.mark.parametrize("gamma", [5.0, np.inf])
@pytest.mark.parametrize(
    ("rows", "target"),
    [
        (X, np.zeros(40)),
        (X, np.full(40, 0.1)),
        (X, X @ [1, 2, 3] + 4),
        (1e3 * X + 1e9, X @ [1, 2, 3]),
        (X[:1], y[:1]),
    ],
    ids=["zero", "constant", "perfect", "perfect with timestamps", "one row"],
)
def test_targets_that_can_be_fitted_exactly(loss, gamma, rows, target):
    alpha = 0 if np.ptp(target) else 1e-4
    model = solve(loss, rows, target, tolerance="auto", gamma=gamma, alpha=alpha)
    assert_allclose(model.predict(rows), target, atol=1e-7)
    assert model.certificate_.feasible
    assert 0 < model.tolerance_ < 1e-5


@every_kind
@pytest.mark.parametrize("n", [1, 40])
def test_a_constant_target_in_every_model(kind, n):
    model = regressor(kind, "auto").fit(X[:n], np.full(n, 7.0))
    assert model.certificate_.status != "not_converged"
    assert np.isfinite(model.predict(X)).all()
    if kind not in ("mlp", "module"):
        assert_allclose(model.predict(X), 7.0)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("tolerance", [None, "auto", 0.01])
def test_separable_classes_without_a_penalty(n_classes, tolerance):
    labels = X[:, 0].argsort().argsort() * n_classes // 40
    model = classifier("linear", tolerance, np.inf, alpha=0).fit(X, labels)
    # The infimum, 0, is not attained; the fit ends within rounding of it.
    assert model.certificate_.primal < 1e-12
    assert model.certificate_.feasible
    assert model.score(X, labels) == 1


@LOSSES
@pytest.mark.parametrize("gamma", [1e-6, 1e6, 1e12])
def test_extreme_gammas_on_a_tolerance_that_some_rows_miss(loss, gamma):
    model = solve(loss, X, gamma=gamma, tolerance=0.5)
    assert_allclose(model.dual_coef_[model.violation_ > 1e-3], gamma)
    if gamma < 1:
        assert_same_optimum(model, solve(loss, X, gamma=0), rel=1e-5)


@LOSSES
def test_a_huge_gamma_on_a_tolerance_that_can_be_met(loss):
    tolerance = 0.9 * solve(loss, X, tolerance=0, gamma=0).violation_.max()
    hard = solve(loss, X, gamma=np.inf, tolerance=tolerance)
    assert_same_optimum(solve(loss, X, gamma=1e12, tolerance=tolerance), hard)


@pytest.mark.parametrize("distance", [-1e-6, 0, 1e-6])
def test_log_loss_tolerances_around_even_odds(distance, recwarn):
    X, y = classification()
    tolerance = np.log(2) * (1 + distance)
    model = classifier("linear", tolerance, np.inf)
    if distance < 0:
        with pytest.raises(InfeasibleToleranceError):
            model.fit(X, y)
        return
    model.fit(X, y)
    assert_allclose(model.predict_proba(X), 0.5, atol=1e-3)
    if model.certificate_.status == "optimal":
        assert -model.predict_log_proba(X)[np.arange(40), y].min() <= tolerance
    else:  # Only the model that is exactly zero is feasible.
        assert distance == 0
        assert "did not converge" in str(recwarn.pop().message)


@LOSSES
@pytest.mark.parametrize("gamma", [5.0, np.inf])
def test_auto_on_nineteen_rows_is_the_largest_error(loss, gamma):
    weight = np.arange(40) < 19
    model, target = (classifier(), LABELS) if loss == "log_loss" else (regressor(loss=loss), y)
    ordinary = model.set_params(tolerance=0, gamma=0).fit(X, target, weight)
    largest, primal = ordinary.violation_[:19].max(), ordinary.certificate_.primal
    model.set_params(tolerance="auto", gamma=gamma).fit(X, target, weight)
    assert np.max(model.tolerance_) == pytest.approx(largest, rel=1e-6)
    assert model.certificate_.primal == pytest.approx(primal, rel=1e-7)
    assert model.certificate_.status == "optimal"


class LargestAllocation(TorchFunctionMode):
    """Watches the tensors that torch makes, and the peak of NumPy's memory, in bytes."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        # A view of NumPy's memory cannot be resized, and is not torch's allocation.
        if getattr(result, "is_cpu", False) and str(result.layout) == "torch.strided":
            storage = result.untyped_storage()
            self.size = max(self.size, storage.nbytes() * storage.resizable())
        return result

    def __enter__(self):
        tracemalloc.start()
        return super().__enter__()

    def __exit__(self, *details):
        self.size = max(self.size, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        super().__exit__(*details)


@pytest.mark.parametrize("shape", [(200_000, 2), (100, 20_000)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["linear", "kernel"])
def test_nothing_grows_with_the_square_of_a_side(kind, shape):
    X, y = regression(*shape)
    with LargestAllocation() as largest:
        model = regressor(kind, 2 * y.std(), alpha=1.0, tol=1e-4).fit(X, y)
    assert model.certificate_.status == "optimal"
    assert largest.size < 100e6


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dense_rows_are_not_copied(dtype):
    X, y = regression(45_000, 100)  # The solver keeps its own copy of up to 32 MiB.
    X = (10 * X).astype(dtype)
    with LargestAllocation() as largest:
        regressor("linear", "auto", tol=1e-4).fit(X, y).predict(X)
    assert largest.size < X.size * 8 / 4


def test_too_many_kernel_features_are_refused_before_they_are_made():
    X, y = regression(200_000, 2)
    with LargestAllocation() as largest, pytest.raises(ValueError, match="n_components=5368"):
        regressor(model=Kernel(n_components=200_000)).fit(X, y)
    assert largest.size < 20e6
