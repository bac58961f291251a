"""What a fit has proved."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from skeverywhere._core.verdict import COLOURS, Verdict

Status = Literal["optimal", "local", "not_converged"]


class Check(NamedTuple):
    """How one requirement fared on its rows. The error bound's name is None."""

    name: str | None
    hard: bool
    n_rows: int
    n_violated: int
    max_violation: float
    n_saturated: int
    room: float = math.nan  # Of a hard requirement: the least that a row has to spare.

    @property
    def title(self) -> str:
        return "tolerance" if self.name is None else f"constraint {self.name!r}"

    def __str__(self) -> str:
        if not self.n_violated:
            return f"{self.title}: met on all {self.n_rows:,} rows"
        return (
            f"{self.title}: violated on {self.n_violated:,} of {self.n_rows:,} rows, "
            f"by up to {self.max_violation:.4g}; {self.n_saturated:,} multipliers at gamma"
        )


@dataclass(frozen=True, repr=False)
class Certificate:
    """What a fit has proved about its training rows and its domain: a `certificate_`.

    Attributes
    ----------
    status : {"optimal", "local", "not_converged"}
        "optimal": the problem is convex, every hard constraint holds, and `gap` is at most
        `tol` times `primal`, or else within the rounding of the predictions, which the printed
        certificate then says. "local": training ended and every hard constraint holds, but no
        lower bound is known. "not_converged": neither.
    feasible : bool
        Whether every row meets every requirement, hard or not, and none is refuted.
    primal : float
        The objective at the fitted model. It is infinite where a hard constraint fails.
    dual : float
        A lower bound on the objective of every model of this kind, or NaN.
    gap : float
        `primal - dual`.
    complementarity : float
        Σ w·(gamma·max(g, 0) − λ·g), with g the loss less its threshold; −Σ w·λ·g for hard
        constraints. It is zero at an exact solution.
    max_violation : float
        The largest violation of any requirement, in the units of its tolerance.
    n_violated : int
        The number of violating rows, added over the requirements.
    n_saturated : int
        The number of multipliers at their cap, gamma.
    failed : tuple of str
        The names of the extra constraints that some row violates, or that are refuted.
    verdicts : dict of {str: Verdict}
        What is known of each requirement on the whole domain.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> model = PointwiseConstrainedRegressor(0.6, np.inf).fit([[0], [1], [2]], [0, 1, 0])
    >>> model.certificate_
    Every row meets its tolerance.
    tolerance: met on all 3 rows
    status: optimal; objective 0.226667, at most ... above the best possible
    """

    status: Status
    primal: float
    dual: float
    complementarity: float
    _checks: tuple[Check, ...]
    _note: str = ""  # On what the tolerance means.
    _remarks: tuple[str, ...] = ()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)

    @property
    def gap(self) -> float:
        return self.primal - self.dual

    @property
    def feasible(self) -> bool:
        return self.n_violated == 0 and not self.failed

    @property
    def max_violation(self) -> float:
        return max((check.max_violation for check in self._checks), default=0.0)

    @property
    def n_violated(self) -> int:
        return sum(check.n_violated for check in self._checks)

    @property
    def n_saturated(self) -> int:
        return sum(check.n_saturated for check in self._checks)

    @property
    def failed(self) -> tuple[str, ...]:
        refuted = (name for name, verdict in self.verdicts.items() if verdict.status == "refuted")
        return (*(c.name for c in self._checks if c.name is not None and c.n_violated), *refuted)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Certificate):
            return NotImplemented
        # A NaN bound must equal itself after a round trip through pickle.
        return repr(sorted(vars(self).items())) == repr(sorted(vars(other).items()))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checks": [check._asdict() for check in self._checks]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checks = (Check(**c) if isinstance(c, dict) else c for c in state["_checks"])
        vars(self).update({"_remarks": (), "verdicts": {}} | state, _checks=tuple(checks))

    def __hash__(self) -> int:
        return hash((self.status, self._checks))

    def _outcome(self) -> str:
        outcome = f"status: {self.status}; objective {self.primal:.6g}, "
        if math.isfinite(self.gap):
            return outcome + f"at most {max(self.gap, 0.0):.1e} above the best possible"
        return outcome + f"complementarity {self.complementarity:.1e}, optimality not proved"

    def _lines(self) -> list[str]:
        verdict = "Every row meets" if not self.n_violated else "Not every row meets"
        verdict += f" its tolerance{self._note}."
        checks = [*map(str, self._checks)]
        checks += [f"constraint {name!r}: {found}" for name, found in self.verdicts.items()]
        head = [verdict] if self._checks else []  # Otherwise no row has a tolerance.
        return [*head, *checks, self._outcome(), *self._remarks]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        verdict, *details = map(html.escape, self._lines())
        sound = self.feasible and self.status != "not_converged"
        sound &= all(verdict.status == "proved" for verdict in self.verdicts.values())
        colour = COLOURS["proved" if sound else "searched"]
        style = f"border-left:4px solid {colour};padding:.3em .8em"
        # The classes keep MathJax away from dollar signs in users' names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}"><strong>{verdict}</strong>'
            f'<div style="font-size:90%">{"<br>".join(details)}</div></div>'
        )
