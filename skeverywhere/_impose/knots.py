"""Chooses a spline's knots to follow a function's error.

Each column gets its own from least-squares curves along a few lines through the domain. Those only
guide the choice: the exact fit, and its verdict, come afterwards.
"""

import math
from contextlib import suppress
from itertools import combinations

import numpy as np
from scipy.interpolate import make_lsq_spline
from scipy.sparse.csgraph import connected_components

from skeverywhere._models.spline import Spline
from skeverywhere._verify.evaluations import Evaluations, Scales

DEGREES = (3, 5, 2)
MOST_KNOTS, MOST_COEFFICIENTS, MOST_COLUMNS = 400, 1500, 8
N_LINES, N_EVEN_POINTS = 12, 65
SHARES = np.array([0, 0.01, 0.06, 0.2, 0.4, 0.6, 0.8, 0.94, 0.99])  # Of each piece, to evaluate.
AIM, CAUTION = 0.9, 0.7  # Of the tolerance, and of the last aim after a fit has failed.
N_REDISTRIBUTIONS = 4
SMOOTHING = 1e-20  # There is no noise, and even a slight penalty would fight a fine tolerance.
NARROWEST = 2.0**-40  # Of a piece, against its distance from 0, or a thousandth of the column.


class OutOfReach(Exception):
    """It would take too many knots or evaluations, or knots that are too close."""


def polynomial_operations(degree: int, n_terms: int, n_columns: int) -> int:
    """Return about how many arithmetic operations the exported function takes."""
    return 3 * degree * n_columns + (1 + min(n_columns, 2)) * n_terms


def spline_operations(spline: Spline) -> int:
    """The same, with the comparisons that find the last piece."""
    assert spline.knots is not None
    order = spline.degree + 1
    groups = spline.interactions if isinstance(spline.interactions, list) else []
    bases = sum(3 * spline.degree * order + len(knots) - 1 for knots in spline.knots.values())
    sizes = [n for g in groups for n in range(2, len(g) + 1) for _ in combinations(g, n)]
    return bases + sum((n + 1) * order**n for n in [1] * len(spline.knots) + sizes)


