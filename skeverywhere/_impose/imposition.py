"""The finitely many inequalities that stand for a probe during a fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import singledispatch
from typing import NamedTuple

import numpy as np
import torch

from skeverywhere._core.losses.logits import Shortfall
from skeverywhere._core.problem import Function, Inputs, Term
from skeverywhere._fitting.row_fitter import RowFitter
from skeverywhere._impose.oracle import Oracle
from skeverywhere._verify.probes.base import Finding, Probe, Subject
from skeverywhere.exceptions import InfeasibleToleranceError

GREATEST_MARGIN = 5e-2
LAST_EVALUATIONS = 50_000  # For the verdict on a requirement with no proof.
# Returns the fitter under what every imposition but this one implies.
Relax = Callable[["Imposition"], RowFitter]


class Block(NamedTuple):
    """Inequalities of one shape. The term's tolerance holds each one's factor on the limit."""

    term: Term
    points: np.ndarray  # Where in the domain each binds.
    necessary: bool  # Whether the probe implies them, so that they can prove a conflict.
    gains: np.ndarray  # By which each magnifies the rounding of the features.


class Imposition(ABC):
    """A probe, the inequalities gathered for it so far, and the margin kept inside it."""

    is_costly = False  # If so, it is checked only once all the others hold.
    n_searched = LAST_EVALUATIONS  # What a verdict may spend, after `check`.
    advice = ""  # Why the rounds may have ended with it refuted, if it knows.
    warning = ""  # On how far the fit has met it.

    def __init__(self, name: str, probe: Probe, oracle: Oracle) -> None:
        self.name, self.probe, self._oracle, task = name, probe, oracle, oracle.task
        self._task = (
            task if task.spreads is None else task.of_target(int(abs(probe.weights).argmax()))
        )
        self.n_rounds = oracle.budget.n_rounds
        self.blocks: dict[Hashable, Block] = {}
        self._margin = self._greatest_margin = 0.0
        self._size = self._task.spread  # A typical value of what the probe measures.
        self._loss = Shortfall(self._task.unit / self._task.spread)

    @abstractmethod
    def terms(self, *, bare: bool) -> Iterator[tuple[Hashable, Term]]:
        """Yield the hard terms. `bare` ones are implied by the probe: they ask for nothing more."""

    @abstractmethod
    def prices(self, shape: Hashable, multipliers: np.ndarray) -> np.ndarray:
        """Return how far the objective would fall, for each unit by which a limit is loosened."""

    @abstractmethod
    def add_violations(self, function: Function) -> bool:
        """Add the points that a light search finds too near the limit. Say if there were any."""

    @abstractmethod
    def loosen(self) -> None:
        """Ask for less, since what it asks beyond the probe has left no feasible model."""

    def prepare(self, relax: Relax) -> None:  # noqa: B027
        """Get ready for a round."""

    def add_witnesses(self) -> None:  # noqa: B027
        """Back each sufficient condition with a point of the domain, which can prove a conflict."""

    def explain(self, relax: Relax) -> InfeasibleToleranceError | None:
        """Return a better account of a conflict in which it takes part."""
        return None

    def check(self, subject: Subject, *, tighten: bool) -> bool:
        """Search before a verdict. With `tighten`, add any failures found, and say so."""
        return False

    def learn(self, function: Function, finding: Finding, *, tighten: bool) -> bool:
        """Take in a verdict. With `tighten`, ask for more where it falls short, and say so."""
        return False

    @property
    def aim(self) -> float:
        return self.probe.limit - self._margin * self._size

    @property
    def is_stricter(self) -> bool:
        """Whether its inequalities ask for more than the probe does."""
        blocks = self.blocks.values()
        return bool(blocks) and (self._margin > 0 or not all(each.necessary for each in blocks))

    def is_near_limit(self, values: np.ndarray) -> np.ndarray:
        """Mark the values that have used up most of the margin."""
        return values > self.probe.limit - self._margin * self._size / 4

    def set_margin(self, margin: float) -> None:
        self._margin = margin
        self._greatest_margin = min(max(50 * margin, 1e-3), GREATEST_MARGIN)

    def term(self, inputs: Inputs, limits: np.ndarray) -> Term:
        """Return the hard bounds on the probe's combination of the outputs on these inputs."""
        target = -torch.tensor(self.probe.weights).expand(len(limits), -1)
        weight = torch.full((len(limits),), 1 / len(limits), dtype=torch.float64)
        return Term(inputs, self._loss, target, weight, 0.0, torch.tensor(limits), math.inf)


@singledispatch
def imposition_of(probe: Probe, name: str, oracle: Oracle, fitter: RowFitter) -> Imposition:
    """Take on a probe, with the inequalities that are known before any solve."""
    raise ValueError("A fit cannot impose this kind of requirement. Check it with verify.")
