"""A model on small boxes, as polynomials whose errors include the rounding of `predict`."""

import math
from collections.abc import Iterator, Mapping
from functools import singledispatch
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.additive import Line, SplineExpansion
from skeverywhere._forms.base import Form, Unread
from skeverywhere._forms.formula.intervals import Interval
from skeverywhere._forms.polynomial import (
    LARGEST_N_TERMS,
    ChebyshevSeries,
    Monomials,
    PolynomialBound,
    growth,
)
from skeverywhere._forms.single_line import EPS32, SingleLine
from skeverywhere._forms.spline_basis import CurveBasis

OTHER_MODEL = "An error is proved only for a linear model, a Polynomial or a Spline of numbers."


class Patch(NamedTuple):
    """Boxes of a model's inputs. Each input is center + radius·τ, for some τ in [−1, 1]."""

    center: np.ndarray  # (n_inputs, n_boxes)
    radius: np.ndarray  # It is negative where the input falls as its column rises.
    span: Interval


class Piece(NamedTuple):
    """One summand of a model: it is within `error` of Σ coef·τ^exponent."""

    exponents: np.ndarray  # (n_terms, n_inputs)
    coef: np.ndarray  # (n_terms, n_boxes)
    error: np.ndarray  # (n_boxes,)
    blame: np.ndarray  # (n_inputs, n_boxes)


class Pieces:
    """Expands weights·f. This one is for a line."""

    breaks: Mapping[int, np.ndarray] = MappingProxyType({})  # Of inputs, between polynomials.
    work = 0  # For a box, in steps of a formula on one term of a Taylor model.

    def __init__(self, form: Line, weights: np.ndarray, eps: float = EPS) -> None:
        self._coef = weights @ np.column_stack([form.intercept, form.coef])
        self._eps = eps  # Of the numbers in which `predict` computes.

    def __call__(self, patch: Patch) -> Iterator[Piece]:
        intercept, slopes = self._coef[0], self._coef[1:]
        coef = np.vstack([intercept + slopes @ patch.center, slopes[:, None] * patch.radius])
        size = abs(intercept) + abs(slopes) @ (abs(patch.center) + abs(patch.radius))
        exponents = np.eye(len(coef), len(slopes), -1, dtype=int)
        error = (len(coef) + 2) * self._eps * size
        yield Piece(exponents, coef, error, np.zeros_like(patch.center))


