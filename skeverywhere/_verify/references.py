"""From the function of `Approximates` to what a proof can use. Each reader registers itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skeverywhere._core.link import Link
from skeverywhere._forms.claim import Attempt
from skeverywhere._table.domain import Domain
from skeverywhere._verify.evaluations import Evaluations, Scales
from skeverywhere._verify.probes.base import Subject

BLACK_BOX = "The function is a black box, so a larger error may exist."


class Distance(NamedTuple):
    """At every point, |link(weights·f) − function| is at most `limit` times `scales`(function).

    A scale is the function's absolute value, or a floor if that is larger. None stands for 1.
    """

    weights: np.ndarray
    link: Link
    limit: float
    scales: Scales | None


class Reference(ABC):
    """A function on a domain, from which a model's distance may be bounded."""

    @abstractmethod
    def prove(self, subject: Subject, claim: Distance) -> Attempt:
        """Try a proof. The function is then evaluated at its suspects."""

    def objection(self, evaluations: Evaluations) -> str:
        """Say how the function's own values contradict what was read of it, if they do."""
        return ""


@dataclass(frozen=True)
class Opaque(Reference):
    """A function of which nothing is known, for this reason."""

    reason: str = BLACK_BOX

    def prove(self, subject: Subject, claim: Distance) -> Attempt:
        return Attempt.failure(subject.prover.domain, self.reason)


Reader = Callable[[Any, Domain], Reference | None]  # None: it is not a function of its kind.
_READERS: list[Reader] = []


def reads_functions(reader: Reader) -> Reader:
    """Register a reader. It goes before those of the layers below it, which are less specific."""
    _READERS.insert(0, reader)
    return reader


def reference_of(function: Any, domain: Domain) -> Reference:
    return next(filter(None, (reader(function, domain) for reader in _READERS)), Opaque())
