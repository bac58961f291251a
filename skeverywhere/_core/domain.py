"""The names of `_table` that were here."""

from skeverywhere._table.columns import position
from skeverywhere._table.domain import Axis, Domain
from skeverywhere._table.values import listed

__all__ = ["Axis", "Domain", "listed", "position"]
