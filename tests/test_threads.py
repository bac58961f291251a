"""A fit or a proof leaves alone what other threads share."""

import ast
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from skeverywhere import PointwiseConstrainedRegressor
from skeverywhere._core.rows import as_tensor
from skeverywhere._core.threads import in_threads, one_blas_thread, one_torch_thread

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


@pytest.fixture
def two_threads():
    torch.get_num_threads()  # Its first call sets OpenMP's limit.
    with threadpool_limits(2):
        if torch.get_num_threads() != 2:
            pytest.skip("this build of torch does not use OpenMP")
        yield


def test_torch_gets_its_threads_back_after_an_error(two_threads):
    def tolerance(X, y):
        raise ZeroDivisionError(torch.get_num_threads())

    with pytest.raises(ZeroDivisionError, match="1"):
        PointwiseConstrainedRegressor(tolerance).fit([[0], [1]], [0, 1])
    assert torch.get_num_threads() == 2


def test_holding_torch_back_leaves_other_threads_alone(two_threads):
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.get_num_threads).result()
        other.submit(threadpool_limits, 2, "openmp").result()
        with one_torch_thread():
            assert (torch.get_num_threads(), other.submit(torch.get_num_threads).result()) == (1, 2)


def test_work_is_shared_by_as_many_threads_as_the_user_allows(two_threads):
    barrier, before = threading.Barrier(2, timeout=60), threading.active_count()

    def meet(job):
        barrier.wait()
        return job, threading.get_ident()

    with one_torch_thread():
        jobs, threads = zip(*in_threads(meet, range(20)), strict=True)
    assert (jobs, len(set(threads))) == (tuple(range(20)), 2)
    assert threading.active_count() == before
    own = threading.get_ident()
    with threadpool_limits(1):  # As in a worker of joblib.
        assert set(in_threads(lambda job: threading.get_ident(), range(20))) == {own}


def test_an_error_in_any_thread_is_raised(two_threads):
    for bad in 0, 19:
        with pytest.raises(ZeroDivisionError):
            in_threads(lambda job, bad=bad: 1 / (job - bad), range(20))


@pytest.mark.parametrize("order", ["C", "F"])
def test_threads_do_not_change_a_fit_of_many_blocks(two_threads, order):
    rng = np.random.default_rng(0)
    X = np.asarray(rng.normal(size=(60_000, 40)) + 50, dtype=np.float32, order=order)
    y, weight = X[:, 0] + rng.normal(size=len(X)), rng.uniform(0.5, 2, len(X))

    before = blas_threads()

    def fit(_=None):
        return PointwiseConstrainedRegressor().fit(X, y, sample_weight=weight)

    with ThreadPoolExecutor(2) as pool:
        fits = [fit(), *pool.map(fit, range(2))]
    with threadpool_limits(1):
        alone = fit()
    assert alone.certificate_.status == "optimal"
    for each in fits:
        np.testing.assert_allclose(each.predict(X), X @ alone.coef_ + alone.intercept_, rtol=1e-9)
    assert blas_threads() == before
