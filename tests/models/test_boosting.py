"""Boosted trees: against LightGBM's own fits, and against predictions measured here."""

import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import lightgbm
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import skeverywhere as sk
from skeverywhere import Boosting

X, Y = make_friedman1(300, 5, noise=1.0, random_state=0)
SMALL = Boosting(20, 0.3, 8, min_child_samples=5)


def regressor(tolerance=None, gamma=5.0, model=SMALL, **parameters):
    return sk.PointwiseConstrainedRegressor(
        tolerance, gamma, model=model, **{"random_state": 0} | parameters
    )


def classifier(tolerance=None, gamma=5.0, model=SMALL, **parameters):
    return sk.PointwiseConstrainedClassifier(
        tolerance, gamma, model=model, **{"random_state": 0} | parameters
    )


def classes(n_classes):
    return np.array(["a", "b", "c"])[Y.argsort().argsort() * n_classes // len(Y)]


def own_lightgbm(kind):
    return kind(n_estimators=20, learning_rate=0.3, num_leaves=8, min_child_samples=5, verbose=-1)


def frame(n=300, seed=0):
    """Return raw rows with strings, categories and missing values, and their targets."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "age, years": rng.uniform(20, 60, n),
            "sex": rng.choice(["F", "M"], n),
            "grade": pd.Categorical(rng.choice(["low", "high"], n), ["low", "mid", "high"], True),
            "owner": rng.random(n) < 0.5,
        }
    )
    y = np.sin(rows["age, years"] / 5) + (rows["sex"] == "M") - (rows["grade"] == "high")
    rows.loc[::11, "age, years"], rows.loc[::13, "sex"] = np.nan, None
    return rows, y.to_numpy() + rng.normal(0, 0.1, n)


def test_with_no_bound_it_is_lightgbm():
    weights = np.random.default_rng(0).uniform(0.9, 1.1, len(Y))
    expected = own_lightgbm(lightgbm.LGBMRegressor).fit(X, Y, sample_weight=weights)
    model = regressor().fit(X, Y, sample_weight=weights)
    assert model.predict(X) == pytest.approx(expected.predict(X), abs=1e-4)
    gains = expected.booster_.feature_importance("gain")
    assert model.feature_importances_ == pytest.approx(gains / gains.sum(), abs=1e-5)

    expected = own_lightgbm(lightgbm.LGBMClassifier).fit(X, classes(2))
    model = classifier().fit(X, classes(2))
    assert model.predict_proba(X) == pytest.approx(expected.predict_proba(X), abs=1e-4)


@pytest.mark.parametrize("level", [0.1, 0.5, 0.9])
def test_a_loss_with_no_curvature_is_minimised(level):
    def pinball(output, y):
        return torch.maximum(level * (y - output), (level - 1) * (y - output))

    rows, y = make_friedman1(1000, 5, noise=2.0, random_state=1)
    ours = regressor(model="boosting", loss=pinball).fit(rows, y).predict(rows)
    rival = lightgbm.LGBMRegressor(objective="quantile", alpha=level, verbose=-1).fit(rows, y)
    losses = [mean_pinball_loss(y, each, alpha=level) for each in (ours, rival.predict(rows))]
    assert losses[0] < losses[1]
    assert np.mean(y <= ours) == pytest.approx(level, abs=0.03)


def test_a_soft_bound_lowers_its_objective():
    losses = (own_lightgbm(lightgbm.LGBMRegressor).fit(X, Y).predict(X) - Y) ** 2
    threshold = np.quantile(losses, 0.95)
    model = regressor(threshold**0.5).fit(X, Y)
    plain, constrained = (
        np.mean(each + 5 * np.maximum(each - threshold, 0))
        for each in (losses, (model.predict(X) - Y) ** 2)
    )
    assert constrained < 0.9 * plain
    assert model.certificate_.primal == pytest.approx(constrained)
    assert model.history_["objective"][-1] == pytest.approx(constrained)
    assert model.history_["n_violated"][-1] == np.count_nonzero(model.violation_)
    assert (model.certificate_.status, model.n_iter_) == ("local", 20)
    assert 0 == model.dual_coef_.min() < model.dual_coef_.max() <= 5


@pytest.mark.parametrize(
    ("parameters", "errors"),
    [
        ({"tolerance": 1.5}, abs),
        ({"tolerance": 1.5, "loss": "absolute_error"}, abs),
        ({"tolerance": 1.5, "loss": sk.Huber(0.5)}, abs),
        ({"tolerance": 1.5, "loss": lambda output, y: (output - y).abs()}, abs),
        ({"tolerance": 1.5, "side": "under"}, np.negative),
        ({"tolerance": 1.5, "side": "over", "loss": "absolute_error"}, np.positive),
        ({"tolerance": sk.Relative(0.15)}, lambda r: 10 * abs(r / Y)),
        (
            {"tolerance": lambda X, y: np.where(X[:, 0] > 0.5, 1.5, np.inf)},
            lambda r: abs(r)[X[:, 0] > 0.5],
        ),
    ],
)
def test_trees_are_added_until_a_hard_bound_holds(parameters, errors):
    model = regressor(gamma=np.inf, **parameters).fit(X, Y)
    assert (
        errors(model.predict(X) - Y).max()
        <= 1.5
        < errors(regressor().fit(X, Y).predict(X) - Y).max()
    )
    assert model.score(X, Y) > 0.95
    assert model.certificate_.status == "local"
    assert model.model_.booster.num_trees() == model.n_iter_ >= 20


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_hard_bound_for_each_class(n_classes):
    y, tolerance = classes(n_classes), {"a": 0.05, "b": 0.3, "c": np.inf}
    model = classifier(tolerance, np.inf).fit(X, y)
    losses = -np.log(model.predict_proba(X)[y[:, None] == model.classes_])
    assert (losses <= [tolerance[label] for label in y]).all()


def test_a_hard_bound_holds_on_light_rows():
    weights = 10 ** np.random.default_rng(0).uniform(-6, 6, len(Y))
    model = regressor(1.5, np.inf).fit(X, Y, sample_weight=weights)
    assert abs(model.predict(X) - Y).max() <= 1.5


def test_several_targets():
    y = np.c_[Y, 10 * X[:, 0]]
    model = regressor(2.0, np.inf).fit(X, y)
    assert np.linalg.norm(model.predict(X) - y, axis=1).max() <= 2


def test_a_hard_bound_that_is_not_met_is_reported():
    model = regressor(0.5, np.inf, Boosting(3, max_bin=2))
    with pytest.warns(ConvergenceWarning, match="fails by up to.*30 rounds.*max_bin"):
        model.fit(X, Y)
    assert model.certificate_.status == "not_converged"
    assert model.violation_ == pytest.approx(np.maximum(abs(model.predict(X) - Y) - 0.5, 0))
    with pytest.warns(ConvergenceWarning, match="7 rounds"):
        model.set_params(max_iter=7).fit(X, Y)
    with pytest.raises(sk.InfeasibleToleranceError, match="identical inputs"):
        model.fit([[0], [0]], [0, 2])


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("asked", [{"margin": 1.0}, {"tolerance": 0.3}])
def test_required_cases_against_the_training_rows(n_classes, asked):
    y = classes(n_classes)
    cases = make_friedman1(200, 5, random_state=1)[0]
    cases = cases[classifier().fit(X, y).predict(cases) == "b"][:5]
    constraints = {"cases": sk.RequiredCases(cases, ["a"] * 5, **asked)}
    model = classifier(constraints=constraints).fit(X, y)
    p = model.predict_proba(cases)
    if "margin" in asked:
        assert np.log(p[:, 0] / p[:, 1:].max(axis=1)).min() >= 1
    else:
        assert -np.log(p[:, 0]).max() <= 0.3
    assert model.score(X, y) > 0.95


def test_stay_close():
    old = DecisionTreeRegressor(max_depth=3).fit(X, Y)
    cases = np.full((1, 5), 0.5)
    target = old.predict(cases) + 5
    model = regressor(0.5, np.inf, objective=sk.StayClose(old, X)).fit(cases, target)
    assert abs(model.predict(cases) - target) <= 0.5
    assert np.median(abs(model.predict(X) - old.predict(X))) < 0.2

    old = classifier().fit(X, classes(3))
    for kl in "forward", "reverse":
        model = classifier(objective=sk.StayClose(old, kl=kl)).fit(X, classes(3)[::-1])
        assert model.score(X, old.predict(X)) > 0.95


def test_an_invariance_carries_over_to_new_rows():
    swap = sk.Swap({"sex": {"F": "M", "M": "F"}})
    model = regressor(constraints={"blind": sk.Invariance(swap, 0.1)}).fit(*frame())
    for rows, _ in frame(), frame(seed=1):
        assert abs(model.predict(swap(rows)) - model.predict(rows)).max() <= 0.1
    assert model.score(*frame(seed=1)) > 0.6


def test_other_constraints_on_rows():
    step = sk.Shift(2, 0.1)
    model = regressor(constraints={"up": sk.Monotonic(step)}, max_iter=500).fit(X, Y)
    assert (model.predict(step(X)) >= model.predict(X)).all()
    assert model.score(X, Y) > 0.7

    # The margin inside a bound must not depend on where its zero is.
    cap = sk.CustomConstraint(lambda output, y: output, 1020)
    model = regressor(constraints={"cap": cap}).fit(X, Y + 1000)
    assert 1019 < model.predict(X).max() <= 1020
    assert model.score(X, np.minimum(Y, 20) + 1000) > 0.9


@pytest.mark.parametrize("preprocessor", [None, StandardScaler(), MinMaxScaler()])
@pytest.mark.filterwarnings("ignore:The hard constraints have flattened a column")
def test_directions_and_bounds_are_proved(preprocessor):
    constraints = {"up": sk.Increasing(2), "down": sk.Decreasing(1), "in": sk.Bounded(8, 20)}
    model = regressor(3.0, constraints=constraints, preprocessor=preprocessor).fit(X, Y)
    assert {verdict.status for verdict in model.certificate_.verdicts.values()} == {"proved"}
    rows = np.random.default_rng(0).random((2000, 5))
    assert (model.predict(sk.Shift(2, 0.1)(rows)) >= model.predict(rows)).all()
    assert (model.predict(sk.Shift(1, 0.1)(rows)) <= model.predict(rows)).all()
    assert (model.predict(rows).min(), model.predict(rows).max()) == (8, 20)


def test_the_proof_reads_the_trees():
    model = regressor(constraints={"up": sk.Increasing(3)}).fit(X, Y)
    assert sk.verify(model, sk.Decreasing(3)).status == "refuted"
    assert sk.verify(model, sk.Increasing(2)).status == "refuted"
    booster = model.model_.booster
    for leaf in range(8):
        booster.set_leaf_output(0, leaf, -10 * booster.get_leaf_output(0, leaf))
    assert sk.verify(model, sk.Increasing(3)).status == "refuted"


@pytest.mark.parametrize(("n_classes", "label"), [(2, "a"), (3, "a"), (3, "b")])
def test_a_probability_is_proved_monotone(n_classes, label):
    constraints = {"up": sk.Increasing(2, label=label), "down": sk.Decreasing(3, label=label)}
    model = classifier(constraints=constraints).fit(X, classes(n_classes))
    assert {verdict.status for verdict in model.certificate_.verdicts.values()} == {"proved"}
    rows, k = np.random.default_rng(0).random((2000, 5)), "abc".index(label)
    for step in sk.Shift(2, 0.2), sk.Shift(3, -0.2):
        change = model.predict_proba(step(rows))[:, k] - model.predict_proba(rows)[:, k]
        assert change.min() > -1e-15 and change.max() > 0.01
    assert model.score(X, classes(n_classes)) > 0.8


def test_directions_in_a_raw_frame():
    rows, y = frame()
    constraints = {name: sk.Increasing(name) for name in ("age, years", "owner")}
    model = regressor(constraints=constraints | {"grade": sk.Decreasing("grade")}).fit(rows, y)
    assert {verdict.status for verdict in model.certificate_.verdicts.values()} == {"proved"}
    low, mid, high = (  # No training row has "mid".
        model.predict(
            rows.assign(grade=pd.Categorical([grade] * len(y), dtype=rows["grade"].dtype))
        )
        for grade in ("low", "mid", "high")
    )
    assert (low >= mid).all() and (mid >= high).all() and (low - high).mean() > 0.5

    flat = {"up": sk.Increasing("age, years"), "down": sk.Decreasing("age, years")}
    model, rows, y = (
        regressor(constraints=flat),
        rows[rows["age, years"] > 0],
        y[rows["age, years"] > 0],
    )
    older = rows.assign(**{"age, years": 60.0})
    assert (model.fit(rows, y).predict(older) == model.predict(rows)).all()


def test_a_range_that_contradicts_a_hard_bound_is_reported():
    with pytest.warns(ConvergenceWarning, match="Bounded forbids"):
        model = regressor(2.0, np.inf, constraints={"in": sk.Bounded(upper=15)}).fit(X, Y)
    assert model.certificate_.status == "not_converged"


@pytest.mark.parametrize(
    ("requirement", "preprocessor", "message"),
    [
        (sk.Convex(0), None, "trees move in steps"),
        (sk.Slope(0, upper=1), None, "trees move in steps"),
        (sk.Increasing(0), FunctionTransformer(np.cos), "FunctionTransformer"),
    ],
)
def test_requirements_that_trees_cannot_build_in(requirement, preprocessor, message):
    with pytest.raises(ValueError, match=f"cannot impose constraint 'c'.*{message}"):
        regressor(constraints={"c": requirement}, preprocessor=preprocessor).fit(X, Y)


def test_directions_for_two_labels_are_refused():
    constraints = {label: sk.Increasing(j, label=label) for j, label in enumerate("ab")}
    with pytest.raises(ValueError, match="same label"):
        classifier(constraints=constraints).fit(X, classes(3))


def test_early_stopping_chooses_the_rounds_and_then_uses_every_row():
    noisy = Y + np.random.default_rng(0).normal(0, 5, len(Y))
    trees = Boosting(200, 0.3, 8, validation=0.3, patience=5)
    model = regressor(model=trees).fit(X, noisy)
    assert model.n_iter_ == np.argmin(model.history_["validation_objective"]) + 1 < 30
    fixed = regressor(model=Boosting(model.n_iter_, 0.3, 8)).fit(X, noisy)
    assert (model.predict(X) == fixed.predict(X)).all()
    assert abs(regressor(8.0, np.inf, trees).fit(X, noisy).predict(X) - noisy).max() <= 8


def test_raw_frames_and_tree_shap():
    rows, y = frame()
    model = regressor(0.3).fit(rows, y)
    assert model.score(*frame(seed=1)) > 0.85
    coded = rows.astype({"sex": "category"})
    shap = model.model_.booster.predict(coded, pred_contrib=True)
    assert shap.sum(axis=1) == pytest.approx(model.predict(rows))
    assert abs(shap[:, 3]).mean() < 0.1 * abs(shap[:, 1]).mean()
    assert model.feature_importances_.argmin() == 3
    assert (model.predict(coded) == model.predict(rows)).all()
    with pytest.warns(UserWarning, match="never saw"):
        unseen, missing = (model.predict(rows.assign(sex=value)) for value in ("X", None))
    assert (unseen == missing).all()

    plain = rows.drop(columns="grade")
    same = regressor(0.3).fit(pl.from_pandas(plain), y).predict(pl.from_pandas(plain))
    assert (same == regressor(0.3).fit(plain, y).predict(plain)).all()
    assert not hasattr(sk.PointwiseConstrainedRegressor().fit(X, Y), "feature_importances_")


@pytest.mark.parametrize("preprocessor", [None, MinMaxScaler()])
def test_a_missing_value_that_training_lacked_counts_as_the_median(preprocessor):
    rows, constraints = X[:299] + 20, {"up": sk.Increasing(2), "in": sk.Bounded(8, 20)}
    model = regressor(constraints=constraints, preprocessor=preprocessor).fit(rows, Y[:299])
    gaps, typical = (np.where(np.arange(5) == 3, v, rows) for v in (np.nan, np.median(rows[:, 3])))
    found = pickle.loads(pickle.dumps(model)).predict(gaps)
    assert (found == model.predict(typical)).all()
    assert 8 <= found.min() < found.max() <= 20
    assert (model.predict(sk.Shift(2, 0.1)(gaps)) >= found).all()


@pytest.mark.parametrize(("third", "expected"), [(None, 5), ("mid", 0.5)])
def test_a_new_label_of_an_ordered_column_counts_as_missing(third, expected):
    grades = pd.Categorical(["low", "high", third] * 100, ["low", "mid", "high"], ordered=True)
    model = regressor().fit(pd.DataFrame({"c": grades}), [0, 1, expected] * 100)
    with pytest.warns(UserWarning, match="never saw"):
        found = model.predict(pd.DataFrame({"c": ["new", None]}))
    assert found == pytest.approx([expected, expected], abs=0.01)


def test_any_character_may_be_in_a_name():
    names = [f"a{chr(code)}b" for code in [*range(161), 0x2028, 0x1F600]]
    names = pd.Index([*names, "", "\\", "Tree=0", "x" * 1000], dtype=object)
    rows = pd.DataFrame(np.random.default_rng(0).random((50, len(names))), columns=names)
    model = regressor(constraints={"up": sk.Increasing("\\")}).fit(rows, rows["\\"])
    assert model.certificate_.verdicts["up"].status == "proved"
    assert (pickle.loads(pickle.dumps(model)).predict(rows) == model.predict(rows)).all()


COUNT_THREADS = """
import os, pickle, sys
import numpy as np, torch, skeverywhere as sk
torch.set_num_threads(1)
X = np.random.default_rng(0).random((3000, 5))
stored = sys.stdin.buffer.read()
import lightgbm  # Before the platform changes, so that it finds this one's library.
lightgbm.basic._LIB.omp_set_num_threads(4)
before, sys.platform = len(os.listdir("/proc/self/task")), "darwin"
pickle.loads(stored).predict(X)
sk.PointwiseConstrainedRegressor(None, model=sk.Boosting(3)).fit(X, X[:, 0]).predict(X)
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_on_macos_lightgbm_starts_no_threads():
    result = subprocess.run(
        [sys.executable, "-c", COUNT_THREADS],
        input=pickle.dumps(regressor().fit(X, Y)),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
    )
    assert result.stdout.split() == [b"0"], result.stderr.decode()


def test_a_missing_openmp_runtime_names_its_remedy(monkeypatch, tmp_path):
    (tmp_path / "lightgbm.py").write_text("raise OSError('Library not loaded: libomp.dylib')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm")
    with pytest.raises(ImportError, match="brew install libomp"):
        regressor().fit(X, Y)


def test_a_pickle_keeps_predictions_and_proofs():
    rows, y = frame()
    rows["band"] = pd.cut(rows["age, years"], 3)  # LightGBM cannot store intervals.
    constraints = {"up": sk.Increasing("band"), "in": sk.Bounded(0, 1)}
    model = regressor(0.3, constraints=constraints).fit(rows, y)
    stored = pickle.dumps(model)
    assert b"BoostedFunction" not in stored
    assert (pickle.loads(stored).predict(rows) == model.predict(rows)).all()
    assert sk.verify(pickle.loads(stored), constraints["up"]).status == "proved"


@pytest.mark.parametrize(("scale", "offset"), [(1e-36, 0), (2.0**-27, 0), (1e30, 0), (1, 1e9)])
def test_units_do_not_matter(scale, offset):
    expected = regressor(2.0).fit(X, Y).predict(X)
    model = regressor(2.0 * scale).fit(X * scale + offset, Y * scale + offset)
    assert (model.predict(X * scale + offset) - offset) / scale == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("rows", "y"),
    [
        (X[:1], Y[:1]),
        (X[:5], Y[:5]),
        (X * 0, Y),
        (X * np.nan, Y),
        (np.full(X.shape, "a"), Y),
        (X, Y * 0),
        (X, Y * 0 + 3),
    ],
)
def test_with_nothing_to_split_it_predicts_the_mean(rows, y):
    model = regressor("auto").fit(rows, y)
    assert model.predict(rows) == pytest.approx(y.mean())
    assert not model.feature_importances_.any()


