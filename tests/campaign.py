"""Random convex problems, each checked against cvxpy: `python -m tests.campaign --count 2000`.

A problem is fixed by its seed. The command fails if a fit makes a false claim, or if fewer than
99% of the well-posed problems converge.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

import skeverywhere as ske
from tests.oracle import Case, Oracle

FALSE_CLAIMS = ("false optimal", "false infeasibility", "bound above optimum", "wrong objective")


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
    classifies = isinstance(estimator, ske.PointwiseConstrainedClassifier)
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


def random_case(seed):
    rng = np.random.default_rng(seed)
    signal, X, scale = random_columns(rng)
    classifies = rng.random() < 0.4
    estimator, y, unit = (random_classification if classifies else random_regression)(rng, signal)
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


def judge(case):
    """Return a word for how the fit compares with the oracle."""
    oracle = Oracle(case)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The status is judged.
            fitted = case.fit()
    except ske.InfeasibleToleranceError:
        return "false infeasibility" if oracle.room() > 1e-12 else "infeasible"
    certificate, answer = fitted.certificate_, oracle.solve()
    floor = 1e-11 * oracle.unit

    if answer.excess <= 1e-7:  # The oracle's model is an upper bound, once its excess is paid for.
        upper = answer.value + 2 * answer.slack + floor
        if certificate.dual > upper * (1 + 1e-8):
            return "bound above optimum"
        if certificate.status == "optimal" and certificate.primal > upper * (1 + 1e-6):
            return "false optimal"
    if certificate.status == "optimal":
        recomputed = oracle.objective_of(fitted)
        if abs(recomputed - certificate.primal) > 1e-6 * certificate.primal + floor:
            return "wrong objective"
        agrees = abs(answer.value - certificate.primal) <= 1e-6 * certificate.primal + floor
        return "optimal" if agrees else "optimal, oracle worse or failed"
    # Ill-posed: the hard constraints leave next to no room, either way.
    return "ill-posed, not converged" if abs(oracle.room()) < 1e-7 else "not converged"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    verdicts = Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        verdict = judge(random_case(seed))
        verdicts[verdict] += 1
        if verdict in FALSE_CLAIMS or "not converged" in verdict:
            print(f"seed {seed}: {verdict}", flush=True)
    for verdict, count in verdicts.most_common():
        print(f"{count:6d}  {verdict}")
    well_posed = arguments.count - verdicts["ill-posed, not converged"]
    converged = 1 - verdicts["not converged"] / well_posed
    print(f"{converged:.2%} of the well-posed problems converged or were proved infeasible")
    return int(converged < 0.99 or any(verdicts[claim] for claim in FALSE_CLAIMS))


if __name__ == "__main__":
    sys.exit(main())
