"""The regressor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from skeverywhere._core.checks import check_choice, check_number, is_function
from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.losses.deviance import GammaDeviance, PoissonDeviance
from skeverywhere._core.losses.residual import (
    SIGNS,
    AbsoluteError,
    HuberError,
    PinballLoss,
    SquaredError,
)
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._estimators.docstrings import with_shared_docs
from skeverywhere._fitting.targets import RealTargets
from skeverywhere.box import Box
from skeverywhere.constraints import Constraint
from skeverywhere.losses import Huber, Quantile
from skeverywhere.requirements import Requirement

LOSSES: dict[str, RowLoss] = {
    "squared_error": SquaredError(),
    "absolute_error": AbsoluteError(),
    "poisson": PoissonDeviance(),
    "gamma": GammaDeviance(),
}


@with_shared_docs
class PointwiseConstrainedRegressor(RegressorMixin, BasePointwiseConstrained):
    """Regression with a bound on the error of every training row.

    With row weights w that sum to 1, losses ℓ, and c the loss at an error of `tolerance`, it
    minimises::

        Σ w·ℓ  +  (alpha/2)·‖weights‖²  +  gamma·Σ w·max(0, ℓ − c)

    Parameters
    ----------
    tolerance : float, "auto", "smallest", None, Relative, dict or callable, default="auto"
        The largest acceptable ``|y − prediction|``, in the target's units. "auto", or "quantile",
        is a quantile of an ordinary fit's errors. "smallest" is just above
        :func:`smallest_tolerance`, and with `gamma=np.inf` gives the minimax fit. None sets no
        bound. A callable `(X, y)` returns one per row, where `np.inf` leaves a row free. With
        several targets, a number bounds the norm of a row's errors, whereas :class:`Relative` and
        a dict by the targets' names or positions bound each target on its own.
    {gamma}
    side : {"both", "over", "under"}, default="both"
        "over" bounds only `prediction − y`, and "under" only `y − prediction`.
    {model}
    loss : str, Huber, Quantile or callable, default="squared_error"
        The names are "squared_error", "absolute_error", "poisson" and "gamma". The last two are
        half the deviance, and the model gives the log of the prediction, as in `PoissonRegressor`.
        Where a loss differs on the two sides of the target, c is that of the row's side.
        A callable takes torch tensors `(output, y)` and returns one loss per row; `tolerance` is
        then the largest acceptable loss.
    {parameters}

    Attributes
    ----------
    {attributes}

    See Also
    --------
    PointwiseConstrainedClassifier : The same, with a bound on each row's log loss.
    smallest_tolerance : The tightest bound that can be met.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor
    >>> X = np.linspace(0, 1, 100)[:, None]
    >>> y = X[:, 0] ** 2
    >>> model = PointwiseConstrainedRegressor(tolerance=0.13, gamma=np.inf).fit(X, y)
    >>> bool(np.abs(model.predict(X) - y).max() <= 0.13)
    True
    >>> model.certificate_.status
    'optimal'
    >>> np.flatnonzero(model.dual_coef_)
    array([ 0, 99])
    """

    def __init__(
        self,
        tolerance: Any = "auto",
        gamma: float | str = "auto",
        *,
        tolerance_quantile: float = 0.95,
        side: str = "both",
        model: Any = "linear",
        loss: Any = "squared_error",
        alpha: float | str = "auto",
        fit_intercept: bool = True,
        preprocessor: Any = None,
        objective: Any = None,
        constraints: Mapping[str, Constraint | Requirement] | None = None,
        solver: Any = "auto",
        tol: float = 1e-8,
        max_iter: int | None = None,
        warm_start: bool = False,
        device: str | torch.device = "auto",
        distributed: bool = False,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        domain: Box | None = None,
    ) -> None:
        self.tolerance = tolerance
        self.gamma = gamma
        self.tolerance_quantile = tolerance_quantile
        self.side = side
        self.model = model
        self.loss = loss
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.preprocessor = preprocessor
        self.objective = objective
        self.constraints = constraints
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.device = device
        self.distributed = distributed
        self.random_state = random_state
        self.verbose = verbose
        self.domain = domain

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions.
        """
        result = self._fitted(X)
        predictions = result.task.link.predictions(result.outputs(X))
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    @property
    def coef_(self) -> np.ndarray:
        """The weights of a linear model, shaped as in `Ridge`."""
        coef = self._linear_function().coef
        return coef[0] if len(coef) == 1 else coef

    @property
    def intercept_(self) -> float | np.ndarray:
        """The intercept of a linear model, shaped as in `Ridge`."""
        intercept = self._linear_function().intercept
        return intercept[0] if len(intercept) == 1 else intercept

    def _targets(self) -> RealTargets:
        check_choice("side", self.side, SIGNS)
        return RealTargets(self._row_loss(), self.side)

    def _row_loss(self) -> RowLoss:
        if isinstance(self.loss, Huber):
            return HuberError(check_number("The delta of Huber", self.loss.delta, positive=True))
        if isinstance(self.loss, Quantile):
            level = check_number("The level of Quantile", self.loss.level, positive=True)
            if level >= 1:
                raise ValueError(f"The level of Quantile must be below 1, as in 0.9; got {level}.")
            return PinballLoss(level)
        if is_function(self.loss):
            return CallableLoss(self.loss)
        if isinstance(self.loss, str) and self.loss in LOSSES:
            return LOSSES[self.loss]
        raise ValueError(
            "loss must be 'squared_error', 'absolute_error', 'poisson', 'gamma', Huber(delta), "
            f"Quantile(level) or a function (output, y) -> one loss per row; got {self.loss!r}."
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = callable(self.loss) or str(self.loss) == "squared_error"
        tags.target_tags.positive_only = str(self.loss) in ("poisson", "gamma")
        return tags
