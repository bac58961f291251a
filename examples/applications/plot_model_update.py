"""
A model update without regressions
==================================

A linear classifier is in service, and boosted trees are to replace it. They are more accurate, but
they get some rows wrong that the old model got right. Here we forbid such *regressions* on the
training rows, and measure how far that carries over to new rows. The simplest rival gives more
weight to the rows that the old model got right.
"""

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate

from skeverywhere import Boosting, PointwiseConstrainedClassifier, RequiredCases

X, y = make_classification(7000, 8, n_informative=5, flip_y=0.1, class_sep=0.7, random_state=0)
old = LogisticRegression().fit(X[:1000], y[:1000])
X, y = X[1000:], y[1000:]
TREES = Boosting(num_leaves=15)

# %%
# State the requirement
# ---------------------
# Where the old model was right, the true class must get a probability of at least 0.51. An infinite
# tolerance leaves the other rows free. The tolerance is a function of the rows, so each fold of a
# cross-validation is held to its own rows only.
RIGHT = -np.log(0.51)


def keep_right(X, y):
    return np.where(old.predict(X) == y, RIGHT, np.inf)


def regressions(model, X, y):
    return np.mean((old.predict(X) == y) & (model.predict(X) != y))


def evaluate(model, **params):
    scoring = {"accuracy": "accuracy", "regressions": regressions}
    scores = cross_validate(
        model, X, y, cv=3, scoring=scoring, params=params, return_train_score=True
    )
    columns = ["train_regressions", "test_regressions", "test_accuracy"]
    return {column: 100 * scores[column].mean() for column in columns}


plain = PointwiseConstrainedClassifier(None, model=TREES)
results = {"plain": evaluate(plain)}
for gamma in 1, 5, np.inf:
    model = PointwiseConstrainedClassifier(keep_right, gamma, model=TREES)
    results[f"gamma {gamma}"] = evaluate(model)

# %%
# The rival
# ---------
was_right = old.predict(X) == y
for weight in 2, 4, 16, 64:
    results[f"weight {weight}"] = evaluate(plain, sample_weight=np.where(was_right, weight, 1))

results = pd.DataFrame(results).T
print(f"The old model's accuracy is {old.score(X, y):.1%}. In percent of the rows:")
print(results.round(2))

# %%
# What carries over
# -----------------
# The hard tolerance removes every regression from the training rows, for a tenth of a point of
# accuracy. Weights need over six points to do that. On held-out rows, though, the tolerance removes
# only a tenth of the regressions, and a weight of 2 removes a third, for one point. Use the
# tolerance where known rows must stay right, and weights to trade accuracy for fewer regressions on
# new rows.
ax = plt.figure(figsize=(6, 4), layout="constrained").gca()
for kind, label in ("gamma", "tolerance per row"), ("weight", "sample weights"):
    curve = pd.concat([results.loc[["plain"]], results.filter(like=kind, axis=0)])
    ax.plot("test_regressions", "test_accuracy", "o-", data=curve, label=label)
for name, row in results.iterrows():
    point = row["test_regressions"], row["test_accuracy"]
    ax.annotate(name, point, xytext=(4, -10), textcoords="offset points", fontsize=8)
ax.set(xlabel="Held-out regressions, % of rows", ylabel="Held-out accuracy, %")
ax.legend()
plt.show()

# %%
# Why not required cases?
# -----------------------
# :class:`~skeverywhere.RequiredCases` carries its rows into every fit. If they are cut from the
# training rows, each fold is trained on its own test rows, and reports no regressions at all.
cases = {"kept": RequiredCases(X[was_right], y[was_right], RIGHT)}
leaky = evaluate(PointwiseConstrainedClassifier(None, model=TREES, constraints=cases))
print(f"Held-out regressions, with the leak: {leaky['test_regressions']:.2f}%")
