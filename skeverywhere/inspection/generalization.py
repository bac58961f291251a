"""The paper's bounds on how far the training objective is from the population's."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_consistent_length
from sklearn.utils.extmath import row_norms

from skeverywhere._core.checks import check_number
from skeverywhere._core.tasks import Task
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere._fitting.result import Result
from skeverywhere.inspection.guarantees import check_probability
from skeverywhere.tolerances import is_quantile, is_smallest

__all__ = ["GeneralizationBound", "generalization_bound"]


@dataclass(frozen=True)
class GeneralizationBound:
    """The result of :func:`generalization_bound`. All but probabilities are in the loss's units.

    Attributes
    ----------
    upper_bound : float
        2ζ₀ + γζ, with γ the fit's `gamma` (Theorem 2), or `multiplier_norm` where that is infinite
        (Theorem 1). The best objective over the population is within this of the best over the
        training rows. It says little unless it is smaller than `certificate_.primal`.
    zeta_objective, zeta_constraint : float
        The paper's ζ₀ and ζ: how far a mean over the training rows can be from its expectation,
        for the loss and for its excess over the tolerance.
    confidence : float
        The probability, over the draw of the training rows, that all the bounds hold.
    risk_bound : float or None
        3ζ₀ + γζ (Theorem 3), plus `certificate_.gap`. The fitted model's objective over the
        population is within this of the best there. None for a finite `gamma`.
    violation_bound : float or None
        Theorem 3's limit on the probability that a new row exceeds its tolerance, at most 1. None
        for a finite `gamma`, several targets, or more than two classes.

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
    _: KW_ONLY
    risk_bound: float | None = None
    violation_bound: float | None = None


def generalization_bound(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    confidence: float = 0.95,
    *,
    model_norm: float,
    row_norm: float,
    target_norm: float | None = None,
    multiplier_norm: float | None = None,
) -> GeneralizationBound:
    """Return the bounds of the paper's Theorems 1 to 3, for a linear model of bounded norm.

    They compare the training rows with the population, among linear models within `model_norm`.
    A finite `gamma` gets Theorem 2, and ``gamma=np.inf`` gets Theorems 1 and 3. The rows must be
    independent. The limits, any preprocessing, and a tolerance that you give must be chosen without
    them. The bounds are seldom small enough to use: see :ref:`paper_bounds`, and prefer
    :func:`~skeverywhere.violation_bound`.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator with `model="linear"`, a built-in loss without a log link,
        equal weights, and no other objective or constraint. With a finite `gamma` it may be in a
        pipeline or a search. With ``gamma=np.inf`` it must stand alone, have no `preprocessor`, be
        "optimal", and have a tolerance other than "auto" and "smallest".
    X : array-like of shape (n_samples, n_features)
        The training rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    confidence : float, default=0.95
        Strictly between 0 and 1. `1 - confidence` is 4δ for Theorem 2, and 5δ for Theorems 1
        and 3 together.
    model_norm : float
        A limit on the Euclidean norm of `coef_` and `intercept_` taken together.
    row_norm : float
        A limit on the Euclidean norm of every possible row, after any preprocessing.
    target_norm : float, default=None
        A limit on every possible ``|y|``. Regressors need it, and classifiers take none.
    multiplier_norm : float, default=None
        For ``gamma=np.inf`` only: a limit on every multiplier of the problem over the population,
        which is the paper's Assumption 3. No sample can confirm it. Where the tolerance binds only
        at the edge of a continuous distribution, there is no such limit.

    Returns
    -------
    GeneralizationBound
        The bound and its parts.

    Raises
    ------
    ValueError
        If the theorems do not cover the fit, or if the fit or its rows exceed a limit. They do not
        cover a learned tolerance of several thresholds, such as a classifier's "auto".

    Notes
    -----
    By the paper's eq. 54, means over N rows of functions between 0 and B are within
    2R + B·√(log(2/δ)/2N) of their expectations, where R is their Rademacher complexity.

    - For ζ₀, R ≤ LM/√N if the loss has slope L and no output exceeds M, times √(2K) for K > 1
      outputs.
    - ζ is ζ₀, plus B/√N where the fit learns the tolerance.
    - For the indicator of a violation, with p parameters, the lemmas of Sauer and Massart give
      R ≤ √(p·log(2eN/p)/2N).

    So every model's objectives on the rows and on the population differ by at most ζ₀ + γζ. Under
    Assumption 3 the hard problem has the value of the problem at that γ, which gives Theorems 1
    and 3. The argument needs a convex loss, where the paper assumes a strongly convex one.

    A scaler or a search that saw these rows puts a fit outside the theorems, and with a finite
    `gamma` that is not checked.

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

    Here a tenth of the targets are 1, and a hard tolerance lifts the prediction from 0.1 to 0.2.
    The multiplier of those rows is 1.25.

    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> X, y = np.ones((10_000, 1)), rng.binomial(1, 0.1, size=10_000)
    >>> model = PointwiseConstrainedRegressor(0.8, np.inf, alpha=0, fit_intercept=False).fit(X, y)
    >>> limits = dict(model_norm=0.3, row_norm=1, target_norm=1, multiplier_norm=2)
    >>> result = generalization_bound(model, X, y, **limits)
    >>> round(result.risk_bound, 2), round(result.violation_bound, 2)
    (0.22, 0.06)
    """
    confidence = check_probability("confidence", confidence)
    given, (estimator, result, X) = estimator, unwrap(estimator, X)
    hard = math.isinf(result.gamma)
    _check_supported(estimator, result, is_alone=given is estimator)
    delta = (1 - confidence) / (5 if hard else 4)
    task, rows = result.task, result.rows(X).data
    y = task.check(y)
    check_consistent_length(rows, y)
    if len(y) != len(result.dual_coef):
        raise ValueError(f"Pass the {len(result.dual_coef)} training rows; got {len(y)} rows.")
    gamma = _multiplier_limit(result, multiplier_norm, rows, task.encode(y))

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
    zeta = _uniform_rate(rademacher, largest_loss, len(y), delta)
    # A threshold that is read off the rows is one more parameter, between 0 and the largest loss.
    zeta_constraint = zeta + _is_learned(estimator.tolerance) * largest_loss / math.sqrt(len(y))
    upper_bound = 2 * zeta + gamma * zeta_constraint
    risk_bound = violation_bound = None
    if hard:
        risk_bound = upper_bound + zeta + max(result.certificate.gap, 0.0)
        if task.n_outputs == 1:
            violation_bound = _indicator_rate(
                len(y), rows.shape[1] + estimator.fit_intercept, delta
            )
    return GeneralizationBound(
        upper_bound,
        zeta,
        zeta_constraint,
        confidence,
        risk_bound=risk_bound,
        violation_bound=violation_bound,
    )


