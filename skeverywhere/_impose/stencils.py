"""The inequalities of a linear probe: one for each stencil, or conditions on a model's weights."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import torch

from skeverywhere._core.digits import EPS
from skeverywhere._core.problem import ExactFunction, Function, Inputs, Term
from skeverywhere._core.rows import FeatureRows, Rows
from skeverywhere._fitting.row_fitter import RowFitter
from skeverywhere._forms.base import Conditions, Form
from skeverywhere._forms.claim import Attempt
from skeverywhere._impose.imposition import Block, Imposition, imposition_of
from skeverywhere._impose.oracle import Oracle
from skeverywhere._verify.probes.base import Finding, LinearProbe

SMALLEST_MARGIN = 1e-13
MARGIN_GROWTH = 1.2  # In each round that still finds points.
# A form that is decidable needs room for rounding alone.
EXACT_MARGINS = (1e-10, 1e-10, 1e-9)
CURVE_MARGIN = 1e-6  # For a spline's values, whose extremes move from round to round.
ROUND_EVALUATIONS = 4000
N_SAMPLES, MOST_ADDED = 1000, 200  # Of the random stencils in a round.
N_NEARBY, NEARBY = 100, 0.3  # Stencils around the worst one, within this share of each axis.
FEATURE_ROUNDING = 1e-12  # Of the targets' spread. A stencil's features are only as exact as this.
SUFFICIENT = "sufficient"  # The shape of conditions that imply the probe, and ask for more.
DIFFERENCES = "differences"  # The shape of all stencils on fixed features.
SIGN_UNIT = 2.0**-40  # A stencil's weights are multiples of this, so that they add up exactly.


@imposition_of.register
def _(probe: LinearProbe, name: str, oracle: Oracle, fitter: RowFitter) -> Imposition:
    return Stencils(name, probe, oracle)


class Stencils(Imposition):
    """Finds the stencils that a model breaks: by a proof where that is cheap, or else by search."""

    probe: LinearProbe

    def __init__(self, name: str, probe: LinearProbe, oracle: Oracle) -> None:
        super().__init__(name, probe, oracle)
        self._size = self._task.spread / probe.span
        self._slack = FEATURE_ROUNDING * self._task.spread
        self.worst = -math.inf  # The largest value that the last verdict found.
        self.bounds_a_sum = False  # Whether it limits the values of an additive model.
        self._is_direct = False  # Whether conditions on the weights stand for it.
        self.set_margin(oracle.budget.margin)
        if (blank := oracle.blank) is not None:
            blank.check_provable()
            self._is_direct = self._add_conditions(blank, None)
            self.bounds_a_sum = blank.is_additive and not probe.order
            # The extremes of an additive model are found exactly, and so is their difference.
            has_extremes = self.bounds_a_sum or (blank.is_additive and probe.claim is None)
            if self._is_direct or has_extremes:
                is_curved = has_extremes and not blank.is_straight
                self.set_margin(CURVE_MARGIN if is_curved else EXACT_MARGINS[probe.order])
        if count := oracle.budget.n_first_points:
            self.add_stencils(self._random_stencils(count))

    def add_violations(self, function: Function) -> bool:
        oracle, subject = self._oracle, self._oracle.subject(function)
        if self._is_direct:
            return not self._attempt(function).proved and self._add_conditions(
                subject.form, function
            )
        if oracle.is_decidable:
            return self._add_near(function, self._suspects(self._attempt(function)))
        found = self.probe.search(subject.evaluate, ROUND_EVALUATIONS, oracle.rng)
        samples = self._stencils_near(found), self._random_stencils(N_SAMPLES)
        if added := self._add_near(function, found, *samples):
            self._widen(MARGIN_GROWTH)  # Between its points the model bulges, by less and less.
        return added

    def learn(self, function: Function, finding: Finding, *, tighten: bool) -> bool:
        assert finding.stencils is not None
        self.worst, attempt = self.probe.limit + finding.excess, self._attempt(function)
        if attempt.proved or not tighten:
            return False
        suspects = self._suspects(attempt)
        added = self._add_near(function, finding.stencils, suspects)
        return added or (len(suspects) > 0 and self._widen(10.0))

    def loosen(self) -> None:
        if self.blocks.pop(SUFFICIENT, None) is not None:
            self._is_direct = False
            self.set_margin(self._oracle.budget.margin)
        else:
            self._margin = self._margin / 100 if self._margin > 100 * SMALLEST_MARGIN else 0.0
            self._greatest_margin = self._margin

    def add_witnesses(self) -> None:
        if SUFFICIENT in self.blocks:
            self.add_stencils(np.unique(self._around(self.blocks[SUFFICIENT].points), axis=0))

    def _widen(self, factor: float) -> bool:
        """Keep further inside, which makes a proof easier. Say whether that was allowed."""
        before, self._margin = self._margin, min(factor * self._margin, self._greatest_margin)
        return self._margin > before

    def _attempt(self, function: Function) -> Attempt:
        return self.probe.prove(self._oracle.subject(function))

    def _suspects(self, attempt: Attempt) -> np.ndarray:
        return self._around(attempt.suspects) if attempt.witnesses is None else attempt.witnesses

    def _around(self, points: np.ndarray) -> np.ndarray:
        return self.probe.stencils(points, self._oracle.budget.widths[self.probe.order])

    def _stencils_near(self, worst: np.ndarray) -> np.ndarray:
        """Draw stencils around the worst. Held at those alone, a peak would only move aside."""
        domain, rng = self._oracle.domain, self._oracle.rng
        points = np.resize(worst[:1, 0], (N_NEARBY * len(worst[:1]), len(domain.axes)))
        reach = rng.uniform(0, NEARBY, (len(points), 1)) * (domain.high - domain.low)
        return self._around(points + reach * rng.uniform(-1, 1, points.shape))

    def _random_stencils(self, count: int) -> np.ndarray:
        """Draw stencils, of which many lie on faces and corners, where models stray furthest."""
        return self._around(self._oracle.domain.draw(count, 1.4, self._oracle.rng))

    def _add_near(self, function: Function, *candidates: np.ndarray) -> bool:
        stencils = np.concatenate(candidates)
        if not len(stencils):
            return False
        values = self.probe.estimates(self._oracle.subject(function).evaluate, stencils)
        # Once a round is needed, the points that have left the margin may as well take part.
        near = self.is_near_limit(values).any() & (values > self.aim)
        return self.add_stencils(
            np.unique(stencils[near][: len(candidates[0]) + MOST_ADDED], axis=0)
        )

    def _add_conditions(self, form: Form, function: Function | None) -> bool:
        """Add the conditions that a model nearly breaks. Without one, say if there are any."""
        found = self._oracle.prover.conditions(form, self.probe.claim, nearest=function is not None)
        if found is None:
            return False
        near = np.ones(len(found.rows), dtype=bool)
        if isinstance(function, ExactFunction):
            near = self.is_near_limit(found.rows @ (self.probe.weights @ function.coef))
        if near.any():
            self._add_on_weights(found._replace(rows=found.rows[near], points=found.points[near]))
        return function is None or bool(near.any())

    def terms(self, *, bare: bool) -> Iterator[tuple[Hashable, Term]]:
        limit, slack = (self.probe.limit, self._slack) if bare else (self.aim, 0.0)
        for shape, (term, _, necessary, gains) in self.blocks.items():
            if necessary or not bare:
                limits = limit * self._factors(shape) + torch.tensor(slack * gains)
                yield shape, replace(term, tolerance=limits)

    def prices(self, shape: Hashable, multipliers: np.ndarray) -> np.ndarray:
        weight = self.blocks[shape].term.weight
        return multipliers * self._loss.scale * (weight * self._factors(shape)).numpy()

    def _factors(self, shape: Hashable) -> torch.Tensor:
        factors = self.blocks[shape].term.tolerance
        assert factors is not None
        return factors

    def _add_on_weights(self, conditions: Conditions) -> None:
        """Add inequalities on a linear model's weights, each scaled to the size of a prediction."""
        norms = np.linalg.norm(conditions.rows, axis=1)
        factors = np.full(len(norms), self.probe.span)
        if norms.any():
            factors[norms > 0] *= norms[norms > 0].min() / norms[norms > 0]
        inputs = _on_weights(factors[:, None] * conditions.rows)
        shape = "exact" if conditions.exact else SUFFICIENT
        self._add(shape, inputs, factors, conditions.points, conditions.exact)

    def add_stencils(self, stencils: np.ndarray) -> bool:
        """Add the divided differences over points of the domain. Say whether any asks something."""
        if not len(stencils):
            return False
        weights = self.probe.coefficients(stencils)
        views = list(map(self._oracle.encode, stencils.transpose(1, 0, 2)))
        if self.probe.order and isinstance(views[0], FeatureRows):
            return self._add_differences(stencils, weights, views)
        asks = ~views[0].same_as(views[-1]) | (self.probe.limit < 0 or self.probe.order == 0)
        factors = 1 / np.abs(weights).max(axis=1)
        signs = np.round(weights * factors[:, None] / SIGN_UNIT) * SIGN_UNIT
        if self.probe.order:
            signs[:, 1] -= signs.sum(axis=1)
        # Differences of very unequal size would need unequal penalty parameters.
        shapes = np.column_stack([signs, np.floor(np.log10(factors) / 2)])
        for shape in np.unique(shapes[asks], axis=0):
            alike = np.flatnonzero(asks & (shapes == shape).all(axis=1))
            subsets = (view.subset(alike) for view in views)
            inputs = tuple(zip(shape[:-1].tolist(), subsets, strict=True))
            points = stencils[alike, self.probe.order // 2]
            self._add(tuple(shape), inputs, factors[alike], points, True)
        return bool(asks.any())

    def _add_differences(
        self, stencils: np.ndarray, weights: np.ndarray, views: list[Rows]
    ) -> bool:
        """Take the differences of fixed features once, so that all stencils make one term."""
        features, factor = np.array([view.data for view in views]), self.probe.span
        weights = factor * weights.T[:, :, None]
        rows = (weights * (features - features[0])).sum(axis=0)
        # What rounding leaves of a sum that cancels must not become a constraint.
        rows *= abs(rows) > 8 * EPS * abs(weights * features).sum(axis=0)
        # A difference that is zero for every model allows no margin.
        asks = rows.any(axis=1) | (self.probe.limit < 0)
        if asks.any():
            factors, points = np.full(asks.sum(), factor), stencils[asks, self.probe.order // 2]
            gains = abs(weights[:, asks, 0]).max(axis=0)
            self._add(DIFFERENCES, _on_weights(rows[asks]), factors, points, True, gains)
        return bool(asks.any())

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
