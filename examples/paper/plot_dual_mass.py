"""
Figure 2 and Example 1: dual mass and data density
==================================================

A multiplier is a region's *dual mass*, which says how much it matters to the
optimum, divided by the chance of sampling it. Where rare rows matter,
multipliers are large and the optimum is learnt slowly.

Example 1 minimises (θ − 1)² subject to θ ≤ x, for x between 0 and 1. The true
solution is 0, and on a sample it is the smallest x. The table has the exponent
of N in the mean gap between their values, over 20 seeds.

=========== ====================== ================
x           hard                   clipped, gamma 5
=========== ====================== ================
uniform     −1.04 (paper: 1/N)     −0.51
thin-tailed −0.15 (paper: 1/log N) −0.54
=========== ====================== ================

Clipping restores a rate of 1/√N, but towards the *relaxed* problem's value,
which for the thin-tailed x is 0.47 and not 1. A requirement on a ``Box``
closes the gap at every N, since it needs no row near 0.

The paper's Figure 2 is an illustration, and ours shows a solved problem. Its
Example 1 sums over rows where we average, so our multiplier is 2N(1 − x₁).
"""

# %%
import argparse
import warnings

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import quad
from scipy.optimize import brentq
from sklearn.dummy import DummyRegressor

from skeverywhere import (
    Bounded,
    Box,
    PointwiseConstrainedRegressor,
    Slope,
    StayClose,
)


def nearest_below(X, ceiling, gamma, sample_weight=None):
    """Minimise the mean of (f − 1)², subject to f ≤ ceiling on each row."""
    one = DummyRegressor(strategy="constant", constant=1).fit(X, ceiling)
    # A tolerance must be positive, so this says f − (ceiling − 1) ≤ 1.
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
# A function on 60 points is pushed down around x = 0.3. The row weights play
# the data distribution. Moving it changes neither the solution nor the dual
# mass, only the multipliers.
x = np.linspace(0, 1, 60)
dip = np.clip(1 - ((x - 0.3) / 0.2) ** 2, 0, None) ** 2
figure, axes = plt.subplots(
    2, 2, figsize=(8, 4.6), layout="constrained", sharex=True, sharey="row"
)
centres = {"Aligned": 0.3, "Apart": 0.7}
for (top, bottom), (name, centre) in zip(axes.T, centres.items(), strict=True):
    density = np.exp(-(((x - centre) / 0.18) ** 2) / 2)
    density /= density.mean()
    model = nearest_below(np.eye(len(x)), 1 - dip, np.inf, density)
    multipliers = model.dual_coef_
    mass = multipliers * density
    largest = multipliers.max()
    print(f"{name:8} mass {mass.mean():.3f}, largest multiplier {largest:.1f}")
    top.fill_between(x, density, alpha=0.3, label="data density")
    top.plot(x, mass, "C1", label="dual mass")
    top.set_title(name)
    bottom.plot(x, multipliers, "C2")
    bottom.set(xlabel="x", title=f"Largest multiplier: {largest:.1f}")
axes[0, 0].legend()
axes[1, 0].set_ylabel("multiplier")
plt.show()

# %%
# Example 1
# ---------
# Minimise (θ − 1)² subject to θ ≤ x on every row. The solution is the smallest
# x, and that row takes all the dual mass: its multiplier is 2N(1 − x₁).
rng = np.random.default_rng(0)
x = np.sort(rng.uniform(size=100))
model = nearest_below(np.ones((len(x), 1)), x, np.inf)
print(f"theta {model.coef_[0]:.6f}, smallest x {x[0]:.6f}")
expected = 2 * len(x) * (1 - x[0])
print(f"first multiplier {model.dual_coef_[0]:.2f}, expected {expected:.2f}")
print(f"all other multipliers {model.dual_coef_[1:].sum():.2f}")

# %%
# How fast the gap closes
# -----------------------
# The gap is the distance between the optimal values on N rows and on the whole
# distribution. The clipped fit is compared with the *clipped* problem's value,
# which is not the hard problem's.
parser = argparse.ArgumentParser(description="Figure 2 and Example 1.")
parser.add_argument("--seeds", type=int, default=20)
N_SEEDS = parser.parse_args().seeds
GAMMA = 5.0
SIZES = np.array([10, 100, 1000, 10_000])
DISTRIBUTIONS = {  # the distribution function, and its inverse
    "uniform": (lambda x: x, lambda u: u),
    "thin-tailed": (
        lambda x: np.exp(1 - 1 / x),
        lambda u: 1 / (1 - np.log(u)),
    ),
}


