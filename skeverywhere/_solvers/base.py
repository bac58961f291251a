"""What an estimator needs from a solver."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from skeverywhere._core.parameters import Configurable
from skeverywhere._core.problem import Feasibility, Function, Problem, Solution
from skeverywhere._models.base import Model


class Report(Protocol):
    """Takes one row of `history_` and the fraction of the work done. Returns whether to stop.

    `function` builds the current model, and is called only for a callback that scores it.
    """

    def __call__(
        self, record: dict[str, float], done: float, function: Callable[[], Function] | None = None
    ) -> bool: ...


def ignore_report(
    record: dict[str, float], done: float, function: Callable[[], Function] | None = None
) -> bool:
    return False


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters that bear on every solver."""

    tol: float
    max_iter: int | None  # None: the solver's default.
    device: torch.device
    seed: int
    report: Report = ignore_report
    preliminary: bool = False  # This is the ordinary fit behind tolerance="auto".
    needs_proof: bool = True  # If not, a solver may leave out a lower bound that it could give.
    is_watched: bool = False  # A user's callback follows the iterations.


class Solver(Configurable, ABC):
    """A method with its own parameters. It sees terms, and never the constraints behind them."""

    _needs_float64 = False
    _uses_torch = True
    _proves_infeasibility = False

    def _validate(self) -> None:
        """Raise a ValueError that names a bad parameter."""

    @abstractmethod
    def _unsupported(self, problem: Problem, model: Model) -> str | None:
        """Say why this solver cannot solve the problem, and what to use instead."""

    @abstractmethod
    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        """Solve the problem, or raise `Infeasible` with a proof.

        `start` solved a like problem with a like model, and must not be changed. Its multipliers
        belong to these rows, but may exceed this gamma. Its function may have another shape, and is
        then ignored.
        """

    def _examine(self, problem: Problem, model: Model, settings: Settings) -> Feasibility:
        """Decide whether the hard constraints can be met, if `_proves_infeasibility`."""
        raise NotImplementedError
