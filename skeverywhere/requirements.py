"""Requirements that must hold at every point of a domain."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from skeverywhere._core.checks import check_number, is_function
from skeverywhere._core.parameters import Configurable
from skeverywhere._table.domain import Domain
from skeverywhere._verify.probes.base import Probe
from skeverywhere._verify.probes.derivative import Derivative, Value
from skeverywhere._verify.probes.residual import Residual
from skeverywhere._verify.probes.swap import Swap
from skeverywhere._verify.response import Quantity, Response
from skeverywhere.tolerances import Relative, is_smallest

__all__ = [
    "Approximates",
    "Bounded",
    "Concave",
    "Convex",
    "Decreasing",
    "Increasing",
    "Indifferent",
    "Slope",
]


class Requirement(Configurable, ABC):
    """Something that must hold at every point of the domain. It states itself as probes."""

    label: Any = None
    _is_linked = False  # Whether it is about predictions and probabilities, or else about f.

    @abstractmethod
    def _ask(self, domain: Domain, response: Response) -> list[Probe]:
        """Check the parameters, and return the probes."""

    def _probes(self, domain: Domain, response: Response) -> list[Probe]:
        """State the requirement for a model with these outputs."""
        probes = self._ask(domain, response)
        about = self._about(response)
        for probe in probes:
            probe.about = about
        return probes

    def _quantities(self, response: Response) -> list[Quantity]:
        return response.quantities(self.label, type(self).__name__)

    def _about(self, response: Response) -> str:
        return response.about(self.label, type(self).__name__, linked=self._is_linked)

    def _statement(self, domain: Domain, response: Response) -> str:
        """Say what it asks in plain words, or nothing if it has nothing to ask."""
        probes = [] if self._is_record else self._probes(domain, response)
        return ", and ".join(dict.fromkeys(probe.statement(response) for probe in probes))

    def _record(self) -> Self:
        """Return what a result keeps of it, to say what its verdict is about."""
        return self

    @property
    def _is_record(self) -> bool:
        """Whether it is a record that lacks a part, and so can no longer be asked."""
        return False


class _Shape(Requirement):
    """A range for a derivative of f along a column."""

    _order: ClassVar[int]
    column: Any

    @abstractmethod
    def _range(self) -> tuple[float, float]:
        """Return the checked range. An absent end is infinite."""

    def _ask(self, domain: Domain, response: Response) -> list[Probe]:
        ends = _ends(*self._range())
        if response.labels:  # A shape is that of one class, even among probabilities.
            response.position(self.label, type(self).__name__)
        quantities = response.quantities(self.label, type(self).__name__)
        j = domain.axis(self.column)
        if not domain.axes[j].ordered:
            raise ValueError(
                f"{type(self).__name__} needs a column with an order, and the labels of "
                f"{domain.axes[j].key!r} have none. Make it an ordered categorical (in pandas, "
                "CategoricalDtype(categories, ordered=True); in polars, an Enum), or numbers."
            )
        if domain.is_too_short(j, self._order):
            return []
        noun = response.noun(linked=False)
        return [
            Derivative(domain, q, noun, *end, j, self._order) for end in ends for q in quantities
        ]


class _Sign(_Shape):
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
    of them. Nothing is required where the column itself is missing. A model that is fitted under it
    keeps it beyond the domain too.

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


class Slope(_Shape):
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

    A model that is fitted under it is clipped to the range, and so keeps it beyond the domain too.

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

    _is_linked = True

    def __init__(
        self, lower: float | None = None, upper: float | None = None, *, label: Any = None
    ) -> None:
        self.lower = lower
        self.upper = upper
        self.label = label

    def _range(self) -> tuple[float, float]:
        return _checked_range("Bounded", self.lower, self.upper)

    def _ask(self, domain: Domain, response: Response) -> list[Probe]:
        (lower, upper), link, noun = self._range(), response.link, response.noun(linked=True)
        if response.labels:
            if any(math.isfinite(end) and not 0 <= end <= 1 for end in (lower, upper)):
                raise ValueError(f"For a classifier, {self!r} needs probabilities, from 0 to 1.")
            if len(response.labels) > 2 and not response.are_probabilities:
                raise ValueError(
                    "With more than two classes, a fit cannot impose Bounded. Fit one class "
                    "against the rest, or search the fitted model's probabilities with verify."
                )
        low, high = link.inner(lower, 1), link.inner(upper, -1)
        if not link.is_identity and not low < high:
            what = "probability" if response.labels else "positive mean"
            raise ValueError(f"{self!r} leaves no room for a {what}. Widen the range.")
        quantities = response.quantities(self.label, "Bounded")
        probes = (
            Value(domain, q, noun, *end, link=link)
            for end in _ends(lower, upper)
            for q in quantities
        )
        # An end that the link cannot pass asks for nothing.
        return [probe for probe in probes if math.isfinite(probe.limit)]


class Indifferent(Requirement):
    """Require that changing only some columns moves f by at most a tolerance.

    They may change to any values in the domain, missing ones included, whatever the other columns
    hold. It does not limit what other columns reveal of these.

    A fit at tolerance 0 leaves the columns out of any model. A linear, spline or boosted model can
    also be fitted at a larger one.

    Parameters
    ----------
    columns : str, int or list of them
        The names or positions of raw columns of any kind, which may all change at once.
    tolerance : float, default=0
        In units of f, which is the prediction before any link, such as a logit or a log mean.
    label : class label, default=None
        With more than two classes, the one whose lead over each other class is limited. By default
        that of every class is.

    Examples
    --------
    >>> from sklearn.svm import SVR
    >>> from skeverywhere import Box, Indifferent, verify
    >>> model = SVR(kernel="linear", C=100).fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 2, 3])
    >>> verdict = verify(model, Indifferent(1, 0.5), Box({0: (0, 1), 1: {0, 1}}))
    >>> verdict.status, verdict.rows[:, 1]
    ('refuted', array([0., 1.]))
    """

    def __init__(self, columns: Any, tolerance: float = 0, *, label: Any = None) -> None:
        self.columns = columns
        self.tolerance = tolerance
        self.label = label

    def _range(self) -> tuple[float, float]:
        return 0.0, check_number("The tolerance of Indifferent", self.tolerance)

    def _axes(self, domain: Domain) -> tuple[int, ...]:
        is_one = isinstance(self.columns, str) or not isinstance(self.columns, Iterable)
        if not (axes := set(map(domain.axis, [self.columns] if is_one else self.columns))):
            raise ValueError("Indifferent needs at least one column.")
        return tuple(sorted(axes))

    def _is_about_all(self, response: Response) -> bool:
        """Say whether it limits every lead. Probabilities are limited one by one instead."""
        return self.label is None and len(response.labels) > 2 and not response.are_probabilities

    def _about(self, response: Response) -> str:
        if self._is_about_all(response):
            return f"the {response.score} of each class against each other class"
        return super()._about(response)

    def _quantities(self, response: Response) -> list[Quantity]:
        if not self._is_about_all(response):
            return super()._quantities(response)
        # A swap goes both ways, so each pair is needed once.
        leads = (response.quantities(label, "Indifferent") for label in response.labels)
        return [each for k, rivals in enumerate(leads) for each in rivals[k:]]

    def _ask(self, domain: Domain, response: Response) -> list[Probe]:
        limit, axes, noun = self._range()[1], self._axes(domain), response.noun(linked=False)
        quantities = self._quantities(response)
        if all(domain.is_too_short(j, 1) and not domain.axes[j].missing for j in axes):
            return []
        return [Swap(domain, quantity, noun, axes, limit) for quantity in quantities]


class Approximates(Requirement):
    """Require ``|prediction − function(x)|`` ≤ tolerance; for a classifier, of the second class.

    A classifier's prediction is a probability here. The verdict can be "proved" if the function is
    a NumPy formula (see :ref:`approximation`), or the `predict` of a sum of trees or a line.
    Its `worst` is the largest error found, in the tolerance's units, and its `rows` say where.
    :func:`approximate` needs no training rows.

    Parameters
    ----------
    function : callable
        From raw rows to one finite number for each, such as a simulator or a model's `predict`.
        It is called on batches, only inside the domain, and never twice on a row in one fit. To
        read its formula, it is called once on a placeholder, and any error from that is ignored.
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

    _is_linked = True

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

    def _ask(self, domain: Domain, response: Response) -> list[Probe]:
        limit = self._range()[1]
        if len(response.labels) > 2 or (response.n_outputs > 1 and not response.labels):
            raise ValueError("Approximates needs a model of one target, or of two classes.")
        (quantity,) = response.quantities(None, "Approximates")
        scales = self._scales if isinstance(self.tolerance, Relative) else None
        return [Residual(domain, quantity.weights, response.link, self.function, limit, scales)]

    def __sklearn_clone__(self) -> Self:
        """Share the function, which may hold a whole simulator."""
        return type(self)(self.function, clone(self.tolerance, safe=False))

    def _record(self) -> Self:
        """Keep only the function's name, so that a model can be stored without it."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return self if self._is_record else clone(self).set_params(function=name)

    @property
    def _is_record(self) -> bool:
        return isinstance(self.function, str)


def _ends(lower: float, upper: float) -> list[tuple[int, float]]:
    """Return the side and the number of each end that a range has."""
    return [(side, end) for side, end in ((-1, lower), (1, upper)) if math.isfinite(end)]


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
