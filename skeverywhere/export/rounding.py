"""How far an exported function strays from its estimator, and which hard bounds that may break."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere._fitting.result import Result
from skeverywhere._forms.additive import Line
from skeverywhere._table.domain import Domain
from skeverywhere.constraints import RequiredCases
from skeverywhere.export.c_trees import TreeSum
from skeverywhere.export.formulas import SplineSum
from skeverywhere.export.program import Program, link_of, one_output
from skeverywhere.export.syntax import quoted, rounded
from skeverywhere.requirements import Approximates, Bounded, Requirement
from skeverywhere.tolerances import is_smallest

FEWEST_POINTS, MOST_POINTS, MOST_ENTRIES = 2000, 100_000, 10_000_000
SAFETY = 2  # Other points, and fused multiply-adds, may round worse than any that was measured.
COARSE = 1e-3  # Rounding beyond this share of the values' range gets a warning in any case.
FLATTEST = 0.01  # Where the logistic is flatter, a probability says little of its logit.
TYPICAL_REACH = 10  # Of outputs from their mean, in units of the targets' spread.


class Rounding(NamedTuple):
    """The estimator's values at some points, and the exported function's distance from them."""

    values: np.ndarray
    errors: np.ndarray

    @property
    def allowance(self) -> float:
        return SAFETY * float(self.errors.max())


def measured(estimator: Any, program: Program, columns: RawColumns, domain: Domain) -> Rounding:
    """Run both on points of the domain. Only the program gets them rounded to its precision."""
    size = max(program.formula.n_terms, len(columns.layout.axes))
    points = _points(program, domain, min(max(MOST_ENTRIES // size, FEWEST_POINTS), MOST_POINTS))
    inner, result, rows = unwrap(estimator, columns.layout.rows(points))
    # Some points lie outside the domain on purpose, and `predict` need not warn of them.
    inner = copy.copy(inner)._publish(replace(result, encoder=replace(result.encoder, limits=None)))
    is_classifier = result.task.is_classification
    values = cast(Any, inner).predict_proba(rows)[:, 1] if is_classifier else inner.predict(rows)
    with np.errstate(all="ignore"):
        errors = abs(program(points) - values)
    if not np.isfinite(errors).all():
        raise ValueError(f"On this domain the model overflows {program.dtype}. Change the units.")
    return Rounding(values, errors)


def guessed(result: Result, program: Program, columns: RawColumns) -> Rounding:
    """Estimate a linear model's rounding from the size of its sums, where no domain is known."""
    line, task = cast(Line, one_output(result)), result.task
    center, reach = task.baseline[0], TYPICAL_REACH * task.spread
    offsets = abs(line.coef[0] * columns.inputs.at(np.zeros(1))).sum() + abs(line.intercept[0])
    noise = float(np.finfo(program.dtype).eps) * (offsets + abs(center) + reach)
    outputs = center + np.array([-task.spread, 0, task.spread])
    values = program.link.in_numpy(outputs)
    errors = abs(program.link.in_numpy(outputs + noise) - values)
    return Rounding(values, errors + np.spacing(abs(values).astype(program.dtype)))


def _points(program: Program, domain: Domain, n: int) -> np.ndarray:
    """Draw points evenly, towards the faces and corners, and evenly among a spline's pieces."""
    rng = np.random.default_rng(0)
    shape = rng.choice([1.0, 0.5, 0.1], (n, 1))
    quantiles = rng.beta(shape, shape, (n, len(domain.axes)))
    quantiles[0], quantiles[1] = 0, 1
    points, scaling = domain.at(quantiles), program.scaling
    if isinstance(program.formula, SplineSum):
        for i in np.flatnonzero(scaling.factor):
            knots, j = np.unique(program.formula.knots[i]).astype(float), scaling.column[i]
            t = np.interp(quantiles[2::2, j], np.linspace(0, 1, len(knots)), knots)
            points[2::2, j] = (t - scaling.shift[i]) / scaling.factor[i] + scaling.origin[i]
    if isinstance(program.formula, TreeSum):  # Across a split, no distance is small.
        points = rounded(points, program.dtype).astype(float)
    return domain.with_missing(domain.project(points), rng)


def is_coarse(result: Result, rounding: Rounding) -> bool:
    """Say whether rounding is large against the results, or the targets if those vary less."""
    task = result.task
    ends = task.baseline[0] + TYPICAL_REACH * task.spread * np.array([-1, 1])
    span = min(np.ptp(rounding.values) or np.inf, np.ptp(link_of(result).in_numpy(ends)))
    return bool(rounding.errors.max() > COARSE * span)


def endangered(result: Result, program: Program, rounding: Rounding) -> Iterator[str]:
    """Name the hard bounds that the estimator meets with less room than rounding may take."""
    change = rounding.allowance
    if result.task.is_classification:  # A log loss or a margin moves no more than the logit.
        slopes = (rounding.values * (1 - rounding.values)).clip(FLATTEST)
        change = SAFETY * (rounding.errors / slopes).max()
    for check in result.certificate._checks:
        is_bound = check.name is None or isinstance(result.constraints[check.name], RequiredCases)
        if is_bound and check.hard and not (check.n_violated or change <= check.room):
            yield "the hard tolerance" if check.name is None else quoted(check.name)
    for name, requirement in (result.requirements or {}).items():
        verdict = result.certificate.verdicts[name]
        if verdict.status == "refuted" or (
            isinstance(requirement, Bounded) and program.keeps_range
        ):
            continue
        if not _keeps(requirement, verdict.worst, rounding, result):
            yield quoted(name)


def _keeps(requirement: Requirement, worst: float, rounding: Rounding, result: Result) -> bool:
    """Say whether a requirement on the domain has room for rounding, if it bounds values."""
    if isinstance(requirement, Bounded):
        lower, upper = requirement._range()
        # The verdict's search may have been light. A classifier's may be of the other class.
        found = np.append(worst, [] if result.task.is_classification else rounding.values)
        least, most = link_of(result).in_numpy(np.array([-np.inf, np.inf]))
        rooms = [found - lower] * int(lower > least) + [upper - found] * int(upper < most)
        return bool((rounding.allowance <= np.array(rooms)).all())
    if isinstance(requirement, Approximates) and not is_smallest(requirement.tolerance):
        limit = getattr(requirement.tolerance, "fraction", requirement.tolerance)
        room = (limit - worst) * requirement._scales(rounding.values)
        return bool((SAFETY * rounding.errors <= room).all())
    return True
