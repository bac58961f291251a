"""A linear or kernel model in training, in whitened coordinates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from skeverywhere._core.group import Group
from skeverywhere._core.problem import Function, Problem
from skeverywhere._core.rows import CPU, Index, Rows, blocks
from skeverywhere._core.sample import normalized_weights
from skeverywhere.models.linear import Linear, LinearFunction
from skeverywhere.models.moments import column_moments
from skeverywhere.solvers.base import Settings
from skeverywhere.solvers.training.batches import Batch, Feed, feed
from skeverywhere.solvers.training.trainable import Trainable

LARGEST_WHITENING = 2000  # Columns. Wider rows are only scaled.


class SparseBatch(NamedTuple):
    """CSR rows as dense tensors, which every device can multiply through `embedding_bag`."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    def __matmul__(self, matrix: Tensor) -> Tensor:
        return embedding_bag(
            self.columns, matrix, self.starts, mode="sum", per_sample_weights=self.values
        )


def _times(matrix: Tensor, columns: Tensor) -> Tensor:
    """Multiply by a matrix, of which a diagonal one is given as a vector."""
    return matrix[:, None] * columns if matrix.ndim == 1 else matrix @ columns


def _whitening(
    views: list[tuple[Rows, Tensor]], center: Tensor, ridge: float, group: Group
) -> tuple[Tensor, Tensor]:
    """Return T with Tᵀ(C + ridge·I)T = I, and its left inverse.

    C is the second moment about `center`, averaged over the views: a column that is constant in
    the training rows may vary in a constraint's. For sparse or wide rows, C is its diagonal.
    """
    variance = torch.full_like(center, ridge)
    for rows, weight in views:
        mean, spread = map(torch.from_numpy, column_moments(rows, weight, group))
        variance += (spread + (mean - center).square()) / len(views)
    scale = torch.where(variance > 0, variance.sqrt(), 1.0)
    if len(center) > LARGEST_WHITENING or any(sparse.issparse(rows.data) for rows, _ in views):
        return 1 / scale, scale

    gram = center.new_zeros(len(center), len(center))
    for rows, weight in views:
        for block in blocks(len(rows), len(center)):
            scaled = (rows.take(block, CPU) - center) / scale
            gram.addmm_(scaled.T * weight[block], scaled, alpha=1 / len(views))
    values, vectors = torch.linalg.eigh(group.sum(gram) + torch.diag(ridge / scale.square()))
    # No row can tell smaller directions from rounding noise, so they get no coefficient.
    kept = values > 1e-14 * values.max()
    roots, vectors = values[kept].sqrt(), vectors[:, kept]
    return vectors / roots / scale[:, None], (vectors * roots * scale[:, None]).T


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
        self._views = {rows: self._features(rows) for rows in problem.views}
        train, *others = self._views.values()
        mean = torch.from_numpy(column_moments(train, problem.weight, group)[0])
        baseline = torch.tensor(task.baseline, dtype=torch.float64)
        self._center = mean * problem.intercept
        self._baseline = baseline * problem.intercept
        self._spread = task.spread
        self._ridge = problem.alpha * task.spread**2 / task.unit
        weighted = [(rows, normalized_weights(None, len(rows), group)[0]) for rows in others]
        self._transform, inverse = _whitening(
            [(train, problem.weight), *weighted], self._center, self._ridge, group
        )

        slopes = mean.new_zeros(len(inverse), task.n_outputs)
        offset = torch.zeros_like(baseline)
        if self._continues(start, task.n_outputs):
            assert isinstance(start, LinearFunction)
            coef = torch.tensor(start.coef.T)
            slopes = _times(inverse, coef) / task.spread
            at_center = torch.tensor(start.intercept) + self._center @ coef
            offset = (at_center - baseline) * problem.intercept / task.spread
            self.is_warm = True
        elif not problem.intercept and self._transform.ndim == 2:
            # The least-squares fit to the baseline, which small steps might never reach.
            slopes = torch.outer(mean @ self._transform, baseline) / task.spread

        self._slopes, self._offset = self._send(slopes), self._send(offset)
        self.parameters = [self._slopes, self._offset][: 1 + problem.intercept]
        for parameter in self.parameters:
            parameter.requires_grad_()
        self._resident = [self._send(t) for t in (self._transform, self._center, self._baseline)]
        width = train.data.nnz // len(train) if sparse.issparse(train.data) else len(mean)
        self.chunk_size = max(2**22 // max(width, task.n_outputs, 16), 1)

    def _continues(self, start: Function | None, n_outputs: int) -> bool:
        return (
            isinstance(start, LinearFunction)
            and start.coef.shape == (n_outputs, len(self._center))
            and start.features == self._features
        )

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).contiguous().to(self.device)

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
        coef = _times(transform, self._slopes)
        outputs = []
        for rows in views:
            inputs = self._inputs(rows, batch)
            product = inputs @ coef
            if isinstance(inputs, SparseBatch):  # Centring the rows would make them dense.
                product = product - center @ coef
            outputs.append(torch.add(baseline, product + self._offset, alpha=self._spread))
        return outputs

    def penalty(self) -> float:
        coef = _times(self._resident[0], self._slopes.detach())
        return self._ridge / 2 * coef.square().sum().item()

    def add_penalty_gradient(self) -> None:
        if self._slopes.grad is not None:
            transform = self._resident[0]
            coef = _times(transform, self._slopes.detach())
            self._slopes.grad.add_(_times(transform.t(), coef), alpha=self._ridge)

    def export(self) -> LinearFunction:
        slopes, offset = (p.detach().cpu().double() for p in (self._slopes, self._offset))
        coef = self._spread * _times(self._transform, slopes)
        intercept = self._baseline + self._spread * offset - self._center @ coef
        return LinearFunction(coef.T.contiguous().numpy(), intercept.numpy(), self._features)
