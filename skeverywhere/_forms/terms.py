"""Forms that are weighted sums of terms, and each input's share of those."""

import math
from functools import singledispatch
from itertools import compress, product

import numpy as np
from scipy import sparse

from skeverywhere._forms.additive import Line, SplineExpansion, Tabulated
from skeverywhere._forms.base import Form
from skeverywhere._forms.polynomial import ChebyshevSeries

Sum = Tabulated | ChebyshevSeries


@singledispatch
def terms_of(form: Form, inputs: np.ndarray) -> np.ndarray:
    """Return the terms that `coef` weights, of shape (n_rows, n_terms)."""
    raise NotImplementedError


terms_of.register(Tabulated, lambda form, inputs: form._features(inputs))
terms_of.register(ChebyshevSeries, ChebyshevSeries._terms)


@singledispatch
def factors_of(form: Form) -> list[tuple[int, ...]]:
    """Return the inputs that each term reads."""
    raise NotImplementedError


@factors_of.register
def _(form: Line) -> list[tuple[int, ...]]:
    return [(i,) for i in range(form.coef.shape[1])]


@factors_of.register
def _(form: SplineExpansion) -> list[tuple[int, ...]]:
    return [effect.inputs for effect in form.features.effects for _ in range(effect.size)]


@singledispatch
def shares_of(form: Sum, weights: np.ndarray, means: np.ndarray) -> sparse.coo_array:
    """Return S, of shape (n_terms, n_inputs at most): (terms − means)·S has each input's share.

    A spline's factors are centred, so a product holds no main effect, and is shared equally.
    """
    entries = [(weights[k] / len(own), k, i) for k, own in enumerate(factors_of(form)) for i in own]
    values, *places = zip(*entries, strict=True)
    return sparse.coo_array((values, places))


@shares_of.register
def _(form: ChebyshevSeries, weights: np.ndarray, means: np.ndarray) -> sparse.coo_array:
    """Do the same once each factor is centred, which gives its Shapley value against its mean.

    A term with some of its factors at their means is a multiple of a lower term.
    """
    terms = [tuple((i, row[i]) for i in np.flatnonzero(row)) for row in form.exponents]
    place, shares = {term: k for k, term in enumerate(terms)}, np.zeros(form.exponents.shape)
    for term, weight in zip(terms, weights, strict=True):
        n, centres = len(term), np.array([means[place[(factor,)]] for factor in term])
        for kept in map(np.array, product([True, False], repeat=n)):
            if size := int(kept.sum()):
                inside = 1 / (size * math.comb(n, size))
                signs = np.where(kept, inside, -inside * size / max(n - size, 1))
                lower = place[tuple(compress(term, kept))]
                shares[lower, [i for i, _ in term]] += weight * centres[~kept].prod() * signs
    return sparse.coo_array(shares)
