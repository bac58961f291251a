"""
From raw data to a guarantee
============================

Predict the progression of diabetes (a score from 25 to 346), and try to keep every patient's error
within 100 points. The 442 patients of Efron, Hastie, Johnstone and Tibshirani (2004) come with
scikit-learn.
"""

# %%
# What bound can be asked for?
# ----------------------------
# No linear model keeps every training error within 100, so some rows must be allowed to miss.
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skeverywhere as sk
from skeverywhere import inspection

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
smallest = sk.smallest_tolerance(sk.PointwiseConstrainedRegressor(), X_train, y_train)
print(f"Smallest feasible tolerance: {smallest:.1f}, set by {len(smallest.rows)} patients")

# %%
# Choose gamma
# ------------
# ``gamma`` is the price of a miss. Cross-validation picks the one with the smallest mean error on
# the worst 5% of the rows, and the certificate says what the final fit has proved.
model = make_pipeline(StandardScaler(), sk.PointwiseConstrainedRegressorCV(tolerance=100))
model.fit(X_train, y_train)
print("gamma:", model[-1].gamma_)
model[-1].certificate_  # noqa: B018

# %%
# A larger ``gamma`` costs mean loss, and beyond a point it fits the noise of the worst rows.
display = inspection.TradeOffDisplay.from_estimator(model, X_train, y_train, cv=5)

# %%
# Does it hold on new data?
# -------------------------
# The test rows played no part in any choice, so they bound the rate of violations. The ordinary
# model does about as well here: a finite ``gamma`` makes violations smaller, not rarer.
ordinary = make_pipeline(StandardScaler(), sk.PointwiseConstrainedRegressor(100, gamma=0))
for name, fitted in {"ordinary": ordinary.fit(X_train, y_train), "constrained": model}.items():
    print(f"{name}: tail error {sk.metrics.tail_error(fitted, X_test, y_test):.1f}")
    print(sk.violation_bound(fitted, X_test, y_test))

# %%
# Who drives the cost?
# --------------------
# The group whose share of the multipliers most exceeds its share of the rows.
bmi = pd.cut(X_train["bmi"], [0, 25, 30, 100], labels=["under 25", "25 to 30", "over 30"])
display = inspection.MultiplierDisplay.from_estimator(model, X_train, y_train, groups=bmi)
display.table.round(2)
