"""A problem in the solver's coordinates and on its device, and the iterates on it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import FAR, PolyhedralLoss, SmoothLoss, row_sum
from skeverywhere._core.problem import OBJECTIVE, Key, Problem, Term
from skeverywhere._core.rows import BLOCK_SIZE, Rows
from skeverywhere.solvers.newton.basis import Basis, apply, fit_basis, transpose
from skeverywhere.solvers.newton.design import Design, make_design
from skeverywhere.solvers.newton.envelopes import (
    Envelope,
    Point,
    PolyhedralEnvelope,
    Pull,
    SmoothEnvelope,
    dot,
)

Inputs = tuple[tuple[float, Rows], ...]


class Quadratic(Protocol):
    """The part of the objective that is a convex quadratic in θ."""

    def expand(self, theta: Tensor) -> tuple[float, Tensor]:
        """Return the value and the gradient."""

    def times(self, direction: Tensor) -> Tensor:
        """Multiply by the Hessian."""

    def dense(self, n_outputs: int) -> Tensor:
        """Return the Hessian, for θ flattened one output after another."""


class Penalty(NamedTuple):
    """(alpha/2)·‖Tθ‖². Products go through T, as θᵀ(TᵀT)θ would cancel where T is large."""

    alpha: float
    basis: Basis

    def expand(self, theta: Tensor) -> tuple[float, Tensor]:
        coef = apply(self.basis.coefficients, theta)
        return self.alpha / 2 * dot(coef, coef), self._pull_back(coef)

    def times(self, direction: Tensor) -> Tensor:
        return self._pull_back(apply(self.basis.coefficients, direction))

    def _pull_back(self, coef: Tensor) -> Tensor:
        return apply(transpose(self.basis.coefficients), coef).mul_(self.alpha)

    def dense(self, n_outputs: int) -> Tensor:
        return torch.block_diag(*[self.alpha * self.basis.norm_matrix] * n_outputs)


class Part(NamedTuple):
    """An envelope, with the design that feeds it."""

    key: Key
    envelope: Envelope
    source: int  # The position of its design.
    tolerance: Tensor | None  # None where there is no bound to stay strictly within.
    natural_loss: float  # The loss at an error of the target's spread.


@dataclass(frozen=True, eq=False)
class Program:
    """Minimise Σ envelope(design·θ) + penalty(θ)."""

    parts: Sequence[Part]
    designs: Sequence[Design]
    penalty: Quadratic
    space: "Space"
    group: Group

    def at(
        self, theta: Tensor, pulls: Sequence[Pull | None], outputs: list[Tensor] | None = None
    ) -> "Iterate":
        return Iterate(self, theta, pulls, self.outputs(theta) if outputs is None else outputs)

    def outputs(self, theta: Tensor) -> list[Tensor]:
        return [design.matvec(theta) for design in self.designs]

    def pull_back(self, slopes: Sequence[Tensor]) -> Tensor:
        """Return the gradient in θ of a function with these slopes in each part's outputs."""
        by_design: dict[int, Tensor] = {}
        for part, slope in zip(self.parts, slopes, strict=True):
            by_design[part.source] = (
                by_design[part.source] + slope if part.source in by_design else slope
            )
        first, *rest = (self.designs[source].rmatvec(slope) for source, slope in by_design.items())
        return self.group.sum(sum(rest, first))


class Progress(NamedTuple):
    """How far an iterate is from the solution."""

    primal: float  # The objective, without the hard constraints.
    complementarity: float  # The gap that would be left if θ minimised the Lagrangian.
    movement: float  # Σ w·(μ − λ)²/ρ, the gain of the next multiplier update.


class Iterate:
    """The program at one θ, under fixed multipliers."""

    def __init__(
        self, program: Program, theta: Tensor, pulls: Sequence[Pull | None], outputs: list[Tensor]
    ) -> None:
        self.program, self.theta, self.pulls, self.outputs = program, theta, pulls, outputs
        self._points: list[Point] | None = None

    @property
    def points(self) -> list[Point]:
        if self._points is None:
            pairs = zip(self.program.parts, self.pulls, strict=True)
            self._points = [
                part.envelope.at(self.outputs[part.source], pull) for part, pull in pairs
            ]
        return self._points

    def refresh(self) -> None:
        """Compute the outputs from θ again, to shed the rounding of earlier steps."""
        self.outputs, self._points = self.program.outputs(self.theta), None

    def release(self) -> None:
        """Free the points if they are large. They are evaluated again on demand."""
        if self.outputs[0].numel() > BLOCK_SIZE:
            self._points = None

    @cached_property
    def penalty(self) -> tuple[float, Tensor]:
        """The penalty's value and gradient."""
        return self.program.penalty.expand(self.theta)

    def gradient(self) -> Tensor:
        return self.program.pull_back([p.slopes() for p in self.points]).add_(self.penalty[1])

    @cached_property
    def progress(self) -> Progress:
        primal = complementarity = movement = 0.0
        for point in self.points:
            envelope, weight = point.envelope, point.envelope.weight
            if envelope.cost:
                primal += envelope.cost * dot(weight, point.loss)
            if point.pull is None or point.multipliers is None:
                continue
            excess, total = point.loss - envelope.threshold, row_sum(point.multipliers)
            if math.isinf(envelope.gamma):
                complementarity += dot(weight, excess.abs_().mul_(total))
            else:
                hinge = envelope.gamma * dot(weight, excess.clamp(min=0))
                primal += hinge
                complementarity += hinge - dot(weight, excess.mul_(total))
            if point.pull.stiffness:
                change = point.multipliers - point.pull.multipliers
                movement += dot(weight * change, change) / point.pull.stiffness
        total_of = self.program.group.total
        return Progress(
            total_of(primal) + self.penalty[0], total_of(complementarity), total_of(movement)
        )


