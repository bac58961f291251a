"""Takes a direction beyond the domain, by clamping the columns in which a model would lose it."""

from collections.abc import Container, Sequence
from dataclasses import replace

from skeverywhere._forms.claim import Claim
from skeverywhere._models.base import Model
from skeverywhere._table.domain import Domain


def clamped_columns(
    model: Model,
    domain: Domain,
    claims: Sequence[Claim],
    encoded: Container[int],
    *,
    is_read: bool,
    has_swaps: bool,
) -> tuple[int, ...]:
    """Return the columns to clamp. `is_read` says whether a proof can read the preprocessor."""
    directed = {claim.axis for claim in claims if claim.is_direction and claim.axis is not None}
    single = {j for j in directed if domain.is_too_short(j, 1)}
    directed -= single
    has_levels = {j for j in directed if domain.axes[j].levels is not None}
    # Between its levels, a column is only as good as the steps and the model make it.
    stepped = {j for j in has_levels if j in encoded or model._reads_domain}
    own = stepped | single
    is_encoded = any(j in encoded or domain.axes[j].has_labels for j in directed)
    if directed and not (
        is_read and model._keeps_directions(is_encoded=is_encoded, has_swaps=has_swaps)
    ):
        own |= set(intervals_and_sets(domain, encoded))
    return tuple(j for j in intervals_and_sets(domain, ()) if j in own)


def intervals_and_sets(domain: Domain, encoded: Container[int]) -> tuple[int, ...]:
    """Return the columns of numbers that are not the codes of categories."""
    plain = (not a.has_labels and a.dtype not in ("bool", "null") for a in domain.axes)
    return tuple(j for j, is_plain in enumerate(plain) if is_plain and j not in encoded)


def with_room(domain: Domain) -> Domain:
    """Return the domain with a second number for each column of one, so that claims name it."""
    axes = list(domain.axes)
    for j in intervals_and_sets(domain, ()):
        if axes[j].low == axes[j].high:
            axes[j] = axes[j]._replace(high=axes[j].low + abs(axes[j].low) + 1, levels=None)
    return replace(domain, axes=tuple(axes))


def with_origin(domain: Domain) -> Domain:
    """Return the domain with zero in each interval, so that clamping leaves the origin alone."""
    axes = (
        axis if axis.levels else axis._replace(low=min(axis.low, 0.0), high=max(axis.high, 0.0))
        for axis in domain.axes
    )
    return replace(domain, axes=tuple(axes))
