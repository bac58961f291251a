"""What the regressor and the classifier share: from parameters to a fitter, and back."""

import copy
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from skeverywhere._core.checks import check_choice
from skeverywhere._core.group import Group, ProcessGroup
from skeverywhere._core.rows import Table
from skeverywhere._core.threads import one_blas_thread
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._estimators import storage
from skeverywhere._estimators.attributes import published
from skeverywhere._estimators.callbacks import CallbackSupportMixin, callback_task, with_callbacks
from skeverywhere._estimators.nested import NestedParameters
from skeverywhere._estimators.validation import (
    check_bound,
    make_spec,
    required_targets,
    resolve_model,
)
from skeverywhere._fitting.fitter import Fitter
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.row_fitter import RowFitter
from skeverywhere._fitting.spec import Targets
from skeverywhere._fitting.training_set import TrainingSet
from skeverywhere._impose.exchange import Exchange
from skeverywhere._models.boosting import BoostedFunction
from skeverywhere._models.linear import Identity, LinearFunction
from skeverywhere._table.header import check_columns
from skeverywhere.box import Box


class BasePointwiseConstrained(CallbackSupportMixin, NestedParameters, ABC):
    """A model fitted under a bound on every row's error."""

    tolerance: Any
    gamma: Any
    model: Any
    preprocessor: Any
    objective: Any
    fit_intercept: bool
    warm_start: bool
    distributed: bool
    _result: Result

    @abstractmethod
    def _targets(self) -> Targets:
        """Validate the parameters that say how targets are read."""

    @with_callbacks
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model and certify it.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw training rows. With a `preprocessor` or a `collate` function, whatever that takes.
        y : array-like of shape (n_samples,)
            Targets. A regressor with squared error also takes shape (n_samples, n_outputs).
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight k counts as k copies. Weight 0 also removes the row's constraints.

        Returns
        -------
        self
            The fitted estimator. If `fit` raises, an earlier fit stays whole.

        Raises
        ------
        InfeasibleToleranceError
            If the hard constraints are proved to conflict.
        """
        check_choice("distributed", self.distributed, [False, True])
        group = ProcessGroup() if self.distributed else Group()
        with callback_task(self, X, y, sample_weight) as callback:
            with one_blas_thread(), torch_defaults(), group.together():
                check_bound(self.tolerance, self.gamma)
                fitter = self._fitter(X, y, sample_weight, group)
                if self.warm_start and isinstance(getattr(self, "_result", None), Result):
                    fitter.rows.start_from(self._result)
                result = fitter.fit(self.tolerance, self.gamma, callback)
            self._publish(result)
        return self

    @one_blas_thread()
    @torch_defaults()
    def _fitter(self, X: Table, y: Table, sample_weight: Table, group: Group) -> Fitter:
        defaults = self._defaults()
        spec = make_spec({k: getattr(self, k) for k in defaults}, defaults, self._targets())
        rows = RowFitter(
            spec, TrainingSet(spec, X, required_targets(y, self), sample_weight, group)
        )
        return Fitter(rows, Exchange(rows) if spec.requirements else rows)

    def _publish(self, result: Result) -> Self:
        """Make a result this estimator's fitted state."""
        for name in published(self._result) if hasattr(self, "_result") else ():
            self.__dict__.pop(name, None)
        self.__dict__.update(published(result))
        return self

    def _fitted(self, X: Table = None) -> Result:
        """Return the result, after checking that any rows have the training rows' columns."""
        check_is_fitted(self)
        encoder = self._result.encoder
        if X is not None and encoder.model._is_tabular:
            check_columns(self, encoder.raw(X), reset=False)
        return self._result

    def violation(self, X: Any, y: Any = None, constraint: str | None = None) -> np.ndarray:
        """Return max(0, error − tolerance) for each row, in the tolerance's units.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Any raw rows.
        y : array-like of shape (n_samples,), default=None
            Their targets. `Invariance` and `Monotonic` need none.
        constraint : str, default=None
            The name of the constraint to check on these rows. By default, the error bound.

        Returns
        -------
        ndarray of shape (n_samples,)
            Zero where the row complies. With several transforms, the largest violation.
        """
        return self._fitted(X).measure(X, y, constraint).violation

    def _linear_function(self) -> LinearFunction:
        function = self._fitted().function
        if isinstance(function, LinearFunction) and function.features == Identity():
            return function
        raise AttributeError("coef_ and intercept_ exist only for model='linear'.")

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the gain of boosted trees' splits, after any preprocessor."""
        if isinstance(function := self._fitted().function, BoostedFunction):
            return function.importances()
        raise AttributeError("feature_importances_ exists only for model='boosting'.")

    @property
    def preprocessor_(self) -> Any:
        """The fitted preprocessor, or None."""
        return self._fitted().encoder.preprocessor

    @property
    def domain_(self) -> Box:
        """The completed box, if the model or a constraint uses it."""
        if (domain := self._fitted().encoder.domain) is None:
            raise AttributeError("domain_ exists only if the model or a constraint uses a domain.")
        return Box._from_domain(domain)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_result")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        with suppress(AttributeError, TypeError, ValueError):  # Bad parameters are for fit to name.
            model = resolve_model(self.model)
            tags.input_tags.sparse = model._accepts_sparse
            tags.input_tags.allow_nan = model._accepts_nan
            if self.preprocessor is not None:
                tags.input_tags = copy.copy(get_tags(self.preprocessor).input_tags)
        return tags

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return storage.new_estimator, (type(self), storage.FORMAT_VERSION), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if (result := state.get("_result")) is not None:
            derived = published(result)
            state = {k: v for k, v in state.items() if k not in derived or v is not derived[k]}
            state["_result"] = storage.to_plain(result)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = storage.restored(self, state)
        if "_result" in state:
            state = published(state.pop("_result")) | state
        super().__setstate__(state)
