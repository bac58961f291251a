"""A problem's terms on the device, with their multipliers and their latest outputs."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.dual_step import round_down
from skeverywhere._core.losses.base import CallableLoss
from skeverywhere._core.objective import hinge_and_complementarity, holds
from skeverywhere._core.problem import Function, Key, Problem, Term, output_cache
from skeverywhere._core.rows import Rows
from skeverywhere._solvers.training.batches import Batch, split
from skeverywhere._solvers.training.trainable import Trainable


def typical_change(term: Term, problem: Problem) -> float:
    """Return about how much a term's loss moves when the outputs move by their spread."""
    task, group = problem.task, problem.group
    if not isinstance(term.loss, CallableLoss):
        return replace(task, loss=term.loss).unit
    # A user's function has no known unit, so its slope is measured.
    z = torch.tensor(task.baseline).repeat(len(term), 1).requires_grad_()
    losses = term.loss.value(z, term.target.clone())
    if not losses.requires_grad:
        name = getattr(term.loss.function, "__name__", "The function")
        raise ValueError(
            f"{name} gives no gradient. Compute it from `output` with torch operations."
        )
    slopes = torch.autograd.grad(losses.sum(), z)[0].abs().nan_to_num_(0.0, 0.0).sum(dim=1)
    return task.spread * group.total(torch.dot(slopes, term.weight).item()) or task.unit


class LiveTerm:
    """A term during training: Σ weight·(cost + multiplier)·ℓ, in units of `task.unit`.

    `cost`, `cap` and `multipliers` are multiples of `exchange`, the size of a typical step of a
    multiplier. It starts where the term weighs as much as the objective, whose units may differ.
    """

    def __init__(
        self, term: Term, problem: Problem, objective_unit: float, trainable: Trainable
    ) -> None:
        self.term, send = term, trainable.send
        self.unit = typical_change(term, problem)
        self.exchange = objective_unit / self.unit
        self.cost = term.cost / self.exchange
        self.cap = round_down(term.gamma / self.exchange, trainable.dtype)
        self.weight = send(term.weight * (self.exchange / problem.task.unit))
        self.target = send(term.target)
        self.threshold = send(term.threshold)
        self.tolerance = self.threshold if term.tolerance is None else send(term.tolerance)
        self.multipliers = torch.zeros_like(self.weight)
        self.z = self.weight.new_zeros(len(term), problem.task.n_outputs)

    @property
    def gamma(self) -> float:
        return math.inf if self.term.hard else self.cap

    def start_from(self, multipliers: np.ndarray) -> None:
        values = torch.from_numpy(multipliers / self.exchange).to(self.weight.dtype)
        self.multipliers.copy_(values).clamp_(0, self.cap).masked_fill_(self.threshold.isinf(), 0)

    def subdivide(self, factor: float) -> None:
        """Count the multipliers in a unit `factor` times smaller. The term stays the same."""
        self.exchange /= factor
        self.cost = self.term.cost / self.exchange
        self.cap = round_down(self.term.gamma / self.exchange, self.weight.dtype)
        self.weight /= factor
        self.multipliers.mul_(factor).clamp_(max=self.cap)

    def dual_coef(self) -> np.ndarray:
        """Return the multipliers in the problem's units, with those at the cap exactly gamma."""
        values = self.multipliers.cpu().double().numpy()
        return np.where(values < self.cap, values * self.exchange, self.term.gamma)

    def losses(self) -> Tensor:
        """Return each row's loss when it was last evaluated."""
        return self.term.loss.value(self.z, self.target)

    def sums(self) -> tuple[Tensor, Tensor]:
        """Return the sums and the maxima of which `summary` is made."""
        losses = self.losses()
        loss = self.cost * torch.dot(self.weight, losses)
        zero = torch.zeros_like(loss)
        if not self.term.constrained:
            return torch.stack([loss, *[zero] * 4]), torch.stack([zero, zero])
        hinge, _ = hinge_and_complementarity(losses - self.threshold, 0.0, self.gamma)
        violation = (self.term.loss.error(self.z, self.target) - self.tolerance).clamp_(min=0)
        counts = [(violation > 0).sum(), (self.multipliers >= self.cap).sum()]
        dual_coef = self.multipliers * self.exchange
        sums = [loss, self.weight @ hinge, dual_coef.sum(), *(n.to(loss.dtype) for n in counts)]
        return torch.stack(sums), torch.stack([violation.max(), dual_coef.max()])


