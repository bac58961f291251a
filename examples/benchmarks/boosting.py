"""
Boosting beside plain LightGBM
==============================

Compares ``model="boosting"`` with LightGBM at its defaults, and with the simplest rivals, under an
error bound, required cases and constraints on differences. Run it as::

    python examples/benchmarks/boosting.py DATA_FOLDER

``tables.py`` describes the folder and credits the data.
"""

import argparse
import time

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.model_selection import train_test_split
from tables import load, published_split

import skeverywhere as sk

GAMMA, N_CASES = 5.0, 20
CASE_WEIGHTS = 2 ** np.arange(2, 12)
PLAIN = {"verbose": -1}


def fit_seconds(model, X, y, repeats=1):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        model.fit(X, y)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def objective(model, X, y, tolerance):
    losses = (model.predict(X) - y) ** 2
    return np.mean(losses + GAMMA * np.maximum(losses - tolerance**2, 0))


def error_bound(X, y, seed):
    """Return each model's figures as multiples of plain LightGBM's."""
    X, X_test, y, y_test = train_test_split(X, y, random_state=seed)
    plain = LGBMRegressor(**PLAIN).fit(X, y)
    tolerance = np.quantile(np.abs(plain.predict(X) - y), 0.95)
    models = {
        "LightGBM": plain,
        "boosting": sk.PointwiseConstrainedRegressor(tolerance, GAMMA, model="boosting"),
        "LightGBM, 200 rounds": LGBMRegressor(n_estimators=200, **PLAIN),
        "LightGBM, rate 0.3": LGBMRegressor(learning_rate=0.3, **PLAIN),
    }
    table = pd.DataFrame(
        {
            name: {
                "time": fit_seconds(model, X, y, repeats=7),
                "training objective": objective(model, X, y, tolerance),
                "held-out objective": objective(model, X_test, y_test, tolerance),
                "held-out mean error": np.abs(model.predict(X_test) - y_test).mean(),
            }
            for name, model in models.items()
        }
    )
    return table.div(table.pop("LightGBM"), axis=0).T


def classifier(**constraints):
    return sk.PointwiseConstrainedClassifier(None, model="boosting", constraints=constraints)


def required_cases(X, y, X_new, y_new, seed):
    """Draw mistakes from one half of the new rows, and measure accuracy on the other."""
    X_seen, X_test, y_seen, y_test = train_test_split(
        X_new, y_new, test_size=0.5, random_state=seed
    )
    plain = LGBMClassifier(**PLAIN).fit(X, y)
    wrong = np.flatnonzero(plain.predict(X_seen) != y_seen)[:N_CASES]
    X_cases, y_cases = X_seen.iloc[wrong], y_seen[wrong]

    def figures(model):
        lost = 100 * (plain.score(X_test, y_test) - model.score(X_test, y_test))
        return {"cases right": N_CASES * model.score(X_cases, y_cases), "points lost": lost}

    model = classifier(cases=sk.RequiredCases(X_cases, y_cases, margin=0.1)).fit(X, y)
    rows = {"boosting": figures(model) | {"rounds": model.n_iter_}}
    X_both, y_both = pd.concat([X, X_cases]), np.r_[y, y_cases]
    refits = []
    for weight in CASE_WEIGHTS:
        weights = np.r_[np.ones(len(y)), np.full(N_CASES, weight)]
        refit = LGBMClassifier(**PLAIN).fit(X_both, y_both, sample_weight=weights)
        refits.append(figures(refit) | {"rounds": 100, "weight": weight})
    # The rival's weight is chosen on the held-out rows, which favours it.
    rows["best weight"] = min(refits, key=lambda row: (-row["cases right"], row["points lost"]))
    return pd.DataFrame(rows).T


def differences(X, y, X_test, y_test):
    swap = sk.Swap(
        {
            "sex": {"Male": "Female", "Female": "Male"},
            "relationship": {"Husband": "Wife", "Wife": "Husband"},
        }
    )
    longer = sk.Shift("hours_per_week", 5)
    models = {
        "no constraint": classifier(),
        "Invariance": classifier(blind=sk.Invariance(swap, 0.1)),
        "Monotonic": classifier(hours=sk.Monotonic(longer)),
        "Increasing": classifier(hours=sk.Increasing("hours_per_week")),
    }
    rows = {}
    for name, model in models.items():
        seconds, logit = fit_seconds(model, X, y), model.decision_function
        rows[name] = {
            "status": model.certificate_.status,
            "rounds": model.n_iter_,
            "seconds": seconds,
            "accuracy, %": 100 * model.score(X_test, y_test),
            "flips, %": 100 * np.mean(model.predict(swap(X_test)) != model.predict(X_test)),
            "falls, %": 100 * np.mean(logit(longer(X_test)) < logit(X_test)),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def adult(folder):
    X, y = load(folder, "adult")
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    is_train = published_split(folder, "adult")
    return X[is_train], y[is_train], X[~is_train], y[~is_train]


def show(title, tables):
    summary = pd.concat(tables).groupby(level=0, sort=False).agg(["mean", "min", "max"])
    print(f"\n{title}\n{summary.round(2).to_string()}", flush=True)


def main():
    parts = ["bound", "cases", "differences"]
    parser = argparse.ArgumentParser(description="Boosting beside plain LightGBM.")
    parser.add_argument("folder", help="the folder of NAME.csv.gz files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    folder, seeds = arguments.folder, range(arguments.splits)
    if "bound" in arguments.parts:
        for name in "concrete", "power_plant", "bike_sharing":
            show(name, [error_bound(*load(folder, name), seed) for seed in seeds])
    if "cases" in arguments.parts:
        show("adult, required cases", [required_cases(*adult(folder), seed) for seed in seeds])
    if "differences" in arguments.parts:
        print(f"\nadult, held-out rows\n{differences(*adult(folder)).round(2).to_string()}")


if __name__ == "__main__":
    main()
