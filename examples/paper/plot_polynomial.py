"""
Figure 1: hard and clipped polynomial fits
==========================================

Appendix O-A of the paper: the polynomial of least total variation that passes
within a tolerance of 30 noisy points. Clipping the multipliers lets it miss
the points that cost most. The paper says that this gives fewer held-out
violations. With ``--seeds 100``, it does so only once the tolerance is too
tight for the noise:

====================== ========== ============== ================= ==========
tolerance              seeds kept violated, hard violated, clipped change
====================== ========== ============== ================= ==========
0.2, as in the paper   100        15.8%          15.8%             0.0 ± 0.0
0.07                   80         44.2%          38.4%             −5.8 ± 1.1
0.15, with 5% outliers 87         29.0%          23.3%             −5.8 ± 1.3
====================== ========== ============== ================= ==========

Seeds whose hard bound is proved infeasible are left out. The paper gives no
degree, sample size, noise width or gamma. Ours, and the last two tolerances,
were chosen because they show the effect. The basis is Legendre's with a slight
penalty, where the paper has monomials and none.
"""

# %%
import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import sem
from sklearn.preprocessing import FunctionTransformer

from skeverywhere import (
    InfeasibleToleranceError,
    PointwiseConstrainedRegressor,
    TotalVariation,
)

parser = argparse.ArgumentParser(description="Figure 1 of the paper.")
parser.add_argument("--seeds", type=int, default=6)
N_SEEDS = parser.parse_args().seeds
NOISE = 0.2
GAMMAS = {"hard": np.inf, "clipped": 1.5}
# The tolerance, and the share of outliers. The first is the paper's setting.
SETTINGS = {
    "as stated": (NOISE, 0),
    "tight": (0.07, 0),
    "outliers": (0.15, 0.05),
}


def sample(n, outliers, rng):
    x = rng.uniform(0.1, 0.9, n)
    jumps = rng.choice(
        [-0.3, 0, 0.3], n, p=[outliers / 2, 1 - outliers, outliers / 2]
    )
    return x[:, None], np.sin(x) + rng.uniform(0, NOISE, n) + jumps


def legendre(X):
    scaled = (X[:, 0] - 0.5) / 0.4
    return np.polynomial.legendre.legvander(scaled, deg=20)[:, 1:]


def fit(X, y, tolerance, gamma):
    return PointwiseConstrainedRegressor(
        tolerance,
        gamma,
        loss="absolute_error",
        objective=TotalVariation(),
        alpha=1e-4,
        preprocessor=FunctionTransformer(legendre),
    ).fit(X, y)


# %%
# Held-out violations
# -------------------
# A seed whose hard bound is proved infeasible is left out for both fits. Six
# seeds keep this page quick to build, and are too few to conclude from:
# :ref:`paper` uses ``--seeds 100``.
examples = {}
for setting, (tolerance, outliers) in SETTINGS.items():
    rates = []
    for seed in range(N_SEEDS):
        rng = np.random.default_rng(seed)
        X, y = sample(30, outliers, rng)
        held_out = sample(2000, outliers, rng)
        try:
            models = {
                name: fit(X, y, tolerance, gamma)
                for name, gamma in GAMMAS.items()
            }
        except InfeasibleToleranceError:
            continue
        misses = [model.violation(*held_out) > 0 for model in models.values()]
        rates.append(100 * np.mean(misses, axis=1))
        examples.setdefault(setting, (X, y, models))
    hard, clipped = np.transpose(rates)
    change = clipped - hard
    print(
        f"{setting:10} {len(rates)} of {N_SEEDS} seeds   "
        f"hard {hard.mean():4.1f}%   clipped {clipped.mean():4.1f}%   "
        f"change {change.mean():+.1f} ± {sem(change):.1f}"
    )

# %%
# The fits
# --------
# This is the first feasible seed at the tight tolerance. A circle's area grows
# with its multiplier.
X, y, models = examples["tight"]
tolerance = SETTINGS["tight"][0]
line = np.linspace(X.min(), X.max(), 500)
largest = models["hard"].dual_coef_.max()
figure, axes = plt.subplots(
    1, 2, figsize=(9, 3.6), layout="constrained", sharey=True
)
for ax, (name, model) in zip(axes, models.items(), strict=True):
    curve, missed = model.predict(line[:, None]), model.violation_ > 1e-4
    ax.plot(line, curve, label="fit")
    ax.fill_between(
        line,
        curve - tolerance,
        curve + tolerance,
        alpha=0.15,
        label="tolerance",
    )
    ax.scatter(
        X,
        y,
        s=400 * model.dual_coef_ / largest,
        color="C1",
        alpha=0.5,
        label="multiplier",
    )
    ax.plot(X[~missed], y[~missed], "k.", markersize=4)
    ax.plot(X[missed], y[missed], "kx", label="missed")
    peak = model.dual_coef_.max()
    ax.set(title=f"{name.capitalize()}: largest multiplier {peak:.1f}")
    ax.set(xlabel="x", ylim=(0, 1.1))
axes[0].set_ylabel("y")
axes[1].legend(loc="lower right")
plt.show()
