"""
What adam reaches on real tables
================================

Measure what the adam solver reaches on real tables, with its default settings::

    python examples/benchmarks/network_quality.py DATA_FOLDER [--seed 0] [--only soft]

The folder holds tables from the UCI Machine Learning Repository as gzipped CSV files: concrete
(Yeh 1998), power_plant (Tüfekci and Kaya 2014), bike_sharing (Fanaee-T 2013) and satimage
(Srinivasan 1993).
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from skeverywhere import (
    InfeasibleToleranceError,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
)
from skeverywhere.metrics import tail_error

TARGETS = {"concrete": "strength", "power_plant": "PE", "bike_sharing": "cnt", "satimage": "label"}
ALPHA, GAMMA = 1e-4, 5.0  # What "auto" comes to, for a network.
CLEARLY = 1.5  # A row violates clearly if its loss is this many times its threshold.


def load(folder, name):
    table = pd.read_csv(folder / f"{name}.csv.gz")
    X = table.drop(columns=[TARGETS[name], "dteday", "split"], errors="ignore")
    return X.to_numpy(float), table[TARGETS[name]].to_numpy()


def estimator(name, seed, **parameters):
    kind = PointwiseConstrainedClassifier if name == "satimage" else PointwiseConstrainedRegressor
    return kind(random_state=seed, **{"model": "mlp", **parameters})


def losses_and_threshold(model, X, y, tolerance):
    if is_classifier(model):
        return -model.predict_log_proba(X)[y[:, None] == model.classes_], tolerance
    return (model.predict(X) - y) ** 2, tolerance**2


def objective(model, X, y, tolerance, gamma):
    losses, threshold = losses_and_threshold(model, X, y, tolerance)
    penalty = ALPHA / 2 * model.model_.squared_norm()
    return np.mean(losses + gamma * np.maximum(losses - threshold, 0)) + penalty


def hard(folder, seed):
    """Hard bounds on all rows."""
    X, y = load(folder, "concrete")
    mixes, mix = np.unique(X, axis=0, return_inverse=True)
    averaged = mixes, np.bincount(mix, y) / np.bincount(mix)
    on_concrete = estimator("concrete", seed, gamma=np.inf, tolerance_quantile=0.99)
    on_satimage = estimator("satimage", seed, tolerance=0.6, gamma=np.inf)
    for name, model, data in [
        ("satimage", on_satimage, load(folder, "satimage")),
        ("concrete, averaged", on_concrete, averaged),
    ]:
        start = time.perf_counter()
        model.fit(*data)
        yield {
            "data": name,
            "tolerance": model.tolerance_,
            "violated after Adam": model.history_["n_violated"][model.n_iter_ - 1],
            "violated at the end": np.count_nonzero(model.violation(*data)),
            "seconds": time.perf_counter() - start,
        }
    try:
        on_concrete.fit(X, y)
    except InfeasibleToleranceError as error:
        print(f"Raw concrete: {error}")


def soft(folder, seed):
    """The default bound, against an ordinary fit with as many epochs as both of its stages."""
    for name in TARGETS:
        X, y = load(folder, name)
        for factor in [1] if name == "satimage" else [1, 1000]:
            X_train, X_test, y_train, y_test = train_test_split(X, factor * y, random_state=seed)
            model = estimator(name, seed).fit(X_train, y_train)
            ordinary = clone(model).set_params(tolerance=None, max_iter=2 * model.n_iter_)
            ordinary.fit(X_train, y_train)
            losses, threshold = losses_and_threshold(model, X_train, y_train, model.tolerance_)
            clear = losses > CLEARLY * threshold
            ours, theirs = (
                objective(fit, X_train, y_train, model.tolerance_, GAMMA)
                for fit in (model, ordinary)
            )
            tails = [tail_error(fit, X_test, y_test) for fit in (model, ordinary)]
            yield {
                "data": name if factor == 1 else f"{name}, y × {factor}",
                "objective / ordinary": ours / theirs,
                "clear violators": clear.sum(),
                "of them at gamma": np.count_nonzero(model.dual_coef_[clear] == GAMMA),
                "held-out worst 5% / ordinary": tails[0] / tails[1],
            }


def linear(folder, seed):
    """Linear models, against the certified optimum."""
    for name in TARGETS:
        X, y = load(folder, name)
        X = scale(X)
        exact = estimator(name, seed, model="linear", tolerance="quantile").fit(X, y)
        row = {"data": name, "newton": exact.certificate_.status}
        for solver in ("adam", "lbfgs"):
            model = clone(exact).set_params(tolerance=exact.tolerance_, solver=solver).fit(X, y)
            row[f"{solver}, excess"] = model.certificate_.primal / exact.certificate_.primal - 1
        yield row


def main():
    experiments = {experiment.__name__: experiment for experiment in (hard, soft, linear)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=experiments)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else experiments:
        print(f"\n{experiments[name].__doc__}")
        table = pd.DataFrame(experiments[name](arguments.folder, arguments.seed))
        print(table.to_string(index=False, float_format="{:.3g}".format), flush=True)


if __name__ == "__main__":
    main()
