"""Shelter from the settings of a caller's own torch code."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Make new tensors on the CPU, and switch autocast off, in a block or a decorated function.

    As a decorator it adds a frame, so a function that warns its caller uses the block.
    """
    with ExitStack() as stack:
        # A device context slows every torch call, so it is entered only to mask another.
        # In torch 2.7, `get_default_device` does not see one.
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