def _uniform_rate(rademacher: float, largest: float, n_rows: int, delta: float) -> float:
    """Return the rate of eq. 54, for functions between 0 and `largest`."""
    return 2 * rademacher + largest * math.sqrt(math.log(2 / delta) / (2 * n_rows))


def _indicator_rate(n_rows: int, n_parameters: int, delta: float) -> float:
    """Return the rate for "this row violates", by the lemmas of Sauer and Massart.

    With one output, a row is met where the parameters lie in at most two half-spaces.
    """
    if n_parameters >= n_rows:
        return 1.0
    log_patterns = n_parameters * math.log(2 * math.e * n_rows / n_parameters)
    return min(_uniform_rate(math.sqrt(log_patterns / (2 * n_rows)), 1.0, n_rows, delta), 1.0)


def _is_learned(tolerance: object) -> bool:
    return is_quantile(tolerance) or is_smallest(tolerance)


def _check_supported(estimator: Any, result: Result, is_alone: bool) -> None:
    hard, weights = math.isinf(result.gamma), result.sample_weight
    # Only a single threshold, shared by all rows and both sides, is paid for when it is learned.
    may_learn = not (hard or np.ndim(result.tolerance) or result.bounded_loss.sides()[1:])
    needs = {
        "model='linear'": hasattr(estimator, "coef_"),
        "a built-in loss": result.task.loss.convex,
        "a loss without a log link": result.task.link.is_identity,
        "no other objective or constraint": not (
            estimator.objective or result.constraints or result.requirements
        ),
        "equal sample weights": weights is None or weights.min() == weights.max(),
        "a tolerance given in advance": may_learn or not _is_learned(estimator.tolerance),
        "a finite gamma, or else an 'optimal' fit": (
            not hard or result.certificate.status == "optimal"
        ),
        "a finite gamma, or else no pipeline, search or preprocessor": (
            not hard or (is_alone and estimator.preprocessor_ is None)
        ),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise ValueError(
            f"generalization_bound needs {' and '.join(unmet)}. violation_bound works for every "
            "model, on held-out rows."
        )


def _multiplier_limit(result: Result, limit: float | None, rows: Any, y: np.ndarray) -> float:
    """Return the paper's γ: imposed by a finite gamma, and otherwise assumed."""
    if math.isinf(result.gamma) == (limit is None):
        raise ValueError(
            "generalization_bound needs a finite gamma, or else multiplier_norm, a limit on the "
            "multipliers over the population. It takes only one of the two."
        )
    if limit is None:
        return result.gamma
    limit = check_number("multiplier_norm", limit)
    if (largest := _shared_by_copies(result.dual_coef, rows, y).max()) > limit:
        raise ValueError(
            f"multiplier_norm={limit:g} is below this fit's largest multiplier, {largest:.6g}. If "
            "that grows with the number of rows, there is no limit: use a finite gamma."
        )
    return limit


def _shared_by_copies(multipliers: np.ndarray, rows: Any, y: np.ndarray) -> np.ndarray:
    """Return each distinct row's mean multiplier. A solver may load all its mass on one copy."""
    # A sparse product gives identical rows identical keys, wherever they stand.
    keys = sparse.csr_array(rows) @ np.random.default_rng(0).normal(size=rows.shape[1])
    distinct = np.unique(np.column_stack([keys, y]), axis=0, return_inverse=True)[1].ravel()
    return np.bincount(distinct, multipliers) / np.bincount(distinct)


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
