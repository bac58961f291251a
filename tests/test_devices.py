"""Every torch solver on a pretend accelerator, and on a real one where there is one."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skeverywhere import MLP, Invariance, Module, PointwiseConstrainedRegressor
from skeverywhere.solvers.training import trainable
from tests.device_cases import CASES, X, outputs, y

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
needs_accelerator = pytest.mark.skipif(ACCELERATOR is None, reason="needs a GPU")


@pytest.fixture(scope="module")
def pretend():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device from Python")
    command = [sys.executable, "-m", "tests.pretend_device"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


# One test, so that parallel workers do not each start the process.
def test_pretend_device(pretend):
    assert "mixes the CPU and the pretend device" in pretend["planted fault"]["error"]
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


@needs_accelerator
@pytest.mark.parametrize("name", CASES)
def test_accelerator_matches_cpu(name):
    if ACCELERATOR.type == "mps" and not name.startswith("adam"):
        pytest.skip("MPS has no float64")
    model, X, y = CASES[name]()
    expected = outputs(model.set_params(device="cpu").fit(X, y), X)
    model.set_params(device="auto").fit(X, y)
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
        None, model=MLP(dropout=0.5), constraints=same, max_iter=5, random_state=0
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


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=needs_accelerator)])
def test_finish_on_a_recurrent_network(device):
    model = PointwiseConstrainedRegressor(
        1.0, np.inf, model=Module(Recurrent), max_iter=2, device=device, random_state=0
    ).fit(X, y)
    assert len(model.history_["loss"]) > model.n_iter_
    assert np.abs(model.predict(X) - y).max() <= 1.0
