"""Coordinates in which the problem is well conditioned.

The solver's parameters θ have shape (size, n_outputs), with the intercept in the last row. They
give coef = T·θ[:-1], where T whitens the centred rows together with the penalty. T is small, so
the rows need no copy.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import LinAlgWarning
from torch import Tensor
from torch.nn.functional import pad

from skeverywhere._core import products
from skeverywhere._core.digits import EPS
from skeverywhere._core.group import Group
from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import CPU, Rows, blocks
from skeverywhere._models.moments import column_means, column_moments
from skeverywhere._solvers.newton.settings import NewtonSettings


class View(NamedTuple):
    """Rows that a basis must resolve. Differences of rows have a `constant` of 0."""

    rows: Rows
    weight: Tensor
    constant: float = 1.0


def apply(operator: Tensor, columns: Tensor) -> Tensor:
    """Multiply by a matrix, which is given as a vector if it is diagonal."""
    return operator @ columns if operator.ndim == 2 else operator.unsqueeze(1) * columns


@dataclass(frozen=True, eq=False)
class Basis:
    """An affine change of the columns: row ↦ [(row − mean)·T, 1]."""

    mean: Tensor
    deviation: Tensor  # Each column's root mean square around `mean`.
    transform: Tensor  # T, or its diagonal.
    inverse: Tensor  # A left inverse of T, or its diagonal.
    intercept: bool
    ridge: float  # T whitens the rows' Gram matrix plus ridge·diag(penalty_scale)².
    penalty_scale: Tensor
    faithful: bool = True  # False if directions that may matter were lost in rounding.
    is_tame: bool = False  # So well conditioned that T may follow a product with the raw rows.
    offset: Tensor | float = 0.0  # The solver's outputs and targets are the user's less this.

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
        if device == self.mean.device:
            return self
        tensors: dict[str, Any] = {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **{name: tensor.to(device) for name, tensor in tensors.items()})

    def express(self, rows: Tensor, constant: float) -> Tensor:
        """Express dense rows in this basis. Differences of rows have a `constant` of 0."""
        rows = rows.sub(self.mean, alpha=constant) if constant else rows
        columns = rows.new_empty(self.size, len(rows))  # The layout that `ExplicitDesign` keeps.
        columns[self.rank :] = constant
        if self.whitened:
            columns[: self.rank].addmm_(self.transform.T, rows.T, beta=0)
        else:
            columns[: self.rank] = (rows * self.transform).T
        return columns.T

    def pull_back(self, in_columns: Tensor, in_intercept: Tensor) -> Tensor:
        """Return a gradient in θ, from that in the centred columns and in the intercept."""
        gradient = apply(self.transform.t(), in_columns)
        return torch.cat([gradient, in_intercept]) if self.intercept else gradient

    def weights(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the raw weights, of shape (n_columns, n_outputs), and the intercept."""
        coef = apply(self.transform, theta[: self.rank])
        if not self.intercept:
            return coef, coef.new_zeros(coef.shape[1])
        return coef, theta[-1] - self.mean @ coef + self.offset

    def parameters(self, coef: Tensor, intercept: Tensor) -> Tensor:
        """Return the θ that `weights` maps to these."""
        theta = apply(self.inverse, coef)
        if not self.intercept:
            return theta
        return torch.cat([theta, (intercept - self.offset + self.mean @ coef).unsqueeze(0)])

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """`mean` and `deviation`, on the host."""
        return self.mean.numpy(force=True), self.deviation.numpy(force=True)

    @cached_property
    def coefficients(self) -> Tensor:
        """The map from the whole of θ to the weights as the penalty scales them."""
        return pad((self.transform.t() * self.penalty_scale).t(), (0, int(self.intercept)))

    @cached_property
    def norm_matrix(self) -> Tensor:
        """M, or its diagonal, such that θᵀMθ = ‖penalty_scale·coef‖²."""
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
        return EPS * (self.deviation @ reach + theta[self.rank :].abs().sum(dim=0)).max().item()


