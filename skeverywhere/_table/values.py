"""Single entries of a table."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np


def is_missing(value: Any) -> bool:
    """Recognise None, and NaN, NaT and pandas' NA, which do not equal themselves."""
    equal = value == value
    return value is None or not (isinstance(equal, bool | np.bool_) and equal)


def spellings_of_missing() -> list[Any]:
    """Return the missing values that scikit-learn's encoders and imputers tell apart."""
    pandas = nw.dependencies.get_pandas()
    return [None, np.nan, *([pandas.NA, pandas.NaT] if pandas else [])]


def plain(value: Any) -> Any:
    """Return a NumPy scalar as Python's own."""
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def listed(values: Sequence[Any], most: int = 10) -> str:
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(repr, values[:most])) + rest


def column_words(key: Any) -> str:
    """Name a column in a sentence."""
    return key if isinstance(key, str) else f"column {key}"
