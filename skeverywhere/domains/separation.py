"""Finds the inequalities that a model breaks, and reaches the verdicts on it."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from skeverywhere._core.claim import Attempt, Claim, Readout
from skeverywhere._core.problem import Function
from skeverywhere._core.rows import CPU, DenseRows, FeatureRows, Rows
from skeverywhere._core.tasks import Task
from skeverywhere._core.verdict import Verdict
from skeverywhere._fitting.encoder import Encoder
from skeverywhere.domains.approximation import Approximation
from skeverywhere.domains.imposition import Imposition
from skeverywhere.domains.judge import Subject, judge
from skeverywhere.domains.proofs.additive import conditions
from skeverywhere.domains.proofs.branch_and_bound import Progress
from skeverywhere.domains.proofs.polynomial import check_provable
from skeverywhere.domains.prover import ADDITIVE, Prover
from skeverywhere.domains.search import estimates, search, stencils_at
from skeverywhere.models.linear import FeatureMap, LinearFunction
from skeverywhere.models.polynomial import ChebyshevFeatures
from skeverywhere.requirements import Approximates, Requirement


class Budget(NamedTuple):
    """The limits of the loop, and the margins and widths that suit a kind of model."""

    n_rounds: int
    margin: float  # Inside a claim, relative to the target's spread over the axis.
    widths: tuple[float, float, float]  # Of a stencil of each order, relative to the axis.
    n_first_points: int = 0


MARGIN_GROWTH = 1.2  # In each round that still finds points.
N_SAMPLES, MOST_ADDED = 1000, 200  # Of the random stencils in a round.
N_NEARBY, NEARBY = 100, 0.3  # Stencils around the worst one, within this share of each axis.
ROUND_EVALUATIONS, LAST_EVALUATIONS = 4000, 50_000  # The last is for a requirement with no proof.
LINEAR = Budget(60, 1e-3, (0.0, 1e-5, 1e-3))
NETWORK = Budget(4, 2e-2, (0.0, 2e-2, 1e-1), n_first_points=256)  # A round is a whole training.
NETWORK_APPROXIMATION_ROUNDS, NETWORK_APPROXIMATION_MARGIN = 10, 0.3
# Linear and spline models have exact proofs, which need room for rounding alone.
EXACT_MARGINS = (1e-10, 1e-10, 1e-9)
CURVE_MARGIN = 1e-6  # For a spline's values, whose extremes move from round to round.


class Separation:
    """The separation oracle of the exchange method, for a network or for fixed `features`."""

    def __init__(self, encoder: Encoder, task: Task, features: FeatureMap | None) -> None:
        assert encoder.domain is not None
        self._encoder, self._task, self._features = encoder, task, features
        self.domain, self.prover = encoder.domain, Prover(encoder, encoder.domain)
        self.budget = NETWORK if features is None else LINEAR
        self._is_exact = isinstance(features, ADDITIVE) and isinstance(self.prover.readout, Readout)
        self.impositions: list[Imposition] = []
        self.additive_bounds: list[Imposition] = []
        self.approximations: dict[str, Approximation] = {}
        self._direct: set[Imposition] = set()  # Conditions on the weights stand for these.
        self._resting: list[Imposition] = []
        self._attempts: tuple[Function | None, dict[tuple[object, ...], Attempt]] = None, {}
        # Not the fit's own seed, so that a convex fit is the same every time.
        self._rng = np.random.default_rng(0)

    def claims(self, requirement: Requirement) -> list[Claim]:
        task = self._task
        return requirement._under(task.link)._claims(self.domain, task.labels, task.n_outputs)

    def impose(self, name: str, claim: Claim) -> None:
        """Take on a claim, with the inequalities that are known before any solve."""
        if isinstance(self._features, ChebyshevFeatures):
            check_provable(self._features)
        each = Imposition(name, claim, self.domain, self._task)
        self.impositions.append(each)
        each.set_margin(self.budget.margin)
        effects = getattr(self._features, "effects", ())
        if self._add_conditions(each, None):
            self._direct.add(each)
            each.set_margin(EXACT_MARGINS[claim.order])
        elif self._is_exact and not claim.order and all(len(e.inputs) == 1 for e in effects):
            each.set_margin(CURVE_MARGIN if effects else EXACT_MARGINS[0])
            self.additive_bounds.append(each)
        if count := self.budget.n_first_points:
            each.add_stencils(self._random_stencils(claim, count), self.encode)

    def approximate(self, name: str, requirement: Approximates) -> None:
        """Take on a function, with the points at which it is known."""
        each = Approximation(
            name, requirement, self.domain, self._task, self.encode, self._features is not None
        )
        if self._features is None:
            self.budget = NETWORK._replace(n_rounds=NETWORK_APPROXIMATION_ROUNDS)
            each.set_margin(NETWORK_APPROXIMATION_MARGIN)
        self.impositions.append(each)
        self.approximations[name] = each

    def check_room(self) -> None:
        """Refuse claims that together ask for an equality, unless some also conflict."""
        rooms = [
            (a.claim.limit + b.claim.limit, repr(a.name), repr(b.name))
            for a, b in combinations(self.impositions, 2)
            if a.claim[1:3] == b.claim[1:3] and not (a.claim.weights + b.claim.weights).any()
            if a.blocks or b.blocks
        ]
        if rooms and (tightest := min(rooms))[0] == 0:
            names = " and ".join(dict.fromkeys(tightest[1:]))
            raise ValueError(
                f"The limits of {names} ask for an exact equality, which floating point "
                "cannot meet. Leave a little room between the limits. For a straight effect, use "
                "model='linear'. Along one column, only one class can gain on all the others."
            )

    def loosen(self, each: Imposition) -> None:
        """Ask for less, since a sufficient condition or the margin has left no feasible model."""
        if each.drop_sufficient():
            self._direct.discard(each)
            each.set_margin(self.budget.margin)
        else:
            each.narrow()

    def add_witnesses(self) -> None:
        """Back each sufficient condition with a point of the domain, which can prove a conflict."""
        for each in self.impositions:
            if len(points := each.sufficient_points()):
                each.add_stencils(np.unique(self._around(each.claim, points), axis=0), self.encode)

    def add_violations(self, function: Function) -> bool:
        """Add the points that a light search finds too near a limit. Say whether there were any."""
        add = partial(self._add_violations, function)
        # One claim may take many rounds. Through those, the claims that held are not searched.
        resting, self._resting = self._resting, []
        if not (broken := [each for each in self.impositions if each not in resting and add(each)]):
            broken = [each for each in resting if add(each)]
        if broken and self._features is not None and not self._is_exact:
            self._resting = [each for each in self.impositions if each not in broken]
        return bool(broken)

    def _add_violations(self, function: Function, each: Imposition) -> bool:
        evaluate = partial(self._evaluate, function)
        if isinstance(each, Approximation):
            return each.add_violations(evaluate)
        if each in self._direct:
            is_proved = self.attempt(function, each.claim).proved
            return not is_proved and self._add_conditions(each, function)
        if self._is_exact:  # The proof is cheaper than a search.
            suspects = self.attempt(function, each.claim).suspects
            return self._add_stencils(each, function, self._around(each.claim, suspects))
        found = search(evaluate, self.domain, each.claim, ROUND_EVALUATIONS, self._rng).stencils
        samples = (
            self._stencils_near(each.claim, found),
            self._random_stencils(each.claim, N_SAMPLES),
        )
        if added := self._add_stencils(each, function, found, *samples):
            each.widen(MARGIN_GROWTH)  # Between its points the model bulges, by less and less.
        return added

    def judge(
        self,
        requirements: Mapping[str, Requirement],
        function: Function,
        progress: Progress,
        *,
        tighten: bool,
    ) -> tuple[dict[str, Verdict], bool]:
        """Reach the verdicts. With `tighten`, ask for more where one falls short, and say so."""
        prove = partial(self.attempt, function, progress=progress)
        verdicts, tightened, task = {}, False, self._task
        evaluate = partial(self._evaluate, function)
        for name, requirement in requirements.items():
            if name in self.approximations:
                continue
            linked = requirement._under(task.link)
            subject = Subject(linked, self.domain, task.labels, task.n_outputs, evaluate)
            verdicts[name], founds = judge(subject, prove, LAST_EVALUATIONS, self._rng)
            by_claim = dict(zip(map(_identity, self.claims(requirement)), founds, strict=True))
            for each in (each for each in self.impositions if each.name == name):
                attempt, found = prove(each.claim), by_claim[_identity(each.claim)]
                each.worst = found.values.max(initial=-math.inf)
                if tighten and not attempt.proved:
                    suspects = self._around(each.claim, attempt.suspects)
                    added = self._add_stencils(each, function, found.stencils, suspects)
                    tightened |= added or (len(suspects) > 0 and each.widen(10.0))
        # A function's evaluations may be costly, so they wait until all else holds.
        for name, each in ({} if tightened else self.approximations).items():
            verdicts[name], added = each.judge(evaluate, tighten=tighten)
            tightened |= added
        return {name: verdicts[name] for name in requirements if name in verdicts}, tightened

    def attempt(
        self, function: Function, claim: Claim, progress: Progress | None = None
    ) -> Attempt:
        """Try a proof, once for each model."""
        if self._attempts[0] is not function:
            self._attempts = function, {}
        attempts, key = self._attempts[1], _identity(claim)
        if key not in attempts:
            attempts[key] = self.prover.prove(function, claim, progress)
        return attempts[key]

    def _evaluate(self, function: Function, points: np.ndarray) -> np.ndarray:
        return function.outputs(self._inputs(points))

    def _inputs(self, points: np.ndarray) -> Rows:
        if self._encoder.reads_points_of(self.domain):
            return DenseRows(points)
        return self._encoder(self.domain.rows(points), warn=False)

    def encode(self, points: np.ndarray) -> Rows:
        rows = self._inputs(points)
        if self._features is None:
            return rows
        return FeatureRows(self._features(rows).take(slice(None), CPU).numpy())

    def _add_conditions(self, each: Imposition, function: Function | None) -> bool:
        """Add the conditions that a model nearly breaks. Without one, say if there are any."""
        features, readout = self._features, self.prover.readout
        if not (self._is_exact and each.claim.order):
            return False
        assert features is not None and isinstance(readout, Readout)
        assert isinstance(function, LinearFunction | None)
        n_features = getattr(features, "size", len(readout.base))
        domain, tabulate = self.prover.domain, self.prover.tabulate
        found = conditions(features, readout, domain, each.claim, n_features, function, tabulate)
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
        values = estimates(partial(self._evaluate, function), each.claim, stencils)
        # Once a round is needed, the points that have left the margin may as well take part.
        near = each.is_near_limit(values).any() & (values > each.aim)
        most = len(candidates[0]) + MOST_ADDED
        return each.add_stencils(np.unique(stencils[near][:most], axis=0), self.encode)

    def _around(self, claim: Claim, points: np.ndarray) -> np.ndarray:
        return stencils_at(self.domain, claim, points, self.budget.widths[claim.order])

    def _stencils_near(self, claim: Claim, worst: np.ndarray) -> np.ndarray:
        """Draw stencils around the worst. Held at those alone, a peak would only move aside."""
        points = np.resize(worst[:1, 0], (N_NEARBY * len(worst[:1]), len(self.domain.axes)))
        reach = self._rng.uniform(0, NEARBY, (len(points), 1)) * (
            self.domain.high - self.domain.low
        )
        return self._around(claim, points + reach * self._rng.uniform(-1, 1, points.shape))

    def _random_stencils(self, claim: Claim, count: int) -> np.ndarray:
        """Draw stencils, of which many lie on faces and corners, where models stray furthest."""
        quantiles = self._rng.uniform(-0.2, 1.2, (count, len(self.domain.axes))).clip(0, 1)
        points = self.domain.with_missing(self.domain.at(quantiles), self._rng)
        if claim.axis is not None:
            points[:, claim.axis] = self.domain.at(quantiles)[:, claim.axis]
        return self._around(claim, points)


def _identity(claim: Claim) -> tuple[object, ...]:
    return (*claim.weights, *claim[1:])
