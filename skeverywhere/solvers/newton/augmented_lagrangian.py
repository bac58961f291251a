"""The method of multipliers, with semismooth Newton steps on each subproblem."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from skeverywhere._core.losses.base import row_sum
from skeverywhere.solvers.newton.envelopes import dot
from skeverywhere.solvers.newton.line_search import Line, Step, line_search
from skeverywhere.solvers.newton.lower_bound import TRIVIAL, Proof, lower_bound, rounding_floor
from skeverywhere.solvers.newton.program import Iterate, Program
from skeverywhere.solvers.newton.schedule import Schedule, Start
from skeverywhere.solvers.newton.systems import System

INEXACTNESS = 0.1  # The descent that a subproblem may leave, against the next update's gain.
PATIENCE = 25  # Steps for which rows on a soft bound may keep a certified fit waiting.
FINEST_GAP = 1e-14  # Rounding in the sum over the rows allows no less.
MAX_UPDATES, MAX_UPDATES_AT_LIMIT = 100, 12

Observer = Callable[[dict[str, float], Tensor], bool]


class Ending(Enum):
    CERTIFIED = auto()
    STALLED = auto()
    OUT_OF_STEPS = auto()
    INTERRUPTED = auto()


class Outcome(NamedTuple):
    ending: Ending
    theta: Tensor
    multipliers: Sequence[Tensor | None]  # One for each row of each part.
    proof: Proof
    rounding: float  # The gap that rounding explains.
    n_iter: int
    resume: Start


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
    tol = max(tol, FINEST_GAP)
    schedule = Schedule(program, tol)
    judge = _Judge(schedule, system, tol)
    alarm = _DivergenceAlarm(schedule, on_divergence)
    iterate, ending, n_iter, n_inner = schedule.first(start), None, 0, 0
    del start  # It may hold vectors as long as the data.

    while ending is None:
        gradient = iterate.gradient()
        direction = system.solve(iterate, gradient)
        line = Line(direction, program.outputs(direction.theta), -dot(gradient, direction.theta))
        step = line_search(iterate, line)
        n_iter, n_inner = n_iter + 1, n_inner + 1

        if observer is not None and observer(_record(line, step), step.iterate.theta):
            ending = Ending.INTERRUPTED
        elif n_iter == max_iter:
            ending = Ending.OUT_OF_STEPS
        elif schedule.n_updates >= MAX_UPDATES or schedule.n_at_limit >= MAX_UPDATES_AT_LIMIT:
            ending = Ending.STALLED
        if judge.certifies(iterate, line, step, last=ending is not None):
            ending = Ending.CERTIFIED

        iterate, enough = step.iterate, INEXACTNESS * step.iterate.progress.movement
        if ending is None and step.remaining <= max(enough, 1e-3 * judge.goal):
            alarm.watch(iterate)
            iterate, n_inner = schedule.next(iterate, n_inner), 0
        elif ending is None and n_inner % schedule.crawl == 0 and step.length < 0.5:
            iterate = schedule.soften(iterate)
        del line, step

    if ending is not Ending.CERTIFIED and n_iter > 30:
        alarm.sound()
    proof = judge.proof
    proved = proof.multipliers if ending is Ending.CERTIFIED else None
    multipliers = proved if proved is not None else _effective_multipliers(iterate)
    resume = schedule.resume(iterate)
    rounding = judge.floor + FINEST_GAP * iterate.progress.primal
    return Outcome(ending, iterate.theta, multipliers, proof, rounding, n_iter, resume)


class _Judge:
    """Decides when to attempt a lower bound, and whether it certifies the iterate."""

    def __init__(self, schedule: Schedule, system: System, tol: float) -> None:
        self._schedule, self._system, self._tol = schedule, system, tol
        self.proof, self.floor, self.goal = TRIVIAL, 0.0, 0.0
        self._n_waited = self._n_attempts = 0

    def certifies(self, before: Iterate, line: Line, step: Step, *, last: bool) -> bool:
        schedule, iterate = self._schedule, step.iterate
        primal, complementarity, _ = iterate.progress
        self.floor = 0.0
        struggling = self._n_attempts or schedule.n_at_limit or self._tol < 1e-12
        if struggling or primal < 1e-6 * before.program.space.unit:
            self.floor = rounding_floor(iterate, schedule.noise(iterate.theta))
        self.goal = self._tol * primal + self.floor

        ready = min(complementarity + step.remaining, primal) <= self.goal
        if ready and schedule.overshoot(iterate):
            # Rows on a soft bound should end inside it too, but the certificate does not need it.
            feasible = not schedule.overshoot(iterate, hard_only=True)
            self._n_waited += feasible
            ready = feasible and self._n_waited > PATIENCE
        if not (ready or last):
            return False

        self._n_attempts += 1
        iterate.release()
        attempt = lower_bound(before, line)
        before.release()
        if attempt.bound >= self.proof.bound - self.goal / 10:
            self.proof = attempt
        if ready and primal - self.proof.bound <= 0.9 * self.goal:
            return True
        if attempt is TRIVIAL or self._n_attempts > 2:
            self._system.sharpen()
        if self._n_attempts > 2:
            iterate.refresh()
        return False


class _DivergenceAlarm:
    """Notices that the excess over the hard constraints has stopped shrinking."""

    def __init__(self, schedule: Schedule, action: Callable[[], None] | None) -> None:
        self._schedule, self._action = schedule, action
        self._overshoots: list[float] = []

    def watch(self, iterate: Iterate) -> None:
        if self._action is not None:
            seen = self._overshoots
            seen.append(self._schedule.overshoot(iterate, hard_only=True))
            if len(seen) > 4 and seen[-1] > max(0.7 * seen[-3], 1e-9):
                self.sound()

    def sound(self) -> None:
        action, self._action = self._action, None
        if action is not None:
            action()


def _record(line: Line, step: Step) -> dict[str, float]:
    primal, complementarity, _ = step.iterate.progress
    return {
        "objective": primal,
        "gap": complementarity
        + min(step.remaining, line.decrement),  # An estimate; the certificate's is proved.
        "step_size": step.length,
        "n_active": line.direction.n_active,
    }


def _effective_multipliers(iterate: Iterate) -> list[Tensor | None]:
    return [
        None if p.multipliers is None else row_sum(p.multipliers).clamp(max=p.envelope.gamma)
        for p in iterate.points
    ]
