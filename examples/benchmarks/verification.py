"""
Verdicts on other libraries' trees
==================================

Prints the tables of :ref:`verification_measured`. It takes the folder of ``tables.py``, and needs
``dtai-veritas``. Our times include reading the model, and checking that against its predictions.
"""

import copy
import resource
import sys
import time
from functools import partial

import lightgbm as lgb
import numpy as np
import pandas as pd
import veritas
import xgboost as xgb
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from tables import load, print_table

import skeverywhere as sk

VERITAS_SECONDS = 5
# For each table, a column that should raise the prediction, and one of two values.
COLUMNS = {
    "concrete": ("cement", None),
    "power_plant": ("AP", None),
    "bike_sharing": ("temp", "workingday"),
    "adult": ("capital_gain", "sex_Male"),
}


class BlackBox:
    """Hides a model's f from the readers, so that `verify` can only search."""

    def __init__(self, model):
        self.model, self.feature_names_in_ = model, model.feature_names_in_

    def predict(self, X):
        return self.model.predict(X, raw_score=True)


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def numeric(folder, name):
    """Veritas reads neither labels nor missing values."""
    X, y = load(folder, name)
    X = pd.get_dummies(X, drop_first=True, dtype=float).astype(float)
    return X.rename(columns=lambda column: "".join(c if c.isalnum() else "_" for c in column)), y


def light(name, **options):
    kind = lgb.LGBMClassifier if name == "adult" else lgb.LGBMRegressor
    return kind(verbose=-1, **options)


def veritas_maximum(trees, deadline, floor=-np.inf):
    """Return a lower and an upper bound on a sum of trees, or on `floor` if that is larger."""
    config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
    config.ignore_state_when_worse_than, config.max_memory = floor, 2**30
    config.focal_eps = 1.0  # Its default of 0.8 is far slower to prove a maximum.
    search, stop = config.get_search(trees), veritas.StopReason.NONE
    while stop == veritas.StopReason.NONE and time.perf_counter() < deadline:
        stop = search.steps(100)
    low = max(search.get_solution(0).output if search.num_solutions() else floor, floor)
    is_done = stop in (veritas.StopReason.OPTIMAL, veritas.StopReason.NO_MORE_OPEN)
    return low, low if is_done else max(search.current_bounds().best, low)


def veritas_rise(trees, j, first, second, deadline):
    """Bound the rise from one value of a column to another, as the model less its copy.

    Veritas does not cancel the trees that are the same in both, so they are left out for it.
    """
    parting = veritas.AddTree(1, trees.get_type())
    for tree in trees:
        (alone := veritas.AddTree(1, trees.get_type())).add_tree(tree)
        cuts = alone.get_splits().get(j, ())
        if any(min(first, second) < cut <= max(first, second) for cut in cuts):
            parting.add_tree(tree)
    before, after = (
        parting.prune([(j, veritas.Interval(x, np.nextafter(x, np.inf)))]) for x in (first, second)
    )
    return veritas_maximum(after.concat_negated(before), deadline, floor=1e-9)


def ask_veritas(model, requirement, X):
    """Return its answer: a status for a direction, and else the worst value."""
    deadline, trees = time.perf_counter() + VERITAS_SECONDS, veritas.get_addtree(model, silent=True)
    if isinstance(requirement, sk.Increasing):
        j, status = X.columns.get_loc(requirement.column), "proved"
        for cut in trees.get_splits()[j]:
            low, high = veritas_rise(trees, j, cut, np.nextafter(cut, -np.inf), deadline)
            if low > 1e-9:
                return "refuted"
            status = "open" if high > 1e-9 else status
        return status
    if isinstance(requirement, sk.Bounded):
        low, high = veritas_maximum(trees, deadline)
        low, high = 1 / (1 + np.exp(-np.r_[low, high])) if is_classifier(model) else (low, high)
    else:
        j = X.columns.get_loc(requirement.columns)
        bounds = [veritas_rise(trees, j, *pair, deadline) for pair in ((0, 1), (1, 0))]
        low, high = np.max(bounds, axis=0)
    return between(low, high)


def between(low, high):
    return f"{low:.6g}" if np.isclose(low, high, rtol=1e-6) else f"{low:.4g} to {high:.4g}"


