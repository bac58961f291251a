"""The solver's entry: from a problem to a program, and from its outcome to a solution."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.objective import holds, objective
from skeverywhere._core.problem import (
    Feasibility,
    Function,
    Infeasible,
    Key,
    Problem,
    Solution,
    output_cache,
)
from skeverywhere._models.base import Model
from skeverywhere._models.linear import FixedFeatures, Linear, LinearFunction
from skeverywhere._solvers.base import Settings, Solver, ignore_report
from skeverywhere._solvers.newton import targets
from skeverywhere._solvers.newton.active_set import active_set_start
from skeverywhere._solvers.newton.augmented_lagrangian import Ending, Outcome, minimize
from skeverywhere._solvers.newton.cache import Cache
from skeverywhere._solvers.newton.envelopes import dot
from skeverywhere._solvers.newton.far_targets import better, drawn_in
from skeverywhere._solvers.newton.infeasibility import examine
from skeverywhere._solvers.newton.program import Program
from skeverywhere._solvers.newton.schedule import Start
from skeverywhere._solvers.newton.screening import head_start
from skeverywhere._solvers.newton.settings import NewtonSettings
from skeverywhere._solvers.newton.straightening import straighten
from skeverywhere._solvers.newton.systems import DirectSystem

ADVICE = {
    Ending.CERTIFIED: None,
    Ending.INTERRUPTED: "A callback stopped it.",
    Ending.OUT_OF_STEPS: "It ran out of Newton steps: raise max_iter.",
    Ending.STALLED: "Progress stopped at rounding level: raise tol, or alpha.",
}
COLLINEAR = (
    "The columns are so nearly collinear that directions were lost in rounding, and nothing can be "
    "proved without them. Scale the columns, use fewer or an orthogonal basis, or raise alpha."
)
NO_ROOM = (
    "The hard constraints were neither met nor proved to conflict, so they leave next to no room. "
    "Loosen them, or use a finite gamma. Monotonic steps that undo each other call for Invariance."
)
CANCELLATION = (
    "The predictions are sums of large terms that cancel, and lose their digits. Centre any column "
    "with a large offset, or raise alpha or tol."
)


class Newton(Solver):
    """Solves convex problems with a `Linear` model exactly, and proves it."""

    _needs_float64 = True
    _proves_infeasibility = True

    def __init__(self, settings: NewtonSettings = NewtonSettings()) -> None:  # noqa: B008
        self.settings = settings

    def _unsupported(self, problem: Problem, model: Model) -> str | None:
        if not isinstance(model, Linear):
            return "it needs a linear or kernel model; use solver='auto'"
        if not all(term.loss.convex for term in problem.terms.values()):
            return "callables and kl='reverse' are not known to be convex; use solver='lbfgs'"
        return None

    @torch.inference_mode()
    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        if parts := targets.split(problem):
            return self._solve_apart(parts, _fixed(model, problem, settings), start, settings)
        if start is not None and isinstance(start.cache, Cache):
            cache = start.cache.covering(problem)
        else:
            cache = self._cache(problem, model, settings)
        solution = _solve_in(cache, problem, start, settings)
        nearer = drawn_in(problem, self.settings.farthest_target)
        if nearer is None or solution.advice == ADVICE[Ending.INTERRUPTED]:
            return solution
        unwatched = replace(settings, report=ignore_report, is_watched=False)
        return better(problem, solution, _solve_in(cache, nearer, None, unwatched))

    def _solve_apart(
        self, parts: list[Problem], model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        # One target's model is of no use to a callback.
        quiet = replace(settings, report=lambda record, done, _=None: settings.report(record, done))
        pairs = zip(parts, targets.starts(start, len(parts)), strict=True)
        try:
            return targets.joined([self._solve(part, model, at, quiet) for part, at in pairs])
        except Infeasible as first:  # A later target may need a larger factor.
            worst = targets.hardest([self._examine(part, model, settings) for part in parts])
            raise Infeasible(worst.conflict or first.conflict) from None

    @torch.inference_mode()
    def _examine(self, problem: Problem, model: Model, settings: Settings) -> Feasibility:
        if parts := targets.split(problem):
            model = _fixed(model, problem, settings)
            return targets.hardest([self._examine(part, model, settings) for part in parts])
        problem = replace(problem, alpha=0.0, is_auxiliary=True)
        return examine(problem, self._cache(problem, model, settings))

    def _cache(self, problem: Problem, model: Model, settings: Settings) -> Cache:
        assert isinstance(model, Linear)
        features = model._fit_features(problem, settings.seed)
        return Cache(problem, features, settings.device, self.settings)


def _fixed(model: Model, problem: Problem, settings: Settings) -> FixedFeatures:
    assert isinstance(model, Linear)
    return FixedFeatures(model._fit_features(problem, settings.seed))


def _solve_in(
    cache: Cache, problem: Problem, start: Solution | None, settings: Settings
) -> Solution:
    straight, slopes = straighten(problem)
    program = cache.program(straight)
    max_iter = (None if settings.preliminary else settings.max_iter) or cache.settings.max_iter

    def observe(record: dict[str, float], theta: Tensor) -> bool:
        done = _decades_done(record["gap"], record["objective"], settings.tol)
        return settings.report(record, done, lambda: cache.function(theta))

    @functools.cache
    def nearest_to_feasible() -> Function:
        conflict, nearest = examine(problem, cache, cache.settings.conflict_work)
        if conflict:
            raise Infeasible(conflict)
        return nearest

    system = cache.system(program)
    local = system if isinstance(system, DirectSystem) and program.group.size == 1 else None
    if local and not settings.needs_proof and start is None and _is_easy(program):
        theta = cache.parameters(None)
        if all(part.envelope.loss.quadratic for part in program.parts):
            theta = local.cost_model(theta, program.outputs(theta)).minimizer()
        else:
            guess = head_start(program, system, Start.cold(program, theta), settings.tol)
            unproved = replace(program, stated=())
            theta = minimize(unproved, system, guess, settings.tol, max_iter, observe).theta
        return Solution(cache.function(theta), {}, n_iter=0, cache=cache)

    def first_iterate() -> Start:
        guess = _first_guess(program, cache, start, slopes)
        # A user who watches the steps, or allows few, would not expect one that does all the work.
        solved = None
        if local and not settings.is_watched and max_iter >= cache.settings.fewest_qp_steps:
            solved = active_set_start(program, local, guess.theta, settings.tol, cache.path)
        return solved or head_start(program, system, guess, settings.tol)

    diverged = nearest_to_feasible if problem.hard else None
    outcome = minimize(program, system, first_iterate(), settings.tol, max_iter, observe, diverged)
    function, advice = cache.function(outcome.theta), ADVICE[outcome.ending]
    # A fit that the user cut short stays as it is.
    is_stuck = outcome.ending is Ending.STALLED or outcome.n_iter == cache.settings.max_iter
    lacks_room = False
    if is_stuck and not holds(problem, output_cache(function)):
        function = _best_between(problem, function, nearest_to_feasible())
        lacks_room = not holds(problem, output_cache(function))
        advice = NO_ROOM if lacks_room else advice
    elif is_stuck or _is_blurred(problem, function, outcome, settings.tol):
        # The margin for rounding is a worst case, and a large ρ blurs the bound. Try without both.
        bare = replace(program, settings=replace(cache.settings, noise_factor=0.0))
        resume = outcome.resume._replace(relative_rho=cache.settings.warm_relative_rho)
        again = minimize(bare, system, resume, settings.tol, cache.settings.retry_steps)
        function = _best_between(problem, cache.function(again.theta), function)
        if again.proof.bound > outcome.proof.bound:
            outcome = outcome._replace(proof=again.proof, multipliers=again.multipliers)
    if is_stuck and not cache.basis.faithful:
        advice = COLLINEAR
    elif is_stuck and cache.basis.rounding(outcome.theta) > 1e-10 * problem.task.spread:
        advice = CANCELLATION
    multipliers = {
        part.key: (mu.ravel().cpu() / slopes.get(part.key, 1.0)).numpy()
        for part, mu in zip(program.parts, outcome.multipliers, strict=True)
        if mu is not None and part.tolerance is not None
    }
    n_iter, bound = outcome.n_iter, outcome.proof.bound
    return Solution(
        function, multipliers, n_iter, bound, advice, lacks_room=lacks_room, cache=cache
    )


def _is_easy(program: Program) -> bool:
    """Say whether it is so well conditioned that its solution can be known without a proof.

    That saves a fifth of a small default fit, whose ordinary fit only sets the tolerance.
    """
    is_free = not any(part.envelope.gamma for part in program.parts)
    has_one_minimum = program.basis.is_tame and not program.scales.logits
    return is_free and has_one_minimum and len(program.designs) == 1


def _is_blurred(problem: Problem, function: Function, outcome: Outcome, tol: float) -> bool:
    """Say whether a certified solve has settled for more than `tol`, because of rounding."""
    wanted = tol * outcome.primal
    if outcome.ending is not Ending.CERTIFIED or outcome.rounding <= wanted / 10:
        return False
    gap = objective(problem, function) - outcome.proof.bound
    negligible = 1e-14 if problem.task.outputs_are_predictions else 1e-15
    is_near_miss = wanted < gap <= 10 * wanted
    return is_near_miss or gap > 10 * wanted + negligible * problem.task.unit


def _best_between(problem: Problem, start: LinearFunction, end: Function) -> LinearFunction:
    """Return the best model on the way from `start` to `end`, or `start` if none is feasible."""
    assert isinstance(end, LinearFunction)

    def at(share: float) -> LinearFunction:
        coef = (1 - share) * start.coef + share * end.coef
        intercept = (1 - share) * start.intercept + share * end.intercept
        return replace(start, coef=coef, intercept=intercept)

    def best(shares: Iterable[float]) -> float:
        return min(dict.fromkeys(shares), key=lambda share: objective(problem, at(share)))

    coarse = best([0.0, *np.logspace(-12, -2, 6), *np.logspace(-1.5, 0, 7)])
    return at(best(coarse * np.logspace(0, -2, 13)))


def _first_guess(
    program: Program, cache: Cache, start: Solution | None, slopes: Mapping[Key, Tensor]
) -> Start:
    cold = Start.cold(program, cache.parameters(None))
    if start is None:
        return cold
    theta = program.group.broadcast(cache.parameters(start.function))
    # A model of data on another scale is far worse than none.
    is_foreign = start.cache is None
    worst = cache.settings.worst_warm_start
    if is_foreign and not _mean_loss(program, theta) <= worst * _mean_loss(program, cold.theta):
        return cold
    known = {
        key: (torch.tensor(values) * slopes.get(key, 1.0)).unsqueeze(1).to(cache.device)
        for key, values in start.multipliers.items()
    }
    multipliers = [known.get(part.key) for part in program.parts]
    if not known:
        return cold._replace(theta=theta)
    return Start(cache.extrapolate(theta), multipliers, cache.settings.warm_relative_rho)


def _mean_loss(program: Program, theta: Tensor) -> float:
    outputs, total = program.outputs(theta), 0.0
    for part in program.parts:
        losses = part.envelope.loss.value(outputs[part.source], part.envelope.target)
        total += dot(part.envelope.weight, losses.abs()) / part.natural_loss
    return program.group.total(total)


def _decades_done(gap: float, primal: float, tol: float) -> float:
    """Return the share of the decades between a relative gap of 1 and `tol` that are behind."""
    if gap <= tol * primal:
        return 1.0
    return math.log(gap / primal, max(tol, 1e-16)) if gap < primal else 0.0
