"""The largest values of a function of one axis, from its control values."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from skeverywhere._core.digits import EPS
from skeverywhere._forms.additive_curves import Grid

DEPTH = 40  # Each halving takes three quarters off a bound's excess.


class Peaks(NamedTuple):
    """A bound on a function, and the points that come nearest to it, highest first."""

    bound: float
    values: np.ndarray
    points: np.ndarray
    controls: np.ndarray  # A control point near each.


def find_peaks(values: np.ndarray, grid: Grid) -> Peaks:
    """Return a bound that exceeds the maximum by rounding alone."""
    bound, points, controls = values.max(), grid.points, np.arange(len(values))
    if (degree := grid.degree) > 1:
        pieces = sliding_window_view(values[: grid.n_bernstein], degree + 1)[::degree]
        bounds, heights, shares = _subdivide(pieces)
        inside = np.flatnonzero((shares > 0) & (shares < 1))
        starts, shares = inside * degree, shares[inside]
        summits = points[starts] + shares * (points[starts + degree] - points[starts])
        true = (controls % degree == 0) | (controls >= grid.n_bernstein)
        bound = np.append(bounds, values[true]).max()
        values, points = np.append(values[true], heights[inside]), np.append(points[true], summits)
        controls = np.append(controls[true], starts + np.rint(shares * degree).astype(int))
    order = np.argsort(-values, kind="stable")
    return Peaks(float(bound), values[order], points[order], controls[order])


def _subdivide(pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a bound on each Bernstein polynomial, its largest value, and where in [0, 1] it is."""
    rounding = pieces.shape[1] * EPS * abs(pieces).max(axis=1)  # Of one halving, and to spare.
    heights = np.maximum(pieces[:, 0], pieces[:, -1])
    shares = 1.0 * (pieces[:, -1] > pieces[:, 0])
    bounds, owners, starts = heights.copy(), np.arange(len(pieces)), np.zeros(len(pieces))
    for depth in range(DEPTH + 1):
        tops = pieces.max(axis=1)
        live = (tops > (heights + DEPTH * rounding)[owners]) & (depth < DEPTH)
        np.maximum.at(bounds, owners[~live], (tops + depth * rounding[owners])[~live])
        if not live.any():
            break
        owners, starts, triangle = owners[live], starts[live], [pieces[live]]
        while triangle[-1].shape[1] > 1:  # De Casteljau's algorithm.
            triangle.append((triangle[-1][:, :-1] + triangle[-1][:, 1:]) / 2)
        middles, centres = triangle[-1][:, 0], starts + 0.5 ** (depth + 1)
        np.maximum.at(heights, owners, middles)
        highest = middles == heights[owners]
        shares[owners[highest]] = centres[highest]
        left = np.column_stack([row[:, 0] for row in triangle])
        right = np.column_stack([row[:, -1] for row in reversed(triangle)])
        pieces = np.vstack([left, right])
        owners, starts = np.tile(owners, 2), np.append(starts, centres)
    return bounds, heights, shares
