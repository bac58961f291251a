"""Seeding of the global generators that modules draw from, without a lasting change to them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock

import torch

# Fits in different threads would otherwise draw from each other's sequences.
_GLOBAL_GENERATORS = RLock()


def _has_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "get_rng_state")


def bookmark(device: torch.device) -> Callable[[], None]:
    """Return a function that rewinds the generators to where they are now."""
    on_host = torch.get_rng_state()
    if not _has_generator(device):
        return lambda: torch.set_rng_state(on_host)
    backend = torch.get_device_module(device)
    on_device = backend.get_rng_state(device)

    def rewind() -> None:
        torch.set_rng_state(on_host)
        backend.set_rng_state(on_device, device)

    return rewind


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the host and of one device, and restore them afterwards."""
    with _GLOBAL_GENERATORS:
        rewind = bookmark(device)
        try:
            torch.default_generator.manual_seed(seed)
            if _has_generator(device):
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield
        finally:
            rewind()
