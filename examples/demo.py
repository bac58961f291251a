"""
The demo: four jobs
===================

``make demo`` runs this script, which downloads nothing. It does four jobs, each beside an ordinary
model, and saves a figure as ``demo.png``.
"""

# %%
# Refute a model, and repair it
# -----------------------------
# Boosted trees predict how far diabetes will progress, and a higher body mass index (BMI) must
# never lower that prediction. ``verify`` finds two patients who show otherwise. ``repair`` moves
# the leaves as little as it can, and the result is proved. The rival is to retrain with the
# library's own constraint, which needs the labels.
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer, PolynomialFeatures, StandardScaler

import skeverywhere as sk

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X, X_test, y, y_test = train_test_split(X, y, random_state=0)
rising = sk.Increasing("bmi")
trees = HistGradientBoostingRegressor(max_iter=50).fit(X, y)
repaired = sk.repair(trees, {"bmi": rising}, X)
retrained = HistGradientBoostingRegressor(max_iter=50, monotonic_cst={"bmi": 1}).fit(X, y)

print("1. Diabetes: the prediction must never fall as BMI rises\n")
print(f"   {'':12}{'verdict':>8}{'held-out R2':>13}{'mean change':>13}")
verdicts = {}
for name, model in {"boosted": trees, "repaired": repaired, "retrained": retrained}.items():
    verdicts[name] = sk.verify(model, rising, sk.Box.from_rows(X))
    change = np.abs(model.predict(X_test) - trees.predict(X_test)).mean()
    print(
        f"   {name:12}{verdicts[name].status:>8}{model.score(X_test, y_test):13.2f}{change:13.1f}"
    )
patients = verdicts["boosted"].rows
print("\n   The first model, for two patients who differ only in BMI:")
for bmi, prediction in zip(patients["bmi"], trees.predict(patients), strict=True):
    print(f"   BMI {bmi:.4f} gives {prediction:.1f}")

# %%
# Smaller worst errors on new rows
# --------------------------------
# A cubic learns from 4,000 stored runs of a simulator, for which Friedman's test function stands.
# ``gamma`` is the price of an error above the tolerance, and 0 gives least squares. The search
# chooses it by the error on the worst 1% of rows. The bound pays here because there is no noise,
# and it costs some mean error.
X, y = make_friedman1(24_000, 5, random_state=0)
X, X_test, y, y_test = train_test_split(X, y, train_size=4000, random_state=0)
cubic = [("scale", StandardScaler()), ("cubic", PolynomialFeatures(3, include_bias=False))]
least_squares = Pipeline([*cubic, ("model", LinearRegression())]).fit(X, y)
regressor = GridSearchCV(
    Pipeline([*cubic, ("model", sk.PointwiseConstrainedRegressor(alpha=0))]),
    {"model__gamma": [0, 1, 10, 100]},
    scoring=sk.metrics.tail_scorer(0.01),
    cv=3,
).fit(X, y)

print(f"\n2. A simulator's stored runs: errors on {len(y_test):,} held-out rows\n")
print(f"   {'':22}{'mean':>8}{'worst 1%':>10}{'worst':>8}")
chosen = f"gamma {regressor.best_params_['model__gamma']}, by search"
errors = {}
for name, model in {"least squares": least_squares, chosen: regressor}.items():
    errors[name] = np.abs(model.predict(X_test) - y_test)
    tail = sk.metrics.tail_error(model, X_test, y_test, fraction=0.01)
    print(f"   {name:22}{errors[name].mean():8.2f}{tail:10.2f}{errors[name].max():8.2f}")

# %%
# An approximation that is proved over its box
# --------------------------------------------
# ``approximate`` chooses its own points and the lowest degree that will do. The rival is least
# squares of the same degree on an even grid. A much finer grid then checks both. Least squares
# would come closer on points that crowd the edges, but nothing would tell you that it is enough.


def pressure(rows):
    """Van der Waals's equation of state."""
    return 8.314 * rows["T"] / (rows["v"] - 0.04) - 140 / rows["v"] ** 2


def grid(side):
    axes = {"v": np.linspace(1, 3, side), "T": np.linspace(300, 600, side)}
    return pd.MultiIndex.from_product(axes.values(), names=list(axes)).to_frame(index=False)


