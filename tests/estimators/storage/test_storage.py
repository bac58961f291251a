"""Stored models: round trips, the released format, and what a pickle holds."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler

import skeverywhere
from skeverywhere import Adam, Kernel, Monotonic, PointwiseConstrainedRegressorCV, Shift
from skeverywhere._estimators import storage
from skeverywhere.metrics import violation_scorer
from skeverywhere.model_selection import best_tail_within
from tests.fixtures.make_format2 import FORMAT_2, report
from tests.fixtures.make_format3 import FORMAT_3, fitted_models
from tests.fixtures.make_release_0_2 import FILE
from tests.kinds import every_kind, regression, regressor

# scikit-learn warns about its own objects when its version differs.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

READER = """
import pathlib, pickle, sys, joblib
from tests.fixtures.make_format2 import report
folder = pathlib.Path(sys.argv[1])
copies = [
    pickle.loads((folder / "models.pickle").read_bytes()),
    joblib.load(folder / "models.joblib"),
    joblib.load(folder / "models.joblib", mmap_mode="r"),
]
reports = [{k: (report(*v), v[0].certificate_) for k, v in models.items()} for models in copies]
(folder / "reports.pickle").write_bytes(pickle.dumps(reports))
"""


@pytest.fixture(scope="module")
def models():
    return fitted_models()


def test_round_trips_into_a_new_process(models, tmp_path):
    (tmp_path / "models.pickle").write_bytes(pickle.dumps(models))
    joblib.dump(models, tmp_path / "models.joblib")
    command = [sys.executable, "-W", "error::UserWarning", "-c", READER, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=300)
    expected = {name: (report(*case), case[0].certificate_) for name, case in models.items()}
    assert pickle.loads((tmp_path / "reports.pickle").read_bytes()) == 3 * [expected]


def paths(value):
    """Return the modules and names of ours that unpickling looks up."""
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(value))).load()
    return {(module, name) for module, name in found if module.startswith("skeverywhere")}


def layout(value):
    """Return each kind in plain state, with the names of its fields."""
    if isinstance(value, tuple):
        return set().union(*map(layout, value))
    if not isinstance(value, dict):
        return set()
    if storage.KIND not in value:
        return layout(tuple(value.values()))
    # torch's own attributes vary with its version.
    names = value.keys() - vars(torch.nn.Module()).keys()
    return {(value[storage.KIND], *sorted(names))}.union(*map(layout, value.values()))


def test_the_stored_layout_is_that_of_format_3(models):
    """If this fails, raise FORMAT_VERSION, migrate format 3, and add fixtures of the new format."""
    stored = pickle.loads(FORMAT_3.read_bytes())
    for name, (model, _, _) in models.items():
        assert layout(model.__getstate__()["_result"]) == layout(
            stored[name][0].__getstate__()["_result"]
        )


def test_every_kind_of_state_has_a_fixture():
    stored = [model.__getstate__() for model, *_ in pickle.loads(FORMAT_3.read_bytes()).values()]
    kinds = {kind for state in stored for kind, *_ in layout(state["_result"])}
    assert kinds == storage.KINDS.keys() - {"predictor"}


@pytest.mark.parametrize("file", [FORMAT_2, FORMAT_3], ids=["format 2", "format 3"])
def test_stored_models_still_work(file):
    for name, (model, X, y, expected) in pickle.loads(file.read_bytes()).items():
        for key, values in report(model, X, y).items():
            assert_allclose(values, expected[key], rtol=1e-5, atol=1e-9, err_msg=f"{name}: {key}")
        assert repr(clone(model)) == repr(model)
        assert model.certificate_.status == model.fit(X, y).certificate_.status


def test_a_pickle_names_public_paths_and_one_private_module(models):
    X, y = regression()
    search = PointwiseConstrainedRegressorCV(scoring=violation_scorer(measure="size"), cv=2)
    others = search.fit(X, y), skeverywhere.audit(search, X, y), best_tail_within(5)
    released = [pickle.loads(each) for each in pickle.loads(FILE.read_bytes())["stored"].values()]
    for module, name in paths([*others, *models.values(), *released]):
        if module != storage.__name__:
            assert module.split(".")[1:] in (
                [],
                ["inspection"],
                ["metrics"],
                ["model_selection"],
                ["nn"],
            )
            assert name in sys.modules[module].__all__


@pytest.mark.parametrize("part", [Monotonic(Shift(0, 1)), Kernel(), Adam(), regressor()], ids=str)
def test_a_parameter_that_an_old_pickle_lacks_takes_its_default(part):
    old = copy.copy(part)
    delattr(old, list(inspect.signature(type(part)).parameters)[-1])
    assert repr(pickle.loads(pickle.dumps(old)).get_params()) == repr(part.get_params())


def test_a_newer_format_is_refused(models, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        future = pickle.dumps(models["linear"][0])
    # Refused before its state is read, which may name kinds that do not exist yet.
    future = future.replace(b"linear function", b"future function")
    with pytest.raises(ValueError, match=r"stored in format 4.*Upgrade skeverywhere"):
        pickle.loads(future)


def test_copies_predict_alike(models):
    for model, X, _ in models.values():
        for twin in (copy.copy(model), copy.deepcopy(model)):
            assert_array_equal(twin.predict(X), model.predict(X))


@every_kind
def test_a_fitted_model_holds_no_training_rows(kind):
    X, y = regression(100, 4)
    constraints = None if kind == "trees" else {"up": Monotonic(Shift(0, 1), 0.1)}
    model = regressor(kind, "auto", constraints=constraints, warm_start=True)
    if kind == "trees":  # A leaf of one row would hold that row's target.
        model.set_params(model__min_samples_leaf=5)
    for rows, preprocessor in [(X, None), (pd.DataFrame(X), StandardScaler())]:
        model.set_params(preprocessor=preprocessor).fit(rows, y, np.arange(100) % 3)
        payload = pickle.dumps(model)
        inputs = X if preprocessor is None else model.preprocessor_.transform(rows)
        seen = X[:, 1], y, inputs[:, 1]
        counts = [sum(value.tobytes() in payload for value in column) for column in seen]
        assert counts[1] == 0
        # Landmarks, knots, and the median that stands for a missing value.
        assert max(counts) == {"kernel": 12, "spline": 4, "boosting": 1}.get(kind, 0)


def test_a_model_opens_without_the_library_of_its_training_rows(monkeypatch):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"load": rng.random(60), "alloy": rng.choice(["a", "b"], 60)})
    model = skeverywhere.PointwiseConstrainedRegressor(
        model="spline", constraints={"cap": skeverywhere.Bounded(upper=0.9)}
    ).fit(X, np.sin(2.5 * X["load"]))
    stored, rows, expected = pickle.dumps(model), X.to_numpy(), model.predict(X)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "pandas")  # scikit-learn 1.6 takes a None there for pandas.
        patch.setattr(sys, "path", [])
        loaded = pickle.loads(stored)
        again = pickle.dumps(loaded)
        with pytest.warns(UserWarning, match="feature names"):
            assert_array_equal(loaded.predict(rows), expected)
    points = model.constraints_["cap"].points_
    assert len(points)
    assert_array_equal(loaded.constraints_["cap"].points_, points.to_numpy())
    assert pickle.loads(again).constraints_["cap"].points_.equals(points)
