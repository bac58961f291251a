import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import binom, binomtest, norm
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skeverywhere import (
    Adam,
    Huber,
    Increasing,
    Monotonic,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Polynomial,
    Quantile,
    Relative,
    Shift,
)
from skeverywhere.inspection.generalization import generalization_bound
from skeverywhere.inspection.guarantees import error_bound, held_out_rows_needed, violation_bound

ZERO = DummyRegressor().fit([[0]], [0])
LIMITS = {"model_norm": 2.0, "row_norm": 1.0, "target_norm": 1.5}
HARD = {"tolerance": 1.0, "gamma": np.inf}


def bound_after(n_violated, n_rows, confidence=0.95):
    y = 2.0 * (np.arange(n_rows) < n_violated)
    return violation_bound(ZERO, np.zeros((n_rows, 1)), y, confidence, tolerance=1.0)


def line(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, size=(n_rows, 1))
    return X, X[:, 0] + rng.uniform(-0.5, 0.5, size=n_rows)


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.9999])
@pytest.mark.parametrize(("n_violated", "n_rows"), [(0, 1), (1, 1), (0, 299), (7, 50), (50, 50)])
def test_the_bound_is_scipys_exact_interval(n_violated, n_rows, confidence):
    result = bound_after(n_violated, n_rows, confidence)
    expected = binomtest(n_violated, n_rows, alternative="less").proportion_ci(confidence).high
    assert result.upper_bound == pytest.approx(expected, rel=1e-8)
    assert result.violation_rate == n_violated / n_rows


def test_the_bound_covers_every_true_rate_and_has_nothing_to_spare():
    counts = np.arange(41)
    bounds = np.array([bound_after(count, 40).upper_bound for count in counts])
    rates = np.concatenate([np.linspace(0, 1, 201), bounds[:-1] + 1e-9])
    coverage = [binom.pmf(counts, 40, rate)[bounds >= rate].sum() for rate in rates]
    assert 0.95 <= min(coverage) < 0.95 + 1e-6


def test_coverage_of_a_fitted_model_by_simulation():
    rng = np.random.default_rng(0)

    def draw(n_rows):
        X = rng.normal(size=(n_rows, 1))
        return X, X[:, 0] + rng.normal(size=n_rows)

    model = PointwiseConstrainedRegressor(1.5).fit(*draw(30))
    residual = norm(model.intercept_, np.hypot(model.coef_[0] - 1, 1))
    true_rate = residual.cdf(-1.5) + residual.sf(1.5)
    results = [violation_bound(model, *draw(400), confidence=0.8) for _ in range(600)]
    coverage = np.mean([result.upper_bound >= true_rate for result in results])
    # Three standard errors are 0.05, and whole counts make the bound cautious by up to 0.02.
    assert 0.75 < coverage < 0.87
    assert np.mean([result.violation_rate for result in results]) == pytest.approx(true_rate, 0.02)


def test_a_search_over_a_pipeline_is_measured_on_raw_rows():
    X, y = line(100)
    pipeline = make_pipeline(StandardScaler(), PointwiseConstrainedRegressor(0.4))
    search = GridSearchCV(pipeline, {"standardscaler__with_mean": [True]}, cv=2).fit(50 * X, y)
    X, y = line(200, seed=1)
    expected = np.count_nonzero(np.abs(search.predict(50 * X) - y) > 0.4)
    assert violation_bound(search, 50 * X, y).n_violated == expected > 0


def test_a_named_constraint():
    X, y = line(50)
    rising, falling = Monotonic(Shift(0, 1.0)), Monotonic(Shift(0, -1.0), gamma=0.01)
    model = PointwiseConstrainedRegressor(None, constraints={"up": rising, "down": falling})
    model.fit(X, y)
    assert violation_bound(model, X, constraint="up").upper_bound == pytest.approx(1 - 0.05**0.02)
    assert violation_bound(model, X, constraint="down").upper_bound == 1


def test_the_sentence_rounds_the_bound_up():
    result = bound_after(0, 1000)
    assert 0.00299 < result.upper_bound < 0.002995
    assert str(result).endswith("With 95% confidence, at most 0.3% of new rows will.")


