"""The features of one input: centred on the training rows, and of unit roughness."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.interpolate import BSpline

from skeverywhere._core.by_value import ByValue
from skeverywhere._table.domain import Axis

SLOPE_PENALTY = 0.1  # Of first differences, against second ones. It settles lines and gaps.


@dataclass(frozen=True, eq=False)
class LevelBasis(ByValue):
    """An indicator for each label, and one for a missing value if training had any."""

    n_labels: int
    frequencies: np.ndarray  # (size,)

    @classmethod
    def fit(cls, n_labels: int, x: np.ndarray, weight: np.ndarray) -> Self:
        index = np.nan_to_num(x, nan=n_labels).astype(int)
        counts = np.bincount(index[index >= 0], weight[index >= 0], minlength=n_labels)
        return cls(n_labels, counts / (counts.sum() or 1.0))

    @property
    def size(self) -> int:
        return len(self.frequencies)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        indicators = np.nan_to_num(x, nan=self.n_labels)[:, None] == np.arange(self.size)
        # Any other value gets zeros, which is the average over the training rows.
        return indicators - indicators.any(axis=1, keepdims=True) * self.frequencies


@dataclass(frozen=True, eq=False)
class CurveBasis(ByValue):
    """Splines of a number, the smoothest first."""

    knots: np.ndarray  # The ends are repeated, and no others.
    degree: int
    coefficients: np.ndarray  # (n_bsplines, size)
    missing: np.ndarray  # (size,): the features of a missing value.
    continues: bool = False  # Beyond the outer knots they are straight, or else constant.

    @classmethod
    def fit(
        cls, axis: Axis, x: np.ndarray, weight: np.ndarray, knots: int | np.ndarray, degree: int
    ) -> Self:
        """`knots` is their number, or their places."""
        known = ~np.isnan(x)
        x = x[known].clip(axis.low, axis.high)
        if axis.low < axis.high:
            degree = min(degree, len(axis.levels) - 1) if axis.levels else degree
            if not isinstance(knots, np.ndarray):
                knots = place_knots(x, axis.low, axis.high, knots)
            knots = np.union1d(knots.clip(axis.low, axis.high), [axis.low, axis.high])
            knots = np.pad(knots, degree, mode="edge")
            values, vectors = np.linalg.eigh(roughness(knots, degree))
            coefficients = vectors[:, 1:] / np.sqrt(values[1:])  # The intercept has the constant.
            if len(x):
                mean = weight[known] @ BSpline.design_matrix(x, knots, degree)
                coefficients -= mean / mean.sum() @ coefficients
        else:
            knots = np.array([axis.low, np.nextafter(axis.low, np.inf)])
            degree, coefficients = 0, np.zeros((1, 1))
        missing = np.zeros(coefficients.shape[1])
        if not known.all():
            # A missing value costs as much as a trend of the same size.
            step, share = np.ptp(coefficients[:, 0]) or 1.0, weight[~known].sum()
            coefficients = np.insert(coefficients, 0, -step * share, axis=1)
            missing = np.insert(missing, 0, step * (1 - share))
        return cls(knots, degree, coefficients, missing)

    @property
    def size(self) -> int:
        return len(self.missing)

    @property
    def has_missing(self) -> bool:
        """Whether training had a missing value, which added a feature to those of the curve."""
        return self.size > max(len(self.coefficients) - 1, 1)

    @property
    def end_slopes(self) -> np.ndarray:
        """The slopes of the features at the first knot and at the last."""
        steps = self.knots[[self.degree + 1, -1]] - self.knots[[0, -self.degree - 2]]
        rises = self.coefficients[[1, -1]] - self.coefficients[[0, -2]]
        return self.degree * rises / steps[:, None]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        spline = BSpline.construct_fast(self.knots, self.coefficients, self.degree)
        features = spline(inside := x.clip(self.knots[0], self.knots[-1]))
        if self.continues:
            features += (x - inside)[:, None] * self.end_slopes[(x > inside).astype(int)]
        features[np.isnan(x)] = self.missing
        return features


Basis = LevelBasis | CurveBasis


def place_knots(x: np.ndarray, low: float, high: float, n_knots: int) -> np.ndarray:
    """Return `low`, `high`, and between them quantiles of the distinct values."""
    values = np.unique(x)
    # Values that differ by rounding alone would make a piece with no width to speak of.
    values = values[np.diff(values, prepend=-np.inf) > 16 * np.spacing(abs(values))]
    if len(values) < 2:
        return np.array([low, high])
    knots = np.unique(np.quantile(values, np.linspace(0, 1, n_knots), method="nearest"))
    # A far end gets pieces of its own, so that the rows keep theirs.
    first, last = knots[1] - knots[0], knots[-1] - knots[-2]
    before = [knots[0] - first, knots[0]] if low < knots[0] - 2 * first else []
    after = [knots[-1], knots[-1] + last] if high > knots[-1] + 2 * last else []
    return np.unique([low, *before, *knots[1:-1], *after, high])


def roughness(knots: np.ndarray, degree: int) -> np.ndarray:
    """Return the penalty's matrix on B-spline coefficients, as for P-splines.

    The second differences allow for uneven knots, and so are zero on a straight line.
    """
    first = np.diff(np.eye(len(knots) - degree - 1), axis=0)
    steps = (knots[degree + 1 : -1] - knots[1 : -degree - 1])[:, None]
    share = steps[1:] / (steps[:-1] + steps[1:])
    second = 2 * ((1 - share) * first[1:] - share * first[:-1])
    return second.T @ second + SLOPE_PENALTY * first.T @ first
