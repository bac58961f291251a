"""A linear or spline model's features, or a derivative of them, as tables over the raw axes."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.additive_curves import Ball, Grid, at_values, on_interval
from skeverywhere._forms.claim import CONSTANT, Claim, Readout, Unsupported
from skeverywhere._forms.spline_basis import CurveBasis
from skeverywhere._forms.spline_features import SplineFeatures, row_products
from skeverywhere._table.domain import Domain


class Block(NamedTuple):
    """Features that are products, with a factor from each of a few axes."""

    columns: np.ndarray  # Their positions, with a dimension for each factor.
    factors: dict[int, Ball]  # By axis, rising.

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.factors if axis != CONSTANT)


class Tables(NamedTuple):
    """At any point, the features are an average of their values at choices of control points.

    The weights are a product over the axes. Features that are in no block are zero.
    """

    grids: dict[int, Grid]
    blocks: list[Block]


def _offsets(readout: Readout, domain: Domain, j: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an axis's levels or ends, with NaN if it counts, and what each adds to its inputs."""
    if j == CONSTANT:  # It has one control value.
        return np.zeros(1), np.zeros((1, len(readout.inputs(j))))
    axis = domain.axes[j]
    if axis.levels is None:
        points = np.array([axis.low, axis.high])
        offsets = np.outer(points - axis.low, readout.slopes[readout.inputs(j)])
    else:
        points, offsets = np.array(axis.levels), readout.tables[j]
    if axis.missing and not order:
        missing = readout.missing[j]
        return np.append(points, [np.nan] * len(missing)), np.vstack([offsets, missing])
    return points, offsets


def _sizes(points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return what a readout's error is a share of: each input's range, and the offset itself."""
    return np.ptp(offsets[~np.isnan(points)], axis=0) + abs(offsets)


def _divided(levels: np.ndarray, ball: Ball, order: int, same: np.ndarray) -> Ball:
    """Return divided differences, scaled as derivatives. `same` marks rows equal to the next."""
    ball = ball.differences(np.diff(levels)).times(1.0 - same[:, None])
    return ball if order == 1 else ball.differences((levels[2:] - levels[:-2]) / 2)


def _level_grid(levels: np.ndarray, order: int) -> Grid:
    """A first difference lies at its lower level, and a second at its middle one."""
    return Grid(levels[order - 1 : -1] if order else levels)


def linear_tables(readout: Readout, domain: Domain, claim: Claim) -> Tables:
    order, tables = claim.order, Tables({}, [])
    error = readout.error + 2 * EPS
    for j in np.unique(readout.sources).tolist() if claim.axis is None else [claim.axis]:
        inputs = readout.inputs(j)
        points, offsets = _offsets(readout, domain, j, order)
        base = readout.base[inputs]
        grid, sizes = _level_grid(points, order), _sizes(points, offsets)
        if order == 0:
            ball = Ball(base + offsets, error * (abs(base) + sizes))
        elif domain.axes[j].levels is None:
            slope = readout.slopes[None, inputs] * (order == 1)
            grid, ball = Grid(points.mean(keepdims=True)), Ball(slope, error * abs(slope))
        else:
            same = (offsets[1:] == offsets[:-1]).all(axis=1) & (readout.error == 0)
            ball = _divided(points, Ball(offsets, error * sizes * (offsets != 0)), order, same)
            if order == 2:  # A table can hold a straight line only up to rounding.
                ball = ball.times(1.0 * (abs(ball.value) > ball.radius).any(axis=0))
        tables.grids[j] = grid
        tables.blocks.append(Block(inputs, {j: ball}))
    return tables


class _Margin(NamedTuple):
    """The features of the inputs that depend on one axis."""

    grid: Grid
    balls: dict[int, Ball]  # By input. On levels, differences are yet to be taken.
    same: dict[int, np.ndarray]  # Where an input's features equal those at the next point.


def spline_tables(
    features: SplineFeatures, readout: Readout, domain: Domain, claim: Claim
) -> Tables:
    sources, tables = readout.sources, Tables({}, [])

    @cache
    def margin(j: int) -> _Margin:
        order = claim.order if j == claim.axis else 0
        found = _margin(features, readout, domain, j, order)
        tables.grids[j] = found.grid
        return found

    for (inputs, shape, scale), span in zip(features.effects, features.spans, strict=True):
        axes = sources[list(inputs)]
        if claim.axis is not None and claim.axis not in axes:
            continue
        factors: dict[int, Ball] = {}
        for j in np.unique(axes).tolist():
            _, balls, same = margin(j)
            sizes = {i: size for i, size in zip(inputs, shape, strict=True) if sources[i] == j}
            factor = _product([Ball(*(a[:, :n] for a in balls[i])) for i, n in sizes.items()])
            if j == claim.axis and (levels := domain.axes[j].levels) is not None:
                flat = np.logical_and.reduce([same[i] for i in sizes])
                factor = _divided(np.array(levels), factor, claim.order, flat)
            elif j == claim.axis and not readout.slopes[list(sizes)].any():
                factor = factor.times(0.0)  # Such as the indicator of a missing value.
            factors[j] = factor if factors else factor.times(scale)
        columns = np.arange(span.start, span.stop).reshape(shape)
        columns = columns.transpose(np.argsort(axes, kind="stable"))
        widths = [factor.value.shape[1] for factor in factors.values()]
        tables.blocks.append(Block(columns.reshape(widths), factors))
    if claim.axis is not None:
        margin(claim.axis)
    return tables


def _margin(
    features: SplineFeatures, readout: Readout, domain: Domain, j: int, order: int
) -> _Margin:
    points, offsets = _offsets(readout, domain, j, order)
    inputs, balls, same = readout.inputs(j).tolist(), {}, {}
    for i, offset, size in zip(inputs, offsets.T, _sizes(points, offsets).T, strict=True):
        base, x = readout.base[i], readout.base[i] + offset
        lost = [math.fsum([base, b, -a]) for a, b in zip(x, offset, strict=True)]
        slack = readout.error * (abs(base) + size) + np.abs(lost)
        balls[i], same[i] = at_values(features.bases[i], x, slack)
        same[i] |= (offset[1:] == 0) & (offset[:-1] == 0)
    if j == CONSTANT or (axis := domain.axes[j]).levels is not None:
        return _Margin(_level_grid(points, order), balls, same)

    moving = [i for i in inputs if readout.slopes[i]]
    grid, curves = Grid(points[:1]), {}
    for i in moving:
        if len(moving) > 1 or not isinstance(basis := features.bases[i], CurveBasis):
            raise Unsupported(
                f"The column {axis.key!r} reaches the Spline more than once, or as a label. A "
                "proof needs it to arrive as one number."
            )
        line = float(readout.base[i]), float(readout.slopes[i])
        grid, curves[i] = on_interval(basis, axis, *line, readout.error, order)
    # The other inputs keep their value at the low end. A missing value follows both ends.
    missing = list(range(2, len(points)))
    for i, ball in balls.items():
        present = curves[i] if i in curves else ball.take([0] * len(grid.points))
        balls[i] = Ball.stack([present, ball.take(missing)])
    return _Margin(grid._replace(points=np.append(grid.points, points[2:])), balls, same)


def _product(balls: list[Ball]) -> Ball:
    if len(balls) == 1:
        return balls[0]
    value = row_products([ball.value for ball in balls])
    largest = row_products([abs(ball.value) + ball.radius for ball in balls])
    return Ball(value, (1 + 2 * len(balls) * EPS) * largest - abs(value))
