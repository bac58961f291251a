"""How far a requirement fails at given rows, when only its own columns are changed."""

import math
from collections.abc import Container, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from skeverywhere._table.domain import Axis, Domain
from skeverywhere._verify.probes.base import Probe
from skeverywhere._verify.search import Evaluate

MOST_EVALUATIONS, BATCH = 500_000, 50_000
N_SEEN, N_EVEN, MOST_VALUES = 100, 25, 200  # Values to try: of the rows, evenly spaced, in all.


class Survey(NamedTuple):
    """The rows at which a requirement was seen to fail. Other changes may show more of them."""

    n_rows: int  # That were examined.
    n_outside: int  # Those of them that lie outside the domain, and so were not tried.
    sizes: np.ndarray  # Of each failure, beyond what is allowed.
    position: int | None  # Of the row with the largest.
    stencil: np.ndarray | None  # That row, and then the changed copies that show its failure.


def survey(
    probes: Sequence[Probe], evaluate: Evaluate, points: np.ndarray, known: np.ndarray
) -> Survey:
    """Try other values in each row, or in a sample of many. `known` points refute the probes."""
    domain, rng = probes[0].domain, np.random.default_rng(0)
    inside = within(domain, points)
    values = _trial_values(domain, probes[0].varied, points[inside], known, rng)
    examined = np.sort(rng.permutation(len(points))[: MOST_EVALUATIONS // len(values)])
    positions = examined[inside[examined]]
    sizes, largest, position, stencil = np.zeros(len(points)), 0.0, None, None
    step = max(BATCH // len(values), 1)
    for start, probe in product(range(0, len(positions), step), probes):
        batch = positions[start : start + step]
        found, stencils = probe.breaches(evaluate, points[batch], values)
        sizes[batch] = np.maximum(sizes[batch], found)
        if found[i := found.argmax()] > largest:
            largest, position, stencil = found[i], int(batch[i]), stencils[i]
    return Survey(
        len(examined), len(examined) - len(positions), sizes[sizes > 0], position, stencil
    )


def within(domain: Domain, points: np.ndarray, ignored: Container[int] = ()) -> np.ndarray:
    inside = map(Axis.contains, domain.axes, points.T)
    return np.all([each | (j in ignored) for j, each in enumerate(inside)], axis=0)


def _trial_values(
    domain: Domain,
    varied: Sequence[int],
    points: np.ndarray,
    known: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return values for some columns. Those of a refutation come last, as they are seldom round."""
    if not varied:
        return np.empty((1, 0))
    each = [_along(domain.axes[j], points[:, j]) for j in varied]
    if math.prod(map(len, each)) <= MOST_VALUES:
        values = np.array(list(product(*each)))
    else:
        values = np.column_stack([np.resize(rng.permutation(v), MOST_VALUES) for v in each])
    is_new = [not (values == row).all(axis=1).any() for row in known[:, varied]]
    return np.vstack([values, known[is_new][:, varied]])


def _along(axis: Axis, x: np.ndarray) -> np.ndarray:
    if axis.levels is not None:
        return np.r_[axis.levels, [np.nan] * axis.missing]
    seen, even = np.unique(x[~np.isnan(x)]), np.linspace(axis.low, axis.high, N_EVEN)
    if len(seen) > N_SEEN:
        seen = np.quantile(seen, np.linspace(0, 1, N_SEEN), method="nearest")
    if (seen == seen.round()).all():
        even = even.round().clip(axis.low, axis.high)
    return np.r_[np.unique([axis.low, *seen, *even, axis.high]), [np.nan] * axis.missing]
