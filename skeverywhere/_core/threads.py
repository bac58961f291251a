"""Keeps NumPy's and SciPy's pools of threads from spinning against one another, and torch's."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController

_lock, _limits, _n_blocks = threading.Lock(), ExitStack(), 0


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")  # Finding them takes milliseconds.


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Leave the cores to torch and LightGBM, in a block or a decorated function.

    The limit is the whole process's, so the last thread to leave is the one that lifts it.
    """
    global _n_blocks
    with _lock:
        if not _n_blocks:
            _limits.enter_context(_blas().limit(limits=1))
        _n_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _n_blocks -= 1
            if not _n_blocks:
                _limits.close()
