"""Batches of rows, and the way of their data to the device."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.rows import DenseRows, Index, Rows, blocks
from skeverywhere.models.records import move

HOST_BUDGET = 2**29  # Bytes of prepared inputs to keep where free memory is unknown: 512 MiB.


class Batch:
    """The positions of some rows, on the device, and on demand on the host."""

    def __init__(self, index: Tensor, order: np.ndarray, start: int) -> None:
        self.index = index
        self.size = index.shape[0]
        self._order, self._start = order, start

    @cached_property
    def positions(self) -> np.ndarray:
        return self._order[self._start : self._start + self.size]


Feed = Callable[[Batch], Any]  # Gives a batch of one view, as the model reads it.


def split(order: np.ndarray, n_batches: int, device: torch.device) -> list[Batch]:
    """Cut row positions into batches whose sizes differ by at most one."""
    bounds = (np.arange(n_batches + 1) * len(order) // n_batches).tolist()
    parts = torch.from_numpy(order).to(device).split([b - a for a, b in pairwise(bounds)])
    return [Batch(part, order, start) for part, start in zip(parts, bounds, strict=False)]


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
