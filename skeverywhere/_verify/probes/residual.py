"""A limit on the distance between a model and a function."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from skeverywhere._core.digits import EPS, rounded_up
from skeverywhere._core.link import Link
from skeverywhere._forms.claim import Attempt
from skeverywhere._table.domain import Domain
from skeverywhere._verify import formula  # noqa: F401  It registers itself.
from skeverywhere._verify.evaluations import Errors, Evaluations, Scales
from skeverywhere._verify.probes.base import Breaches, Finding, Probe, Subject
from skeverywhere._verify.references import Distance, Reference, reference_of
from skeverywhere._verify.response import Response
from skeverywhere._verify.search import Evaluate

# Of a budget, the rows that no search spends: one for a proof's counterexample, and one in case the
# function counts the placeholder on which it was read.
SPARE = 2


class Residual(Probe):
    """|link(weights·f) − function| is at most `limit`, in units of `scales` if it is relative.

    The limit is NaN until a fit has found the smallest.
    """

    counts_predictions = False
    evaluations: Evaluations

    def __init__(
        self,
        domain: Domain,
        weights: np.ndarray,
        link: Link,
        function: Callable[[Any], Any],
        limit: float,
        scales: Scales | None,
    ) -> None:
        self.domain, self.weights, self.link, self.limit = domain, weights, link, limit
        self.is_relative, self.scales = scales is not None, scales or np.ones_like
        self._function, self._noun = function, "relative error" if self.is_relative else "error"
        self._errors: tuple[Evaluate, Errors] | None = None
        self._attempt: tuple[Subject, float, Attempt] | None = None
        if isinstance(function, Evaluations):  # Earlier fits have paid for these.
            self.evaluations = function

    def start(self, budget: float, n_points: int, rng: np.random.Generator) -> None:
        """Evaluate the function on a first design, unless some of its values are known."""
        if not hasattr(self, "evaluations"):
            self.evaluations = Evaluations(self._function, self.domain, budget, rng)
            self.evaluations.design(n_points)

    def errors(self, evaluate: Evaluate) -> Errors:
        """Return a model's errors. Those of the last model are remembered."""

        def predict(points: np.ndarray) -> np.ndarray:
            return self.link.predictions(evaluate(points) @ self.weights)

        if self._errors is None or self._errors[0] is not evaluate:
            self._errors = evaluate, Errors(self.scales, self.evaluations, predict)
        return self._errors[1]

    @cached_property
    def reference(self) -> Reference:
        """What can be read of the function."""
        if not isinstance(shared := self._function, Evaluations):
            return reference_of(self._function, self.domain)
        shared.reference = shared.reference or reference_of(shared.function, self.domain)
        return shared.reference

    def prove(self, subject: Subject) -> Attempt:
        """The last attempt is remembered."""
        if math.isnan(self.limit):
            raise ValueError(
                "verify needs the tolerance of Approximates as a number, not 'smallest'."
            )
        if not (self._attempt and self._attempt[0] is subject and self._attempt[1] == self.limit):
            scales = self.scales if self.is_relative else None
            claim = Distance(self.weights, self.link, self.limit, scales)
            self._attempt = subject, self.limit, self.reference.prove(subject, claim)
        return self._attempt[2]

    def visit(self, attempt: Attempt, budget: float) -> None:
        """Evaluate the function at as many of a proof's suspects as the budget allows."""
        room = min(len(attempt.suspects), budget - len(self.evaluations) - 1)
        if room > 0:
            self.evaluations(self.domain.project(attempt.suspects[: int(room)]))

    def assurance(self, bound: float) -> str:
        return f"the {self._noun} is at most {rounded_up(bound, 3):g}"

    def statement(self, response: Response) -> str:
        limit = f"{100 * self.limit:.12g}%" if self.is_relative else f"{self.limit:.12g}"
        limit = "the least possible distance" if math.isnan(self.limit) else limit
        quantity = self.about or "the prediction"
        return f"{quantity} stays within {limit} of the given function's value"

    def breaches(self, evaluate: Evaluate, points: np.ndarray, values: np.ndarray) -> Breaches:
        wanted = Evaluations(self._function, self.domain, math.inf, np.random.default_rng(0))(
            points
        )
        errors = abs(self.link.predictions(evaluate(points) @ self.weights) - wanted)
        excess = errors - self.limit * self.scales(wanted)
        return Breaches(np.where(excess > 16 * EPS * abs(wanted), excess, 0.0), points[:, None])

    def examine(
        self, subject: Subject, attempt: Attempt, budget: int, rng: np.random.Generator
    ) -> Finding:
        """The budget includes the evaluations that are known."""
        self.start(budget, budget // 10, rng)
        evaluations, errors = self.evaluations, self.errors(subject.evaluate)
        self.visit(attempt, evaluations.budget)
        if budget - SPARE > len(evaluations):
            errors.search(budget - SPARE - len(evaluations))
        i = int(errors.known.argmax())
        worst, value, point = float(errors.known[i]), evaluations.values[[i]], evaluations.points[i]
        found = f"worst {self._noun} found is {worst:.6g}, at {evaluations.place(point)}"
        # The last digits of a prediction depend on the batch that it is in.
        excess = (worst - self.limit) * self.scales(value).item()
        fails = bool(excess > 16 * EPS * abs(value.item()) or worst > 2 * self.limit)
        words = f"The {found}."
        if fails:
            words = f"the {found}, above {self.limit:.6g}, in {len(evaluations):,} evaluations"
        finding = Finding(len(evaluations), worst, worst - self.limit, fails, point[None], words)
        return finding._replace(objection=self.reference.objection(evaluations))