@pytest.mark.parametrize(("wanted", "confidence"), [(0.01, 0.95), (1e-6, 0.99), (0.9, 0.5)])
def test_rows_needed_without_violations(wanted, confidence):
    expected = np.ceil(np.log1p(-confidence) / np.log1p(-wanted))
    assert held_out_rows_needed(wanted, confidence) == expected


@pytest.mark.parametrize("rate", [0.01, 0.03, 0.045])
def test_rows_needed_are_enough_and_not_many_more(rate):
    n_rows = held_out_rows_needed(0.05, violation_rate=rate)
    assert bound_after(int(rate * n_rows), n_rows).upper_bound <= 0.05
    assert bound_after(np.ceil(rate * (n_rows - 1)), n_rows - 1).upper_bound > 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bound_after(0, 5, confidence=95), "confidence must be below 1"),
        (lambda: bound_after(0, 5, confidence=np.nan), "confidence"),
        (lambda: bound_after(0, 0), "0 sample"),
        (lambda: held_out_rows_needed(0), "upper_bound"),
        (lambda: held_out_rows_needed(0.01, violation_rate=0.01), "above the rate"),
        (lambda: held_out_rows_needed(1e-20), "No practical number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


ZERO = DummyRegressor().fit([[0]], [0])


@pytest.mark.parametrize("n_rows", [299, 472, 473, 5000])
@pytest.mark.parametrize(("coverage", "confidence"), [(0.99, 0.95), (0.5, 0.999), (0.001, 0.5)])
def test_the_error_bound_is_the_smallest_order_statistic_that_will_do(n_rows, coverage, confidence):
    ranks = np.random.default_rng(0).permutation(n_rows) + 1.0
    rank = error_bound(ZERO, ranks[:, None], -ranks, coverage, confidence)
    # It covers enough unless at least `rank` errors fall below the true quantile.
    assert binom.cdf(rank - 1, n_rows, coverage) >= confidence
    assert binom.cdf(rank - 2, n_rows, coverage) < confidence


def test_coverage_of_the_error_bound_by_simulation():
    draws, X = np.random.default_rng(0).standard_cauchy((1500, 500)), np.zeros((500, 1))
    bounds = np.array([error_bound(ZERO, X, y) for y in draws])
    quantile = np.tan(0.99 * np.pi / 2)
    assert 0.95 <= np.mean(bounds >= quantile) < 0.975
    assert np.mean(np.quantile(abs(draws), 0.99, axis=1) >= quantile) < 0.5


def test_the_error_bound_is_a_tolerance_that_violation_bound_accepts():
    X, y = line(1000)
    y = y + np.random.default_rng(1).exponential(size=1000)
    model = make_pipeline(StandardScaler(), PointwiseConstrainedRegressor(side="over"))
    bound = error_bound(model.fit(X[:100], y[:100]), X[100:], y[100:])
    assert bound == pytest.approx(np.sort(model.predict(X[100:]) - y[100:])[-4])
    below = np.nextafter(bound, 0)
    rates = [violation_bound(model, X[100:], y[100:], tolerance=t) for t in (bound, below)]
    assert rates[0].upper_bound <= 0.01 < rates[1].upper_bound


def test_the_error_bound_of_a_classifier_is_a_log_loss():
    X, y = line(300)
    model = PointwiseConstrainedClassifier(None).fit(X, labels := y > np.median(y))
    worst = model.predict_proba(X)[np.arange(300), labels.astype(int)].min()
    assert error_bound(model, X, labels) == pytest.approx(-np.log(worst))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones(298)], "at least 299 held-out rows; got 298"),
        ([np.ones(298), 0.999, 0.99], "99.9% .* 99% .* at least 4,603 held-out rows"),
        ([np.ones(298), 99], "coverage must be below 1"),
        ([np.ones(298), 0.9, 0], "confidence"),
        ([np.full(298, np.nan), 0.9], "NaN"),
        ([None], "pass y"),
    ],
)
def test_an_error_bound_that_cannot_be_had_says_why(arguments, message):
    with pytest.raises(ValueError, match=message):
        error_bound(ZERO, np.ones((298, 1)), *arguments)


