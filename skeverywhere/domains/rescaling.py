"""Brings a model within bounds on its values by shrinking or by clipping it."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skeverywhere._core.claim import Claim
from skeverywhere._core.problem import Function
from skeverywhere.models.boosting import BoostedFunction
from skeverywhere.models.linear import LinearFunction
from skeverywhere.models.mlp import MLPFunction
from skeverywhere.models.network import NetworkFunction

Excess = tuple[float, float, float]  # sign·f must be at most an aim, and reaches this worst value.


def shrunk(function: Function, bounds: Sequence[Excess], outputs: np.ndarray) -> Function:
    """Return anchor + t·(f − anchor), for a model of one output with these training outputs."""
    upper = min((aim for sign, aim, _ in bounds if sign > 0), default=np.inf)
    lower = max((-aim for sign, aim, _ in bounds if sign < 0), default=-np.inf)
    if np.isfinite(upper - lower):
        anchor = (lower + upper) / 2
    else:  # The end of the outputs that is free stays where it is.
        anchor = min(outputs.min(), upper) if np.isfinite(upper) else max(outputs.max(), lower)
    shares = [(aim - s * anchor) / (worst - s * anchor) for s, aim, worst in bounds if worst > aim]
    t = max(min(shares, default=1.0), 0.0)
    if isinstance(function, LinearFunction):
        intercept = anchor + t * (function.intercept - anchor)
        return replace(function, coef=t * function.coef, intercept=intercept)
    assert isinstance(function, NetworkFunction)
    network = copy.deepcopy(function)
    network.baseline = anchor + t * (function.baseline - anchor)
    network.spread = t * function.spread
    return network


def clipping_range(claims: Sequence[Claim]) -> tuple[float, float] | None:
    """Return the range that the claims on values ask for, if clipping to it keeps the others."""
    if any(claim.order == 2 or (claim.order and claim.limit < 0) for claim in claims):
        return None
    values = [(claim.weights.sum(), claim.limit) for claim in claims if claim.order == 0]
    lower = max((-limit for sign, limit in values if sign < 0), default=-np.inf)
    upper = min((limit for sign, limit in values if sign > 0), default=np.inf)
    return (float(lower) + 0.0, float(upper)) if values and lower <= upper else None


def clipped(function: Function, output_range: tuple[float, float]) -> Function:
    if isinstance(function, BoostedFunction):
        return replace(function, output_range=output_range)
    assert isinstance(function, MLPFunction)
    network = copy.copy(function)
    network.output_range = output_range
    return network
