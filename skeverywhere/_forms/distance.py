"""The distance between two models, each of which is a sum of trees or a line."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from skeverywhere._core.digits import EPS
from skeverywhere._core.link import Link
from skeverywhere._forms.additive import Line
from skeverywhere._forms.base import Form, Scope, unclipped
from skeverywhere._forms.claim import Attempt, Readout, Unsupported
from skeverywhere._forms.decision.cells import Cells, Columns, landmarks
from skeverywhere._forms.decision.claims import PATIENCE, rounding_of, rows_of
from skeverywhere._forms.decision.errors import Error, Output
from skeverywhere._forms.decision.leaves import Grid, Leaves, by_tree, lay_out, packed
from skeverywhere._forms.decision.nodes import LEAF, Nodes, Tree
from skeverywhere._forms.decision.polygon import largest_error
from skeverywhere._forms.decision.search import Rounding, maximise
from skeverywhere._forms.decision.table import Problem
from skeverywhere._forms.trees import TreeEnsemble
from skeverywhere._table.domain import Domain

LOOSE = "the bound on the distance is above the tolerance, though no row was found that is"
THROUGH_ZERO = "an error of 100% or more, relative to a line that nears zero, is not bounded"


class Prediction(NamedTuple):
    """link(weights·f), for a form behind its steps."""

    form: Form
    readout: Readout
    weights: np.ndarray
    link: Link


def is_comparable(form: Form) -> bool:
    return type(unclipped(form)) in (TreeEnsemble, Line)  # A subclass rounds in its own way.


class _Sum(NamedTuple):
    """Some trees, and a term for each column that is straight between its landmarks."""

    trees: list[Tree]
    blanks: dict[int, tuple[float, float]]
    terms: list[np.ndarray]
    output: Output

    @classmethod
    def of(cls, prediction: Prediction, domain: Domain, first_input: int) -> "_Sum":
        whole, readout, weights, link = prediction
        form, clip = unclipped(whole), whole.output_range
        if isinstance(form, TreeEnsemble):
            trees = [
                tree._replace(feature=tree.feature + first_input * (tree.feature != LEAF))
                for tree in form.weighted(weights)
            ]
            blanks = {first_input + i: ends for i, ends in form.blanks.items()}
            rounding = rounding_of(Nodes(trees), form.eps).model
            terms = [np.zeros(len(landmarks(axis))) for axis in domain.axes]
            return cls(trees, blanks, terms, Output(link, clip, rounding, form.eps))
        assert isinstance(form, Line)
        coef, terms = weights @ form.coef, []
        size = abs(weights) @ (abs(form.coef) @ abs(readout.base) + abs(form.intercept))
        for j, axis in enumerate(domain.axes):
            own = readout.inputs(j)
            table = readout.tables.get(j, np.outer([0, axis.high - axis.low], readout.slopes[own]))
            offsets = np.vstack([table, *readout.missing.get(j, ())])
            if len(offsets) > len(landmarks(axis)) or not np.isfinite(offsets).all():
                raise Unsupported(f"a line does not read the missing values of column {axis.key!r}")
            terms.append(offsets @ coef[own])
            size += abs(weights) @ abs(form.coef[:, own]) @ abs(offsets).max(axis=0)
        terms[0] = terms[0] + coef @ readout.base + weights @ form.intercept
        rounding = float(size) * 8 * (readout.error + (len(coef) + 8) * EPS)
        return cls([], {}, terms, Output(link, clip, rounding, EPS))


def prove_distance(
    model: Prediction,
    reference: Prediction,
    limit: float,
    scales: Callable[[np.ndarray], np.ndarray] | None,
    scope: Scope,
) -> Attempt:
    """Decide whether two predictions are within a limit, in units of `scales` of the second."""
    domain = scope.domain
    try:
        sums = _Sum.of(model, domain, 0), _Sum.of(reference, domain, len(model.readout.base))
        errors = [Error(sums[0].output, sums[1].output, scales, sign) for sign in (1, -1)]
        if not any(each.trees for each in sums):
            places = [np.array(landmarks(axis)) for axis in domain.axes]
            terms = list(map(np.column_stack, zip(*(each.terms for each in sums), strict=True)))
            bound, suspects = largest_error(domain, places, terms, errors)
            return Attempt(bound <= limit, suspects, "" if bound <= limit else LOOSE, bound)
        blanks = sums[0].blanks | sums[1].blanks
        grid, trees = _leaves(sums, Columns(domain, [model.readout, reference.readout], blanks))
        problems = [
            Problem(grid, grid.whole, [_combined(trees, each) for each in error.terms], error.upper)
            for error in errors
        ]
        peak = maximise(problems, limit, Rounding(), scope, PATIENCE)
    except Unsupported as error:
        return Attempt.failure(domain, str(error))
    suspects = np.array([rows_of(point, domain)[0] for point in peak.points])
    # A line is looked at only at the ends of each cell. An error of 100% may peak between them.
    if scales is not None and peak.bound >= 1 and _crosses(sums[1], scales(np.zeros(1)).item()):
        return Attempt(False, suspects, peak.reason or THROUGH_ZERO)
    return Attempt(not peak.reason, suspects, peak.reason, max(peak.bound, 0.0))


def _crosses(line: _Sum, floor: float) -> bool:
    """Say whether a line's prediction may pass a place where its scale has a corner."""
    ends = [sum(pick(terms) for terms in line.terms) for pick in (np.min, np.max)]
    low, high = line.output.predictions(np.array(ends))
    return not line.trees and any(low <= corner <= high for corner in (-floor, floor))


