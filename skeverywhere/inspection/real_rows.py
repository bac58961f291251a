"""Real rows, as points of the domain on which a requirement is checked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from skeverywhere._estimators.unwrap import innermost
from skeverywhere._table.columns import as_frame, column_names, columns, is_frame
from skeverywhere._table.domain import Domain
from skeverywhere._verify.breaches import within
from skeverywhere.box import Box

N_EXAMPLES = 5


def completed(estimator: Any, box: Box | None, X: Any) -> Box | None:
    """Fill a box from the rows, unless :func:`verify` will do so from the estimator's `domain_`."""
    steps, inner = innermost(estimator)
    if not isinstance(box, Box | None) or (not steps and hasattr(inner, "domain_")):
        return box
    rows = Box.from_rows(X)
    return rows if box is None else Box._from_domain(box._over(rows._domain))


def points_of(domain: Domain, X: Any, chosen: Sequence[int] | None = None) -> np.ndarray:
    """Return the coordinates of rows, whose columns are found by name if they have names."""
    if is_frame(X) and set(domain.keys) <= set(names := column_names(X)):
        X = as_frame(X)[:, list(map(names.index, domain.keys))].to_native()
    if chosen is None:
        return domain.points(X)
    found = {j: column for j, (_, column) in enumerate(columns(X)) if j in chosen}
    return np.column_stack([domain.axes[j].coordinates(found[j]) for j in chosen])


def some_inside(domain: Domain, points: np.ndarray) -> np.ndarray:
    """Return a few of the points that lie in the domain."""
    return np.random.default_rng(0).permutation(points[within(domain, points)])[:N_EXAMPLES]
