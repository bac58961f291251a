"""The public export."""

import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from skeverywhere._core.checks import check_choice
from skeverywhere._core.digits import rounded_up
from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._estimators.unwrap import innermost, unwrap
from skeverywhere._fitting.result import Result
from skeverywhere._table.domain import Axis, Domain
from skeverywhere.box import Box
from skeverywhere.export.coverage import check_predicts_as_usual
from skeverywhere.export.program import Link, Program, one_output
from skeverywhere.export.rounding import SAFETY, endangered, guessed, is_coarse, measured
from skeverywhere.export.syntax import C_TYPES, check_name, quoted
from skeverywhere.requirements import Approximates
from skeverywhere.verification import _domain

MOST_COLUMNS = 2000
UNMEASURED = "Rounding was not measured, as the model has no domain. Pass domain= to export_c."
PROVED = (
    "Proved of the estimator, on the domain of its fit{caveat}: against {name}, {reason}. This "
    "bound does not include the rounding of the C function."
)
MEASURED = (
    "Rounding: on {n:,} points of the domain, the largest difference from the estimator was "
    "{error:.2g}, which includes the rounding of x. This is a measurement, not a proof: allow "
    "for {allowance:.3g}. It assumes IEEE 754 arithmetic, so do not compile with -ffast-math."
)


def export_c(
    estimator: Any, name: str = "predict", dtype: Any = "float32", *, domain: Box | None = None
) -> str:
    """Return C99 source for a fitted linear, polynomial, spline or boosted model.

    The source defines one function, `float predict(const float *x)`, of the raw columns in order.
    It returns the prediction, or the probability of the second of two classes. A comment states the
    number of each label, the domain, and how far rounding moved the result there. No compiler is
    needed.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator with one output, alone or in a pipeline or a search. Steps
        before the model may be scikit-learn's scalers, encoders and SimpleImputer.
    name : str, default="predict"
        The name of the function.
    dtype : {"float32", "float64"}, default="float32"
        Whether it takes, computes and returns `float` or `double`.
    domain : Box, default=None
        Where to measure the rounding, as in :func:`verify`. None takes the domain of the fit. A
        linear model may have none, and then its rounding is not measured.

    Returns
    -------
    str
        The source.

    Warns
    -----
    UserWarning
        If rounding may break a hard tolerance, hard :class:`RequiredCases` or
        :class:`Approximates`, or exceeds a thousandth of the range of the results.

    Notes
    -----
    A classifier, or a model with a log link, needs the C maths library. A label of text is passed
    as its number in the comment, a new label as −1, and a missing value as NaN. The result is NaN
    where `predict` would refuse a label or a missing value, and for a spline where a number is
    missing that never was in training. Infinite numbers are not refused. Trees split exactly on the
    numbers that the function is given.

    Constants are in hexadecimal, which every compiler reads as the same number. The function clamps
    the columns and clips the result as the estimator does, so rounding cannot break
    :class:`Bounded`.

    The rounding is measured by taking the function's own steps in NumPy, on up to 100,000 points of
    the domain. Other points, and compilers that fuse multiplications with additions, may do
    slightly worse, so the comment and the warnings allow for twice the difference found.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedRegressor, export_c
    >>> model = PointwiseConstrainedRegressor(None, alpha=0).fit([[0], [1], [2]], [1, 3, 5])
    >>> print(export_c(model, "line").partition("*/")[2])
    float line(const float *x)
    {
        const float t[1] = {
            x[0],
        };
        /* NaN is no reading, unless training had missing values in that input. */
        static const int takes_nan[1] = {0};
        for (int j = 0; j < 1; j++)
            if (t[j] != t[j] && !takes_nan[j])
                return t[j];
        float sum = 0;
        sum += 0x1p+1f * t[0];  // 2
        sum = sum + 0x1p+0f;  // 1
        return sum;
    }
    """
    check_name(name)
    dtype = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    check_choice("dtype", dtype, C_TYPES)
    result = unwrap(estimator).result
    one_output(result)
    check_predicts_as_usual(estimator)
    columns = RawColumns.of(estimator)
    if max(len(columns.layout.axes), len(columns.sources)) > MOST_COLUMNS:
        raise ValueError(f"export_c takes {MOST_COLUMNS:,} columns, before and after any encoder.")
    where = columns.domain(estimator, None if domain is None else _domain(estimator, domain))
    program = Program.of(result, columns, where, np.dtype(dtype))

    if where is None:
        rounding, statement = guessed(result, program, columns), UNMEASURED
        effect = "was not measured, and this is a guess from the model's sums: pass domain="
    else:
        rounding = measured(estimator, program, columns, where := program.within(where))
        error = rounded_up(rounding.errors.max(), 2)
        statement = MEASURED.format(n=len(rounding.errors), error=error, allowance=SAFETY * error)
        effect = f"reaches {error:.2g}" + ", apart from that" * program.blurs_splits
    notes = [statement]
    if names := list(endangered(result, program, rounding)):
        notes.append(f"In {dtype}, rounding may break {' and '.join(names)}.")
        remedy = "Fit with that much room to spare"
    elif is_coarse(result, rounding):
        notes.append(f"In {dtype}, rounding is large against the range of the results.")
        remedy = "Fit on a domain near the rows, with no large offset in a column or the target"
    elif program.blurs_splits:
        notes.append(f"In {dtype}, some of the trees' splits of a column coincide.")
        remedy = "Take any large offset off the columns"
    if len(notes) > 1:
        remedy += ", or use dtype='float64'." if dtype == "float32" else "."
        warnings.warn(f"{notes[1]} Its effect {effect}. {remedy}", stacklevel=2)
    is_own = domain is None and not innermost(estimator)[0]
    notes = [*_proofs(result, is_own_domain=is_own), *notes]
    return _comment(result.task.labels, program.link, columns, where, notes) + program.source(name)


def _proofs(result: Result, *, is_own_domain: bool) -> Iterator[str]:
    """Yield what is proved of the estimator's error against each function that it approximates."""
    caveat = "" if is_own_domain else " (which may not be the one above)"
    for name, requirement in (result.requirements or {}).items():
        verdict = result.certificate.verdicts[name]
        if isinstance(requirement, Approximates) and verdict.status == "proved":
            yield PROVED.format(caveat=caveat, name=quoted(name), reason=verdict.reason)


def _comment(
    labels: list[Any], link: Link, columns: RawColumns, domain: Domain | None, notes: list[str]
) -> str:
    what = f"probability of the class {quoted(labels[1])}" if labels else "prediction"
    lines = [f"Written by skeverywhere.export_c. Returns the {what}{link.in_words}.", ""]
    lines += ["The columns:" if domain is None else "The columns, and their domain:"]
    for j, axis in enumerate((domain or columns.layout).axes):
        allowed = _allowed(axis) if domain or axis.levels else ""
        parts = quoted(axis.key) * (axis.key != j), allowed if j in columns.sources else "not read"
        lines.append("  ".join([f"  x[{j}]", *filter(None, parts)]))
    for note in notes:
        lines += ["", *textwrap.wrap(note, 96, break_on_hyphens=False)]
    return "/*\n" + "".join(f" * {line}".rstrip() + "\n" for line in lines) + " */\n"


def _allowed(axis: Axis) -> str:
    span = f"from {float(axis.low)!r} to {float(axis.high)!r}"
    values = span if axis.levels is None else f"one of {', '.join(map(repr, axis.levels))}"
    if axis.labels is not None:
        values = ", ".join(f"{k} for {quoted(label)}" for k, label in enumerate(axis.labels))
    return values + ", or NaN" * axis.missing