@dataclass(frozen=True, eq=False)
class Space:
    """The coordinates and the designs, which every tolerance and gamma on the same rows share."""

    basis: Basis
    designs: Mapping[Inputs, Design]
    whitened_design: Design | None
    ridge: float  # The basis whitens the rows' Gram matrix plus ridge times the identity.
    spread: float
    unit: float
    logits: bool  # Several logits: adding a constant to all of them changes nothing.

    @classmethod
    def fit(
        cls, problem: Problem, features: Mapping[Rows, Rows], intercept: bool, device: torch.device
    ) -> "Space":
        task, group = problem.task, problem.group
        # The penalty, in units of the loss's typical curvature.
        ridge = problem.alpha * task.spread**2 / (2 * task.unit)
        views = [(features[problem.train], problem.weight)]
        for rows in problem.views[1:]:
            weight = torch.tensor(1 / group.total(len(rows)), dtype=torch.float64)
            views.append((features[rows], weight.expand(len(rows))))
        basis = fit_basis(views, ridge, intercept, group).to(device)
        designs = {
            inputs: make_design([(sign, features[rows]) for sign, rows in inputs], basis)
            for inputs in dict.fromkeys(term.inputs for term in problem.terms.values())
        }
        whitened = designs.get(((1.0, problem.train),)) if len(views) == 1 else None
        logits = task.is_classification and task.n_outputs > 1
        return cls(basis, designs, whitened, ridge, task.spread, task.unit, logits)

    def known_gram(self, design: Design) -> Tensor | None:
        """Return AᵀWA where the basis has whitened just these rows, and so has measured it."""
        if self.whitened_design is not design:
            return None
        norms = self.basis.norm_matrix
        return torch.eye(len(norms), dtype=norms.dtype, device=norms.device) - self.ridge * norms

    def program(self, problem: Problem) -> Program:
        terms = {k: term for k, term in problem.terms.items() if term.cost or term.constrained}
        sources = list(dict.fromkeys(term.inputs for term in terms.values()))
        parts = [
            part
            for key, term in terms.items()
            for part in self._parts(key, term, sources.index(term.inputs))
        ]
        designs = [self.designs[inputs] for inputs in sources]
        return Program(parts, designs, Penalty(problem.alpha, self.basis), self, problem.group)

    def _parts(self, key: Key, term: Term, source: int) -> list[Part]:
        device, loss = self.basis.mean.device, term.loss
        target = term.target.to(device)
        weight = term.weight.unsqueeze(1).contiguous().to(device)
        natural = loss.at_error(self.spread)
        threshold, tolerance, gamma = weight.new_zeros(1, 1), None, 0.0
        if term.constrained and term.tolerance is not None:
            rows = slice(1 if term.tolerance.stride(0) == 0 else None)
            tolerance = term.tolerance[rows].unsqueeze(1).to(device)
            threshold, gamma = loss.threshold(tolerance).clamp(max=FAR), term.gamma

        if isinstance(loss, SmoothLoss):
            smooth = SmoothEnvelope(loss, target, weight, threshold, term.cost, gamma)
            return [Part(key, smooth, source, tolerance, natural)]
        assert isinstance(loss, PolyhedralLoss)
        parts = []
        if term.cost:  # cost·|r| is itself a hinge, with threshold 0 and cap `cost`.
            cost = PolyhedralEnvelope(loss, target, weight, weight.new_zeros(1, 1), 0.0, term.cost)
            parts.append(Part((OBJECTIVE, 0), cost, source, None, natural))
        if gamma:
            bound = PolyhedralEnvelope(loss, target, weight, threshold, 0.0, gamma)
            parts.append(Part(key, bound, source, tolerance, natural))
        return parts
