"""
Figure 2 and Example 1: dual mass and data density
==================================================

A multiplier is a region's *dual mass*, which says how much it matters to the optimum, divided by
the chance of sampling it. Where rare rows matter, multipliers are large and the optimum is learnt
slowly. :ref:`paper` lists the results and the departures from the paper.
"""

# %%
import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import quad
from scipy.optimize import brentq
from sklearn.dummy import DummyRegressor

from skeverywhere import PointwiseConstrainedRegressor, StayClose


def nearest_below(X, ceiling, gamma, sample_weight=None):
    """Minimise the mean of (f − 1)² over the rows of X, subject to f ≤ ceiling on each."""
    one = DummyRegressor(strategy="constant", constant=1).fit(X, ceiling)
    # f ≤ ceiling is written as f − (ceiling − 1) ≤ 1, since a tolerance must be positive.
    return PointwiseConstrainedRegressor(
        tolerance=1.0,
        gamma=gamma,
        side="over",
        loss="absolute_error",
        objective=StayClose(one, X),
        alpha=0,
        fit_intercept=False,
    ).fit(X, ceiling - 1, sample_weight=sample_weight)


# %%
# Figure 2
# --------
# A function on 60 points is pushed down around x = 0.3. The row weights play the data
# distribution. Moving it changes neither the solution nor the dual mass, only the multipliers.
x = np.linspace(0, 1, 60)
dip = np.clip(1 - ((x - 0.3) / 0.2) ** 2, 0, None) ** 2
figure, axes = plt.subplots(2, 2, figsize=(8, 4.6), layout="constrained", sharex=True, sharey="row")
for (top, bottom), (name, centre) in zip(axes.T, [("Aligned", 0.3), ("Apart", 0.7)], strict=True):
    density = np.exp(-(((x - centre) / 0.18) ** 2) / 2)
    density /= density.mean()
    multipliers = nearest_below(np.eye(len(x)), 1 - dip, np.inf, density).dual_coef_
    mass = multipliers * density
    print(f"{name:8} dual mass {mass.mean():.3f}   largest multiplier {multipliers.max():.1f}")
    top.fill_between(x, density, alpha=0.3, label="data density")
    top.plot(x, mass, "C1", label="dual mass")
    top.set_title(name)
    bottom.plot(x, multipliers, "C2")
    bottom.set(xlabel="x", title=f"Largest multiplier: {multipliers.max():.1f}")
axes[0, 0].legend()
axes[1, 0].set_ylabel("multiplier")
plt.show()

# %%
# Example 1
# ---------
# Minimise (θ − 1)² subject to θ ≤ x on every row. The solution is the smallest x, and that row
# takes all the dual mass: its multiplier is 2N(1 − x₁).
rng = np.random.default_rng(0)
x = np.sort(rng.uniform(size=100))
model = nearest_below(np.ones((len(x), 1)), x, np.inf)
print(f"theta {model.coef_[0]:.6f}, smallest x {x[0]:.6f}")
print(f"first multiplier {model.dual_coef_[0]:.2f}, expected {2 * len(x) * (1 - x[0]):.2f}")
print(f"all other multipliers {model.dual_coef_[1:].sum():.2f}")

# %%
# How fast the gap closes
# -----------------------
# The gap is the distance between the optimal values on N rows and on the whole distribution. The
# clipped fit is compared with the *clipped* problem's value, which is not the hard problem's.
parser = argparse.ArgumentParser(description="Figure 2 and Example 1 of the paper.")
parser.add_argument("--seeds", type=int, default=20)
N_SEEDS = parser.parse_args().seeds
GAMMA = 5.0
SIZES = np.array([10, 100, 1000, 10_000])
DISTRIBUTIONS = {  # the distribution function, and its inverse
    "uniform": (lambda x: x, lambda u: u),
    "thin-tailed": (lambda x: np.exp(1 - 1 / x), lambda u: 1 / (1 - np.log(u))),
}


def true_value(cdf, gamma):
    """Return the minimum of (θ − 1)² + gamma·E max(0, θ − x)."""
    if gamma == np.inf:
        return 1.0
    theta = brentq(lambda theta: 2 * (theta - 1) + gamma * cdf(theta), 1e-9, 1)
    return (theta - 1) ** 2 + gamma * quad(cdf, 0, theta)[0]


def mean_gap(n, cdf, inverse, gamma):
    draws = inverse(np.random.default_rng(n).uniform(size=(N_SEEDS, n)))
    values = [nearest_below(np.ones((n, 1)), x, gamma).certificate_.dual for x in draws]
    return np.abs(np.subtract(values, true_value(cdf, gamma))).mean()


figure, axes = plt.subplots(1, 2, figsize=(8, 3.6), layout="constrained", sharey=True)
slopes = {}
hard_rates = [("1/N", 1 / SIZES), ("1/log N", 1 / np.log(SIZES))]
for ax, name, hard_rate in zip(axes, DISTRIBUTIONS, hard_rates, strict=True):
    cdf, inverse = DISTRIBUTIONS[name]
    fits = [("hard", np.inf, hard_rate), ("clipped", GAMMA, ("1/√N", SIZES**-0.5))]
    for colour, (kind, gamma, (formula, rate)) in zip(["C0", "C1"], fits, strict=True):
        gaps = np.array([mean_gap(n, cdf, inverse, gamma) for n in SIZES])
        slope = slopes[name, kind] = np.polyfit(np.log(SIZES), np.log(gaps), 1)[0]
        print(f"{name:12}{kind:8} gap {gaps[0]:.2g} to {gaps[-1]:.2g}   slope {slope:.2f}")
        ax.loglog(SIZES, gaps, "o", color=colour, label=kind)
        ax.loglog(
            SIZES, rate * np.exp(np.log(gaps / rate).mean()), ":", color=colour, label=formula
        )
    print(f"{name:12}the clipped problem's value is {true_value(cdf, GAMMA):.3f}, not 1")
    ax.set(title=f"{name.capitalize()} x", xlabel="N")
    ax.legend(loc="lower left")
axes[0].set_ylabel("mean gap")
plt.show()
