"""Features and their scales, where an objective or a constraint has rows of its own."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer

from skeverywhere import (
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    StayClose,
)

X = 100 * np.random.default_rng(0).standard_normal((120, 3))
y = X @ [0.01, -0.02, 0.005]


@pytest.mark.parametrize(
    "parameters",
    [{"model": "kernel"}, {"preprocessor": SplineTransformer()}, {"model": "mlp", "max_iter": 100}],
    ids=["kernel", "splines", "mlp"],
)
def test_with_nothing_to_correct_the_model_follows_its_reference(parameters):
    old = Ridge().fit(X, y)
    model = PointwiseConstrainedRegressor(0.5, objective=StayClose(old, X), random_state=0)
    model.set_params(**parameters).fit(X[:1], y[:1])
    assert np.std(model.predict(0.8 * X) - old.predict(0.8 * X)) < 0.1 * y.std()


def test_categories_come_from_the_reference_rows_too():
    frame = pd.DataFrame({"x": X[:, 0] / 100, "kind": np.where(X[:, 1] > 0, "a", "b")})
    labels = np.where(y > 0, "yes", "no")
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    old = make_pipeline(encoder, LogisticRegression()).fit(frame, labels)
    model = PointwiseConstrainedClassifier(
        None, objective=StayClose(old, frame), preprocessor=encoder, alpha=1e-8
    )
    model.fit(frame[:1], labels[:1], sample_weight=[2.0])
    np.testing.assert_allclose(model.predict_proba(frame), old.predict_proba(frame), atol=1e-4)
