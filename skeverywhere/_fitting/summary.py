"""The little that a result keeps of its training rows, to explain and to export its model."""

from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._core.digits import rounded_ends
from skeverywhere._core.problem import Function
from skeverywhere._core.products import column_sums
from skeverywhere._core.rows import blocks
from skeverywhere._fitting.training_set import TrainingSet
from skeverywhere._forms.base import unclipped
from skeverywhere._forms.terms import Sum, terms_of
from skeverywhere._models.linear import LinearFunction
from skeverywhere._readers.registry import form_of
from skeverywhere._table.columns import text_columns

FEWEST_ROWS, MOST_ENTRIES = 1000, 100_000  # From which the ends of a straight effect are taken.


def summary_of(function: Function, data: TrainingSet) -> dict[str, Any]:
    """Return the "texts" among the columns, the terms' "means", and the inputs' "ends".

    Each is left out where nothing needs it.
    """
    summary: dict[str, Any] = {}
    if data.encoder.preprocessor is not None:  # It may drop a column, whose type is then unknown.
        summary["texts"] = text_columns(data.train.X)
    form = unclipped(form_of(function)) if isinstance(function, LinearFunction) else None
    if not isinstance(form, Sum):
        return summary
    if form.is_additive and not (form.is_straight or data.is_cross_fitted):
        return summary  # A spline's curves are centred on these very rows.
    rows, weight = data.train.rows.data, data.train.weight.numpy()
    is_sparse = sparse.issparse(rows)
    with np.errstate(all="ignore"):
        if form.is_straight:  # The mean of its terms is its terms at the mean.
            mean = column_sums(data.train.rows, data.train.weight)
            means = np.ones(1) @ terms_of(form, mean[None])
        else:
            spans = [slice(None)] if is_sparse else blocks(len(weight), form.coef.shape[1])
            means = sum(weight[span] @ terms_of(form, rows[span]) for span in spans)
    summary["means"] = np.sum(data.group.gather(means), axis=0)
    if data.encoder.domain is None and form.is_straight:
        some = rows[:: 1 + (len(weight) - 1) // max(FEWEST_ROWS, MOST_ENTRIES // rows.shape[1])]
        some = some if is_sparse else np.asfortranarray(some)  # Columns are read faster so.
        ends = [e.toarray().ravel() if is_sparse else e for e in (some.min(0), some.max(0))]
        low, high = np.array(data.group.gather(ends), dtype=float).transpose(1, 0, 2)
        # Rounded, so that they are no training row's values.
        summary["ends"] = rounded_ends(np.array([low.min(axis=0), high.max(axis=0)]), 4)
    return summary
