"""One rank of test_nn_distributed.py: ``python -m tests.nn_distributed_worker RANK FOLDER``."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from skeverywhere.nn import PointwiseConstraint

N_SAMPLES = 23


class Line(torch.nn.Module):
    def __init__(self, constraint=None):
        super().__init__()
        self.coef = torch.nn.Parameter(torch.zeros(2))
        self.constraint = constraint

    def forward(self, X, y, index):
        losses = (X @ self.coef - y) ** 2
        return losses, None if self.constraint is None else self.constraint(losses, index)


def make_constraint():
    return PointwiseConstraint(N_SAMPLES, torch.linspace(0.2, 1.5, N_SAMPLES), warmup=15)


def steps():
    """Yield each step's batches for both ranks: uneven, reshuffled, and with a shared row."""
    generator = torch.Generator().manual_seed(0)
    X, y = (
        torch.randn(N_SAMPLES, 2, generator=generator),
        torch.randn(N_SAMPLES, generator=generator),
    )
    for _ in range(6):
        order = torch.randperm(N_SAMPLES, generator=generator)
        for pair in (order[:7], order[7:10]), (order[10:14], order[13:]):
            # Noise gives the shared row a different loss on each rank, as dropout would.
            yield [(X[i], y[i] + 0.1 * torch.randn(len(i), generator=generator), i) for i in pair]


def fully_sharded(line, ignore=True):
    return fsdp.FullyShardedDataParallel(
        line,
        device_id=torch.device("cpu"),
        mixed_precision=fsdp.MixedPrecision(buffer_dtype=torch.bfloat16),
        ignored_states=[line.constraint] if ignore else None,
    )


def fully_shard(line):
    return fsdp.fully_shard(line, mesh=init_device_mesh("cpu", (2,)))


def train(rank, inside=True, wrap=DistributedDataParallel):
    constraint = make_constraint()
    model = wrap(Line(constraint if inside else None))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for batches in steps():
        X, y, index = batches[rank]
        losses, term = model(X, y, index)
        optimizer.zero_grad()
        (losses.mean() + (term if inside else constraint(losses, index))).backward()
        optimizer.step()
    return {"losses": model.eval()(*batches[0])[0].detach(), **constraint.state_dict()}


def main(rank, folder):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    results = {"inside": train(rank), "outside": train(rank, inside=False)}
    results["FSDP"] = train(rank, wrap=fully_sharded)
    results["fully_shard"] = train(rank, wrap=fully_shard)
    try:
        train(rank, wrap=lambda line: fully_sharded(line, ignore=False))
    except ValueError as error:
        results["cast"] = str(error)

    constraint = PointwiseConstraint(2, 1.0, step_size=1.0)
    constraint(torch.full((rank,), 3.0), [1] * rank)
    if rank == 0:  # Evaluation on one rank must not wait for the other.
        constraint(torch.ones(1), [0], update=False)
    results["empty batch"] = constraint.dual_coef

    alone, _ = dist.new_subgroups(group_size=1)
    constraint = PointwiseConstraint(2, 1.0, step_size=1.0, process_group=alone)
    constraint(torch.tensor([3.0]), [rank])
    results["own group"] = constraint.dual_coef

    constraint = make_constraint()
    if rank == 0:
        constraint.load_state_dict({key: results["inside"][key] for key in constraint.state_dict()})
    try:
        constraint(torch.ones(1), [0])
    except RuntimeError as error:
        results["resumed on one rank"] = str(error)

    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # In torch 2.7, destroy_process_group may deadlock.


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
