"""The distribution of the rows' errors against their tolerance."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skeverywhere._core.checks import check_number
from skeverywhere._estimators.unwrap import is_constrained, locate, unwrap
from skeverywhere.inspection._displays.base import GUIDE_LINE, PLAIN_TEXT, Display, steady
from skeverywhere.inspection.wording import quantity
from skeverywhere.metrics._rows import measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LINE_STYLES = ("-", "--", "-.", ":")

Curve = tuple[str, str]  # The names of a model and of a split.


class ErrorDistributionDisplay(Display):
    """The cumulative distribution of the errors, for one or more models and splits.

    Each model has a colour, and each split a line style. If all rows have one tolerance, the axis
    shows the error. Otherwise it shows the error less the tolerance, without the rows left free.

    Parameters
    ----------
    errors : dict of {(str, str): ndarray}
        Each row's error, by the names of the model and the split.
    tolerances : dict of {(str, str): float or ndarray}
        The tolerance of those rows.
    noun, unit : str, default="Error" and ""
        What the axis shows. For a constraint, they give its name and the unit of what it bounds.

    Attributes
    ----------
    lines_ : dict of {(str, str): matplotlib.lines.Line2D}
        The curves.
    ax_ : matplotlib.axes.Axes
        The axes.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import ErrorDistributionDisplay
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = PointwiseConstrainedRegressor(100).fit(X, y)
    >>> ErrorDistributionDisplay.from_estimator(model, X, y).ax_.get_xlabel()
    'Error'
    """

    noun, unit = "Error", ""  # For old pickles.

    def __init__(
        self,
        errors: Mapping[Curve, np.ndarray],
        tolerances: Mapping[Curve, ArrayLike],
        *,
        noun: str = "Error",
        unit: str = "",
    ) -> None:
        self.errors = errors
        self.tolerances = tolerances
        self.noun = noun
        self.unit = unit

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: ArrayLike | None = None,
        *,
        tolerance: float | None = None,
        constraint: str | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot one model's errors on some rows.

        Parameters
        ----------
        estimator : estimator
            A fitted estimator, alone or in a pipeline or a search.
        X : array-like of shape (n_samples, n_features)
            Any rows, as `estimator` takes them.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            Their targets. Constraints that do not read targets need none.
        tolerance, constraint, ax
            As in :meth:`from_estimators`.

        Returns
        -------
        ErrorDistributionDisplay
            The display, drawn.
        """
        return cls.from_estimators(
            {"": estimator}, {"": (X, y)}, tolerance=tolerance, constraint=constraint, ax=ax
        )

    @classmethod
    def from_estimators(
        cls,
        estimators: Mapping[str, Any],
        splits: Mapping[str, tuple[Any, Any]],
        *,
        tolerance: float | None = None,
        constraint: str | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot each model's errors on each split.

        Parameters
        ----------
        estimators : dict of {str: estimator}
            Fitted estimators by name. Any regressor, or classifier with `predict_proba`, can stand
            beside the constrained ones.
        splits : dict of {str: (X, y)}
            Rows by name, such as "train" and "test".
        tolerance : float, default=None
            One tolerance for all models. By default each has its own, and one that has none
            borrows that of the first that does.
        constraint : str, default=None
            The name of an extra constraint to show in place of the error bound.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.

        Returns
        -------
        ErrorDistributionDisplay
            The display, drawn.
        """
        cls._pyplot()
        if not all(isinstance(named, Mapping) and named for named in (estimators, splits)):
            raise ValueError("Pass two dicts, as in ({'model': model}, {'test': (X, y)}).")
        if tolerance is not None:
            check_number("tolerance", tolerance)
        _check_comparable(list(estimators.values()), constraint)
        errors, tolerances = {}, {}
        for split, (X, y) in splits.items():
            measured = {
                name: measure(model, X, y, constraint) for name, model in estimators.items()
            }
            own = {name: bound for name, (_, bound) in measured.items() if np.isfinite(bound).any()}
            if not own and tolerance is None:
                raise ValueError("None of the estimators has a tolerance. Pass tolerance=.")
            for name, (error, _) in measured.items():
                errors[name, split] = error
                tolerances[name, split] = (
                    own.get(name, next(iter(own.values()))) if tolerance is None else tolerance
                )
        if constraint is None:
            return cls(errors, tolerances).plot(ax)
        noun, unit = quantity(unwrap(next(iter(estimators.values()))).result, constraint)
        return cls(errors, tolerances, noun=f"{constraint}: {noun}", unit=unit).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.

        Returns
        -------
        self
            The display.
        """
        ax = self._open(ax)
        bounds = np.unique(np.concatenate([np.ravel(t) for t in self.tolerances.values()]))
        bounds = bounds[np.isfinite(bounds)]
        offset = bounds[0] if len(bounds) == 1 else 0.0
        models, splits = (list(dict.fromkeys(names)) for names in zip(*self.errors, strict=True))
        self.lines_, labels = {}, {}
        for model, split in sorted(self.errors, key=lambda curve: models.index(curve[0])):
            error, bound = np.broadcast_arrays(
                self.errors[model, split], self.tolerances[model, split]
            )
            excess = np.sort(error[np.isfinite(bound)] - bound[np.isfinite(bound)])
            (line,) = ax.step(
                np.r_[excess[0], excess] + offset,
                np.linspace(0, 1, len(excess) + 1),
                where="post",
                color=f"C{models.index(model)}",
                linestyle=LINE_STYLES[splits.index(split) % len(LINE_STYLES)],
            )
            name = ", ".join(filter(None, map(str, (model, split))))
            self.lines_[model, split] = line
            labels[line] = f"{name}{': ' if name else ''}{np.mean(excess > 0):.1%} violate"
        labels[ax.axvline(offset, **GUIDE_LINE)] = "tolerance"
        noun = self.noun if len(bounds) == 1 else f"{self.noun} less tolerance"
        ax.set_xlabel(", ".join(filter(None, (noun, self.unit))), **PLAIN_TEXT)
        ax.set_xlim(steady(ax.get_xlim(), 0.01), auto=None)
        ax.set_ylabel("Share of rows at or below")
        self._legend(labels, loc="lower right")
        return self


def _check_comparable(estimators: list[Any], constraint: str | None) -> None:
    """Refuse other libraries' estimators where the error is one that only ours can measure."""
    ours = [locate(estimator)[1] for estimator in estimators if is_constrained(estimator)]
    special = any(getattr(e, "side", "both") != "both" or callable(e.loss) for e in ours)
    if len(ours) < len(estimators) and (special or constraint is not None):
        raise ValueError(
            "Only constrained estimators can measure a constraint, one side or a callable loss. "
            "For the ordinary model, fit one of them with gamma=0."
        )
