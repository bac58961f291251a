"""The solver's entry: from a problem to a program, and from its outcome to a solution."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from skeverywhere._core.problem import Infeasible, Key, Problem, Solution
from skeverywhere.models.base import Model
from skeverywhere.models.linear import Linear
from skeverywhere.solvers.base import Settings, Solver
from skeverywhere.solvers.newton.augmented_lagrangian import Ending, minimize
from skeverywhere.solvers.newton.envelopes import dot
from skeverywhere.solvers.newton.infeasibility import find_conflict
from skeverywhere.solvers.newton.program import Program
from skeverywhere.solvers.newton.schedule import Start
from skeverywhere.solvers.newton.screening import head_start
from skeverywhere.solvers.newton.straightening import straighten
from skeverywhere.solvers.newton.workspace import Workspace

DEFAULT_MAX_ITER = 1000
WARM_SHARPNESS = 30.0  # A like problem's solution is close enough for a narrow band of active rows.

ADVICE = {
    Ending.CERTIFIED: None,
    Ending.INTERRUPTED: "A callback stopped it.",
    Ending.OUT_OF_STEPS: "It ran out of Newton steps: raise max_iter.",
    Ending.STALLED: (
        "Progress stopped at rounding level. If hard constraints leave almost no room, loosen them "
        "or use a finite gamma; Monotonic steps that undo each other leave none, and call for "
        "Invariance. If a column has a large offset, centre it; if columns are nearly collinear, "
        "raise alpha. Otherwise raise tol."
    ),
}


class Newton(Solver):
    """Solves convex problems with linear and kernel models exactly, and proves it."""

    _needs_float64 = True
    _proves_infeasibility = True

    def _unsupported(self, problem: Problem, model: Model) -> str | None:
        if not isinstance(model, Linear):
            return "it needs a linear or kernel model; use solver='auto'"
        if not all(term.loss.convex for term in problem.terms.values()):
            return "callables and kl='reverse' are not known to be convex; use solver='lbfgs'"
        return None

    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        assert isinstance(model, Linear)
        with torch.inference_mode():
            workspace = start.workspace if start is not None else None
            if not isinstance(workspace, Workspace):
                features = model._fit_features(problem, settings.seed)
                views = {rows: features(rows) for rows in problem.views}
                workspace = Workspace(
                    problem, features, views, settings.fit_intercept, settings.device
                )
            return _solve_in(workspace, problem, start, settings)


def _solve_in(
    workspace: Workspace, problem: Problem, start: Solution | None, settings: Settings
) -> Solution:
    straight, slopes = straighten(problem)
    program = workspace.space.program(straight)
    max_iter = (None if settings.preliminary else settings.max_iter) or DEFAULT_MAX_ITER

    def observe(record: dict[str, float], theta: Tensor) -> bool:
        done = _decades_done(record["gap"], record["objective"], settings.tol)
        return settings.report(record, done, lambda: workspace.function(theta))

    def check_feasibility() -> None:
        if conflict := find_conflict(problem, workspace):
            raise Infeasible(conflict)

    hard = any(term.hard for term in problem.terms.values())
    system = workspace.system(program)
    outcome = minimize(
        program,
        system,
        head_start(program, system, _first_guess(program, workspace, start, slopes), settings.tol),
        settings.tol,
        max_iter,
        observe,
        check_feasibility if hard else None,
    )
    multipliers = {
        part.key: (mu.ravel().cpu() / slopes.get(part.key, 1.0)).numpy()
        for part, mu in zip(program.parts, outcome.multipliers, strict=True)
        if mu is not None and part.tolerance is not None
    }
    return Solution(
        workspace.function(outcome.theta),
        multipliers,
        outcome.n_iter,
        outcome.proof.bound,
        outcome.rounding,
        ADVICE[outcome.ending],
        workspace=workspace,
    )


def _first_guess(
    program: Program, workspace: Workspace, start: Solution | None, slopes: Mapping[Key, Tensor]
) -> Start:
    cold = Start(workspace.parameters(None), [None] * len(program.parts))
    if start is None:
        return cold
    theta = workspace.parameters(start.function)
    # A model of data on another scale is far worse than none.
    is_foreign = start.workspace is not workspace
    if is_foreign and not _mean_loss(program, theta) <= 1e3 * _mean_loss(program, cold.theta):
        return cold
    known = {
        key: (torch.tensor(values) * slopes.get(key, 1.0)).unsqueeze(1).to(workspace.device)
        for key, values in start.multipliers.items()
    }
    multipliers = [known.get(part.key) for part in program.parts]
    if not known:
        return Start(theta, multipliers)
    return Start(workspace.extrapolate(theta), multipliers, WARM_SHARPNESS)


def _mean_loss(program: Program, theta: Tensor) -> float:
    outputs, total = program.outputs(theta), 0.0
    for part in program.parts:
        losses = part.envelope.loss.value(outputs[part.source], part.envelope.target)
        total += dot(part.envelope.weight, losses.abs()) / part.natural_loss
    return program.group.total(total)


def _decades_done(gap: float, objective: float, tol: float) -> float:
    """Return the share of the decades between a relative gap of 1 and `tol` that are behind."""
    if gap <= tol * objective:
        return 1.0
    return math.log(gap / objective, max(tol, 1e-16)) if gap < objective else 0.0
