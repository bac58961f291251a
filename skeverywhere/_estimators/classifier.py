"""The classifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin

from skeverywhere._core.checks import is_function
from skeverywhere._core.losses.base import CallableLoss
from skeverywhere._core.losses.logits import log_probabilities
from skeverywhere._core.tasks import Classification
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._estimators.docstrings import with_shared_docs
from skeverywhere._fitting.targets import ClassTargets
from skeverywhere.box import Box
from skeverywhere.constraints import Constraint
from skeverywhere.requirements import Requirement


@with_shared_docs
class PointwiseConstrainedClassifier(ClassifierMixin, BasePointwiseConstrained):
    """Classification with a bound on the log loss of every training row.

    With row weights w that sum to 1 and losses ℓ, it minimises::

        Σ w·ℓ  +  (alpha/2)·‖weights‖²  +  gamma·Σ w·max(0, ℓ − tolerance)

    Parameters
    ----------
    tolerance : float, "auto", "quantile", "smallest", None, dict or callable, default="auto"
        The largest acceptable log loss, in nats: `-log(p)` asks for a probability of at least p on
        the true class. "auto" gives each class a quantile of its own losses in an ordinary fit,
        with each row weighted by 1 − p, which keeps the mean probabilities near the classes' rates.
        "quantile" is one quantile of all the losses, and inflates the probability of a rare class.
        "smallest" is just above :func:`smallest_tolerance`, and None sets no bound. A dict gives
        one tolerance per class, and a callable `(X, y)` one per row; `np.inf` leaves rows free.
    {gamma}
    {model}
    loss : "log_loss" or callable, default="log_loss"
        A callable takes torch tensors of logits and of positions in `classes_`, and returns one
        loss per row. With two classes there is one logit, of shape (n_rows,).
    class_weight : dict, "balanced" or None, default=None
        A factor on the `sample_weight` of each class's rows, as in `LogisticRegression`. A class
        that a dict leaves out has 1, and "balanced" gives every class the same total weight.
    {parameters}

    Attributes
    ----------
    {attributes}

    See Also
    --------
    PointwiseConstrainedRegressor : The same, with a bound on each row's error.
    smallest_tolerance : The tightest bound that can be met.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from skeverywhere import PointwiseConstrainedClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = PointwiseConstrainedClassifier(tolerance=-np.log(0.3), gamma=np.inf).fit(X, y)
    >>> bool(model.predict_proba(X)[np.arange(150), y].min() >= 0.3)
    True
    >>> model.certificate_.status
    'optimal'
    """

    def __init__(
        self,
        tolerance: Any = "auto",
        gamma: float | str = "auto",
        *,
        tolerance_quantile: float = 0.95,
        model: Any = "linear",
        loss: Any = "log_loss",
        class_weight: Mapping[Any, float] | str | None = None,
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
        self.model = model
        self.loss = loss
        self.class_weight = class_weight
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

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the logits.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, the log odds of `classes_[1]`.
        """
        logits = self._fitted(X).outputs(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the log probability of each class.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`.
        """
        return log_probabilities(torch.from_numpy(self._fitted(X).outputs(X))).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`.
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        logits = self.decision_function(X)
        return self.classes_[(logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(1)]

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, sorted."""
        task = self._fitted().task
        assert isinstance(task, Classification)
        return task.classes

    @property
    def coef_(self) -> np.ndarray:
        """The weights of a linear model, shaped as in `LogisticRegression`."""
        return self._linear_function().coef

    @property
    def intercept_(self) -> np.ndarray:
        """The intercept of a linear model, shaped as in `LogisticRegression`."""
        return self._linear_function().intercept

    def _targets(self) -> ClassTargets:
        if is_function(self.loss):
            return ClassTargets(CallableLoss(self.loss), self.objective, self.class_weight)
        if isinstance(self.loss, str) and self.loss == "log_loss":
            return ClassTargets(None, self.objective, self.class_weight)
        raise ValueError(
            "loss must be 'log_loss' or a function (output, y) -> one loss per row; "
            f"got {self.loss!r}."
        )
