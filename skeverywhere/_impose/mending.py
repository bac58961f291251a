"""Moves the leaves of our boosted trees, once they are grown, until their probes are proved."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from skeverywhere._core.objective import holds
from skeverywhere._core.problem import Problem, Term, output_cache
from skeverywhere._fitting.solved import Solved
from skeverywhere._forms.base import Form
from skeverywhere._forms.trees import TreeEnsemble
from skeverywhere._impose.oracle import Oracle
from skeverywhere._models.boosting import BoostedFunction
from skeverywhere._readers.lightgbm import with_leaves
from skeverywhere._repair.cases import Limits
from skeverywhere._repair.demands import Cases, Demand, Version, demand_of
from skeverywhere._repair.leaves import Leaves
from skeverywhere._repair.rounds import repaired
from skeverywhere._verify.probes.base import Probe

FAR, N_HALVINGS = 1e3, 50  # In spreads, and then of that, in the search for a bound's edge.
MOVED = (
    "The leaves were moved to meet Indifferent, and those rows could not be kept within their "
    "bounds. Loosen one or the other, or raise num_leaves."
)


def mended(probes: Mapping[Probe, str], solved: Solved, oracle: Oracle) -> Solved:
    """Return the nearest trees that meet the probes, and if they can the hard bounds on rows."""
    grown, problem, scope = solved.solution.function, solved.problem, oracle.prover.scope
    assert isinstance(grown, BoostedFunction)
    original = Version(grown, oracle.subject(grown), grown.outputs)
    trees = original.subject.form
    assert isinstance(trees, TreeEnsemble)

    def written(form: Form) -> Version:
        assert isinstance(form, TreeEnsemble)
        other = replace(grown, booster=with_leaves(grown.booster, trees, form, 1 / grown.unit))
        return Version(other, oracle.subject(other), other.outputs)

    def meeting(*others: Demand) -> BoostedFunction:
        demands = [*(demand_of(name, probe) for probe, name in probes.items()), *others]
        leaves = partial(Leaves, trees, problem.typical[0].data, scope)
        return repaired(original, demands, leaves, written).model

    with scope.settling():
        function = meeting()
        if function is not grown and not holds(problem, output_cache(function)):
            with suppress(ValueError):  # No such leaves were found.
                function = meeting(*_row_bounds(problem, grown))
    if function is grown or holds(problem, output_cache(function)):
        return solved.changed(function=function)
    return solved.changed(function=function, advice=solved.solution.advice or MOVED)


def _row_bounds(problem: Problem, grown: BoostedFunction) -> Iterator[Demand]:
    """Yield the range of the output that each hard bound allows a row, if the trees met it."""
    for (name, _), term in problem.hard.items():
        (sign, rows), *others = term.inputs
        if others or sign != 1 or problem.task.n_outputs > 1:
            continue
        start, reach = grown.outputs(rows)[:, 0], FAR * problem.task.spread
        low, high = (_edge(term, start, start + side * reach) for side in (-1, 1))
        kept = np.flatnonzero(_allows(term, start))
        signs, sizes = np.repeat([1.0, -1.0], len(kept)), np.tile((high - low)[kept], 2)
        limits = Limits(np.tile(kept, 2), signs[:, None], np.r_[high[kept], -low[kept]], sizes)
        yield Cases(name, rows, rows.data, limits)


def _allows(term: Term, outputs: np.ndarray) -> np.ndarray:
    assert term.tolerance is not None
    return (term.loss.error(torch.tensor(outputs[:, None]), term.target) <= term.tolerance).numpy()


def _edge(term: Term, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    for _ in range(N_HALVINGS):
        is_inside = _allows(term, middle := (inside + outside) / 2)
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    return inside
