import io
from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from skeverywhere.box import Box
from skeverywhere.inspection._displays.requirement import RequirementDisplay
from skeverywhere.requirements import Bounded, Convex, Increasing

NAME = r"$\unknown{$"
SIZES = pd.CategoricalDtype(["S", "M", "L"], ordered=True)
ROWS = pd.DataFrame({NAME: [0.0, 1, 3], "size": pd.Series(["S", "M", "L"], dtype=SIZES)})


class Fitted:
    """The attributes that a fit under requirements has."""

    def __init__(self):
        self.domain_ = Box.from_rows(ROWS)
        self.constraints = {"floor": Bounded(-3), "idle": Bounded(-9)}
        self.constraints_ = {
            "floor": SimpleNamespace(points_=ROWS, dual_coef_=np.array([0.5, 0, 2])),
            "idle": SimpleNamespace(points_=ROWS[:0], dual_coef_=np.empty(0)),
        }

    def predict(self, X):
        return np.sin(2 * X[NAME].to_numpy()) - X["size"].cat.codes.to_numpy()


@pytest.fixture(autouse=True)
def headless():
    matplotlib.use("agg")
    yield
    plt.close("all")


def draw(constraint, **options):
    return RequirementDisplay.from_estimator(Fitted(), constraint, max_evaluations=400, **options)


@pytest.mark.parametrize(("requirement", "n_marks"), [(Increasing(NAME), 2), (Convex(NAME), 3)])
def test_a_refutation_is_marked_on_the_models_curve(requirement, n_marks):
    display = draw(requirement)
    (line,) = display.lines_
    x, y = line.get_data()
    assert (x[0], x[-1]) == (0, 3)
    assert np.ptp(y - np.sin(2 * x)) < 1e-12
    marks = np.asarray(display.scatter_.get_offsets())
    assert len(marks) == n_marks
    np.testing.assert_allclose(np.interp(marks[:, 0], x, y), marks[:, 1])
    assert (display.ax_.get_xlabel(), display.ax_.get_ylabel()) == (NAME, "Prediction")
    display.figure_.savefig(io.BytesIO(), dpi=20)


def test_binding_points_are_sized_by_their_multipliers():
    display = draw("floor")
    np.testing.assert_allclose(display.scatter_.get_offsets(), [[3, np.sin(6) - 2], [0, 0]])
    large, small = display.scatter_.get_sizes()
    assert large > small
    assert len(display.lines_) == 2
    ticks = draw("floor", column="size").ax_.get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["S", "M", "L"]


def test_a_requirement_that_binds_nowhere_has_a_bare_curve():
    display = draw("idle")
    assert (len(display.lines_), len(display.marks)) == (1, 0)


def test_the_legend_names_the_requirement_and_its_verdict():
    title = draw(Increasing(NAME)).ax_.get_legend().get_title()
    assert title.get_text() == f"Increasing(column={NAME!r}), refuted"
    assert not title.get_parse_math()
    assert draw("floor").title.startswith("floor: Bounded(lower=")


def test_rounding_is_magnified_only_around_a_counterexample():
    grid, curves, marks = np.arange(2.0), np.array([[-5, -5 - 1e-9]]), np.array([[0, -5.0]])
    flat = RequirementDisplay(grid, curves, marks, multipliers=np.ones(1)).plot()
    assert flat.ax_.get_ylim() == pytest.approx((-5.5, 0))
    assert np.ptp(RequirementDisplay(grid, curves, marks).plot().ax_.get_ylim()) < 2e-9


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"\['floor', 'idle'\]"):
        draw("flor")


@pytest.mark.parametrize(
    ("classifier", "requirement", "quantity"),
    [
        (LogisticRegression(), Increasing(0, label="c"), "Decision function for 'c', against"),
        (GaussianNB(), Increasing(0, label="a"), "Log odds for 'a', against"),
        (GaussianNB(), Bounded(0.1, 0.9), "Probability"),
    ],
)
def test_the_axis_names_what_a_classifier_is_held_to(classifier, requirement, quantity):
    X = np.linspace(0, 1, 12)[:, None]
    classifier.fit(X, np.repeat(list("abc"), 4))
    display = RequirementDisplay.from_estimator(classifier, requirement, Box.from_rows(X))
    assert display.ax_.get_ylabel().startswith(quantity)
