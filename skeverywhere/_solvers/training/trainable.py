"""What the gradient-based solvers need from a model while they train it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from skeverywhere._core.problem import Function, Problem
from skeverywhere._core.rows import Rows
from skeverywhere._solvers.training.batches import Batch, Feed, input_budget


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Trainable(ABC):
    """A model on the device, in coordinates of order one.

    Outputs are in the target's units, and in float64 where the device has it: a large offset
    would otherwise swallow the errors. The penalty is in units of `task.unit`.
    """

    parameters: list[Tensor]
    chunk_size: int | None  # Rows whose activations are known to fit in memory.
    learning_rate: float  # A good first step for Adam.
    margin: float  # The fraction of a hard threshold that the model can give up at little cost.
    smallest_batch = 1
    is_warm = False  # Whether it starts from an earlier fit.

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.device = device
        self.dtype = widest_dtype(device)
        self.group = problem.group
        self._budget = input_budget(device) // len(problem.views)
        self._feeds: dict[Rows, Feed] = {}

    def send(self, tensor: Tensor) -> Tensor:
        """Return a copy on the device, with real numbers in the precision of the outputs."""
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=True).contiguous().to(self.device)

    @abstractmethod
    def _feed(self, rows: Rows) -> Feed:
        """Prepare a view for `outputs`."""

    def _inputs(self, rows: Rows, batch: Batch) -> Any:
        if rows not in self._feeds:
            self._feeds[rows] = self._feed(rows)
        return self._feeds[rows](batch)

    @abstractmethod
    def outputs(self, views: Sequence[Rows], batch: Batch) -> list[Tensor]:
        """Return the outputs on the same rows of each view, under the same random draws."""

    def penalty(self) -> float:
        """Return (alpha/2)·‖weights‖²."""
        return self.group.broadcast(self._penalty())

    @abstractmethod
    def _penalty(self) -> float:
        """Return the penalty as this rank rounds it."""

    @abstractmethod
    def add_penalty_gradient(self) -> None:
        """Add the penalty's gradient to the parameters' `grad`."""

    @abstractmethod
    def export(self) -> Function:
        """Return the present model, on the CPU. A later call may overwrite it."""

    def state(self) -> list[Tensor]:
        """Return every tensor that training changes."""
        return self.parameters

    @contextmanager
    def training(self) -> Iterator[None]:
        """Switch on dropout and the like, which are off outside this block."""
        yield

    def position(self) -> Tensor:
        """Return the parameters as one vector."""
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters])

    def move_to(self, position: Tensor) -> None:
        for parameter, part in self._parts(position):
            parameter.detach().copy_(part)

    def gradient(self) -> Tensor:
        """Return the parameters' gradients as one vector."""
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters)
        return torch.cat([gradient.reshape(-1) for gradient in gradients])

    def clear_gradient(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def backward(self, losses: list[Tensor], slopes: list[Tensor]) -> None:
        """Add the gradient of Σ slopes·losses to the parameters' `grad`, which is left dense."""
        torch.autograd.backward(losses, slopes)
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                parameter.grad = gradient.to_dense()

    def complete_gradient(self) -> None:
        """Turn the gradient of this rank's terms into that of the whole objective."""
        if self.group.size > 1:
            for parameter, part in self._parts(self.group.sum(self.gradient())):
                parameter.grad = torch.empty_like(parameter).copy_(part)
        self.add_penalty_gradient()

    def _parts(self, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        parts = vector.split([parameter.numel() for parameter in self.parameters])
        return ((p, part.view(p.shape)) for p, part in zip(self.parameters, parts, strict=True))
