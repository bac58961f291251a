"""Half the deviances of Poisson and gamma targets y, whose mean is exp(z).

With r = z − log y, both are a·(exp(s) − 1 − s): a = y and s = r for Poisson, a = 1 and s = −r for
gamma. A count of zero has the loss exp(z). The error is |exp(z) − y|, in the target's units.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.digits import EPS
from skeverywhere._core.link import LOG
from skeverywhere._core.losses.base import Curvature, Expansion, SmoothLoss, Straightened
from skeverywhere._core.losses.residual import SIGNS, AbsoluteError, Lopsided

RESOLUTION = 4 * EPS  # What the rounding of exp and log amounts to, in the outputs.


@dataclass(frozen=True)
class LogError(AbsoluteError):
    """The error of a log mean, whose bound must survive the exponential's rounding."""

    resolution = RESOLUTION


@dataclass(frozen=True)
class Deviance(Lopsided, SmoothLoss):
    """Zero on a side that is left free. The mean target sets a typical loss, and nothing else."""

    side: str = "both"
    mean: float = 1.0

    link = LOG
    _sign: ClassVar[int]  # s/r

    @abstractmethod
    def _factor(self, target: Tensor) -> Tensor:
        """Return a."""

    @abstractmethod
    def _on_both_sides(self, z: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, its slope, and its curvature a·exp(s)."""

    def _is_free(self, z: Tensor, target: Tensor) -> Tensor:
        return SIGNS[self.side][0] * (z - target.log()) < 0

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        return self.expand(z, target).value.squeeze(1)

    def error(self, z: Tensor, target: Tensor) -> Tensor:
        return super().error(z.exp(), target)

    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        parts = list(self._on_both_sides(z, target))
        if self.side != "both":
            free = self._is_free(z, target)
            parts = [part.masked_fill(free, 0.0) for part in parts]
        return Expansion(parts[0], parts[1], Curvature(parts[2]))

    def fenchel_gap(self, z: Tensor, target: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        (_, slope, curvature), beyond = self._on_both_sides(z, target), torch.zeros_like(z)
        if self.side != "both":  # Slopes keep their sign, and a free row's tangent turns at log y.
            free = self._is_free(z, target)
            flat = slope.neg().masked_fill_(free, 0.0)
            change = change.maximum(flat) if self.side == "over" else change.minimum(flat)
            curvature = torch.where(free, self._factor(target), curvature)
            beyond = torch.where(free & (target > 0), target.log() - z, beyond)
        rise = (self._sign * change).maximum(-curvature)
        relative = rise / curvature.clamp(min=torch.finfo(z.dtype).tiny)
        drop = torch.special.xlog1py(curvature + rise, relative).sub_(rise)
        # The rounding of log y stays in the loss less this gap, even where the slope falls to 0.
        drop.addcmul_(rise.abs(), z.abs().add_(1), value=RESOLUTION)
        return self._sign * rise, drop.addcmul_(rise, beyond, value=self._sign)

    def _edge(self, tolerance: Tensor, target: Tensor) -> Tensor:
        """Return r at the edge of the band. It is infinite if y is 0, or the band reaches 0."""
        if self.side == "over":
            return (tolerance / target).log1p()
        assert self.side == "under"
        return (tolerance / (target - tolerance)).log1p().masked_fill(tolerance >= target, math.inf)

    def threshold(self, tolerance: Tensor) -> Tensor:
        raise NotImplementedError("It depends on the target: use row_threshold.")

    def row_threshold(self, tolerance: Tensor, target: Tensor) -> Tensor:
        y = target.reshape(tolerance.shape)
        s = self._sign * SIGNS[self.side][0] * self._edge(tolerance, y)
        loss = (self._factor(y) * (s.expm1() - s)).masked_fill(s.isinf(), math.inf)
        return torch.where(y == 0, tolerance, loss) if self.side == "over" else loss

    def straightened(self, tolerance: Tensor, target: Tensor) -> Straightened:
        y = target.reshape(tolerance.shape)
        edge = self._edge(tolerance, y)
        slope = self._factor(y) * (self._sign * SIGNS[self.side][0] * edge).expm1().abs()
        # Zero has no log. Any origin will do that no tolerance is likely to equal.
        origin = target.masked_fill(target == 0, self.mean / math.e).log()
        if self.side == "over":
            edge = torch.where(y == 0, tolerance.log() - origin[:, 0], edge)
            slope = torch.where(y == 0, tolerance, slope)
        return Straightened(LogError(self.side), edge, slope, origin)

    def at_error(self, error: float) -> float:
        return self._factor(torch.tensor(self.mean, dtype=torch.float64)).item() * error**2 / 2

    def variation(self, z: Tensor, target: Tensor, noise: float) -> Tensor:
        noise += RESOLUTION
        moves = noise * (self.steepness(z, target) + noise * self._on_both_sides(z, target)[2])
        # No output fits a count of zero. A mean that vanishes beside the typical one has to do.
        return moves.add_(target == 0, alpha=RESOLUTION * self.mean).squeeze(1)

    def error_noise(self, noise: float, tolerance: Tensor, target: Tensor) -> Tensor:
        return (noise + RESOLUTION) * (target + tolerance)


@dataclass(frozen=True)
class PoissonDeviance(Deviance):
    """ℓ = y·log(y/μ) − y + μ, for the mean μ = exp(z)."""

    _sign = 1

    def _factor(self, target: Tensor) -> Tensor:
        return target

    def _on_both_sides(self, z: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, zero = z.exp(), target == 0
        s = z - (target + zero).log_()
        return torch.where(zero, mean, target * (s.expm1() - s)), mean - target, mean

    def check_targets(self, y: np.ndarray, name: str) -> None:
        if (y < 0).any():
            raise ValueError(
                f"loss='poisson' needs values of 0 or more, and {name} goes down to {y.min():.6g}. "
                "Drop those rows, or use loss='squared_error'."
            )


@dataclass(frozen=True)
class GammaDeviance(Deviance):
    """ℓ = log(μ/y) − 1 + y/μ, for the mean μ = exp(z)."""

    _sign = -1

    def _factor(self, target: Tensor) -> Tensor:
        return torch.ones_like(target)

    def _on_both_sides(self, z: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        s = target.log() - z
        rise = s.expm1()
        return rise - s, -rise, s.exp()

    def check_targets(self, y: np.ndarray, name: str) -> None:
        if (y <= 0).any():
            raise ValueError(
                f"loss='gamma' needs positive values, and {name} goes down to {y.min():.6g}. "
                "Drop those rows, or use loss='poisson', which allows zeros."
            )
