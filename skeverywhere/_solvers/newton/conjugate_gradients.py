"""The Newton equation, solved without a Hessian where that would outgrow the data."""

from collections.abc import Callable

import torch
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import Curvature, row_sum
from skeverywhere._solvers.newton.design import Design
from skeverywhere._solvers.newton.envelopes import ActiveHessian
from skeverywhere._solvers.newton.program import Iterate, Program
from skeverywhere._solvers.newton.systems import Direction

Operator = Callable[[Tensor], Tensor]


def conjugate_gradients(
    operator: Operator,
    preconditioner: Operator,
    rhs: Tensor,
    accuracy: float,
    max_iter: int,
    check_every: int,
    group: Group,
) -> Tensor:
    """Solve operator(x) = rhs, until the residual has shrunk by the factor `accuracy`."""
    x, residual = torch.zeros_like(rhs), rhs.clone()
    direction = preconditioner(residual)
    size = (residual * direction).sum()
    goal = accuracy**2 * size
    for iteration in range(1, max_iter + 1):
        direction = group.broadcast(direction)
        product = operator(direction)
        second_derivative = (direction * product).sum()
        step = torch.where(second_derivative > 0, size / second_derivative, 0.0)
        x.addcmul_(step, direction)
        residual.addcmul_(step, product, value=-1)
        preconditioned = preconditioner(residual)
        size, previous = (residual * preconditioned).sum(), size
        if iteration % check_every == 0 and not group.broadcast(bool(size > goal)):
            break
        beta = torch.where(previous > 0, size / previous, 0.0)
        direction = preconditioned.addcmul_(beta, direction)
    return x


class IterativeSystem:
    """Preconditioned conjugate gradients on products with the Hessian."""

    def __init__(self, program: Program) -> None:
        self._program, self._exact = program, False

    def solve_exactly_next(self) -> None:
        self._exact = True

    def solve(self, iterate: Iterate, gradient: Tensor) -> Direction:
        program, scales = self._program, self._program.scales
        curvatures = [point.curvature() for point in iterate.points]
        active = [point.active_hessian() for point in iterate.points]
        damping = 1e-12 * scales.curvature

        def hessian_times(direction: Tensor) -> Tensor:
            outputs = program.changes(direction)
            changes = [
                _slope_change(outputs[part.source], curvature, rows)
                for part, curvature, rows in zip(program.parts, curvatures, active, strict=True)
            ]
            product = program.pull_back(changes).add_(program.penalty.times(direction))
            return product.add_(direction, alpha=damping)

        preconditioner = self._preconditioner(gradient, curvatures, active)
        # A lower bound needs a residual at rounding level; a step does not.
        settings = program.settings
        limits = settings.proof_accuracy if self._exact else settings.step_accuracy
        step = conjugate_gradients(
            hessian_times, preconditioner, -gradient, *limits, settings.check_every, program.group
        )
        self._exact = False
        if scales.logits:
            step -= step.mean(dim=1, keepdim=True)
        return Direction(step, curvatures, sum(len(s.rows) for s in active if s is not None))

    def _preconditioner(
        self, like: Tensor, curvatures: list[Curvature | None], active: list[ActiveHessian | None]
    ) -> Operator:
        """Invert a diagonal for the smooth part, plus the active rows by Woodbury."""
        program, scales = self._program, self._program.scales
        smooth = sum(c.diagonal().mean(dim=1).sum().item() for c in curvatures if c is not None)
        smooth = program.group.total(smooth) + 1e-6 * scales.curvature
        # In this basis the rows' Gram matrix is I − ridge·M, and the penalty is alpha·M.
        norms = program.basis.norm_matrix
        norms = norms.diagonal() if program.basis.whitened else norms
        gram = (1 - program.basis.ridge * norms).clamp(min=1e-12)
        inverse = 1 / (smooth * gram + 2 * scales.curvature * program.basis.ridge * norms)
        scale = inverse.unsqueeze(1)

        found = _active_rows(program, active)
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


def _active_rows(
    program: Program, active: list[ActiveHessian | None]
) -> tuple[Design, Tensor] | None:
    """Return the design with the most active rows and their vectors, if they are few enough."""
    by_design: dict[int, list[ActiveHessian]] = {}
    for part, rows in zip(program.parts, active, strict=True):
        if rows is not None and len(rows.rows):
            by_design.setdefault(part.source, []).append(rows)
    if not by_design or program.group.size > 1:
        return None
    source = max(by_design, key=lambda key: sum(len(rows.rows) for rows in by_design[key]))
    index, vectors = map(torch.cat, zip(*by_design[source], strict=True))
    if len(index) > program.settings.most_woodbury_rows:
        return None
    return program.designs[source].subset(index), vectors


def _slope_change(dz: Tensor, curvature: Curvature | None, active: ActiveHessian | None) -> Tensor:
    change = torch.zeros_like(dz) if curvature is None else curvature.times(dz)
    if active is not None:
        along = row_sum(dz[active.rows] * active.vectors)
        change.index_add_(0, active.rows, along * active.vectors)
    return change
