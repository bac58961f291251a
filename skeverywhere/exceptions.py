"""Errors that skeverywhere raises."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["InfeasibleToleranceError"]


class InfeasibleToleranceError(ValueError):
    """No model of the chosen kind meets every hard constraint.

    Parameters
    ----------
    message : str
        The cause and the remedy.
    rows : array-like of int, default=()
        See the attribute.
    smallest_tolerance : float, default=nan
        See the attribute.
    constraints : dict of {str: array-like of int}, default=None
        See the attribute.
    points : dict of {str: DataFrame or ndarray}, default=None
        See the attribute.

    Attributes
    ----------
    rows : ndarray of int
        Positions of the training rows whose error bounds conflict.
    smallest_tolerance : float
        No smaller `tolerance` can be met. Where tolerances differ by row, this is a factor on
        all of them. It is infinite when the extra constraints conflict among themselves.
    constraints : dict of {str: ndarray of int}
        The extra constraints that take part in the conflict, each with its conflicting rows.
    points : dict of {str: DataFrame or ndarray}
        For each of those that is a requirement on the domain, the raw points at which it conflicts.
        Its entry in `constraints` numbers them.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import InfeasibleToleranceError, PointwiseConstrainedRegressor
    >>> try:
    ...     PointwiseConstrainedRegressor(0.1, np.inf).fit([[0], [1], [2]], [0, 1, 0])
    ... except InfeasibleToleranceError as error:
    ...     print(round(error.smallest_tolerance, 6), error.rows)
    0.5 [0 1 2]
    """

    def __init__(
        self,
        message: str,
        rows: ArrayLike = (),
        smallest_tolerance: float = np.nan,
        constraints: Mapping[str, ArrayLike] | None = None,
        points: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.rows = np.asarray(rows, dtype=np.intp)
        self.smallest_tolerance = float(smallest_tolerance)
        self.constraints = {
            name: np.asarray(index, dtype=np.intp) for name, index in (constraints or {}).items()
        }
        self.points = dict(points or {})

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.rows, self.smallest_tolerance, self.constraints, self.points
        return type(self), (str(self), *fields)
