"""The numbers of a form that a repair may move, and linear inequalities in them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.claim import Claim, Indifference


class Inequalities(NamedTuple):
    """rows·values ≤ limits."""

    rows: sparse.csr_array
    limits: np.ndarray
    sizes: np.ndarray  # Of which a margin is a share. Zero for one that is met with no rounding.

    @classmethod
    def exact(cls, rows: sparse.csr_array) -> "Inequalities":
        return cls(rows, *np.zeros((2, rows.shape[0])))

    @classmethod
    def fixing(cls, values: np.ndarray, index: np.ndarray) -> "Inequalities":
        """Return those that hold some entries at these values."""
        rows = sparse.eye_array(len(values), format="csr")[index]
        both = sparse.vstack([rows, -rows], format="csr")
        return cls(both, both @ values, np.zeros(2 * len(index)))

    @classmethod
    def joined(cls, parts: Sequence["Inequalities"]) -> "Inequalities":
        rows, *others = zip(*parts, strict=True)
        return cls(sparse.vstack(rows, format="csr"), *map(np.concatenate, others))

    def inside(self, margin: float) -> "Inequalities":
        """Return stricter ones, whose sizes are the room that they leave."""
        return Inequalities(self.rows, self.limits - margin * self.sizes, margin * self.sizes)


class Unknowns(ABC):
    """A form as a vector of values, in which its outputs are linear."""

    margins: tuple[float, ...]  # To try in turn, as shares of an inequality's size.
    noun: str
    within = ""  # What the conditions ask beyond their claims, for the account of a conflict.

    def __init__(self, scope: Scope, outputs: np.ndarray) -> None:
        """`outputs` are those on the rows where the form is to change least."""
        self.scope = scope
        self.spread = float(outputs.std(axis=0).max() or abs(outputs).max() or 1.0)

    def inputs_at(self, points: np.ndarray) -> np.ndarray:
        assert self.scope.readout.exactly is not None
        return self.scope.readout.exactly(points)

    def none(self) -> Inequalities:
        return Inequalities.exact(self.always().rows[:0])

    def suspects(self, form: Form, claim: Indifference) -> np.ndarray:
        """Return pairs of points whose outputs may be far apart, from a quick search."""
        return np.empty((0, 2, len(self.scope.domain.axes)))

    @abstractmethod
    def values_of(self, form: Form) -> np.ndarray: ...

    @abstractmethod
    def at(self, inputs: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
        """Return the rows that give weights·f. Each row of inputs may have its own weights."""

    @abstractmethod
    def implying(self, claim: Claim) -> Inequalities:
        """Return inequalities that imply a claim about a slope."""

    @abstractmethod
    def ignoring(self, claim: Indifference) -> Inequalities:
        """Return inequalities under which some columns have no effect at all."""

    @abstractmethod
    def always(self) -> Inequalities:
        """Return what every form of its kind must meet."""

    @abstractmethod
    def nearest(self, blocks: Sequence[Inequalities]) -> Form | None:
        """Return the nearest form that meets them to within their sizes, or None if none is found.

        A block may have grown at its end since the last call.
        """
