"""The choice of a torch device, made anew in each fit."""

import torch

from skeverywhere._core.rows import CPU
from skeverywhere.solvers.base import Solver


def select_device(requested: str | torch.device, solver: Solver) -> torch.device:
    """Return the device to fit on: with "auto", the accelerator if the solver can use it."""
    if requested == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        return CPU if found is None or _objection(found, solver) else found
    try:
        device = torch.device(requested)
        torch.zeros(1).to(device).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"device={requested!r} is not available here ({str(error).splitlines()[0]}). "
            "Use device='auto' or 'cpu'."
        ) from error
    if objection := _objection(device, solver):
        raise ValueError(f"device={requested!r} cannot be used: {objection}. Use device='auto'.")
    return device


def _objection(device: torch.device, solver: Solver) -> str | None:
    if device.type != "cpu" and not solver._uses_torch:
        return "a scikit-learn model chooses its own device"
    if device.type == "mps" and solver._needs_float64:
        return "this solver needs float64, which MPS lacks"
    return None
