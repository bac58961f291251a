"""One bound of a quadratic program, and which of its rows the active-set method holds."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from skeverywhere._core.losses.base import FAR, PolyhedralLoss, row_sum
from skeverywhere._core.losses.logits import BinaryLogLoss
from skeverywhere._core.losses.residual import AbsoluteError
from skeverywhere._core.rows import blocks
from skeverywhere._solvers.newton.program import Part, Program


class Charge(NamedTuple):
    """What some failing rows cost for each unit of gamma, as a quadratic in the step."""

    rows: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray

    def after(self, step: np.ndarray) -> "Charge":
        return self._replace(gradient=self.gradient + self.hessian @ step)


class Inequalities:
    """An excess e ≤ 0 for each piece of each row, indexed one row after another.

    The design stays on the device. The vectors are NumPy's, whose calls cost less, and are in units
    of a typical excess and of a typical loss.
    """

    def __init__(self, part: Part, program: Program, z: Tensor, count: int) -> None:
        envelope, scales, self.source = part.envelope, program.scales, part.source
        self._envelope, self._design, self._count = envelope, program.designs[part.source], count
        self.is_soft = math.isfinite(envelope.gamma)
        loss, limit, unit = envelope.loss, envelope.threshold, part.natural_loss
        if isinstance(loss, BinaryLogLoss):
            (loss, limit, *_), unit = loss.straightened(limit), scales.spread
        elif not isinstance(loss, PolyhedralLoss):
            loss, limit, unit = AbsoluteError(), limit.sqrt(), part.gain * scales.spread
        self._loss, self._limit, self._unit = loss, limit, unit
        self._spread, self._gain = scales.spread, part.gain
        self._weight = envelope.weight.numpy(force=True)[:, 0]
        self._edge = np.broadcast_to(limit.numpy(force=True)[:, 0] / unit, len(z))
        self.gamma = envelope.gamma if self.is_soft else 0.0
        self._loss_unit, self._tight = scales.unit, 2 * program.settings.largest_margin
        self._first = self._at_anchor = self._last = self._excess(z)
        self._n_pieces = len(self._first) // len(z)
        self._fails = np.zeros(len(self._first), dtype=bool)
        self.prices = np.empty(0)  # Of the near ones.
        self.split()

    def _excess(self, z: Tensor) -> np.ndarray:
        excess = self._loss.pieces(z, self._envelope.target) - self._limit
        return excess.div_(self._unit).numpy(force=True).ravel()

    def split(self) -> None:
        """Choose the inequalities that are near their bound at the anchor."""
        distance = np.abs(self._at_anchor) if self.is_soft else -self._at_anchor
        near = self._least(distance)
        self.near = near[distance[near] < FAR**0.25]
        if self.is_soft:
            self._fails = self._at_anchor > 0
            self._fails[self.near] = False

    def _least(self, values: np.ndarray) -> np.ndarray:
        # There are enough below a sample's cutoff, and so the rest need no index.
        sample = values[:: max(len(values) // (100 * self._count), 1)]
        if len(sample) <= self._count:
            return np.arange(len(values))
        index = np.flatnonzero(values <= np.partition(sample, self._count)[self._count])
        return index[values[index].argsort()[: self._count]]

    def misplaced(self, z: Tensor) -> np.ndarray:
        """Return the inequalities that have left their side at these outputs."""
        self._last = self._excess(z)
        is_wrong = (self._last > 0) != self._fails
        is_wrong[self.near] = False
        return np.flatnonzero(is_wrong)

    def take_on(self, index: np.ndarray) -> None:
        """Count the worst of these as near."""
        index = index[self._least(-np.abs(self._last[index]))]
        self.near = np.concatenate([self.near, index])
        self._fails[index] = False

    def charge(self, earlier: Charge | None) -> Charge:
        """Return the cost of the rows that fail, from an earlier one if fewer rows differ."""
        n_failing, size = np.count_nonzero(self._fails), self._design.size
        if earlier is None or np.count_nonzero(self._fails != earlier.rows) > n_failing:
            earlier = Charge(np.zeros_like(self._fails), np.zeros(size), np.zeros((size, size)))
        changed, (_, gradient, hessian) = np.flatnonzero(self._fails != earlier.rows), earlier
        for block in blocks(len(changed), size):
            rows, first, price, curvature = self.table(changed[block])
            sign = np.where(self._fails[changed[block]], 1.0, -1.0) / self.gamma
            hessian = hessian + rows.T @ ((sign * curvature)[:, None] * rows)
            gradient = gradient + sign * (price + curvature * first) @ rows
        return Charge(self._fails.copy(), gradient, hessian)

    def table(self, index: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each e's gradient and first value, and its cost's first and second derivative."""
        rows, pieces = np.divmod(index, self._n_pieces)
        on_device = torch.from_numpy(rows).to(self._limit.device)
        target = self._envelope.target[on_device]
        slopes = self._loss.linear(torch.ones_like(target), target).numpy(force=True)
        slopes = slopes[np.arange(len(rows)), pieces, None] * (self._spread / self._unit)
        gradients = slopes * self._design.take(on_device).numpy(force=True)
        return gradients, self._first[index], *self._charges(rows)

    def _charges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = self._weight[rows] * (self.gamma * self._unit**2 / self._loss_unit)
        if not isinstance(self._envelope.loss, BinaryLogLoss):
            return 2 * scale * self._edge[rows], 2 * scale
        # The log loss is expanded where the row is, or for a row inside its bound, at the bound.
        beyond = self._first[rows].clip(min=0)
        logit = self._edge[rows] + beyond
        slope = scale * expit(logit)
        curvature = slope * expit(-logit)
        return slope - curvature * beyond, curvature

    def slope_along(self) -> Callable[[float], float]:
        """Return the derivative of the bound's cost, from the anchor to the last step."""
        index = self.near
        if self.is_soft:
            index = np.flatnonzero((self._at_anchor > 0) | (self._last > 0))
        start, rise = self._at_anchor[index], self._last[index] - self._at_anchor[index]
        if not self.is_soft:
            return lambda share: self.prices @ rise
        price, curvature = self._charges(index // self._n_pieces)
        return lambda share: ((e := start + share * rise) > 0) * (price + curvature * e) @ rise

    def move_anchor(self, share: float) -> None:
        start, end = map(torch.from_numpy, (self._at_anchor, self._last))
        self._at_anchor = start.lerp(end, share).numpy()

    def is_inside(self, noise: float) -> bool:
        """Say whether errors of this size in the outputs leave every row on its side."""
        room = 2 * noise / (self._gain * self._spread)
        is_close = (self._last > -room) & ~self._fails
        if self.is_soft:  # Rows that pay the full price are outside.
            is_close[self.near] &= self._last[self.near] < room
        return not is_close.any()

    def multipliers(self) -> Tensor:
        """Return μ for each row of a soft bound, and for each piece of a hard one."""
        rows, mu = self.near // self._n_pieces, self.gamma * self._fails
        if self.is_soft:
            # Inside the margin the loss is a little less steep than at the bound.
            price, curvature = self._charges(rows)
            shares = self.prices / np.maximum(price + curvature * self._last[self.near], price / 2)
            near = self.gamma * np.where(shares > 1 - 1e-9, 1.0, shares)
        else:
            near = self.prices * (self._loss_unit / self._unit) / self._weight[rows]
        mu[self.near] = near
        tight = np.flatnonzero((self._last >= -self._tight) & (self._last <= self._tight))
        if len(tight) > np.count_nonzero((near > 0) & (near < self._envelope.gamma)):
            self._share_among_twins(mu, tight)
        by_piece = torch.from_numpy(mu.reshape(-1, self._n_pieces)).to(self._limit.device)
        return row_sum(by_piece) if self.is_soft else by_piece

    def _share_among_twins(self, mu: np.ndarray, tight: np.ndarray) -> None:
        """Give equal inequalities equal multipliers, where an active set has charged just one."""
        probe = np.random.default_rng(0).standard_normal(self._design.size)
        parts = (self.table(tight[block]) for block in blocks(len(tight), self._design.size))
        keys = np.concatenate([gradients @ probe for gradients, *_ in parts])
        order = np.argsort(keys)
        groups = np.r_[0, np.cumsum(np.diff(keys[order]) > 1e-11 * np.abs(keys).max())]
        tight = tight[order]
        weight = self._weight[tight // self._n_pieces]
        shared = np.bincount(groups, weight * mu[tight]) / np.bincount(groups, weight)
        mu[tight] = np.minimum(shared, self._envelope.gamma)[groups]