class Cohort:
    """Terms whose rows line up, so that a batch evaluates each of their views once."""

    def __init__(self, terms: list[LiveTerm], trainable: Trainable) -> None:
        self.terms = terms
        self.n_rows = len(terms[0].term)
        self._views = list(dict.fromkeys(rows for live in terms for _, rows in live.term.inputs))
        self._trainable = trainable

    def evaluate(self, batch: Batch) -> Iterator[tuple[LiveTerm, Tensor]]:
        """Yield each term with its losses on a batch, and remember the outputs."""
        outputs = dict(zip(self._views, self._trainable.outputs(self._views, batch), strict=True))
        for live in self.terms:
            z = live.term.combine(outputs.__getitem__)
            live.z.index_put_((batch.index,), z.detach())  # MPS lacks index_copy in torch 2.7.
            yield live, live.term.loss.value(z, live.target.index_select(0, batch.index))


class LiveProblem:
    """A model in training, and the terms that bear on it."""

    def __init__(self, problem: Problem, trainable: Trainable) -> None:
        self.problem, self.trainable = problem, trainable
        unit = typical_change(problem.objective, problem)
        self.terms = {k: LiveTerm(t, problem, unit, trainable) for k, t in problem.in_force.items()}
        self.constraints = [live for live in self.terms.values() if live.term.constrained]
        aligned: dict[Rows, list[LiveTerm]] = {}
        for live in self.terms.values():
            views = [rows for _, rows in live.term.inputs]
            leading = problem.train if problem.train in views else views[0]
            aligned.setdefault(leading, []).append(live)
        self.cohorts = [Cohort(terms, trainable) for terms in aligned.values()]

    def chunks(self, size: int) -> list[tuple[Cohort, Batch]]:
        """Cut every cohort into consecutive batches of at most `size` rows."""
        device = self.trainable.device
        return [
            (cohort, batch)
            for cohort in self.cohorts
            for batch in split(np.arange(cohort.n_rows), math.ceil(cohort.n_rows / size), device)
        ]

    @torch.no_grad()
    def refresh(self, chunks: list[tuple[Cohort, Batch]]) -> None:
        """Evaluate every row with the present model."""
        for cohort, batch in chunks:
            list(cohort.evaluate(batch))

    def snapshot(self) -> Function:
        """Return the present model, as one that further training leaves alone."""
        return deepcopy(self.trainable.export())

    def holds(self) -> bool:
        return holds(self.problem, output_cache(self.trainable.export()))

    def multipliers(self) -> dict[Key, np.ndarray]:
        return {key: live.dual_coef() for key, live in self.terms.items() if live.term.constrained}

    def summary(self) -> dict[str, float]:
        """Return a row of `history_`, from each row's latest outputs."""
        group, unit = self.problem.group, self.problem.task.unit
        sums, maxima = zip(*(live.sums() for live in self.terms.values()), strict=True)
        totals = group.sum(torch.stack(sums).sum(dim=0)).tolist()
        loss, hinge, dual_sum, n_violated, n_saturated = totals
        max_violation, dual_max = map(group.largest, torch.stack(maxima).amax(dim=0).tolist())
        n_multipliers = group.total(sum(len(live.term) for live in self.constraints))
        return {
            "objective": unit * (loss + hinge + self.trainable.penalty()),
            "loss": unit * loss,
            "n_violated": int(n_violated),
            "max_violation": max_violation,
            "dual_mean": dual_sum / max(n_multipliers, 1),
            "dual_max": dual_max,
            "n_saturated": int(n_saturated),
        }

    def initial_objective(self) -> float:
        """Return the objective before training, which must be finite."""
        objective = self.summary()["objective"]
        if not math.isfinite(objective):
            raise ValueError(
                "The loss is not finite before training starts. Check the model and any function "
                "of your own at outputs near the mean target, and scale very large inputs."
            )
        return objective
