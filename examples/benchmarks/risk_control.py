"""
The price of a stated risk
==========================

Every method must be too low by more than T on at most 1% of new rows, with 95% confidence. All fit
the same rows, and take their shift from the same other rows. They are compared by their mean
squared error on a fifth of the table, which none has seen. T is a multiple of the root mean squared
error of an ordinary fit. The results are in :ref:`risk_measured`::

    python examples/benchmarks/risk_control.py FOLDER

The rivals are an ordinary fit, a fit of the 0.99 quantile, and an expectile fit whose level is
chosen as the estimator chooses its bound. The last two may be shifted down as well as up. Their
lines and splines are this library's, with the same penalty, and their trees are LightGBM's own.
"""

import argparse
import time

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.model_selection import train_test_split
from tables import encoder, load, print_table

from skeverywhere import PointwiseConstrainedRegressor, Quantile, RiskControlledRegressor
from skeverywhere._estimators.validation import draw_seed
from skeverywhere.inspection.guarantees import violations_allowed

TABLES = ["concrete", "power_plant", "bike_sharing"]
RISK = 0.01
ODDS = [1, 2, 4, 11, 31, 101]  # The weight of a row that is too low, against one that is too high.
RIVALS = ["ordinary", "quantile", "expectile"]


def trees(objective, **options):
    return LGBMRegressor(objective=objective, verbose=-1, **options)


def regressor(model, *args, **options):
    steps = encoder() if model == "linear" else None
    return PointwiseConstrainedRegressor(*args, model=model, preprocessor=steps, **options)


def fit_expectile(model, X, y, odds):
    """Return a function that predicts. Odds of 1 give an ordinary fit."""
    if model != "boosting":  # A one-sided bound at zero multiplies that side's squared error.
        return regressor(model, 0.0, odds - 1.0, side="under").fit(X, y).predict

    def objective(y, f):
        weight = np.where(y > f, odds, 1.0)
        return weight * (f - y), weight

    booster = trees(objective).fit(X, y - y.mean())
    return lambda rows: booster.predict(rows) + y.mean()


def fit_quantile(model, X, y):
    if model == "boosting":
        return trees("quantile", alpha=1 - RISK).fit(X, y).predict
    return regressor(model, loss=Quantile(1 - RISK)).fit(X, y).predict


def shift_for(residuals, tolerance, n_allowed):
    """Return the shift of least squared error that leaves so many misses."""
    return max(np.sort(residuals)[-1 - n_allowed] - tolerance, residuals.mean())


def compare(table, y, model, multiple, seed):
    """Return our share of misses, our time, and our change in MSE from each rival."""
    X, X_test, y, y_test = train_test_split(table, y, test_size=0.2, random_state=seed)
    order = np.random.default_rng(draw_seed(seed)).permutation(len(y))  # The estimator's own split.

    def fitted(fit, rows, *args):
        return fit(model, X.iloc[rows], y[rows], *args)

    def residuals(predict, rows):
        return y[rows] - predict(X.iloc[rows])

    # T comes from rows that set no shift.
    train, choice = np.array_split(order[len(y) * 2 // 5 :], 2)
    tolerance = multiple * residuals(fitted(fit_expectile, train, 1), choice).std()
    start, base = time.perf_counter(), regressor(model, tolerance, side="under")
    ours = RiskControlledRegressor(base, risk=RISK, random_state=seed).fit(X, y)
    seconds = time.perf_counter() - start

    aside, rest = np.split(order, [ours.bound_.n_rows])
    train, choice = np.split(rest, [len(rest) * 3 // 5])
    n_allowed = violations_allowed(len(aside), RISK, ours.confidence)
    n_in_choice = max(round((n_allowed + 1) * len(choice) / len(aside)), 1) - 1

    def cost(odds):
        errors = residuals(fitted(fit_expectile, train, odds), choice)
        return np.mean((errors - shift_for(errors, tolerance, n_in_choice)) ** 2)

    rivals = {
        "ordinary": fitted(fit_expectile, rest, 1),
        "quantile": fitted(fit_quantile, rest),
        "expectile": fitted(fit_expectile, rest, min(ODDS, key=cost)),
    }
    errors = y_test - ours.predict(X_test)
    found = {"missed": np.mean(errors > tolerance), "seconds": seconds}
    for name, predict in rivals.items():
        shift = shift_for(residuals(predict, aside), tolerance, n_allowed)
        found[name] = np.mean(errors**2) / np.mean((y_test - predict(X_test) - shift) ** 2) - 1
    return found


def row(labels, runs):
    def column(name):
        return np.array([run[name] for run in runs])

    def change(values):
        return f"{values.mean():+.0%} ({np.sum(values < -0.01)}/{np.sum(values > 0.01)})"

    missed, seconds = f"{column('missed').mean():.2%}", f"{column('seconds').mean():.1f}"
    changes = {name: change(column(name)) for name in RIVALS}
    return labels | {"missed": missed} | changes | {"seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare ways to keep a risk.")
    parser.add_argument("folder")
    parser.add_argument("--models", nargs="+", default=["linear", "spline"])
    parser.add_argument("--multiple", type=float, default=1.0, help="T, in ordinary errors")
    parser.add_argument("--splits", type=int, default=10)
    args = parser.parse_args()
    for model in args.models:
        runs = {
            name: [
                compare(*load(args.folder, name), model, args.multiple, seed)
                for seed in range(args.splits)
            ]
            for name in TABLES
        }
        runs["all"] = [run for each in runs.values() for run in each]
        rows = [row({"table": name}, each) for name, each in runs.items()]
        print_table(f"{model}: the change in MSE from each rival (splits won/lost by 1%)", rows)
