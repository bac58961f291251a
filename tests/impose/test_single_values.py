"""Boxes in which a column has one value, for every model and requirement."""

import numpy as np
import pandas as pd
import pytest

import skeverywhere as sk

RNG = np.random.default_rng(0)
X = pd.DataFrame({"x": RNG.random(80), "s": RNG.integers(3, size=80)})
MODELS = {
    "linear": "linear",
    "spline": sk.Spline(4, interactions=1),
    "polynomial": sk.Polynomial(2),
    "kernel": sk.Kernel(n_components=8),
    "boosting": "boosting",
    "mlp": sk.MLP(4),
}
BOXES = [
    {"x": (0, 1), "s": {1}},
    {"x": (0, 1), "s": (1, 1)},
    {"x": (0.5, 0.5), "s": {1}},
    {"x": {0.5}, "s": {0, 1}},
]


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def model(request):
    steps = {"max_iter": 3} if request.param in ("boosting", MODELS["mlp"]) else {}
    model = sk.PointwiseConstrainedRegressor(None, model=request.param, random_state=0, **steps)
    return model.fit(X, X.x + X.s)


@pytest.mark.parametrize("box", BOXES, ids=str)
def test_bounds_are_decided(model, box):
    box = sk.Box(box)
    values = model.predict(box.sample(200, random_state=0))
    loose, tight = sk.Bounded(values.min() - 50, values.max() + 50), sk.Bounded(values.max() + 1)
    assert sk.verify(model, loose, box, max_evaluations=200).status == "proved"
    assert sk.verify(model, tight, box, max_evaluations=200).status == "refuted"
    near = sk.Approximates(model.predict, 1e-3)
    expected = "proved" if model.model in ("linear", "boosting") else "searched"
    assert sk.verify(model, near, box, max_evaluations=200).status == expected


@pytest.mark.parametrize("box", BOXES[:3], ids=str)
def test_nothing_can_fail_along_a_column_of_one_value(model, box):
    for requirement in sk.Increasing("s"), sk.Decreasing("s"), sk.Convex("s"), sk.Slope("s", 1, 2):
        assert sk.verify(model, requirement, sk.Box(box), max_evaluations=200).status == "proved"


@pytest.mark.parametrize("box", BOXES[:2], ids=str)
def test_the_other_column_is_still_judged(model, box):
    steep = sk.verify(model, sk.Slope("x", lower=1e3), sk.Box(box), max_evaluations=200)
    assert steep.status == "refuted"
    for requirement in sk.Increasing("x"), sk.Concave("x"):
        verdict = sk.verify(model, requirement, sk.Box(box), max_evaluations=200)
        assert verdict.rows is None or (verdict.rows["s"] == 1).all()
