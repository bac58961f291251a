"""What a form is asked, what it answers, and how its inputs follow from the raw columns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from skeverywhere._table.domain import Domain

CONSTANT = -1  # The source of the inputs that no column moves.


class Unsupported(Exception):
    """A proof cannot be set up, for the reason given."""


class Claim(NamedTuple):
    """At every point, the derivative of weights·f of this order along this axis is at most `limit`.

    f holds a model's outputs before any link. On an axis with levels, the derivative is the divided
    difference over neighbouring levels. It is not taken where that axis is missing. At a kink or a
    jump it is whatever divided differences around it give.
    """

    weights: np.ndarray  # (n_outputs,)
    axis: int | None  # None for order 0.
    order: int  # 0, 1 or 2.
    limit: float

    @property
    def is_direction(self) -> bool:
        """Whether it asks that weights·f never rises."""
        return self.order == 1 and self.limit == 0

    @property
    def survives_flattening(self) -> bool:
        """Whether it stays true if the function is held constant in places."""
        return self.order == 1 and self.limit >= 0

    def opposes(self, other: "Claim") -> bool:
        """Say whether another limits the same derivative from the other side."""
        return self[1:3] == other[1:3] and not (self.weights + other.weights).any()


class Indifference(NamedTuple):
    """weights·f differs by at most `limit` between any two points that differ only in these axes.

    A missing value counts as a value.
    """

    weights: np.ndarray  # (n_outputs,)
    axes: tuple[int, ...]
    limit: float


def divided_difference(nodes: np.ndarray) -> np.ndarray:
    """Return its weights, times the factorial that makes it comparable to a derivative."""
    size = nodes.shape[-1]
    gaps = nodes[..., :, None] - nodes[..., None, :] + np.eye(size)
    return math.factorial(size - 1) / gaps.prod(axis=-1)


class Attempt(NamedTuple):
    """The end of an attempt at a proof."""

    proved: bool
    suspects: np.ndarray  # (n_points, n_axes): where the claim fails or nearly does, worst first.
    reason: str = ""  # What blocked the proof, and what would allow it.
    bound: float = math.nan  # Proved, on what the claim limits, whether or not the claim holds.
    # (n_stencils, n_rows, n_axes): the worst stencils themselves, worst first, where it knows them.
    witnesses: np.ndarray | None = None
    refuted: bool = False  # Whether the first of those breaks the claim, in exact arithmetic.

    @classmethod
    def success(cls, domain: Domain, bound: float = math.nan) -> "Attempt":
        return cls(True, np.empty((0, len(domain.axes))), bound=bound)

    @classmethod
    def failure(cls, domain: Domain, reason: str = "") -> "Attempt":
        """Return an attempt that has no suspects to show."""
        return cls(False, np.empty((0, len(domain.axes))), reason)


class Readout(NamedTuple):
    """A model's inputs, each as a function of one raw column at most.

    Column j adds to its `inputs(j)`: their `slopes`·(x − low) on an interval, `tables[j][k]` at its
    level k, and a row of `missing[j]` where it is missing. That has more than one row if steps
    read None and NaN differently.

    A slope is right to within `error` of itself. An input's value is right to within `error` of
    its range over its column's interval or levels, plus a few roundings: near zero, that is far
    more than `error` of the value. A zero in `slopes`, `tables` or `missing` is exact.
    """

    base: np.ndarray  # (n_inputs,): the inputs where every column is at its `low`.
    sources: np.ndarray  # (n_inputs,): the axis that each depends on, or CONSTANT.
    slopes: np.ndarray  # (n_inputs,), zero where the source has levels.
    tables: dict[int, np.ndarray]  # (n_levels, len(inputs(j))), for each axis with levels.
    missing: dict[int, np.ndarray]  # (n_spellings, len(inputs(j))), for each that may be missing.
    error: float  # From the rounding in preprocessing.
    # From points to inputs through the steps themselves, for a form that jumps at a threshold.
    exactly: Callable[[np.ndarray], np.ndarray] | None = None
    of_rows: Callable[[Any], np.ndarray] | None = None  # The same from raw rows, of any dtype.

    def inputs(self, axis: int) -> np.ndarray:
        """Return the positions of the inputs that depend on an axis."""
        return np.flatnonzero(self.sources == axis)

    def at(self, domain: Domain, points: np.ndarray) -> np.ndarray:
        """Return the inputs at points of the domain that have no missing value."""
        inputs = self.base + (points - domain.low)[:, self.sources] * self.slopes
        for j, table in self.tables.items():
            inputs[:, self.inputs(j)] += table[
                np.searchsorted(domain.axes[j].levels or (), points[:, j])
            ]
        return inputs
