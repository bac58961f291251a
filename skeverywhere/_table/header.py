"""Checks a table's columns against those of a fit, as scikit-learn does."""

from typing import Any, Self

import sklearn
from sklearn.utils.validation import validate_data

from skeverywhere._table.columns import column_names, container_of

# Earlier ones find names only through `__dataframe__`, which polars 2 has dropped.
READS_ANY_FRAME = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 9)


class _Header:
    """What scikit-learn asks of a frame to learn its columns."""

    def __init__(self, frame: Any) -> None:
        self.shape, self._names = frame.shape, column_names(frame)

    def __dataframe__(self) -> Self:
        return self

    def column_names(self) -> list[Any]:
        return self._names


def check_columns(estimator: Any, X: Any, *, reset: bool) -> None:
    """Set `n_features_in_` and `feature_names_in_`, or else check that `X` has those columns."""
    if not READS_ANY_FRAME and container_of(X) not in ("numpy", "pandas"):
        X = _Header(X)
    validate_data(estimator, X, reset=reset, skip_check_array=True)
