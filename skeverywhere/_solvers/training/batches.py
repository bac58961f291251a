"""Batches of rows, and the way of their data to the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.rows import DenseRows, Index, Rows, blocks
from skeverywhere._models.records import move

HOST_BUDGET = 2**29  # Bytes of prepared inputs to keep where free memory is unknown: 512 MiB.


@dataclass(eq=False)
class Batch:
    """The positions of some rows."""

    index: Tensor  # On the device.
    positions: np.ndarray  # On the host.


Feed = Callable[[Batch], Any]  # Gives a batch of one view, as the model reads it.


def split(order: np.ndarray, n_batches: int, device: torch.device) -> list[Batch]:
    """Cut row positions into batches whose sizes differ by at most one."""
    on_host = np.split(order, np.arange(1, n_batches) * len(order) // n_batches)
    on_device = torch.from_numpy(order).to(device).split([len(part) for part in on_host])
    return list(map(Batch, on_device, on_host))


def input_budget(device: torch.device) -> int:
    """Return how many bytes of inputs may stay on the device throughout a fit."""
    memory = getattr(torch.get_device_module(device), "mem_get_info", None)
    return memory(device)[0] // 4 if memory else HOST_BUDGET


def feed(
    rows: Rows,
    prepare: Callable[[Index], Any],
    device: torch.device,
    dtype: torch.dtype,
    budget: int,
) -> Feed:
    """Keep a view on the device if it is dense and fits; otherwise send it batch by batch.

    `prepare` returns the model's inputs for some of the rows, on the host.
    """
    if not isinstance(rows, DenseRows) or rows.data.size * dtype.itemsize > budget:
        return lambda batch: move(prepare(batch.positions), device, dtype)
    first = move(prepare(slice(1)), device, dtype)
    resident = first.new_empty((len(rows), *first.shape[1:]))
    for block in blocks(len(rows), first.numel()):
        resident[block] = move(prepare(block), device, dtype)
    return lambda batch: resident.index_select(0, batch.index)
