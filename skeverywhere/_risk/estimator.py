"""The regressor that keeps a stated risk on new rows."""

import copy
import math
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.utils import Tags, column_or_1d, get_tags
from sklearn.utils.validation import check_is_fitted

from skeverywhere._core.certificate import Certificate
from skeverywhere._core.checks import check_number
from skeverywhere._core.sample import check_lengths
from skeverywhere._core.sklearn_private import num_samples
from skeverywhere._estimators.regressor import PointwiseConstrainedRegressor
from skeverywhere._estimators.validation import check_bound, draw_seed, required_targets
from skeverywhere._fitting.fitter import Fitter
from skeverywhere._fitting.result import Result
from skeverywhere._risk.shift import Miss, shifted_loss, shifted_result
from skeverywhere.box import Box
from skeverywhere.inspection.guarantees import (
    ViolationBound,
    binomial_bound,
    check_probability,
    held_out_rows_needed,
    violations_allowed,
)
from skeverywhere.model_selection._inputs import Data, check_estimator, make_fitter
from skeverywhere.tolerances import is_auto
from skeverywhere.verification import verify

SHARES = (1.0, 0.5, 0.0)  # Of the tolerance, at which candidates are fitted.
GAMMAS = (1.0, 3.0, 10.0, 30.0, 100.0)
REMARK = (
    "This model was fitted with tolerance={:.6g} and gamma={:g}, and then shifted by {:.6g}, so it "
    "is no optimum and has no multipliers. The shift was set on other rows: {}"
)


