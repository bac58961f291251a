"""Weighted means and variances of columns, without a copy of the rows."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.rows import CPU, Rows, blocks


def column_means(rows: Rows, weight: Tensor, group: Group) -> Tensor:
    """Return the weighted mean of each column. A constant column's mean is exact."""
    first = group.gather(rows.take(slice(1), CPU)[0])[0]
    if sparse.issparse(rows.data):
        mean = group.sum(torch.from_numpy(rows.data.T @ weight.numpy()))
        return torch.where((mean - first).abs() <= 1e-12 * first.abs(), first, mean)
    shift = torch.zeros_like(first)
    for block in blocks(len(rows), len(first)):
        shift += weight[block].contiguous() @ (rows.take(block, CPU) - first)
    return first + group.sum(shift)


def centered_product(rows: Rows, center: Tensor, values: Tensor) -> Tensor:
    """Return (rows − center)ᵀ·values, for values of shape (n_rows, n_outputs)."""
    if sparse.issparse(rows.data):
        return torch.from_numpy(rows.data.T @ values.numpy()) - torch.outer(center, values.sum(0))
    product = values.new_zeros(len(center), values.shape[1])
    for block in blocks(len(rows), len(center)):
        product.addmm_((rows.take(block, CPU) - center).T, values[block])
    return product


def column_moments(rows: Rows, weight: Tensor, group: Group) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and variance of each column."""
    mean = column_means(rows, weight, group)
    if sparse.issparse(rows.data):
        deviations, present = rows.data.copy(), rows.data.copy()
        deviations.data = np.square(deviations.data - mean.numpy()[deviations.indices])
        present.data[:] = 1
        absent = np.maximum(weight.sum().item() - present.T @ weight.numpy(), 0)
        absent[np.bincount(present.indices, minlength=len(mean)) == len(rows)] = 0
        variance = torch.from_numpy(deviations.T @ weight.numpy() + absent * mean.numpy() ** 2)
    else:
        variance = torch.zeros_like(mean)
        for block in blocks(len(rows), len(mean)):
            variance += weight[block].contiguous() @ (rows.take(block, CPU) - mean).square_()
    variance = group.sum(variance)
    if not variance.isfinite().all():
        raise ValueError("X has values too large to square in float64. Scale the columns.")
    return mean.numpy(), variance.numpy()
