"""What the gradient-based solvers need from a model while they train it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from skeverywhere._core.problem import Function, Problem
from skeverywhere._core.rows import Rows
from skeverywhere.solvers.training.batches import Batch, Feed, input_budget


class Trainable(ABC):
    """A model on the device, in coordinates of order one.

    Outputs are in the target's units, and in float64 where the device has it: a large offset
    would otherwise swallow the errors. The penalty is in units of `task.unit`.
    """

    parameters: list[Tensor]
    chunk_size: int | None  # Rows whose activations are known to fit in memory.
    learning_rate: float  # A good first step for Adam.
    smallest_batch = 1
    is_warm = False  # Whether it starts from an earlier fit.

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.device = device
        self.dtype = torch.float32 if device.type == "mps" else torch.float64
        self.group = problem.group
        self._budget = input_budget(device) // len(problem.views)
        self._feeds: dict[Rows, Feed] = {}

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

    @abstractmethod
    def penalty(self) -> float:
        """Return (alpha/2)·‖weights‖²."""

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
        """Switch on dropout and the like. Outside this block, the model is the one that predicts."""
        yield

    def clear_gradient(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def complete_gradient(self) -> None:
        """Turn the gradient of this rank's terms into that of the whole objective."""
        if self.group.size > 1:
            local = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
            total = self.group.sum(torch.cat([gradient.reshape(-1) for gradient in local]))
            parts = total.split([p.numel() for p in self.parameters])
            for parameter, gradient, part in zip(self.parameters, local, parts, strict=True):
                parameter.grad = gradient.copy_(part.view_as(gradient))
        self.add_penalty_gradient()
