"""One bound of a quadratic program, and which of its rows the active-set method holds."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR, PolyhedralLoss, row_sum
from skeverywhere._core.losses.residual import AbsoluteError
from skeverywhere.solvers.newton.program import Part, Program


class Inequalities:
    """An excess e ≤ 0 for each piece of each row, indexed one row after another.

    Vectors as long as the data stay on the device. The short ones are NumPy's, and are in units of
    the target's spread and of a typical loss.
    """

    def __init__(self, part: Part, program: Program, z: Tensor, count: int) -> None:
        self._envelope, self.source, self._scales = part.envelope, part.source, program.scales
        self._design, self._count = program.designs[part.source], count
        self.is_soft = math.isfinite(part.envelope.gamma)
        self._gamma = part.envelope.gamma if self.is_soft else 0.0
        loss, limit = part.envelope.loss, part.envelope.threshold
        if not isinstance(loss, PolyhedralLoss):
            loss, limit = AbsoluteError(), limit.sqrt()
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
        return gradients, self._scaled(self._first[index]), *self._charges(rows)

    def _scaled(self, excess: Tensor) -> np.ndarray:
        return excess.numpy(force=True).ravel() / self._scales.spread

    def _weights(self, rows: Tensor) -> np.ndarray:
        return self._envelope.weight[rows].numpy(force=True).ravel()

    def _charges(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_soft:
            return np.zeros(len(rows)), np.zeros(len(rows))
        curvature = self._weights(rows) * (2 * self._gamma / self._scales.curvature)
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

    def multipliers(self) -> Tensor:
        """Return μ for each row of a soft bound, and for each piece of a hard one."""
        rows, mu = self.near // self._n_pieces, torch.zeros_like(self._first)
        if self.is_soft:
            near = self._gamma * np.minimum(self.prices / self._charges(rows)[0], 1)
        else:
            near = self.prices * (self._scales.unit / self._scales.spread) / self._weights(rows)
        mu[self.near] = torch.from_numpy(near).to(mu.device)
        mu = mu.index_fill_(0, self.failing, self._gamma).view(-1, self._n_pieces)
        return row_sum(mu) if self.is_soft else mu
