"""RBF kernel expansions, which are bounded by Taylor models and the RKHS norm.

The weights of the landmarks are huge and cancel, so a bound on each landmark's term is useless. But
in units of the length scale, no derivative of order n exceeds ‖f‖·√((2n − 1)!!), in any directions.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.spatial.distance import cdist

from skeverywhere._core.digits import EPS
from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.branch_and_bound import Operator, branch_and_bound, prove_constant
from skeverywhere._forms.chebyshev import list_exponents
from skeverywhere._forms.claim import Attempt, Claim, Readout
from skeverywhere._forms.polynomial import Monomials

# The degree of the Taylor model, by the number of inputs that it is in. More inputs are hopeless.
DEGREES = (3, 12, 12, 10, 8, 6, 5, 4, 4)
DEFAULT_MAX_BOXES = 200_000


@dataclass(frozen=True, eq=False)
class KernelExpansion(Form):
    """Σ weights·exp(−‖(x − origin)·scale − landmarks‖²/2) + slopes·x + intercept."""

    origin: np.ndarray  # That of `predict`, since its rounding grows with the distance from there.
    scale: np.ndarray  # (n_inputs,)
    landmarks: np.ndarray  # (n_landmarks, n_inputs)
    weights: np.ndarray  # (n_outputs, n_landmarks)
    sizes: np.ndarray  # The magnitudes that `predict` adds up to each weight.
    slopes: np.ndarray  # (n_outputs, n_inputs)
    intercept: np.ndarray

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        kernel = _kernel((inputs - self.origin) * self.scale, self.landmarks)
        return kernel @ self.weights.T + inputs @ self.slopes.T + self.intercept

    def rounding(self, inputs: np.ndarray) -> float:
        sums = self.sizes.sum(axis=1) + abs(inputs) @ abs(self.slopes.T) + abs(self.intercept)
        return 1e-10 * sums.max()

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        if not (self.sizes[claim.weights != 0].any() or self.slopes[claim.weights != 0].any()):
            return prove_constant(self.intercept, scope.domain, claim)
        make_bound = partial(bound, self, claim, scope.readout)
        return branch_and_bound(make_bound, claim, scope, DEFAULT_MAX_BOXES)


def bound(
    form: KernelExpansion, claim: Claim, readout: Readout, operator: Operator
) -> "KernelBound | str":
    """Bound an operator applied to weights·f, or say why that cannot be done."""
    # An indicator soon has one value in every box, so it is not worth expanding in.
    is_expanded = readout.slopes != 0
    for j, table in readout.tables.items():
        n_steps = np.count_nonzero(np.diff(np.sort(table, axis=0), axis=0), axis=0)
        is_expanded[readout.inputs(j)] = n_steps > 1
    is_expanded[operator.fixed] = False
    if is_expanded.sum() >= len(DEGREES):
        return (
            f"a kernel model of {is_expanded.sum()} numeric columns needs too many boxes; about 4 "
            "columns, or a Spline, would allow a proof"
        )
    return KernelBound(form, claim, operator, is_expanded)


class KernelBound:
    """Bounds on a derivative of Σ weights·exp(−‖u − landmarks‖²/2), with u in length scales."""

    def __init__(
        self, form: KernelExpansion, claim: Claim, operator: Operator, is_expanded: np.ndarray
    ) -> None:
        landmarks, self.origin, self.scale = form.landmarks, form.origin, form.scale
        nodes = (operator.nodes - self.origin[operator.fixed]) * self.scale[operator.fixed]
        self.extent = _length(landmarks).max() + _length(nodes).max()
        self.n_sums = 2 * len(landmarks) + len(self.origin) + len(claim.weights) + 500
        weights, sizes = claim.weights @ form.weights, abs(claim.weights) @ form.sizes

        self.order = int(operator.orders.sum())
        coef = operator.coef * np.prod(self.scale**operator.orders)
        self.constant = 0.0
        if claim.order == 0:
            rounding = (len(claim.weights) + 4) * EPS * abs(claim.weights) @ abs(form.intercept)
            self.constant = claim.weights @ form.intercept + rounding
        if len(operator.fixed):
            rounding = self._rounding(self.extent)
            norm = _norm(landmarks, weights, rounding) + rounding * sizes.sum()
            self.constant = (
                abs(coef).sum() * norm * (self.scale[operator.fixed] @ operator.node_error)
            )
        self.slopes, self.slope_errors = np.zeros((2, len(self.origin)))
        self._add_line(form.slopes, claim, operator)

        # The kernel is a product over the inputs, so those that are fixed join the weights.
        factors = _kernel(landmarks[:, operator.fixed], nodes)
        self.weights, self.sizes = weights * (factors @ coef), sizes * (factors @ abs(coef))
        self.free = np.setdiff1d(np.arange(len(is_expanded)), operator.fixed)
        self.landmarks = landmarks[:, self.free]
        self.is_expanded, self.orders = is_expanded[self.free], operator.orders[self.free]
        self.norm = _norm(self.landmarks, self.weights, self._rounding(self.extent))

        n_expanded = int(is_expanded.sum())
        self.degree = DEGREES[n_expanded]
        self.series = Monomials(list_exponents([self.degree] * n_expanded, self.degree))
        self.model = Monomials(
            self.series.exponents[self.series.degrees <= self.degree - self.order]
        )
        raised = self.model.exponents + self.orders[self.is_expanded]
        self.raised = self.series.find(raised)
        self.multiples = (_factorials(raised) / _factorials(self.model.exponents))[:, None]
        powers = self.series.powers(self.landmarks[:, self.is_expanded])
        self.moments = powers * self.weights / _factorials(self.series.exponents)[:, None]

    def _add_line(self, coef: np.ndarray, claim: Claim, operator: Operator) -> None:
        """Keep the line's slopes for a bound on values. A derivative of it is a constant."""
        slopes, errors = claim.weights @ coef, self.n_sums * EPS * abs(claim.weights) @ abs(coef)
        if claim.order == 0:
            self.slopes, self.slope_errors = slopes, errors
        elif len(fixed := operator.fixed):
            steps = operator.nodes - operator.nodes[0]
            noise = abs(steps) @ errors[fixed] + abs(slopes[fixed]) @ operator.node_error
            self.constant += operator.coef @ steps @ slopes[fixed] + abs(operator.coef) @ noise
        elif claim.order == 1:
            factors = operator.coef * operator.orders
            self.constant += factors @ slopes + abs(factors) @ errors

    def values(self, points: np.ndarray) -> np.ndarray:
        line = points @ self.slopes
        points = ((points - self.origin) * self.scale)[:, self.free]
        kernel = _kernel(points, self.landmarks)
        for i in np.flatnonzero(self.orders):
            gaps = self.landmarks[:, i] - points[:, i, None]
            kernel *= gaps if self.order == 1 else gaps**2 - 1
        return kernel @ self.weights + line + self.constant

    def upper(self, center: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        line = center @ self.slopes + (abs(center) + radius) @ self.slope_errors
        slopes = (self.slopes / self.scale)[self.free]
        center = ((center - self.origin) * self.scale)[:, self.free]
        radius = (radius * self.scale)[:, self.free]
        radius += 4 * EPS * (radius + abs(center))
        kernel = _kernel(self.landmarks, center)
        inside, outside = radius[:, self.is_expanded], radius[:, ~self.is_expanded]
        coef = self._expand(self.moments @ kernel, center[:, self.is_expanded])
        coef = coef[self.raised] * self.multiples
        coef[self.model.degrees == 1] += slopes[self.is_expanded, None]
        upper, blame = self.model.upper(coef, inside)
        upper += line + outside @ abs(slopes[~self.is_expanded])

        n = self.degree + 1 - self.order
        remainder = self._largest(self.degree + 1) * _length(inside) ** n / math.factorial(n)
        upper += remainder + self._largest(self.order + 1) * _length(outside)
        looseness = np.zeros((len(center), len(self.origin)))
        looseness[:, self.free] = (self._largest(self.order + 1) + abs(slopes)) * radius
        shares = inside**2 / np.maximum(_length(inside)[:, None] ** 2, np.finfo(float).tiny)
        looseness[:, self.free[self.is_expanded]] = blame + n * remainder[:, None] * shares

        # With every sign made positive, the series in `_expand` sums to at most exp(reach·‖t‖).
        reach = self.extent + _length(center) + _length(radius)
        size = (self.sizes @ kernel) * np.exp(reach * _length(radius)) * (reach + 1) ** self.order
        return upper + self._rounding(reach) * size + self.constant, looseness

    def _expand(self, coef: np.ndarray, center: np.ndarray) -> np.ndarray:
        """Return the Taylor coefficients of f at each centre c, from those of a factor of it.

        f(c + t) = exp(−c·t − ‖t‖²/2)·Σ weights·k(c, z)·exp(z·t), over the landmarks z.
        """
        for c, shifts in zip(center.T, self._shifts, strict=True):
            before, previous, hermite = coef.copy(), np.zeros_like(c), np.ones_like(c)
            for n, (terms, lowered) in enumerate(shifts, start=1):
                previous, hermite = hermite, -(c * hermite + previous) / n
                coef[terms] += hermite * before[lowered]
        return coef

    @cached_property
    def _shifts(self) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """For each axis and each n from 1, the terms that t^n divides, and the quotients."""
        shifts = []
        for axis, exponents in enumerate(self.series.exponents.T):
            multiples = {n: np.flatnonzero(exponents >= n) for n in range(1, self.degree + 1)}
            shifts.append([(at, self.series.lower(at, axis, n)) for n, at in multiples.items()])
        return shifts

    def _largest(self, order: int) -> float:
        """Return a bound on every derivative of this order."""
        return self.norm * math.sqrt(math.prod(range(1, 2 * order, 2)))

    def _rounding(self, reach: np.ndarray) -> np.ndarray:
        """Return the relative error of a landmark's term, here plus in predict.

        Both sum over the landmarks and the features, and both round a squared distance.
        """
        return EPS * (self.n_sums + (len(self.origin) + 8) * (reach + 1) ** 2)


def _kernel(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    squares = cdist(rows, columns, "sqeuclidean")
    return np.exp(np.multiply(squares, -0.5, out=squares), out=squares)


def _norm(landmarks: np.ndarray, weights: np.ndarray, rounding: np.ndarray) -> float:
    """Return a bound on the RKHS norm, with room for the rounding of the remainder."""
    kernel = _kernel(landmarks, landmarks)
    square = weights @ kernel @ weights + 2 * rounding * (abs(weights) @ kernel @ abs(weights))
    return math.sqrt(square) * (1 + 1e-9)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=1)


def _factorials(exponents: np.ndarray) -> np.ndarray:
    return np.array([math.prod(map(math.factorial, row)) for row in exponents], dtype=float)
