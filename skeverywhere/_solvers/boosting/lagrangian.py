"""The augmented Lagrangian as a boosting objective.

A row weighs cost + μ in the next tree, where μ = clip(λ + ρ·(ℓ − c), 0, gamma). That tree goes only
part of the way to the minimum, so λ goes only part of the way to μ. The curvature ρ·∇ℓ² is left
out: the learning rate already damps each step, and with both, the rows that matter most move least.
"""

import numpy as np
from torch import Tensor

from skeverywhere._core.problem import Key, Outputs, Problem, Term
from skeverywhere._core.robust import tails_of
from skeverywhere._core.rows import Rows
from skeverywhere._solvers.boosting.derivatives import expand, positive_curvature
from skeverywhere._solvers.boosting.ensemble import Stack
from skeverywhere._solvers.training.terms import typical_change

RHO, DUAL_STEP = 5.0, 0.1  # RHO is the rise of μ for an excess as large as the threshold.
RHO_GROWTH, MOST_RHO = 1.05, 1e4  # In each round, on the rows that break a hard constraint.
MARGIN = 0.1  # Those rows then aim this share of their threshold inside it.
LEAST_SIZE = 0.05  # What stands for a threshold of zero, as a share of a typical loss.
BELIEF = 3.0  # Times the usual error, plus the way that the trees have followed a row's target.


class BoostedTerm:
    """A term with its multipliers, expanded around the present outputs."""

    def __init__(self, term: Term, problem: Problem, objective_unit: float) -> None:
        self.term, self._spread = term, problem.task.spread
        self._start = term.constant * problem.task.baseline
        self.weight, self.threshold = term.weight.numpy().copy(), term.threshold.numpy().copy()
        self.is_bounded = np.isfinite(self.threshold)
        unit = typical_change(term, problem)
        self._size = np.abs(self.threshold).clip(max=unit) * self.is_bounded
        self._size[self._size == 0] = LEAST_SIZE * unit
        self._aim = self.threshold - MARGIN * self._size * term.hard
        # A bound's loss may have any offset, so it is measured from the bound.
        self._origin = 0.0 if term.cost else np.where(self.is_bounded, self._aim, 0.0)
        exchange = np.full(len(term), objective_unit / unit)
        if term.hard:  # A light row must hold like any other.
            exchange *= np.maximum(self.weight.mean() / self.weight, 1.0)
        # Each of a few required cases starts as strong as one training row.
        share = min(len(term) / len(problem.typical[0]), 1)
        self._rho, self._most_rho = RHO * share * exchange, MOST_RHO * exchange
        self.lambda_, self.mu = np.zeros((2, len(term)))

    def update(self, outputs: Outputs) -> None:
        term, z = self.term, self.term.combine(outputs)
        self.losses, self.gradient, curvature = expand(term.loss, z, term.target)
        heights = np.abs(self.losses - self._origin) * self._belief(z)
        self.curvature = positive_curvature(curvature, self.gradient, heights, self._spread)
        if term.constrained:
            assert term.tolerance is not None
            errors = term.loss.error(z, term.target).numpy(force=True)
            self.violation = errors - term.tolerance.numpy()  # Negative where there is room.
            self._dual_step(np.maximum(self._size, heights.sum() / len(heights)))

    def _belief(self, z: Tensor) -> np.ndarray | float:
        """Return the share of each row's error that may set the size of the steps.

        Under a robust loss the trees follow a group of far targets, but not a lone wrong one.
        """
        if (tails := tails_of(self.term.loss)) is None:
            return 1.0
        errors = (z - self.term.target).abs().numpy()[:, 0]
        followed = np.abs(z.numpy() - self._start)[:, 0]
        limit = BELIEF * ((tails.reach(errors, self.weight) or self._spread) + followed)
        return limit / np.maximum(errors, limit)

    def fails(self) -> bool:
        return self.violation.max() > 0

    def _dual_step(self, scale: np.ndarray) -> None:
        excess = self.losses - self._aim
        if self.term.hard:
            violated = self.violation > 0
            self._rho[violated & (self._rho < self._most_rho)] *= RHO_GROWTH
            excess[~violated & (self.lambda_ == 0)] = 0.0  # A bound that never fails is free.
        self.mu = (self.lambda_ + self._rho * excess / scale).clip(0, self.term.gamma)
        self.lambda_ += DUAL_STEP * (self.mu - self.lambda_)


