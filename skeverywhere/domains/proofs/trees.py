"""Monotone trees: which claims LightGBM can build in, and the proof that it did."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from skeverywhere._core.claim import Attempt, Claim, Readout
from skeverywhere._table.domain import Domain
from skeverywhere.domains.proofs.monotone import Trend, along, follows
from skeverywhere.models.boosting import BoostedFunction, Boosting

NOT_BUILT_IN = (
    "boosted trees are proved only where the fit built it in; Increasing, Decreasing or Bounded "
    "among the constraints would allow a proof"
)
STEPS = "trees move in steps, and so can be held only to Increasing, Decreasing and Bounded"
NO_DIRECTION = (
    "its column must reach the trees as a number or an ordered category, not one-hot encoded, and "
    "with more than two classes every direction must have the same label"
)


def monotone_trees(
    model: Boosting, readout: Readout | str, inputs: Domain, named: Sequence[tuple[str, Claim]]
) -> Boosting:
    """Return trees that meet the claims which clipping has left, whatever their splits."""
    if not named:
        return model
    for name, claim in named:
        if claim.order and (claim.order, claim.limit) != (1, 0):
            raise _refusal(name, STEPS)
    if bounds := [name for name, claim in named if not claim.order]:
        raise ValueError(f"No prediction lies in all the ranges of {bounds}. Widen one of them.")
    if isinstance(readout, str):
        raise _refusal(named[0][0], readout)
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
        if not _follows(Trend(signs >= 0, signs <= 0), readout, claim):
            raise _refusal(name, NO_DIRECTION)
    model = copy.copy(model)
    model._input_signs, model._output_signs = input_signs, output_signs
    return model


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"Boosting cannot impose constraint {name!r}: {reason}. Otherwise use model='spline'."
    )


def prove(function: BoostedFunction, readout: Readout, domain: Domain, claim: Claim) -> Attempt:
    """Prove a direction from the fitted trees, without taking LightGBM's word for it."""
    proved = claim.order == 1 and _follows(_trend(function), readout, claim)
    return Attempt.success(domain) if proved else Attempt.failure(domain, NOT_BUILT_IN)


def _follows(trend: Trend, readout: Readout, claim: Claim) -> bool:
    # Trees read missing values, and each tree keeps its direction whatever its other inputs hold.
    return follows(Trend.of(claim.weights).chain(trend), readout._replace(missing={}), claim)


def _trend(function: BoostedFunction) -> Trend:
    """Return how each output may move with each input.

    Two rows that differ in one input part at a split on it, so it is enough to compare the leaves
    on the two sides of each split. A rounded sum never falls as its terms rise.
    """
    dump = function.booster.dump_model()
    n_outputs = dump["num_tree_per_iteration"]
    trend = Trend(*np.zeros((2, n_outputs, len(dump["feature_names"])), dtype=bool))

    def extremes(node: dict[str, Any], output: int) -> tuple[float, float]:
        if "leaf_value" in node:
            return node["leaf_value"], node["leaf_value"]
        left, right = extremes(node["left_child"], output), extremes(node["right_child"], output)
        has_no_order = node["decision_type"] != "<="
        trend.rises[output, node["split_feature"]] |= has_no_order or right[1] > left[0]
        trend.falls[output, node["split_feature"]] |= has_no_order or right[0] < left[1]
        return min(left[0], right[0]), max(left[1], right[1])

    for tree in dump["tree_info"]:
        extremes(tree["tree_structure"], tree["tree_index"] % n_outputs)
    return trend
