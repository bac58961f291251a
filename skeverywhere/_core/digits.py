"""The digits of a float: how many it holds, and how many are printed."""

import sys
from decimal import ROUND_CEILING, Context

import numpy as np

EPS = sys.float_info.epsilon


def rounded_up(value: float, digits: int) -> float:
    """Keep the first digits of an upper bound, so that the text claims no more than the number."""
    return float(Context(digits, ROUND_CEILING).create_decimal(repr(float(value))))


def rounded_ends(ends: np.ndarray, digits: int) -> np.ndarray:
    """Round lows and highs, of shape (2, ...), to so many digits of the distance between them."""
    span = np.where(ends[1] > ends[0], ends[1] - ends[0], abs(ends[0]) + (ends[0] == 0))
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(span))).clip(-300, 300)
    return np.round(ends * scale) / scale
