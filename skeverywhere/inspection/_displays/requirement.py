"""The model's curve through the rows that refute a requirement, or where it binds."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from skeverywhere._estimators.unwrap import innermost
from skeverywhere._table.domain import Domain
from skeverywhere.box import Box
from skeverywhere.inspection._displays.base import (
    ABOVE,
    GUIDE_LINE,
    PLAIN_TEXT,
    Display,
    short_label,
    steady,
)
from skeverywhere.inspection.wording import described
from skeverywhere.requirements import Bounded, Requirement
from skeverywhere.verification import Outputs, outputs_of, verify

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_CURVES = 10
GRID_SIZE = 400


class RequirementDisplay(Display):
    """A model along one column, through the rows that refute a requirement or where it binds.

    Each curve holds the other columns at the values of a marked row.

    Parameters
    ----------
    grid : ndarray of shape (n_grid,)
        The column's values, or the positions of its categories.
    curves : ndarray of shape (n_curves, n_grid)
        The model along them.
    marks : ndarray of shape (n_marks, 2)
        The marked rows, on the curves.
    multipliers : ndarray of shape (n_marks,), default=None
        Those of binding points, which set the marks' areas. None marks a refutation.
    xlabel, ylabel : str, default=""
        The names of the axes.
    categories : sequence, default=None
        The name of each position in `grid`.
    limits : sequence of float, default=()
        Heights to draw guide lines at.
    title : str, default=""
        The requirement and its verdict, to stand over the legend.

    Attributes
    ----------
    lines_ : list of matplotlib.lines.Line2D
        The curves.
    scatter_ : matplotlib.collections.PathCollection
        The marks.
    ax_ : matplotlib.axes.Axes
        The axes.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.svm import SVR
    >>> from skeverywhere import Box, Increasing
    >>> from skeverywhere.inspection import RequirementDisplay
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = SVR().fit(X[:50], y[:50])
    >>> display = RequirementDisplay.from_estimator(model, Increasing("bmi"), Box.from_rows(X))
    >>> display.ax_.get_xlabel(), len(display.marks)
    ('bmi', 2)
    """

    def __init__(
        self,
        grid: np.ndarray,
        curves: np.ndarray,
        marks: np.ndarray,
        *,
        multipliers: np.ndarray | None = None,
        xlabel: str = "",
        ylabel: str = "",
        categories: tuple[Any, ...] | None = None,
        limits: tuple[float, ...] = (),
        title: str = "",
    ) -> None:
        self.grid = grid
        self.curves = curves
        self.marks = marks
        self.multipliers = multipliers
        self.xlabel = xlabel
        self.ylabel = ylabel
        self.categories = categories
        self.limits = limits
        self.title = title

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        constraint: Requirement | str,
        domain: Box | None = None,
        *,
        column: Any = None,
        max_evaluations: int | None = None,
        random_state: Any = 0,
        ax: "Axes | None" = None,
    ) -> Self:
        """Verify a requirement, and plot the outcome.

        Without a refutation, it draws the ten binding points with the largest multipliers.
        Without those either, it draws the model through the middle of the domain.

        Parameters
        ----------
        estimator, domain
            As in :func:`verify`.
        constraint : requirement or str
            As in :func:`verify`, or the name of one among the estimator's `constraints`. A name
            is drawn in the columns that the last step of a Pipeline receives.
        column : str or int, default=None
            For :class:`Bounded` and :class:`Approximates`, the column to draw along. None takes
            the first that varies.
        max_evaluations, random_state
            As in :func:`verify`.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a figure.

        Returns
        -------
        RequirementDisplay
            The display, drawn.
        """
        cls._pyplot()
        result, verdict = None, None
        if isinstance(constraint, str):
            estimator = innermost(estimator)[1]
        requirement = _named(estimator, constraint) if isinstance(constraint, str) else constraint
        outputs = outputs_of(estimator, requirement, domain)
        if isinstance(constraint, str):
            result = estimator.constraints_[constraint]
            if domain is None:
                certificate = getattr(estimator, "certificate_", None)
                verdict = getattr(certificate, "verdicts", {}).get(constraint)
        if verdict is None:
            verdict = verify(
                estimator,
                requirement,
                domain,
                max_evaluations=max_evaluations,
                random_state=random_state,
            )
        j = _axis(requirement, outputs.domain, column)
        if verdict.status == "refuted":
            points, multipliers = outputs.domain.points(verdict.rows), None
        else:
            points, multipliers = _binding(outputs.domain, result)
        name = f"{constraint}: " if isinstance(constraint, str) else ""
        title = f"{name}{described(requirement)}, {verdict.status}"
        return cls._through(requirement, outputs, j, points, multipliers, title).plot(ax)

    @classmethod
    def _through(
        cls,
        requirement: Requirement,
        outputs: Outputs,
        j: int,
        points: np.ndarray,
        multipliers: np.ndarray | None,
        title: str,
    ) -> Self:
        domain, axis = outputs.domain, outputs.domain.axes[j]
        if np.isnan(points[:, j]).any():
            raise ValueError(f"A row to mark has no value of {axis.key!r}. Pass another column=.")
        grid = np.union1d(axis.levels or np.linspace(axis.low, axis.high, GRID_SIZE), points[:, j])
        bases = points[:1] if multipliers is None else points
        if not len(bases):
            bases = domain.at(np.full((1, len(domain.axes)), 0.5))
        lines = np.repeat(bases[:, None], len(grid), axis=1)
        lines[:, :, j] = grid
        heights = _heights(requirement, outputs, lines.reshape(-1, len(domain.axes)))
        heights = heights.reshape(len(bases), len(grid), -1)
        line = np.arange(len(points)) % len(bases)
        marked = heights[line, np.searchsorted(grid, points[:, j])]
        limits = requirement._range() if isinstance(requirement, Bounded) else ()
        n_outputs = heights.shape[2]
        return cls(
            grid,
            heights.transpose(0, 2, 1).reshape(-1, len(grid)),
            np.column_stack([np.repeat(points[:, j], n_outputs), marked.ravel()]),
            multipliers=None if multipliers is None else np.repeat(multipliers, n_outputs),
            xlabel=axis.key if isinstance(axis.key, str) else f"Column {axis.key}",
            ylabel=_quantity(requirement, outputs),
            categories=axis.allowed or None,
            limits=tuple(filter(np.isfinite, limits)),
            title=title,
        )

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw the curves and the marks.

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
        marker = "" if self.categories is None else "."
        self.lines_ = ax.plot(self.grid, self.curves.T, color="C0", linewidth=1, marker=marker)
        if self.multipliers is None:
            name, colour, areas = "counterexample", "C3", np.full(len(self.marks), 40.0)
        else:
            name, colour = "binding points, sized by multiplier", "C1"
            areas = 10 + 110 * self.multipliers / self.multipliers.max(initial=1e-300)
        self.scatter_ = ax.scatter(self.marks[:, 0], self.marks[:, 1], areas, colour, zorder=3)
        entries: dict[Any, str] = {self.lines_[0]: "model"}
        if len(self.marks):
            entries[self.scatter_] = name
        guides = [ax.axhline(limit, **GUIDE_LINE) for limit in self.limits]
        entries.update(dict.fromkeys(guides[:1], "bound"))
        if self.categories is not None and len(self.categories) == len(self.grid) <= 30:
            ax.set_xticks(self.grid, [short_label(c, 6) for c in self.categories], **PLAIN_TEXT)
        ax.set_xlabel(self.xlabel, **PLAIN_TEXT)
        ax.set_ylabel(self.ylabel, **PLAIN_TEXT)
        if self.multipliers is not None:  # A counterexample must stay in sight, however small.
            ax.set_ylim(steady(ax.get_ylim(), 1e-6), auto=None)
        self._legend(entries, self.title, ncols=3, **ABOVE)
        return self


def _named(estimator: Any, name: str) -> Requirement:
    constraints = getattr(estimator, "constraints", None) or {}
    names = [key for key, value in constraints.items() if isinstance(value, Requirement)]
    if name not in names:
        raise ValueError(f"The estimator's requirements on a domain are {names}; got {name!r}.")
    return constraints[name]


def _axis(requirement: Requirement, domain: Domain, column: Any) -> int:
    if hasattr(requirement, "column"):
        if column is not None:
            raise ValueError(f"column is for Bounded. {requirement!r} is drawn along its own.")
        return domain.axis(requirement.column)
    return int(np.argmax(domain.high > domain.low)) if column is None else domain.axis(column)


def _binding(domain: Domain, result: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the points with the largest positive multipliers, and those."""
    if result is None or not np.any(np.asarray(result.dual_coef_) > 0):
        return np.empty((0, len(domain.axes))), np.empty(0)
    points, multipliers = domain.points(result.points_), np.asarray(result.dual_coef_)
    # The domain to draw may be narrower than that of the fit.
    inside = np.all([a.contains(x) for a, x in zip(domain.axes, points.T, strict=True)], axis=0)
    order = np.argsort(-multipliers, kind="stable")
    order = order[(inside & (multipliers > 0))[order]][:MOST_CURVES]
    return points[order], multipliers[order]


def _heights(requirement: Requirement, outputs: Outputs, points: np.ndarray) -> np.ndarray:
    """Return what the requirement is about, with a column for each target or rival class."""
    quantities = outputs.response.quantities(requirement.label, type(requirement).__name__)
    heights = outputs.evaluate(points) @ np.transpose([each.weights for each in quantities])
    return outputs.response.link.predictions(heights) if requirement._is_linked else heights


def _quantity(requirement: Requirement, outputs: Outputs) -> str:
    response = outputs.response
    if requirement._is_linked or not response.labels:
        return response.noun(linked=requirement._is_linked).capitalize()
    name = "Log odds" if outputs.method == "predict_proba" else "Decision function"
    rivals = ", against each other class" if len(response.labels) > 2 else ""
    label = response.labels[response.position(requirement.label, type(requirement).__name__)]
    return f"{name} for {label!r}{rivals}"
