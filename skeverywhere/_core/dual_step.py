"""The clipped ascent step on the multipliers, shared by the first-order solvers."""

from typing import Literal

import torch
from torch import Tensor


def dual_step(
    dual_coef: Tensor,
    losses: Tensor,
    threshold: Tensor,
    gamma: float,
    mean_loss: Tensor,
    step_size: float | Literal["auto"] = "auto",
) -> Tensor:
    """Return ``clip(λ + η·(ℓ − c), 0, gamma)``, leaving the arguments as they are.

    ``dual_coef`` (λ) and ``losses`` (ℓ) have shape (n,), and ``threshold`` (c) has that shape
    or none. ``mean_loss`` is the mean of ``|ℓ|``, or a running estimate of it.

    With ``step_size="auto"``, ``η = 1 / max(|c|, mean_loss)``, so that the step does not depend
    on the unit of the loss. A row whose loss or threshold is not finite keeps its multiplier.
    """
    step = losses - threshold
    if step_size == "auto":
        # No epsilon in the divisor, since it would have a unit. 0/0 is cleared below.
        step.div_(torch.maximum(threshold.abs(), mean_loss))
    else:
        step.mul_(step_size)
    return step.nan_to_num_(0.0, 0.0, 0.0).add_(dual_coef).clamp_(0.0, gamma)


def round_down(gamma: float, dtype: torch.dtype) -> float:
    """Return the largest finite number of ``dtype`` that is at most ``gamma``.

    In float32, 0.1 rounds up, so a multiplier clipped at 0.1 would exceed it.
    """
    nearest = torch.tensor(min(gamma, torch.finfo(dtype).max), dtype=dtype, device="cpu")
    if nearest.item() > gamma:
        nearest = torch.nextafter(nearest, torch.zeros_like(nearest))
    return nearest.item()
