"""The examples run, and show what their text says. Those that download a model run in CI."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_wine
from sklearn.preprocessing import scale

from examples.benchmarks import tables

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch):
    """Run a script, and return its variables."""

    def run(name, *arguments, run_name="__main__"):
        path = EXAMPLES / name
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        monkeypatch.syspath_prepend(path.parent)
        return runpy.run_path(str(path), run_name=run_name)

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: None)
    yield run
    plt.close("all")


def test_demo(run, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    demo = run("demo.py")
    assert [verdict.status for verdict in demo["verdicts"].values()] == [
        "refuted",
        "proved",
        "proved",
    ]
    figures = [f"{f(errors):.2f}" for f in (np.max, np.mean) for errors in demo["errors"].values()]
    assert figures == ["1.75", "1.19", "0.24", "0.30"]  # The README quotes these.
    assert demo["misses"]["approximate"].max() <= 2 < demo["misses"]["least squares"].max()
    assert re.search("by search +20 of 20 right", capsys.readouterr().out)
    assert [file.name for file in tmp_path.iterdir()] == ["demo.png"]


def test_walkthrough(run):
    example = run("first_steps/plot_walkthrough.py")
    ordinary, constrained = (
        np.abs(example[name].predict(example["X_test"]) - example["y_test"])
        for name in ("ordinary", "model")
    )
    assert example["smallest"] < 0.8
    assert np.mean(constrained > 0.8) < np.mean(ordinary > 0.8)
    assert constrained.max() < 0.8 * ordinary.max()
    assert example["display"].table.loc["near an edge", "dual_ratio"] > 2


def test_quickstart(run, capsys):
    example = run("first_steps/plot_quickstart.py")
    worst = [
        np.abs(m.predict(example["X"]) - example["y"]).max() for m in example["models"].values()
    ]
    assert worst[0] > worst[1] > 0.05 >= worst[2]
    assert "smallest feasible tolerance" in capsys.readouterr().out


def test_surrogate(run):
    errors = run("applications/plot_surrogate.py")["errors"]
    assert errors["minimax"].max() < errors["tolerance 5"].max() <= 5
    assert errors["least squares"].max() > 12


def test_required_cases(run):
    example = run("applications/plot_required_cases.py")
    cases, held_out = (
        (example["X_cases"], example["y_cases"]),
        (example["X_test"], example["y_test"]),
    )
    assert len(example["y_cases"]) == 20
    assert example["old"].score(*cases) == 0
    for model in example["required"], example["close"]:
        assert model.score(*cases) == 1
        assert model.score(*held_out) > example["old"].score(*held_out) - 0.005


def test_monotone(run):
    example = run("applications/plot_monotone.py")
    lighter, heavier = example["forest"].predict(example["verdict"].rows)
    assert heavier < lighter
    assert example["spline"].certificate_.verdicts["bmi"].status == "proved"


def test_the_monotone_benchmark_measures_a_known_violation(run):
    wrong_steps = run("benchmarks/monotone.py", run_name="monotone")["wrong_steps"]
    X, rng = pd.DataFrame({"a": [-1, 3], "b": ["x", None]}), np.random.default_rng(0)
    for sign, share in (1, 0.25), (-1, 0.75):
        steps = wrong_steps(lambda rows: rows["a"].to_numpy() ** 2, X, {"a": sign}, rng)
        assert np.mean(steps > 0) == share


def test_adult_on_made_up_rows(run):
    example = run("applications/adult_invariance.py", "--quick")
    X = example["X_test"]
    ordinary, constrained = (
        np.sum(example[name].predict(X) != example[name].predict(example["swap"](X)))
        for name in ("ordinary", "constrained")
    )
    assert ordinary > 10 * max(constrained, 1)


def test_figure_1(run):
    X, y, models = run("paper/plot_polynomial.py", "--seeds", "2")["examples"]["tight"]
    assert np.abs(models["hard"].predict(X) - y).max() <= 0.07
    assert np.abs(models["clipped"].predict(X) - y).max() > 0.07
    assert models["hard"].dual_coef_.max() > 1.5 == models["clipped"].dual_coef_.max()


def test_figure_2_and_example_1(run):
    example = run("paper/plot_dual_mass.py", "--seeds", "5")
    assert example["mass"] == pytest.approx(2 * example["dip"], abs=1e-3)
    model, x = example["model"], example["x"]
    assert model.coef_[0] == pytest.approx(x[0], abs=1e-6)
    assert model.dual_coef_ == pytest.approx(np.r_[200 * (1 - x[0]), np.zeros(99)], abs=1e-2)
    slopes = example["slopes"]
    assert slopes["uniform", "hard"] == pytest.approx(-1, abs=0.2)
    assert slopes["thin-tailed", "hard"] > -0.2
    assert slopes["thin-tailed", "clipped"] == pytest.approx(-0.5, abs=0.2)
    from_rows, from_box = example["gaps"]
    assert from_box < 1e-8 < 0.1 < from_rows
    assert example["boxed"].certificate_.verdicts["below"].status == "proved"
    assert example["below"].points_.tolist() == [[0]]
    assert example["below"].dual_coef_ == pytest.approx([2])


@pytest.mark.parametrize("family", ["mlp", "boosted"])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_rivals_at_zero_strength_are_the_ordinary_fit(run, family, n_classes):
    evidence = run("benchmarks/evidence.py", run_name="evidence")
    X, y = (load_wine if n_classes else load_diabetes)(return_X_y=True)
    X, y = scale(X), y % n_classes if n_classes else y
    budget = evidence["Budget"](n_epochs=3, n_trees=3)
    methods = evidence["Methods"](family, n_classes > 0, budget, 0, 0.1, threshold=0.5)
    expected = evidence["row_losses"](methods.ordinary(0.1, X, y)(X), y)
    for rival in methods.penalty(0, X, y), methods.cvar(1, X, y):
        assert evidence["row_losses"](rival(X), y) == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_tables_drop_what_is_not_a_feature(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"bike_sharing\.csv"):
        tables.load(tmp_path, "bike_sharing")
    rows = {"dteday": "2011-01-01", "hr": [0, 1, 23], "temp": [1, 2, 3], "casual": 1, "cnt": 5}
    pd.DataFrame(rows).to_csv(tmp_path / "bike_sharing.csv.gz", index=False)
    X, y = tables.load(tmp_path, "bike_sharing")
    assert (list(X), list(y)) == (["hr", "temp"], [5, 5, 5])
    assert tables.encoder().fit_transform(X).shape == (3, 4)
