"""From a solution to the attributes of a fitted estimator."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Bunch

from skeverywhere._core.certificate import Certificate
from skeverywhere._core.certify import certify
from skeverywhere._core.group import Group
from skeverywhere._core.objective import violations
from skeverywhere._core.problem import (
    BOUND,
    OBJECTIVE,
    Key,
    Outputs,
    Problem,
    Solution,
    output_cache,
)
from skeverywhere._estimators import compilation
from skeverywhere._estimators.conflicts import listed
from skeverywhere._estimators.training import Training


def fitted_attributes(
    training: Training, problem: Problem, solution: Solution, tolerance: float | np.ndarray
) -> dict[str, Any]:
    """Certify a solution, and line its multipliers and violations up with the user's rows."""
    outputs = output_cache(solution.function)
    violation = _violations(problem, outputs)
    certificate = certify(problem, solution, outputs, violation, training.estimator.tol)
    if certificate.status == "not_converged":
        message = _shortfall(certificate, training, problem, solution, violation)
        warnings.warn(message, ConvergenceWarning, stacklevel=4)

    if training.kept is not None:
        # Rows of weight zero have no say in the certificate, but their violations are reported.
        # Other ranks may have no such rows, so this must not communicate.
        full = replace(training.full, group=Group())
        terms = compilation.compile_constraints(training.constraints, full)
        terms[BOUND] = full.term(training.bounded_loss, tolerance=tolerance)
        violation = _violations(replace(problem, terms=terms), outputs)

    def multipliers(key: Key) -> np.ndarray:
        values = np.zeros(len(violation[key]))
        if key in solution.multipliers:
            index = np.arange(len(problem.terms[key]))
            values[training.positions(key, index, problem)] = solution.multipliers[key]
        return values

    constraints = {}
    for name, constraint in training.constraints.items():
        keys = [key for key in problem.terms if key[0] == name]
        dual_coef = np.column_stack([multipliers(key) for key in keys])
        listed_transforms = isinstance(getattr(constraint, "transform", None), list | tuple)
        constraints[name] = Bunch(
            dual_coef_=dual_coef if listed_transforms else dual_coef[:, 0],
            violation_=np.maximum.reduce([violation[key] for key in keys]),
        )
    return {
        "dual_coef_": multipliers(BOUND),
        "violation_": violation[BOUND],
        "tolerance_": tolerance,
        "constraints_": constraints,
        "certificate_": certificate,
        "n_iter_": max(solution.n_iter, 1),
        "_sample_weight": copy.copy(training.given_weights),  # Multipliers are per unit of weight.
    }


def _violations(problem: Problem, outputs: Outputs) -> dict[Key, np.ndarray]:
    terms = problem.terms.items()
    return {key: violations(term, outputs) for key, term in terms if key[0] != OBJECTIVE}


def _shortfall(
    certificate: Certificate,
    training: Training,
    problem: Problem,
    solution: Solution,
    violation: dict[Key, np.ndarray],
) -> str:
    """Say what the fit failed to reach, and what to change."""
    sentences = ["The fit did not converge."]
    for key, excess in violation.items():
        if problem.terms[key].hard and excess.any():
            worst_first = np.argsort(-excess, kind="stable")[: np.count_nonzero(excess)]
            what = "The hard tolerance" if key == BOUND else f"The hard constraint {key[0]!r}"
            rows = listed(training.positions(key, worst_first, problem))
            sentences.append(f"{what} fails by up to {excess.max():.3g}, on rows {rows}.")
    if math.isfinite(certificate.gap):
        sentences.append(
            f"Its objective, {certificate.primal:.6g}, is proved to be within "
            f"{certificate.gap:.1e} of the best."
        )
    rounding = (
        "Rounding in the predictions is the limit: centre and scale the columns, or raise alpha, "
        "tol or the tolerance."
    )
    return " ".join([*sentences, solution.advice or rounding])
