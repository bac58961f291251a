"""
The benchmark tables
====================

One loader for seven tables from the UCI Machine Learning Repository. It takes a folder of
``NAME.csv.gz`` or ``NAME.csv`` files with a header. Every other column is a feature, except
``split`` and ``dteday``. Only ``monotone.py`` uses the last two, whose ``split`` column is that of
Runje and Shankaranarayana 2023.

============ ====== ============ ==========================================
name         rows   target       credit, and DOI after 10.24432/
============ ====== ============ ==========================================
adult        48,842 ``income``   Becker and Kohavi 1996, C5XW20
satimage     6,435  ``label``    Srinivasan 1993, C55887
concrete     1,030  ``strength`` Yeh 1998, C5PK67
power_plant  9,568  ``PE``       Tüfekci and Kaya 2014, C5002N
bike_sharing 17,379 ``cnt``      Fanaee-T 2013, C5W894
auto_mpg     392    ``MPG``      Quinlan 1993, C5859H
heart        303    ``target``   Janosi and others 1989, C52P4X
============ ====== ============ ==========================================
"""

from pathlib import Path

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

TARGETS = {
    "adult": "income",
    "satimage": "label",
    "concrete": "strength",
    "power_plant": "PE",
    "bike_sharing": "cnt",
}
SMALL_TARGETS = {"auto_mpg": "MPG", "heart": "target"}
CLASSIFICATION = {"adult", "satimage", "heart"}
# UCI's own bike file also has a row number, and two counts that add up to the target.
NOT_FEATURES = ["split", "dteday", "instant", "casual", "registered"]
CODED_CATEGORIES = {"bike_sharing": ["season", "mnth", "hr", "weekday", "weathersit"]}


def load(folder, name):
    """Return a table's raw features as a DataFrame, and its target as an array."""
    path = _find(folder, name)
    table = pd.read_csv(path, dtype=dict.fromkeys(CODED_CATEGORIES.get(name, []), "category"))
    target = (TARGETS | SMALL_TARGETS)[name]
    if target not in table:
        raise ValueError(f"{path} needs a column {target!r}, and has {list(table.columns)}.")
    return table.drop(columns=[target, *NOT_FEATURES], errors="ignore"), table[target].to_numpy()


def published_split(folder, name):
    """Return a mask of the training rows, or None for a table with no ``split`` column."""
    table = pd.read_csv(_find(folder, name))
    return (table["split"] == "train").to_numpy() if "split" in table else None


def _find(folder, name):
    candidates = [Path(folder, name + suffix) for suffix in (".csv.gz", ".csv")]
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{folder} holds neither {name}.csv.gz nor {name}.csv.")
    return path


def encoder():
    """Return a transformer that standardises numbers and one-hot encodes everything else."""
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        (one_hot, make_column_selector(dtype_exclude="number")),
    )


def print_table(title, rows):
    """Print dicts as a reStructuredText table."""
    cells = [list(rows[0]), *(list(map(str, row.values())) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["=" * width for width in widths]
    print(f".. table:: {title}\n")
    for line in rule, cells[0], rule, *cells[1:], rule:
        print("   " + "  ".join(map(str.ljust, line, widths)).rstrip())
    print()
