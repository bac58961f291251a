"""Polynomials, as linear models on products of Chebyshev polynomials."""

import math
from dataclasses import dataclass, replace

import numpy as np

from skeverywhere._core.by_value import ByValue
from skeverywhere._core.checks import check_count
from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import DenseRows, Rows, blocks
from skeverywhere._forms.chebyshev import chebyshev_products, list_exponents
from skeverywhere._models.kernel import LARGEST_FEATURE_MATRIX
from skeverywhere._models.linear import Linear
from skeverywhere._table.domain import Domain

LARGEST_DEGREE = 500
LARGEST_N_TERMS = 2500  # With more, and no penalty, the solver's steps take too long.


@dataclass(frozen=True, eq=False)
class ChebyshevFeatures(ByValue):
    """Products of Chebyshev polynomials in (x − center)/scale, which is in [−1, 1] on a domain."""

    center: np.ndarray  # (n_inputs,)
    scale: np.ndarray  # (n_inputs,)
    exponents: np.ndarray  # (n_terms, n_inputs)
    # Without an intercept: each term at the origin, over the largest such value. Every other term,
    # less that multiple of the largest, is a feature that vanishes there.
    at_origin: np.ndarray | None = None

    def series(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficient of each term, and the magnitudes that add up to it."""
        if self.at_origin is None:
            return coef, abs(coef)
        pivot = self.at_origin.argmax()
        ratios = np.delete(self.at_origin, pivot)
        sums = (coef, -coef @ ratios), (abs(coef), abs(coef) @ abs(ratios))
        terms, sizes = (np.insert(part, pivot, total, axis=1) for part, total in sums)
        return terms, sizes

    def __call__(self, rows: Rows) -> Rows:
        if not np.isfinite(rows.data).all():
            raise ValueError(
                "Polynomial needs finite numbers, but X contains NaN or infinity. Fill in missing "
                "values with preprocessor=SimpleImputer(), or use Spline, which takes them."
            )
        features = np.empty((len(rows), len(self.exponents) - (self.at_origin is not None)))
        for block in blocks(len(rows), 4 * len(self.exponents)):
            points = (rows.data[block] - self.center) / self.scale
            terms = chebyshev_products(points, self.exponents)
            if self.at_origin is not None:
                pivot = self.at_origin.argmax()
                terms = np.delete(terms - np.outer(self.at_origin, terms[pivot]), pivot, axis=0)
            features[block] = terms.T
        return DenseRows(features)


class Polynomial(Linear):
    """A polynomial in the columns, with no penalty.

    Its terms are products of Chebyshev polynomials on the domain, so a high degree or a large
    offset costs no accuracy, and the columns need no scaling. A constant column gets no terms, and
    one that the domain limits to k values gets powers up to k − 1. With `fit_intercept=False` it is
    zero at the origin, unless a constant column stands in for the intercept.

    Parameters
    ----------
    degree : int, default=3
        The largest total degree of a term: at most 500, and so that there are at most 2,500 terms.
        Under requirements that need a proof, the limits are 100 and 2,000.

    See Also
    --------
    Spline : An additive model, which also takes categories and missing values.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, Polynomial
    >>> X = np.linspace(0, 3, 50)[:, None]
    >>> model = PointwiseConstrainedRegressor(1e-3, np.inf, model=Polynomial(degree=5))
    >>> model.fit(X, np.sin(X[:, 0])).certificate_.feasible
    True
    """

    _reads_domain = _warns_outside_domain = _meets_origin = True
    _alpha = 0.0
    _ignores = ("alpha",)
    _when_infeasible = " A higher degree gives a more flexible polynomial."

    def __init__(self, degree: int = 3) -> None:
        self.degree = degree

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        """Show the default degree too, since `approximate` may have found it."""
        return f"{type(self).__name__}(degree={self.degree!r})"

    def _n_weights(self, rows: Rows) -> float:
        return min(math.comb(rows.data.shape[1] + self.degree, self.degree), LARGEST_N_TERMS)

    def _validate(self) -> None:
        if check_count("degree", self.degree) > LARGEST_DEGREE:
            raise ValueError(
                f"degree must be at most {LARGEST_DEGREE}; got {self.degree:,}, which has too many "
                "terms to fit. For a curve with so much detail, use a Spline with many knots."
            )

    def _fit_features(self, problem: Problem, seed: int) -> ChebyshevFeatures:
        assert problem.domain is not None
        self._check_size(problem.domain, sum(map(len, problem.views)))
        domain = problem.domain
        low, high = domain.low / 2, domain.high / 2
        center, scale = low + high, np.where(high > low, high - low, 1.0)
        if problem.intercept or center[low == high].any():
            exponents = list_exponents(self._largest_exponents(domain), self.degree)
            has_constant = not problem.intercept or len(exponents) == 1
            return ChebyshevFeatures(center, scale, exponents[0 if has_constant else 1 :])
        # Zero is one more value of each column. Columns of nothing else still need a term.
        axes = (a.with_values([*a.levels, 0]) if a.levels else a for a in domain.axes)
        largest = self._largest_exponents(replace(domain, axes=tuple(axes)))
        exponents = list_exponents(largest if any(largest) else [1] * len(largest), self.degree)
        with np.errstate(over="ignore", invalid="ignore"):
            values = chebyshev_products(-(center / scale)[None], exponents)[:, 0]
        if not np.isfinite(values).all():
            raise ValueError(
                f"The origin is too far from the domain for a polynomial of degree {self.degree} "
                "to pass through it. Set fit_intercept=True, or lower the degree."
            )
        return ChebyshevFeatures(center, scale, exponents, values / values[abs(values).argmax()])

    def _largest_exponents(self, domain: Domain) -> list[int]:
        largest = []
        for axis in domain.axes:
            if axis.labels is not None or axis.missing:
                fault, step = (
                    ("missing values (NaN)", "SimpleImputer")
                    if axis.labels is None
                    else ("categories", "OneHotEncoder")
                )
                raise ValueError(
                    f"Polynomial needs numbers, but column {axis.key!r} has {fault}. Pass a "
                    f"preprocessor= with a {step} for it, or use Spline, which takes them."
                )
            degree = self.degree if axis.levels is None else min(self.degree, len(axis.levels) - 1)
            largest.append(int(degree) if axis.high > axis.low else 0)
        return largest

    def _n_terms(self, domain: Domain) -> int:
        """Count the terms, but stop once there are too many to fit."""
        counts = np.ones(1)  # Of the terms of each total degree, in the axes so far.
        for exponent in self._largest_exponents(domain):
            powers = np.ones(min(exponent, LARGEST_N_TERMS) + 1)
            if (counts := np.convolve(counts, powers)[: self.degree + 1]).sum() > LARGEST_N_TERMS:
                break
        return int(counts.sum())

    def _check_size(self, domain: Domain, n_rows: int) -> None:
        allowed = min(LARGEST_N_TERMS, LARGEST_FEATURE_MATRIX // n_rows)
        if self._n_terms(domain) > allowed:
            raise ValueError(
                f"A polynomial of degree {self.degree} in {len(domain.axes):,} columns has more "
                f"than {allowed:,} terms, too many to fit to {n_rows:,} rows. Lower the degree, "
                "pass fewer columns, or use Spline or Kernel."
            )
