"""A perceptron that is monotone in some inputs, whatever its weights."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from skeverywhere._core.problem import Problem
from skeverywhere._models.mlp import ACTIVATIONS, MLP, MLPFunction

FREE = -1  # The path that reads no monotone input.
SMOOTHING = 0.02  # Weights that rest on the kink of a plain abs would stall a line search.


class MonotonePerceptron(nn.Module):
    """Layers in which a weight is free, has a fixed sign, or is absent.

    The first `n_tanh[k]` units of hidden layer k are tanh units, and the rest use `activation`.
    `masks` holds two matrices for each layer: where a weight may be positive, and where negative.
    """

    def __init__(
        self,
        masks: Sequence[tuple[np.ndarray, np.ndarray]],
        n_tanh: Sequence[int],
        activation: nn.Module,
        dropout: float,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.n_tanh, self.activation, self.dropout = tuple(n_tanh), activation, dropout
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for k, (positive, negative) in enumerate(masks):
            free = torch.from_numpy(positive & negative).double()
            sign = torch.from_numpy(1.0 * positive - negative)
            # Outside the state_dict, so that a warm start cannot bring in another fit's signs.
            self.register_buffer(f"free_{k}", free, persistent=False)
            self.register_buffer(f"sign_{k}", sign, persistent=False)
            # Units that rise together add up, where those with random signs would cancel.
            n_free, n_signed = (m.abs().sum(1, keepdim=True).clamp(min=1) for m in (free, sign))
            bound = free / n_free.sqrt() + 2 * sign.abs() / (n_signed if k else n_signed.sqrt())
            self.weights.append(_uniform(bound, generator))
            self.biases.append(_uniform(bound.amax(dim=1), generator))

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return the matrix and the bias that each layer applies."""
        layers = []
        for k, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            free, sign = getattr(self, f"free_{k}"), getattr(self, f"sign_{k}")
            layers.append((weight * (free + sign * torch.tanh(weight / SMOOTHING)), bias))
        return layers

    def forward(self, units: Tensor) -> Tensor:
        *hidden, last = self.layers()
        for layer, n in zip(hidden, self.n_tanh, strict=True):
            units = nn.functional.linear(units, *layer)
            units = torch.cat([units[:, :n].tanh(), self.activation(units[:, n:])], dim=1)
            units = nn.functional.dropout(units, self.dropout, self.training)
        return nn.functional.linear(units, *last)


def _uniform(bound: Tensor, generator: torch.Generator) -> nn.Parameter:
    values = torch.empty(bound.shape, dtype=torch.float32, device="cpu")
    return nn.Parameter((values.uniform_(-1, 1, generator=generator) * bound.float()).double())


class MonotoneMLP(MLP):
    """An `MLP` whose output k rises with input i only if `may_rise[k, i]`, and so for `may_fall`.

    Outputs with the same restrictions share a path of tanh units, joined by weights that are never
    negative. The unrestricted inputs also take an ordinary path, which feeds every layer freely.
    Each path has the widths of the `MLP`.
    """

    def __init__(self, mlp: MLP, may_rise: np.ndarray, may_fall: np.ndarray) -> None:
        super().__init__(mlp.hidden_layer_sizes, activation=mlp.activation, dropout=mlp.dropout)
        self.mlp = mlp
        self.may_rise = may_rise
        self.may_fall = may_fall

    def _build(self, problem: Problem, seed: int) -> MLPFunction:
        allowed = np.stack([self.may_rise, self.may_fall], axis=1)
        is_free = allowed.all(axis=(0, 1))
        kinds, heads = np.unique(allowed, axis=0, return_inverse=True)
        names = [*range(len(kinds)), *[FREE] * bool(is_free.any())]
        # The path of each unit in each layer, down to the outputs.
        paths = [*(np.repeat(names, width) for width in self._widths()), heads.ravel()]
        first = np.where(paths[0][:, None, None] == FREE, is_free, kinds[paths[0]])
        masks = [(first[:, 0], first[:, 1])]
        for before, after in pairwise(paths):
            free = np.tile(before == FREE, (len(after), 1))
            masks.append((free | (before == after[:, None]), free))
        n_tanh = [len(kinds) * width for width in self._widths()]
        activation, generator = ACTIVATIONS[self.activation](), torch.Generator().manual_seed(seed)
        module = MonotonePerceptron(masks, n_tanh, activation, self.dropout, generator)
        return MLPFunction(module, problem).eval()