class Lagrangian:
    """The terms of a problem, as a gradient and a curvature for each row of a stack."""

    def __init__(self, problem: Problem, stack: Stack, outputs: Outputs) -> None:
        self._problem, self._stack, self._outputs = problem, stack, outputs
        unit = typical_change(problem.objective, problem)
        self._terms = {key: BoostedTerm(t, problem, unit) for key, t in problem.in_force.items()}
        self._constraints = [each for each in self._terms.values() if each.term.constrained]
        self._ties: dict[Rows, np.ndarray] = {}
        self.update()
        # LightGBM's limits on a leaf are absolute, so a typical row's curvature is made 1.
        first = next(each for each in self._terms.values() if each.term.cost)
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
        if self._ties:
            self._share(both)
        for each in self._terms.values():
            if len(each.term.inputs) > 1:
                self._add(both, each, discount)
        return both[0], both[1]

    def _add(self, both: np.ndarray, each: BoostedTerm, discount: float) -> None:
        weight, cost = self._scale * each.weight, each.term.cost
        total = (weight * (cost + each.mu))[:, None]
        pull = total if discount == 1 else (weight * (discount * cost + each.mu))[:, None]
        for sign, rows in each.term.inputs:
            both[0, self._stack.spans[rows]] += sign * pull * each.gradient
            both[1, self._stack.spans[rows]] += sign**2 * each.curvature * total

    def _share(self, both: np.ndarray) -> None:
        """Spread each training row's derivatives evenly over it and the copies tied to it."""
        own = both[:, self._stack.spans[self._problem.train]]
        own /= 1 + sum(self._ties.values())
        for rows, is_tied in self._ties.items():
            both[:, self._stack.spans[rows]] += is_tied * own

    def tie_broken_invariances(self) -> bool:
        """Tie the rows to their copies in each hard invariance that fails. Say if any is new.

        A tree has no reason to part tied rows, whereas multipliers only undo that afterwards.
        """
        n_before = len(self._ties)
        for each in self._constraints:
            term, ((_, copies), *others) = each.term, each.term.inputs
            is_invariance = term.loss.quadratic and others == [(-1, self._problem.train)]
            if term.hard and is_invariance and copies not in self._ties and each.fails():
                self._ties[copies] = each.is_bounded[:, None]
                each.lambda_[:] = 0.0
        return len(self._ties) > n_before

    def holds(self) -> bool:
        return not any(each.fails() for each in self._constraints if each.term.hard)

    def multipliers(self) -> dict[Key, np.ndarray]:
        return {key: each.mu for key, each in self._terms.items() if each.term.constrained}

    def summary(self) -> dict[str, float]:
        """Return a row of `history_`."""
        loss = sum(t.term.cost * (t.weight @ t.losses) for t in self._terms.values() if t.term.cost)
        hinge = max_violation = dual_sum = dual_max = 0.0
        n_rows = n_violated = n_saturated = 0
        for each in self._constraints:
            if not each.term.hard:
                excess = np.maximum(each.losses - each.threshold, 0.0)
                hinge += each.term.gamma * (each.weight @ excess)
            n_violated += int(np.count_nonzero(each.violation > 0))
            max_violation = max(max_violation, each.violation.max())
            n_rows, dual_sum = n_rows + len(each.mu), dual_sum + each.mu.sum()
            dual_max = max(dual_max, each.mu.max())
            n_saturated += int(np.count_nonzero(each.mu >= each.term.gamma))
        return {
            "objective": loss + hinge,
            "loss": loss,
            "n_violated": n_violated,
            "max_violation": max_violation,
            "dual_mean": dual_sum / max(n_rows, 1),
            "dual_max": dual_max,
            "n_saturated": n_saturated,
        }
