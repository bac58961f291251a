"""A line that its model computes in float32."""

import numpy as np

from skeverywhere._forms.additive import Line
from skeverywhere._forms.base import Scope
from skeverywhere._forms.claim import Attempt, Claim, Indifference

EPS32 = float(np.finfo(np.float32).eps)


class SingleLine(Line):
    """A limit on its values, or on their change, must hold with room for that rounding."""

    def rounding(self, inputs: np.ndarray) -> float:
        sizes = abs(inputs) @ abs(self.coef.T) + abs(self.intercept) + 1
        return (self.coef.shape[1] + 8) * EPS32 * float(sizes.max())

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        room = 0.0 if claim.order else self._room(claim.weights, scope)
        attempt = super()._prove(claim._replace(limit=claim.limit - room), scope)
        return attempt._replace(bound=attempt.bound + room)

    def prove_indifference(self, claim: Indifference, scope: Scope) -> Attempt:
        is_used = self.coef[:, np.isin(scope.readout.sources, claim.axes)].any()
        room = 2 * self._room(claim.weights, scope) * is_used
        attempt = super().prove_indifference(claim._replace(limit=claim.limit - room), scope)
        return attempt._replace(bound=attempt.bound + room)

    def _room(self, weights: np.ndarray, scope: Scope) -> float:
        sizes = abs(scope.readout.base) + ranges(scope)
        return float(abs(weights).sum()) * self.rounding(sizes[None])


def ranges(scope: Scope) -> np.ndarray:
    """Return how far each input can be from its value at the domain's lowest corner."""
    readout, domain = scope.readout, scope.domain
    found = abs(readout.slopes) * (domain.high - domain.low)[readout.sources]
    for j, offsets in [*readout.tables.items(), *readout.missing.items()]:
        own = readout.inputs(j)
        found[own] = np.fmax(found[own], abs(offsets).max(axis=0))
    return found
