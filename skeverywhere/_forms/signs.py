"""The algebra of signs, by which directions are proved without rounding."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skeverywhere._forms.claim import Claim, Readout
from skeverywhere._table.domain import Domain


class Trend(NamedTuple):
    """Where some quantities may rise, and where they may fall. NaN may do both."""

    rises: np.ndarray
    falls: np.ndarray

    @classmethod
    def of(cls, slopes: np.ndarray) -> "Trend":
        return cls(~(slopes <= 0), ~(slopes >= 0))

    def chain(self, inner: "Trend") -> "Trend":
        """Apply the chain rule, as a matrix product of signs, in which nothing is rounded."""
        return Trend(
            self.rises @ inner.rises | self.falls @ inner.falls,
            self.rises @ inner.falls | self.falls @ inner.rises,
        )


def along(readout: Readout, axis: int) -> Trend:
    """Return how each input moves as a column rises."""
    table, own = readout.tables.get(axis), readout.inputs(axis)
    steps = Trend.of(readout.slopes[None, own] if table is None else np.diff(table, axis=0))
    trend = np.zeros((2, len(readout.base)), dtype=bool)
    trend[:, own] = np.any(steps, axis=1)
    return Trend(*trend)


def follows(trend: Trend, readout: Readout, claim: Claim) -> bool:
    """Say whether a claim follows from the trend of its weights·f in each input."""
    if claim.axis is None or not claim.survives_flattening:
        return False
    parts = [readout.base, readout.slopes, *readout.tables.values(), *readout.missing.values()]
    is_readable = all(np.isfinite(part).all() for part in parts)
    return is_readable and not trend.chain(along(readout, claim.axis)).rises


def at_peak(trend: Trend, readout: Readout, domain: Domain) -> tuple[Readout, Domain, np.ndarray]:
    """Keep only the end where a function peaks, of each column that it is monotone in.

    Also return the error of the inputs that this fixes, which their range no longer shows.
    """
    slopes, tables, axes = readout.slopes.copy(), dict(readout.tables), list(domain.axes)
    ranges = np.zeros_like(readout.base)
    for j, axis in enumerate(domain.axes):
        rises, falls = trend.chain(along(readout, j))
        if rises != falls:
            own = readout.inputs(j)
            table = tables.get(j, np.outer([0, axis.high - axis.low], slopes[own]))
            end = axis.high if rises else axis.low
            axes[j] = axis._replace(low=end, high=end, levels=(end,))
            tables[j], slopes[own] = table[[-1 if rises else 0]], 0.0
            ranges[own] = np.ptp(table, axis=0)
    fixed = readout._replace(slopes=slopes, tables=tables)
    return fixed, replace(domain, axes=tuple(axes)), readout.error * ranges
