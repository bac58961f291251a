"""Descent on the model and ascent on the multipliers, a batch at a time."""

import math
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from skeverywhere._solvers.training.batches import Batch, split
from skeverywhere._solvers.training.terms import Cohort, LiveProblem, LiveTerm
from skeverywhere.nn import PointwiseConstraint

MOMENTUM = 0.9


class Plan(NamedTuple):
    """The length of a fit, the steps before its multipliers move, and its step sizes."""

    n_epochs: int
    n_steps: int
    warmup: int
    first_rate: float
    last_rate: float

    def learning_rate(self, step: int) -> float:
        left = (1 + math.cos(math.pi * step / self.n_steps)) / 2
        return left * self.first_rate + (1 - left) * self.last_rate


class Sampler:
    """Deals each cohort's rows into batches. An epoch is one pass over the longest cohort.

    Every step has a batch of every cohort, so shorter ones go round several times. Ranks share
    each batch, and all take the same number of steps.
    """

    def __init__(self, live: LiveProblem, batch_size: int, seed: int) -> None:
        group, self._trainable = live.problem.group, live.trainable
        self._rng = np.random.default_rng([seed, group.rank])
        wanted = {c: math.ceil(group.total(c.n_rows) / batch_size) for c in live.cohorts}
        self.n_steps = max(wanted.values())
        self.n_batches = {
            cohort: max(min(count, cohort.n_rows // self._trainable.smallest_batch), 1)
            for cohort, count in wanted.items()
        }

    def _batches(self, cohort: Cohort) -> list[Batch]:
        count = self.n_batches[cohort]
        passes = (
            split(self._rng.permutation(cohort.n_rows), count, self._trainable.device)
            for _ in range(math.ceil(self.n_steps / count))
        )
        return list(islice(chain.from_iterable(passes), self.n_steps))

    def epoch(self) -> list[tuple[Batch, ...]]:
        """Return the batches of each step, with their positions already on the device."""
        return list(zip(*map(self._batches, self.n_batches), strict=True))


class Moments:
    """Adam's state, for torch's functional form. The class form adds a tenth to a small step."""

    def __init__(self, parameters: list[Tensor], device: torch.device, momentum: float) -> None:
        self._momentum = momentum
        self._fused = device.type in ("cpu", "cuda")
        counter = torch.zeros((), dtype=torch.float32, device=device if self._fused else "cpu")
        self._state = [
            (p, torch.zeros_like(p), torch.zeros_like(p), counter.clone()) for p in parameters
        ]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        used = (state for state in self._state if state[0].grad is not None)
        parameters, means, squares, counts = map(list, zip(*used, strict=True))
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            means,
            squares,
            [],
            counts,
            fused=self._fused or None,
            amsgrad=False,
            beta1=self._momentum,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    @torch.no_grad()
    def flush(self) -> None:
        """Zero what decay has all but erased. As subnormal numbers, it would slow many CPUs."""
        for parameter, mean, _, _ in self._state:
            for tensor in (parameter, mean):
                tensor.masked_fill_(tensor.abs() < 1e-25, 0.0)


class Descent:
    """The paper's algorithm. Nothing within an epoch waits for the device."""

    def __init__(
        self,
        live: LiveProblem,
        sampler: Sampler,
        plan: Plan,
        dual_step_size: float | Literal["auto"],
    ) -> None:
        self._live, self._sampler, self._plan = live, sampler, plan
        momentum = MOMENTUM
        if dual_step_size == "auto" and live.constraints:
            # A model that answers its multipliers later than they move swings around the bounds.
            # So they all move at the pace of one step an epoch, and momentum forgets within one.
            for cohort, n_batches in sampler.n_batches.items():
                for term in cohort.terms:
                    term.subdivide(sampler.n_steps / n_batches)
            momentum = min(max(1 - 1 / sampler.n_steps, 0.5), MOMENTUM)
        self._moments = Moments(live.trainable.parameters, live.trainable.device, momentum)
        self._ascents = {
            term: _ascent(term, dual_step_size, plan.warmup * cohort.n_rows // n_batches)
            for cohort, n_batches in sampler.n_batches.items()
            for term in cohort.terms
            if term.term.constrained
        }
        self.n_steps = 0

    def run_epoch(self) -> None:
        steps, trainable = self._sampler.epoch(), self._live.trainable
        with trainable.training():
            for batches in steps:
                self._step(batches)
        trainable.group.synchronize(trainable.state())  # Their rounding may differ.

    def _step(self, batches: tuple[Batch, ...]) -> None:
        roots: list[Tensor] = []
        slopes: list[Tensor] = []
        for cohort, batch in zip(self._live.cohorts, batches, strict=True):
            scale = cohort.n_rows / len(batch.positions)
            for term, losses in cohort.evaluate(batch):
                slope = term.weight.index_select(0, batch.index).mul_(scale)
                if term in self._ascents:
                    slope.mul_(self._ascents[term]._step(losses, batch.index).add_(term.cost))
                else:
                    slope.mul_(term.cost)
                roots.append(losses)
                slopes.append(slope)
        trainable = self._live.trainable
        trainable.clear_gradient()
        trainable.backward(roots, slopes)
        trainable.complete_gradient()
        self._moments.step(self._plan.learning_rate(self.n_steps))
        self.n_steps += 1
        if self.n_steps % 100 == 0:
            self._moments.flush()


def _ascent(term: LiveTerm, step_size: float | Literal["auto"], warmup: int) -> PointwiseConstraint:
    """Return a module that steps the term's multipliers in place."""
    constraint = PointwiseConstraint(
        len(term.term),
        term.term.threshold,
        term.cap,
        step_size=step_size if step_size == "auto" else step_size / term.exchange,
        warmup=warmup,
        device=term.weight.device,
        dtype=term.weight.dtype,
    )
    constraint.dual_coef = term.multipliers
    return constraint
