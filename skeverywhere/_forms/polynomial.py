"""Polynomials, which are bounded by their Taylor expansion at the centre of each box."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from skeverywhere._core.digits import EPS
from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.branch_and_bound import Operator, branch_and_bound, prove_constant
from skeverywhere._forms.chebyshev import chebyshev_products
from skeverywhere._forms.claim import Attempt, Claim

LARGEST_DEGREE, LARGEST_N_TERMS = 100, 2000
DEFAULT_WORK = 5 * 10**8  # Boxes times terms: about ten seconds.


@dataclass(frozen=True, eq=False)
class ChebyshevSeries(Form):
    """Σ coef·Π T_exponent((x − center)/scale) + intercept."""

    center: np.ndarray  # (n_inputs,)
    scale: np.ndarray  # (n_inputs,)
    exponents: np.ndarray  # (n_terms, n_inputs)
    coef: np.ndarray  # (n_outputs, n_terms)
    sizes: np.ndarray  # The magnitudes that `predict` adds up to each coefficient.
    intercept: np.ndarray

    def _terms(self, inputs: np.ndarray) -> np.ndarray:
        return chebyshev_products((inputs - self.center) / self.scale, self.exponents).T

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        return self._terms(inputs) @ self.coef.T + self.intercept

    def rounding(self, inputs: np.ndarray) -> float:
        return 1e-9 * ((1 + abs(self._terms(inputs))) @ self.sizes.T + abs(self.intercept)).max()

    def combined(self, weights: np.ndarray) -> tuple["Monomials", np.ndarray, np.ndarray]:
        """Return the terms of weights·f, the constant too, with their coefficients and sizes."""
        exponents, coef, size = self.exponents, weights @ self.coef, abs(weights) @ self.sizes
        if exponents[0].any():
            exponents = np.insert(exponents, 0, 0, axis=0)
            coef, size = np.append(0.0, coef), np.append(0.0, size)
        coef[0] += weights @ self.intercept
        size[0] += abs(weights) @ abs(self.intercept)
        return Monomials(exponents), coef, size

    def check_provable(self) -> None:
        n_terms, degree = len(self.exponents), self.exponents.sum(axis=1).max()
        if degree > LARGEST_DEGREE or n_terms >= LARGEST_N_TERMS:
            raise ValueError(
                f"A requirement can be proved of a polynomial up to degree {LARGEST_DEGREE} and "
                f"{LARGEST_N_TERMS:,} terms, and this one has degree {degree} and {n_terms:,} "
                "terms. Lower the degree, pass fewer columns, or use Spline."
            )

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        if not self.coef[claim.weights != 0].any() and claim.order == 0:
            return prove_constant(self.intercept, scope.domain, claim)
        n_terms = len(self.exponents)
        max_boxes = DEFAULT_WORK // (100 + n_terms + n_terms**2 // 500)
        return branch_and_bound(partial(bound, self, claim), claim, scope, max_boxes)


class Monomials:
    """The powers t^β for a set of exponents β, lowest first, that holds all those below each."""

    def __init__(self, exponents: np.ndarray) -> None:
        self.exponents = exponents
        self.degrees = exponents.sum(axis=1)
        self._positions = {row.tobytes(): i for i, row in enumerate(exponents)}
        self._is_even = (exponents % 2 == 0).all(axis=1) & (self.degrees > 0)
        is_square = self._is_even & (self.degrees == 2)
        self._squares = np.flatnonzero(is_square)
        self._roots = self.find(exponents[is_square] // 2)
        # A linear term is bounded exactly, so it has little say in where to split.
        self._blame = (exponents * np.where(self.degrees == 1, 0.05, 1.0)[:, None]).T
        # Each monomial is its parent times its first axis.
        self.axes = np.array([0, *(np.flatnonzero(row)[0] for row in exponents[1:])])
        self.parents = np.append(0, self.lower(np.arange(1, len(exponents)), self.axes[1:], 1))

    def find(self, exponents: np.ndarray) -> np.ndarray:
        rows = exponents.astype(self.exponents.dtype)
        return np.array([self._positions[row.tobytes()] for row in rows], dtype=int)

    def lower(self, terms: np.ndarray, axis: np.ndarray | int, by: int) -> np.ndarray:
        """Return the positions of these terms with a lower exponent on an axis."""
        exponents = self.exponents[terms]
        exponents[np.arange(len(terms)), axis] -= by
        return self.find(exponents)

    def powers(self, points: np.ndarray) -> np.ndarray:
        """Return every monomial at every point, of shape (n_terms, n_points)."""
        powers = np.ones((len(self.exponents), len(points)))
        for degree in range(1, self.degrees[-1] + 1):
            terms = slice(*np.searchsorted(self.degrees, [degree, degree + 1]))
            powers[terms] = powers[self.parents[terms]] * points.T[self.axes[terms]]
        return powers

    def upper(self, coef: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bound Σ coef[β]·t^β for |t| ≤ radius, and say how much each axis loosens the bound."""
        terms = coef * self.powers(radius)
        sizes = abs(terms)
        looseness = (self._blame @ sizes).T
        # Each axis's parabola b·s + a·s² is maximised exactly, for s in [0, 1].
        a, b = terms[self._squares], sizes[self._roots]
        peak = np.divide(b, -2 * a, out=np.ones_like(b), where=b < -2 * a)
        sizes[self._is_even] = np.maximum(terms[self._is_even], 0)
        sizes[self._squares], sizes[self._roots] = 0, peak * (b + a * peak)
        return terms[0] + sizes[1:].sum(axis=0), looseness


