"""Each term's augmented Lagrangian, as a function of its outputs.

With g = ℓ − c, multipliers λ and a penalty parameter ρ, the hinge gamma·max(0, g) is replaced by
its smooth envelope, the largest μ·g − (μ − λ)²/2ρ over 0 ≤ μ ≤ gamma. The maximiser
μ = clip(λ + ρg, 0, gamma) is the effective multiplier. Where it is not clipped, the row is active
and adds ρ∇g∇gᵀ to the Hessian.

Quantities of one row are columns, of shape (n_rows, 1), so that they broadcast against outputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.digits import EPS
from skeverywhere._core.losses.base import (
    Curvature,
    Expansion,
    PolyhedralLoss,
    RowLoss,
    SmoothLoss,
    row_max,
    row_sum,
)
from skeverywhere._core.rows import blocks

# The factor on what a lower bound subtracts. Before a step to a perfect fit that is the whole loss,
# and their difference would be rounding of either sign.
ROUND_UP = 1 + 16 * EPS


def dot(a: Tensor, b: Tensor) -> float:
    return inner(a, b).item()


def inner(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.ravel(), b.ravel())


def read(scalars: Sequence[Tensor]) -> list[float]:
    """Fetch numbers from the device together, since the host waits for it at each fetch."""
    return [scalars[0].item()] if len(scalars) == 1 else torch.stack(list(scalars)).tolist()


class ActiveHessian(NamedTuple):
    """The curvature of the active rows: vector·vectorᵀ on each indexed row's outputs."""

    rows: Tensor  # A row may occur more than once.
    vectors: Tensor  # (len(rows), n_outputs)


class Minorant(NamedTuple):
    """An affine function of the outputs that is below the term everywhere."""

    value: float  # At the current outputs.
    slopes: Tensor
    multipliers: Tensor


@dataclass(frozen=True, eq=False)
class Envelope(ABC):
    """One term, at fixed multipliers. A gamma of zero leaves only its cost."""

    loss: RowLoss
    target: Tensor
    weight: Tensor
    threshold: Tensor  # Per row, or of shape (1, 1).
    cost: float
    gamma: float

    @abstractmethod
    def at(self, z: Tensor, dual: "DualState | None") -> "Point":
        """Evaluate the envelope at the outputs `z`."""

    @abstractmethod
    def spread_over_pieces(self, z: Tensor, multipliers: Tensor) -> Tensor:
        """Return λ in the shape that `DualState` holds, from one multiplier per row."""


class DualState(NamedTuple):
    """The state of a constraint between two updates: μ = clip(offset + ρ·ℓ)."""

    multipliers: Tensor  # λ
    rho: float  # ρ
    offset: Tensor  # λ − ρ·c, for the threshold c that is aimed at.
    # An update throws most active rows out of their narrower band, and Newton's method would have
    # to find them again one by one. For one step, these rows count as active and go unclipped.
    held: Tensor | None = None


class Point(ABC):
    """An envelope at given outputs."""

    envelope: Envelope
    dual: DualState | None
    z: Tensor
    loss: Tensor
    multipliers: Tensor | None  # μ, with a column for each piece.

    def under(self, dual: DualState | None) -> "Point":
        """Return the point at the same outputs, under other multipliers."""
        return self.envelope.at(self.z, dual)

    @abstractmethod
    def slopes(self) -> Tensor:
        """Return the gradient in the outputs, weights included."""

    def active_rows(self) -> Tensor | None:
        """Return the rows that are worth holding through a multiplier update."""
        return None

    @abstractmethod
    def curvature(self) -> Curvature | None:
        """Return the smooth part of the Hessian, weights included."""

    @abstractmethod
    def active_hessian(self) -> ActiveHessian | None:
        """Return the part of the Hessian that comes from the active rows."""

    @abstractmethod
    def second_derivative(self, dz: Tensor) -> Tensor:
        """Return the second derivative along `dz`."""

    @abstractmethod
    def minorant(self, dz: Tensor | None, curvature: Curvature | None) -> Minorant:
        """Return a minorant with the slopes that a Hessian predicts at z + dz, where it can.

        `curvature` is the smooth part of that Hessian, which may be from an earlier point. With no
        `dz`, this is the tangent.
        """


@dataclass(frozen=True, eq=False)
class SmoothEnvelope(Envelope):
    """cost·ℓ and the hinge of a smooth loss."""

    loss: SmoothLoss

    def at(self, z: Tensor, dual: DualState | None) -> "SmoothPoint":
        return SmoothPoint(self, z, dual, self.loss.expand(z, self.target))

    def spread_over_pieces(self, z: Tensor, multipliers: Tensor) -> Tensor:
        return multipliers


