"""One end of a range for a model's values, or for a derivative along a column."""

from abc import abstractmethod

import numpy as np

from skeverywhere._core.link import IDENTITY, Link
from skeverywhere._forms.claim import Attempt, Claim
from skeverywhere._table.domain import Domain
from skeverywhere._table.values import column_words
from skeverywhere._verify.probes.base import Breaches, Finding, LinearProbe, Subject, worst_copies
from skeverywhere._verify.response import Quantity, Response
from skeverywhere._verify.search import Evaluate, Found, coefficients, found_at, search, stencils_at

LIGHT_SEARCH = 300  # Evaluations for a proved claim, which needs only a value for `worst`.
N_CONFIRMED = 3  # The most counterexamples that are evaluated again.


class _End(LinearProbe):
    """The quantity, after `link`, is at most `stated` if `side` is 1, or at least if it is −1."""

    claim: Claim

    def __init__(
        self,
        domain: Domain,
        quantity: Quantity,
        noun: str,
        side: int,
        stated: float,
        axis: int | None = None,
        order: int = 0,
        link: Link = IDENTITY,
    ) -> None:
        self.domain, self.order, self.side, self._stated = domain, order, side, stated
        self._noun, self._detail, self._link = noun, quantity.detail, link
        self.varied = () if axis is None else (axis,)
        output = link.inner(stated, -side)
        self.weights, self.limit = side * quantity.weights + 0.0, side * output + 0.0
        self.claim, self.rate = Claim(self.weights, axis, order, self.limit), link.slope(output)

    @abstractmethod
    def _words(self, stencil: np.ndarray, shown: str, beyond: str) -> str:
        """Say what a counterexample shows."""

    def stencils(self, points: np.ndarray, width: float) -> np.ndarray:
        return stencils_at(self.domain, self.claim, points, width)

    def coefficients(self, stencils: np.ndarray) -> np.ndarray:
        return coefficients(self.claim, stencils)

    def search(self, evaluate: Evaluate, budget: int, rng: np.random.Generator) -> np.ndarray:
        return search(evaluate, self.domain, self.claim, budget, rng).stencils

    def examine(
        self, subject: Subject, attempt: Attempt, budget: int, rng: np.random.Generator
    ) -> Finding:
        if attempt.witnesses is None or not len(attempt.witnesses):
            return self._searched(subject, attempt, budget, rng)
        stencils = attempt.witnesses[: max(budget // 12, 1)]
        values, spent = self.estimates(subject.evaluate, stencils), len(np.concatenate(stencils))
        shown = self._at(Finding(spent, stencils=stencils), values.max())
        for stencil, value in zip(stencils, values, strict=True) if attempt.refuted else ():
            if failure := self._failure(shown, stencil, value, 0.0):
                return failure
        if attempt.proved:
            return shown
        found = self._searched(subject, attempt, budget - spent, rng)
        worst = max(found, shown, key=lambda each: (each.is_failure, each.excess))
        return worst._replace(n_evaluations=spent + found.n_evaluations)

    def _searched(
        self, subject: Subject, attempt: Attempt, budget: int, rng: np.random.Generator
    ) -> Finding:
        n_confirmed = min(N_CONFIRMED, max(budget // 100, 1))
        found = self._look(subject, attempt, max(budget - n_confirmed * (self.order + 1), 0), rng)
        finding = Finding(found.n_evaluations, stencils=found.stencils)
        if len(found.values):
            # Where rounding could explain most of a value, the value says little.
            finding = self._at(finding, found.values[np.argmax(found.values - found.rounding)])
        for k in np.flatnonzero(found.refutes)[:n_confirmed]:
            stencil = found.stencils[k]
            value = self.estimates(subject.evaluate, stencil[None]).item()
            finding = finding._replace(n_evaluations=finding.n_evaluations + len(stencil))
            if failure := self._failure(finding, stencil, value, found.rounding[k]):
                return failure
        return finding

    def _failure(
        self, finding: Finding, stencil: np.ndarray, value: float, rounding: float
    ) -> Finding | None:
        """Return the finding that a stencil breaks the requirement, if it does."""
        finding = self._at(finding, value)
        # The limit on the outputs may be a little stricter than what the user asked for.
        if not (value - rounding > self.limit and self.side * (finding.worst - self._stated) > 0):
            return None
        if value <= self.side * self._link.inner(self._stated, self.side):
            return None  # The model's rounding of its link may put it on either side.
        shown, bound = told_apart(finding.worst, self._stated)
        words = self._words(stencil, shown, f"{('below', 'above')[self.side > 0]} {bound}")
        return finding._replace(is_failure=True, points=stencil, words=words)

    def _look(
        self, subject: Subject, attempt: Attempt, budget: int, rng: np.random.Generator
    ) -> Found:
        evaluate, domain, claim = subject.evaluate, self.domain, self.claim
        if attempt.proved and len(attempt.suspects):
            return found_at(evaluate, domain, claim, attempt.suspects[: budget // 3])
        if attempt.proved:
            budget = min(budget, LIGHT_SEARCH)
        suspects = np.reshape(attempt.suspects, (-1, len(domain.axes)))
        return search(evaluate, domain, claim, budget, rng, suspects, enclose=subject.enclose)

    def _at(self, finding: Finding, value: float) -> Finding:
        return finding._replace(worst=self.stated(value), excess=value - self.limit)

    def stated(self, value: float) -> float:
        return float(self._link.predictions(self.side * value)) + 0.0


class Value(_End):
    """A limit on a prediction or a probability."""

    def _words(self, stencil: np.ndarray, shown: str, beyond: str) -> str:
        quantity = f"{self._noun} {self._detail}".strip()
        return f"the {quantity} is {shown} at one row, {beyond}"

    def statement(self, response: Response) -> str:
        quantity = f"{self._noun} {self._detail}".strip()
        return f"the {quantity} is never {('below', 'above')[self.side > 0]} {self._stated:.12g}"

    def breaches(self, evaluate: Evaluate, points: np.ndarray, values: np.ndarray) -> Breaches:
        found = self._link.predictions(self.side * self.estimates(evaluate, points[:, None]))
        return Breaches(np.maximum(self.side * (found - self._stated), 0.0), points[:, None])


class Derivative(_End):
    """A limit on the slope or the second derivative of the outputs, along a column."""

    @property
    def span(self) -> float:  # type: ignore[override]
        return (self.domain.high - self.domain.low)[self.claim.axis] ** self.order

    def _words(self, stencil: np.ndarray, shown: str, beyond: str) -> str:
        assert self.claim.axis is not None
        axis = self.domain.axes[self.claim.axis]
        ends = axis.values(stencil[[0, -1], self.claim.axis]).tolist()
        first, last = map(repr, ends) if axis.levels else told_apart(*ends)
        name = "slope" if self.order == 1 else "second derivative"
        words = (
            f"the {name} along column {axis.key!r} is {shown} between {first} and {last}, {beyond}"
        )
        quantity = f"{self._noun} {self._detail}".strip()
        return words if quantity == "prediction" else f"{words}, in the {quantity}"

    def statement(self, response: Response) -> str:
        column = column_words(self.domain.keys[self.varied[0]])
        quantity = f"{self._noun} {self._detail}".strip()
        if self.order == 2:
            bend = "falls (it is convex)" if self.side < 0 else "rises (it is concave)"
            return f"as {column} rises, the slope of the {quantity} never {bend}"
        if self.limit:
            most = f"{('at least', 'at most')[self.side > 0]} {self._stated:.12g}"
            return f"the {quantity} changes by {most} for each unit that {column} rises"
        quantity = f"{response.directed_noun} {self._detail}".strip()
        return f"the {quantity} never {('falls', 'rises')[self.side > 0]} as {column} rises"

    def breaches(self, evaluate: Evaluate, points: np.ndarray, values: np.ndarray) -> Breaches:
        copies, rises, rounding = self._copies(evaluate, points, values)
        steps = values.T - points[:, self.varied]  # NaN where the column is missing.
        if self.order == 1:
            excess = np.sign(steps) * rises - self.limit * abs(steps)
            return worst_copies(points, copies, excess, rounding)
        # A point must not lie below the chord between a copy on its left and one on its right.
        worst = Breaches(np.zeros(len(points)), np.repeat(points[:, None], 3, axis=1))
        for k in range(len(values)):
            left, rise = steps[:, [k]], rises[:, [k]]
            width = np.where((left < 0) & (steps > 0), steps - left, np.nan)
            gaps = (rise * steps - rises * left) / width + self.limit * left * steps / 2
            found = worst_copies(copies[:, k], copies, gaps, rounding)
            is_worse = found.sizes > worst.sizes
            worst.sizes[is_worse] = found.sizes[is_worse]
            worst.stencils[is_worse, 1:] = found.stencils[is_worse]
        return worst


def told_apart(a: float, b: float) -> tuple[str, str]:
    """Print two numbers with as many digits as it takes to differ."""
    digits = next((n for n in range(6, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
