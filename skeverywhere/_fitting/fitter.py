"""Solves one training set at any tolerance and gamma, each time from where it was."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, cast

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from skeverywhere._core.group import Group
from skeverywhere._core.objective import holds
from skeverywhere._core.problem import (
    Conflict,
    Function,
    Infeasible,
    Outputs,
    Problem,
    Solution,
    output_cache,
)
from skeverywhere._core.rows import Table
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._core.twins import conflict_of_twins
from skeverywhere._fitting import reporting
from skeverywhere._fitting.automatic import OrdinaryErrors, chosen_bound
from skeverywhere._fitting.monitor import Monitor, Observer
from skeverywhere._fitting.result import Predictor, Result
from skeverywhere._fitting.smallest import just_above, trials
from skeverywhere._fitting.spec import Spec
from skeverywhere._fitting.training_set import TrainingSet
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.models.linear import Linear, LinearFunction
from skeverywhere.solvers.base import Settings, Solver
from skeverywhere.solvers.devices import select_device
from skeverywhere.solvers.selection import select_solver
from skeverywhere.tolerances import Tolerance, evaluate_tolerance, is_quantile, is_smallest, sized

# A tolerance and a gamma as the estimator takes them.
Request = Tolerance | Literal["auto", "quantile", "smallest"] | None
Gamma = float | Literal["auto"]
Point = tuple[Request, Gamma]
# Called after each iteration, with a way to build the present model. Returns whether to stop.
Callback = Callable[[Callable[[], Predictor] | None], bool]


FLAT_SHARE = 0.1  # Of a constant's loss. A model that explains less may have been flattened.


@dataclass(frozen=True, eq=False)
class Solved:
    """A solution, with what it solves."""

    rule: Tolerance
    tolerance: float | np.ndarray
    gamma: float
    problem: Problem
    solution: Solution
    history: dict[str, np.ndarray]

    def changed(self, **fields: Any) -> Self:
        return replace(self, solution=replace(self.solution, **fields))


class Fitter:
    """A spec, its rows, and the solver's last solution with its cache."""

    _room = 1e-5  # The share by which tolerance="smallest" exceeds the least.
    outputs: Outputs  # Of the last result, with those that its certificate has computed.

    def __init__(self, spec: Spec, X: Table, y: Table, sample_weight: Table, group: Group) -> None:
        self.spec, self.data = spec, TrainingSet(spec, X, y, sample_weight, group)
        self._model, self._seed = spec.model, group.gather(spec.seed)[0]
        if len(set(group.gather((spec.alpha, spec.intercept, spec.tolerance_quantile)))) > 1:
            raise ValueError(
                "The ranks have different values of alpha, fit_intercept or tolerance_quantile. "
                "Give each the same parameters."
            )
        self._shows_solver = spec.verbose
        self._devices: dict[type[Solver], torch.device] = {}
        self._last: Solution | None = None
        self._ordinary: tuple[Solution, dict[str, np.ndarray]] | None = None
        self._errors: OrdinaryErrors | None = None
        self._smallest: float | None = None

    def start_from(self, earlier: Result) -> None:
        """Begin the next solve at another fit's model, and at its multipliers on the same rows."""
        if earlier.task.labels != self.data.train.task.labels:
            return
        # Folds often have equal lengths, so the rows themselves are compared.
        digest, multipliers = earlier.resume or ("", {})
        same_rows = all(self.data.group.gather(digest == self.data.fingerprint()))
        lengths = {key: len(term) for key, term in self.data.problem(1.0, 1.0).terms.items()}
        usable = {k: v for k, v in multipliers.items() if same_rows and len(v) == lengths.get(k)}
        self._last = Solution(earlier.function, usable)

    def fit(self, tolerance: Request, gamma: Gamma, callback: Callback | None = None) -> Result:
        """Solve, and warn if that did not converge."""
        result = self.solve(tolerance, gamma, callback)
        if result.warning:
            warnings.warn(result.warning, ConvergenceWarning, stacklevel=3)
        if self._is_flattened(result):
            warnings.warn(reporting.FLATTENED, stacklevel=3)
        return result

    def path(
        self, points: Iterable[Point], *, reproducible: bool = False
    ) -> Iterator[Result | InfeasibleToleranceError]:
        """Fit each point from the one before. `reproducible` asks for the results of cold fits."""
        for tolerance, gamma in points:
            try:
                result = self.fit(tolerance, gamma)
            except InfeasibleToleranceError as error:
                yield error
                continue
            if reproducible and result.certificate.status != "optimal":
                self._last = None  # Only an optimal fit ends in the same place from any start.
            yield result

    @torch_defaults()
    def solve(self, tolerance: Request, gamma: Gamma, callback: Callback | None = None) -> Result:
        tolerance, gamma = chosen_bound(self.spec, self.data.train.task, tolerance, gamma)
        return self._result(self._optimize(tolerance, gamma, callback))

    def _optimize(self, tolerance: Request, gamma: float, callback: Callback | None) -> Solved:
        data, auto = self.data, is_quantile(tolerance)
        rule = self._rule(tolerance, gamma)
        bounds = evaluate_tolerance(rule, data.full)
        problem = data.problem(bounds, float(gamma))

        watched = any(data.group.gather(callback is not None))  # One rank's callback stops all.

        def observer(function: Callable[[], Function] | None) -> bool:
            predictor = None if function is None else lambda: self._predictor(function(), rule)
            return bool(data.group.largest(callback is not None and callback(predictor)))

        if auto and self._ordinary and self._is_solved_by_ordinary(rule, gamma) and not watched:
            solution, history = self._ordinary
        else:
            start = self._last or (self._ordinary and self._ordinary[0])
            try:
                solution, history = self._run(problem, start, observer if watched else None)
            except Infeasible as proof:
                raise self._worded(proof.conflict, bounds, auto) from None
        self._last = solution
        return Solved(rule, bounds, float(gamma), problem, solution, history)

    def _predictor(self, function: Function, rule: Tolerance) -> Predictor:
        data = self.data
        parts = data.encoder, data.train.task, data.bounded_loss, rule, self.spec.constraints
        return Predictor(function, *parts)

    def _result(self, solved: Solved) -> Result:
        data, problem, solution = self.data, solved.problem, solved.solution
        multipliers = {k: v for k, v in solution.multipliers.items() if k not in data.imposed}
        self.outputs = output_cache(solution.function)
        report = reporting.report(
            self.spec, data, problem, solution, self.outputs, solved.tolerance
        )
        return Result(
            **vars(self._predictor(solution.function, solved.rule)),
            **report._asdict(),
            gamma=solved.gamma,
            tolerance=solved.tolerance,
            sample_weight=copy.copy(data.given_weights),
            history=solved.history,
            n_iter=max(solution.n_iter, 1),
            device=str(self._configure(problem)[1].device),
            resume=(data.fingerprint(), multipliers) if self.spec.resumable else None,
            requirements={name: each._record() for name, each in self.spec.requirements.items()},
        )

    def _resize_multipliers(self) -> None:
        """Follow terms that have gained rows, each of which then weighs less."""
        if self._ordinary is not None:
            self._last, self._ordinary = self._last or self._ordinary[0], None
        if (last := self._last) is not None:
            terms = self.data.problem(1.0, 1.0).terms
            resized = {
                key: np.pad(values, (0, len(terms[key]) - len(values)))
                * (len(terms[key]) / len(values))
                for key, values in last.multipliers.items()
                if key in terms
            }
            self._last = replace(last, multipliers=resized, preliminary=False)

    @torch_defaults()
    def _is_flattened(self, result: Result) -> bool:
        """Say whether hard constraints leave a model that explains little of what it could."""
        spec, train = self.spec, self.data.train
        binds = any(
            constraint.gamma == math.inf and result.by_constraint[name].dual_coef_.any()
            for name, constraint in spec.constraints.items()
        )
        binds = any(train.group.gather(binds))
        # A plain linear model shows a flat effect in its coefficients.
        may_hide = spec.requirements or (binds and type(spec.model) is not Linear)
        if spec.objective or not train.task.loss.convex or not may_hide:
            return False
        constant = reporting.mean_loss(train, None)
        if result.certificate.primal < (1 - FLAT_SHARE) * constant:  # It is above the mean loss.
            return False
        saving = constant - reporting.mean_loss(train, result.function)
        if saving > FLAT_SHARE * constant:
            return False
        # The error bound stays, since what it costs is not the fault of the constraints.
        problem = self.data.problem(result.tolerance, result.gamma)
        objective = {key: term for key, term in problem.terms.items() if term.cost}
        problem = replace(problem, terms=objective | problem.error_bound)
        solver, settings = self._configure(problem)
        model = self._model if isinstance(self._model, Linear) else spec.model
        free = solver._solve(problem, model, None, settings).function
        return constant - reporting.mean_loss(train, free) > max(FLAT_SHARE * constant, 3 * saving)

    def examine(self, tolerance: float | np.ndarray, slack: float) -> bool:
        """Say whether a model was found within `slack` times a hard tolerance, or raise a proof."""
        problem = self.data.problem(tolerance, math.inf)
        solver, settings = self._configure(problem)
        conflict, nearest = solver._examine(problem, self._model, settings)
        if conflict:
            raise self._worded(conflict, tolerance)
        loose = self.data.problem(slack * tolerance, math.inf)
        return holds(replace(loose, terms=loose.error_bound), output_cache(nearest))

    @torch_defaults()
    def smallest_tolerance(
        self, tolerance: Request
    ) -> tuple[float, InfeasibleToleranceError | None]:
        """Return a lower bound on a number, or on a factor on per-row tolerances, and its proof."""
        spec, task = self.spec, self.data.train.task
        if not self._is_exact():
            raise ValueError(reporting.NOT_EXACT)
        rule = sized(tolerance, 1.0) if is_smallest(tolerance) else tolerance
        per_row = callable(rule) or isinstance(rule, Mapping)
        shape = evaluate_tolerance(cast(Tolerance, rule), self.data.full) if per_row else 1.0
        is_free = not (spec.constraints or spec.requirements)
        if getattr(spec.targets, "side", "both") != "both" and spec.intercept and is_free:
            return 0.0, None  # The intercept alone can put every row on the free side.
        separates = task.is_classification and is_free
        for factor in trials(task, shape, separates=separates):
            try:
                met = self.examine(factor * shape, slack=1.3)
            except InfeasibleToleranceError as error:
                return error.smallest_tolerance * (factor if per_row else 1.0), error
        return 0.0 if met else math.nan, None

    def _is_exact(self) -> bool:
        return self._configure(self.data.problem(1.0, math.inf))[0]._proves_infeasibility

    def _configure(self, problem: Problem) -> tuple[Solver, Settings]:
        spec = self.spec
        solver = select_solver(spec.solvers, problem, self._model)
        if (kind := type(solver)) not in self._devices:
            self._devices[kind] = select_device(spec.device, solver, problem, self._model)
        return solver, Settings(spec.tol, spec.max_iter, self._devices[kind], self._seed)

    def _run(
        self,
        problem: Problem,
        start: Solution | None,
        observer: Observer | None,
        *,
        preliminary: bool = False,
        needs_proof: bool = True,
    ) -> tuple[Solution, dict[str, np.ndarray]]:
        solver, settings = self._configure(problem)
        if not solver._proves_infeasibility and (twins := conflict_of_twins(problem)):
            raise Infeasible(twins)
        settings = replace(settings, preliminary=preliminary, needs_proof=needs_proof)
        title = "ordinary fit" if preliminary else type(solver).__name__.lower()
        with Monitor(title, self._shows_solver and problem.group.rank == 0, observer) as monitor:
            settings = replace(settings, report=monitor, is_watched=observer is not None)
            solution = solver._solve(problem, self._model, start, settings)
        if problem.group.size > 1 and isinstance(function := solution.function, LinearFunction):
            coef, intercept = problem.group.broadcast((function.coef, function.intercept))
            solution = replace(solution, function=replace(function, coef=coef, intercept=intercept))
        return solution, monitor.history()

    def _rule(self, tolerance: Request, gamma: float) -> Tolerance:
        if is_smallest(tolerance):
            return self._just_feasible(tolerance)
        if not isinstance(tolerance, str):
            # A copy, so that setting parameters later does not change a fitted model.
            return math.inf if tolerance is None else copy.copy(tolerance)
        if self._errors is None:
            self._configure(self.data.problem(1.0, gamma))  # Refuse before the ordinary fit.
            self._fit_ordinary(needs_proof=gamma == 0)
        assert self._errors is not None
        lacks_proof = self._ordinary is not None and not self._ordinary[0].n_iter
        if lacks_proof and self._is_met_by_ordinary(self._errors.tolerance(tolerance)):
            self._fit_ordinary(needs_proof=True)
        return self._errors.tolerance(tolerance)

    def _fit_ordinary(self, *, needs_proof: bool) -> None:
        try:
            unbounded = self.data.problem(math.inf, 0.0)
            solution, history = self._run(
                unbounded, self._last, None, preliminary=True, needs_proof=needs_proof
            )
        except Infeasible as proof:
            raise self._worded(proof.conflict, math.inf) from None
        self._ordinary = replace(solution, preliminary=True), history
        self._read_errors(solution.function)

    def _just_feasible(self, tolerance: Request) -> Tolerance:
        if self._smallest is None:
            least, conflict = self.smallest_tolerance(tolerance)
            if conflict and math.isinf(least):
                raise conflict
            task = self.data.train.task
            if math.isnan(least) or (task.is_classification and not least):
                raise ValueError(reporting.NO_SMALLEST)
            unit = evaluate_tolerance(sized(tolerance, 1.0), self.data.train)
            self._smallest = just_above(least, task, unit, self._room)
        return sized(tolerance, self._smallest)

    def _read_errors(self, ordinary: Function) -> None:
        problem = self.data.problem(math.inf, 0.0)
        self._errors = OrdinaryErrors(problem, ordinary, self.spec.tolerance_quantile)

    def _is_met_by_ordinary(self, rule: Tolerance) -> bool:
        assert self._errors is not None
        return not self.data.is_cross_fitted and self._errors.are_within(rule)

    def _is_solved_by_ordinary(self, rule: Tolerance, gamma: float) -> bool:
        """A second exact solve would only move the row that sets "auto" across it, by rounding."""
        assert self._ordinary is not None
        is_exact = not math.isnan(self._ordinary[0].bound) and self._ordinary[0].advice is None
        return is_exact and (gamma == 0 or self._is_met_by_ordinary(rule))

    def _worded(
        self, conflict: Conflict, tolerance: float | np.ndarray, auto: bool = False
    ) -> InfeasibleToleranceError:
        positions: dict[str, np.ndarray] = {}
        for key, index in conflict.rows.items():
            found = self.data.positions(key, index)
            positions[key[0]] = np.union1d(positions.get(key[0], found), found)
        conflict = replace(conflict, reason=conflict.reason or self.spec.model._when_infeasible)
        points = self._points(conflict)
        return reporting.infeasibility_error(conflict, positions, points, tolerance, auto)

    def _points(self, conflict: Conflict) -> dict[str, Table]:
        """Return the points of the domain that take part in a conflict."""
        return {}
