"""Fits under requirements on a whole domain, by the exchange method.

Solve on the inequalities so far, a margin inside each limit. Search for the worst points, add them,
and repeat. Once a search finds none, try the proof, and add the points at which that fails.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.objective import holds, objective
from skeverywhere._core.problem import Function, Key, Problem, output_cache
from skeverywhere._core.rows import Table
from skeverywhere._core.verdict import Verdict
from skeverywhere._fitting.compilation import blaming
from skeverywhere._fitting.domain import probes_of
from skeverywhere._fitting.monitor import Monitor
from skeverywhere._fitting.result import Predictor
from skeverywhere._fitting.row_fitter import Bound, Callback, RowFitter
from skeverywhere._fitting.solved import OnDomain, Solved
from skeverywhere._impose import tightest_band  # noqa: F401  It registers itself.
from skeverywhere._impose.construction import Brief, design
from skeverywhere._impose.epigraph import add_binding_points
from skeverywhere._impose.imposition import LAST_EVALUATIONS, Imposition, imposition_of
from skeverywhere._impose.oracle import Oracle
from skeverywhere._impose.rescaling import UNBOUNDED, bounds_values, clipped, clipping_range, shrunk
from skeverywhere._impose.stencils import Stencils
from skeverywhere._verify.judge import judge
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.tolerances import is_quantile

MOST_SHRINKINGS = 4
EPIGRAPH_PERIOD = 6  # Rounds.
MOST_TOLERANCES, NEXT_TOLERANCE = 10, 1.001  # In the search for the smallest one.
UNNOTICED = 1e-9  # Of the targets' spread. A clip that moves no row further changes no optimum.

STOPPED = "A callback ended the rounds of search."
OUT_OF_ROUNDS = "The rounds of search ran out, so the model was shrunk into its bounds."
OUTSIDE_RANGE = "Those rows ask for predictions that Bounded forbids. Loosen one or the other."
STILL_REFUTED = (
    "The rounds of search ended before the model met it. Loosen it, or narrow the domain. An "
    "additive Spline needs the fewest rounds."
)


class Exchange:
    """Solves under a fitter's requirements. Their inequalities carry over along a path."""

    room = NEXT_TOLERANCE - 1

    def __init__(self, fitter: RowFitter) -> None:
        spec, encoder, task = fitter.spec, fitter.data.encoder, fitter.data.train.task
        assert encoder.domain is not None
        self._fitter, prover = fitter, encoder.prover(encoder.domain)
        self._probes = probes_of(spec, encoder.domain, task)
        asked = {
            probe: name
            for name, probes in self._probes.items()
            for probe in probes
            if not (prover.is_held(probe.claim) if probe.claim else prover.is_blind(probe.varied))
        }
        brief = Brief(asked, prover.readout, fitter.problem(math.inf, 0.0), fitter.seed)
        self._design = chosen = design(fitter.model, brief)
        fitter.model = chosen.model
        fitter.shows_solver &= chosen.features is None  # Its rounds are short, and many.
        self._oracle = oracle = Oracle(encoder, task, prover, chosen.features)
        # Limits on values that are not imposed are met by clipping, in every round. Clipping the
        # last model then takes the others beyond the domain.
        ranges = clipping_range(asked), UNBOUNDED
        self._clip_each, self._clip_last = ranges[
            :: 1 if any(map(bounds_values, chosen.met)) else -1
        ]
        self.impositions: list[Imposition] = []
        for probe, name in asked.items():
            with blaming(name):
                self.impositions += (
                    [] if probe in chosen.met else [imposition_of(probe, name, oracle, fitter)]
                )
        self._keys: dict[Key, tuple[Imposition, Hashable]] = {}
        self._resting: list[Imposition] = []
        self._verdicts: dict[str, Verdict] = {}
        self._was_stopped = False
        self._line: Exchange | None = None

    def solve(self, tolerance: Bound, gamma: float, callback: Callback | None = None) -> Solved:
        solved = self.concluded(self.rounds(tolerance, gamma, callback))
        is_costly = any(each.is_costly for each in self.impositions)
        if self._design.may_lose_to_a_line and not (is_costly or self._was_stopped):
            with suppress(InfeasibleToleranceError):
                return self._or_a_line(solved)
        return solved

    def examine(self, tolerance: float | np.ndarray, slack: float) -> bool:
        """Each conflict gives a larger tolerance to try, at which the search finds more points."""
        conflict, factor, per_row = None, 1.0, bool(np.ndim(tolerance))
        for _ in range(MOST_TOLERANCES):
            trial = partial(_given, factor * tolerance) if per_row else factor * tolerance
            try:
                solved = self.rounds(trial, math.inf)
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
        return not _any_refuted(self._verdicts) and self._meets_row_constraints(solved)

    def rounds(self, tolerance: Bound, gamma: float, callback: Callback | None = None) -> Solved:
        """Solve and add points in turn, until the verdicts ask for no more."""
        if is_quantile(tolerance) and not self._fitter.has_errors:
            ordinary = self.rounds(None, 0.0)
            self._fitter.read_errors(ordinary.problem, ordinary.solution.function)
        n_iter, self._was_stopped = 0, False

        def watch(predictor: Callable[[], Predictor] | None) -> bool:
            self._was_stopped = callback is not None and callback(predictor)
            return self._was_stopped

        n_rounds = max([self._oracle.budget.n_rounds, *(e.n_rounds for e in self.impositions)])
        with Monitor("domain", self._fitter.spec.verbose) as monitor:
            self._oracle.prover.scope.progress = lambda n, _: monitor({"n_boxes": n}, 0.0)
            for turn in range(1, n_rounds + 1):
                self._check_room()
                solved = self.solve_inside(tolerance, gamma, callback and watch)
                function, n_iter = solved.solution.function, n_iter + solved.solution.n_iter
                n_points = sum(map(len, self._fitter.imposed.values()))
                monitor({"n_points": n_points}, turn / n_rounds)
                is_last = self._was_stopped or turn == n_rounds
                if not is_last and self._add_violations(function):
                    if turn % EPIGRAPH_PERIOD == 2:
                        self._add_binding_points(solved)
                    continue
                if not self.judge(function, tighten=not is_last):
                    break
            solved = solved.changed(n_iter=n_iter)
            return solved if self._was_stopped else self._shrunk(solved)

    def solve_inside(
        self, tolerance: Bound, gamma: float, callback: Callback | None = None
    ) -> Solved:
        """Solve within the margins, and ask for less for as long as they leave no model."""
        for each in self.impositions:
            each.prepare(self.relaxed)
        while strict := [each for each in self.impositions if each.is_stricter]:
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
                each.loosen()
        return self._solve_bare(tolerance, gamma, callback)

    def relaxed(self, without: Imposition) -> RowFitter:
        """Return the fitter, under what all the other impositions imply."""
        self._impose(bare=True, without=without)
        return self._fitter

    def judge(self, function: Function, *, tighten: bool) -> bool:
        """Reach the verdicts. With `tighten`, ask for more where one falls short, and say so."""
        tightened, oracle = False, self._oracle
        for is_costly in (False, True):
            if tightened or not self._names(is_costly=is_costly):
                continue
            # A costly verdict is reached once, and so must be on the model as it will be clipped.
            subject = oracle.confirmed(function, self._clip_last if is_costly else UNBOUNDED)
            for name in self._names(is_costly=is_costly):
                own = {each.probe: each for each in self.impositions if each.name == name}
                for each in own.values():
                    tightened |= each.check(subject, tighten=tighten)
                probes, budgets = self._probes[name], (each.n_searched for each in own.values())
                budget = min(budgets, default=LAST_EVALUATIONS)
                self._verdicts[name], findings = judge(probes, subject, budget, oracle.rng)
                for probe, finding in zip(probes, findings, strict=True):
                    tightened |= probe in own and own[probe].learn(
                        function, finding, tighten=tighten
                    )
        return tightened

    def concluded(self, solved: Solved) -> Solved:
        """Clip the model of the last round, and add what is known of it on the domain."""
        solved, verdicts = (
            self._clipped(solved),
            {name: self._verdicts[name] for name in self._probes},
        )
        binding, cost = self._binding(solved)
        true_bound = None
        if cost and math.isfinite(solved.solution.bound):
            true_bound = self._true_bound(solved, cost)
        advice = next((each.advice for each in self.impositions if each.advice), STILL_REFUTED)
        warning = " ".join(filter(None, (each.warning for each in self.impositions)))
        found = OnDomain(
            verdicts, binding, true_bound, STOPPED if self._was_stopped else advice, warning
        )
        return replace(solved, on_domain=found)

    def _names(self, *, is_costly: bool) -> list[str]:
        costly = {each.name for each in self.impositions if each.is_costly}
        return [name for name in self._probes if (name in costly) == is_costly]

    def _check_room(self) -> None:
        """Refuse limits that together ask for an equality, unless some also conflict."""
        claims = ((each.probe.claim, each) for each in self.impositions if each.probe.claim)
        rooms = [
            (a.limit + b.limit, repr(first.name), repr(second.name))
            for (a, first), (b, second) in combinations(claims, 2)
            if a.opposes(b) and (first.blocks or second.blocks)
        ]
        if rooms and (tightest := min(rooms))[0] == 0:
            names = " and ".join(dict.fromkeys(tightest[1:]))
            raise ValueError(
                f"The limits of {names} ask for an exact equality, which floating point "
                "cannot meet. Leave a little room between the limits. For a straight effect, use "
                "model='linear'. Along one column, only one class can gain on all the others."
            )

    def _add_violations(self, function: Function) -> bool:
        # One probe may take many rounds. Through those, the probes that held are not searched.
        resting, self._resting = self._resting, []
        awake = (each for each in self.impositions if each not in resting)
        broken = [each for each in awake if each.add_violations(function)]
        broken = broken or [each for each in resting if each.add_violations(function)]
        if broken and self._oracle.features is not None and not self._oracle.is_decidable:
            self._resting = [each for each in self.impositions if each not in broken]
        return bool(broken)

    def _value_bounds(self) -> list[Stencils]:
        stencils = (each for each in self.impositions if isinstance(each, Stencils))
        return [each for each in stencils if bounds_values(each.probe)]

    def _add_binding_points(self, solved: Solved) -> None:
        bounds = [each for each in self._value_bounds() if each.bounds_a_sum and each.blocks]
        if bounds and not math.isnan(solved.solution.bound):
            replaced = {key for key, (each, _) in self._keys.items() if each in bounds}
            problem, function = solved.problem.without(replaced), solved.solution.function
            add_binding_points(problem, function, bounds, self._oracle, self._fitter)

    def _solve_bare(
        self, tolerance: Bound, gamma: float, callback: Callback | None = None
    ) -> Solved:
        """Solve under what the probes imply, and nothing more."""
        for each in self.impositions:
            each.add_witnesses()
        try:
            return self._solve_under(tolerance, gamma, callback, bare=True)
        except InfeasibleToleranceError as error:
            for each in self.impositions:
                if each.name in error.constraints and (better := each.explain(self.relaxed)):
                    raise better from None
            raise

    def _solve_under(
        self, tolerance: Bound, gamma: float, callback: Callback | None, *, bare: bool
    ) -> Solved:
        self._impose(bare=bare)
        solved = self._design.finish(self._fitter.solve(tolerance, gamma, callback), self._oracle)
        if self._clip_each == UNBOUNDED:
            return solved
        return self._advised(
            solved.changed(function=clipped(solved.solution.function, self._clip_each))
        )

    def _impose(self, *, bare: bool, without: Imposition | None = None) -> None:
        known, terms, points = {source: key for key, source in self._keys.items()}, {}, {}
        for each in self.impositions:
            for shape, term in each.terms(bare=bare) if each is not without else ():
                key = known.get((each, shape), (each.name, len(self._keys)))
                self._keys[key] = each, shape
                terms[key], points[key] = term, each.blocks[shape].points
        self._fitter.impose(terms, points)

    def _on_rows(self, solved: Solved) -> Problem:
        return solved.problem.without(self._keys)

    def _meets_row_constraints(self, solved: Solved) -> bool:
        return holds(self._on_rows(solved), output_cache(solved.solution.function))

    def _advised(self, clipped: Solved) -> Solved:
        is_fine = clipped.solution.advice or self._meets_row_constraints(clipped)
        return clipped if is_fine else clipped.changed(advice=OUTSIDE_RANGE)

    def _shrunk(self, solved: Solved) -> Solved:
        """Shrink a model that the rounds have left outside bounds on its values."""
        bounds = self._value_bounds()
        for _ in range(MOST_SHRINKINGS if solved.problem.task.n_outputs == 1 else 0):
            if all(self._verdicts[each.name].status != "refuted" for each in bounds):
                break
            function = solved.solution.function
            excesses = [(each.probe.weights[0], each.aim, each.worst) for each in bounds]
            smaller = solved.changed(
                function=shrunk(function, excesses, function.outputs(self._fitter.data.train.rows)),
                advice=None if math.isnan(solved.solution.bound) else OUT_OF_ROUNDS,
            )
            if not self._meets_row_constraints(smaller):
                break
            solved = smaller
            self.judge(solved.solution.function, tighten=False)
        return solved

    def _clipped(self, solved: Solved) -> Solved:
        if self._clip_last == UNBOUNDED:
            return solved
        function, oracle = solved.solution.function, self._oracle
        subject = oracle.confirmed(function, self._clip_last)
        for name in self._names(is_costly=False):
            self._verdicts[name] = judge(self._probes[name], subject, LAST_EVALUATIONS, oracle.rng)[
                0
            ]
        solved = solved.changed(function=clipped(function, self._clip_last))
        outputs = np.vstack(list(map(function.outputs, self._on_rows(solved).views)))
        if abs(outputs - outputs.clip(*self._clip_last)).max() <= UNNOTICED * oracle.task.spread:
            return solved
        # Rows outside the domain are clipped, and the lower bound is for models that are not.
        return self._advised(solved.changed(bound=math.nan))

    def _binding(self, solved: Solved) -> tuple[dict[str, Bunch], float]:
        """Return where each requirement binds, and what asking for more than it does has cost."""
        domain, cost = self._oracle.domain, 0.0
        parts = {name: [(np.empty((0, len(domain.axes))), np.empty(0))] for name in self._probes}
        for key, multipliers in solved.solution.multipliers.items():
            if key in self._keys and multipliers.any():
                each, shape = self._keys[key]
                prices, block = each.prices(shape, multipliers), each.blocks[shape]
                binds = prices > 0
                parts[each.name].append((block.points[binds], prices[binds] / each.probe.rate))
                cost += prices.sum() * (
                    each.probe.limit - each.aim if block.necessary else math.inf
                )
        binding = {}
        for name, found in parts.items():
            points, prices = map(np.concatenate, zip(*found, strict=True))
            order = np.argsort(-prices, kind="stable")
            binding[name] = Bunch(points_=domain.rows(points[order]), dual_coef_=prices[order])
        return binding, cost

    def _true_bound(self, solved: Solved, cost: float) -> float:
        """Bound the objective of every model that meets the requirements, margin or none."""
        primal, dual = self._objective(solved, self._verdicts), solved.solution.bound - cost
        if primal - dual <= self._fitter.spec.tol * primal < math.inf:
            return dual
        with self._fitter.keeping_start():
            return self._solve_bare(solved.rule, solved.gamma).solution.bound

    def _objective(self, solved: Solved, verdicts: dict[str, Verdict]) -> float:
        if _any_refuted(verdicts):
            return math.inf
        return objective(self._on_rows(solved), solved.solution.function)

    def _or_a_line(self, curved: Solved) -> Solved:
        """Return the best line if that does better. Its proofs are exact, and need no margin."""
        line = self._line = self._line or Exchange(self._fitter.of_lines(self._design.line_scale))
        straight = line.solve(curved.rule, curved.gamma)
        saving = self._objective(curved, self._verdicts) - line._objective(straight, line._verdicts)
        if straight.solution.advice or not saving > self._fitter.spec.tol * curved.solution.bound:
            return curved
        if curved.solution.advice or math.isinf(saving):  # Nothing says that no curve does better.
            straight, true_bound = straight.changed(bound=math.nan), None
        elif (true_bound := curved.on_domain.true_bound) is None:
            true_bound = curved.solution.bound
        return replace(straight, on_domain=straight.on_domain._replace(true_bound=true_bound))


def _any_refuted(verdicts: dict[str, Verdict]) -> bool:
    return any(verdict.status == "refuted" for verdict in verdicts.values())


def _given(values: float | np.ndarray, X: Table, y: Table) -> float | np.ndarray:
    return values
