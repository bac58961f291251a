"""Stored models: round trips, the released format, and what a pickle holds."""

import copy
import io
import json
import pickle
import subprocess
import sys
import types
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.preprocessing import StandardScaler

from skeverywhere import Monotonic, Shift
from skeverywhere._estimators import storage
from tests.fixtures.make_format1 import FOLDER, fitted_models, report
from tests.kinds import every_kind, regression, regressor

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
# scikit-learn warns about its own objects when its version differs.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

READER = """
import pathlib, pickle, sys, joblib
from tests.fixtures.make_format1 import report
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
    X, y = regression()
    return fitted_models() | {"trees": (regressor("trees").fit(X, y), X, y)}


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_round_trips_into_a_new_process(models, tmp_path):
    (tmp_path / "models.pickle").write_bytes(pickle.dumps(models))
    joblib.dump(models, tmp_path / "models.joblib")
    command = [sys.executable, "-W", "error::UserWarning", "-c", READER, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=300)
    expected = {name: (report(*case), case[0].certificate_) for name, case in models.items()}
    assert pickle.loads((tmp_path / "reports.pickle").read_bytes()) == 3 * [expected]


def contents(model):
    """Return every object in a model's pickle."""
    found = []

    class Recorder(pickle.Pickler):
        def reducer_override(self, value):
            found.append(value)
            return NotImplemented

    Recorder(io.BytesIO(), protocol=5).dump(model)
    return found


def layout(model):
    """Return our classes in a model's pickle, with the names of their attributes."""
    return {
        (type(value).__module__, type(value).__name__, *sorted(names))
        for value in contents(model)
        if type(value).__module__.startswith("skeverywhere")
        for names in [getattr(value, "_fields", None) or vars(value)]
        if not hasattr(value, "state_dict")  # torch's own attributes vary with its version.
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_the_stored_layout_is_still_format_1(models, name):
    """If this fails, raise FORMAT_VERSION, migrate format 1, and add fixtures of the new format."""
    assert layout(models[name][0]) == layout(stored(name))


def test_fitted_state_is_plain_data(models):
    """It names no part of a solver and no function, so that both are free to change."""
    for model, _, _ in models.values():
        state = {k: v for k, v in vars(model).items() if k not in model.get_params(deep=False)}
        for value in contents(state):
            assert not isinstance(value, types.MethodType)
            owner = value if isinstance(value, type | types.FunctionType) else type(value)
            if owner.__module__.startswith("skeverywhere"):
                assert isinstance(owner, type)
                assert "solvers" not in owner.__module__
                assert owner.__name__ not in ("Problem", "Term", "Solution", "Sample", "Training")


def test_a_newer_format_is_refused(models, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        future = pickle.dumps(models["linear"][0])
    # Refused before its state is read, which may name classes that do not exist yet.
    future = future.replace(b"LinearFunction", b"FutureFunction")
    with pytest.raises(ValueError, match=r"stored in format 2.*Upgrade skeverywhere"):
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
        assert max(counts) == (model.model.n_components if kind == "kernel" else 0)
