"""Numbers as they are printed."""

from decimal import ROUND_CEILING, Context


def rounded_up(value: float, digits: int) -> float:
    """Keep the first digits of an upper bound, so that the text claims no more than the number."""
    return float(Context(digits, ROUND_CEILING).create_decimal(repr(float(value))))
