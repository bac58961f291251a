"""One data set, compiled once for an estimator and solved at any tolerance and gamma."""

import copy
import hashlib
import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import check_random_state

from skeverywhere._core.group import Group
from skeverywhere._core.problem import (
    BOUND,
    Conflict,
    Function,
    Infeasible,
    Key,
    Problem,
    Solution,
    output_cache,
)
from skeverywhere._core.rows import CPU
from skeverywhere._core.sample import Sample, check_lengths, normalized_weights
from skeverywhere._core.sklearn_private import num_samples
from skeverywhere._core.twins import conflict_of_twins
from skeverywhere._estimators import compilation, conflicts
from skeverywhere._estimators.encoder import Encoder
from skeverywhere._estimators.monitor import Monitor, Observer
from skeverywhere._estimators.validation import (
    check_parameters,
    check_weights,
    is_auto,
    resolve_model,
)
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.models.linear import LinearFunction
from skeverywhere.solvers.base import Settings
from skeverywhere.solvers.devices import select_device
from skeverywhere.solvers.selection import candidate_solvers, select_solver
from skeverywhere.tolerances import Tolerance, evaluate_tolerance


class Training:
    """Everything about a fit that depends on neither `tolerance` nor `gamma`.

    It works on a copy of the estimator, so that a fit that fails leaves the original whole.
    """

    def __init__(self, estimator: Any, X: Any, y: Any, sample_weight: Any, group: Group) -> None:
        self.model = resolve_model(estimator.model)
        check_parameters(estimator, self.model)
        self._solvers = candidate_solvers(estimator.solver, self.model)
        self.estimator = estimator = estimator._shallow_copy()
        self.group = group

        X = estimator._check_rows(X, self.model, estimator.preprocessor, reset=True)
        y = estimator._check_targets(y)
        check_lengths(num_samples(X), y)
        self.given_weights = sample_weight = check_weights(sample_weight, y)
        weight, total_weight = normalized_weights(sample_weight, len(y), group)
        self.task = task = estimator._fit_task(y, weight, group)
        self.bounded_loss = estimator._bounded_loss(task)
        y = task.check(y)
        self.encoder = Encoder.fit(
            self.model, estimator.preprocessor, X, y, sample_weight, estimator.objective, group
        )
        rows = self.encoder(X)
        if len(rows) != len(y):
            raise ValueError(
                f"The preprocessor must keep every row: it made {len(rows):,} rows of {len(y):,}."
            )
        self.full = Sample(X, y, rows, weight, total_weight, task, self.encoder.alike, group)

        # A row of weight zero is as good as absent.
        self.kept, self.train, self._sample_weight = None, self.full, sample_weight
        if sample_weight is not None and not sample_weight.all():
            self.kept = np.flatnonzero(sample_weight)
            self.train, self._sample_weight = self.full.subset(self.kept), sample_weight[self.kept]

        self.constraints = {k: clone(v) for k, v in (estimator.constraints or {}).items()}
        self._extra = compilation.compile_constraints(self.constraints, self.train)
        compilation.check_constraints(self.constraints, self._extra, group)
        self._errors = self._objective = compilation.compile_objective(
            estimator.objective, self.train
        )
        if estimator.objective is not None or self.bounded_loss != task.loss:
            self._errors = self.train.term(self.bounded_loss)
        if estimator.preprocessor is None:
            compilation.check_scales([self._objective, *self._extra.values()], self.train)
        self._y = task.encode(self.train.targets)
        self._seed = group.gather(_draw_seed(estimator.random_state))[0]
        self.ordinary: Solution | None = None
        self._auto_tolerance: float | None = None

    def problem(self, tolerance: float | np.ndarray, gamma: float) -> Problem:
        """Return the problem at a tolerance that is one number, or one for each training row."""
        if self.kept is not None and np.ndim(tolerance):
            tolerance = np.asarray(tolerance)[self.kept]
        train = self.train
        terms = compilation.with_error_bound(self._objective, self._errors, train, tolerance, gamma)
        return Problem(
            terms={**terms, **self._extra},
            alpha=float(self.estimator.alpha if self.model._alpha is None else self.model._alpha),
            domain=self.encoder.domain,
            intercept=bool(self.estimator.fit_intercept),
            task=self.task,
            train=train.rows,
            y=self._y,
            weight=train.weight,
            sample_weight=self._sample_weight,
            group=self.group,
            encode=train.encode,
        )

    def rule(self, tolerance: Any, gamma: float, start: Solution | None) -> Tolerance:
        """Return the tolerance as something that can be evaluated on any rows."""
        if not is_auto(tolerance):
            # A copy, so that setting parameters later does not change a fitted model.
            return math.inf if tolerance is None else copy.copy(tolerance)
        if self._auto_tolerance is None:
            self.configure(self.problem(1.0, gamma))  # Refuse before the ordinary fit, not after.
            unbounded = self.problem(math.inf, 0.0)
            ordinary, self._ordinary_history = self.solve(unbounded, start, preliminary=True)
            self.ordinary = replace(ordinary, preliminary=True)
            self._auto_tolerance = self._error_quantile(ordinary)
        return self._auto_tolerance

    def tolerances(self, rule: Tolerance) -> float | np.ndarray:
        return evaluate_tolerance(rule, self.full)

    def configure(self, problem: Problem) -> tuple[Any, Settings]:
        """Choose the solver and the device."""
        estimator = self.estimator
        solver = select_solver(self._solvers, problem, self.model)
        return solver, Settings(
            tol=float(estimator.tol),
            max_iter=estimator.max_iter,
            device=select_device(estimator.device, solver),
            seed=self._seed,
        )

    def solve(
        self,
        problem: Problem,
        start: Solution | None,
        *,
        preliminary: bool = False,
        observer: Observer | None = None,
        tolerance: float | np.ndarray = math.inf,
        auto: bool = False,
    ) -> tuple[Solution, dict[str, np.ndarray]]:
        """Return the solution and its history. `tolerance` and `auto` only word a conflict."""
        solver, settings = self.configure(problem)
        if auto and self._ordinary_suffices(problem):
            return self.ordinary, self._ordinary_history
        title = "ordinary fit" if preliminary else type(solver).__name__.lower()
        verbose = bool(self.estimator.verbose) and self.group.rank == 0
        try:
            if not solver._proves_infeasibility and (twins := conflict_of_twins(problem)):
                raise Infeasible(twins)
            with Monitor(title, verbose, observer) as monitor:
                settings = replace(settings, report=monitor, preliminary=preliminary)
                return solver._solve(problem, self.model, start, settings), monitor.history()
        except Infeasible as proof:
            raise self._worded(proof.conflict, problem, tolerance, auto) from None

    def examine(
        self, tolerance: float | np.ndarray
    ) -> tuple[InfeasibleToleranceError | None, Function]:
        problem = self.problem(tolerance, math.inf)
        solver, settings = self.configure(problem)
        conflict, nearest = solver._examine(problem, self.model, settings)
        return conflict and self._worded(conflict, problem, tolerance, False), nearest

    def _ordinary_suffices(self, problem):
        bound = problem.terms[BOUND]
        return (
            not math.isnan(self.ordinary.bound)
            and self.ordinary.advice is None
            and (not bound.gamma or self._auto_tolerance >= self._worst)
        )

    def on_training_rows(self, key: Key, problem: Problem) -> bool:
        return any(rows is self.train.rows for _, rows in problem.terms[key].inputs)

    def positions(self, key: Key, index: np.ndarray, problem: Problem) -> np.ndarray:
        """Return the positions of a term's rows among the rows that the user gave."""
        if self.kept is not None and self.on_training_rows(key, problem):
            return self.kept[index]
        return index

    def fingerprint(self) -> str:
        """Return a digest of the training rows, to tell whether multipliers belong to them."""
        data, digest = self.train.rows.data, hashlib.blake2b(self._y.tobytes())
        if sparse.issparse(data) or (isinstance(data, np.ndarray) and data.dtype != object):
            probe = data[:: max(len(self._y) // 1000, 1)]
            digest.update((probe.data if sparse.issparse(probe) else probe).tobytes())
        digest.update(b"" if self.kept is None else self.kept.tobytes())
        return digest.hexdigest()

    def _error_quantile(self, ordinary: Solution) -> float:
        term = self._errors
        errors = term.loss.error(term.combine(output_cache(ordinary.function)), term.target).numpy()
        weights = self._sample_weight
        if self.group.size > 1:
            shards = self.group.gather(
                (errors, np.ones(len(errors)) if weights is None else weights)
            )
            errors, weights = map(np.concatenate, zip(*shards, strict=True))
        self._worst = errors.max()
        quantile = _quantile(errors, float(self.estimator.tolerance_quantile), weights)
        return max(quantile, self._rounding_floor(ordinary.function))

    def _rounding_floor(self, function: Function) -> float:
        """Return a tolerance above the rounding errors that even a perfect fit leaves."""
        size = 1e3 * self._errors.target.abs().max().item()
        if isinstance(function, LinearFunction):  # Large columns may cancel in a small prediction.
            probe = function.features(self.train.rows.subset(slice(8))).take(slice(None), CPU)
            size += 100 * float((probe.abs().numpy() @ np.abs(function.coef.T)).max())
        return sys.float_info.epsilon * (self.group.largest(size) or 1e3)

    def _worded(
        self, conflict: Conflict, problem: Problem, tolerance: float | np.ndarray, auto: bool
    ) -> InfeasibleToleranceError:
        positions: dict[str, np.ndarray] = {}
        for key, index in conflict.rows.items():
            found = self.positions(key, index, problem)
            positions[key[0]] = np.union1d(positions.get(key[0], found), found)
        conflict = replace(conflict, reason=conflict.reason or self.model._when_infeasible)
        return conflicts.infeasibility_error(conflict, positions, tolerance, auto)


def _quantile(values: np.ndarray, level: float, weights: np.ndarray | None) -> float:
    """Return the smallest value with at least `level` of the weight at or below it."""
    if weights is None:
        rank = max(math.ceil(level * len(values)) - 1, 0)
        return float(np.partition(values, rank)[rank])
    order = np.argsort(values)
    below = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(below, level * below[-1])]])


def _draw_seed(random_state: Any) -> int:
    """Return a seed, leaving NumPy's global generator and the user's own as they are."""
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))
    return int(check_random_state(copy.deepcopy(random_state)).randint(2**31 - 1))