def _leaves(sums: Sequence[_Sum], columns: Columns) -> tuple[Grid, list[list[Leaves]]]:
    """Return each sum as trees on one grid. A line has a tree for each column."""
    nodes, given, tables = Nodes(sums[0].trees + sums[1].trees), {}, []
    is_line = [not each.trees for each in sums]
    for j, terms in enumerate(sums[is_line.index(True)].terms if any(is_line) else ()):
        if terms.any():
            cells = columns.cells(j, nodes, columns.splits(j, nodes))
            given[j], values = _at_ends(cells, terms, columns.domain, j)
            tables.append(values)
    grid, ends, boxes = lay_out(nodes, columns, np.arange(len(nodes)), given)
    *trees, zero = map(Leaves(boxes, nodes.value[ends]).take, by_tree(nodes.tree[ends]))
    line = [
        Leaves(grid.sides(part, packed(np.eye(len(values), dtype=bool)))[:, 0], values)
        for part, values in enumerate(tables)
    ]
    n_first = len(sums[0].trees)
    return grid, [[zero, *(own or line)] for own in (trees[:n_first], trees[n_first:])]


def _at_ends(cells: Cells, terms: np.ndarray, domain: Domain, j: int) -> tuple[Cells, np.ndarray]:
    """Return cells on which a line's term is constant, and its values. Errors peak at the ends."""
    axis = domain.axes[j]
    if axis.levels is not None:
        return cells, terms
    places = np.column_stack([cells.first, cells.last]).ravel()
    values = np.interp(places, [axis.low, axis.high], terms[:2])
    ends = Cells(places, places, cells.inputs.repeat(2, axis=0))
    return ends, np.where(np.isnan(places), terms[-1], values)


def _combined(sums: Sequence[list[Leaves]], weights: Sequence[int]) -> list[Leaves]:
    """Return a weighted sum. Trees with the same leaves, as after a repair, become one."""
    alike = defaultdict(list)
    for trees, weight in zip(sums, weights, strict=True):
        for tree in trees if weight else ():
            alike[tree.boxes.tobytes()].append(tree.times(weight))
    return [Leaves(s[0].boxes, np.sum([t.values for t in s], axis=0)) for s in alike.values()]
