"""Objectives other than the mean loss."""

import copy
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch

from skeverywhere._core.checks import check_choice
from skeverywhere._core.losses.residual import AbsoluteError
from skeverywhere._core.parameters import Configurable
from skeverywhere._core.problem import Term
from skeverywhere._core.rows import CPU, numeric_rows
from skeverywhere._core.sample import Sample

__all__ = ["StayClose", "TotalVariation"]


class Objective(Configurable, ABC):
    """What a fit minimises, which compiles to a term."""

    @abstractmethod
    def _term(self, train: Sample) -> Term: ...


class StayClose(Objective):
    """Move as little as possible from a fitted model, while meeting the requirements.

    The objective is the mean squared distance to the reference's predictions, or the mean KL
    divergence from its probabilities. With `loss="poisson"` or `"gamma"` it is that loss, with the
    reference's predictions as targets. The rows given to `fit` then count only through
    `tolerance` and the constraints.

    Parameters
    ----------
    reference : fitted estimator
        Any model with `predict`, or `predict_proba` for a classifier, that reads raw rows.
    X : array-like or DataFrame, default=None
        The raw rows on which to stay close. By default, the training rows. A `preprocessor` is
        fitted on these too, and they set a kernel's length scale.
    kl : {"forward", "reverse"}, default="forward"
        For classifiers. "forward" is KL(reference‖model), which is convex, so that a linear fit is
        certified. "reverse" is KL(model‖reference), which is not.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import PointwiseConstrainedRegressor, StayClose
    >>> X = np.arange(10.0)[:, None]
    >>> old = LinearRegression().fit(X, X[:, 0])
    >>> model = PointwiseConstrainedRegressor(0.5, np.inf, objective=StayClose(old, X))
    >>> model.fit([[20.0]], [22.0]).predict([[20.0]]).round(3)
    array([21.5])
    """

    def __init__(self, reference: Any, X: Any = None, *, kl: str = "forward") -> None:
        self.reference = reference
        self.X = X
        self.kl = kl

    def __sklearn_clone__(self) -> Self:
        """Share the reference with the clone, which would otherwise unfit it."""
        return copy.copy(self)

    def _term(self, train: Sample) -> Term:
        check_choice("kl", self.kl, ["forward", "reverse"])
        if not (hasattr(self.reference, "predict") or hasattr(self.reference, "predict_proba")):
            raise ValueError(f"reference must be a fitted estimator; got {self.reference!r}.")
        sample = train if self.X is None else train.other(self.X)
        loss, target = train.task.closeness(self.reference, sample.X, self.kl)
        return Term(((1.0, sample.rows),), loss, target, sample.weight, cost=1.0)


class TotalVariation(Objective):
    """Minimise ``Σ |f(next) − f(previous)| / n`` over the training rows, sorted by their input.

    The raw rows must have one numeric column; expand it with `preprocessor=`. With weights, n is
    their sum. With `loss="poisson"` or `"gamma"`, f is the log of the prediction.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, TotalVariation
    >>> model = PointwiseConstrainedRegressor(0.5, np.inf, objective=TotalVariation())
    >>> model.fit([[0], [1], [2]], [0, 1, 2]).predict([[0], [2]]).round(4)
    array([0.5, 1.5])
    """

    def _term(self, train: Sample) -> Term:
        if np.shape(train.X)[1:] != (1,) or len(train) < 2:
            raise ValueError(
                "TotalVariation needs one input column and at least two rows; got shape "
                f"{np.shape(train.X)}. Pass the column itself, and expand it with preprocessor=."
            )
        if train.task.n_outputs > 1 or train.group.size > 1:
            raise ValueError("TotalVariation needs one output, and all rows in one process.")
        column = numeric_rows(train.X).take(slice(None), CPU)[:, 0]
        order = np.argsort(column.numpy(), kind="stable")
        inputs = ((1.0, train.rows.subset(order[1:])), (-1.0, train.rows.subset(order[:-1])))
        zeros = torch.zeros(len(order) - 1, 1, dtype=torch.float64)
        weight = torch.full_like(zeros[:, 0], 1 / train.total_weight)
        return Term(inputs, AbsoluteError(), zeros, weight, cost=1.0)
