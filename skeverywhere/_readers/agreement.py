"""Checks a reading against its model, on the rows where a misreading would show."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skeverywhere._forms.base import Form
from skeverywhere._forms.claim import CONSTANT, Readout
from skeverywhere._readers.trial_rows import N_CHECKS, TrialRows
from skeverywhere._table.columns import Column, columns, is_frame
from skeverywhere._table.domain import NARROW, Domain
from skeverywhere._table.frames import with_columns

N_ROWS = 512
EDGE_SHARE = 0.75  # Of the values in each column that has edges.
# LightGBM and XGBoost may take smaller numbers for 0 in dense rows and not in sparse ones. Such a
# number is then read as its neighbour is, so no verdict depends on it.
TINY = float(np.float32(1e-35))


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


def precision_matters(form: Form, domain: Domain, readout: Readout, splits_at_values: bool) -> bool:
    """Say whether steps put a level, an end or a gap across one of a form's edges in float32.

    A proof takes rows in float64, and allows for less only along the intervals of a domain that has
    a narrow column. A split at a training value shows the precision of the fit, whatever the domain
    says: in that precision the value is never below its split.
    """
    is_narrow = domain.is_narrow
    if not (is_narrow or splits_at_values) or not (edges := form.edges()):
        return False
    assert readout.exactly is not None and readout.of_rows is not None
    points = TrialRows.of(domain).points[:-N_CHECKS]
    wide, narrow = readout.exactly(points), readout.of_rows(_narrowed(domain, points, is_narrow))
    for i, own in edges.items():
        x, j = wide[:, i], readout.sources[i]
        shifts = np.subtract(*np.searchsorted(np.sort(own), [narrow[:, i], x]))
        if readout.slopes[i]:  # An interval reaches both sides of every edge between its ends.
            is_gap = np.isnan(points[:, j])
            low, high = x[~is_gap].min(), x[~is_gap].max()
            is_apart = (x < low) | (x > high) | (len(readout.inputs(j)) > 1)
            shifts = shifts[np.where(is_gap, is_apart, (x == high) & (not is_narrow))]
        if (shifts > 0).any() or (is_narrow and shifts.any()):
            return True
    return False


def _narrowed(domain: Domain, points: np.ndarray, keeps_doubles: bool) -> Any:
    """Return rows with their numbers in float32, or in the column's own narrower type."""
    rows, new = domain.rows(points), {}
    for axis, (key, column) in zip(domain.axes, columns(rows), strict=True):
        if column.values.dtype.kind in "if" and not (keeps_doubles and axis.dtype == "float"):
            with np.errstate(over="ignore"):
                values = column.values.astype(axis.dtype if axis.dtype in NARROW else np.float32)
            # An encoder would not know a level that is rounded.
            is_exact = np.array_equal(values, column.values, equal_nan=True)
            if is_exact or (axis.levels is None and not np.isinf(values).any()):
                new[key] = Column(values)
    if is_frame(rows):
        return with_columns(rows, new)
    return np.column_stack([c.values for c in new.values()]) if len(new) == rows.shape[1] else rows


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
        edges[abs(edges) <= TINY] = 0.0
        # Without a scaler, even the last digit must be kept.
        raw = edges if (base, slope) == (low, 1) else low + (edges - base) / slope
        chosen = np.flatnonzero(rng.random(N_ROWS) < EDGE_SHARE)
        points[chosen, j] = rng.choice(raw.clip(low, high), len(chosen))
    return domain.with_missing(points, rng)
