"""Sums of decision trees."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.claim import Attempt, Claim, Indifference, Readout, Unsupported
from skeverywhere._forms.decision.cells import Columns
from skeverywhere._forms.decision.claims import Decision
from skeverywhere._forms.decision.nodes import LEAF, Nodes, Tree
from skeverywhere._forms.decision.order import neighbours
from skeverywhere._forms.signs import Trend, follows

__all__ = ["LEAF", "Tree", "TreeEnsemble", "trees_follow"]

STEPS = "trees move in steps, and their second differences are only searched"


@dataclass(frozen=True, eq=False)
class TreeEnsemble(Form):
    """Each output is the sum of its trees."""

    trees: list[Tree]
    n_inputs: int
    n_outputs: int
    eps: float = EPS  # Of the precision in which the model adds up its leaves.
    # By input, the first and the last of the numbers that are taken for a missing value.
    blanks: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        inputs, outputs = inputs.astype(np.float64), np.zeros((len(inputs), self.n_outputs))
        for i, (low, high) in self.blanks.items():
            inputs[(low <= inputs[:, i]) & (inputs[:, i] <= high), i] = np.nan
        for tree in self.trees:
            outputs[:, tree.output] += tree.outputs(inputs)
        return outputs

    def rounding(self, inputs: np.ndarray) -> float:
        size = sum(abs(tree.value[tree.feature == LEAF]).max() for tree in self.trees)
        return (len(self.trees) + 8) * self.eps * float(size)

    def edges(self) -> dict[int, np.ndarray]:
        feature = np.concatenate([[LEAF], *(tree.feature for tree in self.trees)])
        threshold = np.concatenate([[0.0], *(tree.threshold for tree in self.trees)])
        edges = {i: np.unique(threshold[feature == i]) for i in np.unique(feature)[1:].tolist()}
        for i in edges.keys() & self.blanks.keys():
            edges[i] = np.r_[edges[i], np.nextafter(self.blanks[i][0], -np.inf), self.blanks[i][1]]
        return edges

    def weighted(self, weights: np.ndarray) -> list[Tree]:
        """Return trees that add up to weights·f."""
        return [tree.times(weights[tree.output]) for tree in self.trees if weights[tree.output]]

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        if self.extends(claim, scope, along=True):
            return Attempt.success(scope.domain, 0.0)
        if claim.order == 2:
            return self._bend(claim, scope)
        try:
            decision = self._decision(claim.weights, scope)
            if claim.axis is None:
                return decision.value(claim.limit)
            if claim.limit >= 0 and self._is_in_order(claim.weights, claim.axis, scope):
                return Attempt.success(scope.domain, 0.0)
            return decision.slope(claim.axis, claim.limit)
        except Unsupported as error:
            return Attempt.failure(scope.domain, str(error))

    def prove_indifference(self, claim: Indifference, scope: Scope) -> Attempt:
        try:
            return self._decision(claim.weights, scope).indifference(claim.axes, claim.limit)
        except Unsupported as error:
            return Attempt.failure(scope.domain, str(error))

    def extends(self, claim: Claim, scope: Scope, *, along: bool) -> bool:
        if not claim.survives_flattening:
            return False
        own = claim._replace(weights=np.ones(1))
        return trees_follow(self._trend(claim.weights), scope.readout, own)

    def _bend(self, claim: Claim, scope: Scope) -> Attempt:
        """On an interval, a jump in either direction bends both ways, at its foot and its top."""
        assert claim.axis is not None
        j, reason = claim.axis, ""
        for sign in (1, -1):
            rise = self.prove(Claim(sign * claim.weights + 0.0, j, 1, 0.0), scope)
            reason = reason or ("" if rise.proved else STEPS)
            if rise.refuted and scope.domain.axes[j].levels is None:
                assert rise.witnesses is not None
                wide, close = rise.witnesses[::2], rise.witnesses[1::2]
                stencils = np.stack([wide[:, 0], close[:, int(sign < 0)], wide[:, 1]], axis=1)
                stencils = stencils[(np.diff(stencils[:, :, j]) > 0).all(axis=1)]
                return Attempt(False, wide[:, 0], STEPS, witnesses=stencils, refuted=True)
        if reason or claim.limit < 0:
            return Attempt.failure(scope.domain, STEPS)
        return Attempt.success(scope.domain, 0.0)

    def _is_in_order(self, weights: np.ndarray, axis: int, scope: Scope) -> bool:
        """Say whether no tree by itself ever rises along a column, as after a repair."""
        nodes, columns = self._nodes(weights), Columns(scope.domain, [scope.readout], self.blanks)
        with suppress(Unsupported):
            pairs = neighbours(nodes, columns, axis, with_missing=False)
            return all(not scope.is_late and (np.diff(nodes.value[p]) <= 0).all() for p in pairs)
        return False

    def _decision(self, weights: np.ndarray, scope: Scope) -> Decision:
        columns = Columns(scope.domain, [scope.readout], self.blanks)
        return Decision(self._nodes(weights), self.eps, columns, scope)

    def _nodes(self, weights: np.ndarray) -> Nodes:
        """Return the nodes of weights·f. Only the last are kept, since a forest's are large."""
        if vars(self).get("_last", [None])[0] != tuple(weights):
            vars(self)["_last"] = tuple(weights), Nodes(self.weighted(weights))
        return vars(self)["_last"][1]

    def _trend(self, weights: np.ndarray) -> Trend:
        """Return how weights·f may move with each input, in one row.

        Two rows that differ in one input part at a split on it, so it is enough to compare the
        leaves on the two sides of each split. A rounded sum never falls as its terms rise.
        """
        nodes = self._nodes(weights)
        inputs, trend = nodes.feature[nodes.splits], np.zeros((2, 1, self.n_inputs), dtype=bool)
        has_no_order = nodes.has_categories[nodes.splits] | np.isin(inputs, list(self.blanks))
        for moves, gains in zip(trend, nodes.steps(nodes.splits), strict=True):
            moves[0, inputs[has_no_order | (gains > 0)]] = True
        return Trend(*trend)


def trees_follow(trend: Trend, readout: Readout, claim: Claim) -> bool:
    """Say whether a claim follows from the trend of each output of some trees in each input."""
    # Trees read missing values, and each tree keeps its direction whatever its other inputs hold.
    return follows(Trend.of(claim.weights).chain(trend), readout._replace(missing={}), claim)
