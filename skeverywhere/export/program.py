"""A fitted model as one function in one precision, which can be written in C or run in NumPy."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import NamedTuple, Self

import numpy as np

from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._fitting.result import Result
from skeverywhere._forms.additive import Line, SplineExpansion
from skeverywhere._forms.base import Form
from skeverywhere._forms.polynomial import ChebyshevSeries
from skeverywhere._forms.trees import TreeEnsemble
from skeverywhere._readers.registry import form_of
from skeverywhere._table.domain import Domain
from skeverywhere.export.c_inputs import Scaling
from skeverywhere.export.c_trees import TreeSum
from skeverywhere.export.coverage import exportable
from skeverywhere.export.formulas import ChebyshevSum, SplineSum
from skeverywhere.export.syntax import C_TYPES, glossed, literal, plus, rounded, table
from skeverywhere.export.trees import exact_splits

NAN_CHECK = """\
/* NaN is no reading, unless training had missing values in that input. */
{takes_nan}
for (int j = 0; j < {n}; j++)
    if (t[j] != t[j] && !takes_nan[j])
        return t[j];"""


class Link(NamedTuple):
    """From a model's output to what the function returns."""

    in_c: str  # Of `sum`, where {f} stands for the suffix of a float function.
    in_numpy: Callable[[np.ndarray], np.ndarray]
    in_words: str = ""


def _exp(z: np.ndarray) -> np.ndarray:
    """Round once, as a good C library nearly does."""
    with np.errstate(over="ignore"):
        return np.exp(z, dtype=np.float64).astype(z.dtype)


LINKS = {
    "identity": Link("sum", np.asarray),
    "log": Link("exp{f}(sum)", _exp, ", which is the exponential of the sum"),
    "logit": Link(
        "1 / (1 + exp{f}(-sum))", lambda z: 1 / (1 + _exp(-z)), ", whose logit is the sum"
    ),
}


def link_of(result: Result) -> Link:
    return LINKS[result.task.response_link.name]


class Formula(NamedTuple):
    """A form as sum((input − center)/scale) + intercept."""

    sum: ChebyshevSum | SplineSum | TreeSum
    columns: RawColumns  # That make those inputs.
    intercept: float
    center: np.ndarray
    scale: np.ndarray | float = 1.0
    takes_nan: Container[int] = ()  # The inputs in which NaN has a meaning.


@singledispatch
def formula_of(form: Form, columns: RawColumns, center: np.ndarray, dtype: np.dtype) -> Formula:
    """Write a form of one output, around this centre if it has none of its own."""
    raise NotImplementedError


@formula_of.register
def _(form: Line, columns: RawColumns, center: np.ndarray, dtype: np.dtype) -> Formula:
    terms = ChebyshevSum.of(form.coef[0], np.eye(len(center), dtype=np.int8), dtype)
    return Formula(terms, columns, form.intercept[0] + form.coef[0] @ center, center)


@formula_of.register
def _(form: SplineExpansion, columns: RawColumns, center: np.ndarray, dtype: np.dtype) -> Formula:
    terms = SplineSum.of(form.coef[0], form.features, center, dtype)
    takes_nan = {*form.learned_missing, *_label_counts(columns)}
    return Formula(terms, columns, form.intercept[0], center, takes_nan=takes_nan)


@formula_of.register
def _(form: ChebyshevSeries, columns: RawColumns, center: np.ndarray, dtype: np.dtype) -> Formula:
    terms = ChebyshevSum.of(form.coef[0], form.exponents, dtype)
    return Formula(terms, columns, form.intercept[0], form.center, form.scale)


@formula_of.register
def _(form: TreeEnsemble, columns: RawColumns, center: np.ndarray, dtype: np.dtype) -> Formula:
    splits, columns = exact_splits(form, columns)
    terms = TreeSum.of(splits, _label_counts(columns), dtype)
    return Formula(terms, columns, 0.0, 0 * center, takes_nan=range(len(center)))


def _label_counts(columns: RawColumns) -> dict[int, int]:
    inputs = columns.encoding.encoder.inputs
    return {i: len(a.labels) for i, a in enumerate(inputs.axes if inputs else ()) if a.labels}


def one_output(result: Result) -> Form:
    """Return the fitted function before any clipping, or say why C cannot have it."""
    form = exportable(result, formula_of.registry, "export_c")
    if (n_outputs := result.task.n_outputs) > 1:
        what = "classes" if result.task.is_classification else "targets"
        raise ValueError(
            f"The C function returns one number, but the model has {n_outputs} {what}. Fit and "
            "export a model for each, or use export_onnx."
        )
    return form


