"""Solves under constraints on finitely many rows, each time from where it was."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from skeverywhere._core.objective import holds
from skeverywhere._core.problem import (
    Conflict,
    Function,
    Infeasible,
    Key,
    Problem,
    Solution,
    Term,
    output_cache,
)
from skeverywhere._core.threads import one_torch_thread
from skeverywhere._core.twins import conflict_of_twins
from skeverywhere._fitting import reporting
from skeverywhere._fitting.automatic import OrdinaryErrors
from skeverywhere._fitting.monitor import Monitor, Observer
from skeverywhere._fitting.result import Predictor, Result
from skeverywhere._fitting.solved import Solved
from skeverywhere._fitting.spec import Spec
from skeverywhere._fitting.training_set import TrainingSet
from skeverywhere._models.linear import Linear, LinearFunction
from skeverywhere._solvers.base import Settings, Solver
from skeverywhere._solvers.devices import select_device, threads_pay
from skeverywhere._solvers.selection import select_solver
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.tolerances import Tolerance, evaluate_tolerance, is_quantile

Bound = Tolerance | Literal["auto", "quantile"] | None
# Called after each iteration, with a way to build the present model. Returns whether to stop.
Callback = Callable[[Callable[[], Predictor] | None], bool]


class RowFitter:
    """A spec, its rows, and the solver's last solution with its cache."""

    room = 1e-5

    def __init__(self, spec: Spec, data: TrainingSet, **changes: Any) -> None:
        """`changes` are to the fields of every problem."""
        self.spec, self.data, self._changes, group = spec, data, changes, data.group
        self.model, self.shows_solver = spec.model, spec.verbose
        self.seed = group.gather(spec.seed)[0]
        if len(set(group.gather((spec.alpha, spec.intercept, spec.tolerance_quantile)))) > 1:
            raise ValueError(
                "The ranks have different values of alpha, fit_intercept or tolerance_quantile. "
                "Give each the same parameters."
            )
        self.start: Solution | None = None  # Of the next solve.
        self.imposed: Mapping[Key, Term] = {}  # What stands for the requirements on the domain.
        self._points: Mapping[Key, np.ndarray] = {}
        self._devices: dict[type[Solver], torch.device] = {}
        self._ordinary: tuple[Solution, dict[str, np.ndarray]] | None = None
        self._errors: OrdinaryErrors | None = None

    def of_lines(self, penalty_scale: np.ndarray | None) -> "RowFitter":
        """Return a quiet fitter of a linear model of the same inputs."""
        spec = replace(self.spec, model=Linear(), verbose=False)
        return RowFitter(spec, self.data, penalty_scale=penalty_scale, is_auxiliary=True)

    def problem(self, tolerance: float | np.ndarray, gamma: float) -> Problem:
        problem = self.data.problem(tolerance, gamma)
        if not (self.imposed or self._changes):
            return problem
        return replace(problem, terms={**problem.terms, **self.imposed}, **self._changes)

    def impose(self, terms: Mapping[Key, Term], points: Mapping[Key, np.ndarray]) -> None:
        """Solve under these terms too. Each of their rows stands for a point of the domain."""
        self.imposed, self._points = terms, points

    @contextmanager
    def keeping_start(self) -> Iterator[None]:
        """Run solves that the next one must not start from."""
        start = self.start
        yield
        self.start = start

    def start_from(self, earlier: Result) -> None:
        """Begin the next solve at another fit's model, and at its multipliers on the same rows."""
        if earlier.task.labels != self.data.train.task.labels:
            return
        # Folds often have equal lengths, so the rows themselves are compared.
        digest, multipliers = earlier.resume or ("", {})
        same_rows = all(self.data.group.gather(digest == self.data.fingerprint()))
        lengths = {key: len(term) for key, term in self.problem(1.0, 1.0).terms.items()}
        usable = {k: v for k, v in multipliers.items() if same_rows and len(v) == lengths.get(k)}
        self.start = Solution(earlier.function, usable)

    def threads(self) -> AbstractContextManager[None]:
        """Return a block in which torch has only the threads that pay on these rows."""
        train = self.data.train
        return (
            nullcontext() if threads_pay(self.model, train.rows, train.task) else one_torch_thread()
        )

    def solve(self, tolerance: Bound, gamma: float, callback: Callback | None = None) -> Solved:
        with self.threads():
            return self._solve(tolerance, gamma, callback)

    def _solve(self, tolerance: Bound, gamma: float, callback: Callback | None) -> Solved:
        if self.imposed:
            self._resize_multipliers()
        data, auto = self.data, is_quantile(tolerance)
        rule = self._rule(tolerance, gamma)
        bounds = evaluate_tolerance(rule, data.full)
        problem = self.problem(bounds, float(gamma))

        watched = any(data.group.gather(callback is not None))  # One rank's callback stops all.

        def observer(function: Callable[[], Function] | None) -> bool:
            predictor = None if function is None else lambda: self.predictor(function(), rule)
            return bool(data.group.largest(callback is not None and callback(predictor)))

        if auto and self._ordinary and self._is_solved_by_ordinary(rule, gamma) and not watched:
            solution, history = self._ordinary
        else:
            start = self.start or (self._ordinary and self._ordinary[0])
            try:
                solution, history = self._run(problem, start, observer if watched else None)
            except Infeasible as proof:
                raise self.worded(proof.conflict, bounds, auto) from None
        self.start = solution
        return Solved(rule, bounds, float(gamma), problem, solution, history)

    def predictor(self, function: Function, rule: Tolerance) -> Predictor:
        data = self.data
        parts = data.encoder, data.train.task, data.bounded_loss, rule, self.spec.constraints
        return Predictor(function, *parts)

    def _resize_multipliers(self) -> None:
        """Follow terms that have gained rows, each of which then weighs less."""
        if self._ordinary is not None:
            self.start, self._ordinary = self.start or self._ordinary[0], None
        if (last := self.start) is not None:
            terms = self.problem(1.0, 1.0).terms
            resized = {
                key: np.pad(values, (0, len(terms[key]) - len(values)))
                * (len(terms[key]) / len(values))
                for key, values in last.multipliers.items()
                if key in terms
            }
            self.start = replace(last, multipliers=resized, preliminary=False)

    def examine(self, tolerance: float | np.ndarray, slack: float) -> bool:
        """Say whether a model was found within `slack` times a hard tolerance, or raise a proof."""
        problem = self.problem(tolerance, math.inf)
        solver, settings = self.configure(problem)
        with self.threads():
            conflict, nearest = solver._examine(problem, self.model, settings)
        if conflict:
            raise self.worded(conflict, tolerance)
        loose = self.problem(slack * tolerance, math.inf)
        return holds(replace(loose, terms=loose.error_bound), output_cache(nearest))

    def is_exact(self) -> bool:
        return self.configure(self.problem(1.0, math.inf))[0]._proves_infeasibility

    def configure(self, problem: Problem) -> tuple[Solver, Settings]:
        spec = self.spec
        solver = select_solver(spec.solvers, problem, self.model)
        if (kind := type(solver)) not in self._devices:
            self._devices[kind] = select_device(spec.device, solver, problem, self.model)
        return solver, Settings(spec.tol, spec.max_iter, self._devices[kind], self.seed)

    def _run(
        self,
        problem: Problem,
        start: Solution | None,
        observer: Observer | None,
        *,
        preliminary: bool = False,
        needs_proof: bool = True,
    ) -> tuple[Solution, dict[str, np.ndarray]]:
        solver, settings = self.configure(problem)
        if not solver._proves_infeasibility and (twins := conflict_of_twins(problem)):
            raise Infeasible(twins)
        settings = replace(settings, preliminary=preliminary, needs_proof=needs_proof)
        title = "ordinary fit" if preliminary else type(solver).__name__.lower()
        with Monitor(title, self.shows_solver and problem.group.rank == 0, observer) as monitor:
            settings = replace(settings, report=monitor, is_watched=observer is not None)
            solution = solver._solve(problem, self.model, start, settings)
        if problem.group.size > 1 and isinstance(function := solution.function, LinearFunction):
            coef, intercept = problem.group.broadcast((function.coef, function.intercept))
            solution = replace(solution, function=replace(function, coef=coef, intercept=intercept))
        return solution, monitor.history()

    def _rule(self, tolerance: Bound, gamma: float) -> Tolerance:
        if not isinstance(tolerance, str):
            # A copy, so that setting parameters later does not change a fitted model.
            return math.inf if tolerance is None else copy.copy(tolerance)
        if self._errors is None:
            self.configure(self.problem(1.0, gamma))  # Refuse before the ordinary fit.
            self._fit_ordinary(needs_proof=gamma == 0)
        assert self._errors is not None
        lacks_proof = self._ordinary is not None and not self._ordinary[0].n_iter
        if lacks_proof and self._is_met_by_ordinary(self._errors.tolerance(tolerance)):
            self._fit_ordinary(needs_proof=True)
        return self._errors.tolerance(tolerance)

    def _fit_ordinary(self, *, needs_proof: bool) -> None:
        unbounded = self.problem(math.inf, 0.0)
        try:
            solution, history = self._run(
                unbounded, self.start, None, preliminary=True, needs_proof=needs_proof
            )
        except Infeasible as proof:
            raise self.worded(proof.conflict, math.inf) from None
        self._ordinary = replace(solution, preliminary=True), history
        self.read_errors(unbounded, solution.function)

    @property
    def has_errors(self) -> bool:
        return self._errors is not None

    def read_errors(self, problem: Problem, ordinary: Function) -> None:
        """Take automatic tolerances from this fit."""
        self._errors = OrdinaryErrors(problem, ordinary, self.spec.tolerance_quantile)

    def _is_met_by_ordinary(self, rule: Tolerance) -> bool:
        assert self._errors is not None
        return not self.data.is_cross_fitted and self._errors.are_within(rule)

    def _is_solved_by_ordinary(self, rule: Tolerance, gamma: float) -> bool:
        """A second exact solve would only move the row that sets "auto" across it, by rounding."""
        assert self._ordinary is not None
        is_exact = not math.isnan(self._ordinary[0].bound) and self._ordinary[0].advice is None
        return is_exact and (gamma == 0 or self._is_met_by_ordinary(rule))

    def worded(
        self, conflict: Conflict, tolerance: float | np.ndarray, auto: bool = False
    ) -> InfeasibleToleranceError:
        positions: dict[str, np.ndarray] = {}
        places: dict[str, list[np.ndarray]] = {}
        for key, index in conflict.rows.items():
            if key in self._points:
                places.setdefault(key[0], []).append(self._points[key][index])
            found = self.data.positions(key, index)
            positions[key[0]] = np.union1d(positions.get(key[0], found), found)
        conflict = replace(conflict, reason=conflict.reason or self.spec.model._when_infeasible)
        domain, stacked = self.data.encoder.domain, {k: np.vstack(v) for k, v in places.items()}
        points = {k: domain.rows(np.unique(v, axis=0)) for k, v in stacked.items() if domain}
        return reporting.infeasibility_error(conflict, positions, points, tolerance, auto)
