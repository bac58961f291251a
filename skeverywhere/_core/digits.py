"""The digits of a float: how many it holds, and how many are printed."""

import sys
from decimal import ROUND_CEILING, Context

EPS = sys.float_info.epsilon


def rounded_up(value: float, digits: int) -> float:
    """Keep the first digits of an upper bound, so that the text claims no more than the number."""
    return float(Context(digits, ROUND_CEILING).create_decimal(repr(float(value))))
