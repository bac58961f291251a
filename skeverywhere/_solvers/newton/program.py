"""A problem in the solver's coordinates and on its device, and the iterates on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from skeverywhere._core.digits import EPS
from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import row_sum
from skeverywhere._core.objective import hinge_and_complementarity
from skeverywhere._core.problem import Key
from skeverywhere._core.rows import BLOCK_SIZE
from skeverywhere._core.tasks import Task
from skeverywhere._solvers.newton.basis import Basis, View, apply
from skeverywhere._solvers.newton.design import Design
from skeverywhere._solvers.newton.envelopes import DualState, Envelope, Point, inner, read
from skeverywhere._solvers.newton.settings import NewtonSettings


class Scales(NamedTuple):
    """The sizes that make the solver indifferent to the target's units."""

    spread: float  # A typical distance between outputs.
    size: float  # A typical output, in the user's terms.
    unit: float  # A typical loss.
    separable: bool  # The loss and its curvature may vanish together: classes, or counts of 0.
    logits: bool  # Several logits: adding a constant to all of them changes nothing.

    @classmethod
    def of(cls, task: Task) -> "Scales":
        size = float(abs(task.baseline).max()) + task.spread
        classifies = task.is_classification
        separable = not task.outputs_are_predictions
        return cls(task.spread, size, task.unit, separable, classifies and task.n_outputs > 1)

    @property
    def curvature(self) -> float:
        return self.unit / self.spread**2


def for_each_output(matrix: Tensor, n_outputs: int) -> Tensor:
    return matrix if n_outputs == 1 else torch.block_diag(*[matrix] * n_outputs)


