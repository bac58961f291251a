"""Solves, searches and proves in turn, until the model as read back meets every demand."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from skeverywhere._forms.base import Form
from skeverywhere._forms.claim import Unsupported
from skeverywhere._repair.demands import Demand, Version
from skeverywhere._repair.unknowns import Inequalities, Unknowns
from skeverywhere.exceptions import InfeasibleToleranceError

LEAST_CONFLICT = 1e-6  # Of the outputs' spread. The linear program cannot be sure of less.
NO_ROOM = (
    "The constraints leave too little room for a proof, which must allow for rounding. Widen a "
    "tolerance or the range of a Slope. To remove a column's effect, use Indifferent."
)


def repaired(
    original: Version,
    demands: Sequence[Demand],
    make_unknowns: Callable[[], Unknowns],
    written: Callable[[Form], Version],
    report: Callable[[], object] = lambda: None,
) -> Version:
    """Return the original if it meets the demands, and else the nearest version that does."""
    version, unknowns = original, None
    while broken := [each for each in demands if not each.is_met(version)]:
        try:
            unknowns = unknowns or make_unknowns()
            for each in broken:
                each.tighten(unknowns)
            form = _nearest(demands, unknowns)
            while sum(each.search(form, unknowns) for each in demands):
                report()
                form = _nearest(demands, unknowns)
        except Unsupported as error:
            raise ValueError(f"The model cannot be repaired: {error}.") from None
        report()
        version = written(form)
    return version


def _nearest(demands: Sequence[Demand], unknowns: Unknowns) -> Form:
    if any(each.may_conflict for each in demands):  # The solver is slow to give up.
        _refuse_conflict(demands, unknowns)
    blocks = [unknowns.always(), *(each.inequalities(unknowns) for each in demands)]
    if (form := unknowns.nearest(blocks)) is None:
        _refuse_conflict(demands, unknowns)
        raise ValueError(NO_ROOM)
    return form


def _refuse_conflict(demands: Sequence[Demand], unknowns: Unknowns) -> None:
    """Minimise the largest excess. If that is positive, the multipliers name a conflict."""
    blocks = [unknowns.always(), *(each.inequalities(unknowns, bare=True) for each in demands)]
    rows, limits, sizes = Inequalities.joined(blocks)
    matrix = sparse.hstack([rows, -1.0 * (sizes > 0)[:, None]], format="csr")
    cost, bounds = np.eye(1, matrix.shape[1], rows.shape[1])[0], [(None, None)] * rows.shape[1]
    found = linprog(cost, matrix, limits / unknowns.spread, bounds=[*bounds, (0, None)])
    if not (found.success and found.fun > LEAST_CONFLICT):
        return
    parts = np.split(found.ineqlin.marginals < -1e-9, np.cumsum([len(b.limits) for b in blocks]))
    blamed = {
        each.name: each.blamed(np.flatnonzero(part))
        for each, part in zip(demands, parts[1:-1], strict=True)
        if part.any()
    }
    names = (
        repr(name) + f" (cases {cases.tolist()})" * bool(len(cases))
        for name, cases in blamed.items()
    )
    raise InfeasibleToleranceError(
        f"No {unknowns.noun} meet {' and '.join(names)}{unknowns.within}. Loosen a constraint, or "
        "leave out a case.",
        smallest_tolerance=np.inf,
        constraints=blamed,
    )
