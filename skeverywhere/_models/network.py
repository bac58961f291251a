"""What the built-in network and users' torch modules have in common."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import Index, Rows
from skeverywhere._core.tasks import Task
from skeverywhere._models.base import Model

DEFAULT_CHUNK_SIZE = 256


class NetworkFunction(torch.nn.Module):
    """f(x) = baseline + spread·module(inputs(x)): a network with the estimator's scaling.

    `module` is the trained network. Calling this object on a batch gives predictions or logits,
    of shape (n_rows, n_outputs).
    """

    baseline: Tensor
    spread: Tensor
    chunk_size: int | None = None  # Rows whose activations are known to fit in memory.
    output_range = (-math.inf, math.inf)  # Outputs are clipped to it.

    def __init__(self, module: torch.nn.Module, task: Task, *, standardize_target: bool) -> None:
        super().__init__()
        self.module = module
        self.unit = task.unit
        baseline = task.baseline if standardize_target else np.zeros(task.n_outputs)
        spread = task.spread if standardize_target else 1.0
        self.register_buffer("baseline", torch.tensor(baseline, dtype=torch.float64))
        self.register_buffer("spread", torch.tensor(spread, dtype=torch.float64))

    @property
    def dtype(self) -> torch.dtype:
        return next(p.dtype for p in self.module.parameters() if p.is_floating_point())

    @property
    def training_dtype(self) -> torch.dtype | None:
        """The precision to train in, if it is not the module's own."""
        return None

    def weights(self, module: torch.nn.Module) -> list[Tensor]:
        """Return what alpha penalises: trainable matrices and kernels, but no biases or gains."""
        return [p for p in module.parameters() if p.requires_grad and p.ndim > 1]

    def take(self, rows: Rows, index: Index, device: torch.device) -> Any:
        """Return a batch as `forward` reads it."""
        return rows.take(index, device, self.dtype)

    def inputs(self, batch: Any) -> Any:
        """Return a batch as `module` reads it."""
        return batch

    def forward(self, batch: Any) -> Tensor:
        output = self.module(self.inputs(batch))
        output = self.baseline + self.spread * output.reshape(-1, len(self.baseline)).double()
        return output.clamp(*self.output_range)

    def clipped(self, output_range: tuple[float, float]) -> Self:
        network = copy.copy(self)
        network.output_range = output_range
        return network

    def shifted(self, shift: float) -> Self:
        network = copy.deepcopy(self)
        network.baseline = self.baseline + shift
        return network

    def shrunk(self, anchor: float, share: float) -> Self:
        """Return anchor + share·(f − anchor)."""
        network = copy.deepcopy(self)
        network.baseline = anchor + share * (self.baseline - anchor)
        network.spread = share * self.spread
        return network

    def outputs(self, rows: Rows) -> np.ndarray:
        if self.training:
            self.eval()
        result = np.empty((len(rows), len(self.baseline)))
        step = self.chunk_size or DEFAULT_CHUNK_SIZE
        with torch.no_grad():
            for start in range(0, len(rows), step):
                chunk = slice(start, start + step)
                result[chunk] = self(self.take(rows, chunk, self.baseline.device)).cpu().numpy()
        return result

    def squared_norm(self) -> float:
        # In units of the loss, so that alpha means the same whatever the target's units.
        norms = (w.detach().double().square().sum().item() for w in self.weights(self.module))
        return self.unit * sum(norms)


class Network(Model, ABC):
    """A kind of model that is a torch module."""

    _ignores = ("fit_intercept",)

    @property
    def _draws_random_numbers(self) -> bool:
        """Whether building or running the module may use torch's global generators."""
        return True

    @abstractmethod
    def _build(self, problem: Problem, seed: int) -> NetworkFunction:
        """Return a new function to train, on the CPU and in evaluation mode."""
