"""Coordinates in which the problem is well conditioned.

The solver's parameters θ have shape (size, n_outputs), with the intercept in the last row. They
give coef = T·θ[:-1], where T whitens the centred rows together with the penalty. T is small, so
the rows need no copy.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import LinAlgWarning
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.rows import CPU, Rows, blocks
from skeverywhere.models.moments import column_means, column_moments

EPS = torch.finfo(torch.float64).eps
MOST_WHITENED_COLUMNS = 2500
MOST_SPANNING_ROWS = 1000
SPARSE_WHITENING_WORK = 2e10  # Rows times columns squared.

WeightedRows = list[tuple[Rows, Tensor]]  # The training rows come first.


def apply(operator: Tensor, columns: Tensor) -> Tensor:
    """Multiply by a matrix, which is given as a vector if it is diagonal."""
    return operator @ columns if operator.ndim == 2 else operator.unsqueeze(1) * columns


def transpose(operator: Tensor) -> Tensor:
    return operator.T if operator.ndim == 2 else operator


@dataclass(frozen=True, eq=False)
class Basis:
    """An affine change of the columns: row ↦ [(row − mean)·T, 1]."""

    mean: Tensor
    deviation: Tensor  # Each column's root mean square around `mean`.
    transform: Tensor  # T, or its diagonal.
    inverse: Tensor  # A left inverse of T, or its diagonal.
    intercept: bool
    faithful: bool  # False if directions that may matter were lost in rounding.

    @property
    def rank(self) -> int:
        return self.transform.shape[-1]

    @property
    def size(self) -> int:
        return self.rank + self.intercept

    @property
    def whitened(self) -> bool:
        return self.transform.ndim == 2

    def to(self, device: torch.device) -> "Basis":
        tensors = (self.mean, self.deviation, self.transform, self.inverse)
        mean, deviation, transform, inverse = (tensor.to(device) for tensor in tensors)
        return Basis(mean, deviation, transform, inverse, self.intercept, self.faithful)

    def express(self, rows: Tensor, constant: float) -> Tensor:
        """Express dense rows in this basis. Differences of rows have a `constant` of 0."""
        rows = rows - self.mean if constant else rows
        columns = rows.new_empty(self.size, len(rows))  # The layout that `ExplicitDesign` keeps.
        columns[self.rank :] = constant
        if self.whitened:
            columns[: self.rank].addmm_(self.transform.T, rows.T, beta=0)
        else:
            columns[: self.rank] = (rows * self.transform).T
        return columns.T

    def weights(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the raw weights, of shape (n_columns, n_outputs), and the intercept."""
        coef = apply(self.transform, theta[: self.rank])
        if not self.intercept:
            return coef, coef.new_zeros(coef.shape[1])
        return coef, theta[-1] - self.mean @ coef

    def parameters(self, coef: Tensor, intercept: Tensor) -> Tensor:
        """Return the θ that `weights` maps to these."""
        theta = apply(self.inverse, coef)
        if not self.intercept:
            return theta
        return torch.cat([theta, (intercept + self.mean @ coef).unsqueeze(0)])

    @cached_property
    def coefficients(self) -> Tensor:
        """T, padded with zeros so that it applies to the whole of θ."""
        return torch.nn.functional.pad(self.transform, (0, int(self.intercept)))

    @cached_property
    def norm_matrix(self) -> Tensor:
        """M, or its diagonal, such that θᵀMθ = ‖coef‖²."""
        T = self.coefficients
        return T.T @ T if self.whitened else T.square()

    def rounding(self, theta: Tensor) -> float:
        """Return the size of the rounding error in a prediction."""
        coef, intercept = self.weights(theta)
        summands = (self.mean.abs() + 2 * self.deviation) @ coef.abs() + intercept.abs()
        return EPS * summands.max().item()

    def distortion(self, theta: Tensor) -> float:
        """Return the size of the error that the change of basis itself puts in an output."""
        reach = apply(self.transform.abs(), theta[: self.rank].abs())
        return EPS * (self.deviation @ reach).max().item()


