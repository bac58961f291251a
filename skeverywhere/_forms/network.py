"""Perceptrons. Their signs prove trends, and a linear relaxation (CROWN) proves bounds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.branch_and_bound import Operator, branch_and_bound
from skeverywhere._forms.claim import Attempt, Claim
from skeverywhere._forms.relaxations import (
    TINY,
    MixedRelaxation,
    Relaxation,
    ReLURelaxation,
    TanhRelaxation,
)
from skeverywhere._forms.signs import Trend, at_peak, follows

DEFAULT_WORK = 10**9  # Boxes times weights: a few seconds.
STEPS = (1.0, 0.7, 0.5)  # Of the descent that chooses the tangents.
LARGEST_N_AXES = 10  # With more, only a claim that needs hardly any splitting can be proved.
UNKNOWN_NETWORK = (
    "no bound is known for this network; an MLP with 'relu' or 'tanh' would allow a proof"
)


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


class Layer(NamedTuple):
    """A layer whose first units are tanh units. To bound it, the rest must be ReLU units."""

    matrix: np.ndarray
    bias: np.ndarray
    n_tanh: int = 0
    activation: Callable[[np.ndarray], np.ndarray] = np.asarray  # Of each of the rest, by itself.

    @property
    def is_known(self) -> np.ndarray:
        """Which units have an activation that never falls, and that has a relaxation."""
        return (np.arange(len(self.bias)) < self.n_tanh) | (self.activation is relu)

    def apply(self, units: np.ndarray) -> np.ndarray:
        x = units @ self.matrix.T + self.bias
        return np.hstack([np.tanh(x[:, : self.n_tanh]), self.activation(x[:, self.n_tanh :])])

    def relax(self, low: np.ndarray, high: np.ndarray) -> Relaxation:
        if 0 < self.n_tanh < len(self.bias):
            return MixedRelaxation(low, high, self.n_tanh)
        return TanhRelaxation(low, high) if self.n_tanh else ReLURelaxation(low, high)


class Range(NamedTuple):
    """How far a layer's units move on each box, before their activation."""

    reach: np.ndarray  # (n_boxes, n_units)
    sizes: np.ndarray  # (n_inputs, n_boxes, n_units): each input's part in it.
    relaxation: Relaxation


class StandIn(NamedTuple):
    """What stands in for each unit of a layer, and the weight with which it reaches the output."""

    slope: np.ndarray
    offset: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class Perceptron(Form):
    """baseline + spread·layers((x − center)/scale), where all is finite and `scale` is positive."""

    center: np.ndarray
    scale: np.ndarray
    layers: list[Layer]  # The last has no activation.
    spread: float
    baseline: np.ndarray
    eps: float  # Of the precision in which it predicts.

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        units = (inputs - self.center) / self.scale
        for layer in self.layers:
            units = layer.apply(units)
        return self.baseline + self.spread * units

    def rounding(self, inputs: np.ndarray) -> float:
        return 1e3 * self.eps * (abs(self.outputs(inputs)).max() + abs(self.spread))

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        trend, readout = self._trend(claim.weights), scope.readout
        if follows(trend, readout, claim):
            return Attempt.success(scope.domain)
        slack = np.zeros_like(readout.base)
        if claim.order == 0:
            readout, domain, slack = at_peak(trend, readout, scope.domain)
            scope = replace(scope, readout=readout, domain=domain)
        n_weights = sum(layer.matrix.size + layer.bias.size for layer in self.layers)
        n_axes = len(np.unique(readout.sources[readout.slopes != 0]))
        n_axes += sum((table != table[0]).any() for table in readout.tables.values())
        max_boxes = DEFAULT_WORK // (1000 + n_weights)
        max_boxes = min(max_boxes, 255) if n_axes > LARGEST_N_AXES else max_boxes
        return branch_and_bound(partial(bound, self, claim, slack=slack), claim, scope, max_boxes)

    def extends(self, claim: Claim, scope: Scope, *, along: bool) -> bool:
        return follows(self._trend(claim.weights), scope.readout, claim)

    def _trend(self, weights: np.ndarray) -> Trend:
        """Return how weights·f may move with each input, by the signs along every path to it."""
        trend = Trend.of(np.sign(weights) * np.sign(self.spread))
        trend = trend.chain(Trend.of(self.layers[-1].matrix))
        for layer in reversed(self.layers[:-1]):
            turns = (trend.rises | trend.falls) & ~layer.is_known
            trend = Trend(trend.rises | turns, trend.falls | turns).chain(Trend.of(layer.matrix))
        return trend


def bound(
    form: Perceptron, claim: Claim, operator: Operator, slack: np.ndarray | float = 0.0
) -> "NetworkBound | str":
    """Bound weights·f on boxes widened by `slack`, or say why that cannot be done."""
    if claim.order:
        return "no bound is known on a network's derivatives; a Spline would allow a proof"
    if not all(layer.is_known.all() for layer in form.layers[:-1]):
        return UNKNOWN_NETWORK
    return NetworkBound(form, claim.weights, slack)


