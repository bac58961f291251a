"""The estimators that choose their own `gamma`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from skeverywhere._estimators.classifier import PointwiseConstrainedClassifier
from skeverywhere._estimators.regressor import PointwiseConstrainedRegressor
from skeverywhere.box import Box
from skeverywhere.constraints import Constraint
from skeverywhere.model_selection._inputs import DEFAULT_GAMMAS
from skeverywhere.model_selection.search import GammaSearch
from skeverywhere.requirements import Requirement


class PointwiseConstrainedRegressorCV(GammaSearch, PointwiseConstrainedRegressor):
    """:class:`PointwiseConstrainedRegressor`, with `gamma` chosen by cross-validation.

    It chooses what `GridSearchCV` would. It is quicker, since the fits on a split share their
    preprocessing and the ordinary fit, and convex ones start one from another.

    Parameters
    ----------
    tolerance : default="auto"
        As in :class:`PointwiseConstrainedRegressor`. "auto" is found on each split anew.
    gammas : array-like of float, default=(0, 0.5, 1, 2, 5, 10, 20, 50)
        The candidates. One that is infeasible on a split scores NaN and ranks last.
    cv : int, splitter or iterable, default=None
        As in `GridSearchCV`. None means five folds.
    scoring : str or callable, default=None
        None means :func:`~skeverywhere.metrics.tail_scorer` on the estimator's `side`, since
        `score` favours `gamma=0`.
    n_jobs : int, default=None
        The number of splits to fit in parallel.
    tolerance_quantile, side, model, loss, alpha, fit_intercept, preprocessor
        As in :class:`PointwiseConstrainedRegressor`.
    objective, constraints, solver, tol, max_iter, device, random_state, verbose, domain
        As in :class:`PointwiseConstrainedRegressor`.

    Attributes
    ----------
    gamma_ : float
        The candidate with the best mean score.
    best_score_ : float
        That score.
    cv_results_ : dict
        The candidates and their test scores, under `GridSearchCV`'s keys.
    best_estimator_ : PointwiseConstrainedRegressor
        The fit on all rows at `gamma_`. Its attributes, such as `certificate_` and `dual_coef_`,
        are this estimator's too.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressorCV
    >>> X = np.random.default_rng(0).uniform(size=(300, 1))
    >>> model = PointwiseConstrainedRegressorCV(0.1, gammas=[0, 10], cv=3).fit(X, X[:, 0] ** 2)
    >>> model.gamma_, model.certificate_.status
    (10.0, 'optimal')
    """

    _searched = PointwiseConstrainedRegressor

    def __init__(
        self,
        tolerance: Any = "auto",
        gammas: Iterable[float] = DEFAULT_GAMMAS,
        *,
        cv: Any = None,
        scoring: Any = None,
        n_jobs: int | None = None,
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
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        domain: Box | None = None,
    ) -> None:
        self.tolerance = tolerance
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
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
        self.device = device
        self.random_state = random_state
        self.verbose = verbose
        self.domain = domain


class PointwiseConstrainedClassifierCV(GammaSearch, PointwiseConstrainedClassifier):
    """:class:`PointwiseConstrainedClassifier`, with `gamma` chosen by cross-validation.

    It chooses what `GridSearchCV` would. It is quicker, since the fits on a split share their
    preprocessing and the ordinary fit, and convex ones start one from another.

    Parameters
    ----------
    tolerance : default="auto"
        As in :class:`PointwiseConstrainedClassifier`. "auto" is found on each split anew.
    gammas, cv, scoring, n_jobs
        As in :class:`PointwiseConstrainedRegressorCV`. The five default folds are stratified.
    tolerance_quantile, model, loss, class_weight, alpha, fit_intercept, preprocessor, objective
        As in :class:`PointwiseConstrainedClassifier`.
    constraints, solver, tol, max_iter, device, random_state, verbose, domain
        As in :class:`PointwiseConstrainedClassifier`.

    Attributes
    ----------
    gamma_, best_score_, cv_results_
        As in :class:`PointwiseConstrainedRegressorCV`.
    best_estimator_ : PointwiseConstrainedClassifier
        The fit on all rows at `gamma_`. Its attributes, such as `certificate_` and `dual_coef_`,
        are this estimator's too.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from skeverywhere import PointwiseConstrainedClassifierCV
    >>> X, y = make_classification(300, 4, flip_y=0.1, random_state=0)
    >>> model = PointwiseConstrainedClassifierCV(gammas=[0, 10], cv=3).fit(X, y)
    >>> model.gamma_, model.certificate_.status
    (10.0, 'optimal')
    """

    _searched = PointwiseConstrainedClassifier

    def __init__(
        self,
        tolerance: Any = "auto",
        gammas: Iterable[float] = DEFAULT_GAMMAS,
        *,
        cv: Any = None,
        scoring: Any = None,
        n_jobs: int | None = None,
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
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        domain: Box | None = None,
    ) -> None:
        self.tolerance = tolerance
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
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
        self.device = device
        self.random_state = random_state
        self.verbose = verbose
        self.domain = domain
