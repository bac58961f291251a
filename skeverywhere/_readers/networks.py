"""Our torch networks."""

from collections.abc import Callable
from itertools import chain

import numpy as np
import torch
from torch import nn

from skeverywhere._forms.base import Clipped, Form, Unread
from skeverywhere._forms.network import UNKNOWN_NETWORK, Layer, Perceptron, relu
from skeverywhere._models.mlp import ACTIVATIONS, MLPFunction
from skeverywhere._models.monotone import MonotonePerceptron
from skeverywhere._models.network import NetworkFunction
from skeverywhere._readers.registry import reads
from skeverywhere._table.columns import unwrap_tensor

NO_BOUNDS = (
    "no bound is known on this kind of model; a linear model, Spline, Polynomial, Kernel or MLP "
    "would allow a proof"
)


@reads("skeverywhere", "ModuleFunction")
def _module(function: NetworkFunction) -> Form:
    return Clipped.of(Unread(NO_BOUNDS), function.output_range)


@reads("skeverywhere", "MLPFunction")
def _mlp(function: MLPFunction) -> Form:
    form: Form = Unread(UNKNOWN_NETWORK)
    layers, buffers = _layers(function.module), map(_array, function.buffers())
    numbers = chain(buffers, *(layer[:2] for layer in layers))
    if layers and all(np.isfinite(x).all() for x in numbers) and (function.scale > 0).all():
        center, scale, baseline = map(_array, (function.center, function.scale, function.baseline))
        eps = torch.finfo(function.dtype).eps
        form = Perceptron(center, scale, layers, function.spread.item(), baseline, eps)
    return Clipped.of(form, function.output_range)


def _layers(module: nn.Module) -> list[Layer]:
    """Return the layers as they predict, or none unless all of them are known."""
    if type(module) is MonotonePerceptron:
        linear, kinds = module.layers(), [(n, module.activation) for n in module.n_tanh]
    elif type(module) is nn.Sequential:
        steps = [step for step in module if type(step) is not nn.Dropout]
        linear = [(step.weight, step.bias) for step in steps[::2] if type(step) is nn.Linear]
        kinds = [(0, step) for step in steps[1::2]]
    else:
        return []
    # Another activation may even mix the units.
    if len(linear) != len(kinds) + 1 or any(type(k) not in ACTIVATIONS.values() for _, k in kinds):
        return []
    *hidden, last = [(_array(matrix), _array(bias)) for matrix, bias in linear]
    return [
        *(
            Layer(matrix, bias, len(bias) if type(kind) is nn.Tanh else n_tanh, _in_numpy(kind))
            for (matrix, bias), (n_tanh, kind) in zip(hidden, kinds, strict=True)
        ),
        Layer(*last),
    ]


def _in_numpy(activation: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    return relu if type(activation) is nn.ReLU else lambda x: _array(activation(torch.tensor(x)))


def _array(tensor: object) -> np.ndarray:
    return np.asarray(unwrap_tensor(tensor), dtype=np.float64)
