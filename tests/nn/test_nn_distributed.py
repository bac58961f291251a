import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.nn_distributed_worker import Line, make_constraint, steps

pytestmark = pytest.mark.skipif(
    not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo"
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The results of two gloo processes on loopback."""
    folder = tmp_path_factory.mktemp("gloo")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.nn_distributed_worker", str(rank), str(folder)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.fixture(scope="module")
def one_process():
    """One dual step on both batches together, and the mean of their two gradients."""
    model, constraint = Line(), make_constraint()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for batches in steps():
        losses = [model(*batch)[0] for batch in batches]
        indices = [index for _, _, index in batches]
        constraint(torch.cat(losses), torch.cat(indices))
        optimizer.zero_grad()
        for part, index in zip(losses, indices, strict=True):
            ((part.mean() + constraint(part, index, update=False)) / 2).backward()
        optimizer.step()
    assert constraint.dual_coef.unique().numel() > 3
    return {"losses": model(*batches[0])[0].detach(), **constraint.state_dict()}


@pytest.mark.parametrize("place", ["inside", "outside", "FSDP", "fully_shard"])
def test_two_ranks_match_one_process(ranks, one_process, place):
    if place == "fully_shard" and torch.__version__ < "2.13":
        pytest.skip("on gloo, torch 2.7 sums the gradients that 2.13 averages")
    assert_close(ranks[0][place], ranks[1][place], rtol=0, atol=0)
    assert_close(ranks[0][place], one_process)


def test_a_cast_of_the_buffers_is_refused(ranks):
    for rank in ranks:
        assert "ignored_states=[constraint]" in rank["cast"]


def test_a_rank_may_have_an_empty_batch(ranks):
    assert [rank["empty batch"].tolist() for rank in ranks] == [[0, 2], [0, 2]]


def test_ranks_outside_the_group_are_ignored(ranks):
    assert [rank["own group"].tolist() for rank in ranks] == [[2, 0], [0, 2]]


def test_resuming_on_one_rank_is_an_error_on_both(ranks):
    for rank in ranks:
        assert "checkpoint on every rank" in rank["resumed on one rank"]
