"""What the regressor and the classifier share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from skeverywhere._core.certificate import Certificate
from skeverywhere._core.checks import check_choice
from skeverywhere._core.group import Group, ProcessGroup
from skeverywhere._core.losses.base import RowLoss
from skeverywhere._core.objective import violations
from skeverywhere._core.problem import Function, Solution, output_cache
from skeverywhere._core.rows import is_numeric_array, unwrap_tensor
from skeverywhere._core.sample import Sample, check_lengths, normalized_weights
from skeverywhere._core.tasks import Task
from skeverywhere._estimators import storage
from skeverywhere._estimators.callbacks import (
    CallbackSupportMixin,
    Notify,
    callback_task,
    with_callbacks,
)
from skeverywhere._estimators.compilation import Requirements
from skeverywhere._estimators.encoder import Encoder
from skeverywhere._estimators.nested import NestedParameters
from skeverywhere._estimators.results import fitted_attributes
from skeverywhere._estimators.training import Training
from skeverywhere._estimators.validation import check_bound, is_auto, raw_rows, resolve_model
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.models.base import Model
from skeverywhere.models.linear import Identity, LinearFunction


class Measures(NamedTuple):
    """How each row fares against one requirement. With several transforms, the worst counts."""

    error: np.ndarray
    tolerance: np.ndarray
    loss: np.ndarray
    violation: np.ndarray


class BasePointwiseConstrained(CallbackSupportMixin, NestedParameters, ABC):
    """A model fitted under a bound on every row's error."""

    tolerance: Any
    gamma: float
    model: Any
    preprocessor: Any
    warm_start: bool
    distributed: bool

    model_: Function
    certificate_: Certificate
    _encoder: Encoder
    _task: Task
    _requirements: Requirements
    _sample_weight: np.ndarray | None
    _resume: tuple[str, dict[Any, np.ndarray]] | None  # Multipliers, and a digest of their rows.

    @abstractmethod
    def _check_targets(self, y: Any) -> np.ndarray:
        """Validate the targets of a fit."""

    @abstractmethod
    def _fit_task(self, y: np.ndarray, weight: Tensor, group: Group) -> Task:
        """Choose the loss, and learn the classes or the scale of the targets."""

    def _bounded_loss(self, task: Task) -> RowLoss:
        """Return the loss that `tolerance` bounds."""
        return task.loss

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
        with callback_task(self, X, y, sample_weight) as notify:
            with group.together():
                training = Training(self, X, y, sample_weight, group)
                start = self._earlier_solution(training)
                fitted, _ = self._fit_point(training, self.tolerance, self.gamma, start, notify)
            self.__dict__ = fitted.__dict__
        return self

    def _fit_path(
        self, X: Any, y: Any, sample_weight: Any, points: Iterable[tuple[Any, float]]
    ) -> Iterator[Self | InfeasibleToleranceError]:
        """Yield a fitted copy for each (tolerance, gamma), each started from the one before."""
        training, start = Training(self, X, y, sample_weight, Group()), None
        for tolerance, gamma in points:
            check_bound(tolerance, gamma)
            try:
                fitted, start = self._fit_point(training, tolerance, gamma, start)
            except InfeasibleToleranceError as error:
                yield error
            else:
                yield fitted

    def _fit_point(
        self,
        training: Training,
        tolerance: Any,
        gamma: float,
        start: Solution | None,
        notify: Notify | None = None,
    ) -> tuple[Self, Solution]:
        rule = training.rule(tolerance, gamma, start)
        bounds = training.tolerances(rule)
        problem = training.problem(bounds, float(gamma))
        fitted = training.estimator._shallow_copy()
        fitted.tolerance, fitted.gamma = tolerance, gamma

        def predictor(function: Callable[[], Function]) -> dict[str, Any]:
            """Return the attributes that predictions need."""
            learned = {k: v for k, v in vars(training.estimator).items() if k.endswith("_in_")}
            return learned | {
                "model_": function(),
                "_encoder": training.encoder,
                "_task": training.task,
                "_requirements": Requirements(training.bounded_loss, rule, training.constraints),
            }

        # One rank's callback stops all ranks.
        watched = any(training.group.gather(notify is not None))

        def observer(function: Callable[[], Function] | None) -> bool:
            stop = notify is not None and notify(function and partial(predictor, function))
            return bool(training.group.largest(stop)) if watched else False

        solution, history = training.solve(
            problem,
            start or training.ordinary,
            observer=observer,
            tolerance=bounds,
            auto=is_auto(tolerance),
        )
        fitted.__dict__.update(
            predictor(lambda: solution.function),
            **fitted_attributes(training, problem, solution, bounds),
            history_=history,
            device_=str(training.configure(problem)[1].device),
            _resume=(training.fingerprint(), solution.multipliers) if self.warm_start else None,
        )
        return fitted, solution

    def _earlier_solution(self, training: Training) -> Solution | None:
        if not (self.warm_start and hasattr(self, "model_")):
            return None
        if self._task.labels != training.task.labels:
            return None
        # Folds often have equal lengths, so the rows themselves are compared.
        digest, multipliers = self._resume or ("", {})
        same_rows = all(training.group.gather(digest == training.fingerprint()))
        lengths = {key: len(term) for key, term in training.problem(1.0, 1.0).terms.items()}
        usable = {k: v for k, v in multipliers.items() if same_rows and len(v) == lengths.get(k)}
        return Solution(self.model_, usable)

    def _shallow_copy(self) -> Self:
        """Return a copy that shares every attribute, and the callbacks of a running fit."""
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _check_rows(self, X: Any, model: Model, preprocessor: Any, *, reset: bool) -> Any:
        X = raw_rows(X, model, preprocessor is not None)
        if reset:
            self.__dict__.pop("n_features_in_", None)
            self.__dict__.pop("feature_names_in_", None)
        if model._is_tabular and reset and is_numeric_array(X, 2):
            self.n_features_in_ = X.shape[1]  # An array has no names to look for.
        elif model._is_tabular:
            validate_data(self, X, reset=reset, skip_check_array=True)
        return X

    def _raw(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._check_rows(X, self._encoder.model, self._encoder.preprocessor, reset=False)

    def _outputs(self, X: Any) -> np.ndarray:
        X = self._raw(X)
        return self.model_.outputs(self._encoder(X))

    def _measure(self, X: Any, y: Any = None, constraint: str | None = None) -> Measures:
        X = self._raw(X)
        rows, encode, group = self._encoder(X), self._encoder.like(X).alike, Group()
        if y is not None:
            y = self._task.check(unwrap_tensor(y))
            check_lengths(len(rows), y)
        weight, total = normalized_weights(None, len(rows), group)
        sample = Sample(X, y, rows, weight, total, self._task, encode, group)
        outputs, parts = output_cache(self.model_), []
        for term in self._requirements.terms(sample, constraint):
            z = term.combine(outputs)
            error, loss = term.loss.error(z, term.target), term.loss.value(z, term.target)
            tolerance = np.inf if term.tolerance is None else term.tolerance.numpy()
            parts.append(
                np.broadcast_arrays(
                    error.numpy(), tolerance, loss.numpy(), violations(term, outputs)
                )
            )
        if len(parts) == 1:
            return Measures(*map(np.array, parts[0]))
        table = np.array(parts)
        with np.errstate(invalid="ignore"):  # An infinite error on a free row.
            worst = (table[:, 0] - table[:, 1]).argmax(axis=0)
        return Measures(*table[worst, :, np.arange(len(rows))].T.copy())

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
        return self._measure(X, y, constraint).violation

    def _linear_function(self) -> LinearFunction:
        check_is_fitted(self)
        if isinstance(self.model_, LinearFunction) and self.model_.features == Identity():
            return self.model_
        raise AttributeError("coef_ and intercept_ exist only for model='linear'.")

    @property
    def preprocessor_(self) -> Any:
        """The fitted preprocessor, or None."""
        check_is_fitted(self)
        return self._encoder.preprocessor

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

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
