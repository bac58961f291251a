"""
Repair a model, or retrain it
=============================

Fits LightGBM and XGBoost at their defaults on 80% of a table, and makes the model meet some
requirements in two ways: with ``repair``, and by retraining with the library's own monotone
constraint, or without the column. It compares their losses, and how far they move the first model's
predictions, on the other 20%::

    python examples/benchmarks/repair.py FOLDER [--splits 3] [--tables NAME ...]

``tables.py`` describes the folder.
"""

import argparse
import sys
import time

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split
from tables import CLASSIFICATION, load, print_table
from xgboost import XGBClassifier, XGBRegressor

import skeverywhere as sk

DIRECTIONS = {
    "concrete": {"cement": 1, "water": -1, "age": 1},
    "auto_mpg": {"Displacement": -1, "Horsepower": -1, "Weight": -1},
    "power_plant": {"AT": -1, "V": -1},
    "bike_sharing": {"hum": -1, "windspeed": -1},
    "adult": {"education_num": 1, "hours_per_week": 1, "capital_gain": 1},
}
TOLERANCES = (0.25, 0)  # Of the effect of sex on Adult's logit.


def make(library, name, **options):
    if library == "LightGBM":
        kind = LGBMClassifier if name in CLASSIFICATION else LGBMRegressor
        return kind(verbose=-1, **options)
    kind = XGBClassifier if name in CLASSIFICATION else XGBRegressor
    return kind(enable_categorical=True, **options)


def scores(model, X):
    """Return f: the prediction, or the logit."""
    X = X if model.n_features_in_ == X.shape[1] else X.drop(columns="sex")
    raw = {"raw_score": True} if hasattr(model, "booster_") else {"output_margin": True}
    return model.predict(X, **raw).astype(float)


def measured(model, requirements, retrained, X, X_test, y_test, is_classifier):
    start = time.perf_counter()
    fixed = sk.repair(model, requirements, X)
    seconds = time.perf_counter() - start
    verdicts = [sk.verify(fixed, each, sk.Box.from_rows(X)) for each in requirements.values()]
    found = {"seconds": seconds, "proved": all(each.status == "proved" for each in verdicts)}
    print(type(model).__name__, *requirements, f"{seconds:.1f} s", file=sys.stderr)
    before = scores(model, X_test)
    for way, each in {"first": model, "repaired": fixed, "retrained": retrained}.items():
        f = scores(each, X_test)
        found[way] = (
            log_loss(y_test, 1 / (1 + np.exp(-f)))
            if is_classifier
            else mean_squared_error(y_test, f),
            np.sqrt(np.mean((f - before) ** 2)),
            np.mean((f > 0) != (before > 0)) if is_classifier else np.nan,
        )
    return found


def summary(runs):
    first, repaired, retrained = (
        np.mean([run[way] for run in runs], axis=0) for way in ("first", "repaired", "retrained")
    )
    decisions = "n/a" if np.isnan(first[2]) else f"{repaired[2]:.2%} / {retrained[2]:.2%}"
    return {
        "proved": f"{sum(run['proved'] for run in runs)} of {len(runs)}",
        "first loss": f"{first[0]:.4g}",
        "loss": f"{repaired[0]:.4g} / {retrained[0]:.4g}",
        "change": f"{repaired[1]:.3g} / {retrained[1]:.3g}",
        "decisions": decisions,
        "seconds": f"{np.mean([run['seconds'] for run in runs]):.1f}",
    }


def main(folder, names, n_splits):
    directions, blind = [], []
    for name in names:
        X, y = load(folder, name)
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
        is_classifier, signs = name in CLASSIFICATION, DIRECTIONS[name]
        y = np.unique(y, return_inverse=True)[1] if is_classifier else y
        wanted = {c: (sk.Increasing if s > 0 else sk.Decreasing)(c) for c, s in signs.items()}
        flags = tuple(signs.get(column, 0) for column in X)
        for library in ("LightGBM", "XGBoost"):
            runs = {key: [] for key in ["directions", *TOLERANCES * (name == "adult")]}
            for seed in range(n_splits):
                A, B, a, b = train_test_split(X, y, test_size=0.2, random_state=seed)
                model = make(library, name).fit(A, a)
                held = make(library, name, monotone_constraints=flags).fit(A, a)
                runs["directions"].append(measured(model, wanted, held, A, B, b, is_classifier))
                if name == "adult":
                    without = make(library, name).fit(A.drop(columns="sex"), a)
                    for tolerance in TOLERANCES:
                        sex = {"sex": sk.Indifferent("sex", tolerance)}
                        runs[tolerance].append(measured(model, sex, without, A, B, b, True))
            directions.append({"table": name, "library": library} | summary(runs.pop("directions")))
            blind += [{"tolerance": t, "library": library} | summary(r) for t, r in runs.items()]
    print_table("Directions: repaired / retrained with the library's constraint", directions)
    if blind:
        print_table("Indifferent to sex, on Adult: repaired / retrained without it", blind)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--tables", nargs="+", default=list(DIRECTIONS), choices=DIRECTIONS)
    arguments = parser.parse_args()
    main(arguments.folder, arguments.tables, arguments.splits)
