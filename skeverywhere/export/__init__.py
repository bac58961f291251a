"""Fitted models as C source, and as ONNX."""

from skeverywhere.export.onnx_model import export_onnx
from skeverywhere.export.source import export_c

__all__ = ["export_c", "export_onnx"]
