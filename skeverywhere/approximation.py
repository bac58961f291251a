"""From a function and a tolerance to a checked approximation."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from skeverywhere._core.checks import check_count
from skeverywhere._core.extras import require
from skeverywhere._core.group import Group
from skeverywhere._core.threads import one_blas_thread
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._estimators.regressor import PointwiseConstrainedRegressor
from skeverywhere._estimators.validation import resolve_model
from skeverywhere._impose.band import DESIGN
from skeverywhere._impose.follower import Follower
from skeverywhere._impose.knots import Knots, polynomial_operations, spline_operations
from skeverywhere._models.kernel import Kernel
from skeverywhere._models.polynomial import Polynomial
from skeverywhere._models.spline import Spline
from skeverywhere._verify.evaluations import Evaluations
from skeverywhere.box import Box
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.requirements import Approximates, Bounded, Requirement
from skeverywhere.tolerances import Relative, is_smallest

__all__ = ["approximate"]

NAME = "function"
HIGHEST_DEGREE, MOST_TERMS = 40, 1500  # Of the polynomials that are tried in turn.
POINTS_PER_TERM, MOST_CELLS = 4, 5000
POINTS_PER_PIECE = 16  # Where the knots are given, a search may never land in a narrow piece.
# Above this degree a polynomial gives way to a spline that takes so many times fewer operations.
LOW_DEGREE, FAR_CHEAPER = 20, 2
MOST_SPLINES = 6
PATIENCE = 6  # Degrees that may gain nothing on a conflict with other requirements.
MOST_BLURRED = 3  # Degrees that may fail by rounding alone, which a higher one seldom mends.
WIDE_RANGE = 1e6  # Of the values under a Relative tolerance.
KERNEL_ALPHA = 1e-10  # There is no noise to smooth away.
HIGHER = (
    "No spline of a modest size was found either. A higher degree or more knots need model=, and "
    "no model comes within half the height of a jump."
)
UNAFFORDABLE = "A higher degree needs more evaluations: raise max_evaluations."
STUCK = "The last degrees gained little: check that the function itself meets the requirements."


def approximate(
    function: Callable[[Any], Any],
    domain: Box,
    tolerance: Any,
    *,
    model: Any = None,
    constraints: Mapping[str, Any] | None = None,
    max_evaluations: int | None = None,
    device: Any = "auto",
    random_state: Any = 0,
) -> PointwiseConstrainedRegressor:
    """Fit a model that stays within a tolerance of a function, on points of its own choosing.

    It searches the domain for the worst error, adds those points, and fits again until a much
    stronger search finds none. If the function is a NumPy formula, the error of a polynomial or a
    spline is then "proved", which needs python-flint. Otherwise the verdict is "searched".

    Parameters
    ----------
    function : callable
        From rows to one finite number for each. It gets a DataFrame if `domain` names its columns,
        and otherwise an array. It is never called outside the domain, or twice on a row. To
        read its formula, it is called once on a placeholder, and any error from that is ignored.
    domain : Box
        The values of every column.
    tolerance : float, Relative or "smallest"
        The largest acceptable error. With a `model`, "smallest" and ``Relative("smallest")`` come
        within 1% of the least that it can reach, or else warn of how near they came.
    model : Polynomial, Spline, Kernel, MLP or a name of one, default=None
        None finds the lowest degree of :class:`Polynomial` that will do, up to 40 and 1,500 terms.
        If none will, or above degree 20 if that halves the work of a prediction, it finds a
        :class:`Spline` whose knots follow the error.
    constraints : dict, default=None
        Further requirements, such as :class:`Increasing`, by name.
    max_evaluations : int, default=None
        The most rows to pass to `function`, at least 16. A quarter is kept for checking the final
        model. None allows what the searches ask for: 6,000 to 25,000 for each column.
    device : str or torch.device, default="auto"
        Where to fit, as in :class:`PointwiseConstrainedRegressor`.
    random_state : int, RandomState or None, default=0
        The seed of the points, and of the model.

    Returns
    -------
    PointwiseConstrainedRegressor
        The fitted model. ``certificate_.verdicts["function"]`` has the worst error found, its row,
        any proved `bound`, and the number of evaluations. `model` and `tolerance` are those that
        were found.

    Raises
    ------
    InfeasibleToleranceError
        If it is proved that no such model meets the tolerance. It gives a lower bound on those that
        one might. Without `model`, it names the highest degree of which that is proved.
    ValueError
        If the tolerance is finer than the rounding of the function's values.

    Warns
    -----
    ConvergenceWarning
        If the evaluations or the rounds ran out first, and it says what was reached. Or if too few
        evaluations were left to check the model.

    Examples
    --------
    >>> import numpy as np
    >>> from skeverywhere import Box, approximate
    >>> model = approximate(lambda X: np.exp(X[:, 0]), Box({0: (0, 1)}), tolerance=1e-6)
    >>> model.model
    Polynomial(degree=6)
    >>> model.certificate_.verdicts["function"]
    proved on the whole domain: the error is at most 4...e-08
    """
    Approximates(function, tolerance)._range()
    if not isinstance(domain, Box) or not domain._domain.axes:
        raise TypeError(f"domain must be a Box, such as Box({{0: (0, 1)}}); got {domain!r:.60}.")
    if not isinstance(constraints, Mapping | None) or NAME in (constraints or {}):
        raise ValueError(f"constraints must be None, or a dict that leaves the name {NAME!r} free.")
    if model is None and is_smallest(tolerance):
        raise ValueError("'smallest' needs a model, such as model=Polynomial(5).")
    budget = math.inf
    if max_evaluations is not None:
        budget = check_count("max_evaluations", max_evaluations, minimum=16)
    seed = int(check_random_state(random_state).randint(2**31 - 1))
    if (layout := domain._to_domain(None)).container == "pandas":
        require("pandas", "A box with named columns")
    evaluations = Evaluations(function, layout, budget, np.random.default_rng(seed))
    estimator = PointwiseConstrainedRegressor(
        None,
        np.inf,
        constraints={NAME: Approximates(evaluations, tolerance), **(constraints or {})},
        domain=domain,
        device=device,
        random_state=seed,
    )
    if model is None:
        _fit_simplest(estimator, evaluations)
    else:
        _fit(estimator.set_params(model=model, **_options(model)), evaluations)
    result = estimator._result
    if result.warning:
        warnings.warn(result.warning, ConvergenceWarning, stacklevel=2)
    named = {NAME: Approximates(function, result.rule), **(constraints or {})}
    records = {**(result.requirements or {}), NAME: named[NAME]._record()}
    estimator._publish(replace(result, requirements=records))
    return estimator.set_params(tolerance=result.rule, constraints=named)


def _options(model: Any) -> dict[str, Any]:
    return {"alpha": KERNEL_ALPHA} if isinstance(resolve_model(model), Kernel) else {}


def _design_size(model: Any, evaluations: Evaluations) -> int:
    """Return how many points to start from: several for each term, if the budget allows."""
    domain, budget = evaluations.domain, evaluations.budget
    n_terms = least = 0
    if isinstance(model, Polynomial):  # With no penalty, it needs more points than terms.
        n_terms = least = model._n_terms(domain)
    elif isinstance(model, Spline):
        n_terms = min(model._n_cells(domain), MOST_CELLS)
        n_knots = max(map(len, model._given_knots(domain).values()), default=0)
        n_terms = max(n_terms, n_knots * POINTS_PER_PIECE // POINTS_PER_TERM)
    if 2 * least > budget:
        raise ValueError(
            f"{model!r} has {least:,} terms, so max_evaluations must be at least {2 * least:,}. "
            "Raise it, or lower the degree."
        )
    size = max(DESIGN * min(len(domain.axes), 16), POINTS_PER_TERM * n_terms)
    return int(min(size, max(budget / 4, 1.25 * least)))


def _weights(scales: np.ndarray) -> np.ndarray | None:
    """Weigh errors relatively where the largest values would leave the solver blind to the rest."""
    least = scales.max() / WIDE_RANGE  # Weights that spanned more would cost it too many digits.
    return (least / np.maximum(scales, least)) ** 2 if 0 < scales.min() < least else None


def _follower(estimator: PointwiseConstrainedRegressor, evaluations: Evaluations) -> Follower:
    domain, model = evaluations.domain, resolve_model(estimator.model)
    model._validate()
    size = _design_size(model, evaluations)
    # A later degree takes over all that is known, but leaves the verdict its share.
    is_affordable = len(evaluations) + size <= 0.75 * evaluations.budget
    if is_affordable or len(evaluations) < size:  # It needs more points than terms in any case.
        knots = model._given_knots(domain) if isinstance(model, Spline) else None
        points = evaluations.design(size, chebyshev=isinstance(model, Polynomial), knots=knots)
    if not is_affordable:
        points = evaluations.points
    values = evaluations(points)
    weights = _weights(estimator.constraints[NAME]._scales(values))
    return Follower(estimator._fitter(domain.rows(points), values, weights, Group()), NAME)


@one_blas_thread()
@torch_defaults()
def _fit(estimator: PointwiseConstrainedRegressor, evaluations: Evaluations) -> None:
    estimator._publish(_follower(estimator, evaluations).follow())


@one_blas_thread()
@torch_defaults()
def _fit_simplest(estimator: PointwiseConstrainedRegressor, evaluations: Evaluations) -> None:
    """Fit the polynomial of the lowest degree, unless there is none or a spline is far cheaper."""
    bounds: list[float] = []  # On the tolerance, for the degrees that other requirements held back.
    n_blurred, splines = 0, _Splines(estimator, evaluations)
    for degree in range(1, HIGHEST_DEGREE + 1):
        if degree > LOW_DEGREE and splines.fit(cheaper_than=degree):
            return
        n_next = Polynomial(degree + 1)._n_terms(evaluations.domain)
        is_highest = degree == HIGHEST_DEGREE or n_next > MOST_TERMS
        is_last = is_highest or n_next > evaluations.budget / 2
        follower = _follower(estimator.set_params(model=Polynomial(degree)), evaluations)
        try:
            result = follower.follow() if follower.can_follow(needs_proof=is_last) else None
        except InfeasibleToleranceError as error:
            _refuse_out_of_range(estimator.constraints, evaluations)
            # Required cases fit some degree in the end, but a shape that is wrong fits none.
            others = [estimator.constraints[name] for name in error.constraints if name != NAME]
            is_held_back = others and all(isinstance(each, Requirement) for each in others)
            bounds = [*bounds, error.smallest_tolerance] if is_held_back else []
            is_stuck = len(bounds) > PATIENCE and bounds[-1] >= 0.9 * bounds[-1 - PATIENCE]
            if is_highest or is_stuck or (is_last and math.isinf(error.smallest_tolerance)):
                if splines.fit():
                    return
                error.args = (f"For polynomials up to degree {degree}: {error}",)
                error.add_note(STUCK if is_stuck else HIGHER)
                raise
            result = None
        if result is None and is_last:
            if splines.fit():
                return
            result = follower.approach()
            advice = HIGHER if is_highest else UNAFFORDABLE
            result = replace(result, warning=f"{result.warning} {advice}")
        if result is None:
            continue
        n_blurred += follower.band.is_near_rounding
        is_last |= n_blurred == MOST_BLURRED or len(evaluations) > 0.75 * evaluations.budget
        if is_last or not result.certificate.failed:
            if not (result.certificate.failed and splines.fit()):
                estimator._publish(result)
            return


class _Splines:
    """The search for a spline, which runs once at most."""

    def __init__(self, estimator: PointwiseConstrainedRegressor, evaluations: Evaluations) -> None:
        self._estimator, self._evaluations = estimator, evaluations
        wanted = estimator.constraints[NAME]
        self._knots = Knots(evaluations, wanted._range()[1], wanted._scales)
        self._n_tries = 0

    @cached_property
    def _proposal(self) -> Spline | None:
        return self._knots.propose()

    def fit(self, cheaper_than: int | None = None) -> bool:
        """Publish a spline if one will do, and say so. It may have to beat a polynomial's cost."""
        estimator, domain = self._estimator, self._evaluations.domain
        before, allowed = estimator.model, math.inf
        if cheaper_than is not None:
            n_terms = Polynomial(cheaper_than)._n_terms(domain)
            allowed = polynomial_operations(cheaper_than, n_terms, len(domain.axes)) / FAR_CHEAPER
        while self._n_tries < MOST_SPLINES and (spline := self._proposal):
            if spline_operations(spline) > allowed:
                break
            self._n_tries += 1
            try:
                result = _follower(estimator.set_params(model=spline), self._evaluations).follow()
            except InfeasibleToleranceError as error:
                rows = error.points.get(NAME)
            else:
                if not result.certificate.failed:
                    estimator._publish(result)
                    return True
                rows = result.certificate.verdicts[NAME].rows
            if rows is None:  # The other requirements conflict by themselves.
                self._n_tries = MOST_SPLINES
            else:
                self._knots.learn(domain.points(rows))
                del self._proposal
        estimator.set_params(model=before)
        return False


def _refuse_out_of_range(constraints: Mapping[str, Any], evaluations: Evaluations) -> None:
    """Raise if the function is known to lie so far outside a `Bounded` that no degree will do."""
    wanted, values = constraints[NAME], evaluations.values
    limit = wanted._range()[1]
    for name, each in constraints.items():
        if not isinstance(each, Bounded):
            continue
        errors = np.abs(values.clip(*each._range()) - values) / wanted._scales(values)
        if errors[i := errors.argmax()] > (1 + 1e-9) * limit:
            point = evaluations.domain.rows(evaluations.points[[i]])
            unit = limit if isinstance(wanted.tolerance, Relative) else 1.0
            raise InfeasibleToleranceError(
                f"No model stays within {wanted.tolerance!r} of the function and meets {name!r}, "
                f"{each!r}: the function is {values[i]:.6g} at "
                f"{evaluations.place(evaluations.points[i])}. Clip the function, or loosen one.",
                smallest_tolerance=errors[i] / unit,
                constraints={NAME: [0], name: [0]},
                points={NAME: point, name: point},
            ) from None
