"""The one form that every requirement on a domain takes, and what an attempt at a proof finds."""

from typing import NamedTuple

import numpy as np

from skeverywhere._core.domain import Domain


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


class Attempt(NamedTuple):
    """The end of an attempt at a proof."""

    proved: bool
    suspects: np.ndarray  # (n_points, n_axes): where the claim fails or nearly does, worst first.
    reason: str = ""  # What blocked the proof, and what would allow it.

    @classmethod
    def success(cls, domain: Domain) -> "Attempt":
        return cls(True, np.empty((0, len(domain.axes))))

    @classmethod
    def failure(cls, domain: Domain, reason: str = "") -> "Attempt":
        """Return an attempt that has no suspects to show."""
        return cls(False, np.empty((0, len(domain.axes))), reason)


class Readout(NamedTuple):
    """A model's inputs, as a sum of one vector for each raw column.

    Column j adds `slopes[j]·(x − low)` on an interval, `tables[j][k]` at its level k, and
    `missing[j]` where it is missing. Each input depends on one column at most.

    A slope is right to within `error` of itself. An input's value is right to within `error` of
    its range over its column's interval or levels, plus a few roundings: near zero, that is far
    more than `error` of the value. A zero in `slopes`, `tables` or `missing` is exact.
    """

    base: np.ndarray  # (n_inputs,): the inputs where every column is at its `low`.
    slopes: np.ndarray  # (n_axes, n_inputs), zero for axes with levels.
    tables: dict[int, np.ndarray]  # (n_levels, n_inputs), for each axis with levels.
    missing: dict[int, np.ndarray]  # (n_inputs,), for each axis that may be missing.
    error: float  # From the rounding in preprocessing.
