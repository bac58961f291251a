"""Fitted models as C source."""

from skeverywhere.export.source import export_c

__all__ = ["export_c"]
