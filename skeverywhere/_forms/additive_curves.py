"""The features of one spline input as control values, with a bound on their rounding.

On an interval the control values are Bernstein coefficients, piece after piece, and so every value
of a feature is an average of them, with the same weights for all features.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.spline_basis import Basis, CurveBasis, LevelBasis
from skeverywhere._table.domain import Axis


class Ball(NamedTuple):
    """Computed values, each within its radius of the true one."""

    value: np.ndarray  # (n_controls, n_features)
    radius: np.ndarray

    @classmethod
    def stack(cls, balls: "list[Ball]") -> "Ball":
        return cls(*map(np.vstack, zip(*balls, strict=True)))

    def take(self, index: np.ndarray | list[int]) -> "Ball":
        return Ball(self.value[index], self.radius[index])

    def times(self, factor: float | np.ndarray, error: float = 0.0) -> "Ball":
        """Multiply by a factor that has a few roundings, and this much relative error besides."""
        error += 4 * EPS
        radius = abs(factor) * ((1 + error) * self.radius + error * abs(self.value))
        return Ball(factor * self.value, radius)

    def differences(self, steps: np.ndarray) -> "Ball":
        """Divide the difference of each row from the next by a step."""
        change = Ball(np.diff(self.value, axis=0), self.radius[1:] + self.radius[:-1])
        return change.times(1 / steps[:, None])


class Grid(NamedTuple):
    """Where an axis's control values lie. Those past the first `n_bernstein` are true values."""

    points: np.ndarray
    degree: int = 0
    n_bernstein: int = 0  # Neighbouring pieces share the coefficient at their common end.
    kinked: bool = False  # Some are jumps in the slope, which only a limit of 0 can bound.


def at_values(basis: Basis, x: np.ndarray, slack: np.ndarray) -> tuple[Ball, np.ndarray]:
    """Return the features of inputs within `slack` of `x`, and which surely equal the next."""
    if isinstance(basis, LevelBasis):
        x = np.where(abs(x - np.rint(x)) <= slack, np.rint(x), x)
        value = basis(x)
        return Ball(value, EPS * abs(value)), x[1:] == x[:-1]
    reach = np.where(slack > 0, slack + np.spacing(abs(x)), 0.0)
    ends = (-np.inf, np.inf) if basis.continues else basis.knots[[0, -1]]
    low, high = np.clip([x - reach, x + reach], *ends)
    radius = np.tile(_evaluation_error(basis), (len(x), 1))
    if basis.degree:
        steepest = abs(_derivative(basis, 1).value).max(axis=0)
        if basis.continues:
            overhang = np.nan_to_num(abs(x - x.clip(basis.knots[0], basis.knots[-1])))
            radius += 8 * EPS * np.outer(overhang, steepest)
        radius += 2 * np.outer(np.nan_to_num(high - low), steepest)
    return Ball(basis(x), radius), (high[1:] == low[:-1]) & (low[1:] == high[:-1])


def on_interval(
    basis: CurveBasis, axis: Axis, base: float, slope: float, error: float, order: int
) -> tuple[Grid, Ball]:
    """Return a derivative of the features of the input base + slope·(x − low), in raw units."""
    start, stop, slack = _inputs(axis, base, slope, error)
    first, last = basis.knots[[0, -1]].tolist()
    low, high = np.clip([-_above(slack - start), _above(stop + slack)], first, last)
    zero = Ball(*np.zeros((2, 1, basis.size)))
    if low == high and basis.continues:  # The whole interval is on one straight piece.
        if order == 0:
            both = at_values(basis, np.array([start, stop], float), np.full(2, _above(2 * slack)))
            return Grid(np.array([axis.low, axis.high])[:: 1 if slope > 0 else -1]), both[0]
        steep = _derivative(basis, 1).take([0 if low == first else -1]).times(slope, 3 * error)
        return Grid(np.array([axis.low])), steep if order == 1 else zero
    if low == high or basis.degree == 0:
        constant = at_values(basis, np.array([low]), np.zeros(1))[0]
        return Grid(np.array([axis.low])), zero if order else constant

    inner = basis.knots[(low < basis.knots) & (basis.knots < high)]
    ends = np.concatenate([[low], inner, [high]])
    if order > basis.degree:
        points, ball = ends[:1] / 2 + ends[1:2] / 2, zero
    else:
        points, ball = _bernstein(basis, ends, order)
    if order == 0:
        ball = Ball(ball.value, ball.radius + _evaluation_error(basis))  # That of `predict`.
    places, balls = [points], [ball.times(slope**order, 3 * order * error)]
    grid = Grid(points, max(basis.degree - order, 0), len(points))

    # A preprocessor takes the domain's ends to the outer knots only up to its own rounding.
    beyond = np.array([start + 2 * slack < first, stop - 2 * slack > last])
    if basis.continues:  # A straight piece has the slope of its knot, no kink, and two extremes.
        outer = np.array([start, stop], float)[[start - slack < first, stop + slack > last]]
        if not order:
            places.append(outer)
            balls.append(at_values(basis, outer, np.full(len(outer), _above(2 * slack)))[0])
        elif order == 2 and beyond.any() and basis.degree > 1:
            places.append(outer[:1])
            balls.append(zero)
        beyond[:] = False
    if order:
        places.append(np.array([float(start) + first, last + float(stop)])[beyond] / 2)
        balls += [zero] * beyond.sum()
    if order == 2:
        slopes = Ball.stack([zero, _bernstein(basis, ends, 1)[1], zero])
        jumps = slopes.differences(np.ones(len(slopes.value) - 1))
        if basis.degree > 1:
            ends, jumps = ends[[0, -1]], jumps.take([0, -1])
        kinks = np.concatenate([beyond[:1], np.ones(len(ends) - 2, dtype=bool), beyond[1:]])
        places.append(ends[kinks])
        balls.append(jumps.take(kinks).times(abs(slope) / (axis.high - axis.low), 3 * error))
        grid = grid._replace(kinked=bool(kinks.any()))
    raw = axis.low + (np.concatenate(places) - base) / slope
    return grid._replace(points=raw.clip(axis.low, axis.high)), Ball.stack(balls)


