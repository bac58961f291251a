"""Understanding a fit: what holds on new rows, and which rows are responsible for its cost."""

from skeverywhere.inspection.generalization import GeneralizationBound, generalization_bound
from skeverywhere.inspection.guarantees import ViolationBound, held_out_rows_needed, violation_bound

__all__ = [
    "GeneralizationBound",
    "ViolationBound",
    "generalization_bound",
    "held_out_rows_needed",
    "violation_bound",
]
