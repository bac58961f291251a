"""Problems whose scales, redundant columns or overlapping classes invite a wrong verdict."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import LinAlgWarning
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import SplineTransformer

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor

LOSSES = pytest.mark.parametrize(
    "loss", ["squared_error", "absolute_error", sk.Huber(0.4)], ids=["squared", "absolute", "huber"]
)
CONTAINERS = pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])


def noisy_plane(n_rows=150, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, 3))
    return X, X @ [2.0, -1.0, 0.5] + rng.uniform(-1, 1, n_rows)


def least_worst_error(X, y, scale=1.0):
    """Solve the minimax fit with HiGHS, with each row's error divided by its scale."""
    A, give = np.c_[X, np.ones(len(y))], np.broadcast_to(scale, y.shape)[:, None]
    cost = np.r_[np.zeros(A.shape[1]), 1]
    return linprog(cost, np.block([[A, -give], [-A, -give]]), np.r_[y, -y], bounds=(None, None)).fun


def optimum(model, X, y, **params):
    certificate = model.fit(X, y, **params).certificate_
    assert certificate.status == "optimal"
    return certificate.primal


def wide_with_a_timestamp():
    """Return wide rows with a column of nanoseconds, and the same with that column scaled."""
    rng = np.random.default_rng(3)
    X, day = rng.normal(size=(40, 220)), rng.uniform(0, 30, 40)
    return np.c_[1.6e18 + 8.64e13 * day, X], np.c_[1e4 * (day - 15), X], X[:, :3].sum(axis=1)


@LOSSES
def test_a_timestamp_does_not_hide_the_other_columns_of_wide_data(loss):
    # In either unit, the timestamp's weight is too small for the penalty to notice.
    raw, tame, y = wide_with_a_timestamp()
    model = Regressor(0.2, loss=loss, alpha=0.5)
    assert optimum(model, raw, y) == pytest.approx(optimum(model, tame, y), rel=1e-6)


