"""
Does an error bound help on held-out rows?
==========================================

Prints the table of :ref:`bound_measured`, and then the held-out mean loss,
worst-5% loss, worst error and violation rate of each method::

    python examples/benchmarks/evidence.py DATA_FOLDER RESULTS_FOLDER

The tolerance is the 0.95 quantile of the ordinary fit's training errors. The
penalty descends on the mean loss plus a weight times the mean excess, CVaR on
the worst rows of each batch, and temperature divides the ordinary logits by a
constant. Each may also choose the ordinary fit, and inherits its setting
against overfitting, which often lies at the edge of its three candidates.

``DATA_FOLDER`` holds the files that ``tables.py`` lists. Each finished
comparison is saved in ``RESULTS_FOLDER``, and a second run resumes from there.
``--quick`` is a smoke test on two small tables that come with scikit-learn,
and needs neither folder. It needs the ``benchmark`` extra.
"""

import argparse
import itertools
import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import tables
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from torch.nn.functional import cross_entropy, softplus

from skeverywhere import (
    Adam,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
)

# Each kind of model has one setting against overfitting: alpha, or the trees'
# learning rate.
FAMILIES = {
    "linear": [1e-4, 1e-3, 1e-2],
    "mlp": [1e-4, 1e-3, 1e-2],
    "boosted": [0.07, 0.15, 0.3],
}
MEASURES = ["mean loss", "worst-5% loss", "worst error", "violated, %"]
TREES = {"num_leaves": 15, "max_bin": 63, "verbose": -1}


@dataclass(frozen=True)
class Budget:
    n_rows: int = 2000
    n_folds: int = 3
    n_epochs: int = 40
    n_trees: int = 50
    n_rounds: int = 10


# %%
# Measures
# --------
# A model is a function from rows to outputs: predictions, or a column of
# logits per class.
def row_losses(outputs, y):
    if outputs.ndim == 1:
        return (outputs - y) ** 2
    return -log_softmax(outputs, axis=1)[np.arange(len(y)), y]


def worst_mean(losses):
    return np.sort(losses)[-math.ceil(0.05 * len(losses)) :].mean()


def criterion(losses):
    """What is tuned for. The tail alone would reward a constant classifier."""
    return losses.mean() + worst_mean(losses) / 10


