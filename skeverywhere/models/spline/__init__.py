"""Additive models of B-splines, as linear models on features that make roughness a ridge."""

from skeverywhere.models.spline.model import Spline

__all__ = ["Spline"]