def zeta(rademacher, largest_loss, n_rows, delta=0.0125):
    """Eq. 54, by default at the δ that gives Theorem 2 a confidence of 95%."""
    return 2 * rademacher + largest_loss * np.sqrt(np.log(2 / delta) / (2 * n_rows))


@pytest.mark.parametrize(
    ("loss", "largest_loss", "slope"),
    [
        ("squared_error", 3.5**2, 7),
        ("absolute_error", 3.5, 1),
        (Huber(0.5), 3.25, 1),
        (Quantile(0.8), 0.8 * 3.5, 0.8),
        (Quantile(0.2), 0.8 * 3.5, 0.8),
    ],
)
def test_the_papers_bound_for_regression_by_hand(loss, largest_loss, slope):
    X, y = line(100)
    model = PointwiseConstrainedRegressor(0.4, 3, loss=loss, fit_intercept=False).fit(X, y)
    expected = (2 + 3) * zeta(slope * 2 / 10, largest_loss, 100)
    result = generalization_bound(model, X, y, **LIMITS)
    assert result.upper_bound == pytest.approx(expected)
    assert result.risk_bound is result.violation_bound is None


@pytest.mark.parametrize(
    ("edges", "contraction", "largest_loss"),
    [([0], 1, np.log1p(np.exp(3 * 2**0.5))), ([-0.3, 0.3], 12**0.5, np.log1p(2 * np.exp(6)))],
)
def test_the_papers_bound_for_classes_by_hand(edges, contraction, largest_loss):
    X, y = line(100)
    X, y = sparse.csr_array(X), np.digitize(y, edges)
    model = PointwiseConstrainedClassifier("quantile", alpha=0.1).fit(X, y)
    result = generalization_bound(model, X, y, model_norm=3, row_norm=1)
    expected = zeta(contraction * 3 * 2**0.5 / 10, largest_loss, 100)
    assert result.zeta_objective == pytest.approx(expected)
    assert result.zeta_constraint == pytest.approx(expected + largest_loss / 10)  # It is learned.
    assert result.upper_bound == pytest.approx(2 * expected + 5 * result.zeta_constraint)


def test_the_papers_bound_holds_where_it_says_something():
    # The best model predicts x, so the absolute errors are uniform up to 0.5.
    population = 0.25 + 1.0 * (0.5 - 0.4) ** 2
    X, y = line(40_000)
    model = PointwiseConstrainedRegressor(
        0.4, 1.0, loss="absolute_error", alpha=0, fit_intercept=False, tol=1e-4
    ).fit(X, y)
    result = generalization_bound(model, X, y, model_norm=1.1, row_norm=1, target_norm=1.5)
    assert abs(model.certificate_.primal - population) < result.upper_bound < population


def test_theorems_1_and_3_by_hand():
    X, y = line(400)
    model = PointwiseConstrainedRegressor(0.5, np.inf, tol=1e-3).fit(X, y)
    result = generalization_bound(model, X, y, **LIMITS, multiplier_norm=500)
    reach = 2 * 2**0.5
    rate = zeta(2 * (reach + 1.5) * reach / 20, (reach + 1.5) ** 2, 400, delta=0.01)
    assert result.upper_bound == pytest.approx(502 * rate)
    extra = result.risk_bound - result.upper_bound - result.zeta_objective
    assert extra == pytest.approx(model.certificate_.gap, abs=1e-11)
    patterns = (np.e * 800 / 2) ** 2
    expected = zeta(np.sqrt(2 * np.log(patterns) / 400) / 2, 1, 400, delta=0.01)
    assert result.violation_bound == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(result)) == result


def two_points(n_rows, share, rng):
    """Return a constant's hard fit to targets of 0 and 1. It must predict between 0.3 and 0.7."""
    X, y = np.ones((n_rows, 1)), rng.binomial(1, share, n_rows)
    model = PointwiseConstrainedRegressor(0.7, np.inf, alpha=0, fit_intercept=False)
    return model.fit(X, y), X, y


