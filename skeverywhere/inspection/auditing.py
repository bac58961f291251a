"""Gathers what is known of a fitted model's requirements."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from numbers import Real
from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from skeverywhere._core.certificate import Check
from skeverywhere._core.digits import rounded_up
from skeverywhere._core.sklearn_private import num_samples
from skeverywhere._core.verdict import Verdict
from skeverywhere._estimators.unwrap import Fit, innermost, is_constrained, unwrap
from skeverywhere._fitting.compilation import blaming
from skeverywhere._table.domain import Domain
from skeverywhere.box import Box
from skeverywhere.constraints import RequiredCases
from skeverywhere.inspection.audit_domain import domain_table, examined
from skeverywhere.inspection.audit_entry import AFFECTED, ON_DOMAIN, ON_ROWS, Cells, Entry
from skeverywhere.inspection.audit_page import Audit
from skeverywhere.inspection.guarantees import (
    check_probability,
    error_bound,
    held_out_rows_needed,
    violation_bound,
)
from skeverywhere.inspection.real_rows import completed
from skeverywhere.inspection.wording import (
    TARGET_UNITS,
    amount,
    described,
    quantity,
    statement,
)
from skeverywhere.requirements import Requirement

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
SEARCHED = (
    "A row is affected if it fails as it is, or against a copy with the requirement's columns "
    "changed. Only some values of a number are tried, so others may affect more rows."
)
PIPELINE = (
    "The constraints of the fit, and their domain, are in the columns that the pipeline's last "
    "step receives."
)

Asked = Mapping[str, tuple[Requirement, Verdict | None]]


def audit(
    estimator: Any,
    X: Any,
    y: ArrayLike | None = None,
    *,
    constraints: Mapping[str, Requirement] | None = None,
    domain: Box | None = None,
    confidence: float = 0.95,
) -> Audit:
    """Report on the requirements of any fitted model, in one page for a reviewer.

    Each requirement on a domain gets the verdict of :func:`verify`. If it is refuted, the audit
    adds the share of `X`'s rows that it affects, by how much, and an example from the worst.

    A constrained estimator's own requirements come first. For those on rows, it sets the training
    certificate beside :func:`violation_bound`. With `y`, it adds :func:`error_bound`.

    Parameters
    ----------
    estimator : estimator
        Any fitted regressor or classifier, Pipeline or search.
    X : array-like of shape (n_samples, n_features)
        Real rows. For the statements on new rows, they must be held out, and meet the conditions
        of :func:`violation_bound`.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
        Their targets. Without them, nothing is said of the error.
    constraints : dict of {str: requirement}, default=None
        Requirements on the domain, by name, as :func:`verify` takes them. Each replaces any of the
        estimator's own that has its name.
    domain : Box, default=None
        Where they must hold. None takes the estimator's `domain_`, or else the box of `X`. Those
        also fill the columns that a box does not name. With a box, the estimator's own
        requirements are verified again on it, unless a Pipeline's steps come before them.
    confidence : float, default=0.95
        That of each bound on its own, strictly between 0 and 1.

    Returns
    -------
    ~skeverywhere.inspection.Audit
        It prints, shows in a notebook, and has `to_frame` and `to_html`.

    Notes
    -----
    A row is affected if it breaks :class:`Bounded` or :class:`Approximates` as it is, or breaks
    another requirement against a copy of itself in which only that requirement's columns differ.
    About 125 values of a column are tried, most of them from `X`, so the share may be too low and
    is never too high. Where that would take over 500,000 predictions, the rows are a random sample.
    A row outside a box that you gave is not tried, nor is one with a label or a missing value that
    the estimator's `domain_` lacks. A number beyond the training rows is no obstacle.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import Increasing, audit
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = LinearRegression().fit(X, y)
    >>> report = audit(model, X, constraints={"s1": Increasing("s1")})
    >>> report.to_frame()[["verdict", "affected_share"]]
                 verdict  affected_share
    requirement
    s1           refuted             1.0
    """
    confidence, given = check_probability("confidence", confidence), _checked(constraints)
    (steps, inner), n_rows = innermost(estimator), num_samples(X)
    if not n_rows:
        raise ValueError("An audit needs at least one row in X.")
    fit = unwrap(estimator, X) if is_constrained(estimator) else None
    if fit is None and not given:
        raise TypeError(
            f"An audit needs requirements, and found {type(inner).__name__}, which has none of its "
            "own. Pass constraints=, such as {'income': Increasing('income')}."
        )
    entries: list[Entry] = []
    domains: dict[Domain, tuple[str, Cells]] = {}

    def add(model: Any, rows: Any, box: Box | None, asked: Asked) -> None:
        whole = completed(model, box, rows) if asked else None
        for name, (requirement, verdict) in asked.items():
            with blaming(name):
                entry, found = examined(model, rows, whole, name, requirement, verdict)
            entries.append(entry)
            if found not in domains:
                is_spanned = whole is not box
                domains[found] = domain_table(model, found, rows, confidence, is_spanned=is_spanned)

    subject, on_fit = f"{type(inner).__name__}, on {n_rows:,} rows.", []
    if fit is not None:
        checks = (c for c in fit.result.certificate._checks if (c.name or "tolerance") not in given)
        entries += [_on_rows(fit, y, check, confidence) for check in checks]
        box = None if steps else domain
        add(fit.estimator, fit.X, box, {k: v for k, v in _own(fit, box) if k not in given})
        subject, on_fit = _subject(fit, n_rows), _on_fit(fit, n_rows, has_steps=bool(steps))
    add(estimator, X, domain, {name: (each, None) for name, each in given.items()})

    is_affected = any(entry.impact for entry in entries)
    notes = ["The model was fitted under no requirement."] * (not entries)
    notes += [VERDICTS] * bool(domains) + [SEARCHED] * is_affected
    notes += [] if y is None else _on_errors(estimator, X, y, fit, confidence)
    notes += [ASSUMPTION.format(100 * confidence)] * (fit is not None or y is not None) + on_fit
    notes += [f"This audit was made by skeverywhere {import_module('skeverywhere').__version__}."]
    headings = (*ON_ROWS * any(e.check for e in entries), ON_DOMAIN, *[AFFECTED] * is_affected)
    return Audit(subject, tuple(entries), tuple(notes), headings, tuple(domains.values()))


def _checked(constraints: Any) -> Mapping[str, Requirement]:
    if not isinstance(constraints, Mapping | None):
        raise TypeError(
            "constraints must be a dict from names to requirements, such as "
            f"{{'income': Increasing('income')}}; got {type(constraints).__name__}."
        )
    for name, each in (constraints or {}).items():
        if not (isinstance(name, str) and isinstance(each, Requirement)):
            raise TypeError(
                "constraints takes requirements on a domain, such as Increasing, Indifferent or "
                f"Bounded, under names that are strings; got {type(each).__name__} for {name!r}."
            )
    return constraints or {}


def _own(fit: Fit, box: Box | None) -> Iterator[tuple[str, tuple[Requirement, Verdict | None]]]:
    """Yield the requirements of the fit, each with its verdict if that is for this domain."""
    given = getattr(fit.estimator, "constraints", None) or {}
    for name, record in (fit.result.requirements or {}).items():
        # Only the parameter has the function that a record names, unless it has changed since.
        live = given.get(name) if record._is_record else None
        is_same = isinstance(live, Requirement) and described(live._record()) == described(record)
        verdict = fit.result.certificate.verdicts[name] if box is None else None
        yield name, (given[name] if is_same else record, verdict)


def _subject(fit: Fit, n_rows: int) -> str:
    model = described(getattr(fit.result.encoder.model, "estimator", fit.result.encoder.model))
    return f"{type(fit.estimator).__name__} with the model {model}, on {n_rows:,} held-out rows."


def _on_fit(fit: Fit, n_rows: int, *, has_steps: bool) -> list[str]:
    result, certificate = fit.result, fit.result.certificate
    notes = [SAME_SIZE] * (n_rows == len(result.violation))
    notes += [PIPELINE] * bool(has_steps and result.by_constraint)
    return [*notes, f"Training {certificate._outcome()}.", *certificate._remarks]


def _on_rows(fit: Fit, y: ArrayLike | None, check: Check, confidence: float) -> Entry:
    result, name = fit.result, check.name
    measured = quantity(result, name)
    if name is None:
        rule = f"{result.rule:.6g}" if isinstance(result.rule, float) else described(result.rule)
        asks = f"the {measured.noun} to be at most {rule}{result.certificate._note}"
        words = f"the {measured.noun} is at most {amount(result.rule)}{result.certificate._note}"
        gamma, has_new_rows, reads_targets = result.gamma, True, True
    else:
        constraint = result.constraints[name]
        asks, words = described(constraint), statement(constraint, measured)
        gamma, has_new_rows = constraint.gamma, not isinstance(constraint, RequiredCases)
        is_number = isinstance(getattr(constraint, "tolerance", 0), Real)
        reads_targets = not (constraint._transforms and is_number)
    needs_targets, held_out = has_new_rows and reads_targets and y is None, None
    if has_new_rows and not needs_targets:
        held_out = violation_bound(fit.estimator, fit.X, y, confidence, name)
    found = check, held_out, None, words, needs_targets
    return Entry("tolerance" if name is None else name, asks, gamma, str(measured), *found)


def _on_errors(
    estimator: Any, X: Any, y: ArrayLike, fit: Fit | None, confidence: float
) -> list[str]:
    if fit is not None:
        noun, unit = quantity(fit.result, None)
    elif not is_classifier(estimator):
        noun, unit = "error", TARGET_UNITS
    elif hasattr(estimator, "predict_proba"):
        noun, unit = "log loss", "in nats"
    else:
        return []
    if num_samples(X) < (needed := held_out_rows_needed(1 - COVERAGE, confidence)):
        return [
            f"To bound the {noun} on {COVERAGE:.0%} of new rows takes {needed:,} held-out rows."
        ]
    bound = rounded_up(error_bound(estimator, X, y, COVERAGE, confidence), 4)
    return [f"On {COVERAGE:.0%} of new rows, the {noun} will be at most {bound:g}, {unit}."]
