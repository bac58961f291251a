"""What solves on the same rows share: features, coordinates, designs and Hessians."""

import warnings
from collections.abc import Mapping

import torch
from scipy.linalg import LinAlgWarning
from torch import Tensor

from skeverywhere._core.problem import Function, Problem
from skeverywhere._core.rows import Rows
from skeverywhere.models.linear import FeatureMap, LinearFunction
from skeverywhere.solvers.newton.conjugate_gradients import IterativeSystem
from skeverywhere.solvers.newton.program import Program, Space
from skeverywhere.solvers.newton.systems import DirectSystem, System

LARGEST_HESSIAN = 2500  # Its side, in parameters.


class Workspace:
    def __init__(
        self,
        problem: Problem,
        features: FeatureMap,
        views: Mapping[Rows, Rows],
        intercept: bool,
        device: torch.device,
    ) -> None:
        self.features, self.views, self.device = features, views, device
        self.baseline = torch.tensor(problem.task.baseline).to(device)
        self._direct: DirectSystem | None = None
        self._previous: Tensor | None = None
        self.space = Space.fit(problem, views, intercept, device)

    def unpenalized(self, problem: Problem) -> "Workspace":
        """Return the workspace of the same rows for a problem with alpha = 0."""
        if self.space.ridge == 0:
            return self
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LinAlgWarning)  # The user's own alpha is not 0.
            intercept = self.space.basis.intercept
            return Workspace(problem, self.features, self.views, intercept, self.device)

    def system(self, program: Program) -> System:
        basis, n_outputs = self.space.basis, len(self.baseline)
        direct = basis.whitened and (n_outputs == 1 or basis.size * n_outputs <= LARGEST_HESSIAN)
        if not direct:
            return IterativeSystem(program)
        self._direct = DirectSystem(program, n_outputs, self._direct)
        return self._direct

    def parameters(self, function: Function | None) -> Tensor:
        """Return the θ of an earlier model with these features, or else of the best constant."""
        basis = self.space.basis
        shape = (len(self.baseline), len(basis.mean))
        if (
            isinstance(function, LinearFunction)
            and function.features == self.features
            and function.coef.shape == shape
        ):
            coef, intercept = (
                torch.tensor(a).to(self.device) for a in (function.coef.T, function.intercept)
            )
            return basis.parameters(coef, intercept)
        theta = self.baseline.new_zeros(basis.size, shape[0])
        if basis.intercept:
            theta[-1] = self.baseline
        return theta

    def extrapolate(self, theta: Tensor) -> Tensor:
        """Guess the next solution of a path, from this one and the one passed before it."""
        previous, self._previous = self._previous, theta
        return theta if previous is None else previous.lerp(theta, 2.0)

    def function(self, theta: Tensor) -> LinearFunction:
        coef, intercept = self.space.basis.weights(theta)
        return LinearFunction(
            coef.T.cpu().numpy().copy(), intercept.cpu().numpy().copy(), self.features
        )
