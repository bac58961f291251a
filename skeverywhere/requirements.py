"""Requirements that must hold at every point of a domain."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit, logit
from sklearn.base import clone

from skeverywhere._core.checks import check_number, is_function
from skeverywhere._core.claim import Claim
from skeverywhere._core.digits import EPS
from skeverywhere._core.link import IDENTITY, Link
from skeverywhere._core.parameters import Configurable
from skeverywhere._table.domain import Domain
from skeverywhere.tolerances import Relative, is_smallest

__all__ = ["Approximates", "Bounded", "Concave", "Convex", "Decreasing", "Increasing", "Slope"]


class Requirement(Configurable, ABC):
    """A range for a derivative of the model, at every point of the domain."""

    _order: ClassVar[int]
    column: Any
    label: Any
    _link = IDENTITY

    def _under(self, link: Link) -> Self:
        """Return the requirement for a regressor whose outputs go through this link."""
        linked = copy.copy(self)
        linked._link = link
        return linked

    @abstractmethod
    def _range(self) -> tuple[float, float]:
        """Return the checked range, in the user's units. An absent end is infinite."""

    def _claims(self, domain: Domain, labels: Sequence[Any], n_outputs: int) -> list[Claim]:
        """State the requirement for a model with these classes, or none, and outputs."""
        return [claim for _, claim in self._signed_claims(domain, labels, n_outputs)]

    def _signed_claims(
        self, domain: Domain, labels: Sequence[Any], n_outputs: int
    ) -> list[tuple[int, Claim]]:
        """Return each claim after its side of the range: −1 for the lower, and 1 for the upper."""
        lower, upper = self._limits(labels)
        directions = self._directions(list(labels), n_outputs)
        axis = self._axis(domain) if self._order else None
        if domain.is_too_short(axis, self._order):
            return []
        return [
            (sign, Claim(sign * weights + 0.0, axis, self._order, sign * limit + 0.0))
            for sign, limit in ((-1, lower), (1, upper))
            if math.isfinite(limit)
            for weights in directions
        ]

    def _limits(self, labels: Sequence[Any]) -> tuple[float, float]:
        """Return the range in the units of the model's outputs."""
        return self._range()

    def _in_own_units(self, value: float, labels: Sequence[Any]) -> float:
        """Convert from the units of the model's outputs."""
        return value

    def _rate(self, claim: Claim, labels: Sequence[Any]) -> float:
        """Return how far the user's limit moves for a unit of the claim's."""
        return 1.0

    def _record(self) -> Self:
        """Return what a result keeps of it, to say what its verdict is about."""
        return self

    def _axis(self, domain: Domain) -> int:
        j = domain.axis(self.column)
        if not domain.axes[j].ordered:
            raise ValueError(
                f"{type(self).__name__} needs a column with an order, and the labels of "
                f"{domain.axes[j].key!r} have none. Make it an ordered categorical (in pandas, "
                "CategoricalDtype(categories, ordered=True); in polars, an Enum), or numbers."
            )
        return j

    def _label_position(self, labels: Sequence[Any]) -> int:
        if self.label is None and len(labels) == 2:
            return 1
        if self.label not in labels:
            raise ValueError(
                f"{type(self).__name__} needs the class that it is about: pass label=, one of "
                f"{labels}; got {self.label!r}."
            )
        return labels.index(self.label)

    def _directions(self, labels: Sequence[Any], n_outputs: int) -> np.ndarray:
        """Return the combinations of outputs that the range applies to, one in each row."""
        outputs = np.eye(n_outputs)
        if not labels:
            if self.label is not None:
                raise ValueError(f"In regression, {type(self).__name__} takes no label.")
            return outputs
        k = self._label_position(labels)
        if n_outputs == 1:
            return outputs if k else -outputs
        return outputs[k] - np.delete(outputs, k, axis=0)


class _Sign(Requirement):
    """A derivative along a column keeps one sign."""

    _sign: ClassVar[int]

    def __init__(self, column: Any, *, label: Any = None) -> None:
        self.column = column
        self.label = label

    def _range(self) -> tuple[float, float]:
        return (0.0, math.inf) if self._sign > 0 else (-math.inf, 0.0)


class Increasing(_Sign):
    """Require that f never falls along a column, whatever the other columns hold.

    f is the prediction before any link, such as a logit or a log mean; with several targets, each
    of them. Nothing is required where the column itself is missing.

    Parameters
    ----------
    column : str or int
        The name or position of a raw column of numbers, booleans or ordered categories.
    label : class label, default=None
        The class whose probability must not fall; with two classes, the second by default. With
        more, f is the lead of its logit over each other class's, as in :class:`Monotonic`.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import Box, Increasing, verify
    >>> model = LinearRegression().fit([[0], [1]], [3, 1])
    >>> verify(model, Increasing(0), Box({0: (0, 1)})).status
    'refuted'
    """

    _order, _sign = 1, 1


