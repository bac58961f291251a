"""The full-batch solver for whatever Newton's method cannot take."""

import warnings

import torch

from skeverywhere._core.checks import check_count
from skeverywhere._core.problem import Problem, Solution
from skeverywhere._models.base import Model
from skeverywhere._models.linear import Linear
from skeverywhere._models.mlp import MLP
from skeverywhere._models.network import DEFAULT_CHUNK_SIZE
from skeverywhere._solvers.base import Settings, Solver
from skeverywhere._solvers.training.lagrangian import STOPPED, AugmentedLagrangian, finish
from skeverywhere._solvers.training.start import live_problem, objection_to
from skeverywhere._solvers.training.terms import LiveProblem

LINEAR_PASSES, NETWORK_PASSES = 10_000, 1000
NOT_RESTORED = (
    "A search for any model within the constraints failed too, so they may be infeasible: check "
    "those rows, loosen the constraints or give them a finite gamma."
)


class LBFGS(Solver):
    """L-BFGS on the augmented Lagrangian of all rows, with clipped multipliers.

    `solver="auto"` uses it for linear, spline, polynomial and kernel models with a callable loss or
    another term that is not known to be convex. It also trains networks, in evaluation mode. It
    proves no lower bound, so the status is at best "local".

    The estimator's `max_iter` limits the passes over the rows. A linear model gets 10,000 by
    default, and stops when the objective is stationary and the complementarity is within `tol` of
    it. A network gets 1,000, and uses them all without a warning; it may take as many again to
    meet hard constraints. Where those still fail, it moves to a nearby model that meets them.

    Parameters
    ----------
    chunk_size : int, default=None
        The number of rows to evaluate at once. It bounds the memory, and does not change the
        method. By default it follows the model's width, and is 256 for a user's module.

    See Also
    --------
    Adam : Mini-batch training.

    Examples
    --------
    >>> import torch
    >>> from skeverywhere import LBFGS, PointwiseConstrainedRegressor
    >>> def cauchy(output, y):
    ...     return torch.log1p((output - y) ** 2)
    >>> model = PointwiseConstrainedRegressor(None, loss=cauchy, solver=LBFGS())
    >>> model.fit([[0], [1], [2], [3], [4]], [0, 1, 50, 3, 4]).coef_.round(2)
    array([1.])
    """

    _needs_float64 = True

    def __init__(self, chunk_size: int | None = None) -> None:
        self.chunk_size = chunk_size

    def _validate(self) -> None:
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)

    def _unsupported(self, problem: Problem, model: Model) -> str | None:
        if isinstance(model, MLP) and model.dropout:
            return "dropout needs batches; use 'adam', or MLP(dropout=0)"
        return objection_to(model)

    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        with live_problem(problem, model, start, settings) as live:
            chunk_size = self.chunk_size or live.trainable.chunk_size or DEFAULT_CHUNK_SIZE
            lagrangian = AugmentedLagrangian(live, chunk_size)
            live.initial_objective()
            if isinstance(model, Linear):
                max_passes = settings.max_iter or LINEAR_PASSES
                advice = _converge(live, lagrangian, max_passes, settings)
            else:
                max_passes = settings.max_iter or NETWORK_PASSES
                advice = None
                if not _descend(live, lagrangian, max_passes, settings):
                    advice = None if live.holds() else STOPPED
                elif not live.holds():
                    finish(live, chunk_size, max_passes, settings.report)
            if advice != STOPPED and not _restore(live, lagrangian, max_passes):
                advice = f"{advice or ''} {NOT_RESTORED}".lstrip()
            n_passes = min(lagrangian.n_passes, max_passes)
            return Solution(live.trainable.export(), live.multipliers(), n_passes, advice=advice)


def _restore(live: LiveProblem, lagrangian: AugmentedLagrangian, max_passes: int) -> bool:
    """Make the hard constraints hold at any cost in the objective, and say whether they do."""
    trainable, trained = live.trainable, live.trainable.position()
    for margin in (1e-6, 1e-4, 1e-2):
        if live.holds():
            return True
        lagrangian.restore(min(max_passes, 300), margin)
    if live.holds():
        return True
    # Constraints that leave no room, such as steps that undo each other, still admit a constant.
    trainable.move_to(torch.zeros_like(trained))
    if live.holds():
        warnings.warn("Only a constant model was found to meet the hard constraints.", stacklevel=2)
        return True
    trainable.move_to(trained)
    return False


def _converge(
    live: LiveProblem, lagrangian: AugmentedLagrangian, max_passes: int, settings: Settings
) -> str | None:
    """Solve a linear model to `tol`, or say why not."""
    # L-BFGS underestimates what is left to gain, so each round goes well below tol.
    rtol = max(1e-6 * settings.tol, 1e-15)
    while (left := max_passes - lagrangian.n_passes) > 0:
        is_stationary = lagrangian.run_round(min(200, left), margin=1e-6, rtol=rtol)
        record = live.summary()
        stop = settings.report(record, lagrangian.n_passes / max_passes, live.snapshot)
        is_complementary = lagrangian.is_complementary(record["objective"], settings.tol)
        if is_stationary and (lagrangian.is_at_limit or (is_complementary and live.holds())):
            return None
        if stop:
            return STOPPED
        lagrangian.increase_rho()
    return f"L-BFGS was still moving after {max_passes:,} passes. Raise max_iter, tol or alpha."


def _descend(
    live: LiveProblem, lagrangian: AugmentedLagrangian, max_passes: int, settings: Settings
) -> bool:
    """Spend the passes on a network, and return whether no callback stopped that.

    ρ stays small, since a network gains to the last pass, and a large ρ would slow that down.
    """
    length = min(max(max_passes // 20, 5), 50)
    while (left := max_passes - lagrangian.n_passes) > 0:
        is_stationary = lagrangian.run_round(min(length, left), live.trainable.margin, rtol=1e-9)
        record = live.summary()
        if settings.report(record, lagrangian.n_passes / max_passes, live.snapshot):
            return False
        if is_stationary and lagrangian.is_complementary(record["objective"], settings.tol):
            break
        lagrangian.rescale()
    return True
