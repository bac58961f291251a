"""Checks a requirement on a whole domain, for any fitted estimator."""

import time
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from skeverywhere._core.checks import check_count, check_number
from skeverywhere._core.link import IDENTITY
from skeverywhere._core.verdict import Verdict
from skeverywhere._estimators.unwrap import innermost, is_constrained, unwrap
from skeverywhere._forms.base import Unread
from skeverywhere._readers.categories import with_sets
from skeverywhere._readers.registry import BLACK_BOX, form_of
from skeverywhere._table.domain import Domain
from skeverywhere._verify.judge import judge
from skeverywhere._verify.probes.base import Subject
from skeverywhere._verify.progress import progress_bar
from skeverywhere._verify.prover import Prover
from skeverywhere._verify.response import Response
from skeverywhere._verify.search import Enclose, Evaluate
from skeverywhere.box import Box
from skeverywhere.requirements import Requirement

__all__ = ["verify"]

MAX_EVALUATIONS = 50_000
MAX_CELLS = 10_000_000  # Rows times columns, which limits the search on a wide table.
TINY = float(np.finfo(np.float64).tiny)
PROBABILITIES = "A bound on a probability is proved for two classes only."


def verify(
    estimator: Any,
    constraint: Requirement,
    domain: Box | None = None,
    *,
    max_evaluations: int | None = None,
    time_limit: float = 60.0,
    random_state: Any = 0,
) -> Verdict:
    """Prove a requirement on a whole domain, or search for rows that refute it.

    f is a regressor's `predict`, or its log for our own with `loss="poisson"` or `"gamma"`. For a
    classifier it is `decision_function`, or else the log of `predict_proba`. :class:`Bounded` is
    on the prediction or the probability itself. A black box is never "proved".

    Parameters
    ----------
    estimator : estimator
        Any fitted regressor or classifier, Pipeline or search.
    constraint : requirement
        :class:`Increasing`, :class:`Decreasing`, :class:`Slope`, :class:`Convex`, :class:`Concave`,
        :class:`Bounded`, :class:`Indifferent` or :class:`Approximates`, on the raw columns that
        `estimator` takes.
    domain : Box, default=None
        Where it must hold. None takes the estimator's `domain_`, which also fills the columns
        that a box does not name. Without one, the box must name them all. :meth:`Box.from_rows`
        does, and keeps the dtypes that some estimators insist on.
    max_evaluations : int, default=None
        The most rows that the search predicts, at least 100. None means 50,000, and fewer beyond
        200 columns. It does not limit the proof.
    time_limit : float, default=60.0
        The seconds after which the proof stops. The verdict is then "searched", unless a failure
        was found, and the truth lies between its `worst` and its `bound`. In a terminal or a
        notebook, a proof that takes more than two seconds shows its progress.
    random_state : int, RandomState or None, default=0
        The seed of the search.

    Returns
    -------
    Verdict
        "proved", "refuted" with the rows that show it, or "searched".

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from skeverywhere import Box, Increasing, verify
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> tree = DecisionTreeRegressor(random_state=0).fit(X, y)
    >>> verdict = verify(tree, Increasing("bmi"), Box.from_rows(X))
    >>> verdict
    refuted: the slope along column 'bmi' is ... between ... and ..., below 0
    >>> lighter, heavier = tree.predict(verdict.rows)
    >>> bool(heavier < lighter)
    True
    """
    time_limit = check_number("time_limit", time_limit, infinite=True)
    deadline = time.monotonic() + time_limit
    rng = np.random.default_rng(check_random_state(random_state).randint(2**31 - 1))
    outputs = outputs_of(estimator, constraint, domain)
    budget = min(max(MAX_CELLS // len(outputs.domain.axes), 1000), MAX_EVALUATIONS)
    if max_evaluations is not None:
        budget = check_count("max_evaluations", max_evaluations, minimum=100)
    probes, subject = (
        constraint._probes(outputs.domain, outputs.response),
        _subject(estimator, outputs),
    )
    if not probes and not is_constrained(estimator):
        reason = f"The domain leaves {constraint!r} nothing to compare. {BLACK_BOX}"
        return Verdict("searched", None, np.nan, 1, reason)
    with progress_bar(time_limit) as progress:
        subject.prover.scope.deadline, subject.prover.scope.progress = deadline, progress
        # One row went to count the outputs.
        return judge(probes, subject, budget, rng, n_predicted=1)[0]


class Outputs(NamedTuple):
    """The outputs of an estimator that a requirement is about, on the points of a domain."""

    domain: Domain
    response: Response
    evaluate: Evaluate
    method: str  # Of the estimator, which gives them.
    enclose: Enclose | None = None


def _subject(estimator: Any, outputs: Outputs) -> Subject:
    steps, model = innermost(estimator)
    if is_constrained(estimator):
        result = unwrap(estimator).result
        model, prover = result.function, result.encoder.prover(outputs.domain, steps)
    else:  # The steps matter only if the model behind them can be read.
        form = form_of(model)
        prover = Prover(outputs.domain, form.reason if isinstance(form, Unread) else steps)
    if is_constrained(estimator) and outputs.method == "predict_proba":
        form = Unread(PROBABILITIES)
    else:
        form = prover.confirmed(prover.form(model), outputs.evaluate)
    return Subject(outputs.evaluate, form, prover, outputs.enclose)


def outputs_of(estimator: Any, requirement: Any, box: Box | None) -> Outputs:
    """Find the domain, and the outputs of the estimator that the requirement is about."""
    if not isinstance(requirement, Requirement):
        raise TypeError(
            "constraint must be a requirement on a domain: Increasing, Decreasing, Slope, Convex, "
            f"Concave, Bounded, Indifferent or Approximates; got {requirement!r}."
        )
    if isinstance(estimator, BaseEstimator):
        check_is_fitted(estimator)
    domain, labels = _domain(estimator, box), _labels(estimator)
    method = _method(estimator, requirement, labels)

    def call(points: np.ndarray) -> np.ndarray:
        return np.asarray(getattr(estimator, method)(domain.rows(points))).reshape(len(points), -1)

    def before_link(points: np.ndarray) -> np.ndarray:
        _, result, rows = unwrap(estimator, domain.rows(points))
        return result.outputs(rows)

    try:
        first = call(domain.low[None])
    except Exception as error:
        error.add_note(
            f"This came from {method} on a row of the domain. Box.from_rows(X) keeps the dtypes of "
            "X, and a column of integer codes needs a set, since an interval holds fractions."
        )
        raise
    if first.dtype.kind not in "biuf":
        raise TypeError(f"{method} must return numbers; got dtype {first.dtype}.")
    response = Response(first.shape[1], IDENTITY, labels)
    if method != "predict_proba" and is_constrained(estimator):
        task = unwrap(estimator).result.task
        evaluate = call if task.link.is_identity else before_link
        return Outputs(domain, Response.of(task), evaluate, method)
    if method != "predict_proba":
        return Outputs(domain, response._replace(score="decision function"), call, method)
    if requirement._is_linked:
        return Outputs(domain, response._replace(are_probabilities=True), call, method)
    # Probabilities are rounded absolutely, so the log of a small one is known only roughly.
    error_bound = 64 * float(np.finfo(first.dtype if first.dtype.kind == "f" else float).eps)

    def enclose(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lowest = np.exp(logs) - error_bound
        return np.where(lowest > 0, _log(lowest), -1e100), _log(np.exp(logs) + error_bound)

    return Outputs(domain, response, lambda points: _log(call(points)), method, enclose)


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities.astype(np.float64), TINY))


def _labels(estimator: Any) -> list[Any]:
    classes = getattr(estimator, "classes_", None)
    if classes is None:
        return []
    if np.ndim(classes[0]) or len(classes) < 2:
        raise ValueError("A classifier must have one target, with at least two classes.")
    return np.asarray(classes).tolist()


def _method(estimator: Any, requirement: Requirement, labels: list[Any]) -> str:
    """Name the method that gives f."""
    pairwise = getattr(innermost(estimator)[1], "decision_function_shape", None) == "ovo"
    methods = ["decision_function", "predict_proba"] if labels else ["predict"]
    if labels and requirement._is_linked:
        # Only of our own two-class estimators is the decision known to be the probability's logit.
        methods = methods if is_constrained(estimator) and len(labels) == 2 else methods[1:]
    elif pairwise and len(labels) > 2:
        raise ValueError("f needs a score for each class. Set decision_function_shape='ovr'.")
    for method in methods:
        if hasattr(estimator, method):
            return method
    raise TypeError(
        f"{requirement!r} needs an estimator with {' or '.join(methods)}, which "
        f"{type(estimator).__name__} lacks."
    )


def _domain(estimator: Any, box: Box | None) -> Domain:
    domain = _laid_out(estimator, box)
    own = unwrap(estimator).result.encoder.steps if is_constrained(estimator) else []
    return with_sets([*innermost(estimator)[0], *own], domain)


def _laid_out(estimator: Any, box: Box | None) -> Domain:
    if box is not None and not isinstance(box, Box):
        raise TypeError(
            f"domain must be a Box or None; got {type(box).__name__}. Use Box({{...}}) for a dict, "
            "and Box.from_rows(X) for rows."
        )
    transformers, inner = innermost(estimator)
    fitted = None if transformers else getattr(inner, "domain_", None)
    if isinstance(fitted, Box):
        return fitted._domain if box is None else box._over(fitted._domain)
    if box is None:
        why = "has no domain_"
        if transformers and hasattr(inner, "domain_"):
            why = "has a domain_ only in the columns that its transformers make"
        raise ValueError(f"The estimator {why}. Pass domain=, such as Box.from_rows(X).")
    names = getattr(estimator, "feature_names_in_", None)
    if names is None:
        return box._to_domain(getattr(estimator, "n_features_in_", None))
    # LightGBM reports names with underscores for spaces.
    keys = box._domain.keys
    spelled = {key.replace(" ", "_"): key for key in keys if isinstance(key, str)}
    return box._to_domain([name if name in keys else spelled.get(name, name) for name in names])
