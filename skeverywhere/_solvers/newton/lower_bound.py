"""A lower bound on the optimum that holds whatever the solver has done.

Each term is above an affine function of its outputs. With s the slopes of these minorants, A the
design, R the penalty's Hessian and any direction p, every θ + Δ has an objective of at least

    Σ minorants(θ) + penalty(θ) − ½·pᵀRp + r·Δ,    where r = Aᵀs + ∇penalty(θ) + Rp.

Slopes that are linearised along the Newton direction p make r vanish. The residual r is measured on
all rows, and unless it is at rounding level there is no bound. A small one may first be cancelled
by another p. The usual estimate, the Lagrangian less half the Newton decrement, is often above the
optimum.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from skeverywhere._core.digits import EPS
from skeverywhere._core.losses.base import row_sum
from skeverywhere._models.moments import centered_product
from skeverywhere._solvers.newton.basis import apply
from skeverywhere._solvers.newton.envelopes import ROUND_UP, DualState, dot, inner, read
from skeverywhere._solvers.newton.line_search import Line
from skeverywhere._solvers.newton.program import Iterate, Penalty, Program


class Proof(NamedTuple):
    bound: float
    multipliers: list[Tensor] | None  # For each part, the ones that the bound rests on.


TRIVIAL = Proof(0.0, None)  # No objective is negative.


def lower_bound(iterate: Iterate, line: Line | None = None) -> Proof:
    program, group = iterate.program, iterate.program.group
    basis, scales = program.basis, program.scales
    if not basis.faithful:
        return TRIVIAL
    if line is None:
        minorants = [point.minorant(None, None) for point in iterate.points]
    else:
        parts = zip(program.parts, iterate.points, line.direction.curvatures, strict=True)
        minorants = [point.minorant(line.outputs[part.source], c) for part, point, c in parts]
    penalty, penalty_gradient = iterate.penalty
    slopes = [m.slopes for m in minorants]
    total_slope, stated = _total_slope(program, slopes), _stated_gradient(program, slopes)
    step = torch.zeros_like(iterate.theta) if line is None else line.theta
    if basis.is_tame:  # One pass over the rows then serves both checks.
        gradient = basis.pull_back(*stated.to(step.device).tensor_split([-1]))
    else:
        gradient = program.pull_back(slopes)
    for is_last in (False, True):
        bent = program.penalty.times(step)
        penalty_slope = penalty_gradient + bent
        if scales.logits:  # The best weights sum to zero over the classes: no shift counts.
            penalty_slope -= penalty_slope.mean(dim=1, keepdim=True)
        vectors = gradient + penalty_slope, penalty_slope, iterate.theta[: basis.rank], step
        residual, penalty_size, theta_size, step_size = read([*map(vector_norm, vectors)])
        allowed = program.settings.largest_residual * (total_slope + penalty_size)
        allowed += 1e-14 * scales.unit / scales.spread
        if group.broadcast(residual <= allowed):
            break
        # Any p gives a bound, so let the penalty take up what rounding has left in the weights.
        is_rounding = group.broadcast(residual <= program.settings.absorbed_residual * total_slope)
        if is_last or not (is_rounding and isinstance(program.penalty, Penalty) and basis.ridge):
            return TRIVIAL
        step = group.broadcast(step - program.penalty.solve(vectors[0]))

    # The outputs are carried from step to step, and may have drifted from Aθ.
    scalars = [penalty - ROUND_UP * inner(bent, step) / 2, inner(gradient, iterate.theta)]
    for part, slope in zip(program.parts, slopes, strict=True):
        z, origin = iterate.outputs[part.source], program.origins[part.source]
        scalars.append(inner(slope, z if origin is None else z + origin))
    value, fresh, *carried = read(scalars)
    value += group.total(sum(m.value for m in minorants))
    value += min(fresh - group.total(sum(carried)), 0.0)
    # Rounding is charged to the bound. In this basis ‖Δ‖ is a typical change of the outputs.
    reach = theta_size + step_size + scales.spread
    value -= residual * reach + total_slope * basis.distortion(iterate.theta)
    value -= _cost_in_stated_columns(program, stated, iterate.theta + step, total_slope, allowed)
    value = group.broadcast(value)
    return Proof(value, [m.multipliers for m in minorants]) if value > 0 else TRIVIAL


def _stated_gradient(program: Program, slopes: Sequence[Tensor]) -> Tensor:
    """Return the gradient from the user's own rows: in each centred column, then the intercept."""
    mean, deviation = program.basis.moments
    gradient = np.zeros((len(mean) + 1, slopes[0].shape[1]))
    for source, slope in program.by_design(slopes).items():
        rows, _, constant = program.stated[source]
        slope = slope.cpu()
        gradient[:-1] += centered_product(rows, constant * mean, slope, deviation)
        gradient[-1] += constant * slope.numpy().sum(axis=0)
    return program.group.sum(torch.from_numpy(gradient))


