"""Choosing `tolerance` and `gamma`."""

from skeverywhere.model_selection.feasibility import SmallestTolerance, smallest_tolerance

__all__ = ["SmallestTolerance", "smallest_tolerance"]
