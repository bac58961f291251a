"""Losses that take a parameter."""

from skeverywhere._core.parameters import Configurable

__all__ = ["Huber"]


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
