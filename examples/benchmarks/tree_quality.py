"""
Boosted trees under an error bound
==================================

Compares three fits of ``HistGradientBoosting`` on a random quarter of held-out rows: the ordinary
one, the constrained one at the default settings, and the simplest rival, an ordinary fit with ten
times the trees. It then measures how close reweighting comes to the certified optimum of a linear
model. Run it as::

    python examples/benchmarks/tree_quality.py DATA_FOLDER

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
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from skeverywhere import PointwiseConstrainedClassifier, PointwiseConstrainedRegressor
from skeverywhere.metrics import tail_error, violation_rate

TARGETS = {"concrete": "strength", "power_plant": "PE", "bike_sharing": "cnt", "satimage": "label"}
GAMMA, ALPHA = 5.0, 1e-4


def load(folder, name):
    table = pd.read_csv(folder / f"{name}.csv.gz")
    X = table.drop(columns=[TARGETS[name], "dteday", "split"], errors="ignore")
    return X.to_numpy(float), table[TARGETS[name]].to_numpy()


def objective(model, X, y, tolerance):
    if is_classifier(model):
        true = model.predict_proba(X)[y[:, None] == model.classes_]
        losses, threshold = -np.log(true.clip(1e-15)), tolerance
    else:
        losses, threshold = (model.predict(X) - y) ** 2, tolerance**2
    return np.mean(losses + GAMMA * np.maximum(losses - threshold, 0))


def compare_trees(X, y, classify):
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    booster = HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor
    wrapper = PointwiseConstrainedClassifier if classify else PointwiseConstrainedRegressor
    trees = booster(early_stopping=False, random_state=0)
    models = {
        "ordinary": trees,
        "constrained": wrapper("quantile", GAMMA, model=trees),
        "10x trees": clone(trees).set_params(max_iter=10 * trees.max_iter),
    }
    seconds = {}
    for name, model in models.items():
        start = time.perf_counter()
        model.fit(X, y)
        seconds[name] = time.perf_counter() - start

    tolerance = models["constrained"].tolerance_
    ordinary = objective(trees, X, y, tolerance)
    rows = {
        name: {
            "objective, %": 100 * (objective(model, X, y, tolerance) / ordinary - 1),
            "test mean": tail_error(model, X_test, y_test, fraction=1),
            "test worst 5%": tail_error(model, X_test, y_test),
            "test violated, %": 100 * violation_rate(model, X_test, y_test, tolerance=tolerance),
            "seconds": seconds[name],
        }
        for name, model in models.items()
    }
    return pd.DataFrame(rows).T


def excess_over_optimum(X, y, classify):
    """Return how far reweighting a linear model ends above the exact solver, in percent."""
    X, strength = scale(X), ALPHA * len(y)
    if classify:
        wrapper = PointwiseConstrainedClassifier
        linear = LogisticRegression(C=1 / strength, solver="newton-cholesky")
    else:
        wrapper, linear = PointwiseConstrainedRegressor, Ridge(alpha=strength / 2)
    exact = wrapper("quantile", GAMMA, alpha=ALPHA).fit(X, y)
    model = wrapper(exact.tolerance_, GAMMA, model=linear).fit(X, y)
    # The certificate leaves out the wrapped estimator's own penalty.
    average = model.model_
    penalty = ALPHA / 2 * average.weights @ [np.sum(fit.coef_**2) for fit in average.estimators]
    return 100 * ((model.certificate_.primal + penalty) / exact.certificate_.dual - 1)


def main():
    parser = argparse.ArgumentParser(description="Boosted trees under an error bound.")
    parser.add_argument("folder", type=Path, help="the folder of NAME.csv.gz files")
    parser.add_argument("--tables", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()
    for name in arguments.tables:
        X, y = load(arguments.folder, name)
        classify = name == "satimage"
        print(f"\n{name}\n{compare_trees(X, y, classify).round(3).to_string()}")
        excess = excess_over_optimum(X, y, classify)
        print(f"Reweighting a linear model ends {excess:.3f}% above the optimum.", flush=True)


if __name__ == "__main__":
    main()
