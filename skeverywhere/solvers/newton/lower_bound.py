"""A lower bound on the optimum that holds whatever the solver has done.

Each term is above an affine function of its outputs. With s the slopes of these minorants, A the
design, R the penalty's Hessian and any direction p, every θ + Δ has an objective of at least

    Σ minorants(θ) + penalty(θ) − ½·pᵀRp + r·Δ,    where r = Aᵀs + ∇penalty(θ) + Rp.

Slopes that are linearised along the Newton direction p make r vanish. The residual r is measured
on all rows, and unless it is at rounding level there is no bound. The usual estimate, the
Lagrangian less half the Newton decrement, is often above the optimum.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.losses.base import row_sum
from skeverywhere.solvers.newton.envelopes import Pull, dot
from skeverywhere.solvers.newton.line_search import Line
from skeverywhere.solvers.newton.program import Iterate, Program
from skeverywhere.solvers.newton.systems import Direction

LARGEST_RESIDUAL = 1e-10  # Relative to the slopes that cancel in it.


class Proof(NamedTuple):
    bound: float
    multipliers: list[Tensor] | None  # For each part, the ones that the bound rests on.


TRIVIAL = Proof(0.0, None)  # No objective is negative.


def lower_bound(iterate: Iterate, line: Line) -> Proof:
    program, space, group = iterate.program, iterate.program.space, iterate.program.group
    if not space.basis.faithful:
        return TRIVIAL
    minorants = [
        point.minorant(line.outputs[part.source], curvature)
        for part, point, curvature in zip(
            program.parts, iterate.points, line.direction.curvatures, strict=True
        )
    ]
    bent = program.penalty.times(line.theta)
    penalty, penalty_gradient = iterate.penalty
    penalty_slope = penalty_gradient + bent
    gradient = program.pull_back([m.slopes for m in minorants])
    residual = _norm(gradient + penalty_slope)
    force = group.total(sum(torch.linalg.vector_norm(m.slopes, 1).item() for m in minorants))
    allowed = LARGEST_RESIDUAL * (force + _norm(penalty_slope)) + 1e-14 * space.unit / space.spread
    if not residual <= allowed:
        return TRIVIAL

    value = group.total(sum(m.value for m in minorants)) + penalty - dot(bent, line.theta) / 2
    # The outputs are carried from step to step, and may have drifted from Aθ.
    pairs = zip(minorants, iterate.points, strict=True)
    carried = group.total(sum(dot(m.slopes, point.z) for m, point in pairs))
    value += min(dot(gradient, iterate.theta) - carried, 0.0)
    # Rounding is charged to the bound. In this basis ‖Δ‖ is a typical change of the outputs.
    reach = _norm(iterate.theta[: space.basis.rank]) + _norm(line.theta) + space.spread
    value -= residual * reach + force * space.basis.distortion(iterate.theta)
    return Proof(value, [m.multipliers for m in minorants]) if value > 0 else TRIVIAL


def bound_from_multipliers(program: Program, theta: Tensor, pulls: Sequence[Pull]) -> Proof:
    """Return the bound of a program of linear inequalities, at multipliers of any size."""
    parts = [
        part._replace(envelope=replace(part.envelope, gamma=math.inf)) for part in program.parts
    ]
    iterate = replace(program, parts=parts).at(theta, pulls)
    still = Direction(torch.zeros_like(theta), [None] * len(parts), 0)
    proof = lower_bound(iterate, Line(still, [torch.zeros_like(z) for z in iterate.outputs], 0.0))
    force = sum(torch.linalg.vector_norm(point.slopes(), 1).item() for point in iterate.points)
    return proof if proof.bound > 4 * force * program.space.basis.rounding(theta) else TRIVIAL


def rounding_floor(iterate: Iterate, noise: float) -> float:
    """Return the change in the objective that errors of size `noise` in the outputs can make."""
    program = iterate.program
    size = program.group.largest(max(z.abs().max().item() for z in iterate.outputs))
    noise = min(noise, 1e-9 * max(size, program.space.spread))  # Beyond this, it is no answer.
    plain = amplified = 0.0
    for part, point in zip(program.parts, iterate.points, strict=True):
        envelope = point.envelope
        change = noise * (point.steepness() + noise) + envelope.loss.resolution
        # A cost in the form of a hinge counts in full at its kink too.
        cost = envelope.cost + (envelope.gamma if part.tolerance is None else 0.0)
        plain += cost * dot(envelope.weight, change)
        if point.multipliers is not None:
            amplified += dot(envelope.weight, row_sum(point.multipliers) * change)
    plain, amplified = program.group.total(plain), program.group.total(amplified)
    # Multipliers that diverge must not buy a certificate.
    return plain + min(amplified, 100 * plain + 1e-8 * iterate.progress.primal)


def _norm(tensor: Tensor) -> float:
    return math.sqrt(dot(tensor, tensor))
