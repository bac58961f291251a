"""Checks of single values. scikit-learn's `check_scalar` lets NaN and True through."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: Any, *, positive: bool = False, infinite: bool = False) -> float:
    """Return a parameter that must be a number, at least zero, as a float."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if (number > 0 if positive else number >= 0) and (infinite or math.isfinite(number)):
        return number
    wanted = f"a {'' if infinite else 'finite '}number {'>' if positive else '>='} 0"
    raise ValueError(f"{name} must be {wanted}{' or np.inf' * infinite}; got {value!r}.")


def check_count(name: str, value: Any, *, minimum: int = 1) -> int:
    """Return a parameter that must be a whole number."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise ValueError(f"{name} must be an integer >= {minimum}; got {value!r}.")


def check_choice(name: str, value: Any, options: Collection[Any]) -> None:
    """Check a parameter that must be one of a few strings, or a flag."""
    if getattr(value, "ndim", 0) or value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def is_function(value: Any) -> bool:
    """Tell a function from a class, which is a mistake for one of its instances."""
    return callable(value) and not isinstance(value, type)
