"""Weighted sums over the rows of each column, without a copy of the rows."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skeverywhere._core.digits import EPS
from skeverywhere._core.group import Group
from skeverywhere._core.products import column_sums, squares, transposed_times
from skeverywhere._core.rows import CPU, Rows


def centered_product(
    rows: Rows, center: np.ndarray, values: Tensor, deviation: np.ndarray
) -> np.ndarray:
    """Return (rows − center)ᵀ·values, for values of shape (n_rows, n_outputs)."""
    correction = np.outer(center, values.numpy().sum(axis=0))
    if sparse.issparse(rows.data):
        return rows.data.T @ values.numpy() - correction
    # Centring after the product is cheaper, but cancels where a column has an offset.
    if (np.abs(center) > 4 * deviation).any():
        return transposed_times(rows.data, values.numpy(), center)
    return transposed_times(rows.data, values.numpy()) - correction


@np.errstate(all="ignore")  # The variances word an overflow.
def column_means(rows: Rows, weight: Tensor, group: Group) -> np.ndarray:
    """Return the weighted mean of each column. A constant column's mean is exact."""
    data, shares = rows.data, weight.numpy()
    first = group.gather(rows.take(slice(1), CPU).numpy()[0])[0]
    mean = _summed(column_sums(rows, weight), group)
    if sparse.issparse(data):
        return np.where(np.abs(mean - first) <= 1e-12 * np.abs(first), first, mean)
    if (np.abs(mean - first) >= 1e-4 * np.abs(first)).all():  # No offset has cost it digits.
        return mean
    return first + _summed(transposed_times(data, shares, first), group)


@np.errstate(all="ignore")
def column_moments(rows: Rows, weight: Tensor, group: Group) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and variance of each column."""
    data, shares, mean = rows.data, weight.numpy(), column_means(rows, weight, group)
    if sparse.issparse(data):
        deviations, present = data.copy(), data.copy()
        deviations.data = np.square(deviations.data - mean[deviations.indices])
        present.data[:] = 1
        absent = np.maximum(shares.sum() - present.T @ shares, 0)
        absent[np.bincount(present.indices, minlength=len(mean)) == len(rows)] = 0
        variance = deviations.T @ shares + absent * mean**2
    else:
        variance = squares(data, shares, mean)
    variance = _summed(variance, group)
    if not np.isfinite(variance).all():
        raise ValueError("X has values too large to square in float64. Scale the columns.")
    return mean, variance


def column_scales(rows: Rows, weight: Tensor, group: Group) -> np.ndarray:
    """Return each column's standard deviation, or the size of one that only rounding moves."""
    mean, variance = column_moments(rows, weight, group)
    return _or_size(np.sqrt(variance), mean)


def column_spreads(rows: Rows, weight: Tensor, group: Group, share: float = 1.0) -> np.ndarray:
    """Return `column_scales`, but a share of the range of a column of two values.

    Dividing a rare indicator by its standard deviation would set its rows far from all others.
    """
    mean, variance = column_moments(rows, weight, group)
    ends = (rows.data.min(axis=0), rows.data.max(axis=0))
    least, most = (np.ravel(e.toarray() if sparse.issparse(e) else e).astype(float) for e in ends)
    low, high = np.min(group.gather(least), axis=0), np.max(group.gather(most), axis=0)
    # No other column has so large a variance, for its range and mean.
    is_indicator = variance >= (1 - 1e-4) * (high - mean) * (mean - low)
    return _or_size(np.where(is_indicator, share * (high - low), np.sqrt(variance)), mean)


def _or_size(spread: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.where(spread > 16 * EPS * np.abs(mean), spread, np.where(mean, np.abs(mean), 1.0))


def _summed(values: np.ndarray, group: Group) -> np.ndarray:
    return group.sum(torch.from_numpy(values)).numpy()
