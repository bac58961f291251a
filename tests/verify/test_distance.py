"""The distance between two models that are read, against brute force through `predict`."""

import copy
from itertools import product

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR

from skeverywhere import (
    Approximates,
    Bounded,
    Box,
    Concave,
    Convex,
    Indifferent,
    PointwiseConstrainedRegressor,
    Relative,
    Slope,
    verify,
)

rng = np.random.default_rng(0)
X = rng.integers(0, 4, (200, 3)).astype(float)
y = np.exp(0.3 * X[:, 0] - 0.2 * X[:, 1] + 0.3 * rng.normal(size=200)) + X[:, 2] % 2
BOX = Box.from_rows(X)
# Trees split at whole numbers or halfway between, each with its own rounding.
SIDES = np.unique(np.add.outer(np.arange(0, 3.1, 0.5), [-1e-6, -1e-12, 1e-12, 1e-6]).clip(0, 3))
GRID = np.array(list(product(SIDES, repeat=3)))


def light(**options):
    return lgb.LGBMRegressor(n_estimators=12, num_leaves=6, n_jobs=1, verbose=-1, **options)


MODELS = {
    "light": light,
    "log light": lambda: light(objective="poisson"),
    "log extreme": lambda: xgb.XGBRegressor(
        n_estimators=9, max_depth=3, objective="reg:gamma", n_jobs=1
    ),
    "scaled forest": lambda: make_pipeline(
        StandardScaler(), RandomForestRegressor(5, max_depth=4, random_state=0)
    ),
    "line": LinearRegression,
    "scaled line": lambda: make_pipeline(StandardScaler(), Ridge(50)),
    "log line": lambda: PoissonRegressor(alpha=0),
    "flat log line": PoissonRegressor,
    "clipped boosting": lambda: PointwiseConstrainedRegressor(
        None, model="boosting", constraints={"range": Bounded(1, 2.5)}
    ),
}


@pytest.mark.parametrize("minimum", [None, 0, 2])
@pytest.mark.parametrize(
    "names",
    [
        ("light", "scaled forest"),
        ("log light", "log extreme"),
        ("log extreme", "light"),
        ("light", "log line"),
        ("line", "scaled forest"),
        ("clipped boosting", "light"),
        ("line", "scaled line"),
        ("flat log line", "log line"),
        ("line", "log line"),
    ],
    ids=" from ".join,
)
def test_the_largest_error_is_that_of_brute_force(names, minimum):
    model, other = (MODELS[name]().fit(X, y) for name in names)

    def judged(limit):
        tolerance = limit if minimum is None else Relative(limit, limit * minimum)
        return verify(model, Approximates(other.predict, tolerance), BOX, max_evaluations=200)

    reference = other.predict(GRID).astype(float)
    scales = 1 if minimum is None else np.maximum(abs(reference), minimum)
    found = (abs(model.predict(GRID) - reference) / scales).max()
    verdict = judged(found / 2)
    assert verdict.status == "refuted"
    # Between two curved predictions the worst row may be off the grid.
    slack = 1e-2 if all("line" in name for name in names) else 1e-4
    assert found - 1e-6 <= verdict.worst <= found + slack
    assert verdict.bound == pytest.approx(verdict.worst, abs=1e-4)
    assert judged(verdict.worst + 2e-4).status == "proved"


def test_a_copy_with_one_leaf_changed_is_that_far_away():
    model = lgb.LGBMRegressor(n_jobs=1, verbose=-1, min_child_samples=2).fit(X, y)
    other = copy.deepcopy(model)
    other.booster_.set_leaf_output(50, 3, other.booster_.get_leaf_output(50, 3) + 1e-3)
    verdict = verify(model, Approximates(other.predict, 2e-3), BOX, max_evaluations=100)
    assert verdict.status == "proved"
    assert (verdict.worst, verdict.bound) == pytest.approx((1e-3, 1e-3))


def test_an_error_relative_to_a_line_through_zero_is_not_proved():
    model, line = light().fit(X, y), LinearRegression().fit(X, X[:, 0] - 1.25)
    assert verify(model, Approximates(line.predict, Relative(1e3)), BOX).status != "proved"


@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_model_that_is_not_read_is_named(is_reversed):
    model, other = [light().fit(X, y), SVR().fit(X, y)][:: -1 if is_reversed else 1]
    verdict = verify(model, Approximates(other.predict, 99), BOX, max_evaluations=100)
    assert verdict.status == "searched" and "SVR" in verdict.reason


@pytest.mark.parametrize(
    "requirement", [Convex(0), Concave(0), Slope(0, upper=1e6), Slope(1, -1e6), Slope(0, 1e-9)]
)
def test_steps_refute_other_shapes(requirement):
    model = light().fit(X, y)
    verdict = verify(model, requirement, BOX, max_evaluations=100)
    x, heights = verdict.rows[:, requirement.column], model.predict(verdict.rows)
    slopes = np.diff(heights) / np.diff(x)
    shown = slopes[0] if len(x) == 2 else 2 * np.diff(slopes)[0] / np.ptp(x)
    low, high = requirement._range()
    assert verdict.worst == pytest.approx(shown) and not low <= shown <= high


def test_a_verdict_out_of_time_has_the_truth_between_its_bounds():
    model = lgb.LGBMRegressor(n_jobs=1, verbose=-1, min_child_samples=2).fit(X, y)
    exact = np.ptp(model.predict(GRID).reshape(len(SIDES), -1), axis=0).max()
    requirement = Indifferent(0, 1.01 * exact)
    verdict = verify(model, requirement, BOX, time_limit=0, max_evaluations=100)
    assert verdict.status == "searched" and "time_limit" in verdict.reason
    assert verdict.worst <= exact + 1e-12 < verdict.bound < np.inf
    assert verify(model, requirement, BOX, max_evaluations=100).status == "proved"


@pytest.mark.parametrize("time_limit", [-1, np.nan, None, "60"])
def test_a_time_limit_must_be_a_number(time_limit):
    with pytest.raises(ValueError, match="time_limit must be a number"):
        verify(LinearRegression().fit(X, y), Bounded(0), BOX, time_limit=time_limit)


def test_whole_numbers_that_only_the_reference_encodes_are_a_set():
    old, new = make_pipeline(OneHotEncoder(), Ridge()).fit(X, y), light().fit(X, y)
    rows = np.array(list(product(range(4), repeat=3)), dtype=float)
    exact = abs(new.predict(rows) - old.predict(rows)).max()
    verdict = verify(new, Approximates(old.predict, exact + 1e-6), BOX, max_evaluations=200)
    assert (verdict.status, verdict.bound) == ("proved", pytest.approx(exact))
