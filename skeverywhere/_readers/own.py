"""Our models that are linear in their weights."""

import math
from functools import singledispatch
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._forms.additive import Line, SplineExpansion
from skeverywhere._forms.base import Clipped, Form, Unread
from skeverywhere._forms.kernel import KernelExpansion
from skeverywhere._forms.polynomial import ChebyshevSeries
from skeverywhere._forms.spline_features import SplineFeatures
from skeverywhere._models.kernel import KernelFeatures
from skeverywhere._models.linear import LinearFunction
from skeverywhere._models.polynomial import ChebyshevFeatures
from skeverywhere._readers.registry import reads


@reads("skeverywhere", "LinearFunction")
def _linear(function: LinearFunction) -> Form:
    form = _on(function.features, function.coef, function.intercept)
    return Clipped.of(form, function.output_range)


@singledispatch
def _on(features: Any, coef: np.ndarray, intercept: np.ndarray) -> Form:
    return Line(coef, intercept)


@_on.register
def _(features: SplineFeatures, coef: np.ndarray, intercept: np.ndarray) -> Form:
    return SplineExpansion(coef, intercept, features)


@_on.register
def _(features: ChebyshevFeatures, coef: np.ndarray, intercept: np.ndarray) -> Form:
    terms = features.center, features.scale, features.exponents
    return ChebyshevSeries(*terms, *features.series(coef), intercept)


@_on.register
def _(features: KernelFeatures, coef: np.ndarray, intercept: np.ndarray) -> Form:
    similarity, normalization = features.similarity, features.normalization
    if not (isinstance(similarity.kernel, str) and similarity.kernel == "rbf"):
        return Unread("no bound is known for this kernel; kernel='rbf' would allow a proof")
    if sparse.issparse(landmarks := similarity.landmarks):
        landmarks, origin = landmarks.toarray(), np.zeros(landmarks.shape[1])
    else:
        origin = landmarks.mean(axis=0)
    scale = np.full(len(origin), math.sqrt(2 * similarity.parameters["gamma"])) / similarity.units
    coef, line = np.hsplit(coef, normalization.shape[1:])
    slopes = np.zeros((len(coef), len(origin))) if features.trend is None else line / features.trend
    weights, sizes = coef @ normalization.T, abs(coef) @ abs(normalization.T)
    landmarks = (landmarks - origin) * scale
    return KernelExpansion(origin, scale, landmarks, weights, sizes, slopes, intercept)
