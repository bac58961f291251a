"""Bounds on the error between two predictions, from bounds on the outputs before their links."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skeverywhere._core.link import LOG, Link

HUGE = 1e100  # Stands for an error with no bound, such as one relative to zero.


class Output(NamedTuple):
    """How a sum becomes a prediction."""

    link: Link
    clip: tuple[float, float]
    rounding: float  # Of the sum.
    eps: float  # Of the precision in which the link is computed.

    def predictions(self, sums: np.ndarray) -> np.ndarray:
        return self.link.predictions(np.clip(sums, *self.clip))


@dataclass(frozen=True)
class Error:
    """How far one prediction exceeds another, in units of `scales` of the reference's."""

    model: Output
    reference: Output
    scales: Callable[[np.ndarray], np.ndarray] | None
    sign: int  # 1 for how far the model's is the larger, and −1 for the reference's.

    @property
    def terms(self) -> list[tuple[int, int]]:
        """For each quantity that `upper` needs, its weights on the model and on the reference."""
        lead = [(self.sign, -self.sign)] * self._is_alike
        if self._needs_only_the_lead:
            return lead
        own = [(self.sign, 0), (0, -self.sign)]
        return lead + own + [(0, self.sign)] * (self.scales is not None)

    def upper(self, *bounds: np.ndarray) -> np.ndarray:
        """Bound the error, from a bound on each of the `terms`. At a point, it is the error."""
        known = dict(zip(self.terms, bounds, strict=True))
        with np.errstate(over="ignore", invalid="ignore"):
            errors = self._upper(known)
        return np.nan_to_num(errors, nan=HUGE, neginf=-np.inf).clip(max=HUGE)

    @property
    def _is_alike(self) -> bool:
        """Whether the difference of the sums limits that of the predictions."""
        model, reference = self.model, self.reference
        return (model.link.name, model.clip) == (reference.link.name, reference.clip)

    @property
    def _is_ratio(self) -> bool:
        return self._is_alike and self.scales is not None and self.model.link.name == LOG.name

    @property
    def _needs_only_the_lead(self) -> bool:
        if not self._is_alike or np.isfinite(self.model.clip).any():
            return False
        if self.scales is None:
            return self.model.link.is_identity
        return self._is_ratio and not self.scales(np.zeros(1)).any()

    def _upper(self, known: dict[tuple[int, int], np.ndarray]) -> np.ndarray:
        model, reference, sign = self.model, self.reference, self.sign
        eps = 16 * max(each.eps * (not each.link.is_identity) for each in (model, reference))
        lead = known.get((sign, -sign), np.inf) + model.rounding + reference.rounding
        ratio = sign * np.expm1(sign * (lead + eps)) if self._is_ratio else HUGE
        if self._needs_only_the_lead:
            return np.asarray(ratio if self._is_ratio else lead)
        own = sign * (known[sign, 0] + model.rounding)
        other = -sign * (known[0, -sign] + reference.rounding)
        (larger, high), (smaller, low) = [(model, own), (reference, other)][::sign]
        top, bottom = larger.predictions(high), smaller.predictions(low)
        errors = top - bottom
        if self._is_alike:
            # A step of this length is steepest at one end of the range, or for a logit around zero.
            step = np.minimum(lead, high - low).clip(min=0)
            starts = np.array([low, high - step, np.clip(-step / 2, low, high - step)])
            starts = np.clip(starts, model.clip[0], np.maximum(model.clip[1] - step, model.clip[0]))
            rises = model.predictions(starts + step) - model.predictions(starts)
            errors = np.minimum(errors, rises.max(axis=0))
        errors = errors + eps * (abs(top) + abs(bottom))
        if self.scales is None:
            return errors
        far = sign * (known[0, sign] + reference.rounding)
        ends = np.sort([reference.predictions(other), reference.predictions(far)], axis=0)
        nearest = np.clip(0.0, *ends)
        scales = self.scales(nearest.ravel()).reshape(nearest.shape)
        return np.minimum(errors / np.maximum(scales, 1e-300), np.maximum(ratio, 0))
