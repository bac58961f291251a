import importlib
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_diabetes, make_classification
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skeverywhere import (
    Huber,
    Invariance,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    PointwiseConstrainedRegressorCV,
    Shift,
)
from skeverywhere.inspection import group_summary, row_report, sensitivity

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X = X.iloc[:, :4].sample(120, random_state=0)
y = y[X.index]
WEIGHT = np.random.default_rng(0).integers(3, size=len(y))


@pytest.fixture(scope="module")
def model():
    return make_pipeline(StandardScaler(), PointwiseConstrainedRegressor(90)).fit(X, y)


def test_the_report_keeps_the_index_and_states_agree_with_the_errors(model):
    report, error = row_report(model, X, y), (model.predict(X) - y).abs()
    pd.testing.assert_series_equal(report["error"], error, check_names=False)
    np.testing.assert_allclose(report["violation"], np.maximum(error - 90, 0))
    np.testing.assert_array_equal(report["multiplier"], model[-1].dual_coef_)
    assert (report["tolerance"] == 90).all()
    expected = np.select([error < 89.999, error > 90.001], ["slack", "clipped"], "active")
    assert report["state"].tolist() == expected.tolist()
    assert set(expected) == {"slack", "active", "clipped"}


def test_with_gamma_zero_only_violators_are_clipped():
    rows = X.to_numpy()
    report = row_report(PointwiseConstrainedRegressorCV(90, [0], cv=2).fit(rows, y), rows, y)
    assert report.index.equals(y.index)
    assert report["state"].tolist() == np.where(report["error"] > 90, "clipped", "slack").tolist()


def test_the_report_of_a_named_constraint():
    steady = Invariance([Shift("bmi", 1), Shift("bmi", 0.5)], 2.0, gamma=0.5)
    model = PointwiseConstrainedRegressor(None, constraints={"steady": steady}).fit(X, y)
    report = row_report(model, X, constraint="steady")
    np.testing.assert_allclose(report["error"], abs(model.coef_[2]))
    np.testing.assert_allclose(report["multiplier"], 1.0)
    assert set(report["state"]) == {"clipped"}
    with pytest.raises(ValueError, match="no constraint 'other'"):
        row_report(model, X, constraint="other")


@pytest.mark.parametrize(("tolerance", "gamma"), [(90, 5), (135, np.inf)])
@pytest.mark.parametrize("rows", [slice(50), slice(None, None, -1)], ids=["fewer", "reversed"])
def test_other_rows_are_refused(tolerance, gamma, rows):
    model = PointwiseConstrainedRegressor(tolerance, gamma).fit(X, y)
    assert row_report(model, X, y)["multiplier"].any()
    with pytest.raises(ValueError, match="Pass the X and y of the fit"):
        row_report(model, X.iloc[rows], y.iloc[rows])


@pytest.mark.parametrize("groups", ["sex", 1, lambda X: X["sex"], X["sex"]], ids=type)
def test_the_summary_gives_each_groups_shares(model, groups):
    summary, dual = group_summary(model, X, y, groups=groups), model[-1].dual_coef_
    assert summary.index.name == "sex"
    assert summary["dual_share"].is_monotonic_decreasing
    for sex in (1, 2):
        rows = X["sex"] == sex
        error = (model.predict(X) - y).abs()[rows]
        assert summary.loc[sex].to_dict() == pytest.approx(
            {
                "n_rows": rows.sum(),
                "row_share": rows.mean(),
                "dual_share": dual[rows].sum() / dual.sum(),
                "dual_ratio": dual[rows].mean() / dual.mean(),
                "mean_error": error.mean(),
                "violation_rate": (error > 90).mean(),
            }
        )


def test_the_summary_counts_weights_as_copies():
    model, copies = PointwiseConstrainedRegressor(90), np.arange(len(y)).repeat(WEIGHT)
    weighted = group_summary(model.fit(X, y, WEIGHT), X, y, groups="sex")
    data = X.iloc[copies], y.iloc[copies]
    repeated = group_summary(model.fit(*data), *data, groups="sex")
    pd.testing.assert_frame_equal(weighted.iloc[:, 1:], repeated.iloc[:, 1:], rtol=1e-3)


def test_the_summary_keeps_missing_labels_and_survives_zero_multipliers():
    model = PointwiseConstrainedRegressor(1e6).fit(X, y)
    summary = group_summary(model, X, y, groups=["a", None, 3] * 40)
    assert summary["n_rows"].tolist() == [40] * 3
    assert not summary[["dual_share", "dual_ratio"]].any(axis=None)
    with pytest.raises(ValueError, match="groups must give 120 values"):
        group_summary(model, X, y, groups=["a"])


@pytest.mark.parametrize(
    ("model", "data", "rows", "weight"),
    [
        (PointwiseConstrainedRegressor(135.0, np.inf), (X, y), None, None),
        (PointwiseConstrainedRegressor(90.0, loss=Huber(30)), (X, y), X["sex"] == 1, WEIGHT),
        (PointwiseConstrainedRegressor(90.0, loss="absolute_error"), (X, y), np.r_[:60], None),
        (
            PointwiseConstrainedClassifier(1.0),
            make_classification(120, 4, flip_y=0.2, random_state=0),
            None,
            WEIGHT,
        ),
    ],
    ids=["hard", "huber group", "absolute positions", "classifier"],
)
def test_sensitivity_predicts_small_changes_and_bounds_large_ones(model, data, rows, weight):
    model = clone(model).set_params(tol=1e-11).fit(*data, weight)
    chosen = np.zeros(120)
    chosen[slice(None) if rows is None else rows] = 1

    def changes(by):
        refit = clone(model).set_params(tolerance=lambda X, y: model.tolerance + by * chosen)
        actual = refit.fit(*data, weight).certificate_.primal - model.certificate_.primal
        return sensitivity(model, by, rows=rows), actual

    predicted, actual = changes(-1e-5 * model.tolerance)
    assert predicted == pytest.approx(actual, rel=0.01)
    predicted, actual = changes(0.3 * model.tolerance)
    assert predicted < actual < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": np.nan}, "finite number"),
        ({"by": [1, 2]}, "one for each"),
        ({"by": -100}, "below zero"),
        ({"by": 1, "rows": [500]}, "positions among them"),
        ({"by": 1, "rows": [True]}, "mask of the 120"),
    ],
)
def test_sensitivity_names_bad_arguments(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        sensitivity(model, **arguments)


def test_an_unfitted_estimator_is_refused():
    with pytest.raises(NotFittedError):
        sensitivity(PointwiseConstrainedRegressor(), 1)
    with pytest.raises(NotFittedError):
        row_report(PointwiseConstrainedRegressor(), X, y)


def test_a_missing_pandas_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"row_report needs pandas.*skeverywhere\[inspect\]"):
        row_report(model, X, y)


def test_the_package_imports_without_its_extras():
    with mock.patch.dict(sys.modules):
        for name in list(sys.modules):
            if name.partition(".")[0] in ("skeverywhere", "pandas", "matplotlib"):
                del sys.modules[name]
        assert importlib.import_module("skeverywhere").inspection.row_report is not row_report
        assert not sys.modules.keys() & {"pandas", "matplotlib"}
