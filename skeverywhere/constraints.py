"""Requirements that must hold on every row, beside the bound on the error."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from skeverywhere._core.checks import check_number
from skeverywhere._core.losses.base import CallableLoss, RowLoss
from skeverywhere._core.parameters import Configurable
from skeverywhere._core.problem import Term
from skeverywhere._core.rows import Rows, as_tensor
from skeverywhere._core.sample import Sample
from skeverywhere.tolerances import Relative, Tolerance, evaluate_tolerance

__all__ = ["CustomConstraint", "Invariance", "LinearConstraint", "Monotonic", "RequiredCases"]

Transform = Callable[[Any], Any] | Sequence[Callable[[Any], Any]]


class Constraint(Configurable, ABC):
    """A requirement on each row, which compiles to terms."""

    gamma: float
    # If so, a tolerance of zero asks for equality, which rounding alone would break.
    _bounds_a_distance = False

    def __sklearn_clone__(self) -> Self:
        """Share any rows with the clone, in place of copying them for every candidate."""
        given = self.get_params(deep=False).items()
        return type(self)(**{k: v if k in ("X", "y") else clone(v, safe=False) for k, v in given})

    @property
    def _has_own_rows(self) -> bool:
        return False

    @property
    def _transforms(self) -> list[Any]:
        """Its maps from raw rows to raw rows, each of which makes a changed copy of them."""
        transform = getattr(self, "transform", ())
        return list(transform) if isinstance(transform, Sequence) else [transform]

    def _own_sample(self, train: Sample) -> Sample:
        """Return the rows on which a fit imposes the requirement."""
        return train

    @abstractmethod
    def _terms(self, sample: Sample) -> list[Term]:
        """State the requirement on any rows. Each term has one entry for each of them."""

    def _checked_gamma(self) -> float:
        return check_number("gamma", self.gamma, infinite=True)


def _transformed(sample: Sample, function: Callable[[Any], Any]) -> Rows:
    raw = function(copy.deepcopy(sample.X))  # A user's function may work in place.
    if raw is None:
        raise ValueError(f"A transform must return the changed rows; {function!r} gave None.")
    moved = sample.encode(raw)
    if len(moved) != len(sample):
        raise ValueError(
            f"A transform must keep every row: it made {len(moved)} rows of {len(sample)}."
        )
    return moved


class _Difference(Constraint):
    """A bound on a loss of f(transform(x)) − f(x), which needs no targets."""

    transform: Transform
    X: Any = None

    @property
    def _has_own_rows(self) -> bool:
        return self.X is not None

    def _own_sample(self, train: Sample) -> Sample:
        return train.other(self.X) if self._has_own_rows else train

    def _difference_terms(
        self, sample: Sample, loss: RowLoss, target: Tensor, tolerance: float | np.ndarray
    ) -> list[Term]:
        """Return one term for each transform, or for each transform and target."""
        functions, gamma = self._transforms, self._checked_gamma()
        if not functions or not all(map(callable, functions)):
            raise ValueError(
                "transform must be a function from rows to rows, such as Shift or Swap, or a list "
                f"of them; got {self.transform!r}."
            )
        terms = []
        for function in functions:
            moved = _transformed(sample, function)
            # A row that does not move complies exactly, and has no room for a safety margin.
            bounds = np.where(moved.same_as(sample.rows), np.inf, np.transpose(tolerance)).T
            inputs = ((1.0, moved), (-1.0, sample.rows))
            targets, weight = target.expand(len(sample), -1), sample.weight / len(functions)
            terms += Term(inputs, loss, targets, weight, 0.0, as_tensor(bounds), gamma).by_target()
        return terms


class Invariance(_Difference):
    """Require ‖f(transform(x)) − f(x)‖₂ ≤ tolerance on every training row, or on rows of its own.

    f is the prediction, the logit for two classes, or the centred logits for more. The loss that
    `gamma` multiplies is the square of this distance.

    Parameters
    ----------
    transform : callable or list of callables
        A map from raw rows to raw rows, such as :class:`Swap`. With a list, all are required,
        and the objective averages their violations.
    tolerance : float, callable or dict
        The largest acceptable distance, in any form that the estimator's `tolerance` takes,
        except "auto".
    gamma : float, default=np.inf
        The cap on each row's multiplier. The default makes the constraint hard.
    X : array-like or DataFrame, default=None
        Unlabelled raw rows on which to impose it, in place of the training rows. They weigh
        equally, and the `preprocessor` is not fitted on them. A `tolerance` function gets `y=None`.

    Examples
    --------
    >>> from skeverywhere import Invariance, PointwiseConstrainedRegressor, Swap
    >>> blind = Invariance(Swap({0: {0: 1, 1: 0}}), tolerance=0.1)
    >>> model = PointwiseConstrainedRegressor(None, constraints={"blind": blind})
    >>> model.fit([[0, 1], [1, 1], [0, 2], [1, 2]], [1, 2, 2, 3]).coef_.round(2)
    array([0.1, 1. ])
    """

    _bounds_a_distance = True

    def __init__(
        self, transform: Transform, tolerance: Tolerance, gamma: float = np.inf, *, X: Any = None
    ) -> None:
        self.transform = transform
        self.tolerance = tolerance
        self.gamma = gamma
        self.X = X

    def _terms(self, sample: Sample) -> list[Term]:
        by_class = isinstance(self.tolerance, Mapping) and sample.task.is_classification
        if self._has_own_rows and (by_class or isinstance(self.tolerance, Relative)):
            raise ValueError(
                f"tolerance={self.tolerance!r} reads targets, and the rows of X= have none. Give a "
                "number, or a function of the rows."
            )
        tolerance = evaluate_tolerance(self.tolerance, sample)
        zero = torch.zeros(1, sample.task.n_outputs, dtype=torch.float64)
        return self._difference_terms(sample, sample.task.distance(), zero, tolerance)


class Monotonic(_Difference):
    """Require f(transform(x)) ≥ f(x) on every training row, or on rows of its own.

    f is the prediction, or the probability of a class. The requirement covers the given steps
    from those rows, and says nothing of other steps. :class:`Increasing` holds at every point of
    a domain.

    Parameters
    ----------
    transform : callable or list of callables
        A map from raw rows to raw rows, such as :class:`Shift`. With a list, all are required,
        and the objective averages their violations.
    gamma : float, default=np.inf
        The cap on each row's multiplier. The default makes the constraint hard.
    label : class label, default=None
        The class whose probability must not fall; with two classes, the second by default. With
        more, its logit must rise at least as much as every other, which keeps the problem convex.
        Violations are in logits.
    X : array-like or DataFrame, default=None
        Unlabelled raw rows on which to impose it, as in :class:`Invariance`.

    Examples
    --------
    >>> from skeverywhere import Monotonic, PointwiseConstrainedRegressor, Shift
    >>> model = PointwiseConstrainedRegressor(None, constraints={"up": Monotonic(Shift(0, 1))})
    >>> model.fit([[0], [1], [2]], [3, 2, 1]).predict([[0], [2]]).round(4)
    array([2., 2.])
    """

    def __init__(
        self, transform: Transform, gamma: float = np.inf, *, label: Any = None, X: Any = None
    ) -> None:
        self.transform = transform
        self.gamma = gamma
        self.label = label
        self.X = X

    def _terms(self, sample: Sample) -> list[Term]:
        loss, target = sample.task.decrease(self.label)
        return self._difference_terms(sample, loss, target, 0.0)


class RequiredCases(Constraint):
    """Require a small error on rows of its own, which stay out of the objective.

    Every fit gets all the cases, whatever its training rows. Cases that are cut from those rows
    therefore leak into the test folds of a cross-validation, and flatter its scores. To bound some
    of the training rows, give the estimator a `tolerance` function, which follows the folds.

    Parameters
    ----------
    X : array-like or DataFrame of shape (n_cases, n_features)
        The cases, as raw rows of the same form as the training rows. In a Pipeline the estimator
        sees transformed rows and these are not transformed: use `preprocessor=` instead.
    y : array-like of shape (n_cases,)
        Their targets.
    tolerance : float, callable or dict, default=None
        The largest acceptable error, in any form that the estimator's `tolerance` takes, except
        "auto".
    gamma : float, default=np.inf
        The cap on each case's multiplier. The default makes the constraint hard.
    margin : float, default=None
        For classifiers, in place of `tolerance`: the lead that the true class's logit must have
        over every other. Any positive margin gets the cases right.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedClassifier, RequiredCases
    >>> cases = RequiredCases([[1.0]], ["yes"], margin=0.1)
    >>> model = PointwiseConstrainedClassifier(None, constraints={"cases": cases})
    >>> model.fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"]).predict([[1]]).tolist()
    ['yes']
    """

    _has_own_rows = True

    def __init__(
        self,
        X: Any,
        y: Any,
        tolerance: Tolerance | None = None,
        gamma: float = np.inf,
        *,
        margin: float | None = None,
    ) -> None:
        self.X = X
        self.y = y
        self.tolerance = tolerance
        self.gamma = gamma
        self.margin = margin

    @property
    def _bounds_a_distance(self) -> bool:  # type: ignore[override]
        return self.margin is None

    def _own_sample(self, train: Sample) -> Sample:
        return train.other(self.X, self.y)

    def _terms(self, sample: Sample) -> list[Term]:
        gamma, task = self._checked_gamma(), sample.task
        if (self.tolerance is None) == (self.margin is None):
            raise ValueError("RequiredCases takes either a tolerance or a margin.")
        if self.tolerance is None:
            lead = check_number("margin", self.margin)
            return [sample.term(task.margin(), tolerance=-lead, gamma=gamma)]
        tolerance = evaluate_tolerance(self.tolerance, sample)
        return sample.term(task.loss, tolerance=tolerance, gamma=gamma).sides()


class LinearConstraint(Constraint):
    """Require Σ coefficient·f(transform(x)) ≤ tolerance on every training row.

    f is the prediction of one target, or the logit of two classes. The requirement is linear in
    the outputs, so a model that is solved exactly keeps its proofs.

    Parameters
    ----------
    coefficients : list of float
        One for each transform.
    transform : list of callable or None
        Maps from raw rows to raw rows, such as :class:`Shift`. None leaves the rows as they are.
    tolerance : float, callable or dict
        The largest acceptable sum. A function `(X, y)` gives one for each row. It may be negative.
    gamma : float, default=np.inf
        The cap on each row's multiplier. The default makes the constraint hard. As in
        :class:`Monotonic`, the excess is scaled to the loss's units, so that it has none.

    Examples
    --------
    >>> from skeverywhere import LinearConstraint, PointwiseConstrainedRegressor, Shift
    >>> gentle = LinearConstraint([1, -1], [Shift(0, 1), None], tolerance=0.5)
    >>> model = PointwiseConstrainedRegressor(None, constraints={"gentle": gentle})
    >>> model.fit([[0], [1], [2]], [0, 2, 4]).coef_.round(4), model.certificate_.status
    (array([0.5]), 'optimal')
    """

    def __init__(
        self,
        coefficients: Sequence[float],
        transform: Sequence[Callable[[Any], Any] | None],
        tolerance: Tolerance,
        gamma: float = np.inf,
    ) -> None:
        self.coefficients = coefficients
        self.transform = transform
        self.tolerance = tolerance
        self.gamma = gamma

    def _terms(self, sample: Sample) -> list[Term]:
        signs, steps = np.asarray(self.coefficients, dtype=np.float64), self.transform
        is_list = isinstance(steps, Sequence) and all(f is None or callable(f) for f in steps)
        if not (is_list and signs.shape == (len(steps),) and 0 < np.abs(signs).sum() < np.inf):
            raise ValueError(
                "LinearConstraint needs a list of finite coefficients, not all zero, and a list of "
                f"as many transforms or None; got {self.coefficients!r} and {steps!r}."
            )
        if sample.task.n_outputs > 1:
            raise ValueError("LinearConstraint needs one target, or two classes.")
        views = [sample.rows if step is None else _transformed(sample, step) for step in steps]
        loss, target = sample.task.decrease(None)
        bounds = sample.per_row(evaluate_tolerance(self.tolerance, sample, signed=True))
        inputs = tuple(zip(signs.tolist(), views, strict=True))
        targets = -target.expand(len(sample), -1)
        return [Term(inputs, loss, targets, sample.weight, 0.0, bounds, self._checked_gamma())]


class CustomConstraint(Constraint):
    """Require `function(output, y)` ≤ tolerance on every training row.

    The function is not known to be convex, so the fit's status is at best "local". A
    :class:`LinearConstraint` keeps the proof.

    Parameters
    ----------
    function : callable
        Takes torch tensors of outputs and targets, and returns one differentiable value per row.
        Outputs are predictions or logits, of shape (n_rows,) where there is one for each row.
        Classes come as their positions in `classes_`.
    tolerance : float, callable or dict
        The largest acceptable value. A number may be negative.
    gamma : float, default=np.inf
        The cap on each row's multiplier. The default makes the constraint hard.

    Examples
    --------
    >>> from skeverywhere import CustomConstraint, PointwiseConstrainedRegressor
    >>> cap = CustomConstraint(lambda output, y: output, tolerance=2.5)
    >>> model = PointwiseConstrainedRegressor(None, constraints={"cap": cap})
    >>> model.fit([[1], [2], [3]], [1, 2, 3]).predict([[3]]).round(2)
    array([2.5])
    """

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        tolerance: Tolerance,
        gamma: float = np.inf,
    ) -> None:
        self.function = function
        self.tolerance = tolerance
        self.gamma = gamma

    def _terms(self, sample: Sample) -> list[Term]:
        if not callable(self.function):
            raise ValueError(f"function must take (output, y); got {self.function!r}.")
        tolerance = evaluate_tolerance(self.tolerance, sample, signed=True)
        loss = CallableLoss(self.function)
        return [sample.term(loss, tolerance=tolerance, gamma=self._checked_gamma())]
