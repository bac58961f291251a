"""One data set, checked, encoded and compiled to terms."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np
from scipy import sparse

from skeverywhere._core.group import Group
from skeverywhere._core.objective import violations
from skeverywhere._core.problem import Function, Key, Outputs, Problem, Term, error_bound_terms
from skeverywhere._core.rows import Table
from skeverywhere._core.sample import Sample, check_lengths, normalized_weights
from skeverywhere._core.sklearn_private import num_samples
from skeverywhere._fitting import compilation
from skeverywhere._fitting.automatic import chosen_alpha
from skeverywhere._fitting.encoder import Encoder
from skeverywhere._fitting.inputs import check_weights, raw_rows
from skeverywhere._fitting.shifts import EqualSteps
from skeverywhere._fitting.spec import Spec
from skeverywhere._models.linear import Linear
from skeverywhere._models.moments import column_scales
from skeverywhere.constraints import Monotonic
from skeverywhere.objectives import Objective
from skeverywhere.tolerances import target_names


class TrainingSet:
    """Everything about a fit that depends on neither `tolerance` nor `gamma`.

    `full` has the rows as the user gave them. `train` lacks those of weight zero, which are as
    good as absent. Both are encoded as `predict` encodes them.

    A cross-fitting preprocessor gives the training rows a second encoding, `learned`, which hides
    their own targets. The mean loss and a soft bound use it, as in a Pipeline. Everything that is
    promised of `predict` does not: a hard bound, the constraints, and all measured violations.
    """

    def __init__(self, spec: Spec, X: Table, y: Table, sample_weight: Table, group: Group) -> None:
        self._spec, self.group = spec, group
        X = raw_rows(X, spec.model, spec.preprocessor is not None)
        names, y = target_names(y), spec.targets.check(y)
        check_lengths(num_samples(X), y)
        self.given_weights = weights = spec.targets.weigh(y, check_weights(sample_weight, y), group)
        weight, total_weight = normalized_weights(weights, len(y), group)
        task, self.bounded_loss = spec.targets.fit(y, weight, group)
        task, y = replace(task, names=names), task.check(y)
        self.encoder, rows, learned = Encoder.fit(spec, X, y, weights, task, group)
        self.is_cross_fitted = learned is not rows
        self.train = self.full = Sample(
            X, y, rows, weight, total_weight, task, self.encoder.alike, group
        )
        self._kept = None
        if weights is not None and not weights.all():
            self._kept = np.flatnonzero(weights)
            self.train, weights = self.full.subset(self._kept), weights[self._kept]
        self.weights, self._y = weights, task.encode(self.train.targets)
        self.learned = self.train
        if self.is_cross_fitted:
            kept = learned if self._kept is None else learned.subset(self._kept)
            self.learned = replace(self.train, rows=kept)

        self._steps, self.stand_ins = EqualSteps(self.train), {}
        is_plain = type(spec.model) is Linear and spec.preprocessor is None
        if is_plain and self._kept is None and group.size == 1 and not spec.requirements:
            for name, constraint in spec.constraints.items():
                with compilation.blaming(name):
                    if self._steps.suit(constraint):
                        self.stand_ins[name] = self._steps.first
        self._extra = compilation.compile_constraints(
            spec.constraints, self.train, stand_ins=self.stand_ins
        )
        # StayClose and TotalVariation read no targets, and describe what `predict` does.
        sample = self.train if isinstance(spec.objective, Objective) else self.learned
        self.errors = self._objective = compilation.compile_objective(spec.objective, sample)
        if spec.objective is not None or self.bounded_loss != task.loss:
            self.errors = self.learned.term(self.bounded_loss)
        self._alpha, self._penalty_scale = spec.alpha or 0.0, None
        if spec.alpha is None:
            problem = self.problem(math.inf, 0.0)
            self._alpha = chosen_alpha(spec, problem)
            if type(spec.model) is Linear:
                self._penalty_scale = column_scales(*problem.typical, group)

    def problem(self, tolerance: float | np.ndarray, gamma: float) -> Problem:
        """Return the problem at a tolerance that is one number, or one for each given row."""
        if self._kept is not None and np.ndim(tolerance):
            tolerance = np.asarray(tolerance)[self._kept]
        train = self.train
        errors = self.as_predicted(self.errors) if math.isinf(gamma) else self.errors
        terms = compilation.with_error_bound(self._objective, errors, train, tolerance, gamma)
        return Problem(
            terms=terms | self._extra,
            alpha=self._alpha,
            intercept=self._spec.intercept,
            task=train.task,
            train=self.learned.rows,
            y=self._y,
            weight=train.weight,
            sample_weight=self.weights,
            group=self.group,
            encode=train.encode,
            domain=self.encoder.inputs,
            penalty_scale=self._penalty_scale,
            is_standardized=self._spec.alpha is None,
        )

    def as_predicted(self, term: Term) -> Term:
        """Return a term with the training rows encoded as `predict` encodes them."""
        if self.is_cross_fitted and term.inputs[0][1] is self.learned.rows:
            return replace(term, inputs=((1.0, self.train.rows),))
        return term

    def violations(self, key: Key, term: Term, function: Function, outputs: Outputs) -> np.ndarray:
        """Return the violation of each row that a term stands for, as `predict` has it."""
        if key[0] not in self.stand_ins:
            return violations(self.as_predicted(term), outputs)
        constraint = cast(Monotonic, self._spec.constraints[key[0]])
        return self._steps.violations(constraint, key[1], term, function)

    def given_terms(self, problem: Problem, tolerance: float | np.ndarray) -> Mapping[Key, Term]:
        """Return the bounds on the given rows, those of weight zero included."""
        if self._kept is None:
            return problem.terms
        full = replace(self.full, group=Group())  # Other ranks may have no such rows.
        terms = compilation.compile_constraints(self._spec.constraints, full, check=False)
        return terms | error_bound_terms(full.term(self.bounded_loss, tolerance=tolerance))

    def positions(self, key: Key, index: np.ndarray) -> np.ndarray:
        """Return the positions of a term's rows among the given ones."""
        constraint = self._spec.constraints.get(key[0])
        has_own_rows = key[0] in self._spec.requirements or (
            constraint and constraint._has_own_rows
        )
        if self._kept is None or has_own_rows:
            return index
        return self._kept[index]

    def fingerprint(self) -> str:
        """Return a digest of the training rows, to tell whether multipliers belong to them."""
        data, digest = self.train.rows.data, hashlib.blake2b(self._y.tobytes())
        if sparse.issparse(data) or (isinstance(data, np.ndarray) and data.dtype != object):
            probe = data[:: max(len(self._y) // 1000, 1)]
            digest.update((probe.data if sparse.issparse(probe) else probe).tobytes())
        digest.update(b"" if self._kept is None else self._kept.tobytes())
        return digest.hexdigest()
