"""
Adult: invariant to sex, monotonic in capital gain
==================================================

A network predicts income from the raw census table, strings and empty cells included. Its logit
must barely move when a person's sex is swapped, and must not fall when their capital gain rises::

    python examples/applications/adult_invariance.py adult.csv.gz

The table is Adult, from the UCI Machine Learning Repository (Becker and Kohavi 1996, DOI
10.24432/C5XW20), as a CSV file with the columns ``sex``, ``relationship``, ``capital_gain`` and
``income``. A column ``split`` may mark the ``train`` rows. ``--quick`` is a smoke test on made-up
rows, and needs no file. :ref:`evidence` has the results.
"""

# %%
import argparse

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skeverywhere import Invariance, Monotonic, PointwiseConstrainedClassifier, Shift, Swap

parser = argparse.ArgumentParser(description="Invariance and monotonicity on the Adult table.")
source = parser.add_mutually_exclusive_group(required=True)
source.add_argument("path", nargs="?", help="the table, as a CSV file")
source.add_argument("--quick", action="store_true", help="a smoke test on made-up rows")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
rng = np.random.default_rng(args.seed)


def made_up_table(n):
    male, married, gain = rng.random(n) < 0.6, rng.random(n) < 0.5, rng.exponential(3000, n)
    columns = {
        "sex": np.where(male, "Male", "Female"),
        "relationship": np.where(married, np.where(male, "Husband", "Wife"), "Unmarried"),
        "capital_gain": gain,
        "income": male + married + gain / 3000 + rng.logistic(size=n) / 2 > 2.5,
    }
    return pd.DataFrame(columns)


table = made_up_table(2000) if args.quick else pd.read_csv(args.path, skipinitialspace=True)
if missing := {"sex", "relationship", "capital_gain", "income"} - set(table):
    parser.error(f"the table lacks the columns {sorted(missing)}")
if set(table["sex"].dropna()) != {"Male", "Female"}:
    parser.error("the column 'sex' must hold 'Male' and 'Female'")
train = table.pop("split") == "train" if "split" in table else rng.random(len(table)) < 2 / 3
target = table.pop("income")
X, y, X_test, y_test = table[train], target[train], table[~train], target[~train]

# %%
# The requirements
# ----------------
# They are written in the table's own columns, and ``preprocessor=`` encodes the rows afterwards.
# ``relationship`` also tells the sex, so it is swapped too.
swap = Swap(
    {
        "sex": {"Male": "Female", "Female": "Male"},
        "relationship": {"Husband": "Wife", "Wife": "Husband"},
    }
)
richer = Shift("capital_gain", by=1000)
constraints = {
    "sex": Invariance(swap, tolerance=0.01, gamma=100),
    "gain": Monotonic(richer, gamma=100),
}


def network(**parameters):
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        (one_hot, make_column_selector(dtype_exclude="number")),
    )
    return PointwiseConstrainedClassifier(
        tolerance=None,
        model="mlp",
        preprocessor=encoder,
        max_iter=10,
        random_state=args.seed,
        **parameters,
    )


def report(name, model, prepare=lambda rows: rows):
    """Print the accuracy, and how often each requirement fails, on the held-out rows."""
    logit, swapped, shifted = (
        model.decision_function(prepare(rows)) for rows in (X_test, swap(X_test), richer(X_test))
    )
    print(
        f"{name:14} accuracy {model.score(prepare(X_test), y_test):.2%}   "
        f"flipped by the swap {np.mean((logit > 0) != (swapped > 0)):.2%}   "
        f"lowered by a gain {np.mean(shifted < logit):.2%}",
        flush=True,
    )


ordinary, constrained = network().fit(X, y), network(constraints=constraints).fit(X, y)
report("ordinary", ordinary)
report("constrained", constrained)

# %%
# The rivals
# ----------
# One trains on the swapped rows as well. The other hides the sex from the model, which makes it
# exactly invariant. Neither does anything about capital gain.
report("augmented", network().fit(pd.concat([X, swap(X)]), pd.concat([y, y])))


def hide_sex(rows):
    return rows.drop(columns="sex").replace({"relationship": {"Wife": "Husband"}})


report("sex hidden", network().fit(hide_sex(X), y), prepare=hide_sex)