def test_theorems_1_and_3_by_simulation():
    def risk(prediction):
        return 0.2 * (1 - prediction) ** 2 + 0.8 * prediction**2

    # The population's optimum is at 0.3, where 2·(0.3 − 0.2) = 0.2·λ·2·0.7 gives λ = 5/7.
    rng, limits = np.random.default_rng(0), {"model_norm": 0.31, "row_norm": 1, "target_norm": 1}
    for _ in range(20):
        model, X, y = two_points(10_000, 0.2, rng)
        assert model.dual_coef_[y == 1].mean() == pytest.approx(5 / 7, abs=0.15)
        result = generalization_bound(model, X, y, **limits, multiplier_norm=1)
        assert abs(model.certificate_.dual - risk(0.3)) < result.upper_bound < risk(0.3)
        assert abs(risk(model.coef_[0]) - risk(0.3)) < result.risk_bound


def test_theorem_1_rests_on_a_limit_that_no_sample_can_confirm():
    # One target in a million is 1, and lifts the optimum from nearly 0 to 0.09. It is never drawn.
    model, X, y = two_points(20_000, 1e-6, np.random.default_rng(0))
    assert not y.any()
    limits = {"model_norm": 0.31, "row_norm": 1, "target_norm": 1}
    wrong, right = (
        generalization_bound(model, X, y, **limits, multiplier_norm=limit).upper_bound
        for limit in (0, 0.3 / 0.7e-6)
    )
    assert wrong < 0.09 - model.certificate_.dual < right


def test_the_violation_bound_of_theorem_3_by_simulation():
    # Every row can be met, but the fit's band tilts, and new rows fall outside it.
    rng, rates = np.random.default_rng(0), []

    def draw(n_rows):
        X = rng.uniform(-1, 1, size=(n_rows, 5))
        return X, X[:, 0] + rng.uniform(-0.5, 0.5, n_rows)

    limits = {"model_norm": 2, "row_norm": 3, "target_norm": 1.5, "multiplier_norm": 1e6}
    for _ in range(20):
        X, y = draw(1000)
        model = PointwiseConstrainedRegressor(0.5, np.inf).fit(X, y)
        rates.append(np.mean(model.violation(*draw(20_000)) > 0))
        assert rates[-1] < generalization_bound(model, X, y, **limits).violation_bound < 0.5
    assert min(rates) > 0


@pytest.mark.parametrize(("edges", "is_bounded"), [([0], True), ([-0.3, 0.3], False)])
def test_a_hard_classifier_gets_a_violation_bound_for_two_classes(edges, is_bounded):
    X, y = line(200)
    X, y = sparse.csr_array(X), np.array(["a", "b", "c"])[np.digitize(y, edges)]
    model = PointwiseConstrainedClassifier(2.0, np.inf, alpha=0.1).fit(X, y)
    result = generalization_bound(model, X, y, model_norm=5, row_norm=1, multiplier_norm=100)
    assert result.risk_bound > result.upper_bound
    assert (result.violation_bound is not None) == is_bounded


def test_multipliers_that_grow_with_the_rows_are_refused():
    # As in Example 1, the single row nearest to the edge takes all the dual mass.
    X, y = np.ones((1000, 1)), np.random.default_rng(0).uniform(size=1000) ** 4
    model = PointwiseConstrainedRegressor(0.6, np.inf).fit(X, y)
    with pytest.raises(ValueError, match="grows with the number of rows"):
        generalization_bound(model, X, y, **LIMITS, multiplier_norm=100)


def test_limits_apply_to_the_rows_that_the_model_sees():
    X, y = line(50)
    shrink = FunctionTransformer(lambda X: X / 100)
    plain = generalization_bound(PointwiseConstrainedRegressor().fit(X, y), X, y, **LIMITS)
    for model in (
        make_pipeline(shrink, PointwiseConstrainedRegressor()),
        PointwiseConstrainedRegressor(preprocessor=shrink),
    ):
        assert generalization_bound(model.fit(100 * X, y), 100 * X, y, **LIMITS) == plain


