"""Which training rows, and which groups of them, bear the cost of a requirement."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from skeverywhere._core.extras import require
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere._fitting.reporting import CROSS_FITTED
from skeverywhere._fitting.result import Measures
from skeverywhere.metrics._rows import per_row

if TYPE_CHECKING:
    import pandas

STATES = ("slack", "active", "clipped")


def row_report(
    estimator: Any, X: Any, y: ArrayLike | None = None, *, constraint: str | None = None
) -> "pandas.DataFrame":
    """Return each training row's error, tolerance, violation, multiplier and state.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator, alone or in a pipeline or a search.
    X : array-like of shape (n_samples, n_features)
        The rows that it was fitted on, in the same order. Other rows have no multipliers.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Their targets. Constraints that do not read targets need none.
    constraint : str, default=None
        The name of an extra constraint to report in place of the error bound. With several
        transforms, a row shows its worst error and the sum of its multipliers. For
        `RequiredCases`, pass its own rows.

    Returns
    -------
    DataFrame
        Indexed as `X` is, or failing that as `y` is. The `state` follows the multiplier: "slack" at
        0, where the row's bound has no effect on the fit; "clipped" at gamma, where the row may
        violate; and "active" in between, where it is held at its tolerance.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import row_report
    >>> X, y = np.ones((4, 1)), [0, 0, 0, 4]
    >>> model = PointwiseConstrainedRegressor(2.5, np.inf).fit(X, y)
    >>> row_report(model, X, y).round(2).tail(2)
       error  tolerance  violation  multiplier   state
    2    1.5        2.5        0.0         0.0   slack
    3    2.5        2.5        0.0         0.8  active
    """
    pd = require("pandas", "row_report")
    _, result, rows = unwrap(estimator, X)
    measures = result.measure(rows, y, constraint)
    dual_coef, violation, gamma = result.dual_coef, result.violation, result.gamma
    if constraint is not None:
        fitted, gamma = result.by_constraint[constraint], result.constraints[constraint].gamma
        dual_coef, violation = fitted.dual_coef_, fitted.violation_
    is_exact = constraint is None and result.certificate.status == "optimal"
    is_exact &= CROSS_FITTED not in result.certificate._remarks
    _check_training_rows(measures, violation, dual_coef if is_exact else None)

    multipliers = dual_coef.reshape(len(measures.error), -1)
    largest = multipliers.max(axis=1)
    # Networks keep their multipliers in float32, whose cap is just below gamma.
    clipped = largest >= gamma * (1 - 1e-6) if gamma else measures.violation > 0
    indexed = (data.index for data in (X, y) if isinstance(data, pd.DataFrame | pd.Series))
    columns = {
        "error": measures.error,
        "tolerance": measures.tolerance,
        "violation": measures.violation,
        "multiplier": multipliers.sum(axis=1),
        "state": pd.Categorical.from_codes(np.where(clipped, 2, largest > 0), STATES),
    }
    return pd.DataFrame(columns, index=next(indexed, None))


def group_summary(
    estimator: Any,
    X: Any,
    y: ArrayLike | None = None,
    *,
    groups: Any,
    constraint: str | None = None,
) -> "pandas.DataFrame":
    """Set each group's share of the multipliers against its share of the training rows.

    A group with a `dual_ratio` well above 1 matters more to the fit than its size suggests. It
    drives the cost of the bound, and more data from it is worth most.

    Parameters
    ----------
    estimator, X, y
        As in :func:`row_report`.
    groups : str, int, callable or array-like of shape (n_samples,)
        As in :func:`~skeverywhere.metrics.worst_group_error`. Labels follow the rows' order.
    constraint : str, default=None
        As in :func:`row_report`.

    Returns
    -------
    DataFrame
        A row for each group, the largest `dual_share` first. The columns are `n_rows`, `row_share`,
        `dual_share`, their quotient `dual_ratio`, `mean_error` and `violation_rate`. If every
        multiplier is zero, so are `dual_share` and `dual_ratio`. Rows of weight 0 do not count.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import group_summary
    >>> X, y = np.ones((4, 1)), [0, 0, 0, 4]
    >>> model = PointwiseConstrainedRegressor(2.5, np.inf).fit(X, y)
    >>> group_summary(model, X, y, groups=list("aabb"))[["row_share", "dual_share"]]
           row_share  dual_share
    group
    b            0.5         1.0
    a            0.5         0.0
    """
    pd = require("pandas", "group_summary")
    report = row_report(estimator, X, y, constraint=constraint).reset_index(drop=True)
    labels = per_row_values(groups, X, len(report), "groups")
    result = unwrap(estimator).result
    own_rows = constraint is not None and result.constraints[constraint]._has_own_rows
    weight = result.sample_weight
    weight = np.ones(len(report)) if weight is None or own_rows else weight
    totals = (
        pd.DataFrame(
            {
                "n_rows": 1,
                "weight": weight,
                "dual": weight * report["multiplier"],
                "error": weight * report["error"],
                "violated": weight * (report["violation"] > 0),
            }
        )[weight > 0]
        .groupby(labels[weight > 0], dropna=False, observed=True, sort=False)
        .sum()
    )
    row_share = totals["weight"] / weight.sum()
    dual_share = totals["dual"] / (totals["dual"].sum() or 1.0)
    summary = pd.DataFrame(
        {
            "n_rows": totals["n_rows"],
            "row_share": row_share,
            "dual_share": dual_share,
            "dual_ratio": dual_share / row_share,
            "mean_error": totals["error"] / totals["weight"],
            "violation_rate": totals["violated"] / totals["weight"],
        }
    ).rename_axis("group" if labels.name is None else labels.name)
    return summary.sort_values("dual_share", ascending=False, kind="stable")


def per_row_values(source: Any, X: Any, n_rows: int, parameter: str) -> "pandas.Series":
    """Return a column of `X`, a function of `X` or given values, by position and with any name."""
    values, name = per_row(source, X, n_rows, parameter)
    return require("pandas", parameter).Series(values, name=name).reset_index(drop=True)


def _check_training_rows(
    measures: Measures, violation: np.ndarray, dual_coef: np.ndarray | None
) -> None:
    """Refuse rows that the fit's multipliers plainly do not belong to."""
    noise = 1e-6 * np.max(np.abs(measures.error), where=np.isfinite(measures.error), initial=0.0)
    same = len(measures.violation) == len(violation) and np.allclose(
        measures.violation, violation, rtol=1e-4, atol=noise
    )
    if same and dual_coef is not None:
        # A feasible fit has no violations to compare, but its multipliers mark rows without room.
        held = dual_coef > 0
        dual, tolerance = dual_coef[held], measures.tolerance[held]
        same = dual @ (tolerance - measures.error[held]).clip(0) <= dual @ (tolerance / 4 + noise)
    if not same:
        raise ValueError(
            f"Multipliers belong to the {len(violation):,} training rows, and these "
            f"{len(measures.error):,} rows do not fare as those did. Pass the X and y of the fit, "
            "in the same order; for other rows, use violation(). A pipeline step that treats its "
            "training rows specially, such as TargetEncoder, belongs in preprocessor=."
        )
