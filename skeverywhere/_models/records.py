"""Rows of any kind, which a user's function turns into batches."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse

from skeverywhere._core.rows import Index, Rows, to_device
from skeverywhere._table.columns import records

Collate = Callable[[list[Any]], Any]


def move(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Send a batch to a device, through any containers, with real numbers as `dtype`."""
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        batch = torch.tensor(batch)
    if torch.is_tensor(batch):
        if dtype is not None and batch.is_floating_point():
            batch = batch.to(dtype)
        return to_device(batch, device)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: move(value, device, dtype) for key, value in batch.items()})
        return moved
    if isinstance(batch, tuple | list):
        # A named tuple is built from an iterable by `_make`.
        return getattr(batch, "_make", type(batch))(move(item, device, dtype) for item in batch)
    return batch


class RecordRows(Rows):
    """Anything with a length and access by position. Records are read a batch at a time."""

    def __init__(self, data: Any, collate: Collate) -> None:
        super().__init__(data)
        self.collate = collate

    def __len__(self) -> int:
        return len(self.data)

    def _records(self, index: Index) -> list[Any]:
        positions = range(len(self))[index] if isinstance(index, slice) else index
        return [self.data[int(position)] for position in positions]

    def subset(self, index: Index) -> Self:
        return type(self)(self._records(index), self.collate)

    def take(self, index: Index, device: torch.device, dtype: torch.dtype = torch.float64) -> Any:
        return move(self.collate(self._records(index)), device, dtype)


def record_rows(X: Any, collate: Collate) -> RecordRows:
    """Check that `X` holds records, and wrap it. A data frame's records are dicts."""
    X = records(X)
    indexable = hasattr(X, "__len__") and hasattr(X, "__getitem__")
    if not indexable or isinstance(X, str | Mapping) or sparse.issparse(X):
        raise TypeError(
            f"With collate, X must be a sequence with one record per row; got {type(X).__name__}."
        )
    if not len(X):
        raise ValueError("X has no records.")
    return RecordRows(X, collate)
