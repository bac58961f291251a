"""The domain of a fit: the user's box, completed from the training rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from skeverywhere._core.checks import is_missing
from skeverywhere._core.domain import Domain
from skeverywhere._core.group import Group
from skeverywhere._core.rows import Table
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.compilation import blaming
from skeverywhere._fitting.spec import Spec
from skeverywhere.transforms import _change_column

N_CORNERS = 256  # Drawn to find how far a preprocessor maps a box.


def fit_domain(
    spec: Spec, X: Table, sample_weight: np.ndarray | None, group: Group
) -> tuple[Domain | None, Domain | None]:
    """Return the completed box and that of the rows, if anything asks for them."""
    is_needed = spec.box is not None or spec.requirements or spec.preprocessor is None
    if spec.box is None and not (spec.requirements or spec.model._reads_domain):
        return None, None
    try:
        seen = spanned(X, sample_weight, group)
    except ValueError:
        if is_needed:
            raise
        return None, None  # Texts or dates, of which the preprocessor makes the model's columns.
    return seen if spec.box is None else spec.box._complete(seen), seen


def spanned(X: Table, sample_weight: np.ndarray | None, group: Group) -> Domain:
    """Return the box of every rank's rows, without those of weight zero."""
    if sample_weight is not None and not sample_weight.all():
        X = _safe_indexing(X, np.flatnonzero(sample_weight))
    return Domain.merge(group.gather(Domain.of(X)))


def flat_columns(spec: Spec, domain: Domain, task: Task) -> dict[int, Any]:
    """Find the columns that must have no effect, and a value to hold each at.

    Two opposite inequalities leave a solver no room, but a model that never sees the column meets
    both exactly.
    """
    directions, conflicting = defaultdict(set), set()
    for name, requirement in spec.requirements.items():
        with blaming(name):
            claims = requirement._claims(domain, task.labels, task.n_outputs)
        for claim in claims:
            if claim.order == 1 and claim.limit == 0:
                directions[claim.axis].add(tuple(claim.weights))
            elif claim.order == 1 and claim.limit < 0:
                conflicting.add(claim.axis)
    # Without an intercept, a column at any value but zero would act as one.
    at_zero = not spec.intercept and spec.preprocessor is None and not spec.model._reads_domain
    return {
        j: 0.0 if at_zero else axis.values(np.array([axis.low])).tolist()[0]
        for j, axis in enumerate(domain.axes)
        if j in directions.keys() - conflicting
        and directions[j] == {tuple(-np.array(weights)) for weights in directions[j]}
    }


def holding(X: Any, values: Mapping[int, Any], domain: Domain) -> Table:
    """Return rows with these columns at one value, apart from their missing ones."""

    def hold(value: Any, column: np.ndarray) -> np.ndarray:
        kept = [old if is_missing(old) else value for old in column.tolist()]
        return np.array(kept, dtype=object if column.dtype == object else None)

    for j, value in values.items():
        named = hasattr(X, "columns") and domain.container != "numpy"
        X = _change_column(X, domain.keys[j] if named else j, partial(hold, value))
    return X


def collapsed(domain: Domain, values: Mapping[int, Any]) -> Domain:
    """Return the domain with these columns at one value."""
    axes = list(domain.axes)
    for j, value in values.items():
        axes[j] = axes[j].with_values([value])
    return replace(domain, axes=tuple(axes))


def with_every_label(domain: Domain, seen: Domain) -> Domain:
    """Return the domain with the training rows' labels, which a model learns in any case."""
    pairs = zip(domain.axes, seen.axes, strict=True)
    return replace(domain, axes=tuple(b if b.labels is not None else a for a, b in pairs))


def image(domain: Domain, transform: Callable[[Table], Table]) -> Domain:
    """Return the box that a preprocessor makes of a domain's corners."""
    corners = np.random.default_rng(0).integers(2, size=(N_CORNERS, len(domain.axes)))
    corners[0], corners[1] = 0, 1
    return Domain.of(transform(domain.rows(domain.at(corners))))
