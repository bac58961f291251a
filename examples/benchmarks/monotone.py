"""
Monotone models, beside LightGBM and pyGAM
==========================================

Prints the figures of :ref:`domains_measured`. *Violating* is the share of steps that go the wrong
way on random lines through the box, by a check that uses none of the library's code::

    python examples/benchmarks/monotone.py DATA_FOLDER

``DATA_FOLDER`` holds the files that ``tables.py`` lists. ``--only`` and ``--splits`` shorten the
run. It needs the ``benchmark`` extra. pyGAM is left out unless version 0.12 or later is installed.
That version requires an older SciPy than the project pins, so it is not in the extra; add it with
``pip install --no-deps pygam==0.12.0 progressbar2 python-utils``.
"""

import argparse
import contextlib
import io
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import tables
from sklearn.model_selection import train_test_split

import skeverywhere as sk

try:
    import pygam
except ImportError:
    pygam = None
if pygam and tuple(map(int, pygam.__version__.split(".")[:2])) < (0, 12):
    pygam = None

SIGNS = {
    "auto_mpg": {"Displacement": -1, "Horsepower": -1, "Weight": -1},
    "heart": {"trestbps": 1, "chol": 1},
    "concrete": {"cement": 1, "age": 1, "water": -1},
    "power_plant": {"AT": -1, "V": -1},
    "adult": {"education_num": 1, "hours_per_week": 1, "capital_gain": 1},
}
N_PAIRS = 3
N_LINES, N_STEPS = 50, 200  # For each monotone column.
N_EVALUATIONS = 5000  # For verify, on a model with no certificate of the requirement.
N_TIMINGS, TIMING_SECONDS = 7, 15  # Rounds of timing stop at either.
ADDITIVE, FREE, GAM = "spline", "spline, unconstrained", "pyGAM"


# %%
# Contenders
# ----------
# Each takes raw training rows, and returns a fitted model. Nothing is tuned: the settings are the
# defaults, except that pyGAM gets a basis of the same size and degree as ours.
def requirements(signs):
    return {c: (sk.Increasing if sign > 0 else sk.Decreasing)(c) for c, sign in signs.items()}


def spline(X, y, signs, classify, *, interactions=0, constrained=True):
    kind = sk.PointwiseConstrainedClassifier if classify else sk.PointwiseConstrainedRegressor
    constraints = requirements(signs) if constrained else None
    return kind(None, model=sk.Spline(interactions=interactions), constraints=constraints).fit(X, y)


class Coded:
    """A model of numbers, as one of raw rows. For two classes, `predict` gives the logit."""

    def __init__(self, X):
        self.labels = {c: pd.Index(X[c].unique()) for c in X.select_dtypes(exclude="number")}
        self.categorical = [X.columns.get_loc(column) for column in self.labels]
        self.output = None

    def encode(self, X):
        codes = {c: labels.get_indexer(X[c].astype("str")) for c, labels in self.labels.items()}
        return X.assign(**codes).to_numpy(dtype=float)

    def predict(self, X):
        return self.output(self.encode(X))


def boosted(X, y, signs, classify):
    model = Coded(X)
    kind = lightgbm.LGBMClassifier if classify else lightgbm.LGBMRegressor
    trees = kind(monotone_constraints=[signs.get(c, 0) for c in X], verbose=-1)
    trees.fit(model.encode(X), y, categorical_feature=model.categorical)
    model.trees, model.output = trees, partial(trees.booster_.predict, raw_score=True)
    return model


def gam(X, y, signs, classify):
    model, shapes = Coded(X), {1: "monotonic_inc", -1: "monotonic_dec"}
    terms = [
        pygam.f(j)
        if column in model.labels
        else pygam.s(j, n_splines=11, spline_order=2, constraints=shapes.get(signs.get(column)))
        for j, column in enumerate(X)
    ]
    fitted = (pygam.LogisticGAM if classify else pygam.LinearGAM)(sum(terms[1:], terms[0]))
    with contextlib.redirect_stdout(io.StringIO()) as said, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        fitted.fit(model.encode(X), y)
    if said.getvalue():
        print(f"pyGAM: {said.getvalue().strip()}", file=sys.stderr)
    # pyGAM has no method for the logit, and its probabilities round to 0 and 1.
    model.output = lambda rows: fitted.terms.build_columns(rows) @ fitted.coef_
    return model


def contenders(name):
    fits = {ADDITIVE: spline}
    if name != "adult":
        fits[f"spline, {N_PAIRS} pairs"] = partial(spline, interactions=N_PAIRS)
    fits |= {FREE: partial(spline, constrained=False), "LightGBM": boosted}
    return fits | ({GAM: gam} if pygam else {})


# %%
# Measures
# --------
def wrong_steps(f, X, signs, rng):
    """Return how far f goes the wrong way, in each step of random lines through the rows' box.

    This uses nothing of skeverywhere, so that it checks the verdicts.
    """
    numbers, steps = X.select_dtypes("number"), []
    for column, sign in signs.items():
        starts = {
            c: rng.uniform(X[c].min(), X[c].max(), N_LINES)
            if c in numbers
            else X[c].drop_duplicates().sample(N_LINES, replace=True, random_state=rng).array
            for c in X
        }
        lines = pd.DataFrame(starts).iloc[np.repeat(np.arange(N_LINES), N_STEPS + 1)]
        grid = np.linspace(X[column].min(), X[column].max(), N_STEPS + 1)
        heights = f(lines.assign(**{column: np.tile(grid, N_LINES)})).reshape(N_LINES, -1)
        steps.append(-sign * np.diff(heights))
    return np.concatenate(steps)


