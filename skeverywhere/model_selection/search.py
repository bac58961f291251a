"""Choosing `gamma` by cross-validation along a path: what the two CV estimators share."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import check_scoring
from sklearn.utils.parallel import Parallel, delayed

from skeverywhere._core.group import Group
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._estimators.callbacks import callback_task, with_callbacks
from skeverywhere._estimators.validation import check_bound
from skeverywhere._fitting.result import Result
from skeverywhere.metrics import tail_scorer
from skeverywhere.model_selection._inputs import Data, check_gammas, make_fitter

SEARCH_PARAMETERS = ("gammas", "cv", "scoring", "n_jobs")


class GammaSearch(BasePointwiseConstrained):
    """Replaces an estimator's `gamma` by a grid to choose from."""

    gammas: Any
    cv: Any
    scoring: Any
    n_jobs: int | None
    _searched: Callable[..., Any]  # The class without CV.

    @with_callbacks
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Score every gamma on every split, and fit the best on all rows.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw training rows.
        y : array-like of shape (n_samples,)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the fits and for the scorer.
        groups : array-like of shape (n_samples,), default=None
            Group labels for the splitter.

        Returns
        -------
        self
            The fitted estimator. If `fit` raises, an earlier fit stays whole.

        Raises
        ------
        InfeasibleToleranceError
            If the hard constraints are proved to conflict on all rows at the chosen gamma.
        """
        gammas = check_gammas(self.gammas, self.tolerance)
        check_bound(self.tolerance, 0.0)
        own = {
            name: getattr(self, name) for name in self._defaults() if name not in SEARCH_PARAMETERS
        }
        plain = self._searched(**own)
        scorer = self._scorer(plain)
        with callback_task(self, X, y, sample_weight) as callback:
            # Compiled first, so that bad input is named before any fit and in the user's row order.
            fitter = self._fitter(X, y, sample_weight, Group())
            # A frame of targets keeps its names, by which a tolerance may be given.
            targets = y if fitter.data.full.task.names else fitter.data.full.y
            data = Data.checked(self, fitter.data.full.X, targets, sample_weight)
            scores = Parallel(self.n_jobs)(
                delayed(_score_split)(plain, data, split, gammas, scorer)
                for split in data.splits(self, self.cv, groups)
            )
            results = _results(gammas, np.array(scores))
            index = int(results["rank_test_score"].argmin())
            gamma, score = float(gammas[index]), float(results["mean_test_score"][index])
            result = fitter.fit(self.tolerance, gamma, callback)
            if np.isnan(score):
                raise ValueError(
                    "No gamma has a score on every split: either the hard constraints conflict "
                    "there, or the scorer returned NaN. Add a finite gamma, or change scoring."
                )
            self.best_score_, self.cv_results_ = score, results
            plain.gamma = gamma
            self.best_estimator_ = plain._publish(result)
            self._publish(result)
        return self

    def _scorer(self, estimator: Any) -> Callable[..., float]:
        if self.scoring is None:
            return tail_scorer(side=getattr(estimator, "side", "both"))
        if not (isinstance(self.scoring, str) or callable(self.scoring)):
            raise ValueError(
                f"scoring must be one scorer's name, a callable or None; got {self.scoring!r}. For "
                "several, use GridSearchCV with refit=best_tail_within(...)."
            )
        return check_scoring(estimator, self.scoring)


def _score_split(
    estimator: Any,
    data: Data,
    split: tuple[np.ndarray, np.ndarray],
    gammas: np.ndarray,
    scorer: Callable[..., float],
) -> np.ndarray:
    """Return each gamma's score on one split, or NaN where it is infeasible."""
    train, test = (data.take(rows) for rows in split)
    weights = {} if test.sample_weight is None else {"sample_weight": test.sample_weight}
    fitter, _ = make_fitter(estimator, train)
    order, scores = np.argsort(gammas), np.full(len(gammas), np.nan)
    points = [(estimator.tolerance, gamma) for gamma in gammas[order].tolist()]
    for index, result in zip(order, fitter.path(points, reproducible=True), strict=True):
        if isinstance(result, Result):
            fitted = copy.copy(estimator)._publish(result)
            fitted.gamma = result.gamma
            scores[index] = scorer(fitted, test.X, test.y, **weights)
    return scores


def _results(gammas: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """Lay out scores of shape (n_splits, n_gammas) as `GridSearchCV` does."""
    means = scores.mean(axis=0)
    ranks = rankdata(np.where(np.isnan(means), np.inf, -means), method="min")
    return {
        "param_gamma": gammas,
        "params": [{"gamma": gamma} for gamma in gammas.tolist()],
        **{f"split{split}_test_score": row for split, row in enumerate(scores)},
        "mean_test_score": means,
        "std_test_score": scores.std(axis=0),
        "rank_test_score": ranks.astype(np.int32),
    }
