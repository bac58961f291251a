"""The least change under sparse inequalities, by the method of multipliers.

An ensemble has thousands of leaves, and a forest millions, so no matrix is factored here.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

FIRST_PENALTY, LARGEST_PENALTY = 10.0, 1e5  # On rows of unit length.
N_ROUNDS, N_STEPS = 80, 25  # Of the multipliers, and of L-BFGS in each.


def least_change(
    hessian: Callable[[np.ndarray], np.ndarray],
    rows: sparse.csr_array,
    limits: np.ndarray,
    slack: np.ndarray,
    x: np.ndarray,
    prices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Minimise x·hessian(x)/2 with rows·x ≤ limits, from a start and its multipliers.

    The Hessian's diagonal must be about 1. Return a point that exceeds no limit by more than its
    `slack`, and its multipliers, or None if the rounds run out.
    """
    lengths = np.sqrt(rows.power(2).sum(axis=1))
    lengths[lengths == 0] = 1.0
    rows, limits, slack = sparse.diags_array(1 / lengths) @ rows, limits / lengths, slack / lengths
    transposed, penalty, last = rows.T, FIRST_PENALTY, np.inf

    def lagrangian(x: np.ndarray) -> tuple[float, np.ndarray]:
        pull, push = hessian(x), np.maximum(prices + penalty * (rows @ x - limits), 0.0)
        return (x @ pull + push @ push / penalty) / 2, pull + transposed @ push

    for _ in range(N_ROUNDS):
        options = {"maxiter": N_STEPS, "ftol": 0.0, "gtol": 0.0}
        x = minimize(lagrangian, x, jac=True, method="L-BFGS-B", options=options).x
        excess = rows @ x - limits
        prices = np.maximum(prices + penalty * excess, 0.0)
        if (worst := (excess / slack).max(initial=0.0)) <= 1:
            return x, prices
        if worst > last / 2:
            penalty = min(2 * penalty, LARGEST_PENALTY)
        last = worst
    return None
