"""The Newton equation, solved without a Hessian where that would outgrow the data."""

from collections.abc import Callable

import torch
from torch import Tensor

from skeverywhere._core.losses.base import Curvature, row_sum
from skeverywhere.solvers.newton.design import Design
from skeverywhere.solvers.newton.envelopes import Spikes
from skeverywhere.solvers.newton.program import Iterate, Program
from skeverywhere.solvers.newton.systems import Direction

Operator = Callable[[Tensor], Tensor]

MOST_WOODBURY_ROWS = 2500
CHECK_EVERY = 5  # Iterations between two reads of the residual from the device.


def conjugate_gradients(
    operator: Operator, preconditioner: Operator, rhs: Tensor, accuracy: float, max_iter: int
) -> Tensor:
    """Solve operator(x) = rhs, until the residual has shrunk by the factor `accuracy`."""
    x, residual = torch.zeros_like(rhs), rhs.clone()
    direction = preconditioner(residual)
    size = (residual * direction).sum()
    goal = accuracy**2 * size
    for iteration in range(1, max_iter + 1):
        product = operator(direction)
        bend = (direction * product).sum()
        step = torch.where(bend > 0, size / bend, 0.0)
        x.addcmul_(step, direction)
        residual.addcmul_(step, product, value=-1)
        preconditioned = preconditioner(residual)
        size, previous = (residual * preconditioned).sum(), size
        if iteration % CHECK_EVERY == 0 and not size > goal:
            break
        direction = preconditioned.addcmul_(
            torch.where(previous > 0, size / previous, 0.0), direction
        )
    return x


class IterativeSystem:
    """Preconditioned conjugate gradients on products with the Hessian."""

    def __init__(self, program: Program) -> None:
        self._program, self._sharp = program, False

    def sharpen(self) -> None:
        self._sharp = True

    def solve(self, iterate: Iterate, gradient: Tensor) -> Direction:
        program, space = self._program, self._program.space
        curvatures = [point.curvature() for point in iterate.points]
        spikes = [point.spikes() for point in iterate.points]
        damping = 1e-12 * space.unit / space.spread**2

        def hessian_times(direction: Tensor) -> Tensor:
            outputs = program.outputs(direction)
            changes = [
                _slope_change(outputs[part.source], curvature, spike)
                for part, curvature, spike in zip(program.parts, curvatures, spikes, strict=True)
            ]
            product = program.pull_back(changes).add_(program.penalty.times(direction))
            return product.add_(direction, alpha=damping)

        preconditioner = self._preconditioner(gradient, curvatures, spikes)
        # A lower bound needs a residual at rounding level; a step does not.
        accuracy, max_iter = (1e-9, 2000) if self._sharp else (3e-2, 200)
        step = conjugate_gradients(hessian_times, preconditioner, -gradient, accuracy, max_iter)
        self._sharp = False
        if space.logits:
            step -= step.mean(dim=1, keepdim=True)
        return Direction(step, curvatures, sum(len(s.rows) for s in spikes if s is not None))

    def _preconditioner(
        self, like: Tensor, curvatures: list[Curvature | None], spikes: list[Spikes | None]
    ) -> Operator:
        """Invert a diagonal for the smooth part, plus the stiffest active rows by Woodbury."""
        program, space = self._program, self._program.space
        smooth = sum(c.diagonal().mean(dim=1).sum().item() for c in curvatures if c is not None)
        smooth = program.group.total(smooth) + 1e-6 * space.unit / space.spread**2
        # In this basis the rows' Gram matrix is I − ridge·M, and the penalty is alpha·M.
        norms = space.basis.norm_matrix
        norms = norms.diagonal() if space.basis.whitened else norms
        gram = (1 - space.ridge * norms).clamp(min=1e-12)
        inverse = 1 / (smooth * gram + 2 * space.unit / space.spread**2 * space.ridge * norms)
        scale = inverse.unsqueeze(1)

        found = _active_rows(program, spikes)
        if found is None:
            return lambda residual: scale * residual
        rows, vectors = found
        capacitance = rows.overlap(inverse) * (vectors @ vectors.T)
        capacitance.diagonal().mul_(1 + 1e-13).add_(1)
        factor, failed = torch.linalg.cholesky_ex(capacitance)
        if failed:
            return lambda residual: scale * residual

        def woodbury(residual: Tensor) -> Tensor:
            along = row_sum(rows.matvec(scale * residual) * vectors)
            along = torch.linalg.solve_triangular(factor, along, upper=False)
            along = torch.linalg.solve_triangular(factor.T, along, upper=True)
            return scale * (residual - rows.rmatvec(along * vectors))

        return woodbury


def _active_rows(program: Program, spikes: list[Spikes | None]) -> tuple[Design, Tensor] | None:
    """Return the design with the most active rows and their vectors, if they are few enough."""
    by_design: dict[int, list[Spikes]] = {}
    for part, spike in zip(program.parts, spikes, strict=True):
        if spike is not None and len(spike.rows):
            by_design.setdefault(part.source, []).append(spike)
    if not by_design or program.group.size > 1:
        return None
    source = max(by_design, key=lambda key: sum(len(spike.rows) for spike in by_design[key]))
    index, vectors = map(torch.cat, zip(*by_design[source], strict=True))
    if len(index) > MOST_WOODBURY_ROWS:
        return None
    return program.designs[source].subset(index), vectors


def _slope_change(dz: Tensor, curvature: Curvature | None, spikes: Spikes | None) -> Tensor:
    change = torch.zeros_like(dz) if curvature is None else curvature.times(dz)
    if spikes is not None:
        along = row_sum(dz[spikes.rows] * spikes.vectors)
        change.index_add_(0, spikes.rows, along * spikes.vectors)
    return change