@dataclass(frozen=True)
class Program:
    """link(formula(scaling(x)) + intercept), clipped to a range."""

    scaling: Scaling
    takes_nan: np.ndarray  # For each input.
    formula: ChebyshevSum | SplineSum | TreeSum
    intercept: np.ndarray
    link: Link
    ends: dict[str, np.floating]  # What the result is at most, under "<", and at least, under ">".

    @classmethod
    def of(
        cls, result: Result, columns: RawColumns, domain: Domain | None, dtype: np.dtype
    ) -> Self:
        inputs = columns.inputs
        center = np.zeros(len(inputs.column))
        if domain is not None:  # The point nearest to zero loses no digits of any other.
            corners = inputs.at(np.array([domain.low, domain.high])[:, inputs.column])
            center = center.clip(corners.min(axis=0), corners.max(axis=0))
        formula = formula_of(one_output(result), columns, center, dtype)
        scaling = Scaling.of(formula.columns, formula.center, formula.scale, dtype)
        takes_nan = np.array([i in formula.takes_nan for i in range(len(center))])
        intercept, ends = rounded(formula.intercept, dtype), _ends(result, dtype)
        return cls(scaling, takes_nan, formula.sum, intercept, link_of(result), ends)

    def within(self, domain: Domain) -> Domain:
        """Return a domain without the missing values for which the function returns NaN."""
        t, _ = self.scaling(np.full((1, len(domain.axes)), np.nan))
        complete = self.scaling.column[np.isnan(t[:, 0]) & ~self.takes_nan]
        axes = (
            a._replace(missing=a.missing and j not in complete) for j, a in enumerate(domain.axes)
        )
        return replace(domain, axes=tuple(axes))

    @property
    def dtype(self) -> np.dtype:
        return self.intercept.dtype

    @property
    def keeps_range(self) -> bool:
        """Whether it is clipped, to a range that holds a number of its precision."""
        return bool(self.ends and self.ends.get(">", -np.inf) <= self.ends.get("<", np.inf))

    @property
    def blurs_splits(self) -> bool:
        return isinstance(self.formula, TreeSum) and self.formula.is_blurred

    def __call__(self, points: np.ndarray) -> np.ndarray:
        t, refused = self.scaling(points)
        values = self.link.in_numpy(self.formula(t) + self.intercept)
        values = np.fmax(np.fmin(values, self.ends.get("<", np.nan)), self.ends.get(">", np.nan))
        return np.where(refused | np.isnan(t[~self.takes_nan]).any(axis=0), np.nan, values)

    def source(self, name: str) -> str:
        real, n = C_TYPES[self.dtype.name], len(self.scaling.column)
        check = NAN_CHECK.format(takes_nan=table("takes_nan", self.takes_nan.astype(int)), n=n)
        lines = [*self.scaling.lines(real), check, f"{real} sum = 0;", *self.formula.lines(real, n)]
        lines += [glossed(f"sum = sum{plus(self.intercept[()])};")] * bool(self.intercept)
        returned = self.link.in_c.format(f="f" * (real == "float"))
        if self.ends:
            lines, returned = [*lines, f"{real} y = {returned};"], "y"
        for sign, end in self.ends.items():
            lines.append(glossed(f"y = y {sign} {literal(end)} ? y : {literal(end)};"))
        body = "\n".join([*lines, f"return {returned};"]).replace("\n", "\n    ")
        include = "#include <math.h>\n\n" * ("exp" in self.link.in_c or "NAN" in body)
        return f"{include}{real} {name}(const {real} *x)\n{{\n    {body}\n}}\n"


def _ends(result: Result, dtype: np.dtype) -> dict[str, np.floating]:
    """Return the ends of a clipped model's range, rounded inwards."""
    ends, (low, high) = {}, form_of(result.function).output_range
    for sign, output, inwards in [("<", high, -1), (">", low, 1)]:
        with np.errstate(over="ignore"):
            end = dtype.type(exact := float(result.task.response_link.predictions(output)))
        if inwards * (float(end) - exact) < 0:
            end = np.nextafter(end, dtype.type(inwards * np.inf))
        if np.isfinite([output, end]).all():
            ends[sign] = end
    return ends