def fit_basis(views: list[View], ridge: float, problem: Problem, settings: NewtonSettings) -> Basis:
    """Whiten SᵀS plus the ridge, where S stacks the views' weighted rows, or scale its diagonal.

    The first view holds the training rows.
    """
    train, intercept, group = views[0], problem.intercept, problem.group
    n_columns = train.rows.data.shape[1]
    n_rows = group.total(sum(len(view.rows) for view in views))
    is_sparse = any(group.gather(any(sparse.issparse(view.rows.data) for view in views)))
    is_affordable = not is_sparse or n_rows * n_columns**2 <= settings.sparse_whitening_work
    whitenable = n_columns <= settings.most_whitened_columns and is_affordable
    may_be_dense = whitenable or not is_sparse
    # Centring would fill a sparse matrix, and iterative solves cope with one large eigenvalue.
    if intercept and may_be_dense:
        mean = torch.from_numpy(column_means(train.rows, train.weight, group))
    else:
        mean = torch.zeros(n_columns, dtype=torch.float64)

    stack = _Stack(
        views, mean, ridge, penalty_scale(problem, n_columns), intercept, group, settings
    )
    is_wide = n_columns > max(n_rows, settings.fewest_wide_columns)
    if is_wide and n_rows <= settings.most_spanning_rows and may_be_dense and group.size == 1:
        basis = stack.span_rows()
    else:
        basis = stack.whiten(warn=not problem.is_auxiliary) if whitenable else stack.scale_columns()
    if ridge == 0 or problem.penalty_scale is not None:
        _refuse_underflow(train.rows, basis.deviation, mean, group)
    return group.broadcast(basis)


def penalty_scale(problem: Problem, n_columns: int) -> Tensor:
    scale = problem.penalty_scale
    return torch.ones(n_columns, dtype=torch.float64) if scale is None else torch.tensor(scale)


def whitening(
    views: list[View], center: Tensor, ridge: float, problem: Problem
) -> tuple[Tensor, Tensor]:
    """Return T and its left inverse for a first-order solver, which only scales sparse rows."""
    settings, group = NewtonSettings(), problem.group
    stack = _Stack(
        views, center, ridge, penalty_scale(problem, len(center)), False, group, settings
    )
    is_sparse = any(sparse.issparse(view.rows.data) for view in views)
    if is_sparse or len(center) > settings.most_whitened_columns:
        basis = stack.scale_columns()
        return basis.transform, basis.inverse
    basis = stack.whiten(warn=False)
    # Adam scales each coordinate by itself, and does best on the principal axes.
    scaled = basis.inverse * stack.column_scale(basis.deviation)
    axes = torch.linalg.svd(scaled, full_matrices=False).U
    return group.broadcast((basis.transform @ axes, axes.T @ basis.inverse))


def mean_squares(view: View, center: Tensor, group: Group) -> Tensor:
    """Return each column's weighted sum of squares around `center`."""
    total = group.total(view.weight.sum().item())
    mean, variance = map(torch.from_numpy, column_moments(view.rows, view.weight / total, group))
    return total * (variance + (mean - view.constant * center).square())


def _refuse_underflow(rows: Rows, deviation: Tensor, mean: Tensor, group: Group) -> None:
    """Keep a column of tiny values from passing for a constant."""
    flat = np.flatnonzero(deviation.numpy() < 1e-140)
    if len(flat):
        columns = rows.data[:, flat]
        extremes = (columns.min(axis=0), columns.max(axis=0))
        ends = (end.toarray() if sparse.issparse(end) else end for end in extremes)
        if group.largest(float(any((end != mean.numpy()[flat]).any() for end in ends))):
            raise ValueError("X has values too small to square in float64. Scale the columns.")


