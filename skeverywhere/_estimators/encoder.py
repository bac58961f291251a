"""The one way from raw rows to a model's inputs."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from skeverywhere._core.group import Group
from skeverywhere._core.rows import Rows
from skeverywhere._estimators.validation import raw_rows
from skeverywhere.models.base import Model


@dataclass(frozen=True, eq=False)
class Encoder:
    """A fitted preprocessor, and the layout of the raw rows that it was fitted on."""

    model: Model
    preprocessor: Any
    layout: str

    @classmethod
    def fit(
        cls,
        model: Model,
        preprocessor: Any,
        X: Any,
        y: np.ndarray,
        sample_weight: np.ndarray | None,
        group: Group,
    ) -> Self:
        if preprocessor is not None:
            if group.rank == 0:
                weights = _weight_arguments(preprocessor, sample_weight)
                preprocessor = clone(preprocessor).fit(X, y, **weights)
            # Every rank must use the same features.
            preprocessor = group.gather(preprocessor if group.rank == 0 else None)[0]
        encoder = cls(model, preprocessor, _layout(X, model))
        if len(layouts := set(group.gather(encoder.layout))) > 1:
            raise ValueError(f"The ranks hold different columns: {' and '.join(sorted(layouts))}.")
        return encoder

    def __call__(self, X: Any) -> Rows:
        if self.preprocessor is not None:
            X = self.preprocessor.transform(X)
        return self.model._rows(X)

    def alike(self, X: Any) -> Rows:
        """Encode a constraint's rows, which must be laid out like the training rows."""
        X = raw_rows(X, self.model, self.preprocessor is not None)
        if (layout := _layout(X, self.model)) != self.layout:
            raise ValueError(
                f"The rows of a constraint or objective are {layout}, but the training rows are "
                f"{self.layout}. They must match. In a Pipeline the estimator sees transformed "
                "rows: pass the earlier steps as preprocessor= instead."
            )
        return self(X)

    def like(self, X: Any) -> Self:
        """Return this encoder for a sample of other raw rows."""
        return type(self)(self.model, self.preprocessor, _layout(X, self.model))


def _layout(X: Any, model: Model) -> str:
    if not model._is_tabular:
        return "records"
    if hasattr(X, "columns"):
        return f"a DataFrame with the columns {list(X.columns)}"
    shape = X.shape if hasattr(X, "shape") else (len(X), *np.shape(X[0] if len(X) else 0))
    return f"an array with rows of shape {shape[1:]}"


def _weight_arguments(transformer: Any, sample_weight: np.ndarray | None) -> dict[str, Any]:
    """Return the arguments that take the weights to every step of a transformer that has them."""
    if sample_weight is None:
        return {}
    if has_fit_parameter(transformer, "sample_weight"):
        return {"sample_weight": sample_weight}
    if get_config()["enable_metadata_routing"]:
        wanted = get_routing_for_object(transformer).consumes("fit", ["sample_weight"])
        return dict.fromkeys(wanted, sample_weight)
    steps = transformer.steps if isinstance(transformer, Pipeline) else []
    return {
        f"{name}__{key}": value
        for name, step in steps
        if hasattr(step, "fit")
        for key, value in _weight_arguments(step, sample_weight).items()
    }
