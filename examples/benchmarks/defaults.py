"""
What the default classifier does to new rows
============================================

Sets the default linear classifier beside the ordinary fit, on five random splits with a quarter
held out. Nothing is tuned. The folder is that of ``tables.py``::

    python examples/benchmarks/defaults.py DATA_FOLDER
"""

import argparse

import numpy as np
import tables
from sklearn.model_selection import train_test_split

from skeverywhere import PointwiseConstrainedClassifier
from skeverywhere.metrics import tail_error

SETTINGS = [{"gamma": 0}, {}, {"tolerance": "quantile"}]


def problems(folder):
    for name in ("adult", "heart", "satimage"):
        yield name, *tables.load(folder, name)
    for name in ("concrete", "power_plant", "bike_sharing"):
        X, y = tables.load(folder, name)
        yield f"{name}, top 5%", X, y > np.quantile(y, 0.95)


def measures(model, X, y):
    """Return the mean log loss, that of the worst 1%, and the rarest class's mean probability."""
    rates = (y[:, None] == model.classes_).mean(axis=0)
    rare = model.predict_proba(X)[:, rates.argmin()].mean() / rates.min()
    return tail_error(model, X, y, fraction=1), tail_error(model, X, y, fraction=0.01), rare


def compare(X, y, seed):
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=seed)
    encoder = tables.encoder()
    X, X_test = encoder.fit_transform(X), encoder.transform(X_test)
    fits = (PointwiseConstrainedClassifier(**each).fit(X, y) for each in SETTINGS)
    return [measures(fit, X_test, y_test) for fit in fits]


def main():
    parser = argparse.ArgumentParser(description="The default classifier on held-out rows.")
    parser.add_argument("folder")
    rows = []
    for name, X, y in problems(parser.parse_args().folder):
        ordinary, default, single = np.mean([compare(X, y, seed) for seed in range(5)], axis=0)
        rows.append(
            {
                "table": name,
                "worst 1%": f"{default[1] / ordinary[1] - 1:+.0%}",
                "mean loss": f"{default[0] / ordinary[0] - 1:+.1%}",
                "rarest class": f"{default[2]:.2f}",
                'the same, ``tolerance="quantile"``': f"{single[2]:.2f}",
            }
        )
    tables.print_table("The default classifier", rows)


if __name__ == "__main__":
    main()
