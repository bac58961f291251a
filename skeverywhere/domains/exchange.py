"""Fits under requirements on a whole domain, by the exchange method.

Solve on the inequalities so far, a margin inside each claim. Search for the worst points, add them,
and repeat. Once a search finds none, try the proof, and add the points at which that fails.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.claim import Attempt, Claim, Readout
from skeverywhere._core.group import Group
from skeverywhere._core.objective import holds
from skeverywhere._core.problem import Function, Infeasible, Key, output_cache
from skeverywhere._core.rows import CPU, FeatureRows, Rows, Table
from skeverywhere._core.verdict import Verdict
from skeverywhere._fitting.fitter import Callback, Fitter, Request, Solved
from skeverywhere._fitting.monitor import Monitor
from skeverywhere._fitting.result import Predictor, Result
from skeverywhere._fitting.spec import Spec
from skeverywhere.domains.imposition import Imposition
from skeverywhere.domains.judge import judge
from skeverywhere.domains.proofs.additive import conditions
from skeverywhere.domains.proofs.monotone import by_construction
from skeverywhere.domains.prover import ADDITIVE, Prover
from skeverywhere.domains.rescaling import shrunk
from skeverywhere.domains.search import coefficients, search, stencils_at
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.models.linear import FixedFeatures, Identity, Linear
from skeverywhere.models.mlp import MLP


class Budget(NamedTuple):
    """The limits of the loop, and the margins and widths that suit a kind of model."""

    n_rounds: int
    margin: float  # Inside a claim, relative to the target's spread over the axis.
    widths: tuple[float, float, float]  # Of a stencil of each order, relative to the axis.
    margin_growth: float = 1.1  # In each round that still finds points.
    n_first_points: int = 0
    n_samples: int = 1000  # Random stencils in a round,
    most_added: int = 200  # of which so many may be added.
    round_evaluations: int = 4000
    last_evaluations: int = 50_000  # For a requirement that has no proof.
    n_rescalings: int = 4
    rescaling_growth: float = 3.0  # Of the margin, where shrinking is quicker than training again.


LINEAR = Budget(60, 1e-3, (0.0, 1e-5, 1e-3))
NETWORK = Budget(3, 3e-2, (0.0, 2e-2, 1e-1), n_first_points=256)  # A round is a whole training.
# Linear and spline models have exact proofs, which need room for rounding alone.
CONDITION_MARGINS = (1e-10, 1e-10, 1e-9)
CURVE_MARGIN = 1e-6  # For a spline's values, whose extremes move from round to round.


class ExchangeFitter(Fitter):
    """A fitter whose spec has requirements. Their inequalities carry over along a path."""

    def __init__(self, spec: Spec, X: Table, y: Table, sample_weight: Table, group: Group) -> None:
        super().__init__(spec, X, y, sample_weight, group)
        assert self.data.encoder.domain is not None
        self._domain, self._task = self.data.encoder.domain, self.data.train.task
        self._prover = Prover(self.data.encoder, self._domain)
        # Not the fit's own seed, so that a convex fit is the same every time.
        self._rng = np.random.default_rng(0)
        self._keys: dict[Key, tuple[Imposition, Hashable]] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._budget = LINEAR if isinstance(spec.model, Linear) else NETWORK
        self._shows_solver &= self._budget is NETWORK  # Other rounds are short, and many.
        self._is_additive = False
        if isinstance(spec.model, Linear):
            features = spec.model._fit_features(self.data.problem(math.inf, 0.0), self._seed)
            self._model = FixedFeatures(features)
            is_readable = isinstance(self._prover.readout, Readout)
            self._is_additive = is_readable and isinstance(features, ADDITIVE)
        self._impositions = [
            Imposition(name, claim, self._domain, self._task, self._first_margin(claim))
            for name, requirement in spec.requirements.items()
            for claim in requirement._claims(self._domain, self._task.labels, self._task.n_outputs)
            if not self._prover.holds_identically(claim)
        ]
        if isinstance(spec.model, MLP) and isinstance(self._prover.readout, Readout):
            claims = [each.claim for each in self._impositions]
            self._model, built_in = by_construction(
                spec.model, self._prover.readout, self._prover.domain, claims
            )
            self._impositions = list(compress(self._impositions, np.logical_not(built_in)))
        # Those that linear conditions on the weights stand for, in place of stencils.
        self._direct = {each for each in self._impositions if self._add_conditions(each, None)}
        for each in self._impositions:
            if each not in self._direct and self._is_additive and each.claim.order:
                each.margin = each.greatest_margin = self._budget.margin
            if self._budget.n_first_points:
                stencils = self._random_stencils(each.claim, self._budget.n_first_points)
                each.add_stencils(stencils, self._encode)

    def _first_margin(self, claim: Claim) -> float:
        if not self._is_additive:
            return self._budget.margin
        features = self._model.features
        if claim.order or isinstance(features, Identity):
            return CONDITION_MARGINS[claim.order]
        interacts = any(len(effect.inputs) > 1 for effect in features.effects)
        return self._budget.margin if interacts else CURVE_MARGIN

    def _encode(self, points: np.ndarray) -> Rows:
        rows = self.data.encoder(self._domain.rows(points))
        if not isinstance(self._model, FixedFeatures):
            return rows
        return FeatureRows(self._model.features(rows).take(slice(None), CPU).numpy())

    def _evaluator(self, function: Function) -> Callable[[np.ndarray], np.ndarray]:
        return lambda points: function.outputs(self.data.encoder(self._domain.rows(points)))

    def _optimize(self, tolerance: Request, gamma: float, callback: Callback | None) -> Solved:
        stopped = False

        def watch(predictor: Callable[[], Predictor] | None) -> bool:
            nonlocal stopped
            stopped = callback is not None and callback(predictor)
            return stopped

        n_iter, n_rounds = 0, self._budget.n_rounds
        with Monitor("domain", self.spec.verbose) as monitor:
            for turn in range(1, n_rounds + 1):
                solved = self._solve_inside(tolerance, gamma, callback and watch)
                function, n_iter = solved.solution.function, n_iter + solved.solution.n_iter
                n_points = sum(len(b.points) for i in self._impositions for b in i.blocks.values())
                monitor({"n_points": n_points}, turn / n_rounds)
                is_last = stopped or turn == n_rounds
                if not is_last and self._add_violations(function):
                    continue
                if not self._judge(function, monitor, tighten=not is_last):
                    break
            solved = replace(solved, solution=replace(solved.solution, n_iter=n_iter))
            return solved if stopped else self._rescaled(solved, monitor)

    def _solve_inside(self, tolerance: Request, gamma: float, callback: Callback | None) -> Solved:
        """Solve within the margins, and narrow them for as long as they leave no model."""
        while True:
            is_bare = not any(
                each.margin or not all(block.necessary for block in each.blocks.values())
                for each in self._impositions
            )
            try:
                return self._solve_under(tolerance, gamma, callback, bare=is_bare)
            except InfeasibleToleranceError as error:
                if is_bare:
                    raise
                blamed = [each for each in self._impositions if each.name in error.constraints]
            # Only points of the domain can prove a conflict, which this raises.
            self._solve_bare(tolerance, gamma)
            for each in [each for each in blamed if each.margin] or self._impositions:
                if not all(block.necessary for block in each.blocks.values()):
                    self._direct.discard(each)
                each.narrow()

    def _solve_bare(self, tolerance: Request, gamma: float) -> Solved:
        """Solve under what the claims imply: no margins, and points for sufficient conditions."""
        for each in self._impositions:
            if len(points := each.sufficient_points()):
                each.add_stencils(np.unique(self._around(each.claim, points), axis=0), self._encode)
        return self._solve_under(tolerance, gamma, None, bare=True)

    def _solve_under(
        self, tolerance: Request, gamma: float, callback: Callback | None, *, bare: bool
    ) -> Solved:
        terms, known = {}, {source: key for key, source in self._keys.items()}
        for each in self._impositions:
            for shape, term in each.terms(bare=bare):
                key = known.get((each, shape), (each.name, len(self._keys)))
                self._keys[key], terms[key] = (each, shape), term
        self.data.imposed = terms
        self._resize_multipliers()
        return super()._optimize(tolerance, gamma, callback)

    def _add_violations(self, function: Function) -> bool:
        """Add the points that a light search finds too near a limit. Say whether there were any."""
        added = False
        for each in self._impositions:
            if each in self._direct:
                added |= self._add_conditions(each, function)
            elif self._is_additive:  # The proof is cheaper than a search, and exact.
                suspects = self._prover.prove(function, each.claim).suspects
                added |= self._add_stencils(each, function, self._around(each.claim, suspects))
            else:
                evaluate, budget = self._evaluator(function), self._budget
                found = search(
                    evaluate, self._domain, each.claim, budget.round_evaluations, self._rng
                )
                samples = self._random_stencils(each.claim, budget.n_samples)
                if self._add_stencils(each, function, found.stencils, samples):
                    # Between its points the model bulges, by less and less. Meet it half way.
                    each.widen(budget.margin_growth)
                    added = True
        return added

    def _add_conditions(self, each: Imposition, function: Function | None) -> bool:
        """Add the conditions that a model nearly breaks. Without one, say if there are any."""
        if not self._is_additive:
            return False
        features, readout = self._model.features, self._prover.readout
        n_features = features(self.data.train.rows.subset(slice(1))).data.shape[1]
        found = conditions(features, readout, self._prover.domain, each.claim, n_features, function)
        if found is None:
            return False
        near = np.ones(len(found.rows), dtype=bool)
        if function is not None:
            near = each.is_near_limit(found.rows @ (each.claim.weights @ function.coef))
        if near.any():
            each.add_conditions(found._replace(rows=found.rows[near], points=found.points[near]))
        return function is None or bool(near.any())

    def _add_stencils(self, each: Imposition, function: Function, *candidates: np.ndarray) -> bool:
        stencils = np.concatenate(candidates)
        if not len(stencils):
            return False
        outputs = self._evaluator(function)(stencils.reshape(-1, stencils.shape[2]))
        heights = (outputs @ each.claim.weights).reshape(len(stencils), -1)
        heights = heights - heights[:, :1] * bool(each.claim.order)
        values = (coefficients(each.claim, stencils) * heights).sum(axis=1)
        # Once a round is needed, the points that have left the margin may as well take part.
        near = each.is_near_limit(values).any() & (values > each.aim)
        most = len(candidates[0]) + self._budget.most_added
        return each.add_stencils(np.unique(stencils[near][:most], axis=0), self._encode)

    def _around(self, claim: Claim, points: np.ndarray) -> np.ndarray:
        return stencils_at(self._domain, claim, points, self._budget.widths[claim.order])

    def _random_stencils(self, claim: Claim, count: int) -> np.ndarray:
        """Draw stencils, of which many lie on faces and corners, where models stray furthest."""
        quantiles = self._rng.uniform(-0.2, 1.2, (count, len(self._domain.axes))).clip(0, 1)
        points = self._domain.with_missing(self._domain.at(quantiles), self._rng)
        if claim.axis is not None:
            points[:, claim.axis] = self._domain.at(quantiles)[:, claim.axis]
        return self._around(claim, points)

    def _judge(self, function: Function, monitor: Monitor, *, tighten: bool) -> bool:
        """Reach the verdicts. With `tighten`, ask for more where one falls short, and say so."""
        attempts: dict[tuple[object, ...], Attempt] = {}

        def prove(claim: Claim) -> Attempt:
            attempt = self._prover.prove(function, claim, partial(_show_boxes, monitor))
            return attempts.setdefault(_identity(claim), attempt)

        changed, task = False, self._task
        for name, requirement in self.spec.requirements.items():
            arguments = requirement, self._domain, task.labels, task.n_outputs
            self._verdicts[name], founds = judge(
                *arguments,
                self._evaluator(function),
                prove,
                self._budget.last_evaluations,
                self._rng,
            )
            claims = requirement._claims(*arguments[1:])
            found = {_identity(c): found for c, found in zip(claims, founds, strict=True)}
            for each in (each for each in self._impositions if each.name == name):
                attempt, worst = attempts[_identity(each.claim)], found[_identity(each.claim)]
                each.worst = worst.values.max(initial=-math.inf)
                could_be_proved = len(attempt.suspects) > 0 and self._budget is NETWORK
                each.is_within_reach = not attempt.proved and (
                    could_be_proved or worst.refutes.any()
                )
                if tighten and not attempt.proved and (worst.refutes.any() or not could_be_proved):
                    suspects = self._around(each.claim, attempt.suspects)
                    added = self._add_stencils(each, function, worst.stencils, suspects)
                    changed |= added or (len(suspects) > 0 and each.widen(10.0))
        return changed

    def _rescaled(self, solved: Solved, monitor: Monitor) -> Solved:
        """Shrink a model that the rounds have left just outside bounds on its values."""
        bounds = [each for each in self._impositions if each.claim.order == 0]
        for _ in range(self._budget.n_rescalings if self._task.n_outputs == 1 else 0):
            if not any(each.is_within_reach for each in bounds):
                break
            for each in bounds:
                if each.is_within_reach and each.worst <= each.claim.limit:
                    each.margin *= self._budget.rescaling_growth  # It holds, too narrowly to prove.
            function = solved.solution.function
            excesses = [(each.claim.weights[0], each.aim, each.worst) for each in bounds]
            function = shrunk(function, excesses, function.outputs(self.data.train.rows))
            given = {k: t for k, t in solved.problem.terms.items() if k not in self._keys}
            if not holds(replace(solved.problem, terms=given), output_cache(function)):
                break
            advice = None if math.isnan(solved.solution.bound) else OUT_OF_ROUNDS
            solved = replace(
                solved, solution=replace(solved.solution, function=function, advice=advice)
            )
            self._judge(function, monitor, tighten=False)
        return solved

    def _result(self, solved: Solved) -> Result:
        result = super()._result(solved)
        certificate, warning = (
            replace(result.certificate, verdicts=dict(self._verdicts)),
            result.warning,
        )
        binding, cost_of_margins = self._binding(solved.solution.multipliers)
        if refuted := {k: v for k, v in self._verdicts.items() if v.status == "refuted"}:
            certificate = replace(certificate, status="not_converged", primal=math.inf)
            failures = (f"Constraint {name!r} is {verdict}." for name, verdict in refuted.items())
            warning = " ".join([warning or "The fit did not converge.", *failures, STILL_REFUTED])
        if math.isfinite(certificate.dual):
            dual = certificate.dual - cost_of_margins
            if (
                not certificate.primal - dual <= self.spec.tol * certificate.primal
                and cost_of_margins
            ):
                dual = self._true_bound(solved)
                is_short = certificate.primal - dual > self.spec.tol * certificate.primal
                if certificate.status == "optimal" and is_short:
                    certificate = replace(certificate, _remarks=(*certificate._remarks, NARROWER))
            certificate = replace(certificate, dual=min(dual, certificate.primal))
        by_constraint = {**result.by_constraint, **binding}
        return replace(
            result, certificate=certificate, by_constraint=by_constraint, warning=warning
        )

    def _binding(self, multipliers: Mapping[Key, np.ndarray]) -> tuple[dict[str, Bunch], float]:
        """Return where each requirement binds, and what the margins cost to first order."""
        parts = {
            name: [(np.empty((0, len(self._domain.axes))), np.empty(0))]
            for name in self.spec.requirements
        }
        cost = 0.0
        for key in self.data.imposed.keys() & multipliers.keys():
            each, shape = self._keys[key]
            prices, block = each.prices(shape, multipliers[key]), each.blocks[shape]
            parts[each.name].append((block.points[prices > 0], prices[prices > 0]))
            if prices.any():
                cost += (
                    prices.sum() * (each.claim.limit - each.aim) if block.necessary else math.inf
                )
        binding = {}
        for name, found in parts.items():
            points, prices = map(np.concatenate, zip(*found, strict=True))
            order = np.argsort(-prices, kind="stable")
            binding[name] = Bunch(
                points_=self._domain.rows(points[order]), dual_coef_=prices[order]
            )
        return binding, cost

    def _true_bound(self, solved: Solved) -> float:
        """Return a lower bound for every model that meets the requirements, margin or none."""
        last = self._last
        bound = self._solve_bare(solved.rule, solved.gamma).solution.bound
        self._last = last
        return bound

    def examine(self, tolerance: float | np.ndarray, slack: float) -> bool:
        """Each conflict gives a larger tolerance to try, at which the search finds more points."""
        conflict, factor = None, 1.0
        for _ in range(MOST_TOLERANCES):
            trial = factor * tolerance
            try:
                rule = partial(_given, trial) if np.ndim(trial) else trial
                solved = self._optimize(rule, math.inf, None)
            except InfeasibleToleranceError as error:
                error.smallest_tolerance *= factor if np.ndim(tolerance) else 1.0
                conflict = error
                factor = (
                    NEXT_TOLERANCE
                    * error.smallest_tolerance
                    / (1.0 if np.ndim(tolerance) else tolerance)
                )
                if math.isfinite(factor):
                    continue
            break
        if conflict is not None:
            raise conflict
        is_refuted = any(verdict.status == "refuted" for verdict in self._verdicts.values())
        return not is_refuted and holds(solved.problem, output_cache(solved.solution.function))

    def _points(self, proof: Infeasible) -> dict[str, Table]:
        found: dict[str, list[np.ndarray]] = {}
        for key, index in proof.conflict.rows.items():
            if key in self._keys:
                each, shape = self._keys[key]
                found.setdefault(each.name, []).append(each.blocks[shape].points[index])
        return {k: self._domain.rows(np.unique(np.vstack(v), axis=0)) for k, v in found.items()}


def _given(values: np.ndarray, X: Table, y: Table) -> np.ndarray:
    return values


def _identity(claim: Claim) -> tuple[object, ...]:
    return (*claim.weights, *claim[1:])


def _show_boxes(monitor: Monitor, n_boxes: int, budget: int) -> None:
    monitor({"n_boxes": n_boxes}, 0.0)


MOST_TOLERANCES, NEXT_TOLERANCE = 10, 1.001
OUT_OF_ROUNDS = "The rounds of search ran out, so the model was shrunk into its bounds."
STILL_REFUTED = (
    "The rounds of search ended before the model met it. Loosen it, narrow the domain, or use "
    "model='spline'."
)
NARROWER = (
    "Optimal refers to a narrower problem: to allow a proof, the model keeps a small margin inside "
    "the requirements on the domain, or meets a condition that implies them. The distance to the "
    "best possible is for the requirements themselves."
)
