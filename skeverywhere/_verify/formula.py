"""Proves a model's error against a function that is a formula."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.additive import Line
from skeverywhere._forms.base import Form, unclipped
from skeverywhere._forms.branch_and_bound import FAILS, bound_maximum
from skeverywhere._forms.claim import Attempt
from skeverywhere._forms.formula.elementary import flint
from skeverywhere._forms.formula.error import LINKS, ErrorBound, columns_on
from skeverywhere._forms.formula.pieces import pieces_of
from skeverywhere._forms.formula.steps import Formula
from skeverywhere._forms.formula.taylor import basis_of
from skeverywhere._forms.single_line import SingleLine
from skeverywhere._readers.formula import trace
from skeverywhere._readers.preprocessor import read
from skeverywhere._table.domain import Domain
from skeverywhere._verify.evaluations import Evaluations
from skeverywhere._verify.probes.base import Subject
from skeverywhere._verify.references import Distance, Opaque, Reference, reads_functions

WORK = 10**10  # Boxes, times the terms of a Taylor model, times the steps: about half a minute.
N_COMPARED = 64  # The values that differ most from the formula's, which must lie in its enclosure.
MOST_COLUMNS = 200
CLAMPED = "The model clamps a column within this domain. That of its fit would allow a proof."
SINGULAR = (
    "The function is a formula, but somewhere it is singular, or the error is within rounding of "
    "the tolerance, or above it."
)


@dataclass(frozen=True)
class Traced(Reference):
    formula: Formula
    domain: Domain

    def prove(self, subject: Subject, claim: Distance) -> Attempt:
        domain, prover = self.domain, subject.prover
        pieces = pieces_of(_as_computed(unclipped(subject.form), domain), claim.weights)
        if isinstance(pieces, str):
            return Attempt.failure(domain, pieces)
        if type(claim.link) not in LINKS:
            return Attempt.failure(domain, "No bound is known through this model's link.")
        if _extent(prover.domain) != _extent(domain):
            return Attempt.failure(domain, CLAMPED)
        floor = claim.scales and claim.scales(np.zeros(1)).item()
        parts = subject.form, pieces, prover.scope.readout, domain, claim.weights, claim.link
        bound = ErrorBound(self.formula, *parts, floor)
        columns = read([], domain, np.asarray)
        assert not isinstance(columns, str)
        n_terms = len(basis_of(len(domain.axes)).degrees)
        max_boxes = WORK // ((500 + n_terms) * (10 + len(self.formula.steps)) + pieces.work)
        scope = replace(prover.scope, readout=columns)
        with np.errstate(all="ignore"):  # What is undefined or overflows clears no box.
            attempt = bound_maximum(bound, claim.limit, scope, max_boxes, bound.cuts())
        if attempt.proved:
            return attempt
        reason = f"The function is a formula, but {attempt.reason}."
        return attempt._replace(reason=SINGULAR if attempt.reason == FAILS else reason)

    def objection(self, evaluations: Evaluations) -> str:
        points, values = evaluations.points, evaluations.values
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(abs(self.formula(points) - values), nan=np.inf)
            shares = np.nan_to_num(gaps / abs(values))
            worst = np.union1d(*(np.argsort(-each)[:N_COMPARED] for each in (gaps, shares)))
            if not len(worst := worst[gaps[worst] > 0]):
                return ""
            points, values = points[worst], values[worst]
            columns = columns_on(self.domain, points, np.zeros_like(points))
            center, radius = self.formula.enclose(columns).span.ball()
            # NumPy may add in another order, and its functions are off by a few roundings.
            agrees = abs(values - center) <= 8 * (radius + EPS * abs(values))
        if agrees.all():
            return ""
        i = agrees.argmin()
        return (
            f"The function returned {values[i]:.17g} at {evaluations.place(points[i])}, where the "
            f"formula that was read from it gives {center[i]:.17g}. A proof needs a function that "
            "treats all rows alike, on every call."
        )


@reads_functions
def _traced(function: Any, domain: Domain) -> Reference | None:
    if len(domain.axes) > MOST_COLUMNS:
        return None
    if isinstance(formula := trace(function, domain), str):
        return Opaque(formula)
    try:
        flint()
    except ImportError as error:
        return Opaque(str(error))
    return Traced(formula, domain)


def _as_computed(form: Form, domain: Domain) -> Form:
    """scikit-learn computes a line in float32 if its coefficients and rows are that narrow."""
    if type(form) is not Line or not domain.is_narrow:
        return form
    is_single = (form.coef.astype(np.float32) == form.coef).all()
    return SingleLine(form.coef, form.intercept) if is_single else form


def _extent(domain: Domain) -> list[tuple[Any, ...]]:
    return [(axis.low, axis.high, axis.levels) for axis in domain.axes]
