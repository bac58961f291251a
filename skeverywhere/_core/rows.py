"""Containers of model inputs: dense, sparse, or left as the user gave them."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import _safe_indexing, assert_all_finite, check_array, column_or_1d

from skeverywhere._core.sklearn_private import num_samples
from skeverywhere._core.threads import in_threads
from skeverywhere._table.frames import concatenate

Table = object  # Rows, targets or weights, in any container that a user may give.
Index = slice | np.ndarray
CPU = torch.device("cpu")
BLOCK_SIZE = 2**18  # Entries in a block of rows: 2 MiB, which stays in the cache.
# What torch can view. Anything else is converted to the first.
NUMERIC_TYPES = [
    np.dtype(code)
    for code in ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "bool")
]


def blocks(n_rows: int, width: int) -> Iterator[slice]:
    """Split rows of the given width into consecutive blocks of bounded size."""
    step = max(BLOCK_SIZE // max(width, 1), min(256, 64 * BLOCK_SIZE // max(width, 1)), 1)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """View an array as a CPU tensor, which the caller must not write to."""
    if min(array.strides, default=0) < 0 or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:  # torch would warn of it, and has no read-only tensors.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, base=array))
    return torch.from_numpy(array)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting where that is safe. MPS may read a source that has since been freed."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def is_numeric_array(values: Any, ndim: int) -> bool:
    """Say whether input needs no conversion. `check_array` would add 15% to a small fit."""
    if type(values) not in (np.ndarray, np.memmap):
        return False
    return values.ndim == ndim and values.size > 0 and values.dtype in NUMERIC_TYPES


def check_finite(values: np.ndarray, name: str) -> None:
    """Refuse NaN and infinities. One sum clears most input, and scikit-learn words the rest."""
    if values.dtype.kind == "f":
        spans = list(blocks(len(values), values[:1].size))
        with np.errstate(all="ignore"):
            if not np.isfinite(sum(in_threads(lambda span: values[span].sum(), spans))):
                assert_all_finite(values, input_name=name)


def numeric_targets(y: Any) -> np.ndarray:
    """Return regression targets as a finite float64 array, with one or two dimensions."""
    if not is_numeric_array(y, 1):
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    y = np.asarray(y, dtype=np.float64)
    check_finite(y, "y")
    return y


def class_labels(y: Any, *, warn: bool = False) -> np.ndarray:
    """Return labels as a flat array."""
    return np.asarray(y) if is_numeric_array(y, 1) else column_or_1d(y, warn=warn)


class Rows:
    """Model inputs, after the preprocessor. Two terms share a view by sharing this object."""

    sums: tuple[torch.Tensor, np.ndarray] | None = None  # The last `column_sums`, by its weights.

    def __init__(self, data: Any) -> None:
        self.data = data

    def __len__(self) -> int:
        return num_samples(self.data)

    def subset(self, index: Index) -> Self:
        return type(self)(_safe_indexing(self.data, index))

    def extended(self, other: Self) -> Self:
        return type(self)(concatenate([self.data, other.data]))

    def take(self, index: Index, device: torch.device, dtype: torch.dtype = torch.float64) -> Any:
        """Return a batch as the model reads it."""
        return _safe_indexing(self.data, index)

    def same_as(self, other: Self) -> np.ndarray:
        """Mark the rows that are known to equal their counterparts in `other`."""
        return np.zeros(len(self), dtype=bool)

    def identities(self) -> np.ndarray:
        """Label the rows, with one label for rows that are known to be identical."""
        return np.arange(len(self))


class DenseRows(Rows):
    """An array of any numeric type, converted only a batch at a time."""

    data: np.ndarray

    def __len__(self) -> int:
        return len(self.data)

    def subset(self, index: Index) -> Self:
        return type(self)(self.data[index])

    def take(
        self, index: Index, device: torch.device, dtype: torch.dtype = torch.float64
    ) -> torch.Tensor:
        return as_tensor(self.data[index]).to(dtype).to(device)

    def same_as(self, other: Self) -> np.ndarray:
        if sparse.issparse(other.data):
            return other.same_as(self)
        return (self.data == other.data).reshape(len(self), -1).all(axis=1)

    def identities(self) -> np.ndarray:
        some = self.data.reshape(len(self), -1)[:, 0]
        if len(np.unique(some)) == len(self):  # One column often tells all the rows apart.
            return np.arange(len(self))
        # Rows are compared as bytes, which is quick at any width. Adding 0 turns −0.0 into 0.0.
        flat = np.add(self.data, False, order="C").reshape(len(self), -1)
        return np.unique(flat.view(f"V{flat[0].nbytes}")[:, 0], return_inverse=True)[1]


class FeatureRows(DenseRows):
    """Rows that already are a linear model's features, and pass through its feature map."""


class SparseRows(Rows):
    """A CSR matrix, of which no more than a batch is ever dense."""

    data: sparse.csr_array

    def take(
        self, index: Index, device: torch.device, dtype: torch.dtype = torch.float64
    ) -> torch.Tensor:
        return as_tensor(self.data[index].toarray()).to(dtype).to(device)

    def same_as(self, other: Self) -> np.ndarray:
        return np.diff((self.data != sparse.csr_array(other.data)).indptr) == 0

    def identities(self) -> np.ndarray:
        matrix = self.data.sorted_indices()
        matrix.eliminate_zeros()
        spans = map(slice, matrix.indptr[:-1], matrix.indptr[1:])
        keys = ((matrix.indices[span].tobytes(), matrix.data[span].tobytes()) for span in spans)
        labels: dict[tuple[bytes, bytes], int] = {}
        return np.array([labels.setdefault(key, len(labels)) for key in keys])


def numeric_rows(X: Any, *, allow_nd: bool = False) -> DenseRows | SparseRows:
    """Check that `X` is a finite numeric matrix and wrap it, without a copy where possible."""
    if is_numeric_array(X, 2):
        check_finite(X, "X")
        return DenseRows(np.asarray(X))
    try:
        X = check_array(X, "csr", dtype=NUMERIC_TYPES, allow_nd=allow_nd, input_name="X")
    except (TypeError, ValueError) as error:
        error.add_note(
            "Text, dates and missing values need a preprocessor= that makes numbers of them."
        )
        raise
    if not sparse.issparse(X):
        return DenseRows(X)
    return SparseRows(canonical(sparse.csr_array(X, dtype=np.float64)))


def canonical(matrix: sparse.csr_array) -> sparse.csr_array:
    if not matrix.has_canonical_format:  # SciPy would later sort the user's own arrays in place.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