class PolynomialBound:
    """Bounds on a Chebyshev series, each of whose coefficients may be off by its `error`."""

    def __init__(
        self, form: ChebyshevSeries, basis: Monomials, coef: np.ndarray, error: np.ndarray
    ) -> None:
        self.form, self.basis = form, basis
        self.error_by_degree = np.bincount(basis.degrees, error)
        self.is_used = basis.exponents.any(axis=0)
        # Row β holds the Chebyshev series of the Taylor coefficient of t^β.
        self.taylor = np.tile(coef, (len(coef), 1))
        derivatives = {axis: _derivative(basis, axis) for axis in set(basis.axes[1:])}
        for i in range(1, len(coef)):
            axis, parent = basis.axes[i], basis.parents[i]
            self.taylor[i] = derivatives[axis] @ self.taylor[parent] / basis.exponents[i, axis]

    def coefficients(self, center: np.ndarray) -> np.ndarray:
        """Return the Taylor coefficients at points that are already mapped onto [−1, 1]."""
        return self.taylor @ chebyshev_products(center, self.basis.exponents)

    def values(self, points: np.ndarray) -> np.ndarray:
        points = (points - self.form.center) / self.form.scale
        return self.taylor[0] @ chebyshev_products(points, self.basis.exponents)

    def upper(self, center: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        center = (center - self.form.center) / self.form.scale
        radius = _widen(radius / self.form.scale, center)
        upper, looseness = self.basis.upper(self.coefficients(center), radius)
        # Derivatives of T_n have positive Chebyshev coefficients. So the magnitudes of all that
        # was added up, here or in predict, sum to no more than the series of magnitudes at `reach`.
        reach = (np.maximum(abs(center), 1) + radius)[:, self.is_used].max(axis=1, initial=1.0)
        return upper + np.polyval(self.error_by_degree[::-1], growth(reach)), looseness


def bound(form: ChebyshevSeries, claim: Claim, operator: Operator) -> PolynomialBound | str:
    """Apply an operator to the Chebyshev series of weights·f."""
    basis, coef, size = form.combined(claim.weights)
    exponents = basis.exponents
    # Sums over the terms and the outputs, and Chebyshev's recurrence, whose error grows as n².
    rounding = 4 * EPS * (len(coef) + len(claim.weights) + 8 * (basis.degrees[-1] + 1) ** 2)

    fixed, scale = operator.fixed, form.scale[operator.fixed]
    nodes = (operator.nodes - form.center[fixed]) / scale
    shift = _widen(operator.node_error / scale, nodes).max(initial=0.0)
    degrees = exponents[:, fixed].sum(axis=1)
    survives = degrees >= operator.null_degree
    coef *= survives * (chebyshev_products(nodes, exponents[:, fixed]) @ operator.coef)
    size *= survives * abs(operator.coef).sum()
    size *= growth(abs(nodes).max(initial=1.0) + shift) ** degrees
    error = size * (rounding + shift * degrees**2)  # By Markov's inequality.
    targets = basis.find(exponents * ~np.isin(np.arange(exponents.shape[1]), fixed))
    coef, error = (np.bincount(targets, part, len(coef)) for part in (coef, error))

    for axis in np.repeat(np.arange(exponents.shape[1]), operator.orders).tolist():
        derivative = _derivative(basis, axis) / form.scale[axis]
        coef, error = derivative @ coef, derivative @ error
    kept = basis.degrees <= basis.degrees[(error != 0) | (coef != 0)].max(initial=0)
    if kept.sum() > LARGEST_N_TERMS:
        return (
            f"the polynomial has more than {LARGEST_N_TERMS:,} terms; a lower degree or fewer "
            "columns would allow a proof"
        )
    return PolynomialBound(form, Monomials(exponents[kept]), coef[kept], error[kept])


def _derivative(basis: Monomials, axis: int) -> sparse.csr_array:
    """Return the matrix that differentiates a series: T_n' = 2n·(T_n−1 + T_n−3 + ... + T_0/2)."""
    n = basis.exponents[:, axis]
    matrix = sparse.csr_array((len(n), len(n)))
    for by in range(1, n.max() + 1, 2):
        terms = np.flatnonzero(n >= by)
        entries = n[terms] * np.where(n[terms] == by, 1.0, 2.0)
        matrix += sparse.csr_array((entries, (basis.lower(terms, axis, by), terms)), matrix.shape)
    return matrix


def _widen(radius: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Allow for the rounding of the map onto [−1, 1], here and in predict."""
    return radius + 4 * EPS * (radius + abs(center))


def growth(reach: np.ndarray) -> np.ndarray:
    """Return ρ such that |T_n(x)| ≤ ρ^n wherever |x| ≤ reach, which is at least 1."""
    return reach + np.sqrt(reach**2 - 1)
