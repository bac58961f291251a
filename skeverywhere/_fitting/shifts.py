"""`Monotonic` in a linear model, where a `Shift` adds the same amount to every row's output.

The first row then stands for all, and no transform copies the rows.
"""

from dataclasses import replace
from functools import cached_property
from numbers import Real

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._core.objective import violations
from skeverywhere._core.problem import Function, Term, output_cache
from skeverywhere._core.rows import CPU, DenseRows, blocks
from skeverywhere._core.sample import Sample
from skeverywhere._models.linear import LinearFunction
from skeverywhere.constraints import Constraint, Monotonic
from skeverywhere.transforms import Shift

FEWEST_ENTRIES = 1_000_000  # In the copies that it saves.
SHORTEST_STEP = 1e-6  # Of a column's size. Rounding makes shorter ones differ between rows.


class EqualSteps:
    """The training rows of a plain linear model, as its constraints may see them."""

    def __init__(self, train: Sample) -> None:
        self._train = train

    @cached_property
    def first(self) -> Sample:
        train = self._train
        weight = train.weight.sum(dim=0, keepdim=True)
        return replace(train.subset(np.zeros(1, dtype=int)), weight=weight)

    @cached_property
    def _sizes(self) -> np.ndarray:
        rows = self._train.rows
        sizes = (rows.take(block, CPU).abs().amax(dim=0) for block in blocks(*rows.data.shape))
        return np.max([size.numpy() for size in sizes], axis=0)

    def suit(self, constraint: Constraint) -> bool:
        rows, shifts = self._train.rows, constraint._transforms
        if type(constraint) is not Monotonic or constraint._has_own_rows:
            return False
        if not isinstance(rows, DenseRows) or rows.data.size * len(shifts) < FEWEST_ENTRIES:
            return False
        if not all(type(each) is Shift and isinstance(each.by, Real) for each in shifts):
            return False
        steps = (self._step(term) for term in constraint._terms(self.first))
        return all((step > SHORTEST_STEP * self._sizes).any() for step in steps)

    def violations(
        self, constraint: Monotonic, part: int, term: Term, function: Function
    ) -> np.ndarray:
        """Return every row's violation. They are computed only if rounding could cause one."""
        assert isinstance(function, LinearFunction)
        sums = np.abs(function.coef) @ (self._sizes + self._step(term)) + np.abs(function.intercept)
        rounding = 4 * (len(self._sizes) + 2) * EPS * sums.max()
        if term.errors(output_cache(function)) < -rounding:
            return np.broadcast_to(0.0, len(self._train))
        alone = Monotonic(constraint._transforms[part], label=constraint.label)
        return violations(alone._terms(self._train)[0], output_cache(function))

    @staticmethod
    def _step(term: Term) -> np.ndarray:
        (_, moved), (_, row) = term.inputs
        return np.abs(moved.data[0] - row.data[0].astype(float))
