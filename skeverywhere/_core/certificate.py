"""What a fit has proved, measured through the code that `predict` uses."""

import html
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.problem import BOUND, ERROR_BOUND, Key, Problem, Solution, Term
from skeverywhere._core.rows import Rows

Outputs = Callable[[Rows], Tensor]


class Check(NamedTuple):
    """How one requirement fared on its rows. The error bound's name is None."""

    name: str | None
    hard: bool
    n_rows: int
    n_violated: int
    max_violation: float
    n_saturated: int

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
    """What a fit has proved about its training rows. It is an estimator's `certificate_`.

    Attributes
    ----------
    status : {"optimal", "local", "not_converged"}
        "optimal": the problem is convex, every hard constraint holds, and `gap` is at most
        `tol` times `primal`, plus a floor at rounding level. "local": training ended and every
        hard constraint holds, but no lower bound is known. "not_converged": neither.
    feasible : bool
        Whether every row meets every requirement, hard or not.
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
        The names of the extra constraints that some row violates.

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

    status: Literal["optimal", "local", "not_converged"]
    primal: float
    dual: float
    complementarity: float
    _checks: tuple[Check, ...]
    _note: str = ""

    @property
    def gap(self) -> float:
        return self.primal - self.dual

    @property
    def feasible(self) -> bool:
        return self.n_violated == 0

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
        return tuple(c.name for c in self._checks if c.name is not None and c.n_violated)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Certificate):
            return NotImplemented
        # A NaN bound must equal itself after a round trip through pickle.
        return repr(vars(self)) == repr(vars(other))

    def __hash__(self) -> int:
        return hash((self.status, self._checks))

    def _lines(self) -> list[str]:
        verdict = "Every row meets" if self.feasible else "Not every row meets"
        outcome = f"status: {self.status}; objective {self.primal:.6g}, "
        if math.isfinite(self.gap):
            outcome += f"at most {max(self.gap, 0.0):.1e} above the best possible"
        else:
            outcome += f"complementarity {self.complementarity:.1e}, optimality not proved"
        return [f"{verdict} its tolerance{self._note}.", *map(str, self._checks), outcome]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        verdict, *details = map(html.escape, self._lines())
        sound = self.feasible and self.status != "not_converged"
        style = f"border-left:4px solid {'#2a9d4b' if sound else '#e08a00'};padding:.3em .8em"
        # The classes keep MathJax away from dollar signs in users' names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}"><strong>{verdict}</strong>'
            f'<div style="font-size:90%">{"<br>".join(details)}</div></div>'
        )


def violations(term: Term, outputs: Outputs) -> np.ndarray:
    """Return max(0, error − tolerance) for each row of a term."""
    if term.tolerance is None:
        return np.zeros(len(term))
    excess = term.loss.error(term.combine(outputs), term.target) - term.tolerance
    # An error that is not a number has not been shown to be small.
    excess.nan_to_num_(nan=math.inf, posinf=math.inf, neginf=0.0).clamp_(min=0)
    return excess.masked_fill_(term.tolerance.isinf(), 0.0).numpy()


def objective_and_complementarity(
    problem: Problem, solution: Solution, outputs: Outputs
) -> tuple[float, float]:
    """Return the objective without its hard constraints, and the complementarity."""
    objective = complementarity = 0.0
    for key, term in problem.terms.items():
        losses = term.loss.value(term.combine(outputs), term.target)
        if term.cost:
            objective += term.cost * (term.weight * losses).sum().item()
        if not term.constrained:
            continue
        excess = (losses - term.threshold).masked_fill_(term.threshold.isinf(), 0.0)
        excess *= term.weight
        hinge = 0.0 if term.hard else term.gamma * excess.clamp(min=0).sum().item()
        objective += hinge
        complementarity += hinge
        if key in solution.multipliers:
            complementarity -= torch.dot(torch.from_numpy(solution.multipliers[key]), excess).item()
    penalty = problem.alpha / 2 * solution.function.squared_norm()
    return problem.group.total(objective) + penalty, problem.group.total(complementarity)


def _check(
    owner: str, problem: Problem, solution: Solution, violation: Mapping[Key, np.ndarray]
) -> Check:
    terms = {key: term for key, term in problem.terms.items() if key[0] == owner}
    worst = np.maximum.reduce([violation[key] for key in terms])
    n_saturated = sum(
        int(np.count_nonzero(solution.multipliers[key] >= term.gamma))
        for key, term in terms.items()
        if term.constrained and key in solution.multipliers
    )
    group = problem.group
    return Check(
        name=None if owner == ERROR_BOUND else owner,
        hard=any(term.hard for term in terms.values()),
        n_rows=int(group.total(len(worst))),
        n_violated=int(group.total(int(np.count_nonzero(worst)))),
        max_violation=group.largest(float(worst.max())),
        n_saturated=int(group.total(n_saturated)),
    )


def _probability_note(problem: Problem) -> str:
    """Say what a log-loss tolerance asks of the probabilities."""
    bound = problem.terms.get(BOUND)
    if bound is None or bound.tolerance is None:
        return ""
    if not (problem.task.is_classification and bound.loss.convex):
        return ""
    low, high = (f"{math.exp(-c):.4g}" for c in reversed(bound.tolerance.aminmax()))
    asked = low if low == high else f"{low} to {high}"
    return f", a probability of at least {asked} on the true class"


def certify(
    problem: Problem,
    solution: Solution,
    outputs: Outputs,
    violation: Mapping[Key, np.ndarray],
    tol: float,
) -> Certificate:
    """Judge a solution. Only its lower bound is taken on the solver's word."""
    owners = dict.fromkeys(key[0] for key in violation if problem.terms[key].tolerance is not None)
    checks = tuple(_check(owner, problem, solution, violation) for owner in owners)
    primal, complementarity = objective_and_complementarity(problem, solution, outputs)
    if any(check.hard and check.n_violated for check in checks):
        primal = math.inf

    allowance, dual = tol * primal + solution.rounding, solution.bound
    if dual > primal:  # Within rounding the two agree. Beyond it, this model disproves the bound.
        dual = primal if dual - primal <= allowance + 1e-9 * primal else 0.0
    status: Literal["optimal", "local", "not_converged"] = "not_converged"
    if math.isfinite(primal) and primal - dual <= allowance:
        status = "optimal"
    elif math.isfinite(primal) and math.isnan(dual) and solution.advice is None:
        status = "local"
    return Certificate(status, primal, dual, complementarity, checks, _probability_note(problem))
