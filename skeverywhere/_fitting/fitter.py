"""From a tolerance and a gamma, as an estimator takes them, to a certified result."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, Protocol, cast

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skeverywhere._core.problem import Outputs, output_cache
from skeverywhere._core.threads import one_blas_thread
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._fitting import reporting
from skeverywhere._fitting.automatic import chosen_bound
from skeverywhere._fitting.flattening import flattening
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.row_fitter import Bound, Callback, RowFitter
from skeverywhere._fitting.smallest import just_above, trials
from skeverywhere._fitting.solved import Solved
from skeverywhere._fitting.summary import summary_of
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.tolerances import Tolerance, evaluate_tolerance, is_smallest, sized

Request = Bound | Literal["smallest"]
Gamma = float | Literal["auto"]
Point = tuple[Request, Gamma]


class Method(Protocol):
    """A `RowFitter`, or a loop that holds one."""

    room: float  # The share by which tolerance="smallest" exceeds the least.

    def solve(self, tolerance: Bound, gamma: float, callback: Callback | None = None) -> Solved: ...

    def examine(self, tolerance: float | np.ndarray, slack: float) -> bool:
        """Say whether a model was found within `slack` times a hard tolerance, or raise a proof."""


class Fitter:
    """Fits one training set at any tolerance and gamma, each time from where it was."""

    outputs: Outputs  # Of the last result, with those that its certificate has computed.

    def __init__(self, rows: RowFitter, method: Method) -> None:
        self.rows, self.method, self.spec, self.data = rows, method, rows.spec, rows.data
        self._smallest: float | None = None

    def fit(self, tolerance: Request, gamma: Gamma, callback: Callback | None = None) -> Result:
        """Solve, and warn if that did not converge."""
        result = self.solve(tolerance, gamma, callback)
        if result.warning:
            warnings.warn(result.warning, ConvergenceWarning, stacklevel=3)
        if flattened := flattening(self.rows, result, self.outputs):
            warnings.warn(flattened, stacklevel=3)
        return result

    def path(
        self, points: Iterable[Point], *, reproducible: bool = False
    ) -> Iterator[Result | InfeasibleToleranceError]:
        """Fit each point from the one before. `reproducible` asks for the results of cold fits."""
        for tolerance, gamma in points:
            try:
                result = self.fit(tolerance, gamma)
            except InfeasibleToleranceError as error:
                yield error
                continue
            if reproducible and result.certificate.status != "optimal":
                self.rows.start = None  # Only an optimal fit ends in the same place from any start.
            yield result

    @one_blas_thread()
    @torch_defaults()
    def solve(self, tolerance: Request, gamma: Gamma, callback: Callback | None = None) -> Result:
        bound, gamma = chosen_bound(self.spec, self.data.train.task, tolerance, gamma)
        bound = self._just_feasible(bound) if is_smallest(bound) else bound
        solved = self.method.solve(bound, gamma, callback)
        with self.rows.threads():
            return self.result(solved)

    def result(self, solved: Solved) -> Result:
        """Certify a solution."""
        spec, data, solution = self.spec, self.data, solved.solution
        multipliers = {
            k: v for k, v in solution.multipliers.items() if k[0] not in spec.requirements
        }
        self.outputs = output_cache(solution.function)
        return Result(
            **vars(self.rows.predictor(solution.function, solved.rule)),
            **reporting.report(spec, data, solved, self.outputs)._asdict(),
            gamma=solved.gamma,
            tolerance=solved.tolerance,
            sample_weight=copy.copy(data.given_weights),
            history=solved.history,
            n_iter=max(solution.n_iter, 1),
            device=str(self.rows.configure(solved.problem)[1].device),
            resume=(data.fingerprint(), multipliers) if spec.resumable else None,
            requirements={name: each._record() for name, each in spec.requirements.items()},
            summary=summary_of(solution.function, data),
        )

    @one_blas_thread()
    @torch_defaults()
    def smallest_tolerance(
        self, tolerance: Request
    ) -> tuple[float, InfeasibleToleranceError | None]:
        """Return a lower bound on a number, or on a factor on per-row tolerances, and its proof."""
        spec, task = self.spec, self.data.train.task
        if not self.rows.is_exact():
            raise ValueError(reporting.NOT_EXACT)
        rule = sized(tolerance, 1.0) if is_smallest(tolerance) else tolerance
        per_row = callable(rule) or isinstance(rule, Mapping)
        shape = evaluate_tolerance(cast(Tolerance, rule), self.data.full) if per_row else 1.0
        is_free = not (spec.constraints or spec.requirements)
        if getattr(spec.targets, "side", "both") != "both" and spec.intercept and is_free:
            return 0.0, None  # The intercept alone can put every row on the free side.
        separates = task.is_classification and is_free
        for factor in trials(task, shape, separates=separates):
            try:
                met = self.method.examine(factor * shape, slack=1.3)
            except InfeasibleToleranceError as error:
                return error.smallest_tolerance * (factor if per_row else 1.0), error
        return 0.0 if met else math.nan, None

    def _just_feasible(self, tolerance: Request) -> Tolerance:
        if self._smallest is None:
            least, conflict = self.smallest_tolerance(tolerance)
            if conflict and math.isinf(least):
                raise conflict
            task = self.data.train.task
            if math.isnan(least) or (task.is_classification and not least):
                raise ValueError(reporting.NO_SMALLEST)
            unit = evaluate_tolerance(sized(tolerance, 1.0), self.data.train)
            self._smallest = just_above(least, task, unit, self.method.room)
        return sized(tolerance, self._smallest)
