"""
Bound the error on every row
============================

Fit a cubic to a curve that it cannot follow exactly, first by least squares and then with a
largest acceptable error.
"""

# %%
# A hard bound
# ------------
# ``tolerance`` is in the target's units, and ``gamma=np.inf`` makes it hard. The certificate says
# what the fit has proved about the training rows.
import matplotlib.pyplot as plt
import numpy as np

from skeverywhere import InfeasibleToleranceError, PointwiseConstrainedRegressor, Polynomial

X = np.linspace(0, 1, 60)[:, None]
y = np.sqrt(X[:, 0])


def fit(tolerance, gamma):
    return PointwiseConstrainedRegressor(tolerance, gamma, model=Polynomial(3)).fit(X, y)


hard = fit(tolerance=0.05, gamma=np.inf)
print(hard.certificate_)

# %%
# Each row's *multiplier* says how hard its bound pulls on the model. Only the rows that hold the
# fit in place have one above zero.
print(np.flatnonzero(hard.dual_coef_))

# %%
# A bound that cannot be met
# --------------------------
try:
    fit(tolerance=0.01, gamma=np.inf)
except InfeasibleToleranceError as error:
    print(error)

# %%
# A price in place of a bound
# ---------------------------
# A finite ``gamma`` lets rows exceed the tolerance, at that price per unit of loss. It suits noisy
# data, where one bad row should not decide the fit. ``gamma=0`` is least squares.
models = {"gamma=0": fit(0.05, 0), "gamma=2": fit(0.05, 2), "gamma=np.inf": hard}
figure, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
ax.axhspan(-0.05, 0.05, color="0.92", label="tolerance")
for name, model in models.items():
    errors = model.predict(X) - y
    print(f"{name:13} worst error {np.abs(errors).max():.3f}, RMSE {np.mean(errors**2) ** 0.5:.3f}")
    ax.plot(X, errors, ".-", label=name)
ax.set(xlabel="x", ylabel="prediction − y")
ax.legend()
plt.show()
