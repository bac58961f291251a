"""Fits under requirements on a whole domain, by the exchange method.

Solve on the inequalities so far, a margin inside each claim. Search for the worst points, add them,
and repeat. Once a search finds none, try the proof, and add the points at which that fails.
"""

import copy
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.certificate import Certificate
from skeverywhere._core.certify import LEANS_ON_ROUNDING
from skeverywhere._core.claim import Claim, Readout
from skeverywhere._core.group import Group
from skeverywhere._core.objective import holds
from skeverywhere._core.problem import Conflict, Infeasible, Key, Problem, Solution, output_cache
from skeverywhere._core.rows import Table
from skeverywhere._core.verdict import Verdict
from skeverywhere._fitting.fitter import Callback, Fitter, Request, Solved
from skeverywhere._fitting.monitor import Monitor
from skeverywhere._fitting.result import Predictor, Result
from skeverywhere._fitting.spec import Spec
from skeverywhere.domains.epigraph import binding_points
from skeverywhere.domains.imposition import Imposition
from skeverywhere.domains.proofs.monotone import by_construction
from skeverywhere.domains.proofs.trees import monotone_trees
from skeverywhere.domains.rescaling import clipped, clipping_range, shrunk
from skeverywhere.domains.separation import Separation
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.models.boosting import Boosting
from skeverywhere.models.linear import FixedFeatures, Linear, LinearFunction
from skeverywhere.models.mlp import MLP
from skeverywhere.tolerances import is_quantile

MOST_SHRINKINGS = 4
EPIGRAPH_PERIOD = 6  # Rounds.
MOST_TOLERANCES, NEXT_TOLERANCE = 10, 1.001  # In the search for the smallest one.

STOPPED = "A callback ended the rounds of search."
OUT_OF_ROUNDS = "The rounds of search ran out, so the model was shrunk into its bounds."
OUTSIDE_RANGE = "Those rows ask for predictions that Bounded forbids. Loosen one or the other."
STILL_REFUTED = (
    "The rounds of search ended before the model met it. Loosen it, or narrow the domain. An "
    "additive Spline needs the fewest rounds."
)
NARROWER = (
    "Optimal refers to a narrower problem: to allow a proof, the model keeps a small margin inside "
    "the requirements on the domain, or meets a condition that implies them. The distance to the "
    "best possible is for the requirements themselves."
)


