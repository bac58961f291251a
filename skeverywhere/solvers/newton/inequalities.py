"""One bound of a quadratic program, and which of its rows the active-set method holds."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR, PolyhedralLoss, row_sum
from skeverywhere._core.losses.residual import AbsoluteError
from skeverywhere._core.rows import blocks
from skeverywhere.solvers.newton.program import Part, Program

LARGEST_MARGIN = 1e-7  # Inside a bound, in typical excesses.


class Inequalities:
    """An excess e ≤ 0 for each piece of each row, indexed one row after another.

    Vectors as long as the data stay on the device. The short ones are NumPy's, and are in units of
    a typical excess and of a typical loss.
    """

    def __init__(self, part: Part, program: Program, z: Tensor, count: int) -> None:
        self._envelope, self.source, self._scales = part.envelope, part.source, program.scales
        self._design, self._count = program.designs[part.source], count
        self.is_soft = math.isfinite(part.envelope.gamma)
        self._gamma = part.envelope.gamma if self.is_soft else 0.0
        loss, limit = part.envelope.loss, part.envelope.threshold
        self._unit, self._gain = part.natural_loss, part.gain
        if not isinstance(loss, PolyhedralLoss):
            loss, limit, self._unit = AbsoluteError(), limit.sqrt(), part.gain * self._scales.spread
        self._loss, self._limit = loss, limit.expand_as(z)
        self._first = self._at_anchor = self._last = self._excess(z)
        self._n_pieces = len(self._first) // len(z)
        self.failing = self._first.new_empty(0, dtype=torch.long)  # The quadratic charges these.
        self.prices = np.empty(0)  # Of the near ones.
        self.split()

    def _excess(self, z: Tensor) -> Tensor:
        return (self._loss.pieces(z, self._envelope.target) - self._limit).ravel()

    def split(self) -> None:
        """Choose the inequalities that are near their bound at the anchor."""
        excess = self._at_anchor
        distance, near = self._least(excess.abs() if self.is_soft else -excess)
        self.near = near[distance < FAR**0.25]
        if self.is_soft:
            self.failing = (excess > 0).index_fill_(0, self.near, False).nonzero().ravel()

    def _least(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values.topk(min(self._count, len(values)), largest=False, sorted=False)

    def misplaced(self, z: Tensor) -> Tensor:
        """Return the inequalities that have left their side at these outputs."""
        self._last = self._excess(z)
        is_wrong = self._last > 0
        is_wrong[self.failing] ^= True
        return is_wrong.index_fill_(0, self.near, False).nonzero().ravel()

    def take_on(self, index: Tensor) -> None:
        """Count the worst of these as near."""
        index = index[self._least(-self._last[index].abs())[1]]
        self.near = torch.cat([self.near, index])
        self.failing = self.failing[~torch.isin(self.failing, index)]

    def table(self, index: Tensor) -> tuple[np.ndarray, ...]:
        """Return each e's gradient and first value, and its cost's first and second derivative."""
        rows, pieces = index // self._n_pieces, index % self._n_pieces
        target = self._envelope.target[rows]
        slopes = self._loss.linear(torch.ones_like(target), target).gather(1, pieces[:, None])
        gradients = (slopes * self._design.take(rows)).numpy(force=True)
        gradients *= self._scales.spread / self._unit
        return gradients, self._scaled(self._first[index]), *self._charges(rows)

    def _scaled(self, excess: Tensor) -> np.ndarray:
        return excess.numpy(force=True).ravel() / self._unit

    def _weights(self, rows: Tensor) -> np.ndarray:
        return self._envelope.weight[rows].numpy(force=True).ravel()

    def _charges(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_soft:
            return np.zeros(len(rows)), np.zeros(len(rows))
        curvature = self._weights(rows) * (2 * self._gamma * self._unit**2 / self._scales.unit)
        return curvature * self._scaled(self._limit[rows]), curvature

    def slope_along(self) -> Callable[[float], float]:
        """Return the derivative of the bound's cost, from the anchor to the last step."""
        index = self.near
        if self.is_soft:
            index = ((self._at_anchor > 0) | (self._last > 0)).nonzero().ravel()
        start = self._scaled(self._at_anchor[index])
        rise = self._scaled(self._last[index]) - start
        if not self.is_soft:
            return lambda share: self.prices @ rise
        price, curvature = self._charges(index // self._n_pieces)
        return lambda share: ((e := start + share * rise) > 0) * (price + curvature * e) @ rise

    def move_anchor(self, share: float) -> None:
        self._at_anchor = self._at_anchor.lerp(self._last, share)

    def is_inside(self, noise: float) -> bool:
        """Say whether errors of this size in the outputs leave every row on its side."""
        room = -2 * noise * self._unit / (self._gain * self._scales.spread)
        is_close = (self._last > room).index_fill_(0, self.failing, False)
        if self.is_soft:  # Rows that pay the full price are outside.
            is_close[self.near] &= self._last[self.near] < -room
        return not is_close.any()

    def multipliers(self) -> Tensor:
        """Return μ for each row of a soft bound, and for each piece of a hard one."""
        rows, mu = self.near // self._n_pieces, torch.zeros_like(self._first)
        if self.is_soft:
            # Inside the margin the loss is a little less steep than at the bound.
            price, curvature = self._charges(rows)
            slope = price + curvature * self._scaled(self._last[self.near])
            shares = self.prices / np.maximum(slope, price / 2)
            near = self._gamma * np.where(shares > 1 - 1e-9, 1.0, shares)
        else:
            near = self.prices * (self._scales.unit / self._unit) / self._weights(rows)
        mu[self.near] = torch.from_numpy(near).to(mu.device)
        mu.index_fill_(0, self.failing, self._gamma)
        tight = (self._last.abs() <= 2 * LARGEST_MARGIN * self._unit).nonzero().ravel()
        if len(tight) > np.count_nonzero((near > 0) & (near < self._envelope.gamma)):
            self._share_among_twins(mu, tight)
        return row_sum(mu.view(-1, self._n_pieces)) if self.is_soft else mu.view(-1, self._n_pieces)

    def _share_among_twins(self, mu: Tensor, tight: Tensor) -> None:
        """Give equal inequalities equal multipliers, where an active set has charged just one."""
        probe = np.random.default_rng(0).standard_normal(self._design.size)
        parts = (self.table(tight[block]) for block in blocks(len(tight), self._design.size))
        keys = np.concatenate([gradients @ probe for gradients, *_ in parts])
        order = np.argsort(keys)
        groups = np.r_[0, np.cumsum(np.diff(keys[order]) > 1e-11 * np.abs(keys).max())]
        tight = tight[order]
        weight = self._weights(tight // self._n_pieces)
        mass = np.bincount(groups, weight * mu[tight].numpy(force=True))
        shared = np.minimum(mass / np.bincount(groups, weight), self._envelope.gamma)
        mu[tight] = torch.from_numpy(shared[groups]).to(mu.device)
