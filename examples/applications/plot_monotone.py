"""
A risk that never falls as BMI rises
====================================

A model predicts how far diabetes will progress in a year. Its reviewer asks that a higher body mass
index (BMI) never lowers the prediction, for any patient. A random forest is already in service. We
check it, and then fit a model for which the requirement is proved.
"""

# %%
import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split

from skeverywhere import Box, Increasing, PointwiseConstrainedRegressor, verify
from skeverywhere.inspection import RequirementDisplay

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X, X_test, y, y_test = train_test_split(X, y, random_state=0)
forest = RandomForestRegressor(50, min_samples_leaf=5, random_state=0).fit(X, y)

# %%
# Check the forest
# ----------------
# The box holds every combination of values within the ranges of the training rows. The verdict
# names two patients who differ only in BMI, and ``predict`` confirms that the heavier scores lower.
rising, box = Increasing("bmi"), Box.from_rows(X)
verdict = verify(forest, rising, box)
print(verdict)
print(verdict.rows.assign(prediction=forest.predict(verdict.rows)).round(3).to_string())

# %%
# Fit under the requirement
# -------------------------
# ``tolerance=None`` sets no bound on the error. The domain is by default the same box.
spline = PointwiseConstrainedRegressor(None, model="spline", constraints={"bmi": rising}).fit(X, y)
print(spline.certificate_)

# %%
# The simplest rival is the forest with its own ``monotonic_cst``. That is monotone by construction,
# but :func:`~skeverywhere.verify` sees only its predictions, and so can search it but not prove it.
monotone = RandomForestRegressor(
    50, min_samples_leaf=5, monotonic_cst=X.columns == "bmi", random_state=0
).fit(X, y)
print(verify(monotone, rising, box))
for name, model in {"forest": forest, "monotone forest": monotone, "spline": spline}.items():
    print(f"{name:16} held-out R² {model.score(X_test, y_test):.2f}")

# %%
# Draw both
# ---------
# Each curve varies BMI and holds the other columns fixed. The forest's passes through the two
# patients. The spline's has no marks, because the requirement binds nowhere and so costs nothing.
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
RequirementDisplay.from_estimator(forest, rising, box, ax=left)
RequirementDisplay.from_estimator(spline, "bmi", ax=right)
left.set_title("Random forest: refuted", pad=28)
right.set_title("Spline: proved", pad=28)
plt.show()
