"""Checks a requirement on a whole domain, for any fitted estimator."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from skeverywhere._core.checks import check_count, check_number
from skeverywhere._core.link import IDENTITY, RoundedLink
from skeverywhere._core.threads import one_blas_thread
from skeverywhere._core.verdict import Verdict
from skeverywhere._estimators.unwrap import innermost, is_constrained, read_through, unwrap
from skeverywhere._forms.base import Unread, unclipped
from skeverywhere._forms.claim import Attempt
from skeverywhere._forms.distance import Prediction, is_comparable, prove_distance
from skeverywhere._readers.agreement import agrees, precision_matters
from skeverywhere._readers.categories import with_sets
from skeverywhere._readers.origins import refuse_unknown_labels
from skeverywhere._readers.registry import Reading
from skeverywhere._readers.steps import transformed
from skeverywhere._table.domain import Domain
from skeverywhere._verify.judge import judge
from skeverywhere._verify.probes.base import Subject
from skeverywhere._verify.progress import progress_bar
from skeverywhere._verify.prover import MISREAD, N_CHECKS, Prover
from skeverywhere._verify.references import BLACK_BOX, Distance, Opaque, Reference, reads_functions
from skeverywhere._verify.response import Response
from skeverywhere._verify.search import Enclose, Evaluate
from skeverywhere.box import Box
from skeverywhere.requirements import Approximates, Requirement

__all__ = ["verify"]

MAX_EVALUATIONS = 50_000
MAX_CELLS = 10_000_000  # Rows times columns, which limits the search on a wide table.
TINY = float(np.finfo(np.float64).tiny)
PROBABILITIES = "A bound on a probability is proved only for a forest, or for two classes' logit."
PRECISION = (
    "in float32, the steps put a value of the domain on the other side of a split than in float64; "
    "fitting and predicting on float64 columns would allow a proof"
)
SPARSE_ROWS = (
    "XGBoost takes the zeros of a sparse matrix for missing values, and a proof is about dense "
    "rows; set_params(missing=0) makes it read both alike, which would allow one"
)
ON_A_ROW = (
    "This came from the estimator, on a row of the domain. Box.from_rows(X) keeps the dtypes of X, "
    "and a column of integer codes needs a set, since an interval holds fractions."
)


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

    A proof reads skeverywhere's estimators, scikit-learn's linear models, trees, forests, boosting
    and perceptrons, LightGBM and XGBoost. Any other model is searched, and never "proved".

    f is the prediction before any link: a regressor's `predict`, or its log under a log link. For a
    classifier it is `decision_function` or the raw score. A tree or a forest has no link, so its f
    is `predict_proba`; for a black box with nothing else, f is the log of that. :class:`Bounded` is
    on the prediction or the probability itself.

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
    probes = constraint._probes(outputs.domain, outputs.response)
    subject = _subject(estimator, outputs)
    if domain is not None and not (domain._is_table or isinstance(subject.form, Unread)):
        refuse_unknown_labels(_all_steps(estimator, outputs.reading), outputs.domain)
    if not probes and isinstance(subject.form, Unread) and not is_constrained(estimator):
        reason = f"The domain leaves {constraint!r} nothing to compare. {subject.form.reason}"
        return Verdict("searched", None, np.nan, 1, reason)
    with one_blas_thread(), progress_bar(time_limit) as progress:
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
    reading: Reading | None = None  # Of another library's model. Its scores take raw rows.


def _subject(estimator: Any, outputs: Outputs) -> Subject:
    steps, domain, evaluate = innermost(estimator)[0], outputs.domain, outputs.evaluate
    if (reading := outputs.reading) is None:
        result = unwrap(estimator).result
        prover = result.encoder.prover(domain, steps)
        form = prover.form(result.function)
        form = Unread(PROBABILITIES) if outputs.method == "predict_proba" else form
        form = prover.confirmed(form, evaluate)
    else:
        form, every = reading.form, _all_steps(estimator, reading)
        # The steps matter only if the model behind them can be read.
        prover = Prover(domain, form.reason if isinstance(form, Unread) else every)
        if isinstance(prover.readout, str):
            form = Unread(prover.readout)
        elif not agrees(form, domain, prover.readout, evaluate):
            form = Unread(MISREAD)
    at_values = reading is not None and reading.splits_at_values
    if steps and precision_matters(unclipped(form), domain, prover.scope.readout, at_values):
        form = Unread(PRECISION)
    return Subject(evaluate, form, prover, outputs.enclose)


def outputs_of(estimator: Any, requirement: Any, box: Box | None) -> Outputs:
    """Find the domain, and the outputs of the estimator that the requirement is about."""
    if not isinstance(requirement, Requirement):
        raise TypeError(
            "constraint must be a requirement on a domain: Increasing, Decreasing, Slope, Convex, "
            f"Concave, Bounded, Indifferent or Approximates; got {requirement!r}."
        )
    if isinstance(estimator, BaseEstimator):
        check_is_fitted(estimator)
    reading = None if is_constrained(estimator) else read_through(estimator)
    other = _model_of(getattr(requirement, "function", None))
    domain, labels = _domain(estimator, box, reading, other), _labels(estimator)
    method = _method(estimator, requirement, labels)
    call = _on_points(getattr(estimator, method), domain)

    def before_link(points: np.ndarray) -> np.ndarray:
        _, result, rows = unwrap(estimator, domain.rows(points))
        return result.outputs(rows)

    first = call(domain.low[None])
    if first.dtype.kind not in "biuf":
        raise TypeError(f"{method} must return numbers; got dtype {first.dtype}.")
    response = Response(first.shape[1], IDENTITY, labels)
    if method != "predict_proba" and reading is None:
        task = unwrap(estimator).result.task
        evaluate = call if task.link.is_identity else before_link
        return Outputs(domain, Response.of(task), evaluate, method)
    if reading is not None:
        found = _as_read(estimator, requirement, Outputs(domain, response, call, method), reading)
        if not isinstance(found, Unread):
            return found
        reading = Reading(found, None)
    if method != "predict_proba":
        response = response._replace(score="decision function")
        return Outputs(domain, response, call, method, None, reading)
    if requirement._is_linked:
        response = response._replace(are_probabilities=True)
        return Outputs(domain, response, call, method, None, reading)
    # Probabilities are rounded absolutely, so the log of a small one is known only roughly.
    error_bound = 64 * float(np.finfo(first.dtype if first.dtype.kind == "f" else float).eps)

    def enclose(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lowest = np.exp(logs) - error_bound
        return np.where(lowest > 0, _log(lowest), -1e100), _log(np.exp(logs) + error_bound)

    return Outputs(domain, response, lambda points: _log(call(points)), method, enclose, reading)


def _as_read(
    estimator: Any, requirement: Requirement, plain: Outputs, reading: Reading
) -> Outputs | Unread:
    """Return the outputs of a reading's form, or why the requirement is not about those."""
    domain, (_, _, labels, *_), link = plain.domain, plain.response, reading.link
    steps = innermost(estimator)[0]
    if reading.on_sparse:
        row = domain.rows(domain.low[None])
        if sparse.issparse(transformed(steps, row)):
            reading = reading._replace(form=reading.on_sparse())
        elif domain.is_sparse and sparse.issparse(transformed(steps, sparse.csr_matrix(row))):
            reading = reading._replace(form=Unread(SPARSE_ROWS))
    scores, reading = reading.scores, reading._replace(scores=getattr(estimator, plain.method))
    if reading.are_probabilities:
        response = plain.response._replace(score="probability", are_probabilities=True)
        return plain._replace(response=response, reading=reading)
    unread = reading.form if isinstance(reading.form, Unread) else Unread(PROBABILITIES)
    if link is None and (requirement._is_linked or not labels):
        return unread
    if link is not None and link.is_identity:
        return plain._replace(reading=reading)
    if scores is not None:
        reading = reading._replace(scores=lambda X: scores(transformed(steps, X)))
    elif hasattr(estimator, "decision_function"):
        reading = reading._replace(scores=estimator.decision_function)
    else:
        return unread
    assert reading.scores is not None
    evaluate = _on_points(reading.scores, domain)
    points = domain.at(np.random.default_rng(0).random((N_CHECKS, len(domain.axes))))
    outputs = evaluate(points)
    response = Response(outputs.shape[1], IDENTITY, labels, "decision function")
    if link is not None:
        method = estimator.predict_proba if labels else estimator.predict
        predictions = _on_points(method, domain)(points)[:, -outputs.shape[1] :]
        if not np.allclose(link.predictions(outputs), predictions, rtol=1e-5, atol=1e-30):
            return Unread(MISREAD)
        response = Response(outputs.shape[1], RoundedLink(link, predictions.dtype), labels)
    return Outputs(domain, response, evaluate, plain.method, None, reading)