class Quadratic(Protocol):
    """The part of the objective that is a convex quadratic in θ."""

    def expand(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value and the gradient."""

    def times(self, direction: Tensor) -> Tensor:
        """Multiply by the Hessian."""

    def dense(self, n_outputs: int) -> Tensor:
        """Return the Hessian, for θ flattened one output after another."""


class Penalty(NamedTuple):
    """(alpha/2)·‖Tθ‖². Products go through T, as θᵀ(TᵀT)θ would cancel where T is large."""

    alpha: float
    basis: Basis

    def expand(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        coef = apply(self.basis.coefficients, theta)
        return inner(coef, coef).mul_(self.alpha / 2), self._pull_back(coef)

    def times(self, direction: Tensor) -> Tensor:
        return self._pull_back(apply(self.basis.coefficients, direction))

    def solve(self, gradient: Tensor) -> Tensor:
        """Return the change of the weights that adds this to their part of the gradient."""
        inverse, rank = self.basis.inverse, self.basis.rank
        change = torch.zeros_like(gradient)
        stiffness = self.alpha * self.basis.penalty_scale.square().unsqueeze(1)
        change[:rank] = apply(inverse, apply(inverse.t(), gradient[:rank]) / stiffness)
        return change

    def _pull_back(self, coef: Tensor) -> Tensor:
        return apply(self.basis.coefficients.t(), coef).mul_(self.alpha)

    def dense(self, n_outputs: int) -> Tensor:
        return for_each_output(self.alpha * self.basis.norm_matrix, n_outputs)


class Part(NamedTuple):
    """An envelope, with the design that feeds it."""

    key: Key
    envelope: Envelope
    source: int  # The position of its design.
    tolerance: Tensor | None  # None where there is no bound to stay strictly within.
    gain: float  # How far its outputs move with θ, at most 1. It is small for a tiny step.
    natural_loss: float  # The loss at an error of the target's spread times the gain.

    def changed(self, **fields: Any) -> "Part":
        """Return the part with other fields in its envelope."""
        return self._replace(envelope=replace(self.envelope, **fields))


@dataclass(frozen=True, eq=False)
class Program:
    """Minimise Σ envelope(design·θ − origin) + penalty(θ).

    In regression the origins are the targets. The outputs that steps carry along are then
    residuals, which keep their digits however good the fit.
    """

    parts: Sequence[Part]
    designs: Sequence[Design]
    origins: Sequence[Tensor | None]
    penalty: Quadratic
    basis: Basis
    scales: Scales
    group: Group
    settings: NewtonSettings
    # Each design's rows in the user's columns. Empty for a program that only supplies a start.
    stated: Sequence[View] = ()
    has_smooth_cost: bool = True  # Its gradient then vanishes with the objective.

    def at(
        self, theta: Tensor, duals: Sequence[DualState | None], outputs: list[Tensor] | None = None
    ) -> "Iterate":
        return Iterate(self, theta, duals, self.outputs(theta) if outputs is None else outputs)

    def outputs(self, theta: Tensor) -> list[Tensor]:
        pairs = zip(self.changes(theta), self.origins, strict=True)
        return [z if origin is None else z.sub_(origin) for z, origin in pairs]

    def changes(self, direction: Tensor) -> list[Tensor]:
        """Return the change of each design's outputs along a direction in θ."""
        return [design.matvec(direction) for design in self.designs]

    def objective(self, theta: Tensor, outputs: list[Tensor]) -> float:
        """Return the objective, without the hard constraints."""
        zero = theta.new_zeros(1, 1)
        idle = [DualState(zero, 0.0, zero) if part.envelope.gamma else None for part in self.parts]
        return self.at(theta, idle, outputs).progress.primal

    def noise(self, theta: Tensor) -> float:
        """Return a generous size for the rounding errors in the outputs."""
        return self.settings.noise_factor * (self.basis.rounding(theta) + EPS * self.scales.spread)

    def by_design(self, slopes: Sequence[Tensor]) -> dict[int, Tensor]:
        """Add up the slopes of the parts that share a design."""
        by_design: dict[int, Tensor] = {}
        for part, slope in zip(self.parts, slopes, strict=True):
            earlier = by_design.get(part.source)
            by_design[part.source] = slope if earlier is None else earlier + slope
        return by_design

    def pull_back(self, slopes: Sequence[Tensor]) -> Tensor:
        """Return the gradient in θ of a function with these slopes in each part's outputs."""
        first, *rest = (self.designs[k].rmatvec(s) for k, s in self.by_design(slopes).items())
        return self.group.sum(sum(rest, first))


class Progress(NamedTuple):
    """How far an iterate is from the solution."""

    primal: float  # The objective, without the hard constraints.
    complementarity: float  # The gap that would be left if θ minimised the Lagrangian.
    movement: float  # Σ w·(μ − λ)²/ρ, the gain of the next multiplier update.


class Iterate:
    """The program at one θ, under fixed multipliers."""

    def __init__(
        self,
        program: Program,
        theta: Tensor,
        duals: Sequence[DualState | None],
        outputs: list[Tensor],
    ) -> None:
        self.program, self.theta, self.duals, self.outputs = program, theta, duals, outputs
        self._points: list[Point] | None = None

    @property
    def points(self) -> list[Point]:
        if self._points is None:
            pairs = zip(self.program.parts, self.duals, strict=True)
            self._points = [p.envelope.at(self.outputs[p.source], dual) for p, dual in pairs]
        return self._points

    def under(self, duals: Sequence[DualState | None]) -> "Iterate":
        """Return the iterate at the same θ, under other multipliers."""
        other = Iterate(self.program, self.theta, duals, self.outputs)
        other.penalty = self.penalty
        if self._points is not None and self.outputs[0].numel() <= BLOCK_SIZE:
            other._points = [p.under(dual) for p, dual in zip(self._points, duals, strict=True)]
        return other

    def refresh(self) -> None:
        """Compute the outputs from θ again, to shed the rounding of earlier steps."""
        self.outputs, self._points = self.program.outputs(self.theta), None

    def release(self) -> None:
        """Free the points if they are large. They are evaluated again on demand."""
        if self.outputs[0].numel() > BLOCK_SIZE:
            self._points = None

    @cached_property
    def penalty(self) -> tuple[Tensor, Tensor]:
        """The penalty's value and gradient."""
        return self.program.penalty.expand(self.theta)

    @cached_property
    def noise(self) -> float:
        return self.program.noise(self.theta)

    def gradient(self) -> Tensor:
        return self.program.pull_back([p.slopes() for p in self.points]).add_(self.penalty[1])

    @cached_property
    def progress(self) -> Progress:
        group = self.program.group
        # Summands of the fields of `Progress`. Every rank adds its share of the same penalty.
        summands = [(0, 1 / group.size, self.penalty[0])]
        for point in self.points:
            envelope, weight = point.envelope, point.envelope.weight
            if envelope.cost:
                summands.append((0, envelope.cost, inner(weight, point.loss)))
            if point.dual is None or point.multipliers is None:
                continue
            excess, total = point.loss - envelope.threshold, row_sum(point.multipliers)
            hinge, gap = hinge_and_complementarity(excess, total, envelope.gamma)
            summands += [(0, 1.0, inner(weight, hinge)), (1, 1.0, inner(weight, gap.abs_()))]
            if point.dual.rho:
                change = point.multipliers - point.dual.multipliers
                summands.append((2, 1 / point.dual.rho, inner(weight * change, change)))
        fields, factors, scalars = zip(*summands, strict=True)
        sums = [0.0, 0.0, 0.0]
        for field, factor, value in zip(fields, factors, read(scalars), strict=True):
            sums[field] += factor * value
        return Progress(*map(group.total, sums))
