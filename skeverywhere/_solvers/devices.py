"""The choice of a torch device, and of its threads on the CPU, made anew in each fit."""

import functools
import warnings
from itertools import chain

import torch
from scipy import sparse

from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import CPU, Rows
from skeverywhere._core.tasks import Task
from skeverywhere._models.base import Model
from skeverywhere._models.linear import Linear
from skeverywhere._models.module import Module
from skeverywhere._solvers.base import Solver
from skeverywhere._solvers.training.randomness import seeded

# In float32, errors keep four digits up to this mean target, in units of the targets' spread.
LARGEST_OFFSET = 1e3
LARGEST_SPREAD = 1e12  # Nor do their squares leave its range, between this and its reciprocal.
# Rows times weights. Below it, launching a GPU's kernels should cost more than they save.
LEAST_WORK = 20_000_000
LEAST_SHARED_WORK = 2_000_000  # The same, for waking torch's threads.
MOST_STREAMED_WEIGHTS = 200  # Up to it, a quadratic program spends its time in reading the rows.


def select_device(
    requested: str | torch.device, solver: Solver, problem: Problem, model: Model
) -> torch.device:
    """Return the device to fit on: with "auto", the accelerator if this fit would gain by it."""
    if requested == "cpu":
        return CPU
    if requested == "auto":
        # Even asking whether CUDA is available breaks the workers that are forked later.
        has_none = torch.accelerator.current_accelerator() is None
        if has_none or not solver._uses_torch or _is_small(problem, model):
            return CPU
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None or _objection(found, solver, problem, model) or not _works(found):
            return CPU
        return found
    if failure := _failure(requested):
        raise ValueError(
            f"device={requested!r} is not available here ({failure}). Use device='auto' or 'cpu'."
        )
    device = torch.device(requested)
    if objection := _objection(device, solver, problem, model):
        raise ValueError(f"device={requested!r} cannot be used: {objection}. Use device='auto'.")
    return device


def _is_small(problem: Problem, model: Model) -> bool:
    with seeded(0, CPU):
        work = sum(len(rows) * model._n_weights(rows) for rows in problem.views)
    return work < LEAST_WORK and problem.group.size == 1  # Ranks must choose alike.


def threads_pay(model: Model, rows: Rows, task: Task) -> bool:
    """Say whether torch gains by its threads. Idle ones spin, and slow NumPy's products down."""
    if not isinstance(model, Linear):
        return True
    n_weights = model._n_weights(rows) * task.n_outputs
    is_narrow = n_weights <= MOST_STREAMED_WEIGHTS and not sparse.issparse(rows.data)
    return len(rows) * n_weights >= LEAST_SHARED_WORK and not (is_narrow and task.loss.quadratic)


def _failure(device: str | torch.device) -> str | None:
    """Run a kernel. A card that is too old for the build is "available", and takes copies."""
    try:
        torch.zeros(1).to(torch.device(device)).add(1).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None


@functools.cache
def _works(device: torch.device) -> bool:
    if failure := _failure(device):
        warnings.warn(
            f"torch finds a {device.type} device, but cannot compute on it ({failure}). Fits with "
            "device='auto' use the CPU. Install a build of torch for it, or pass device='cpu'.",
            stacklevel=2,
        )
    return not failure


def _objection(device: torch.device, solver: Solver, problem: Problem, model: Model) -> str | None:
    if device.type != "cpu" and not solver._uses_torch:
        return "torch does not fit boosted trees or a scikit-learn model"
    return _objection_to_mps(solver, problem, model) if device.type == "mps" else None


def _objection_to_mps(solver: Solver, problem: Problem, model: Model) -> str | None:
    if solver._needs_float64:
        return "this solver needs float64, which MPS lacks"
    offset, spread = abs(problem.task.baseline).max(), problem.task.spread
    if offset > LARGEST_OFFSET * spread or max(spread, 1 / spread) > LARGEST_SPREAD:
        return "the targets' offset or scale needs float64, which MPS lacks"
    needs_bags = isinstance(model, Linear) and sparse.issparse(problem.train.data)
    if isinstance(model, Module):
        with seeded(0, CPU):
            module = model._instance()
        if any(t.dtype == torch.float64 for t in chain(module.parameters(), module.buffers())):
            return "the module holds float64, which MPS lacks"
        needs_bags = any(isinstance(layer, torch.nn.EmbeddingBag) for layer in module.modules())
    if needs_bags and torch.__version__ < "2.10":
        return "sparse rows and EmbeddingBag need torch 2.10 on MPS"
    return None
