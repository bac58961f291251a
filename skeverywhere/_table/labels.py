"""Refuses text that would be misread as labels. It never guesses what the text means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from skeverywhere._table.columns import distinct_values
from skeverywhere._table.domain import DATES, Axis, Domain
from skeverywhere._table.values import is_missing, listed, plain

MOST_CODES_AS_TEXT = 20  # More than a scale or a list of zones has.

_NUMBER = r"(?:\d+(?:[.,'’ ]\d+)*\.?|[.,]\d+)(?:e[-+]?\d+)?"
_CURRENCY = r"(?:[a-z]{0,2}\$|[¢-¥₠-₿]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud)"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|\d\d?/\d{4}"
    rf"|(?:\d\d?[-/ ])?{_MONTH}[-/ ](?:\d\d?,? )?\d\d(?:\d\d)?"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|[-+]\d\d:?\d\d))?"
# These match folded text.
AMOUNT = re.compile(rf"[-+−(]?(?:{_CURRENCY} ?)?[-+−]?{_NUMBER}(?: ?(?:{_CURRENCY}|[%‰]))?[-)]?")
DATE = re.compile(rf"(?:{_DAY})(?:[t ]{_TIME})?|{_TIME}")
MEASURE = re.compile(rf"[-+−]?{_NUMBER} ?([^\d\s]+\d?)")  # Its group is the unit.


def check_labels(axis: Axis, *, is_named: bool = False) -> None:
    """Refuse a training column of dates, of numbers as text, or with two spellings of a label.

    A categorical dtype says that its values are labels. So does an encoder that `is_named` for it.
    """
    labels = axis.labels or ()
    is_declared = axis.dtype == "category"
    if not (is_declared or is_named):
        _refuse_quantities(axis.key, labels)
    spellings = defaultdict(list)
    for label in labels:
        # Categories may differ in case alone, as genotypes do.
        spellings[_spaced(label) if is_declared else _folded(label)].append(label)
    if alike := next((group for group in spellings.values() if len(group) > 1), None):
        raise ValueError(
            f"Column {axis.key!r} has the labels {listed(alike)}, which differ only in spaces, "
            "letter case, a full stop or type. Give each label one spelling. If the case "
            "matters, make the column categorical."
        )


def new_labels(domain: Domain, X: Any, positions: Iterable[int]) -> str:
    """List the labels in these columns that a domain lacks. Refuse other spellings of its own."""
    found = []
    for j in positions:
        axis = domain.axes[j]
        column = distinct_values(X, j)
        if axis.labels is None:
            axis.coordinates(column)  # It refuses text.
            continue
        known = dict.fromkeys(axis.categories or axis.labels)
        new = [plain(v) for v in column.distinct(axis.key) if not (is_missing(v) or v in known)]
        if new := sorted(new, key=str):
            refuse_misspellings(axis.key, known, new)
            found.append(f"{listed(new, 5)} in column {axis.key!r}")
    return "; ".join(found)


def refuse_misspellings(key: Any, known: Collection[Any], labels: Iterable[Any]) -> None:
    spellings = {_folded(label): label for label in known}
    kinds = {isinstance(label, str) for label in known}
    for label in sorted({*labels} - {*known}, key=str):
        if isinstance(label, str) not in kinds:
            raise ValueError(
                f"Column {key!r} has {label!r}, of type {type(label).__name__}, but in training it "
                f"held {listed(list(known), 5)}. Give the column the type that it had then."
            )
        if (folded := _folded(label)) in spellings:
            raise ValueError(
                f"Column {key!r} has {label!r}, which the training rows spell "
                f"{spellings[folded]!r}. Mind the spaces and the letter case: spell it as they do."
            )


def _refuse_quantities(key: Any, labels: Collection[Any]) -> None:
    if any(isinstance(label, DATES) for label in labels):
        raise ValueError(
            f"Column {key!r} holds dates or times, and each would become a label of its own. "
            "Convert them to numbers, such as days since a start, or drop the column."
        )
    texts = {label: _folded(label) for label in labels}
    is_short = len(texts) <= MOST_CODES_AS_TEXT
    if is_short and all(isinstance(label, str) and label.strip().isdigit() for label in labels):
        return
    dates = {label for label, text in texts.items() if DATE.fullmatch(text)}
    amounts = {label for label, text in texts.items() if AMOUNT.fullmatch(text)}
    units = defaultdict(set)
    for label, text in {} if is_short else texts.items():
        if measure := MEASURE.fullmatch(text):
            units[measure[1]].add(label)
    amounts |= max(units.values(), key=len, default=set())
    # The text of numbers with thousands separators may look like a date here and there.
    is_dated = 2 * len(dates) > len(texts)
    if not is_dated and 2 * len(amounts) <= len(texts):
        return
    found = dates if is_dated else amounts
    examples = [label for label in labels if label in found]
    others = [label for label in labels if label not in found]
    remedy = (
        "Parse them, and convert them to numbers, such as days since a start."
        if is_dated
        else "Convert them to numbers, with NaN for a missing one: read_csv takes na_values, "
        "decimal and thousands, and signs or units must be removed."
    )
    raise ValueError(
        f"Column {key!r} holds {'dates' if is_dated else 'numbers'} as text, such as "
        f"{listed(examples[:3])}{f', beside {listed(others, 3)}' * bool(others)}, and each would "
        f"become a label of its own. {remedy} If they are labels, make the column categorical."
    )


def _spaced(label: Any) -> str:
    """Return a label without what cannot be seen: stray spaces, or how an accent is encoded."""
    text = unicodedata.normalize("NFC", str(label))
    return " ".join(re.sub("[\0\u200b\ufeff]", "", text).split())


def _folded(label: Any) -> str:
    """Return what the spellings of a label share. Codes gain ".0" on their way through floats."""
    text = unicodedata.normalize("NFKC", _spaced(label)).casefold().removesuffix(".")
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text