class NetworkBound:
    """Bounds on weights·f, for linear layers with an activation between each two."""

    def __init__(self, form: Perceptron, weights: np.ndarray, slack: np.ndarray | float) -> None:
        self.center, self.scale = form.center, form.scale
        self.hidden, self.slack = form.layers[:-1], slack
        *hidden, (matrix, bias) = [(layer.matrix, layer.bias) for layer in form.layers]
        spread, baseline = form.spread, form.baseline
        self.output = (weights * spread) @ matrix
        self.constant = weights @ (baseline + spread * bias)

        # With every sign made positive the network is affine, and bounds all that is added up,
        # here or in predict. The offsets of a relaxation may double it in each layer.
        n_sums = len(self.center) + sum(len(bias) for _, bias in hidden) + len(weights) + 16
        rounding = 8 * form.eps * n_sums * 2.0 ** len(hidden)
        self.error_slopes = rounding * abs(weights * spread) @ abs(matrix)
        self.error = rounding * abs(weights) @ (abs(baseline) + abs(spread * bias))
        for matrix, bias in reversed(hidden):
            self.error += self.error_slopes @ abs(bias)
            self.error_slopes = self.error_slopes @ abs(matrix)

    def values(self, points: np.ndarray) -> np.ndarray:
        units = (points - self.center) / self.scale
        for layer in self.hidden:
            units = layer.apply(units)
        return units @ self.output + self.constant

    def upper(self, center: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        radius = radius + self.slack
        parts = [
            self._upper((center[block] - self.center) / self.scale, radius[block] / self.scale)
            for block in gen_batches(len(center), 128)  # These stay in the cache.
        ]
        upper, looseness = map(np.concatenate, zip(*parts, strict=True))
        return upper, looseness

    def _upper(self, center: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ranges = list(self._forward(center, radius))
        upper, gradient, lines = self._backward(ranges, center, radius)
        looseness = 0.05 * abs(gradient) * radius
        for unit, line in zip(ranges, lines, strict=True):
            loss = abs(line.weight) * unit.relaxation.gap / unit.reach
            looseness += np.einsum("ibu,bu->bi", unit.sizes, loss)
        for step in STEPS:
            # Tighten the bound at the corner where it peaks.
            x = center + np.sign(gradient) * radius
            for layer, unit, line in zip(self.hidden, ranges, lines, strict=True):
                x = x @ layer.matrix.T + layer.bias
                unit.relaxation.favor(x, step)
                x = line.slope * x + line.offset
            other, gradient, lines = self._backward(ranges, center, radius)
            upper = np.minimum(upper, other)
        return upper + self.error + (abs(center) + radius) @ self.error_slopes, looseness

    def _forward(self, center: np.ndarray, radius: np.ndarray) -> Iterator[Range]:
        """Follow each unit as middle + Σ_i slopes[i]·t_i ± noise, for t in [−1, 1]."""
        middle, noise = center, np.zeros_like(center)
        slopes = np.eye(len(self.center))[:, None] * radius  # (n_inputs, n_boxes, n_units)
        for layer in self.hidden:
            matrix, bias = layer.matrix, layer.bias
            middle, noise = middle @ matrix.T + bias, noise @ abs(matrix.T)
            slopes = slopes @ matrix.T
            sizes = abs(slopes)
            reach = sizes.sum(axis=0) + noise + TINY
            relaxed = layer.relax(middle - reach, middle + reach)
            yield Range(reach, sizes, relaxed)
            middle = relaxed.slope * middle + relaxed.offset
            noise = relaxed.slope * noise + relaxed.gap
            slopes *= relaxed.slope

    def _backward(
        self, ranges: list[Range], center: np.ndarray, radius: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[StandIn]]:
        """Replace each unit by a line on its unfavourable side, and maximise what results."""
        gradient, lines = np.tile(self.output, (len(center), 1)), list[StandIn]()
        upper = np.full(len(center), self.constant)
        for layer, (_, _, relaxed) in zip(self.hidden[::-1], ranges[::-1], strict=True):
            uses_tangent, tangent = relaxed.side * gradient > 0, relaxed.tangent()
            edge = relaxed.offset + np.copysign(relaxed.gap, gradient)
            slope = np.where(uses_tangent, tangent[0], relaxed.slope)
            offset = np.where(uses_tangent, tangent[1], edge)
            lines.insert(0, StandIn(slope, offset, gradient))
            upper += np.vecdot(gradient, offset + slope * layer.bias)
            gradient = (gradient * slope) @ layer.matrix
        return upper + (gradient * center + abs(gradient) * radius).sum(axis=1), gradient, lines
