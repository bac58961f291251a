"""What a fit shows: its progress bar, its callbacks and its certificate's HTML."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from skeverywhere import (
    MLP,
    PointwiseConstrainedRegressor,
    PointwiseConstrainedRegressorCV,
    RequiredCases,
    gamma_path,
)

X, y = load_diabetes(return_X_y=True)
X, y = X[:80, :4], y[:80]
SOLVERS = {
    "newton": {},
    "lbfgs": {"solver": "lbfgs"},
    "adam": {"model": MLP((4,)), "max_iter": 4, "random_state": 0},
    "reweight": {"model": DecisionTreeRegressor(max_depth=2), "max_iter": 4, "random_state": 0},
}


@pytest.fixture
def callback():
    return pytest.importorskip("sklearn.callback", reason="Callbacks need scikit-learn 1.9.")


class StopAfter:
    def __init__(self, n_iterations):
        self.left = n_iterations

    def setup(self, estimator, context):
        pass

    def teardown(self, estimator, context):
        pass

    def on_fit_task_begin(self, estimator, context):
        pass

    def on_fit_task_end(self, estimator, context):
        self.left -= 1
        return self.left <= 0


@pytest.mark.parametrize("solver", SOLVERS)
def test_only_a_verbose_fit_shows_a_bar(solver, capfd):
    model = PointwiseConstrainedRegressor(**SOLVERS[solver]).fit(X, y)
    assert capfd.readouterr() == ("", "")
    model.set_params(verbose=1).fit(X, y)
    out, err = capfd.readouterr()
    assert out == ""
    assert "ordinary fit: 100%" in err
    assert re.search(rf"{solver}: 100%.*objective=.*\n$", err)


def test_paths_and_searches_are_silent(capfd):
    gamma_path(PointwiseConstrainedRegressor(), X, y, [0, 1])
    PointwiseConstrainedRegressorCV(gammas=[0], cv=2).fit(X, y)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "model",
    [
        *(PointwiseConstrainedRegressor(80, **options) for options in SOLVERS.values()),
        PointwiseConstrainedRegressorCV(80, [1], cv=2),
    ],
    ids=[*SOLVERS, "cv"],
)
def test_a_scoring_monitor_scores_each_iteration(model, callback):
    monitor = callback.ScoringMonitor(scoring="r2")
    model.set_callbacks(monitor).fit(X, y)
    log = monitor.get_logs().data
    scores = [row["r2"] for row in log if row["task_name"] == "iteration"]
    assert len(scores) == len(model.history_["objective"]) > 1
    assert scores[0] != scores[-1]
    assert scores[-1] == pytest.approx(model.score(X, y), abs=1e-3)
    assert [row["r2"] for row in log if row["task_name"] == "fit"] == [model.score(X, y)]


@pytest.mark.parametrize(
    ("solver", "gamma"), [("newton", 5), ("lbfgs", 5), ("reweight", 5), ("adam", np.inf)]
)
def test_a_callback_stops_a_fit_which_then_claims_nothing(solver, gamma, callback):
    model = PointwiseConstrainedRegressor(80, gamma, **SOLVERS[solver]).set_callbacks(StopAfter(2))
    with pytest.warns(ConvergenceWarning, match="callback"):
        model.fit(X, y)
    assert len(model.history_["objective"]) == 2
    assert model.certificate_.status == "not_converged"
    assert np.isfinite(model.predict(X)).all()


def test_without_hard_constraints_stopping_adam_is_ordinary_early_stopping(callback):
    model = PointwiseConstrainedRegressor(80, **SOLVERS["adam"]).set_callbacks(StopAfter(2))
    assert model.fit(X, y).n_iter_ == 2
    assert model.certificate_.status == "local"


def test_scikit_learns_progress_bar(callback, capfd, monkeypatch):
    pytest.importorskip("rich")
    monkeypatch.setenv("COLUMNS", "200")
    pipeline = make_pipeline(StandardScaler(), PointwiseConstrainedRegressor(80))
    search = GridSearchCV(PointwiseConstrainedRegressor(80), {"gamma": [1]}, cv=2)
    for model in (PointwiseConstrainedRegressor(80), pipeline, search):
        model.set_callbacks(callback.ProgressBar(max_propagation_depth=None)).fit(X, y)
        assert re.search(r"PointwiseConstrainedReg.*100%", capfd.readouterr().out)


@pytest.mark.parametrize("tolerance", [80, 1000])
def test_the_certificates_html_says_what_its_text_says(tolerance):
    name = "<b>$x$ & <script>"
    cases = {name: RequiredCases(X[:1], y[:1], 500)}
    certificate = PointwiseConstrainedRegressor(tolerance, constraints=cases).fit(X, y).certificate_
    root = ElementTree.fromstring(certificate._repr_html_().replace("<br>", "<br/>"))
    assert list(root.itertext()) == str(certificate).splitlines()
    assert name in "".join(root.itertext())
    assert {node.tag for node in root.iter()} == {"div", "strong", "br"}
    assert "mathjax_ignore" in root.get("class")
    assert root.find("strong").text.startswith("Every" if tolerance == 1000 else "Not every")
