"""Awkward boxes and columns in a fit under requirements."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skeverywhere import (
    MLP,
    Adam,
    Bounded,
    Box,
    Convex,
    Decreasing,
    Increasing,
    InfeasibleToleranceError,
    Kernel,
    Polynomial,
    Slope,
    Spline,
    verify,
)
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from tests.dense_search import assert_holds, assert_shows_failure

N = 100
rng = np.random.default_rng(0)
GRID = np.linspace(0, 1, N)
X = np.column_stack([GRID, rng.permutation(GRID)])
y = X[:, 0] + 0.4 * np.sin(9 * X[:, 0]) + 2 * X[:, 1] + 0.05 * rng.normal(size=N)
FRAME = pd.DataFrame({"hours": X[:, 0], "age": X[:, 1], "sex": rng.choice(["F", "M"], N)})
MODELS = {
    "linear": {},
    "spline": {"model": "spline"},
    "polynomial": {"model": Polynomial(3)},
    "kernel": {"model": Kernel(n_components=20), "random_state": 0},
    "mlp": {"model": MLP(8), "solver": Adam(0.05), "max_iter": 20, "random_state": 0},
}
QUICK = ["linear", "spline", "polynomial"]
FLAT = {"up": Increasing(0), "down": Decreasing(0)}


def fit(kind, requirements, rows=X, target=y, **options):
    named = requirements if isinstance(requirements, dict) else {"it": requirements}
    return Regressor(None, constraints=named, **MODELS[kind] | options).fit(rows, target)


def statuses(model):
    return {verdict.status for verdict in model.certificate_.verdicts.values()}


def along(model, frame, column, values):
    """Predict a few rows at each value of a column, with a row of the result for each value."""
    dtype = frame[column].dtype
    changed = (frame[:20].assign(**{column: pd.Series([v] * 20, dtype=dtype)}) for v in values)
    return np.array([model.predict(rows) for rows in changed])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"huors": (0, 1)}, "no column 'huors'.*'hours'"),
        ({"hours": (1, 0)}, "low above high"),
        ({"hours": (0, np.inf)}, "finite ends"),
        ({"hours": (np.nan, 1)}, "finite ends"),
        ({"sex": ["F", "M"]}, "set of the allowed values"),
        ({"sex": {"F", "X"}}, "'X'.*no training row"),
    ],
)
def test_a_faulty_box_is_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        fit("spline", Increasing("hours"), FRAME, domain=Box(columns))


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        (Increasing("huors"), "no column 'huors'.*'hours'"),
        (Increasing("sex"), "ordered categorical"),
        (Bounded(1, 0), "lower=1 above upper=0"),
        (Slope("hours", 1, 0), "lower=1 above upper=0"),
    ],
)
def test_a_faulty_requirement_is_refused_by_name(requirement, message):
    with pytest.raises(ValueError, match=message) as caught:
        fit("spline", {"mine": requirement}, FRAME)
    assert "'mine'" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize("kind", QUICK)
def test_an_interval_may_be_one_value(kind):
    requirements = {"up": Increasing(0), "idle": Decreasing(1), "cap": Bounded(upper=1.8)}
    model = fit(kind, requirements, domain=Box({1: (0.5, 0.5)}))
    assert statuses(model) == {"proved"}
    for name in ("up", "cap"):
        assert_holds(model, requirements[name], [0, 0.5], [1, 0.5])


@pytest.mark.parametrize("kind", QUICK)
@pytest.mark.parametrize("ends", [(0.3, 0.6), (-100.0, 100.0)], ids=["narrow", "wide"])
@pytest.mark.parametrize("requirement", [Increasing(0), Bounded(0.5, 3)], ids=repr)
def test_a_box_need_not_match_the_rows(kind, ends, requirement):
    model = fit(kind, requirement, domain=Box({0: ends}))
    assert statuses(model) == {"proved"}
    # No lower bound is known for a model that clips some of its training rows.
    clips = isinstance(requirement, Bounded) and np.isin(model.predict(X), [0.5, 3]).any()
    assert model.certificate_.status == ("local" if clips else "optimal")
    assert_holds(model, requirement, [ends[0], 0], [ends[1], 1])
    assert_holds(model, requirement, [0.3, 0], [0.6, 1])


def test_rows_outside_the_box_count_in_the_loss_and_are_clipped():
    model = fit("linear", Bounded(upper=2), target=3 * X[:, 0], domain=Box({0: (0, 0.5)}), alpha=0)
    np.testing.assert_allclose(model.predict(X), (3 * X[:, 0]).clip(max=2), atol=1e-4)


@pytest.mark.parametrize("kind", QUICK)
@pytest.mark.parametrize("requirement", [Increasing(0), Bounded(0.5, 2.5)], ids=repr)
def test_an_offset_changes_nothing(kind, requirement):
    model = fit(kind, requirement, X + 1e9, tol=1e-5)  # The rows have seven digits left.
    assert statuses(model) == {"proved"}
    assert_holds(model, requirement, [1e9] * 2, [1e9 + 1] * 2)
    np.testing.assert_allclose(model.predict(X + 1e9), fit(kind, requirement).predict(X), atol=0.02)


def test_a_spline_in_two_hundred_columns():
    rows = np.random.default_rng(0).uniform(size=(150, 200))
    spline = Spline(2, degree=1, smoothing=1e-2)
    model = fit("spline", Decreasing(0), rows, rows[:, :10].sum(axis=1), model=spline)
    assert statuses(model) == {"proved"}
    assert_holds(model, Decreasing(0), rows.min(axis=0), rows.max(axis=0), 5, 11)


@pytest.mark.filterwarnings("ignore:The hard constraints have flattened a column")
def test_a_bound_in_two_hundred_columns():
    rows = np.random.default_rng(0).uniform(size=(150, 200))
    requirements = {"down": Decreasing(0), "cap": Bounded(upper=12)}
    fitted = fit("linear", requirements, rows, rows[:, :10].sum(axis=1))
    assert fitted.certificate_.status == "optimal"
    assert statuses(fitted) == {"proved"}
    low, high = rows.min(axis=0), rows.max(axis=0)
    rises = fitted.predict(low + np.diag(high - low)) - fitted.predict([low])
    assert rises[0] <= 0
    assert fitted.predict([np.where(rises > 0, high, low)])[0] <= 12


@pytest.mark.parametrize("kind", MODELS)
def test_one_column(kind):
    model = fit(kind, Increasing(0), X[:, :1], y - 2 * X[:, 1])
    assert statuses(model) == {"proved"}
    assert_holds(model, Increasing(0), [0], [1], n_lines=1, n_steps=5001)


SIZES = pd.CategoricalDtype(["S", "M", "L"], ordered=True)
COLUMNS = {
    "constant": ([7.0], float),
    "two values": ([-1.0, 2.5], float),
    "integer": ([0, 1, 2, 3, 9], int),
    "boolean": ([False, True], bool),
    "ordered": (["S", "M", "L"], SIZES),
}


# Two values do not determine a cubic on the interval between them.
@pytest.mark.filterwarnings("ignore:The columns are collinear")
@pytest.mark.parametrize(
    ("kind", "column"),
    [(k, c) for k in QUICK for c in COLUMNS if c != "ordered" or k == "spline"],
)
@pytest.mark.filterwarnings("ignore:The hard constraints have flattened a column")
def test_increasing_along_a_column_of_few_values(kind, column):
    values, dtype = COLUMNS[column]
    codes = np.arange(N) % len(values)
    frame = pd.DataFrame({"it": pd.Series([values[k] for k in codes], dtype=dtype), "age": X[:, 1]})
    model = fit(kind, Increasing("it"), frame, 2 * X[:, 1] - 0.5 * (codes == 1))
    assert statuses(model) == {"proved"}
    assert model.certificate_.status == "optimal"
    assert (np.diff(along(model, frame, "it", values), axis=0) >= 0).all()


def test_increasing_along_ordered_categories_behind_an_encoder():
    codes = np.arange(N) % 3
    frame = pd.DataFrame({"it": pd.Categorical.from_codes(codes, dtype=SIZES), "age": X[:, 1]})
    steps = make_column_transformer((OneHotEncoder(), ["it"]), remainder="passthrough")
    target = X[:, 1] + np.array([0, -0.2, 1])[codes]
    model = fit("linear", Increasing("it"), frame, target, preprocessor=steps)
    assert statuses(model) == {"proved"}
    small, medium, large = along(model, frame, "it", SIZES.categories)
    assert (small <= medium).all()
    np.testing.assert_allclose([medium - small, large - medium - 1.1], 0, atol=0.03)


def test_a_missing_value_keeps_its_own_effect_and_is_bounded():
    gaps = np.arange(N) % 5 == 2
    frame = FRAME.assign(hours=FRAME["hours"].mask(gaps))
    requirements = {"up": Increasing("hours"), "floor": Bounded(lower=-2)}
    model = fit("spline", requirements, frame, y - 5 * gaps)
    assert statuses(model) == {"proved"}
    known = along(model, frame, "hours", np.linspace(0, 1, 30))
    assert np.diff(known, axis=0).min() >= 0
    assert (along(model, frame, "hours", [np.nan]) < known[0] - 1).all()
    corners = frame.assign(hours=np.nan, age=GRID)
    assert -2 <= min(model.predict(corners.assign(sex=sex)).min() for sex in "FM") < -1.99


@pytest.mark.parametrize("kind", MODELS)
def test_a_column_that_the_preprocessor_drops(kind):
    steps = make_column_transformer((StandardScaler(), ["age"]))
    model = fit(kind, Increasing("hours"), FRAME, preprocessor=steps)
    assert statuses(model) == {"proved"}
    assert not np.ptp(along(model, FRAME, "hours", [0, 1]), axis=0).any()


@pytest.mark.parametrize("kind", QUICK)
def test_a_dropped_column_cannot_have_a_slope(kind):
    steps = make_column_transformer((StandardScaler(), ["age"]))
    with pytest.raises(InfeasibleToleranceError, match="'it'"):
        fit(kind, Slope("hours", lower=1), FRAME, preprocessor=steps)


@pytest.mark.parametrize("requirement", [Increasing(0), Convex(0), Bounded(upper=2.5)], ids=repr)
@pytest.mark.parametrize(
    "column",
    [np.where(np.arange(N) < 92, 0, np.geomspace(1e-9, 99_999, N)), np.arange(N) // 34 * 1.0],
    ids=["mostly zero", "three values"],
)
def test_fewer_distinct_values_than_knots(column, requirement):
    model = fit("spline", requirement, np.column_stack([column, X[:, 1]]))
    assert statuses(model) == {"proved"}
    assert model.certificate_.status == "optimal"
    assert_holds(model, requirement, [0, 0], [column.max(), 1])


@pytest.mark.parametrize("kind", MODELS)
def test_increasing_and_decreasing_make_an_effect_flat(kind):
    model = fit(kind, FLAT, X + 1)
    assert statuses(model) == {"proved"}
    moved = np.column_stack([X[::-1, 0], X[:, 1]]) + 1
    np.testing.assert_array_equal(model.predict(moved), model.predict(X + 1))
    assert verify(model, Slope(0, 0, 0)).status == "proved"
    verdict = verify(model, Slope(0, lower=0.1))
    assert_shows_failure(model, Slope(0, lower=0.1), verdict.rows, 1, 2)
    if kind in ("linear", "polynomial"):
        without = fit(kind, {}, X[:, 1:] + 1)
        np.testing.assert_allclose(model.predict(X + 1), without.predict(X[:, 1:] + 1), atol=1e-6)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_flat_effect_has_a_coefficient_of_zero(fit_intercept):
    model = fit("linear", FLAT, X + 1, y + 3, fit_intercept=fit_intercept)
    assert model.coef_[0] == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(model.predict(X + 1), (X + 1) @ model.coef_ + model.intercept_)


def test_a_flat_effect_is_held_by_construction_and_has_no_multipliers():
    assert fit("linear", FLAT).constraints_["down"].dual_coef_.size == 0


def test_a_flat_effect_in_a_frame_and_for_three_classes():
    labels = np.digitize(y + 0.3 * np.sin(np.arange(N)), [1, 2])
    flat = {"up": Increasing("hours", label=2), "down": Decreasing("hours", label=2)}
    model = Classifier(None, model="spline", constraints=flat).fit(FRAME, labels)
    assert statuses(model) == {"proved"}
    moved = FRAME.assign(hours=GRID[::-1])
    np.testing.assert_array_equal(model.predict_proba(moved), model.predict_proba(FRAME))


def test_two_classes_that_both_increase_are_refused():
    # Neither may gain on the other, which is an equality between their logits' slopes.
    labels = np.digitize(y + 0.5 * np.sin(np.arange(N)), [1, 2])
    both = {"one": Increasing(0, label=1), "two": Increasing(0, label=2)}
    with pytest.raises(ValueError, match="only one class can gain"):
        Classifier(None, constraints=both).fit(X, labels)


@pytest.mark.parametrize("kind", [*QUICK, "kernel"])
def test_a_bound_that_contradicts_a_hard_tolerance(kind):
    model = Regressor(0.8, np.inf, constraints={"cap": Bounded(upper=1.5)}, **MODELS[kind])
    with pytest.raises(InfeasibleToleranceError, match=r"tolerance=0\.8.*'cap'") as caught:
        model.fit(X, y)
    error = caught.value
    assert len(error.rows) > 0
    assert Box.from_rows(X).contains(error.points["cap"]).all()
    # The constant 1.5 meets the bound, with this error.
    assert 0.8 < error.smallest_tolerance <= np.abs(y - 1.5).max() * (1 + 1e-9)


def test_a_polynomial_warns_only_outside_a_domain_that_was_given():
    fit("polynomial", Increasing(0)).predict([[5, 5]])
    fit("polynomial", Increasing(0), domain=Box({0: (0, 2)})).predict([[5, 5]])  # It is clamped.
    model = fit("polynomial", Slope(0, -9, 9), domain=Box({0: (0, 2)}))
    model.predict([[0, 0], [2, 5]])
    with pytest.warns(UserWarning, match="1 of 2 rows lie outside the domain") as caught:
        model.predict([[1, 0], [2.5, 0]])
    assert caught[0].filename == __file__
    fit("spline", Increasing(0), domain=Box({0: (0, 2)})).predict([[5, 5]])


def test_folds_may_leave_each_others_box(capfd):
    # The first column is sorted, so each test fold lies outside its training fold's box.
    models = {"model": ["spline", Polynomial(2)]}
    estimator = Regressor(None, constraints={"up": Increasing(0)})
    search = GridSearchCV(estimator, models, cv=2, n_jobs=2, error_score="raise").fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert "Warning" not in capfd.readouterr().err
    assert verify(search, Increasing(0)).status == "proved"