class Knots:
    """Proposes splines that should stay within `limit`, in units of `scales`, of a function."""

    def __init__(self, evaluations: Evaluations, limit: float, scales: Scales) -> None:
        self._evaluations, self._scales, domain = evaluations, scales, evaluations.domain
        self._free = [j for j, axis in enumerate(domain.axes) if axis.low < axis.high]
        self._aim = AIM * limit / max(len(self._free), 1)
        shares = np.random.default_rng(0).uniform(-0.25, 1.25, (N_LINES, len(domain.axes)))
        shares[0], shares[1] = 0, 1
        self._anchors = domain.at(shares.clip(0, 1))  # A line runs through each, along each axis.

    def learn(self, points: np.ndarray) -> None:
        """Take in the points at which the last proposal has failed."""
        self._anchors, self._aim = np.vstack([self._anchors, points]), CAUTION * self._aim

    def propose(self) -> Spline | None:
        """Return the cheapest to evaluate, of a few degrees."""
        axes, splines = self._evaluations.domain.axes, []
        if not 0 < len(self._free) <= MOST_COLUMNS or any(axes[j].levels for j in self._free):
            return None
        for degree in DEGREES:
            try:
                splines.append(self._spline(degree))
            except OutOfReach:
                continue
        return min(splines, key=spline_operations, default=None)

    def _spline(self, degree: int) -> Spline:
        keys, groups = self._evaluations.domain.keys, self._groups()
        knots = {}
        for group in groups:
            room = MOST_COEFFICIENTS // len(groups)
            for n_later, j in reversed(list(enumerate(group))):
                most = min(room // (degree + 1) ** n_later - degree + 1, MOST_KNOTS)
                knots[j] = self._along(j, degree, most)
                room //= len(knots[j]) + degree - 1
        interactions = [tuple(keys[j] for j in group) for group in groups if len(group) > 1]
        named = {keys[j]: knots[j].tolist() for j in self._free}
        return Spline(
            degree=degree, interactions=interactions or 0, smoothing=SMOOTHING, knots=named
        )

    def _groups(self) -> list[list[int]]:
        """Return the sets of columns that interact, by their mixed differences."""
        here, there = self._anchors, np.roll(self._anchors, 1, axis=0)
        units = np.eye(here.shape[1], dtype=bool)
        interact = np.zeros_like(units)
        for i, j in combinations(self._free, 2):
            moves = units[i] & units[j], units[i], units[j], units[i] | units[j]
            a, b, c, d = (self._values(np.where(move, there, here)) for move in moves)
            interact[i, j] = (abs(a - b - c + d) > self._aim / 10 * self._scales(a)).any()
        labels = connected_components(interact, directed=False)[1]
        return [[j for j in self._free if labels[j] == k] for k in np.unique(labels[self._free])]

    def _along(self, j: int, degree: int, most: int) -> np.ndarray:
        """Halve pieces until the aim is met. Then spread the error evenly, which takes fewer."""
        axis = self._evaluations.domain.axes[j]
        best, errors = self._halved(j, degree, np.array([axis.low, axis.high]), 2 * most)
        with suppress(OutOfReach):
            best = min(best, self._spread(j, degree, best, errors), key=len)
        if len(best) > most:
            raise OutOfReach
        return best

    def _spread(self, j: int, degree: int, knots: np.ndarray, errors: np.ndarray) -> np.ndarray:
        most = len(knots)
        for _ in range(N_REDISTRIBUTIONS):
            needs = np.r_[0, np.cumsum((errors / (AIM * self._aim) + 1e-3) ** (1 / (degree + 1)))]
            knots = np.interp(np.linspace(0, needs[-1], math.ceil(needs[-1]) + 1), needs, knots)
            errors = self._errors(j, degree, knots)
        return self._halved(j, degree, knots, most)[0]

    def _halved(
        self, j: int, degree: int, knots: np.ndarray, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        while (errors := self._errors(j, degree, knots)).max() > self._aim:
            # Least squares spreads a piece's error over its neighbours.
            is_bad = errors > max(self._aim, errors.max() / 4)
            knots = np.union1d(knots, (knots[:-1] + np.diff(knots) / 2)[is_bad])
            if len(knots) > most:
                raise OutOfReach
        return knots, errors

    def _errors(self, j: int, degree: int, knots: np.ndarray) -> np.ndarray:
        """Return each piece's largest error, over the lines along an axis."""
        widths = np.diff(knots)
        if (widths < NARROWEST * np.maximum(abs(knots[1:]), widths.sum() / 1000)).any():
            raise OutOfReach
        even = np.linspace(knots[0], knots[-1], N_EVEN_POINTS)
        own = knots[:-1, None] + SHARES * widths[:, None]
        x = np.unique(np.r_[own.ravel(), even, self._anchors[:, j]])
        starts = np.unique(
            np.where(np.arange(self._anchors.shape[1]) == j, 0, self._anchors), axis=0
        )
        lines = np.repeat(starts[:, None], len(x), axis=1)
        lines[..., j] = x
        values = self._values(np.concatenate(lines)).reshape(len(lines), -1)
        if not self._scales(values.ravel()).all():  # The next fit will say that Relative cannot do.
            raise OutOfReach
        piece = np.searchsorted(knots[1:-1], x, side="right")
        padded, errors = np.pad(knots, degree, mode="edge"), np.zeros(len(widths))
        for y in values:
            weights = 1 / self._scales(y)
            curve = make_lsq_spline(x, y, padded, degree, weights)
            np.maximum.at(errors, piece, weights * abs(curve(x) - y))
        return errors

    def _values(self, points: np.ndarray) -> np.ndarray:
        evaluations = self._evaluations
        if len(evaluations) + len(points) > evaluations.budget / 2:  # The rest is for the fit.
            raise OutOfReach
        return evaluations(points)
