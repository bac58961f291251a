"""A user's own torch module as a model."""

import re
import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn

from skeverywhere._core.checks import check_choice
from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import CPU, DenseRows, Index, Rows, numeric_rows
from skeverywhere._core.tasks import Task
from skeverywhere._models.network import Network, NetworkFunction
from skeverywhere._models.records import Collate, record_rows

# Names of autograd nodes: those that give probabilities, and those that only rearrange them.
SQUASHING = re.compile(r"(Sigmoid|Hardsigmoid|Softmax)Backward")
REARRANGING = re.compile(r"(View|UnsafeView|Reshape|Squeeze|Unsqueeze|Select|Slice|Clone|ToCopy)")


class ModuleFunction(NetworkFunction):
    """A user's module. It gets integer arrays as tokens if it has an embedding layer."""

    def __init__(self, module: nn.Module, task: Task, *, standardize_target: bool) -> None:
        super().__init__(module, task, standardize_target=standardize_target)
        self.embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())

    def take(self, rows: Rows, index: Index, device: torch.device) -> Any:
        tokens = self.embeds and isinstance(rows, DenseRows) and rows.data.dtype.kind in "iu"
        batch = rows.take(index, device, torch.int64 if tokens else self.dtype)
        # A slice may share the user's memory, and a module may work in place.
        return batch.clone() if torch.is_tensor(batch) and isinstance(index, slice) else batch


class Module(Network):
    """Any torch module. `model=module` is short for `model=Module(module)`.

    The module is called with one argument, a batch, and returns a tensor of shape
    (batch_size, n_outputs): a prediction per target, one logit for two classes, or a logit per
    class for more. With one output, (batch_size,) will do.

    `fit` trains a copy, which is `model_.module` afterwards. Frozen parameters stay frozen. The
    estimator's `alpha` penalises the trainable parameters with more than one dimension.

    Parameters
    ----------
    module : torch.nn.Module or callable
        A module, whose present parameters are the start of training; or a function without
        arguments that returns a new one, whose initial parameters then follow `random_state`.
    collate : callable, default=None
        A function from a list of records to a batch: a tensor, an object with a `to` method, or
        tuples, lists and dicts of these. X is then any sequence of records, such as graphs or
        texts. Without it, X is an array with any number of dimensions. It is not scaled, and is
        cast to the module's type, unless it holds integers and the module has an embedding layer.
    standardize_target : bool, default=True
        Whether the module works on a standard scale: its outputs are multiplied by the spread of
        a regressor's target, and the best constant prediction is added. Pass False for a
        pretrained module whose outputs already are predictions or logits.

    See Also
    --------
    MLP : The built-in network.
    skeverywhere.nn.PointwiseConstraint : For a training loop of one's own.

    Examples
    --------
    >>> import torch
    >>> from skeverywhere import Module, PointwiseConstrainedClassifier
    >>> def pad(texts):
    ...     return torch.tensor([list(text.ljust(8).encode()) for text in texts])
    >>> def network():
    ...     return torch.nn.Sequential(torch.nn.EmbeddingBag(256, 16), torch.nn.Linear(16, 1))
    >>> model = PointwiseConstrainedClassifier(model=Module(network, pad), random_state=0)
    >>> model.fit(["abba", "baab", "yzzy", "zyyz"], [0, 0, 1, 1]).predict(["abab", "zyzy"])
    array([0, 1])
    """

    def __init__(
        self,
        module: nn.Module | Callable[[], nn.Module],
        collate: Collate | None = None,
        *,
        standardize_target: bool = True,
    ) -> None:
        self.module = module
        self.collate = collate
        self.standardize_target = standardize_target

    @property
    def _is_tabular(self) -> bool:  # type: ignore[override]
        return self.collate is None

    @property
    def _accepts_sparse(self) -> bool:  # type: ignore[override]
        return self.collate is None

    def _n_weights(self, rows: Rows) -> float:
        return sum(p.numel() for p in self._instance().parameters() if not nn.parameter.is_lazy(p))

    def _validate(self) -> None:
        if not callable(self.module):
            raise ValueError(
                "module must be a torch.nn.Module or a function that returns one; "
                f"got {self.module!r}."
            )
        if not (self.collate is None or callable(self.collate)):
            raise ValueError(
                f"collate must map a list of records to a batch; got {self.collate!r}."
            )
        check_choice("standardize_target", self.standardize_target, [True, False])

    def _rows(self, X: Any) -> Rows:
        if self.collate is not None:
            return record_rows(X, self.collate)
        if not hasattr(X, "shape"):
            X = np.asarray(X)
        if isinstance(X, np.ndarray) and X.dtype.kind in "iu" and X.dtype != np.uint8:
            X = X.astype(np.int64, copy=False)  # Tokens must not turn into floats.
        return numeric_rows(X, allow_nd=True)

    def _instance(self) -> nn.Module:
        """Return the user's module, or a new one from their function. It must not be changed."""
        module = self.module if isinstance(self.module, nn.Module) else self.module()
        if not isinstance(module, nn.Module):
            raise ValueError(
                f"module() must return a torch.nn.Module; got {type(module).__name__}."
            )
        return module

    def _build(self, problem: Problem, seed: int) -> ModuleFunction:
        module = self._instance()
        if not any(p.requires_grad for p in module.parameters()):
            raise ValueError("The module has no parameters that require gradients: nothing to fit.")
        # A factory's result is copied too, since it may hold a shared, pretrained part.
        function = ModuleFunction(
            deepcopy(module).to(CPU), problem.task, standardize_target=self.standardize_target
        )
        _check_output(function.eval(), problem)
        return function


def _check_output(function: ModuleFunction, problem: Problem) -> None:
    """Run the module on a few rows, which also gives lazy layers their shapes."""
    n_outputs = problem.task.n_outputs
    # With as many rows as outputs, a transposed result would pass.
    index = np.arange(2 if n_outputs == 3 else 3) % len(problem.train)
    if problem.task.is_classification:
        _warn_of_probabilities(function.module(function.take(problem.train, index, CPU)))
    # Last, since a module that keeps an activation with its graph cannot be copied.
    with torch.no_grad():
        output = function.module(function.take(problem.train, index, CPU))
    shape = (len(index), n_outputs)
    accepted = [shape, shape[:1]] if n_outputs == 1 else [shape]
    if torch.is_tensor(output) and output.shape in accepted:
        return
    if not problem.task.is_classification:
        meaning = "one prediction per target"
    else:
        meaning = "one logit per class" if n_outputs > 1 else "a single logit for two classes"
    got = f"shape {tuple(output.shape)}" if torch.is_tensor(output) else type(output).__name__
    raise ValueError(
        f"For a batch of {len(index)} rows, the module must return a tensor of shape {shape}, "
        f"{meaning}; got {got}. Change its last layer, or wrap it."
    )


def _warn_of_probabilities(output: Any) -> None:
    """Find the last operation in the autograd graph, which shows functions as well as layers."""
    node = getattr(output, "grad_fn", None)
    while node is not None and REARRANGING.match(node.name()):
        node = node.next_functions[0][0]
    if node is not None and (found := SQUASHING.match(node.name())):
        warnings.warn(
            f"The module ends in a {found[1].lower()}, but its outputs are read as logits, so the "
            "predicted probabilities cannot come near 0 or 1. Remove that last step.",
            stacklevel=2,
        )
