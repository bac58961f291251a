"""Proofs about a perceptron: of trends by its signs, of bounds by linear relaxation (CROWN)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import nn

from skeverywhere._core.claim import Attempt, Claim, Readout
from skeverywhere._table.columns import unwrap_tensor
from skeverywhere._table.domain import Domain
from skeverywhere.domains.proofs.branch_and_bound import Operator, Progress, branch_and_bound
from skeverywhere.domains.proofs.monotone import Trend, at_peak, follows
from skeverywhere.models.mlp import ACTIVATIONS, MLPFunction
from skeverywhere.models.monotone import MonotonePerceptron

DEFAULT_WORK = 10**9  # Boxes times weights: a few seconds.
TINY = 1e-300
STEPS = (1.0, 0.7, 0.5)  # Of the descent that chooses the tangents.
LARGEST_N_AXES = 10  # With more, only a claim that needs hardly any splitting can be proved.


class Relaxation(ABC):
    """A layer's activations, each on its own range: within `gap` of slope·x + offset.

    Where a unit is convex or concave, any tangent bounds it on one side too, and `alpha` in [0, 1]
    chooses one. An activation must be zero at zero, and have slopes in [0, 1].
    """

    slope: np.ndarray
    offset: np.ndarray
    gap: np.ndarray
    side: np.ndarray  # −1 where tangents lie below, 1 where they lie above, and otherwise 0.
    alpha: np.ndarray

    @abstractmethod
    def tangent(self) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the slope and the offset of the chosen tangent."""

    @abstractmethod
    def favor(self, x: np.ndarray, step: float) -> None:
        """Move towards a tangent that is tight at x."""


class ReLURelaxation(Relaxation):
    """`alpha` is the slope of a line through the kink."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        below, above = np.maximum(-low, 0), np.maximum(high, 0)
        self.width = np.maximum(above + below, TINY)
        self.slope = above / self.width
        self.offset = self.gap = self.slope * below / 2
        self.side, self.alpha = -np.sign(self.gap), self.slope.round()

    def tangent(self) -> tuple[np.ndarray, float]:
        return self.alpha, 0.0

    def favor(self, x: np.ndarray, step: float) -> None:
        self.alpha = np.clip(self.alpha + 4 * step * x / self.width, 0, 1)


class TanhRelaxation(Relaxation):
    """`alpha` is how far along the range the tangent touches."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.width = low, np.maximum(high - low, TINY)
        first, last = np.tanh(low), np.tanh(high)
        self.slope = slope = np.clip((last - first) / self.width, TINY, 1)
        # The offset is extreme at an end, or where the tangent has this slope.
        touch = np.arccosh(1 / np.sqrt(slope))
        inner = [np.minimum(np.maximum(x, low), high) for x in (-touch, touch)]
        offsets = [first - slope * low, last - slope * high]
        offsets += [np.tanh(x) - slope * x for x in inner]
        least, most = reduce(np.minimum, offsets), reduce(np.maximum, offsets)
        self.offset, self.gap = (most + least) / 2, (most - least) / 2
        self.side, self.alpha = 1.0 * (low > 0) - (high < 0), np.full_like(low, 0.5)

    def tangent(self) -> tuple[np.ndarray, np.ndarray]:
        touch = self.low + self.alpha * self.width
        value = np.tanh(touch)
        return 1 - value**2, value - (1 - value**2) * touch

    def favor(self, x: np.ndarray, step: float) -> None:
        target = np.clip((x - self.low) / self.width, 0, 1)
        self.alpha += 0.4 * step * (target - self.alpha)


