"""A model's inputs as affine functions of the raw columns, and the domain of those columns."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from skeverywhere._estimators.unwrap import locate, unwrap
from skeverywhere._readers.preprocessor import read
from skeverywhere._table.domain import Axis, Domain
from skeverywhere.box import Box
from skeverywhere.verification import _domain

FAR = 2.0**64  # Probes this far apart give a slope to full precision, whatever the offset.
MOST_COLUMNS = 2000
NUMBERS_ONLY = (
    "export_c takes numeric columns, as they are or through StandardScaler, MinMaxScaler, "
    "MaxAbsScaler or RobustScaler. Here {}. Apply such a step before the fit, and in your own C."
)


class Affine(NamedTuple):
    """Output i is slope[i]·x[column[i]] + offset[i]."""

    column: np.ndarray
    slope: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, steps: Sequence[Any], layout: Domain) -> Self:
        readout = read(steps, layout, layout.rows)
        if isinstance(readout, str):
            raise ValueError(
                NUMBERS_ONLY.format(readout.partition("; ")[0].replace("a proof", "it"))
            )
        if not all(np.isnan(gaps).all() for gaps in readout.missing.values()):
            raise ValueError(NUMBERS_ONLY.format("a step replaces missing values"))
        origin = layout.rows(np.zeros((1, len(layout.axes))))
        for step in steps:
            origin = step.transform(origin)
        offset = Domain.of(origin).points(origin)[0]
        return cls(readout.sources.clip(0), readout.slopes, offset)

    def then(self, other: "Affine") -> "Affine":
        column, slope, offset = (part[other.column] for part in self)
        return Affine(column, other.slope * slope, other.slope * offset + other.offset)

    def at(self, points: np.ndarray) -> np.ndarray:
        return self.slope * points[..., self.column] + self.offset

    def preimage(self, values: np.ndarray) -> np.ndarray:
        """Return the raw value behind each output's value, or zero for a constant output."""
        return (values - self.offset) / np.where(self.slope, self.slope, np.inf)

    def pulled_back(self, i: int, axis: Axis) -> Axis:
        """Return the raw values behind those of one output."""
        values = np.array(axis.levels or (axis.low, axis.high))[:, None]
        raw = sorted(self.preimage(values)[:, i].tolist())
        return Axis(axis.key, raw[0], raw[-1], axis.levels and tuple(raw), missing=axis.missing)


class Columns(NamedTuple):
    """The raw columns of a fitted estimator."""

    layout: Domain  # Their names and container, with any number allowed.
    inputs: Affine
    takes_nan: np.ndarray  # For each input, whether the model has learnt what NaN means.
    clamps: dict[int, Axis]  # For some inputs, the raw values to which their column is clamped.
    domain: Domain | None  # In the numbers that the function takes.

    @classmethod
    def of(cls, estimator: Any, box: Box | None, learned_missing: Container[int]) -> Self:
        (before, inner), result = locate(estimator), unwrap(estimator).result
        encoder = result.encoder
        for axis in encoder.inputs.axes if encoder.inputs else ():
            if axis.labels is not None:
                raise ValueError(NUMBERS_ONLY.format(f"column {axis.key!r} holds categories"))
        own = _layout(inner, encoder.domain)
        layout = _layout(before[0], None) if before else own
        outer = Affine.of(before, layout)
        held = Affine(outer.column, outer.slope.copy(), outer.offset.copy())
        for j, value in encoder.held.items():
            # A held label is no number, but then the preprocessor drops it or is refused.
            held.slope[j], held.offset[j] = 0.0, 0.0 if isinstance(value, str) else value
        steps = [] if encoder.preprocessor is None else [encoder.preprocessor]
        inside = Affine.of(steps, own)
        inputs = held.then(inside)

        takes_nan = np.array([i in learned_missing for i in range(len(inputs.column))])
        limits = encoder.clamping.axes
        clamps = {
            i: outer.pulled_back(j, limits[j]) for i, j in enumerate(inside.column) if j in limits
        }

        domain = encoder.domain
        if domain is None and inner.domain is not None:
            with suppress(ValueError):  # It may name only some of the columns.
                domain = inner.domain._to_domain(own.keys)
        if box is not None:
            domain = _in_numbers(_domain(estimator, box), inputs)
        elif domain is not None:
            domain = _in_numbers(domain, inside)
            domain = _pulled_back(domain, outer, layout) if before else domain
        elif encoder.inputs is not None:
            domain = _pulled_back(encoder.inputs, inputs, layout)
        if domain is not None:
            complete = inputs.column[~takes_nan]
            axes = (
                axis._replace(missing=axis.missing and j not in complete)
                for j, axis in enumerate(domain.axes)
            )
            domain = replace(domain, axes=tuple(axes))
        return cls(layout, inputs, takes_nan, clamps, domain)


def _in_numbers(domain: Domain, inputs: Affine) -> Domain:
    """Replace the codes of a categorical column by its values, which are what the model reads."""
    axes = list(domain.axes)
    for j in inputs.column:
        if (labels := axes[j].labels) is not None:
            if not all(isinstance(label, Real) for label in labels):
                raise ValueError(NUMBERS_ONLY.format(f"column {axes[j].key!r} holds categories"))
            axes[j] = Axis(axes[j].key, 0.0, 0.0, missing=axes[j].missing).with_values(labels)
    return replace(domain, axes=tuple(axes))


def _layout(reader: Any, known: Domain | None) -> Domain:
    """Return the columns that a fitted step or estimator takes."""
    if not 0 < getattr(reader, "n_features_in_", 0) <= MOST_COLUMNS:
        raise ValueError(f"export_c needs a model of a table with 1 to {MOST_COLUMNS:,} columns.")
    names = list(getattr(reader, "feature_names_in_", ()))
    keys = known.keys if known else names or range(reader.n_features_in_)
    container = known.container if known else "pandas" if names else "numpy"
    return Domain(tuple(Axis(key, -FAR, FAR, missing=True) for key in keys), container)


def _pulled_back(domain: Domain, steps: Affine, layout: Domain) -> Domain:
    """Return the raw box that steps map to a domain. A column that they drop stays at zero."""
    axes = [Axis(key, 0.0, 0.0) for key in layout.keys]
    for i, (j, axis) in enumerate(zip(steps.column, domain.axes, strict=True)):
        axes[j] = steps.pulled_back(i, axis)._replace(key=axes[j].key, levels=None)
    return replace(layout, axes=tuple(axes))
