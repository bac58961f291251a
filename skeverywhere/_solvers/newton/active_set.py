"""A head start for quadratic programs, from DAQP's active-set method on the rows near their bounds.

Squared error under hard linear bounds is such a program. So is a soft bound on it, which charges
gamma·(2·t·e + e²) for an error that exceeds t by e. The log loss of two classes is a sequence of
them. Each row that is not near is taken to stay on its side, and joins the near ones if it does
not. Nothing here is trusted: the result is only a start for the solve on all rows, which proves its
own bound.
"""

import math
from collections.abc import Hashable
from itertools import zip_longest
from typing import NamedTuple

import daqp
import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from skeverywhere._core.losses.base import PolyhedralLoss
from skeverywhere._core.losses.logits import BinaryLogLoss
from skeverywhere._core.losses.residual import SquaredError
from skeverywhere._solvers.newton.inequalities import Charge, Inequalities
from skeverywhere._solvers.newton.program import Part, Program
from skeverywhere._solvers.newton.schedule import Start
from skeverywhere._solvers.newton.settings import NewtonSettings
from skeverywhere._solvers.newton.systems import DirectSystem

SOFT = 8  # DAQP's flag for an inequality that may fail, at a price.


class _Quadratic(NamedTuple):
    """The objective without its bounds, as a function of the step."""

    value: float
    gradient: np.ndarray
    hessian: np.ndarray

    def slope(self, step: np.ndarray) -> np.ndarray:
        return self.gradient + self.hessian @ step


class PathPoint(NamedTuple):
    """A solution, with what spares the next program of a path its passes over the rows."""

    start: Start
    terms: list[Hashable]
    charges: list[Charge]


def _suits(program: Program, theta: Tensor) -> bool:
    def suits(part: Part) -> bool:
        envelope = part.envelope
        if math.isinf(envelope.gamma):
            return isinstance(envelope.loss, PolyhedralLoss)
        has_kink = not envelope.gamma or bool(envelope.threshold.min() > 0)
        return type(envelope.loss) in (SquaredError, BinaryLogLoss) and has_kink

    gammas, settings = [part.envelope.gamma for part in program.parts], program.settings
    is_soft = any(0 < gamma < math.inf for gamma in gammas)
    is_small = len(theta) <= (settings.most_soft_qp_size if is_soft else settings.most_qp_size)
    is_quadratic = program.has_smooth_cost and all(map(suits, program.parts))
    return theta.shape[1] == 1 and is_small and any(gammas) and is_quadratic


def active_set_start(
    program: Program, system: DirectSystem, theta: Tensor, tol: float, path: list[PathPoint]
) -> Start | None:
    """Return the solution, or None for another kind of program, or if a few rounds found none.

    `path` holds the last two solutions on these rows, and is kept up to date.
    """
    if not _suits(program, theta):
        return None
    settings = program.settings
    if not any(isinstance(part.envelope.loss, BinaryLogLoss) for part in program.parts):
        earlier = [each for each in path if each.terms == system.terms]
        solved = _solve_quadratic_program(program, system, tol, *_guess(program, theta, earlier))
        path[:] = [*earlier[-1:], solved] if solved else []
        return solved and solved.start
    if not program.basis.is_tame or program.designs[0].n_rows >= settings.fewest_screened_rows:
        return None
    outputs, is_step = program.outputs(theta), False
    for _ in range(settings.max_expansions):
        if (solved := _solve_quadratic_program(program, system, tol, theta, outputs, [])) is None:
            break
        start = solved.start
        is_step |= start.is_step
        if (start.theta - theta).norm() < settings.last_expansion_step:
            return start._replace(is_step=is_step, is_inside=False)
        theta, outputs = start.theta, start.outputs or []
    return None


def _guess(
    program: Program, theta: Tensor, path: list[PathPoint]
) -> tuple[Tensor, list[Tensor], list[Charge]]:
    """Extrapolate a path's solutions with their outputs, or else begin at `theta`."""
    if len(path) < 2:
        return theta, program.outputs(theta), []
    (before, *_), (last, _, charges) = path
    way = last.theta - before.theta
    pairs = zip(before.outputs or [], last.outputs or [], strict=True)
    step = way.numpy(force=True)[:, 0] / program.scales.spread
    return last.theta + way, [a.lerp(b, 2.0) for a, b in pairs], [c.after(step) for c in charges]


