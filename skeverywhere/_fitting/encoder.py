"""The one way from raw rows to a model's inputs."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter, validate_data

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
from skeverywhere._core.sklearn_private import own_requests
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
    ) -> Self:
        model, preprocessor = copy.copy(spec.model), spec.preprocessor
        encoder = cls(model, None, _layout(X, model), _columns(X, model))
        domain, seen = fit_domain(spec, X, sample_weight, group)
        if domain is not None and (spec.requirements or model._reads_domain):
            held, limits = (
                flat_columns(spec, domain, task),
                spec.box if model._warns_outside_domain else None,
            )
            encoder = replace(encoder, domain=domain, held=held, limits=limits)
        if preprocessor is not None:
            if group.rank == 0:
                rows, targets, weights = _with_reference_rows(
                    spec.objective, model, X, y, sample_weight
                )
                preprocessor = _fit_clone(preprocessor, _expendable(rows), targets, weights)
            # Every rank must use the same features.
            encoder = replace(
                encoder, preprocessor=group.gather(preprocessor if group.rank == 0 else None)[0]
            )
        if model._reads_domain:
            encoder = replace(
                encoder, inputs=encoder._input_domain(X, sample_weight, spec.box, seen, group)
            )
        if len(layouts := set(group.gather(encoder.layout))) > 1:
            raise ValueError(f"The ranks hold different columns: {' and '.join(sorted(layouts))}.")
        return encoder

    def raw(self, X: Table) -> Table:
        return raw_rows(X, self.model, self.preprocessor is not None)

    def __call__(self, X: Table) -> Rows:
        X = self._preprocessed(X)
        return self.model._rows(X) if self.inputs is None else DenseRows(self.inputs.points(X))

    def reads_points_of(self, domain: Domain) -> bool:
        """Say whether a domain's coordinates are the model's inputs as they are."""
        own = [axis.labels for axis in self.inputs.axes] if self.inputs else None
        is_plain = self.preprocessor is None and not self.held
        return is_plain and own == [axis.labels for axis in domain.axes]

    def _preprocessed(self, X: Table) -> Table:
        X = X if self.domain is None else holding(X, self.held, self.domain)
        return X if self.preprocessor is None else self.preprocessor.transform(_expendable(X))

    def _input_domain(
        self,
        X: Table,
        sample_weight: np.ndarray | None,
        box: Box | None,
        seen: Domain | None,
        group: Group,
    ) -> Domain:
        if self.preprocessor is None:
            assert self.domain is not None and seen is not None
            return collapsed(with_every_label(self.domain, seen), self.held)
        inputs = spanned(self._preprocessed(X), sample_weight, group)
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


def _expendable(X: Any) -> Any:
    """Copy raw rows for a preprocessor, which may work in place: constraints read them later."""
    return X.copy() if hasattr(X, "copy") else X


def _fit_clone(transformer: Any, X: Any, y: np.ndarray, sample_weight: np.ndarray | None) -> Any:
    """Fit a clone, with the weights going to every step inside it that takes them."""
    fresh = clone(transformer)
    if sample_weight is None:
        return fresh.fit(X, y)
    if has_fit_parameter(fresh, "sample_weight"):
        return fresh.fit(X, y, sample_weight=sample_weight)
    # Routing is the only way into a ColumnTransformer. Frozen steps are shared, and stay untouched.
    shared = set(map(id, transformer.get_params().values()))
    with config_context(enable_metadata_routing=True):
        steps = [step for step in fresh.get_params().values() if id(step) not in shared]
        n_takers = sum(map(_request_weights, steps))
        try:
            if n_takers and get_routing_for_object(fresh).consumes("fit", ["sample_weight"]):
                return fresh.fit(X, y, sample_weight=sample_weight)
        except (NotImplementedError, UnsetMetadataPassedError) as error:
            warnings.warn(
                "The preprocessor is fitted without sample_weight, which scikit-learn cannot route "
                f"through it: {error}",
                stacklevel=5,
            )
    return clone(transformer).fit(X, y)


def _request_weights(step: Any) -> bool:
    """Make a step ask for weights, unless the user chose for it. Say whether it takes any."""
    if not (hasattr(step, "set_fit_request") and has_fit_parameter(step, "sample_weight")):
        return False
    for method in ("fit", "score"):
        if getattr(own_requests(step), method).requests.get("sample_weight", False) is None:
            getattr(step, f"set_{method}_request")(sample_weight=True)
    return True
