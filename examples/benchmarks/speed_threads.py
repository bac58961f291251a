"""
What the other cores add
========================

The rows of ``speed.py`` that time fits, proofs and repairs with the default threads and with one.
"""

from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController
from timing import make_data, medians, ours

import skeverywhere as sk


def jobs():
    """Yield the name of each job, a function that does it, and the number of runs to time."""
    from lightgbm import LGBMRegressor

    def fit(n_rows, n_columns, n_classes=0, **options):
        return partial(
            ours(n_classes, "cpu", **options).fit, *make_data(n_rows, n_columns, n_classes)
        )

    X, y = make_data(5000, 8)
    trees, box = LGBMRegressor(verbose=-1).fit(X, y), sk.Box.from_rows(X)
    shape = {"up": sk.Increasing(int(np.argmax(y @ X)))}
    cube = sk.Box(dict.fromkeys(range(3), (0, 1)))
    yield "regression, 10,000x50", fit(10_000, 50), 31
    yield "regression, 100,000x50", fit(100_000, 50), 11
    yield "regression, 1,000,000x50", fit(1_000_000, 50), 5
    yield "two classes, 10,000x50", fit(10_000, 50, 2), 31
    yield "two classes, 1,000,000x50", fit(1_000_000, 50, 2), 3
    yield "five classes, 10,000x50", fit(10_000, 50, 5), 5
    yield "monotone spline, 100,000x8", fit(100_000, 8, model="spline", constraints=shape), 5
    yield "kernel, 3,000x8", fit(3000, 8, model="kernel", random_state=0), 3
    yield "perceptron, 5,000x8", fit(5000, 8, model="mlp", max_iter=5, random_state=0), 7
    yield "boosting, 50,000x20", fit(50_000, 20, tolerance=1.5, model="boosting"), 5
    yield "verify", lambda: sk.verify(trees, shape["up"], box), 7
    yield "repair", lambda: sk.repair(trees, shape, X), 5
    yield "approximate", lambda: sk.approximate(lambda x: np.exp(x.prod(axis=1)), cube, 1e-5), 3


def threads(device):
    for name, job, n_repeats in jobs():
        job()
        alone = ThreadpoolController().wrap(limits=1)(job)
        default, one = medians(job, alone, n_repeats=n_repeats)
        print(f"{name}: {default:.3f} s; on one thread {one:.3f} s; {default / one:.2f}x")
