"""What each `gamma` or `tolerance` costs and buys, from fits that start one from another."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch
from sklearn.utils.parallel import Parallel, delayed

from skeverywhere._core.checks import check_count
from skeverywhere._estimators.validation import check_bound
from skeverywhere._fitting.automatic import chosen_bound
from skeverywhere._fitting.fitter import Point
from skeverywhere._fitting.result import Measures
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.metrics._rows import check_fraction, row_weights, tail_mean, weighted_mean
from skeverywhere.model_selection._inputs import (
    DEFAULT_GAMMAS,
    Data,
    check_estimator,
    check_gammas,
    check_grid,
    make_fitter,
)
from skeverywhere.tolerances import is_quantile

MEASURES = ("mean_loss", "tail_loss", "tail_error", "worst_error", "violation_rate")


def gamma_path(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    gammas: Iterable[float] = DEFAULT_GAMMAS,
    *,
    sample_weight: ArrayLike | None = None,
    fraction: float = 0.05,
    cv: Any = None,
    groups: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> Bunch:
    """Fit the estimator at each `gamma`, and measure its mean and its worst errors.

    The fits share their preprocessing and the ordinary fit, and each starts from the one before.
    That changes nothing in an "optimal" fit. A network, though, goes on training along the path.

    Parameters
    ----------
    estimator : estimator
        A constrained estimator, alone or in a pipeline or a fitted search. It is not changed.
    X : array-like of shape (n_samples, n_features)
        Training rows, as `estimator` takes them.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        Their targets.
    gammas : array-like of float, default=(0, 0.5, 1, 2, 5, 10, 20, 50)
        The values to try, in any order. `np.inf` is allowed.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights for the constrained estimator and the measures, not for a pipeline's other steps.
    fraction : float, default=0.05
        The share of the rows that makes up the tail.
    cv : int, splitter or iterable, default=None
        If given, the path is also fitted on each training split and measured on its test split.
    groups : array-like of shape (n_samples,), default=None
        Group labels for the splitter.
    n_jobs : int, default=None
        The number of splits to fit in parallel.

    Returns
    -------
    Bunch
        Arrays with an entry for each point, in the order given. `pandas.DataFrame` takes it as is.

        gamma, tolerance
            The point. The tolerance is the number that was used, if it is one number.
        status
            The certificate's, or "infeasible" if the hard constraints are proved to conflict. The
            measures of an infeasible point are NaN.
        feasible
            Whether every training row meets every requirement.
        smallest_tolerance
            As in :class:`InfeasibleToleranceError`, or NaN if the point is not infeasible.
        mean_loss, tail_loss
            The estimator's `loss` on the training rows: its mean, and its mean over the tail.
        tail_error, worst_error, violation_rate
            The error that the tolerance bounds: its mean over the tail, its maximum, and the share
            of rows where it is too large.
        n_iter
            The solver's iterations.
        test_mean_loss, std_test_mean_loss, and so on
            With `cv`, each measure's mean and standard deviation over the test splits. They are
            NaN if the point is infeasible on any split.

    See Also
    --------
    tolerance_path : The same, along `tolerance`.
    skeverywhere.inspection.TradeOffDisplay : Draws a path.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, gamma_path
    >>> X = np.linspace(0, 1, 101)[:, None]
    >>> path = gamma_path(PointwiseConstrainedRegressor(0.13), X, X[:, 0] ** 2, [0, np.inf])
    >>> path.worst_error.round(3), path.feasible
    (array([0.165, 0.13 ]), array([False,  True]))
    """
    tolerance = check_estimator(estimator).tolerance
    gammas = check_gammas(gammas, tolerance)
    data = Data.checked(estimator, X, y, sample_weight)
    points = [(tolerance, gamma) for gamma in gammas.tolist()]
    table = _tabulate(estimator, data, points, np.argsort(gammas), fraction, cv, groups, n_jobs)
    return Bunch(gamma=table.pop("gamma"), **table)


def tolerance_path(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    tolerances: int | Iterable[Any] = 10,
    *,
    sample_weight: ArrayLike | None = None,
    fraction: float = 0.05,
    cv: Any = None,
    groups: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> Bunch:
    """Fit the estimator at each `tolerance`, and measure its mean and its worst errors.

    Parameters
    ----------
    estimator, X, y
        As in :func:`gamma_path`. The estimator's `gamma` applies at every point.
    tolerances : int or list, default=10
        Tolerances in any form that the estimator takes. An integer asks for that many numbers,
        evenly spaced from an ordinary fit's largest error down to its median error.
    sample_weight, fraction, cv, groups, n_jobs
        As in :func:`gamma_path`.

    Returns
    -------
    Bunch
        As from :func:`gamma_path`. Each point's violation rate refers to its own tolerance.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, tolerance_path
    >>> X = np.linspace(0, 1, 101)[:, None]
    >>> model = PointwiseConstrainedRegressor(gamma=np.inf)
    >>> path = tolerance_path(model, X, X[:, 0] ** 2, [0.15, 0.13, 0.1])
    >>> path.status.tolist(), path.smallest_tolerance.round(6)
    (['optimal', 'optimal', 'infeasible'], array([  nan,   nan, 0.125]))
    """
    gamma = check_estimator(estimator).gamma
    data = Data.checked(estimator, X, y, sample_weight)
    if isinstance(tolerances, Integral):
        tolerances = _spaced_tolerances(estimator, data, check_count("tolerances", tolerances))
    grid = check_grid("tolerances", tolerances)
    numeric = all(isinstance(tolerance, Real) for tolerance in grid)
    order = np.argsort(grid)[::-1] if numeric else np.arange(len(grid))
    points = [(tolerance, gamma) for tolerance in grid]
    return Bunch(**_tabulate(estimator, data, points, order, fraction, cv, groups, n_jobs))


def _spaced_tolerances(estimator: Any, data: Data, n_points: int) -> np.ndarray:
    fitter, data = make_fitter(estimator, data)
    errors = fitter.fit(None, 0.0).measure(data.X, data.y).error
    weight = row_weights(data.sample_weight, errors)
    # A one-sided error is negative on the free side, and a tolerance cannot be.
    counted = (errors > 0) & (weight > 0)
    if not counted.any():
        raise ValueError("An ordinary fit has no error to bound. Pass tolerances as a list.")
    errors, weight = errors[counted], weight[counted]
    median = np.quantile(errors, 0.5, weights=weight, method="inverted_cdf")
    return np.linspace(errors.max(), median, n_points)


def _tabulate(
    estimator: Any,
    data: Data,
    points: Sequence[Point],
    order: np.ndarray,
    fraction: float,
    cv: Any,
    groups: ArrayLike | None,
    n_jobs: int | None,
) -> dict[str, np.ndarray]:
    """Walk the points in `order`, on all rows and on each split, and list them as given."""
    check_fraction(fraction)
    for point in points:
        check_bound(*point)
    if cv is None and groups is not None:
        raise ValueError("groups is for the splitter. Pass cv too, such as GroupKFold().")
    splits = [] if cv is None else data.splits(estimator, cv, groups)
    ordered = [points[position] for position in order]
    walks = Parallel(n_jobs)(
        delayed(_walk)(estimator, data, split, ordered, fraction) for split in [None, *splits]
    )
    whole, *folds = ([walk[position] for position in np.argsort(order)] for walk in walks)
    table = {key: _column([record[key] for record in whole]) for key in whole[0]}
    for name in MEASURES if folds else ():
        values = np.array([[record[name] for record in fold] for fold in folds])
        table[f"test_{name}"], table[f"std_test_{name}"] = values.mean(axis=0), values.std(axis=0)
    return table


def _column(values: list[Any]) -> np.ndarray:
    if all(isinstance(value, Real) for value in values):
        return np.array(values)
    return np.fromiter(values, dtype=object)


def _walk(
    estimator: Any,
    data: Data,
    split: tuple[np.ndarray, np.ndarray] | None,
    points: Sequence[Point],
    fraction: float,
) -> list[dict[str, Any]]:
    parts = [data] if split is None else [data.take(rows) for rows in split]
    fitter, test = make_fitter(estimator, *parts)
    records, sample = [], fitter.data.full if split is None else None
    for (tolerance, gamma), fit in zip(points, fitter.path(points), strict=True):
        record: dict[str, Any] = {
            "tolerance": tolerance,
            "gamma": chosen_bound(fitter.spec, fitter.data.train.task, tolerance, gamma)[1],
            "status": "infeasible",
            "feasible": False,
            "smallest_tolerance": np.nan,
            **dict.fromkeys(MEASURES, np.nan),
            "n_iter": 0,
        }
        if isinstance(fit, InfeasibleToleranceError):
            record["smallest_tolerance"] = fit.smallest_tolerance
        else:
            sample = sample or fit.sample(test.X, test.y)
            measures, losses = fit.measure_with_losses(sample, fitter.outputs)
            record.update(
                _measures(measures, losses, test.sample_weight, fraction),
                tolerance=tolerance if np.ndim(fit.tolerance) else fit.tolerance,
                status=fit.certificate.status,
                feasible=fit.certificate.feasible,
                n_iter=fit.n_iter,
            )
        records.append(record)
    # An infeasible point does not say what "auto" came to, but the others do.
    found = {
        tolerance: record["tolerance"]
        for (tolerance, _), record in zip(points, records, strict=True)
        if is_quantile(tolerance) and record["n_iter"]
    }
    for record in records:
        if is_quantile(record["tolerance"]):
            record["tolerance"] = found.get(record["tolerance"], record["tolerance"])
    return records


def _measures(
    measures: Measures, loss: np.ndarray, weight: np.ndarray | None, fraction: float
) -> dict[str, float]:
    error = measures.error
    return {
        "mean_loss": weighted_mean(loss, weight),
        "tail_loss": tail_mean(loss, fraction, weight),
        "tail_error": tail_mean(error, fraction, weight),
        "worst_error": error[row_weights(weight, error) > 0].max(),
        "violation_rate": weighted_mean(measures.violation > 0, weight),
    }
