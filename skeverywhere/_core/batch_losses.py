"""From a batch's losses to those that step its multipliers. Nothing here waits for the device."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

SPIKE = 5.0  # Times the scale of the losses.


def mean_over_tokens(losses: Tensor, mask: ArrayLike | Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's mean over its marked tokens, or -inf if it has none, and their number."""
    if not isinstance(mask, Tensor):
        mask = torch.from_numpy(np.array(mask))
    if losses.ndim != 2 or losses.shape != mask.shape:
        raise ValueError(
            "losses and mask must both have shape (batch_size, n_tokens), got "
            f"{tuple(losses.shape)} and {tuple(mask.shape)}. Shift the mask as the labels are."
        )
    marked = mask.to(losses.device, torch.bool)
    counts = marked.sum(1)
    # Padding may hold NaN, and a sum in half precision may overflow.
    totals = losses.where(marked, 0.0).sum(1, dtype=torch.promote_types(losses.dtype, torch.float))
    return (totals / counts.clamp(min=1)).where(counts > 0, -math.inf), counts


def worst_by_row(losses: Tensor, index: Tensor) -> Tensor:
    """Replace each loss by the largest of those with the same index."""
    # `unique` has a data-dependent shape, which makes the host wait for the device.
    first = torch.searchsorted(index.sort().values, index.contiguous())
    # The gradient is shared among ties, and a start of 0 would tie with a loss of 0.
    lowest = torch.full_like(losses, -math.inf)
    return lowest.scatter_reduce(0, first, losses, "amax").index_select(0, first)


def without_spikes(losses: Tensor, mean_loss: Tensor, tolerance: Tensor) -> Tensor:
    """Clip finite losses to a multiple of their tolerance or their running mean, the larger."""
    if not len(losses):
        return losses
    median = losses.abs().nan_to_num_(0.0, 0.0).sort().values[(len(losses) - 1) // 2]
    typical = mean_loss.where(mean_loss > 0, median)  # The first batch has only itself to go by.
    limit = SPIKE * torch.maximum(typical, tolerance.nan_to_num(posinf=0.0).abs())
    return losses.clamp(-limit, limit).where(losses.isfinite() & (limit > 0), losses)
