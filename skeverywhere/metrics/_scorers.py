"""The measures as scorers, for a search."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn.utils.metadata_routing import MetadataRequest

from skeverywhere._core.checks import check_choice
from skeverywhere._core.losses.residual import SIGNS
from skeverywhere.metrics._measures import (
    mean_violation,
    tail_error,
    violation_rate,
    worst_group_error,
)
from skeverywhere.metrics._rows import Grouping, Tolerance, check_fraction, check_tolerance


def tail_scorer(fraction: float = 0.05, *, side: str = "both") -> "Scorer":
    """Return a scorer of minus :func:`tail_error`, for any estimator.

    Accuracy and R² favour `gamma=0`, so a search over `gamma` needs a scorer like this one.

    Parameters
    ----------
    fraction : float, default=0.05
        The share of the rows to average over, in (0, 1].
    side : {"both", "over", "under"}, default="both"
        The errors that count, as in :func:`tail_error`.

    Returns
    -------
    callable
        A scorer `(estimator, X, y, sample_weight=None)`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from skeverywhere.metrics import tail_scorer
    >>> search = GridSearchCV(Ridge(), {"alpha": [0.1, 10]}, scoring=tail_scorer())
    >>> search.fit(*load_diabetes(return_X_y=True)).best_params_
    {'alpha': 0.1}
    """
    check_choice("side", side, SIGNS)
    return Scorer(tail_error, fraction=check_fraction(fraction), side=side)


def violation_scorer(
    tolerance: Tolerance | None = None, constraint: str | None = None, *, measure: str = "rate"
) -> "Scorer":
    """Return a scorer of minus :func:`violation_rate`, or minus :func:`mean_violation`.

    Parameters
    ----------
    tolerance : float, dict or callable, default=None
        None judges each estimator by its own tolerance. Give one where the candidates' tolerances
        differ, or the loosest will win.
    constraint : str, default=None
        The name of an extra constraint to measure in place of the error bound.
    measure : {"rate", "size"}, default="rate"
        The share of violating rows, or the mean violation over all rows.

    Returns
    -------
    callable
        A scorer `(estimator, X, y, sample_weight=None)`.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import violation_scorer
    >>> X, y = [[0]] * 4, [1, 2, 3, 10]
    >>> violation_scorer(2, measure="size")(DummyRegressor().fit(X, y), X, y)
    -1.25
    """
    measures = {"rate": violation_rate, "size": mean_violation}
    check_choice("measure", measure, measures)
    check_tolerance(tolerance)
    return Scorer(measures[measure], tolerance=tolerance, constraint=constraint)


def worst_group_scorer(groups: Grouping, *, fraction: float = 1.0) -> "Scorer":
    """Return a scorer of minus :func:`worst_group_error`, for any estimator.

    Parameters
    ----------
    groups : str, int or callable
        A column of `X` by name or position, or a function from `X` to one label per row.
    fraction : float, default=1.0
        Below 1, each group is judged by its :func:`tail_error` instead of its mean.

    Returns
    -------
    callable
        A scorer `(estimator, X, y, sample_weight=None)`.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skeverywhere.metrics import worst_group_scorer
    >>> X, y = [[0], [0], [1], [1]], [1, 2, 3, 10]
    >>> worst_group_scorer(0)(DummyRegressor().fit(X, y), X, y)
    -3.5
    """
    if not (callable(groups) or isinstance(groups, str | Integral)):
        raise ValueError(
            "A scorer sees a different part of the rows in each fold, so groups must be a column "
            f"of X or a function of X; got {type(groups).__name__}."
        )
    return Scorer(worst_group_error, groups=groups, fraction=check_fraction(fraction))


class Scorer:
    """Minus a loss of `(estimator, X, y)`. `make_scorer` would hide the estimator and `X`."""

    def __init__(self, function: Callable[..., float], **options: Any) -> None:
        self._function = function
        self._options = options
        self._weight_request: bool | str | None = None

    def __call__(
        self, estimator: Any, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> float:
        # Subtracted from zero, since negation would print a perfect score as -0.0.
        return 0.0 - self._function(estimator, X, y, sample_weight=sample_weight, **self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Store the public function that made it, since this class is private."""
        makers: dict[Any, Callable[..., Scorer]] = {
            tail_error: tail_scorer,
            violation_rate: violation_scorer,
            mean_violation: partial(violation_scorer, measure="size"),
            worst_group_error: worst_group_scorer,
        }
        made = partial(makers[self._function], **self._options)
        return made, (), {"_weight_request": self._weight_request}

    def __repr__(self) -> str:
        shown = {k: v for k, v in self._options.items() if v not in (None, "both")}
        options = "".join(f", {k}={v!r}" for k, v in shown.items())
        return f"Scorer({self._function.__name__}{options})"

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Ask for weights under metadata routing, as scikit-learn's scorers do."""
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Tell a router whether this scorer wants weights."""
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        # Without routing, a search asks this of each scorer in a dict.
        return True
