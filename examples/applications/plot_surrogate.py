"""
A surrogate with a checked worst error
======================================

A degree-8 polynomial stands in for Franke's test function (Franke 1979, here scaled by 100), as it
would for a slow simulator. Least squares is accurate on average, but its worst error is more than
12. :func:`~skeverywhere.approximate` keeps the error under 5, and proves that for the whole
square, since this function is a NumPy formula.
"""

# %%
import matplotlib.pyplot as plt
import numpy as np

import skeverywhere as sk


def franke(points):
    u, v = 9 * points.T
    return (
        75 * np.exp(-((u - 2) ** 2 + (v - 2) ** 2) / 4)
        + 75 * np.exp(-((u + 1) ** 2) / 49 - (v + 1) / 10)
        + 50 * np.exp(-((u - 7) ** 2 + (v - 3) ** 2) / 4)
        - 20 * np.exp(-((u - 4) ** 2) - (v - 7) ** 2)
    )


square, polynomial = sk.Box({0: (0, 1), 1: (0, 1)}), sk.Polynomial(8)
bounded = sk.approximate(franke, square, tolerance=5, model=polynomial)
print(bounded.certificate_.verdicts["function"])

# %%
# The rivals
# ----------
# Both are fitted on an even grid. One is least squares. The other is the minimax fit, which has the
# least worst error on those points, and ignores the mean.


def grid(side):
    return np.stack(np.meshgrid(*2 * [np.linspace(0, 1, side)]), axis=-1).reshape(-1, 2)


X, y = grid(41), franke(grid(41))
least_squares = sk.PointwiseConstrainedRegressor(None, model=polynomial).fit(X, y)
minimax = sk.PointwiseConstrainedRegressor("smallest", np.inf, model=polynomial).fit(X, y)

# %%
# An independent check
# --------------------
# A search is not a proof, so here is a second look, on a grid of 90,601 points with the edges.
fine = grid(301)
models = {"least squares": least_squares, "tolerance 5": bounded, "minimax": minimax}
errors = {name: np.abs(model.predict(fine) - franke(fine)) for name, model in models.items()}
for name, error in errors.items():
    print(f"{name:14} worst error {error.max():5.2f}   RMSE {np.sqrt(np.mean(error**2)):.2f}")

# %%
# Where the error goes
# --------------------
# Red is beyond the tolerance.
levels = [0, 1, 2, 3, 4, 5, 6, 8, 14]
colours = [*plt.cm.Blues(np.linspace(0, 0.5, 5)), *plt.cm.Reds([0.5, 0.7, 0.95])]
figure, axes = plt.subplots(1, 2, figsize=(7.8, 3.6), layout="constrained", sharey=True)
for ax, name in zip(axes, ["least squares", "tolerance 5"], strict=True):
    image = ax.contourf(errors[name].reshape(301, 301), levels, colors=colours, extent=(0, 1, 0, 1))
    ax.set(title=f"{name.capitalize()}: worst error {errors[name].max():.2f}", aspect=1)
    ax.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
figure.colorbar(image, ax=axes, label="absolute error", format="%g")
plt.show()
