"""
Does an error bound help on held-out rows?
==========================================

Produces the tables of :ref:`evidence`, which also describes the methods::

    python examples/benchmarks/evidence.py DATA_FOLDER RESULTS_FOLDER

``DATA_FOLDER`` holds the files that ``tables.py`` lists. Each finished comparison is saved in
``RESULTS_FOLDER``, and a second run resumes from there. ``--quick`` is a smoke test on two small
tables that come with scikit-learn, and needs neither folder. It needs the ``benchmark`` extra.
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
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from skeverywhere import Adam, PointwiseConstrainedClassifier, PointwiseConstrainedRegressor

# Each kind of model has one setting against overfitting: alpha, or the trees' learning rate.
FAMILIES = {"linear": [1e-4, 1e-3, 1e-2], "mlp": [1e-4, 1e-3, 1e-2], "boosted": [0.07, 0.15, 0.3]}
MEASURES = ["mean loss", "worst-5% loss", "worst error", "violated, %"]
TREES = {"num_leaves": 15, "max_bin": 63, "n_jobs": 1, "verbose": -1}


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
# A model is a function from rows to outputs: predictions, or a column of logits per class.
def row_losses(outputs, y):
    if outputs.ndim == 1:
        return (outputs - y) ** 2
    return -log_softmax(outputs, axis=1)[np.arange(len(y)), y]


def worst_mean(losses):
    return np.sort(losses)[-math.ceil(0.05 * len(losses)) :].mean()


def criterion(losses):
    """What every method is tuned for. The tail alone would reward a constant classifier."""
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
        return replace(self, regularization=regularization)._fit(X, y, tolerance=None, gamma=0)

    def constrained(self, gamma, X, y):
        tolerance = self.threshold if self.classify else math.sqrt(self.threshold)
        return self._fit(X, y, tolerance=tolerance, gamma=gamma)

    def penalty(self, weight, X, y):
        """Descend on the mean loss plus `weight` times the mean excess, with no multipliers."""
        return self._descend(X, y, lambda losses: 1 + weight * (losses > self.threshold))

    def cvar(self, fraction, X, y):
        """Descend on the mean loss of the worst `fraction` of each batch."""

        def weigh(losses):
            return (losses >= np.quantile(losses, 1 - fraction, method="lower")) / fraction

        return self._descend(X, y, weigh)

    def _fit(self, X, y, **parameters):
        kind = PointwiseConstrainedClassifier if self.classify else PointwiseConstrainedRegressor
        if self.family == "boosted":
            booster = lightgbm.LGBMClassifier if self.classify else lightgbm.LGBMRegressor
            trees = booster(
                n_estimators=self.budget.n_trees, learning_rate=self.regularization, **TREES
            )
            parameters.update(model=trees, max_iter=self.budget.n_rounds)
        elif self.family == "mlp":
            parameters.update(model="mlp", alpha=self.regularization, max_iter=self.budget.n_epochs)
        else:
            parameters.update(alpha=self.regularization)
        fitted = kind(random_state=self.seed, **parameters).fit(X, y)
        return fitted.predict_log_proba if self.classify else fitted.predict

    def _descend(self, X, y, weigh):
        """Train with each row's gradient multiplied by `weigh(the batch's current losses)`."""
        if self.family == "boosted":
            return self._boost(X, y, weigh)

        def objective(output, target):
            if not self.classify:
                losses = (output - target) ** 2
            elif output.ndim == 1:
                losses = torch.nn.functional.softplus((1 - 2 * target) * output)
            else:
                losses = torch.nn.functional.cross_entropy(output, target, reduction="none")
            return losses * torch.as_tensor(weigh(losses.detach().cpu().numpy())).to(losses)

        # At the default rate, so few steps leave a linear model short of its optimum.
        solver = Adam(0.1 if self.family == "linear" else "auto")
        return self._fit(
            X, y, tolerance=None, objective=objective, solver=solver, max_iter=self.budget.n_epochs
        )

    def _boost(self, X, y, weigh):
        """The same for trees, where every batch is the whole table."""
        n_classes = y.max() + 1 if self.classify else 0
        start = np.log(np.bincount(y) / len(y)) if self.classify else y.mean()

        def outputs(raw):
            return start + (np.column_stack([0 * raw, raw]) if n_classes == 2 else raw)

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
            return slope, curvature * n_classes / (n_classes - 1)  # as in LightGBM's own softmax

        settings = {
            **TREES,
            "objective": objective,
            "learning_rate": self.regularization,
            "num_class": n_classes if n_classes > 2 else 1,
        }
        trees = lightgbm.train(settings, lightgbm.Dataset(X, y), self.budget.n_trees)
        return lambda rows: outputs(trees.predict(rows))


# %%
# One comparison
# --------------
def compare(X, y, classify, family, seed, budget):
    """Tune each method on the training rows of one split, and measure it on the others."""
    if classify:
        y = np.unique(y, return_inverse=True)[1]
    n_rows = min(budget.n_rows, int(0.75 * len(y)))
    X, X_test, y, y_test = train_test_split(
        X, y, train_size=n_rows, stratify=y if classify else None, random_state=seed
    )
    encoder = tables.encoder()
    X, X_test = encoder.fit_transform(X), encoder.transform(X_test)
    splitter = StratifiedKFold if classify else KFold
    folds = list(splitter(budget.n_folds, shuffle=True, random_state=seed).split(X, y))

    def out_of_fold(method, setting):
        parts = [method(setting, X[train], y[train])(X[test]) for train, test in folds]
        return np.concatenate(parts)[np.argsort(np.concatenate([test for _, test in folds]))]

    methods = Methods(family, classify, budget, seed)
    tried = {value: out_of_fold(methods.ordinary, value) for value in FAMILIES[family]}
    regularization = min(tried, key=lambda value: criterion(row_losses(tried[value], y)))
    ordinary, ordinary_outputs = methods.ordinary(regularization, X, y), tried[regularization]
    threshold = np.quantile(row_losses(ordinary(X), y), 0.95, method="inverted_cdf")
    methods = replace(methods, regularization=regularization, threshold=float(threshold))

    def tune(method, settings):
        """Return the best setting and its model. None stands for the ordinary fit."""
        scores = {None: criterion(row_losses(ordinary_outputs, y))}
        for setting in settings:
            scores[setting] = criterion(row_losses(out_of_fold(method, setting), y))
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
            lambda value: criterion(row_losses(ordinary_outputs / value, y)), bounds=(0.2, 10)
        ).x
        models["temperature"] = temperature, lambda rows: ordinary(rows) / temperature

    results = []
    for name, (setting, model) in models.items():
        losses = row_losses(model(X_test), y_test)
        results.append(
            {
                "method": name,
                "setting": setting,
                "criterion": criterion(losses),
                "mean loss": losses.mean(),
                "worst-5% loss": worst_mean(losses),
                "worst error": losses.max() if classify else math.sqrt(losses.max()),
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
    """Print the paired changes in the criterion, then every measure, as CSV."""
    ordinary = results.groupby(["table", "model", "split"])["criterion"].transform("first")
    results = results.assign(change=100 * (results["criterion"] / ordinary - 1))
    keys = ["table", "model", "method"]
    rivals = results[results["method"] != "ordinary"].groupby(keys, sort=False)
    changes = rivals["change"].agg(mean_and_error, sign="+").unstack(sort=False)
    print(
        "Change in the held-out criterion from the ordinary fit, in percent",
        changes.to_csv(),
        sep="\n",
    )
    print(results.groupby(keys, sort=False)[MEASURES].agg(mean_and_error).to_csv())


def main():
    parser = argparse.ArgumentParser(description="Compare an error bound with its cheap rivals.")
    parser.add_argument("data", type=Path, nargs="?", help="the folder of NAME.csv.gz files")
    parser.add_argument("results", type=Path, nargs="?", help="where to keep finished comparisons")
    parser.add_argument("--quick", action="store_true", help="a smoke test that needs no data")
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    if args.quick:
        budget, n_splits = Budget(120, n_folds=2, n_epochs=5, n_trees=5, n_rounds=3), 2
        loaders = {"wine": load_wine, "diabetes": load_diabetes}
        data = {name: load(return_X_y=True, as_frame=True) for name, load in loaders.items()}
        data = {name: (X, y.to_numpy()) for name, (X, y) in data.items()}
    elif args.data:
        budget, n_splits = Budget(), args.splits
        data = {name: tables.load(args.data, name) for name in tables.TARGETS}
    else:
        parser.error("give the data folder, or --quick")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.results or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        results = []
        for split, name, family in itertools.product(range(1, n_splits + 1), data, FAMILIES):
            path = folder / f"{name}-{family}-{split}.csv"
            if not path.exists():
                start = time.process_time()
                classify = name in {*tables.CLASSIFICATION, "wine"}
                compare(*data[name], classify, family, split, budget).to_csv(path, index=False)
                print(f"{path.stem}: {time.process_time() - start:.0f} s", flush=True)
            results.append(pd.read_csv(path).assign(table=name, model=family, split=split))
    report(pd.concat(results, ignore_index=True))


if __name__ == "__main__":
    main()