class SmoothPoint(Point):
    envelope: SmoothEnvelope

    def __init__(
        self, envelope: SmoothEnvelope, z: Tensor, dual: DualState | None, expansion: Expansion
    ) -> None:
        self.envelope, self.z, self.dual, self.multipliers = envelope, z, dual, None
        self._active: Tensor | None = None
        self._unclipped: Tensor | None = None
        self.loss, self._gradient, self._curvature = self._expansion = expansion
        if dual is not None:
            self.multipliers = dual.offset.add(self.loss, alpha=dual.rho)
            self._active = dual.held
            if dual.held is not None:
                self._unclipped = self.multipliers.index_select(0, dual.held)
            self.multipliers.clamp_(0, envelope.gamma)
        self._factor = self._weighted(self.multipliers)

    def under(self, dual: DualState | None) -> "SmoothPoint":
        return SmoothPoint(self.envelope, self.z, dual, self._expansion)

    def slopes(self) -> Tensor:
        if self._unclipped is None or self.multipliers is None:
            return self._factor * self._gradient
        multipliers = self.multipliers.index_copy(0, self.active_rows(), self._unclipped)
        return self._weighted(multipliers) * self._gradient

    def _weighted(self, multipliers: Tensor | None) -> Tensor:
        """Return weight·(cost + μ), the factor on each row's loss in the Lagrangian."""
        weight, cost = self.envelope.weight, self.envelope.cost
        if multipliers is None:
            return weight if cost == 1 else cost * weight
        if cost == 1:
            return torch.addcmul(weight, weight, multipliers)
        return (multipliers + cost).mul_(weight)

    def active_rows(self) -> Tensor:
        if self._active is None:
            self._active = self._is_active().ravel().nonzero().ravel()
        return self._active

    def _is_active(self) -> Tensor:
        assert self.multipliers is not None
        return (self.multipliers > 0) & (self.multipliers < self.envelope.gamma)

    def curvature(self) -> Curvature:
        return Curvature(self._factor * self._curvature.scale, self._curvature.probabilities)

    def active_hessian(self) -> ActiveHessian | None:
        if self.dual is None:
            return None
        index = self.active_rows()
        root = self.envelope.weight.index_select(0, index).mul_(self.dual.rho).sqrt_()
        return ActiveHessian(index, self._gradient.index_select(0, index).mul_(root))

    def second_derivative(self, dz: Tensor) -> Tensor:
        smooth = inner(self._curvature.times(dz).mul_(self._factor), dz)
        if self.dual is None:
            return smooth
        along = row_sum(self._gradient * dz).mul_(self._is_active())
        return smooth.add_(inner(along * self.envelope.weight, along), alpha=self.dual.rho)

    def minorant(self, dz: Tensor | None, curvature: Curvature | None) -> Minorant:
        envelope, gradient = self.envelope, self._gradient
        if dz is None or curvature is None:
            value = dot(self._factor, self.loss)
            return self._priced(value, self._factor * gradient, self.multipliers)
        change, multipliers = curvature.times(dz), self.multipliers
        if self.dual is not None and self.dual.rho and multipliers is not None:
            # Active rows move their multiplier. What the clip takes off is left to the gap.
            index, multipliers = self.active_rows(), multipliers.clone()
            rise = row_sum(gradient[index] * dz[index]).mul_(self.dual.rho)
            wanted = rise.add_(multipliers[index] if self._unclipped is None else self._unclipped)
            multipliers[index] = allowed = wanted.clamp(0, envelope.gamma)
            change[index] += envelope.weight[index] * (wanted - allowed) * gradient[index]
        factor = self._weighted(multipliers)
        change.div_(factor).masked_fill_(factor == 0, 0.0)
        value = 0.0
        for block in blocks(change.shape[0], 4 * change.shape[1]):  # It has many temporaries.
            change[block], drop = envelope.loss.fenchel_gap(
                self.z[block], envelope.target[block], change[block]
            )
            value += dot(factor[block], self.loss[block].sub(drop, alpha=ROUND_UP))
        return self._priced(value, change.add_(gradient).mul_(factor), multipliers)

    def _priced(self, value: float, slopes: Tensor, multipliers: Tensor | None) -> Minorant:
        """Turn a minorant of the weighted loss into one of the term."""
        if multipliers is None:
            return Minorant(value, slopes, slopes.new_zeros(1, 1))
        value -= dot(self.envelope.weight, multipliers * self.envelope.threshold)
        return Minorant(value, slopes, multipliers)


