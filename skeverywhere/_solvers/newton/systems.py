"""The Newton equation, solved by factorisation."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from skeverywhere._core.losses.base import Curvature, RowLoss, row_sum
from skeverywhere._core.problem import Key
from skeverywhere._core.rows import blocks
from skeverywhere._solvers.newton.design import Design
from skeverywhere._solvers.newton.envelopes import ActiveHessian, inner, read
from skeverywhere._solvers.newton.program import Iterate, Part, Program, for_each_output
from skeverywhere._solvers.newton.settings import NewtonSettings


class Direction(NamedTuple):
    """A solution p of H·p = −gradient."""

    theta: Tensor
    curvatures: Sequence[Curvature | None]  # The smooth part of H, for each part.
    n_active: int


class System(Protocol):
    def solve(self, iterate: Iterate, gradient: Tensor) -> Direction:
        """Return the Newton direction."""

    def solve_exactly_next(self) -> None:
        """Take no shortcut in the next solve."""


def flatten(theta: Tensor) -> Tensor:
    """Return θ as one column, one output after another."""
    return theta if theta.shape[1] == 1 else theta.T.reshape(-1, 1)


def unflatten(column: Tensor, n_outputs: int) -> Tensor:
    return column if n_outputs == 1 else column.reshape(n_outputs, -1).T.contiguous()


def outer_rows(vectors: Tensor, rows: Tensor) -> Tensor:
    """Return each row's gradient in the flattened θ, from its gradient in the outputs."""
    if vectors.shape[1] == 1:
        return vectors * rows
    return (vectors.unsqueeze(2) * rows.unsqueeze(1)).flatten(1)


