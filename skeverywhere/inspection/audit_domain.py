"""The part of an audit that is about a whole domain."""

import math
from typing import Any

import numpy as np

from skeverywhere._core.verdict import Verdict
from skeverywhere._table.domain import Axis, Domain
from skeverywhere._table.values import column_words, is_missing
from skeverywhere._verify.breaches import Survey, survey, within
from skeverywhere._verify.probes.base import Probe
from skeverywhere.box import Box
from skeverywhere.inspection._displays.requirement import RequirementDisplay, axis_to_draw
from skeverywhere.inspection.audit_entry import Cells, Entry, Impact
from skeverywhere.inspection.guarantees import bound_on_rate
from skeverywhere.inspection.real_rows import points_of, some_inside, unread_columns, widened
from skeverywhere.inspection.wording import described
from skeverywhere.requirements import Requirement
from skeverywhere.verification import Outputs, outputs_of, verify

MOST_LISTED = 50
NONE_TRIED = "The real rows lie outside the domain, so none was tried"


def examined(
    estimator: Any, X: Any, box: Box | None, name: str, asked: Requirement, verdict: Verdict | None
) -> tuple[Entry, Domain]:
    """Verify a requirement unless its verdict is known, and set it beside real rows."""
    verdict = verdict or verify(estimator, asked, box)
    outputs = outputs_of(estimator, asked, box)
    stated = outputs.domain
    if verdict.status == "refuted" and (wider := widened(estimator, box, X)) is not box:
        outputs = outputs_of(estimator, asked, wider)
    domain, points = outputs.domain, points_of(outputs.domain, X)
    entry = Entry(name, described(asked._record()), math.inf, verdict=verdict)
    if not (probes := [] if asked._is_record else asked._probes(domain, outputs.response)):
        return entry, stated
    entry = entry._replace(statement=asked._statement(domain, outputs.response))
    bases, marks, impact = some_inside(domain, points), points[:0], None
    caption = "Each line is one of the audited rows" if len(bases) else "The line is a middling row"
    if verdict.status == "refuted":
        marks = domain.points(verdict.rows)
        found = survey(probes, outputs.evaluate, points, marks)
        bases = marks = marks if found.stencil is None else found.stencil
        impact = _impact(estimator, probes[0], outputs, found, marks, len(points))
        caption = "The dots are the rows in the table. A line is such a row"
    j = axis_to_draw(asked, probes, outputs, bases)
    multipliers = None if impact else np.empty(0)
    figure = RequirementDisplay._through(asked, outputs, j, bases, marks, multipliers)
    figure.title = f"{caption}, with only {column_words(domain.keys[j])} changed."
    return entry._replace(impact=impact, figure=figure), stated


def _impact(
    estimator: Any, probe: Probe, outputs: Outputs, found: Survey, shown: np.ndarray, n_rows: int
) -> Impact:
    domain, sizes = outputs.domain, found.sizes
    values = [a.values(x).tolist() for a, x in zip(domain.axes, shown.T, strict=True)]
    n_tried = found.n_rows - found.n_outside
    rows = f"{n_tried:,} real rows{', drawn at random' * (found.n_rows < n_rows)}"
    if found.n_outside:
        rows += f" ({found.n_outside:,} more lie outside the domain, and were not tried)"
    names = " and ".join(column_words(domain.keys[j]) for j in probe.varied)
    how = f"With other values of {names} tried in each, it" if names else "It"
    median, most = np.quantile(sizes, [0.5, 1]).tolist() if len(sizes) else (math.nan, math.nan)
    if found.position is None:
        words = f"{how} failed at none of {rows}" if n_tried else NONE_TRIED
        words += ". The table shows a row that could exist"
        head, example = "made-up row", []
    else:
        words = (
            f"{how} failed at {len(sizes):,} of {rows}. There {probe.about or 'the prediction'} "
            f"is off by a median of {median:.3g}, and by up to {most:.3g}, beyond what is allowed. "
            f"The table shows the worst, row {found.position:,}, counted from 0"
        )
        head = "real row"
        example = [dict(zip(domain.keys, row, strict=True)) for row in zip(*values, strict=True)]
    table = [["", head, *["changed"] * (len(shown) - 1)]]
    table += [[column_words(domain.keys[j]), *_shown(values[j])] for j in probe.varied]
    table += _predictions(estimator, outputs, shown)
    fixed = [j for j in range(len(values)) if j not in probe.varied]
    others = _listed([f"{column_words(domain.keys[j])} {_shown(values[j])[0]}" for j in fixed])
    words += f", which has {others}." if others else "."
    return Impact(found.n_rows, len(sizes), median, most, words, example, table)


def _predictions(estimator: Any, outputs: Outputs, points: np.ndarray) -> Cells:
    """Return what the model's user would see for some rows."""
    rows, labels = outputs.domain.rows(points), outputs.response.labels
    if labels and hasattr(estimator, "predict_proba"):
        values = np.asarray(estimator.predict_proba(rows))
        names = [f"probability of class {label!r}" for label in labels]
    else:
        method = outputs.method if labels else "predict"
        values = np.reshape(getattr(estimator, method)(rows), (len(points), -1))
        noun = "decision function" if labels else "prediction"
        names = [f"{noun} {k}" for k in range(values.shape[1])] if values.shape[1] > 1 else [noun]
    return [[name, *_shown(v.tolist(), 4)] for name, v in zip(names, values.T, strict=True)]


def _shown(values: list[Any], fewest: int = 7) -> list[str]:
    """Print values, with as many digits as tell them apart."""

    def text(value: Any, digits: int) -> str:
        if is_missing(value):
            return "missing"
        return f"{value:.{digits}g}" if isinstance(value, float) else str(value)

    tries = [[text(value, digits) for value in values] for digits in range(fewest, 18)]
    return max(tries, key=lambda texts: len(set(texts)))


def domain_table(
    estimator: Any, domain: Domain, X: Any, confidence: float, *, is_spanned: bool
) -> tuple[str, Cells]:
    """Say how many rows a domain leaves out, and list its columns."""
    unread = unread_columns(estimator, domain)
    outside = bound_on_rate(~within(domain, points_of(domain, X), unread), confidence)
    words = (
        f"{outside.n_violated:,} of {outside.n_rows:,} held-out rows lie outside the domain, and "
        f"at most {outside._percent} of new rows will."
    )
    if is_spanned:  # Then the rows have chosen the domain, and say nothing of new ones.
        words = f"{outside.n_violated:,} of the {outside.n_rows:,} rows lie outside the domain."
    if names := [column_words(domain.keys[j]) for j in sorted(unread)]:
        words += f" That leaves aside what the model does not read: {_listed(names)}."
    rows = [[str(a.key), "yes" if a.missing else "no", _allowed(a)] for a in domain.axes]
    words = f"The domain is every combination of these values. {words}"
    return words, [["column", "may be missing", "values"], *rows]


def _allowed(axis: Axis) -> str:
    if axis.levels is None and axis.low == axis.high:
        return f"{axis.low:.12g}"
    if axis.levels is None:
        return f"any number from {axis.low:.12g} to {axis.high:.12g}"
    return _listed(list(map(str, axis.allowed)))


def _listed(texts: list[str]) -> str:
    rest = len(texts) - MOST_LISTED
    return ", ".join(texts[:MOST_LISTED]) + f" and {rest:,} more" * (rest > 0)
