"""The effect of each raw column on a linear or spline model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from skeverywhere._core.digits import rounded_ends
from skeverywhere._core.extras import require
from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere._forms.additive import SplineExpansion, Tabulated
from skeverywhere._forms.base import unclipped
from skeverywhere._forms.claim import CONSTANT
from skeverywhere._forms.terms import factors_of, terms_of
from skeverywhere._readers.registry import form_of
from skeverywhere._table.domain import Axis, Domain
from skeverywhere._verify.response import Response
from skeverywhere.export.splines import as_curve
from skeverywhere.inspection.attribution import means_of, output_names

if TYPE_CHECKING:
    import pandas

Group = tuple[int, ...]  # The raw columns of an effect.


def effects(estimator: Any) -> "pandas.DataFrame":
    """Return the scorecard of a linear or spline model: each raw column's effect on f.

    f is the prediction before any link, as in :func:`contributions`. It is the baseline plus one
    effect for each column and for each interaction, clipped to the range of any :class:`Bounded`.
    Each effect has a mean of zero over the training rows.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator with a linear or spline model, as in :func:`contributions`.

    Returns
    -------
    DataFrame
        Its columns are `column`, `value` and `effect`, and `output` first if there are several
        targets or more than two classes. A column has a row for each of its levels or knots, and
        one whose `value` is NaN if it may be missing. A straight effect has its two ends, and a
        curve bends between its knots unless the spline has ``degree=1``. In an interaction's rows,
        `column` and `value` are tuples. ``attrs["baseline"]`` has the baseline, or a list of them.

    See Also
    --------
    EffectDisplay : Draws them.

    Notes
    -----
    A linear model without a `domain_` has rounded ends, from a sample of the training rows. Its
    effects go straight on beyond them.

    Examples
    --------
    >>> import pandas as pd
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> from skeverywhere.inspection import effects
    >>> X = pd.DataFrame({"age": [20, 60, 20, 60], "owner": [0, 0, 1, 1]})
    >>> model = PointwiseConstrainedRegressor(None, alpha=0).fit(X, [0, 4, 1, 5])
    >>> effects(model).round(6)
      column value  effect
    0    age  20.0    -2.0
    1    age  60.0     2.0
    2  owner   0.0    -0.5
    3  owner   1.0     0.5
    """
    card = Scorecard(estimator)
    return card.frame(lambda j, _: card.knots(j), range(len(card.domain.axes)))


class Scorecard:
    """A model's effects, at any values of the raw columns."""

    def __init__(self, estimator: Any) -> None:
        self.result = result = unwrap(estimator).result
        if not isinstance(form := unclipped(form_of(result.function)), Tabulated):
            raise ValueError(
                "Effects are for model='linear' and Spline; this model is "
                f"{type(result.encoder.model).__name__}. For Polynomial and Boosting, "
                "contributions gives each column's share of each prediction."
            )
        self.form, self.columns = form, RawColumns.of(estimator)
        self.domain = self.columns.domain(estimator) or self._spanned()
        self._terms: dict[Group, list[int]] = defaultdict(list)
        for k, inputs in enumerate(factors_of(form)):
            group = {*self.columns.sources[list(inputs)].tolist()} - {CONSTANT}
            self._terms[tuple(sorted(group))].append(k)

    def _spanned(self) -> Domain:
        """Return the box of the inputs' ends. A model that lacks them shows a step of 1."""
        steps = np.arange(2.0)[:, None] * np.ones(len(self.columns.sources))
        ends = (self.result.summary or {}).get("ends", steps)
        raw = self.columns.spanning(Domain(tuple(map(Axis, steps[0], *ends))))
        pairs = zip(
            raw.axes, rounded_ends(np.array([raw.low, raw.high]), 2).T.tolist(), strict=True
        )
        axes = (a if a.levels else a._replace(low=low, high=high) for a, (low, high) in pairs)
        return replace(raw, axes=tuple(axes))

    def knots(self, j: int) -> np.ndarray:
        """Return a column's levels, or else its ends and the knots between them."""
        axis, inputs, found = self.domain.axes[j], self.columns.inputs, []
        if axis.levels is not None:
            return np.array(axis.levels)
        if isinstance(self.form, SplineExpansion):
            for i in np.flatnonzero((self.columns.sources == j) & (inputs.slope != 0)).tolist():
                found += (
                    inputs.only(i).preimage(as_curve(self.form.features.bases[i]).knots).tolist()
                )
        values = np.clip([axis.low, *found, axis.high], axis.low, axis.high)
        if inputs.offset.any() or inputs.origin.any() or not np.isin(inputs.slope, [0, 1]).all():
            # Undoing a scaler leaves noise in the last digits.
            values = values.round(13 - int(np.log10(abs(values).max() or 1.0)))
        return np.unique(values) + 0.0

    def values(self, j: int, coordinates: np.ndarray) -> list[Any]:
        axis = self.domain.axes[j]
        names = dict(zip(axis.levels or (), axis.allowed, strict=True))
        return [names.get(x, x) for x in coordinates.tolist()]

    def binding(self) -> dict[int, np.ndarray]:
        """Return by column the coordinates at which a requirement along it has a multiplier."""
        own, columns = self.result.encoder.domain, self.columns
        found: dict[int, np.ndarray] = defaultdict(lambda: np.empty(0))
        for name, requirement in (self.result.requirements or {}).items():
            assert own is not None
            fitted = self.result.by_constraint[name]
            if requirement._is_record or not (binds := np.asarray(fitted.dual_coef_) > 0).any():
                continue
            points = own.points(fitted.points_)[binds]
            probes = requirement._probes(own, Response.of(self.result.task))
            for j in probes[0].varied:
                values = own.axes[j].column(own.axes[j].values(points[:, j]))
                if not columns.encoding.before:
                    found[j] = np.append(found[j], self.domain.axes[j].coordinates(values))
                    continue
                for i in np.flatnonzero((columns.own.column == j) & (columns.inputs.slope != 0)):
                    raw = int(columns.sources[i])
                    found[raw] = np.append(found[raw], columns.raw(int(i), points[:, j]))
        return {j: np.unique(x[~np.isnan(x)]) for j, x in found.items()}

    def frame(
        self, grid: Callable[[int, Group], np.ndarray], chosen: Sequence[int]
    ) -> "pandas.DataFrame":
        """Tabulate each effect on the product of its columns' grids, and their missing values."""
        pd, form = require("pandas", "effects"), self.form
        means, records = means_of(self.result, form), []
        baseline = form.intercept + form.coef @ means
        rank = {j: k for k, j in enumerate(chosen)}
        groups = (group for group in self._terms if all(j in rank for j in group))
        for group in sorted(groups, key=lambda group: (len(group), [rank[j] for j in group])):
            axes, own = [self.domain.axes[j] for j in group], self._terms[group]
            grids = (np.r_[grid(j, group), [np.nan] * self.domain.axes[j].missing] for j in group)
            points = np.tile(self.columns.encoding.base, (len(cells := list(product(*grids))), 1))
            points[:, group] = cells
            terms = terms_of(form, self.columns.encoding(points))[:, own]
            heights = (terms - means[own]) @ form.coef[:, own].T
            if not group:
                baseline += heights[0]
                continue
            key = tuple(axis.key for axis in axes)
            values = zip(*map(self.values, group, points[:, group].T), strict=True)
            for value, row in zip(values, heights.tolist(), strict=True):
                records.append((key, value, row) if group[1:] else (key[0], value[0], row))
        names = output_names(self.result)[-len(baseline) :]
        rows = [(name, *each[:2], each[2][k]) for k, name in enumerate(names) for each in records]
        frame = pd.DataFrame(rows, columns=["output", "column", "value", "effect"], dtype=object)
        frame = frame.astype({"effect": float}).iloc[:, int(len(names) == 1) :]
        frame.attrs["baseline"] = baseline.squeeze().tolist()
        return frame
