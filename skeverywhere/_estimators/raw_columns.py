"""A model's inputs as formulas and tables of the raw columns: one reading for all who need it."""

from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from skeverywhere._estimators.encoding import Encoding
from skeverywhere._estimators.unwrap import locate
from skeverywhere._forms.claim import CONSTANT
from skeverywhere._table.domain import Axis, Domain

NEW_LABEL = "a label that no training row has"
MISSING, NEW = -2, -1  # The rows of a table that follow those of the levels.


class Affine(NamedTuple):
    """Output i is slope[i]·(x[column[i]] − origin[i]) + offset[i]."""

    column: np.ndarray
    slope: np.ndarray
    origin: np.ndarray  # Near the output's zero, which saves the digits of a large x.
    offset: np.ndarray

    def at(self, x: np.ndarray) -> np.ndarray:
        """Return each output, from its own raw value."""
        return self.slope * (x - self.origin) + self.offset

    def preimage(self, values: np.ndarray) -> np.ndarray:
        """Return the raw value behind each output's value, or the origin for a constant one."""
        return self.origin + (values - self.offset) / np.where(self.slope, self.slope, np.inf)

    def only(self, i: int) -> "Affine":
        return Affine(*(part[i] for part in self))


class Lookup(NamedTuple):
    """The inputs that a column of categories makes: at each level, if missing, and if new."""

    levels: np.ndarray
    inputs: np.ndarray
    table: np.ndarray  # (n_levels + 2, n_inputs)
    refused: np.ndarray  # The rows for which `predict` raises an error.
    clamp: Axis | None  # A number first moves to the nearest of its levels.


class RawColumns(NamedTuple):
    """A label's number is its position in `layout`, and a missing value is NaN."""

    encoding: Encoding
    sources: np.ndarray  # The column of each input, or CONSTANT.
    inputs: Affine  # Those of `lookups` are zero here.
    fill: np.ndarray  # Each input where its column is missing, which may be NaN.
    clamps: dict[int, Axis]  # For some inputs, the raw values to which their column is clamped.
    lookups: dict[int, Lookup]  # By column.
    own: Affine  # The inputs, from the columns that the estimator itself receives.

    @classmethod
    def of(cls, estimator: Any) -> Self:
        encoding = Encoding.of(estimator)
        encoder, axes = encoding.encoder, encoding.layout.axes
        sources, inputs, fill, lookups = _read(encoding)
        own_sources, own = sources, inputs
        if encoding.before:
            own_sources, own, *_ = _read(Encoding.of(locate(estimator)[1]))
        is_number = np.array([axes[j].levels is None for j in inputs.column]) | (inputs.slope != 0)
        is_held = np.isin(own_sources, list(encoder.held)) & is_number
        offset, fill = np.where(is_held, encoding.at_base(), [inputs.offset, fill])
        inputs = inputs._replace(slope=inputs.slope * ~is_held, offset=offset)
        made = cls(encoding, sources, inputs, fill, {}, lookups, own)
        limits = encoder.clamping.axes
        for i in np.flatnonzero(np.isin(own_sources, list(limits)) & (inputs.slope != 0)).tolist():
            made.clamps[i] = made.pulled_back(i, limits[own_sources[i]], axes[sources[i]].key)
        return made

    @property
    def layout(self) -> Domain:
        return self.encoding.layout

    def raw(self, i: int, values: np.ndarray) -> np.ndarray:
        """Return the raw values behind those in the estimator's own column of an input."""
        if not self.encoding.before:
            return values
        return self.inputs.only(i).preimage(self.own.only(i).at(values))

    def pulled_back(self, i: int, axis: Axis, key: Any) -> Axis:
        raw = sorted(self.raw(i, np.array(axis.levels or (axis.low, axis.high))).tolist())
        return Axis(key, raw[0], raw[-1], axis.levels and tuple(raw), missing=axis.missing)

    def domain(self, estimator: Any, given: Domain | None = None) -> Domain | None:
        """Return a domain of raw columns, or else that of the fit, in the layout's numbers."""
        encoder, inner = self.encoding.encoder, locate(estimator)[1]
        own = encoder.domain
        if own is None and inner.domain is not None:
            with suppress(ValueError):  # It may name only some of the columns.
                own = inner.domain._to_domain(Encoding.of(inner).layout.keys)
        if given is None and own is None:
            return None if encoder.inputs is None else self.spanning(encoder.inputs)
        if given is not None or not self.encoding.before:
            return self._laid_out(dict(enumerate((given or own).axes)))  # type: ignore[union-attr]
        assert own is not None
        axes = {
            self.sources[i]: self.pulled_back(i, _in_numbers(own.axes[self.own.column[i]]), None)
            for i in np.flatnonzero(self.inputs.slope).tolist()
        }
        return self._laid_out(axes)

    def spanning(self, inputs: Domain) -> Domain:
        """Return the raw box that the steps map to a domain of the inputs."""
        axes = {}
        for i in np.flatnonzero(self.inputs.slope).tolist():
            axis = inputs.axes[i]
            low, high = sorted(self.inputs.only(i).preimage(np.array([axis.low, axis.high])))
            missing = axis.missing or not np.isnan(self.fill[i])
            axes[self.sources[i]] = Axis(None, float(low), float(high), missing=missing)
        return self._laid_out(axes)

    def _laid_out(self, known: dict[int, Axis]) -> Domain:
        """Give categories the layout's levels. A number of which nothing is known stays at zero."""
        axes, encoder = [], self.encoding.encoder
        if (stored := encoder.stored) is not None and not self.encoding.before:
            known = {j: stored.axes[j] for j in self.lookups if j in encoder.encoded} | known
        inputs = encoder.inputs
        for j, axis in enumerate(self.layout.axes):
            found = known.get(j, Axis(None, 0.0, 0.0))
            if (lookup := self.lookups.get(j)) is None:
                axes.append(_in_numbers(found)._replace(key=axis.key))
                continue
            table, dtype = lookup.table, "bool" if found.dtype == "bool" else axis.dtype
            is_learned = bool((np.isfinite(table[MISSING]) & (table[MISSING] != table[NEW])).any())
            is_learned |= any(inputs.axes[i].missing for i in lookup.inputs) if inputs else False
            missing = (found.missing if j in known else is_learned) and not lookup.refused[MISSING]
            axes.append(axis._replace(missing=bool(missing), dtype=dtype))
        return replace(self.layout, axes=tuple(axes))