@pytest.mark.parametrize(
    ("parameters", "limits", "message"),
    [
        ({}, {"model_norm": 0.5}, "model_norm=0.5 is no limit"),
        ({}, {"row_norm": 0.5}, "row_norm=0.5 is no limit"),
        ({}, {"target_norm": 0.5}, "target_norm=0.5 is no limit"),
        ({}, {"target_norm": None}, "target_norm must be"),
        ({"model": "kernel"}, {}, "model='linear'"),
        (HARD, {}, "finite gamma, or else multiplier_norm"),
        ({"constraints": {"up": Monotonic(Shift(0, 1.0))}}, {}, "no other objective"),
        ({"constraints": {"up": Increasing(0)}}, {}, "no other objective"),
        ({"model": "spline"}, {}, "model='linear'"),
        ({"model": Polynomial(1)}, {}, "model='linear'"),
        ({"loss": Quantile(0.8)}, {}, "in advance"),
        ({"tolerance": Relative("smallest")}, {}, "in advance"),
        ({}, {"multiplier_norm": 9}, "only one of the two"),
        (HARD, {"multiplier_norm": np.inf}, "multiplier_norm must be a finite"),
        (HARD | {"tolerance": "smallest"}, {"multiplier_norm": 1e9}, "in advance"),
        (HARD | {"tolerance": "auto", "tolerance_quantile": 1}, {}, "in advance"),
        (HARD | {"solver": Adam(), "tolerance": 9, "max_iter": 2}, {}, "'optimal' fit"),
        (HARD | {"preprocessor": StandardScaler()}, {}, "no pipeline, search or preprocessor"),
    ],
)
def test_the_papers_bound_refuses_what_it_does_not_cover(parameters, limits, message):
    X, y = line(30)
    model = PointwiseConstrainedRegressor(**parameters).fit(X, y)
    with pytest.raises(ValueError, match=message):
        generalization_bound(model, X, y, **LIMITS | limits)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_the_papers_bound_refuses_a_log_link(loss):
    X, y = line(30)
    model = PointwiseConstrainedRegressor(0.5, loss=loss).fit(X, y + 2)
    with pytest.raises(ValueError, match="log link"):
        generalization_bound(model, X, y + 2, model_norm=9, row_norm=9, target_norm=9)


def test_the_papers_bound_needs_equal_weights():
    X, y = line(30)
    model = PointwiseConstrainedRegressor(0.4)
    plain = generalization_bound(model.fit(X, y), X, y, **LIMITS)
    assert generalization_bound(model.fit(X, y, np.full(30, 7)), X, y, **LIMITS) == plain
    with pytest.raises(ValueError, match="equal sample weights"):
        generalization_bound(model.fit(X, y, np.arange(30)), X, y, **LIMITS)


def test_a_hard_tolerance_that_a_search_chose_is_refused():
    X, y = line(30)
    search = GridSearchCV(PointwiseConstrainedRegressor(**HARD), {"tolerance": [1, 2]}, cv=2)
    with pytest.raises(ValueError, match="no pipeline, search"):
        generalization_bound(search.fit(X, y), X, y, **LIMITS, multiplier_norm=9)


def test_the_papers_bound_needs_a_fit_and_its_rows():
    X, y = line(30)
    with pytest.raises(NotFittedError):
        generalization_bound(PointwiseConstrainedRegressor(), X, y, **LIMITS)
    with pytest.raises(ValueError, match="the 20 training rows"):
        generalization_bound(PointwiseConstrainedRegressor().fit(X[:20], y[:20]), X, y, **LIMITS)


def test_an_estimator_without_an_error_bound_gets_no_empty_guarantee():
    X = np.arange(10.0)[:, None]
    model = PointwiseConstrainedRegressor(None).fit(X, X[:, 0] ** 2)
    assert "tolerance:" not in repr(model.certificate_)
    with pytest.raises(ValueError, match="no error bound"):
        violation_bound(model, X, X[:, 0] ** 2)
