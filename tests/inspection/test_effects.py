"""Effects and contributions, against `predict` and closed forms."""

import io
import math
import pickle
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.decomposition import PCA

import skeverywhere as sk
from skeverywhere.inspection import EffectDisplay, contributions, effects
from tests.fixtures import make_release_0_2 as release
from tests.mixed_models import CASES, JOB, JOBS, ROWS, X, f, fitted, quietly, regressor, y

ADDITIVE = ["linear", "linear pipeline", "spline", "bent spline", "held", "spline pipeline"]


@pytest.fixture(autouse=True)
def headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("name", CASES)
def test_contributions_add_up_to_f_from_the_mean_of_the_training_rows(name):
    model, rows = fitted(name), ROWS.set_axis(ROWS.index[::-1])
    frame, expected = quietly(contributions, model, rows), f(model, rows).reshape(len(rows), -1)
    parts = [frame[k] for k in range(expected.shape[1])] if expected.shape[1] > 1 else [frame]
    for part, outputs in zip(parts, expected.T, strict=True):
        is_clipped = name in ("polynomial", "spline", "trees")
        assert list(part) == [*X, "baseline", *["clipping"] * is_clipped]
        assert part.index.equals(rows.index) and (name != "trees" or part.clipping.any())
        assert_allclose(part.sum(axis=1), outputs, 1e-9, 1e-9)
        means = part[:300][list(X)].mean()
        assert_allclose(means.sum() if "trees" in name else means, 0, atol=1e-9)


def test_a_line_s_contributions_are_from_the_weighted_mean_of_sparse_rows():
    rows, weights = X[["age", "zone"]].to_numpy(), np.arange(300) % 3
    model = regressor().fit(sparse.csr_array(rows), y, weights)
    model = pickle.loads(pickle.dumps(model))
    expected = (rows - np.average(rows, 0, weights)) * model.coef_
    assert_allclose(contributions(model, sparse.csr_array(rows))[[0, 1]], expected, atol=1e-12)


def test_a_polynomial_s_contributions_are_shapley_values():
    grid = np.array(np.meshgrid([0, 1, 2, 5.0], [1, 2, 4, 9.0], [-1, 0, 1, 3.0])).reshape(3, -1).T
    a, b, c = grid.T
    model = regressor(sk.Polynomial(3)).fit(grid, a * b * c + a**2 * b - c)
    row, expected = np.array([2.0, 7.0, -0.5]), np.zeros(3)
    for order in permutations(range(3)):
        rows = grid.copy()
        for j in order:
            before, rows[:, j] = model.predict(rows).mean(), row[j]
            expected[j] += (model.predict(rows).mean() - before) / math.factorial(3)
    assert_allclose(contributions(model, [row]).iloc[0, :3], expected, 1e-8)


def test_trees_have_lightgbm_s_own_values():
    rows = X[["age", "zone"]].rename(columns={"zone": "baseline"})
    model = regressor(sk.Boosting(5)).fit(rows, y)
    frame = contributions(model, rows)
    assert list(frame) == ["age", "baseline", "baseline_"]
    assert_allclose(frame, model.model_.booster.predict(rows.to_numpy(), pred_contrib=True))


@pytest.mark.parametrize("name", ADDITIVE)
def test_each_effect_is_the_contribution_of_its_value(name):
    card = effects(model := fitted(name))
    assert set(card[card.column == JOB].value.dropna()) == set(JOBS)
    assert {"income", JOB} <= set(card.column[card.value.isna()]) <= {"income", JOB, "age"}
    assert_allclose(card[card.column == "age"].value.dropna().iloc[[0, -1]].tolist(), [20, 58], 0)
    for column, part in card.groupby("column"):
        rows = X.iloc[[0] * len(part)].assign(**{column: part.value.tolist()})
        found = quietly(contributions, model, rows)
        assert_allclose(part.effect, found[column], atol=1e-9)
    assert card.attrs["baseline"] == pytest.approx(found.baseline.iloc[0])


def test_a_scorecard_with_pairs_adds_up_and_a_pair_is_shared_equally():
    card = effects(model := fitted("pairs"))
    pairs = card[card.column.map(lambda key: key == (JOB, "age"))]
    for (job, age), effect in zip(pairs.value, pairs.effect, strict=True):
        row = X[:1].assign(**{JOB: pd.Series([job], dtype=object), "age": age})
        own = card[(card.column == "age") & (card.value == age)].effect.item()
        assert contributions(model, row).age.item() == pytest.approx(own + effect / 2)
    assert len(pairs) == 6 * 4 and abs(pairs.effect).max() > 0.01


def test_the_display_draws_predict_with_the_rows_and_where_a_requirement_binds():
    model = regressor(sk.Spline(6), constraints={"up": sk.Increasing("age")}).fit(X, y)
    display = EffectDisplay.from_estimator(model, X, columns=["age", JOB])
    age, job = display.axes_
    x, heights = age.lines[0].get_data()
    assert np.ptp(heights - model.predict(X.iloc[[0] * len(x)].assign(age=x))) < 1e-9
    binding = model.constraints_["up"]
    expected = np.unique(binding.points_.age[binding.dual_coef_ > 0])
    assert_allclose(age.collections[0].get_offsets()[:, 0], expected)
    assert [tick.get_text() for tick in job.get_xticklabels()] == [*sorted(JOBS), "missing"]
    bars, counts = [bar.get_height() for bar in job.patches], X[JOB].value_counts(dropna=False)
    assert_allclose(np.divide(bars, sum(bars)) * len(X), counts[[*sorted(JOBS), np.nan]])


@pytest.mark.parametrize(
    ("name", "n_panels"), [("pairs", 8), ("two targets", 4), ("spline pipeline", 6)]
)
def test_the_display_has_a_panel_for_each_column_and_pair(name, n_panels):
    display = EffectDisplay.from_estimator(fitted(name), X)
    assert len(display.axes_) == n_panels
    display.figure_.savefig(io.BytesIO(), dpi=10)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["linear", "spline", "polynomial"])
def test_a_model_of_the_last_release_still_adds_up(name):
    model = pickle.loads(pickle.loads(release.FILE.read_bytes())["stored"][name])
    rows = release.cases()[name][1]
    assert_allclose(contributions(model, rows).sum(axis=1), f(model, rows), 1e-9, 1e-9)
    assert name == "polynomial" or len(effects(model))


@pytest.mark.parametrize(
    ("model", "message"),
    [(regressor("kernel"), "this model is Kernel"), (regressor(preprocessor=PCA()), "Here PCA")],
)
def test_what_has_no_effects_is_named(model, message):
    model.fit(rows := X[["age", "zone"]], y)
    with pytest.raises(ValueError, match=message):
        effects(model)
    with pytest.raises(ValueError, match=message):
        contributions(model, rows)