class RiskControlledRegressor(MetaEstimatorMixin, RegressorMixin, BaseEstimator):
    """An accurate regressor that misses on one side on at most a stated share of new rows.

    It sets aside about a third of the rows. On the others it chooses the error bound whose fit is
    the most accurate after the shift that it would need, and fits it. The rows set aside then give
    the shift, as in :func:`error_bound`, and play no other part.

    The promise holds for any model and any distribution, provided that the rows are independent
    draws from the distribution of future rows.

    Parameters
    ----------
    estimator : PointwiseConstrainedRegressor
        Its `tolerance` is a number T, and its `side` is "under" or "over". A row misses if its
        error on that side exceeds T. The candidates are an ordinary fit, and fits with tolerances
        T, T/2 and 0 at gammas from 1 to 100. A number as its `gamma` replaces those gammas and the
        ordinary fit, and 0 or `np.inf` leaves only T. Give it any step that learns from the rows as
        its `preprocessor`.
    risk : float, default=0.01
        The largest share of new rows that may miss, strictly between 0 and 1.
    confidence : float, default=0.95
        The probability, over the draw of the rows, that the fitted model keeps the risk.
    random_state : int, RandomState or None, default=None
        The seed of the split, and of an `estimator` that has none.

    Attributes
    ----------
    estimator_ : PointwiseConstrainedRegressor
        The chosen fit, before the shift. The promise is not about its predictions.
    shift_ : float
        What is added to its predictions, or to their log under a Poisson or gamma loss, before any
        clip by :class:`Bounded`. It is at least 0 for "under", and at most 0 for "over".
    shifted_estimator_ : PointwiseConstrainedRegressor
        The model that predicts, which :func:`audit`, :func:`verify` and the exports read. Its
        `certificate_` and `domain_` are this estimator's too, with every requirement decided anew.
    bound_ : ~skeverywhere.inspection.ViolationBound
        The promise, with the counts on the rows set aside. Its `upper_bound` is at most `risk`.

    See Also
    --------
    error_bound : An error that new rows will stay within, on one side or both, for any model.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import PointwiseConstrainedRegressor, RiskControlledRegressor
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(size=(3000, 1))
    >>> y = X[:, 0] * rng.exponential(size=3000)
    >>> base = PointwiseConstrainedRegressor(tolerance=1.0, side="under")
    >>> model = RiskControlledRegressor(base, risk=0.01, random_state=0).fit(X, y)
    >>> print(model.bound_)
    4 of 913 held-out rows violate (0.438%). With 95% confidence, at most 1% of new rows will.
    """

    def __init__(
        self,
        estimator: PointwiseConstrainedRegressor,
        *,
        risk: float = 0.01,
        confidence: float = 0.95,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.estimator = estimator
        self.risk = risk
        self.confidence = confidence
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Choose a fit, and shift it until it keeps the risk.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows, as `estimator` takes them. The defaults need 598 of them.
        y : array-like of shape (n_samples,)
            Targets.

        Returns
        -------
        self
            The fitted estimator. If `fit` raises, an earlier fit stays whole.

        Raises
        ------
        ValueError
            If there are too few rows, or if no shift keeps both the risk and the requirements.
        """
        risk = check_probability("risk", self.risk)
        confidence = check_probability("confidence", self.confidence)
        miss, estimator = _miss(self.estimator), clone(self.estimator)
        seed = draw_seed(self.random_state)
        if estimator.random_state is None and self.random_state is not None:
            estimator.random_state = seed
        y = estimator._targets().check(column_or_1d(required_targets(y, self), warn=True))
        check_lengths(num_samples(X), y)
        n_aside, n_allowed = _set_aside(len(y), risk, confidence)
        data, order = (
            Data.checked(self, X, y, None),
            np.random.default_rng(seed).permutation(len(y)),
        )
        aside, rest = order[:n_aside], order[n_aside:]

        point = _best_point(estimator, miss, data, rest, (n_allowed + 1) / (n_aside + 1))
        estimator.tolerance, estimator.gamma = point
        fitter, _ = make_fitter(estimator, data.take(np.sort(rest)))
        fit = estimator._publish(fitter.fit(*point))._result

        sample = fit.sample(*data.take(aside)[:2])
        shift = miss.least_shift(fit, sample, n_allowed)
        shifted = _shifted(estimator, fitter, shift, miss)
        n_missed = miss.n_missed(fit, shifted._result.function, sample)
        # Where rows tie at the shift, fewer miss than were allowed to, and that proves no more.
        upper = binomial_bound(n_allowed if shift else n_missed, n_aside, confidence)
        bound = ViolationBound(n_missed / n_aside, upper, confidence, n_missed, n_aside)
        certificate = shifted.certificate_
        remarks = *certificate._remarks, REMARK.format(*point, shift, bound)
        shifted._publish(
            replace(shifted._result, certificate=replace(certificate, _remarks=remarks))
        )

        self.estimator_, self.shifted_estimator_ = estimator, shifted
        self.shift_, self.bound_ = shift, bound
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets, with the shift.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        return self._model().predict(X)

    def _model(self) -> Any:
        check_is_fitted(self)
        return self.shifted_estimator_

    @property
    def certificate_(self) -> Certificate:
        """What is known of the shifted model, on its training rows and its domain."""
        return self._model().certificate_

    @property
    def domain_(self) -> Box:
        """The completed box, if the model or a constraint uses it."""
        return self._model().domain_

    @property
    def n_features_in_(self) -> int:
        """The number of raw columns."""
        return self._model().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the raw columns, if they had any."""
        return self._model().feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, PointwiseConstrainedRegressor):
            inner = get_tags(self.estimator)
            tags.input_tags = inner.input_tags
            tags.target_tags.positive_only = inner.target_tags.positive_only
        return tags


def _miss(estimator: Any) -> Miss:
    """Read what counts as a miss from an estimator, or say why it cannot be shifted."""
    if not (isinstance(estimator, PointwiseConstrainedRegressor) and hasattr(estimator, "gamma")):
        raise TypeError(
            f"estimator must be a PointwiseConstrainedRegressor; got {type(estimator).__name__}. "
            "That takes any other regressor as its model=, and any steps as its preprocessor=."
        )
    check_bound(estimator.tolerance, check_estimator(estimator).gamma)
    if estimator._targets().side == "both":
        raise ValueError(
            "A shift protects one side: give the estimator side='under' or side='over'. For "
            "side='both', use error_bound on held-out rows, or MAPIE for intervals."
        )
    if not isinstance(estimator.tolerance, Real):
        raise ValueError(
            "The estimator's tolerance must be a number: the error beyond which a row misses; got "
            f"{estimator.tolerance!r:.60}."
        )
    if not estimator.fit_intercept:
        raise ValueError("A shift is an intercept, so the estimator needs fit_intercept=True.")
    return Miss(check_number("The estimator's tolerance", estimator.tolerance), estimator.side)