def true_value(cdf, gamma):
    """Return the minimum of (θ − 1)² + gamma·E max(0, θ − x)."""
    if gamma == np.inf:
        return 1.0
    theta = brentq(lambda theta: 2 * (theta - 1) + gamma * cdf(theta), 1e-9, 1)
    return (theta - 1) ** 2 + gamma * quad(cdf, 0, theta)[0]


def mean_gap(n, cdf, inverse, gamma):
    draws = inverse(np.random.default_rng(n).uniform(size=(N_SEEDS, n)))
    values = [
        nearest_below(np.ones((n, 1)), x, gamma).certificate_.dual
        for x in draws
    ]
    return np.abs(np.subtract(values, true_value(cdf, gamma))).mean()


figure, axes = plt.subplots(
    1, 2, figsize=(8, 3.6), layout="constrained", sharey=True
)
slopes = {}
hard_rates = [("1/N", 1 / SIZES), ("1/log N", 1 / np.log(SIZES))]
for ax, name, hard_rate in zip(axes, DISTRIBUTIONS, hard_rates, strict=True):
    cdf, inverse = DISTRIBUTIONS[name]
    fits = [
        ("hard", np.inf, hard_rate),
        ("clipped", GAMMA, ("1/√N", SIZES**-0.5)),
    ]
    for colour, (kind, gamma, (formula, rate)) in zip(
        ["C0", "C1"], fits, strict=True
    ):
        gaps = np.array([mean_gap(n, cdf, inverse, gamma) for n in SIZES])
        slope, _ = np.polyfit(np.log(SIZES), np.log(gaps), 1)
        slopes[name, kind] = slope
        span = f"{gaps[0]:.2g} to {gaps[-1]:.2g}"
        print(f"{name:12}{kind:8} gap {span}, slope {slope:.2f}")
        ax.loglog(SIZES, gaps, "o", color=colour, label=kind)
        scale = np.exp(np.log(gaps / rate).mean())
        ax.loglog(SIZES, scale * rate, ":", color=colour, label=formula)
    relaxed = true_value(cdf, GAMMA)
    print(f"{name:12}the clipped problem's value is {relaxed:.3f}, not 1")
    ax.set(title=f"{name.capitalize()} x", xlabel="N")
    ax.legend(loc="lower left")
axes[0].set_ylabel("mean gap")
plt.show()


# %%
# A box closes the gap
# --------------------
# No sample reaches x = 0, but we know that x lies between 0 and 1. A
# requirement on that :class:`~skeverywhere.Box` holds at the points that were
# never drawn.
#
# Write f(x) = θ − x, a line of slope −1. The constraint is then f ≤ 0, and the
# squared error against the target 1 − x is (θ − 1)². The fit would prefer a
# flatter line, so an upper limit on the slope is enough to keep it at −1.
def on_the_box(x):
    model = PointwiseConstrainedRegressor(
        tolerance=None,
        alpha=0,
        domain=Box({0: (0, 1)}),
        constraints={"below": Bounded(upper=0), "slope": Slope(0, upper=-1)},
    )
    with warnings.catch_warnings():
        # The constraint is meant to pull the line far from its targets.
        warnings.filterwarnings("ignore", "The hard constraints have flat")
        return model.fit(x[:, None], 1 - x)


_, thin_tailed = DISTRIBUTIONS["thin-tailed"]
print("     N   smallest x   gap from the rows   gap from the box")
for n in SIZES:
    sample = thin_tailed(rng.uniform(size=n))
    sampled = nearest_below(np.ones((n, 1)), sample, np.inf)
    boxed = on_the_box(sample)
    gaps = [abs(fit.certificate_.primal - 1) for fit in (sampled, boxed)]
    print(f"{n:6}{sample.min():13.3f}{gaps[0]:20.3f}{gaps[1]:19.1e}")

# %%
# The gap that remains is the solver's. The fit finds the point x = 0 by
# itself, and puts a dual mass of 2 there, which is the paper's solution 2δ₀.
below = boxed.constraints_["below"]
print(boxed.certificate_)
print(f"dual mass {below.dual_coef_.round(6)} at x = {below.points_[:, 0]}")
