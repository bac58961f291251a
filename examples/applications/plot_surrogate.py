"""
A surrogate with a certified worst error
========================================

A degree-8 polynomial stands in for Franke's test function (Franke 1979, here scaled by 100), as
it would for a slow simulator. Least squares is accurate on average, but its worst error is
more than 11. A hard bound holds the error to 4.6 at all 1,681 grid points, and very nearly so
between them.
"""

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures

from skeverywhere import InfeasibleToleranceError, PointwiseConstrainedRegressor


def franke(points):
    u, v = 9 * points.T
    return (
        75 * np.exp(-((u - 2) ** 2 + (v - 2) ** 2) / 4)
        + 75 * np.exp(-((u + 1) ** 2) / 49 - (v + 1) / 10)
        + 50 * np.exp(-((u - 7) ** 2 + (v - 3) ** 2) / 4)
        - 20 * np.exp(-((u - 4) ** 2) - (v - 7) ** 2)
    )


def grid(side):
    return np.stack(np.meshgrid(*2 * [np.linspace(0, 1, side)]), axis=-1).reshape(-1, 2)


X = grid(41)
y = franke(X)
polynomial = make_pipeline(MinMaxScaler((-1, 1)), PolynomialFeatures(8, include_bias=False))

least_squares = make_pipeline(polynomial, LinearRegression()).fit(X, y)
bounded = PointwiseConstrainedRegressor(4.6, gamma=np.inf, alpha=0, preprocessor=polynomial)
print(bounded.fit(X, y).certificate_)

# %%
# How tight can the bound be?
# ---------------------------
# A tolerance that no polynomial of this degree can meet raises an error, which holds the smallest
# one that can be met. The fit at that tolerance is the classical rival, the minimax fit.
try:
    clone(bounded).set_params(tolerance=3.0).fit(X, y)
except InfeasibleToleranceError as error:
    smallest = error.smallest_tolerance
print(f"The smallest tolerance is {smallest:.3f}.")
minimax = clone(bounded).set_params(tolerance=1.0001 * smallest).fit(X, y)

# %%
# On new points
# -------------
# The certificate covers the grid. It carries over here because the grid is dense and the function
# is smooth and free of noise. Between sparse points, check on held-out ones, as below.
X_new = np.random.default_rng(0).uniform(size=(100_000, 2))
models = {"least squares": least_squares, "tolerance 4.6": bounded, "minimax": minimax}
errors = {name: np.abs(model.predict(X_new) - franke(X_new)) for name, model in models.items()}
for name, error in errors.items():
    print(f"{name:14} worst error {error.max():5.2f}   RMSE {np.sqrt(np.mean(error**2)):.2f}")

# %%
# Where the error goes
# --------------------
# Red is beyond the tolerance; on the right, that happens only between grid points. The circles are
# the points with a non-zero multiplier: they alone move the fit away from least squares.
levels = [0, 1, 2, 3, 4, 4.6, 6, 8, 13]
colours = [*plt.cm.Blues(np.linspace(0, 0.5, 5)), *plt.cm.Reds([0.5, 0.7, 0.95])]
figure, axes = plt.subplots(1, 2, figsize=(7.8, 3.6), layout="constrained", sharey=True)
fine = grid(161)
for ax, name in zip(axes, ["least squares", "tolerance 4.6"], strict=True):
    error = np.abs(models[name].predict(fine) - franke(fine))
    image = ax.contourf(error.reshape(161, 161), levels, colors=colours, extent=(0, 1, 0, 1))
    ax.set(title=f"{name.capitalize()}: worst error {errors[name].max():.1f}", aspect=1)
    ax.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
binding = X[bounded.dual_coef_ > 0]
axes[1].scatter(*binding.T, s=30, facecolor="none", edgecolor="black", lw=0.8, clip_on=False)
figure.colorbar(image, ax=axes, label="absolute error", format="%g")
plt.show()
