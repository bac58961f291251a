"""Proofs of bounds on a perceptron's output, by linear relaxation of its activations (CROWN)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import nn

from skeverywhere._core.claim import Attempt, Claim, Readout
from skeverywhere._core.domain import Domain
from skeverywhere._core.rows import unwrap_tensor
from skeverywhere.domains.proofs.branch_and_bound import Operator, Progress, branch_and_bound
from skeverywhere.models.mlp import MLPFunction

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
    def __init__(self, low: np.ndarray, high: np.ndarray) -> None: ...

    @staticmethod
    @abstractmethod
    def activate(x: np.ndarray) -> np.ndarray: ...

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

    @staticmethod
    def activate(x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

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

    @staticmethod
    def activate(x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def tangent(self) -> tuple[np.ndarray, np.ndarray]:
        touch = self.low + self.alpha * self.width
        value = np.tanh(touch)
        return 1 - value**2, value - (1 - value**2) * touch

    def favor(self, x: np.ndarray, step: float) -> None:
        target = np.clip((x - self.low) / self.width, 0, 1)
        self.alpha += 0.4 * step * (target - self.alpha)


RELAXATIONS: dict[type, type[Relaxation]] = {nn.ReLU: ReLURelaxation, nn.Tanh: TanhRelaxation}


class Layer(NamedTuple):
    """A hidden layer."""

    matrix: np.ndarray
    bias: np.ndarray
    relaxation: type[Relaxation]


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
    """Try to prove a claim of order 0 about a fitted `MLP`."""
    if max_boxes is None:
        n_weights = sum(parameter.numel() for parameter in function.parameters())
        max_boxes = DEFAULT_WORK // (1000 + n_weights)
        if sum(map(np.any, [*readout.slopes, *readout.tables.values()])) > LARGEST_N_AXES:
            max_boxes = min(max_boxes, 255)
    make_bound = partial(bound, function, claim)
    return branch_and_bound(make_bound, readout, domain, claim, max_boxes, progress)


def bound(function: MLPFunction, claim: Claim, operator: Operator) -> "NetworkBound | str":
    """Bound weights·f, or say why that cannot be done."""
    if claim.order:
        return "no bound is known on a network's derivatives; a Spline would allow a proof"
    layers = [layer for layer in function.module.children() if type(layer) is not nn.Dropout]
    kinds = set(map(type, layers[1::2]))
    is_perceptron = (
        (type(function), type(function.module)) == (MLPFunction, nn.Sequential)
        and set(map(type, layers[::2])) == {nn.Linear}
        and len(layers) % 2 == 1
    )
    if not (is_perceptron and kinds <= RELAXATIONS.keys()):
        return (
            "no bound is known for this network; an MLP with 'relu' or 'tanh' would allow a proof"
        )
    return NetworkBound(function, layers, claim.weights)


class NetworkBound:
    """Bounds on weights·f, for linear layers with an activation between each two."""

    def __init__(self, function: MLPFunction, layers: list[nn.Module], weights: np.ndarray) -> None:
        self.center, self.scale = _array(function.center), _array(function.scale)
        *hidden, (matrix, bias) = [(_array(x.weight), _array(x.bias)) for x in layers[::2]]
        self.hidden = [
            Layer(*pair, RELAXATIONS[type(layer)])
            for pair, layer in zip(hidden, layers[1::2], strict=True)
        ]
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
            units = layer.relaxation.activate(units @ layer.matrix.T + layer.bias)
        return units @ self.output + self.constant

    def upper(self, center: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
        for matrix, bias, relax in self.hidden:
            middle, noise = middle @ matrix.T + bias, noise @ abs(matrix.T)
            slopes = slopes @ matrix.T
            sizes = abs(slopes)
            reach = sizes.sum(axis=0) + noise + TINY
            relaxed = relax(middle - reach, middle + reach)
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
