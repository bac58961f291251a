"""A costly function on a domain, and the search for a model's worst error against it."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
from scipy.stats import qmc

from skeverywhere._forms.claim import Claim
from skeverywhere._table.columns import unwrap_tensor
from skeverywhere._table.domain import Axis, Domain
from skeverywhere._verify.search import Evaluate, search

ERROR = Claim(np.ones(1), None, 0, math.inf)  # What the search maximises.
N_STARTS, N_CELLS = 1000, 4000
SWEEP_STEPS = (0.2, 0.07)  # Shares of an axis.

Scales = Callable[[np.ndarray], np.ndarray]  # The unit of the error at each of some values.


class Evaluations:
    """A function's values at points of a domain. Each is computed once, within a budget."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        domain: Domain,
        budget: float,
        rng: np.random.Generator,
    ) -> None:
        self.function, self.domain, self.budget, self.rng = function, domain, budget, rng
        self.points, self.values = np.empty((0, len(domain.axes))), np.empty(0)
        self._positions: dict[bytes, int] = {}
        self.reference: Any = None  # What was read of the function, once a proof has asked.
        self._design_seed = rng.integers(2**31)

    def __len__(self) -> int:
        return len(self.values)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        keys = [point.tobytes() for point in points + 0.0]  # Adding zero turns −0 into 0.
        if new := {key: i for i, key in enumerate(keys) if key not in self._positions}:
            fresh = points[list(new.values())]
            values = self._evaluate(fresh)
            self._positions.update(zip(new, range(len(self), len(self) + len(new)), strict=True))
            self.points, self.values = np.vstack([self.points, fresh]), np.r_[self.values, values]
        return self.values[[self._positions[key] for key in keys]]

    def design(
        self, size: int, *, chebyshev: bool = False, knots: Mapping[int, np.ndarray] | None = None
    ) -> np.ndarray:
        """Evaluate the corners, if few, and evenly spread points. A larger design extends these.

        Polynomials stray most near the faces, so their points follow Chebyshev's density. Where
        `knots` are given, each piece gets as many points as any other.
        """
        n_axes, rng = len(self.domain.axes), np.random.default_rng(self._design_seed)
        corners = list(product([0.0, 1.0], repeat=n_axes)) if 2**n_axes <= size / 4 else []
        even = qmc.Sobol(n_axes, seed=rng).random_base2(math.ceil(math.log2(size)))
        spread = np.sin(np.pi / 2 * even) ** 2 if chebyshev else (1.1 * even - 0.05).clip(0, 1)
        shares = np.vstack([*corners, spread])[:size]
        points = self.domain.at(shares)
        for j, given in (knots or {}).items():
            low, high = self.domain.low[j], self.domain.high[j]
            ends = np.union1d(given.clip(low, high), [low, high])
            points[:, j] = np.interp(shares[:, j], np.linspace(0, 1, len(ends)), ends)
        points = self.domain.project(points)
        points = np.unique(self.domain.with_missing(points, rng), axis=0)
        self(points)
        return points

    def _evaluate(self, points: np.ndarray) -> np.ndarray:
        found = unwrap_tensor(self.function(self.domain.rows(points)))
        values = np.array(found, dtype=np.float64)
        if values.shape not in [(len(points),), (len(points), 1)]:
            raise ValueError(
                f"function must return one number for each row. It got {len(points):,} rows at "
                f"once, and returned shape {values.shape}."
            )
        if not (is_finite := np.isfinite(values.ravel())).all():
            raise ValueError(
                f"function returned {values.ravel()[~is_finite][0]} at "
                f"{self.place(points[~is_finite][0])}. Narrow the domain to where it is finite."
            )
        return values.ravel()

    def place(self, point: np.ndarray) -> dict[Any, Any]:
        """Return a point's raw values, to print."""
        values = (x.tolist()[0] for x in map(Axis.values, self.domain.axes, point[:, None]))
        rounded = (float(f"{v:.8g}") if isinstance(v, float) else v for v in values)
        return dict(zip(self.domain.keys, rounded, strict=True))


class Errors:
    """One model's errors against a function, in the units of the tolerance."""

    def __init__(self, scales: Scales, evaluations: Evaluations, predict: Evaluate) -> None:
        self._scales, self._evaluations, self._predict = scales, evaluations, predict
        self._known = np.empty(0)

    def _at(self, points: np.ndarray) -> np.ndarray:
        return self._compare(points, self._evaluations(points))

    def _compare(self, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        errors = np.abs(self._predict(points) - values)
        return errors / np.maximum(self._scales(values), 1e-100 * errors + 1e-300)

    @property
    def known(self) -> np.ndarray:
        """The errors at every point evaluated so far."""
        evaluations, new = self._evaluations, slice(len(self._known), None)
        if len(self._known) < len(evaluations):
            more = self._compare(evaluations.points[new], evaluations.values[new])
            self._known = np.r_[self._known, more]
        return self._known

    def peaks(self, above: float, n_cells: int) -> np.ndarray:
        """Return the worst known point of each cell of a grid, the worst first."""
        domain, rng = self._evaluations.domain, self._evaluations.rng
        index = np.flatnonzero(self.known > above)
        index = index[np.argsort(-self.known[index], kind="stable")]
        spans = np.maximum(domain.high - domain.low, 1e-300)
        shares = np.nan_to_num((self._evaluations.points[index] - domain.low) / spans, nan=-1.0)
        # A grid that stayed in place would hide the same second peaks in every round.
        cells = np.floor(shares * max(n_cells ** (1 / len(spans)), 3) + rng.random(len(spans)))
        return index[np.sort(np.unique(cells @ rng.random(len(spans)), return_index=True)[1])]

    def search(self, budget: int) -> None:
        """Evaluate new points: all over the domain, and then uphill from the worst."""
        evaluations, last = self._evaluations, len(self._evaluations) + budget
        domain, rng = evaluations.domain, evaluations.rng
        if len(domain.axes) > 2:
            # A good fit has hundreds of nearly equal peaks, and most are on edges and small faces.
            stretches = rng.uniform(1, len(domain.axes), (budget // 3, 1))
            evaluations(domain.draw(budget // 3, stretches, rng))
            self._sweep((last - len(evaluations)) * 2 // 3)
        known = self._worst_points(N_STARTS)[:, None]
        search(self._at, domain, ERROR, last - len(evaluations), rng, known=known)

    def _worst_points(self, count: int) -> np.ndarray:
        return self._evaluations.points[self.peaks(np.median(self.known) / 2, N_CELLS)[:count]]

    def _sweep(self, budget: int) -> None:
        """Move many of the worst points uphill, along one axis at a time."""
        domain, rng = self._evaluations.domain, self._evaluations.rng
        axes = np.tile(rng.permutation(len(domain.axes)), len(SWEEP_STEPS))
        points = self._worst_points(budget // (3 * len(axes)))
        for j, step in zip(axes, np.repeat(SWEEP_STEPS, len(domain.axes)), strict=True):
            if not len(points):
                return
            lines = np.repeat(points[:, None], 4, axis=1)
            moves = rng.uniform(0.5, 1, (len(points), 3)) * [-step, step, 0]
            lines[:, 1:, j] += moves * (domain.high - domain.low)[j]
            lines[:, 3, j] = domain.at(rng.random(points.shape).round(1))[:, j]
            lines = domain.project(lines.reshape(-1, len(domain.axes))).reshape(lines.shape)
            errors = self._at(lines.reshape(-1, len(domain.axes))).reshape(-1, 4)
            points = lines[np.arange(len(points)), errors.argmax(axis=1)]
