import io
import sys
from xml.etree import ElementTree

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

from skeverywhere import (
    CustomConstraint,
    Invariance,
    LinearConstraint,
    Monotonic,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Relative,
    RequiredCases,
    Shift,
    gamma_path,
)
from skeverywhere.inspection import (
    ConvergenceDisplay,
    ErrorDistributionDisplay,
    MultiplierDisplay,
    TradeOffDisplay,
)

HOSTILE = ["$x$", "_a", "<b>", r"$\unknown{$"]
X, y = load_diabetes(return_X_y=True)
X, y = pd.DataFrame(X[:100, :4], columns=HOSTILE), y[:100]


@pytest.fixture(autouse=True)
def headless():
    matplotlib.use("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def model():
    return PointwiseConstrainedRegressor(80).fit(X, y)


def rendered_texts(display):
    """Return the strings that reach an SVG whole. Mathtext would split them or drop its dollars."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        display.figure_.savefig(file := io.StringIO(), format="svg")
    return {node.text for node in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")}


def test_error_curves_for_several_models_and_splits(model):
    models = {"_a": Ridge().fit(X, y), "$x$": model}
    splits = {"<b>": (X[:60], y[:60]), "test": (X[60:], y[60:])}
    display = ErrorDistributionDisplay.from_estimators(models, splits)
    assert len(display.lines_) == 4
    texts = rendered_texts(display)
    for (name, split), line in display.lines_.items():
        errors = np.sort(np.abs(models[name].predict(splits[split][0]) - splits[split][1]))
        np.testing.assert_allclose(line.get_xdata()[1:], errors)
        np.testing.assert_allclose(line.get_ydata(), np.arange(len(errors) + 1) / len(errors))
        assert f"{name}, {split}: {np.mean(errors > 80):.1%} violate" in texts


def test_tolerances_that_differ_are_subtracted():
    model = PointwiseConstrainedRegressor(lambda X, y: np.where(y > 100, y / 2, np.inf)).fit(X, y)
    (line,) = ErrorDistributionDisplay.from_estimator(model, X, y).lines_.values()
    excess = np.abs(model.predict(X) - y) - y / 2
    np.testing.assert_allclose(line.get_xdata()[1:], np.sort(excess[y > 100]))


def height(output, y):
    return output


STEP = Shift("_a", 0.01)


@pytest.mark.parametrize(
    ("constraint", "is_classifier", "label"),
    [
        (Invariance(STEP, 0.01), True, "change of the score, in logits"),
        (Monotonic(STEP), False, "fall of the prediction, in the target's units"),
        (
            LinearConstraint([1], [None], lambda X, y: y + 99),
            False,
            "weighted sum of the prediction less tolerance, in the target's units",
        ),
        (RequiredCases(X[:1], [True], 0.5), True, "log loss, in nats"),
        (RequiredCases(X[:1], [True], margin=1), True, "lead of the best wrong class, in logits"),
        (CustomConstraint(height, 900), False, "value of height(...), in its own units"),
    ],
)
def test_a_constraint_s_axis_has_its_name_and_unit(constraint, is_classifier, label):
    kind = PointwiseConstrainedClassifier if is_classifier else PointwiseConstrainedRegressor
    target = y > 120 if is_classifier else y
    model = kind(None, constraints={"$c$": constraint}).fit(X, target)
    display = ErrorDistributionDisplay.from_estimator(model, X, target, constraint="$c$")
    assert f"$c$: {label}" in rendered_texts(display)


def test_errors_that_all_equal_their_tolerance_have_a_plain_axis():
    def some(rows):
        return rows.assign(_a=rows["_a"] + (rows.index % 2))

    model = PointwiseConstrainedRegressor(None, constraints={"$c$": Invariance(some, 0.01)})
    display = ErrorDistributionDisplay.from_estimator(model.fit(X, y), X, constraint="$c$")
    np.testing.assert_allclose(display.lines_["", ""].get_xdata(), 0.01, rtol=1e-3)
    assert {0.0, 0.01} <= {
        float(t) for t in rendered_texts(display) if t.replace(".", "").isdigit()
    }
    assert not display.ax_.xaxis.get_offset_text().get_text()
    rows = MultiplierDisplay.from_estimator(model, X, constraint="$c$")
    assert "Multiplier of $c$" in rendered_texts(rows)
    bars = MultiplierDisplay.from_estimator(model, X, groups=y > 99, constraint="$c$")
    assert "of the multipliers of $c$" in rendered_texts(bars)


def test_errors_that_cannot_be_compared_are_refused():
    ridge, one_sided = Ridge().fit(X, y), PointwiseConstrainedRegressor(side="over").fit(X, y)
    with pytest.raises(ValueError, match="Pass tolerance="):
        ErrorDistributionDisplay.from_estimator(ridge, X, y)
    assert ErrorDistributionDisplay.from_estimator(ridge, X, y, tolerance=5).lines_
    with pytest.raises(ValueError, match="gamma=0"):
        ErrorDistributionDisplay.from_estimators({"a": ridge, "b": one_sided}, {"": (X, y)})


def test_multipliers_by_row(model):
    display = MultiplierDisplay.from_estimator(model, X, y, feature="$x$")
    points = np.vstack([artist.get_offsets() for artist in display.artists_.values()])
    assert sorted(map(tuple, points)) == sorted(zip(X["$x$"], model.dual_coef_, strict=True))
    assert "$x$" in rendered_texts(display)
    clipped = MultiplierDisplay.from_estimator(model, X, y).artists_["clipped"].get_offsets()
    np.testing.assert_array_equal(clipped[:, 0], np.flatnonzero(model.violation_))


def test_multipliers_by_group(model):
    groups = np.array(HOSTILE * 25)
    display = MultiplierDisplay.from_estimator(model, X, y, groups=pd.Series(groups, name="$g$"))
    assert {*HOSTILE, "$g$"} <= rendered_texts(display)
    bars = zip(display.ax_.get_yticklabels(), display.artists_["dual_share"], strict=True)
    for label, bar in bars:
        share = model.dual_coef_[groups == label.get_text()].sum() / model.dual_coef_.sum()
        assert bar.get_width() == pytest.approx(share)
    many = MultiplierDisplay.from_estimator(model, X, y, groups=np.arange(100))
    assert many.ax_.get_ylabel() == "group (the first 20 of 100)"
    with pytest.raises(ValueError, match="categories as groups"):
        MultiplierDisplay.from_estimator(model, X, y, feature=groups)


def test_the_trade_off_follows_the_path_in_order(model):
    path = gamma_path(model, X, y, [5, np.inf, 0], cv=2)
    display = TradeOffDisplay(pd.DataFrame(path)).plot(y="worst_error")
    for curve, prefix in {"training": "", "cross-validated": "test_"}.items():
        expected = np.column_stack([path[f"{prefix}mean_loss"], path[f"{prefix}worst_error"]])
        np.testing.assert_array_equal(display.lines_[curve].get_xydata(), expected[[2, 0, 1]])
    assert {"0", "5", "by gamma (1 infeasible)"} <= rendered_texts(display)


def test_the_trade_off_along_tolerances_of_any_form(model):
    display = TradeOffDisplay.from_estimator(model, X, y, tolerances=[Relative(0.5), None])
    assert {"Relative(fraction=0.5)", "by tolerance"} <= rendered_texts(display)


def test_convergence_draws_the_history_on_given_axes(model):
    figure, ax = plt.subplots()
    display = ConvergenceDisplay.from_estimator(model, ax=ax)
    assert (display.ax_, display.figure_, ax.get_yscale()) == (ax, figure, "log")
    objective = display.lines_["objective"].get_ydata()
    np.testing.assert_array_equal(objective, model.history_["objective"])
    assert display.plot().ax_ is not ax
    with pytest.raises(ValueError, match="must be one of 'objective'"):
        display.plot(columns=["loss"])


def test_a_history_of_zeros_can_be_drawn():
    assert "gap" in rendered_texts(ConvergenceDisplay({"gap": np.zeros(3)}).plot())


def test_a_missing_matplotlib_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="ConvergenceDisplay needs matplotlib"):
        ConvergenceDisplay.from_estimator(model)
