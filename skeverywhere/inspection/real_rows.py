"""Real rows, as points of the domain on which a requirement is checked."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skeverywhere._estimators.unwrap import innermost, is_constrained, unwrap
from skeverywhere._readers.origins import dropped_columns
from skeverywhere._table.columns import as_frame, column_names, columns, is_frame
from skeverywhere._table.domain import Domain
from skeverywhere._verify.breaches import within
from skeverywhere.box import Box

N_EXAMPLES = 5


def completed(estimator: Any, box: Box | None, X: Any) -> Box | None:
    """Fill a box from the rows, unless :func:`verify` will do so from the estimator's `domain_`."""
    if not isinstance(box, Box | None) or _has_domain(estimator):
        return box
    rows = Box.from_rows(X)
    return rows if box is None else Box._from_domain(box._over(rows._domain))


def widened(estimator: Any, box: Box | None, X: Any) -> Box | None:
    """Stretch a `domain_` over real rows, in the columns that no box names.

    New rows have other ids and later years than the training rows, and a failure touches them too.
    """
    if not _has_domain(estimator):
        return box
    inner = innermost(estimator)[1]
    domain = inner.domain_._domain
    axes, unread = list(domain.axes), unread_columns(estimator, domain)
    for j, (_, column) in zip(range(len(axes)), columns(_in_order(domain, X)), strict=False):
        if j in unread:
            axes[j] = axes[j].covering(column)
        elif axes[j].levels is None:  # The model may refuse a new label, or a missing value.
            axes[j] = axes[j].covering(column)._replace(missing=axes[j].missing)
    domain = replace(domain, axes=tuple(axes))
    for each in filter(None, [getattr(inner, "domain", None), box]):
        domain = each._over(domain)
    return Box._from_domain(domain)


def unread_columns(estimator: Any, domain: Domain) -> set[int]:
    """Return the columns that a Pipeline's first step drops, or else our own preprocessor."""
    steps = innermost(estimator)[0]
    if not steps and is_constrained(estimator):
        steps = unwrap(estimator).result.encoder.steps
    return dropped_columns(steps, domain)


def _has_domain(estimator: Any) -> bool:
    steps, inner = innermost(estimator)
    return not steps and isinstance(getattr(inner, "domain_", None), Box)


def _in_order(domain: Domain, X: Any) -> Any:
    if is_frame(X) and set(domain.keys) <= set(names := column_names(X)):
        return as_frame(X)[:, list(map(names.index, domain.keys))].to_native()
    return X


def points_of(domain: Domain, X: Any, chosen: Sequence[int] | None = None) -> np.ndarray:
    """Return the coordinates of rows, whose columns are found by name if they have names."""
    X = _in_order(domain, X)
    if chosen is None:
        return domain.points(X)
    found = {j: column for j, (_, column) in enumerate(columns(X)) if j in chosen}
    return np.column_stack([domain.axes[j].coordinates(found[j]) for j in chosen])


def some_inside(domain: Domain, points: np.ndarray) -> np.ndarray:
    """Return a few of the points that lie in the domain."""
    return np.random.default_rng(0).permutation(points[within(domain, points)])[:N_EXAMPLES]
