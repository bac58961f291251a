"""Solutions and conflicts in the user's terms: by the given rows, and in words."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.certificate import Certificate
from skeverywhere._core.certify import certify
from skeverywhere._core.objective import violations
from skeverywhere._core.problem import (
    ERROR_BOUND,
    OBJECTIVE,
    Conflict,
    Key,
    Outputs,
    Term,
)
from skeverywhere._core.rows import Table
from skeverywhere._fitting.solved import Solved
from skeverywhere._fitting.spec import Spec
from skeverywhere._fitting.training_set import TrainingSet
from skeverywhere._table.values import listed
from skeverywhere.constraints import LinearConstraint
from skeverywhere.exceptions import InfeasibleToleranceError

CROSS_FITTED = (
    "The preprocessor's fit_transform differs from its transform. The objective, with any soft "
    "error bound, is for the first. Hard bounds, constraints and all violations are for predict."
)
ELSEWHERE = "on other ranks"
NOT_EXACT = (
    "The smallest tolerance can be proved only for model='linear' or 'kernel', a Spline or a "
    "Polynomial, with solver='auto' and no callable loss, objective or constraint. Otherwise, use "
    "tolerance_path to see which tolerances training reaches."
)
NO_SMALLEST = (
    "No tolerance was proved infeasible, so there is no smallest one: the model can separate the "
    "classes, or fit every row. Give tolerance as a number."
)
ROUNDING = (
    "Rounding in the predictions is the limit: centre and scale the columns, or raise alpha, tol "
    "or the tolerance."
)


class Report(NamedTuple):
    """The part of a result that comes from measuring a solution."""

    certificate: Certificate
    dual_coef: np.ndarray
    violation: np.ndarray
    by_constraint: dict[str, Bunch]
    warning: str


def report(spec: Spec, data: TrainingSet, solved: Solved, outputs: Outputs) -> Report:
    """Certify a solution, and line its multipliers and violations up with the given rows."""
    problem, solution, found = solved.problem, solved.solution, solved.on_domain
    skipped = {OBJECTIVE, *spec.requirements}  # A requirement gets a verdict instead.

    def measured(terms: Mapping[Key, Term]) -> dict[Key, np.ndarray]:
        shown = (key for key in terms if key[0] not in skipped)
        return {key: data.violations(key, terms[key], solution.function, outputs) for key in shown}

    violation, warnings = measured(problem.terms), []
    has_alpha = spec.alpha is not None and spec.model._alpha is None  # The user's own number.
    known = found.verdicts, found.true_bound, [CROSS_FITTED] * data.is_cross_fitted
    certificate = certify(problem, solution, outputs, violation, spec.tol, has_alpha, *known)
    if certificate.status == "not_converged":
        hard = {key: excess for key, excess in violation.items() if problem.terms[key].hard}
        imposed = ((key[0], t) for key, t in problem.terms.items() if key[0] in spec.requirements)
        missed = [name for name, term in imposed if violations(term, outputs).any()]
        refuted = [
            f"Constraint {k!r} is {v}." for k, v in found.verdicts.items() if v.status == "refuted"
        ]
        # A refutation says all there is to say, unless the solver fell short too.
        advice = solution.advice or ROUNDING * (not refuted)
        warnings = [_shortfall(certificate, data, hard, missed), advice, *refuted]
        warnings += [found.advice] * bool(refuted)
    warning = " ".join(filter(None, [*warnings, found.warning]))
    # Rows of weight zero have no say in the certificate, but their violations are reported.
    if (terms := data.given_terms(problem, solved.tolerance)) is not problem.terms:
        violation = measured(terms)

    def multipliers(key: Key) -> np.ndarray:
        known, values = solution.multipliers.get(key), np.zeros(len(violation[key]))
        if known is not None and key[0] in data.stand_ins:
            return np.broadcast_to(known, len(values))
        if known is not None:
            values[data.positions(key, np.arange(len(known)))] = known
        return values

    by_constraint = {}
    for name, constraint in spec.constraints.items():
        keys = [key for key in problem.terms if key[0] == name]
        dual_coef = np.array([multipliers(key) for key in keys]).T
        has_columns = isinstance(getattr(constraint, "transform", None), list | tuple)
        has_columns &= not isinstance(constraint, LinearConstraint)
        if has_columns and len(keys) > len(constraint._transforms):  # A term for each target.
            dual_coef = dual_coef.reshape(len(dual_coef), len(constraint._transforms), -1).max(2)
        by_constraint[name] = Bunch(
            dual_coef_=dual_coef if has_columns else dual_coef.max(axis=1),
            violation_=np.array(reduce(np.maximum, (violation[key] for key in keys))),
        )
    sides = [(multipliers(key), violation[key]) for key in problem.error_bound]
    dual_coef, excess = (reduce(np.maximum, each) for each in zip(*sides, strict=True))
    return Report(certificate, dual_coef, excess, {**by_constraint, **found.binding}, warning)


def _shortfall(
    certificate: Certificate,
    data: TrainingSet,
    hard: Mapping[Key, np.ndarray],
    missed: Iterable[str],
) -> str:
    """Say what a fit failed to reach: its hard constraints, and the `missed` requirements."""
    sentences = ["The fit did not converge."]
    for key, excess in hard.items():
        if excess.any():
            worst_first = np.argsort(-excess, kind="stable")[: np.count_nonzero(excess)]
            what = (
                "The hard tolerance" if key[0] == ERROR_BOUND else f"The hard constraint {key[0]!r}"
            )
            rows = listed(data.positions(key, worst_first).tolist())
            sentences.append(f"{what} fails by up to {excess.max():.3g}, on rows {rows}.")
    for name in dict.fromkeys(missed):
        sentences.append(f"It misses {name!r}, or the margin inside it, on rows of the domain.")
    if math.isfinite(certificate.gap):
        sentences.append(
            f"Its objective, {certificate.primal:.6g}, is proved to be within "
            f"{certificate.gap:.1e} of the best."
        )
    return " ".join(sentences)


def infeasibility_error(
    conflict: Conflict,
    positions: dict[str, np.ndarray],
    points: Mapping[str, Table],
    tolerance: float | np.ndarray,
    auto: bool,
) -> InfeasibleToleranceError:
    """Word a conflict. `positions` holds each owner's conflicting rows, as the user counts them."""
    rows = positions.get(ERROR_BOUND, np.empty(0, dtype=np.intp))
    others = {name: index for name, index in positions.items() if name != ERROR_BOUND}
    places = {name: f"rows {listed(index.tolist())}" for name, index in others.items()}
    for name, table in points.items():
        values = np.asarray(table).tolist()
        others[name] = np.arange(len(values))
        places[name] = (
            f"at the points {str(values[:3])[1:-1]:.300}{' and more' * (len(values) > 3)}"
        )
    named = " and ".join(f"{name!r} ({place})" for name, place in places.items())
    # In a distributed fit, all the conflicting rows may be on other ranks.
    if ERROR_BOUND not in positions and np.isinf(conflict.factor):
        soften = "" if points and points.keys() == others.keys() else "give it a finite gamma, "
        message = (
            f"No model of this kind meets the hard constraints {named or ELSEWHERE}. Loosen one, "
            f"{soften}or use a more flexible model.{conflict.reason}"
        )
        return InfeasibleToleranceError(message, rows, np.inf, others, points)

    if np.ndim(tolerance):
        smallest = conflict.factor
        subject, need = "these tolerances", f"They must grow by a factor above {smallest:.10g}."
    else:
        smallest = conflict.factor * float(tolerance)
        subject = f"tolerance={tolerance:.10g}"
        need = f"The smallest feasible tolerance is at least {smallest:.10g}."
    company = f", together with the constraints {named}" if others else ""
    message = (
        f"No model of this kind meets {subject} on every row. {need} The conflicting rows are "
        f"{listed(rows.tolist()) or ELSEWHERE}{company}."
        f"{conflict.reason} Raise the tolerance, or use a finite gamma to let some rows miss it."
    )
    if auto:
        message += (
            " tolerance='auto' is a quantile of an ordinary fit's errors, which the worst rows "
            "exceed by design, so it seldom suits gamma=np.inf."
        )
    return InfeasibleToleranceError(message, rows, smallest, others, points)
