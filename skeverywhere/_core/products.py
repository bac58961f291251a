"""Products with rows on the host, in float64, a block at a time and without a copy.

They are NumPy's, in threads of our own, since torch gives a product with a vector only one core.
Each centres the rows on `origin` first, if there is one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from skeverywhere._core.rows import Rows, blocks
from skeverywhere._core.threads import in_threads

MOST_PARTIAL_SUMS = 16


@np.errstate(all="ignore")  # The callers word an overflow.
def times(rows: np.ndarray, weights: np.ndarray, origin: np.ndarray | None = None) -> np.ndarray:
    """Return rows·weights, for weights of shape (n_columns, n_outputs)."""
    result = np.empty((len(rows), weights.shape[1]))

    def fill(block: slice) -> None:
        np.matmul(_read(rows, block, origin), weights, out=result[block])

    in_threads(fill, list(blocks(*rows.shape)))
    return result


def transposed_times(
    rows: np.ndarray, values: np.ndarray, origin: np.ndarray | None = None
) -> np.ndarray:
    """Return rowsᵀ·values, for one value or one row of values for each row."""
    return _sum(lambda block: _dot(_read(rows, block, origin).T, values[block]), rows)


def column_sums(rows: Rows, weight: Tensor) -> np.ndarray:
    """Return the weighted sum of each column, which a fit asks for several times."""
    if rows.sums is None or rows.sums[0] is not weight:
        data, shares = rows.data, weight.numpy()
        sums = data.T @ shares if sparse.issparse(data) else transposed_times(data, shares)
        rows.sums = weight, sums
    return rows.sums[1].copy()


def squares(rows: np.ndarray, weight: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return each column's weighted sum of squares."""

    def of(block: slice) -> np.ndarray:
        part = _read(rows, block, origin)
        return _dot(np.square(part, out=part).T, weight[block])

    return _sum(of, rows)


def gram(rows: np.ndarray, weight: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return rowsᵀ·diag(weight)·rows."""
    is_even = len(weight) > 0 and weight.strides == (0,)

    def of(block: slice) -> np.ndarray:
        part = _read(rows, block, origin)
        if not is_even:
            part *= np.sqrt(weight[block, None])
        product = np.dot(part.T, part)  # NumPy sees that it is symmetric, and does half of it.
        return weight[0] * product if is_even else product

    return _sum(of, rows)


def _read(rows: Any, block: slice, origin: np.ndarray | None) -> np.ndarray:
    part = rows[block].toarray() if sparse.issparse(rows) else rows[block]
    return part.astype(np.float64, copy=False) if origin is None else part - origin


def _dot(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    # `@` keeps the interpreter's lock for so small a result, and `dot` copies what has gaps.
    values = np.ascontiguousarray(values)
    return np.dot(columns, values) if columns.flags.forc else columns @ values


@np.errstate(all="ignore")
def _sum(function: Callable[[slice], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Add up a function of the blocks, in an order that the number of threads does not change."""
    if len(spans := list(blocks(*rows.shape))) < 2:
        return function(slice(None))
    step = -(-len(spans) // MOST_PARTIAL_SUMS)
    runs = [spans[start : start + step] for start in range(0, len(spans), step)]
    first, *rest = in_threads(lambda run: sum(map(function, run[1:]), function(run[0])), runs)
    return sum(rest, first)
