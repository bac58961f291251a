"""Fits that follow a function, which may have to find out how closely they can."""

import math
from dataclasses import replace

from skeverywhere._core.group import Group
from skeverywhere._core.problem import BOUND, Conflict, Feasibility
from skeverywhere._core.rows import Table
from skeverywhere._fitting.compilation import blaming
from skeverywhere._fitting.fitter import Callback, Request, Solved
from skeverywhere._fitting.monitor import Monitor
from skeverywhere._fitting.reporting import NOT_EXACT
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.smallest import just_above, rounding, trials
from skeverywhere._fitting.spec import Spec
from skeverywhere.domains.approximation import BAND, Approximation
from skeverywhere.domains.exchange import ExchangeFitter
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.requirements import Approximates
from skeverywhere.tolerances import Relative, evaluate_tolerance, is_smallest, sized

# Above the least tolerance. In many columns so little takes very many rounds, so it then grows.
SMALLEST_ROOM, ROOM_GROWTH, GREATEST_ROOM = 0.007, 1.5, 0.2
CLOSE_ROUNDS = 64  # Before it grows, divided among the columns.
# The share of that room that a solve may use. With next to none, a curve's error equioscillates.
CURVE_ROOM, SURFACE_ROOM = 5e-4, 0.43
FAR_FROM_SMALLEST = "The search had to allow that much room. A number in between may be met too."
NEAR_ROUNDING = (
    "The tolerance is near the rounding of the predictions. Raise it, or give Relative a minimum."
)
OUT_OF_EVALUATIONS = "The function's evaluations ran out: raise max_evaluations, or the tolerance."


