"""Random convex problems, each fixed by its seed.

Tests pin seeds of the generators, so a change to the order of the draws changes their problems.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import skeverywhere as ske
from tests.oracle import Case


@dataclass
class Listed:
    values: np.ndarray

    def __call__(self, X, y):
        return self.values


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_columns(rng):
    n, d = pick(rng, 8, 20, 40, 80, 150), pick(rng, 1, 2, 3, 5, 8, 12)
    signal = rng.standard_normal((n, d)) if rng.random() < 0.7 else rng.standard_t(3, (n, d))
    if rng.random() < 0.15:
        signal = np.round(signal)  # Ties and duplicated rows.
    if d > 2 and rng.random() < 0.15:
        signal[:, -1] = pick(rng, signal[:, 0], 1.0)
    scale = 10.0 ** rng.uniform(-1, 1, d) if rng.random() < 0.7 else 10.0 ** rng.uniform(-5, 5, d)
    return signal, (signal + pick(rng, 0, 0, 3, 1000)) * scale, scale


def random_gamma(rng):
    return pick(rng, 0.0, 1e-6, 0.1, 1.0, 5.0, 5.0, 100.0, 1e4, 1e8, np.inf, np.inf, np.inf)


def random_regression(rng, signal):
    n, k = len(signal), pick(rng, 1, 1, 1, 1, 1, 1, 3)
    unit, noise = pick(rng, 1, 1, 1, 1e-6, 1e3, 1e9), pick(rng, 1e-3, 0.3, 1, 1)
    errors = noise * rng.standard_t(pick(rng, 2, 30), (n, k))
    y = unit * (signal @ rng.standard_normal((signal.shape[1], k)) + errors + pick(rng, 0, 50))
    loss = pick(
        rng, "squared_error", "absolute_error", ske.Huber(unit * noise * pick(rng, 0.1, 1.5))
    )
    side = pick(rng, "both", "both", "both", "over", "under")
    options = {"loss": loss, "side": side} if k == 1 else {}
    tolerance = unit * np.quantile(np.linalg.norm(errors, axis=1), pick(rng, 0.3, 0.8, 0.95, 1.0))
    return ske.PointwiseConstrainedRegressor(tolerance, **options), y[:, 0] if k == 1 else y, unit


def random_classification(rng, signal):
    n, k = len(signal), pick(rng, 2, 2, 2, 3, 4)
    logits = signal @ rng.standard_normal((signal.shape[1], k)) * pick(rng, 0.5, 2, 8)
    y = (logits + rng.gumbel(size=(n, k))).argmax(axis=1)
    y[:k] = np.arange(k)
    tolerance = np.log(k) * pick(rng, 0.1, 0.7, 0.98, 1.02, 1.3, 2.5)
    return ske.PointwiseConstrainedClassifier(tolerance), y, 1.0


def random_constraints(rng, estimator, X, y, scale, unit):
    classifies = is_classifier(estimator)
    constraints, gammas = {}, (0.5, 20.0, np.inf, np.inf)
    column = int(rng.integers(X.shape[1]))
    if rng.random() < 0.2:
        stretch = 1 + 0.1 * (np.arange(X.shape[1]) == column)
        transform = pick(rng, ske.Shift(column, scale[column]), lambda X: X * stretch)
        tolerance = unit * pick(rng, 1e-3, 0.05, 0.5)
        constraints["invariant"] = ske.Invariance(transform, tolerance, pick(rng, *gammas))
    if rng.random() < 0.2 and y.ndim == 1:
        steps = [ske.Shift(j, scale[j]) for j in range(min(2, X.shape[1]))]
        label = 1 if classifies else None
        constraints["monotonic"] = ske.Monotonic(
            pick(rng, steps[0], steps), pick(rng, *gammas), label=label
        )
    if rng.random() < 0.2:
        rows = rng.choice(len(y), pick(rng, 1, 3), replace=False)
        cases = X[rows] + 0.3 * scale * rng.standard_normal((len(rows), X.shape[1]))
        demand = {"tolerance": unit * pick(rng, 0.05, 0.6)}
        if classifies and rng.random() < 0.6:
            demand = {"margin": pick(rng, 0.1, 2.0)}
        constraints["cases"] = ske.RequiredCases(cases, y[rows], gamma=pick(rng, *gammas), **demand)
    return constraints or None


def random_task(rng, signal):
    share = 0.4 if len(signal) < 400 else 0.15  # Many rows of log loss take the oracle seconds.
    return (random_classification if rng.random() < share else random_regression)(rng, signal)


def random_options(rng, estimator, X, y, scale, unit):
    classifies = is_classifier(estimator)
    estimator.set_params(
        gamma=random_gamma(rng),
        alpha=pick(rng, 0.0, 1e-8, 1e-4, 1e-4, 1e-4, 1e-2, 1.0),
        fit_intercept=bool(rng.random() < 0.85),
        constraints=random_constraints(rng, estimator, X, y, scale, unit),
    )
    if rng.random() < 0.2:
        factors = np.where(rng.random(len(y)) < 0.2, np.inf, rng.uniform(0.7, 3, len(y)))
        estimator.tolerance = Listed(estimator.tolerance * factors)
    if rng.random() < 0.1:
        rival = LogisticRegression(C=0.1, solver="newton-cholesky") if classifies else Ridge()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Any reference will do, converged or not.
            reference = rival.fit(X, rng.permutation(y))
        estimator.objective = ske.StayClose(reference, pick(rng, None, X[::2]))
    elif X.shape[1] == 1 and y.ndim == 1 and not classifies and rng.random() < 0.3:
        estimator.objective = ske.TotalVariation()
    weight = pick(rng, None, None, rng.integers(0, 4, len(y)) * 1.0, rng.lognormal(0, 2, len(y)))
    if weight is not None:
        weight[:4] += 1
    as_sparse = rng.random() < 0.1 and estimator.constraints is None and estimator.objective is None
    return Case(estimator, X, y, weight, as_sparse)


def random_case(seed):
    """Return a small, dense problem."""
    rng = np.random.default_rng(seed)
    signal, X, scale = random_columns(rng)
    estimator, y, unit = random_task(rng, signal)
    return random_options(rng, estimator, X, y, scale, unit)


def wide_columns(rng):
    n, d = pick(rng, *[(6, 10), (12, 30), (25, 40)] * 3, (15, 220))
    signal, scale = (
        rng.standard_normal((n, d)),
        10.0 ** (pick(rng, 0, 1, 4) * rng.uniform(-1, 1, d)),
    )
    X = (signal + pick(rng, 0, 0, 3, 1000)) * scale
    if rng.random() < 0.2:  # A timestamp in nanoseconds.
        scale[-1] = 1e16
        X[:, -1] = 1.7e18 + signal[:, -1] * scale[-1]
    return signal / np.sqrt(d), X, scale


def sparse_columns(rng):
    n, d = pick(rng, *[(15, 40), (40, 10), (100, 15)] * 3, (30, 300))
    signal = rng.standard_normal((n, d)) * (rng.random((n, d)) < 3 / d)
    scale = 10.0 ** (pick(rng, 0, 1, 4) * rng.uniform(-1, 1, d))
    return signal, signal * scale, scale


def redundant_columns(rng):
    """One-hot codes, which add up to the intercept, and a column that is the sum of two others."""
    n = pick(rng, *[30, 60, 120] * 5, 400, 800, 1500)
    codes = [np.eye(k)[rng.integers(k, size=n)] for k in pick(rng, [3], [2, 4], [7])]
    signal = np.column_stack([rng.standard_normal(n), *codes, codes[0][:, :2].sum(axis=1)])
    scale = 2.0 ** (
        pick(rng, 0, 0, 1) * rng.integers(-10, 10, signal.shape[1])
    )  # Without rounding.
    return signal, (signal + pick(rng, 0, 0, 1000)) * scale, scale


def offset_columns(rng):
    signal, _, scale = random_columns(rng)
    return signal, (signal + 10.0 ** rng.uniform(0, 6, len(scale))) * scale, scale


def shrink_steps(constraints, factor):
    for constraint in constraints.values():
        steps = getattr(constraint, "transform", [])
        for step in steps if isinstance(steps, list) else [steps]:
            if isinstance(step, ske.Shift):
                step.by *= factor
                if isinstance(constraint, ske.Invariance):
                    constraint.tolerance *= factor


def widened_case(seed):
    """Return a problem with the shapes, dependencies and scales that real data has."""
    rng = np.random.default_rng([seed, 1])
    columns = pick(
        rng, random_columns, offset_columns, wide_columns, sparse_columns, redundant_columns
    )
    signal, X, scale = columns(rng)
    estimator, y, unit = random_task(rng, signal)
    target = "plain" if is_classifier(estimator) else pick(rng, *["plain"] * 4, "exact", "offset")
    if target == "exact":
        y = unit * signal @ rng.integers(1, 4, (X.shape[1], *y.shape[1:]))
    elif target == "offset":
        y = y + unit * pick(rng, 1e3, 1e6, 1e9)
    case = random_options(rng, estimator, X, y, scale, unit)

    if target == "offset":
        estimator.fit_intercept = True
    if columns is sparse_columns:
        case.as_sparse, estimator.constraints, estimator.objective = True, None, None
    return with_wide_ranges(rng, case)


def with_wide_ranges(rng, case):
    estimator, y = case.estimator, case.y
    if rng.random() < 0.15:
        estimator.alpha = 0.0
    if rng.random() < 0.15:
        case.sample_weight = 10.0 ** rng.uniform(-pick(rng, 4, 8, 16), 0, len(y))
    if rng.random() < 0.2 and not callable(estimator.tolerance):
        decades = rng.uniform(*pick(rng, (0, 3), (0, 9), (-3, 3)), len(y))
        estimator.tolerance = Listed(
            estimator.tolerance * 10 ** (decades * rng.integers(2, size=len(y)))
        )
    if rng.random() < 0.4 and estimator.constraints:
        shrink_steps(estimator.constraints, pick(rng, 1e-3, 1e-6))
    return case


def lopsided_targets(rng, signal, loss):
    """Return targets for a loss, their errors under the true model, and a typical size of those."""
    n, unit = len(signal), pick(rng, 1, 1, 1, 1e-6, 1e3, 1e9)
    z = signal @ rng.standard_normal(signal.shape[1])
    if isinstance(loss, ske.Quantile):
        errors = pick(rng, 1e-3, 0.3, 1, 1) * rng.standard_t(pick(rng, 2, 30), n)
        return unit * (z + errors + pick(rng, 0, 50, 1e6)), unit * errors, unit
    level = pick(rng, 0.3, 3, 3, 100, 1e4)
    mean = level * np.exp((pick(rng, 0.1, 0.5, 1.5) * z / (z.std() or 1)).clip(-5, 5))
    shape = pick(rng, 0.5, 3, 30, 1e4)
    y = mean * rng.gamma(shape, 1 / shape, n)
    if loss == "poisson":
        y = rng.poisson(y) + 1.0 * (np.arange(n) == 0)
    return unit * y, unit * (y - mean), unit * level


def lopsided_case(seed):
    """Return a problem with a Poisson, gamma or quantile loss."""
    rng = np.random.default_rng([seed, 2])
    columns = pick(
        rng, *[random_columns] * 3, offset_columns, wide_columns, sparse_columns, redundant_columns
    )
    signal, X, scale = columns(rng)
    loss = pick(rng, "poisson", "gamma", ske.Quantile(pick(rng, 0.02, 0.3, 0.5, 0.9)))
    y, errors, unit = lopsided_targets(rng, signal, loss)
    tolerance = np.quantile(np.abs(errors), pick(rng, 0.3, 0.8, 0.95, 1.0))
    if loss == "poisson" and seed % 3 == 2:  # Some bands then end just at zero.
        tolerance = y[y > 0][np.abs(y[y > 0] - tolerance).argmin()]
    side = pick(rng, "both", "both", "both", "over", "under")
    estimator = ske.PointwiseConstrainedRegressor(tolerance, loss=loss, side=side)
    case = random_options(rng, estimator, X, y, scale, unit)

    if rng.random() < 0.15:
        estimator.tolerance = ske.Relative(pick(rng, 0.1, 0.5, 1.0, 2.0), 0.01 * unit)
    if isinstance(loss, str) and "invariant" in (estimator.constraints or {}):
        estimator.constraints["invariant"].tolerance /= unit  # It is on the log mean.
    if isinstance(loss, str) and isinstance(estimator.objective, ske.StayClose):
        positive = TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp)
        with warnings.catch_warnings(action="ignore"):
            estimator.objective.reference = positive.fit(X, rng.permutation(y) + 0.1 * unit)
    if columns is sparse_columns:
        case.as_sparse, estimator.constraints, estimator.objective = True, None, None
    return with_wide_ranges(rng, case)
