"""Gathers what is known of a fitted model's requirements."""

import math
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skeverywhere._core.certificate import Check
from skeverywhere._core.digits import rounded_up
from skeverywhere._estimators.unwrap import Fit, locate, unwrap
from skeverywhere.constraints import RequiredCases
from skeverywhere.inspection.audit_page import Audit, Entry
from skeverywhere.inspection.guarantees import (
    bound_on_rate,
    check_probability,
    error_bound,
    held_out_rows_needed,
    violation_bound,
)
from skeverywhere.inspection.wording import described, quantity

__all__ = ["audit"]

COVERAGE = 0.99
ASSUMPTION = (
    "Each statement on new rows holds with {:.12g}% confidence on its own, if the held-out rows "
    "are independent draws from the distribution of future rows, and played no part in fitting or "
    "choosing the model."
)
SAME_SIZE = (
    "Caution: the fit had just as many rows as these. If they are the same rows, nothing said "
    "here about new rows is valid."
)
VERDICTS = (
    "A requirement that is proved holds at every point of the domain, and beyond it where its "
    "entry says so. One that is searched has no known counterexample, and no proof."
)
PIPELINE = "Constraints and the domain are in the columns that the pipeline's last step receives."


def audit(estimator: Any, X: Any, y: ArrayLike, *, confidence: float = 0.95) -> Audit:
    """Report on every requirement of a fitted model, in one table for a reviewer.

    It sets the training certificate beside :func:`violation_bound` on held-out rows, and the
    verdicts that the fit reached on the domain. It adds :func:`error_bound`, and how many of the
    rows lie outside the domain.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator, alone or in a pipeline or a search.
    X : array-like of shape (n_samples, n_features)
        Held-out rows, which meet the conditions of :func:`violation_bound`.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    confidence : float, default=0.95
        That of each bound on its own, strictly between 0 and 1.

    Returns
    -------
    ~skeverywhere.inspection.Audit
        It prints, shows in a notebook, and has `to_frame` and `to_html`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skeverywhere import Increasing, PointwiseConstrainedRegressor, audit
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = PointwiseConstrainedRegressor(120, constraints={"up": Increasing("bmi")})
    >>> report = audit(model.fit(X[:300], y[:300]), X[300:], y[300:])
    >>> report.to_frame().loc["up", "verdict"]
    'proved'
    """
    confidence = check_probability("confidence", confidence)
    fit = unwrap(estimator, X)
    result, certificate = fit.result, fit.result.certificate
    if y is None:
        raise ValueError("An audit compares predictions with targets: pass y.")
    n_rows = len(result.measure(fit.X, y).error)
    entries = [_on_rows(fit, y, check, confidence) for check in certificate._checks]
    requirements = result.requirements or {}
    entries += [
        Entry(name, described(requirements[name]), math.inf, verdict=verdict)
        for name, verdict in certificate.verdicts.items()
    ]
    notes = ["The model was fitted under no requirement."] * (not entries)
    notes += [ASSUMPTION.format(100 * confidence), *[SAME_SIZE] * (n_rows == len(result.violation))]
    notes += [_on_errors(fit, y, n_rows, confidence), *_on_domain(fit, confidence)]
    notes += [PIPELINE] * bool(locate(estimator)[0] and result.by_constraint)
    notes += [f"Training {certificate._outcome()}.", *certificate._remarks]
    notes += [f"This audit was made by skeverywhere {import_module('skeverywhere').__version__}."]
    model = described(getattr(result.encoder.model, "estimator", result.encoder.model))
    subject = f"{type(fit.estimator).__name__} with the model {model}, on {n_rows:,} held-out rows."
    return Audit(subject, tuple(entries), tuple(notes))


def _on_rows(fit: Fit, y: ArrayLike, check: Check, confidence: float) -> Entry:
    result, name = fit.result, check.name
    measured = quantity(result, name)
    if name is None:
        rule = f"{result.rule:.6g}" if isinstance(result.rule, float) else described(result.rule)
        asks = f"the {measured.noun} to be at most {rule}{result.certificate._note}"
        gamma, has_new_rows = result.gamma, True
    else:
        constraint = result.constraints[name]
        asks, gamma = described(constraint), constraint.gamma
        has_new_rows = not isinstance(constraint, RequiredCases)
    held_out = violation_bound(fit.estimator, fit.X, y, confidence, name) if has_new_rows else None
    return Entry("tolerance" if name is None else name, asks, gamma, str(measured), check, held_out)


def _on_errors(fit: Fit, y: ArrayLike, n_rows: int, confidence: float) -> str:
    noun, unit = quantity(fit.result, None)
    if n_rows < (needed := held_out_rows_needed(1 - COVERAGE, confidence)):
        return f"To bound the {noun} on {COVERAGE:.0%} of new rows takes {needed:,} held-out rows."
    bound = rounded_up(error_bound(fit.estimator, fit.X, y, COVERAGE, confidence), 4)
    return f"On {COVERAGE:.0%} of new rows, the {noun} will be at most {bound:g}, {unit}."


def _on_domain(fit: Fit, confidence: float) -> list[str]:
    if not fit.result.certificate.verdicts:
        return []
    domain = fit.estimator.domain_
    outside = bound_on_rate(np.logical_not(domain.contains(fit.X)), confidence)
    return [
        f"{VERDICTS} {outside.n_violated:,} of {outside.n_rows:,} held-out rows lie outside the "
        f"domain, and at most {outside._percent} of new rows will.",
        f"The domain is {domain!r}.",
    ]