@np.errstate(all="ignore")  # An overflow leaves no bound.
def _cost_in_stated_columns(
    program: Program, gradient: Tensor, theta: Tensor, total_slope: float, allowed: float
) -> float:
    """Measure the residual again in the user's own columns, and return what it takes off the bound.

    This sees any direction that the basis or a design has lost. A column whose residual r is more
    than rounding costs r²/2·alpha, the most that a model can gain along it.
    """
    basis = program.basis
    assert isinstance(program.penalty, Penalty)
    alpha, (mean, deviation) = program.penalty.alpha, basis.moments
    coef = apply(basis.transform, theta[: basis.rank]).numpy(force=True)
    scale = basis.penalty_scale.numpy(force=True)
    residual = np.linalg.norm(gradient.numpy()[:-1] + alpha * scale[:, None] ** 2 * coef, axis=1)
    # Only a whitened basis has shown that no direction is weak enough to hide in `allowed`.
    rounding = program.settings.largest_raw_residual * deviation + 16 * EPS * np.abs(mean)
    rounding *= total_slope
    if basis.whitened:
        rounding += allowed * np.sqrt(deviation**2 + basis.ridge * scale**2)
    excess = (residual / scale)[~(residual <= rounding)]
    return (excess @ excess / (2 * alpha) if alpha else math.inf) if len(excess) else 0.0


def bound_from_multipliers(program: Program, theta: Tensor, duals: Sequence[DualState]) -> Proof:
    """Return the bound of a program of linear inequalities, at multipliers of any size."""
    parts = [part.changed(gamma=math.inf) for part in program.parts]
    iterate = replace(program, parts=parts).at(theta, duals)
    proof = lower_bound(iterate)
    total_slope = _total_slope(program, [point.slopes() for point in iterate.points])
    rounding = program.basis.distortion(theta) + EPS * program.scales.size
    return proof if proof.bound > 4 * total_slope * rounding else TRIVIAL


def rounding_floor(iterate: Iterate, noise: float) -> float:
    """Return the change in the objective that errors of size `noise` in the outputs can make."""
    program = iterate.program
    size = program.group.largest(max(z.abs().max().item() for z in iterate.outputs))
    # Beyond this, it is no answer.
    noise = min(noise, 1e-9 * max(size, program.scales.spread) + 100 * EPS * program.scales.size)
    plain = amplified = 0.0
    for part, point in zip(program.parts, iterate.points, strict=True):
        envelope = point.envelope
        change = envelope.loss.variation(point.z, envelope.target, noise).unsqueeze(1)
        # A cost in the form of a hinge counts in full at its kink too.
        cost = envelope.cost + (envelope.gamma if part.tolerance is None else 0.0)
        plain += cost * dot(envelope.weight, change)
        if point.multipliers is not None:
            priced = dot(envelope.weight, row_sum(point.multipliers) * change)
            hard = math.isinf(envelope.gamma)
            plain, amplified = plain + 5 * priced * (not hard), amplified + priced * hard
    plain, amplified = program.group.total(plain), program.group.total(amplified)
    if not noise and program.scales.separable:  # A few more steps take the loss to rounding level.
        plain /= 20
    # Multipliers that diverge must not buy a certificate.
    return plain + min(5 * amplified, 1e3 * plain + 1e-8 * iterate.progress.primal)


def _total_slope(program: Program, slopes: Sequence[Tensor]) -> float:
    pairs = zip(program.parts, read([vector_norm(slope, 1) for slope in slopes]), strict=True)
    return program.group.total(sum(part.gain * size for part, size in pairs))
