"""Mehrotra's predictor-corrector method, for a dense linear program of few variables."""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from skeverywhere.solvers.newton.settings import NewtonSettings

SLACK_CHARGE = 1e-4


def least_last_variable(
    matrix: Tensor, limits: Tensor, settings: NewtonSettings
) -> tuple[Tensor, Tensor]:
    """Minimise x[-1] subject to matrix·x ≤ limits. Return x and the prices, both only nearly right.

    The limits that bind should be of order 1.
    """
    norms = matrix.norm(dim=1)
    norms = norms.masked_fill(norms == 0, 1.0)
    A, b = matrix / norms.unsqueeze(1), (limits / norms).clamp(max=settings.largest_limit)
    x, cost, slack = A.new_zeros(A.shape[1]), A.new_zeros(A.shape[1]), b.abs() + 1
    prices, cost[-1] = 1 / slack, 1.0
    for _ in range(settings.max_interior_steps):
        gap, infeasibility = prices @ slack, A @ x + slack - b
        if gap < settings.interior_gap and (infeasibility / (b.abs() + 1)).abs().max() < 1e-11:
            break
        # A ridge that fades with the gap keeps x from running off where the rows leave it free.
        ridge = settings.interior_ridge * gap / len(b)
        steps = _NewtonEquation(
            A, slack, prices, infeasibility, prices @ A + cost + ridge * x, ridge
        )
        _, d_slack, d_prices = steps.towards(torch.zeros_like(b))
        lengths = _longest(slack, d_slack), _longest(prices, d_prices)
        shrinking = (slack + lengths[0] * d_slack) @ (prices + lengths[1] * d_prices) / gap
        dx, d_slack, d_prices = steps.towards(shrinking**3 * gap / len(b) - d_slack * d_prices)
        if not dx.isfinite().all():
            break
        primal, dual = 0.995 * _longest(slack, d_slack), 0.995 * _longest(prices, d_prices)
        x, slack, prices = x + primal * dx, slack + primal * d_slack, prices + dual * d_prices
    return x, _basic(A, cost, prices, slack) / norms


class _NewtonEquation:
    """The optimality conditions, linearised and reduced to the normal equations."""

    def __init__(
        self,
        A: Tensor,
        slack: Tensor,
        prices: Tensor,
        infeasibility: Tensor,
        gradient: Tensor,
        ridge: Tensor,
    ) -> None:
        self._state = A, slack, prices, infeasibility, gradient
        normal = A.T @ (A * (prices / slack).unsqueeze(1))
        diagonal = normal.diagonal() + ridge
        for damping in (1e-15, 1e-13, 1e-10, 1e-6):
            normal.diagonal().copy_((1 + damping) * diagonal)
            self._factor, failed = torch.linalg.cholesky_ex(normal)
            if not failed:
                break

    def towards(self, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the steps of x, the slacks and the prices that aim at these slack·price."""
        A, slack, prices, infeasibility, gradient = self._state
        d_prices = (products + prices * infeasibility) / slack - prices
        dx = torch.cholesky_solve(-(gradient + d_prices @ A).unsqueeze(1), self._factor)[:, 0]
        change = A @ dx
        return dx, -infeasibility - change, d_prices + prices / slack * change


def _longest(values: Tensor, step: Tensor) -> Tensor:
    """Return the longest length up to 1 that keeps the values from going negative."""
    return 1 / (-step / values).max().clamp(min=1)


def _basic(A: Tensor, cost: Tensor, prices: Tensor, slack: Tensor) -> Tensor:
    """Return exact prices on as few of the tight rows as suffice."""
    tight, basic = (slack < 1e3 * prices).cpu().numpy(), np.zeros(len(prices))
    if not tight.any():
        return torch.zeros_like(prices)
    columns, target = A.T.cpu().numpy(), -cost.cpu().numpy()
    try:
        basic[tight], residual = nnls(columns[:, tight], target)
        # Along a spline the prices decay, and a row with a tiny one does not look tight. Let
        # every row take part, at a charge for its slack.
        if residual > 1e-12:
            charge = SLACK_CHARGE * slack.cpu().numpy()
            charged, _ = nnls(
                np.vstack([columns, charge]), np.r_[target, 0.0], maxiter=100 * len(cost)
            )
            tight |= charged > 0  # The charge leaves a residual of its own.
            basic[tight], _ = nnls(columns[:, tight], target, maxiter=100 * len(cost))
    except RuntimeError:  # Its limit on iterations.
        return prices * (slack < 1e3 * prices)
    return torch.from_numpy(basic).to(A.device)
