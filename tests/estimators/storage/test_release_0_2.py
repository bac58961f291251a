"""What version 0.2.0 stored goes on working. These tests use public names only."""

import pickle

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import skeverywhere as sk
from tests.fixtures.make_release_0_2 import FILE, Y, cases, report
from tests.kinds import with_released_defaults

RELEASE, CASES = pickle.loads(FILE.read_bytes()), cases()
# scikit-learn warns about its own objects when its version differs.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture(params=[1, 2], ids=["as stored", "stored again"])
def load(request):
    def loaded(name):
        value = pickle.loads(RELEASE["stored"][name])
        return value if request.param == 1 else pickle.loads(pickle.dumps(value))

    return loaded


@pytest.mark.parametrize("name", CASES)
def test_a_stored_model_predicts_as_it_did(name, load):
    model, precision = load(name), 1e-5 if name == "float32" else 1e-9
    for key, values in report(model, *CASES[name][1:]).items():
        assert_allclose(values, RELEASE["reports"][name][key], precision, precision, err_msg=key)
    assert repr(clone(model)) == repr(model)
    assert model.certificate_.status in model.certificate_._repr_html_()


# The others are the faults that have no way back, train from a random start, or keep a margin that
# follows a search.
UPGRADED = [
    *("linear", "two_classes", "three_classes", "cv", "poisson", "gamma", "quantile", "absolute"),
    *("kernel", "spline", "polynomial", "linear_shapes", "spline_bends"),
]


@pytest.mark.parametrize("name", UPGRADED)
def test_the_upgrade_step_gives_the_fit_of_the_release(name):
    model, X, y = cases()[name]
    with_released_defaults(model).set_params(tolerance="quantile")
    if name == "kernel":
        model.set_params(model__length_scale=np.sqrt(X.var(axis=0).sum() / 2))
    found = report(model.fit(X, y), X, y)["inside"]
    assert_allclose(found, RELEASE["reports"][name]["inside"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", sorted(RELEASE["texts"].keys() - {"state", "RequirementDisplay"}))
def test_other_objects_say_what_they_said(name, load):
    assert repr(load(name)) == RELEASE["texts"][name]


def test_a_stored_approximation_keeps_its_error(load):
    x = np.linspace(0, 1, 101)
    assert_allclose(load("approximation").predict(x[:, None]), np.exp(x), atol=1e-3)


def test_a_stored_display_plots(load):
    assert load("RequirementDisplay").plot(Figure().subplots()).ax_.has_data()


def test_a_stored_constraint_and_its_state_go_on_alike(load):
    stored = load("PointwiseConstraint")
    fresh = sk.nn.PointwiseConstraint(60, 0.5, 2.0, dtype=torch.float64)
    fresh.load_state_dict(load("state"))
    assert stored.dual_coef.any()
    for constraint in (stored, fresh):
        constraint(torch.tensor(Y), np.arange(60))
    assert_array_equal(stored.dual_coef, fresh.dual_coef)
