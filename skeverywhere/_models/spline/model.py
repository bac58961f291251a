"""The public spline model."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np

from skeverywhere._core.checks import check_count, check_number
from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import Rows
from skeverywhere._forms.spline_basis import Basis, CurveBasis, LevelBasis
from skeverywhere._forms.spline_features import Effect, SplineFeatures
from skeverywhere._models.linear import Linear
from skeverywhere._models.spline.pairs import best_pairs
from skeverywhere._models.spline.smoothing import choose_smoothing
from skeverywhere._table.domain import Domain

LARGEST_DEGREE = 5
LARGEST_N_FEATURES = 5000
MOST_LABELS = 1000  # Each is a dense feature, so the time grows with the square of their number.
LARGEST_FEATURE_MATRIX = 2**29  # Entries: 4 GiB.
PAIR_RANK = 5  # The smoothest features of a number that enter a pair which the user did not list.


class Spline(Linear):
    """An additive model of B-splines with a roughness penalty, and optional interactions.

    It reads raw columns. A number gets a curve, which is constant beyond the domain, and a label
    gets an effect that is shrunk towards the average. A missing value has an effect of its own if
    the training rows have one. Otherwise it counts as average, as does a label that is new. The
    columns may have 1,000 labels in all.

    Parameters
    ----------
    n_knots : int, default=10
        The number of knots of each curve, the domain's ends included. They lie at quantiles of the
        column's distinct values, and so are fewer if those are. An end that is far from the
        training rows adds two more.
    degree : int, default=2
        The degree of the pieces, from 1 to 5. Up to 2, a requirement on the slope costs an additive
        model no more freedom than it must.
    interactions : int, "all" or list of tuples, default=0
        The number of pairs of columns to pick on the training rows, or "all" for every pair. These
        use the five smoothest shapes of each curve. A list gives tuples of columns, by name or
        position, and each is a full tensor product.
    smoothing : float or "auto", default="auto"
        The positive weight of the roughness against the mean loss. Roughness is the sum of the
        squared second differences of a curve's coefficients, with a little of the first, and of
        the squared effects of labels. "auto" gives each effect the weight that maximises the
        marginal likelihood of the unconstrained fit. Neither depends on the unit of the target or
        of `sample_weight`.
    knots : dict of {column: list of float}, default=None
        The places of the knots in some columns, by name or position, instead of `n_knots`. The
        domain's ends are added, and any knots beyond them are left out.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, Spline
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> model = PointwiseConstrainedRegressor(0.02, np.inf, model=Spline())
    >>> model.fit(X, np.sin(X[:, 0])).certificate_.feasible
    True
    """

    _accepts_nan = True
    _reads_domain = True
    _alpha = 1.0
    _ignores = ("alpha",)
    _when_infeasible = " This holds for these splines: more n_knots or interactions give more."

    def __init__(
        self,
        n_knots: int = 10,
        degree: int = 2,
        interactions: int | str | Sequence[Sequence[Any]] = 0,
        smoothing: float | str = "auto",
        *,
        knots: Mapping[Any, Sequence[float]] | None = None,
    ) -> None:
        self.n_knots = n_knots
        self.degree = degree
        self.interactions = interactions
        self.smoothing = smoothing
        self.knots = knots

    def _keeps_directions(self, *, is_encoded: bool, has_swaps: bool) -> bool:
        return not self.interactions

    @property
    def _most_knots(self) -> int:
        return max([self.n_knots, *map(len, (self.knots or {}).values())])

    def _given_knots(self, domain: Domain) -> dict[int, np.ndarray]:
        knots = {domain.axis(key): np.array(x, float) for key, x in (self.knots or {}).items()}
        if keys := [domain.keys[j] for j in knots if domain.axes[j].labels is not None]:
            raise ValueError(f"Column {keys[0]!r} holds labels, and so takes no knots.")
        return knots

    def _n_weights(self, rows: Rows) -> float:
        return (self._most_knots + self.degree) * super()._n_weights(rows)

    def _validate(self) -> None:
        if check_count("n_knots", self.n_knots, minimum=2) > LARGEST_N_FEATURES:
            raise ValueError(f"n_knots must be at most {LARGEST_N_FEATURES}; got {self.n_knots}.")
        if check_count("degree", self.degree) > LARGEST_DEGREE:
            raise ValueError(f"degree must be at most {LARGEST_DEGREE}; got {self.degree}.")
        if not (isinstance(self.smoothing, str) and self.smoothing == "auto"):
            check_number("smoothing, unless 'auto',", self.smoothing, positive=True)
        if not isinstance(self.knots, Mapping | None) or not all(
            map(_are_knots, (self.knots or {}).values())
        ):
            raise ValueError(
                f"knots must be a dict from columns to lists of up to {LARGEST_N_FEATURES:,} "
                f"finite numbers, such as {{'age': [18, 65]}}; got {self.knots!r:.60}."
            )
        match self.interactions:
            case Integral():
                check_count("interactions", self.interactions, minimum=0)
            case str("all"):
                pass
            case [*groups] if all(isinstance(g, tuple | list) and len(g) > 1 for g in groups):
                pass
            case _:
                raise ValueError(
                    "interactions must be a number of pairs, 'all', or a list of tuples of two or "
                    f"more columns, such as [('age', 'hours')]; got {self.interactions!r}."
                )

    def _n_cells(self, domain: Domain) -> int:
        """Return about how many coefficients the largest effect has."""
        groups = self.interactions if isinstance(self.interactions, list | tuple) else ()
        knots = self._given_knots(domain)
        sizes = [
            int(self.degree + (len(knots[j]) if j in knots else self.n_knots))
            for j in range(len(domain.axes))
        ]
        cells = (math.prod(sizes[j] for j in _positions(group, domain)) for group in groups)
        return max([max(sizes) ** (2 if self.interactions and not groups else 1), *cells])

    def _fit_features(self, problem: Problem, seed: int) -> SplineFeatures:
        if problem.group.size > 1:
            raise ValueError("Spline does not support distributed=True. Fit it in one process.")
        if not problem.intercept:
            raise ValueError("Spline centres its effects, and so needs fit_intercept=True.")
        assert problem.domain is not None
        _check_labels(problem.domain)
        _check_size(len(problem.domain.axes), problem)
        weight, knots = problem.weight.numpy(), self._given_knots(problem.domain)
        bases = tuple(
            CurveBasis.fit(axis, x, weight, knots.get(j, self.n_knots), self.degree)
            if axis.labels is None
            else LevelBasis.fit(len(axis.labels), x, weight)
            for j, (axis, x) in enumerate(
                zip(problem.domain.axes, problem.train.data.T, strict=True)
            )
        )
        main = tuple(Effect((i,), (basis.size,)) for i, basis in enumerate(bases))
        additive = _affordable(SplineFeatures(bases, main), problem)
        effects = main + self._interactions(additive, problem)
        features = _affordable(SplineFeatures(bases, effects), problem)
        if self.smoothing == "auto":
            return features.penalized(choose_smoothing(features, problem).penalties.tolist())
        penalty = float(self.smoothing) * problem.task.unit / problem.task.spread**2
        return features.penalized([penalty] * len(effects))

    def _interactions(self, additive: SplineFeatures, problem: Problem) -> tuple[Effect, ...]:
        bases, n_pairs = additive.bases, math.comb(len(additive.bases), 2)
        if isinstance(self.interactions, list | tuple):
            assert problem.domain is not None
            groups = [_positions(group, problem.domain) for group in self.interactions]
            for group in groups:  # Before listing the subsets, which may be very many.
                _check_size(math.prod(bases[i].size + 1 for i in group) - 1, problem)
            parts = {p for g in groups for n in range(1, len(g)) for p in combinations(g, n + 1)}
            return tuple(Effect(part, tuple(bases[i].size for i in part)) for part in sorted(parts))
        wanted = self.interactions if isinstance(self.interactions, Integral) else n_pairs
        if not wanted:
            return ()
        ranks = [_pair_rank(basis) for basis in bases]
        if int(wanted) >= n_pairs:
            _check_size(n_pairs, problem)
            pairs: list[tuple[int, ...]] = list(combinations(range(len(bases)), 2))
        else:
            smooth = SplineFeatures(bases, tuple(Effect((i,), (r,)) for i, r in enumerate(ranks)))
            fit = choose_smoothing(additive, problem)
            pairs = best_pairs(smooth, problem.train, fit, int(wanted))
        return tuple(Effect(pair, tuple(ranks[i] for i in pair)) for pair in pairs)


def _are_knots(values: Any) -> bool:
    x = np.asarray(values)
    is_list = x.ndim == 1 and x.dtype.kind in "iuf" and len(x) <= LARGEST_N_FEATURES
    return is_list and bool(np.isfinite(x).all())


def _pair_rank(basis: Basis) -> int:
    return min(basis.size, PAIR_RANK) if isinstance(basis, CurveBasis) else basis.size


def _positions(group: Sequence[Any], domain: Domain) -> list[int]:
    positions = sorted(set(map(domain.axis, group)))
    if len(positions) < len(group):
        raise ValueError(f"The interaction {group!r} repeats a column.")
    return positions


def _check_labels(domain: Domain) -> None:
    counts = {axis.key: len(axis.labels or ()) for axis in domain.axes}
    if (total := sum(counts.values())) > MOST_LABELS:
        key = max(counts, key=counts.__getitem__)
        raise ValueError(
            f"Spline takes {MOST_LABELS:,} labels over all columns, and these have {total:,}, of "
            f"which column {key!r} has {counts[key]:,}. Group its rare labels, pass a "
            "preprocessor with a TargetEncoder for it, or use model='boosting'."
        )


def _affordable(features: SplineFeatures, problem: Problem) -> SplineFeatures:
    _check_size(features.size, problem)
    return features


def _check_size(n_features: int, problem: Problem) -> None:
    n_rows = sum(map(len, problem.views))
    if n_features > (allowed := min(LARGEST_N_FEATURES, LARGEST_FEATURE_MATRIX // n_rows)):
        raise ValueError(
            f"Spline needs {n_features:,} features or more here, and can hold {allowed:,} for "
            f"{n_rows:,} rows. Use fewer interactions or n_knots, and drop or group any column "
            "with very many labels."
        )
