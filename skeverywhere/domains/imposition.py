"""The finitely many inequalities that stand for a claim during a fit."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from skeverywhere._core.claim import Claim
from skeverywhere._core.digits import EPS
from skeverywhere._core.losses.logits import Shortfall
from skeverywhere._core.problem import Inputs, Term
from skeverywhere._core.rows import FeatureRows, Rows
from skeverywhere._core.tasks import Task
from skeverywhere._table.domain import Domain
from skeverywhere.domains.proofs.additive import Conditions
from skeverywhere.domains.search import coefficients

SMALLEST_MARGIN, GREATEST_MARGIN = 1e-13, 5e-2
FEATURE_ROUNDING = 1e-12  # Of the targets' spread. A stencil's features are only as exact as this.
SUFFICIENT = "sufficient"  # The shape of conditions that imply the claim, and ask for more.
DIFFERENCES = "differences"  # The shape of all stencils on fixed features.
SIGN_UNIT = 2.0**-40  # A stencil's weights are multiples of this, so that they add up exactly.


class Block(NamedTuple):
    """Inequalities of one shape. The term's tolerance holds each one's factor on the limit."""

    term: Term
    points: np.ndarray  # Where in the domain each binds.
    necessary: bool  # Whether the claim implies them, so that they can prove a conflict.
    gains: np.ndarray  # By which each magnifies the rounding of the features.


class Imposition:
    """A claim, the inequalities gathered for it so far, and the margin kept inside it."""

    def __init__(self, name: str, claim: Claim, domain: Domain, task: Task) -> None:
        self.name, self.claim = name, claim
        if task.spreads is not None:
            task = task.of_target(int(abs(claim.weights).argmax()))
        self._margin = self._greatest_margin = 0.0
        self.worst = -math.inf  # The largest value that the last verdict found.
        self.blocks: dict[Hashable, Block] = {}
        self._width = 1.0 if claim.axis is None else (domain.high - domain.low)[claim.axis]
        self._size = task.spread / self._width**claim.order  # A typical value of the derivative.
        self._slack = FEATURE_ROUNDING * task.spread
        self._loss = Shortfall(task.unit / task.spread)

    @property
    def aim(self) -> float:
        return self.claim.limit - self._margin * self._size

    def is_near_limit(self, values: np.ndarray) -> np.ndarray:
        """Mark the values that have used up most of the margin."""
        return values > self.claim.limit - self._margin * self._size / 4

    @property
    def is_stricter(self) -> bool:
        """Whether its inequalities ask for more than the claim does."""
        return bool(self.blocks) and (self._margin > 0 or SUFFICIENT in self.blocks)

    def set_margin(self, margin: float) -> None:
        self._margin = margin
        self._greatest_margin = min(max(50 * margin, 1e-3), GREATEST_MARGIN)

    def widen(self, factor: float) -> bool:
        """Keep further inside, which makes a proof easier. Say whether that was allowed."""
        before, self._margin = self._margin, min(factor * self._margin, self._greatest_margin)
        return self._margin > before

    def narrow(self) -> None:
        self._margin = self._margin / 100 if self._margin > 100 * SMALLEST_MARGIN else 0.0
        self._greatest_margin = self._margin

    def drop_sufficient(self) -> bool:
        return self.blocks.pop(SUFFICIENT, None) is not None

    def terms(self, *, bare: bool) -> Iterator[tuple[Hashable, Term]]:
        """Yield the hard terms. `bare` ones are implied by the claim: they ask for nothing more."""
        limit, slack = (self.claim.limit, self._slack) if bare else (self.aim, 0.0)
        for shape, (term, _, necessary, gains) in self.blocks.items():
            if necessary or not bare:
                limits = limit * self._factors(shape) + torch.tensor(slack * gains)
                yield shape, replace(term, tolerance=limits)

    def sufficient_points(self) -> np.ndarray:
        """Return where the inequalities bind that ask for more than the claim."""
        return self.blocks[SUFFICIENT].points if SUFFICIENT in self.blocks else np.empty((0, 0))

    def prices(self, shape: Hashable, multipliers: np.ndarray) -> np.ndarray:
        """Return how far the objective would fall, for each unit by which a limit is loosened."""
        weight = self.blocks[shape].term.weight
        return multipliers * self._loss.scale * (weight * self._factors(shape)).numpy()

    def _factors(self, shape: Hashable) -> torch.Tensor:
        factors = self.blocks[shape].term.tolerance
        assert factors is not None
        return factors

    def add_conditions(self, conditions: Conditions) -> None:
        """Add inequalities on a linear model's weights, each scaled to the size of a prediction."""
        norms = np.linalg.norm(conditions.rows, axis=1)
        factors = np.full(len(norms), self._width**self.claim.order)
        if norms.any():
            factors[norms > 0] *= norms[norms > 0].min() / norms[norms > 0]
        inputs = _on_weights(factors[:, None] * conditions.rows)
        shape = "exact" if conditions.exact else SUFFICIENT
        self._add(shape, inputs, factors, conditions.points, conditions.exact)

    def add_stencils(self, stencils: np.ndarray, encode: Callable[[np.ndarray], Rows]) -> bool:
        """Add the divided differences over points of the domain. Say whether any asks something."""
        if not len(stencils):
            return False
        weights = coefficients(self.claim, stencils)
        views = list(map(encode, stencils.transpose(1, 0, 2)))
        if self.claim.order and isinstance(views[0], FeatureRows):
            return self._add_differences(stencils, weights, views)
        asks = ~views[0].same_as(views[-1]) | (self.claim.limit < 0 or self.claim.order == 0)
        factors = 1 / np.abs(weights).max(axis=1)
        signs = np.round(weights * factors[:, None] / SIGN_UNIT) * SIGN_UNIT
        if self.claim.order:
            signs[:, 1] -= signs.sum(axis=1)
        # Differences of very unequal size would need unequal penalty parameters.
        shapes = np.column_stack([signs, np.floor(np.log10(factors) / 2)])
        for shape in np.unique(shapes[asks], axis=0):
            alike = np.flatnonzero(asks & (shapes == shape).all(axis=1))
            subsets = (view.subset(alike) for view in views)
            inputs = tuple(zip(shape[:-1].tolist(), subsets, strict=True))
            points = stencils[alike, self.claim.order // 2]
            self._add(tuple(shape), inputs, factors[alike], points, True)
        return bool(asks.any())

    def _add_differences(
        self, stencils: np.ndarray, weights: np.ndarray, views: list[Rows]
    ) -> bool:
        """Take the differences of fixed features once, so that all stencils make one term."""
        features, factor = np.array([view.data for view in views]), self._width**self.claim.order
        weights = factor * weights.T[:, :, None]
        rows = (weights * (features - features[0])).sum(axis=0)
        # What rounding leaves of a sum that cancels must not become a constraint.
        rows *= abs(rows) > 8 * EPS * abs(weights * features).sum(axis=0)
        # A difference that is zero for every model allows no margin.
        asks = rows.any(axis=1) | (self.claim.limit < 0)
        if asks.any():
            factors, points = np.full(asks.sum(), factor), stencils[asks, self.claim.order // 2]
            gains = abs(weights[:, asks, 0]).max(axis=0)
            self._add(DIFFERENCES, _on_weights(rows[asks]), factors, points, True, gains)
        return bool(asks.any())

    def term(self, inputs: Inputs, limits: np.ndarray) -> Term:
        """Return the hard bounds on the claim's combination of the outputs on these inputs."""
        target = -torch.tensor(self.claim.weights).expand(len(limits), -1)
        weight = torch.full((len(limits),), 1 / len(limits), dtype=torch.float64)
        return Term(inputs, self._loss, target, weight, 0.0, torch.tensor(limits), math.inf)

    def _add(
        self,
        shape: Hashable,
        inputs: Inputs,
        factors: np.ndarray,
        points: np.ndarray,
        necessary: bool,
        gains: float | np.ndarray = 1.0,
    ) -> None:
        term, gains = self.term(inputs, factors), np.full(len(factors), gains)
        if (old := self.blocks.get(shape)) is not None:
            term, points = old.term.extended(term), np.vstack([old.points, points])
            gains = np.append(old.gains, gains)
        self.blocks[shape] = Block(term, points, necessary, gains)


def _on_weights(rows: np.ndarray) -> Inputs:
    """Return the inputs whose combination is `rows` times the weights, with no intercept."""
    return (1.0, FeatureRows(rows)), (-1.0, FeatureRows(np.zeros_like(rows)))
