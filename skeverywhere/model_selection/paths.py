"""What each `gamma` or `tolerance` costs and buys, from fits that start one from another."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import Bunch
from sklearn.utils.parallel import Parallel, delayed

from skeverywhere._core.checks import check_count
from skeverywhere._core.rows import as_tensor
from skeverywhere._core.unwrap import cloned_pipeline, innermost
from skeverywhere._estimators.validation import check_bound
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.metrics._rows import tail_mean
from skeverywhere.model_selection._inputs import (
    DEFAULT_GAMMAS,
    Data,
    check_estimator,
    check_gammas,
    check_grid,
)

MEASURES = ("mean_loss", "tail_loss", "tail_error", "worst_error", "violation_rate")

Point = tuple[Any, float]  # A tolerance and a gamma.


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
    tolerance, gammas = check_estimator(estimator).tolerance, check_gammas(gammas)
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
    for tolerance in grid:
        check_bound(tolerance, gamma)
    numeric = all(isinstance(tolerance, Real) for tolerance in grid)
    order = np.argsort(grid)[::-1] if numeric else np.arange(len(grid))
    points = [(tolerance, gamma) for tolerance in grid]
    return Bunch(**_tabulate(estimator, data, points, order, fraction, cv, groups, n_jobs))


def _spaced_tolerances(estimator: Any, data: Data, n_points: int) -> np.ndarray:
    inner, data, _ = _preprocess(estimator, data)
    errors = inner.set_params(tolerance=None, gamma=0.0).fit(*data)._measure(data.X, data.y).error
    weight = np.ones(len(errors)) if data.sample_weight is None else data.sample_weight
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
    tail_mean(np.zeros(1), fraction)  # Refuses a bad fraction before the fits, not after.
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


def _preprocess(estimator: Any, train: Data, test: Data | None = None) -> tuple[Any, Data, Data]:
    """Fit copies of a pipeline's earlier steps, and return what its last step would see."""
    transformers, inner = innermost(estimator)
    if transformers:
        head = cloned_pipeline(transformers)
        train = train._replace(X=head.fit_transform(train.X, train.y))
        test = test and test._replace(X=head.transform(test.X))
    return clone(inner), train, test or train


def _walk(
    estimator: Any,
    data: Data,
    split: tuple[np.ndarray, np.ndarray] | None,
    points: Sequence[Point],
    fraction: float,
) -> list[dict[str, Any]]:
    parts = [data] if split is None else [data.take(rows) for rows in split]
    inner, train, test = _preprocess(estimator, *parts)
    records = []
    for (tolerance, gamma), fit in zip(points, inner._fit_path(*train, points), strict=True):
        record = {
            "tolerance": tolerance,
            "gamma": float(gamma),
            "status": "infeasible",
            "feasible": False,
            "smallest_tolerance": np.nan,
            **dict.fromkeys(MEASURES, np.nan),
            "n_iter": 0,
        }
        if isinstance(fit, InfeasibleToleranceError):
            record["smallest_tolerance"] = fit.smallest_tolerance
        else:
            record.update(
                _measures(fit, test, fraction),
                tolerance=tolerance if np.ndim(fit.tolerance_) else fit.tolerance_,
                status=fit.certificate_.status,
                feasible=fit.certificate_.feasible,
                n_iter=fit.n_iter_,
            )
        records.append(record)
    # An infeasible point does not say what "auto" came to, but the others do.
    pairs = list(zip(points, records, strict=True))
    auto = [record for (tolerance, _), record in pairs if isinstance(tolerance, str)]
    found = next((record["tolerance"] for record in auto if record["n_iter"]), "auto")
    for record in auto:
        record["tolerance"] = found
    return records


def _measures(fit: Any, data: Data, fraction: float) -> dict[str, float]:
    error, _, loss, violation = fit._measure(data.X, data.y)
    task = fit._task
    if fit._requirements.loss != task.loss:  # The bound sees one side, but the loss counts both.
        target = task.target(task.check(data.y), task.loss)
        loss = task.loss.value(as_tensor(fit._outputs(data.X)), target).numpy()
    weight = data.sample_weight
    if weight is not None:
        error, loss, violation, weight = (v[weight > 0] for v in (error, loss, violation, weight))
    return {
        "mean_loss": np.average(loss, weights=weight),
        "tail_loss": tail_mean(loss, fraction, weight),
        "tail_error": tail_mean(error, fraction, weight),
        "worst_error": error.max(),
        "violation_rate": np.average(violation > 0, weights=weight),
    }
