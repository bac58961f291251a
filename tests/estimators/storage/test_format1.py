"""What version 0.1.0 stored goes on working. These tests use public names only."""

import io
import json
import pickle
import warnings
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import estimator_html_repr

from skeverywhere import Invariance, Monotonic, PointwiseConstrainedRegressor
from tests.fixtures import make_format1, make_release_0_2, make_released_api
from tests.fixtures.make_format1 import report
from tests.fixtures.make_format1_objects import (
    FOLDER,
    TWO,
    X,
    Y,
    first_fits,
    fits,
    innermost,
    observe_fit,
    observe_result,
    outputs,
    stored,
    unfitted,
)
from tests.kinds import with_released_defaults

EXPECTED = json.loads((make_format1.FOLDER / "expected.json").read_text())
RECORDED = json.loads((FOLDER / "expected.json").read_text())
FITS, UNFITTED = fits(), unfitted()
for each in [*UNFITTED.values(), *(model for model, *_ in FITS.values())]:
    with_released_defaults(each)
DATA = first_fits() | {name: data for name, (_, *data) in FITS.items()}
RESULTS = [name for name in RECORDED if name not in DATA]
FRESH = UNFITTED | {name: model for name, (model, *_) in FITS.items()}
# scikit-learn warns about its own objects when its version differs.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

# Where each part goes among an estimator's parameters.
USES = {
    ("Invariance", "Monotonic", "RequiredCases", "CustomConstraint"): (
        lambda part: {"constraints": {"stored": part}}
    ),
    ("Shift",): lambda part: {"constraints": {"stored": Monotonic(part)}},
    ("Swap",): lambda part: {"constraints": {"stored": Invariance(part, 0.1)}},
    ("StayClose", "TotalVariation"): lambda part: {"objective": part},
    ("Kernel", "MLP", "Module"): lambda part: {"model": part},
    ("Adam", "LBFGS"): lambda part: {"solver": part},
    ("Reweight",): lambda part: {"solver": part, "model": UNFITTED["StayClose"].reference},
    ("Relative",): lambda part: {"tolerance": part},
    ("Huber",): lambda part: {"loss": part},
}


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    if request.param == "as stored":
        return stored
    return lambda name: pickle.loads(pickle.dumps(stored(name)))


def assert_holds(found, recorded, where):
    """Compare nested values. A dict may have gained keys."""
    if isinstance(recorded, dict):
        assert recorded.keys() <= found.keys(), where
        for key in recorded:
            assert_holds(found[key], recorded[key], f"{where}, {key}")
    elif isinstance(recorded, list):
        for pair in zip(found, recorded, strict=True):
            assert_holds(*pair, where)
    elif isinstance(recorded, float):
        precision = 1e-5 if where.startswith("module,") else 1e-7  # That module is in float32.
        assert found == pytest.approx(recorded, rel=precision, abs=precision, nan_ok=True), where
    else:
        assert found == recorded, where


def quick_fit(model, *data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(*data)


@pytest.mark.parametrize("name", EXPECTED)
def test_models_of_format_1_still_work(name):
    model, expected = stored(name), EXPECTED[name]
    X, y = np.array(expected["X"]), np.array(expected["y"])
    found = report(model, X, y)
    assert found.keys() == expected["report"].keys()
    precision = 1e-5 if name == "module" else 1e-10  # That module is in float32.
    for key, values in expected["report"].items():
        assert_allclose(found[key], values, rtol=precision, atol=precision, err_msg=key)
    assert f"status: {expected['status']}" in str(model.certificate_)
    assert repr(clone(model)) == repr(model)
    assert model.fit(X, y).certificate_.status == expected["status"]


@pytest.mark.parametrize("name", DATA)
def test_fits_give_what_they_gave(name, load):
    model = load(name)
    # This fit has unequal weights, so the bound that was recorded for it was not justified.
    recorded = {k: v for k, v in RECORDED[name].items() if (name, k) != ("classifier_cv", "bound")}
    assert_holds(observe_fit(model, *DATA[name][:2]), recorded, name)
    certificate = innermost(model).certificate_
    assert certificate.status in repr(certificate)
    assert certificate.status in certificate._repr_html_()


@pytest.mark.parametrize("name", [*DATA, *UNFITTED])
def test_estimators_and_their_parts_print_and_clone(name):
    model = stored(name)
    assert repr(clone(model)) == repr(model)
    assert type(model).__name__ in estimator_html_repr(model)


@pytest.mark.parametrize("name", FRESH)
def test_parameters_are_kept_and_newer_ones_take_their_defaults(name, load):
    stored, fresh = (
        {key: getattr(value, "keywords", value) for key, value in each.get_params().items()}
        for each in (load(name), FRESH[name])
    )
    assert repr(stored) == repr(fresh)


# One of the stored fits has four kernel components, which its invariance does flatten.
@pytest.mark.filterwarnings("ignore:The hard constraints have flattened")
@pytest.mark.parametrize("name", FITS)
def test_fits_refit(name):
    model, recorded = quick_fit(stored(name), *DATA[name]), RECORDED[name]
    status = innermost(model).certificate_.status
    assert status == recorded["certificate_"]["status"]
    if status == "optimal":
        assert_allclose(outputs(model, DATA[name][0]), recorded["outputs"], atol=1e-3)


def test_a_warm_start_resumes_from_the_stored_fit(load):
    model = load("warm_start")
    assert model.fit(X, Y).n_iter_ == 1 < clone(model).fit(X, Y).n_iter_
    network = load("warm_start_network")
    assert network.fit(X, Y).certificate_.primal < clone(network).fit(X, Y).certificate_.primal


@pytest.mark.parametrize("name", UNFITTED)
def test_unfitted_objects_fit_as_new_ones_do(name):
    def predictions(value):
        for names, use in USES.items():
            if name in names:
                host = PointwiseConstrainedRegressor(0.5, max_iter=3, random_state=0)
                value = host.set_params(**use(value))
        rows = X[:, :1] if name == "TotalVariation" else X
        return outputs(quick_fit(value, rows, TWO if is_classifier(value) else Y), rows)

    assert_allclose(predictions(stored(name)), predictions(clone(UNFITTED[name])), 1e-9, 1e-9)


@pytest.mark.parametrize("name", RESULTS)
def test_results_give_what_they_gave(name, load):
    value = load(name)
    assert repr(value) and str(value)
    assert_holds(observe_result(name, value), RECORDED[name], name)


@pytest.mark.parametrize("name", [name for name in RESULTS if name.endswith("Display")])
def test_displays_plot(name):
    display, ax = stored(name), Figure().subplots()
    if name == "MultiplierDisplay":
        display.table = pd.DataFrame(display.table)
    assert display.plot(ax).ax_.has_data()


def test_every_released_class_is_stored():
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(name)
            return super().find_class(module, name)

    for name in [*RECORDED, *UNFITTED]:
        folder = make_format1.FOLDER if name in EXPECTED else FOLDER
        Recorder(io.BytesIO((folder / f"{name}.pickle").read_bytes())).load()
    for payload in pickle.loads(make_release_0_2.FILE.read_bytes())["stored"].values():
        Recorder(io.BytesIO(payload)).load()
    paths = json.loads(make_released_api.FILE.read_text())["objects"].keys()
    concrete = [resolve_name(path) for path in paths - set(make_released_api.BASES)]
    assert {value.__name__ for value in concrete if isinstance(value, type)} <= found
