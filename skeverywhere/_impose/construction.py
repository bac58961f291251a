"""For each kind of model, the one to fit under some probes, and those that it meets by design."""

import copy
from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import NamedTuple

import numpy as np

from skeverywhere._core.problem import Problem
from skeverywhere._fitting.solved import Solved
from skeverywhere._forms.claim import Claim, Readout
from skeverywhere._forms.signs import Trend, along, follows
from skeverywhere._forms.trees import trees_follow
from skeverywhere._impose.mending import mended
from skeverywhere._impose.oracle import Oracle
from skeverywhere._impose.rescaling import UNBOUNDED, bounds_values, clipping_range
from skeverywhere._models.base import Model
from skeverywhere._models.boosting import Boosting
from skeverywhere._models.kernel import Kernel
from skeverywhere._models.linear import FeatureMap, FixedFeatures, Linear
from skeverywhere._models.mlp import MLP
from skeverywhere._models.monotone import MonotoneMLP
from skeverywhere._models.polynomial import Polynomial
from skeverywhere._models.spline import Spline
from skeverywhere._verify.probes.base import Probe

STEPS = "trees move in steps, and so can be held only to directions, Bounded and Indifferent"
NO_DIRECTION = (
    "its column must reach the trees as a number or an ordered category, not one-hot encoded, and "
    "with more than two classes every direction must have the same label"
)


class Brief(NamedTuple):
    """What a model is built for."""

    probes: dict[Probe, str]  # Each with the name of its requirement.
    readout: Readout | str
    problem: Problem
    seed: int

    @property
    def claims(self) -> list[Claim]:
        return [probe.claim for probe in self.probes if probe.claim is not None]


class Design(NamedTuple):
    """A model to fit."""

    model: Model
    met: Sequence[Probe] = ()  # Whatever its weights, once it is clipped.
    features: FeatureMap | None = None  # If it is linear in its weights.
    may_lose_to_a_line: bool = False  # Through the margin that its proofs need.
    line_scale: np.ndarray | None = None  # That of the penalty on such a line.
    finish: Callable[[Solved, Oracle], Solved] = lambda solved, _: solved  # After each solve.


@singledispatch
def design(model: Model, brief: Brief) -> Design:
    return Design(model)


def _on(features: FeatureMap) -> Design:
    return Design(FixedFeatures(features), features=features)


def _has_directions(brief: Brief) -> bool:
    return any(claim.is_direction for claim in brief.claims)


@design.register
def _(model: Linear, brief: Brief) -> Design:
    return _on(model._fit_features(brief.problem, brief.seed))


@design.register
def _(model: Polynomial, brief: Brief) -> Design:
    features = model._fit_features(brief.problem, brief.seed)
    return _on(features)._replace(may_lose_to_a_line=_has_directions(brief))


@design.register
def _(model: Kernel, brief: Brief) -> Design:
    with_line = any(claim.order == 1 for claim in brief.claims)
    features = model._fit_features(brief.problem, brief.seed, with_line)
    return _on(features)._replace(
        may_lose_to_a_line=_has_directions(brief), line_scale=features.trend
    )


@design.register
def _(model: Spline, brief: Brief) -> Design:
    """A curve that went flat beyond its knots would lose any shape but a direction."""
    features, readout = model._fit_features(brief.problem, brief.seed), brief.readout
    if model.interactions or isinstance(readout, str):
        return _on(features)
    axes = {c.axis for c in brief.claims if c.axis is not None and not c.survives_flattening}
    return _on(
        features.continued({i for j in axes for i in readout.inputs(j) if readout.slopes[i]})
    )


@design.register
def _(model: MLP, brief: Brief) -> Design:
    clipped = _met_by_clipping(brief)
    if isinstance(brief.readout, str):
        return Design(model, clipped)
    asked = {probe: probe.claim for probe in brief.probes if probe.claim is not None}
    network, holds = monotone_network(model, brief.readout, list(asked.values()))
    return Design(
        network, [*clipped, *(probe for probe, met in zip(asked, holds, strict=True) if met)]
    )


