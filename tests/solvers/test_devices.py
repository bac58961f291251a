"""Every torch solver on a pretend accelerator, and on a real one where there is one."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from skeverywhere import MLP, Box, Invariance, Module, PointwiseConstrainedRegressor, approximate
from skeverywhere._solvers import devices
from skeverywhere._solvers.training import trainable
from tests.device_cases import CASES, X, X_sparse, outputs, rng, y

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
needs_accelerator = pytest.mark.skipif(ACCELERATOR is None, reason="needs a GPU")


@pytest.fixture(scope="module")
def pretend():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device from Python")
    command = [sys.executable, "-m", "tests.pretend_device"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


# One test, so that parallel workers do not each start the process.
def test_pretend_device(pretend):
    assert "mixes the CPU and the pretend device" in pretend["planted fault"]["error"]
    assert "device='pretend' is not available here" in pretend["old card"]["error"]
    for name in [*CASES, "streamed"]:
        result = pretend[name]
        assert "error" not in result, f"{name}: {result['error']}"
        assert result["status"] == ("optimal" if name.startswith("newton") else "local"), name
        assert result["device"] == "pretend", name
        assert result["operations"] > 100, name
        assert result["difference"] < 1e-5, name
        assert result["waits"] > 0, name
        assert result["waits_in_epochs"] == 0, name
        assert not result["stores_device_tensors"], name


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("adam")])
def test_adam_without_float64(name, monkeypatch):
    model, X, y = CASES[name]()
    expected = outputs(model.set_params(device="cpu").fit(X, y), X)
    monkeypatch.setattr(trainable, "widest_dtype", lambda device: torch.float32)
    assert_allclose(outputs(model.fit(X, y), X), expected, atol=1e-2)
    assert model.dual_coef_.dtype == np.float64


def test_missing_device_is_named():
    with pytest.raises(ValueError, match="device='cuda:99' is not available"):
        PointwiseConstrainedRegressor(model="mlp", device="cuda:99").fit(X, y)


def test_approximate_takes_a_device():
    with pytest.raises(ValueError, match="device='cuda:99' is not available"):
        approximate(np.exp, Box({0: (0, 1)}), 0.1, device="cuda:99")


def test_auto_tries_a_broken_device_once(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    monkeypatch.setattr(devices, "LEAST_WORK", 0)
    devices._works.cache_clear()
    with pytest.warns(UserWarning, match="finds a meta device, but cannot compute") as caught:
        assert PointwiseConstrainedRegressor().fit(X, y).device_ == "cpu"
    assert len(caught) == 1
    assert PointwiseConstrainedRegressor().fit(X, y).device_ == "cpu"


@pytest.mark.parametrize("name", CASES)
def test_a_small_fit_does_not_touch_cuda(name, monkeypatch):
    def accelerator(check_available=False):
        assert not check_available
        return torch.device("cuda")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", accelerator)
    model, X, y = CASES[name]()
    assert model.fit(X, y).device_ == "cpu"


def test_a_wrapped_estimator_takes_any_rows_beside_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    model = PointwiseConstrainedRegressor(None, model=Ridge())
    assert model.fit(pl.DataFrame(X), y).device_ == "cpu"


@pytest.mark.parametrize(
    ("model", "n_rows"),
    [("linear", 400_000), ("kernel", 2000), ("mlp", 5000), (torch.nn.Linear(50, 10_000), 100)],
    ids=str,
)
def test_a_large_fit_asks_for_the_accelerator(model, n_rows, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(devices, "_works", lambda device: pytest.fail("CUDA was chosen"))
    rows = rng.random((n_rows, 50), dtype=np.float32)
    with pytest.raises(pytest.fail.Exception, match="CUDA was chosen"):
        PointwiseConstrainedRegressor(None, model=model).fit(rows, rows[:, 0])


def bags():
    return torch.nn.EmbeddingBag(2, 1)


@pytest.mark.parametrize(
    ("parameters", "rows", "targets", "reason"),
    [
        ({"solver": "newton"}, X, y, "solver needs float64"),
        ({"model": "mlp"}, X, y + 1e7, "offset or scale"),
        ({"model": "mlp"}, X, y * 1e20, "offset or scale"),
        ({}, X, y * 1e-20, "offset or scale"),
        ({"model": torch.nn.Linear(3, 1).double()}, X, y, "module holds float64"),
        ({"model": Module(lambda: torch.nn.Linear(3, 1).double())}, X, y, "module holds float64"),
        ({"model": Module(bags)}, 1 * (X > 0), y, "torch 2.10"),
        ({}, X_sparse, y, "torch 2.10"),
        ({"model": "mlp"}, X_sparse, y + 100, None),
        ({"model": Module(lambda: torch.nn.Linear(3, 1))}, X, y, None),
    ],
)
def test_what_mps_cannot_take_stays_on_the_cpu(parameters, rows, targets, reason, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    monkeypatch.setattr(devices, "LEAST_WORK", 0)
    monkeypatch.setattr(devices, "_failure", lambda device: None)
    monkeypatch.setattr(devices, "_works", lambda device: pytest.fail("MPS was chosen"))
    model = PointwiseConstrainedRegressor(None, **{"solver": "adam", "max_iter": 9} | parameters)
    before = torch.get_rng_state()
    if reason is None:
        with pytest.raises(pytest.fail.Exception, match="MPS was chosen"):
            model.fit(rows, targets)
    else:
        assert model.fit(rows, targets).device_ == "cpu"
        with pytest.raises(ValueError, match=f"device='mps' cannot be used: .*{reason}"):
            model.set_params(device="mps").fit(rows, targets)
    assert torch.equal(before, torch.get_rng_state())


@needs_accelerator
@pytest.mark.parametrize("name", CASES)
def test_accelerator_matches_cpu(name):
    if ACCELERATOR.type == "mps" and not name.startswith("adam"):
        pytest.skip("MPS has no float64")
    model, X, y = CASES[name]()
    expected = outputs(model.set_params(device="cpu").fit(X, y), X)
    model.set_params(device=ACCELERATOR).fit(X, y)
    assert model.device_.startswith(ACCELERATOR.type)
    assert_allclose(outputs(pickle.loads(pickle.dumps(model)), X), expected, atol=1e-2)
    if isinstance(model.model_, torch.nn.Module):
        assert all(tensor.is_cpu for tensor in model.model_.state_dict().values())


@needs_accelerator
def test_dropout_on_accelerator_is_seeded_and_shared():
    backend = torch.get_device_module(ACCELERATOR)
    before = backend.get_rng_state()
    same = {"same": Invariance(lambda X: X + 1e-6, 1e-3, gamma=1.0)}
    model = PointwiseConstrainedRegressor(
        None,
        model=MLP(dropout=0.5),
        constraints=same,
        max_iter=5,
        random_state=0,
        device=ACCELERATOR,
    )
    assert_allclose(model.fit(X, y).predict(X), model.fit(X, y).predict(X), atol=1e-5)
    assert not model.history_["n_violated"].any()
    assert torch.equal(before, backend.get_rng_state())


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.GRU(1, 8, num_layers=2, dropout=0.1, batch_first=True)
        self.head = torch.nn.Linear(8, 1)

    def forward(self, X):
        return self.head(self.layers(X[:, :, None])[0][:, -1])


@pytest.mark.parametrize("device", ["cpu", pytest.param(ACCELERATOR, marks=needs_accelerator)])
def test_finish_on_a_recurrent_network(device):
    model = PointwiseConstrainedRegressor(
        1.0, np.inf, model=Module(Recurrent), max_iter=2, device=device, random_state=0
    ).fit(X, y)
    assert len(model.history_["loss"]) > model.n_iter_
    assert np.abs(model.predict(X) - y).max() <= 1.0
