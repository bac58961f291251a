"""One rank of test_distributed.py. torchrun starts it, with a folder for its results."""

import os
import pickle
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch.distributed as dist
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from skeverywhere import Kernel, Monotonic, RequiredCases, Shift
from tests.kinds import classification, classifier, regression, regressor

X, y = regression(60)
LABELS = classification(60, n_classes=3)[1]
order = np.argsort(LABELS == 2, kind="stable")  # The first shard lacks a class.
X, y, LABELS = X[order], y[order], LABELS[order]
SHARDS = [slice(17), slice(17, None)]
WEIGHT = np.r_[0, np.resize([1.0, 2.0], 59)]  # Only the first shard has a row of weight zero.
CONSTRAINTS = {"up": Monotonic(Shift(1, 1), 0.5), "cases": RequiredCases(X[:2] + 1, [3, -3], 0.5)}

EXACT = {
    "regression": (regressor("linear", "auto", tol=1e-12), X, y, None),
    "absolute error": (regressor(loss="absolute_error", alpha=0.1, tol=1e-10), X, y, WEIGHT),
    "two classes": (classifier("linear", 0.9, np.inf, tol=1e-12), X, LABELS == 2, None),
    "three classes": (classifier("linear", "auto", tol=1e-12), X, LABELS, WEIGHT),
    "sparse": (regressor(tol=1e-12), sparse.csr_array(X.clip(0)), y, None),
    "kernel": (regressor(model=Kernel(), alpha=0.1, tol=1e-12), X, y, None),
    "constraints": (regressor(constraints=CONSTRAINTS, tol=1e-12), X, y, WEIGHT),
}
TRAINED = {
    "adam": (classifier("mlp", "auto", random_state=None, max_iter=20), X, LABELS, WEIGHT),
    "lbfgs": (regressor("lbfgs"), X, y, None),
    "landmarks": (regressor("kernel", random_state=None), X, y, None),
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
    return {
        "stopped": (stopped, X, y, None),
        "bad rows": (regressor(), X * [1, np.nan][rank], y, None),
        "other columns": (regressor(), X[:, rank:], y, None),
        "during the solve": (regressor(loss=FailingLoss(rank)), X, y, None),
        "infeasible": (regressor("linear", 0.1, np.inf), X, y, None),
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
    if rank == 0:
        results["peer gone"] = fit(SHARDS[rank], regressor(), X, y)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    os._exit(0)  # Without a farewell, and without a status for torchrun to act on.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
