"""Models with requirements, stored without pickle."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from skeverywhere import (
    Approximates,
    Bounded,
    Increasing,
    Kernel,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Polynomial,
)

skops_io = pytest.importorskip("skops.io")


def through_skops(model):
    stored = skops_io.dumps(model)
    return skops_io.loads(stored, trusted=skops_io.get_untrusted_types(data=stored))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "model", ["linear", "spline", Polynomial(2), Kernel(n_components=8)], ids=str
)
def test_a_model_with_requirements_round_trips_through_skops(model, frame):
    x, z = np.random.default_rng(0).random((2, 60))
    X = frame({"x": x, "z": np.where(z < 0.5, "a", "b") if model == "spline" else z})
    constraints = {
        "cap": Bounded(upper=0.8),
        "near": Approximates(first_column, 0.5),
        "up": Increasing("x"),
    }
    fitted = PointwiseConstrainedRegressor(None, model=model, constraints=constraints).fit(X, x)
    loaded = through_skops(fitted)
    assert_array_equal(loaded.predict(X), fitted.predict(X))
    assert loaded.certificate_ == fitted.certificate_
    assert len(fitted.constraints_["cap"].points_)
    for name in constraints:
        assert loaded.constraints_[name].points_.equals(fitted.constraints_[name].points_)
    assert loaded.certificate_.verdicts["near"].rows.equals(
        fitted.certificate_.verdicts["near"].rows
    )


def first_column(X):
    return X["x"]


@pytest.mark.parametrize("kind", [PointwiseConstrainedClassifier, PointwiseConstrainedRegressor])
def test_a_link_and_a_table_with_gaps_round_trip(kind):
    x, z = np.random.default_rng(0).random((2, 90))
    X = pd.DataFrame({"x": x, "gap": np.where(z < 0.2, np.nan, z), "c": pd.Categorical(z > 0.6)})
    loss = {"loss": "poisson"} if kind is PointwiseConstrainedRegressor else {}
    constraints = {"cap": Bounded(upper=0.7), "up": Increasing("x")}
    fitted = kind(model="spline", constraints=constraints, **loss).fit(X, 1 * (x > z))
    loaded = through_skops(fitted)
    assert_array_equal(loaded.predict(X), fitted.predict(X))
    assert loaded.certificate_ == fitted.certificate_
    assert loaded.constraints_["cap"].points_.equals(fitted.constraints_["cap"].points_)
