import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_diabetes, make_classification
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skeverywhere import (
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    PointwiseConstrainedRegressorCV,
    Relative,
    gamma_path,
    smallest_tolerance,
    tolerance_path,
)
from skeverywhere.metrics import tail_scorer

X, y = load_diabetes(return_X_y=True)
X, y = X[:100, :4], y[:100]


@pytest.mark.parametrize("side", ["both", "over"])
def test_a_gamma_path_measures_what_separate_fits_give(side):
    model, gammas = PointwiseConstrainedRegressor(side=side), [5, 0, 1]
    path = gamma_path(model, X, y, gammas)
    assert path.gamma.tolist() == gammas
    assert not hasattr(model, "model_")
    for _, row in pd.DataFrame(path).iterrows():
        cold = clone(model).set_params(gamma=row.gamma).fit(X, y)
        residual = cold.predict(X) - y
        error = np.sort(np.abs(residual) if side == "both" else residual)
        expected = {
            "tolerance": cold.tolerance_,
            "mean_loss": np.mean(residual**2),
            "tail_loss": np.sort(residual**2)[-5:].mean(),
            "tail_error": error[-5:].mean(),
            "worst_error": error[-1],
        }
        assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)
        assert row.violation_rate == pytest.approx(np.mean(cold.violation_ > 0), abs=0.011)
        assert (row.status, row.feasible) == ("optimal", False)


def test_an_infeasible_point_is_a_row():
    model = PointwiseConstrainedRegressor(gamma=np.inf)
    smallest = smallest_tolerance(model, X, y)
    path = tolerance_path(model, X, y, smallest * np.array([1.01, 0.9, 1.1]))
    assert path.status.tolist() == ["optimal", "infeasible", "optimal"]
    assert path.feasible.tolist() == [True, False, True]
    np.testing.assert_allclose(path.smallest_tolerance, [np.nan, smallest, np.nan], rtol=1e-6)
    np.testing.assert_allclose(path.worst_error, smallest * np.array([1.01, np.nan, 1.1]), 1e-5)


def test_an_infeasible_point_still_shows_the_automatic_tolerance():
    path = gamma_path(PointwiseConstrainedRegressor(tolerance_quantile=0.5), X, y, [np.inf, 0])
    assert path.status.tolist() == ["infeasible", "optimal"]
    assert path.tolerance.dtype == float
    assert path.tolerance[0] == path.tolerance[1]


def test_default_tolerances_span_the_upper_half_of_the_ordinary_errors():
    errors = np.abs(Ridge(alpha=1e-4 * len(y) / 2).fit(X, y).predict(X) - y)
    path = tolerance_path(PointwiseConstrainedRegressor(alpha=1e-4), X, y, 3)
    np.testing.assert_allclose(path.tolerance, np.linspace(*np.sort(errors)[[-1, 49]], 3), 1e-6)


def test_tolerances_may_differ_by_row():
    tolerances = [Relative(2.0), Relative(0.5)]
    path = tolerance_path(PointwiseConstrainedRegressor(), X, y, tolerances)
    assert path.tolerance.tolist() == tolerances
    cold = PointwiseConstrainedRegressor(Relative(0.5)).fit(X, y)
    assert path.mean_loss[1] == pytest.approx(np.mean((cold.predict(X) - y) ** 2), rel=1e-4)


def test_weights_count_as_copies():
    weight = np.random.default_rng(0).integers(3, size=len(y))
    model = PointwiseConstrainedRegressor(80.0)
    weighted = gamma_path(model, X, y, [2], sample_weight=weight)
    repeated = gamma_path(model, X.repeat(weight, axis=0), y.repeat(weight), [2])
    for name in ("mean_loss", "tail_loss", "tail_error", "worst_error", "violation_rate"):
        np.testing.assert_allclose(weighted[name], repeated[name], rtol=1e-4)


def test_cross_validation_refits_a_pipeline_on_each_split():
    X, y = make_classification(90, 4, flip_y=0.2, random_state=0)
    X, y, groups = pd.DataFrame(X, columns=list("abcd")), np.array(["no", "yes"])[y], np.r_[:90] % 3
    pipeline = make_pipeline(StandardScaler(), PointwiseConstrainedClassifier(gamma=3, alpha=0.1))
    path = gamma_path(pipeline, X, y, [3, 0], cv=GroupKFold(3), groups=groups)
    scoring = {"mean_loss": "neg_log_loss", "tail_loss": tail_scorer()}
    scores = cross_validate(pipeline, X, y, cv=GroupKFold(3), groups=groups, scoring=scoring)
    for name in scoring:
        assert path[f"test_{name}"][0] == pytest.approx(-scores[f"test_{name}"].mean(), rel=1e-4)
        assert path[f"std_test_{name}"][0] == pytest.approx(scores[f"test_{name}"].std(), rel=1e-2)


def test_the_preprocessor_is_fitted_once():
    fits = []

    class Counted(StandardScaler):
        def fit(self, X, y=None, sample_weight=None):
            fits.append(len(X))
            return super().fit(X, y, sample_weight)

    gamma_path(PointwiseConstrainedRegressor(preprocessor=Counted()), X, y, [0, 1, 2])
    assert fits == [len(X)]


def test_more_points_do_not_transform_the_rows_again():
    def n_transforms(gammas):
        calls = []
        preprocessor = FunctionTransformer(lambda X: calls.append(len(X)) or X)
        gamma_path(PointwiseConstrainedRegressor(preprocessor=preprocessor), X, y, gammas)
        return len(calls)

    assert n_transforms([1, 2, 3, 4]) == n_transforms([1]) > 0


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (gamma_path, {"gammas": []}, "at least one value"),
        (gamma_path, {"gammas": 5}, "must be a list"),
        (gamma_path, {"gammas": [1, np.nan]}, "Each of gammas"),
        (gamma_path, {"fraction": 2}, "fraction"),
        (gamma_path, {"groups": y}, "Pass cv too"),
        (gamma_path, {"cv": []}, "no splits"),
        (tolerance_path, {"tolerances": 0}, "tolerances must be an integer"),
        (tolerance_path, {"tolerances": [1, -1]}, "tolerance must be"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(PointwiseConstrainedRegressor(), X, y, **arguments)


def test_other_estimators_are_refused():
    with pytest.raises(TypeError, match="found Ridge"):
        gamma_path(Ridge(), X, y)
    with pytest.raises(TypeError, match="Fit it first"):
        tolerance_path(PointwiseConstrainedRegressorCV(), X, y)
    with pytest.raises(ValueError, match="distributed=False"):
        gamma_path(PointwiseConstrainedRegressor(distributed=True), X, y)


def test_each_named_tolerance_of_a_path_reports_its_own_number():
    rows = np.linspace(0, 1, 101)[:, None]
    names = ["auto", "smallest"]
    path = tolerance_path(PointwiseConstrainedRegressor(), rows, rows[:, 0] ** 2, names)
    alone = [
        PointwiseConstrainedRegressor(name).fit(rows, rows[:, 0] ** 2).tolerance_ for name in names
    ]
    assert path.tolerance.tolist() == pytest.approx(alone)
