"""Equality for a record of arrays."""

from dataclasses import dataclass, fields

import numpy as np


@dataclass(frozen=True, eq=False)
class ByValue:
    """A record that equals another of its class with equal arrays."""

    def __eq__(self, other: object) -> bool:
        names = (field.name for field in fields(self) if field.compare)
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return type(self) is type(other) and all(np.array_equal(a, b) for a, b in pairs)

    def __hash__(self) -> int:
        return hash(type(self))
