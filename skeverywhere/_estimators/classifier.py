"""The classifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from skeverywhere._core.checks import is_function, is_missing
from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.losses.logits import BinaryLogLoss, MultinomialLogLoss, log_probabilities
from skeverywhere._core.rows import check_finite, class_labels
from skeverywhere._core.tasks import Classification, Task
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._estimators.docstrings import with_shared_docs
from skeverywhere._estimators.validation import required_targets
from skeverywhere.constraints import Constraint

MOST_LOGITS = 2**27  # Rows times classes: 1 GiB, of which a solver holds about ten.


@with_shared_docs
class PointwiseConstrainedClassifier(ClassifierMixin, BasePointwiseConstrained):
    """Classification with a bound on the log loss of every training row.

    With row weights w that sum to 1 and losses ℓ, it minimises::

        Σ w·ℓ  +  (alpha/2)·‖weights‖²  +  gamma·Σ w·max(0, ℓ − tolerance)

    Parameters
    ----------
    tolerance : float, "auto", None, dict or callable, default="auto"
        The largest acceptable log loss, in nats: `-log(p)` asks for a probability of at least p on
        the true class. "auto" is a quantile of an ordinary fit's losses, and None sets no bound.
        A dict gives one tolerance per class, and a callable `(X, y)` one per row; `np.inf` leaves
        rows free.
    {gamma}
    {model}
    loss : "log_loss" or callable, default="log_loss"
        A callable takes torch tensors of logits and of positions in `classes_`, and returns one
        loss per row. With two classes there is one logit, of shape (n_rows,).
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

    _task: Classification

    def __init__(
        self,
        tolerance: Any = "auto",
        gamma: float = 5.0,
        *,
        tolerance_quantile: float = 0.95,
        model: Any = "linear",
        loss: Any = "log_loss",
        alpha: float = 1e-4,
        fit_intercept: bool = True,
        preprocessor: Any = None,
        objective: Any = None,
        constraints: Mapping[str, Constraint] | None = None,
        solver: Any = "auto",
        tol: float = 1e-8,
        max_iter: int | None = None,
        warm_start: bool = False,
        device: str | torch.device = "auto",
        distributed: bool = False,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self.tolerance = tolerance
        self.gamma = gamma
        self.tolerance_quantile = tolerance_quantile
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
        logits = self._outputs(X)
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
        return log_probabilities(torch.tensor(self._outputs(X))).numpy()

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
        check_is_fitted(self)
        return self._task.classes

    @property
    def coef_(self) -> np.ndarray:
        """The weights of a linear model, shaped as in `LogisticRegression`."""
        return self._linear_function().coef

    @property
    def intercept_(self) -> np.ndarray:
        """The intercept of a linear model, shaped as in `LogisticRegression`."""
        return self._linear_function().intercept

    def _check_targets(self, y: Any) -> np.ndarray:
        y = class_labels(required_targets(y, self), warn=True)
        labels = set(y) if y.dtype == object else ()
        if any(map(is_missing, labels)):
            raise ValueError("y has missing labels, such as None or NaN. Drop those rows.")
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError("y mixes strings and numbers. Convert the labels to one type.")
        check_finite(y, "y")
        # A few small integers are certainly classes, and the check would sort them twice.
        if not (y.dtype.kind in "biu" and len(y) and int(y.max()) - int(y.min()) < 10):
            check_classification_targets(y)
        return y

    def _fit_task(self, y: np.ndarray, weight: torch.Tensor, group: Group) -> Task:
        classes = np.unique(np.concatenate(group.gather(np.unique(y))))
        if self.objective is not None:
            # The few new rows of a fine-tuning may lack some of the reference's classes.
            known = getattr(getattr(self.objective, "reference", None), "classes_", classes)
            classes = known if np.isin(classes, known).all() else classes
        shares = np.bincount(np.searchsorted(classes, y), weight.numpy(), len(classes))
        shares = group.sum(torch.from_numpy(shares)).numpy()
        if len(classes) < 2:
            raise ValueError(
                f"A classifier needs two classes; y has one class, {classes.tolist()}."
            )
        _check_class_count(len(classes), int(group.total(len(y))), group.largest(len(y)))
        if self.objective is None and not shares.all():
            raise ValueError(
                f"The classes {classes[shares == 0].tolist()} have no row of positive weight, so "
                "their probability has no best value. Drop their rows, or give them weight."
            )
        logits = np.log(shares) if shares.all() else np.zeros(len(classes))
        baseline = np.diff(logits) if len(classes) == 2 else logits - logits.mean()
        return Classification(self._row_loss(len(classes)), baseline, 1.0, classes)

    def _row_loss(self, n_classes: int) -> RowLoss:
        if is_function(self.loss):
            return CallableLoss(self.loss)
        if isinstance(self.loss, str) and self.loss == "log_loss":
            return BinaryLogLoss() if n_classes == 2 else MultinomialLogLoss()
        raise ValueError(
            "loss must be 'log_loss' or a function (output, y) -> one loss per row; "
            f"got {self.loss!r}."
        )


def _check_class_count(n_classes: int, n_rows: int, largest_shard: float) -> None:
    if n_classes > max(n_rows / 2, 1000):
        raise ValueError(
            f"y has {n_classes:,} classes in {n_rows:,} rows, so it looks like an id or a "
            "measurement. Pass the column of labels, merge rare classes, or use the regressor."
        )
    if n_classes > 2 and n_classes * largest_shard > MOST_LOGITS:
        raise ValueError(
            f"{n_classes:,} classes on {largest_shard:,.0f} rows need too much memory: rows times "
            f"classes may be {MOST_LOGITS:,} at most. Merge rare classes, or use fewer rows."
        )
