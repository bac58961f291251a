"""The protocol through which a requirement is searched, proved, worded and imposed."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from skeverywhere._core.verdict import Reach
from skeverywhere._forms.base import Form
from skeverywhere._forms.claim import Attempt, Claim
from skeverywhere._table.domain import Domain
from skeverywhere._verify.prover import Prover
from skeverywhere._verify.response import Response
from skeverywhere._verify.search import ROUNDING, Enclose, Evaluate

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
    objection: str = ""  # Why no proof can be trusted, if what it read is not what the search saw.


class Breaches(NamedTuple):
    """The worst failure that starts from each of some rows."""

    sizes: np.ndarray  # (n,): beyond the limit, in the user's units. Zero where none was found.
    stencils: np.ndarray  # (n, order + 1, n_axes): the row, and then its changed copies.


class Probe(ABC):
    """A measure on a few rows, a stencil, which must be at most `limit` everywhere."""

    domain: Domain
    weights: np.ndarray  # On the outputs.
    limit: float
    rate = 1.0  # How far the user's limit moves for a unit of this one.
    side = 1  # 1 if the user's limit is an upper one, and −1 if it is a lower one.
    order = 0  # Of the difference that it takes. A stencil has one row more.
    varied: tuple[int, ...] = ()  # The axes in which those rows differ.
    claim: Claim | None = None  # The same question as a limit on a derivative, if it is one.
    about = ""  # What its requirement applies to, unless that is a plain prediction.
    counts_predictions = True  # Whether those are the evaluations that a verdict reports.

    @abstractmethod
    def examine(
        self, subject: Subject, attempt: Attempt, budget: int, rng: np.random.Generator
    ) -> Finding:
        """Search for the worst stencil, with so many evaluations at most."""

    @abstractmethod
    def statement(self, response: Response) -> str:
        """Say what it asks, for a reader who knows no Python."""

    @abstractmethod
    def breaches(self, evaluate: Evaluate, points: np.ndarray, values: np.ndarray) -> Breaches:
        """Measure it at given points, against copies that have each of `values` in `varied`."""

    def prove(self, subject: Subject) -> Attempt:
        if self.claim is None:
            return Attempt.failure(self.domain, UNPROVED)
        return subject.prover.prove(subject.form, self.claim)

    def stated(self, value: float) -> float:
        """Return a value of the measure in the user's units."""
        return value

    def assurance(self, bound: float) -> str:
        """Return what a verdict that is proved should say of its bound."""
        return ""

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

    def _copies(
        self, evaluate: Evaluate, points: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each point's copies, how far weights·f rises to each, and the rounding of that."""
        lines = np.repeat(points[:, None], 1 + len(values), axis=1)
        lines[:, 1:, self.varied] = values
        outputs = np.asarray(evaluate(np.concatenate(lines)), dtype=np.float64)
        with np.errstate(over="ignore"):
            precision = np.float32 if (outputs.astype(np.float32) == outputs).all() else np.float64
        heights = (outputs @ self.weights).reshape(lines.shape[:2])
        sizes = (abs(outputs) @ abs(self.weights)).reshape(lines.shape[:2])
        rounding = ROUNDING[precision] * sizes.max(axis=1, keepdims=True)
        return lines[:, 1:], heights[:, 1:] - heights[:, :1], rounding


def worst_copies(
    points: np.ndarray, copies: np.ndarray, excess: np.ndarray, rounding: np.ndarray
) -> Breaches:
    """Pair each point with the first of its copies that have the largest excess."""
    excess = np.where(excess > rounding, excess, 0.0)
    worst = copies[np.arange(len(points)), excess.argmax(axis=1)]
    return Breaches(excess.max(axis=1), np.stack([points, worst], axis=1))
