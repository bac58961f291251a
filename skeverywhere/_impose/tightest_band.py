"""A band around a function, with what an exact solver can prove of the tightest one."""

import math
from dataclasses import replace

from skeverywhere._core.problem import BOUND, Conflict, Feasibility
from skeverywhere._fitting.reporting import NOT_EXACT
from skeverywhere._fitting.row_fitter import RowFitter
from skeverywhere._fitting.smallest import just_above, rounding, trials
from skeverywhere._impose.band import BAND, OUT_OF_EVALUATIONS, Band
from skeverywhere._impose.imposition import Imposition, Relax, imposition_of
from skeverywhere._impose.oracle import Oracle
from skeverywhere._verify.probes.residual import Residual
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.requirements import Approximates

# Above the least tolerance. In many columns so little takes very many rounds, so it then grows.
SMALLEST_ROOM, ROOM_GROWTH, GREATEST_ROOM = 0.007, 1.5, 0.2
CLOSE_ROUNDS = 64  # Before it grows, divided among the columns.
# The share of that room that a solve may use. With next to none, a curve's error equioscillates.
CURVE_ROOM, SURFACE_ROOM = 5e-4, 0.43
FAR_FROM_SMALLEST = "The search had to allow that much room. A number in between may be met too."


@imposition_of.register
def _(probe: Residual, name: str, oracle: Oracle, fitter: RowFitter) -> Imposition:
    requirement = fitter.spec.requirements[name]
    assert isinstance(requirement, Approximates)
    if fitter.is_exact() and probe.link.is_identity:
        return TightestBand(name, probe, oracle, requirement)
    if math.isnan(probe.limit):
        raise ValueError(
            "For a classifier, loss='poisson' and loss='gamma', Approximates needs a number, not "
            "'smallest'."
            if fitter.is_exact()
            else NOT_EXACT
        )
    return Band(name, probe, oracle, requirement)


class TightestBand(Band):
    """A band that can find its smallest tolerance, and says how far one is out of reach."""

    def __init__(
        self, name: str, probe: Residual, oracle: Oracle, requirement: Approximates
    ) -> None:
        self._asks_smallest = math.isnan(probe.limit)
        self._least, self._n_rounds = 0.0, 0
        super().__init__(name, probe, oracle, requirement)

    def prepare(self, relax: Relax) -> None:
        self._n_rounds += 1
        if self._asks_smallest:
            n_late = min(max(self._n_rounds - CLOSE_ROUNDS // max(self.n_axes, 2), 0), 50)
            self.aim_at_smallest(
                relax(self), min(SMALLEST_ROOM * ROOM_GROWTH**n_late, GREATEST_ROOM)
            )

    def explain(self, relax: Relax) -> InfeasibleToleranceError | None:
        conflict = self.examine(fitter := relax(self), self.probe.limit).conflict
        return (
            self.out_of_reach(fitter, conflict) if conflict and conflict.factor < math.inf else None
        )

    @property
    def warning(self) -> str:  # type: ignore[override]
        near = just_above(self._least, self.sized_task, self.scales, 0.01)
        if not self._asks_smallest or self.probe.limit <= near:
            return super().warning
        advice = OUT_OF_EVALUATIONS if self.is_out_of_evaluations else FAR_FROM_SMALLEST
        return (
            f"The tolerance reached for {self.name!r} is {self.probe.limit:.6g}, and the smallest "
            f"possible may be as low as {self._least:.6g}. {advice} {super().warning}"
        ).strip()

    def aim_at_smallest(self, fitter: RowFitter, room: float) -> None:
        """Set the limit just above the least on the points so far, whether or not it is proved."""
        task, least = self.sized_task, self._least
        for trial in [0.99 * least] if least else trials(task, self.scales):
            conflict, nearest = self.examine(fitter, trial)
            if conflict and math.isinf(conflict.factor):
                raise fitter.worded(conflict, math.inf)
            if conflict:
                self._least = least = max(least, conflict.factor)
                break
        if (reached := self.worst_imposed(nearest)) > just_above(least, task, self.scales, 1e-3):
            least = reached
        share = CURVE_ROOM if self.n_axes == 1 and room == SMALLEST_ROOM else SURFACE_ROOM
        limit = just_above(least, task, self.scales, room)
        aim = (1 + share * room) * least if least else limit / 2
        slack = min(rounding(task) / 100, (limit - aim) * self.scales.min() / 2)
        self.set_limit(limit, 1 - aim / limit, slack)

    def examine(self, fitter: RowFitter, limit: float) -> Feasibility:
        """Try to prove that no model comes within a limit. The factor is the least one might."""
        problem, band = fitter.problem(math.inf, 0.0), self.band(limit)
        solver, settings = fitter.configure(problem)
        # The band takes the place of the training rows and their bound.
        problem = replace(problem, train=band.inputs[0][1], y=band.target.numpy())
        problem = replace(problem, terms={**problem.terms, BOUND: band}, weight=band.weight)
        with fitter.threads():
            conflict, nearest = solver._examine(problem, fitter.model, settings)
        return Feasibility(conflict and replace(conflict, factor=conflict.factor * limit), nearest)

    def out_of_reach(self, fitter: RowFitter, conflict: Conflict) -> InfeasibleToleranceError:
        tolerance, least, is_relative = (
            self.requirement.tolerance,
            conflict.factor,
            self.probe.is_relative,
        )
        rows = {key: index for key, index in conflict.rows.items() if key != BOUND}
        others = fitter.worded(replace(conflict, rows=rows), 1.0)
        points = self.probe.domain.rows(self.blocks[BAND].points[conflict.rows[BOUND]])
        company = f", together with {list(others.constraints)}" if others.constraints else ""
        message = (
            f"No model of this kind stays within {tolerance!r} of {self.name!r}{company}: "
            f"{len(points)} points of the domain prove that the smallest feasible "
            f"{'fraction' if is_relative else 'tolerance'} is at least {least:.6g}. Raise the "
            f"tolerance, or ask for 'smallest'.{fitter.spec.model._when_infeasible}"
        )
        return InfeasibleToleranceError(
            message,
            (),
            least / self.probe.limit if is_relative else least,
            others.constraints | {self.name: range(len(points))},
            others.points | {self.name: points},
        )
