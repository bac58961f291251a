"""Checks of a requirement that see a model through its public predictions alone."""

import numpy as np

from skeverywhere import Bounded, Concave, Convex, Decreasing, Increasing

SIGNS = {Increasing: (0, None), Convex: (0, None), Decreasing: (None, 0), Concave: (None, 0)}


def limits(requirement):
    lower, upper = SIGNS.get(type(requirement)) or (requirement.lower, requirement.upper)
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


def order(requirement):
    return {Bounded: 0, Convex: 2, Concave: 2}.get(type(requirement), 1)


def heights(model, requirement, rows):
    """Return what the requirement is about, with a column for each quantity."""
    if not hasattr(model, "classes_"):
        return model.predict(rows).reshape(len(rows), -1)
    k = 1 if requirement.label is None else list(model.classes_).index(requirement.label)
    if isinstance(requirement, Bounded):
        return model.predict_proba(rows)[:, [k]]
    logits = model.decision_function(rows)
    if logits.ndim == 1:
        return (logits if k else -logits)[:, None]
    return logits[:, [k]] - np.delete(logits, k, axis=1)


def assert_holds(model, requirement, low, high, n_lines=40, n_steps=101):
    """Search lines through a box of numbers, many of them on its faces and edges."""
    low, high = np.asarray(low, dtype=float), np.asarray(high, dtype=float)
    shares = np.random.default_rng(1).uniform(-0.3, 1.3, (n_lines, 1, len(low))).clip(0, 1)
    j, n = getattr(requirement, "column", 0), order(requirement)
    shares = np.repeat(shares, n_steps, axis=1)
    shares[:, :, j] = np.linspace(0, 1, n_steps)
    rows = (low + shares * (high - low)).clip(low, high)
    values = heights(model, requirement, rows.reshape(-1, len(low))).reshape(n_lines, n_steps, -1)
    # Bounded holds for the predictions themselves, but their differences carry rounding.
    rounding = 1e-12 * (1 + np.abs(values).max()) if n else 0.0
    step = np.diff(rows[0, :, j])[:, None] if n == 1 else 1.0
    differences, (lower, upper) = np.diff(values, n, axis=1), limits(requirement)
    assert (differences - lower * step).min() >= -rounding, requirement
    assert (differences - upper * step).max() <= rounding, requirement


def assert_shows_failure(model, requirement, rows, low, high):
    n, (lower, upper) = order(requirement), limits(requirement)
    assert len(rows) == n + 1
    assert ((low <= rows) & (rows <= high)).all()
    values = heights(model, requirement, rows)
    if n:
        assert not np.ptp(np.delete(rows, requirement.column, axis=1), axis=0).any()
        steps = np.diff(rows[:, requirement.column])
        assert (steps > 0).all()
        values = np.diff(np.diff(values, axis=0) / steps[:, None], n - 1, axis=0)
    assert values.min() < lower or values.max() > upper
