"""Additive models of B-splines, as linear models on features that make roughness a ridge."""

from skeverywhere._models.spline.model import Spline

__all__ = ["Spline"]