def answer(verdict, requirement):
    if isinstance(requirement, sk.Increasing):
        return verdict.status
    return (
        f"{verdict.worst:.6g}" if np.isnan(verdict.bound) else between(verdict.worst, verdict.bound)
    )


def beside_veritas(folder):
    for name, (column, binary) in COLUMNS.items():
        X, y = numeric(folder, name)
        free, box = light(name).fit(X, y), sk.Box.from_rows(X)
        monotone = light(name, monotone_constraints=list(1 * (X.columns == column))).fit(X, y)
        questions = {
            "direction": (free, sk.Increasing(column)),
            "direction, trained for": (monotone, sk.Increasing(column)),
            "maximum": (free, sk.Bounded(upper=0.5)),
        } | ({f"effect of {binary}": (free, sk.Indifferent(binary))} if binary else {})
        for question, (model, requirement) in questions.items():
            ours, seconds = timed(sk.verify, model, requirement, box)
            theirs, their_seconds = timed(ask_veritas, model, requirement, X)
            searched = sk.verify(BlackBox(model), requirement, box)
            if isinstance(requirement, sk.Bounded) and is_classifier(model):
                found = f"{1 / (1 + np.exp(-searched.worst)):.6g}"
            else:
                found = answer(searched, requirement)
            yield {
                "table": name,
                "question": question,
                "verify": answer(ours, requirement),
                "s": f"{seconds:.2f}",
                "Veritas": theirs,
                "its s": f"{their_seconds:.2f}",
                "search alone": found,
            }


def planted(folder, n_each=4):
    """Lower one leaf of a monotone model, so that the prediction falls somewhere."""
    rng = np.random.default_rng(0)
    for name, (column, _) in COLUMNS.items():
        X, y = numeric(folder, name)
        model = light(name, monotone_constraints=list(1 * (X.columns == column))).fit(X, y)
        nodes = model.booster_.trees_to_dataframe().set_index("node_index")
        splits = nodes[(nodes["split_feature"] == column) & nodes["right_child"].str.contains("L")]
        deep = splits.sort_values("node_depth", kind="stable")[-len(splits) // 2 :]
        box, counts = sk.Box.from_rows(X), np.zeros(2, dtype=int)
        drop = np.ptp(model.predict(X, raw_score=True))
        for child in rng.choice(deep["right_child"], n_each, replace=False):
            broken, (tree, leaf) = copy.deepcopy(model), map(int, child.split("-L"))
            broken.booster_.set_leaf_output(tree, leaf, nodes["value"][child] - drop)
            for k, each in enumerate((broken, BlackBox(broken))):
                verdict = sk.verify(each, sk.Increasing(column), box)
                if verdict.status == "refuted":
                    counts[k] += np.diff(broken.predict(verdict.rows, raw_score=True)).item() < 0
        yield {"table": name, "planted": n_each, "verify": counts[0], "search alone": counts[1]}


def on_adult(folder):
    """Time larger models, with Adult's labels and missing values as they are."""
    X, y = load(folder, "adult")
    X, y = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), y == y[0]
    codes = X.apply(lambda column: column.cat.codes if column.dtype == "category" else column)
    models = {
        "LightGBM": (light("adult"), X),
        "XGBoost": (xgb.XGBClassifier(enable_categorical=True), X),
        "histogram boosting": (HistGradientBoostingClassifier(early_stopping=False), X),
        "LightGBM, 500 trees": (light("adult", n_estimators=500), X),
        "forest, full depth": (RandomForestClassifier(random_state=0), codes),
    }
    for name, (model, rows) in models.items():
        model, box = model.fit(rows, y), sk.Box.from_rows(rows)
        direction, seconds = timed(sk.verify, model, sk.Increasing("age"), box)
        effect, more = timed(partial(sk.verify, time_limit=300), model, sk.Indifferent("sex"), box)
        yield {
            "model": name,
            "direction of age": direction.status,
            "s": f"{seconds:.2f}",
            "effect of sex": f"{effect.worst:.4g} to {effect.bound:.4g}",
            "its s": f"{more:.2f}",
            "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (on_adult, beside_veritas, planted)}
    for chosen in sys.argv[2:] or parts:
        print_table(chosen.replace("_", " "), list(parts[chosen](sys.argv[1])))