class ExchangeFitter(Fitter):
    """A fitter whose spec has requirements. Their inequalities carry over along a path."""

    _room = NEXT_TOLERANCE - 1

    def __init__(self, spec: Spec, X: Table, y: Table, sample_weight: Table, group: Group) -> None:
        super().__init__(spec, X, y, sample_weight, group)
        features = None
        if isinstance(model := copy.copy(spec.model), Linear):
            model._has_trend = any(each._order == 1 for each in spec.requirements.values())
            features = model._fit_features(self.data.problem(math.inf, 0.0), self._seed)
            self._model = FixedFeatures(features)
            self._shows_solver = False  # Its rounds are short, and many.
        self._oracle = oracle = Separation(self.data.encoder, self.data.train.task, features)
        self._keys: dict[Key, tuple[Imposition, Hashable]] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._was_stopped = False
        self._output_range: tuple[float, float] | None = None
        claims = [
            (name, claim)
            for name, requirement in spec.requirements.items()
            for claim in oracle.claims(requirement)
            if not oracle.prover.holds_identically(claim)
        ]
        for name, claim in self._not_built_in(claims):
            oracle.impose(name, claim)

    def _not_built_in(self, named: list[tuple[str, Claim]]) -> list[tuple[str, Claim]]:
        """Choose a model that meets what it can by construction, and return the rest."""
        model, prover = self.spec.model, self._oracle.prover
        if not isinstance(model, MLP | Boosting):
            return named
        self._output_range = clipping_range([claim for _, claim in named])
        named = [(name, claim) for name, claim in named if claim.order or not self._output_range]
        if isinstance(model, Boosting):
            assert self.data.encoder.inputs is not None
            self._model = monotone_trees(model, prover.readout, self.data.encoder.inputs, named)
            return []
        if not isinstance(prover.readout, Readout):
            return named
        claims = [claim for _, claim in named]
        self._model, met = by_construction(model, prover.readout, prover.domain, claims)
        return list(compress(named, np.logical_not(met)))

    def _optimize(self, tolerance: Request, gamma: float, callback: Callback | None) -> Solved:
        if is_quantile(tolerance) and self._errors is None:
            self._read_errors(self._optimize(None, 0.0, None).solution.function)
        oracle, n_iter, stopped = self._oracle, 0, False

        def watch(predictor: Callable[[], Predictor] | None) -> bool:
            nonlocal stopped
            stopped = callback is not None and callback(predictor)
            return stopped

        n_rounds = oracle.budget.n_rounds
        with Monitor("domain", self.spec.verbose) as monitor:
            for turn in range(1, n_rounds + 1):
                oracle.check_room()
                solved = self._solve_inside(tolerance, gamma, callback and watch)
                n_iter += solved.solution.n_iter
                monitor({"n_points": sum(map(len, self.data.imposed.values()))}, turn / n_rounds)
                is_last = stopped or turn == n_rounds
                if not is_last and oracle.add_violations(solved.solution.function):
                    if turn % EPIGRAPH_PERIOD == 2:
                        self._add_binding_points(solved)
                    continue
                if not self._judge(solved, monitor, tighten=not is_last):
                    break
            solved = solved.changed(n_iter=n_iter)
            self._was_stopped = stopped
            return solved if stopped else self._shrunk(solved, monitor)

    def _add_binding_points(self, solved: Solved) -> None:
        """Go straight to the points that bounds on an additive model need."""
        oracle, problem, function = self._oracle, solved.problem, solved.solution.function
        bounds = [each for each in oracle.additive_bounds if each.blocks]
        if not bounds or math.isnan(solved.solution.bound):
            return
        assert isinstance(function, LinearFunction)
        replaced = {key for key, (each, _) in self._keys.items() if each in bounds}
        solver, settings = self._configure(problem)

        def solve(lifted: Problem, start: Solution) -> Solution:
            return solver._solve(replace(lifted, is_auxiliary=True), Linear(), start, settings)

        with suppress(Infeasible):
            found = binding_points(problem.without(replaced), function, bounds, oracle, solve)
            for each, points in zip(bounds, found, strict=False):
                each.add_stencils(points[:, None], oracle.encode)

    def _judge(self, solved: Solved, monitor: Monitor, *, tighten: bool) -> bool:
        def progress(n_boxes: int, budget: int) -> None:
            monitor({"n_boxes": n_boxes}, 0.0)

        self._verdicts, tightened = self._oracle.judge(
            self.spec.requirements, solved.solution.function, progress, tighten=tighten
        )
        return tightened

    def _solve_inside(self, tolerance: Request, gamma: float, callback: Callback | None) -> Solved:
        """Solve within the margins, and ask for less for as long as they leave no model."""
        while strict := [each for each in self._oracle.impositions if each.is_stricter]:
            try:
                solved = self._solve_under(tolerance, gamma, callback, bare=False)
                if not solved.solution.lacks_room:
                    return solved
            except InfeasibleToleranceError as error:
                strict = [each for each in strict if each.name in error.constraints] or strict
            bare = self._solve_bare(tolerance, gamma)  # Only this can prove a conflict.
            if bare.solution.lacks_room:
                return bare
            for each in strict:
                self._oracle.loosen(each)
        return self._solve_bare(tolerance, gamma, callback)

    def _solve_bare(
        self, tolerance: Request, gamma: float, callback: Callback | None = None
    ) -> Solved:
        """Solve under what the claims imply, and nothing more."""
        self._oracle.add_witnesses()
        return self._solve_under(tolerance, gamma, callback, bare=True)

    def _solve_under(
        self, tolerance: Request, gamma: float, callback: Callback | None, *, bare: bool
    ) -> Solved:
        self._impose(bare=bare)
        self._resize_multipliers()
        solved = super()._optimize(tolerance, gamma, callback)
        if self._output_range is None:
            return solved
        solved = solved.changed(function=clipped(solved.solution.function, self._output_range))
        is_fine = solved.solution.advice or self._meets_row_constraints(solved)
        return solved if is_fine else solved.changed(advice=OUTSIDE_RANGE)

    def _impose(self, *, bare: bool, without: Imposition | None = None) -> None:
        known = {source: key for key, source in self._keys.items()}
        self.data.imposed = {}
        for each in self._oracle.impositions:
            for shape, term in each.terms(bare=bare) if each is not without else ():
                key = known.get((each, shape), (each.name, len(self._keys)))
                self._keys[key], self.data.imposed[key] = (each, shape), term

    def _meets_row_constraints(self, solved: Solved) -> bool:
        return holds(solved.problem.without(self._keys), output_cache(solved.solution.function))

    def _shrunk(self, solved: Solved, monitor: Monitor) -> Solved:
        """Shrink a model that the rounds have left outside bounds on its values."""
        oracle = self._oracle
        bounds = [
            e for e in oracle.impositions if not (e.claim.order or e.name in oracle.approximations)
        ]
        for _ in range(MOST_SHRINKINGS if solved.problem.task.n_outputs == 1 else 0):
            if all(self._verdicts[each.name].status != "refuted" for each in bounds):
                break
            function = solved.solution.function
            excesses = [(each.claim.weights[0], each.aim, each.worst) for each in bounds]
            smaller = solved.changed(
                function=shrunk(function, excesses, function.outputs(self.data.train.rows)),
                advice=None if math.isnan(solved.solution.bound) else OUT_OF_ROUNDS,
            )
            if not self._meets_row_constraints(smaller):
                break
            solved = smaller
            self._judge(solved, monitor, tighten=False)
        return solved

    def _result(self, solved: Solved) -> Result:
        result = super()._result(solved)
        certificate = replace(result.certificate, verdicts=self._verdicts)
        warning = result.warning
        if refuted := {k: v for k, v in self._verdicts.items() if v.status == "refuted"}:
            certificate = _with_new_gap(certificate, status="not_converged", primal=math.inf)
            failures = (f"Constraint {name!r} is {verdict}." for name, verdict in refuted.items())
            warning = " ".join([warning or "The fit did not converge.", *failures, self._advice()])
        binding, cost = self._binding(solved)
        if cost and math.isfinite(certificate.dual):
            certificate = self._with_true_bound(certificate, solved, cost)
        found = {**result.by_constraint, **binding}
        return replace(result, certificate=certificate, by_constraint=found, warning=warning)

    def _advice(self) -> str:
        """Say why a requirement is still refuted."""
        return STOPPED if self._was_stopped else STILL_REFUTED

    def _binding(self, solved: Solved) -> tuple[dict[str, Bunch], float]:
        """Return where each requirement binds, and what asking for more than it does has cost."""
        domain, cost = self._oracle.domain, 0.0
        nowhere = np.empty((0, len(domain.axes))), np.empty(0)
        parts = {name: [nowhere] for name in self.spec.requirements}
        for key, multipliers in solved.solution.multipliers.items():
            if key in self._keys and multipliers.any():
                each, shape = self._keys[key]
                prices, block = each.prices(shape, multipliers), each.blocks[shape]
                task, requirement = solved.problem.task, self.spec.requirements[each.name]
                rate = requirement._under(task.link)._rate(each.claim, task.labels)
                parts[each.name].append((block.points[prices > 0], prices[prices > 0] / rate))
                margin = each.claim.limit - each.aim if block.necessary else math.inf
                cost += prices.sum() * margin
        binding = {}
        for name, found in parts.items():
            points, prices = map(np.concatenate, zip(*found, strict=True))
            order = np.argsort(-prices, kind="stable")
            binding[name] = Bunch(points_=domain.rows(points[order]), dual_coef_=prices[order])
        return binding, cost

    def _with_true_bound(
        self, certificate: Certificate, solved: Solved, cost: float
    ) -> Certificate:
        """Bound the objective of every model that meets the requirements, margin or none."""
        primal, dual, remarks = certificate.primal, certificate.dual - cost, []
        if not primal - dual <= self.spec.tol * primal < math.inf:
            last = self._last
            dual, self._last = self._solve_bare(solved.rule, solved.gamma).solution.bound, last
            if certificate.status == "optimal" and primal - dual > self.spec.tol * primal:
                remarks.append(NARROWER)
        return _with_new_gap(certificate, *remarks, dual=min(dual, primal))

    def examine(self, tolerance: float | np.ndarray, slack: float) -> bool:
        """Each conflict gives a larger tolerance to try, at which the search finds more points."""
        conflict, factor, per_row = None, 1.0, bool(np.ndim(tolerance))
        for _ in range(MOST_TOLERANCES):
            trial = partial(_given, factor * tolerance) if per_row else factor * tolerance
            try:
                solved = self._optimize(trial, math.inf, None)
                break
            except InfeasibleToleranceError as error:
                conflict = error
            conflict.smallest_tolerance *= factor if per_row else 1.0
            unit = 1.0 if per_row else float(tolerance)
            factor = NEXT_TOLERANCE * conflict.smallest_tolerance / unit
            if math.isinf(factor):
                break
        if conflict is not None:
            raise conflict
        is_refuted = any(verdict.status == "refuted" for verdict in self._verdicts.values())
        return not is_refuted and self._meets_row_constraints(solved)

    def _points(self, conflict: Conflict) -> dict[str, Table]:
        found: dict[str, list[np.ndarray]] = {}
        for key, index in conflict.rows.items():
            if key in self._keys:
                each, shape = self._keys[key]
                found.setdefault(each.name, []).append(each.blocks[shape].points[index])
        rows = self._oracle.domain.rows
        return {name: rows(np.unique(np.vstack(points), axis=0)) for name, points in found.items()}


def _with_new_gap(certificate: Certificate, *remarks: str, **fields: Any) -> Certificate:
    """Change the objective or the bound, and withdraw what was said of the gap between them."""
    kept = (remark for remark in certificate._remarks if remark != LEANS_ON_ROUNDING)
    return replace(certificate, _remarks=(*kept, *remarks), **fields)


def _given(values: float | np.ndarray, X: Table, y: Table) -> float | np.ndarray:
    return values
