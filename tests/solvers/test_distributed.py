"""Fits on two ranks under torchrun, and a search on a Dask cluster. Both stay on loopback."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import joblib
import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV

from skeverywhere import InfeasibleToleranceError, Monotonic, Shift
from skeverywhere._core.group import ProcessGroup
from skeverywhere.metrics import tail_scorer
from tests.distributed_worker import EXACT, SHARDS, TRAINED, X, y
from tests.kinds import regressor


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank's fitted models, or errors, by name."""
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs gloo")
    folder = tmp_path_factory.mktemp("torchrun")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [*torchrun, "-m", "tests.distributed_worker", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
    ) as launcher:
        try:
            assert launcher.wait(timeout=300) == 0
        finally:
            launcher.terminate()  # On this signal, torchrun ends its workers.
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def models(ranks, name):
    for results in ranks:
        if isinstance(results[name], Exception):
            raise results[name]
    return [results[name] for results in ranks]


def outputs(model, rows=X):
    return model.decision_function(rows) if is_classifier(model) else model.predict(rows)


@pytest.mark.parametrize("name", EXACT | TRAINED)
def test_all_ranks_get_one_model_and_their_own_multipliers(ranks, name):
    first, second = models(ranks, name)
    _, rows, targets, _ = (EXACT | TRAINED)[name]
    # Even for equal weights, BLAS does not promise equal last digits.
    assert_allclose(outputs(first, rows), outputs(second, rows), rtol=1e-12, atol=1e-12)
    assert first.certificate_ == second.certificate_
    if np.ndim(first.tolerance_):  # One for each class, which both ranks must agree on.
        pairs = (
            zip(targets[s], m.tolerance_, strict=True)
            for m, s in zip((first, second), SHARDS, strict=True)
        )
        assert len(set().union(*pairs)) == len(set(targets))
    else:
        assert first.tolerance_ == second.tolerance_
    for model, shard in zip((first, second), SHARDS, strict=True):
        assert model.dual_coef_.shape == targets[shard].shape
        measured = model.violation(rows[shard], targets[shard])  # With this CPU's rounding.
        assert_allclose(model.violation_, measured, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", EXACT)
def test_newton_matches_one_process(ranks, name):
    estimator, *data = EXACT[name]
    whole, shards = clone(estimator).fit(*data), models(ranks, name)
    assert shards[0].certificate_.status == "optimal"
    assert shards[0].certificate_.primal == pytest.approx(whole.certificate_.primal, rel=1e-9)
    assert shards[0].certificate_.max_violation == pytest.approx(whole.certificate_.max_violation)
    assert_allclose(outputs(shards[0]), outputs(whole), atol=1e-6)
    dual_coef = np.concatenate([model.dual_coef_ for model in shards])
    assert dual_coef.any()
    assert_allclose(dual_coef, whole.dual_coef_, rtol=1e-3, atol=1e-3)


def test_ranks_may_start_from_different_fits(ranks):
    exact = regressor(alpha=0.1, tol=1e-12).fit(X, y)
    for model in models(ranks, "warm"):
        assert model.certificate_.status == "optimal"
        assert_allclose(outputs(model), outputs(exact), atol=1e-6)


def test_lbfgs_matches_one_process(ranks):
    exact = regressor().fit(X, y).certificate_.primal
    assert models(ranks, "lbfgs")[0].certificate_.primal == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "message"), [("bad rows", "X contains NaN"), ("during the solve", "no room")]
)
def test_a_failure_on_one_rank_reaches_the_other(ranks, name, message):
    assert message in str(ranks[1][name])
    assert str(ranks[0][name]).startswith("The fit failed on rank 1.")
    assert message in str(ranks[0][name])


def test_a_rank_that_exits_does_not_leave_the_other_waiting(ranks):
    assert isinstance(ranks[0]["peer gone"], RuntimeError)
    assert "timed out" not in str(ranks[0]["peer gone"]).lower()


def test_a_callback_on_one_rank_stops_both(ranks):
    pytest.importorskip("sklearn.callback")
    for results in ranks:
        assert "A callback stopped it" in str(results["stopped"])


def test_refusals_reach_every_rank(ranks):
    for results in ranks:
        assert "different columns" in str(results["other columns"])
        assert "different modules" in str(results["other modules"])
        assert "register_buffer" in str(results["other constants"])
        assert "different values of alpha" in str(results["other alphas"])
        assert "<lambda>" in str(results["no pickle"])
        assert "out of step" in str(results["other solvers"])
        assert "No allowed solver" in str(results["trees"])


def test_infeasibility_is_proved_across_ranks(ranks):
    with pytest.raises(InfeasibleToleranceError) as caught:
        regressor("linear", 0.1, np.inf).fit(X, y)
    first, second = (results["infeasible"] for results in ranks)
    assert first.smallest_tolerance == second.smallest_tolerance
    assert first.smallest_tolerance == pytest.approx(caught.value.smallest_tolerance, rel=1e-6)
    assert_array_equal(np.r_[first.rows, second.rows + SHARDS[1].start], caught.value.rows)


@pytest.mark.parametrize(
    ("backends", "kind", "local_rank", "current", "index"),
    [
        ("cuda:nccl", "cuda", 1, 0, 1),
        ("cpu:gloo,cuda:nccl", "cpu", 5, 0, 1),
        ("xpu:xccl", "xpu", 1, 3, 3),
        ("cuda:nccl", "cuda", None, 0, 2),
    ],
)
def test_a_rank_takes_its_own_gpu(backends, kind, local_rank, current, index, monkeypatch):
    """A machine with four GPUs, after a bare `init_process_group()`."""
    gpus = MagicMock(current_device=lambda: current)
    monkeypatch.setattr(torch, "get_device_module", lambda: gpus)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": local_rank} if local_rank else {})
    answers = {"is_initialized": True, "get_world_size": 8, "get_rank": 6}
    for name, answer in (answers | {"get_backend_config": backends}).items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    monkeypatch.setattr(ProcessGroup, "_roll_call", lambda *arguments: None)
    group = ProcessGroup()
    assert group._device == torch.device(kind)  # With no index, it is the current one.
    with group.together():
        gpus.device.assert_called_once_with(index)
        gpus.device.return_value.__enter__.assert_called_once()


def test_a_grid_search_runs_unchanged_on_dask():
    distributed = pytest.importorskip("dask.distributed")
    model = regressor("linear", "auto", constraints={"up": Monotonic(Shift(1, 1))})
    grid = {"gamma": [0.0, 5.0], "constraints__up__gamma": [0.1, np.inf]}
    search = GridSearchCV(model, grid, scoring=tail_scorer(0.1), cv=2, error_score="raise")
    expected = clone(search).fit(X, y)
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    # Over TCP, tasks are serialised as they would be for another machine.
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **local,
        ) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        search.set_params(n_jobs=2).fit(X, y)
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) > 0
        assert client.scheduler.address.startswith("tcp://127.0.0.1:")
    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert search.best_params_ == expected.best_params_
