"""A scorecard, with one panel for each column."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from skeverywhere._table.values import column_words, is_missing
from skeverywhere._verify.response import Response
from skeverywhere.inspection._displays.base import GUIDE_LINE, PLAIN_TEXT, Display, short_label
from skeverywhere.inspection.real_rows import points_of
from skeverywhere.inspection.scorecard import Scorecard

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

N_STEPS, N_BINS, MOST_TICKS, MOST_PANELS = 200, 30, 25, 64


class EffectDisplay(Display):
    """Each column's effect on a linear or spline model, in raw units and labels.

    Grey bars show where the rows lie, and orange marks where a requirement binds. A missing value
    stands to the right of the others. A pair of columns gets a heat map.

    Parameters
    ----------
    effects : DataFrame
        As :func:`effects` returns them. Interactions of more than two columns are not drawn.
    levels : sequence, default=()
        The columns whose values are levels, which stand apart. The others get a curve.
    rows : dict of {column: (ndarray, ndarray)}, default=None
        Values, and the share of the rows at or around each.
    binding : dict of {column: list}, default=None
        The values at which a requirement binds.
    ylabel : str, default="Effect"
        The name of the vertical axes.

    Attributes
    ----------
    axes_ : ndarray of matplotlib.axes.Axes
        The panels, in order.
    ax_ : matplotlib.axes.Axes
        The first.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import EffectDisplay
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = PointwiseConstrainedRegressor(None, model="spline").fit(X, y)
    >>> display = EffectDisplay.from_estimator(model, X, columns=["age", "bmi"])
    >>> [ax.get_xlabel() for ax in display.axes_]
    ['age', 'bmi']
    """

    def __init__(
        self,
        effects: "pandas.DataFrame",
        *,
        levels: Sequence[Any] = (),
        rows: Mapping[Any, tuple[Sequence[Any], np.ndarray]] | None = None,
        binding: Mapping[Any, Sequence[Any]] | None = None,
        ylabel: str = "Effect",
    ) -> None:
        self.effects = effects
        self.levels = levels
        self.rows = rows
        self.binding = binding
        self.ylabel = ylabel

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        *,
        columns: Sequence[Any] | None = None,
        ax: "Axes | Sequence[Axes] | None" = None,
    ) -> Self:
        """Compute the effects, and plot them.

        Parameters
        ----------
        estimator : estimator
            As in :func:`effects`.
        X : array-like or DataFrame of shape (n_samples, n_features), default=None
            The rows whose density to show. A model does not keep its training rows.
        columns : list of str or int, default=None
            The columns to draw, with the pairs among them. None draws all.
        ax : matplotlib.axes.Axes or a list of them, default=None
            Where to draw: one for each panel. None makes a figure.

        Returns
        -------
        EffectDisplay
            The display, drawn.
        """
        cls._pyplot()
        card = Scorecard(estimator)
        domain, binding = card.domain, card.binding()

        def grid(j: int, group: tuple[int, ...]) -> np.ndarray:
            axis = domain.axes[j]
            if axis.levels is not None or len(group) > 2:
                return card.knots(j)
            if len(group) == 2:
                return np.unique(np.linspace(axis.low, axis.high, N_BINS))
            knots = card.knots(j)  # They are close where the rows are.
            steps = np.interp(np.linspace(0, len(knots) - 1, N_STEPS), range(len(knots)), knots)
            return np.union1d(steps, binding.get(j, knots))

        chosen = range(len(domain.axes)) if columns is None else list(map(domain.axis, columns))
        if not 0 < len(chosen := [j for j in chosen if j in card.columns.sources]) <= MOST_PANELS:
            raise ValueError(
                f"Pass columns=, with 1 to {MOST_PANELS} of those that the model reads."
            )
        points = None if X is None else points_of(domain, X, chosen)
        return cls(
            card.frame(grid, chosen),
            levels=[axis.key for axis in domain.axes if axis.levels is not None],
            rows=None if points is None else _densities(card, points, chosen),
            binding={domain.keys[j]: card.values(j, x) for j, x in binding.items()},
            ylabel=f"Effect on the {_output(card)}",
        ).plot(ax)

    def plot(self, ax: "Axes | Sequence[Axes] | None" = None) -> Self:
        """Draw the panels.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or a list of them, default=None
            Where to draw: one for each panel. None makes a figure.

        Returns
        -------
        self
            The display.
        """
        parts: dict[Any, dict[Any, dict[Any, float]]] = {}  # By column, output and value.
        for row in self.effects.to_dict("records"):
            cells = parts.setdefault(row["column"], {}).setdefault(row.get("output"), {})
            cells[_key(row["value"])] = row["effect"]
        mains = {key: part for key, part in parts.items() if not isinstance(key, tuple)}
        pairs = [key for key in parts if key not in mains and len(key) == 2]
        maps = [(key, *each) for key in pairs for each in parts[key].items()]
        self.axes_ = self._panels(ax, len(mains) + len(maps))
        self._open(self.axes_[0])
        for panel, (column, outputs) in zip(self.axes_, mains.items(), strict=False):
            self._curves(panel, column, outputs)
        for panel, each in zip(self.axes_[len(mains) :], maps, strict=True):
            self._heat_map(panel, *each)
        for panel in self.axes_[1 : len(mains)]:  # So that the columns can be compared.
            panel.sharey(self.ax_)
        self.ax_.autoscale(axis="y")
        if len(outputs := next(iter(mains.values()))) > 1:
            self._legend(dict(zip(self.ax_.lines, map(str, outputs), strict=False)))
        self.figure_.supylabel(self.ylabel, fontsize="medium", **PLAIN_TEXT)
        return self

    def _panels(self, ax: Any, n: int) -> np.ndarray:
        if ax is not None:
            if len(given := np.ravel(ax)) != n:
                raise ValueError(f"There are {n} panels to draw, and ax has {len(given)}.")
            return given
        across = min(n, max(math.ceil(math.sqrt(n)), 3))
        down = math.ceil(n / across)
        figure = self._pyplot().figure(figsize=(3.2 * across, 2.6 * down), layout="constrained")
        return np.array([figure.add_subplot(down, across, k + 1) for k in range(n)])

    def _places(self, axis: Any, column: Any, values: Sequence[Any]) -> dict[Any, float]:
        """Put values along a matplotlib axis, and name them there. None is the missing value."""
        known = [value for value in dict.fromkeys(values) if value is not None]
        axis.set_label_text(column_words(column), **PLAIN_TEXT)
        if column in self.levels:
            places = {value: float(k) for k, value in enumerate(known)}
            ticks = {places[v]: short_label(v, 6) for v in known[:: 1 + len(known) // MOST_TICKS]}
            end = float(len(known))
        else:
            places, low, high = {value: value for value in known}, known[0], known[-1]
            locator = self._pyplot().MaxNLocator(4)
            inside = (x for x in locator.tick_values(low, high) if low <= x <= high)
            ticks, end = {x: f"{x:.10g}" for x in inside}, high + ((high - low) / 4 or 1.0)
        if None in values:
            places[None], ticks[end] = end, "missing"
        is_crowded = axis.axis_name == "x" and sum(map(len, ticks.values())) > 22
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axis.set_ticks(list(ticks), list(ticks.values()), fontsize="small", **slant, **PLAIN_TEXT)
        return places

    def _curves(self, ax: "Axes", column: Any, outputs: dict[Any, dict[Any, float]]) -> None:
        places = self._places(ax.xaxis, column, list(next(iter(outputs.values()))))
        bound = (self.binding or {}).get(column, ())
        for k, cells in enumerate(outputs.values()):
            x, y = np.array([(places[v], h) for v, h in cells.items() if v is not None]).T
            ax.plot(x, y, "o" if column in self.levels or len(x) == 1 else "-", color=f"C{k}")
            if None in cells:
                ax.scatter(places[None], cells[None], marker="D", color=f"C{k}", zorder=3)
            if marks := [(places[v], cells[v]) for v in bound if v in cells]:
                x, y = np.transpose(marks)
                ax.scatter(x, y, 90, "darkorange", marker="|", zorder=4)
        ax.axhline(0, **GUIDE_LINE)
        if column in (self.rows or {}):
            values, shares = (self.rows or {})[column]
            x = np.array([places.get(_key(value), value) for value in values], dtype=float)
            width = 0.6 if column in self.levels else np.diff(x).min(initial=np.ptp(x) or 1.0)
            heights = 0.25 * shares / (shares.max() or 1.0)
            ax.bar(x, heights, width, color="0.85", transform=ax.get_xaxis_transform(), zorder=0)

    def _heat_map(self, ax: "Axes", pair: Any, output: Any, cells: dict[Any, float]) -> None:
        sides = zip((ax.xaxis, ax.yaxis), pair, zip(*cells, strict=True), strict=True)
        across, up = (self._places(*side) for side in sides)
        heights = np.array([[cells[a, b] for a in across] for b in up])
        most = abs(heights).max() or 1.0
        colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -most, "vmax": most}
        places = list(across.values()), list(up.values())
        ax.figure.colorbar(ax.pcolormesh(*places, heights, shading="nearest", **colours), ax=ax)
        ax.set_title("" if output is None else str(output), **PLAIN_TEXT)


def _key(value: Any) -> Any:
    """Return a value that equals itself."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    return None if is_missing(value) else value


def _output(card: Scorecard) -> str:
    response = Response.of(card.result.task)
    if len(response.labels) == 2:
        return f"{response.score} of class {response.labels[1]!r}"
    return "logit" if response.labels else response.noun(linked=False)


def _densities(
    card: Scorecard, points: np.ndarray, chosen: Sequence[int]
) -> dict[Any, tuple[Sequence[Any], np.ndarray]]:
    found: dict[Any, tuple[Sequence[Any], np.ndarray]] = {}
    for j, x in zip(chosen, points.T, strict=True):
        axis = card.domain.axes[j]
        if axis.levels is None:
            counts, edges = np.histogram(x[~np.isnan(x)], N_BINS, (axis.low, axis.high))
            places = (edges[1:] + edges[:-1]) / 2
        else:
            counts = (x[:, None] == (places := np.array(axis.levels))).sum(axis=0)
        if axis.missing:
            places, counts = np.append(places, np.nan), np.append(counts, np.isnan(x).sum())
        found[axis.key] = card.values(j, places), counts / len(x)
    return found