class PolynomialPieces(Pieces):
    def __init__(self, form: ChebyshevSeries, weights: np.ndarray) -> None:
        basis, coef, size = form.combined(weights)
        # The sums over the terms, here and in predict. Then for each term Chebyshev's recurrence,
        # the rounding of its argument, and the sums that give its derivatives.
        n_roundings = 2 * len(coef) + 4 + 4 * basis.degrees * (basis.degrees + basis.degrees[-1])
        self._series = PolynomialBound(form, basis, coef, EPS * n_roundings * size)
        self.work = len(coef) * (10 + len(coef) // 50)

    def __call__(self, patch: Patch) -> Iterator[Piece]:
        series, form = self._series, self._series.form
        basis: Monomials = series.basis
        center, radius = (patch.center.T - form.center) / form.scale, patch.radius.T / form.scale
        coef = series.coefficients(center) * basis.powers(radius)
        excess = (np.maximum(abs(center) - 1, 0) + abs(radius)) * series.is_used
        reach = 1 + excess.max(axis=1) + 8 * EPS * (1 + excess.max(axis=1))
        error = np.polyval(series.error_by_degree[::-1], growth(reach))
        blame = (error - series.error_by_degree.sum()) * (excess.max(axis=1) == excess.T)
        yield Piece(basis.exponents, coef, error, blame)


class Local(NamedTuple):
    """The B-splines of one input that are not zero at the centre of each box."""

    first: np.ndarray  # (n_boxes,): the index of the first.
    coef: np.ndarray  # (n_boxes, n_powers, n_bsplines), in τ.
    growth: np.ndarray  # A bound on the sum of those coefficients' magnitudes.
    spill: np.ndarray  # What the box's parts beyond their piece may add, as a share of that.


class SplinePieces(Pieces):
    def __init__(self, form: SplineExpansion, weights: np.ndarray) -> None:
        features, coef = form.features, weights @ form.coef
        self._bases = bases = [basis for basis in features.bases if isinstance(basis, CurveBasis)]
        self.breaks = {i: np.unique(basis.knots) for i, basis in enumerate(bases)}
        self._intercept = float(weights @ form.intercept)
        self._effects = []  # The inputs, the weights on their B-splines, and a bound on those.
        for (inputs, shape, scale), span in zip(features.effects, features.spans, strict=True):
            tensor = scale * coef[span].reshape(shape)
            sizes = abs(tensor)
            for i, rank in zip(inputs, shape, strict=True):
                rows = bases[i].coefficients[:, :rank]
                tensor = np.tensordot(tensor, rows, (0, 1))
                sizes = np.tensordot(sizes, abs(rows), (0, 1))
            if sizes.any():
                self._effects.append((inputs, tensor, sizes.max()))
        self._n_sums = len(coef) + 4
        cells = (math.prod(bases[i].degree + 1 for i in each[0]) for each in self._effects)
        self.work = sum(1000 + 20 * n for n in cells)

    def __call__(self, patch: Patch) -> Iterator[Piece]:
        n_inputs, n_boxes = patch.center.shape
        constant = np.full((1, n_boxes), self._intercept)
        none = np.zeros((1, n_inputs), dtype=int)
        yield Piece(none, constant, EPS * abs(constant[0]), np.zeros((n_inputs, n_boxes)))
        used = {i for inputs, _, _ in self._effects for i in inputs}
        local = {i: _local(self._bases[i], patch, i) for i in used}
        for inputs, tensor, size in self._effects:
            shape = [self._bases[i].degree + 1 for i in inputs]
            ranks = np.indices(shape).reshape(len(shape), -1)
            coef = tensor[tuple(local[i].first[:, None] + ranks[k] for k, i in enumerate(inputs))]
            for i, length in zip(inputs, shape, strict=True):  # Each goes from first to last.
                coef = (local[i].coef @ coef.reshape(n_boxes, length, -1)).transpose(0, 2, 1)
            exponents, blame = none.repeat(ranks.shape[1], axis=0), np.zeros((n_inputs, n_boxes))
            exponents[:, inputs] = ranks.T
            sizes = size * np.prod([local[i].growth for i in inputs], axis=0)
            # The sums over the features, and de Boor's recurrence, here and in predict.
            rounding = (self._n_sums + 16 * sum(shape)) * EPS
            spill = np.zeros(n_boxes)
            for i in inputs:
                spill += (1 + spill) * local[i].spill
                blame[i] = sizes * (local[i].spill + rounding * (1 - 1 / local[i].growth))
            error = sizes * (spill + rounding * (1 + spill))
            yield Piece(exponents, coef.reshape(n_boxes, -1).T, error, blame)


def _local(basis: CurveBasis, patch: Patch, i: int) -> Local:
    knots, degree = basis.knots, basis.degree
    center, radius = patch.center[i], patch.radius[i]
    breaks = knots[degree:-degree]
    inside = center.clip(breaks[0], breaks[-1])
    first = (np.searchsorted(breaks, inside, side="right") - 1).clip(0, len(breaks) - 2)

    coef = np.zeros((degree + 1, degree + 1, len(center)))  # By B-spline, and power of x − inside.
    coef[0, 0] = 1
    for p in range(1, degree + 1):  # De Boor's recurrence.
        carry = np.zeros_like(coef[0])
        for r in range(p):
            left, right = knots[first + degree + r + 1 - p], knots[first + degree + r + 1]
            part = coef[r] / (right - left)
            raised = np.roll(part, 1, axis=0)
            coef[r], carry = (
                carry + (right - inside) * part - raised,
                (inside - left) * part + raised,
            )
        coef[p] = carry
    beyond = center - inside  # Out there it is a line, or a constant.
    coef[:, 2 if basis.continues else 1 :, beyond != 0] = 0
    coef[:, 0] += beyond * coef[:, 1]
    coef *= radius ** np.arange(degree + 1)[:, None]

    widths, ends = np.diff(breaks), np.r_[-np.inf, -np.inf, breaks, np.inf, np.inf]
    size = (1 + 2 * (abs(radius) + abs(beyond) * basis.continues) / widths[first]) ** degree
    piece = first + 2 + np.sign(beyond).astype(int)  # It runs from ends[piece] to the next.
    low, high, spill = patch.span.low[i], patch.span.high[i], np.zeros(len(center))
    for at, over, room in (
        (piece, ends[piece] - low, ends[piece - 1] <= low),
        (piece + 1, high - ends[piece + 1], high <= ends[piece + 2]),
    ):
        sides = 2 * np.maximum(over, 0) / widths.take([at - 3, at - 2], mode="clip")
        # At an inner knot only the highest derivative jumps. At an outer one, any may.
        is_outer = (at == 2) | (at == len(breaks) + 1)
        jump = np.where(is_outer, np.expm1(degree * np.log1p(sides)), sides**degree).sum(axis=0)
        spill += np.where(room, np.minimum(jump, 2), 2)
    if basis.continues:
        overhang = np.maximum([breaks[0] - low, high - breaks[-1]], 0) / widths[[0, -1], None]
        spill += (spill > 0) * 2 * degree * overhang.sum(axis=0)
    return Local(first, coef.transpose(2, 1, 0), size, spill)


@singledispatch
def pieces_of(form: Form, weights: np.ndarray) -> Pieces | str:
    """Return the expansions of weights·f, or why there are none. One weight is ±1, and others 0."""
    return OTHER_MODEL


@pieces_of.register
def _(form: Unread, weights: np.ndarray) -> Pieces | str:
    return form.reason


@pieces_of.register
def _(form: Line, weights: np.ndarray) -> Pieces | str:
    return Pieces(form, weights)


@pieces_of.register
def _(form: SingleLine, weights: np.ndarray) -> Pieces | str:
    return Pieces(form, weights, EPS32)


@pieces_of.register
def _(form: ChebyshevSeries, weights: np.ndarray) -> Pieces | str:
    if len(form.exponents) >= LARGEST_N_TERMS:
        return f"An error is proved only for a polynomial of up to {LARGEST_N_TERMS:,} terms."
    return PolynomialPieces(form, weights)


@pieces_of.register
def _(form: SplineExpansion, weights: np.ndarray) -> Pieces | str:
    is_numeric = all(isinstance(basis, CurveBasis) for basis in form.features.bases)
    return SplinePieces(form, weights) if is_numeric else OTHER_MODEL
