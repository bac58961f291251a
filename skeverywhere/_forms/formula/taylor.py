"""Taylor models: on each of many boxes, a polynomial and a bound on a function's distance from it.

The polynomial is in t, which runs over [−1, 1] along each axis of its box. The bound includes the
rounding of all that led to it. Arrays have the boxes along their last dimension.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from skeverywhere._core.digits import EPS
from skeverywhere._forms.chebyshev import list_exponents
from skeverywhere._forms.formula.intervals import TINY, Interval
from skeverywhere._forms.polynomial import Monomials

HIGHEST_ORDER, MOST_TERMS = 8, 500
OUTWARDS = 1 + 2.0**-30  # Makes up for the rounding of a sum of positive numbers.
CONSTANT = np.zeros(1, dtype=int)


class Collection(NamedTuple):
    """How to add up monomials that are listed in any order, and may repeat."""

    kept: np.ndarray  # The positions in the list of those that the basis has.
    terms: np.ndarray
    matrix: sparse.csr_array  # (len(terms), len(kept))
    longest: int  # The most summands of any term.


class Basis(Monomials):
    """The monomials in some axes, up to the highest order that is affordable."""

    def __init__(self, n_axes: int) -> None:
        orders = range(1, HIGHEST_ORDER + 1)
        self.order = max((k for k in orders if math.comb(n_axes + k, k) <= MOST_TERMS), default=1)
        super().__init__(list_exponents([self.order] * n_axes, self.order))
        self.n_axes = n_axes
        self.pairs = lru_cache(maxsize=1024)(self._pairs)

    def collect(self, exponents: np.ndarray) -> Collection:
        kept = np.flatnonzero(exponents.sum(axis=1) <= self.order)
        terms, rows = np.unique(np.r_[CONSTANT, self.find(exponents[kept])], return_inverse=True)
        entries = np.ones(len(kept)), (rows[1:], np.arange(len(kept)))
        matrix = sparse.csr_array(entries, (len(terms), len(kept)))
        return Collection(kept, terms, matrix, int(np.bincount(rows).max()))

    def _pairs(self, first: bytes, second: bytes) -> tuple[np.ndarray, np.ndarray, Collection]:
        """Return the pairs of terms whose products the basis has."""
        a, b = np.frombuffer(first, dtype=int), np.frombuffer(second, dtype=int)
        i, j = np.nonzero(self.degrees[a, None] + self.degrees[b] <= self.order)
        return i, j, self.collect(self.exponents[a[i]] + self.exponents[b[j]])


basis_of = lru_cache(maxsize=4)(Basis)


@dataclass(frozen=True, eq=False)
class Taylor:
    """|function − Σ coef·t^exponent| ≤ error."""

    basis: Basis
    terms: np.ndarray  # Rising positions in the basis, from that of the constant.
    coef: np.ndarray  # (len(terms), n_boxes)
    error: np.ndarray  # (n_boxes,)
    blame: np.ndarray  # (n_axes, n_boxes): roughly, the error that is due to each axis's width.

    @classmethod
    def constant(cls, basis: Basis, value: np.ndarray, error: np.ndarray) -> "Taylor":
        return cls(basis, CONSTANT, value[None], error, np.zeros((basis.n_axes, len(value))))

    @classmethod
    def variable(cls, basis: Basis, axis: int, center: np.ndarray, radius: np.ndarray) -> "Taylor":
        terms, none = np.array([0, 1 + axis]), np.zeros((basis.n_axes, len(center)))
        return cls(basis, terms, np.array([center, radius]), none[0], none)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return abs(self.coef)

    @cached_property
    def size(self) -> np.ndarray:
        return self._sizes.sum(axis=0)

    def span(self) -> Interval:
        return Interval.around(self.coef[0], OUTWARDS * (self._sizes[1:].sum(axis=0) + self.error))

    def causes(self) -> np.ndarray:
        """Return each axis's share in how much the function varies."""
        parts = self.basis.exponents[self.terms].T @ self._sizes + self.blame
        return parts / (parts.sum(axis=0) + TINY)

    def largest(self) -> tuple[np.ndarray, np.ndarray]:
        """Bound the absolute value, and say how much each axis loosens that bound."""
        coef, unit = self._on(np.arange(len(self.basis.degrees))), np.ones((1, self.basis.n_axes))
        (above, looseness), (below, _) = (self.basis.upper(c, unit) for c in (coef, -coef))
        rounding = (len(coef) + 8) * EPS * self.size
        return OUTWARDS * (np.maximum(above, below) + rounding + self.error), (
            looseness + self.basis.order * self.blame.T
        )

    def widened(self, error: np.ndarray, blame: np.ndarray | float = 0.0) -> "Taylor":
        error = OUTWARDS * (self.error + error) + TINY
        return Taylor(self.basis, self.terms, self.coef, error, self.blame + blame)

    def where(self, mask: np.ndarray, other: "Taylor") -> "Taylor":
        """Keep the marked boxes, and take the rest from another."""
        if mask.all() or not mask.any():
            return self if mask[0] else other
        terms = np.union1d(self.terms, other.terms)
        coef = np.where(mask, self._on(terms), other._on(terms))
        error = np.where(mask, self.error, other.error)
        return Taylor(self.basis, terms, coef, error, np.where(mask, self.blame, other.blame))

    def plus(self, number: np.ndarray) -> "Taylor":
        coef = np.vstack([self.coef[0] + number, self.coef[1:]])
        moved = Taylor(self.basis, self.terms, coef, self.error, self.blame)
        return moved.widened(EPS * abs(coef[0]))

    def times(self, number: np.ndarray | float) -> "Taylor":
        """The number may be off by one rounding."""
        size = np.abs(number)
        parts = self.coef * number, self.error * size, self.blame * size
        return Taylor(self.basis, self.terms, *parts).widened(EPS * size * self.size)

    def __neg__(self) -> "Taylor":
        return Taylor(self.basis, self.terms, -self.coef, self.error, self.blame)

    def __add__(self, other: "Taylor") -> "Taylor":
        terms = np.union1d(self.terms, other.terms)
        coef = self._on(terms) + other._on(terms)
        total = Taylor(self.basis, terms, coef, self.error, self.blame)
        return total.widened(other.error + EPS / 2 * total.size, other.blame)

    def __mul__(self, other: "Taylor") -> "Taylor":
        basis = self.basis
        i, j, sums = basis.pairs(self.terms.tobytes(), other.terms.tobytes())
        products = self.coef[i]
        products *= other.coef[j]
        (dropped, blame), (_, more) = self._dropped(other), other._dropped(self)
        reach = other.size + other.error
        error = self.error * reach + other.error * self.size + dropped
        blame = self.blame * reach + other.blame * self.size + (blame + more) / (basis.order + 1)
        product = Taylor(basis, sums.terms, sums.matrix @ products, error, blame)
        return product.widened(sums.longest * EPS / 2 * self.size * other.size)

    def _dropped(self, other: "Taylor") -> tuple[np.ndarray, np.ndarray]:
        """Bound the products of terms that exceed the order, and blame our own axes in them."""
        basis = self.basis
        is_above = basis.degrees[other.terms] > np.arange(basis.order + 1)[:, None]
        sizes = self._sizes * (is_above @ other._sizes)[basis.order - basis.degrees[self.terms]]
        return sizes.sum(axis=0), basis.exponents[self.terms].T @ sizes

    def _on(self, terms: np.ndarray) -> np.ndarray:
        if len(terms) == len(self.terms):
            return self.coef
        coef = np.zeros((len(terms), len(self.error)))
        coef[np.searchsorted(terms, self.terms)] = self.coef
        return coef