def _in_numbers(axis: Axis) -> Axis:
    """Replace the codes of a categorical column by its values, which are what the model reads."""
    if axis.labels is None:
        return axis
    numbers = [label for label in axis.labels if isinstance(label, Real)]
    return Axis(axis.key, 0.0, 0.0, missing=axis.missing).with_values(numbers or [0])


def _read(encoding: Encoding) -> tuple[np.ndarray, Affine, np.ndarray, dict[int, Lookup]]:
    """Run the steps on a few rows, whose values then need no arithmetic of ours."""
    bare, base, axes = encoding.bare, encoding.base, encoding.layout.axes
    (sources, slope), lookups = encoding.dependence(), {}
    is_number = np.array([axis.levels is None for axis in axes])
    offset, fill = bare.at_base()
    column, moved = sources.clip(0), np.flatnonzero(slope)
    near = base.copy()
    near[column[moved]] = -offset[moved] / slope[moved]
    offset = bare(near[None])[0]
    for j in np.flatnonzero(~is_number).tolist():
        table, refused = _table(encoding, j)
        sources[(sources == CONSTANT) & ~_same(table, table[0]).all(axis=0)] = j
        if axes[j].labels is None and not refused[NEW]:  # It may be scaled as well as encoded.
            first, second = bare(_along(base, j, _new_numbers(axes[j])))
            scaled = (sources == j) & ~_same(first, second)
            slope[scaled] = (second - first)[scaled] / np.diff(_new_numbers(axes[j]))
            fill[scaled] = table[MISSING, scaled]
        own = np.flatnonzero((sources == j) & (slope == 0))
        offset[own] = fill[own] = 0.0
        levels = np.array(axes[j].levels)
        lookups[j] = Lookup(levels, own, table[:, own], refused, encoding.snapped.get(j))
    column = sources.clip(0)
    return sources, Affine(column, slope, near[column] * (slope != 0), offset), fill, lookups


def _table(encoding: Encoding, j: int) -> tuple[np.ndarray, np.ndarray]:
    axis, base = encoding.layout.axes[j], encoding.base
    table = encoding(_along(base, j, [*(axis.levels or ()), axis.low, axis.low]))
    refused = np.zeros(len(table), dtype=bool)
    new = (encoding.with_label(j, NEW_LABEL), 0.0) if axis.labels else (encoding, axis.high + 1)
    for row, (steps, value) in {MISSING: (encoding, np.nan), NEW: new}.items():
        try:
            table[row] = steps(_along(base, j, [value]))[0]
        except (TypeError, ValueError):
            refused[row] = True
    return table, refused


def _new_numbers(axis: Axis) -> list[float]:
    return [axis.high + 1, axis.high + 2.0**50]


def _along(base: np.ndarray, j: int, values: list[float]) -> np.ndarray:
    points = np.tile(base, (len(values), 1))
    points[:, j] = values
    return points


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a == b) | (np.isnan(a) & np.isnan(b))
