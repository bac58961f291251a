"""Measures of the worst rows, and scorers that let a search choose by them.

A row's error is its absolute error (the Euclidean norm, with several targets), or for a classifier
its log loss in nats. Each function returns a loss, and each scorer returns minus that loss.
"""

from skeverywhere._core.public import publish as _publish
from skeverywhere.metrics._measures import (
    mean_violation,
    tail_error,
    violation_rate,
    worst_group_error,
)
from skeverywhere.metrics._scorers import tail_scorer, violation_scorer, worst_group_scorer

__all__ = [
    "mean_violation",
    "tail_error",
    "tail_scorer",
    "violation_rate",
    "violation_scorer",
    "worst_group_error",
    "worst_group_scorer",
]
_publish(globals())