@np.errstate(all="ignore")  # A step that overflows is dropped.
def _solve_quadratic_program(
    program: Program,
    system: DirectSystem,
    tol: float,
    theta: Tensor,
    outputs: list[Tensor],
    charges: list[Charge],
) -> PathPoint | None:
    settings = program.settings
    # In these units the smooth part has a curvature near 1, and the outputs a spread of 1.
    length, unit = program.scales.spread, program.scales.unit
    model = system.cost_model(theta, outputs)
    value, gradient = (each.numpy(force=True) for each in model.expand(theta))
    hessian = model.hessian.numpy(force=True) * (length**2 / unit)
    cost = _Quadratic(value.item() / unit, gradient[:, 0] * (length / unit), hessian)
    count = 2 * len(theta) + settings.near_qp_rows
    by_part = [
        Inequalities(part, program, outputs[part.source], count) if part.envelope.gamma else None
        for part in program.parts
    ]
    bounds, anchor = [each for each in by_part if each], np.zeros(len(theta))
    for _ in range(settings.max_qp_rounds):
        charges = [each.charge(earlier) for each, earlier in zip_longest(bounds, charges)]
        if (step := _solve_near(cost, charges, bounds, tol, settings)) is None:
            return None
        end = theta + torch.from_numpy(length * step[:, None]).to(theta.device)
        moved = program.outputs(end)  # Anew, so that no error builds up along a path.
        wrong = [each.misplaced(moved[each.source]) for each in bounds]
        if not any(map(len, wrong)):
            multipliers = [each.multipliers() if each else None for each in by_part]
            is_step, noise = bool(np.abs(step).max() > 1e-6), program.noise(end)
            is_inside = all(each.is_inside(noise) for each in bounds)
            rho = settings.qp_relative_rho
            start = Start(end, multipliers, rho, math.nan, moved, is_step, is_inside)
            return PathPoint(start, system.terms, [each.after(step) for each in charges])
        pairs = list(zip(bounds, wrong, strict=True))
        if overshot := sum(len(index) for each, index in pairs if each.is_soft) > count / 2:
            anchor = _move_anchor(cost, bounds, anchor, step)
        for each, index in pairs:
            if overshot and each.is_soft:
                each.split()
            else:
                each.take_on(index)
    return None


def _solve_near(
    cost: _Quadratic,
    charges: list[Charge],
    bounds: list[Inequalities],
    tol: float,
    settings: NewtonSettings,
) -> np.ndarray | None:
    """Return the best step if the other rows keep their sides, and set the prices.

    It stays inside the bounds, by a margin that costs a share of `tol`.
    """
    _, gradient, hessian = cost
    for each, charge in zip(bounds, charges, strict=True):
        gradient = gradient + each.gamma * charge.gradient
        hessian = hessian + each.gamma * charge.hessian
    tables = [each.table(each.near) for each in bounds]
    rows, first, price, curvature = map(np.concatenate, zip(*tables, strict=True))
    is_soft, model = curvature > 0, daqp.Model()
    model.settings = {"primal_tol": settings.qp_accuracy}
    rows, senses = np.ascontiguousarray(rows), SOFT * is_soft.astype(np.intc)
    if not len(rows) or model.setup(hessian, gradient, rows, -first, None, senses)[0] < 0:
        return None
    softness = 1 / np.where(is_soft, curvature, 1.0)
    model.soft_weights(rho_u=softness, w_u=price)
    step, _, flag, info = model.solve()
    if flag > 0 and (prices := info["lam"] @ ((info["lam"] < price) | ~is_soft)) > 0:
        value = max(cost.value + cost.slope(step / 2) @ step, 0.0)
        margin = min(settings.margin_share * tol * value / prices, settings.largest_margin)
        model.update(bupper=-first - margin)
        model.soft_weights(rho_u=softness, w_u=(price - curvature * margin).clip(min=0))
        step, _, flag, info = model.solve()
    ends = np.cumsum([len(each.near) for each in bounds])
    for each, prices in zip(bounds, np.split(info["lam"].clip(min=0), ends), strict=False):
        each.prices = prices
    return step if flag > 0 and np.isfinite(step).all() else None


def _move_anchor(
    cost: _Quadratic, bounds: list[Inequalities], anchor: np.ndarray, step: np.ndarray
) -> np.ndarray:
    """Go towards a step that took many rows across their bounds, for as long as that pays."""
    way, slopes = step - anchor, [each.slope_along() for each in bounds]
    first, curvature = cost.slope(anchor) @ way, way @ cost.hessian @ way

    def slope(share: float) -> float:
        return first + share * curvature + sum(each(share) for each in slopes)

    share = brentq(slope, 0, 1, xtol=1e-3) if slope(0) < 0 < slope(1) else 1.0
    for each in bounds:
        each.move_anchor(share)
    return anchor + share * way
