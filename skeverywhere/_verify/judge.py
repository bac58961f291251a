"""From proofs and searches to a verdict, for `fit` and `verify` alike."""

import math
from collections.abc import Sequence
from typing import get_args

import numpy as np

from skeverywhere._core.verdict import Reach, Verdict
from skeverywhere._forms.claim import Attempt
from skeverywhere._verify.probes.base import Finding, Probe, Subject


def judge(
    probes: Sequence[Probe],
    subject: Subject,
    budget: int,
    rng: np.random.Generator,
    n_predicted: int = 0,
) -> tuple[Verdict, list[Finding]]:
    """Return the verdict on a requirement's probes, and the finding of each.

    `budget` limits the evaluations, of which `n_predicted` rows of the model are already spent.
    """
    if not probes:
        return Verdict("proved", None, math.nan, n_predicted, "nothing in it could fail"), []
    attempts = []
    for k, probe in enumerate(probes):
        with subject.prover.scope.sharing(len(probes) - k):
            attempts.append(probe.prove(subject))
    spent, found = n_predicted * probes[0].counts_predictions, {}
    # Proved probes go first, and leave the rest of their share to the others.
    turns = sorted(range(len(probes)), key=lambda i: not attempts[i].proved)
    for turn, i in enumerate(turns):
        share = (budget - spent) // (len(turns) - turn)
        found[i] = probes[i].examine(subject, attempts[i], share, rng)
        spent += found[i].n_evaluations
        if found[i].objection:
            attempts[i] = Attempt.failure(probes[i].domain, found[i].objection)
    findings = [found[i] for i in range(len(probes))]

    k = max(found, key=lambda i: (found[i].is_failure, found[i].excess))
    worst, side = found[k], probes[k].side
    bounds = [
        side * _bound(p, attempts[i], found[i]) for i, p in enumerate(probes) if p.side == side
    ]
    bound = side * float(np.max(bounds)) + 0.0
    rows = None if worst.points is None else probes[0].domain.rows(worst.points)
    measures, about = (rows, worst.worst, spent), probes[0].about
    if worst.is_failure:  # Even against a proof: the rows are the better evidence.
        return Verdict("refuted", *measures, worst.words, about, bound=bound), findings
    if all(attempt.proved for attempt in attempts):
        reach = min((probe.reach(subject) for probe in probes), key=get_args(Reach).index)
        return Verdict(
            "proved", *measures, probes[k].assurance(bound), about, reach, bound
        ), findings
    reasons = dict.fromkeys([worst.words, *(each.reason for each in attempts if not each.proved)])
    reason = " ".join(filter(None, reasons))
    return Verdict("searched", *measures, reason, about, bound=bound), findings


def _bound(probe: Probe, attempt: Attempt, finding: Finding) -> float:
    """Return what is proved of a probe's measure, in the user's units."""
    if attempt.proved and finding.is_failure:
        return math.nan
    bound = probe.stated(float(np.fmin(attempt.bound, probe.limit if attempt.proved else np.nan)))
    # A measured value has the rounding of `predict`, which a bound on a derivative does not.
    return finding.worst if probe.side * (finding.worst - bound) > 0 else bound