# %%
# Methods
# -------
# Each takes its one setting and the training rows, and returns a model.
@dataclass(frozen=True)
class Methods:
    family: str
    classify: bool
    budget: Budget
    seed: int
    regularization: float = math.nan
    threshold: float = math.nan  # the loss at the tolerance

    def ordinary(self, regularization, X, y):
        methods = replace(self, regularization=regularization)
        return methods._fit(X, y, tolerance=None, gamma=0)

    def constrained(self, gamma, X, y):
        loss = self.threshold
        tolerance = loss if self.classify else math.sqrt(loss)
        return self._fit(X, y, tolerance=tolerance, gamma=gamma)

    def penalty(self, weight, X, y):
        """Descend on the mean loss plus `weight` times the mean excess."""

        def weigh(losses):
            return 1 + weight * (losses > self.threshold)

        return self._descend(X, y, weigh)

    def cvar(self, fraction, X, y):
        """Descend on the mean loss of the worst `fraction` of each batch."""

        def weigh(losses):
            cutoff = np.quantile(losses, 1 - fraction, method="lower")
            return (losses >= cutoff) / fraction

        return self._descend(X, y, weigh)

    def _fit(self, X, y, **parameters):
        kind, booster = PointwiseConstrainedRegressor, LGBMRegressor
        if self.classify:
            kind, booster = PointwiseConstrainedClassifier, LGBMClassifier
        if self.family == "boosted":
            trees = booster(
                n_estimators=self.budget.n_trees,
                learning_rate=self.regularization,
                **TREES,
            )
            parameters.update(model=trees, max_iter=self.budget.n_rounds)
        elif self.family == "mlp":
            parameters.update(
                model="mlp",
                alpha=self.regularization,
                max_iter=self.budget.n_epochs,
            )
        else:
            parameters.update(alpha=self.regularization)
        fitted = kind(random_state=self.seed, **parameters).fit(X, y)
        return fitted.predict_log_proba if self.classify else fitted.predict

    def _descend(self, X, y, weigh):
        """Train with each row's gradient times `weigh(the batch's losses)`."""
        if self.family == "boosted":
            return self._boost(X, y, weigh)

        def objective(output, target):
            if not self.classify:
                losses = (output - target) ** 2
            elif output.ndim == 1:
                losses = softplus((1 - 2 * target) * output)
            else:
                losses = cross_entropy(output, target, reduction="none")
            weights = weigh(losses.detach().cpu().numpy())
            return losses * torch.as_tensor(weights).to(losses)

        # At the default rate, so few steps leave a linear model short of its
        # optimum.
        solver = Adam(0.1 if self.family == "linear" else "auto")
        return self._fit(
            X,
            y,
            tolerance=None,
            objective=objective,
            solver=solver,
            max_iter=self.budget.n_epochs,
        )

    def _boost(self, X, y, weigh):
        """The same for trees, where every batch is the whole table."""
        n_classes = y.max() + 1 if self.classify else 0
        start = np.log(np.bincount(y) / len(y)) if self.classify else y.mean()

        def outputs(raw):
            if n_classes == 2:
                raw = np.column_stack([0 * raw, raw])
            return start + raw

        def objective(raw, _):
            output = outputs(raw)
            weights = weigh(row_losses(output, y))
            if not self.classify:
                return weights * (output - y), weights
            proba = softmax(output, axis=1)
            slope = weights[:, None] * (proba - np.eye(n_classes)[y])
            curvature = weights[:, None] * proba * (1 - proba)
            if n_classes == 2:
                return slope[:, 1], curvature[:, 1]
            # The factor is that of LightGBM's own softmax.
            return slope, curvature * n_classes / (n_classes - 1)

        settings = {
            **TREES,
            "objective": objective,
            "learning_rate": self.regularization,
            "num_class": n_classes if n_classes > 2 else 1,
        }
        table = lightgbm.Dataset(X, y)
        trees = lightgbm.train(settings, table, self.budget.n_trees)
        return lambda rows: outputs(trees.predict(rows))


# %%
# One comparison
# --------------
def compare(X, y, classify, family, seed, budget):
    """Tune each method on a split's training rows, and test it on the rest."""
    if classify:
        y = np.unique(y, return_inverse=True)[1]
    n_rows = min(budget.n_rows, int(0.75 * len(y)))
    X, X_test, y, y_test = train_test_split(
        X,
        y,
        train_size=n_rows,
        stratify=y if classify else None,
        random_state=seed,
    )
    encoder = tables.encoder()
    X, X_test = encoder.fit_transform(X), encoder.transform(X_test)
    splitter = StratifiedKFold if classify else KFold
    cv = splitter(budget.n_folds, shuffle=True, random_state=seed)
    folds = list(cv.split(X, y))
    order = np.argsort(np.concatenate([test for _, test in folds]))

    def out_of_fold(method, setting):
        parts = [method(setting, X[a], y[a])(X[b]) for a, b in folds]
        return np.concatenate(parts)[order]

    def score(outputs):
        return criterion(row_losses(outputs, y))

    methods = Methods(family, classify, budget, seed)
    tried = {v: out_of_fold(methods.ordinary, v) for v in FAMILIES[family]}
    regularization = min(tried, key=lambda value: score(tried[value]))
    ordinary = methods.ordinary(regularization, X, y)
    ordinary_outputs = tried[regularization]
    losses = row_losses(ordinary(X), y)
    threshold = float(np.quantile(losses, 0.95, method="inverted_cdf"))
    methods = replace(
        methods,
        regularization=regularization,
        threshold=threshold,
    )

    def tune(method, settings):
        """Return the best setting and its model. None is the ordinary fit."""
        scores = {None: score(ordinary_outputs)}
        for setting in settings:
            scores[setting] = score(out_of_fold(method, setting))
        best = min(scores, key=scores.get)
        return best, ordinary if best is None else method(best, X, y)

    models = {
        "ordinary": (regularization, ordinary),
        "constrained": tune(methods.constrained, [1.0, 5.0, 25.0]),
        "penalty": tune(methods.penalty, [1.0, 5.0, 25.0]),
        "CVaR": tune(methods.cvar, [0.5, 0.2, 0.05]),
    }
    if classify:
        temperature = minimize_scalar(
            lambda value: score(ordinary_outputs / value),
            bounds=(0.2, 10),
        ).x
        models["temperature"] = (
            temperature,
            lambda rows: ordinary(rows) / temperature,
        )

    results = []
    for name, (setting, model) in models.items():
        losses = row_losses(model(X_test), y_test)
        worst = losses.max()
        results.append(
            {
                "method": name,
                "setting": setting,
                "criterion": criterion(losses),
                "mean loss": losses.mean(),
                "worst-5% loss": worst_mean(losses),
                "worst error": worst if classify else math.sqrt(worst),
                "violated, %": 100 * np.mean(losses > threshold),
            }
        )
    return pd.DataFrame(results)


