"""The method of multipliers, with semismooth Newton steps on each subproblem."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from skeverywhere._core.losses.base import row_sum
from skeverywhere.solvers.newton.envelopes import dot
from skeverywhere.solvers.newton.line_search import Line, Step, line_search
from skeverywhere.solvers.newton.lower_bound import TRIVIAL, Proof, lower_bound, rounding_floor
from skeverywhere.solvers.newton.program import Iterate, Program
from skeverywhere.solvers.newton.schedule import Schedule
from skeverywhere.solvers.newton.systems import System

import os

MAX_UPDATES = 45
PATIENCE = 8  # Updates for which rows on a soft bound may keep a certified fit waiting.
KAPPA=float(os.environ.get("KAPPA",0.3));CRAWL=int(os.environ.get("CRAWL",12))


class Start(NamedTuple):
    theta: Tensor
    multipliers: list[Tensor | None]  # For each part.
    sharpness: float = 1.0


class Ending(Enum):
    CERTIFIED = auto()
    STALLED = auto()
    OUT_OF_STEPS = auto()
    INTERRUPTED = auto()


class Outcome(NamedTuple):
    ending: Ending
    theta: Tensor
    multipliers: list[Tensor | None]  # One for each row of each part.
    proof: Proof
    rounding: float
    n_iter: int
    resume: Start


Observer = Callable[[dict[str, float], Tensor], bool]


def minimize(
    program: Program,
    system: System,
    start: Start,
    tol: float,
    max_iter: int,
    observer: Observer | None = None,
    on_divergence: Callable[[], None] | None = None,
) -> Outcome:
    """Take Newton steps, and update the multipliers whenever the steps have caught up with them.

    `on_divergence` is called at most once, when hard constraints look as if they cannot be met.
    """
    schedule = Schedule(program, tol)
    iterate = schedule.first(start.theta, start.multipliers, start.sharpness)
    proof, ending, floor = TRIVIAL, Ending.OUT_OF_STEPS, 0.0
    overshoots: list[float] = []
    n_certified = n_inner = 0

    for n_iter in range(1, max_iter + 1):
        gradient = iterate.gradient()
        direction = system.solve(iterate, gradient)
        line = Line(
            direction.theta, program.outputs(direction.theta), -dot(gradient, direction.theta)
        )
        step = line_search(iterate, line)
        primal, complementarity, movement = step.iterate.progress
        remaining = _remaining_descent(line, step)
        n_inner += 1

        record = {
            "objective": primal,
            "gap": complementarity + remaining,
            "step_size": step.length,
            "n_active": direction.n_active,
        }
        interrupted = observer is not None and observer(record, step.iterate.theta)
        floor = 0.0
        if schedule.n_at_limit > 2 or primal < 1e-6 * program.space.unit:
            floor = rounding_floor(step.iterate, schedule.noise(step.iterate.theta))
        goal = tol * primal + floor

        last = interrupted or n_iter == max_iter or schedule.n_at_limit >= 12 or schedule.n_updates >= 100
        close = min(complementarity + remaining, primal) <= goal
        settled = close and not schedule.overshoot(step.iterate)
        n_certified += (
            close and not settled and not schedule.overshoot(step.iterate, hard_only=True)
        )
        if settled or last or n_certified > PATIENCE:
            attempt = lower_bound(iterate, direction, line)
            proof = attempt if attempt.bound >= proof.bound - goal / 10 else proof
            if primal - proof.bound <= 0.9 * goal and (settled or n_certified > PATIENCE):
                ending = Ending.CERTIFIED
            elif last and n_iter < max_iter:
                ending = Ending.INTERRUPTED if interrupted else Ending.STALLED
            system.sharpen()
        iterate = step.iterate
        if last or ending is Ending.CERTIFIED:
            break

        if remaining <= max(KAPPA * movement, 1e-3 * goal) or step.length == 0:
            if on_divergence is not None:
                overshoots.append(schedule.overshoot(iterate, hard_only=True))
                if len(overshoots) > 4 and overshoots[-1] > max(0.7 * overshoots[-3], 1e-9):
                    on_divergence()
                    on_divergence = None
            iterate = schedule.next(iterate, n_inner)
            n_inner = 0
        elif n_inner % CRAWL == 0 and step.length < 0.5:
            iterate = schedule.soften(iterate)

    if on_divergence is not None and ending is not Ending.CERTIFIED and n_iter > 30:
        on_divergence()
    effective = [point.multipliers for point in iterate.points]
    return Outcome(
        ending,
        iterate.theta,
        _reported(proof, iterate, ending),
        proof,
        floor,
        n_iter,
        Start(iterate.theta, effective),
    )


def _remaining_descent(line: Line, step: Step) -> float:
    """Estimate how far the subproblem still is from its minimum."""
    if step.length == 1:  # The slope that is left tells how good the quadratic model was.
        return max(line.decrement, 0.0) * abs(step.slope)
    return max(line.decrement, 0.0) / 2


def _reported(proof: Proof, iterate: Iterate, ending: Ending) -> list[Tensor | None]:
    """Return the multipliers behind the bound, or else the iterate's own."""
    if proof.multipliers is not None and ending is Ending.CERTIFIED:
        return list(proof.multipliers)
    return [
        None if p.multipliers is None else row_sum(p.multipliers).clamp(max=p.envelope.gamma)
        for p in iterate.points
    ]
