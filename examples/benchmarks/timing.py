"""
Timing
======

The data and the clocks that the speed benchmarks share.
"""

import time
from pathlib import Path

import numpy as np

from skeverywhere import PointwiseConstrainedClassifier, PointwiseConstrainedRegressor

ALPHA, GAMMA = 1e-4, 5.0


def make_data(n_rows, n_columns, n_classes=0):
    """Return correlated columns, and a target with heavy-tailed noise or overlapping classes."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns))
    for column in range(1, n_columns):
        X[:, column] += 0.3 * X[:, column - 1]
    weights = rng.standard_normal((n_columns, max(n_classes, 1))) / np.sqrt(n_columns)
    if not n_classes:
        return X, X @ weights[:, 0] + 0.5 * rng.standard_t(5, n_rows)
    return X, (1.5 * X @ weights + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)


def ours(n_classes, device, **parameters):
    kind = PointwiseConstrainedClassifier if n_classes else PointwiseConstrainedRegressor
    return kind(device=device, **parameters)


def medians(*contenders, n_repeats):
    """Run the contenders in turn, and return the median seconds of each."""
    seconds = np.empty((n_repeats, len(contenders)))
    for repeat, position in np.ndindex(seconds.shape):
        start = time.perf_counter()
        contenders[position]()
        seconds[repeat, position] = time.perf_counter() - start
    return np.median(seconds, axis=0)


def resident_megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def extra_megabytes(work):
    Path("/proc/self/clear_refs").write_text("5")  # Linux: forget the peak so far.
    before = resident_megabytes("VmRSS")
    work()
    return resident_megabytes("VmHWM") - before
