"""Reductions over the processes that share the rows of one fit."""

import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
# What a rank announces at a roll call, other than the bytes of a tensor.
GATHER, BROADCAST, END = -1, -2, -3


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

    def broadcast(self, item: T) -> T:
        """Return the first rank's item. A tensor must have the same shape on all ranks.

        Different CPUs round differently. So what each rank computes for itself passes through
        here, if it steers the fit or ends up in the model.
        """
        return item

    def synchronize(self, tensors: list[torch.Tensor]) -> None:
        """Overwrite tensors of any type with the first rank's."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that either succeeds on every rank or raises on every rank."""
        yield


class PeerFailure(RuntimeError):
    """Another rank left the fit."""


class ProcessGroup(Group):
    """The default `torch.distributed` group, with a shard of the rows on each rank.

    A roll call precedes each reduction. A rank that fails answers the next one with its error,
    whichever reduction the others had reached, so that none waits for it. Ranks that arrive for
    reductions of different sizes raise too, where the backend would abort or hang.
    """

    def __init__(self) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "distributed=True needs a process group. Start the script with torchrun and call "
                "torch.distributed.init_process_group() before fit."
            )
        self.size, self.rank = dist.get_world_size(), dist.get_rank()
        # Such as "cpu:gloo,cuda:nccl". The backend's name is "undefined" if torch chose it.
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
        self._device = torch.device("cpu" if "cpu" in kinds else kinds[0])

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self._roll_call(tensor.nbytes)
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
        pickled = pickle.dumps(item)  # It may fail, which the roll call must be able to report.
        self._roll_call(GATHER)
        with torch.inference_mode(False):
            return list(map(pickle.loads, self._exchange(pickled)))

    def broadcast(self, item: Any) -> Any:
        if torch.is_tensor(item):  # Pickled, it would arrive on the first rank's device.
            return self.sum(torch.zeros_like(item) if self.rank else item)
        items: list[Any] = [None if self.rank else pickle.dumps(item)]
        self._roll_call(BROADCAST)
        with torch.inference_mode(False):
            dist.broadcast_object_list(items, src=0)
            return pickle.loads(items[0])

    @torch.no_grad()
    def synchronize(self, tensors: list[torch.Tensor]) -> None:
        first = self.broadcast(None if self.rank else [t.detach().cpu() for t in tensors])
        if [t.shape for t in tensors] != [t.shape for t in first]:
            raise ValueError("The ranks have different modules. Give each the same architecture.")
        for tensor, values in zip(tensors, first, strict=True):
            tensor.copy_(values)

    @contextmanager
    def together(self) -> Iterator[None]:
        with _own_accelerator():
            try:
                yield
            except PeerFailure:
                raise
            except Exception as error:
                self._roll_call(END, error)
                raise
            self._roll_call(END)

    def _exchange(self, item: Any) -> list[Any]:
        items = [None] * self.size
        with torch.inference_mode(False):
            dist.all_gather_object(items, item)
        return items

    def _roll_call(self, purpose: int, error: Exception | None = None) -> None:
        with torch.inference_mode(False):
            answers = torch.tensor([error is not None, purpose, -purpose], device=self._device)
            dist.all_reduce(answers, dist.ReduceOp.MAX)
        has_failed, highest, minus_lowest = answers.tolist()
        if not has_failed:
            if highest != -minus_lowest:
                raise PeerFailure(
                    "The ranks are out of step. Give each the same parameters, the same earlier "
                    "fit for a warm start, and the same versions of skeverywhere and torch."
                )
            return
        messages = self._exchange(error and f"{type(error).__name__}: {error}")
        if error is None:
            rank = next(rank for rank, message in enumerate(messages) if message)
            raise PeerFailure(f"The fit failed on rank {rank}. {messages[rank]}")


def _own_accelerator() -> AbstractContextManager:
    """Make the GPU of the local rank the current one, unless the user has set another than 0."""
    # In torch 2.7, counting raises if the build is for CUDA and there is no driver.
    if not torch.accelerator.is_available() or (count := torch.accelerator.device_count()) < 2:
        return nullcontext()
    backend = torch.get_device_module()
    local_rank = dist.get_node_local_rank(fallback_rank=dist.get_rank())
    return backend.device(backend.current_device() or local_rank % count)
