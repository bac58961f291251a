"""The paper's bound on how far the training objective is from the population's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length
from sklearn.utils.extmath import row_norms

from skeverywhere._core.checks import check_number
from skeverywhere._core.link import IDENTITY
from skeverywhere._core.tasks import Task
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere._fitting.result import Result
from skeverywhere.inspection.guarantees import check_probability
from skeverywhere.tolerances import is_auto, is_smallest

__all__ = ["GeneralizationBound", "generalization_bound"]


@dataclass(frozen=True)
class GeneralizationBound:
    """The result of :func:`generalization_bound`, in the units of the loss.

    Attributes
    ----------
    upper_bound : float
        2·`zeta_objective` + gamma·`zeta_constraint`. The best objective over the population is
        within this of the best over the training rows. It says little unless it is smaller than
        the fit's own objective, `certificate_.primal`.
    zeta_objective, zeta_constraint : float
        The paper's ζ₀ and ζ: how far a mean over the training rows can be from its expectation,
        for the loss and for its excess over the tolerance.
    confidence : float
        The probability, over the draw of the training rows, that the bound holds.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedClassifier
    >>> from skeverywhere.inspection import generalization_bound
    >>> X, y = [[-1], [1]] * 50, [0, 1] * 50
    >>> model = PointwiseConstrainedClassifier(0.7, alpha=1.0).fit(X, y)
    >>> round(generalization_bound(model, X, y, model_norm=1, row_norm=1).zeta_objective, 2)
    0.54
    """

    upper_bound: float
    zeta_objective: float
    zeta_constraint: float
    confidence: float


def generalization_bound(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    confidence: float = 0.95,
    *,
    model_norm: float,
    row_norm: float,
    target_norm: float | None = None,
) -> GeneralizationBound:
    """Return the paper's bound 2ζ₀ + γζ for a linear model of bounded norm.

    This is Theorem 2 with the rate of eq. 54. It bounds the distance between the best objective on
    the training rows and the best on the population, among linear models within `model_norm`. The
    rows must be independent and equally weighted, and the three limits chosen without them. It is
    seldom small enough to use: see :ref:`guarantees`, and prefer
    :func:`~skeverywhere.violation_bound`.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator, alone or in a pipeline or a search, with `model="linear"`,
        a built-in loss, a finite `gamma`, and no other objective or constraint.
    X : array-like of shape (n_samples, n_features)
        The training rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    confidence : float, default=0.95
        Strictly between 0 and 1. The theorem fails with probability 4δ, so δ is a quarter of
        `1 - confidence`.
    model_norm : float
        A limit on the Euclidean norm of `coef_` and `intercept_` taken together.
    row_norm : float
        A limit on the Euclidean norm of every possible row, after any preprocessing.
    target_norm : float, default=None
        A limit on every possible ``|y|``. Regressors need it, and classifiers take none.

    Returns
    -------
    GeneralizationBound
        The bound and its parts.

    Raises
    ------
    ValueError
        If the fitted model or the training rows exceed a limit.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedClassifier
    >>> from skeverywhere.inspection import generalization_bound
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(-1, 1, size=(10_000, 1))
    >>> y = X[:, 0] + rng.logistic(size=10_000) > 0
    >>> model = PointwiseConstrainedClassifier(1.0, gamma=1).fit(X, y)
    >>> round(generalization_bound(model, X, y, model_norm=1.5, row_norm=1).upper_bound, 2)
    0.23
    """
    delta = (1 - check_probability("confidence", confidence)) / 4
    estimator, result, X = unwrap(estimator, X)
    _check_supported(estimator, result)
    task, rows = result.task, result.rows(X).data
    y = task.check(y)
    check_consistent_length(rows, y)
    if len(y) != len(result.dual_coef):
        raise ValueError(f"Pass the {len(result.dual_coef)} training rows; got {len(y)} rows.")

    parameters = np.append(estimator.coef_, estimator.intercept_)
    model_norm = _check_limit("model_norm", model_norm, math.hypot(*parameters))
    row_norm = _check_limit("row_norm", row_norm, row_norms(rows.astype(np.float64)).max())
    largest_output = model_norm * math.hypot(row_norm, float(estimator.fit_intercept))
    if not task.is_classification:
        target_norm = _check_limit(
            "target_norm", target_norm, row_norms(y.reshape(len(y), -1)).max()
        )
        largest_loss, slope = _residual_range(task, largest_output + target_norm)
    elif target_norm is None:
        largest_loss, slope = _log_loss_range(task, largest_output)
    else:
        raise ValueError("target_norm is for regressors. Leave it None.")

    # The contraction inequality, which for K outputs costs a factor of √(2K).
    contraction = slope * (math.sqrt(2 * task.n_outputs) if task.n_outputs > 1 else 1.0)
    rademacher = contraction * largest_output / math.sqrt(len(y))
    zeta = 2 * rademacher + largest_loss * math.sqrt(math.log(2 / delta) / (2 * len(y)))
    # A threshold that is read off the rows is one more parameter, between 0 and the largest loss.
    learned = is_auto(estimator.tolerance) or is_smallest(estimator.tolerance)
    zeta_constraint = zeta + learned * largest_loss / math.sqrt(len(y))
    upper_bound = 2 * zeta + result.gamma * zeta_constraint
    return GeneralizationBound(upper_bound, zeta, zeta_constraint, float(confidence))


def _check_supported(estimator: Any, result: Result) -> None:
    needs = {
        "model='linear'": hasattr(estimator, "coef_"),
        "a built-in loss": result.task.loss.convex,
        "a loss without a log link": result.task.link is IDENTITY,
        "a finite gamma": math.isfinite(result.gamma),
        "no other objective or constraint": not (estimator.objective or result.constraints),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise ValueError(
            f"generalization_bound needs {' and '.join(unmet)}. violation_bound works for every "
            "model, on held-out rows."
        )


def _check_limit(name: str, limit: float | None, observed: float) -> float:
    limit = check_number(name, limit)
    if observed > limit * (1 + 1e-12):
        raise ValueError(
            f"{name}={limit:g} is no limit: this fit reaches {observed:.6g}. Raise it."
        )
    return limit


def _residual_range(task: Task, largest_error: float) -> tuple[float, float]:
    """Return limits on the loss and on its slope. By convexity, a chord further out is steeper."""
    step = 1e-7 * (largest_error or 1.0)
    errors = torch.from_numpy(np.array([largest_error, largest_error + step]))
    loss, beyond = task.loss.threshold(errors).tolist()
    return loss, (beyond - loss) / step


def _log_loss_range(task: Task, largest_output: float) -> tuple[float, float]:
    """Return limits on the log loss and on the norm of its gradient, for logits of bounded norm."""
    slope = 1.0 if task.n_outputs == 1 else math.sqrt(2)
    n_rivals = len(task.labels) - 1
    return float(np.logaddexp(0.0, math.log(n_rivals) + slope * largest_output)), slope
