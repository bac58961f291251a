"""Cuts each raw column into cells, within which no split tells two values apart.

An interval is cut in the inputs, not in the raw numbers. Rounding never reverses the order of two
numbers, so the cells include every one that a row can reach, however a scaler rounds.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.claim import Readout, Unsupported
from skeverywhere._forms.decision.nodes import Nodes
from skeverywhere._table.domain import Axis, Domain


class Cells(NamedTuple):
    """A column's cells: those of its values in rising order, and then its missing values."""

    first: np.ndarray  # The least coordinate in each, or NaN.
    last: np.ndarray
    inputs: np.ndarray  # (n_cells, the column's n_inputs), at some point of each.

    def take(self, index: np.ndarray | list[int]) -> "Cells":
        return Cells(*(field[index] for field in self))

    @property
    def present(self) -> "Cells":
        return self.take(~np.isnan(self.first))

    def example(self, k: int, share: float = 0.5) -> float:
        """Return a number of few digits in a cell, near a place in it."""
        first, last = float(self.first[k]), float(self.last[k])
        if not first < last:
            return first
        aim = first + share * (last - first)
        for digits in range(18):
            for step in (0, -1, 1):
                if first <= (number := round(aim + step / 10**digits, digits)) <= last:
                    return number + 0.0
        return first


