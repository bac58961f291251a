"""Losses that take a parameter."""

from skeverywhere._core.parameters import Configurable

__all__ = ["Huber", "Quantile"]


class Huber(Configurable):
    """The Huber loss: r² up to ``|r| = delta``, and ``2·delta·|r| − delta²`` beyond.

    Parameters
    ----------
    delta : float, default=1.0
        Where the loss turns from quadratic to linear, in the target's units.

    Examples
    --------
    >>> from skeverywhere import Huber, PointwiseConstrainedRegressor
    >>> model = PointwiseConstrainedRegressor(loss=Huber(0.5))
    >>> model.fit([[0], [1], [2], [3]], [0, 1, 2, 9]).certificate_.status
    'optimal'
    """

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = delta


class Quantile(Configurable):
    """The pinball loss, whose best prediction is a quantile of the target.

    It is ``level·(y − prediction)`` for a prediction that is too low, and
    ``(1 − level)·(prediction − y)`` for one that is too high. The tolerance still bounds
    ``|y − prediction|``. By default there is none, since it would pull the fit off the quantile.

    Parameters
    ----------
    level : float, default=0.5
        The share of the targets that should lie below the prediction, strictly between 0 and 1.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedRegressor, Quantile
    >>> model = PointwiseConstrainedRegressor(None, loss=Quantile(0.7))
    >>> model.fit([[0]] * 5, [1, 2, 3, 4, 5]).predict([[0]]).round(4)
    array([4.])
    """

    def __init__(self, level: float = 0.5) -> None:
        self.level = level
