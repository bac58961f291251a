"""Models as sums of products of one-input bases.

Each class writes itself in C, and takes the same steps in NumPy with the same roundings. A change
to one of the two needs the same change to the other; the tests compare them bit for bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from skeverywhere._forms.spline_features import SplineFeatures
from skeverywhere.export.splines import as_curve
from skeverywhere.export.syntax import glossed, literal, plus, rounded, table

CHEBYSHEV = """\
/* T[j][k] is the Chebyshev polynomial of degree k in t[j]. */
{real} T[{n}][{degree} + 1];
for (int j = 0; j < {n}; j++) {{
    T[j][0] = 1;
    T[j][1] = t[j];
    for (int k = 2; k <= {degree}; k++)
        T[j][k] = 2 * t[j] * T[j][k - 1] - T[j][k - 2];
}}"""
B_SPLINES = """\
/* B[j] holds the B-splines in t[j] that are not zero, the first of which has the index at[j]. */
{real} B[{n}][{degree} + 1];
int at[{n}];
for (int j = 0; j < {n}; j++) {{
    const {real} *k = knots[j], low = k[0], high = k[size[j]];
    const {real} u = t[j] < low ? low : t[j] > high ? high : t[j];
    int i = degree[j];
    while (i + 1 < size[j] && u >= k[i + 1])
        i++;
    B[j][0] = 1;
    for (int p = 1; p <= degree[j]; p++) {{
        {real} carry = 0;
        for (int r = 0; r < p; r++) {{
            const {real} left = k[i + r + 1 - p];
            const {real} part = (u - left) / (k[i + r + 1] - left) * B[j][r];
            B[j][r] = carry + (B[j][r] - part);
            carry = part;
        }}
        B[j][p] = carry;
    }}
    if (u != u) {{ /* NaN takes the coefficient that follows those of the B-splines. */
        for (int r = 0; r <= degree[j]; r++)
            B[j][r] = ({real})(r == degree[j]);
        i = size[j];
    }}
    at[j] = i - degree[j];
}}"""


@dataclass(frozen=True)
class ChebyshevSum:
    """Σ coef·Π T_exponent(t), the highest degrees first, as their terms are the smallest."""

    coef: np.ndarray
    terms: Sequence[Sequence[tuple[int, int]]]  # The input and the exponent of each factor.
    degree: int

    @classmethod
    def of(cls, coef: np.ndarray, exponents: np.ndarray, dtype: np.dtype) -> Self:
        terms = [[(j, row[j]) for j in np.flatnonzero(row).tolist()] for row in exponents[::-1]]
        return cls(rounded(coef[::-1], dtype), terms, int(exponents.max(initial=1)))

    @property
    def n_terms(self) -> int:
        return len(self.coef)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        T, total = [np.ones_like(t), t], np.zeros_like(t[0])
        while len(T) <= self.degree:
            T.append(2 * t * T[-1] - T[-2])
        for term, factors in zip(self.coef, self.terms, strict=True):
            for j, k in factors:
                term = term * T[k][j]
            total += term
        return total

    def lines(self, real: str, n: int) -> list[str]:
        lines = [CHEBYSHEV.format(real=real, n=n, degree=self.degree)] * (self.degree > 1)
        for coef, factors in zip(self.coef, self.terms, strict=True):
            names = [f"T[{j}][{k}]" if self.degree > 1 else f"t[{j}]" for j, k in factors]
            lines.append(glossed(f"sum += {' * '.join([literal(coef), *names])};"))
        return lines


@dataclass(frozen=True)
class SplineSum:
    """A sum of tensor products of B-splines, which de Boor's recurrence evaluates."""

    knots: np.ndarray  # (n_inputs, n_knots), with the last one repeated to fill a row.
    degree: np.ndarray
    size: np.ndarray  # The number of each input's B-splines.
    effects: Sequence[tuple[tuple[int, ...], np.ndarray]]  # The inputs, and their coefficients.
    slopes: dict[
        int, np.ndarray
    ]  # Beyond the first and last knots, for curves that go straight on.

    @classmethod
    def of(
        cls, coef: np.ndarray, features: SplineFeatures, center: np.ndarray, dtype: np.dtype
    ) -> Self:
        bases = list(map(as_curve, features.bases))
        effects, slopes = [], {}
        for (inputs, shape, scale), span in zip(features.effects, features.spans, strict=True):
            tensor = scale * coef[span].reshape(shape)
            if (basis := bases[inputs[0]]).continues:
                slopes[inputs[0]] = rounded(basis.end_slopes[:, : shape[0]] @ tensor, dtype)
            for j, rank in zip(inputs, shape, strict=True):
                rows = np.vstack([bases[j].coefficients, bases[j].missing])[:, :rank]
                tensor = np.tensordot(tensor, rows, (0, 1))
            effects.append((inputs, rounded(tensor, dtype)))
        width = max(len(basis.knots) for basis in bases)
        padded = [np.pad(basis.knots, (0, width - len(basis.knots)), "edge") for basis in bases]
        knots = rounded(padded - center[:, None], dtype)
        degree, size = np.array([(basis.degree, len(basis.coefficients)) for basis in bases]).T
        if any(d and k[n - 1] == k[n] for k, d, n in zip(knots, degree, size, strict=True)):
            raise ValueError(f"In {dtype}, a spline's last knots coincide. Use dtype='float64'.")
        return cls(knots, degree, size, effects[::-1], slopes)

    @property
    def n_terms(self) -> int:
        return sum(coef.size for _, coef in self.effects)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        B, at = zip(*map(_b_splines, t, self.knots, self.degree, self.size), strict=True)
        total = np.zeros_like(t[0])
        for inputs, coef in self.effects:
            effect = np.zeros_like(total)
            for ranks in product(*(range(self.degree[j] + 1) for j in inputs)):
                term = coef[tuple(at[j] + r for j, r in zip(inputs, ranks, strict=True))]
                for j, r in zip(inputs, ranks, strict=True):
                    term = term * B[j][r]
                effect += term
            total += effect
        for j, (left, right) in self.slopes.items():
            low, high = self.knots[j, [0, -1]]
            total += np.where(t[j] < low, (t[j] - low) * left, 0)
            total += np.where(t[j] > high, (t[j] - high) * right, 0)
        return total

    def lines(self, real: str, n: int) -> list[str]:
        lines = [table(name, getattr(self, name)) for name in ("knots", "degree", "size")]
        lines += [B_SPLINES.format(real=real, n=n, degree=self.degree.max(initial=1))]
        for inputs, coef in self.effects:
            loops = [
                f"{'    ' * depth}for (int r{j} = 0; r{j} <= {self.degree[j]}; r{j}++)"
                for depth, j in enumerate(inputs)
            ]
            term = "coef" + "".join(f"[at[{j}] + r{j}]" for j in inputs)
            term += "".join(f" * B[{j}][r{j}]" for j in inputs)
            block = [*table("coef", coef).splitlines(), f"{real} effect = 0;", *loops]
            block += [f"{'    ' * len(loops)}effect += {term};", "sum += effect;"]
            lines += ["{", *(f"    {line}" for line in block), "}"]
        for j, slopes in self.slopes.items():
            for sign, end, slope in zip("<>", self.knots[j, [0, -1]], slopes, strict=True):
                step = f"sum += (t[{j}]{plus(-end)}) * {literal(slope)};"
                lines.append(glossed(f"if (t[{j}] {sign} {literal(end)}) {step}"))
        return lines


def _b_splines(
    t: np.ndarray, k: np.ndarray, degree: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    u = t.clip(k[0], k[size])
    i = (np.searchsorted(k, u, side="right") - 1).clip(degree, size - 1)
    B = np.ones((degree + 1, len(t)), t.dtype)
    for p in range(1, degree + 1):
        carry = np.zeros_like(t)
        for r in range(p):
            left = k[i + r + 1 - p]
            part = (u - left) / (k[i + r + 1] - left) * B[r]
            B[r], carry = carry + (B[r] - part), part
        B[p] = carry
    B[:, np.isnan(u)] = np.eye(degree + 1)[:, -1:]
    return B, np.where(np.isnan(u), size, i) - degree
