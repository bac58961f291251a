"""Early stopping: rows kept out of training, and the best model on them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from skeverywhere._core.problem import BOUND, Key, Problem, Solution, Term
from skeverywhere._core.rows import Rows
from skeverywhere._core.sample import Sample
from skeverywhere._solvers.training.terms import LiveProblem

LOSS = ("loss", 0)


class Split:
    """A problem without some of its training rows, and the problem of judging a model on them."""

    def __init__(self, problem: Problem, fraction: float, seed: int) -> None:
        self._whole = problem
        held_out = _draw(problem, fraction, np.random.default_rng(seed))
        self._kept = np.flatnonzero(~held_out)
        self.training = self._part(self._kept)
        self.validation = self._part(np.flatnonzero(held_out))

    def _is_split(self, term: Term) -> bool:
        return any(rows is self._whole.train for _, rows in term.inputs)

    def _part(self, index: np.ndarray) -> Problem:
        whole = self._whole
        share = whole.group.total(whole.weight[index].sum().item())
        subsets: dict[Rows, Rows] = {whole.train: whole.train.subset(index)}

        def part(term: Term) -> Term:
            for _, rows in term.inputs:
                if rows not in subsets:
                    subsets[rows] = rows.subset(index)
            return replace(
                term,
                inputs=tuple((sign, subsets[rows]) for sign, rows in term.inputs),
                target=term.target[index],
                weight=term.weight[index] / share,
                tolerance=None if term.tolerance is None else term.tolerance[index],
            )

        return replace(
            whole,
            terms={k: part(t) if self._is_split(t) else t for k, t in whole.terms.items()},
            train=subsets[whole.train],
            y=whole.y[index],
            weight=whole.weight[index] / share,
            sample_weight=None if whole.sample_weight is None else whole.sample_weight[index],
        )

    def narrow(self, start: Solution) -> Solution:
        """Return a solution of the whole problem as a start for the training part."""
        multipliers = {
            key: values[self._kept] if self._is_split(self._whole.terms[key]) else values
            for key, values in start.multipliers.items()
        }
        return replace(start, multipliers=multipliers)

    def widen(self, multipliers: Mapping[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        """Return the multipliers of all rows: zero on those that were held out."""
        widened = dict(multipliers)
        for key, values in multipliers.items():
            if self._is_split(self._whole.terms[key]):
                widened[key] = np.zeros(len(self._whole.train))
                widened[key][self._kept] = values
        return widened


def _draw(problem: Problem, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Mark the rows to hold out: the same share of each class, and never a class's last row."""
    n_rows = len(problem.train)
    strata = problem.y if problem.task.is_classification else np.zeros(n_rows)
    held_out = np.zeros(n_rows, dtype=bool)
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        held_out[members[: min(round(fraction * len(members)), len(members) - 1)]] = True
    if not held_out.any():
        raise ValueError(
            f"validation={fraction} holds out none of {n_rows} rows. Raise it, or pass None."
        )
    return held_out


def given_rows(problem: Problem, X: Any, y: Any, criterion: str) -> Problem:
    """Return the problem of judging a model on a user's raw rows."""
    task, bound = problem.task, problem.terms[BOUND]
    sample, terms = Sample.of(X, y, task, problem.encode, problem.group), {}
    if criterion == "objective" and bound.constrained and not bound.hard:
        for key, side in problem.error_bound.items():
            tolerance = _carried_over(side, problem, task.encode(sample.targets))
            terms[key] = sample.term(side.loss, tolerance=tolerance, gamma=bound.gamma)
    y = task.encode(sample.targets)
    return replace(problem, terms=terms, train=sample.rows, y=y, weight=sample.weight)


def _carried_over(bound: Term, problem: Problem, y: np.ndarray) -> np.ndarray:
    """Return the tolerance of other rows, given that it depends on the class at most."""
    assert bound.tolerance is not None
    classifies, tolerance = problem.task.is_classification, bound.tolerance.numpy()
    own, other = (t if classifies else np.zeros(len(t), dtype=int) for t in (problem.y, y))
    by_class = np.full(len(problem.task.labels) or 1, np.inf)
    by_class[own] = tolerance
    if (by_class[own] != tolerance).any():
        raise ValueError(
            "With a tolerance per row, criterion='objective' needs a fraction as validation. "
            "For rows of your own, pass criterion='loss'."
        )
    # Another rank may hold the only rows of a class.
    return np.min(problem.group.gather(by_class), axis=0)[other]


class EarlyStopping:
    """Scores the model on held-out rows, and keeps the state in which it did best."""

    def __init__(
        self, live: LiveProblem, held_out: Problem, criterion: str, chunk_size: int
    ) -> None:
        task, labels = held_out.task, held_out.task.labels
        y = np.array(labels)[held_out.y] if labels else held_out.y
        loss = Term(((1.0, held_out.train),), task.loss, task.target(y, task.loss), held_out.weight)
        terms = {LOSS: replace(loss, cost=1.0)}
        if criterion == "objective":
            terms |= {key: replace(term, cost=0.0) for key, term in held_out.error_bound.items()}
        self._judge = LiveProblem(replace(held_out, terms=terms), live.trainable)
        self._chunks = self._judge.chunks(chunk_size)
        self._criterion = criterion
        self._state = live.trainable.state() + [term.multipliers for term in live.constraints]
        self._best_state: list[torch.Tensor] = []
        self._best_score = math.inf
        self.n_stale = 0  # Epochs since the best one.

    def _accuracy(self) -> float:
        held_out, z = self._judge.problem, self._judge.terms[LOSS].z.cpu()
        predicted = (z[:, 0] > 0).long() if z.shape[1] == 1 else z.argmax(dim=1)
        correct = predicted == torch.from_numpy(held_out.y)
        return held_out.group.total(held_out.weight[correct].sum().item())

    def _score(self) -> float:
        self._judge.refresh(self._chunks)
        if self._criterion == "accuracy":
            return self._accuracy()
        penalty = self._judge.problem.task.unit * self._judge.trainable.penalty()
        return self._judge.summary()["objective"] - penalty

    def judge(self, *, may_keep: bool) -> dict[str, float]:
        """Return the present model's entry in `history_`, and keep its state if it is the best."""
        score = self._score()
        badness = -score if self._criterion == "accuracy" else score
        self.n_stale += may_keep
        if may_keep and badness < self._best_score:
            self._best_score, self.n_stale = badness, 0
            self._best_state = [tensor.detach().clone() for tensor in self._state]
        return {f"validation_{self._criterion}": score}

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, best in zip(self._state, self._best_state, strict=False):
            tensor.copy_(best)
