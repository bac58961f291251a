"""A model's inputs in C, from the raw columns. As in `formulas`, NumPy takes the same steps."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skeverywhere._estimators.raw_columns import MISSING, NEW, Lookup, RawColumns
from skeverywhere._table.domain import Axis
from skeverywhere.export.syntax import glossed, literal, plus, rounded, table

MOST_EXCEPTIONS = 3  # An input with more is read from an array.
FIND = """\
int c{j} = x[{j}] != x[{j}] ? {missing} : {new};
for (int k = 0; k < {missing}; k++)
    if ({x} == levels{j}[k])
        c{j} = k;"""


@dataclass(frozen=True)
class Clamp:
    """Moves a number into an interval, or to the nearest of some levels. NaN stays."""

    values: np.ndarray  # The two ends, or the levels.
    middles: np.ndarray | None  # Between the levels.

    @classmethod
    def of(cls, axis: Axis, dtype: np.dtype) -> Self:
        values = np.array(axis.levels or (axis.low, axis.high))
        middles = rounded((values[1:] + values[:-1]) / 2, dtype) if axis.levels else None
        return cls(rounded(values, dtype), middles)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.middles is None:
            return x.clip(*self.values)
        return np.where(np.isnan(x), x, self.values[np.searchsorted(self.middles, x)])

    def text(self, x: str) -> str:
        low, *others = map(literal, self.values)
        if self.middles is None:
            return f"({x} < {low} ? {low} : {x} > {others[0]} ? {others[0]} : {x})"
        steps = [f"{x} > {literal(m)} ? {v} : " for m, v in zip(self.middles, others, strict=True)]
        return f"({''.join(steps[::-1])}{x} == {x} ? {low} : {x})"


@dataclass(frozen=True)
class Code:
    """c = the row of a `Lookup` that a column's value has."""

    levels: np.ndarray
    refused: np.ndarray
    clamp: Clamp | None

    @classmethod
    def of(cls, lookup: Lookup, key: Any, dtype: np.dtype) -> Self:
        if not np.diff(levels := rounded(lookup.levels, dtype)).all():
            raise ValueError(f"In {dtype}, codes of column {key!r} coincide. Use dtype='float64'.")
        return cls(levels, lookup.refused, Clamp.of(lookup.clamp, dtype) if lookup.clamp else None)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = self.clamp(x) if self.clamp else x
        found = np.searchsorted(self.levels[:-1], x)
        return np.select([np.isnan(x), self.levels[found] == x], [MISSING, found], NEW)

    def lines(self, j: int) -> list[str]:
        x, n = self.clamp.text(f"x[{j}]") if self.clamp else f"x[{j}]", len(self.levels)
        lines = [table(f"levels{j}", self.levels), FIND.format(j=j, x=x, missing=n, new=n + 1)]
        return lines + [f"if (c{j} == {k})\n    return NAN;" for k in np.flatnonzero(self.refused)]


@dataclass(frozen=True)
class Scaling:
    """t = (x[column] − origin)·factor + shift. Subtracting first saves an offset's digits."""

    column: np.ndarray
    origin: np.ndarray
    factor: np.ndarray
    shift: np.ndarray  # What the rounding of the origin has left over, or a constant input.
    fill: np.ndarray  # t where the column is missing.
    clamps: dict[int, Clamp]  # Of x[column], for some inputs.
    codes: dict[int, Code]  # By column.
    tables: dict[int, np.ndarray]  # For the inputs that are looked up, t at each code.

    @classmethod
    def of(cls, columns: RawColumns, center: np.ndarray, scale: Any, dtype: np.dtype) -> Self:
        """Return (input − center)/scale."""
        inputs, clamps = columns.inputs, {i: Clamp.of(a, dtype) for i, a in columns.clamps.items()}
        origin, scale = rounded(inputs.preimage(center), dtype), scale + 0 * center
        parts = inputs.slope, inputs.at(origin) - center, columns.fill - center
        factor, shift, fill = rounded(parts / scale, dtype)
        codes: dict[int, Code] = {}
        tables: dict[int, np.ndarray] = {}
        for j, lookup in columns.lookups.items():
            if len(own := lookup.inputs):
                codes[j] = Code.of(lookup, columns.layout.keys[j], dtype)
                values = rounded((lookup.table - center[own]) / scale[own], dtype)
                tables |= dict(zip(own.tolist(), values.T, strict=True))
        return cls(inputs.column, origin, factor, shift, fill, clamps, codes, tables)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return t, and mark the points that have a category that the estimator refuses."""
        points, refused = points.astype(self.origin.dtype), np.zeros(len(points), dtype=bool)
        x = points[:, self.column]
        for i, clamp in self.clamps.items():
            x[:, i] = clamp(x[:, i])
        t = np.where(np.isnan(x), self.fill, (x - self.origin) * self.factor + self.shift).T
        found = {j: code(points[:, j]) for j, code in self.codes.items()}
        for j, code in self.codes.items():
            refused |= code.refused[found[j]]
        for i, values in self.tables.items():
            t[i] = values[found[self.column[i]]]
        return t, refused

    def lines(self, real: str) -> list[str]:
        head = [line for j, code in self.codes.items() for line in code.lines(j)]
        if head:
            head.insert(0, "/* c is a category's place; then come a missing one and a new one. */")
        lines = [f"const {real} t[{len(self.column)}] = {{"]
        for i, j in enumerate(self.column):
            if i not in self.tables:
                lines.append(f"    {self._formula(i)},")
            elif (short := _exceptions(self.tables[i], f"c{j}")) is not None:
                lines.append(f"    {short},")
            else:
                head.append(table(f"input{i}", self.tables[i]))
                lines.append(f"    input{i}[c{j}],")
        return [*head, *map(glossed, lines), "};"]

    def _formula(self, i: int) -> str:
        raw, origin, factor = f"x[{self.column[i]}]", self.origin[i], self.factor[i]
        x = self.clamps[i].text(raw) if i in self.clamps else raw
        x = f"({x}{plus(-origin)})" if origin else x
        text = f"{x}{f' * {literal(factor)}' * int(factor != 1)}{plus(self.shift[i])}"
        fill = self.fill[i]
        return text if np.isnan(fill) else f"{raw} != {raw} ? {literal(fill)} : {text}"


def _exceptions(values: np.ndarray, code: str) -> str | None:
    """Write a table that is nearly constant, as those of a one-hot encoder are, in one line."""
    usual = np.sort(values)[len(values) // 2]
    if len(others := np.flatnonzero(values != usual)) > MOST_EXCEPTIONS:
        return None
    tests = [f"{code} == {k} ? {literal(values[k])} : " for k in others.tolist() or [0]]
    return "".join(tests) + literal(usual)
