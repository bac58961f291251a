"""Random convex problems, each checked against cvxpy: `python -m tests.campaign --count 2000`.

The command fails if a fit makes a false claim or raises, if fewer than 99.8% of the well-posed
problems converge, or if the oracle confirms too few of the verdicts for the run to mean anything.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import replace

from joblib import Parallel, delayed
from sklearn.base import clone

import skeverywhere as ske
from tests.oracle import Oracle
from tests.random_problems import lopsided_case, random_case, widened_case

FALSE_CLAIMS = ("false optimal", "false infeasibility", "bound above optimum", "wrong objective")
CONFIRMED = ("optimal", "infeasible")
UNCONFIRMED = ("optimal, unconfirmed", "infeasible, unconfirmed")
LEAST_CONVERGED, LEAST_CONFIRMED = 0.998, 0.75


def judge(case):
    """Return a word for how the fit compares with the oracle."""
    oracle = Oracle(case)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            fitted = case.fit()
    except ske.InfeasibleToleranceError:
        room, model = oracle.room()
        if model is not None and oracle.upper_bound(model) < float("inf"):
            return "false infeasibility"
        return "infeasible" if room < 0 else "infeasible, unconfirmed"
    if any("disproves" in str(warning.message) for warning in caught):
        return "bound above optimum"

    certificate, answer = fitted.certificate_, oracle.solve()
    optimal, floor = certificate.status == "optimal", 1e-11 * oracle.unit

    def accusation(upper):
        if certificate.dual > (upper + floor) * (1 + 1e-8):
            return "bound above optimum"
        if optimal and certificate.primal > (upper + floor) * (1 + 1e-6):
            return "false optimal"
        return None

    # The oracle's own value raises a suspicion. Only a model that meets every constraint proves it.
    if accusation(answer.value) and (verdict := accusation(oracle.mended_value(answer.model))):
        return verdict
    if not optimal:  # Ill-posed: the hard constraints leave next to no room, either way.
        return "ill-posed, not converged" if abs(oracle.room()[0]) < 1e-7 else "not converged"
    recomputed, rounding = oracle.objective_of(fitted)
    allowed = 1e-6 * certificate.primal + floor + rounding
    if abs(recomputed - certificate.primal) > allowed:
        return "wrong objective"
    agrees = abs(answer.value - certificate.primal) <= allowed
    if not agrees and 100 < case.estimator.gamma < float("inf"):
        # A huge gamma magnifies Clarabel's errors. A smaller one can only lower the optimum.
        relaxed = replace(case, estimator=clone(case.estimator).set_params(gamma=100))
        agrees = abs(Oracle(relaxed).solve().value - certificate.primal) <= allowed
    return "optimal" if agrees else "optimal, unconfirmed"


def verdict_on(generator, seed):
    try:
        return judge(generator(seed))
    except Exception as error:  # One seed must not end a long run.
        return f"raised {error!r}"


def summarise(verdicts):
    """Print the counts, and return whether the campaign passed."""
    for verdict, count in verdicts.most_common():
        print(f"{count:6d}  {verdict}")
    confirmed = sum(verdicts[word] for word in CONFIRMED)
    settled = confirmed + sum(verdicts[word] for word in UNCONFIRMED)
    well_posed = verdicts.total() - verdicts["ill-posed, not converged"]
    converged, checked = settled / max(well_posed, 1), confirmed / max(settled, 1)
    print(f"{converged:.2%} of the well-posed problems converged or were proved infeasible")
    print(f"The oracle confirmed {checked:.2%} of those")
    honest = settled + verdicts["not converged"] == well_posed
    return honest and converged >= LEAST_CONVERGED and checked >= LEAST_CONFIRMED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--narrow", action="store_true", help="draw small, dense problems only")
    parser.add_argument("--lopsided", action="store_true", help="use Poisson, gamma and Quantile")
    arguments = parser.parse_args()
    generator = random_case if arguments.narrow else widened_case
    generator = lopsided_case if arguments.lopsided else generator
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    parallel = Parallel(arguments.jobs, return_as="generator")
    results = parallel(delayed(verdict_on)(generator, seed) for seed in seeds)
    verdicts = Counter()
    for seed, verdict in zip(seeds, results, strict=True):
        verdicts[verdict] += 1
        if verdict not in CONFIRMED + UNCONFIRMED:
            print(f"seed {seed}: {verdict}", flush=True)
    return int(not summarise(verdicts))


if __name__ == "__main__":
    sys.exit(main())