def _on_points(method: Callable[[Any], Any], domain: Domain) -> Evaluate:
    def evaluate(points: np.ndarray) -> np.ndarray:
        try:
            return np.asarray(method(domain.rows(points))).reshape(len(points), -1)
        except Exception as error:
            error.add_note(ON_A_ROW)
            raise

    return evaluate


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


def _domain(
    estimator: Any, box: Box | None, reading: Reading | None = None, other: Any = None
) -> Domain:
    """Whole numbers are a set where the estimator encodes them, or another that gets its rows."""
    given = _laid_out(estimator, box, reading)
    domain = with_sets(_all_steps(estimator, reading), given)
    with suppress(TypeError, ValueError):  # There is no other, or it cannot be read.
        check_is_fitted(other)
        steps = _all_steps(other, None if is_constrained(other) else read_through(other))
        pairs = zip(domain.axes, with_sets(steps, given).axes, strict=True)
        domain = replace(domain, axes=tuple(own if own.levels else axis for own, axis in pairs))
    return domain


def _all_steps(estimator: Any, reading: Reading | None) -> list[Any]:
    own = unwrap(estimator).result.encoder.steps if reading is None else reading.steps
    return [*innermost(estimator)[0], *own]


def _laid_out(estimator: Any, box: Box | None, reading: Reading | None) -> Domain:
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
    # A Pipeline that starts with "passthrough" hides the names.
    first = estimator if hasattr(estimator, "feature_names_in_") else [*transformers, inner][0]
    names = getattr(first, "feature_names_in_", None)
    if names is None and reading and not transformers and box._domain.container != "numpy":
        names = reading.names
    keys = box._domain.keys
    # Older versions of LightGBM make up such names for the columns of an array.
    if names is None or all(n == f"Column_{j}" and n not in keys for j, n in enumerate(names)):
        return box._to_domain(getattr(estimator, "n_features_in_", None))
    # LightGBM and XGBoost make text of every name, and LightGBM has underscores for spaces.
    spelled = {str(key).replace(" ", "_"): key for key in keys if box._domain.container != "numpy"}
    return box._to_domain([name if name in keys else spelled.get(name, name) for name in names])


