"""Checks of the rows and weights that a user gives."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from skeverywhere._core.rows import is_numeric_array
from skeverywhere._core.sklearn_private import check_sample_weight
from skeverywhere._models.base import Model
from skeverywhere._table.columns import as_array, is_frame, is_series, unwrap_tensor


def raw_rows(X: Any, model: Model, preprocessed: bool) -> Any:
    """Return `X` in a form that can be indexed. Frames, strings and NaN stay as they are."""
    X = unwrap_tensor(X)
    if sparse.issparse(X):
        return X.tocsr()
    if not model._is_tabular or is_numeric_array(X, 2):
        return X
    if is_frame(X) or is_series(X):
        return X
    if isinstance(X, list | tuple):
        if preprocessed:
            return X  # It may hold texts or dicts.
        X = as_array(X)
    return check_array(
        X,
        dtype=None,
        ensure_all_finite=False,
        ensure_2d=not preprocessed,
        allow_nd=True,
        input_name="X",
    )


def check_weights(sample_weight: Any, y: np.ndarray) -> np.ndarray | None:
    """Return row weights as float64, or None if there are none."""
    if sample_weight is None:
        return None
    weights = check_sample_weight(
        unwrap_tensor(sample_weight), y, dtype=np.float64, ensure_non_negative=True
    )
    if not weights.any():
        raise ValueError("sample_weight is zero on every row; at least one must be non-zero.")
    if weights.max() > np.finfo(np.float64).max / len(weights):
        raise ValueError("sample_weight is too large to add up. Divide it by its largest value.")
    return weights