def _set_aside(n_rows: int, risk: float, confidence: float) -> tuple[int, int]:
    """Return how many rows set the shift, and how many of them may miss."""
    least = held_out_rows_needed(risk, confidence)
    if n_rows < (needed := least + max(least, 4)):
        raise ValueError(
            f"A risk of {100 * risk:.12g}% with {100 * confidence:.12g}% confidence takes at least "
            f"{needed:,} rows: {least:,} to set the shift, and the others to fit. Got "
            f"n_samples={n_rows}. Add rows, raise risk or lower confidence."
        )
    n_aside = max(least, n_rows // 3)
    n_allowed = violations_allowed(n_aside, risk, confidence)
    # Rows that allow no further miss would only raise the shift, so they go to the fit.
    while binomial_bound(n_allowed, n_aside - 1, confidence) <= risk:
        n_aside -= 1
    return n_aside, n_allowed


def _best_point(
    estimator: Any, miss: Miss, data: Data, rows: np.ndarray, rate: float
) -> tuple[float, float]:
    """Return the tolerance and gamma whose fit is best, once shifted to miss at this rate."""
    if estimator.gamma in (0, math.inf):  # No bound, or a hard one, is what the user asked for.
        return miss.tolerance, float(estimator.gamma)
    gammas = GAMMAS if is_auto(estimator.gamma) else [float(estimator.gamma)]
    tolerances = [share * miss.tolerance for share in SHARES]
    points = [(miss.tolerance, 0.0)] * is_auto(estimator.gamma)
    points += dict.fromkeys(product(tolerances, gammas))
    train, test = map(data.take, np.split(rows, [len(rows) * 3 // 5]))
    n_allowed = min(max(round(rate * (len(test.y) + 1)), 1), len(test.y)) - 1
    fitter, _ = make_fitter(estimator, train)
    costs, sample = np.full(len(points), math.inf), None
    for position, fit in enumerate(fitter.path(points, reproducible=True)):
        if isinstance(fit, Result):
            sample = sample or fit.sample(test.X, test.y)
            shift = miss.least_shift(fit, sample, n_allowed)
            costs[position] = shifted_loss(fit, shift, sample)
            if not (shift or fit.gamma):  # A bound could beat the ordinary fit only by chance.
                break
    return points[np.argsort(costs, kind="stable")[0]]


def _shifted(estimator: Any, fitter: Fitter, shift: float, miss: Miss) -> Any:
    """Return a copy that predicts with the shift, unless that breaks what was required of it."""
    if math.isinf(shift):
        raise ValueError(
            f"No shift keeps the risk: too many targets lie more than {miss.tolerance:g} beyond "
            "what Bounded lets the model predict. Loosen Bounded, or raise the tolerance or risk."
        )
    shifted, fit, before = copy.copy(estimator), estimator._result, estimator.certificate_
    shifted.tolerance = miss.tolerance
    shifted._publish(shifted_result(fitter, fit, shift, miss.tolerance, before.verdicts))
    if shift and fitter.spec.requirements:
        verdicts = {name: verify(shifted, each) for name, each in fitter.spec.requirements.items()}
        shifted._publish(shifted_result(fitter, fit, shift, miss.tolerance, verdicts))
    soft = {check.name for check in before._checks if not check.hard}
    after = shifted.certificate_
    if broken := [name for name in after.failed if name not in {*soft, *before.failed}]:
        raise ValueError(
            f"Keeping the risk takes a shift of {shift:.4g}, which breaks {broken}. Loosen "
            "those, or raise the tolerance or risk. Where Bounded clips the shifted model "
            "inside the domain, it is flat there, which a Slope or a curvature may forbid."
        )
    return shifted