class Decreasing(_Sign):
    """Require that f never rises along a column, whatever the other columns hold.

    Parameters
    ----------
    column : str or int
        As in :class:`Increasing`, which also says what f is.
    label : class label, default=None
        The class whose probability must not rise, as in :class:`Increasing`.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import Box, Decreasing, verify
    >>> model = LinearRegression().fit([[0], [1]], [1, 3])
    >>> round(verify(model, Decreasing(0), Box({0: (0, 1)})).worst, 6)
    2.0
    """

    _order, _sign = 1, -1


class Convex(_Sign):
    """Require that f is convex along a column, whatever the other columns hold.

    This says nothing of directions that change several columns at once.

    Parameters
    ----------
    column : str or int
        As in :class:`Increasing`, which also says what f is. Neighbouring categories of the
        domain are one unit apart.
    label : class label, default=None
        The class that f is about, as in :class:`Increasing`.

    Examples
    --------
    >>> from sklearn.svm import SVR
    >>> from skeverywhere import Box, Convex, verify
    >>> hill = SVR().fit([[0], [1], [2]], [0, 1, 0])
    >>> verify(hill, Convex(0), Box({0: (0, 2)})).rows.shape
    (3, 1)
    """

    _order, _sign = 2, 1


class Concave(_Sign):
    """Require that f is concave along a column, whatever the other columns hold.

    Parameters
    ----------
    column : str or int
        As in :class:`Convex`.
    label : class label, default=None
        The class that f is about, as in :class:`Increasing`.

    Examples
    --------
    >>> from sklearn.svm import SVR
    >>> from skeverywhere import Box, Concave, verify
    >>> valley = SVR().fit([[0], [1], [2]], [1, 0, 1])
    >>> verify(valley, Concave(0), Box({0: (0, 2)})).status
    'refuted'
    """

    _order, _sign = 2, -1


class Slope(Requirement):
    """Require lower ≤ ∂f/∂column ≤ upper, whatever the other columns hold.

    Parameters
    ----------
    column : str or int
        As in :class:`Increasing`, which also says what f is. Neighbouring categories of the
        domain are one unit apart.
    lower, upper : float, default=None
        The range, in units of f for one raw unit of the column. At least one is needed.
    label : class label, default=None
        The class that f is about, as in :class:`Increasing`.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import Box, Slope, verify
    >>> model = LinearRegression().fit([[0], [1]], [1, 3])
    >>> verify(model, Slope(0, upper=1.5), Box({0: (0, 1)}))
    refuted: the slope along column 0 is 2 between ... and ..., above 1.5
    """

    _order = 1

    def __init__(
        self,
        column: Any,
        lower: float | None = None,
        upper: float | None = None,
        *,
        label: Any = None,
    ) -> None:
        self.column = column
        self.lower = lower
        self.upper = upper
        self.label = label

    def _range(self) -> tuple[float, float]:
        return _checked_range("Slope", self.lower, self.upper)


class Bounded(Requirement):
    """Require lower ≤ prediction ≤ upper; for a classifier, on the probability of a class.

    Parameters
    ----------
    lower, upper : float, default=None
        The range. At least one is needed. With several targets, it applies to each.
    label : class label, default=None
        The class whose probability is bounded; with two classes, the second by default. A fit
        takes two classes only. With more, :func:`verify` searches every class by default.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import Bounded, Box, verify
    >>> model = LinearRegression().fit([[0], [1]], [3, 1])
    >>> verify(model, Bounded(lower=0), Box({0: (0, 2)})).rows
    array([[2.]])
    """

    _order = 0

    def __init__(
        self, lower: float | None = None, upper: float | None = None, *, label: Any = None
    ) -> None:
        self.lower = lower
        self.upper = upper
        self.label = label

    def _range(self) -> tuple[float, float]:
        return _checked_range("Bounded", self.lower, self.upper)

    def _probabilities(self) -> tuple[float, float]:
        lower, upper = self._range()
        if any(math.isfinite(end) and not 0 <= end <= 1 for end in (lower, upper)):
            raise ValueError(f"For a classifier, {self!r} needs probabilities, from 0 to 1.")
        return max(lower, 0.0), min(upper, 1.0)

    def _limits(self, labels: Sequence[Any]) -> tuple[float, float]:
        if not len(labels):
            lower, upper = self._range()
            low, high = float(self._link.inner(lower, 1)), float(self._link.inner(upper, -1))
            if low > high or high == -math.inf:
                raise ValueError(f"{self!r} leaves no room for a positive mean. Widen the range.")
            return low, high
        if len(labels) > 2:
            raise ValueError(
                "With more than two classes, a fit cannot impose Bounded. Fit one class against "
                "the rest, or search the fitted model's probabilities with verify."
            )
        lower, upper = self._probabilities()
        low = _inner_logit(lower, 1) if lower > 0 else -math.inf
        high = _inner_logit(upper, -1) if upper < 1 else math.inf
        if not low < high:
            raise ValueError(f"{self!r} leaves no room for a probability. Widen the range.")
        return low, high

    def _in_own_units(self, value: float, labels: Sequence[Any]) -> float:
        return float(expit(value) if len(labels) else self._link.predictions(value))

    def _rate(self, claim: Claim, labels: Sequence[Any]) -> float:
        if self._link is not IDENTITY:
            return math.exp(claim.limit * claim.weights.sum())
        return float(expit(claim.limit) * expit(-claim.limit)) if len(labels) else 1.0


