"""The search along a Newton direction, by root-finding on the derivative.

Outputs are linear in the step, so a trial never touches the rows. Values are not compared, since
near the solution their differences are lost in rounding long before the derivative's are.
"""

import math
from typing import NamedTuple

from torch import Tensor

from skeverywhere.solvers.newton.envelopes import dot
from skeverywhere.solvers.newton.program import Iterate
from skeverywhere.solvers.newton.systems import Direction

ACCEPTED_SLOPE = 0.25
MAX_TRIALS = 40


class Line(NamedTuple):
    """A direction in θ, with the change of each design's outputs along it."""

    direction: Direction
    outputs: list[Tensor]
    decrement: float  # Minus the derivative at the start.

    @property
    def theta(self) -> Tensor:
        return self.direction.theta


class Step(NamedTuple):
    iterate: Iterate
    length: float
    remaining: float  # An estimate of how far the subproblem still is from its minimum.


def line_search(start: Iterate, line: Line) -> Step:
    """Return a point near the minimum of the convex objective along the line."""
    program, decrement = start.program, line.decrement
    pulls = [pull and pull._replace(held=None) for pull in start.pulls]
    changes = [line.outputs[part.source] for part in program.parts]
    penalty_slope = dot(start.penalty[1], line.theta)
    penalty_bend = dot(program.penalty.times(line.theta), line.theta)

    def move(length: float) -> Iterate:
        moved = [z.add(dz, alpha=length) for z, dz in zip(start.outputs, line.outputs, strict=True)]
        return program.at(start.theta.add(line.theta, alpha=length), pulls, moved)

    def slope_at(trial: Iterate, length: float) -> float:
        rows = sum(dot(point.slopes(), dz) for point, dz in zip(trial.points, changes, strict=True))
        return (program.group.total(rows) + penalty_slope + length * penalty_bend) / decrement

    def bend_at(trial: Iterate) -> float:
        rows = sum(point.bend(dz) for point, dz in zip(trial.points, changes, strict=True))
        return (program.group.total(rows) + penalty_bend) / decrement

    if not decrement > 0:
        return Step(move(0.0), 0.0, 0.0)
    start.release()
    if any(pull is not None and pull.held is not None for pull in start.pulls):
        # The direction came from a model with held rows, and may not descend on the objective.
        decrement *= -slope_at(program.at(start.theta, pulls, start.outputs), 0.0)
        if not decrement > 0:
            return Step(move(0.0), 0.0, math.inf)

    length, low, high, high_slope = 1.0, 0.0, math.inf, math.inf
    for n_trials in range(MAX_TRIALS):
        trial = move(length)
        slope = slope_at(trial, length)  # As a fraction of the first.
        # After a full step, the slope that is left tells how good the quadratic model was.
        remaining = decrement * (abs(slope) if n_trials == 0 else 0.5)
        if -ACCEPTED_SLOPE <= slope <= (1e-2 if n_trials == 0 else 0.0):
            return Step(trial, length, remaining)
        bend = bend_at(trial)
        # Past the minimum, a small slope is enough only if it is small for the curvature too.
        if 0 < slope <= ACCEPTED_SLOPE * min(1.0, length * bend):
            return Step(trial, length, remaining)
        del trial
        if slope < 0:
            low = length
        else:
            high, high_slope = length, slope
        if high - low <= 1e-9 * low:
            break
        newton = length - slope / bend if bend > 0 else math.nan
        length = _next_length(newton, low, high, high_slope, n_trials)
    return Step(move(low), low, decrement / 2 if low else 0.0)


def _next_length(newton: float, low: float, high: float, high_slope: float, n_trials: int) -> float:
    if math.isinf(high):
        return newton if low < newton < 100 * low else 100 * low
    if low < newton < high and (n_trials < 6 or n_trials % 2):
        return newton
    if low == 0:
        secant = high / (1 + high_slope) if math.isfinite(high_slope) else 0.0
        return min(max(secant, 1e-3 * high), high / 10 if n_trials else high / 2)
    return math.sqrt(low * high)
