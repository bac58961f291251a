"""A fit's progress over its iterations."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from skeverywhere._core.checks import check_choice
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere.inspection._displays.base import ABOVE, Display

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_COLUMNS = ("objective", "gap", "max_violation", "dual_mean")


class ConvergenceDisplay(Display):
    """Columns of `history_` by iteration, on a logarithmic scale that leaves zeros out.

    Parameters
    ----------
    history : dict of {str: ndarray}
        An estimator's `history_`.

    Attributes
    ----------
    lines_ : dict of {str: matplotlib.lines.Line2D}
        The curve of each column.
    ax_ : matplotlib.axes.Axes
        The axes.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import ConvergenceDisplay
    >>> model = PointwiseConstrainedRegressor().fit(*load_diabetes(return_X_y=True))
    >>> list(ConvergenceDisplay.from_estimator(model).lines_)
    ['objective', 'gap']
    """

    def __init__(self, history: Mapping[str, np.ndarray]) -> None:
        self.history = history

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, columns: Sequence[str] | None = None, ax: "Axes | None" = None
    ) -> Self:
        """Plot a fit's history.

        Parameters
        ----------
        estimator : estimator
            A fitted constrained estimator, alone or in a pipeline or a search.
        columns, ax
            As in :meth:`plot`.

        Returns
        -------
        ConvergenceDisplay
            The display, drawn.
        """
        return cls(unwrap(estimator).result.history).plot(ax, columns=columns)

    def plot(self, ax: "Axes | None" = None, *, columns: Sequence[str] | None = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.
        columns : list of str, default=None
            Keys of the history. None takes those of "objective", "gap", "max_violation" and
            "dual_mean" that the solver reports.

        Returns
        -------
        self
            The display.
        """
        if columns is None:
            columns = [name for name in DEFAULT_COLUMNS if name in self.history]
        names = [columns] if isinstance(columns, str) else columns
        for name in names:
            check_choice("Each of columns", name, self.history)
        ax = self._open(ax)
        self.lines_ = {}
        for name in names:
            values = np.asarray(self.history[name], dtype=np.float64)
            shown = np.where(np.isfinite(values) & (values > 0), values, np.nan)
            (self.lines_[name],) = ax.plot(np.arange(len(values)) + 1, shown, marker=".")
        if any(np.isfinite(line.get_ydata()).any() for line in self.lines_.values()):
            ax.set_yscale("log")
        ax.locator_params("x", integer=True)
        ax.set_xlabel("Iteration")
        self._legend({line: name for name, line in self.lines_.items()}, ncols=3, **ABOVE)
        return self
