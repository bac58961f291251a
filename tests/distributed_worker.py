"""One rank of test_distributed.py. torchrun starts it, with a folder for its results."""

import os
import pickle
import platform
import sys
import warnings
from datetime import timedelta
from pathlib import Path

if os.environ.get("RANK") == "1":  # It rounds as an older CPU would. This must precede torch.
    os.environ.update(MKL_CBWR="COMPATIBLE", ATEN_CPU_CAPABILITY="default")
    os.environ.update(OPENBLAS_CORETYPE="Nehalem" if platform.machine() == "x86_64" else "ARMV8")

import numpy as np
import torch
import torch.distributed as dist
from scipy import sparse
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skeverywhere import LBFGS, Adam, Kernel, Monotonic, Polynomial, RequiredCases, Shift
from skeverywhere._solvers.newton.settings import NewtonSettings
from skeverywhere._solvers.newton.solver import Newton
from tests.device_cases import Unseeded
from tests.kinds import classification, classifier, regression, regressor

X, y = regression(60)
LABELS = classification(60, n_classes=3)[1]
order = np.argsort(LABELS == 2, kind="stable")  # The first shard lacks a class.
X, y, LABELS = X[order], y[order], LABELS[order]
SHARDS = [slice(17), slice(17, None)]
WEIGHT = np.r_[0, np.resize([1.0, 2.0], 59)]  # Only the first shard has a row of weight zero.
CONSTRAINTS = {"up": Monotonic(Shift(1, 1), 0.5), "cases": RequiredCases(X[:2] + 1, [3, -3], 0.5)}
SLACK = 100 * int(os.environ.get("RANK", 0))
ONE_SIDED = {"case": RequiredCases(X[:1], y[:1] + 2, 0.5 + SLACK, gamma=np.inf)}
ITERATIVE = Newton(NewtonSettings(most_whitened_columns=0))


with torch.random.fork_rng():
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    UNSEEDED = Unseeded()

EXACT = {
    "regression": (regressor("linear", "auto", tol=1e-12), X, y, None),
    "absolute error": (regressor(loss="absolute_error", alpha=0.1, tol=1e-10), X, y, WEIGHT),
    "two classes": (classifier("linear", 0.9, np.inf, tol=1e-12), X, LABELS == 2, None),
    "three classes": (
        classifier("linear", "auto", tolerance_quantile=0.6, tol=1e-12),
        X,
        LABELS,
        WEIGHT,
    ),
    "sparse": (regressor(tol=1e-12), sparse.csr_array(X.clip(0)), y, None),
    "kernel": (regressor(model=Kernel(), alpha=0.1, tol=1e-12), X, y, None),
    "iterative": (regressor(solver=ITERATIVE, alpha=0.1, tol=1e-12), X, y, None),
    "constraints": (regressor(constraints=CONSTRAINTS, tol=1e-12), X, y, WEIGHT),
}
TRAINED = {
    "adam": (classifier("mlp", "auto", random_state=None, max_iter=20), X, LABELS, WEIGHT),
    "lbfgs": (regressor("lbfgs"), X, y, None),
    "landmarks": (regressor("kernel", random_state=None), X, y, None),
    "flat kernel": (regressor(model=Kernel(length_scale=30.0), alpha=1e-8), X, y, None),
    "binds on one rank": (regressor("kernel", constraints=ONE_SIDED), X, y, None),
    "collinear": (regressor(alpha=1e-12), np.c_[X, X, 1e-9 * X[:, 0] ** 2 + X[:, 1]], y, None),
    "polynomial": (regressor(model=Polynomial(2)), X, y, None),
    "adam on a kernel": (regressor("kernel", solver=Adam(validation=0.2), max_iter=5), X, y, None),
    "module": (regressor("linear", 2.0, np.inf, model=UNSEEDED, max_iter=5), X, X[:, 0], None),
    "module by lbfgs": (regressor(model=UNSEEDED, solver=LBFGS(), max_iter=20), X, y, None),
    "preprocessor": (regressor(preprocessor=StandardScaler()), X, y, WEIGHT),
}


class FailingLoss:
    """A squared error that fails on one rank, well into the fit."""

    def __init__(self, rank):
        self.calls_left = 10 if rank == 1 else np.inf

    def __call__(self, output, y):
        self.calls_left -= 1
        if self.calls_left < 0:
            raise MemoryError("no room")
        return (output - y) ** 2


class Stop:
    """A scikit-learn callback that ends a fit at its first iteration."""

    def setup(self, estimator, context): ...

    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context):
        return True

    def teardown(self, estimator, context): ...


def failures(rank):
    stopped = regressor()
    if rank == 1 and hasattr(stopped, "set_callbacks"):
        stopped.set_callbacks(Stop())
    unregistered = torch.nn.Linear(3, 1)
    unregistered.register_forward_hook(lambda module, inputs, output: output + rank)
    return {
        "stopped": (stopped, X, y, None),
        "bad rows": (regressor(), X * [1, np.nan][rank], y, None),
        "other columns": (regressor(), X[:, rank:], y, None),
        "during the solve": (regressor(loss=FailingLoss(rank)), X, y, None),
        "infeasible": (regressor("linear", 0.1, np.inf), X, y, None),
        "other modules": (regressor(model=torch.nn.Linear(3, 1, bias=rank)), X, y, None),
        "other constants": (regressor(model=unregistered), X, y, None),
        "other alphas": (regressor(alpha=1 + rank), X, y, None),
        "no pickle": (regressor(preprocessor=FunctionTransformer(lambda X: X)), X, y, None),
        "other solvers": (regressor(solver=["newton", "adam"][rank]), X, y, None),
        "trees": (regressor("trees"), X, y, None),
    }


def fit(shard, model, *data):
    try:
        arguments = [None if values is None else values[shard] for values in data]
        return model.set_params(distributed=True).fit(*arguments)
    except Exception as error:
        return error


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    warnings.simplefilter("error")
    rank = dist.get_rank()
    # The failures come first: the fits after them show that the ranks are still in step.
    results = {
        name: fit(SHARDS[rank], *case) for name, case in (failures(rank) | EXACT | TRAINED).items()
    }
    alone = regressor(alpha=0.1, tol=1e-12, warm_start=True).fit(X[SHARDS[rank]], y[SHARDS[rank]])
    results["warm"] = fit(SHARDS[rank], alone, X, y)
    if rank == 0:
        results["peer gone"] = fit(SHARDS[rank], regressor(), X, y)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    os._exit(0)  # Without a farewell, and without a status for torchrun to act on.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
