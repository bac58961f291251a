"""What every imposition needs to know of a model on the domain."""

from functools import partial
from typing import NamedTuple

import numpy as np

from skeverywhere._core.problem import Function
from skeverywhere._core.rows import CPU, DenseRows, FeatureRows, Rows
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.encoder import Encoder
from skeverywhere._forms.base import Clipped, Form
from skeverywhere._impose.rescaling import UNBOUNDED, Range, clipped
from skeverywhere._models.linear import FeatureMap, LinearFunction
from skeverywhere._verify.probes.base import Subject
from skeverywhere._verify.prover import Prover


class Budget(NamedTuple):
    """The limits of the loop, and the margins and widths that suit a kind of model."""

    n_rounds: int
    margin: float  # Inside a limit, relative to the target's spread over the axis.
    widths: tuple[float, float, float]  # Of a stencil of each order, relative to the axis.
    n_first_points: int = 0


LINEAR = Budget(60, 1e-3, (0.0, 1e-5, 1e-3))
NETWORK = Budget(4, 2e-2, (0.0, 2e-2, 1e-1), n_first_points=256)  # A round is a whole training.


class Oracle:
    """Evaluates, encodes and reads the models of one fit: networks, or else on `features`."""

    def __init__(
        self, encoder: Encoder, task: Task, prover: Prover, features: FeatureMap | None
    ) -> None:
        assert encoder.domain is not None
        self._encoder, self.task, self.prover, self.features = encoder, task, prover, features
        self.domain, self.budget = encoder.domain, NETWORK if features is None else LINEAR
        self._reads_points = encoder.reads_points_of(self.domain)
        self._last: tuple[Function, Subject] | None = None
        # Not the fit's own seed, so that a convex fit is the same every time.
        self.rng = np.random.default_rng(0)
        self.blank: Form | None = None  # A model on the features, with no weights yet.
        if features is not None:
            shape = task.n_outputs, self.encode(self.domain.low[None]).data.shape[1]
            self.blank = prover.form(LinearFunction(np.zeros(shape), np.zeros(shape[0]), features))

    @property
    def is_decidable(self) -> bool:
        return self.blank is not None and self.blank.is_decidable

    def subject(self, function: Function) -> Subject:
        """Return a model on the domain. The last one is remembered, and so are its proofs."""
        if self._last is None or self._last[0] is not function:
            evaluate = partial(self._evaluate, function)
            self._last = function, Subject(evaluate, self.prover.form(function), self.prover)
        return self._last[1]

    def confirmed(self, function: Function, output_range: Range = UNBOUNDED) -> Subject:
        """Return a model for a verdict: checked against its predictions, and clipped if need be."""
        subject = self.subject(function)
        form = self.prover.confirmed(subject.form, subject.evaluate)
        if output_range == UNBOUNDED:
            return subject._replace(form=form)
        evaluate = partial(self._evaluate, clipped(function, output_range))
        return Subject(evaluate, Clipped(form, *output_range), self.prover)

    def encode(self, points: np.ndarray) -> Rows:
        rows = self._inputs(points)
        if self.features is None:
            return rows
        return FeatureRows(self.features(rows).take(slice(None), CPU).numpy())

    def _evaluate(self, function: Function, points: np.ndarray) -> np.ndarray:
        return function.outputs(self._inputs(points))

    def _inputs(self, points: np.ndarray) -> Rows:
        if self._reads_points:
            return DenseRows(points)
        return self._encoder(self.domain.rows(points), warn=False)