@dataclass(frozen=True, eq=False)
class PolyhedralEnvelope(Envelope):
    """The hinge of a maximum of affine pieces. Their multipliers share the row's cap."""

    loss: PolyhedralLoss

    def at(self, z: Tensor, dual: DualState | None) -> "PolyhedralPoint":
        assert dual is not None
        return PolyhedralPoint(self, z, dual)

    def spread_over_pieces(self, z: Tensor, multipliers: Tensor) -> Tensor:
        pieces = self.loss.pieces(z, self.target)
        largest = (pieces == row_max(pieces)).to(z.dtype)
        return largest * multipliers / row_sum(largest)


def project_on_capped_simplex(values: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """Return the nearest rows with μ ≥ 0 and Σμ ≤ cap, and which of them reach the cap."""
    projected = values.clamp(min=0)
    capped = row_sum(projected) >= cap
    if values.shape[1] == 1 or math.isinf(cap):
        return projected.clamp_(max=cap), capped
    # Measured from the largest entry, so that a ρ of 1e12 cancels nothing.
    values = (values - row_max(values)).clamp_(min=-cap)
    level = torch.full_like(values[:, :1], -cap)
    for _ in range(values.shape[1] - 1):  # Michelot's method: each round drops a piece, or is done.
        above = (values > level).to(values.dtype)
        level = (row_sum(values * above) - cap).div_(row_sum(above))
    return torch.where(capped, values.sub_(level).clamp_(min=0), projected), capped


class PolyhedralPoint(Point):
    envelope: PolyhedralEnvelope
    dual: DualState
    multipliers: Tensor

    def __init__(self, envelope: PolyhedralEnvelope, z: Tensor, dual: DualState) -> None:
        self.envelope, self.z, self.dual = envelope, z, dual
        self._pieces = envelope.loss.pieces(z, envelope.target)
        self.loss = row_max(self._pieces)
        unclipped = dual.offset.add(self._pieces, alpha=dual.rho)
        self.multipliers, self._capped = project_on_capped_simplex(unclipped, envelope.gamma)

    def slopes(self) -> Tensor:
        return self._slopes(self.multipliers)

    def _slopes(self, multipliers: Tensor) -> Tensor:
        envelope = self.envelope
        return envelope.weight * envelope.loss.slope(multipliers, envelope.target)

    def _movable(self) -> tuple[Tensor, Tensor]:
        """Return the positive pieces, and the share of a change that each returns at the cap."""
        positive = (self.multipliers > 0).to(self.z.dtype)
        return positive, positive * self._capped / row_sum(positive).clamp(min=1)

    def _rise(self, dz: Tensor) -> Tensor:
        """Return the change of μ/ρ along `dz`: the pieces' change, projected on the active face."""
        positive, share = self._movable()
        change = self.envelope.loss.linear(dz, self.envelope.target) * positive
        return change - share * row_sum(change)

    def curvature(self) -> None:
        return None

    def active_hessian(self) -> ActiveHessian:
        envelope, (positive, share) = self.envelope, self._movable()
        index, piece = (positive > share).nonzero().unbind(dim=1)
        mixture = -share[index]
        mixture.scatter_add_(1, piece.unsqueeze(1), torch.ones_like(mixture[:, :1]))
        root = (envelope.weight[index] * self.dual.rho).sqrt_()
        return ActiveHessian(index, root * envelope.loss.slope(mixture, envelope.target[index]))

    def second_derivative(self, dz: Tensor) -> Tensor:
        return self.dual.rho * inner(self.envelope.weight, row_sum(self._rise(dz).square()))

    def minorant(self, dz: Tensor | None, curvature: Curvature | None) -> Minorant:
        envelope, multipliers = self.envelope, self.multipliers
        if dz is not None and self.dual.rho:
            multipliers = multipliers.add(self._rise(dz), alpha=self.dual.rho).clamp_(min=0)
        total = row_sum(multipliers)
        if math.isfinite(envelope.gamma):
            capped = (total >= envelope.gamma * (1 - 1e-12)) & (total > 0)
            multipliers = torch.where(capped, multipliers / total * envelope.gamma, multipliers)
            total = total.masked_fill(capped, envelope.gamma)
        excess = row_sum(multipliers * (self._pieces - envelope.threshold))
        return Minorant(dot(envelope.weight, excess), self._slopes(multipliers), total)
