"""The choice of each effect's penalty, by the marginal likelihood of the unconstrained fit.

The fixed point is that of MacKay and of Fellner and Schall. Classes are fitted one against the
rest, by reweighted least squares, and so is a log mean, with its dispersion estimated. A robust
loss is stood in for by Huber's, tilted as a quantile's is, and any other by the squared error. The
penalties are then converted to the loss's units.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack
from scipy.special import expit, logit

from skeverywhere._core.link import LOG
from skeverywhere._core.losses.base import SmoothLoss
from skeverywhere._core.problem import Problem
from skeverywhere._core.robust import Tails, tails_of
from skeverywhere._core.rows import blocks
from skeverywhere._forms.spline_features import SplineFeatures
from skeverywhere._models.spline.copies import count_rows

N_NEWTON_STEPS = 8
N_UPDATES = 30
TOLERANCE = 0.05  # On the logarithms of the penalties.
POOLING = 1.0  # Degrees of freedom with which an effect leans towards those of its order.
LIMITS = (1e-11, 1e2)  # Of a penalty, against the variance of its effect's features.


class Smoothing(NamedTuple):
    """The penalties, and the fit's residuals and curvatures in units of the noise."""

    penalties: np.ndarray  # (n_effects,)
    residuals: np.ndarray  # (n_rows, n_outputs): the log likelihood's gradient in the outputs.
    curvatures: np.ndarray  # (n_rows, n_outputs)
    n_rows: float  # Counting copies.


def choose_smoothing(features: SplineFeatures, problem: Problem) -> Smoothing:
    """Return the penalties for features whose scales are all 1."""
    design = features(problem.train).data
    evidence = _Evidence(features, design, problem.weight.numpy(), count_rows(problem))
    if problem.task.is_classification:
        return _fit_classes(evidence, problem)
    if tails := tails_of(problem.task.loss):
        return _fit_robustly(evidence, problem, tails)
    return (_fit_numbers if problem.task.link.is_identity else _fit_log_mean)(evidence, problem)