class _Stack(NamedTuple):
    """S: the centred and weighted rows of every view."""

    views: list[View]
    mean: Tensor
    ridge: float
    penalty_scale: Tensor
    intercept: bool
    group: Group
    settings: NewtonSettings

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the blocks of S, each with its column of ones, weighted alike."""
        for rows, weight, constant in self.views:
            center = constant * self.mean
            for block in blocks(len(rows), len(self.mean)):
                root = weight[block].sqrt().unsqueeze(1)
                yield (rows.take(block, CPU) - center).mul_(root), constant * root

    def _basis(self, deviation: Tensor, transform: Tensor, inverse: Tensor) -> Basis:
        penalty = self.ridge, self.penalty_scale
        return Basis(self.mean, deviation, transform, inverse, self.intercept, *penalty)

    def column_scale(self, deviation: Tensor) -> Tensor:
        squares = (deviation.square() + self.ridge * self.penalty_scale.square()).numpy()
        if not np.isfinite(squares).all():
            raise ValueError("X has values too large to square in float64. Scale the columns.")
        return torch.from_numpy(np.where(squares > 0, squares, np.inf) ** -0.5)

    def scale_columns(self) -> Basis:
        squares = [mean_squares(view, self.mean, self.group) for view in self.views]
        deviation = torch.stack(squares).sum(dim=0).sqrt()
        scale = self.column_scale(deviation)
        return self._basis(deviation, scale, _reciprocal(scale))

    def _gram(self, view: View) -> np.ndarray:
        data, origin = view.rows.data, view.constant * self.mean.numpy()
        return products.gram(data, view.weight.numpy(), origin)

    def whiten(self, *, warn: bool) -> Basis:
        size = len(self.mean)
        gram = self.group.sum(torch.from_numpy(np.sum([*map(self._gram, self.views)], axis=0)))
        deviation = gram.diagonal().sqrt()
        scale = self.column_scale(deviation)
        gram.diagonal().add_(self.penalty_scale.square(), alpha=self.ridge)
        gram.mul_(scale).mul_(scale.unsqueeze(1))
        factor, failed = torch.linalg.cholesky_ex(gram, upper=True)
        if not failed:
            identity = torch.eye(size, dtype=torch.float64)
            root = torch.linalg.solve_triangular(factor, identity, upper=True)
            if (condition := root.square().sum().item()) < self.settings.largest_gram_condition:
                basis = self._basis(deviation, scale.unsqueeze(1) * root, factor / scale)
                return replace(basis, is_tame=condition < self.settings.tame_condition)

        # The Gram matrix squares the condition number and has lost too much. Its eigenvectors
        # still give the weak directions columns of their own, and QR keeps each column's digits.
        frame = self.group.broadcast(torch.linalg.eigh(gram)[1].flip(1))
        basis = self._orthogonalize(deviation, scale, frame)
        if warn and self.ridge == 0 and basis.rank < scale.count_nonzero():
            warnings.warn(
                f"The columns are collinear to rounding: rank {basis.rank} of {size}. With "
                "no penalty the other directions are left out. Set alpha > 0, drop columns, or "
                "lower a Polynomial's degree.",
                LinAlgWarning,
                stacklevel=2,
            )
        return basis

    def span_rows(self) -> Basis:
        """Keep only the span of the rows, in which the solution lies, so that T is narrow."""
        stacked = torch.cat([block for block, _ in self._blocks()])
        deviation = torch.linalg.vector_norm(stacked, dim=0)
        scale = self.column_scale(deviation)
        # A penalty fixes the metric in which the solution lies in the span, so columns cannot be
        # scaled one by one. Those of like size are spanned together, or the large would hide them.
        bands, sizes = torch.zeros_like(scale), scale * self.penalty_scale
        if self.ridge:
            bands = (sizes / sizes.min()).log10().div(self.settings.band_decades).floor()
        frames = []
        for band in bands.unique():
            columns = (bands == band).nonzero().ravel()
            if self.ridge:
                scale[columns] = sizes[columns].min() / self.penalty_scale[columns]
            span = torch.linalg.qr(stacked[:, columns].mul_(scale[columns]).T).Q
            frames.append(span.new_zeros(len(scale), span.shape[1]).index_copy_(0, columns, span))
        del stacked
        return self._orthogonalize(deviation, scale, torch.cat(frames, dim=1))

    def _orthogonalize(self, deviation: Tensor, scale: Tensor, frame: Tensor) -> Basis:
        """Whiten the directions scale·frame by QR, and drop those that are lost in rounding."""
        directions = scale.unsqueeze(1) * frame
        # A column of ones goes first, to absorb the rounding error of the mean.
        n_ones = int(self.intercept)
        factor = frame.new_zeros(0, n_ones + frame.shape[1])
        for block, root in self._blocks():
            block = torch.cat([root[:, :n_ones], block @ directions], dim=1)
            factor = torch.linalg.qr(torch.cat([factor, block]), mode="r").R
        roots = math.sqrt(self.ridge) * self.penalty_scale
        penalty = torch.linalg.qr(apply(roots, directions), mode="r").R
        stacked = torch.cat([*self.group.gather(factor), pad(penalty, (n_ones, 0))])
        factor = torch.linalg.qr(stacked, mode="r").R[n_ones:, n_ones:]
        _, singular, right = torch.linalg.svd(factor, full_matrices=False)
        right = right @ frame.T
        size = singular[0] + right.abs() @ ((self.mean.abs() + deviation) * scale)
        noise = self.settings.rank_noise * EPS * size
        kept = singular > noise
        # Columns that are truly dependent leave a gap in the spectrum. Monomials fade away.
        faithful = bool(kept.all() or (singular > self.settings.rank_gap * noise)[kept].all())
        singular, right = singular[kept].unsqueeze(1), right[kept]
        transform, inverse = (right * scale / singular).T, singular * right * _reciprocal(scale)
        return replace(self._basis(deviation, transform, inverse), faithful=faithful)


def _reciprocal(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, 1 / scale, 0.0)
