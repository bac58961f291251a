"""Fits to rows that a function has labelled, whose hard bound is the band around that function."""

import math
from dataclasses import replace
from typing import cast

from skeverywhere._fitting.fitter import Fitter
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.solved import Solved
from skeverywhere._impose.band import Band
from skeverywhere._impose.exchange import Exchange
from skeverywhere._impose.tightest_band import GREATEST_ROOM, SMALLEST_ROOM, TightestBand
from skeverywhere.tolerances import evaluate_tolerance, is_smallest, sized


class Follower:
    """Steers a fitter that has a requirement of this name to approximate a function."""

    def __init__(self, fitter: Fitter, name: str) -> None:
        exchange = cast(Exchange, fitter.method)
        (band,) = (each for each in exchange.impositions if each.name == name)
        assert isinstance(band, Band)
        self._fitter, self._exchange, self.band = fitter, exchange, band

    def can_follow(self, *, needs_proof: bool) -> bool:
        """Say whether a model was found that meets the points so far, or raise a proof of none."""
        band = cast(TightestBand, self.band)
        if not needs_proof and band.misses_on_average():
            return False
        rows = self._exchange.relaxed(band)
        conflict, nearest = band.examine(rows, band.probe.limit)
        if conflict and math.isinf(conflict.factor):
            raise rows.worded(conflict, math.inf)
        if conflict:
            raise band.out_of_reach(rows, conflict)
        return band.worst_imposed(nearest) <= (1 + SMALLEST_ROOM) * band.probe.limit

    def follow(self) -> Result:
        return self._result(self._exchange.rounds(None, math.inf))

    def approach(self) -> Result:
        """Come as near to the function as the points so far allow, if not within its tolerance."""
        band = cast(TightestBand, self.band)
        wanted = band.probe.limit
        band.aim_at_smallest(self._exchange.relaxed(band), GREATEST_ROOM)
        solved = self._exchange.solve_inside(None, math.inf)
        band.set_limit(wanted, 0.0)
        self._exchange.judge(solved.solution.function, tighten=False)
        return self._result(solved)

    def _result(self, solved: Solved) -> Result:
        rule, rows = self.band.requirement.tolerance, self._fitter.rows
        rule = sized(rule, self.band.probe.limit) if is_smallest(rule) else rule
        bounds = evaluate_tolerance(rule, rows.data.full)
        # Weights may hide the function's large values, which set the rounding of the objective.
        problem = replace(rows.problem(bounds, math.inf), task=self.band.sized_task)
        solved = replace(solved, rule=rule, tolerance=bounds, problem=problem)
        solved = self._exchange.concluded(solved)
        result = self._fitter.result(solved)
        is_open = result.certificate.status == "not_converged" and result.certificate.feasible
        if is_open and self.band.probe.is_relative:
            # Least squares only picks among the models that meet the tolerance. Over ten decades or
            # so, rounding leaves its objective with no lower bound, and so none is claimed.
            return self._fitter.result(solved.changed(bound=math.nan, advice=None))
        return result
