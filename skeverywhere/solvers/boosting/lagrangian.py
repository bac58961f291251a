"""The augmented Lagrangian as a boosting objective.

A row weighs cost + μ in the next tree, where μ = clip(λ + ρ·(ℓ − c), 0, gamma). That tree goes only
part of the way to the minimum, so λ goes only part of the way to μ. The curvature ρ·∇ℓ² is left
out: the learning rate already damps each step, and with both, the rows that matter most move least.
"""

import numpy as np

from skeverywhere._core.problem import Key, Outputs, Problem, Term
from skeverywhere.solvers.boosting.derivatives import expand, secant
from skeverywhere.solvers.boosting.ensemble import Stack
from skeverywhere.solvers.training.terms import typical_change

RHO, DUAL_STEP = 5.0, 0.1  # RHO is the rise of μ for an excess as large as the threshold.
RHO_GROWTH, MOST_RHO = 1.05, 1e4  # In each round, on the rows that break a hard constraint.
MARGIN = 0.1  # Those rows then aim this share of their threshold inside it.
LEAST_SIZE = 0.05  # What stands for a threshold of zero, as a share of a typical loss.


class BoostedTerm:
    """A term with its multipliers, expanded around the present outputs."""

    def __init__(self, term: Term, problem: Problem, objective_unit: float) -> None:
        self.term, self._spread = term, problem.task.spread
        self.weight, self.threshold = term.weight.numpy().copy(), term.threshold.numpy().copy()
        self.is_bounded = np.isfinite(self.threshold)
        unit = typical_change(term, problem)
        self._size = np.abs(self.threshold).clip(max=unit) * self.is_bounded
        self._size[self._size == 0] = LEAST_SIZE * unit
        self._aim = self.threshold - MARGIN * self._size * term.hard
        # A bound's loss may have any offset, so it is measured from the bound.
        self._origin = 0.0 if term.cost else np.where(self.is_bounded, self._aim, 0.0)
        self._exchange = objective_unit / unit
        # Each of a few required cases starts as strong as one training row.
        self._rho = np.full(len(term), RHO * min(len(term) / len(problem.typical[0]), 1))
        self._lambda, self.mu = np.zeros((2, len(term)))
        self.has_failed = False

    def update(self, outputs: Outputs) -> None:
        term, z = self.term, self.term.combine(outputs)
        self.losses, self.gradient, self.curvature = expand(term.loss, z, term.target)
        heights = np.abs(self.losses - self._origin)
        if not self.curvature.min() > 0:
            stand_in = secant(heights, self.gradient, self._spread)
            self.curvature = np.where(self.curvature > 0, self.curvature, stand_in)
        if term.constrained:
            assert term.tolerance is not None
            errors = term.loss.error(z, term.target).numpy(force=True)
            self.violation = np.maximum(errors - term.tolerance.numpy(), 0.0)
            self._dual_step(np.maximum(self._size, heights.sum() / len(heights)))

    def _dual_step(self, scale: np.ndarray) -> None:
        excess = self.losses - self._aim
        if self.term.hard:
            violated = self.violation > 0
            self.has_failed |= bool(violated.any())
            self._rho[violated & (self._rho < MOST_RHO)] *= RHO_GROWTH
            excess[~violated & (self._lambda == 0)] = 0.0  # A bound that never fails is free.
        self.mu = (self._lambda + self._exchange * self._rho * excess / scale).clip(
            0, self.term.gamma
        )
        self._lambda += DUAL_STEP * (self.mu - self._lambda)


class Lagrangian:
    """The terms of a problem, as a gradient and a curvature for each row of a stack."""

    def __init__(self, problem: Problem, stack: Stack, outputs: Outputs) -> None:
        self._problem, self._stack, self._outputs = problem, stack, outputs
        objective = next(key for key, term in problem.terms.items() if term.cost)
        unit = typical_change(problem.terms[objective], problem)
        self._terms = {
            key: BoostedTerm(term, problem, unit)
            for key, term in problem.terms.items()
            if term.cost or term.constrained
        }
        self._constraints = [each for each in self._terms.values() if each.term.constrained]
        self.update()
        # LightGBM's limits on a leaf are absolute, so a typical row's curvature is made 1.
        first = self._terms[objective]
        typical = (first.weight[:, None] * first.curvature).mean()
        self._scale = 1 / (typical or unit / problem.task.spread**2 / len(first.term))

    def update(self) -> None:
        """Read the present outputs, and take a step of the multipliers."""
        for each in self._terms.values():
            each.update(self._outputs)

    def derivatives(self, discount: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient, with the objective's part discounted, and the curvature."""
        both = np.zeros((2, len(self._stack.points), self._problem.task.n_outputs))
        for each in self._terms.values():
            if len(each.term.inputs) == 1:
                self._add(both, each, discount)
        self._share(both)
        for each in self._terms.values():
            if len(each.term.inputs) > 1:
                self._add(both, each, discount)
        return both[0], both[1]

    def _add(self, both: np.ndarray, each: BoostedTerm, discount: float) -> None:
        weight, cost = self._scale * each.weight, each.term.cost
        gradient = (weight * (discount * cost + each.mu))[:, None] * each.gradient
        curvature = (weight * (cost + each.mu))[:, None] * each.curvature
        for sign, rows in each.term.inputs:
            both[0, self._stack.spans[rows]] += sign * gradient
            both[1, self._stack.spans[rows]] += sign**2 * curvature

    def _share(self, both: np.ndarray) -> None:
        """Spread each row's derivatives over its copies in the hard invariances that have failed.

        A tree then has no reason to part them, whereas multipliers could only undo it afterwards.
        """
        train, spans = self._problem.train, self._stack.spans
        copies = {
            each.term.inputs[0][1]: each.is_bounded[:, None]
            for each in self._constraints
            if each.has_failed
            and each.term.loss.quadratic
            and each.term.inputs[1:] == ((-1, train),)
        }
        if copies:
            both[:, spans[train]] /= 1 + sum(copies.values())
        for rows, is_tied in copies.items():
            both[:, spans[rows]] += is_tied * both[:, spans[train]]

    def holds(self) -> bool:
        return not any(each.violation.any() for each in self._constraints if each.term.hard)

    def multipliers(self) -> dict[Key, np.ndarray]:
        return {key: each.mu for key, each in self._terms.items() if each.term.constrained}

    def summary(self) -> dict[str, float]:
        """Return a row of `history_`."""
        terms, bounds = self._terms.values(), self._constraints
        loss = sum(each.term.cost * each.weight @ each.losses for each in terms if each.term.cost)
        hinge = sum(
            each.term.gamma * (each.weight @ np.maximum(each.losses - each.threshold, 0.0))
            for each in bounds
            if not each.term.hard
        )
        return {
            "objective": loss + hinge,
            "loss": loss,
            "n_violated": sum(int(np.count_nonzero(each.violation)) for each in bounds),
            "max_violation": max((each.violation.max() for each in bounds), default=0.0),
            "dual_mean": sum(each.mu.sum() for each in bounds)
            / max(sum(len(each.mu) for each in bounds), 1),
            "dual_max": max((each.mu.max() for each in bounds), default=0.0),
            "n_saturated": sum(int(np.count_nonzero(e.mu >= e.term.gamma)) for e in bounds),
        }