def spans_knots(basis: CurveBasis, axis: Axis, base: float, slope: float, error: float) -> bool:
    """Say whether `on_interval` bounds the features from the first knot to the last."""
    start, stop, slack = _inputs(axis, base, slope, error)
    return start - slack <= basis.knots[0] and stop + slack >= basis.knots[-1]


def _inputs(axis: Axis, base: float, slope: float, error: float) -> list[Fraction]:
    """Return the ends of an input's interval, and how far preprocessing may have moved them."""
    change = Fraction(slope) * (Fraction(axis.high) - Fraction(axis.low))
    ends = sorted([Fraction(base), Fraction(base) + change])
    return [*ends, Fraction(error) * (abs(Fraction(base)) + abs(change))]


def _above(number: Fraction) -> float:
    """Round up."""
    nearest = float(number)
    return nearest if nearest >= number else float(np.nextafter(nearest, np.inf))


def _evaluation_error(basis: CurveBasis) -> np.ndarray:
    """De Boor's recurrence rounds each B-spline five times a degree, and a sum follows."""
    return 4 * (basis.degree + 1) * EPS * abs(basis.coefficients).max(axis=0)


def _derivative(basis: CurveBasis, order: int) -> Ball:
    """Return a derivative's B-spline coefficients."""
    ball, knots = Ball(basis.coefficients, np.zeros_like(basis.coefficients)), basis.knots
    for degree in range(basis.degree, basis.degree - order, -1):
        knots = knots[1:-1]
        ball = ball.differences((knots[degree:] - knots[:-degree]) / degree)
    return ball


def _bernstein(basis: CurveBasis, ends: np.ndarray, order: int) -> tuple[np.ndarray, Ball]:
    """Return a derivative's Bernstein coefficients between `ends`, and where each lies.

    They are values of the blossom, which de Boor's recurrence gives by averages alone.
    """
    degree, knots = basis.degree - order, basis.knots[order : len(basis.knots) - order]
    value, radius = _derivative(basis, order)
    both = np.hstack([value, radius + 4 * degree * EPS * (abs(value) + radius)])
    # The piece of each coefficient, and how many of the blossom's arguments are its right end.
    count = np.arange((len(ends) - 1) * max(degree, 1) + bool(degree))
    piece = (count // max(degree, 1)).clip(max=len(ends) - 2)
    n_right = count - piece * degree
    left, right = ends[piece], ends[piece + 1]
    index = np.searchsorted(knots, left, side="right")[:, None] + np.arange(-degree - 1, 0)
    table = both[index]
    for level in range(degree):
        x = np.where(level < n_right, right, left)[:, None, None]
        index = index[:, 1:]
        below, above = knots[index, None], knots[index + degree - level, None]
        table = ((above - x) * table[:, :-1] + (x - below) * table[:, 1:]) / (above - below)
    points = left + (right - left) * (n_right / degree if degree else 0.5)
    return points, Ball(*np.hsplit(table[:, 0], 2))
