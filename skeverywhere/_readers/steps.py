"""The preprocessing steps that a proof can read, and a walk through them."""

import copy
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import feature_selection
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
    TargetEncoder,
)
from sklearn.utils import _safe_indexing

from skeverywhere._core.digits import EPS
from skeverywhere._readers.coding import Coding
from skeverywhere._readers.trial_rows import N_CHECKS, TO_HIGH, TO_MISSING, TrialRows
from skeverywhere._table.clamping import Clamping
from skeverywhere._table.domain import NARROW, Domain
from skeverywhere._table.frames import expendable
from skeverywhere._table.storing import Storing
from skeverywhere._table.values import is_missing

ENCODERS = (OneHotEncoder, OrdinalEncoder, TargetEncoder)
SELECTORS = (
    feature_selection.GenericUnivariateSelect,
    feature_selection.RFE,
    feature_selection.RFECV,
    feature_selection.SelectFdr,
    feature_selection.SelectFpr,
    feature_selection.SelectFromModel,
    feature_selection.SelectFwe,
    feature_selection.SelectKBest,
    feature_selection.SelectPercentile,
    feature_selection.SequentialFeatureSelector,
    feature_selection.VarianceThreshold,
)


class UnreadableError(ValueError):
    """A step that blocks a proof."""

    def __init__(self, name: str, fault: str, remedy: str) -> None:
        super().__init__(f"{name} {fault}; {remedy} would allow a proof")


@dataclass
class Walk:
    """Takes the trial rows through nested steps, checks each step, and adds up their rounding."""

    trials: TrialRows
    error: float = 0.0
    encoded: set[int] = field(default_factory=set)  # The intervals that are taken for categories.
    literal: set[int] = field(default_factory=set)  # The axes where None may differ from NaN.
    is_stored: bool = False  # Whether the rows have passed through `Storing`.

    def chain(self, steps: Sequence[Any], X: Any) -> Any:
        for step in steps:
            if step is None or step == "passthrough":
                continue
            # A subclass may do anything, so the type must match exactly.
            if type(step) not in _READERS:
                raise UnreadableError(
                    type(step).__name__,
                    "is a step that a proof cannot read",
                    "scikit-learn's scalers, encoders, selectors and SimpleImputer in its place",
                )
            X = _READERS[type(step)](self, step, X)
        return X

    def storing(self, step: Storing, X: Any) -> Any:
        self.is_stored |= step.is_complete
        return step.transform(X)

    def clamping(self, step: Clamping, X: Any) -> Any:
        if step.transform(X) is not X:
            fault = "clamps columns that a Pipeline's steps have made"
            raise UnreadableError("The model", fault, "passing those steps as preprocessor=")
        return X

    def pipeline(self, step: Pipeline, X: Any) -> Any:
        self.chain([inner for _, inner in step.steps], X)
        return transformed([step], X)

    def frozen(self, step: FrozenEstimator, X: Any) -> Any:
        return self.chain([step.estimator], X)

    def columns(self, step: ColumnTransformer, X: Any) -> Any:
        faults = []
        for _, inner, given in step.transformers_:
            # scikit-learn 1.6 has the remainder's columns in a list that warns when it is read.
            columns = given.data if isinstance(given, UserList) else given
            if inner != "drop" and (isinstance(columns, slice) or np.size(columns)):
                part = _safe_indexing(X, columns, axis=1)
                try:
                    self.chain([inner] if 0 not in part.shape else [], part)
                except (TypeError, ValueError) as fault:  # The other parts may still have encoders.
                    faults.append(fault)
        if faults:
            raise faults[0]
        result = transformed([step], X)
        if step.transformer_weights:
            self.add_rounding(numbers(result))
        return result

    def scaler(self, step: Any, X: Any) -> Any:
        name = type(step).__name__
        if getattr(step, "clip", False):
            raise UnreadableError(name, "clips its output", "clip=False")
        result = transformed([step], X)
        before, after = np.asarray(dense(X), dtype=np.float64), numbers(result)
        if ((self.trials.spans(before) > 0) & (self.trials.spans(after) == 0)).any():
            raise UnreadableError(name, "rounds an interval to a point", "a smaller offset")
        self.add_rounding(before)
        self.add_rounding(after)
        return result

    def encoder(self, step: Any, X: Any) -> Any:
        self.check_discrete(type(step).__name__, values := numbers(X))
        self.add_literal(values)
        return transformed([step], X)

    def coding(self, step: Coding, X: Any) -> Any:
        if step.discrete:
            self.check_discrete("the model", values := numbers(X)[:, step.discrete])
            if step.is_literal:
                self.add_literal(values)
        inputs = step.transform(X)
        if np.isnan(inputs[-N_CHECKS:]).any() or np.isnan(inputs[0]).any():
            fault = "takes a value of the domain for a missing one"
            raise UnreadableError("the model", fault, "a domain of the labels that training saw")
        return inputs

    def imputer(self, step: SimpleImputer, X: Any) -> Any:
        if not is_missing(step.missing_values):
            fault = f"replaces the value {step.missing_values!r}"
            raise UnreadableError("SimpleImputer", fault, "NaN for missing values")
        if step.strategy in ("most_frequent", "constant"):  # The others make floats first.
            self.add_literal(numbers(X))
        return transformed([step], X)

    def selector(self, step: Any, X: Any) -> Any:
        return transformed([step], X)

    def function(self, step: FunctionTransformer, X: Any) -> Any:
        if step.func is not None:
            remedy = "stating the domain in the transformed columns"
            raise UnreadableError("FunctionTransformer", "applies an unknown function", remedy)
        return transformed([step], X)

    def check_discrete(self, name: str, values: np.ndarray) -> None:
        if intervals := self.trials.moving(values, TO_HIGH):
            self.encoded.update(intervals)
            fault = f"takes column {self.trials.domain.axes[intervals[0]].key!r} for categories"
            raise UnreadableError(name, fault, "a set of values for it in the domain")
        if (abs(values) >= 2.0**53).any():  # A domain holds floats, which would be new categories.
            fault = "has categories too large for a float64 to hold exactly"
            raise UnreadableError(name, fault, "converting them to text")

    def add_literal(self, values: np.ndarray) -> None:
        if not self.is_stored:
            self.literal.update(self.trials.moving(values, TO_MISSING))

    def add_rounding(self, values: np.ndarray) -> None:
        """Count a few roundings of each value, as a share of its span, which later steps keep."""
        dtypes = set() if self.is_stored else {axis.dtype for axis in self.trials.domain.axes}
        narrow = (float(np.finfo(dtype).eps) for dtype in dtypes.intersection(NARROW))
        spans = self.trials.spans(values)
        offsets = abs(values[0, spans > 0]) / spans[spans > 0]
        self.error += 8 * max(narrow, default=EPS) * (1 + float(offsets.max(initial=0.0)))


