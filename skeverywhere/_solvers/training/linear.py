"""A model that is linear in its parameters, in training, in whitened coordinates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from skeverywhere._core.problem import Function, Problem
from skeverywhere._core.rows import CPU, Index, Rows
from skeverywhere._core.sample import equal_weights
from skeverywhere._models.linear import Linear, LinearFunction, featurize
from skeverywhere._models.moments import column_means
from skeverywhere._solvers.base import Settings
from skeverywhere._solvers.newton.basis import View, apply, penalty_scale, whitening
from skeverywhere._solvers.training.batches import Batch, Feed, feed
from skeverywhere._solvers.training.trainable import Trainable


class SparseBatch(NamedTuple):
    """CSR rows as dense tensors, which need no sparse kernels beyond `embedding_bag`."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    def __matmul__(self, matrix: Tensor) -> Tensor:
        return embedding_bag(
            self.columns, matrix, self.starts, mode="sum", per_sample_weights=self.values
        )


class TrainableLinear(Trainable):
    """f(x) = baseline + spread·((features(x) − center)·T·U + b), with parameters U and b."""

    learning_rate = 2e-2
    margin = 1e-3

    def __init__(
        self, problem: Problem, model: Linear, start: Function | None, settings: Settings
    ) -> None:
        super().__init__(problem, settings.device)
        task, group = problem.task, problem.group
        self._features = model._fit_features(problem, settings.seed)
        self._views = {rows: featurize(self._features, rows) for rows in problem.views}
        train, *others = self._views.values()
        baseline = torch.tensor(task.baseline, dtype=torch.float64)
        self._spread, self._ridge = task.spread, problem.alpha * task.spread**2 / task.unit
        weights = {train: problem.weight} | {r: equal_weights(len(r), group) for r in others}
        views = [View(rows, weight / len(weights)) for rows, weight in weights.items()]
        mean = torch.from_numpy(column_means(train, problem.weight, group))
        self._center, self._baseline = mean * problem.intercept, baseline * problem.intercept
        self._transform, inverse = whitening(views, self._center, self._ridge, problem)

        slopes = mean.new_zeros(len(inverse), task.n_outputs)
        offset = torch.zeros_like(baseline)
        shape = (task.n_outputs, len(mean))
        if isinstance(start, LinearFunction) and start.is_like(self._features, shape):
            coef = torch.tensor(start.coef.T)
            slopes = apply(inverse, coef) / task.spread
            at_center = torch.tensor(start.intercept) + self._center @ coef
            offset = (at_center - baseline) * problem.intercept / task.spread
            self.is_warm = True
        elif not problem.intercept and self._transform.ndim == 2:
            # The least-squares fit to the baseline, which small steps might never reach.
            slopes = torch.outer(mean @ self._transform, baseline) / task.spread

        self._slopes, self._offset = self.send(slopes), self.send(offset)
        self.parameters = [self._slopes, self._offset][: 1 + problem.intercept]
        group.synchronize(self.parameters)
        for parameter in self.parameters:
            parameter.requires_grad_()
        self._resident = [self.send(t) for t in (self._transform, self._center, self._baseline)]
        self._penalized = self.send((self._transform.t() * penalty_scale(problem, len(mean))).t())
        width = train.data.nnz // len(train) if sparse.issparse(train.data) else len(mean)
        self.chunk_size = max(2**22 // max(width, task.n_outputs, 16), 1)

    def _feed(self, rows: Rows) -> Feed:
        features = self._views[rows] if rows in self._views else self._features(rows)

        def prepare(index: Index) -> Any:
            if not sparse.issparse(features.data):
                return features.take(index, CPU) - self._center
            part = features.data[index]
            columns, starts = part.indices.astype(np.int64), part.indptr[:-1].astype(np.int64)
            return SparseBatch(*map(torch.from_numpy, (columns, starts, part.data)))

        return feed(features, prepare, self.device, self.dtype, self._budget)

    def outputs(self, views: Sequence[Rows], batch: Batch) -> list[Tensor]:
        transform, center, baseline = self._resident
        coef = apply(transform, self._slopes)
        outputs = []
        for rows in views:
            inputs = self._inputs(rows, batch)
            product = inputs @ coef
            if isinstance(inputs, SparseBatch):  # Centring the rows would make them dense.
                product = product - center @ coef
            outputs.append(torch.add(baseline, product + self._offset, alpha=self._spread))
        return outputs

    def _penalty(self) -> float:
        coef = apply(self._penalized, self._slopes.detach())
        return self._ridge / 2 * coef.square().sum().item()

    def add_penalty_gradient(self) -> None:
        if self._slopes.grad is not None:
            coef = apply(self._penalized, self._slopes.detach())
            self._slopes.grad.add_(apply(self._penalized.t(), coef), alpha=self._ridge)

    def export(self) -> LinearFunction:
        slopes, offset = (p.detach().cpu().double() for p in (self._slopes, self._offset))
        coef = self._spread * apply(self._transform, slopes)
        intercept = self._baseline + self._spread * offset - self._center @ coef
        return LinearFunction(coef.T.contiguous().numpy(), intercept.numpy(), self._features)
