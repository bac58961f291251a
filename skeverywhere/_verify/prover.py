"""Proves claims about raw columns, through the steps that lie between them and a form."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._core.verdict import Reach
from skeverywhere._forms.base import Clipped, Conditions, Form, Scope, Unread, unclipped
from skeverywhere._forms.claim import Attempt, Claim, Indifference, Readout
from skeverywhere._readers.preprocessor import read
from skeverywhere._readers.registry import form_of
from skeverywhere._table.clamping import image
from skeverywhere._table.domain import Axis, Domain

N_CHECKS = 16  # Points at which a form must agree with its model.
CLAMPED = "the model clamps this column to the domain of its fit, and is flat beyond that"
MISREAD = "the model does not predict as its parameters say that it should"
NOTHING = Readout(np.empty(0), np.empty(0, dtype=int), np.empty(0), {}, {}, 0.0)


class Prover:
    """Proves claims on one domain, about any model behind the same steps.

    Parameters
    ----------
    domain : Domain
        The raw columns.
    steps : sequence of transformers, None or str
        What rows go through. None means that the model reads the domain's coordinates, and a
        string is the reason why the steps cannot be read.
    inputs : Domain, default=None
        The model's own domain, if it reads coordinates.
    limits : dict, default={}
        By position, the axes to which columns are clamped before the steps.
    ignored : collection of int, default=()
        Those of them that are set to one value even where they are missing.
    """

    def __init__(
        self,
        domain: Domain,
        steps: Sequence[Any] | str | None,
        inputs: Domain | None = None,
        limits: Mapping[int, Axis] = MappingProxyType({}),
        ignored: Collection[int] = (),
    ) -> None:
        self._given, self._limits, self._ignored = domain, limits, ignored
        seen = (image(a, limits[j]) if j in limits else a for j, a in enumerate(domain.axes))
        axes = (a._replace(missing=False) if j in ignored else a for j, a in enumerate(seen))
        self.domain = domain = replace(domain, axes=tuple(axes))
        if steps is None:
            self.readout = read([], domain, np.asarray)
        else:
            self.readout = (
                steps if isinstance(steps, str) else read(steps, domain, domain.rows, inputs)
            )
        self.scope = Scope(NOTHING if isinstance(self.readout, str) else self.readout, domain)

    def form(self, model: Any) -> Form:
        """Read a model, as far as the steps before it allow."""
        form = form_of(model)
        return _unread(form, self.readout) if isinstance(self.readout, str) else form

    def confirmed(self, form: Form, evaluate: Callable[[np.ndarray], np.ndarray]) -> Form:
        """Return a form if it agrees with the model's own predictions, and else take it back."""
        if isinstance(unclipped(form), Unread):
            return form
        points = self.domain.at(np.random.default_rng(0).random((N_CHECKS, len(self.domain.axes))))
        readout, expected = self.scope.readout, evaluate(points)
        inputs = readout.at(self.domain, points)
        slack = form.rounding(inputs) + 100 * readout.error * np.ptp(expected)
        agrees = np.allclose(form.outputs(inputs), expected, rtol=0, atol=slack, equal_nan=True)
        return form if agrees else Unread(MISREAD)

    def is_held(self, claim: Claim) -> bool:
        """Say whether a claim holds because the model sees one value of its column."""
        if claim.axis is None or claim.axis not in self._limits:
            return False
        return (
            self.domain.axes[claim.axis].low == self.domain.axes[claim.axis].high
            and claim.limit >= 0
        )

    @torch_defaults()
    def prove(self, form: Form, claim: Claim) -> Attempt:
        if self.is_held(claim):
            return Attempt.success(self.domain)
        if self._is_flattened(claim.axis) and not self._keeps(claim):
            return Attempt.failure(self.domain, CLAMPED)
        attempt = self._in_given_domain(form.prove(claim, self.scope))
        return attempt._replace(bound=math.nan) if self._is_flattened(claim.axis) else attempt

    def is_blind(self, axes: Sequence[int]) -> bool:
        """Say whether the model sees one value in each of these columns, whatever they hold."""
        return bool(axes) and all(j in self._ignored for j in axes)

    def prove_indifference(self, form: Form, claim: Indifference) -> Attempt:
        is_read = not isinstance(self.readout, str)
        if self.is_blind(claim.axes) or (is_read and not any(map(self._moves, claim.axes))):
            return Attempt.success(self.domain, 0.0)
        return self._in_given_domain(form.prove_indifference(claim, self.scope))

    def _moves(self, j: int) -> bool:
        readout = self.scope.readout
        parts = readout.slopes[readout.inputs(j)], readout.tables.get(j), readout.missing.get(j)
        return any(part is not None and part.any() for part in parts)

    def _in_given_domain(self, attempt: Attempt) -> Attempt:
        """Move witnesses to points that are clamped to them."""
        if (stencils := attempt.witnesses) is None or not len(stencils):
            return attempt
        points = self._given.project(np.concatenate(stencils))
        return attempt._replace(witnesses=points.reshape(stencils.shape))

    def conditions(self, form: Form, claim: Claim | None, *, nearest: bool) -> Conditions | None:
        return None if claim is None else form.conditions(claim, self.scope, nearest=nearest)

    def reach(self, form: Form, claim: Claim) -> Reach:
        """Say how far beyond the domain a claim holds, given that it is proved on it."""
        axes, j = self._given.axes, claim.axis
        # The domain holds every value that the model can see in such a column.
        covered = {k for k, limit in self._limits.items() if _covers(self.domain.axes[k], limit)}
        if j in covered and self.is_held(claim):
            return "everywhere"
        if j in self._limits and not (j in covered and self._keeps(claim)):
            return "domain"
        free = [axis for k, axis in enumerate(axes) if k not in covered]
        own = [] if j is None or j in covered else [axes[j]]
        if form.extends(claim, self.scope, along=any(axis.levels is None for axis in own)):
            free = [axis for axis in own if axis.levels is not None]
        if any(axis.levels is None for axis in free):
            return "domain"
        if not free:
            return "everywhere"
        return "intervals" if any(axis.levels is None for axis in axes) else "domain"

    def _is_flattened(self, j: int | None) -> bool:
        if j is None or j not in self._limits:
            return False
        given, seen = self._given.axes[j], self.domain.axes[j]
        return (given.low, given.high, given.levels) != (seen.low, seen.high, seen.levels)

    def _keeps(self, claim: Claim) -> bool:
        """Say whether clamping a claim's own column leaves it true. A set makes steps."""
        has_steps = claim.axis is not None and self._limits[claim.axis].levels is not None
        return claim.is_direction if has_steps else claim.survives_flattening


def _covers(seen: Axis, limit: Axis) -> bool:
    if limit.low == limit.high:
        return True
    return (seen.low, seen.high, seen.levels) == (limit.low, limit.high, limit.levels)


def _unread(form: Form, reason: str) -> Form:
    """Keep only what is known without the form's inputs: its range, or why it was not read."""
    if isinstance(unclipped(form), Unread):
        return form
    return replace(form, form=Unread(reason)) if isinstance(form, Clipped) else Unread(reason)
