"""
Constraints on unlabelled rows
==============================

A network learns Adult's income from 1,024 labelled rows. Its logit must move by at most 0.1 when
sex is swapped, and must not fall with five more hours of work. The two constraints are imposed on
the labelled rows, or on all training rows without their labels. The rival trains on the swapped
rows too. Every fit takes about the same number of steps, and is measured on the official test
rows::

    python examples/benchmarks/unlabelled.py DATA_FOLDER

``tables.py`` describes the folder and credits the data, and :ref:`unlabelled_rows` has the results.
"""

import argparse

import numpy as np
import pandas as pd
import tables

from skeverywhere import Invariance, Monotonic, PointwiseConstrainedClassifier, Shift, Swap

N_LABELLED, N_SEEDS, TOLERANCE = 1024, 3, 0.1
ROWS_SEEN = 2560 * 128  # Steps times the batch size.
SWAP = Swap(
    {
        "sex": {"Male": "Female", "Female": "Male"},
        "relationship": {"Husband": "Wife", "Wife": "Husband"},
    }
)
LONGER = Shift("hours_per_week", 5)


def fit(X, y, constrained_rows, alpha, seed):
    constraints, longest = None, len(X)
    if constrained_rows is not None:
        longest = len(constrained_rows)  # An epoch is one pass over the longest set of rows.
        constraints = {
            "sex": Invariance(SWAP, TOLERANCE, gamma=100, X=constrained_rows),
            "hours": Monotonic(LONGER, gamma=100, X=constrained_rows),
        }
    model = PointwiseConstrainedClassifier(
        None,
        model="mlp",
        alpha=alpha,
        preprocessor=tables.encoder(),
        constraints=constraints,
        max_iter=ROWS_SEEN // longest,
        random_state=seed,
    )
    return model.fit(X, y)


def measure(model, X, y):
    logit, swapped, longer = (model.decision_function(rows) for rows in (X, SWAP(X), LONGER(X)))
    return {
        "accuracy": model.score(X, y),
        "sex violated": np.mean(np.abs(swapped - logit) > TOLERANCE),
        "hours violated": np.mean(longer < logit),
    }


def main():
    parser = argparse.ArgumentParser(description="Constraints on Adult's unlabelled rows.")
    parser.add_argument("folder", help="holds adult.csv.gz, with its column 'split'")
    folder = parser.parse_args().folder
    (X, y), train = tables.load(folder, "adult"), tables.published_split(folder, "adult")
    records = []
    for seed in range(N_SEEDS):
        chosen = np.random.default_rng(seed).permutation(np.flatnonzero(train))[:N_LABELLED]
        rows, labels = X.iloc[chosen], y[chosen]
        methods = {
            "ordinary": (rows, labels, None),
            "trained on swapped rows": (pd.concat([rows, SWAP(rows)]), np.tile(labels, 2), None),
            "on the labelled rows": (rows, labels, rows),
            "on all rows": (rows, labels, X[train]),
        }
        for alpha in (1e-4, 1e-2):
            for method, data in methods.items():
                measures = measure(fit(*data, alpha, seed), X[~train], y[~train])
                records.append({"alpha": alpha, "method": method, **measures})
    ranges = pd.DataFrame(records).groupby(["alpha", "method"], sort=False).agg(["min", "max"])
    print((100 * ranges).round(2).to_string())


if __name__ == "__main__":
    main()