def verdict(model, X, signs):
    """Return the weakest verdict over the columns."""
    if hasattr(model, "trees"):
        signs = {X.columns.get_loc(column): sign for column, sign in signs.items()}
        model, X = model.trees, model.encode(X)
    found = getattr(getattr(model, "certificate_", None), "verdicts", {}).values() or [
        sk.verify(model, each, sk.Box.from_rows(X), max_evaluations=N_EVALUATIONS)
        for each in requirements(signs).values()
    ]
    return min((each.status for each in found), key=["refuted", "searched", "proved"].index)


def timed(fit, name, X, y):
    start = time.perf_counter()
    model = fit(X, y, SIGNS[name], name in tables.CLASSIFICATION)
    return model, time.perf_counter() - start


def compare(name, X, X_test, y, y_test):
    """Fit every contender on one split, and yield its measures."""
    classify = name in tables.CLASSIFICATION
    for label, fit in contenders(name).items():
        model, seconds = timed(fit, name, X, y)
        f = getattr(model, "decision_function", model.predict)
        outputs = f(X_test)
        steps = wrong_steps(f, X, SIGNS[name], np.random.default_rng(0))
        steps[steps <= 1e-9 * (1 if classify else y.std())] = 0  # Rounding.
        errors = 100 * ((outputs > 0) != y_test) if classify else (outputs - y_test) ** 2
        yield {
            "data": name,
            "model": label,
            "error": errors.mean(),
            "seconds": seconds,
            "verdict": verdict(model, X, SIGNS[name]),
            "share": 100 * np.mean(steps > 0),
            "step": steps.max(),
        }


def race(name, X, y):
    """Time the additive fits in turn, and return a row of their medians."""
    fits = {label: fit for label, fit in contenders(name).items() if label in (ADDITIVE, FREE, GAM)}
    times, end = [], time.perf_counter() + TIMING_SECONDS
    while len(times) < N_TIMINGS and time.perf_counter() < end:
        times.append({label: timed(fit, name, X, y)[1] for label, fit in fits.items()})
    median = pd.DataFrame(times).median()
    row = {"data": name, "rows": f"{len(y):,}", "runs": str(len(times))}
    row["proved, s"] = f"{median[ADDITIVE]:.3f}"
    for label, heading in (FREE, "unconstrained"), (GAM, GAM):
        if label in fits:
            row[f"{heading}, s"] = f"{median[label]:.3f}"
            row[f"proved / {heading}"] = f"{median[ADDITIVE] / median[label]:.2f}"
    return row


# %%
# The report
# ----------
def mean_and_error(values, decimals):
    error = f" ± {values.sem():.{decimals}f}" if len(values) > 1 else ""
    return f"{values.mean():.{decimals}f}{error}"


def summary(results):
    for (name, label), runs in pd.DataFrame(results).groupby(["data", "model"], sort=False):
        counts = runs["verdict"].value_counts()
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        yield {
            "data": name,
            "model": label,
            "error": mean_and_error(runs["error"], 2) + "%" * (name in tables.CLASSIFICATION),
            "fit, s": f"{runs['seconds'].median():.2f}",
            "verdict": tally if len(counts) > 1 else counts.index[0],
            "violating, %": mean_and_error(runs["share"], 2),
            "worst step": f"{runs['step'].max():.2g}",
        }


def main():
    parser = argparse.ArgumentParser(description="Compare monotone models on real tables.")
    parser.add_argument("data", type=Path, help="the folder of NAME.csv.gz files")
    parser.add_argument("--only", nargs="+", choices=SIGNS, default=list(SIGNS))
    parser.add_argument("--splits", type=int, default=5, help="random splits of each table")
    args = parser.parse_args()
    if pygam is None:
        print("pyGAM 0.12 or later is not installed, and is left out.", file=sys.stderr)

    X = pd.DataFrame(np.random.default_rng(0).random((100, 2)), columns=["a", "b"])
    for fit in contenders("adult").values():  # A first call pays for imports.
        fit(X, X.sum(axis=1), {"a": 1}, classify=False)

    published, repeated, times = [], [], []
    for name in args.only:
        print(f"{name} ...", file=sys.stderr, flush=True)
        X, y = tables.load(args.data, name)
        if name == "adult":
            # The label repeats education_num, and a model could fall with education through it.
            X = X.drop(columns="education")
        train = tables.published_split(args.data, name)
        if train is not None:
            published.extend(compare(name, X[train], X[~train], y[train], y[~train]))
        stratify = y if name in tables.CLASSIFICATION else None
        for seed in range(0 if name == "adult" else args.splits):
            split = train_test_split(X, y, test_size=0.2, stratify=stratify, random_state=seed)
            repeated.extend(compare(name, *split))
        times.append(race(name, X, y) if train is None else race(name, X[train], y[train]))

    if published:
        tables.print_table("The published splits", list(summary(published)))
    if repeated:
        title = f"{args.splits} random splits, 80% for training: mean ± standard error"
        tables.print_table(title, list(summary(repeated)))
    tables.print_table("The time of an additive fit", times)


if __name__ == "__main__":
    main()
