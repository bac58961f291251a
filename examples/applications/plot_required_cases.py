"""
Cases that an update must get right
===================================

A digit classifier is in service, and 20 of its mistakes have been reported. The next version must
read all 20 correctly, and should change little else. The simplest rival adds the cases to the
training rows, with a weight that is doubled until they come out right.
"""

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from skeverywhere import PointwiseConstrainedClassifier, RequiredCases, StayClose

ALPHA = 1e-3
X, y = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(X / 16, y, train_size=500, random_state=0)
X_seen, X_test, y_seen, y_test = train_test_split(X_new, y_new, test_size=600, random_state=0)


def logistic_regression():
    return LogisticRegression(C=1 / (ALPHA * len(y)), max_iter=1000)


old = logistic_regression().fit(X, y)
reported = np.flatnonzero(old.predict(X_seen) != y_seen)[:20]
X_cases, y_cases = X_seen[reported], y_seen[reported]

# %%
# State the requirement
# ---------------------
# Any positive margin makes the true class win. ``tolerance=None`` sets no bound on the other rows.
cases = {"reported": RequiredCases(X_cases, y_cases, margin=0.1)}
required = PointwiseConstrainedClassifier(None, alpha=ALPHA, constraints=cases).fit(X, y)
print(required.certificate_)

# %%
# Without the old labels
# ----------------------
# :class:`~skeverywhere.StayClose` needs only the old model and unlabelled rows. The rows given to
# ``fit`` are then the cases themselves, and each must get a probability of at least 0.51.
close = PointwiseConstrainedClassifier(
    -np.log(0.51), gamma=np.inf, alpha=ALPHA, objective=StayClose(old, X)
).fit(X_cases, y_cases)

# %%
# The rival
# ---------
models = {"old model": old}
for weight in 2 ** np.arange(10):
    weights = np.r_[np.ones(len(y)), np.full(len(y_cases), weight)]
    refit = logistic_regression().fit(np.r_[X, X_cases], np.r_[y, y_cases], sample_weight=weights)
    models[f"refit, weight {weight}"] = refit
    if refit.score(X_cases, y_cases) == 1:
        break

# %%
# Results
# -------
# A held-out row is *broken* if the old model got it right and the new one does not.
models |= {"RequiredCases": required, "StayClose": close}
was_right = old.predict(X_test) == y_test
for name, model in models.items():
    right = model.predict(X_test) == y_test
    print(
        f"{name:17} cases right {np.sum(model.predict(X_cases) == y_cases):2}/{len(y_cases)}   "
        f"held-out accuracy {right.mean():.1%}   broken {np.sum(was_right & ~right)}/{len(right)}"
    )

# %%
# Weighting gets there too, with about the same accuracy. The constraint needs no search, and its
# multipliers say what each case costs. A case at zero comes free with the others.
costs = required.constraints_["reported"].dual_coef_
figure, axes = plt.subplots(2, 10, figsize=(9, 2.8), layout="constrained")
for ax, case in zip(axes.flat, np.argsort(-costs), strict=True):
    ax.imshow(X_cases[case].reshape(8, 8), cmap="gray_r")
    ax.set_title(f"{y_cases[case]}, not {old.predict(X_cases)[case]}", fontsize=10)
    ax.set(xticks=[], yticks=[], xlabel=f"{costs[case]:.3f}")
figure.suptitle("The reported cases, each above its multiplier")
plt.show()
