"""Kernel models, as linear models on Nyström features."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.gaussian_process.kernels import WhiteKernel
from sklearn.metrics.pairwise import pairwise_kernels

from skeverywhere._core.by_value import ByValue
from skeverywhere._core.checks import check_choice, check_count, check_number
from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import CPU, DenseRows, Rows, as_tensor, blocks, numeric_rows
from skeverywhere._models.linear import Linear
from skeverywhere._models.moments import column_moments, column_scales, column_spreads

LARGEST_FEATURE_MATRIX = 2**30  # Entries: 8 GiB.
LARGEST_N_COMPONENTS = 10_000

# For each kernel with a length scale: its default, from the columns' means and variances, and
# the coefficient that scikit-learn calls gamma.
_DOT_PRODUCT = (lambda mean, var: math.sqrt((var + mean**2).sum()), lambda length: length**-2)
_SCALED: dict[str, tuple[Callable[..., float], Callable[[float], float]]] = {
    "rbf": (lambda mean, var: math.sqrt(var.sum() / 2), lambda length: 0.5 / length**2),
    "laplacian": (lambda mean, var: np.sqrt(var).sum(), lambda length: 1 / length),
    "chi2": (lambda mean, var: np.abs(mean).sum(), lambda length: 1 / length),
    "poly": _DOT_PRODUCT,
    "polynomial": _DOT_PRODUCT,
    "sigmoid": _DOT_PRODUCT,
}
_UNSCALED = ("linear", "cosine", "additive_chi2")


@dataclass(frozen=True, eq=False)
class Similarity:
    """A kernel between rows and fixed landmarks."""

    kernel: str | Callable[..., np.ndarray]
    parameters: dict[str, Any]
    landmarks: Any
    units: np.ndarray | float = 1.0  # The kernel sees each column divided by its own.

    def __call__(self, X: Any) -> torch.Tensor:
        X, landmarks = X.astype(np.float64), self.landmarks
        if self.kernel == "rbf" and not (sparse.issparse(X) or sparse.issparse(landmarks)):
            # Distances come from dot products, which a large offset would ruin.
            origin = landmarks.mean(axis=0)
            X, landmarks = X - origin, landmarks - origin
        X, landmarks = _divided(X, self.units), _divided(landmarks, self.units)
        if callable(self.kernel):
            matrix = self.kernel(X, landmarks, **self.parameters)
        else:
            matrix = pairwise_kernels(X, landmarks, metric=self.kernel, **self.parameters)
        if np.shape(matrix) != (X.shape[0], landmarks.shape[0]) or not np.isfinite(matrix).all():
            raise ValueError(
                "The kernel must map two sets of rows to a finite matrix with an entry for each "
                "pair. Check the function, and scale the columns."
            )
        return torch.tensor(matrix, dtype=torch.float64)


def _divided(X: Any, units: np.ndarray | float) -> Any:
    if sparse.issparse(X):
        return X @ sparse.diags_array(np.ones(X.shape[1]) / units)
    return X / units


@dataclass(frozen=True, eq=False)
class KernelFeatures(ByValue):
    """Features whose dot products equal the kernel, on the span of the landmarks."""

    similarity: Similarity = field(compare=False)
    normalization: np.ndarray  # (n_landmarks, n_features)
    trend: np.ndarray | None = None  # If so, each column follows, divided by its entry here.

    def __call__(self, rows: Rows) -> Rows:
        normalization = as_tensor(self.normalization)
        features = np.empty((len(rows), normalization.shape[1]))
        for block in blocks(len(rows), len(normalization)):
            features[block] = (self.similarity(rows.data[block]) @ normalization).numpy()
        if self.trend is None:
            return DenseRows(features)
        return DenseRows(np.hstack([features, rows.take(slice(None), CPU).numpy() / self.trend]))


class Kernel(Linear):
    """A kernel model: exact on small data, and on Nyström features beyond that.

    The estimator's `alpha` multiplies half the squared norm in the kernel's Hilbert space.
    Eigenvalues of the kernel matrix below 1e-13 of the largest are left out as rounding noise, and
    the certificate speaks of the features that remain.

    Under :class:`Increasing`, :class:`Decreasing` or :class:`Slope`, the model is a line plus the
    kernel. A kernel alone fades away from the rows, and keeps a direction only by being flat.

    Parameters
    ----------
    kernel : str or callable, default="rbf"
        A kernel of :func:`sklearn.metrics.pairwise.pairwise_kernels`, or a function from two sets
        of rows to their kernel matrix, such as those of :mod:`sklearn.gaussian_process.kernels`.
        Their hyperparameters stay as given, and `alpha` takes the place of a `WhiteKernel`. Of a
        kernel that is not positive definite, the positive part is used.
    length_scale : float or "auto", default="auto"
        The distance l over which rows are alike: "rbf" is exp(−‖x − x'‖²/2l²), "laplacian" and
        "chi2" divide their distance by l, and "poly" and "sigmoid" divide x·x' by l². "auto"
        gives each column a length in proportion to its spread, so that its unit does not matter;
        for "rbf" on d standardised columns, 2l² is d.
    n_components : int, default=1000
        The largest number of landmarks. The model is exact when there are no more rows than this,
        those of constraints included. Otherwise distinct rows are drawn at random.
    kernel_params : dict, default=None
        Further arguments of the kernel, such as `degree`.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import Kernel, PointwiseConstrainedRegressor
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> model = PointwiseConstrainedRegressor(0.01, np.inf, model=Kernel(length_scale=1.0))
    >>> model.fit(X, np.sin(X[:, 0])).certificate_.feasible
    True
    """

    _when_infeasible = (
        " This holds for the kernel features that rounding and n_components allow: a shorter "
        "length_scale or more components give more."
    )

    def __init__(
        self,
        kernel: str | Callable[..., np.ndarray] = "rbf",
        length_scale: float | str = "auto",
        n_components: int = 1000,
        *,
        kernel_params: dict[str, Any] | None = None,
    ) -> None:
        self.kernel = kernel
        self.length_scale = length_scale
        self.n_components = n_components
        self.kernel_params = kernel_params

    def _n_weights(self, rows: Rows) -> float:
        return min(self.n_components, len(rows)) * super()._n_weights(rows)

    def _validate(self) -> None:
        check_count("n_components", self.n_components)
        if not callable(self.kernel):
            check_choice("kernel", self.kernel, [*_SCALED, *_UNSCALED])
        if not isinstance(self.kernel_params, dict | None):
            raise ValueError(f"kernel_params must be a dict or None; got {self.kernel_params!r}.")
        if "gamma" in (self.kernel_params or {}) and not callable(self.kernel):
            raise ValueError("Set the width of the kernel with length_scale, not kernel_params.")
        if not (isinstance(self.length_scale, str) and self.length_scale == "auto"):
            check_number("length_scale", self.length_scale, positive=True)
            if callable(self.kernel) or self.kernel in _UNSCALED:
                raise ValueError(f"kernel={self.kernel!r} ignores length_scale: leave it 'auto'.")
        if any(isinstance(part, WhiteKernel) for part in self.get_params().values()):
            warnings.warn(
                "A WhiteKernel is zero between two sets of rows, so it has no effect. Drop it, and "
                "set the estimator's alpha to 2 * noise_level / n_rows.",
                stacklevel=2,
            )

    def _fit_features(self, problem: Problem, seed: int, with_line: bool = False) -> KernelFeatures:
        n_rows = sum(map(len, problem.views))
        size = min(self.n_components, n_rows)
        n_columns = problem.train.data.shape[1] * with_line
        if size > (
            allowed := min(LARGEST_N_COMPONENTS, LARGEST_FEATURE_MATRIX // n_rows) - n_columns
        ):
            remedy = f"Kernel(n_components={allowed}) or fewer" if allowed > 0 else "fewer columns"
            raise ValueError(
                f"{size + n_columns:,} kernel features of {n_rows:,} rows are too many to hold. "
                f"Pass {remedy}."
            )
        trend = np.ones(n_columns) if n_columns else None
        if n_columns and problem.is_standardized:  # It is penalised as a linear model would be.
            trend = column_scales(*problem.typical, problem.group)
        (parameters, units), kernel = self._metric(problem), copy.deepcopy(self.kernel)
        similarity = Similarity(kernel, parameters, self._landmarks(problem, seed), units)
        values, vectors = map(
            problem.group.broadcast, torch.linalg.eigh(similarity(similarity.landmarks))
        )
        # Smaller eigenvalues are rounding noise, which the normalisation would magnify.
        kept = values > 1e-13 * values.abs().max()
        if not kept.any():
            return KernelFeatures(similarity, np.zeros((len(values), 1)), trend)
        return KernelFeatures(similarity, (vectors[:, kept] / values[kept].sqrt()).numpy(), trend)

    def _metric(self, problem: Problem) -> tuple[dict[str, Any], np.ndarray | float]:
        """Return the kernel's parameters, and the unit in which it reads each column."""
        parameters, group = dict(self.kernel_params or {}), problem.group
        if callable(self.kernel) or (self.kernel in _UNSCALED and not problem.is_standardized):
            return parameters, 1.0
        if self.length_scale != "auto":
            return parameters | {"gamma": _SCALED[self.kernel][1](float(self.length_scale))}, 1.0
        # Half its range is the standard deviation of an indicator that is not rare.
        units = group.broadcast(column_spreads(*problem.typical, group, 0.5))
        if self.kernel in _SCALED:
            default, coefficient = _SCALED[self.kernel]
            mean, variance = column_moments(*problem.typical, group)
            length = default(mean / units, variance / units**2) or 1.0
            parameters["gamma"] = group.broadcast(coefficient(length))
        return parameters, units

    def _landmarks(self, problem: Problem, seed: int) -> Any:
        """Choose distinct rows from every view: the exact solution lies in the span of all."""
        rng = np.random.default_rng(seed)
        candidates = [
            view.data[np.sort(rng.permutation(len(view))[: 20 * self.n_components])]
            for view in problem.views
        ]
        parts = [part for shard in problem.group.gather(candidates) for part in shard]
        stack = sparse.vstack if any(map(sparse.issparse, parts)) else np.vstack
        rows = numeric_rows(stack(parts))
        distinct = np.sort(np.unique(rows.identities(), return_index=True)[1])
        if len(distinct) > self.n_components:
            # A fresh generator is in the same state on every rank.
            chosen = np.random.default_rng(seed).permutation(len(distinct))[: self.n_components]
            distinct = distinct[chosen]
        return rows.data[distinct].astype(np.float64)
