"""The domain of a fit: the user's box, completed from the training rows."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from skeverywhere._core.group import Group
from skeverywhere._core.rows import Table
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.compilation import blaming
from skeverywhere._fitting.spec import Spec, Transformer
from skeverywhere._forms.claim import Claim
from skeverywhere._readers.categories import accepts, with_sets
from skeverywhere._table.changes import change_column
from skeverywhere._table.columns import NoSuchColumnError, is_frame
from skeverywhere._table.domain import Axis, Domain
from skeverywhere._table.values import is_missing
from skeverywhere._verify.probes.base import Probe
from skeverywhere._verify.response import Response
from skeverywhere.box import Box

N_CORNERS = 256  # Drawn to find how far a preprocessor maps a box.


def domain_of_rows(
    spec: Spec, X: Table, sample_weight: np.ndarray | None, others: Sequence[Table], group: Group
) -> Domain | None:
    """Return the box of the training rows and the constraints' rows, if anything asks for it."""
    is_needed = spec.box is not None or spec.requirements or spec.preprocessor is None
    if spec.box is None and not (spec.requirements or spec.model._reads_domain):
        return None
    try:
        return spanned(X, sample_weight, others, group, with_codes=spec.preprocessor is not None)
    except ValueError:
        if is_needed:
            raise
        return None  # Texts or dates, of which the preprocessor makes the model's columns.


def spanned(
    X: Table,
    sample_weight: np.ndarray | None,
    others: Iterable[Table],
    group: Group,
    *,
    with_codes: bool = False,
) -> Domain:
    """Return the box of every rank's rows and of `others`, without those of weight zero."""
    if sample_weight is not None and not sample_weight.all():
        X = _safe_indexing(X, np.flatnonzero(sample_weight))
    domain = Domain.of(X, with_codes=with_codes)
    for rows in others:
        with suppress(ValueError):  # Compiling the rows' constraint names the fault.
            domain = domain.covering(rows)
    return Domain.merge(group.gather(domain))


def completed(box: Box | None, seen: Domain, steps: Sequence[Transformer]) -> Domain:
    """Return the domain of a fit, given the box of its rows and its fitted preprocessing."""
    axes = list(seen.axes)
    for j, axis in enumerate(seen.axes):
        if axis.categories and len(axis.categories) > len(axis.allowed):
            declared = axis.with_values(axis.categories)
            # There is nothing to require of a row that `predict` would refuse.
            if not steps or accepts(steps, _along(with_sets(steps, seen), j, declared)):
                axes[j] = declared
    domain = replace(seen, axes=tuple(axes))
    with _raw_columns():
        return with_sets(steps, domain if box is None else box._complete(domain))


def _along(domain: Domain, j: int, axis: Axis) -> Table:
    """Return the lowest corner at each level of another axis for column j."""
    points = np.tile(domain.low, (len(axis.allowed), 1))
    points[:, j] = axis.levels
    return replace(domain, axes=(*domain.axes[:j], axis, *domain.axes[j + 1 :])).rows(points)


@contextmanager
def _raw_columns() -> Iterator[None]:
    try:
        yield
    except NoSuchColumnError as error:
        raise ValueError(
            f"{error} At the end of a Pipeline, the estimator sees only the columns that the "
            "earlier steps make. To name raw columns, pass those steps as preprocessor= instead."
        ) from None


def probes_of(spec: Spec, domain: Domain, task: Task) -> dict[str, list[Probe]]:
    """Return what each requirement asks."""
    probes = {}
    for name, requirement in spec.requirements.items():
        with blaming(name), _raw_columns():
            probes[name] = requirement._probes(domain, Response.of(task))
    return probes


def claims_of(spec: Spec, domain: Domain, task: Task) -> list[Claim]:
    every = chain.from_iterable(probes_of(spec, domain, task).values())
    return [probe.claim for probe in every if probe.claim is not None]


def ignored_columns(spec: Spec, domain: Domain, task: Task) -> tuple[int, ...]:
    """Find the columns in which no value may matter, not even a missing one."""
    # A column of one value is left out too, so that no other value can matter later.
    roomy = replace(domain, axes=tuple(axis._replace(missing=True) for axis in domain.axes))
    every = chain.from_iterable(probes_of(spec, roomy, task).values())
    swaps = (probe for probe in every if probe.claim is None and probe.limit == 0)
    return tuple(sorted({j for probe in swaps for j in probe.varied}))


def flat_columns(
    spec: Spec, domain: Domain, claims: Iterable[Claim], ignored: Container[int]
) -> dict[int, Any]:
    """Find the columns that must have no effect, and a value to hold each at.

    Two opposite inequalities leave a solver no room, but a model that never sees the column meets
    both exactly.
    """
    directions, conflicting = defaultdict(set), set()
    for claim in claims:
        if claim.is_direction:
            directions[claim.axis].add(tuple(claim.weights))
        elif claim.order == 1 and claim.limit < 0:
            conflicting.add(claim.axis)
    opposed = {j for j, own in directions.items() if own == {tuple(-np.array(w)) for w in own}}
    # Without an intercept, a column at any value but zero would act as one.
    at_zero = not spec.intercept and spec.preprocessor is None
    return {
        j: 0.0 if at_zero and not axis.has_labels else axis.values(np.array([axis.low])).tolist()[0]
        for j, axis in enumerate(domain.axes)
        if j in ignored or j in opposed - conflicting
    }


def holding(X: Any, values: Mapping[int, Any], domain: Domain, ignored: Container[int]) -> Table:
    """Return rows with these columns at one value. Missing ones stay, except in `ignored`."""

    def hold(j: int, column: np.ndarray) -> np.ndarray:
        keeps_gaps = j not in ignored
        kept = [old if keeps_gaps and is_missing(old) else values[j] for old in column.tolist()]
        return np.array(kept, dtype=object if column.dtype == object else None)

    for j in values:
        named = is_frame(X) and domain.container != "numpy"
        X = change_column(X, domain.keys[j] if named else j, partial(hold, j))
    return X


def collapsed(domain: Domain, values: Mapping[int, Any]) -> Domain:
    """Return the domain with these columns at one value."""
    axes = list(domain.axes)
    for j, value in values.items():
        axes[j] = axes[j].with_values([value])
    return replace(domain, axes=tuple(axes))


def with_learned_labels(domain: Domain, seen: Domain) -> Domain:
    """Return the domain with the rows' labels, which a model learns in any case.

    An ordered category has its place even if no row has it.
    """
    pairs = zip(domain.axes, seen.axes, strict=True)
    axes = (b if b.labels is not None else a for a, b in pairs)
    placed = (a.with_values(a.categories) if a.ordered and a.categories else a for a in axes)
    return replace(domain, axes=tuple(placed))


def image(domain: Domain, transform: Callable[[Table], Table]) -> Table:
    """Return the rows that a preprocessor makes of a domain's corners."""
    corners = np.random.default_rng(0).integers(2, size=(N_CORNERS, len(domain.axes)))
    corners[0], corners[1] = 0, 1
    return transform(domain.rows(domain.at(corners)))
