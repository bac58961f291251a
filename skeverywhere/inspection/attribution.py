"""Each raw column's share of each prediction."""

from collections.abc import Iterator
from functools import singledispatch
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from skeverywhere._core.extras import require
from skeverywhere._core.problem import Function
from skeverywhere._core.rows import Rows, blocks
from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._estimators.unwrap import locate, unwrap
from skeverywhere._fitting.result import Result
from skeverywhere._forms.base import unclipped
from skeverywhere._forms.claim import CONSTANT
from skeverywhere._forms.terms import Sum, shares_of, terms_of
from skeverywhere._models.boosting import BoostedFunction
from skeverywhere._models.linear import LinearFunction
from skeverywhere._readers.registry import form_of
from skeverywhere._readers.steps import dense
from skeverywhere._table.columns import column_names, is_frame

if TYPE_CHECKING:
    import pandas

UNCOVERED = (
    "contributions covers model='linear', Polynomial, Spline and Boosting; this model is {}. Fit "
    "one of those, or approximate this estimator's predict with one."
)


def contributions(estimator: Any, X: Any) -> "pandas.DataFrame":
    """Split each row's f exactly among the raw columns, measured from the training rows' mean.

    f is the prediction before any link: `decision_function` for a classifier, and the log of the
    prediction under `loss="poisson"` or `"gamma"`. An interaction is shared equally among its
    columns. Boosted trees get LightGBM's own SHAP values.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator with a linear, spline, polynomial or boosted model, alone or
        in a pipeline or a search. Steps before the model may be scikit-learn's scalers, encoders
        and SimpleImputer.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Raw rows.

    Returns
    -------
    DataFrame
        Indexed as `X` is. It has a column for each raw column, then "baseline", which is the mean
        of f over the training rows before any clipping, and then "clipping" if the model is clipped
        to a range. Each row adds up to f. Those two names gain an underscore if a raw column has
        them. With several targets or more than two classes, the columns have an outer level for
        those, so that ``frame[label]`` is such a table.

    Notes
    -----
    A linear or polynomial model that version 0.2.0 stored does not know its rows' mean. Its rows
    still add up, but are measured from where each term is zero. Fit it again to change that.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import contributions
    >>> X = [[0, 0], [2, 0], [0, 2], [2, 2]]
    >>> model = PointwiseConstrainedRegressor(None, alpha=0).fit(X, [0, 6, 2, 8])
    >>> contributions(model, [[2, 0]]).round(6)
         0    1  baseline
    0  3.0 -1.0       4.0
    """
    pd = require("pandas", "contributions")
    _, result, own = unwrap(estimator, X)
    rows, width = result.rows(own), np.shape(X)[1:]
    if locate(estimator)[0] or result.encoder.preprocessor is not None:
        columns = RawColumns.of(estimator)
        sources, keys = columns.sources, columns.layout.keys
    else:
        sources = np.arange(*width)
        keys = column_names(X) if is_frame(X) else sources.tolist()
    # An input that no column moves has its share in the baseline.
    places = np.arange(len(sources) + 1), np.append(sources, CONSTANT) % (len(keys) + 1)
    by_column = sparse.csr_array((np.ones(len(sources) + 1), places))
    tables = list(_split(result.function, result, rows, by_column))
    names = [*keys, _free("baseline", keys)]
    if np.isfinite(ends := form_of(result.function).output_range).any():
        sums = (table.sum(axis=1, keepdims=True) for table in tables)
        tables = [np.hstack([t, f.clip(*ends) - f]) for t, f in zip(tables, sums, strict=True)]
        names.append(_free("clipping", keys))
    index = X.index if isinstance(X, pd.DataFrame) else None
    frames = [pd.DataFrame(table, index, names, copy=False) for table in tables]
    return frames[0] if len(frames) == 1 else pd.concat(frames, axis=1, keys=output_names(result))


def output_names(result: Result) -> list[Any]:
    task = result.task
    return task.labels or list(task.names) or list(range(task.n_outputs))


def means_of(result: Result, form: Sum) -> np.ndarray:
    """Return the mean of each term. If it was not stored, zero is right for a spline's curves."""
    return (result.summary or {}).get("means", np.zeros(form.coef.shape[1]))


def _free(name: str, keys: list[Any]) -> str:
    return _free(f"{name}_", keys) if name in keys else name


@singledispatch
def _split(
    function: Function, result: Result, rows: Rows, by_column: sparse.csr_array
) -> Iterator[np.ndarray]:
    """Yield for each output the inputs' shares and then the baseline, times `by_column`."""
    raise ValueError(UNCOVERED.format(type(result.encoder.model).__name__))


@_split.register
def _(
    function: LinearFunction, result: Result, rows: Rows, by_column: sparse.csr_array
) -> Iterator[np.ndarray]:
    if not isinstance(form := unclipped(form_of(function)), Sum):
        raise ValueError(UNCOVERED.format(type(result.encoder.model).__name__))
    means = means_of(result, form)
    for weights, intercept in zip(form.coef, form.intercept, strict=True):
        shares = shares_of(form, weights, means)
        shares = shares @ by_column[: shares.shape[1]]
        table = np.empty((len(rows), by_column.shape[1]))
        for block in blocks(len(rows), len(means)):
            table[block] = (terms_of(form, dense(rows.data[block])) - means) @ shares
        table[:, -1] += intercept + weights @ means
        yield table


@_split.register
def _(
    function: BoostedFunction, result: Result, rows: Rows, by_column: sparse.csr_array
) -> Iterator[np.ndarray]:
    values = function.booster.predict(function.inputs(rows.data), pred_contrib=True)
    for part in np.hsplit(function.unit * np.asarray(values), result.task.n_outputs):
        yield part @ by_column
