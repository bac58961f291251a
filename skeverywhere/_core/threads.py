"""Shares the cores between NumPy, SciPy and torch, whose pools would spin against one another."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

import torch
from threadpoolctl import LibController, ThreadpoolController

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
FEWEST_JOBS = 4  # For each thread, to pay for waking it.

_lock, _held, _n_blocks = threading.Lock(), ExitStack(), 0
_pool: ThreadPoolExecutor | None = None
_withheld: ContextVar[int] = ContextVar("withheld", default=0)


@functools.cache
def _libraries(user_api: str) -> list[LibController]:
    return ThreadpoolController().select(user_api=user_api).lib_controllers  # It takes a while.


def _limit(user_api: str, stack: ExitStack) -> None:
    # The controller's own `limit` would describe every library anew, several times in each fit.
    for library in _libraries(user_api):
        stack.callback(library.set_num_threads, library.get_num_threads())
        library.set_num_threads(1)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Leave the cores to torch, LightGBM and `in_threads`, in a block or a decorated function.

    The limit is the whole process's, so the last thread to leave is the one that lifts it.
    """
    global _n_blocks, _pool
    with _lock:
        if not _n_blocks:
            _limit("blas", _held)
        _n_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _n_blocks -= 1
            if not _n_blocks:
                _pool = None
                _held.close()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Leave the cores to `in_threads` alone. OpenMP's limit is the calling thread's own."""
    with ExitStack() as stack:
        stack.callback(_withheld.reset, _withheld.set(_n_threads()))
        _limit("openmp", stack)
        yield


def _n_threads() -> int:
    return _withheld.get() or torch.get_num_threads()


def in_threads(function: Callable[[Job], Outcome], jobs: Sequence[Job]) -> list[Outcome]:
    """Map a function of NumPy's over jobs of like size, on as many threads as torch may use."""
    global _pool
    if (n_threads := min(_n_threads(), len(jobs) // FEWEST_JOBS)) < 2:
        return [function(job) for job in jobs]
    outcomes: dict[int, Outcome] = {}
    waiting = enumerate(jobs)  # Shared, so that a thread which starts late does less.

    def work() -> None:
        for position, job in waiting:
            outcomes[position] = function(job)

    with one_blas_thread():
        with _lock:  # Fits that overlap share these threads, which end with the last of them.
            _pool = _pool or _held.enter_context(ThreadPoolExecutor(_n_threads() - 1))
        others = [_pool.submit(copy_context().run, work) for _ in range(n_threads - 1)]
        work()
        for other in others:
            if not other.cancel():
                other.result()
    return [outcomes[position] for position in range(len(jobs))]