class _Evidence:
    """Penalised least squares on fixed features, and the penalties that it has reached."""

    def __init__(
        self, features: SplineFeatures, design: np.ndarray, weight: np.ndarray, n_rows: float
    ) -> None:
        self.design, self.weight, self.n_rows = design, weight, n_rows
        self._sizes = [effect.size for effect in features.effects]
        self._starts = [span.start for span in features.spans]
        self._orders = np.array([len(effect.inputs) for effect in features.effects])
        variances = self._by_effect(np.einsum("i,ij,ij->j", weight, design, design))
        self._variances = np.where(variances > 1e-12, variances, 1.0)
        self.penalties = self._variances * 10.0 ** (self._orders - 1) / n_rows

    def _by_effect(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts)

    def gram(self, weight: np.ndarray, mean: np.ndarray) -> np.ndarray:
        gram = np.zeros((len(mean), len(mean)))
        for block in blocks(*self.design.shape):
            rows = (self.design[block] - mean) * np.sqrt(weight[block, None])
            gram += rows.T @ rows
        return gram

    def solve(self, gram: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients, and the degrees of freedom that each effect uses."""
        ridge = np.repeat(self.penalties, self._sizes)
        root = lapack.dtrtri(np.linalg.cholesky(gram + np.diag(ridge)), lower=True)[0]
        freedom = self._by_effect(1 - ridge * np.einsum("ij,ij->j", root, root))
        return root.T @ (root @ moments), freedom.clip(min=0)

    def reweighted(
        self, z: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Take a Newton step from outputs z. Return the new ones, and what `solve` does."""
        pulls = curvatures * z + slopes
        offsets = pulls.sum(axis=0) / curvatures.sum(axis=0)
        means = (curvatures / curvatures.sum(axis=0)).T @ self.design
        grams = list(map(self.gram, curvatures.T, means))
        moments = (pulls - curvatures * offsets).T @ self.design
        solutions = list(map(self.solve, grams, moments))
        coef, freedom = (np.column_stack(parts) for parts in zip(*solutions, strict=True))
        return (
            self.design @ coef + offsets - (means * coef.T).sum(axis=1),
            coef,
            freedom.mean(axis=1),
        )

    def noise(self, mean_square: float, freedom: np.ndarray) -> float:
        """Return the variance of the noise, given that of the residuals."""
        return max(mean_square * self.n_rows / max(self.n_rows - 1 - freedom.sum(), 0.5), 1e-24)

    def update(self, coef: np.ndarray, freedom: np.ndarray, noise: float) -> bool:
        """Move the penalties towards the most likely ones, and say whether they had settled."""
        signal = self._by_effect(np.square(coef).mean(axis=1)) * self._variances
        pooled = np.bincount(self._orders, signal)[self._orders] / (
            np.bincount(self._orders, freedom)[self._orders] + 1e-12
        )
        prior = (signal + POOLING * pooled) / (freedom + POOLING)
        relative = np.clip(noise / self.n_rows / (prior + 1e-100), *LIMITS)
        previous, self.penalties = self.penalties, relative * self._variances
        return bool(abs(np.log(self.penalties / previous)).max() < TOLERANCE)


def _fit_numbers(evidence: _Evidence, problem: Problem) -> Smoothing:
    design, weight, n_rows = evidence.design, evidence.weight, evidence.n_rows
    task, target = problem.task, problem.y.reshape(len(design), -1)
    y, mean = (target - weight @ target) / task.spread, weight @ design
    gram, moments = evidence.gram(weight, mean), design.T @ (weight[:, None] * y)
    for _ in range(N_UPDATES):
        coef, freedom = evidence.solve(gram, moments)
        residuals = y - design @ coef + mean @ coef
        noise = evidence.noise(float(weight @ np.square(residuals).mean(axis=1)), freedom)
        if evidence.update(coef, freedom, noise):
            break
    counts = n_rows / noise * weight[:, None]
    return Smoothing(
        evidence.penalties * _loss_per_square(problem, target, noise),
        counts * residuals,
        np.broadcast_to(counts, y.shape),
        n_rows,
    )


def _loss_per_square(problem: Problem, target: np.ndarray, noise: float) -> float:
    """Return the loss per squared error, at errors of the size that the fit leaves."""
    task, exact = problem.task, torch.tensor(target)
    error = task.spread * max(noise, 1e-8) ** 0.5
    losses = [task.loss.value(exact + shift, exact).numpy(force=True) for shift in (-error, error)]
    excess = np.mean(losses, axis=0) - task.loss.value(exact, exact).numpy(force=True)
    rate = float(problem.weight.numpy() @ excess) / (error**2 * target.shape[1])
    return rate if 0 < rate < np.inf else task.unit / task.spread**2


def _fit_robustly(evidence: _Evidence, problem: Problem, tails: Tails) -> Smoothing:
    task, weight = problem.task, evidence.weight[:, None]
    y = (problem.y[:, None] - task.baseline) / task.spread
    tails = tails._replace(delta=tails.delta / task.spread)

    def trust(residuals: np.ndarray) -> np.ndarray:
        """Return each row's pull per unit of its residual, with a mean of 1."""
        reach = tails.reach(residuals, weight) or 1.0
        # Enough to see a column that moves only the tails. With more, a few rows would decide.
        tilt = np.sqrt(np.where(residuals > 0, tails.level, 1 - tails.level))
        shares = tilt * reach / np.maximum(np.abs(residuals), reach)
        return shares / (weight * shares).sum()

    z = np.zeros_like(y)
    shares = trust(y)
    for _ in range(N_UPDATES):
        previous, pulls = z, shares * (y - z)
        z, coef, freedom = evidence.reweighted(z, weight * pulls, weight * shares)
        shares = trust(y - z)
        noise = evidence.noise(float((weight * (shares * (y - z)) ** 2).sum()), freedom)
        settled = evidence.update(coef, freedom, noise)
        if settled and (weight * shares * (z - previous) ** 2).sum() < 1e-2 * noise:
            break
    rate = _loss_per_square(problem, np.zeros_like(y), noise)
    counts = evidence.n_rows / noise * weight * shares
    return Smoothing(evidence.penalties * rate, counts * (y - z), counts, evidence.n_rows)


def _fit_log_mean(evidence: _Evidence, problem: Problem) -> Smoothing:
    task, weight, y = problem.task, evidence.weight[:, None], problem.y[:, None]
    rate = task.unit / task.spread**2  # The loss per squared error of a typical output.

    def score(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log likelihood's gradient and expected curvature, free of y's units."""
        assert isinstance(task.loss, SmoothLoss)
        mean = LOG.predictions(z)
        expected = task.loss.expand(torch.from_numpy(z), torch.from_numpy(mean)).curvature.scale
        information = expected.numpy() / (2 * rate)
        return information * (y / mean - 1), information

    z = np.log(np.maximum(y, y[y > 0].min() / 10))
    lowest, highest = z.min() - 5, z.max() + 1  # Steps are not damped, and must not run off.
    slopes, information = score(z)
    for _ in range(N_UPDATES):
        moved, coef, freedom = evidence.reweighted(z, weight * slopes, weight * information)
        previous, z = z, moved.clip(lowest, highest)
        slopes, information = score(z)
        noise = evidence.noise(float((weight * slopes**2 / information).sum()), freedom)
        settled = evidence.update(coef, freedom, noise)
        if settled and (weight * information * (z - previous) ** 2).sum() < 1e-2 * noise:
            break
    counts = evidence.n_rows / noise * weight
    return Smoothing(
        evidence.penalties * rate, counts * slopes, counts * information, evidence.n_rows
    )


def _fit_classes(evidence: _Evidence, problem: Problem) -> Smoothing:
    weight = evidence.weight[:, None]
    y = problem.y[:, None] == np.arange(len(problem.task.labels))[-problem.task.n_outputs :]
    z = logit(0.1 + 0.8 * y)
    for _ in range(N_NEWTON_STEPS):
        p = expit(z)
        # The floor keeps the steps short where classes separate.
        curvatures = weight * np.maximum(p * (1 - p), 1e-3)
        previous, (z, coef, freedom) = z, evidence.reweighted(z, weight * (y - p), curvatures)
        settled = evidence.update(coef, freedom, 1.0)
        if settled and (curvatures * (z - previous) ** 2).sum() < 1e-3:
            break
    p, counts = expit(z), evidence.n_rows * weight
    # The log loss is half the deviance.
    return Smoothing(
        evidence.penalties / 2, counts * (y - p), counts * p * (1 - p), evidence.n_rows
    )