class Columns:
    """The inputs that a domain's columns give one model, or those of several side by side."""

    def __init__(
        self, domain: Domain, readouts: Sequence[Readout], blanks: Mapping[int, tuple[float, float]]
    ) -> None:
        self.domain, self._blanks = domain, blanks
        self._error = max(readout.error for readout in readouts)
        # A constant input may count as one of any column.
        self.sources = np.concatenate([readout.sources for readout in readouts]).clip(min=0)
        self._moves = np.concatenate([readout.slopes != 0 for readout in readouts])
        values = list(map(landmarks, domain.axes))
        points = np.column_stack([np.resize(each, max(map(len, values))) for each in values])
        if not (known := [r.exactly(points) for r in readouts if r.exactly is not None]):
            raise Unsupported("the steps before the trees are known only up to rounding")
        self._known, self._readouts = np.hstack(known), readouts

    def splits(self, j: int, nodes: Nodes) -> np.ndarray:
        """Return the nodes that split a column."""
        return nodes.splits[self.sources[nodes.feature[nodes.splits]] == j]

    def cells(self, j: int, nodes: Nodes, splits: np.ndarray) -> Cells:
        """Return the cells that some splits on a column make."""
        axis, own = self.domain.axes[j], np.flatnonzero(self.sources == j)
        values = landmarks(axis)
        known = self._known[: len(values), own]
        if axis.levels is None:
            first, last, inputs = self._of_interval(axis, own, known[:2], nodes, splits)
        else:
            first = last = np.array(axis.levels)
            inputs = known[: len(first)]
        if axis.missing:
            inputs = np.vstack([inputs, known[-1:], self._respelled(j, own, known[-1])])
        first, last = (np.r_[x, [np.nan] * (len(inputs) - len(x))] for x in (first, last))
        inputs = inputs.copy()
        for i in self._blanks.keys() & own.tolist():
            x, (low, high) = inputs[:, np.searchsorted(own, i)], self._blanks[i]
            x[(low <= x) & (x <= high)] = np.nan
        return Cells(first, last, inputs)

    def by_input(
        self, j: int, cells: Cells, nodes: Nodes, splits: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each input's value in the cells, and the positions of the splits on it."""
        own, features = np.flatnonzero(self.sources == j), nodes.feature[splits]
        return [
            (cells.inputs[:, np.searchsorted(own, i)], np.flatnonzero(features == i))
            for i in np.unique(features)
        ]

    def goes_left(self, j: int, cells: Cells, nodes: Nodes, splits: np.ndarray) -> np.ndarray:
        """Return a table of shape (n_splits, n_cells)."""
        table = np.empty((len(splits), len(cells.first)), dtype=bool)
        for x, rows in self.by_input(j, cells, nodes, splits):
            table[rows] = x <= nodes.threshold[splits[rows], None]
            table[np.ix_(rows, np.isnan(x))] = nodes.missing_left[splits[rows], None]
            listed = x.tolist()
            for row in rows[nodes.has_categories[splits[rows]]].tolist():
                labels = set(nodes.categories[splits[row]])
                table[row] = [value in labels for value in listed]
        return table

    def _respelled(self, j: int, own: np.ndarray, usual: np.ndarray) -> np.ndarray:
        """Return the inputs at the other ways to write a missing value, which steps tell apart."""
        others = [readout.missing[j][1:] for readout in self._readouts]
        if not any(map(len, others)):
            return np.empty((0, len(own)))
        if len(self._readouts) > 1:
            key = self.domain.axes[j].key
            raise Unsupported(
                f"None and NaN differ in column {key!r}; an imputer would allow a proof"
            )
        (readout,), rows = self._readouts, np.tile(usual, (len(others[0]), 1))
        rows[:, readout.sources[own] == j] = readout.base[readout.inputs(j)] + others[0]
        return rows

    def _of_interval(
        self, axis: Axis, own: np.ndarray, ends: np.ndarray, nodes: Nodes, splits: np.ndarray
    ) -> Cells:
        # Inputs with the same ends are the same function of the column, and share their cuts.
        lines: dict[tuple[float, float], list[int]] = {}
        used = self._moves[own] & np.isin(own, nodes.feature[splits]) & (ends[0] != ends[1])
        for slot in np.flatnonzero(used).tolist():
            lines.setdefault((ends[0, slot], ends[1, slot]), []).append(slot)
        error = self._error * self.domain.is_narrow
        cuts = [
            _Cuts.of(axis, line, self._thresholds(axis, own[slots], nodes, splits), error)
            for line, slots in lines.items()
        ]
        owners = np.arange(len(cuts)).repeat([len(each.before) for each in cuts])
        before = np.concatenate([[], *(each.before for each in cuts)])
        after = np.concatenate([[], *(each.after for each in cuts)])
        order = np.argsort(before, kind="stable")
        owners, before, after = owners[order], before[order], after[order]
        slack = 4 * self._error * (axis.high - axis.low)
        if ((np.diff(owners) != 0) & (before[1:] - after[:-1] < slack)).any():
            raise Unsupported(
                f"column {axis.key!r} is scaled in two ways, and two thresholds on it are within "
                "rounding of each other; one scaler would allow a proof"
            )
        inputs = np.tile(ends[0], (len(order) + 1, 1))
        for k, (slots, each) in enumerate(zip(lines.values(), cuts, strict=True)):
            inputs[:, slots] = each.inputs[np.r_[0, np.cumsum(owners == k)], None]
        first, last = np.r_[axis.low, after], np.r_[before, axis.high]
        middle = np.r_[axis.low, (first[1:-1] + last[1:-1]) / 2, axis.high][: len(first)]
        first, last = (np.where(first <= last, x, middle) for x in (first, last))
        return Cells(first.clip(axis.low, axis.high), last.clip(axis.low, axis.high), inputs)

    def _thresholds(
        self, axis: Axis, inputs: np.ndarray, nodes: Nodes, splits: np.ndarray
    ) -> np.ndarray:
        splits = splits[np.isin(nodes.feature[splits], inputs)]
        if nodes.has_categories[splits].any():
            raise Unsupported(
                f"the trees take column {axis.key!r} for categories; a set of values for it in the "
                "domain would allow a proof"
            )
        blanks = np.reshape([self._blanks[i] for i in inputs if i in self._blanks], (-1, 2))
        edges = np.nextafter(blanks[:, 0], -np.inf), blanks[:, 1]
        return np.unique(np.concatenate([nodes.threshold[splits], *edges]))


class _Cuts(NamedTuple):
    """Where an input that moves with an interval crosses thresholds, as the column rises."""

    before: np.ndarray  # A coordinate just short of each crossing.
    after: np.ndarray
    inputs: np.ndarray  # The input before the first, and after each.

    @classmethod
    def of(cls, axis: Axis, ends: tuple[float, float], edges: np.ndarray, error: float) -> "_Cuts":
        (low, high), is_plain = sorted(ends), ends == (axis.low, axis.high)
        slack = error * (high - low) * (not is_plain)
        edges = edges[(low - slack <= edges) & (edges < high + slack)]
        inputs = np.append(edges, high + slack)
        if is_plain:
            return cls(edges, np.nextafter(edges, np.inf), inputs)
        rate = (axis.high - axis.low) / (ends[1] - ends[0])
        rounding = 8 * EPS * (abs(axis.low) + abs(axis.high) + abs(rate) * (abs(low) + abs(high)))
        step = 1 if rate > 0 else -1
        places = axis.low + (edges[::step] - ends[0]) * rate
        return cls(places - rounding, places + rounding, inputs[::step])


def landmarks(axis: Axis) -> list[float]:
    """Return the coordinates at which the steps are evaluated."""
    return [*(axis.levels or (axis.low, axis.high)), *[np.nan] * axis.missing]
