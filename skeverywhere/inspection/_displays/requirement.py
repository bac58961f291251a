"""The model's curve through the rows that refute a requirement, or where it binds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from skeverywhere._estimators.unwrap import innermost
from skeverywhere._readers.steps import transformed
from skeverywhere._table.domain import Domain
from skeverywhere._verify.breaches import survey, within
from skeverywhere._verify.probes.base import Probe
from skeverywhere.box import Box
from skeverywhere.inspection._displays.base import (
    ABOVE,
    GUIDE_LINE,
    PLAIN_TEXT,
    Display,
    short_label,
    steady,
)
from skeverywhere.inspection.real_rows import completed, points_of, some_inside, widened
from skeverywhere.inspection.wording import described
from skeverywhere.requirements import Bounded, Requirement
from skeverywhere.verification import Outputs, outputs_of, verify

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_CURVES, MOST_COLUMNS = 10, 100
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
    missing_at : float, default=None
        The place beyond `grid` of the marks that have no value of the column.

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

    missing_at: float | None = None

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
        missing_at: float | None = None,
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
        self.missing_at = missing_at

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        constraint: Requirement | str,
        domain: Box | None = None,
        *,
        X: Any = None,
        column: Any = None,
        max_evaluations: int | None = None,
        random_state: Any = 0,
        ax: "Axes | None" = None,
    ) -> Self:
        """Verify a requirement, and plot the outcome.

        Without a refutation, it draws the ten binding points with the largest multipliers.
        Without those either, it draws the model through five rows of `X`, or else through the
        middle of the domain.

        Parameters
        ----------
        estimator, domain
            As in :func:`verify`.
        constraint : requirement or str
            As in :func:`verify`, or the name of one among the estimator's `constraints`. A name
            is drawn in the columns that the last step of a Pipeline receives.
        X : array-like or DataFrame of shape (n_samples, n_features), default=None
            Real rows. A refutation is drawn through the one that it affects most, as in
            :func:`~skeverywhere.audit`. They also complete the domain, as they do there.
        column : str or int, default=None
            The column to draw along, where the requirement names none or several. None takes the
            first that varies, or with `X` the one between whose ends the model moves most.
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
            steps, estimator = innermost(estimator)
            X = X if X is None else transformed(steps, X)
        requirement = _named(estimator, constraint) if isinstance(constraint, str) else constraint
        domain = domain if X is None else completed(estimator, domain, X)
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
        if verdict.status == "refuted" and X is not None:
            outputs = outputs_of(estimator, requirement, widened(estimator, domain, X))
        probes = [] if requirement._is_record else requirement._probes(*outputs[:2])
        if verdict.status == "refuted":
            points, multipliers = outputs.domain.points(verdict.rows), None
            if X is not None:
                found = survey(probes, outputs.evaluate, points_of(outputs.domain, X), points)
                points = points if found.stencil is None else found.stencil
        else:
            points, multipliers = _binding(outputs.domain, result)
        bases = points
        if not len(points) and X is not None:
            bases = some_inside(outputs.domain, points_of(outputs.domain, X))
        among = 1 if X is None else MOST_COLUMNS
        j = axis_to_draw(requirement, probes, outputs, bases, column, among)
        display = cls._through(requirement, outputs, j, bases, points, multipliers)
        name = f"{constraint}: " if isinstance(constraint, str) else ""
        display.title = f"{name}{described(requirement)}, {verdict.status}"
        return display.plot(ax)

    @classmethod
    def _through(
        cls,
        requirement: Requirement,
        outputs: Outputs,
        j: int,
        bases: np.ndarray,
        points: np.ndarray,
        multipliers: np.ndarray | None,
    ) -> Self:
        """Return the curves along a column through `bases`, with `points` marked, undrawn."""
        domain, axis = outputs.domain, outputs.domain.axes[j]
        places, is_missing = points[:, j], np.isnan(points[:, j])
        grid = np.linspace(axis.low, axis.high, GRID_SIZE)
        grid = np.union1d(axis.levels or grid, places[~is_missing])
        lines = np.repeat(_distinct(_or_middle(domain, bases), j)[:, None], len(grid), axis=1)
        lines[:, :, j] = grid
        heights = _heights(requirement, outputs, np.vstack([*lines, points]))
        curves, marked = np.split(heights, [len(heights) - len(points)])
        n_outputs = heights.shape[1]
        missing_at = axis.high + ((axis.high - axis.low) / min(len(grid), 6) or 1.0)
        limits = requirement._range() if isinstance(requirement, Bounded) else ()
        places = np.where(is_missing, missing_at, places)
        return cls(
            grid,
            curves.reshape(len(lines), len(grid), -1).transpose(0, 2, 1).reshape(-1, len(grid)),
            np.column_stack([np.repeat(places, n_outputs), marked.ravel()]),
            multipliers=None if multipliers is None else np.repeat(multipliers, n_outputs),
            xlabel=axis.key if isinstance(axis.key, str) else f"Column {axis.key}",
            ylabel=_quantity(requirement, outputs),
            categories=axis.allowed or None,
            limits=tuple(filter(np.isfinite, limits)),
            missing_at=missing_at if is_missing.any() else None,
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
        if self.missing_at is not None:
            ax.set_xticks([self.missing_at], ["missing"], minor=True)
            ax.xaxis.remove_overlapping_locs = False
            ax.tick_params("x", which="minor", pad=14)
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


def _or_middle(domain: Domain, bases: np.ndarray) -> np.ndarray:
    return bases if len(bases) else domain.at(np.full((1, len(domain.axes)), 0.5))


def _distinct(points: np.ndarray, j: int) -> np.ndarray:
    """Keep one of the points that differ in column j alone."""
    return np.array(list({np.delete(point, j).tobytes(): point for point in points}.values()))


def axis_to_draw(
    requirement: Requirement,
    probes: Sequence[Probe],
    outputs: Outputs,
    bases: np.ndarray,
    column: Any = None,
    among: int = MOST_COLUMNS,
) -> int:
    """Choose the column to draw along: of the first few, the one that moves the model most."""
    domain = outputs.domain
    own = list(probes[0].varied) if probes else []
    if column is not None:
        if own and domain.axis(column) not in own:
            raise ValueError(f"column is for Bounded. {requirement!r} is drawn along its own.")
        return domain.axis(column)
    choices = (own or np.flatnonzero(domain.high > domain.low).tolist() or [0])[:among]
    ends = np.tile(_or_middle(domain, bases)[0], (2, len(choices), 1))
    ends[:, range(len(choices)), choices] = domain.low[choices], domain.high[choices]
    low, high = np.split(_heights(requirement, outputs, np.concatenate(ends)), 2)
    return choices[abs(high - low).max(axis=1).argmax()]


def _binding(domain: Domain, result: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the points with the largest positive multipliers, and those."""
    if result is None or not np.any(np.asarray(result.dual_coef_) > 0):
        return np.empty((0, len(domain.axes))), np.empty(0)
    points, multipliers = domain.points(result.points_), np.asarray(result.dual_coef_)
    # The domain to draw may be narrower than that of the fit.
    inside = within(domain, points)
    order = np.argsort(-multipliers, kind="stable")
    order = order[(inside & (multipliers > 0))[order]][:MOST_CURVES]
    return points[order], multipliers[order]


def _heights(requirement: Requirement, outputs: Outputs, points: np.ndarray) -> np.ndarray:
    """Return what the requirement is about, with a column for each target or rival class."""
    quantities = requirement._quantities(outputs.response)
    heights = outputs.evaluate(points) @ np.transpose([each.weights for each in quantities])
    return outputs.response.link.predictions(heights) if requirement._is_linked else heights


def _quantity(requirement: Requirement, outputs: Outputs) -> str:
    response = outputs.response
    if requirement._is_linked or response.are_probabilities or not response.labels:
        return response.noun(linked=requirement._is_linked).capitalize()
    if requirement.label is None and len(response.labels) > 2:
        return f"{response.score.capitalize()} of each class against each other class"
    rivals = ", against each other class" if len(response.labels) > 2 else ""
    label = response.labels[response.position(requirement.label, type(requirement).__name__)]
    return f"{response.score.capitalize()} for {label!r}{rivals}"
