"""The choice of a solver."""

from typing import Any

from skeverywhere._core.checks import check_choice
from skeverywhere._core.problem import Problem
from skeverywhere._models.base import Model
from skeverywhere._models.linear import Linear
from skeverywhere._solvers.adam import Adam
from skeverywhere._solvers.base import Solver
from skeverywhere._solvers.boosting.solver import Boost
from skeverywhere._solvers.lbfgs import LBFGS
from skeverywhere._solvers.newton.solver import Newton
from skeverywhere._solvers.reweight.solver import Reweight

SOLVERS: dict[str, type[Solver]] = {
    "newton": Newton,
    "lbfgs": LBFGS,
    "adam": Adam,
    "reweight": Reweight,
    "boost": Boost,
}


def candidate_solvers(solver: Any, model: Model) -> tuple[Solver, ...]:
    """Return the solvers that the estimator's `solver` allows, best first."""
    if isinstance(solver, Solver):
        solver._validate()
        return (solver,)
    check_choice("solver", solver, ["auto", *SOLVERS])
    if solver != "auto":
        return (SOLVERS[solver](),)
    # Full-batch training suits linear models; networks do better on batches.
    skipped = None if isinstance(model, Linear) else LBFGS
    return tuple(kind() for kind in SOLVERS.values() if kind is not skipped)


def select_solver(candidates: tuple[Solver, ...], problem: Problem, model: Model) -> Solver:
    """Return the first solver with no objection. Otherwise the objections are the error."""
    objections = []
    for solver in candidates:
        objection = solver._unsupported(problem, model)
        if objection is None:
            return solver
        objections.append(f"\n- {type(solver).__name__.lower()}: {objection}")
    raise ValueError(f"No allowed solver supports this combination.{''.join(objections)}")
