"""Conflicts that no model can escape: rows with identical inputs and distant targets."""

import numpy as np
from scipy.optimize import brentq

from skeverywhere._core.losses.base import CallableLoss
from skeverywhere._core.problem import BOUND, Conflict, Key, Problem

MARGIN = 1e-12  # A conflict smaller than this may be rounding.


def conflict_of_twins(problem: Problem) -> Conflict | None:
    """Find rows with identical inputs that no single prediction can satisfy."""
    conflicts = filter(None, (_conflict(problem, key) for key in _bounds(problem)))
    return max(conflicts, key=lambda conflict: conflict.factor, default=None)


def _bounds(problem: Problem) -> list[Key]:
    """The sides of one band count once, and the targets one by one."""
    return [BOUND] if problem.terms[BOUND].loss.output is None else list(problem.error_bound)


def _conflict(problem: Problem, key: Key) -> Conflict | None:
    term = problem.terms[key]
    if not term.hard or term.tolerance is None or isinstance(term.loss, CallableLoss):
        return None
    if term.loss.side != "both" and len(problem.error_bound) == 1:
        return None
    tolerance, identities = term.tolerance.numpy(), term.inputs[0][1].identities()
    bounded = np.flatnonzero(np.isfinite(tolerance))
    bounded = bounded[np.bincount(identities)[identities[bounded]] > 1]
    bounded = bounded[np.argsort(identities[bounded], kind="stable")]
    groups = np.split(bounded, np.flatnonzero(np.diff(identities[bounded])) + 1)
    factor_of = _class_factor if problem.task.is_classification else _interval_factor
    y = problem.y if term.loss.output is None else problem.y[:, term.loss.output]
    factors = [(factor_of(y[rows], tolerance[rows]), rows) for rows in groups if len(rows) > 1]
    conflicts = [(factor, rows) for factor, rows in factors if factor > 1 + MARGIN]
    if not conflicts:
        return None
    return Conflict(
        {key: np.sort(np.concatenate([rows for _, rows in conflicts]))},
        max(factor for factor, _ in conflicts),
        " Rows with identical inputs have targets too far apart; average or drop them.",
    )


def _interval_factor(y: np.ndarray, tolerance: np.ndarray) -> float:
    """Return a growth of the tolerances that the most distant pair of targets needs."""
    y = y.reshape(len(y), -1)
    highest, lowest = (y - tolerance[:, None]).argmax(0), (y + tolerance[:, None]).argmin(0)
    distances = np.linalg.norm(y[highest] - y[lowest], axis=1)
    return float(np.max(distances / (tolerance[highest] + tolerance[lowest])))


def _class_factor(y: np.ndarray, tolerance: np.ndarray) -> float:
    """Return the growth of the tolerances at which the probabilities asked for sum to 1."""
    tightest = np.array([tolerance[y == label].min() for label in np.unique(y)])
    if np.exp(-tightest).sum() <= 1:
        return 1.0
    upper = 2 * np.log(len(tightest)) / tightest.min()
    return brentq(lambda factor: np.exp(-factor * tightest).sum() - 1, 1, upper, rtol=1e-14)
