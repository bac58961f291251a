"""Reading through a fitted preprocessor, so that a proof about a model speaks of raw columns."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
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
)
from sklearn.utils import _safe_indexing

from skeverywhere._core.checks import is_missing
from skeverywhere._core.claim import Readout
from skeverywhere._core.digits import EPS
from skeverywhere._core.domain import Domain
from skeverywhere._fitting.preprocessing import expendable

LARGEST_ERROR = 1e-3
N_CHECKS = 16  # Points inside the domain, at which the readout must match the steps.


def read(
    transformers: Sequence[Any],
    domain: Domain,
    to_rows: Callable[[np.ndarray], Any],
    inputs: Domain | None = None,
) -> Readout | str:
    """Return a model's inputs as a function of the domain's coordinates, or why that is not known.

    The types of the steps show that the function has the form of a `Readout`, and probes give its
    numbers. A slope is right to within `error` of itself. An input, exact or as the steps compute
    it, is right to within `error` of its range over the domain, plus the rounding of the sum.

    Parameters
    ----------
    transformers : sequence of estimators
        The fitted steps between raw rows and the model, in order.
    domain : Domain
        The raw columns.
    to_rows : callable
        Makes raw rows from coordinates.
    inputs : Domain, default=None
        The model's own domain, if it reads coordinates.

    Examples
    --------
    >>> X = np.array([[1.0], [5.0]])
    >>> read([StandardScaler().fit(X)], Domain.of(X), np.array).slopes
    array([[0.5]])
    """
    probes = _Probes.of(domain)
    walk = _Walk(probes)
    try:
        with warnings.catch_warnings():
            # Steps warn about rows, such as those with a new category. These are not the user's.
            warnings.simplefilter("ignore", UserWarning)
            values = walk.inputs(transformers, to_rows(probes.points), inputs)
    except _UnreadableError as error:
        return str(error)
    except (TypeError, ValueError) as error:
        return (
            f"the model cannot read every row of the domain ({error}); a domain of values that it "
            "accepts would allow a proof"
        )
    readout = probes.readout(values, walk.error)
    if not transformers:  # Probes cannot see the slope along a column of one value.
        readout.slopes[probes.intervals, probes.intervals] = 1.0
    if readout.error > LARGEST_ERROR or not probes.confirm(readout, values):
        return (
            "preprocessing loses too many digits on this domain; float64 columns with smaller "
            "offsets would allow a proof"
        )
    return readout


class _UnreadableError(Exception):
    """A step that blocks a proof."""

    def __init__(self, name: str, fault: str, remedy: str) -> None:
        super().__init__(f"{name} {fault}; {remedy} would allow a proof")


@dataclass(frozen=True)
class _Probes:
    """The lowest corner, each step away from it along one axis, and then points inside."""

    domain: Domain
    points: np.ndarray
    starts: np.ndarray  # The first row of each axis's steps, and then that of the points inside.

    @classmethod
    def of(cls, domain: Domain) -> "_Probes":
        parts = [corner := domain.low[None]]
        for j, axis in enumerate(domain.axes):
            steps = [*(axis.levels or [axis.high]), *[np.nan] * axis.missing]
            parts.append(np.tile(corner, (len(steps), 1)))
            parts[-1][:, j] = steps
        inside = domain.at(np.random.default_rng(0).random((N_CHECKS, len(domain.axes))))
        return cls(domain, np.vstack([*parts, inside]), np.cumsum(list(map(len, parts))))

    @property
    def intervals(self) -> list[int]:
        return [j for j, axis in enumerate(self.domain.axes) if axis.levels is None]

    def spans(self, values: np.ndarray) -> np.ndarray:
        """Return how far each column of a table of the probes moves over an interval."""
        moves = abs(values[self.starts[self.intervals]] - values[0])
        return np.fmax.reduce(moves, axis=0, initial=0.0)

    def readout(self, values: np.ndarray, error: float) -> Readout:
        slopes = np.zeros((len(self.domain.axes), values.shape[1]))
        tables, missing = {}, {}
        for j, axis in enumerate(self.domain.axes):
            steps = values[self.starts[j] : self.starts[j + 1]] - values[0]
            if axis.missing:
                missing[j] = steps[-1]
            if axis.levels is not None:
                tables[j] = steps[: len(axis.levels)]
            elif axis.high > axis.low:
                slopes[j] = steps[0] / (axis.high - axis.low)
        return Readout(values[0], slopes, tables, missing, error)

    def confirm(self, readout: Readout, values: np.ndarray) -> bool:
        """Check the points inside, which show a step that works in single precision."""
        inside = self.points[-N_CHECKS:]
        expected = readout.base + (inside - self.points[0]) @ readout.slopes
        for j, table in readout.tables.items():
            expected += table[np.searchsorted(self.domain.axes[j].levels or (), inside[:, j])]
        slack = readout.error * self.spans(values) + 4 * EPS * (abs(expected) + abs(readout.base))
        return bool((abs(values[-N_CHECKS:] - expected) <= slack).all())


@dataclass
class _Walk:
    """Takes the probes through nested steps, checks each step, and adds up their rounding."""

    probes: _Probes
    error: float = 0.0

    def inputs(self, steps: Sequence[Any], X: Any, inputs: Domain | None) -> np.ndarray:
        X = _dense(self.chain(steps, X))
        self.error += 8 * EPS * len(steps)
        if inputs is None:
            return np.asarray(X, dtype=np.float64)
        labelled = [axis.labels is not None for axis in inputs.axes]
        self.check_discrete("the model", _numbers(X)[:, labelled])
        return inputs.points(X)

    def chain(self, steps: Sequence[Any], X: Any) -> Any:
        for step in steps:
            if step is None or step == "passthrough":
                continue
            # A subclass may do anything, so the type must match exactly.
            if type(step) not in _READERS:
                raise _UnreadableError(
                    type(step).__name__,
                    "is a step that a proof cannot read",
                    "scikit-learn's scalers, encoders and SimpleImputer in its place",
                )
            X = _READERS[type(step)](self, step, X)
        return X

    def pipeline(self, step: Pipeline, X: Any) -> Any:
        self.chain([inner for _, inner in step.steps], X)
        return _transform(step, X)

    def frozen(self, step: FrozenEstimator, X: Any) -> Any:
        return self.chain([step.estimator], X)

    def columns(self, step: ColumnTransformer, X: Any) -> Any:
        for _, inner, columns in step.transformers_:
            if inner != "drop" and (isinstance(columns, slice) or np.size(columns)):
                part = _safe_indexing(X, columns, axis=1)
                if 0 not in part.shape:
                    self.chain([inner], part)
        result = _transform(step, X)
        if step.transformer_weights:
            self.add_rounding(_numbers(result))
        return result

    def scaler(self, step: Any, X: Any) -> Any:
        name = type(step).__name__
        if getattr(step, "clip", False):
            raise _UnreadableError(name, "clips its output", "clip=False")
        result = _transform(step, X)
        before, after = np.asarray(_dense(X), dtype=np.float64), _numbers(result)
        if ((self.probes.spans(before) > 0) & (self.probes.spans(after) == 0)).any():
            raise _UnreadableError(name, "rounds an interval to a point", "a smaller offset")
        self.add_rounding(before)
        self.add_rounding(after)
        return result

    def encoder(self, step: Any, X: Any) -> Any:
        self.check_discrete(type(step).__name__, _numbers(X))
        return _transform(step, X)

    def imputer(self, step: SimpleImputer, X: Any) -> Any:
        if not is_missing(step.missing_values):
            fault = f"replaces the value {step.missing_values!r}"
            raise _UnreadableError("SimpleImputer", fault, "NaN for missing values")
        return _transform(step, X)

    def function(self, step: FunctionTransformer, X: Any) -> Any:
        if step.func is not None:
            remedy = "stating the domain in the transformed columns"
            raise _UnreadableError("FunctionTransformer", "applies an unknown function", remedy)
        return _transform(step, X)

    def check_discrete(self, name: str, values: np.ndarray) -> None:
        for j in self.probes.intervals:
            if not np.array_equal(values[self.probes.starts[j]], values[0], equal_nan=True):
                fault = f"takes column {self.probes.domain.axes[j].key!r} for categories"
                raise _UnreadableError(name, fault, "a set of values for it in the domain")

    def add_rounding(self, values: np.ndarray) -> None:
        """Count a few roundings of each value, as a share of its span, which later steps keep."""
        spans = self.probes.spans(values)
        offsets = abs(values[0, spans > 0]) / spans[spans > 0]
        self.error += 8 * EPS * (1 + float(offsets.max(initial=0.0)))


_READERS: dict[type, Callable[[_Walk, Any, Any], Any]] = {
    Pipeline: _Walk.pipeline,
    FrozenEstimator: _Walk.frozen,
    ColumnTransformer: _Walk.columns,
    StandardScaler: _Walk.scaler,
    MinMaxScaler: _Walk.scaler,
    MaxAbsScaler: _Walk.scaler,
    RobustScaler: _Walk.scaler,
    OneHotEncoder: _Walk.encoder,
    OrdinalEncoder: _Walk.encoder,
    SimpleImputer: _Walk.imputer,
    FunctionTransformer: _Walk.function,
}


def _transform(step: Any, X: Any) -> Any:
    return step.transform(expendable(X))


def _dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def _numbers(X: Any) -> np.ndarray:
    """Return any table as floats, with a code for each label."""
    X = _dense(X)
    return Domain.of(X).points(X)