surrogate = sk.approximate(pressure, sk.Box({"v": (1, 3), "T": (300, 600)}), tolerance=2)
degree, verdict = surrogate.model.degree, surrogate.certificate_.verdicts["function"]
rival = make_pipeline(StandardScaler(), PolynomialFeatures(degree), LinearRegression())
rival.fit(grid(100), pressure(grid(100)))

print(f"\n3. A gas's pressure, to within 2: a polynomial of degree {degree}\n")
print(f"   {verdict}")
fine, misses = grid(400), {}
for name, model in {"least squares": rival, "approximate": surrogate}.items():
    misses[name] = (model.predict(fine) - pressure(fine)).abs().groupby(fine["v"]).max()
    print(f"   {name:14} worst error on a grid of {len(fine):,}: {misses[name].max():.2f}")

# %%
# Cases that must come out right
# ------------------------------
# Twenty mistakes of a digit classifier have been reported, and the next version must mend them.
# Here ``gamma`` is the price of missing a case. The search takes the most cases, and then the best
# accuracy. A ``Pipeline`` does not transform a constraint's rows, so we normalise the cases first.
# A large enough sample weight would mend them too, but that has to be found by trial.
X, y = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(X, y, train_size=500, random_state=0)
X_seen, X_test, y_seen, y_test = train_test_split(X_new, y_new, test_size=600, random_state=0)


def logistic_regression(X, y):
    return make_pipeline(Normalizer(), LogisticRegression(C=20, max_iter=1000)).fit(X, y)


old = logistic_regression(X, y)
reported = np.flatnonzero(old.predict(X_seen) != y_seen)[:20]
X_cases, y_cases = X_seen[reported], y_seen[reported]
cases = sk.RequiredCases(Normalizer().transform(X_cases), y_cases, margin=0.1)
required = sk.PointwiseConstrainedClassifier(constraints={"cases": cases})
classifier = GridSearchCV(
    Pipeline([("normalise", Normalizer()), ("model", required)]),
    {"model__constraints__cases__gamma": [0.01, 0.1, np.inf]},
    scoring=lambda model, X, y: np.sum(model.predict(X_cases) == y_cases) + model.score(X, y),
    cv=3,
).fit(X, y)

print("\n4. Digits: 20 reported mistakes must come out right\n")
(gamma,) = classifier.best_params_.values()
classifiers = {
    "old model": old,
    "refit with the cases": logistic_regression(np.r_[X, X_cases], np.r_[y, y_cases]),
    f"gamma {gamma}, by search": classifier.best_estimator_,
}
for name, model in classifiers.items():
    right, accuracy = np.sum(model.predict(X_cases) == y_cases), model.score(X_test, y_test)
    print(f"   {name:22}{right:3} of 20 right   held-out accuracy {accuracy:.1%}")

# %%
# The figure
# ----------
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
colours = ["tab:orange", "tab:blue"]
bmi = np.linspace(20, 40, 1000)
line = patients.iloc[[0] * len(bmi)].assign(bmi=bmi)
for name, model, colour in zip(["boosted", "repaired"], [trees, repaired], colours, strict=True):
    left.plot(bmi, model.predict(line), color=colour, label=f"{name}: {verdicts[name].status}")
left.plot(patients["bmi"], trees.predict(patients), "kv", ms=4, label="it falls here")
left.set(title="Never falls as BMI rises", xlabel="BMI of one patient", ylabel="prediction")

for (name, error), colour in zip(errors.items(), colours, strict=True):
    middle.ecdf(error, complementary=True, color=colour, label=name)
middle.set(title="Smaller worst errors on new rows", xlabel="error", yscale="log")
middle.set(ylabel="share of held-out rows above it")

for (name, miss), colour in zip(misses.items(), colours, strict=True):
    right.plot(miss, color=colour, label=name)
right.axhline(2, color="black", ls="--", lw=1, label="tolerance")
right.set(title="Within tolerance over a box", xlabel="volume")
right.set(ylabel="worst error at any temperature")
for ax in figure.axes:
    ax.legend(frameon=False, fontsize=9, handlelength=1.2)
    ax.spines[["top", "right"]].set_visible(False)
figure.savefig("demo.png", dpi=130)
print("\nThe figure is in demo.png.")
