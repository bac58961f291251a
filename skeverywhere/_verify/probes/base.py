"""The protocol through which a requirement is searched, proved, worded and imposed."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from skeverywhere._core.verdict import Reach
from skeverywhere._forms.base import Form
from skeverywhere._forms.claim import Attempt, Claim
from skeverywhere._table.domain import Domain
from skeverywhere._verify.prover import Prover
from skeverywhere._verify.search import Enclose, Evaluate

UNPROVED = "No proof is known for this kind of requirement."


class Subject(NamedTuple):
    """A model on a domain: as the search sees it, through `predict`, and as a proof does."""

    evaluate: Evaluate
    form: Form
    prover: Prover
    enclose: Enclose | None = None  # As in `search`.


class Finding(NamedTuple):
    """The worst that a search saw."""

    n_evaluations: int
    worst: float = np.nan  # In the user's units.
    excess: float = -np.inf  # Over the limit, in those of the probe.
    is_failure: bool = False  # Whether it breaks the requirement by more than rounding.
    points: np.ndarray | None = None  # The rows that show it, if the user should see them.
    words: str = ""
    stencils: np.ndarray | None = None  # The worst places, for a fit to add.


class Probe(ABC):
    """A measure on a few rows, a stencil, which must be at most `limit` everywhere."""

    domain: Domain
    weights: np.ndarray  # On the outputs.
    limit: float
    rate = 1.0  # How far the user's limit moves for a unit of this one.
    side = 1  # 1 if the user's limit is an upper one, and −1 if it is a lower one.
    order = 0  # Of the difference that it takes. A stencil has one row more.
    claim: Claim | None = None  # The same question as a limit on a derivative, if it is one.
    about = ""  # What its requirement applies to, unless that is a plain prediction.
    counts_predictions = True  # Whether those are the evaluations that a verdict reports.

    @abstractmethod
    def examine(
        self, subject: Subject, attempt: Attempt, budget: int, rng: np.random.Generator
    ) -> Finding:
        """Search for the worst stencil, with so many evaluations at most."""

    def prove(self, subject: Subject) -> Attempt:
        if self.claim is None:
            return Attempt.failure(self.domain, UNPROVED)
        return subject.prover.prove(subject.form, self.claim)

    def stated(self, value: float) -> float:
        """Return a value of the measure in the user's units."""
        return value

    def reach(self, subject: Subject) -> Reach:
        """Say how far beyond the domain a proof of it holds."""
        return "domain" if self.claim is None else subject.prover.reach(subject.form, self.claim)


class LinearProbe(Probe):
    """A probe that measures a fixed combination of weights·f over its stencil.

    Each stencil then gives a fit one linear inequality.
    """

    span = 1.0  # A typical value is the spread of the outputs over this.

    @abstractmethod
    def stencils(self, points: np.ndarray, width: float) -> np.ndarray:
        """Return stencils around points, over this share of a column: (n, order + 1, n_axes)."""

    @abstractmethod
    def coefficients(self, stencils: np.ndarray) -> np.ndarray:
        """Return the weight of each of a stencil's rows. Those of a difference add up to zero."""

    @abstractmethod
    def search(self, evaluate: Evaluate, budget: int, rng: np.random.Generator) -> np.ndarray:
        """Return the worst stencils that so many evaluations find."""

    def estimates(self, evaluate: Evaluate, stencils: np.ndarray) -> np.ndarray:
        """Measure each stencil. A flat stretch gives a difference of exactly zero."""
        outputs = np.asarray(evaluate(np.concatenate(stencils)), dtype=np.float64)
        heights = outputs.reshape(*stencils.shape[:2], -1) @ self.weights
        heights -= heights[:, :1] * bool(self.order)
        return (self.coefficients(stencils) * heights).sum(axis=1)
