"""Choosing `tolerance` and `gamma`."""

from skeverywhere._core.public import publish as _publish
from skeverywhere.model_selection.estimators import (
    PointwiseConstrainedClassifierCV,
    PointwiseConstrainedRegressorCV,
)
from skeverywhere.model_selection.feasibility import SmallestTolerance, smallest_tolerance
from skeverywhere.model_selection.paths import gamma_path, tolerance_path
from skeverywhere.model_selection.refit import best_tail_within

__all__ = [
    "PointwiseConstrainedClassifierCV",
    "PointwiseConstrainedRegressorCV",
    "SmallestTolerance",
    "best_tail_within",
    "gamma_path",
    "smallest_tolerance",
    "tolerance_path",
]
_publish(globals())
