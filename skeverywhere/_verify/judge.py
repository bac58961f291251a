"""From proofs and searches to a verdict, for `fit` and `verify` alike."""

import math
from collections.abc import Sequence
from typing import get_args

import numpy as np

from skeverywhere._core.verdict import Reach, Verdict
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
    attempts = [probe.prove(subject) for probe in probes]
    spent, found = n_predicted * probes[0].counts_predictions, {}
    # Proved probes go first, and leave the rest of their share to the others.
    turns = sorted(range(len(probes)), key=lambda i: not attempts[i].proved)
    for turn, i in enumerate(turns):
        share = (budget - spent) // (len(turns) - turn)
        found[i] = probes[i].examine(subject, attempts[i], share, rng)
        spent += found[i].n_evaluations
    findings = [found[i] for i in range(len(probes))]

    worst = max(found.values(), key=lambda each: (each.is_failure, each.excess))
    rows = None if worst.points is None else probes[0].domain.rows(worst.points)
    measures, about = (rows, worst.worst, spent), probes[0].about
    if worst.is_failure:  # Even against a proof: the rows are the better evidence.
        return Verdict("refuted", *measures, worst.words, about), findings
    if all(attempt.proved for attempt in attempts):
        reach = min((probe.reach(subject) for probe in probes), key=get_args(Reach).index)
        return Verdict("proved", *measures, "", about, reach), findings
    reasons = dict.fromkeys([worst.words, *(each.reason for each in attempts if not each.proved)])
    return Verdict("searched", *measures, " ".join(filter(None, reasons)), about), findings
