"""A fitted model as one function in one precision, which can be written in C or run in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from skeverywhere._core.link import LOG
from skeverywhere._fitting.result import Result
from skeverywhere.export.formulas import ChebyshevSum, Scaling, SplineSum, rounded
from skeverywhere.export.inputs import Columns
from skeverywhere.export.syntax import C_TYPES, glossed, plus, table
from skeverywhere.models.linear import Identity, LinearFunction
from skeverywhere.models.polynomial import ChebyshevFeatures
from skeverywhere.models.spline.features import SplineFeatures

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
    if result.task.is_classification:
        return LINKS["logit"]
    return LINKS["log" if result.task.link is LOG else "identity"]


def exportable(result: Result) -> LinearFunction:
    """Return the fitted function, or say why it has no form in C."""
    function, kinds = result.function, (Identity, ChebyshevFeatures, SplineFeatures)
    if not (isinstance(function, LinearFunction) and type(function.features) in kinds):
        raise ValueError(
            "export_c covers model='linear', Polynomial and Spline; this model is "
            f"{type(result.encoder.model).__name__}. Fit one of those, or approximate this "
            "estimator's predict with one."
        )
    if (n_outputs := result.task.n_outputs) > 1:
        what = "classes" if result.task.is_classification else "targets"
        raise ValueError(
            f"The C function returns one number, but the model has {n_outputs} {what}. Fit and "
            "export a model for each."
        )
    return function


@dataclass(frozen=True)
class Program:
    """link(formula(scaling(x)) + intercept)."""

    scaling: Scaling
    takes_nan: np.ndarray  # For each input.
    formula: ChebyshevSum | SplineSum
    intercept: np.ndarray
    link: Link

    @classmethod
    def of(cls, function: LinearFunction, columns: Columns, link: Link, dtype: np.dtype) -> Self:
        features, coef, intercept = function.features, function.coef[0], function.intercept[0]
        center, scale = np.zeros(len(columns.inputs.column)), np.ones(1)
        if columns.domain is not None:  # The point nearest to zero loses no digits of any other.
            ends = columns.inputs.at(np.array([columns.domain.low, columns.domain.high]))
            center = center.clip(ends.min(axis=0), ends.max(axis=0))
        formula: ChebyshevSum | SplineSum
        if isinstance(features, SplineFeatures):
            formula = SplineSum.of(coef, features, center, dtype)
        elif isinstance(features, ChebyshevFeatures):
            center, scale = features.center, features.scale
            formula = ChebyshevSum.of(
                features.series(function.coef)[0][0], features.exponents, dtype
            )
        else:
            intercept = intercept + coef @ center
            formula = ChebyshevSum.of(coef, np.eye(len(coef), dtype=np.int8), dtype)
        scaling = Scaling.of(columns.inputs, center, scale, dtype)
        return cls(scaling, columns.takes_nan, formula, rounded(intercept, dtype), link)

    @property
    def dtype(self) -> np.dtype:
        return self.intercept.dtype

    def __call__(self, points: np.ndarray) -> np.ndarray:
        t = self.scaling(points)
        values = self.link.in_numpy(self.formula(t) + self.intercept)
        return np.where(np.isnan(t[~self.takes_nan]).any(axis=0), np.nan, values)

    def source(self, name: str) -> str:
        real, n = C_TYPES[self.dtype.name], len(self.scaling.column)
        check = NAN_CHECK.format(takes_nan=table("takes_nan", self.takes_nan.astype(int)), n=n)
        lines = [*self.scaling.lines(real), check, f"{real} sum = 0;", *self.formula.lines(real, n)]
        lines += [glossed(f"sum = sum{plus(self.intercept[()])};")] * bool(self.intercept)
        lines += [f"return {self.link.in_c.format(f='f' * (real == 'float'))};"]
        include = "#include <math.h>\n\n" * ("exp" in self.link.in_c)
        body = "\n".join(lines).replace("\n", "\n    ")
        return f"{include}{real} {name}(const {real} *x)\n{{\n    {body}\n}}\n"
