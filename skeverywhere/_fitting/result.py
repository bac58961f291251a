"""What a solve returns: a value that predicts, measures rows, and reports on its training."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import Bunch

from skeverywhere._core.certificate import Certificate
from skeverywhere._core.group import Group
from skeverywhere._core.losses.base import RowLoss
from skeverywhere._core.objective import violation
from skeverywhere._core.problem import Function, Key, Outputs, Term, output_cache
from skeverywhere._core.rows import Rows, Table
from skeverywhere._core.sample import Sample
from skeverywhere._core.tasks import Task
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._fitting.encoder import Encoder
from skeverywhere.constraints import Constraint
from skeverywhere.requirements import Requirement
from skeverywhere.tolerances import Tolerance, evaluate_tolerance


class Measures(NamedTuple):
    """How each row fares against one requirement. With several transforms, the worst counts."""

    error: np.ndarray
    tolerance: np.ndarray

    @property
    def violation(self) -> np.ndarray:
        return violation(self.error, self.tolerance)


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A fitted model, with what was asked of it, so that any raw rows can be checked."""

    function: Function
    encoder: Encoder
    task: Task
    bounded_loss: RowLoss
    rule: Tolerance  # The tolerance, as something that can be evaluated on any rows.
    constraints: Mapping[str, Constraint]

    def rows(self, X: Table) -> Rows:
        return self.encoder(self.encoder.raw(X))

    def outputs(self, X: Table) -> np.ndarray:
        """Return predictions or logits, of shape (n_rows, n_outputs)."""
        if (box := self.encoder.limits) is not None and not (inside := box.contains(X)).all():
            warnings.warn(
                f"{np.count_nonzero(~inside):,} of {len(inside):,} rows lie outside the domain, "
                f"{box}. The polynomial was fitted for that domain alone.",
                stacklevel=3,
            )
        with torch_defaults():
            outputs = self.function.outputs(self.rows(X))
        if not (finite := np.isfinite(outputs)).all():
            warnings.warn(
                f"The outputs of {np.count_nonzero(~finite.all(axis=1)):,} of {len(outputs):,} "
                "rows are not finite. Look there for values so large that they overflow.",
                RuntimeWarning,
                stacklevel=3,
            )
        return outputs

    @torch_defaults()
    def measure(self, X: Table, y: Table = None, constraint: str | None = None) -> Measures:
        """Measure rows against a constraint, or by default against the error bound."""
        terms = self._terms(self.sample(X, y), constraint)
        return self._measures(terms, output_cache(self.function))

    @torch_defaults()
    def measure_with_losses(self, sample: Sample, outputs: Outputs) -> tuple[Measures, np.ndarray]:
        """Add each row's loss, which counts both sides even where the bound sees one."""
        losses = sample.term(self.task.loss).losses(outputs).numpy()
        return self._measures(self._terms(sample, None), outputs), losses

    @staticmethod
    def _measures(terms: list[Term], outputs: Outputs) -> Measures:
        error = np.array([term.errors(outputs).numpy() for term in terms])
        tolerance = np.array([np.asarray(term.tolerance) for term in terms])
        if len(terms) == 1:
            return Measures(error[0], tolerance[0])
        with np.errstate(invalid="ignore"):  # An infinite error on a free row.
            worst = (error - tolerance).argmax(axis=0), np.arange(error.shape[1])
        return Measures(error[worst], tolerance[worst])

    @torch_defaults()
    def sample(self, X: Table, y: Table) -> Sample:
        """Check and encode raw rows. They then serve every fit on one path."""
        X = self.encoder.raw(X)
        return Sample.of(X, y, self.task, self.encoder.like(X).alike, Group())

    def _terms(self, sample: Sample, name: str | None) -> list[Term]:
        if name is None:
            tolerance = evaluate_tolerance(self.rule, sample)
            return sample.term(self.bounded_loss, tolerance=tolerance).by_target()
        if name not in self.constraints:
            raise ValueError(
                f"There is no constraint {name!r}; the fitted ones are {list(self.constraints)}. "
                "A requirement on the domain has a verdict and no rows: see certificate_.verdicts."
            )
        return self.constraints[name]._terms(sample)


@dataclass(frozen=True, eq=False, repr=False)
class Result(Predictor):
    """A certified fit. Its arrays line up with the rows as the user gave them."""

    gamma: float
    tolerance: float | np.ndarray
    sample_weight: np.ndarray | None  # Multipliers are per unit of weight.
    dual_coef: np.ndarray
    violation: np.ndarray
    by_constraint: Mapping[str, Bunch]
    certificate: Certificate
    history: Mapping[str, np.ndarray]
    n_iter: int
    device: str
    resume: tuple[str, Mapping[Key, np.ndarray]] | None  # A digest of rows, and their multipliers.
    warning: str = ""  # Why it did not converge.
    requirements: Mapping[str, Requirement] | None = None  # Those that the verdicts are about.
    is_shifted: bool = False  # If so, it was moved after the solve, and has no multipliers.
    summary: Mapping[str, Any] | None = None  # As `summary_of` makes it.
