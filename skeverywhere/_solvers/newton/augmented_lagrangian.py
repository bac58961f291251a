"""The method of multipliers, with semismooth Newton steps on each subproblem."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from skeverywhere._core.losses.base import row_sum
from skeverywhere._solvers.newton.envelopes import DualState
from skeverywhere._solvers.newton.line_search import Line, Step, line_search
from skeverywhere._solvers.newton.lower_bound import TRIVIAL, Proof, lower_bound
from skeverywhere._solvers.newton.program import Iterate, Program
from skeverywhere._solvers.newton.schedule import Schedule, Start
from skeverywhere._solvers.newton.systems import DirectSystem, System
from skeverywhere._solvers.newton.termination import Termination

Observer = Callable[[dict[str, float], Tensor], bool]


class Ending(Enum):
    CERTIFIED = auto()
    STALLED = auto()
    OUT_OF_STEPS = auto()
    INTERRUPTED = auto()


class Outcome(NamedTuple):
    ending: Ending
    multipliers: Sequence[Tensor | None]  # One for each row of each part.
    proof: Proof
    primal: float  # The objective, without the hard constraints.
    rounding: float  # The gap that rounding explains.
    n_iter: int
    resume: Start

    @property
    def theta(self) -> Tensor:
        return self.resume.theta


def minimize(
    program: Program,
    system: System,
    start: Start,
    tol: float,
    max_iter: int,
    observer: Observer | None = None,
    on_divergence: Callable[[], object] | None = None,
) -> Outcome:
    """Take Newton steps, and update the multipliers whenever a subproblem is nearly solved.

    `on_divergence` is called at most once, when hard constraints look as if they cannot be met.
    """
    settings = program.settings
    if start.is_inside and (outcome := _certified_as_it_is(program, start, tol, observer)):
        return outcome
    schedule, state = Schedule(program, max(tol, settings.finest_gap)), Termination()
    iterate, ending, n_iter, n_inner = schedule.first(start), None, 0, 0
    overshoots: list[float] = []
    if start.is_step and observer is not None:
        n_iter += 1
        observer(_record(Step(iterate, 1.0, 0.0), _n_active(iterate)), iterate.theta)
    del start  # It may hold vectors as long as the data.

    while ending is None:
        gradient = iterate.gradient()
        direction = system.solve(iterate, gradient)
        direction = direction._replace(theta=program.group.broadcast(direction.theta))
        line = Line(direction, program.changes(direction.theta))
        step = line_search(iterate, line, gradient)
        n_iter, n_inner = n_iter + 1, n_inner + 1

        if observer and observer(_record(step, direction.n_active), step.iterate.theta):
            ending = Ending.INTERRUPTED
        elif n_iter == max_iter:
            ending = Ending.OUT_OF_STEPS
        elif schedule.is_exhausted:
            ending = Ending.STALLED
        state = state.after(iterate, line, step, schedule, last=ending is not None)
        iterate = step.iterate
        if state.certified:
            ending = Ending.CERTIFIED
        elif state.missed is not None:  # Shortcuts and drift may be what spoils the bound.
            if state.missed is TRIVIAL or state.n_attempts > 2:
                system.solve_exactly_next()
            if state.n_attempts > 2:
                iterate.refresh()

        enough = max(settings.inexactness * iterate.progress.movement, 1e-3 * state.goal)
        # A bound needs the subproblem's exact active set, which an update would disturb again.
        is_settling = state.missed is TRIVIAL and step.length > 0
        is_settling &= state.n_attempts <= settings.settling_steps
        if ending is None and step.remaining <= enough and not is_settling:
            if on_divergence is not None:
                overshoots.append(schedule.overshoot(iterate, hard_only=True))
                if _has_stopped_shrinking(overshoots, settings.slow_shrinking):
                    on_divergence()
                    on_divergence = None
            iterate, n_inner = schedule.next(iterate, n_inner), 0
        elif ending is None and n_inner % schedule.inner_step_limit == 0 and step.length < 0.5:
            iterate = schedule.decrease_rho(iterate)
        if n_inner >= settings.most_stale_steps and isinstance(system, DirectSystem):
            system.solve_exactly_next()
        del line, step

    if on_divergence is not None and not state.certified and n_iter > settings.suspect_steps:
        on_divergence()
    proved = state.proof.multipliers if state.certified else None
    multipliers = proved if proved is not None else _effective_multipliers(iterate)
    primal, resume = iterate.progress.primal, schedule.resume(iterate)
    rounding = state.floor + settings.finest_gap * primal
    return Outcome(ending, multipliers, state.proof, primal, rounding, n_iter, resume)


def _certified_as_it_is(
    program: Program, start: Start, tol: float, observer: Observer | None
) -> Outcome | None:
    """Try the lower bound at the start's own multipliers, with no Newton step."""
    duals = [None if mu is None else DualState(mu, 0.0, mu) for mu in start.multipliers]
    iterate = program.at(start.theta, duals, start.outputs)
    proof, primal = lower_bound(iterate), iterate.progress.primal
    if proof.multipliers is None or not primal - proof.bound <= 0.9 * tol * primal:
        return None
    lengths, n_active = [1.0] * start.is_step + [0.0], _n_active(iterate)  # The way, and the check.
    for length in lengths:
        if observer:
            observer(_record(Step(iterate, length, 0.0), n_active), start.theta)
    rounding, n_iter = program.settings.finest_gap * primal, len(lengths)
    return Outcome(Ending.CERTIFIED, proof.multipliers, proof, primal, rounding, n_iter, start)


def _n_active(iterate: Iterate) -> int:
    pairs = ((point.multipliers, point.envelope.gamma) for point in iterate.points)
    return sum(int(((mu > 0) & (mu < cap)).count_nonzero()) for mu, cap in pairs if mu is not None)


def _has_stopped_shrinking(overshoots: list[float], share: float) -> bool:
    return len(overshoots) > 4 and overshoots[-1] > max(share * overshoots[-3], 1e-9)


def _record(step: Step, n_active: int) -> dict[str, float]:
    primal, complementarity, _ = step.iterate.progress
    return {
        "objective": primal,
        # An estimate; the certificate's gap is proved.
        "gap": complementarity + min(step.remaining, step.decrement),
        "step_size": step.length,
        "n_active": n_active,
    }


def _effective_multipliers(iterate: Iterate) -> list[Tensor | None]:
    return [
        None if p.multipliers is None else row_sum(p.multipliers).clamp(max=p.envelope.gamma)
        for p in iterate.points
    ]
