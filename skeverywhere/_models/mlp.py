"""The built-in multi-layer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from skeverywhere._core.checks import check_choice, check_count, check_number
from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import BLOCK_SIZE, Rows
from skeverywhere._models.moments import column_means, column_spreads
from skeverywhere._models.network import Network, NetworkFunction

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


class MLPFunction(NetworkFunction):
    """A perceptron on standardised columns. It is trained in float32 and predicts in float64."""

    center: Tensor
    scale: Tensor

    def __init__(self, module: nn.Module, problem: Problem) -> None:
        super().__init__(module, problem.task, standardize_target=True)
        center, scale = _standardization(problem)
        self.register_buffer("center", torch.tensor(center))
        self.register_buffer("scale", torch.tensor(scale))
        widest = max(max(weight.shape) for weight in self.weights(module))
        self.chunk_size = max(BLOCK_SIZE // widest, 64)

    @property
    def training_dtype(self) -> torch.dtype:
        return torch.float32

    def inputs(self, batch: Tensor) -> Tensor:
        return ((batch - self.center) / self.scale).to(self.dtype)


def _standardization(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Return the number to subtract from each column, and the number to divide it by."""
    (rows, weight), group = problem.typical, problem.group
    if not sparse.issparse(rows.data):
        return column_means(rows, weight, group), column_spreads(rows, weight, group)
    # Sparse columns are rare, and their standard deviation would blow them up.
    scale = np.maximum.reduce(group.gather(abs(rows.data).max(axis=0).toarray().reshape(-1)))
    return np.zeros_like(scale), np.where(scale > 0, scale, 1.0)


def _linear(n_in: int, n_out: int, generator: torch.Generator) -> nn.Linear:
    """Return a layer initialised as torch does, but without using the global generator."""
    layer = nn.Linear(n_in, n_out, device="meta")
    bound = 1 / math.sqrt(n_in)
    for name, shape in (("weight", (n_out, n_in)), ("bias", (n_out,))):
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        values.uniform_(-bound, bound, generator=generator)
        setattr(layer, name, nn.Parameter(values.double()))
    return layer


class MLP(Network):
    """A multi-layer perceptron, the model behind `model="mlp"`.

    It standardises dense columns and the target itself, but divides a column of two values by its
    range, and a sparse one by its largest magnitude. It trains in float32 and predicts in float64.
    The estimator's `alpha` penalises the weights of the standardised network, so it has no unit.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(64, 64)
        The width of each hidden layer.
    activation : {"relu", "gelu", "silu", "tanh"}, default="relu"
        The function after each hidden layer.
    dropout : float, default=0.0
        The fraction of hidden units that each training step leaves out.

    See Also
    --------
    Module : Any other torch module.
    Adam : The solver that trains it by default.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import MLP, PointwiseConstrainedRegressor
    >>> X = np.linspace(-1, 1, 50)[:, None]
    >>> model = PointwiseConstrainedRegressor(0.05, np.inf, model=MLP((32, 32)), random_state=0)
    >>> model.fit(X, np.abs(X[:, 0])).certificate_.feasible
    True
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (64, 64),
        *,
        activation: str = "relu",
        dropout: float = 0.0,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.dropout = dropout

    @property
    def _draws_random_numbers(self) -> bool:
        return self.dropout > 0

    def _widths(self) -> list[int]:
        sizes = np.ravel(np.array(self.hidden_layer_sizes, dtype=object))
        return [check_count("Each of hidden_layer_sizes", size) for size in sizes]

    def _keeps_directions(self, *, is_encoded: bool, has_swaps: bool) -> bool:
        return not is_encoded

    def _n_weights(self, rows: Rows) -> float:
        return sum(a * b for a, b in pairwise([super()._n_weights(rows), *self._widths(), 1]))

    def _validate(self) -> None:
        self._widths()
        check_choice("activation", self.activation, ACTIVATIONS)
        if check_number("dropout", self.dropout) >= 1:
            raise ValueError(f"dropout must be less than 1; got {self.dropout!r}.")

    def _build(self, problem: Problem, seed: int) -> MLPFunction:
        generator = torch.Generator().manual_seed(seed)
        widths = [problem.train.data.shape[1], *self._widths()]
        layers: list[nn.Module] = []
        for n_in, n_out in pairwise(widths):
            layers += [_linear(n_in, n_out, generator), ACTIVATIONS[self.activation]()]
            if self.dropout:
                layers.append(nn.Dropout(self.dropout))
        layers.append(_linear(widths[-1], problem.task.n_outputs, generator))
        return MLPFunction(nn.Sequential(*layers), problem).eval()