@dataclass(frozen=True)
class OtherModel(Reference):
    """The predictions of another fitted regressor."""

    estimator: Any
    domain: Domain

    def prove(self, subject: Subject, claim: Distance) -> Attempt:
        form, prover, other = subject.form, subject.prover, self._prediction
        if isinstance(other, str):
            return Attempt.failure(self.domain, other)
        if reason := _not_comparable(subject, self.domain):
            return Attempt.failure(self.domain, reason)
        own = Prediction(form, prover.scope.readout, claim.weights, claim.link)
        return prove_distance(own, other, claim.limit, claim.scales, prover.scope)

    @cached_property
    def _prediction(self) -> Prediction | str:
        """The model as a proof reads it, or why it cannot."""
        asked = Approximates(self.estimator.predict, 1.0)
        try:
            outputs = outputs_of(self.estimator, asked, Box._from_domain(self.domain))
        except (TypeError, ValueError):  # It names its columns in another way.
            return BLACK_BOX
        if outputs.domain != self.domain or outputs.response.n_outputs > 1:
            return BLACK_BOX
        other = _subject(self.estimator, outputs)
        if reason := _not_comparable(other, self.domain):
            return f"{BLACK_BOX} Its model is not read: {reason}"
        return Prediction(other.form, other.prover.scope.readout, np.ones(1), outputs.response.link)


@reads_functions
def _other_model(function: Any, domain: Domain) -> Reference | None:
    if (owner := _model_of(function)) is None:
        return None
    return Opaque() if is_classifier(owner) else OtherModel(owner, domain)


def _model_of(function: Any) -> Any:
    """Return the estimator whose `predict` a function is, or None."""
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, BaseEstimator) or getattr(function, "__name__", "") != "predict":
        return None
    return owner


def _not_comparable(subject: Subject, domain: Domain) -> str:
    if isinstance(form := unclipped(subject.form), Unread):
        return form.reason
    if not is_comparable(form):
        return "the distance between two models is proved only for trees and linear models"
    if subject.prover.domain != domain:
        return "it clamps or leaves out a column; the domain of its fit may allow a proof"
    return ""
