"""The points that stand for `Approximates` during a fit, and how evaluations are spent on them."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import lstsq

from skeverywhere._core.digits import EPS, rounded_up
from skeverywhere._core.losses.residual import AbsoluteError
from skeverywhere._core.problem import Function, Term
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.smallest import last_digits, rounding
from skeverywhere._impose.imposition import Block, Imposition
from skeverywhere._impose.oracle import Oracle
from skeverywhere._verify.evaluations import Errors
from skeverywhere._verify.probes.base import Subject
from skeverywhere._verify.probes.residual import SPARE, Residual
from skeverywhere.requirements import Approximates
from skeverywhere.tolerances import Relative

BAND = "band"
MARGIN = 0.05  # Of the tolerance. Between its points the error bulges.
# Evaluations for each column: in the first design, in a round's search, and in a verdict's.
DESIGN, LIGHT_SEARCH, STRONG_SEARCH = 128, 400, 8000
LEAST_CHECK, CHECK_GROWTH = 50, 10  # A verdict needs so many, and this factor more per column.
MOST_ADDED = 100  # In a round, of the worst points and of a random choice of the others.
FAR_OUTPUT = 800.0  # A logit or a logarithm beyond this rounds to its limit.
NETWORK_ROUNDS, NETWORK_MARGIN = 10, 0.3
NEAR_ROUNDING = (
    "The tolerance is near the rounding of the predictions. Raise it, or give Relative a minimum."
)
OUT_OF_EVALUATIONS = "The function's evaluations ran out: raise max_evaluations, or the tolerance."


class Band(Imposition):
    """A band around a function. The probe's limit is the tolerance, or its fraction."""

    probe: Residual
    is_costly, n_searched = True, 0

    def __init__(
        self, name: str, probe: Residual, oracle: Oracle, requirement: Approximates
    ) -> None:
        super().__init__(name, probe, oracle)
        self.requirement, self._is_solved_exactly = requirement, oracle.features is not None
        self.set_limit(probe.limit, MARGIN if self._is_solved_exactly else NETWORK_MARGIN)
        self.n_rounds = self.n_rounds if self._is_solved_exactly else NETWORK_ROUNDS
        self.n_axes = min(max(int((oracle.domain.high > oracle.domain.low).sum()), 1), 16)
        probe.start(math.inf, DESIGN * self.n_axes, np.random.default_rng(0))
        self.evaluations = probe.evaluations
        self._light = int(min(LIGHT_SEARCH * self.n_axes, max(self.evaluations.budget / 16, 4)))
        self._strong = int(min(STRONG_SEARCH * self.n_axes, self.evaluations.budget / 4))
        self._n_checked = 0  # The evaluations that the last verdict had for its search.
        self._is_proved = False
        self._imposed = np.empty(0, dtype=int)
        self._add_points(np.arange(len(self.evaluations))[:: len(self.evaluations) // 5000 + 1])

    def set_limit(self, limit: float, margin: float, slack: float = 0.0) -> None:
        """Aim a share `margin` inside the limit, give or take `slack` in the target's units."""
        self.probe.limit = self._size = limit
        self._margin, self._slack = margin, slack

    def loosen(self) -> None:
        self._margin = self._margin / 4 if self._margin > 1e-6 else 0.0

    @property
    def scales(self) -> np.ndarray:
        return self.probe.scales(self.evaluations.values[self._imposed])

    @property
    def sized_task(self) -> Task:
        """The task at the size of the function's values, which set the rounding of a model."""
        if not self._task.outputs_are_predictions:
            return self._task
        return replace(self._task, spread=max(self._task.spread, self.evaluations.values.std()))

    def misses_on_average(self) -> bool:
        """Say whether even least squares misses the limit, which is far quicker to find out."""
        features, scales = self.blocks[BAND].term.inputs[0][1].data, self.scales
        matrix = np.column_stack([features, np.ones(len(scales))]) / scales[:, None]
        values = self.evaluations.values[self._imposed] / scales
        residuals = matrix @ lstsq(matrix, values, lapack_driver="gelsy")[0] - values
        noise = 10 * last_digits(self.sized_task) / scales.min()
        return bool(np.sqrt(np.mean(residuals**2)) > self.probe.limit + noise)

    @property
    def is_out_of_evaluations(self) -> bool:
        """Whether just enough is left for a verdict, which is then on a model that is final."""
        return len(self.evaluations) + self._light + self._strong > self.evaluations.budget

    @property
    def is_near_rounding(self) -> bool:
        """Whether the tolerance is so fine that rounding, and not the model, may decide the fit."""
        return bool(self.probe.limit * self.scales.min() < rounding(self.sized_task))

    @property
    def advice(self) -> str:  # type: ignore[override]
        return (
            OUT_OF_EVALUATIONS
            if self.is_out_of_evaluations
            else NEAR_ROUNDING * self.is_near_rounding
        )

    @property
    def warning(self) -> str:  # type: ignore[override]
        """Say so, if the budget left the last verdict too few evaluations to mean much."""
        needed = min(LEAST_CHECK * CHECK_GROWTH ** (self.n_axes - 1), STRONG_SEARCH * self.n_axes)
        if self._n_checked >= needed or self._is_proved:
            return ""
        return (
            f"Only {self._n_checked:,} evaluations were left to check {self.name!r}, too few to "
            f"find its worst error. Raise max_evaluations to {4 * needed:,} or more."
        )

    def band(self, limit: float, slack: float = 0.0) -> Term:
        """Return the bound on the imposed points at a tolerance, in terms of the outputs."""
        centres, radii = self.evaluations.values[self._imposed], limit * self.scales + slack
        if not self.probe.link.is_identity:
            ends = self.probe.link.outputs(np.array([centres - radii, centres + radii]))
            low, high = ends.clip(-FAR_OUTPUT, FAR_OUTPUT)
            centres, radii = (high + low) / 2, (high - low) / 2 + EPS * FAR_OUTPUT
        term = self.blocks[BAND].term
        return replace(term, target=torch.tensor(centres[:, None]), tolerance=torch.tensor(radii))

    def worst_imposed(self, function: Function) -> float:
        outputs = function.outputs(self.blocks[BAND].term.inputs[0][1])[:, 0]
        return float(np.max(np.abs(outputs - self.evaluations.values[self._imposed]) / self.scales))

    def terms(self, *, bare: bool) -> Iterator[tuple[Hashable, Term]]:
        yield BAND, self.band(self.probe.limit) if bare else self.band(self.aim, self._slack)

    def prices(self, shape: Hashable, multipliers: np.ndarray) -> np.ndarray:
        narrow, wide = self.band(self.aim), self.band(1.001 * self.aim)
        rates = (wide.threshold - narrow.threshold) / (0.001 * self.aim)
        return multipliers * (narrow.weight * rates).numpy()

    def add_violations(self, function: Function) -> bool:
        """Add points that are too near the limit: known ones, or else those of a light search."""
        errors = self.probe.errors(self._oracle.subject(function).evaluate)
        if not self.is_near_limit(errors.known).any() and not self.is_out_of_evaluations:
            errors.search(self._light)
        return self._add_peaks(errors)

    def check(self, subject: Subject, *, tighten: bool) -> bool:
        """Search hard, and then try the proof, whose counterexamples are points like any other."""
        errors = self.probe.errors(subject.evaluate)
        left = self.evaluations.budget - len(self.evaluations)
        self._n_checked = int(left if left < 2 * self._strong else self._strong)
        if self._n_checked >= 4:
            errors.search(int(min(self._n_checked, left - SPARE)))
        if self._tightened(errors, tighten=tighten):
            return True
        attempt = self.probe.prove(subject)
        self._is_proved = attempt.proved and not self.probe.reference.objection(self.evaluations)
        self.probe.visit(attempt, self.evaluations.budget)
        # A proof may be slow, so only a failure is worth another.
        return errors.known.max() > self.probe.limit and self._tightened(errors, tighten=tighten)

    def _tightened(self, errors: Errors, *, tighten: bool) -> bool:
        """Add points if a later verdict can be paid for. Otherwise settle a smallest tolerance."""
        can_repeat = len(self.evaluations) + self._strong <= self.evaluations.budget
        added = tighten and can_repeat and self._add_peaks(errors)
        if not added and math.isnan(self.requirement._range()[1]):
            self.probe.limit = max(self.probe.limit, errors.known.max())
        return added

    def _add_peaks(self, errors: Errors) -> bool:
        # More points are no help to a solver that could not meet those that it had.
        is_stuck = errors.known[self._imposed].max() > self.probe.limit and self._is_solved_exactly
        if is_stuck or not self.is_near_limit(errors.known).any():
            return False
        peaks = errors.peaks(self.aim, 8 * MOST_ADDED)
        worst, others = np.split(peaks[~np.isin(peaks, self._imposed)], [MOST_ADDED])
        self._add_points(np.r_[worst, self.evaluations.rng.permutation(others)[:MOST_ADDED]])
        return True

    def _add_points(self, index: np.ndarray) -> None:
        self._check_signs()
        self._check_digits()
        if not len(index):
            return
        rows = self._oracle.encode(self.evaluations.points[index])
        if BAND in self.blocks:
            rows = self.blocks[BAND].term.inputs[0][1].extended(rows)
        self._imposed = np.r_[self._imposed, index]
        points = self.evaluations.points[self._imposed]
        term = replace(self.term(((1.0, rows),), self.scales), loss=AbsoluteError())
        self.blocks[BAND] = Block(term, points, True, np.ones(len(points)))

    def _check_digits(self) -> None:
        values, tolerance = self.evaluations.values, self.requirement.tolerance
        noise, limit = last_digits(self.sized_task), self.requirement._range()[1]
        remedy = f"Raise it to {rounded_up(10 * noise, 1):g} or more."
        if isinstance(tolerance, Relative):
            limit = 1.0 if math.isnan(limit) else limit  # Zero itself has a relative error of 1.
            remedy = (
                "Approximate the function's logarithm, or give Relative a fraction and a minimum "
                f"of {rounded_up(10 * noise, 1):g} or more."
            )
        is_too_fine = limit * self.probe.scales(values).min() < noise
        if is_too_fine and self._task.outputs_are_predictions:
            raise ValueError(
                f"The tolerance {tolerance!r} is finer than the rounding of a model whose "
                f"predictions range from {values.min():.3g} to {values.max():.3g}. {remedy}"
            )

    def _check_signs(self) -> None:
        tolerance, values = self.requirement.tolerance, self.evaluations.values
        if not self._task.link.is_identity and values.min() < 0:
            raise ValueError(
                f"The function goes down to {values.min():.6g}, and with this loss no prediction "
                "is negative. Clip the function at 0, or use loss='squared_error'."
            )
        if not isinstance(tolerance, Relative) or tolerance.minimum:
            return
        is_connected = not any(len(axis.levels or ()) > 1 for axis in self.evaluations.domain.axes)
        if not values.all() or (is_connected and values.min() < 0 < values.max()):
            raise ValueError(
                "The function reaches zero in the domain, where a Relative tolerance allows no "
                "error at all. Give Relative a minimum, or narrow the domain."
            )
