"""The trade of mean loss for the tail along a path."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skeverywhere._core.checks import check_choice
from skeverywhere.inspection._displays.base import PLAIN_TEXT, Display, short_label
from skeverywhere.model_selection.paths import MEASURES, gamma_path, tolerance_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVES = {"training": "", "cross-validated": "test_"}  # With the prefixes of their columns.
LABEL_ROOM = np.array([0.05, 0.04])  # What a label takes of the axes' width and height.


class TradeOffDisplay(Display):
    """Two measures against each other, with a labelled point for each `gamma` or `tolerance`.

    Parameters
    ----------
    path : dict or DataFrame
        The result of :func:`~skeverywhere.gamma_path` or :func:`~skeverywhere.tolerance_path`. Its
        first column labels the points.

    Attributes
    ----------
    lines_ : dict of {str: matplotlib.lines.Line2D}
        The "training" curve, and the "cross-validated" one if the path has it.
    ax_ : matplotlib.axes.Axes
        The axes.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import TradeOffDisplay
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = PointwiseConstrainedRegressor()
    >>> TradeOffDisplay.from_estimator(model, X, y, gammas=[0, 5]).ax_.get_ylabel()
    'Tail error'
    """

    def __init__(self, path: Mapping[str, Any]) -> None:
        self.path = path

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: ArrayLike,
        *,
        gammas: Iterable[float] | None = None,
        tolerances: int | Iterable[Any] | None = None,
        ax: "Axes | None" = None,
        **options: Any,
    ) -> Self:
        """Fit a path, and plot its tail error against its mean loss.

        Parameters
        ----------
        estimator, X, y
            As in :func:`~skeverywhere.gamma_path`.
        gammas : array-like of float, default=None
            The points of a path along `gamma`. None takes the default ones.
        tolerances : int or list, default=None
            The points of a path along `tolerance` instead.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.
        **options : dict
            For the path: `sample_weight`, `fraction`, `cv`, `groups` and `n_jobs`.

        Returns
        -------
        TradeOffDisplay
            The display, drawn.
        """
        cls._pyplot()
        if tolerances is None:
            grid: dict[str, Any] = {} if gammas is None else {"gammas": gammas}
            return cls(gamma_path(estimator, X, y, **grid, **options)).plot(ax)
        if gammas is not None:
            raise ValueError("A path varies one parameter: pass gammas or tolerances, not both.")
        return cls(tolerance_path(estimator, X, y, tolerances, **options)).plot(ax)

    def plot(
        self, ax: "Axes | None" = None, *, x: str = "mean_loss", y: str = "tail_error"
    ) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.
        x, y : str, default="mean_loss" and "tail_error"
            Two of "mean_loss", "tail_loss", "tail_error", "worst_error" and "violation_rate".

        Returns
        -------
        self
            The display.
        """
        check_choice("x", x, MEASURES)
        check_choice("y", y, MEASURES)
        ax, parameter = self._open(ax), next(iter(self.path))
        values = list(self.path[parameter])
        numeric = all(isinstance(value, Real) for value in values)
        order = np.argsort(values) if numeric else np.arange(len(values))
        names = [short_label(values[i], 3) for i in order]

        self.lines_ = {}
        for curve, prefix in CURVES.items():
            if prefix + x in self.path:
                columns = (np.asarray(self.path[prefix + name])[order] for name in (x, y))
                (self.lines_[curve],) = ax.plot(*columns, marker="o", markersize=4)
        ax.margins(0.1)
        self._label_points(names)
        ax.set_xlabel(x.replace("_", " ").capitalize())
        ax.set_ylabel(y.replace("_", " ").capitalize())
        n_infeasible = list(self.path["status"]).count("infeasible")
        title = f"by {parameter}" + (f" ({n_infeasible} infeasible)" if n_infeasible else "")
        self._legend({line: curve for curve, line in self.lines_.items()}, title=title)
        return self

    def _label_points(self, names: list[str]) -> None:
        """Label each point, unless it would cover an earlier label."""
        room = LABEL_ROOM * np.ptp([self.ax_.get_xlim(), self.ax_.get_ylim()], axis=1)
        taken: list[np.ndarray] = []
        for line in self.lines_.values():
            points = np.asarray(line.get_xydata())
            steps = np.diff(points, axis=0, append=points[-1:]) / room
            for name, point, step in zip(names, points, steps, strict=True):
                rising = step.prod() > step[0] ** 2 / 4  # The curve crosses the upper right.
                corner = point - rising * room * [1, 0]
                crowded = any((np.abs(corner - other) < room).all() for other in taken)
                if crowded or not np.isfinite(point).all():
                    continue
                taken.append(corner)
                self.ax_.annotate(
                    name,
                    tuple(point),
                    (-3 if rising else 3, 4),
                    textcoords="offset points",
                    horizontalalignment="right" if rising else "left",
                    color=line.get_color(),
                    fontsize="small",
                    **PLAIN_TEXT,
                )
