"""The search along a Newton direction, by root-finding on the derivative.

Outputs are linear in the step, so a trial never touches the rows. Values are not compared, since
near the solution their differences are lost in rounding long before the derivative's are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._solvers.newton.envelopes import inner, read
from skeverywhere._solvers.newton.program import Iterate
from skeverywhere._solvers.newton.systems import Direction


class Line(NamedTuple):
    """A direction in θ, with the change of each design's outputs along it."""

    direction: Direction
    outputs: list[Tensor]

    @property
    def theta(self) -> Tensor:
        return self.direction.theta


class Step(NamedTuple):
    iterate: Iterate
    length: float
    remaining: float  # An estimate of how far the subproblem still is from its minimum.
    decrement: float = 0.0  # Minus the derivative at the start.


def line_search(start: Iterate, line: Line, gradient: Tensor) -> Step:
    """Return a point near the minimum of the convex objective along the line."""
    program, settings = start.program, start.program.settings
    duals = [dual and dual._replace(held=None) for dual in start.duals]
    changes = [line.outputs[part.source] for part in program.parts]

    def move(length: float) -> Iterate:
        moved = [z.add(dz, alpha=length) for z, dz in zip(start.outputs, line.outputs, strict=True)]
        return program.at(start.theta.add(line.theta, alpha=length), duals, moved)

    def slopes(trial: Iterate) -> list[Tensor]:
        return [inner(point.slopes(), dz) for point, dz in zip(trial.points, changes, strict=True)]

    def curvatures(trial: Iterate) -> list[Tensor]:
        return [p.second_derivative(dz) for p, dz in zip(trial.points, changes, strict=True)]

    start.release()
    # A direction from a model with held rows may not descend on the objective.
    is_held = any(dual is not None and dual.held is not None for dual in start.duals)
    vectors = gradient, start.penalty[1], program.penalty.times(line.theta), line.theta
    stacked = torch.cat([*vectors, start.theta]).view(5, -1)
    products = (stacked @ stacked[3:].T).ravel()
    unheld = [torch.stack(slopes(start.under(duals)))] if is_held else []
    values = (torch.cat([products, *unheld]) if unheld else products).tolist()
    first_slope, penalty_slope, penalty_curvature, square = program.group.broadcast(values[:8:2])
    size = math.sqrt(program.group.broadcast(values[9]))
    if not (decrement := -first_slope) > 0:
        return Step(move(0.0), 0.0, 0.0)
    if is_held and not (decrement := -program.group.total(sum(values[10:])) - penalty_slope) > 0:
        return Step(move(0.0), 0.0, math.inf, -first_slope)

    # Past a hinge's kink any length would pass, and huge weights lose their digits.
    reach = settings.longest_first_step * (size + program.scales.spread)
    length = min(reach / (math.sqrt(square) or reach), 1.0)
    low, high, high_slope = 0.0, math.inf, math.inf
    for n_trials in range(settings.max_trials):
        # Most first trials are accepted, and need no second derivative.
        trial, n_parts = move(length), len(changes)
        values = read(slopes(trial) + (curvatures(trial) if n_trials else []))
        slope = program.group.total(sum(values[:n_parts])) + penalty_slope
        slope = (slope + length * penalty_curvature) / decrement  # As a fraction of the first.
        is_full = n_trials == 0 and length == 1
        # After a full step, the slope that is left tells how good the quadratic model was.
        remaining = decrement * (abs(slope) if is_full else 0.5)
        if -settings.accepted_slope <= slope <= (settings.accepted_overshoot if is_full else 0.0):
            return Step(trial, length, remaining, decrement)
        rows = program.group.total(sum(values[n_parts:] or read(curvatures(trial))))
        second_derivative = (rows + penalty_curvature) / decrement
        # Past the minimum, a small slope is enough only if it is small for the curvature too.
        if 0 < slope <= settings.accepted_slope * min(1.0, length * second_derivative):
            return Step(trial, length, remaining, decrement)
        del trial
        if slope < 0:
            low = length
        else:
            high, high_slope = length, slope
        if high - low <= 1e-9 * low:
            break
        newton = length - slope / second_derivative if second_derivative > 0 else math.nan
        length = _next_length(newton, low, high, high_slope, n_trials)
    return Step(move(low), low, decrement / 2 if low else 0.0, decrement)


def _next_length(newton: float, low: float, high: float, high_slope: float, n_trials: int) -> float:
    if math.isinf(high):
        return newton if low < newton < 100 * low else 100 * low
    if low < newton < high and (n_trials < 6 or n_trials % 2):
        return newton
    if low == 0:
        secant = high / (1 + high_slope) if math.isfinite(high_slope) else 0.0
        return min(max(secant, 1e-3 * high), high / 10 if n_trials else high / 2)
    return math.sqrt(low * high)