def fit_basis(views: WeightedRows, ridge: float, intercept: bool, group: Group) -> Basis:
    """Whiten SᵀS + ridge·I, where S stacks the views' weighted rows, or else scale its diagonal."""
    train = views[0][0]
    n_columns = train.data.shape[1]
    n_rows = group.total(sum(len(rows) for rows, _ in views))
    is_sparse = any(group.gather(any(sparse.issparse(rows.data) for rows, _ in views)))
    whitenable = n_columns <= MOST_WHITENED_COLUMNS and (
        not is_sparse or n_rows * n_columns**2 <= SPARSE_WHITENING_WORK
    )
    # Centring would fill a sparse matrix, and iterative solves cope with one large eigenvalue.
    if intercept and (whitenable or not is_sparse):
        mean = column_means(*views[0], group)
    else:
        mean = torch.zeros(n_columns, dtype=torch.float64)

    faithful = True
    wide = n_columns > max(n_rows, 200) and n_rows <= MOST_SPANNING_ROWS
    if wide and not is_sparse and group.size == 1:
        deviation, transform, inverse = _span_rows(views, mean, ridge)
    elif whitenable:
        deviation, transform, inverse, faithful = _whiten(views, mean, ridge, group)
    else:
        moments = (column_moments(rows, weight, group) for rows, weight in views)
        squares = np.sum([var + np.square(m - mean.numpy()) for m, var in moments], axis=0)
        deviation = torch.from_numpy(squares).sqrt()
        transform = _column_scale(deviation, ridge)
        inverse = torch.where(transform > 0, 1 / transform, 0.0)
    if ridge == 0:
        _refuse_underflow(train, deviation, mean, group)
    return Basis(mean, deviation, transform, inverse, intercept, faithful)


def _refuse_underflow(rows: Rows, deviation: Tensor, mean: Tensor, group: Group) -> None:
    """Keep a column of tiny values from passing for a constant."""
    flat = np.flatnonzero(deviation.numpy() < 1e-140)
    if len(flat):
        columns = rows.data[:, flat]
        extremes = (columns.min(axis=0), columns.max(axis=0))
        ends = (end.toarray() if sparse.issparse(end) else end for end in extremes)
        if group.largest(float(any((end != mean.numpy()[flat]).any() for end in ends))):
            raise ValueError("X has values too small to square in float64. Scale the columns.")


def _stacked(views: WeightedRows, mean: Tensor) -> Iterator[Tensor]:
    """Yield the blocks of S."""
    for rows, weight in views:
        for block in blocks(len(rows), len(mean)):
            yield (rows.take(block, CPU) - mean).mul_(weight[block].sqrt().unsqueeze(1))


def _column_scale(deviation: Tensor, ridge: float) -> Tensor:
    squares = deviation.square() + ridge
    if not squares.isfinite().all():
        raise ValueError("X has values too large to square in float64. Scale the columns.")
    return torch.where(squares > 0, squares.rsqrt(), 0.0)


def _whiten(
    views: WeightedRows, mean: Tensor, ridge: float, group: Group
) -> tuple[Tensor, Tensor, Tensor, bool]:
    gram = mean.new_zeros(len(mean), len(mean))
    for block in _stacked(views, mean):
        gram.addmm_(block.T, block)
    gram = group.sum(gram)
    deviation = gram.diagonal().sqrt()
    scale = _column_scale(deviation, ridge)
    gram.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(scale.unsqueeze(1) * gram * scale, upper=True)
    if not failed:
        identity = torch.eye(len(mean), dtype=torch.float64)
        root = torch.linalg.solve_triangular(factor, identity, upper=True)
        if root.square().sum() < 1e9:
            return deviation, scale.unsqueeze(1) * root, factor / scale, True

    # The Gram matrix squares the condition number and has lost too much. QR has not.
    factor = mean.new_zeros(0, len(mean))
    for block in _stacked(views, mean):
        factor = torch.linalg.qr(torch.cat([factor, block * scale]), mode="r").R
    stacked = torch.cat([*group.gather(factor), torch.diag(math.sqrt(ridge) * scale)])
    _, singular, right = torch.linalg.svd(stacked, full_matrices=False)
    noise = 8 * EPS * (singular[0] + right.abs() @ ((mean.abs() + deviation) * scale))
    kept = singular > noise
    if ridge == 0 and kept.sum() < scale.count_nonzero():
        warnings.warn(
            f"The columns are collinear to rounding: rank {kept.sum()} of {len(mean)}. With "
            "alpha=0 the other directions are left out. Set alpha > 0, or drop columns.",
            LinAlgWarning,
            stacklevel=2,
        )
    # Columns that are truly dependent leave a gap in the spectrum. Monomials fade into the noise.
    faithful = bool(kept.all() or (singular[kept] > 1e4 * noise[kept]).all())
    return deviation, *_from_svd(singular[kept], right[kept], scale), faithful


def _span_rows(views: WeightedRows, mean: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """Keep only the span of the rows, in which the solution lies, as T has a column per row."""
    stacked = torch.cat(list(_stacked(views, mean)))
    deviation = torch.linalg.vector_norm(stacked, dim=0)
    # A penalty fixes the metric in which the solution lies in the span.
    scale = torch.ones_like(mean) if ridge else _column_scale(deviation, ridge)
    left, singular, _ = torch.linalg.svd(stacked.mul_(scale).T, full_matrices=False)
    kept = singular > 64 * EPS * singular[0]
    return deviation, *_from_svd((singular[kept] ** 2 + ridge).sqrt(), left.T[kept], scale)


def _from_svd(singular: Tensor, right: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    unscale = torch.where(scale > 0, 1 / scale, 0.0)
    return (right * scale).T / singular, singular.unsqueeze(1) * right * unscale
