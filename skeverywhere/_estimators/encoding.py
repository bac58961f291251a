"""A fitted estimator's way from raw columns to its model's inputs, to be run on any points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from skeverywhere._estimators.unwrap import locate, unwrap
from skeverywhere._fitting.encoder import Encoder
from skeverywhere._readers.origins import Learned, follow
from skeverywhere._readers.preprocessor import read
from skeverywhere._readers.steps import dense, transformed, without_warnings
from skeverywhere._table.columns import Column
from skeverywhere._table.domain import Axis, Domain
from skeverywhere._table.values import is_missing, plain

FAR = 2.0**64  # Probes this far apart give a slope to full precision, whatever the offset.
UNREAD = (
    "The steps before the model must be scikit-learn's scalers, encoders and SimpleImputer, alone "
    "or in a Pipeline or a ColumnTransformer. Here {}. Apply such a step before the fit instead."
)


@dataclass(frozen=True)
class Encoding:
    """A Pipeline's steps, and then an encoder."""

    before: Sequence[Any]
    encoder: Encoder
    layout: Domain  # Of the raw columns: their levels if they are categories, or else any number.
    snapped: dict[int, Axis]  # The categories whose numbers first move to the nearest of a set.

    @classmethod
    def of(cls, estimator: Any) -> Self:
        (before, inner), encoder = locate(estimator), unwrap(estimator).result.encoder
        *before, preprocessor = without_warnings([*before, encoder.preprocessor], strict=False)
        encoder = replace(encoder, preprocessor=preprocessor)
        first, known = (before[0], None) if before else (inner, encoder.domain or encoder.stored)
        if not (n_columns := getattr(first, "n_features_in_", 0)):
            raise ValueError(UNREAD.format(f"{type(first).__name__} does not read a table"))
        names = list(getattr(first, "feature_names_in_", ()))
        keys = known.keys if known else names or range(n_columns)
        container = known.container if known else "pandas" if names else "numpy"

        learned: Learned = {}
        own = follow(before, {j: j for j in range(len(keys))}, learned)
        for i, j in follow(encoder.steps, own, learned).items():
            if encoder.inputs is not None and (labels := encoder.inputs.axes[i].labels):
                learned.setdefault(j, []).append(np.array(labels, dtype=object))
        snapped = {}
        for i, j in own.items():
            if j in learned and encoder.domain and (axis := encoder.domain.axes[i]).levels:
                if i in encoder.clamped or i in encoder.held:
                    learned[j].append(np.array(axis.allowed, dtype=learned[j][0].dtype))
                if i in encoder.clamped:
                    snapped[j] = axis
        axes = [Axis(key, -FAR, FAR, missing=True) for key in keys]
        for j, parts in learned.items():
            axes[j] = _categories(keys[j], parts, known.axes[j] if known else None)
        if (stored := encoder.stored) is not None:  # A boolean is tried at other numbers too.
            plain_axes = (
                a._replace(dtype="float") if a.dtype == "bool" and own.get(i) not in learned else a
                for i, a in enumerate(stored.axes)
            )
            encoder = replace(encoder, stored=replace(stored, axes=tuple(plain_axes)))
        return cls(before, encoder, Domain(tuple(axes), container), snapped)

    @property
    def base(self) -> np.ndarray:
        """A point that the steps accept."""
        return np.array([axis.low if axis.levels else 0.0 for axis in self.layout.axes])

    def at_base(self) -> np.ndarray:
        """Return the inputs at that point, and with every number of it missing."""
        is_number = [axis.levels is None for axis in self.layout.axes]
        return self(np.array([self.base, np.where(is_number, np.nan, self.base)]))

    @property
    def bare(self) -> Self:
        """The same, with no column held or clamped."""
        return replace(self, encoder=replace(self.encoder, held={}, clamped=()))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the model's inputs at points of the layout, as `predict` makes them."""
        rows = transformed(self.before, self.layout.rows(points))
        table, inputs = dense(self.encoder._preprocessed(rows)), self.encoder.inputs
        return np.asarray(table, dtype=np.float64) if inputs is None else inputs.points(table)

    def with_label(self, j: int, label: str) -> Self:
        """Return the same steps, on a layout whose only label in a column is this."""
        axes = list(self.layout.axes)
        axes[j] = axes[j].with_values([label])
        return replace(self, layout=replace(self.layout, axes=tuple(axes)))

    def dependence(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each input's column and slope, apart from holding and clamping."""
        steps = [*self.before, *self.encoder.steps]
        readout = read(steps, self.layout, self.layout.rows, self.encoder.inputs)
        if isinstance(readout, str):
            raise ValueError(UNREAD.format(readout.partition("; ")[0].replace("a proof", "this")))
        return readout.sources, readout.slopes


def _categories(key: Any, parts: Sequence[np.ndarray], known: Axis | None) -> Axis:
    """Return the axis of the categories that encoders and the model have learned."""
    values = [plain(value) for part in parts for value in part.tolist()]
    labels = [value for value in values if not is_missing(value)]
    if all(isinstance(label, Real) for label in labels):
        if inexact := [label for label in labels if float(label) != label]:
            raise ValueError(
                f"Column {key!r} has the category {inexact[0]}, which a float64 cannot hold. "
                "Convert the column to text, and fit again."
            )
        is_object = parts[0].dtype == object and known is None
        axis = Axis(key, 0.0, 0.0, dtype="object" if is_object else "int")
        return axis.with_values(labels or [0])
    axis = Axis.of(key, Column(np.fromiter(values, object)))._replace(missing=False)
    order = (known.categories if known else None) or ()
    labels = [
        *(c for c in order if c in axis.allowed),
        *(v for v in axis.allowed if v not in order),
    ]
    return axis._replace(labels=tuple(labels))
