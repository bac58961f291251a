"""The largest error between two lines.

The pairs of their values fill a polygon at most: the sum of one convex hull for each column. An
error grows as the model's value leaves the reference's, so it peaks on the polygon's edges.
"""

from collections.abc import Sequence

import numpy as np

from skeverywhere._forms.decision.errors import Error
from skeverywhere._table.domain import Domain

MOST_PIECES, MOST_HALVINGS, PRECISION = 20_000, 50, 1e-10


def largest_error(
    domain: Domain,
    places: Sequence[np.ndarray],
    terms: Sequence[np.ndarray],
    errors: Sequence[Error],
) -> tuple[float, np.ndarray]:
    """Return a bound on the errors, and the points that come nearest to it.

    `terms` has, for each column, the terms of both lines at its `places`: (n_places, 2).
    """
    hulls = list(map(_hull, terms))
    axes = np.arange(len(hulls)).repeat(list(map(len, hulls)))
    moves = np.vstack([t[np.roll(h, -1)] - t[h] for t, h in zip(terms, hulls, strict=True)])
    ends = np.vstack([p[np.c_[h, np.roll(h, -1)]] for p, h in zip(places, hulls, strict=True)])
    # Each hull starts at its least point, from which its edges turn left, ending straight down.
    angles = np.arctan2(moves[:, 0] + 0.0, -moves[:, 1]) % (2 * np.pi)
    order = np.argsort(np.where(angles == 0, 2 * np.pi, angles), kind="stable")
    axes, moves, ends = axes[order], moves[order], ends[order]
    start = sum(t[h[0]] for t, h in zip(terms, hulls, strict=True))
    corners = start + moves.cumsum(axis=0) - moves

    def upper(edges: np.ndarray, shares: np.ndarray) -> np.ndarray:
        values = corners[edges] + shares[..., None] * moves[edges]
        bounds = (each.upper(*(values @ np.transpose(each.terms)).max(axis=0).T) for each in errors)
        return np.max(list(bounds), axis=0)

    edges, firsts, width = np.arange(len(moves)), np.zeros(len(moves)), 1.0
    best, cleared = (-np.inf, 0, 0.0), 0.0
    for _ in range(MOST_HALVINGS):
        values, bounds = upper(edges, firsts[None]), upper(edges, firsts + np.c_[[0, width]])
        k = values.argmax()
        best = max(best, (values[k], edges[k], firsts[k]))
        is_open = bounds > best[0] + PRECISION * abs(best[0])
        cleared = bounds[~is_open].max(initial=cleared)
        if not 0 < is_open.sum() < MOST_PIECES:
            break
        width /= 2
        edges, firsts = np.tile(edges[is_open], 2), np.r_[firsts[is_open], firsts[is_open] + width]

    _, edge, share = best
    point = np.array([p[h[0]] for p, h in zip(places, hulls, strict=True)])
    for j, (_, last) in zip(axes[:edge], ends, strict=False):
        point[j] = last
    points, (first, last) = np.tile(point, (3, 1)), ends[edge]
    points[:, axes[edge]] = first + share * (last - first), first, last
    return float(bounds.max(initial=cleared)), domain.project(points)


def _hull(points: np.ndarray) -> np.ndarray:
    """Return the corners of the convex hull, anticlockwise, by Andrew's monotone chain."""
    order, listed, hull = np.lexsort(points.T[::-1]).tolist(), points.tolist(), []
    for half in order, order[::-1]:
        chain: list[int] = []
        for k in half:
            while len(chain) > 1:
                (ax, ay), (bx, by), (cx, cy) = (listed[i] for i in (*chain[-2:], k))
                if (bx - ax) * (cy - ay) > (by - ay) * (cx - ax):
                    break
                chain.pop()
            chain.append(k)
        hull += chain[:-1]
    return np.array(hull or [0])
