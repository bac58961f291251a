"""What a long proof shows, and how it ends early."""

import io

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingRegressor

from skeverywhere import Bounded, Box, PointwiseConstrainedRegressor, Polynomial, verify
from skeverywhere._verify import progress

rng = np.random.default_rng(0)
X, y = rng.random((100, 3)), rng.normal(size=100)
TREES, BOX = GradientBoostingRegressor(n_estimators=30).fit(X, y), Box.from_rows(X)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("kind", [Terminal, io.StringIO])
def test_only_a_terminal_shows_progress(monkeypatch, kind):
    monkeypatch.setattr(progress, "PATIENCE", 1e-9)
    monkeypatch.setattr("sys.stderr", stream := kind())
    assert verify(TREES, Bounded(upper=99), BOX).status == "proved"
    assert ("proving" in stream.getvalue()) == (kind is Terminal)


def test_an_interruption_reaches_the_caller(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "PATIENCE", 1e-9)
    monkeypatch.setattr(progress, "_bar", interrupt)
    with pytest.raises(KeyboardInterrupt):
        verify(TREES, Bounded(upper=99), BOX)


@pytest.mark.parametrize("model", ["linear", "spline", Polynomial(3)])
def test_the_truth_lies_between_worst_and_bound(model):
    model = PointwiseConstrainedRegressor(None, model=model).fit(X[:, :1], np.sin(4 * X[:, 0]))
    box, values = Box({0: (0.1, 0.9)}), model.predict(np.linspace(0.1, 0.9, 2001)[:, None])
    for time_limit in 0, 60:
        for lower in values.min() - 0.1, values.min() + 0.1:
            verdict = verify(model, Bounded(lower), box, time_limit=time_limit, max_evaluations=200)
            assert verdict.bound <= values.min() <= verdict.worst + 1e-6
            assert (verdict.status == "proved") == (verdict.bound >= lower)
