"""The smallest worst excess over linear inequalities, by HiGHS on a growing set of the worst rows.

Without curvature, Newton's method finds the active rows one at a time; the simplex method is far
quicker. Its multipliers are not trusted: they go through the same lower bound as any others.
"""

import math

import numpy as np
import torch
from scipy.optimize import OptimizeResult, linprog
from torch import Tensor

from skeverywhere._core.losses.base import FAR
from skeverywhere.solvers.newton.envelopes import DualState, PolyhedralEnvelope
from skeverywhere.solvers.newton.program import Part, Program
from skeverywhere.solvers.newton.systems import outer_rows, unflatten

TIGHT = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def is_small_linear_program(program: Program, theta: Tensor) -> bool:
    linear = all(isinstance(part.envelope, PolyhedralEnvelope) for part in program.parts)
    is_small = theta.numel() <= program.settings.most_simplex_parameters
    return linear and is_small and program.group.size == 1


class _Inequalities:
    """One part's pieces − threshold ≤ s·give, and those of them that the linear program holds."""

    def __init__(self, part: Part, program: Program) -> None:
        assert isinstance(part.envelope, PolyhedralEnvelope)
        self.envelope, self._design = part.envelope, program.designs[part.source]
        self._origin = program.origins[part.source]
        self._unit = part.natural_loss / program.scales.spread  # From losses to outputs.
        threshold = self.envelope.threshold.expand_as(self.envelope.weight)
        self.give = torch.full_like(threshold, float(math.isfinite(self.envelope.gamma)))
        if (threshold > 0).all():  # s then measures a common factor on the tolerances.
            self.give *= (threshold / threshold.min()).masked_fill(threshold >= FAR, 0.0)
        self.held = torch.zeros(0, 2, dtype=torch.long, device=threshold.device)

    def excess(self, theta: Tensor) -> Tensor:
        envelope, z = self.envelope, self._design.matvec(theta)
        pieces = envelope.loss.pieces(
            z if self._origin is None else z - self._origin, envelope.target
        )
        return (pieces - envelope.threshold) / self._unit

    def hold_worst(self, excess: Tensor, s: float, count: int, noise: float) -> int:
        beyond = (excess - s * self.give).index_put(tuple(self.held.T), excess.new_zeros(()))
        values, positions = beyond.ravel().topk(min(count, beyond.numel()))
        positions, n_pieces = positions[values > noise], excess.shape[1]
        added = torch.stack([positions // n_pieces, positions % n_pieces], dim=1)
        self.held = torch.cat([self.held, added])
        return len(added)

    def table(self, excess: Tensor) -> Tensor:
        """Return a row [gradient in θ, −give, −excess] for each inequality that is held."""
        rows, pieces = self.held.T
        mixture = excess.new_zeros(len(rows), excess.shape[1]).scatter_(1, pieces[:, None], 1.0)
        slopes = self.envelope.loss.slope(mixture, self.envelope.target[rows]) / self._unit
        gradients = outer_rows(slopes, self._design.take(rows))
        return torch.cat([gradients, -self.give[rows], -excess[rows, pieces, None]], dim=1)

    def dual(self, excess: Tensor, prices: Tensor) -> DualState:
        multipliers = torch.zeros_like(excess).index_put(tuple(self.held.T), prices)
        multipliers /= self._unit * self.envelope.weight
        return DualState(multipliers, 0.0, multipliers)


def minimax(program: Program, theta: Tensor) -> tuple[Tensor, list[DualState] | None]:
    """Minimise the worst excess of the parts with a finite gamma, while the others hold.

    Returns θ, and the multipliers if an excess remains.
    """
    parts = [_Inequalities(part, program) for part in program.parts]
    s, scale, duals = 0.0, math.inf, None
    for _ in range(program.settings.max_simplex_rounds):
        excesses = [part.excess(theta) for part in parts]
        worst = max(excess.max().item() for excess in excesses)
        if worst <= 0:
            return theta, None
        count, noise = 2 * theta.numel() + 10, 1e-11 * worst
        n_added = sum(
            p.hold_worst(e, s, count, noise) for p, e in zip(parts, excesses, strict=True)
        )
        if not n_added and worst > 1e-3 * scale:
            break
        # Solve for a step in units of the worst excess, so that HiGHS's tolerances are relative.
        table = torch.cat([p.table(e) for p, e in zip(parts, excesses, strict=True)]).cpu().numpy()
        scale = max(worst, 1e-6 * program.scales.spread * (not n_added))
        result = _least_last_variable(table[:, :-1], table[:, -1] / scale)
        if result is None:
            break
        step = torch.tensor(scale * result.x[:-1, None]).to(theta.device)
        theta, s = theta + unflatten(step, theta.shape[1]), scale * result.fun
        prices = torch.tensor(_refined(-result.ineqlin.marginals, table[:, :-1])).to(theta.device)
        shares = zip(parts, excesses, prices.split([len(p.held) for p in parts]), strict=True)
        duals = [part.dual(excess, share) for part, excess, share in shares] if s > 0 else None
        if not n_added:
            break
    return theta, duals


def _refined(prices: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Remove what HiGHS's tolerances leave of the dual residual, by least relative change."""
    prices, used = prices.clip(min=0), np.flatnonzero(prices > 0)
    residual = prices[used] @ matrix[used]
    residual[-1] = 0.0  # The prices keep their total.
    change = np.linalg.lstsq(matrix[used].T * prices[used], residual, rcond=1e-13)[0]
    prices[used] *= (1 - change).clip(min=0)
    return prices


def _least_last_variable(matrix: np.ndarray, limits: np.ndarray) -> OptimizeResult | None:
    n_free = matrix.shape[1] - 1
    cost, bounds = np.eye(n_free + 1)[-1], [(None, None)] * n_free + [(0, None)]
    # On a degenerate grid of rows, HiGHS may give up at tight tolerances.
    for method, options in [("highs-ds", TIGHT), ("highs-ds", {}), ("highs-ipm", {})]:
        result = linprog(cost, matrix, limits, bounds=bounds, method=method, options=options)
        if result.status == 0:
            return result
    return None
