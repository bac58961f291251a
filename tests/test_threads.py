"""A fit or a proof leaves alone what other threads share."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from skeverywhere import PointwiseConstrainedRegressor
from skeverywhere._core.rows import as_tensor
from skeverywhere._core.threads import one_blas_thread

PACKAGE = Path(__file__).parents[1] / "skeverywhere"


def test_no_function_changes_the_filters_of_warnings():
    """Two threads that leave `catch_warnings` out of order keep a filter on for good."""
    found = [
        f"{path.name}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if getattr(node, "attr", "") in ("catch_warnings", "filterwarnings", "simplefilter")
    ]
    assert not found


def test_a_read_only_array_is_viewed_without_a_warning():
    array = np.arange(6.0).reshape(2, 3).T
    array.flags.writeable = False
    torch.set_warn_always(True)
    try:
        tensor = as_tensor(array)
    finally:
        torch.set_warn_always(False)
    assert (tensor.data_ptr(), tensor.tolist()) == (array.ctypes.data, array.tolist())
    assert not array.flags.writeable


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_has_one_thread_during_a_fit_and_its_own_again_after_an_error():
    def tolerance(X, y):
        raise ZeroDivisionError(blas_threads())

    with threadpool_limits(2, "blas"):
        before = blas_threads()
        with pytest.raises(ZeroDivisionError, match=r"\{1\}"):
            PointwiseConstrainedRegressor(tolerance).fit([[0], [1]], [0, 1])
        assert blas_threads() == before


def test_fits_that_overlap_restore_the_threads_when_the_last_one_ends():
    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == before
