"""A solution before it is certified."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.problem import Problem, Solution
from skeverywhere._core.verdict import Verdict
from skeverywhere.tolerances import Tolerance


class OnDomain(NamedTuple):
    """What is known of a solution's requirements on the domain."""

    verdicts: Mapping[str, Verdict] = {}
    binding: Mapping[str, Bunch] = {}
    true_bound: float | None = None  # For the requirements as stated, if it asked for more.
    advice: str = ""  # For one that is refuted.
    warning: str = ""


@dataclass(frozen=True, eq=False)
class Solved:
    """A solution, with what it solves."""

    rule: Tolerance
    tolerance: float | np.ndarray
    gamma: float
    problem: Problem
    solution: Solution
    history: dict[str, np.ndarray]
    on_domain: OnDomain = OnDomain()  # noqa: RUF009

    def changed(self, **fields: Any) -> Self:
        return replace(self, solution=replace(self.solution, **fields))
