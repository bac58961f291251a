"""The terms of a polynomial in several inputs."""

from collections.abc import Sequence

import numpy as np


def list_exponents(largest: Sequence[int], degree: int) -> np.ndarray:
    """Return the exponents up to a total degree and to each axis's `largest`, lowest first."""
    terms: list[tuple[int, ...]] = [()]  # Each is the sorted axes of its factors.
    for term in terms:
        if len(term) < degree:
            axes = range(term[-1] if term else 0, len(largest))
            terms.extend((*term, axis) for axis in axes if term.count(axis) < largest[axis])
    counts = [np.bincount(np.array(term, dtype=int), minlength=len(largest)) for term in terms]
    return np.array(counts, dtype=np.int32)


def chebyshev_products(points: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return the product of T_exponent(coordinate) over the axes, of shape (n_terms, n_points)."""
    terms, axes = np.nonzero(exponents)
    table = np.ones((exponents.max(initial=1) + 1, *points.T.shape))
    table[1] = points.T
    for n in range(2, len(table)):
        table[n] = 2 * table[1] * table[n - 1] - table[n - 2]
    # A term has few factors, however many axes there are: take every term's first, then its second.
    ranks = np.arange(len(terms)) - np.searchsorted(terms, terms)
    products = np.ones((len(exponents), len(points)))
    for rank in range(ranks.max(initial=-1) + 1):
        term, axis = terms[ranks == rank], axes[ranks == rank]
        products[term] *= table[exponents[term, axis], axis]
    return products
