"""
Counts and quantiles, beside scikit-learn and LightGBM
======================================================

Produces the tables of :ref:`losses_measured`::

    python examples/benchmarks/counts_and_quantiles.py DATA_FOLDER

``DATA_FOLDER`` holds the files that ``tables.py`` lists. ``--only`` picks one table. It needs the
``benchmark`` extra. Nothing is tuned, and a random quarter of the rows is held out.
"""

import argparse
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import tables
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import GammaRegressor, PoissonRegressor, QuantileRegressor, Ridge
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import skeverywhere as sk

ALPHA, LEVEL, SHORTFALL = 1e-4, 0.9, 300
N_TIMINGS, TIMING_SECONDS = 100, 2  # Rounds of timing stop at either.


def timed(model, X, y):
    """Fit a model, and return the least time that it took."""
    seconds = []
    while len(seconds) < N_TIMINGS and sum(seconds) < TIMING_SECONDS:
        start = time.perf_counter()
        model.fit(X, y)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


# %%
# With no bound
# -------------
# scikit-learn keeps its default solvers and precision. Its quantile regression has an L1 penalty
# and ours an L2 penalty, so both go without.
def objective(model, loss, X, y):
    if isinstance(loss, sk.Quantile):
        return mean_pinball_loss(y, model.predict(X), alpha=loss.level)
    deviance = mean_tweedie_deviance(y, model.predict(X), power=1 if loss == "poisson" else 2)
    return (deviance + ALPHA * model.coef_ @ model.coef_) / 2


def speed(folder):
    peers = [
        ("poisson", PoissonRegressor(alpha=ALPHA, max_iter=1000)),
        ("gamma", GammaRegressor(alpha=ALPHA, max_iter=1000)),
        (sk.Quantile(LEVEL), QuantileRegressor(quantile=LEVEL, alpha=0)),
    ]
    for name in "concrete", "power_plant", "bike_sharing":
        X, y = tables.load(folder, name)
        X = tables.encoder().set_params(onehotencoder__drop="first").fit_transform(X)
        for loss, peer in peers:
            ours = sk.PointwiseConstrainedRegressor(None, loss=loss, alpha=peer.alpha)
            seconds, theirs = timed(ours, X, y), timed(peer, X, y)
            yield {
                "table": f"{name} {X.shape}",
                "loss": loss,
                "status": ours.certificate_.status,
                "ms": 1e3 * seconds,
                "scikit-learn ms": 1e3 * theirs,
                "ratio": seconds / theirs,
                "its excess": objective(peer, loss, X, y) / objective(ours, loss, X, y) - 1,
            }


# %%
# Hourly bike demand
# ------------------
def demand(folder):
    X, y = tables.load(folder, "bike_sharing")
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    spline = sk.Spline(interactions=[("hr", "workingday")])
    free = sk.PointwiseConstrainedRegressor(None, loss="poisson", model=spline)
    models = {
        "Ridge": make_pipeline(tables.encoder(), Ridge()),
        "PoissonRegressor": make_pipeline(
            tables.encoder(), PoissonRegressor(alpha=ALPHA, max_iter=1000)
        ),
        "LightGBM, Poisson": lightgbm.LGBMRegressor(objective="poisson", verbose=-1),
        "spline, Poisson": free,
        "spline, Poisson, hard bound": clone(free).set_params(
            tolerance=SHORTFALL, gamma=np.inf, side="under"
        ),
    }
    for name, model in models.items():
        seconds = timed(model, X, y)
        yield {"model": name, "s": seconds} | shortfalls(model.predict, X, y, X_test, y_test)
    # The simplest rival: the least factor on the free model's predictions that meets the bound.
    factor = np.max((y - SHORTFALL) / free.predict(X)) * (1 + 1e-12)
    scaled = shortfalls(lambda X: factor * free.predict(X), X, y, X_test, y_test)
    yield {"model": f"spline, Poisson, times {factor:.2f}"} | scaled


def shortfalls(predict, X, y, X_test, y_test):
    held_out = predict(X_test)
    return {
        "worst shortfall": np.max(y - predict(X)),
        "held out": np.max(y_test - held_out),
        f"hours over {SHORTFALL}": np.sum(y_test - held_out > SHORTFALL),
        "negative": np.sum(held_out < 0),
        "RMSE": np.sqrt(np.mean((y_test - held_out) ** 2)),
    }


# %%
# An increasing quantile of concrete's strength
# ---------------------------------------------
def quantile(folder):
    X, y = tables.load(folder, "concrete")
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    rising = {column: sk.Increasing(column) for column in ("cement", "age")}
    signs = [int(column in rising) for column in X]
    free = sk.PointwiseConstrainedRegressor(None, loss=sk.Quantile(LEVEL), model="spline")
    trees = lightgbm.LGBMRegressor(objective="quantile", alpha=LEVEL, verbose=-1)
    models = {
        "QuantileRegressor": QuantileRegressor(quantile=LEVEL, alpha=0),
        "LightGBM": trees,
        "LightGBM, monotone": clone(trees).set_params(monotone_constraints=signs),
        "HistGradientBoosting, monotone": HistGradientBoostingRegressor(
            loss="quantile", quantile=LEVEL, monotonic_cst=signs
        ),
        "spline": free,
        "spline, increasing": clone(free).set_params(constraints=rising),
    }
    for name, model in models.items():
        try:
            seconds = timed(model, X, y)
        except lightgbm.basic.LightGBMError as error:
            print(f"{name}: {error}")
            continue
        held_out, box = model.predict(X_test), sk.Box.from_rows(X)
        yield {
            "model": name,
            "s": seconds,
            "pinball loss": mean_pinball_loss(y_test, held_out, alpha=LEVEL),
            "share below": np.mean(y_test <= held_out),
        } | {name: sk.verify(model, rise, box).status for name, rise in rising.items()}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, demand, quantile)}
    parser = argparse.ArgumentParser(description="Counts and quantiles, beside their peers.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        table = pd.DataFrame(parts[name](arguments.folder))
        print(table.to_string(index=False, float_format="{:.4g}".format), end="\n\n")
