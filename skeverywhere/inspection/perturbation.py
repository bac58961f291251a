"""What loosening the tolerance would save, read from the multipliers without a refit."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from skeverywhere._estimators.unwrap import unwrap


def sensitivity(estimator: Any, by: ArrayLike, *, rows: ArrayLike | None = None) -> float:
    """Predict how the objective would change if the tolerance were loosened.

    The prediction is −Σ w·λ·Δc, where Δc is the rise of each row's loss threshold. For an "optimal"
    fit it is accurate for small changes, and a bound for all: a refit saves no more than this from
    loosening, and pays no less for tightening. For other fits it is only an estimate.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator, alone or in a pipeline or a search.
    by : float or array-like of shape (n_samples,)
        What to add to the tolerance, in its own units. A negative amount tightens it.
    rows : array-like of bool or int, default=None
        The training rows to loosen, as a mask or as positions. None means all.

    Returns
    -------
    float
        The predicted change of `certificate_.primal`. Negative is a saving.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import sensitivity
    >>> model = PointwiseConstrainedRegressor(2.5, np.inf).fit(np.ones((4, 1)), [0, 0, 0, 4])
    >>> round(sensitivity(model, 0.01), 3), sensitivity(model, 0.01, rows=[0, 1, 2])
    (-0.01, 0.0)
    """
    result = unwrap(estimator).result
    if result.is_shifted:
        raise ValueError("A shifted model has no multipliers. Pass estimator_, the fit before it.")
    if not result.task.link.is_identity or len(result.bounded_loss.sides()) > 1:
        raise ValueError(
            "sensitivity needs a loss that depends on the size of the error alone. With 'poisson', "
            "'gamma' or Quantile, compare the fits of tolerance_path."
        )
    if np.ndim(result.tolerance) > 1:
        raise ValueError(
            "sensitivity needs one tolerance for each row. With one for each target, compare the "
            "fits of tolerance_path."
        )
    dual, weight = result.dual_coef, result.sample_weight
    mass = dual / len(dual) if weight is None else dual * weight / weight.sum()

    tolerance = np.broadcast_to(result.tolerance, dual.shape)
    loosened = tolerance + _change(by, rows, len(dual))
    if (loosened < 0).any():
        raise ValueError(f"by would take a tolerance below zero, to {loosened.min():.4g}.")
    held = mass > 0  # The others add nothing, and their tolerance may be infinite.
    threshold = result.bounded_loss.threshold
    before, after = (threshold(torch.from_numpy(t[held])).numpy() for t in (tolerance, loosened))
    return float(mass[held] @ (before - after))


def _change(by: ArrayLike, rows: ArrayLike | None, n_rows: int) -> np.ndarray:
    """Return the change of each row's tolerance."""
    amount = np.asarray(by, dtype=np.float64)
    if amount.shape not in [(), (n_rows,)] or not np.isfinite(amount).all():
        raise ValueError(f"by must be a finite number, or one for each of the {n_rows} rows.")
    chosen = np.full(n_rows, rows is None)
    if rows is not None and np.size(rows):
        try:
            chosen[np.asarray(rows)] = True
        except IndexError as error:
            raise ValueError(
                f"rows must be a mask of the {n_rows} training rows, or positions among them."
            ) from error
    return amount * chosen