# %%
# The report
# ----------
def mean_and_error(values, sign=""):
    """Format a mean and its standard error, to about three digits."""
    size = max(abs(values.mean()), 1e-3)
    decimals = 1 if sign else max(0, 2 - math.floor(math.log10(size)))
    return f"{values.mean():{sign}.{decimals}f} ± {values.sem():.{decimals}f}"


def report(results):
    """Print the paired changes in the criterion, then every measure."""
    runs = results.groupby(["table", "model", "split"])
    ratio = results["criterion"] / runs["criterion"].transform("first")
    results = results.assign(change=100 * (ratio - 1))
    keys = ["table", "model", "method"]
    rivals = results[results["method"] != "ordinary"].groupby(keys, sort=False)
    changes = rivals["change"].agg(mean_and_error, sign="+")
    print("Change in the held-out criterion from the ordinary fit, in percent")
    print(changes.unstack(sort=False).to_csv())
    print("Held-out means and standard errors over the splits. The loss is")
    print("the log loss or the squared error. The worst error is a log loss,")
    print("or an absolute error in the target's units.")
    measures = results.groupby(keys, sort=False)[MEASURES]
    print(measures.agg(mean_and_error).to_csv())


def main():
    parser = argparse.ArgumentParser(
        description="Compare an error bound with its cheap rivals.",
    )
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        help="the folder of NAME.csv.gz files",
    )
    parser.add_argument(
        "results",
        type=Path,
        nargs="?",
        help="where to keep finished comparisons",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="a smoke test that needs no data",
    )
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    if args.quick:
        budget = Budget(120, n_folds=2, n_epochs=5, n_trees=5, n_rounds=3)
        n_splits = 2
        data = {
            "wine": load_wine(return_X_y=True, as_frame=True),
            "diabetes": load_diabetes(return_X_y=True, as_frame=True),
        }
        data = {name: (X, y.to_numpy()) for name, (X, y) in data.items()}
    elif args.data:
        budget, n_splits = Budget(), args.splits
        data = {name: tables.load(args.data, name) for name in tables.TARGETS}
    else:
        parser.error("give the data folder, or --quick")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.results or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        results, splits = [], range(1, n_splits + 1)
        for split, name, family in itertools.product(splits, data, FAMILIES):
            path = folder / f"{name}-{family}-{split}.csv"
            if not path.exists():
                start = time.perf_counter()
                classify = name in {*tables.CLASSIFICATION, "wine"}
                found = compare(*data[name], classify, family, split, budget)
                found.to_csv(path, index=False)
                seconds = time.perf_counter() - start
                print(f"{path.stem}: {seconds:.0f} s", flush=True)
            found = pd.read_csv(path)
            results.append(found.assign(table=name, model=family, split=split))
    report(pd.concat(results, ignore_index=True))


if __name__ == "__main__":
    main()