class Approximates(Requirement):
    """Require ``|prediction − function(x)|`` ≤ tolerance; for a classifier, of the second class.

    A classifier's prediction is a probability here. The function is a black box, so the verdict is
    at best "searched". Its `worst` is the largest error found, in the tolerance's units, and its
    `rows` say where. :func:`approximate` needs no training rows.

    Parameters
    ----------
    function : callable
        From raw rows to one finite number for each, such as a simulator or a model's `predict`.
        It is called on batches, only inside the domain, and never twice on a row in one fit.
    tolerance : float, Relative or "smallest"
        The largest acceptable error. "smallest" and ``Relative("smallest")`` ask for one within 1%
        of the least that a linear, spline, polynomial or kernel regressor can reach.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skeverywhere import Approximates, Box, verify
    >>> line = LinearRegression().fit([[0], [1]], [0, 1])
    >>> verdict = verify(line, Approximates(lambda X: X[:, 0] ** 2, 0.1), Box({0: (0, 1)}))
    >>> verdict.status, round(verdict.worst, 6)
    ('refuted', 0.25)
    """

    _order, label = 0, None

    def __init__(self, function: Callable[[Any], Any], tolerance: Any) -> None:
        self.function = function
        self.tolerance = tolerance

    def _range(self) -> tuple[float, float]:
        """Return the range of the error. Its end is NaN where the fit is to find it."""
        if not is_function(self.function):
            raise ValueError(
                "function must be callable, from rows to one number for each; got "
                f"{self.function!r:.60}. For a fitted model, pass its predict."
            )
        if is_smallest(self.tolerance):
            return 0.0, math.nan
        if isinstance(self.tolerance, Relative):
            return 0.0, check_number("The fraction", self.tolerance.fraction, positive=True)
        name = "tolerance, unless Relative or 'smallest',"
        return 0.0, check_number(name, self.tolerance, positive=True)

    def _scales(self, values: np.ndarray) -> np.ndarray:
        """Return the unit of the error at each of the function's values."""
        if not isinstance(self.tolerance, Relative):
            return np.ones_like(values)
        if is_smallest(self.tolerance):
            return np.abs(values)
        return self.tolerance(None, values) / self.tolerance.fraction

    def _signed_claims(
        self, domain: Domain, labels: Sequence[Any], n_outputs: int
    ) -> list[tuple[int, Claim]]:
        self._range()
        if n_outputs > 1:
            raise ValueError("Approximates needs a model of one target, or of two classes.")
        return []

    def __sklearn_clone__(self) -> Self:
        """Share the function, which may hold a whole simulator."""
        return type(self)(self.function, clone(self.tolerance, safe=False))

    def _record(self) -> Self:
        """Keep only the function's name, so that a model can be stored without it."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return clone(self).set_params(function=name)


def _inner_logit(probability: float, inwards: int) -> float:
    """Return a logit so far inside that its probability complies, however that is rounded."""
    if not 0 < probability < 1:
        return inwards * math.inf
    # The exponential of a rounded log probability has a relative error that grows with the log.
    margin = 16 * EPS * (1 - math.log(probability))
    value = float(logit(min(probability * (1 + inwards * margin), 1.0)))
    return value + inwards * 16 * EPS * (1 + abs(value))


def _checked_range(name: str, lower: Any, upper: Any) -> tuple[float, float]:
    ends = []
    for side, end, absent in (("lower", lower, -math.inf), ("upper", upper, math.inf)):
        end = absent if end is None else end
        is_number = isinstance(end, Real) and not isinstance(end, bool)
        if not is_number or not (math.isfinite(end) or end == absent):
            raise ValueError(f"{side} of {name} must be a finite number or None; got {end!r}.")
        ends.append(float(end))
    if not any(map(math.isfinite, ends)):
        raise ValueError(f"{name} needs lower, upper or both.")
    if ends[0] > ends[1]:
        raise ValueError(f"{name} has lower={lower!r} above upper={upper!r}.")
    return ends[0], ends[1]
