"""The record of what a function has done with a placeholder."""

import math
from typing import Any, NoReturn

import numpy as np

from skeverywhere._forms.formula.steps import COLUMN, NUMBER, OPERATIONS, RAISE, Formula, Step

MOST_STEPS, LARGEST_POWER = 2000, 2**20
OVERWRITTEN = "an array that was overwritten under another name"
ON_CONDITIONS = {  # What these mean if every operand is a boolean.
    "invert": "logical_not",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "not_equal",
    "multiply": "logical_and",
}


class Tape:
    """Steps, each of which is known by its position. None is recorded twice."""

    def __init__(self) -> None:
        self.refusal, self.is_open = "", True
        self._steps: list[Step] = []
        self._positions: dict[Step, int] = {}
        self._borrowed: list[tuple[np.ndarray, np.ndarray, set[int]]] = []

    def refuse(self, what: str) -> NoReturn:
        self.refusal = self.refusal or what
        raise TypeError(f"A proof cannot follow {what}.")

    def column(self, j: int) -> int:
        return self._record(Step(COLUMN, number=j))

    def number(self, value: Any) -> int:
        if not isinstance(value, int | float | np.integer | np.float32 | np.bool_):
            self.refuse(f"a value of type {type(value).__name__}")
        if math.isnan(value):
            self.refuse(f"NaN, or {OVERWRITTEN}")
        position = self._record(Step(NUMBER, number=float(value)))
        return self._condition(position) if isinstance(value, bool | np.bool_) else position

    def apply(self, name: str, *operands: int) -> int:
        are_conditions = all(map(self.is_condition, operands))
        name = ON_CONDITIONS.get(name, name) if are_conditions else name
        if name not in OPERATIONS:
            self.refuse(name)
        operation, last = OPERATIONS[name], self._steps[operands[-1]]
        # NumPy adds booleans without carrying, and takes their functions in half precision.
        if are_conditions and not operation.is_condition:
            self.refuse(f"{name} of booleans")
        if name == "power" and last.name == NUMBER and abs(last.number) <= LARGEST_POWER:
            return self._record(Step(RAISE, operands[:1], last.number))
        n = operation.n_conditions
        return self._record(Step(name, (*map(self._condition, operands[:n]), *operands[n:])))

    def is_condition(self, position: int) -> bool:
        name = self._steps[position].name
        return name in OPERATIONS and OPERATIONS[name].is_condition

    def borrow(self, array: np.ndarray, positions: set[int]) -> None:
        """Spoil an array of numbers that should have received these steps, until the end."""
        if array.dtype != np.float64:
            self.refuse(f"a result that is stored as {array.dtype}")
        self._borrowed.append((array, array.copy(), positions))
        array[...] = np.nan

    def close(self) -> None:
        self.is_open = False
        for array, values, _ in reversed(self._borrowed):
            array[...] = values

    def formula(self, last: int) -> Formula:
        """Return the steps that lead to one."""
        needed = {last}
        for i in range(last, -1, -1):
            needed.update(self._steps[i].operands if i in needed else ())
        # A comparison or `nansum` makes numbers of a spoiled array, and so loses those steps.
        if any(needed.isdisjoint(positions) for *_, positions in self._borrowed):
            self.refuse(OVERWRITTEN)
        new = {old: i for i, old in enumerate(sorted(needed))}
        steps = (self._steps[old] for old in new)
        return Formula(tuple(s._replace(operands=tuple(new[j] for j in s.operands)) for s in steps))

    def _record(self, step: Step) -> int:
        if step not in self._positions:
            if len(self._steps) == MOST_STEPS:
                self.refuse(f"more than {MOST_STEPS:,} operations")
            self._positions[step] = len(self._steps)
            self._steps.append(step)
        return self._positions[step]

    def _condition(self, position: int) -> int:
        if self.is_condition(position):
            return position
        return self.apply("not_equal", position, self.number(0))
