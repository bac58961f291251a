"""From proofs and searches to a verdict, for `fit` and `verify` alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from skeverywhere._core.claim import Attempt, Claim
from skeverywhere._core.link import LOG
from skeverywhere._core.verdict import Verdict
from skeverywhere._table.domain import Domain
from skeverywhere.domains.search import Enclose, Evaluate, Found, estimates, found_at, search
from skeverywhere.requirements import Requirement

LIGHT_SEARCH = 300  # Evaluations for a proved claim, which needs only a value for `worst`.
N_CONFIRMED = 3  # The most counterexamples of one claim that are evaluated again.


class Subject(NamedTuple):
    """A model as a function on the points of a domain, and a requirement on its outputs."""

    requirement: Requirement
    domain: Domain
    labels: Sequence[Any]  # Empty unless the outputs are logits.
    n_outputs: int
    evaluate: Evaluate
    method: str = "predict"  # Of the estimator, which gives the outputs.
    enclose: Enclose | None = None  # As in `search`.


def judge(
    subject: Subject, prove: Callable[[Claim], Attempt], n_points: int, rng: np.random.Generator
) -> tuple[Verdict, list[Found]]:
    """Return the verdict from `n_points` evaluations at most, and the findings on each claim."""
    requirement, domain, labels, n_outputs, evaluate, method, enclose = subject
    signed = requirement._signed_claims(domain, labels, n_outputs)
    if not signed:
        return Verdict("proved", None, math.nan, 0, "nothing in it could fail"), []
    attempts = [prove(claim) for _, claim in signed]
    lower, upper = requirement._range()
    founds, candidates, spent = [], [], 0
    # Proved claims go first, and leave the rest of their share to the others.
    turns = sorted(range(len(signed)), key=lambda i: not attempts[i].proved)
    for turn, i in enumerate(turns):
        (sign, claim), attempt = signed[i], attempts[i]
        share = (n_points - spent) // (len(turns) - turn)
        n_confirmed = min(N_CONFIRMED, max(share // 100, 1))
        budget = max(share - n_confirmed * (claim.order + 1), 0)
        if attempt.proved and len(attempt.suspects):
            found = found_at(evaluate, domain, claim, attempt.suspects[: budget // 3])
        elif attempt.proved:
            found = search(evaluate, domain, claim, min(budget, LIGHT_SEARCH), rng, enclose=enclose)
        else:
            suspects = np.reshape(attempt.suspects, (-1, len(domain.axes)))
            found = search(evaluate, domain, claim, budget, rng, suspects, enclose=enclose)
        founds.append(found)
        spent += found.n_evaluations
        if len(found.values):
            # Where rounding could explain most of a value, the value says little.
            value = found.values[np.argmax(found.values - found.rounding)]
            candidates.append((False, value - claim.limit, sign * value, claim, None))
        for k in np.flatnonzero(found.refutes)[:n_confirmed]:
            stencil = found.stencils[k]
            value = estimates(evaluate, claim, stencil[None]).item()
            spent += len(stencil)
            # A claim's limit may be a little stricter than what the user asked for.
            shown = requirement._in_own_units(sign * value, labels)
            if value - found.rounding[k] > claim.limit and not lower <= shown <= upper:
                candidates.append((True, value - claim.limit, sign * value, claim, stencil))
                break
    founds = [founds[turn] for turn in np.argsort(turns)]

    worst = math.nan
    if candidates:
        *_, value, claim, witness = max(candidates, key=lambda candidate: candidate[:2])
        worst = float(requirement._in_own_units(value, labels)) + 0.0
        if witness is not None:  # Even against a proof: the rows are the better evidence.
            quantity = "probability" if labels or method == "predict_proba" else "prediction"
            reason = _failure(domain, claim, witness, worst, (lower, upper), quantity)
            if claim.order and requirement._link is LOG:
                reason += ", in the log of the prediction"
            return Verdict("refuted", domain.rows(witness), worst, spent, reason), founds
    if all(attempt.proved for attempt in attempts):
        return Verdict("proved", None, worst, spent), founds
    reasons = dict.fromkeys(attempt.reason for attempt in attempts if not attempt.proved)
    return Verdict("searched", None, worst, spent, " ".join(filter(None, reasons))), founds


def _failure(
    domain: Domain,
    claim: Claim,
    stencil: np.ndarray,
    value: float,
    limits: tuple[float, float],
    quantity: str,
) -> str:
    """Say what a counterexample shows."""
    side, limit = ("below", limits[0]) if value < limits[0] else ("above", limits[1])
    shown, bound = _told_apart(value, limit)
    if claim.axis is None:
        return f"the {quantity} is {shown} at one row, {side} {bound}"
    axis = domain.axes[claim.axis]
    ends = axis.values(stencil[[0, -1], claim.axis]).tolist()
    first, last = map(repr, ends) if axis.levels else _told_apart(*ends)
    name = "slope" if claim.order == 1 else "second derivative"
    return (
        f"the {name} along column {axis.key!r} is {shown} between {first} and {last}, "
        f"{side} {bound}"
    )


def _told_apart(a: float, b: float) -> tuple[str, str]:
    """Print two numbers with as many digits as it takes to differ."""
    digits = next((n for n in range(6, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