def smooth_hessian(
    design: Design, curvature: Curvature, n_outputs: int, index: Tensor | None = None
) -> Tensor:
    """Return Σ curvature ⊗ row·rowᵀ, over all rows or over those that `curvature` is given for."""
    size, scale, p = design.size, curvature.scale, curvature.probabilities
    if scale.shape[1] > 1:  # Each output has a curvature of its own.
        columns = map(Curvature, scale.split(1, dim=1))
        return torch.block_diag(*(smooth_hessian(design, each, 1, index) for each in columns))
    width = size if p is None else n_outputs * size
    hessian = scale.new_zeros(width, width)
    for block in blocks(scale.shape[0], width // 2):
        rows = design.take(block if index is None else index[block])
        if p is None:
            hessian.addmm_(rows.T, scale[block] * rows)
            continue
        weighted = outer_rows(p[block], rows)
        for start in range(0, width - size, size):
            stop = start + size
            left = weighted[:, start:stop] * scale[block]
            hessian[start:stop, stop:] -= left.T @ weighted[:, stop:]
    if p is None:
        return for_each_output(hessian, n_outputs)
    # Each row of diag(p) − ppᵀ sums to zero, so the blocks off the diagonal give the rest.
    hessian = hessian + hessian.T
    return hessian - torch.block_diag(*hessian.reshape(n_outputs, size, n_outputs, size).sum(dim=2))


def _has_moved(old: Curvature, new: Curvature, staleness: float) -> Tensor:
    diagonal = new.diagonal()
    return (row_sum((diagonal - old.diagonal()).abs_()) > staleness * row_sum(diagonal)).ravel()


class Taylor(NamedTuple):
    """A quadratic, from its expansion at `origin`."""

    origin: Tensor
    value: float
    gradient: Tensor
    hessian: Tensor

    def expand(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        step = theta - self.origin
        gradient = self.gradient + self.times(step)
        return self.value + inner(self.gradient + gradient, step) / 2, gradient

    def times(self, direction: Tensor) -> Tensor:
        return unflatten(self.hessian @ flatten(direction), direction.shape[1])

    def dense(self, n_outputs: int) -> Tensor:
        return self.hessian

    def minimizer(self) -> Tensor:
        step = torch.linalg.solve(self.hessian, flatten(self.gradient))
        return self.origin - unflatten(step, self.origin.shape[1])


class LazyHessian:
    """One part's smooth Hessian, in which only rows whose curvature has moved are replaced."""

    def __init__(self, design: Design, n_outputs: int, settings: NewtonSettings) -> None:
        self._design, self._n_outputs, self._settings = design, n_outputs, settings
        self.cheap = design.n_rows * (design.size * n_outputs) ** 2 < settings.cheap_hessian
        self.curvature: Curvature | None = None

    def seed(self, curvature: Curvature, matrix: Tensor) -> None:
        self.curvature, self._matrix = curvature, matrix

    def update(self, new: Curvature) -> Tensor:
        old, design, n_outputs = self.curvature, self._design, self._n_outputs
        if old is not None and not self.cheap:
            spans, staleness = blocks(design.n_rows, 4 * n_outputs), self._settings.staleness
            moved = [_has_moved(old.subset(span), new.subset(span), staleness) for span in spans]
            # A large curvature that is taken out again would leave its rounding error behind.
            has_shrunk = ~(old.scale.sum() < 100 * new.scale.sum())
            index = (torch.cat(moved) | has_shrunk).nonzero().ravel()
            if len(index) < self._settings.most_stale_rows * design.n_rows:
                for span in blocks(len(index), 4 * n_outputs):
                    self._replace(new.subset(index[span]), index[span])
                return self._matrix
        self.seed(new, smooth_hessian(design, new, n_outputs))
        return self._matrix

    def _replace(self, new: Curvature, index: Tensor) -> None:
        old = self.curvature
        assert old is not None
        if old.probabilities is None or new.probabilities is None:
            changes = [Curvature(new.scale - old.scale[index])]
        else:
            changes = [new, Curvature(-old.scale[index], old.probabilities[index])]
        for change in changes:
            update = smooth_hessian(self._design, change, self._n_outputs, index)
            self._matrix = self._matrix + update
        p = old.probabilities
        if p is not None and new.probabilities is not None:
            p = p.index_copy(0, index, new.probabilities)
        self.curvature = Curvature(old.scale.index_copy_(0, index, new.scale), p)


class DirectSystem:
    """Builds the Hessian and factorises it."""

    def __init__(
        self,
        program: Program,
        n_outputs: int,
        earlier: "DirectSystem | None" = None,
        gram: Callable[[Design], Tensor | None] = lambda design: None,
    ) -> None:
        self._program, self._n_outputs, self._gram = program, n_outputs, gram
        self._penalty = program.penalty.dense(n_outputs)
        known = {} if earlier is None else earlier._by_term
        self._exact_models: dict[Design, Taylor] = earlier._exact_models if earlier else {}
        self._by_term: dict[tuple[Design, RowLoss, Key], LazyHessian] = {}
        self.hessians = []
        for part in program.parts:  # Along a path, most rows keep their curvature.
            term = self._term(part)
            self._by_term[term] = known.get(term) or self._lazy_hessian(part)
            self.hessians.append(self._by_term[term])

    @property
    def terms(self) -> list[Hashable]:
        """What identifies the program's parts, apart from their tolerances and gammas."""
        return [(*self._term(part), bool(part.envelope.gamma)) for part in self._program.parts]

    def _term(self, part: Part) -> tuple[Design, RowLoss, Key]:
        return self._program.designs[part.source], part.envelope.loss, part.key

    def _lazy_hessian(self, part: Part) -> LazyHessian:
        envelope, design = part.envelope, self._program.designs[part.source]
        lazy = LazyHessian(design, self._n_outputs, self._program.settings)
        is_fixed = envelope.loss.quadratic and envelope.cost and not lazy.cheap
        if is_fixed and (gram := self._gram(design)) is not None:
            hessian = for_each_output(2 * gram, self._n_outputs)
            lazy.seed(Curvature(2 * envelope.weight), hessian)
        return lazy

    def taylor(self, iterate: Iterate, rows: Tensor | None = None) -> Taylor:
        """Expand a program that is not shared. `rows` is the smooth Hessian, if that is known."""
        hessian = (self._smooth_rows(iterate) if rows is None else rows) + self._penalty
        return Taylor(iterate.theta, iterate.progress.primal, iterate.gradient(), hessian)

    def cost_model(self, theta: Tensor, outputs: list[Tensor]) -> Taylor:
        """Expand the objective without its bounds. A quadratic one serves later solves too."""
        program = self._program
        (part,) = (part for part in program.parts if part.envelope.cost)
        design = program.designs[part.source]
        if design in self._exact_models:
            return self._exact_models[design]
        free = replace(program, parts=[part.changed(gamma=0.0)])
        iterate = free.at(theta, [None], outputs)
        if not (part.envelope.loss.quadratic and program.basis.is_tame):
            return self.taylor(iterate)
        gram = self._gram(design)
        rows = None if gram is None else for_each_output(2 * gram, self._n_outputs)
        return self._exact_models.setdefault(design, self.taylor(iterate, rows))

    def _smooth_rows(self, iterate: Iterate) -> Tensor:
        hessian = torch.zeros_like(self._penalty)
        for part, point in zip(iterate.program.parts, iterate.points, strict=True):
            if (curvature := point.curvature()) is not None:
                hessian += self._by_term[self._term(part)].update(curvature)
        return hessian

    def solve_exactly_next(self) -> None:
        for hessian in self.hessians:
            hessian.curvature = None

    def solve(self, iterate: Iterate, gradient: Tensor) -> Direction:
        program, n_active = self._program, 0
        hessian = self._smooth_rows(iterate)
        for part, point in zip(program.parts, iterate.points, strict=True):
            if (active := point.active_hessian()) is not None:
                n_active += self._add_active_rows(hessian, program.designs[part.source], active)
        factor = self._factorize(program.group.sum(hessian).add_(self._penalty), iterate)
        step = unflatten(torch.cholesky_solve(flatten(gradient), factor).neg_(), self._n_outputs)
        if program.scales.logits:
            step -= step.mean(dim=1, keepdim=True)
        return Direction(step, [lazy.curvature for lazy in self.hessians], n_active)

    @staticmethod
    def _add_active_rows(hessian: Tensor, design: Design, active: ActiveHessian) -> int:
        count = active.rows.shape[0]
        for block in blocks(count, hessian.shape[0]):
            rows = outer_rows(active.vectors[block], design.take(active.rows[block]))
            hessian.addmm_(rows.T, rows)
        return count

    def _factorize(self, hessian: Tensor, iterate: Iterate) -> Tensor:
        """Return a Cholesky factor, with no more damping than a singular Hessian needs."""
        scales, k = self._program.scales, self._n_outputs
        if scales.logits:  # No gradient points along a common shift of the logits: fill it in.
            typical = hessian.diagonal().reshape(k, -1).mean(dim=0) / k
            hessian += torch.diag(typical).repeat(k, k)
        factor, failed = torch.linalg.cholesky_ex(hessian)
        smallest, largest, fault = read([*factor.diagonal().aminmax(), failed])
        natural = scales.curvature * (1e-3 if scales.separable else 1.0)
        if not fault and smallest * smallest > 1e-11 * (largest * largest + 1e-6 * natural):
            return factor
        if scales.separable:  # The curvature vanishes with the loss.
            natural *= min(1e6 * iterate.progress.primal / scales.unit + 1e-9, 1.0)
        diagonal = hessian.diagonal().clone()
        least_pivots = 1e-14 * (diagonal + 1e-6 * natural)
        for damping in self._program.settings.dampings:
            if damping:
                hessian.diagonal().copy_(diagonal + damping * (diagonal + natural))
            factor, failed = torch.linalg.cholesky_ex(hessian)
            if not failed and (factor.diagonal().square() > least_pivots).all():
                return factor
        raise ValueError("The losses overflow float64. Scale the columns and the target.")