def test_sparse_rows():
    rows = sparse.csr_array(X.round())
    expected = regressor(5.0).fit(X.round(), Y).predict(X.round())
    assert (regressor(5.0).fit(rows, Y).predict(rows) == expected).all()


def test_state():
    trees = clone(SMALL).set_params(colsample_bytree=0.5)
    first, again, other = (
        regressor(2.0, model=trees, random_state=seed).fit(X, Y).predict(X) for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()
    warm = regressor(2.0, model=trees, warm_start=True).fit(X[:100], Y[:100])
    with torch.inference_mode():
        assert (warm.fit(X, Y).predict(X) == first).all()
    weights = np.r_[np.ones(250), np.zeros(50)]
    dropped = regressor(2.0).fit(X, np.where(weights, Y, 1e6), sample_weight=weights)
    assert (dropped.predict(X) == regressor(2.0).fit(X[:250], Y[:250]).predict(X)).all()


def test_searches_and_paths():
    search = GridSearchCV(regressor(2.0), {"model__n_estimators": [1, 10]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"model__n_estimators": 10}
    model = sk.PointwiseConstrainedRegressorCV(
        2.0, [0.0, 2.0], model=SMALL, cv=2, random_state=0
    ).fit(X, Y)
    alone = regressor(2.0, model.gamma_).fit(X, Y)
    assert (model.predict(X) == alone.predict(X)).all()
    assert (model.feature_importances_ == alone.feature_importances_).all()
    path = sk.tolerance_path(regressor(gamma=np.inf), X, Y, [3.0, 1.5])
    assert (path.worst_error <= [3.0, 1.5]).all()


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_estimators": 0},
        {"learning_rate": np.nan},
        {"learning_rate": 2},
        {"num_leaves": 1},
        {"num_leaves": 2**20},
        {"max_depth": -1},
        {"colsample_bytree": 0},
        {"reg_lambda": -1},
        {"validation": 1.0},
    ],
)
def test_bad_parameters_are_named(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        regressor(model=Boosting(**parameters)).fit(X, Y)


def test_refusals(monkeypatch):
    with pytest.warns(UserWarning, match="alpha=1 would be ignored"):
        regressor(alpha=1).fit(X, Y)
    with pytest.raises(ValueError, match="not finite"):
        regressor(loss=lambda output, y: (output - y).log()).fit(X, Y)
    with pytest.raises(ValueError, match=r"all the ranges of \['a', 'b'\]"):
        regressor(constraints={"a": sk.Bounded(10), "b": sk.Bounded(upper=5)}).fit(X, Y)
    for wrapped in sk.Increasing(0), sk.Monotonic(sk.Shift(0, 1)):
        with pytest.raises(ValueError, match="'boosting'"):
            regressor(model=DecisionTreeRegressor(), constraints={"c": wrapped}).fit(X, Y)
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(ImportError, match=r"skeverywhere\[boosting\]"):
        regressor().fit(X, Y)


def test_the_model_update_example(monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    path = Path(__file__).parents[2] / "examples/applications/plot_model_update.py"
    example = runpy.run_path(str(path))
    plain, hard, light, heavy = (
        example["results"].loc[name] for name in ("plain", "gamma inf", "weight 2", "weight 64")
    )
    assert hard.train_regressions == 0 < plain.train_regressions
    assert heavy.test_accuracy + 5 < plain.test_accuracy < hard.test_accuracy + 0.5
    assert (
        0 == example["leaky"]["test_regressions"] < light.test_regressions < hard.test_regressions
    )


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_a_log_link_keeps_its_bound_and_its_proof(loss):
    rng = np.random.default_rng(0)
    rows = rng.random((400, 2))
    counts = 1 + rng.poisson(np.exp(1 + 2 * rows[:, 0] + rows[:, 1]))
    model = regressor(loss=loss, model="boosting", constraints={"up": sk.Increasing(0)})
    tolerance = 0.8 * np.abs(model.fit(rows, counts).predict(rows) - counts).max()
    model.set_params(tolerance=tolerance, gamma=np.inf).fit(rows, counts)
    assert np.abs(model.predict(rows) - counts).max() <= tolerance
    assert model.predict(rows).mean() == pytest.approx(counts.mean(), rel=0.05)
    assert model.certificate_.verdicts["up"].status == "proved"
    assert (model.predict(rows + np.array([0.05, 0])) >= model.predict(rows)).all()
