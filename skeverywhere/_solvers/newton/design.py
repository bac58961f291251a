"""The linear map from the parameters θ to a term's outputs, for dense and sparse rows."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skeverywhere._core.digits import EPS
from skeverywhere._core.problem import Inputs
from skeverywhere._core.products import times, transposed_times
from skeverywhere._core.rows import DenseRows, Rows, SparseRows, as_tensor, blocks, canonical
from skeverywhere._solvers.newton.basis import Basis, View, apply

# torch warns once in a process that these tensors are in beta. A filter is not safe among the
# threads of fits, so that one warning is drawn here.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), device="cpu", check_invariants=False)


class Design(ABC):
    """A matrix A with a row for each row of a term, and a column for each row of θ."""

    n_rows: int
    size: int

    @abstractmethod
    def matvec(self, theta: Tensor) -> Tensor:
        """Return Aθ."""

    @abstractmethod
    def rmatvec(self, slopes: Tensor) -> Tensor:
        """Return Aᵀ·slopes."""

    @abstractmethod
    def take(self, index: Tensor | slice) -> Tensor:
        """Return a bounded number of rows of A, dense."""

    def subset(self, index: Tensor) -> "Design":
        return ExplicitDesign(self.take(index))

    def overlap(self, scale: Tensor) -> Tensor:
        """Return A·diag(scale)·Aᵀ, for a design of few rows."""
        rows = self.take(slice(None))
        return (rows * scale) @ rows.T


class ExplicitDesign(Design):
    """A itself, where it is small."""

    def __init__(self, matrix: Tensor) -> None:
        self.n_rows, self.size = matrix.shape
        self._transposed = matrix.T.contiguous()  # Both products are fastest in this layout.
        self._matrix = self._transposed.T

    def matvec(self, theta: Tensor) -> Tensor:
        return self._matrix @ theta

    def rmatvec(self, slopes: Tensor) -> Tensor:
        return self._transposed @ slopes

    def take(self, index: Tensor | slice) -> Tensor:
        return self._matrix[index]


class ImplicitDesign(Design):
    """Raw rows, with the basis applied to θ and not to them. Differences have `constant` 0."""

    def __init__(self, n_rows: int, basis: Basis, constant: float) -> None:
        self.n_rows, self.size = n_rows, basis.size
        self._basis, self._constant = basis, constant
        self._mean = constant * basis.mean  # The part of the centring that the products leave out.

    @abstractmethod
    def _times(self, coef: Tensor) -> Tensor: ...

    @abstractmethod
    def _transposed_times(self, slopes: Tensor) -> Tensor: ...

    def matvec(self, theta: Tensor) -> Tensor:
        basis = self._basis
        coef = apply(basis.transform, theta[: basis.rank])
        outputs = self._times(coef)
        if basis.intercept:
            outputs += self._constant * theta[-1] - self._mean @ coef
        return outputs

    def rmatvec(self, slopes: Tensor) -> Tensor:
        total = slopes.sum(dim=0, keepdim=True)
        raw = self._transposed_times(slopes) - self._mean.unsqueeze(1) * total
        return self._basis.pull_back(raw, self._constant * total)


class StreamedDesign(ImplicitDesign):
    """Dense rows of any type, read a block at a time."""

    def __init__(self, data: np.ndarray, basis: Basis, constant: float) -> None:
        super().__init__(len(data), basis, constant)
        self._device, self._data = basis.mean.device, as_tensor(data)
        with suppress(torch.OutOfMemoryError):  # Rows that do not fit go over block by block.
            self._data = self._data.to(self._device)
        # Centring after the product is cheaper, but cancels where a column has a large offset.
        self._origin = None
        if (self._mean.abs() > 1e3 * basis.deviation).any():
            self._origin, self._mean = self._mean, torch.zeros_like(self._mean)

    def _read(self, index: Tensor | slice) -> Tensor:
        index = index if isinstance(index, slice) else index.to(self._data.device)
        return self._data[index].to(self._device).double()

    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        for block in blocks(*self._data.shape):
            rows = self._read(block)
            yield block, rows if self._origin is None else rows - self._origin

    def _times(self, coef: Tensor) -> Tensor:
        outputs = coef.new_empty(self.n_rows, coef.shape[1])
        for block, rows in self._blocks():
            outputs[block] = rows @ coef
        return outputs

    def _transposed_times(self, slopes: Tensor) -> Tensor:
        result = slopes.new_zeros(self._data.shape[1], slopes.shape[1])
        for block, rows in self._blocks():
            result.addmm_(rows.T, slopes[block])
        return result

    def take(self, index: Tensor | slice) -> Tensor:
        return self._basis.express(self._read(index), self._constant)


class HostDesign(StreamedDesign):
    """The same, for a fit on the CPU."""

    def _times(self, coef: Tensor) -> Tensor:
        if not coef.any():  # As at a cold start.
            return coef.new_zeros(self.n_rows, coef.shape[1])
        return self._product(times, coef)

    def _transposed_times(self, slopes: Tensor) -> Tensor:
        return self._product(transposed_times, slopes)

    def _product(self, product: Callable[..., np.ndarray], other: Tensor) -> Tensor:
        origin = None if self._origin is None else self._origin.numpy()
        return torch.from_numpy(product(self._data.numpy(), other.numpy(), origin))


class SparseDesign(ImplicitDesign):
    """Sparse rows, held in both orientations so that both products run along rows."""

    def __init__(self, data: sparse.csr_array, basis: Basis, constant: float) -> None:
        super().__init__(data.shape[0], basis, constant)
        self._device, self._data = basis.mean.device, data
        self._matrix, self._transposed = self._to_torch(data), self._to_torch(data.T.tocsr())

    def _to_torch(self, matrix: sparse.csr_array) -> Tensor:
        matrix = canonical(matrix)
        index_type = np.int32 if max(matrix.nnz, *matrix.shape) < 2**31 else np.int64
        indices = (a.astype(index_type, copy=False) for a in (matrix.indptr, matrix.indices))
        parts = (as_tensor(np.ascontiguousarray(a)) for a in (*indices, matrix.data))
        starts, columns, values = parts
        tensor = torch.sparse_csr_tensor(
            starts, columns, values, size=matrix.shape, check_invariants=False
        )
        return tensor.to(self._device)

    @staticmethod
    def _product(matrix: Tensor, columns: Tensor) -> Tensor:
        if columns.shape[1] == 1:
            return torch.mv(matrix, columns[:, 0]).unsqueeze(1)
        return matrix @ columns

    def _times(self, coef: Tensor) -> Tensor:
        return self._product(self._matrix, coef)

    def _transposed_times(self, slopes: Tensor) -> Tensor:
        return self._product(self._transposed, slopes)

    def _rows(self, index: Tensor | slice) -> sparse.csr_array:
        return self._data[index if isinstance(index, slice) else index.cpu().numpy()]

    def take(self, index: Tensor | slice) -> Tensor:
        rows = SparseRows(self._rows(index)).take(slice(None), self._device)
        return self._basis.express(rows, self._constant)

    def subset(self, index: Tensor) -> Design:
        return SparseDesign(self._rows(index), self._basis, self._constant)

    def overlap(self, scale: Tensor) -> Tensor:
        basis = self._basis
        if basis.whitened:
            return super().overlap(scale)
        columns = (scale[: basis.rank] * basis.transform.square()).cpu().numpy()
        product = sparse.csr_array(self._data * columns) @ self._data.T
        result = torch.from_numpy(product.toarray()).to(self._device)
        return result + self._constant**2 * scale[-1] if basis.intercept else result


def combine(inputs: Inputs) -> tuple[Rows, float]:
    """Return the rows of Σ sign·f(rows), and Σ sign."""
    constant = math.fsum(sign for sign, _ in inputs)
    if len(inputs) == 1 == constant:
        return inputs[0][1], 1.0
    first, *rest = (sign * rows.data.astype(np.float64) for sign, rows in inputs)
    data = sum(rest, first)
    if len(inputs) > 2:  # What rounding leaves of a sum that cancels must not become a constraint.
        size = sum(abs(sign * rows.data) for sign, rows in inputs)
        data = data * (abs(data) > 2 * len(inputs) * EPS * size)
    rows = SparseRows(sparse.csr_array(data)) if sparse.issparse(data) else DenseRows(data)
    return rows, constant


def make_design(view: View, basis: Basis, largest_copy: int) -> Design:
    data, constant = view.rows.data, view.constant
    if sparse.issparse(data):
        return SparseDesign(sparse.csr_array(data), basis, constant)
    if data.size <= largest_copy:
        rows = DenseRows(data).take(slice(None), basis.mean.device)
        return ExplicitDesign(basis.express(rows, constant))
    if len(data) * basis.size > largest_copy:
        return (HostDesign if basis.mean.is_cpu else StreamedDesign)(data, basis, constant)
    wide = (DenseRows(data).take(block, basis.mean.device) for block in blocks(*data.shape))
    return ExplicitDesign(torch.cat([basis.express(rows, constant) for rows in wide]))
