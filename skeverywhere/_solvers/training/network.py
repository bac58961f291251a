"""A torch module in training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.modules.batchnorm import _BatchNorm

from skeverywhere._core.problem import Function, Problem
from skeverywhere._core.rows import CPU, Index, Rows
from skeverywhere._models.network import Network, NetworkFunction
from skeverywhere._solvers.base import Settings
from skeverywhere._solvers.training.batches import Batch, Feed, feed
from skeverywhere._solvers.training.randomness import bookmark, seeded
from skeverywhere._solvers.training.trainable import Trainable


def _shapes(function: NetworkFunction) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in function.state_dict().items()}


@torch.no_grad()
def _synchronize(function: NetworkFunction, problem: Problem) -> None:
    """Give every rank the first one's network, since a user's module may be unseeded."""
    problem.group.synchronize([*function.parameters(), *function.buffers()])
    [batch] = problem.group.broadcast([function.take(problem.train, slice(4), CPU)])
    with seeded(0, CPU):
        own = function.module(function.inputs(batch))
    first = problem.group.broadcast(own)
    if (own - first).abs().max() > 0.05 * first.abs().max():  # Beyond even half precision.
        raise ValueError(
            "The ranks' modules give different outputs, though their parameters and buffers are "
            "equal. Keep random constants with register_buffer, or seed every rank alike."
        )


class TrainableNetwork(Trainable):
    """A copy of a network on the device, beside the function that will predict."""

    learning_rate = 3e-3
    margin = 0.1

    def __init__(
        self, problem: Problem, model: Network, start: Function | None, settings: Settings
    ) -> None:
        super().__init__(problem, settings.device)
        function = model._build(problem, settings.seed)
        if isinstance(start, NetworkFunction) and _shapes(start) == _shapes(function):
            function.load_state_dict(start.state_dict())
            self.is_warm = True
        if self.group.size > 1:
            _synchronize(function, problem)
        self._function = function
        self._precision = function.training_dtype or function.dtype
        self._module = deepcopy(function.module).to(dtype=function.training_dtype).to(self.device)
        self._baseline = self.send(function.baseline)
        self._spread = function.spread.item()
        self._alpha = problem.alpha
        self._weights = function.weights(self._module)
        self._train = problem.train
        self._is_random = model._draws_random_numbers
        self._norms = [m for m in self._module.modules() if isinstance(m, _BatchNorm)]
        self._recurrent = [(m, m.dropout) for m in self._module.modules() if isinstance(m, RNNBase)]
        self._set_mode(training=False)

        self.parameters = [p for p in self._module.parameters() if p.requires_grad]
        self.chunk_size = function.chunk_size
        self.smallest_batch = 2 if self._norms else 1

    def _feed(self, rows: Rows) -> Feed:
        def prepare(index: Index) -> Any:
            return self._function.inputs(self._function.take(rows, index, CPU))

        return feed(rows, prepare, self.device, self._precision, self._budget)

    def _forward(self, rows: Rows, batch: Batch) -> Tensor:
        output = self._module(self._inputs(rows, batch))
        if output.ndim != 2:
            output = output.reshape(len(batch.positions), -1)
        return torch.add(self._baseline, output, alpha=self._spread)

    def outputs(self, views: Sequence[Rows], batch: Batch) -> list[Tensor]:
        if not (self._is_random and self._module.training):
            return [self._forward(rows, batch) for rows in views]
        if self._norms and views != [self._train]:
            return self._outputs_with_running_statistics(views, batch)
        return self._outputs_with_one_mask(views, batch)

    def _outputs_with_one_mask(self, views: Sequence[Rows], batch: Batch) -> list[Tensor]:
        if len(views) == 1:
            return [self._forward(views[0], batch)]
        rewind, outputs = bookmark(self.device), []
        for rows in views:
            rewind()
            outputs.append(self._forward(rows, batch))
        return outputs

    def _outputs_with_running_statistics(self, views: Sequence[Rows], batch: Batch) -> list[Tensor]:
        """Normalise as in prediction.

        A batch's own statistics would cancel a shift of all its rows, and those of a few required
        cases say nothing about the data. Only the training rows move the running statistics.
        """
        if self._train in views:
            with torch.no_grad():
                self._forward(self._train, batch)
        active = [norm for norm in self._norms if norm.training]
        for norm in active:
            norm.eval()
        outputs = self._outputs_with_one_mask(views, batch)
        for norm in active:
            norm.train()
        return outputs

    def _penalty(self) -> float:
        norms = [weight.detach().to(self.dtype).square().sum() for weight in self._weights]
        return self._alpha / 2 * float(sum(norms))

    @torch.no_grad()
    def add_penalty_gradient(self) -> None:
        for weight in self._weights if self._alpha else ():
            if weight.grad is not None:
                weight.grad.add_(weight, alpha=self._alpha)

    def state(self) -> list[Tensor]:
        return [*self.parameters, *self._module.buffers()]

    def _set_mode(self, *, training: bool) -> None:
        self._module.train(training)
        # cuDNN gives a recurrent layer's gradient in training mode only.
        for layer, dropout in self._recurrent:
            layer.training, layer.dropout = True, dropout if training else 0.0

    @contextmanager
    def training(self) -> Iterator[None]:
        self._set_mode(training=True)
        yield
        self._set_mode(training=False)
        for norm in self._norms if self.group.size > 1 else ():
            for statistic in (norm.running_mean, norm.running_var):
                if statistic is not None:
                    statistic.copy_(self.group.sum(statistic) / self.group.size)

    def export(self) -> NetworkFunction:
        self._function.module.load_state_dict(self._module.state_dict())
        return self._function
