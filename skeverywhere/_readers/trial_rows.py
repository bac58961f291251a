"""A few rows that show how steps move each input, given that it depends on one column at most."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._forms.claim import CONSTANT, Readout
from skeverywhere._table.domain import Domain

N_CHECKS = 16  # Points inside the domain, at which a readout must match the steps.
TO_HIGH, TO_MISSING, TO_LEVELS = 0, 1, 2  # The rounds. Each further level has one more.


class Round(NamedTuple):
    """Rows in which axes leave the corner together. Row b moves those whose number has bit b."""

    axes: np.ndarray  # Numbered from 1.
    rows: slice


class Moves(NamedTuple):
    """The axis that moves each column of a table of the trial rows in one round, and how far."""

    sources: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class TrialRows:
    """The lowest corner, rounds of steps away from it, and then points inside.

    A round takes as many rows as its number of axes has bits, so a wide table needs few.
    """

    domain: Domain
    points: np.ndarray
    rounds: list[Round]

    @classmethod
    def of(cls, domain: Domain, dropped: Container[int] = ()) -> Self:
        """The levels of `dropped` axes are not tried, since an id has one for each row."""
        parts = [corner := domain.low[None]]
        rounds: list[Round] = []
        for targets in _targets(domain, dropped):
            axes, start = np.array(list(targets), dtype=int), rounds[-1].rows.stop if rounds else 1
            bits = np.arange(max(len(axes).bit_length(), 1))[:, None]
            rows = np.tile(corner, (len(bits), 1))
            moves = (np.arange(1, len(axes) + 1) >> bits) & 1
            rows[:, axes] = np.where(moves, list(targets.values()), corner[:, axes])
            parts.append(rows)
            rounds.append(Round(axes, slice(start, start + len(rows))))
        inside = domain.at(np.random.default_rng(0).random((N_CHECKS, len(domain.axes))))
        return cls(domain, np.vstack([*parts, inside]), rounds)

    def moves(self, values: np.ndarray, turn: int) -> Moves:
        axes, rows = self.rounds[turn]
        moved = (values[rows] != values[0]) & ~(np.isnan(values[rows]) & np.isnan(values[0]))
        numbers = (1 << np.arange(len(moved))) @ moved
        ends = values[rows][moved.argmax(axis=0), np.arange(len(numbers))]
        return Moves(np.append(CONSTANT, axes)[numbers], np.where(numbers, ends - values[0], 0.0))

    def moving(self, values: np.ndarray, turn: int) -> list[int]:
        """Return the axes that move any column in a round."""
        return sorted(set(self.moves(values, turn).sources.tolist()) - {CONSTANT})

    def sources(self, values: np.ndarray) -> np.ndarray:
        """Return the axis that each column depends on."""
        return np.max([self.moves(values, k).sources for k in range(len(self.rounds))], axis=0)

    def spans(self, values: np.ndarray) -> np.ndarray:
        """Return how far each column moves over an interval."""
        return np.nan_to_num(abs(self.moves(values, TO_HIGH).offsets), posinf=np.inf)

    def readout(
        self, values: np.ndarray, sources: np.ndarray, spelled: dict[int, list], error: float
    ) -> Readout:
        """`spelled` has an axis's offsets at other missing values than the trial rows hold."""
        offsets = np.array([self.moves(values, k).offsets for k in range(len(self.rounds))])
        widths = (self.domain.high - self.domain.low)[sources]
        slopes = offsets[TO_HIGH] / np.where(widths > 0, widths, 1.0)
        readout = Readout(values[0], sources, slopes, {}, {}, error)
        for j, axis in enumerate(self.domain.axes):
            if axis.levels is not None:
                steps = offsets[TO_LEVELS : TO_LEVELS + len(axis.levels) - 1, readout.inputs(j)]
                readout.tables[j] = np.zeros((len(axis.levels), steps.shape[1]))
                readout.tables[j][1 : 1 + len(steps)] = steps
            if axis.missing:
                every = np.array([offsets[TO_MISSING], *spelled.get(j, ())])
                readout.missing[j] = every[:, readout.inputs(j)]
        return readout

    def confirm(self, readout: Readout, values: np.ndarray) -> bool:
        """Check the points inside, which show a step that works in single precision."""
        expected = readout.at(self.domain, self.points[-N_CHECKS:])
        slack = readout.error * self.spans(values) + 4 * EPS * (abs(expected) + abs(readout.base))
        return bool((abs(values[-N_CHECKS:] - expected) <= slack).all())


def _targets(domain: Domain, dropped: Container[int]) -> Iterator[dict[int, float]]:
    """Yield the coordinate that each axis of a round moves to."""
    axes = list(enumerate(domain.axes))
    yield {j: axis.high for j, axis in axes if axis.levels is None}
    yield {j: np.nan for j, axis in axes if axis.missing}
    left, k = {j: axis.levels or () for j, axis in axes if j not in dropped}, 1
    while left := {j: levels for j, levels in left.items() if len(levels) > k}:
        yield {j: levels[k] for j, levels in left.items()}
        k += 1