_READERS: dict[type, Callable[[Walk, Any, Any], Any]] = {
    Storing: Walk.storing,
    Clamping: Walk.clamping,
    Pipeline: Walk.pipeline,
    FrozenEstimator: Walk.frozen,
    ColumnTransformer: Walk.columns,
    StandardScaler: Walk.scaler,
    MinMaxScaler: Walk.scaler,
    MaxAbsScaler: Walk.scaler,
    RobustScaler: Walk.scaler,
    **dict.fromkeys(ENCODERS, Walk.encoder),
    **dict.fromkeys(SELECTORS, Walk.selector),
    Coding: Walk.coding,
    SimpleImputer: Walk.imputer,
    FunctionTransformer: Walk.function,
}


def transformed(steps: Sequence[Any], X: Any) -> Any:
    for step in steps:
        X = step.transform(expendable(X))
    return X


def dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def numbers(X: Any) -> np.ndarray:
    """Return any table as floats, with a code for each label."""
    X = dense(X)
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        return X.astype(np.float64)
    return Domain.of(X).points(X)


def without_warnings(steps: Sequence[Any], *, strict: bool) -> Sequence[Any]:
    """Return copies of steps that meet an unknown category in silence, or else with an error.

    A filter of warnings would act on every thread.
    """
    steps = copy.deepcopy(steps)
    for step in _leaves(steps):
        if not isinstance(step, OneHotEncoder):
            continue
        if step.handle_unknown == "warn" or step.drop is not None:
            quiet = {"warn": "infrequent_if_exist"}.get(step.handle_unknown, step.handle_unknown)
            # Once it is fitted, `drop` only decides whether it warns.
            step.set_params(drop=None, handle_unknown="error" if strict else quiet)
    return steps


def _leaves(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        match step:
            case Pipeline():
                yield from _leaves([inner for _, inner in step.steps])
            case ColumnTransformer():
                yield from _leaves([inner for _, inner, _ in step.transformers_])
            case FrozenEstimator():
                yield from _leaves([step.estimator])
            case _:
                yield step