class MixedRelaxation(Relaxation):
    """Tanh units, and then ReLU units."""

    def __init__(self, low: np.ndarray, high: np.ndarray, n_tanh: int) -> None:
        self.n_tanh = n_tanh
        self.tanh = TanhRelaxation(low[:, :n_tanh], high[:, :n_tanh])
        self.relu = ReLURelaxation(low[:, n_tanh:], high[:, n_tanh:])
        self.slope = np.hstack([self.tanh.slope, self.relu.slope])
        self.offset = np.hstack([self.tanh.offset, self.relu.offset])
        self.gap = np.hstack([self.tanh.gap, self.relu.gap])
        self.side = np.hstack([self.tanh.side, self.relu.side])

    def tangent(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.tanh.tangent(), np.broadcast_arrays(*self.relu.tangent())
        return np.hstack([first[0], second[0]]), np.hstack([first[1], second[1]])

    def favor(self, x: np.ndarray, step: float) -> None:
        self.tanh.favor(x[:, : self.n_tanh], step)
        self.relu.favor(x[:, self.n_tanh :], step)


class Layer(NamedTuple):
    """A layer whose first units are tanh units. To bound it, the rest must be ReLU units."""

    matrix: np.ndarray
    bias: np.ndarray
    n_tanh: int = 0
    activation: type = nn.Identity  # Of the rest.

    @property
    def is_known(self) -> np.ndarray:
        """Which units have an activation that never falls, and that has a relaxation."""
        return (np.arange(len(self.bias)) < self.n_tanh) | (self.activation is nn.ReLU)

    def apply(self, units: np.ndarray) -> np.ndarray:
        x = units @ self.matrix.T + self.bias
        return np.hstack([np.tanh(x[:, : self.n_tanh]), np.maximum(x[:, self.n_tanh :], 0)])

    def relax(self, low: np.ndarray, high: np.ndarray) -> Relaxation:
        if 0 < self.n_tanh < len(self.bias):
            return MixedRelaxation(low, high, self.n_tanh)
        return TanhRelaxation(low, high) if self.n_tanh else ReLURelaxation(low, high)


class Range(NamedTuple):
    """How far a layer's units move on each box, before their activation."""

    reach: np.ndarray  # (n_boxes, n_units)
    sizes: np.ndarray  # (n_inputs, n_boxes, n_units): each input's part in it.
    relaxation: Relaxation


class Line(NamedTuple):
    """What stands in for each unit of a layer, and the weight with which it reaches the output."""

    slope: np.ndarray
    offset: np.ndarray
    weight: np.ndarray


def prove(
    function: MLPFunction,
    readout: Readout,
    domain: Domain,
    claim: Claim,
    max_boxes: int | None = None,
    progress: Progress | None = None,
) -> Attempt:
    """Try to prove a claim about a fitted `MLP`: of order 0, or of order 1 if it is monotone."""
    slack = np.zeros_like(readout.base)
    if (layers := _layers(function)) is not None:
        trend = _trend(function, layers, claim.weights)
        if follows(trend, readout, claim):
            return Attempt.success(domain)
        if claim.order == 0:
            readout, domain, slack = at_peak(trend, readout, domain)
    if max_boxes is None:
        n_weights = sum(parameter.numel() for parameter in function.parameters())
        max_boxes = DEFAULT_WORK // (1000 + n_weights)
        n_axes = len(np.unique(readout.sources[readout.slopes != 0]))
        n_axes += sum((table != table[0]).any() for table in readout.tables.values())
        if n_axes > LARGEST_N_AXES:
            max_boxes = min(max_boxes, 255)
    make_bound = partial(bound, function, claim, slack=slack)
    return branch_and_bound(make_bound, readout, domain, claim, max_boxes, progress)


def bound(
    function: MLPFunction, claim: Claim, operator: Operator, slack: np.ndarray | float = 0.0
) -> "NetworkBound | str":
    """Bound weights·f on boxes widened by `slack`, or say why that cannot be done."""
    if claim.order:
        return "no bound is known on a network's derivatives; a Spline would allow a proof"
    layers = _layers(function)
    if layers is None or not all(layer.is_known.all() for layer in layers[:-1]):
        return (
            "no bound is known for this network; an MLP with 'relu' or 'tanh' would allow a proof"
        )
    return NetworkBound(function, layers, claim.weights, slack)


def _layers(function: MLPFunction) -> list[Layer] | None:
    """Return the layers as they predict, or None unless they are known and all is finite."""
    module = function.module
    if type(function) is not MLPFunction:
        return None
    if type(module) is MonotonePerceptron:
        linear = module.layers()
        kinds = [(n_tanh, type(module.activation)) for n_tanh in module.n_tanh]
    elif type(module) is nn.Sequential:
        steps = [step for step in module if type(step) is not nn.Dropout]
        linear = [(step.weight, step.bias) for step in steps[::2] if type(step) is nn.Linear]
        if len(steps) != 2 * len(linear) - 1:
            return None
        kinds = [(0, type(step)) for step in steps[1::2]]
    else:
        return None
    arrays = [(_array(matrix), _array(bias)) for matrix, bias in linear]
    numbers = [*map(_array, function.buffers()), *chain.from_iterable(arrays)]
    if not (all(np.isfinite(x).all() for x in numbers) and (function.scale > 0).all()):
        return None
    hidden = [
        Layer(matrix, bias, len(bias) if kind is nn.Tanh else n_tanh, kind)
        for (matrix, bias), (n_tanh, kind) in zip(arrays[:-1], kinds, strict=True)
    ]
    return [*hidden, Layer(*arrays[-1])]


def _trend(function: MLPFunction, layers: list[Layer], weights: np.ndarray) -> Trend:
    """Return how weights·f may move with each input, by the signs along every path to it."""
    trend = Trend.of(np.sign(weights) * np.sign(_array(function.spread)))
    trend = trend.chain(Trend.of(layers[-1].matrix))
    for layer in reversed(layers[:-1]):
        if layer.activation not in ACTIVATIONS.values():  # It may even mix the units.
            return Trend.of(np.full(len(function.scale), np.nan))
        turns = (trend.rises | trend.falls) & ~layer.is_known
        trend = Trend(trend.rises | turns, trend.falls | turns).chain(Trend.of(layer.matrix))
    return trend


class NetworkBound:
    """Bounds on weights·f, for linear layers with an activation between each two."""

    def __init__(
        self,
        function: MLPFunction,
        layers: list[Layer],
        weights: np.ndarray,
        slack: np.ndarray | float,
    ) -> None:
        self.center, self.scale = _array(function.center), _array(function.scale)
        self.hidden, self.slack = layers[:-1], slack
        *hidden, (matrix, bias) = [(layer.matrix, layer.bias) for layer in layers]
        spread, baseline = _array(function.spread), _array(function.baseline)
        self.output = (weights * spread) @ matrix
        self.constant = weights @ (baseline + spread * bias)

        # With every sign made positive the network is affine, and bounds all that is added up,
        # here or in predict. The offsets of a relaxation may double it in each layer.
        eps = torch.finfo(function.dtype).eps
        n_sums = len(self.center) + sum(len(bias) for _, bias in hidden) + len(weights) + 16
        rounding = 8 * eps * n_sums * 2.0 ** len(hidden)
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
    ) -> tuple[np.ndarray, np.ndarray, list[Line]]:
        """Replace each unit by a line on its unfavourable side, and maximise what results."""
        gradient, lines = np.tile(self.output, (len(center), 1)), list[Line]()
        upper = np.full(len(center), self.constant)
        for layer, (_, _, relaxed) in zip(self.hidden[::-1], ranges[::-1], strict=True):
            uses_tangent, tangent = relaxed.side * gradient > 0, relaxed.tangent()
            edge = relaxed.offset + np.copysign(relaxed.gap, gradient)
            slope = np.where(uses_tangent, tangent[0], relaxed.slope)
            offset = np.where(uses_tangent, tangent[1], edge)
            lines.insert(0, Line(slope, offset, gradient))
            upper += np.vecdot(gradient, offset + slope * layer.bias)
            gradient = (gradient * slope) @ layer.matrix
        return upper + (gradient * center + abs(gradient) * radius).sum(axis=1), gradient, lines


def _array(tensor: object) -> np.ndarray:
    return np.asarray(unwrap_tensor(tensor), dtype=np.float64)
