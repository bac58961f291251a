"""The bound on a model's error against a formula, on boxes of the raw columns."""

from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._core.link import Link, LogitLink, LogLink
from skeverywhere._forms.base import Form
from skeverywhere._forms.claim import Readout
from skeverywhere._forms.formula.enclosure import Enclosure
from skeverywhere._forms.formula.intervals import Interval
from skeverywhere._forms.formula.pieces import Patch, Piece, Pieces
from skeverywhere._forms.formula.steps import Formula
from skeverywhere._forms.formula.taylor import Collection, Taylor, basis_of
from skeverywhere._table.domain import Domain

LINKS = {Link: "", LogLink: "exp", LogitLink: "expit"}
LINK_ROUNDINGS = 16  # Of `predict`'s own exponential.


def columns_on(domain: Domain, center: np.ndarray, radius: np.ndarray) -> list[Enclosure]:
    """Enclose each column on the parts of some boxes that lie in the domain."""
    columns, basis = [], basis_of(len(domain.axes))
    for j, axis in enumerate(domain.axes):
        box = Interval.around(center[:, j], radius[:, j])
        low, high = np.clip([box.low, box.high], axis.low, axis.high)
        if axis.levels is not None:
            low = np.take(axis.levels, np.searchsorted(axis.levels, low))
            high = np.take(axis.levels, np.searchsorted(axis.levels, high, side="right") - 1)
        span = Interval(low, high)
        columns.append(Enclosure(Taylor.variable(basis, j, *span.ball()), span))
    return columns


@dataclass(eq=False)
class ErrorBound:
    """|link(weights·form) − formula|, over the larger of |formula| and `floor` if there is one."""

    formula: Formula
    form: Form
    pieces: Pieces  # Of the form, before it is clipped.
    readout: Readout
    domain: Domain
    weights: np.ndarray
    link: Link
    floor: float | None
    _collections: dict[bytes, Collection] = field(default_factory=dict)

    def __post_init__(self) -> None:
        readout, self._basis = self.readout, basis_of(len(self.domain.axes))
        self._reads_columns = not readout.error and np.array_equal(readout.base, self.domain.low)
        sources = np.arange(len(readout.base)) if self._reads_columns else readout.sources
        # A constant input has no width, so it may go with any axis.
        self._sources = np.eye(len(self.domain.axes), dtype=int)[sources]

    def cuts(self) -> dict[int, np.ndarray]:
        """Return where in each interval the model changes its polynomial, as shares of it."""
        readout, cuts = self.readout, {}
        for i, breaks in self.pieces.breaks.items():
            j = readout.sources[i]
            if move := readout.slopes[i] * (self.domain.high - self.domain.low)[j]:
                cuts[j] = np.sort((breaks - readout.base[i]) / move)
        return cuts

    def values(self, points: np.ndarray) -> np.ndarray:
        points = self.domain.project(points)
        outputs = self.form.outputs(self.readout.at(self.domain, points)) @ self.weights
        values = self.formula(points)
        errors = abs(self.link.predictions(outputs) - values)
        errors /= 1.0 if self.floor is None else np.maximum(abs(values), self.floor)
        return np.where(np.isnan(errors), np.inf, errors)

    def upper(self, center: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = columns_on(self.domain, center, radius)
        value = self.formula.enclose(columns)
        error = self._predictions(columns) - value
        if self.floor is not None:
            error /= abs(value).maximum(value.like(self.floor))
        upper, looseness = error.taylor.largest()
        # Where nothing is known, halve the widest side.
        widths = radius / np.maximum(self.domain.high - self.domain.low, 1e-300)
        looseness = np.where(np.isfinite(upper + looseness.sum(axis=1))[:, None], looseness, widths)
        return (1 + 8 * EPS) * np.minimum(upper, abs(error.span).high), looseness

    def _predictions(self, columns: list[Enclosure]) -> Enclosure:
        patch, slack = self._patch(columns)
        taylor = reduce(add, (self._in_columns(piece, slack) for piece in self.pieces(patch)))
        outputs = Enclosure(taylor, taylor.span())
        low, high = sorted(self.weights.sum() * np.array(self.form.output_range))
        outputs = outputs.maximum(outputs.like(low)) if np.isfinite(low) else outputs
        outputs = outputs.minimum(outputs.like(high)) if np.isfinite(high) else outputs
        name = LINKS[type(self.link)]
        return outputs.apply(name).rounded(LINK_ROUNDINGS) if name else outputs

    def _patch(self, columns: list[Enclosure]) -> tuple[Patch, np.ndarray]:
        """Return the model's inputs, and how far the τ of each may be from the t of its column."""
        center, radius = np.stack([column.taylor.coef for column in columns], axis=1)
        low, high = np.stack([(column.span.low, column.span.high) for column in columns], axis=1)
        if self._reads_columns:
            return Patch(center, radius, Interval(low, high)), np.zeros_like(center)
        readout, domain, sources = self.readout, self.domain, self.readout.sources
        slopes, reach = (
            readout.slopes[:, None],
            readout.slopes * (domain.high - domain.low)[sources],
        )
        middle = readout.base[:, None] + slopes * (center - domain.low[:, None])[sources]
        noise = np.zeros_like(middle)
        for j, table in readout.tables.items():
            levels, inputs = np.array(domain.axes[j].levels)[:, None, None], readout.inputs(j)
            held = np.where((low[j] <= levels) & (levels <= high[j]), table[..., None], np.nan)
            offset, noise[inputs] = Interval(np.fmin.reduce(held), np.fmax.reduce(held)).ball()
            middle[inputs] += offset
            reach[inputs] = abs(table).max(axis=0)
        noise += ((readout.error + 8 * EPS) * abs(reach) + 4 * EPS * abs(readout.base))[:, None]
        size = abs(slopes) * radius[sources] + noise
        patch = Patch(middle, np.copysign(size, slopes), Interval.around(middle, size))
        return patch, 2 * np.divide(noise, size, out=np.zeros_like(size), where=size > 0)

    def _in_columns(self, piece: Piece, slack: np.ndarray) -> Taylor:
        if (key := piece.exponents.tobytes()) not in self._collections:
            self._collections[key] = self._basis.collect(piece.exponents @ self._sources)
        sums, sizes = self._collections[key], abs(piece.coef)
        drift = slack * (piece.exponents.T @ sizes)
        error = piece.error + drift.sum(axis=0) + (sums.longest - 1) * EPS * sizes.sum(axis=0)
        sizes[sums.kept] = 0
        blame = piece.blame + drift + piece.exponents.T @ sizes / (self._basis.order + 1)
        coef = sums.matrix @ piece.coef[sums.kept]
        taylor = Taylor(self._basis, sums.terms, coef, error, self._sources.T @ blame)
        return taylor.widened(sizes.sum(axis=0))
