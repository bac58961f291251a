"""The best average of the fits so far."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from skeverywhere._core.problem import Problem
from skeverywhere._core.rows import Rows
from skeverywhere._models.estimator import AverageFunction, response, to_outputs
from skeverywhere._solvers.reweight.ascent import MARGIN, aimed_threshold


class Average:
    """The fits so far, and the weights on them that give the lowest objective."""

    def __init__(self, problem: Problem) -> None:
        self.views = problem.views
        # Copies, since autograd refuses tensors that were made in a caller's inference mode.
        self.terms = [
            replace(term, target=term.target.clone(), weight=term.weight.clone())
            for term in problem.terms.values()
        ]
        self.n_classes = len(problem.task.labels)
        self.estimators: list[Any] = []
        self.responses: dict[Rows, Tensor] = {}  # (n_rows, n_columns, n_fits)
        self.weights = np.zeros(0)

    def add(self, estimator: Any) -> None:
        """Take in a fit. All but the first start at weight zero."""
        for rows in self.views:
            values = torch.tensor(response(estimator, rows, self.n_classes), device="cpu")
            if not values.isfinite().all():
                raise ValueError(
                    f"{type(estimator).__name__} gave predictions that are not finite in round "
                    f"{len(self.estimators) + 1}. Lower its learning rate, or gamma."
                )
            earlier = [self.responses[rows]] if self.estimators else []
            self.responses[rows] = torch.cat([*earlier, values.unsqueeze(2)], dim=2)
        self.weights = np.append(self.weights, 0.0 if self.estimators else 1.0)
        self.estimators.append(estimator)

    def outputs(self, rows: Rows) -> Tensor:
        return self._blend(rows, torch.from_numpy(self.weights))

    def leaning_to_latest(self, rows: Rows) -> Tensor:
        """Return the outputs that the multipliers step on.

        Single trees jump about, so that steps on the latest fit alone shrink to nothing. The
        average alone answers a step too late, and the multipliers overshoot.
        """
        latest = to_outputs(self.responses[rows][:, :, -1], self.n_classes)
        return self.outputs(rows).lerp(latest, 0.2)

    def function(self) -> AverageFunction:
        used = np.flatnonzero(self.weights)
        estimators = tuple(self.estimators[position] for position in used)
        return AverageFunction(estimators, self.weights[used], self.n_classes)

    def rebalance(self, steepness: float, *, thorough: bool) -> None:
        """Improve the weights. The objective has kinks, so keep the best point that is seen."""
        n_fits = len(self.weights)
        lowest = self._penalised(torch.from_numpy(self.weights), steepness).item()
        if n_fits == 1 or lowest == 0:
            return
        scale = abs(lowest)

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal lowest
            point = np.where(point > 1e-9, point, 0.0)
            point /= point.sum()
            weights = torch.from_numpy(point).requires_grad_()
            value = self._penalised(weights, steepness)
            if value.item() < lowest:
                lowest, self.weights = value.item(), point
            return value.item() / scale, torch.autograd.grad(value, weights)[0].numpy() / scale

        # Start inside the simplex: where a probability is clipped, there is no gradient.
        first = 0.99 * self.weights + 0.01 / n_fits
        total = {"type": "eq", "fun": lambda point: point.sum() - 1, "jac": np.ones_like}
        # Not as bounds, since SciPy warns when a step rounds past one of those.
        signs = {"type": "ineq", "fun": np.array, "jac": lambda point: np.eye(n_fits)}
        minimize(
            evaluate,
            first,
            jac=True,
            method="SLSQP",
            constraints=[total, signs],
            options={"maxiter": 200 if thorough else 10},
        )

    def _blend(self, rows: Rows, weights: Tensor) -> Tensor:
        return to_outputs(self.responses[rows] @ weights, self.n_classes)

    def _penalised(self, weights: Tensor, steepness: float) -> Tensor:
        """Return the objective, with a steep hinge in place of each hard constraint."""
        outputs = {rows: self._blend(rows, weights) for rows in self.responses}
        total = weights.new_zeros(())
        for term in self.terms:
            losses = term.losses(outputs.__getitem__)
            values = term.cost * losses
            if term.constrained:
                gamma = steepness if term.hard else term.gamma
                values = values + gamma * (losses - aimed_threshold(term, MARGIN / 10)).relu()
            total = total + (term.weight * values).sum()
        return total
