"""The ranges and Taylor series of elementary functions, from Arb's rigorous ball arithmetic."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._core.extras import require
from skeverywhere._forms.formula.intervals import TINY, Interval

N_TERMS = 9  # Of a series, before Lagrange's remainder. Arb computes ten by default.
BITS = 100
STEPS = 32  # Of the grid to which an interval is widened, so that many boxes share a series.

Name = str | Fraction  # A function in the table, or the power to which to raise.


class Elementary(NamedTuple):
    value: Callable[[Any], Any]  # Of a ball. It is not finite outside the function's domain.
    slope: Callable[[Any], Any]  # Of a power series.
    is_monotone: bool = True  # On its whole domain, which is an interval.


class Series(NamedTuple):
    """With s = (x − center)/radius: |function − Σ coef[k]·s^k| ≤ error, on each interval."""

    span: Interval  # Of the function's values.
    center: np.ndarray
    radius: np.ndarray
    error: np.ndarray
    coef: np.ndarray  # (N_TERMS, n_intervals)


def flint() -> Any:
    return require("flint", "A proof of the error", "formulas", package="python-flint")


def series(name: Name, span: Interval) -> Series:
    """Expand a function on each of some intervals."""
    low, high = span.low, span.high
    step = np.maximum((high - low) / STEPS, np.spacing(np.maximum(-low, high)))
    # A power of two keeps 0 and ±1 on the grid, and those are where the domains end.
    step = np.ldexp(0.5, np.frexp(np.minimum(step, 2.0**1000))[1])
    low, high = (
        np.fmin(np.floor(low / step) * step, low),
        np.fmax(np.ceil(high / step) * step, high),
    )
    cells, which = np.unique(np.column_stack([low, high]).view(complex)[:, 0], return_inverse=True)
    with flint().ctx.workprec(BITS):
        table = np.array([_expand(name, cell.real, cell.imag) for cell in cells.tolist()])[which].T
    return Series(Interval(table[0], table[1]), table[2], table[3], table[4], table[5:])


@lru_cache(maxsize=2**15)
def _expand(name: Name, low: float, high: float) -> tuple[float, ...]:
    """Return the fields of a `Series` in a row."""
    arb, function = flint().arb, _table()[name] if isinstance(name, str) else _power(name)
    center = low / 2 + high / 2
    radius = math.nextafter(max(high - center, center - low), math.inf)
    whole = arb(low).union(arb(high))
    near, far = (_coefficients(function, x, radius) for x in (arb(center), whole))
    values = [function.value(arb(low)), function.value(arb(high))]
    if not (function.is_monotone or far[1] > 0 or far[1] < 0):
        values = [far[0]]
    span = [math.nan] * 2
    if all(value.is_finite() for value in values):
        span = [min(map(_below, values)), -min(_below(-value) for value in values)]
    coef = [float(ball.mid()) for ball in near[:N_TERMS]]
    error = sum(float(ball.rad()) for ball in near[:N_TERMS]) + EPS * sum(map(abs, coef))
    return *span, center, radius, error + float(far[N_TERMS].abs_upper()) + TINY, *coef


def _coefficients(function: Elementary, x: Any, radius: float) -> list[Any]:
    """Return the Taylor coefficients of function(x + radius·s), for every number in the ball x."""
    library = flint()
    slopes = [library.arb.nan()] * N_TERMS
    try:
        found = function.slope(library.arb_series([x, radius], prec=N_TERMS))
    except (ValueError, ZeroDivisionError):  # The ball may hold a pole.
        pass
    else:
        slopes[: found.prec] = [found[k] for k in range(min(found.prec, N_TERMS))]
    return [function.value(x), *(slope * radius / k for k, slope in enumerate(slopes, 1))]


def _below(ball: Any) -> float:
    end = float(ball.lower())
    return end if ball >= end else math.nextafter(end, -math.inf)


def _power(exponent: Fraction) -> Elementary:
    """Raise numbers that are not negative."""
    p = flint().arb(exponent.numerator) / exponent.denominator
    return Elementary(lambda x: x**p, lambda s: (s.log() * (p - 1)).exp() * p)


@cache
def _table() -> dict[str, Elementary]:
    arb = flint().arb
    log2, log10, root2, root_pi = arb(2).log(), arb(10).log(), arb(2).sqrt(), arb.pi().sqrt()

    def bell(s: Any) -> Any:
        return (-s * s).exp() * (2 / root_pi)

    def logistic_slope(s: Any) -> Any:
        small = (s if s[0] < 0 else -s).exp()
        return small * ((1 + small) * (1 + small)).inv()

    return {
        "reciprocal": Elementary(lambda x: 1 / x, lambda s: -s.inv() * s.inv(), False),
        "sqrt": Elementary(arb.sqrt, lambda s: s.rsqrt() / 2),
        "exp": Elementary(arb.exp, lambda s: s.exp()),
        "exp2": Elementary(lambda x: 2**x, lambda s: (s * log2).exp() * log2),
        "expm1": Elementary(arb.expm1, lambda s: s.exp()),
        "log": Elementary(arb.log, lambda s: s.inv()),
        "log2": Elementary(lambda x: x.log() / log2, lambda s: s.inv() / log2),
        "log10": Elementary(lambda x: x.log() / log10, lambda s: s.inv() / log10),
        "log1p": Elementary(arb.log1p, lambda s: (1 + s).inv()),
        "sin": Elementary(arb.sin, lambda s: s.cos(), False),
        "cos": Elementary(arb.cos, lambda s: -s.sin(), False),
        "tan": Elementary(arb.tan, lambda s: 1 + s.tan() * s.tan(), False),
        "arcsin": Elementary(arb.asin, lambda s: ((1 - s) * (1 + s)).rsqrt()),
        "arccos": Elementary(arb.acos, lambda s: -((1 - s) * (1 + s)).rsqrt()),
        "arctan": Elementary(arb.atan, lambda s: (1 + s * s).inv()),
        "sinh": Elementary(arb.sinh, lambda s: (s.exp() + (-s).exp()) / 2),
        "cosh": Elementary(arb.cosh, lambda s: (s.exp() - (-s).exp()) / 2, False),
        "tanh": Elementary(arb.tanh, lambda s: 4 * logistic_slope(2 * s)),
        "arcsinh": Elementary(arb.asinh, lambda s: (1 + s * s).rsqrt()),
        "arccosh": Elementary(arb.acosh, lambda s: ((s - 1) * (s + 1)).rsqrt()),
        "arctanh": Elementary(arb.atanh, lambda s: ((1 - s) * (1 + s)).inv()),
        "erf": Elementary(arb.erf, bell),
        "erfc": Elementary(arb.erfc, lambda s: -bell(s)),
        "ndtr": Elementary(
            lambda x: (-x / root2).erfc() / 2, lambda s: bell(s / root2) / root2 / 2
        ),
        "expit": Elementary(lambda x: 1 / (1 + (-x).exp()), logistic_slope),
    }
