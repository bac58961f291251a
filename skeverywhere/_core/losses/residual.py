"""Losses of the residual r = z − target."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from skeverywhere._core.losses.base import (
    Curvature,
    Expansion,
    PolyhedralLoss,
    RowLoss,
    SmoothLoss,
    Straightened,
    row_sum,
)

SIGNS = {"both": (1.0, -1.0), "over": (1.0,), "under": (-1.0,)}
TWO = torch.tensor(2.0, dtype=torch.float64, device="cpu")  # A CPU scalar goes with any device.


@dataclass(frozen=True)
class SquaredError(SmoothLoss):
    """ℓ = ‖r‖², with the error ‖r‖."""

    quadratic = of_residual = True

    def on_side(self, side: str) -> SmoothLoss:
        return HuberError(math.inf, side)

    def on_target(self, output: int) -> SmoothLoss:
        return SquaredTargetError(output)

    def residual(self, z: Tensor, target: Tensor) -> Tensor:
        return z - target

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        return row_sum(self.residual(z, target).square()).squeeze(1)

    def error(self, z: Tensor, target: Tensor) -> Tensor:
        r = self.residual(z, target)
        return r.squeeze(1).abs() if r.shape[1] == 1 else torch.linalg.vector_norm(r, dim=1)

    def threshold(self, tolerance: Tensor) -> Tensor:
        return tolerance.square()

    def at_error(self, error: float) -> float:
        return error * error

    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        r = self.residual(z, target)
        return Expansion(row_sum(r * r), r.add_(r), Curvature(TWO))

    def fenchel_gap(self, z: Tensor, target: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        return change, row_sum(change * change).div_(4)

    def straightened(self, tolerance: Tensor, target: Tensor) -> Straightened | None:
        several = target.shape[1] > 1
        return None if several else Straightened(AbsoluteError(), tolerance, 2 * tolerance)


@dataclass(frozen=True)
class LogitDistance(SquaredError):
    """ℓ = ‖r − mean(r)‖²: adding a constant to every logit changes no probability."""

    def residual(self, z: Tensor, target: Tensor) -> Tensor:
        r = z - target
        return r - r.mean(dim=1, keepdim=True)


def _only(output: int, like: Tensor) -> Tensor:
    """Return a row that is 1 at one output, and 0 at the others."""
    return torch.eye(like.shape[1], dtype=like.dtype, device=like.device)[output : output + 1]


@dataclass(frozen=True)
class SquaredTargetError(SquaredError):
    """ℓ = r² of one target among several."""

    output: int

    quadratic = False

    def residual(self, z: Tensor, target: Tensor) -> Tensor:
        return (z - target) * _only(self.output, z)

    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        return super().expand(z, target)._replace(curvature=Curvature(2 * _only(self.output, z)))

    def fenchel_gap(self, z: Tensor, target: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        return super().fenchel_gap(z, target, change * _only(self.output, z))

    def straightened(self, tolerance: Tensor, target: Tensor) -> Straightened:
        return Straightened(
            AbsoluteTargetError(self.output, target.shape[1]), tolerance, 2 * tolerance
        )


@dataclass(frozen=True)
class AbsoluteTargetError(PolyhedralLoss):
    """ℓ = |r| of one target among several."""

    output: int
    n_outputs: int = 2

    of_residual = True

    def linear(self, z: Tensor, target: Tensor) -> Tensor:
        return AbsoluteError().linear(z[:, self.output, None], target)

    def slope(self, mixture: Tensor, target: Tensor) -> Tensor:
        padding = self.output, self.n_outputs - self.output - 1
        return pad(AbsoluteError().slope(mixture, target), padding)


class Sided(RowLoss):
    """A loss of one target, whose error is |r|, or on one side r or −r."""

    def on_side(self, side: str) -> Self:
        return replace(self, side=side)  # type: ignore[type-var]

    def error(self, z: Tensor, target: Tensor) -> Tensor:
        return AbsoluteError(self.side).value(z, target)


@dataclass(frozen=True)
class HuberError(Sided, SmoothLoss):
    """ℓ = r² up to |r| = delta and 2·delta·|r| − delta² beyond; zero on a side that is left free.

    With u the residual clipped to the quadratic range, all of these are ℓ = u·(2r − u).
    """

    delta: float
    side: str = "both"

    of_residual = True

    def _clip(self, r: Tensor) -> Tensor:
        lower = 0.0 if self.side == "over" else -self.delta
        return r.clamp(lower, 0.0 if self.side == "under" else self.delta)

    @staticmethod
    def _loss(r: Tensor, clipped: Tensor) -> Tensor:
        return clipped * (2 * r - clipped)

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        r = (z - target).squeeze(1)
        return self._loss(r, self._clip(r))

    def threshold(self, tolerance: Tensor) -> Tensor:
        loss = self._loss(tolerance, tolerance.clamp(max=self.delta))
        return torch.where(tolerance.isinf(), tolerance, loss)

    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        r = z - target
        clipped = self._clip(r)
        quadratic = (r == clipped).to(r.dtype)
        return Expansion(self._loss(r, clipped), 2 * clipped, Curvature(quadratic.mul_(2)))

    def fenchel_gap(self, z: Tensor, target: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        r = z - target
        clipped = self._clip(r)
        shift = self._clip(clipped + change / 2) - clipped
        return 2 * shift, shift * (shift + 2 * (clipped - r))

    def straightened(self, tolerance: Tensor, target: Tensor) -> Straightened:
        slope = 2 * tolerance.clamp(max=self.delta)
        return Straightened(AbsoluteError(self.side), tolerance, slope)


@dataclass(frozen=True)
class AbsoluteError(Sided, PolyhedralLoss):
    """ℓ = |r| = max(r, −r). On one side it keeps one piece, and is negative where there is room."""

    side: str = "both"

    of_residual = True

    def linear(self, z: Tensor, target: Tensor) -> Tensor:
        return torch.cat([z if sign > 0 else -z for sign in SIGNS[self.side]], dim=1)

    def slope(self, mixture: Tensor, target: Tensor) -> Tensor:
        if self.side == "both":
            return mixture[:, :1] - mixture[:, 1:]
        return SIGNS[self.side][0] * mixture


class Lopsided(Sided):
    """A loss that differs at the two edges of a band, so that each edge needs its own bound."""

    def sides(self) -> list[RowLoss]:
        return [self.on_side("over"), self.on_side("under")] if self.side == "both" else [self]


@dataclass(frozen=True)
class PinballLoss(Lopsided, PolyhedralLoss):
    """ℓ = max((1 − level)·r, −level·r), with the error |r|. On one side it keeps one piece."""

    level: float
    side: str = "both"

    of_residual = True

    @property
    def _slopes(self) -> list[float]:
        return [1 - self.level if sign > 0 else -self.level for sign in SIGNS[self.side]]

    def linear(self, z: Tensor, target: Tensor) -> Tensor:
        return torch.cat([slope * z for slope in self._slopes], dim=1)

    def slope(self, mixture: Tensor, target: Tensor) -> Tensor:
        first, *rest = (s * share for s, share in zip(self._slopes, mixture.T, strict=True))
        return sum(rest, first).unsqueeze(1)

    def threshold(self, tolerance: Tensor) -> Tensor:
        """With both sides, return that of the steeper one."""
        return max(map(abs, self._slopes)) * tolerance