class ApproximationFitter(ExchangeFitter):
    """A fitter whose requirements include `Approximates`."""

    def __init__(self, spec: Spec, X: Table, y: Table, sample_weight: Table, group: Group) -> None:
        super().__init__(spec, X, y, sample_weight, group)
        self._least: dict[Approximation, float] = {}  # Of those that ask for the smallest.
        self._n_rounds = 0
        for name, requirement in spec.requirements.items():
            if isinstance(requirement, Approximates):
                with blaming(name):
                    self._take_on(name, requirement)

    def _take_on(self, name: str, requirement: Approximates) -> None:
        if asks_smallest := is_smallest(requirement.tolerance):
            if not self._is_exact():
                raise ValueError(NOT_EXACT)
            if not self.data.train.task.outputs_are_predictions:
                raise ValueError(
                    "For a classifier, loss='poisson' and loss='gamma', Approximates needs a "
                    "number, not 'smallest'."
                )
        self._oracle.approximate(name, requirement)
        if asks_smallest:
            self._least[self._oracle.approximations[name]] = 0.0

    def can_follow(self, name: str, *, needs_proof: bool) -> bool:
        """Say whether a model was found that meets the points so far, or raise a proof of none."""
        each = self._oracle.approximations[name]
        if not needs_proof and each.misses_on_average():
            return False
        conflict, nearest = self._examine(each, each.claim.limit)
        if conflict and math.isinf(conflict.factor):
            raise self._worded(conflict, math.inf)
        if conflict:
            raise self._out_of_reach(each, conflict)
        return each.worst_imposed(nearest) <= (1 + SMALLEST_ROOM) * each.claim.limit

    def follow(self, name: str) -> Result:
        """Fit rows that the function labelled, and report its tolerance as their hard bound."""
        return self._as_bound(name, self._optimize(None, math.inf, None))

    def approach(self, name: str) -> Result:
        """Come as near to a function as the points so far allow, if not within its tolerance."""
        each = self._oracle.approximations[name]
        wanted, self._least[each] = each.claim.limit, 0.0
        self._aim_at_smallest(each, GREATEST_ROOM)
        del self._least[each]
        solved = self._solve_inside(None, math.inf, None)
        each.set_limit(wanted, 0.0)
        with Monitor("domain", self.spec.verbose) as monitor:
            self._judge(solved, monitor, tighten=False)
        return self._as_bound(name, solved)

    def _as_bound(self, name: str, solved: Solved) -> Result:
        each = self._oracle.approximations[name]
        rule = each.requirement.tolerance
        rule = sized(rule, each.claim.limit) if is_smallest(rule) else rule
        bounds = evaluate_tolerance(rule, self.data.full)
        problem = self.data.problem(bounds, math.inf)
        return self._result(replace(solved, rule=rule, tolerance=bounds, problem=problem))

    def _solve_inside(self, tolerance: Request, gamma: float, callback: Callback | None) -> Solved:
        self._n_rounds += 1
        for each in self._least:
            n_late = min(max(self._n_rounds - CLOSE_ROUNDS // max(each.n_axes, 2), 0), 50)
            self._aim_at_smallest(each, min(SMALLEST_ROOM * ROOM_GROWTH**n_late, GREATEST_ROOM))
        return super()._solve_inside(tolerance, gamma, callback)

    def _aim_at_smallest(self, each: Approximation, room: float) -> None:
        """Set the limit just above the least on the points so far, whether or not it is proved."""
        task, least = each.sized_task, self._least[each]
        for trial in [0.99 * least] if least else trials(task, each.scales):
            conflict, nearest = self._examine(each, trial)
            if conflict and math.isinf(conflict.factor):
                raise self._worded(conflict, math.inf)
            if conflict:
                self._least[each] = least = max(least, conflict.factor)
                break
        if (reached := each.worst_imposed(nearest)) > just_above(least, task, each.scales, 1e-3):
            least = reached
        share = CURVE_ROOM if each.n_axes == 1 and room == SMALLEST_ROOM else SURFACE_ROOM
        limit = just_above(least, task, each.scales, room)
        aim = (1 + share * room) * least if least else limit / 2
        slack = min(rounding(task) / 100, (limit - aim) * each.scales.min() / 2)
        each.set_limit(limit, 1 - aim / limit, slack)

    def _solve_bare(
        self, tolerance: Request, gamma: float, callback: Callback | None = None
    ) -> Solved:
        try:
            return super()._solve_bare(tolerance, gamma, callback)
        except InfeasibleToleranceError as error:
            if not (self.data.train.task.outputs_are_predictions and self._is_exact()):
                raise
            for name in error.constraints.keys() & self._oracle.approximations.keys():
                each = self._oracle.approximations[name]
                conflict = self._examine(each, each.claim.limit).conflict
                if conflict and math.isfinite(conflict.factor):
                    raise self._out_of_reach(each, conflict) from None
            raise

    def _examine(self, each: Approximation, limit: float) -> Feasibility:
        """Try to prove that no model comes within a limit. The factor is the least one might."""
        self._impose(bare=True, without=each)
        problem, band = self.data.problem(math.inf, 0.0), each.band(limit)
        solver, settings = self._configure(problem)
        # The band takes the place of the training rows and their bound.
        problem = replace(problem, train=band.inputs[0][1], y=band.target.numpy())
        problem = replace(problem, terms={**problem.terms, BOUND: band}, weight=band.weight)
        conflict, nearest = solver._examine(problem, self._model, settings)
        return Feasibility(conflict and replace(conflict, factor=conflict.factor * limit), nearest)

    def _out_of_reach(self, each: Approximation, conflict: Conflict) -> InfeasibleToleranceError:
        tolerance, least = each.requirement.tolerance, conflict.factor
        rows = {key: index for key, index in conflict.rows.items() if key != BOUND}
        others = self._worded(replace(conflict, rows=rows), 1.0)
        points = self._oracle.domain.rows(each.blocks[BAND].points[conflict.rows[BOUND]])
        company = f", together with {list(others.constraints)}" if others.constraints else ""
        is_relative = isinstance(tolerance, Relative)
        message = (
            f"No model of this kind stays within {tolerance!r} of {each.name!r}{company}: "
            f"{len(points)} points of the domain prove that the smallest feasible "
            f"{'fraction' if is_relative else 'tolerance'} is at least {least:.6g}. Raise the "
            f"tolerance, or ask for 'smallest'.{self.spec.model._when_infeasible}"
        )
        return InfeasibleToleranceError(
            message,
            (),
            least / each.claim.limit if is_relative else least,
            others.constraints | {each.name: range(len(points))},
            others.points | {each.name: points},
        )

    @property
    def is_near_rounding(self) -> bool:
        """Whether a tolerance is so fine that rounding, and not the model, may decide the fit."""
        return any(
            each.claim.limit * each.scales.min() < rounding(each.sized_task)
            for each in self._oracle.approximations.values()
        )

    def _advice(self) -> str:
        approximations = self._oracle.approximations.values()
        is_out = any(each.is_out_of_evaluations for each in approximations)
        if not is_out and self.is_near_rounding:
            return NEAR_ROUNDING
        return OUT_OF_EVALUATIONS if is_out else super()._advice()

    def _result(self, solved: Solved) -> Result:
        result = super()._result(solved)
        warnings = [result.warning]
        for each, least in self._least.items():
            if each.claim.limit > just_above(least, each.sized_task, each.scales, 0.01):
                advice = OUT_OF_EVALUATIONS if each.is_out_of_evaluations else FAR_FROM_SMALLEST
                warning = (
                    f"The tolerance reached for {each.name!r} is {each.claim.limit:.6g}, and "
                    f"the smallest possible may be as low as {least:.6g}. {advice}"
                )
                warnings.append(warning)
        warnings += [each.weak_check for each in self._oracle.approximations.values()]
        return replace(result, warning=" ".join(filter(None, warnings)))
