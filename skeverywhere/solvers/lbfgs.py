"""The full-batch solver for whatever Newton's method cannot take."""

from skeverywhere._core.checks import check_count
from skeverywhere._core.problem import Problem, Solution
from skeverywhere.models.base import Model
from skeverywhere.models.linear import Linear
from skeverywhere.models.network import DEFAULT_CHUNK_SIZE
from skeverywhere.solvers.base import Settings, Solver
from skeverywhere.solvers.training.lagrangian import AugmentedLagrangian, holds
from skeverywhere.solvers.training.start import live_problem, objection_to


class LBFGS(Solver):
    """L-BFGS on the augmented Lagrangian of all rows, with clipped multipliers.

    `solver="auto"` uses it for linear and kernel models with a callable loss or another term that
    is not known to be convex. It also trains networks, without dropout. It proves no lower bound,
    so the status is at best "local".

    The estimator's `max_iter` limits the passes over the rows. A linear model gets 10,000 by
    default, and stops when the objective is stationary and the complementarity is within `tol` of
    it. A network gets 1,000, and may use them all without a warning.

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
        return objection_to(model)

    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        # A network is in float32, and has no end to its small gains.
        exact = isinstance(model, Linear)
        default_passes, passes_per_round, margin = (
            (10_000, 200, 1e-6) if exact else (1000, 50, 1e-2)
        )
        max_passes = settings.max_iter or default_passes
        with live_problem(problem, model, start, settings) as live:
            trainable = live.trainable
            chunk_size = self.chunk_size or trainable.chunk_size or DEFAULT_CHUNK_SIZE
            lagrangian = AugmentedLagrangian(live, chunk_size, margin)
            live.initial_objective()
            converged = False
            for state in lagrangian.rounds(max_passes, passes_per_round):
                stop = settings.report(state.record, state.n_passes / max_passes, trainable.export)
                slack = state.slackness <= settings.tol * abs(state.record["objective"])
                settled = state.is_stationary and (slack or state.is_exhausted)
                converged = settled and holds(trainable.export(), problem)
                if converged or stop or (settled and state.is_exhausted):
                    break
            function, advice = trainable.export(), None
            if not holds(function, problem):
                advice = (
                    "The constraints may be infeasible: check those rows, loosen the constraints "
                    "or give them a finite gamma. Otherwise raise max_iter."
                )
            elif exact and not converged:
                advice = f"L-BFGS stopped after {state.n_passes:,} passes. Raise max_iter or tol."
            return Solution(function, live.multipliers(), state.n_passes, advice=advice)
