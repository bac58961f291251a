"""A sum of trees in C. As in `formulas`, NumPy takes the same steps."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skeverywhere.export.syntax import rounded, table
from skeverywhere.export.trees import Splits

WALK = """\
/* A child k below zero is the leaf -1 - k. A split of labels has its own stretch of `goes_left`. */
for (long tree = 0; tree < {n}; tree++) {{
    long k = roots[tree];
    while (k >= 0) {{
        const {real} v = t[feature[k]];
        const int is_left = v != v ? missing_left[k]
            : stretch[k] < 0 ? v <= threshold[k] : goes_left[stretch[k] + (long)v];
        k = is_left ? left[k] : right[k];
    }}
    sum += value[-1 - k];
}}"""


@dataclass(frozen=True)
class TreeSum:
    """The fields are those of `Splits`."""

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    stretch: np.ndarray  # Where a split's labels start in `goes_left`, or −1.
    goes_left: np.ndarray
    missing_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray
    is_blurred: bool  # Whether thresholds that differ have become one.

    @classmethod
    def of(cls, splits: Splits, sizes: dict[int, int], dtype: np.dtype) -> Self:
        """`sizes` has the number of labels of each input that has any."""
        stretch, goes_left, starts = np.full(len(splits.feature), -1), [False], {}
        for k, labels in splits.categories.items():
            marks = tuple(np.isin(range(sizes[splits.feature[k]]), labels).tolist())
            if marks not in starts:
                starts[marks] = len(goes_left)
                goes_left += marks
            stretch[k] = starts[marks]
        members, missing_left = np.array(goes_left, np.uint8), splits.missing_left.astype(np.uint8)
        threshold, value = _thresholds(splits.threshold, dtype), rounded(splits.value, dtype)
        # LightGBM has several stand-ins for zero and for infinity.
        is_plain = (abs(splits.threshold) > 1e-30) & (abs(splits.threshold) < 1e30)
        tests = (np.c_[splits.feature, each][is_plain] for each in (splits.threshold, threshold))
        before, after = (len(np.unique(each, axis=0)) for each in tests)
        nodes = splits.feature, threshold, stretch, members, missing_left, splits.left, splits.right
        return cls(splits.roots, *nodes, value, after < before)

    @property
    def n_terms(self) -> int:
        return len(self.value)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        total = np.zeros_like(t[0])
        for root in self.roots:
            nodes = np.full(len(total), root)
            while len(rows := np.flatnonzero(nodes >= 0)):
                k = nodes[rows]
                v, is_set = t[self.feature[k], rows], self.stretch[k] >= 0
                place = np.where(is_set & (v == v), self.stretch[k] + v.astype(float), 0)
                is_left = np.where(
                    is_set, self.goes_left[place.astype(int)], v <= self.threshold[k]
                )
                is_left = np.where(np.isnan(v), self.missing_left[k], is_left)
                nodes[rows] = np.where(is_left, self.left[k], self.right[k])
            total += self.value[~nodes]
        return total

    def lines(self, real: str, n: int) -> list[str]:
        tables = [table(name, values) for name, values in vars(self).items() if np.ndim(values)]
        return [*tables, WALK.format(real=real, n=len(self.roots))]


def _thresholds(exact: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round down, which keeps every number of this precision on its side.

    The exception is a threshold at a short decimal, such as 0.2 between the values 0.1 and 0.3.
    That decimal goes left in the estimator, and so must the number to which it rounds.
    """
    exact = exact.clip(np.finfo(dtype).min, np.finfo(dtype).max)
    nearest = exact.astype(dtype)
    decimal = nearest.astype(str).astype(float)
    is_decimal = (decimal <= exact) & np.isclose(decimal, exact, rtol=1e-12, atol=0)
    with np.errstate(over="ignore"):
        below = np.nextafter(nearest, dtype.type(-np.inf))
    return np.where((nearest <= exact) | is_decimal, nearest, below)
