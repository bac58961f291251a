"""Our own boosted trees, whose leaves are moved after they are grown."""

import pickle

import numpy as np
import pytest

from skeverywhere import (
    Boosting,
    Bounded,
    Increasing,
    Indifferent,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Quantile,
)
from tests.libraries import COUNTS, GAPS, TARGET, TEXT, THREE

TREES = Boosting(10, 0.4, 8)
WANTED = {"up": Increasing("income"), "sex": Indifferent("sex", 0.1)}


def effect(predict, X):
    return predict(X.assign(sex=1)) - predict(X.assign(sex=0))


def is_proved(model):
    return all(verdict.status == "proved" for verdict in model.certificate_.verdicts.values())


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", Quantile(0.9), "poisson"])
def test_it_is_monotone_and_indifferent_under_every_loss(loss):
    wanted = WANTED | {"range": Bounded(upper=5)}
    model = PointwiseConstrainedRegressor(None, model=TREES, loss=loss, constraints=wanted)
    model = pickle.loads(pickle.dumps(model.fit(TEXT, COUNTS)))
    assert is_proved(model)
    f = (lambda X: np.log(model.predict(X))) if loss == "poisson" else model.predict
    assert 0.03 < abs(effect(f, TEXT)).max() <= 0.1
    assert (f(TEXT.assign(income=TEXT["income"] + 0.3)) >= f(TEXT)).all()


def test_three_classes():
    wanted = {"sex": Indifferent("sex", 0.2)}
    model = PointwiseConstrainedClassifier(None, model=TREES, constraints=wanted).fit(TEXT, THREE)
    assert is_proved(model)
    assert np.ptp(effect(model.decision_function, TEXT), axis=1).max() <= 0.2


def test_a_hard_bound_on_the_rows_is_kept():
    y = TARGET + 0.5 * GAPS["sex"]
    model = PointwiseConstrainedRegressor(1.2, np.inf, model=Boosting(20, 0.4, 16))
    model.set_params(constraints={"sex": WANTED["sex"]}).fit(GAPS, y)
    assert is_proved(model) and model.certificate_.feasible
    assert 1.15 < abs(model.predict(GAPS) - y).max() <= 1.2
