"""Chooses the proof that suits a fitted model."""

from collections.abc import Callable, Sequence

import numpy as np

from skeverywhere._core.claim import Attempt, Claim, Readout
from skeverywhere._core.problem import Function
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._fitting.domain import collapsed
from skeverywhere._fitting.encoder import Encoder
from skeverywhere._fitting.spec import Transformer
from skeverywhere._readers.preprocessor import read
from skeverywhere._table.domain import Domain
from skeverywhere.domains.proofs import additive, kernel, network, polynomial, trees
from skeverywhere.domains.proofs.additive_tables import Tables, tabulate
from skeverywhere.domains.proofs.branch_and_bound import Progress
from skeverywhere.models.boosting import BoostedFunction
from skeverywhere.models.kernel import KernelFeatures
from skeverywhere.models.linear import FeatureMap, Identity, LinearFunction
from skeverywhere.models.mlp import MLPFunction
from skeverywhere.models.polynomial import ChebyshevFeatures
from skeverywhere.models.spline.features import SplineFeatures

ADDITIVE = (Identity, SplineFeatures)
BY_BRANCHING: dict[type, Callable[..., Attempt]] = {
    ChebyshevFeatures: polynomial.prove,
    KernelFeatures: kernel.prove,
    MLPFunction: network.prove,
}
NO_BOUNDS = (
    "no bound is known on this kind of model; a linear model, Spline, Polynomial, Kernel or MLP "
    "would allow a proof"
)
CLIPPED = "the model is clipped to a range, which may break it"
HELD_BEHIND_STEPS = (
    "a column is left out of the model behind a Pipeline's steps; passing them as preprocessor= "
    "would allow a proof"
)


class Prover:
    """Proves claims on one domain, about any model behind one encoder."""

    def __init__(
        self, encoder: Encoder, domain: Domain, before: Sequence[Transformer] = ()
    ) -> None:
        """`before` are the steps of a Pipeline that lead up to the encoder."""
        self._held, self.domain = encoder.held, domain
        self._tables: dict[tuple[int | None, int], tuple[FeatureMap, Tables]] = {}
        self.readout: Readout | str = HELD_BEHIND_STEPS
        if not before and encoder.reads_points_of(domain):
            self.readout = read([], domain, np.asarray)
        elif not (before and self._held):
            self.domain = collapsed(domain, self._held)
            steps = [*before, *encoder.steps]
            self.readout = read(steps, self.domain, self.domain.rows, encoder.inputs)
        else:
            self._held = {}

    def tabulate(
        self, features: FeatureMap, readout: Readout, domain: Domain, claim: Claim
    ) -> Tables:
        """Tabulate a derivative of the features once, as they stay the same from round to round."""
        key = claim.axis, claim.order
        if key not in self._tables or self._tables[key][0] is not features:
            self._tables[key] = features, tabulate(features, readout, domain, claim)
        return self._tables[key][1]

    def holds_identically(self, claim: Claim) -> bool:
        return claim.axis in self._held and claim.limit >= 0

    @torch_defaults()
    def prove(self, function: Function, claim: Claim, progress: Progress | None = None) -> Attempt:
        domain = self.domain
        if claim.axis in self._held:
            holds = self.holds_identically(claim)
            return Attempt.success(domain) if holds else Attempt.failure(domain)
        if (known := _by_clipping(function, claim)) is not None:
            return Attempt.success(domain) if known else Attempt.failure(domain, CLIPPED)
        if isinstance(self.readout, str):
            return Attempt.failure(domain, self.readout)
        if isinstance(function, BoostedFunction):
            return trees.prove(function, self.readout, domain, claim)
        kind = type(getattr(function, "features", function))
        if isinstance(function, LinearFunction) and kind in ADDITIVE:
            return additive.prove(function, self.readout, domain, claim, self.tabulate)
        if kind in BY_BRANCHING:
            return BY_BRANCHING[kind](function, self.readout, domain, claim, None, progress)
        return Attempt.failure(domain, NO_BOUNDS)


def _by_clipping(function: Function, claim: Claim) -> bool | None:
    """Say whether the range of the outputs decides a claim. If not, clipping keeps a proof."""
    if not isinstance(function, MLPFunction | BoostedFunction):
        return None
    if not np.isfinite(function.output_range).any():
        return None
    if claim.order:
        return None if claim.order == 1 and claim.limit >= 0 else False
    lowest, highest = sorted(claim.weights.sum() * np.array(function.output_range))
    return True if highest <= claim.limit else False if lowest > claim.limit else None
