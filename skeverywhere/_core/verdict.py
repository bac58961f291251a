"""What is known of a requirement on a whole domain."""

import html
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Reach = Literal["domain", "intervals", "everywhere"]
BEYOND = {
    "domain": "",
    "intervals": ", and beyond it in each column that is an interval",
    "everywhere": ", and for every finite row beyond it",
}
COLOURS = {"proved": "#2a9d4b", "searched": "#e08a00", "refuted": "#d62728"}


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """Whether a requirement holds on a whole domain. :func:`verify` returns one.

    Attributes
    ----------
    status : {"proved", "refuted", "searched"}
        "proved": it holds at every point, with the rounding of the proof accounted for.
        "refuted": `rows` show that it fails. "searched": there is no proof, and no failure was
        found beyond what rounding can explain.
    rows : DataFrame, ndarray or None
        If refuted, one, two or three raw rows on which the model shows the failure. They differ
        only in the requirement's column, which rises. For :class:`Indifferent` they differ only in
        its columns, and f is lower at the first. For :class:`Approximates`, the row of the worst
        error, whatever the status.
    worst : float
        The least favourable value found: a prediction or a probability for :class:`Bounded`, an
        error for :class:`Approximates`, a change in f for :class:`Indifferent`, a second derivative
        for :class:`Convex` and :class:`Concave`, and otherwise a slope. It is not a bound.
        NaN if there was nothing to measure.
    n_evaluations : int
        The number of rows on which the model was evaluated, or else the approximated function.
    reason : str
        If searched, what blocked a proof and what would allow one. If refuted, what `rows` show.
    about : str
        What the requirement applies to, such as "the log odds of class 'bad'". It is empty for a
        plain prediction.
    reach : {"domain", "intervals", "everywhere"}
        How far a proof holds. "everywhere" is for every finite row. "intervals" is for any number
        in the columns that are intervals, while the others keep to the domain's labels and sets.
    bound : float
        A proved bound on the quantity that `worst` measures, on the same side, or NaN. The least
        favourable value on the whole domain lies between `worst` and `bound`, whatever the status.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import Bounded, Box, verify
    >>> model = LinearRegression().fit([[0], [1]], [3, 1])
    >>> verify(model, Bounded(lower=0), Box({0: (0, 2)}))
    refuted: the prediction is -1 at one row, below 0
    """

    status: Literal["proved", "refuted", "searched"]
    rows: Any
    worst: float
    n_evaluations: int
    reason: str = ""
    about: str = ""
    reach: Reach = "domain"
    bound: float = math.nan

    def __repr__(self) -> str:
        if self.status == "refuted":
            return f"refuted: {self.reason}"
        about = f"; it is about {self.about}" * bool(self.about)
        if self.status == "proved":
            reason = f": {self.reason}" * bool(self.reason)
            return f"proved on the whole domain{BEYOND[self.reach]}{about}{reason}"
        found = f"no counterexample in {self.n_evaluations:,} evaluations{about}"
        if math.isfinite(self.bound) and math.isfinite(self.worst):
            low, high = sorted([self.worst, self.bound])
            found += f"; the worst value is between {low:.6g} and {high:.6g}"
        return f"searched, not proved: {found}. {self.reason}".rstrip()

    def _content(self) -> tuple[Any, ...]:
        # As text, since a NaN must equal itself after a round trip through pickle.
        rows = None if self.rows is None else np.asarray(self.rows).tolist()
        return self.status, repr([rows, self.worst, self.bound]), self.n_evaluations, repr(self)

    def __eq__(self, other: object) -> bool:
        return self._content() == other._content() if isinstance(other, Verdict) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._content())

    def _repr_html_(self) -> str:
        style = f"border-left:4px solid {COLOURS[self.status]};padding:.3em .8em"
        rows = "" if self.rows is None else f"<pre>{html.escape(str(self.rows))}</pre>"
        # The classes keep MathJax away from dollar signs in users' names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
            f"<strong>{html.escape(repr(self))}</strong>{rows}</div>"
        )
