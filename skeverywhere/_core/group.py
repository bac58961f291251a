"""Reductions over the processes that share the rows of one fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Group:
    """One process that holds every row, so that each reduction returns its argument."""

    size = 1
    rank = 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def total(self, value: float) -> float:
        return value

    def largest(self, value: float) -> float:
        return value

    def gather(self, item: T) -> list[T]:
        """Return every rank's item, in rank order."""
        return [item]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that either succeeds on every rank or raises on every rank."""
        yield


class PeerFailure(RuntimeError):
    """Another rank left the fit."""


class ProcessGroup(Group):
    """The default `torch.distributed` group, with a shard of the rows on each rank.

    A roll call precedes each reduction. A rank that fails answers the next one with its error,
    whichever reduction the others had reached, so that none waits for it.
    """

    def __init__(self) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "distributed=True needs a process group. Start the script with torchrun and call "
                "torch.distributed.init_process_group() before fit."
            )
        self.size, self.rank = dist.get_world_size(), dist.get_rank()
        self._device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self._roll_call()
        with torch.inference_mode(False):  # The backend writes the result from its own thread.
            total = tensor.to(self._device, copy=True).contiguous()
            dist.all_reduce(total)
        return total.to(tensor.device)

    def total(self, value: float) -> float:
        return self.sum(torch.tensor(value, dtype=torch.float64)).item()

    def largest(self, value: float) -> float:
        slots = torch.zeros(self.size, dtype=torch.float64)
        slots[self.rank] = value
        return self.sum(slots).max().item()

    def gather(self, item: T) -> list[T]:
        self._roll_call()
        return self._exchange(item)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except PeerFailure:
            raise
        except Exception as error:
            self._roll_call(error)
            raise
        self._roll_call()

    def _exchange(self, item: Any) -> list[Any]:
        items = [None] * self.size
        with torch.inference_mode(False):
            dist.all_gather_object(items, item)
        return items

    def _roll_call(self, error: Exception | None = None) -> None:
        with torch.inference_mode(False):
            n_failed = torch.tensor([int(error is not None)], device=self._device)
            dist.all_reduce(n_failed)
        if not n_failed.item():
            return
        messages = self._exchange(error and f"{type(error).__name__}: {error}")
        if error is None:
            rank = next(rank for rank, message in enumerate(messages) if message)
            raise PeerFailure(f"The fit failed on rank {rank}. {messages[rank]}")
