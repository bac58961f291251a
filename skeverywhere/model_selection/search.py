"""Choosing `gamma` by cross-validation along a path: what the two CV estimators share."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import check_scoring
from sklearn.utils.parallel import Parallel, delayed

from skeverywhere._core.group import Group
from skeverywhere._estimators.base import BasePointwiseConstrained
from skeverywhere._estimators.callbacks import callback_task, with_callbacks
from skeverywhere._estimators.training import Training
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.metrics import tail_scorer
from skeverywhere.model_selection._inputs import Data, check_gammas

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
        gammas = check_gammas(self.gammas)
        own = self.get_params(deep=False)
        plain = self._searched(**{k: v for k, v in own.items() if k not in SEARCH_PARAMETERS})
        scorer = self._scorer(plain)
        with callback_task(self, X, y, sample_weight) as notify:
            # Compiled first, so that bad input is named before any fit and in the user's row order.
            training = Training(plain, X, y, sample_weight, Group())
            data = Data.checked(self, training.full.X, training.full.y, sample_weight)
            scores = Parallel(self.n_jobs)(
                delayed(_score_split)(plain, data, split, gammas, scorer)
                for split in data.splits(self, self.cv, groups)
            )
            results = _results(gammas, np.array(scores))
            index = int(results["rank_test_score"].argmin())
            gamma, score = float(gammas[index]), float(results["mean_test_score"][index])
            best, _ = plain._fit_point(training, self.tolerance, gamma, None, notify)
            if np.isnan(score):
                raise ValueError(
                    "No gamma has a score on every split: either the hard constraints conflict "
                    "there, or the scorer returned NaN. Add a finite gamma, or change scoring."
                )
            self.__dict__.pop("feature_names_in_", None)
            self.__dict__.update(
                {key: value for key, value in vars(best).items() if key not in vars(plain)},
                gamma_=gamma,
                best_score_=score,
                best_estimator_=best,
                cv_results_=results,
            )
        return self

    def _scorer(self, estimator: Any) -> Callable[..., float]:
        if self.scoring is None:
            return tail_scorer()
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
    training, start = Training(estimator, *train, Group()), None
    scores = np.full(len(gammas), np.nan)
    for index in np.argsort(gammas):
        try:
            fitted, solution = estimator._fit_point(
                training, estimator.tolerance, float(gammas[index]), start
            )
        except InfeasibleToleranceError:
            continue
        # Only an optimal fit ends in the same place from any start, as the final fit must.
        start = solution if fitted.certificate_.status == "optimal" else None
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
