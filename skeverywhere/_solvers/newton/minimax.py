"""The smallest worst excess over linear inequalities, by a linear program on the worst rows.

Without curvature, Newton's method finds the active rows one at a time; an interior-point method is
far quicker. Its multipliers are not trusted: they go through the same lower bound as any others.
"""

import math

import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR
from skeverywhere._solvers.newton.envelopes import DualState, PolyhedralEnvelope
from skeverywhere._solvers.newton.interior_point import least_last_variable
from skeverywhere._solvers.newton.program import Part, Program
from skeverywhere._solvers.newton.systems import outer_rows, unflatten


def is_small_linear_program(program: Program, theta: Tensor) -> bool:
    linear = all(isinstance(part.envelope, PolyhedralEnvelope) for part in program.parts)
    is_small = theta.numel() <= program.settings.most_lp_parameters
    return linear and is_small and program.group.size == 1


class _Inequalities:
    """One part's pieces − threshold ≤ s·give, and those of them that the linear program holds."""

    def __init__(self, part: Part, program: Program) -> None:
        assert isinstance(part.envelope, PolyhedralEnvelope)
        self.envelope, self._design = part.envelope, program.designs[part.source]
        self._origin = program.origins[part.source]
        self._few_rounds = program.settings.few_lp_rounds
        self._unit = part.natural_loss / program.scales.spread  # From losses to outputs.
        threshold = self.envelope.threshold.expand_as(self.envelope.weight)
        self.give = torch.full_like(threshold, float(math.isfinite(self.envelope.gamma)))
        if (threshold > 0).all():  # s then measures a common factor on the tolerances.
            self.give *= (threshold / threshold.min()).masked_fill(threshold >= FAR, 0.0)
        self.held = torch.zeros(0, 2, dtype=torch.long, device=threshold.device)

    def excess(self, theta: Tensor) -> Tensor:
        envelope, z = self.envelope, self._design.matvec(theta)
        z = z if self._origin is None else z - self._origin
        return (envelope.loss.pieces(z, envelope.target) - envelope.threshold) / self._unit

    def hold_worst(self, excess: Tensor, s: float, count: int, noise: float) -> int:
        """Hold the worst inequalities, and return how many of them exceed s by more than noise."""
        beyond = excess - s * self.give
        beyond = beyond.index_put(tuple(self.held.T), excess.new_full((), -FAR))
        n_exceeding = int((beyond > noise).sum())
        if beyond.numel() <= self._few_rounds * count:
            count = beyond.numel()
        if not len(self.held):  # The worst rows alone may all lie on one side: add a spread.
            spread = beyond[:: max(2 * excess.numel() // count, 1)]
            spread.masked_fill_(spread > -(FAR**0.5), FAR)
        values, positions = beyond.ravel().topk(min(count, beyond.numel()))
        positions, n_pieces = positions[values > -(FAR**0.5)], excess.shape[1]
        added = torch.stack([positions // n_pieces, positions % n_pieces], dim=1)
        if n_exceeding or not len(self.held):
            self.held = torch.cat([self.held, added])
        return n_exceeding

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


def _centred(program: Program, theta: Tensor) -> Tensor:
    """Replace a constant by the least squares fit, whose worst rows are worth holding."""
    part = program.parts[0]
    design, origin = program.designs[part.source], program.origins[part.source]
    if origin is None or not program.basis.whitened or theta[: program.basis.rank].any():
        return theta
    first = origin - design.matvec(theta)
    step = design.rmatvec(part.envelope.weight * first)  # Exact if just these rows were whitened.
    return theta + step if (first - design.matvec(step)).norm() < first.norm() else theta


def minimax(program: Program, theta: Tensor) -> tuple[Tensor, list[DualState] | None]:
    """Minimise the worst excess of the parts with a finite gamma, while the others hold.

    Returns θ, and the multipliers if an excess remains.
    """
    parts = [_Inequalities(part, program) for part in program.parts]
    theta, s, scale, duals = _centred(program, theta), 0.0, math.inf, None
    for _ in range(program.settings.max_lp_rounds):
        excesses = [part.excess(theta) for part in parts]
        worst = max(excess.max().item() for excess in excesses)
        if worst <= 0:
            return theta, None
        count, noise = program.settings.lp_rows_per_parameter * (theta.numel() + 10), 1e-11 * worst
        n_added = sum(
            p.hold_worst(e, s, count, noise) for p, e in zip(parts, excesses, strict=True)
        )
        if not n_added and worst > 1e-3 * scale:
            break
        # Solve for a step in units of the worst excess, so that the tolerances are relative.
        table = torch.cat([p.table(e) for p, e in zip(parts, excesses, strict=True)])
        scale = max(worst, 1e-6 * program.scales.spread * (not n_added))
        floor = torch.zeros_like(table[:1])  # s ≥ −1, in case it has no other.
        floor[0, -2], floor[0, -1] = -1, scale
        table = torch.cat([table, floor])
        rows = table.numpy(force=True)
        found = least_last_variable(rows[:, :-1], rows[:, -1] / scale, program.settings)
        x, prices = (torch.from_numpy(each).to(theta.device) for each in found)
        theta = theta + unflatten(scale * x[:-1, None], theta.shape[1])
        s, prices = scale * x[-1].item(), prices[:-1]
        shares = zip(parts, excesses, prices.split([len(p.held) for p in parts]), strict=True)
        duals = [part.dual(excess, share) for part, excess, share in shares] if s > 0 else None
        if not n_added:
            break
    return theta, duals