@design.register
def _(model: Boosting, brief: Brief) -> Design:
    claims = {probe: probe.claim for probe in brief.probes if probe.claim is not None}
    for probe, claim in claims.items():
        if claim.order and not claim.is_direction:
            raise _refusal(brief.probes[probe], STEPS)
    clipped = _met_by_clipping(brief)
    named = [
        (brief.probes[probe], claim) for probe, claim in claims.items() if probe not in clipped
    ]
    if bounds := [name for name, claim in named if not claim.order]:
        raise ValueError(f"No prediction lies in all the ranges of {bounds}. Widen one of them.")
    along_columns = {probe: name for probe, name in brief.probes.items() if probe.varied}
    if not along_columns:
        return Design(model, list(claims))
    if isinstance(brief.readout, str):
        raise _refusal(next(iter(along_columns.values())), brief.readout)
    model = _monotone_trees(model, brief, named) if named else model
    return Design(model, [*claims, *along_columns], finish=partial(mended, along_columns))


def _met_by_clipping(brief: Brief) -> list[Probe]:
    """Return the limits on values, if clipping to them leaves every other claim true."""
    keeps = all(claim.order == 0 or claim.survives_flattening for claim in brief.claims)
    is_possible = keeps and clipping_range(brief.probes) != UNBOUNDED
    return list(filter(bounds_values, brief.probes)) if is_possible else []


def monotone_network(
    model: MLP, readout: Readout, claims: Sequence[Claim]
) -> tuple[Model, list[bool]]:
    """Return the network to train, and whether each claim holds of it whatever its weights.

    Only a slope's limit of 0 is built in, since a sign would ask too much for a looser one: it
    would flatten a slope that must lie between 0 and 1.
    """
    if not claims:
        return model, []
    allowed = Trend(*np.ones((2, len(claims[0].weights), len(readout.base)), dtype=bool))
    for claim in claims:
        if claim.axis is None or not claim.is_direction:
            continue
        inputs = along(readout, claim.axis)
        # An input that goes both ways, as a middle level's indicator does, has no sign to give.
        if not (inputs.rises & inputs.falls).any():
            harm = np.outer(np.sign(claim.weights), 1.0 * inputs.rises - inputs.falls)
            allowed = Trend(allowed.rises & (harm <= 0), allowed.falls & (harm >= 0))
    holds = [follows(Trend.of(c.weights).chain(allowed), readout, c) for c in claims]
    if not any(holds) or np.all(allowed):
        return model, holds
    return MonotoneMLP(model, *allowed), holds


def _monotone_trees(model: Boosting, brief: Brief, named: list[tuple[str, Claim]]) -> Boosting:
    """Return trees that keep these directions, whatever their splits."""
    readout, inputs = brief.readout, brief.problem.domain
    assert inputs is not None and not isinstance(readout, str)
    # With several classes, one logit rises against all the others.
    first = np.sum([claim.weights for name, claim in named if name == named[0][0]], axis=0)
    output_signs = np.where(first * first[0] < 0, -1, 1)
    input_signs = np.zeros(len(inputs.axes), dtype=int)
    for _, claim in named:
        assert claim.axis is not None
        rises, falls = along(readout, claim.axis)
        moves = (rises != falls) & [axis.ordered for axis in inputs.axes]
        input_signs[moves] = np.sign(claim.weights @ output_signs) * np.where(rises, -1, 1)[moves]
    signs = np.outer(output_signs, input_signs)
    for name, claim in named:
        if not trees_follow(Trend(signs >= 0, signs <= 0), readout, claim):
            raise _refusal(name, NO_DIRECTION)
    model = copy.copy(model)
    model._input_signs, model._output_signs = input_signs, output_signs
    return model


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"Boosting cannot impose constraint {name!r}: {reason}. Otherwise use model='spline'."
    )
