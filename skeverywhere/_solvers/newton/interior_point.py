"""Mehrotra's predictor-corrector method, for a dense linear program of few variables.

Its arrays are small and its calls many, so it runs in NumPy on the host.
"""

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs
from scipy.optimize import nnls

from skeverywhere._solvers.newton.settings import NewtonSettings


@np.errstate(all="ignore")  # A step that overflows ends the loop.
def least_last_variable(
    matrix: np.ndarray, limits: np.ndarray, settings: NewtonSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise x[-1] subject to matrix·x ≤ limits. Return x and the prices, both only nearly right.

    The limits that bind should be of order 1.
    """
    norms = np.linalg.norm(matrix, axis=1)
    norms[norms == 0] = 1.0
    A, b = matrix / norms[:, None], np.minimum(limits / norms, settings.largest_limit)
    x, cost, slack = np.zeros(A.shape[1]), np.zeros(A.shape[1]), np.abs(b) + 1
    prices, cost[-1] = 1 / slack, 1.0
    for _ in range(settings.max_interior_steps):
        gap, infeasibility = prices @ slack, A @ x + slack - b
        if gap < settings.interior_gap and np.abs(infeasibility / (np.abs(b) + 1)).max() < 1e-11:
            break
        # A ridge that fades with the gap keeps x from running off where the rows leave it free.
        ridge = settings.interior_ridge * gap / len(b)
        gradient = prices @ A + cost + ridge * x
        steps = _NewtonEquation(A, slack, prices, infeasibility, gradient, ridge)
        _, d_slack, d_prices = steps.towards(0.0)
        lengths = _longest(slack, d_slack), _longest(prices, d_prices)
        shrinking = (slack + lengths[0] * d_slack) @ (prices + lengths[1] * d_prices) / gap
        dx, d_slack, d_prices = steps.towards(shrinking**3 * gap / len(b) - d_slack * d_prices)
        if not np.isfinite(dx).all():
            break
        primal, dual = 0.995 * _longest(slack, d_slack), 0.995 * _longest(prices, d_prices)
        x, slack, prices = x + primal * dx, slack + primal * d_slack, prices + dual * d_prices
    return x, _basic(A, cost, prices, slack, settings.slack_charge) / norms


class _NewtonEquation:
    """The optimality conditions, linearised and reduced to the normal equations."""

    def __init__(
        self,
        A: np.ndarray,
        slack: np.ndarray,
        prices: np.ndarray,
        infeasibility: np.ndarray,
        gradient: np.ndarray,
        ridge: float,
    ) -> None:
        self._state = A, slack, prices, infeasibility, gradient
        scaled = A * np.sqrt(prices / slack)[:, None]
        normal = scaled.T @ scaled
        diagonal = normal.diagonal() + ridge
        for damping in (1e-15, 1e-13, 1e-10, 1e-6):
            np.fill_diagonal(normal, (1 + damping) * diagonal)
            self._factor, failed = dpotrf(normal, lower=True, clean=False)
            if not failed:
                break

    def towards(self, products: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps of x, the slacks and the prices that aim at these slack·price."""
        A, slack, prices, infeasibility, gradient = self._state
        d_prices = (products + prices * infeasibility) / slack - prices
        dx, _ = dpotrs(self._factor, -(gradient + d_prices @ A), lower=True)
        change = A @ dx
        return dx, -infeasibility - change, d_prices + prices / slack * change


def _longest(values: np.ndarray, step: np.ndarray) -> float:
    """Return the longest length up to 1 that keeps the values from going negative."""
    return 1 / max(-(step / values).min(), 1.0)


def _basic(
    A: np.ndarray, cost: np.ndarray, prices: np.ndarray, slack: np.ndarray, charge: float
) -> np.ndarray:
    """Return exact prices on as few of the tight rows as suffice."""
    tight, basic, max_iter = slack < 1e3 * prices, np.zeros(len(prices)), 100 * len(cost)
    if not tight.any():
        return basic
    try:
        basic[tight], residual = nnls(A[tight].T, -cost)
        # Along a spline the prices decay, and a row with a tiny one does not look tight. Let
        # every row take part, at a charge for its slack.
        if residual > 1e-12:
            columns = np.vstack([A.T, charge * slack])
            charged, _ = nnls(columns, np.r_[-cost, 0.0], maxiter=max_iter)
            tight |= charged > 0  # The charge leaves a residual of its own.
            basic[tight], _ = nnls(A[tight].T, -cost, maxiter=max_iter)
    except RuntimeError:  # Its limit on iterations.
        return prices * (slack < 1e3 * prices)
    return basic
