"""The multipliers, by row or by group."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skeverywhere.inspection._displays.base import ABOVE, PLAIN_TEXT, Display, short_label
from skeverywhere.inspection.reports import STATES, group_summary, per_row_values, row_report

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

MOST_GROUPS = 20
STATE_STYLES: dict[str, dict[str, Any]] = {
    "slack": {"color": "0.7", "s": 8},
    "active": {"color": "C0", "s": 30},
    "clipped": {"color": "C3", "s": 30, "marker": "^"},
}


class MultiplierDisplay(Display):
    """Each training row's multiplier, or each group's share of them beside its share of the rows.

    Parameters
    ----------
    table : DataFrame
        The result of :func:`group_summary`, of which the first 20 groups are drawn. Or that of
        :func:`row_report`, whose index gives the horizontal axis.
    constraint : str, default=None
        The name of the constraint that the table is about, for the labels.

    Attributes
    ----------
    artists_ : dict
        The points of each state, or the bars of "row_share" and "dual_share".
    ax_ : matplotlib.axes.Axes
        The axes.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import MultiplierDisplay
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = PointwiseConstrainedRegressor(100).fit(X, y)
    >>> MultiplierDisplay.from_estimator(model, X, y, feature="bmi").ax_.get_xlabel()
    'bmi'
    """

    constraint: str | None = None  # For old pickles.

    def __init__(self, table: "pandas.DataFrame", *, constraint: str | None = None) -> None:
        self.table = table
        self.constraint = constraint

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: ArrayLike | None = None,
        *,
        groups: Any = None,
        feature: Any = None,
        constraint: str | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot a fit's multipliers.

        Parameters
        ----------
        estimator, X, y
            As in :func:`row_report`: a fitted estimator and its training rows.
        groups : str, int, callable or array-like of shape (n_samples,), default=None
            As in :func:`group_summary`. None draws each row.
        feature : str, int, callable or array-like of shape (n_samples,), default=None
            The numbers to draw the rows against, in any form that `groups` takes. None takes the
            rows' positions.
        constraint : str, default=None
            As in :func:`group_summary`.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.

        Returns
        -------
        MultiplierDisplay
            The display, drawn.
        """
        cls._pyplot()
        if groups is not None:
            if feature is not None:
                raise ValueError("Pass groups for bars or feature for points, not both.")
            summary = group_summary(estimator, X, y, groups=groups, constraint=constraint)
            return cls(summary, constraint=constraint).plot(ax)
        report = row_report(estimator, X, y, constraint=constraint).reset_index(drop=True)
        if feature is None:
            return cls(report.rename_axis("Training row"), constraint=constraint).plot(ax)
        values = per_row_values(feature, X, len(report), "feature").infer_objects()
        if values.dtype.kind not in "biufM":
            raise ValueError("feature must hold numbers or dates. Pass categories as groups=.")
        return cls(report.set_index(values), constraint=constraint).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw the points or the bars.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.

        Returns
        -------
        self
            The display.
        """
        draw = self._draw_groups if "dual_share" in self.table else self._draw_rows
        self.artists_: dict[str, Any] = {}
        draw(self._open(ax), "" if self.table.index.name is None else str(self.table.index.name))
        return self

    def _draw_rows(self, ax: "Axes", name: str) -> None:
        labels: dict[Any, str] = {}
        for state in STATES:
            rows = self.table[self.table["state"] == state]
            points = ax.scatter(rows.index, rows["multiplier"], **STATE_STYLES[state])
            self.artists_[state], labels[points] = points, f"{state} ({len(rows):,})"
        ax.set_xlabel(name, **PLAIN_TEXT)
        ax.set_ylabel(self._named("Multiplier"), **PLAIN_TEXT)
        self._legend(labels, ncols=3, **ABOVE)

    def _draw_groups(self, ax: "Axes", name: str) -> None:
        shown = self.table.head(MOST_GROUPS)
        positions = np.arange(len(shown))
        rows = ax.barh(positions - 0.2, shown["row_share"], 0.4, color="0.7")
        duals = ax.barh(positions + 0.2, shown["dual_share"], 0.4, color="C0")
        self.artists_.update(row_share=rows, dual_share=duals)
        ax.set_yticks(positions, [short_label(label, 8) for label in shown.index], **PLAIN_TEXT)
        ax.yaxis.set_inverted(True)
        if len(shown) < len(self.table):
            name += f" (the first {len(shown)} of {len(self.table):,})"
        ax.set_ylabel(name, **PLAIN_TEXT)
        ax.set_xlabel("Share")
        labels = {rows[0]: "of the rows", duals[0]: self._named("of the multipliers")}
        self._legend(labels, ncols=2, **ABOVE)

    def _named(self, text: str) -> str:
        return text if self.constraint is None else f"{text} of {self.constraint}"
