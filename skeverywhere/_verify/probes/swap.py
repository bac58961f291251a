"""A limit on the change in a model between two rows that differ only in some columns."""

import math
from dataclasses import replace

import numpy as np

from skeverywhere._core.verdict import Reach
from skeverywhere._forms.claim import Attempt, Claim, Indifference
from skeverywhere._table.domain import Domain
from skeverywhere._table.values import column_words
from skeverywhere._verify.probes.base import Breaches, Finding, LinearProbe, Subject, worst_copies
from skeverywhere._verify.probes.derivative import LIGHT_SEARCH, told_apart
from skeverywhere._verify.response import Quantity, Response
from skeverywhere._verify.search import ROUNDING, Evaluate, search

CHANGE = Claim(np.ones(1), None, 0, math.inf)  # What the search maximises.


class Swap(LinearProbe):
    """From a stencil's first row to its second, the quantity rises by at most `limit`."""

    order = 1

    def __init__(
        self, domain: Domain, quantity: Quantity, noun: str, axes: tuple[int, ...], limit: float
    ) -> None:
        self.domain, self.weights, self.axes, self.limit = domain, quantity.weights, axes, limit
        self.varied = axes
        self._name = f"{noun} {quantity.detail}".strip()

    def prove(self, subject: Subject) -> Attempt:
        claim = Indifference(self.weights, self.axes, self.limit)
        return subject.prover.prove_indifference(subject.form, claim)

    def reach(self, subject: Subject) -> Reach:
        return "everywhere" if subject.prover.is_blind(self.axes) else "domain"

    def stencils(self, points: np.ndarray, width: float) -> np.ndarray:
        """Pair each point with the values that the one before it has in the columns."""
        points = self.domain.project(points)
        return self._pairs(np.hstack([points, np.roll(points[:, self.axes], 1, axis=0)]))

    def coefficients(self, stencils: np.ndarray) -> np.ndarray:
        return np.tile([-1.0, 1.0], (len(stencils), 1))

    def search(self, evaluate: Evaluate, budget: int, rng: np.random.Generator) -> np.ndarray:
        """Search a domain that has each of the columns twice. Each pair is then put in order."""
        twice = (*self.domain.axes, *(self.domain.axes[j] for j in self.axes))
        doubled = replace(self.domain, axes=twice)

        def change(points: np.ndarray) -> np.ndarray:
            return abs(self._changes(evaluate, self._pairs(points)))

        found = search(change, doubled, CHANGE, max(budget * 4 // 9, 1), rng).stencils
        pairs = self._pairs(found[: max(budget // 18, 1), 0])
        return np.where(self._changes(evaluate, pairs)[:, None, None] < 0, pairs[:, ::-1], pairs)

    def examine(
        self, subject: Subject, attempt: Attempt, budget: int, rng: np.random.Generator
    ) -> Finding:
        n_evaluations, size = 0, 0.0

        def evaluate(points: np.ndarray) -> np.ndarray:
            nonlocal n_evaluations, size
            outputs = subject.evaluate(points)
            n_evaluations += len(points)
            size = max(size, float((abs(outputs) @ abs(self.weights)).max()))
            return outputs

        def worst_of(pairs: np.ndarray) -> Finding:
            outputs = np.asarray(evaluate(np.concatenate(pairs)), dtype=np.float64)
            changes = np.diff((outputs @ self.weights).reshape(-1, 2)).ravel()
            rounding = 0.0 if attempt.refuted else self._rounding(subject, outputs, size)
            k = int(np.lexsort((changes, changes - rounding > self.limit))[-1])
            worst, fails = float(changes[k]), bool((changes - rounding)[k] > self.limit)
            rows, words = (pairs[k], self._words(pairs[k], worst)) if fails else (None, "")
            return Finding(n_evaluations, worst, worst - self.limit, fails, rows, words, pairs)

        pairs = np.empty((0, 2, len(self.domain.axes)))
        if attempt.witnesses is not None and len(attempt.witnesses):
            finding = worst_of(pairs := attempt.witnesses[: max(budget // 16, 1)])
            is_exact = math.isclose(finding.worst, attempt.bound, rel_tol=1e-3)
            if attempt.proved or (finding.is_failure and is_exact):
                return finding
        left = (min(budget, LIGHT_SEARCH) if attempt.proved else budget) - 2 * n_evaluations
        return worst_of(np.concatenate([pairs, self.search(evaluate, left * 9 // 10, rng)]))

    def statement(self, response: Response) -> str:
        columns = " and ".join(column_words(self.domain.keys[j]) for j in self.axes)
        moves = f"moves the {self._name} by at most {self.limit:.12g}"
        return f"changing only {columns} {moves if self.limit else f'never moves the {self._name}'}"

    def breaches(self, evaluate: Evaluate, points: np.ndarray, values: np.ndarray) -> Breaches:
        copies, rises, rounding = self._copies(evaluate, points, values)
        return worst_copies(points, copies, abs(rises) - self.limit, rounding)

    def _pairs(self, points: np.ndarray) -> np.ndarray:
        n_axes = len(self.domain.axes)
        pairs = np.repeat(points[:, None, :n_axes], 2, axis=1)
        pairs[:, 1, self.axes] = points[:, n_axes:]
        return pairs

    def _changes(self, evaluate: Evaluate, pairs: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            changes = self.estimates(evaluate, pairs)
        if not np.isfinite(changes).all():
            rows = self.domain.rows(pairs[~np.isfinite(changes)][0])
            raise ValueError(f"The model gives NaN or infinity at one of these rows:\n{rows}")
        return changes

    def _rounding(self, subject: Subject, outputs: np.ndarray, size: float) -> np.ndarray:
        """Return how much of each pair's change rounding could explain."""
        with np.errstate(over="ignore"):
            is_single = (outputs.astype(np.float32) == outputs).all()
        low, high = (outputs, outputs) if subject.enclose is None else subject.enclose(outputs)
        plus, minus = np.maximum(self.weights, 0), np.maximum(-self.weights, 0)
        above, below = high - outputs, outputs - low
        slack = (above @ plus + below @ minus)[::2] + (below @ plus + above @ minus)[1::2]
        return slack + 2 * ROUNDING[np.float32 if is_single else np.float64] * size

    def _words(self, pair: np.ndarray, change: float) -> str:
        moves = []
        for j in self.axes:
            if not np.array_equal(pair[0, j], pair[1, j], equal_nan=True):
                axis = self.domain.axes[j]
                ends = axis.values(pair[:, j]).tolist()
                shown = map(repr, ends) if axis.levels else told_apart(*ends)
                moves.append(f"column {axis.key!r} from {' to '.join(shown)}")
        change_shown, limit = told_apart(change, self.limit)
        return (
            f"changing only {' and '.join(moves)} moves the {self._name} by {change_shown}, above "
            f"{limit}"
        )