def test_a_timestamp_does_not_hide_the_other_columns_from_a_classifier():
    raw, tame, y = wide_with_a_timestamp()
    model = Classifier(0.3, np.inf, alpha=0.5)
    assert optimum(model, raw, y > 0) == pytest.approx(optimum(model, tame, y > 0), rel=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_timestamp_in_sparse_wide_data_gives_no_false_bound():
    raw, tame, y = wide_with_a_timestamp()
    best = optimum(Regressor(0.2, alpha=0.5), tame, y)
    model = Regressor(0.2, alpha=0.5, max_iter=40).fit(sparse.csr_array(raw), y)
    assert model.certificate_.dual <= best * (1 + 1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_powers_that_fade_into_rounding_are_not_called_infeasible():
    x = np.linspace(0, 1, 70)
    X, y = x[:, None] ** np.arange(1, 211), np.cos(22 * x)
    A = np.c_[X, np.ones(len(x))]
    reached = np.abs(A @ np.linalg.lstsq(A, y, rcond=1e-15)[0] - y).max()
    model = Regressor(2 * reached, np.inf, max_iter=40).fit(X, y)
    worst = np.abs(model.predict(X) - y).max()
    assert model.certificate_.feasible == (worst <= 2 * reached)
    assert model.certificate_.status != "optimal" or worst <= 2 * reached
    # Least squares meets the bound, so no lower bound may pass its objective, or its error.
    coef = np.linalg.lstsq(A, y, rcond=1e-15)[0]
    penalty = 1e-4 / 2 * np.sum((coef[:-1] * X.std(axis=0)) ** 2)
    assert not model.certificate_.dual > (reached**2 + penalty) * (1 + 1e-9)
    assert not sk.smallest_tolerance(Regressor(), X, y) > reached


@CONTAINERS
@LOSSES
def test_a_hard_bound_holds_on_a_row_of_almost_no_weight(container, loss):
    X, y = noisy_plane(80)
    X, y[7] = np.c_[X, X[:, 0] + (np.arange(80) == 7)], y[7] + 6  # Only row 7 tells them apart.
    weights = np.where(np.arange(80) == 7, 1e-25, 1.0)
    model = Regressor(1.1, np.inf, loss=loss).fit(container(X), y, sample_weight=weights)
    assert model.certificate_.status == "optimal"
    assert np.abs(model.predict(X) - y).max() <= 1.1


def one_hot_table(n_rows=1200):
    """Return complete one-hot columns with a sum of some, a basis of their span, and a target."""
    rng = np.random.default_rng(5)
    month, shop = np.eye(12)[rng.integers(12, size=n_rows)], np.eye(3)[rng.integers(3, size=n_rows)]
    price = rng.normal(size=n_rows)
    y = month @ np.sin(np.arange(12)) + price + rng.uniform(-1, 1, n_rows)
    summer = 0.3 * month[:, 5:8].sum(axis=1) + 0.1
    return np.c_[month, shop, summer, price], np.c_[month[:, 1:], shop[:, 1:], price], y


@CONTAINERS
def test_redundant_columns_leave_the_smallest_tolerance_as_it_is(container):
    redundant, independent, y = one_hot_table()
    best = least_worst_error(independent, y)
    assert sk.smallest_tolerance(Regressor(), container(redundant), y) == pytest.approx(best)
    with pytest.raises(sk.InfeasibleToleranceError) as caught:
        Regressor(0.9 * best, np.inf).fit(container(redundant), y)
    assert caught.value.smallest_tolerance == pytest.approx(best)


@CONTAINERS
@LOSSES
def test_redundant_columns_leave_the_optimum_as_it_is(container, loss):
    redundant, independent, y = one_hot_table()
    model = Regressor(0.8, loss=loss, alpha=0)
    best = optimum(model, independent, y)
    with pytest.warns(LinAlgWarning, match="collinear"):
        assert optimum(model, container(redundant), y) == pytest.approx(best)
    assert np.abs(model.coef_).max() < 10


def test_redundant_columns_leave_a_logistic_regression_as_it_is():
    redundant, independent, y = one_hot_table()
    labels = y + np.random.default_rng(0).logistic(size=len(y)) > 0
    reference = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-12)
    expected = reference.fit(independent, labels).predict_proba(independent)
    with pytest.warns(LinAlgWarning, match="collinear"):
        model = Classifier(None, alpha=0).fit(redundant, labels)
    assert model.certificate_.status == "optimal"
    np.testing.assert_allclose(model.predict_proba(redundant), expected, atol=1e-4)


@pytest.mark.parametrize("gamma", [3.0, np.inf])
@LOSSES
def test_a_huge_tolerance_on_some_rows_is_as_good_as_none(loss, gamma):
    X, y = noisy_plane()

    def model(loose):
        return Regressor(lambda X, y: np.where(X[:, 1] > 0, loose, 0.98), gamma, loss=loss)

    assert optimum(model(1e8), X, y) == pytest.approx(optimum(model(np.inf), X, y))


def test_a_huge_tolerance_on_one_class_is_as_good_as_none():
    X, y = noisy_plane()
    huge, free = (Classifier({True: 0.4, False: loose}, np.inf) for loose in (1e7, np.inf))
    assert optimum(huge, X, y > 0) == pytest.approx(optimum(free, X, y > 0))


def test_a_relative_bound_on_targets_that_span_six_decades():
    rng = np.random.default_rng(0)
    X = np.logspace(0, 6, 200)[:, None]
    y = 3 * X[:, 0] * rng.uniform(0.9, 1.1, 200)
    best = least_worst_error(X / 1e3, y / 1e3, y / 1e3)
    assert sk.smallest_tolerance(Regressor(sk.Relative(1.0)), X, y) == pytest.approx(best, rel=1e-5)
    model = Regressor(sk.Relative(1.01 * best), np.inf).fit(X, y)
    assert model.certificate_.status == "optimal"
    assert np.abs(model.predict(X) / y - 1).max() <= 1.01 * best


@pytest.mark.parametrize("gamma", [3.0, np.inf])
@LOSSES
def test_an_offset_of_the_target_moves_only_the_intercept(loss, gamma):
    X, y = noisy_plane()
    near, far = (Regressor(1.0, gamma, loss=loss) for _ in range(2))
    assert optimum(far, X, y - 3e8) == pytest.approx(optimum(near, X, y), rel=1e-4)
    np.testing.assert_allclose(far.coef_, near.coef_, atol=1e-3)


def test_a_smallest_tolerance_far_below_the_targets_spread():
    X, y = noisy_plane()
    noise = y - X @ [2.0, -1.0, 0.5]
    smallest = sk.smallest_tolerance(Regressor(), X, y - noise + 1e-9 * noise)
    assert smallest == pytest.approx(1e-9 * least_worst_error(X, noise), rel=1e-3, abs=0)


@LOSSES
def test_a_tiny_monotonic_step_asks_what_a_large_one_does_of_a_line(loss):
    X, y = noisy_plane()
    tiny, large = (
        Regressor(None, loss=loss, constraints={"up": sk.Monotonic(sk.Shift(1, step))})
        for step in (1e-6, 1.0)
    )
    assert optimum(tiny, X, y) == pytest.approx(optimum(large, X, y), rel=1e-6)
    assert tiny.coef_[1] == pytest.approx(0, abs=1e-5)


def test_a_tiny_monotonic_step_for_a_classifier_on_splines():
    rng = np.random.default_rng(0)
    income = rng.uniform(0, 1e5, (400, 1))
    y = income[:, 0] / 3e4 + 2 * np.sin(income[:, 0] / 1e4) + rng.logistic(size=400) > 2
    up = {"up": sk.Monotonic(sk.Shift(0, 1))}
    model = Classifier(None, preprocessor=SplineTransformer(8), constraints=up).fit(income, y)
    assert model.certificate_.status == "optimal"
    assert (model.decision_function(income + 1) >= model.decision_function(income)).all()


@CONTAINERS
@pytest.mark.parametrize("alpha", [0, 1e-4])
def test_absolute_error_recovers_an_exact_total(container, alpha):
    X = np.random.default_rng(2).integers(0, 5000, (120, 5)).astype(float)
    coef = np.array([1.0, 0, 2, 0, -1])
    model = Regressor(0.5, loss="absolute_error", alpha=alpha)
    penalty = alpha / 2 * coef @ coef
    assert optimum(model, container(X), X @ coef + 7) == pytest.approx(penalty, abs=1e-9)
    np.testing.assert_allclose(model.coef_, coef, atol=1e-9)


@LOSSES
def test_the_worst_row_meets_the_automatic_tolerance_that_it_sets(loss):
    for seed in range(4):
        X, y = noisy_plane(12, seed)
        model = Regressor(gamma=0, loss=loss, tolerance_quantile=1.0).fit(X, y)
        assert model.certificate_.feasible
        assert model.tolerance_ == pytest.approx(np.abs(model.predict(X) - y).max())


@CONTAINERS
def test_identical_rows_with_three_labels_need_a_tolerance_of_log_three(container):
    X = np.r_[np.eye(6), np.eye(6)[[0, 0]]]
    with pytest.raises(sk.InfeasibleToleranceError) as caught:
        Classifier(0.6, np.inf).fit(container(X), [0, 1, 2, 0, 1, 2, 1, 2])
    assert caught.value.smallest_tolerance == pytest.approx(np.log(3), rel=1e-5)
    assert caught.value.rows.tolist() == [0, 6, 7]


@pytest.mark.parametrize("model", ["kernel", "mlp"])
def test_identical_rows_need_half_the_distance_of_their_targets(model):
    X, y = np.r_[np.arange(8.0), 3][:, None], np.r_[np.zeros(8), 5.0]
    with pytest.raises(sk.InfeasibleToleranceError) as caught:
        Regressor(1.0, np.inf, model=model, random_state=0).fit(X, y)
    assert caught.value.smallest_tolerance == pytest.approx(2.5)


@CONTAINERS
def test_two_overlapping_classes_among_separable_ones_are_a_conflict(container):
    rng = np.random.default_rng(4)
    y = np.arange(200) % 5
    centers = np.array([[20, 0], [0, 20], [-20, 0], [0, 0], [0.5, 0]])
    with pytest.raises(sk.InfeasibleToleranceError) as caught:
        Classifier(0.4, np.inf).fit(container(centers[y] + rng.normal(size=(200, 2))), y)
    # The last two classes cannot both have more than half of the probability.
    assert 0.4 < caught.value.smallest_tolerance <= np.log(2) + 1e-3
    assert {3, 4} <= set(y[caught.value.rows])
