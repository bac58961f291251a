"""Fits a preprocessor as a `Pipeline` fits its steps."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.utils import _safe_indexing, check_random_state, indexable
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from skeverywhere._core.sklearn_private import own_requests
from skeverywhere._table.columns import unwrap_tensor
from skeverywhere._table.frames import expendable

N_COMPARED = 1000  # Rows. Cross-fitting changes nearly all of them.
ROUNDING = 1e-4  # Of a column's range. PCA's two ways to its output differ by less.
_GLOBAL_GENERATOR = RLock()  # Fits in different threads would draw from each other's sequences.


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator for a while. TargetEncoder draws its folds from it."""
    with _GLOBAL_GENERATOR:
        generator = check_random_state(None)
        state = generator.get_state()
        try:
            generator.seed(seed)
            yield
        finally:
            generator.set_state(state)


def fit_clone(
    transformer: Any, X: Any, y: np.ndarray, sample_weight: np.ndarray | None
) -> tuple[Any, Any]:
    """Return a fitted clone, and its `fit_transform`. Every step that takes weights gets them."""

    def fitted(fresh: Any, **weights: np.ndarray) -> tuple[Any, Any]:
        if hasattr(fresh, "fit_transform"):
            return fresh, fresh.fit_transform(expendable(X), y, **weights)
        return fresh.fit(expendable(X), y, **weights), None

    fresh = clone(transformer)
    if sample_weight is None:
        return fitted(fresh)
    if has_fit_parameter(fresh, "sample_weight"):
        return fitted(fresh, sample_weight=sample_weight)
    # Routing is the only way into a ColumnTransformer. Frozen steps are shared, and stay untouched.
    shared = set(map(id, transformer.get_params().values()))
    with config_context(enable_metadata_routing=True):
        steps = [step for step in fresh.get_params().values() if id(step) not in shared]
        n_takers = sum(map(_request_weights, steps))
        try:
            if n_takers and get_routing_for_object(fresh).consumes("fit", ["sample_weight"]):
                return fitted(fresh, sample_weight=sample_weight)
        # Under routing, scikit-learn 1.9's TargetEncoder raises a KeyError for want of groups.
        except (KeyError, NotImplementedError, UnsetMetadataPassedError) as error:
            warnings.warn(
                "The preprocessor is fitted without sample_weight, which scikit-learn cannot route "
                f"through it: {error!r}",
                stacklevel=5,
            )
    return fitted(clone(transformer))


def _request_weights(step: Any) -> bool:
    """Make a step ask for weights, unless the user chose for it. Say whether it takes any."""
    if not (hasattr(step, "set_fit_request") and has_fit_parameter(step, "sample_weight")):
        return False
    for method in ("fit", "score"):
        if getattr(own_requests(step), method).requests.get("sample_weight", False) is None:
            getattr(step, f"set_{method}_request")(sample_weight=True)
    return True


def differs(first: Any, second: Any) -> bool:
    """Say whether the numbers in two outputs of a preprocessor differ by more than rounding."""
    if not (getattr(first, "shape", None) and getattr(second, "shape", None)):
        return False  # Texts or other records.
    n_rows, width = second.shape[0], max(int(np.prod(second.shape[1:])), 1)
    n_compared = min(n_rows, N_COMPARED, max(N_COMPARED**2 // width, 4))
    index = np.linspace(0, n_rows - 1, n_compared, dtype=int)
    a, b = _numbers(first, index), _numbers(second, index)
    return bool((np.abs(a - b) > ROUNDING * (np.ptp(b, axis=0) + 1e-8 * np.abs(b))).any())


def _numbers(X: Any, index: np.ndarray) -> np.ndarray:
    """Return some rows as floats, with zero for whatever is not a finite number."""
    rows = _safe_indexing(*indexable(unwrap_tensor(X)), index)
    values = rows.toarray() if sparse.issparse(rows) else np.asarray(rows)
    if values.dtype.kind not in "biuf":
        values = np.vectorize(lambda v: v if isinstance(v, float) else 0.0, otypes=[float])(values)
    return np.nan_to_num(values.astype(float), posinf=0.0, neginf=0.0)
