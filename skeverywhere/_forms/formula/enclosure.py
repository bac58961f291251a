"""The arithmetic of enclosures: a Taylor model and an interval, each of which tightens the other.

The interval takes over where a derivative is unbounded, as that of a square root is at 0.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.formula.elementary import Name, series
from skeverywhere._forms.formula.intervals import Interval
from skeverywhere._forms.formula.taylor import Basis, Taylor


@dataclass(frozen=True, eq=False)
class Enclosure:
    """A function's values on each of many boxes. A condition has the values 0 and 1."""

    taylor: Taylor
    span: Interval

    @classmethod
    def constant(cls, basis: Basis, values: np.ndarray) -> "Enclosure":
        return cls(Taylor.constant(basis, values, np.zeros(len(values))), Interval(values, values))

    @classmethod
    def of(cls, taylor: Taylor, span: Interval, *operands: "Enclosure") -> "Enclosure":
        """Combine two accounts of a function of some operands."""
        other = taylor.span()
        low = np.where(other.low > span.low, other.low, span.low)
        span = Interval(low, np.where(other.high < span.high, other.high, span.high))
        center, radius = span.ball()
        is_better = (taylor.error <= radius) & np.isfinite(taylor.size)
        if not is_better.all():
            flat = Taylor.constant(taylor.basis, center, radius)
            flat.blame[:] = radius * np.mean([each.taylor.causes() for each in operands], axis=0)
            taylor = taylor.where(is_better, flat)
        return cls(taylor, span)

    def like(self, number: float) -> "Enclosure":
        return Enclosure.constant(self.taylor.basis, np.full(len(self.span.low), float(number)))

    def __neg__(self) -> "Enclosure":
        return Enclosure(-self.taylor, -self.span)

    def __add__(self, other: "Enclosure") -> "Enclosure":
        return Enclosure.of(self.taylor + other.taylor, self.span + other.span, self, other)

    def __sub__(self, other: "Enclosure") -> "Enclosure":
        return self + -other

    def __mul__(self, other: "Enclosure") -> "Enclosure":
        span = abs(self.span) * abs(self.span) if other is self else self.span * other.span
        return Enclosure.of(self.taylor * other.taylor, span, self, other)

    def __truediv__(self, other: "Enclosure") -> "Enclosure":
        inverse = other.apply("reciprocal", self.like(1).span / other.span)
        return Enclosure.of(self.taylor * inverse.taylor, self.span / other.span, self, other)

    def __abs__(self) -> "Enclosure":
        return self.maximum(-self, abs(self.span))

    def __pow__(self, exponent: float) -> "Enclosure":
        if exponent % 1:
            return self.apply(Fraction(exponent))
        if exponent < 0:
            return self.like(1) / self**-exponent
        if exponent < 2:
            return self if exponent else self.like(1)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def apply(self, name: Name, span: Interval | None = None) -> "Enclosure":
        """Apply an elementary function, whose range may be known."""
        found, basis = series(name, self.span), self.taylor.basis
        s = self.taylor.plus(-found.center).times(1 / found.radius)
        order = basis.order if len(s.terms) > 1 else 2
        total = Taylor.constant(basis, found.coef[order], np.zeros(len(found.center)))
        for coef in found.coef[order - 1 :: -1]:
            total = (total * s).plus(coef)
        error = found.error + abs(found.coef[order + 1 :]).sum(axis=0)
        total = total.widened(error, error * self.taylor.causes())
        return Enclosure.of(total, span or found.span, self)

    def maximum(self, other: "Enclosure", span: Interval | None = None) -> "Enclosure":
        lead, a, b = self - other, self.span, other.span
        leads, trails = lead.span.low >= 0, lead.span.high <= 0
        taylor = self.taylor.where(leads, other.taylor)
        if not (leads | trails).all():
            # The larger lies above any mixture of the two, and least so for this one.
            share = lead.span.high / (lead.span.high - lead.span.low)
            gap = np.maximum(lead.span.high * (1 - share), -lead.span.low * share) / 2
            mixture = (self.taylor.times(share) + other.taylor.times(1 - share)).plus(gap)
            taylor = taylor.where(leads | trails, mixture.widened(gap, gap * lead.taylor.causes()))
        span = span or Interval(np.maximum(a.low, b.low), np.maximum(a.high, b.high))
        return Enclosure.of(taylor, span, self, other)

    def minimum(self, other: "Enclosure") -> "Enclosure":
        return -(-self).maximum(-other)

    def greater(self, other: "Enclosure") -> "Enclosure":
        lead = self - other
        span = Interval(1.0 * (lead.span.low > 0), 1.0 - (lead.span.high <= 0))
        is_undefined = np.isnan(lead.span.low + lead.span.high)
        span = Interval(*np.where(is_undefined, np.nan, [span.low, span.high]))
        center, radius = (span.high + span.low) / 2, (span.high - span.low) / 2
        flat = Taylor.constant(self.taylor.basis, center, radius)
        flat.blame[:] = radius * lead.taylor.causes()
        return Enclosure(flat, span)

    def choose(self, first: "Enclosure", second: "Enclosure") -> "Enclosure":
        """Return the first where this condition holds, and else the second."""
        holds, fails, a, b = self.span.low > 0, self.span.high < 1, first.span, second.span
        low = np.minimum(np.where(fails, np.inf, a.low), np.where(holds, np.inf, b.low))
        high = np.maximum(np.where(fails, -np.inf, a.high), np.where(holds, -np.inf, b.high))
        taylor = first.taylor.where(holds, second.taylor)
        if not (holds | fails).all():
            gap, mean = (
                abs((first - second).span).high / 2,
                (first.taylor + second.taylor).times(0.5),
            )
            taylor = taylor.where(holds | fails, mean.widened(gap, gap * self.taylor.causes()))
        return Enclosure.of(taylor, Interval(low, high), self, first, second)

    def rounded(self, n_roundings: int) -> "Enclosure":
        """Allow for a computation of it that is off by so many roundings."""
        center, error = np.zeros(len(self.span.low)), n_roundings * EPS * abs(self.span).high
        return Enclosure(self.taylor.widened(error), self.span + Interval.around(center, error))
