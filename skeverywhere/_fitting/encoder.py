"""The one way from raw rows to a model's inputs."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skeverywhere._core.domain import Domain
from skeverywhere._core.group import Group
from skeverywhere._core.rows import (
    DenseRows,
    Rows,
    Table,
    column_names,
    concatenate,
    is_numeric_array,
)
from skeverywhere._core.sklearn_private import num_samples
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.domain import (
    collapsed,
    fit_domain,
    flat_columns,
    holding,
    image,
    spanned,
    with_every_label,
)
from skeverywhere._fitting.inputs import raw_rows
from skeverywhere._fitting.preprocessing import differs, expendable, fit_clone, seeded
from skeverywhere._fitting.spec import Spec, Transformer
from skeverywhere.box import Box
from skeverywhere.models.base import Model
from skeverywhere.objectives import StayClose


@dataclass(frozen=True, eq=False)
class Encoder:
    """A fitted preprocessor, and the layout of the raw rows that it was fitted on."""

    model: Model
    preprocessor: Transformer | None
    layout: str
    columns: Mapping[str, object]  # scikit-learn's n_features_in_ and feature_names_in_.
    domain: Domain | None = None  # Of the raw rows, if the model or a requirement uses it.
    inputs: Domain | None = None  # Of the preprocessed rows, for a model that reads coordinates.
    held: Mapping[int, Any] = field(default_factory=dict)  # Columns that must have no effect.
    limits: Box | None = None  # Outside it, predictions come with a warning.

    @classmethod
    def fit(
        cls,
        spec: Spec,
        X: Table,
        y: np.ndarray,
        sample_weight: np.ndarray | None,
        task: Task,
        group: Group,
    ) -> tuple[Self, Rows, Rows]:
        """Return the encoder, its rows for `X`, and the rows to learn from.

        Those are the same object, unless the preprocessor's `fit_transform` differs from its
        `transform`, as that of a target encoder does to hide each row's own target.
        """
        model = copy.copy(spec.model)
        encoder = cls(model, None, _layout(X, model), _columns(X, model))
        domain, seen = fit_domain(spec, X, sample_weight, group)
        if domain is not None and (spec.requirements or model._reads_domain):
            held = flat_columns(spec, domain, task)
            limits = spec.box if model._warns_outside_domain else None
            encoder = replace(encoder, domain=domain, held=held, limits=limits)
        output = None
        if spec.preprocessor is not None:
            fitted = None
            if group.rank == 0:
                data = _with_reference_rows(spec.objective, model, X, y, sample_weight)
                with seeded(spec.seed) if spec.is_seeded else nullcontext():
                    fitted, output = fit_clone(spec.preprocessor, *data)
            # Every rank must use the same features.
            encoder = replace(encoder, preprocessor=group.gather(fitted)[0])
        table = encoder._preprocessed(X)
        if (n_rows := num_samples(table)) != len(y):
            raise ValueError(
                f"The preprocessor must keep every row: it made {n_rows:,} rows of {len(y):,}."
            )
        is_cross_fitted = group.gather(encoder._is_cross_fitted(X, table, output))[0]
        if model._reads_domain:
            inputs = encoder._input_domain(table, sample_weight, spec.box, seen, group)
            encoder = replace(encoder, inputs=model._coordinates(inputs))
        if len(layouts := set(group.gather(encoder.layout))) > 1:
            raise ValueError(f"The ranks hold different columns: {' and '.join(sorted(layouts))}.")
        rows = encoder._rows(table)
        if not is_cross_fitted:
            return encoder, rows, rows
        learned = output if group.rank == 0 else table  # It has not seen the other ranks' targets.
        return encoder, rows, encoder._rows(learned).subset(slice(n_rows))  # Without a reference's.

    def _is_cross_fitted(self, X: Table, table: Table, output: Table) -> bool:
        if not self.held or self.preprocessor is None:
            return differs(output, table)
        if differs(output, self.preprocessor.transform(expendable(X))):
            raise ValueError(
                "The requirements leave a column no effect, which needs a preprocessor whose "
                "fit_transform equals its transform. Drop that column in the preprocessor instead."
            )
        return False

    def raw(self, X: Table) -> Table:
        return raw_rows(X, self.model, self.preprocessor is not None)

    def __call__(self, X: Table) -> Rows:
        return self._rows(self._preprocessed(X))

    def _rows(self, X: Table) -> Rows:
        return self.model._rows(X) if self.inputs is None else DenseRows(self.inputs.points(X))

    def reads_points_of(self, domain: Domain) -> bool:
        """Say whether a domain's coordinates are the model's inputs as they are."""
        own = [axis.labels for axis in self.inputs.axes] if self.inputs else None
        is_plain = self.preprocessor is None and not self.held
        return is_plain and own == [axis.labels for axis in domain.axes]

    def _preprocessed(self, X: Table) -> Table:
        X = X if self.domain is None else holding(X, self.held, self.domain)
        return X if self.preprocessor is None else self.preprocessor.transform(expendable(X))

    def _input_domain(
        self,
        table: Table,
        sample_weight: np.ndarray | None,
        box: Box | None,
        seen: Domain | None,
        group: Group,
    ) -> Domain:
        if self.preprocessor is None:
            assert self.domain is not None and seen is not None
            return collapsed(with_every_label(self.domain, seen), self.held)
        inputs = spanned(table, sample_weight, group)
        if box is None or self.domain is None:
            return inputs
        return Domain.merge([inputs, image(self.domain, self._preprocessed)])

    def alike(self, X: Table) -> Rows:
        """Encode a constraint's rows, which must be laid out like the training rows."""
        X = self.raw(X)
        if (layout := _layout(X, self.model)) != self.layout:
            raise ValueError(
                f"The rows of a constraint or objective are {layout}, but the training rows are "
                f"{self.layout}. They must match. In a Pipeline the estimator sees transformed "
                "rows: pass the earlier steps as preprocessor= instead."
            )
        return self(X)

    def like(self, X: Table) -> Self:
        """Return this encoder for a sample of other raw rows."""
        return replace(self, layout=_layout(X, self.model))


def _with_reference_rows(
    objective: Any, model: Model, X: Any, y: np.ndarray, sample_weight: np.ndarray | None
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Add the rows of a `StayClose`: the few new rows alone would give poor features."""
    if not isinstance(objective, StayClose) or objective.X is None:
        return X, y, sample_weight
    rows = raw_rows(objective.X, model, preprocessed=True)
    if _layout(rows, model) != _layout(X, model) or not hasattr(objective.reference, "predict"):
        return X, y, sample_weight  # Compiling the objective names the fault.
    targets = np.reshape(objective.reference.predict(rows), (-1, *y.shape[1:]))
    if sample_weight is not None:
        sample_weight = np.concatenate([sample_weight, np.ones(len(targets))])
    return concatenate([X, rows]), np.concatenate([y, targets]), sample_weight


def _columns(X: Any, model: Model) -> dict[str, object]:
    reader = BaseEstimator()
    if model._is_tabular and is_numeric_array(X, 2):
        reader.n_features_in_ = X.shape[1]  # An array has no names to look for.
    elif model._is_tabular:
        validate_data(reader, X, skip_check_array=True)
    return vars(reader)


def _layout(X: Any, model: Model) -> str:
    if not model._is_tabular:
        return "records"
    if hasattr(X, "columns"):
        return f"a DataFrame with the columns {column_names(X)}"
    shape = X.shape if hasattr(X, "shape") else (len(X), *np.shape(X[0] if len(X) else 0))
    return f"an array with rows of shape {shape[1:]}"
