"""How far a fitted model must move for few rows to miss, and what is known of it then."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.digits import EPS
from skeverywhere._core.problem import Function, Solution, output_cache
from skeverywhere._core.sample import Sample
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._core.verdict import Verdict
from skeverywhere._fitting.fitter import Fitter
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.solved import OnDomain, Solved
from skeverywhere._impose.rescaling import UNBOUNDED

MARGIN = 1e-10  # Of the outputs' spread. Another batch may round a row at the limit the other way.


class Miss(NamedTuple):
    """An error of more than `tolerance` on one side."""

    tolerance: float
    side: str

    @property
    def sign(self) -> float:
        """The direction in which a prediction gets safer."""
        return 1.0 if self.side == "under" else -1.0

    @torch_defaults()
    def least_shift(self, fit: Result, sample: Sample, n_allowed: int) -> float:
        """Return the shift of f, zero or towards safety, after which so many rows miss at most.

        It is infinite if a clip keeps more rows than that out of reach.
        """
        function: Any = fit.function
        if self.n_missed(fit, function, sample) <= n_allowed:
            return 0.0
        low, high = sorted(self.sign * end for end in function.output_range)
        free = function if function.output_range == UNBOUNDED else function.clipped(UNBOUNDED)
        outputs = self.sign * free.outputs(sample.rows)[:, 0]
        edges = self.sign * fit.task.link.outputs(sample.targets - self.sign * self.tolerance)
        needs = np.select([edges > high, edges <= low], [math.inf, -math.inf], edges - outputs)
        need = np.sort(needs)[-1 - n_allowed]  # NaN sorts last, as a miss.
        step = MARGIN * fit.task.spread + 16 * EPS * np.nanmax(abs(outputs))
        # Terms that cancel round by more than that, so misses are counted as `predict` has them.
        while math.isfinite(shift := self.sign * float(np.maximum(need, 0) + step)):
            if self.n_missed(fit, function.shifted(shift), sample) <= n_allowed:
                return shift
            step *= 16
        return self.sign * math.inf

    @torch_defaults()
    def n_missed(self, fit: Result, function: Function, sample: Sample) -> int:
        errors = sample.term(fit.bounded_loss).errors(output_cache(function))
        return len(sample) - int((errors <= self.tolerance).sum())


@torch_defaults()
def shifted_loss(fit: Result, shift: float, sample: Sample) -> float:
    if math.isinf(shift):
        return math.inf
    function: Any = fit.function
    return sample.term(fit.task.loss).losses(output_cache(function.shifted(shift))).mean().item()


@torch_defaults()
def shifted_result(
    fitter: Fitter, fit: Result, shift: float, tolerance: float, verdicts: Mapping[str, Verdict]
) -> Result:
    """Certify a fit anew after a shift, without the optimum's multipliers or lower bound."""
    function: Any = fit.function
    solution = Solution(function.shifted(shift), {}, fit.n_iter, advice=fit.warning or None)
    nowhere = {
        name: Bunch(**{key: values[:0] for key, values in fit.by_constraint[name].items()})
        for name in verdicts
    }
    problem, found = fitter.rows.problem(tolerance, fit.gamma), OnDomain(verdicts, nowhere)
    solved = Solved(tolerance, tolerance, fit.gamma, problem, solution, dict(fit.history), found)
    return replace(fitter.result(solved), is_shifted=True)
