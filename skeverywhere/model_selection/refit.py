"""A rule by which a search trades a little mean loss for a better tail."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from skeverywhere._core.checks import check_number


def best_tail_within(
    percent: float, *, mean: str = "mean", tail: str = "tail"
) -> Callable[[Mapping[str, Any]], int]:
    """Return a `refit=` rule: the best tail among the candidates whose mean loss is near the best.

    Parameters
    ----------
    percent : float
        How far a candidate's mean score may fall below the best, in percent of the best's size.
    mean, tail : str, default="mean" and "tail"
        The keys of the two scorers in the search's `scoring` dict.

    Returns
    -------
    callable
        Takes `cv_results_`, and returns the position of the chosen candidate. A candidate whose
        fit failed is never chosen, and of equal ones the first is.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from skeverywhere.metrics import tail_scorer
    >>> from skeverywhere.model_selection import best_tail_within
    >>> scoring = {"mean": "neg_mean_squared_error", "tail": tail_scorer()}
    >>> search = GridSearchCV(
    ...     Ridge(), {"alpha": [0.1, 10]}, scoring=scoring, refit=best_tail_within(2)
    ... )
    >>> search.fit(*load_diabetes(return_X_y=True)).best_params_
    {'alpha': 0.1}
    """
    percent = check_number("percent", percent)
    return _Rule(_best_tail_within, percent=percent, mean=mean, tail=tail)


class _Rule(partial[int]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Store the public function that made it."""
        return partial(best_tail_within, **self.keywords), ()


def _best_tail_within(results: Mapping[str, Any], *, percent: float, mean: str, tail: str) -> int:
    means, tails = _scores(results, mean), _scores(results, tail)
    scored = np.flatnonzero(np.isfinite(means) & ~np.isnan(tails))
    if not len(scored):
        raise ValueError("No candidate has both scores. Set error_score='raise' to see why.")
    best = means[scored].max()
    near = scored[means[scored] >= best - percent / 100 * abs(best)]
    return int(near[tails[near].argmax()])


def _scores(results: Mapping[str, Any], name: str) -> np.ndarray:
    if f"mean_test_{name}" not in results:
        raise ValueError(
            f"The search has no scorer named {name!r}. Give it two, as in scoring="
            "{'mean': 'neg_log_loss', 'tail': tail_scorer()}, or name yours in mean= and tail=."
        )
    return np.asarray(results[f"mean_test_{name}"], dtype=np.float64)
