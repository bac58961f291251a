"""Interval arithmetic on arrays. NaN means that a value may be undefined.

An end is rounded outwards only if it may be inexact, so that 1 − x² stays in the domain of a square
root at x = 1.
"""

from dataclasses import dataclass

import numpy as np

TINY = 1e-290  # More than underflow can take from any sum that is formed here.


@dataclass(frozen=True, eq=False)
class Interval:
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, center: np.ndarray, radius: np.ndarray) -> "Interval":
        return cls(np.nextafter(center - radius, -np.inf), np.nextafter(center + radius, np.inf))

    def ball(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a centre and a radius."""
        center = self.low / 2 + self.high / 2
        return center, np.nextafter(np.maximum(self.high - center, center - self.low), np.inf)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __abs__(self) -> "Interval":
        low = np.maximum(np.maximum(self.low, -self.high), 0.0)
        return Interval(low, np.maximum(-self.low, self.high))

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(_sum_below(self.low, other.low), -_sum_below(-self.high, -other.high))

    def __mul__(self, other: "Interval") -> "Interval":
        a, b = self._pairs(other)
        return _hull(a * b, _is_exact_product(a, b))

    def __truediv__(self, other: "Interval") -> "Interval":
        a, b = self._pairs(other)
        quotients = a / np.where((other.low > 0) | (other.high < 0), b, np.nan)
        is_exact = (quotients * b == a) & _is_exact_product(quotients, b)
        return _hull(quotients, is_exact)

    def _pairs(self, other: "Interval") -> tuple[np.ndarray, np.ndarray]:
        return np.array([[self.low], [self.high]]), np.array([[other.low, other.high]])


def _sum_below(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Round a sum down. Knuth's two-sum gives exactly what rounding to the nearest has lost."""
    total = a + b
    part = total - a
    lost = (a - (total - part)) + (b - part)
    return np.where((lost >= 0) & (lost < np.inf), total, np.nextafter(total, -np.inf))


def _is_exact_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Mark the products with a zero, with a power of two, or of two numbers of 26 bits."""
    first, second, size = abs(np.frexp(a)[0]), abs(np.frexp(b)[0]), abs(a * b)
    are_short = (first * 2**26 % 1 == 0) & (second * 2**26 % 1 == 0)
    fits = (are_short | (first == 0.5) | (second == 0.5)) & (size > TINY) & (size < np.inf)
    return fits | (a == 0) | (b == 0)


def _hull(values: np.ndarray, is_exact: np.ndarray) -> Interval:
    # A result that underflows to zero keeps its sign.
    is_zero, is_negative = values == 0, np.signbit(values)
    low = np.where(is_exact | (is_zero & ~is_negative), values, np.nextafter(values, -np.inf))
    high = np.where(is_exact | (is_zero & is_negative), values, np.nextafter(values, np.inf))
    return Interval(low.min(axis=(0, 1)), high.max(axis=(0, 1)))
