"""Checks a reading against its model, on the rows where a misreading would show."""

from collections.abc import Callable

import numpy as np

from skeverywhere._forms.base import Form
from skeverywhere._forms.claim import CONSTANT, Readout
from skeverywhere._table.domain import Domain

N_ROWS = 512
EDGE_SHARE = 0.75  # Of the values in each column that has edges.


def agrees(
    form: Form,
    domain: Domain,
    readout: Readout,
    evaluate: Callable[[np.ndarray], np.ndarray],
) -> bool:
    """Say whether a form, behind its readout, gives the outputs that `evaluate` does."""
    points = telling_points(form, domain, readout)
    assert readout.exactly is not None
    inputs = readout.exactly(points)
    found, expected = form.outputs(inputs), evaluate(points)
    if found.shape != expected.shape:
        return False
    return bool((abs(found - expected) <= form.rounding(inputs)).all())


def telling_points(form: Form, domain: Domain, readout: Readout) -> np.ndarray:
    """Draw points with missing values, and with most numbers on either side of a form's edges."""
    rng = np.random.default_rng(0)
    points = domain.at(rng.random((N_ROWS, len(domain.axes))))
    for i, edges in form.edges().items():
        j, base, slope = readout.sources[i], readout.base[i], readout.slopes[i]
        if j == CONSTANT or not slope:
            continue
        low, high = domain.axes[j].low, domain.axes[j].high
        edges = np.r_[edges, np.nextafter(edges, np.inf)]
        # Without a scaler, even the last digit must be kept.
        raw = edges if (base, slope) == (low, 1) else low + (edges - base) / slope
        chosen = np.flatnonzero(rng.random(N_ROWS) < EDGE_SHARE)
        points[chosen, j] = rng.choice(raw.clip(low, high), len(chosen))
    return domain.with_missing(points, rng)
