"""Repairs another library's fitted model, and hands it back in its own class."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._core.threads import one_blas_thread
from skeverywhere._estimators.unwrap import innermost, is_constrained
from skeverywhere._fitting.compilation import blaming
from skeverywhere._forms.additive import Line
from skeverywhere._forms.base import Form, Unread
from skeverywhere._forms.trees import TreeEnsemble
from skeverywhere._readers.registry import Reading
from skeverywhere._readers.steps import dense, transformed
from skeverywhere._repair.cases import limits_of
from skeverywhere._repair.coefficients import Coefficients
from skeverywhere._repair.demands import Cases, Demand, Version, demand_of
from skeverywhere._repair.leaves import Leaves, Probabilities
from skeverywhere._repair.rounds import repaired
from skeverywhere._repair.unknowns import Unknowns
from skeverywhere._table.columns import column_names, is_frame
from skeverywhere._table.values import listed
from skeverywhere._verify.progress import PATIENCE
from skeverywhere.box import Box
from skeverywhere.constraints import RequiredCases
from skeverywhere.requirements import Bounded, Decreasing, Increasing, Indifferent, Slope
from skeverywhere.verification import SPARSE_ROWS, Outputs, _subject, outputs_of

__all__ = ["repair"]

KINDS = (Increasing, Decreasing, Indifferent, Slope, RequiredCases)
TIME_LIMIT = 60.0  # Seconds to prove the original, as in `verify`. Work limits later proofs.
ABOUT_F = Indifferent(0)  # Any requirement that is about f finds the same outputs.


def repair(
    estimator: Any, constraints: Mapping[str, Any], X: Any, *, domain: Box | None = None
) -> Any:
    """Return a copy of a fitted model that meets some requirements, and predicts nearly as it did.

    Only the values of the leaves, or the coefficients, change, so as to move f on `X` as little as
    they can in the mean square. A direction is met by every tree by itself. The copy is of the same
    class, and needs no skeverywhere to load or to predict. Each requirement is proved of the copy,
    as :func:`verify` reads it, or else this raises. A model that complies comes back unchanged.

    Parameters
    ----------
    estimator : estimator
        A fitted linear model, tree, forest or boosted ensemble of scikit-learn, LightGBM or
        XGBoost, alone or in a Pipeline or a search. It is left as it is.
    constraints : dict of {str: requirement}
        :class:`Increasing`, :class:`Decreasing`, :class:`Indifferent` and :class:`RequiredCases`,
        and for a linear model also :class:`Slope`. All are in the raw columns that `estimator`
        takes.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Raw rows on which the predictions are to change least, such as the training rows. No
        targets are needed.
    domain : Box, default=None
        Where the requirements must hold. `X` fills the columns that it does not name, and None
        stands for ``Box.from_rows(X)``.

    Returns
    -------
    estimator
        The repaired copy.

    Raises
    ------
    InfeasibleToleranceError
        If the constraints conflict. Its `constraints` names them. For trees, that is among the
        repairs that keep each tree in order by itself.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import GradientBoostingRegressor
    >>> from skeverywhere import Box, Increasing, repair, verify
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = GradientBoostingRegressor(n_estimators=30, random_state=0).fit(X, y)
    >>> fixed = repair(model, {"bmi": Increasing("bmi")}, X)
    >>> [verify(m, Increasing("bmi"), Box.from_rows(X)).status for m in (model, fixed)]
    ['refuted', 'proved']
    """
    _check_constraints(constraints)
    if is_constrained(estimator):
        raise TypeError(
            "repair is for other libraries' models, since it would void a certificate. Fit this "
            "one again with the requirements among its constraints."
        )
    box = Box.from_rows(X)
    if isinstance(domain, Box):
        domain = Box._from_domain(domain._over(box._domain))
    box = box if domain is None else domain
    outputs = outputs_of(estimator, ABOUT_F, box)
    original, reading = _version(estimator, outputs), outputs.reading
    steps, inner = innermost(estimator)
    assert reading is not None
    kind, scope = _kind(inner, original.subject.form, reading), original.subject.prover.scope

    def inputs_of(rows: Any) -> np.ndarray:
        if reading.on_sparse and not steps and sparse.issparse(rows):
            raise ValueError(f"{SPARSE_ROWS}.")
        # Steps find their columns by name, but a form takes them by position.
        has_names = is_frame(rows) and outputs.domain.container != "numpy"
        if has_names and not steps and (names := column_names(rows)) != outputs.domain.keys:
            raise ValueError(
                f"The rows have the columns {listed(names)}. Give them those of the fit, in the "
                f"same order: {listed(outputs.domain.keys)}."
            )
        return np.asarray(dense(transformed([*steps, *reading.steps], rows)), dtype=np.float64)

    def written(form: Form) -> Version:
        assert reading.rewritten is not None
        other = copy.deepcopy(estimator, {id(inner): reading.rewritten(form)})
        version = _version(other, outputs_of(other, ABOUT_F, box))
        if isinstance(version.subject.form, Unread):
            raise ValueError(f"The copy cannot be read back: {version.subject.form.reason}")
        return version

    demands = [
        demand
        for name, constraint in constraints.items()
        for demand in _demands(name, constraint, outputs, inputs_of)
    ]
    unknowns = partial(kind, original.subject.form, inputs_of(X), scope)
    scope.deadline = time.monotonic() + TIME_LIMIT
    with one_blas_thread(), _progress() as report:
        version = repaired(original, demands, unknowns, written, report)
    return (written(original.subject.form) if version is original else version).model


def _check_constraints(constraints: Any) -> None:
    if not isinstance(constraints, Mapping):
        raise TypeError(
            "constraints must be a dict from names to requirements, such as "
            f"{{'income': Increasing('income')}}; got {constraints!r}."
        )
    for name, constraint in constraints.items():
        if isinstance(constraint, Bounded):
            raise ValueError(
                f"repair does not impose Bounded, as {name!r} asks. Clip the predictions, which "
                "changes only those that are out of range, and keeps directions and Indifferent."
            )
        if not isinstance(constraint, KINDS):
            raise ValueError(
                f"repair cannot impose {name!r}, which is {constraint!r:.60}. It takes "
                "Increasing, Decreasing, Indifferent, RequiredCases and, for a linear model, Slope."
            )


def _version(estimator: Any, outputs: Outputs) -> Version:
    subject = _subject(estimator, outputs)
    subject.prover.scope.sharpens = False  # Only whether a claim holds is of use here.
    return Version(estimator, subject, outputs.reading and outputs.reading.scores)


def _kind(model: Any, form: Form, reading: Reading) -> Callable[..., Unknowns]:
    """Return what stands for a form's leaves or coefficients."""
    if isinstance(form, TreeEnsemble):
        return Probabilities if reading.are_probabilities else Leaves
    if isinstance(form, Line):
        return Coefficients
    reason = form.reason if isinstance(form, Unread) else "it is neither trees nor a linear model."
    raise ValueError(f"{type(model).__name__} cannot be repaired: {reason}")


def _demands(
    name: str, constraint: Any, outputs: Outputs, inputs_of: Callable[[Any], np.ndarray]
) -> list[Demand]:
    assert outputs.reading is not None
    with blaming(name):
        if isinstance(constraint, RequiredCases):
            inputs = inputs_of(constraint.X)
            limits = limits_of(constraint, len(inputs), outputs.response)
            return [Cases(name, constraint.X, inputs, limits)]
        if isinstance(constraint, Slope) and not outputs.reading.form.is_straight:
            raise ValueError("trees move in steps, so Slope is for linear models only.")
        return [demand_of(name, p) for p in constraint._probes(outputs.domain, outputs.response)]


@contextmanager
def _progress() -> Iterator[Callable[[], object]]:
    """Count the rounds of a long repair, in a terminal or a notebook."""
    from tqdm.auto import tqdm  # Here, as it warns in a notebook that has no widgets.

    layout = "repairing: round {n}, {elapsed}"
    with tqdm(bar_format=layout, delay=PATIENCE, leave=False, disable=None) as bar:
        yield bar.update
