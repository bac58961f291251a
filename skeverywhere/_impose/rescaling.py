"""Brings a model within bounds on its values by shrinking or by clipping it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from skeverywhere._core.problem import Function
from skeverywhere._verify.probes.base import Probe

Range = tuple[float, float]
Excess = tuple[float, float, float]  # sign·f must be at most an aim, and reaches this worst value.

UNBOUNDED: Range = (-math.inf, math.inf)


def bounds_values(probe: Probe) -> bool:
    return probe.claim is not None and probe.claim.order == 0


def clipping_range(probes: Iterable[Probe]) -> Range:
    """Return the range that the limits on values ask for, unless they leave none."""
    values = [(probe.weights.sum(), probe.limit) for probe in filter(bounds_values, probes)]
    lower = max((-limit for sign, limit in values if sign < 0), default=-math.inf)
    upper = min((limit for sign, limit in values if sign > 0), default=math.inf)
    return (float(lower) + 0.0, float(upper)) if lower <= upper else UNBOUNDED


def clipped(function: Any, output_range: Range) -> Function:
    return function if output_range == UNBOUNDED else function.clipped(output_range)


def shrunk(function: Any, bounds: Sequence[Excess], outputs: np.ndarray) -> Function:
    """Return anchor + t·(f − anchor), for a model of one output with these training outputs."""
    upper = min((aim for sign, aim, _ in bounds if sign > 0), default=np.inf)
    lower = max((-aim for sign, aim, _ in bounds if sign < 0), default=-np.inf)
    if np.isfinite(upper - lower):
        anchor = (lower + upper) / 2
    else:  # The end of the outputs that is free stays where it is.
        anchor = min(outputs.min(), upper) if np.isfinite(upper) else max(outputs.max(), lower)
    shares = [(aim - s * anchor) / (worst - s * anchor) for s, aim, worst in bounds if worst > aim]
    return function.shrunk(anchor, max(min(shares, default=1.0), 0.0))
