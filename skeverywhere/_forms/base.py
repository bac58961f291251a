"""What every form offers, and the two forms that stand for others."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from skeverywhere._forms.claim import Attempt, Claim, Indifference, Readout
from skeverywhere._table.domain import Domain

Progress = Callable[[int, int], object]  # Takes the number of boxes so far, and the budget.
CLIPPED = "the model is clipped to a range, which may break it"
HIDDEN = "it fails before the model is clipped to its range, and only the clip may hide that"
LATE = "the time ran out; a larger time_limit, or a smaller domain, may allow a proof"
MAY_DEPEND = (
    "no bound is known on how far a column moves this kind of model; Indifferent with tolerance 0 "
    "among the constraints of its fit would allow a proof"
)


class Conditions(NamedTuple):
    """Rows such that `rows @ coef.T @ claim.weights <= claim.limit` implies a claim.

    If they are `exact`, each is the claimed derivative or divided difference at its point, or the
    jump in the slope at a kink, and so the claim implies them too.
    """

    rows: np.ndarray  # (n_rows, n_features)
    points: np.ndarray  # (n_rows, n_axes): where in the domain each binds.
    exact: bool


@dataclass(eq=False)
class Scope:
    """Where claims are proved: a domain, and the inputs that its columns give a form."""

    readout: Readout
    domain: Domain
    progress: Progress | None = None
    max_boxes: int | None = None  # Of branch and bound. None lets each form choose.
    memory: dict[Hashable, Any] = field(default_factory=dict)  # For what many forms share.
    # By `time.monotonic`. A fit has none, so that it is the same every time.
    deadline: float | None = None
    sharpens: bool = True  # Whether to go on for the worst case itself, once a claim is settled.

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    @contextmanager
    def settling(self) -> Iterator[None]:
        """Let the next proofs end as soon as their claim is settled."""
        before, self.sharpens = self.sharpens, False
        try:
            yield
        finally:
            self.sharpens = before

    @contextmanager
    def sharing(self, n_proofs: int) -> Iterator[None]:
        """Give the next proof its share of the time that is left for so many."""
        whole, now = self.deadline, time.monotonic()
        self.deadline = None if whole is None else now + (whole - now) / n_proofs
        try:
            yield
        finally:
            self.deadline = whole


class Form(ABC):
    """A function from a model's inputs, after any preprocessor, to its outputs, before any link."""

    is_decidable = False  # Whether a proof is cheaper than a search, and finds the worst points.
    is_additive = False  # Whether it is a sum of functions of one input each.
    is_straight = False  # Whether each of those is a line.
    learned_missing: Collection[int] = ()  # The inputs in which NaN has a meaning.
    output_range = (-math.inf, math.inf)  # To which each output is clipped.

    @abstractmethod
    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return the outputs, of shape (n_rows, n_outputs)."""

    @abstractmethod
    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        """Try to prove a claim about the function, with the rounding of the proof accounted for."""

    def prove(self, claim: Claim, scope: Scope) -> Attempt:
        """Try a proof, once for each claim and scope."""
        attempts, key = vars(self).setdefault("_attempts", {}), (scope, *claim.weights, *claim[1:])
        if key not in attempts:
            attempts[key] = self._prove(claim, scope)
        return attempts[key]

    def prove_indifference(self, claim: Indifference, scope: Scope) -> Attempt:
        """Try to prove that some columns, which do move the inputs, have a limited effect."""
        return Attempt.failure(scope.domain, MAY_DEPEND)

    def rounding(self, inputs: np.ndarray) -> float:
        """Return how far `outputs` may be from another sound way to compute them."""
        return 1e-9 * float(abs(self.outputs(inputs)).max())

    def edges(self) -> dict[int, np.ndarray]:
        """Return, for each input in which it jumps, the last number before each jump."""
        return {}

    def extends(self, claim: Claim, scope: Scope, *, along: bool) -> bool:
        """Say whether a claim that is proved holds whatever the other columns hold.

        With `along`, it must also hold beyond the interval of its own column.
        """
        return False

    def conditions(self, claim: Claim, scope: Scope, *, nearest: bool) -> Conditions | None:
        """Return linear conditions on the weights that imply a claim, if there are any."""
        return None

    def check_provable(self) -> None:  # noqa: B027
        """Raise a ValueError if no form of this size can be proved, so that a fit need not try."""


@dataclass(frozen=True, eq=False)
class Unread(Form):
    """A function of which nothing is known, for this reason."""

    reason: str

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError(self.reason)

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        return Attempt.failure(scope.domain, self.reason)

    def prove_indifference(self, claim: Indifference, scope: Scope) -> Attempt:
        return Attempt.failure(scope.domain, self.reason)


@dataclass(frozen=True, eq=False)
class Clipped(Form):
    """Another form, with each output clipped to a range. Claims read one output each."""

    form: Form
    low: float
    high: float

    @classmethod
    def of(cls, form: Form, output_range: tuple[float, float]) -> Form:
        return cls(form, *output_range) if np.isfinite(output_range).any() else form

    @property
    def output_range(self) -> tuple[float, float]:  # type: ignore[override]
        return self.low, self.high

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        return self.form.outputs(inputs).clip(self.low, self.high)

    def rounding(self, inputs: np.ndarray) -> float:
        return self.form.rounding(inputs)

    def _prove(self, claim: Claim, scope: Scope) -> Attempt:
        lowest, highest = self._ends(claim.weights)
        if not claim.order and not lowest <= claim.limit < highest:
            if highest <= claim.limit:
                return Attempt.success(scope.domain, highest)
            return Attempt.failure(scope.domain, CLIPPED)._replace(bound=highest)
        attempt = self.form.prove(claim, scope)
        if not claim.order:
            return attempt._replace(bound=float(np.clip(attempt.bound, lowest, highest)))
        if attempt.proved and not all(self.form.prove(c, scope).proved for c in self._harms(claim)):
            return Attempt.failure(scope.domain, CLIPPED)
        # A clip makes a slope zero, and a corner.
        bound = float(np.maximum(attempt.bound, 0.0)) if claim.order == 1 else math.nan
        return self._unless_hidden(attempt)._replace(bound=bound)

    def prove_indifference(self, claim: Indifference, scope: Scope) -> Attempt:
        return self._unless_hidden(self.form.prove_indifference(claim, scope))

    def _unless_hidden(self, attempt: Attempt) -> Attempt:
        """Explain a failure that the model may not show, since it lies where the clip acts."""
        return attempt._replace(reason=HIDDEN) if attempt.refuted else attempt

    def extends(self, claim: Claim, scope: Scope, *, along: bool) -> bool:
        if not claim.order:
            return self._ends(claim.weights)[1] <= claim.limit
        return not self._harms(claim) and self.form.extends(claim, scope, along=along)

    def _ends(self, weights: np.ndarray) -> list[float]:
        return sorted(float(weights.sum()) * end for end in (self.low, self.high))

    def _harms(self, claim: Claim) -> list[Claim]:
        """Return the claims that the clips which could break this one never act."""
        if claim.order == 0 or claim.survives_flattening:
            return []
        # A ceiling leaves a concave function concave.
        signs = [-1] if claim.order == 2 and claim.limit == 0 else [-1, 1]
        sides = (sign * claim.weights + 0.0 for sign in signs)
        claims = (Claim(weights, None, 0, self._ends(weights)[1]) for weights in sides)
        return [each for each in claims if np.isfinite(each.limit)]


def unclipped(form: Form) -> Form:
    return form.form if isinstance(form, Clipped) else form
