"""When to attempt a lower bound, and whether it certifies an iterate."""

from typing import NamedTuple

from skeverywhere._solvers.newton.line_search import Line, Step
from skeverywhere._solvers.newton.lower_bound import TRIVIAL, Proof, lower_bound, rounding_floor
from skeverywhere._solvers.newton.program import Iterate
from skeverywhere._solvers.newton.schedule import Schedule


class Termination(NamedTuple):
    """What the checks so far have found."""

    proof: Proof = TRIVIAL  # The best one.
    floor: float = 0.0  # The gap that rounding explains.
    goal: float = 0.0  # The gap to reach.
    n_waited: int = 0
    n_attempts: int = 0
    certified: bool = False
    missed: Proof | None = None  # The attempt at the last step, if it fell short.

    def after(
        self, before: Iterate, line: Line, step: Step, schedule: Schedule, *, last: bool
    ) -> "Termination":
        """Return the findings after a step. At the `last` one, any bound is worth having."""
        program, iterate, tol = before.program, step.iterate, schedule.tol
        primal, complementarity, _ = iterate.progress
        struggling = self.n_attempts or schedule.n_at_limit or tol < 1e-12
        floor, n_waited = 0.0, self.n_waited
        if struggling or primal < 1e-6 * program.scales.unit:
            floor = rounding_floor(iterate, iterate.noise)
        goal = tol * primal + floor

        ready = min(complementarity + step.remaining, primal) <= goal
        if ready and schedule.overshoot(iterate):
            # Rows on a soft bound should end inside it too, but the certificate does not need it.
            feasible = not schedule.overshoot(iterate, hard_only=True)
            n_waited += feasible
            ready = feasible and n_waited > program.settings.patience
        # After an attempt that gave no bound, the step was an exact one, too costly to waste.
        is_due, was_exact = ready or last, self.missed is TRIVIAL
        if not (program.stated and (is_due or was_exact)):  # A mere start needs no proof.
            return Termination(self.proof, floor, goal, n_waited, self.n_attempts, ready)

        iterate.release()
        attempt = lower_bound(before, line)
        before.release()
        proof = attempt if attempt.bound >= self.proof.bound - goal / 10 else self.proof
        certified = ready and primal - proof.bound <= 0.9 * goal
        missed = attempt if is_due and not certified else None
        n_attempts = self.n_attempts + is_due
        return Termination(proof, floor, goal, n_waited, n_attempts, certified, missed)
