"""
From stored runs to a guarantee
===============================

We have 4,000 stored runs of a simulator, for which Friedman's test function stands, and cannot run
it again. A cubic is to replace it, with an error of at most 0.8. We choose how hard to press for
that, and then bound how often new rows will miss it.
"""

# %%
# What bound can be asked for?
# ----------------------------
# The smallest tolerance that any cubic meets on the training rows is below 0.8.
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.model_selection import train_test_split

import skeverywhere as sk
from skeverywhere import inspection

X, y = make_friedman1(9000, 5, random_state=0)
X, X_test, y, y_test = train_test_split(X, y, train_size=4000, random_state=0)
ordinary = sk.PointwiseConstrainedRegressor(0.8, gamma=0, model=sk.Polynomial(3)).fit(X, y)
smallest = sk.smallest_tolerance(ordinary, X, y)
print(f"The smallest tolerance is {smallest:.2f}, and {len(smallest.rows)} rows set it.")

# %%
# Choose gamma
# ------------
# ``gamma`` is the price of a miss. Cross-validation picks the one with the smallest mean error on
# the worst 1% of the rows, and the certificate says what the final fit has proved.
gammas = [0, 1, 5, 25]
model = sk.PointwiseConstrainedRegressorCV(
    0.8, gammas=gammas, scoring=sk.metrics.tail_scorer(0.01), model=sk.Polynomial(3)
).fit(X, y)
print("gamma:", model.gamma_)
model.certificate_  # noqa: B018

# %%
# A larger ``gamma`` buys smaller worst errors with a larger mean loss.
display = inspection.TradeOffDisplay.from_estimator(
    ordinary, X, y, gammas=gammas, fraction=0.01, cv=5
)

# %%
# Does it hold on new rows?
# -------------------------
# The test rows played no part in any choice, so they bound the rate of violations. Violations
# become rarer and smaller because these runs have no noise. On a noisy table they may not; see
# :doc:`/when`.
for name, fitted in {"ordinary": ordinary, "constrained": model}.items():
    print(f"{name}: the worst error is {np.abs(fitted.predict(X_test) - y_test).max():.2f}")
    print(sk.violation_bound(fitted, X_test, y_test))

# %%
# Which rows drive the cost?
# --------------------------
# A row's multiplier says how hard its bound pulls on the model. Rows near the edges of the first
# two columns pull far more than their number suggests.
edge = np.where(np.abs(X[:, :2] - 0.5).max(axis=1) > 0.45, "near an edge", "inside")
display = inspection.MultiplierDisplay.from_estimator(model, X, y, groups=edge)
display.table.round(2)
