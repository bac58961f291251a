"""What a tree needs of any loss: each row's gradient, and a curvature that sets its step."""

import math

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.losses.base import RowLoss, SmoothLoss


def expand(loss: RowLoss, z: Tensor, target: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's loss, its gradient, and the diagonal of its Hessian, or one for all."""
    if isinstance(loss, SmoothLoss):
        expansion = loss.expand(z, target)
        parts = expansion.value[:, 0], expansion.gradient, expansion.curvature.diagonal()
    else:
        parts = _by_autograd(loss, z, target)
    value, gradient, curvature = (part.numpy(force=True) for part in parts)
    if not math.isfinite(value.sum() + gradient.sum() + curvature.sum()):
        raise ValueError(
            "A loss or its derivative is not finite at the boosted trees' outputs. Check any "
            "function of your own, or lower Boosting's learning_rate."
        )
    return value, gradient, curvature


def _by_autograd(loss: RowLoss, z: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    z = z.clone().requires_grad_()
    value = loss.value(z, target.clone())
    (gradient,) = torch.autograd.grad(value.sum(), z, create_graph=True)
    diagonal = torch.zeros_like(z)
    for k in range(z.shape[1] if gradient.requires_grad else 0):
        total = gradient[:, k].sum()
        (row,) = torch.autograd.grad(total, z, retain_graph=True, materialize_grads=True)
        diagonal[:, k] = row[:, k]
    return value, gradient, diagonal


def positive_curvature(
    curvature: np.ndarray, gradient: np.ndarray, heights: np.ndarray, spread: float
) -> np.ndarray:
    """Where a loss is straight, take the curvature at which Newton's step descends its height."""
    if curvature.min() > 0:
        return curvature
    slope = np.abs(gradient)
    steepness = slope.sum(axis=1)
    distance = np.divide(heights, steepness, out=np.zeros(len(heights)), where=steepness > 0)
    # Near rows count as this far, or those at a kink would hold their leaf still.
    near = distance.mean() or spread
    if not curvature.any():  # They may cross to a steeper side, as of a quantile's loss.
        slope[distance < near] = slope.max()
    return np.where(curvature > 0, curvature, slope / np.maximum(distance, near)[:, None])
