"""What every solve on the same rows shares: features, coordinates, designs and Hessians."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from skeverywhere._core.losses.base import FAR, Curvature, PolyhedralLoss, SmoothLoss
from skeverywhere._core.losses.logits import Shortfall
from skeverywhere._core.problem import OBJECTIVE, Function, Inputs, Key, Problem, Term
from skeverywhere._core.rows import Rows
from skeverywhere._core.sample import equal_weights
from skeverywhere._models.linear import FeatureMap, LinearFunction, featurize
from skeverywhere._models.moments import column_moments
from skeverywhere._solvers.newton.active_set import PathPoint
from skeverywhere._solvers.newton.basis import View, fit_basis, mean_squares, penalty_scale
from skeverywhere._solvers.newton.conjugate_gradients import IterativeSystem
from skeverywhere._solvers.newton.design import Design, combine, make_design
from skeverywhere._solvers.newton.envelopes import PolyhedralEnvelope, SmoothEnvelope
from skeverywhere._solvers.newton.program import Part, Penalty, Program, Scales
from skeverywhere._solvers.newton.settings import NewtonSettings
from skeverywhere._solvers.newton.systems import DirectSystem, System, smooth_hessian


class _Source(NamedTuple):
    view: View
    design: Design
    gain: float


class Cache:
    """Turns problems on one set of training rows into programs, and θ back into models."""

    def __init__(
        self,
        problem: Problem,
        features: FeatureMap,
        device: torch.device,
        settings: NewtonSettings,
        encoded: Mapping[Rows, Rows] | None = None,
    ) -> None:
        self.features, self.device, self.settings = features, device, settings
        known = encoded or {}
        self._encoded = {rows: known[rows] for rows in problem.views if rows in known}
        task, self._group = problem.task, problem.group
        self._baseline = torch.tensor(task.baseline).to(device)
        self._scales = Scales.of(task)
        self._sources: dict[Inputs, _Source] = {}
        self._direct: DirectSystem | None = None
        self._previous: Tensor | None = None
        self.path: list[PathPoint] = []

        # A hard bound holds on a row however light, so the basis must resolve every row.
        lightest = settings.lightest_weight / self._group.total(len(problem.train))
        floored = self._group.largest(float(problem.weight.min() < lightest))
        weight = problem.weight.clamp(min=lightest) if floored else problem.weight
        self._train, train = View(self._encode(problem.train), weight), ((1.0, problem.train),)
        self._ridge = problem.alpha / (2 * self._scales.curvature)
        self._ridges = self._ridge * penalty_scale(problem, self._train.rows.data.shape[1]).square()
        used = dict.fromkeys(term.inputs for term in problem.terms.values())
        views = {train: (self._train, 1.0)} | {k: self._view(k) for k in used if k != train}
        resolved = [view for view, _ in views.values()]
        basis = fit_basis(resolved, self._ridge, problem, settings)
        is_far = self._scales.size > settings.largest_offset * task.spread
        if problem.intercept and is_far and task.outputs_are_predictions:
            basis = replace(basis, offset=torch.tensor(task.baseline))
        self.basis = basis.to(device)
        # A quadratic program reads the rows so seldom that a copy would only be for its accuracy.
        is_brief = task.n_outputs == 1 and all(
            term.loss.quadratic or (term.hard and not term.cost) for term in problem.terms.values()
        )
        is_brief &= basis.is_tame
        self._largest_copy = settings.largest_brief_copy if is_brief else settings.largest_copy
        for inputs, (view, gain) in views.items():
            self._add_source(inputs, view, gain)
        self._whitened = () if floored else tuple(self._sources[inputs] for inputs in views)

    def _encode(self, rows: Rows) -> Rows:
        if rows not in self._encoded:
            self._encoded[rows] = featurize(self.features, rows)
        return self._encoded[rows]

    def _view(self, inputs: Inputs) -> tuple[View, float]:
        """Return a term's rows and their gain. Tiny steps are weighted up to a column's size."""
        rows, constant = combine(tuple((sign, self._encode(rows)) for sign, rows in inputs))
        view = View(rows, equal_weights(len(rows), self._group), constant)
        if constant:
            return view, 1.0
        steps = mean_squares(view, torch.zeros(()), self._group)
        ratios = (steps / (self._variances + self._ridges)).nan_to_num(0.0).clamp(max=1)
        squared_gain = ratios.max().item() or 1.0
        return view._replace(weight=view.weight / squared_gain), squared_gain**0.5

    @cached_property
    def _variances(self) -> Tensor:
        return torch.from_numpy(column_moments(*self._train[:2], self._group)[1])

    def _gram(self, design: Design) -> Tensor | None:
        """Return AᵀWA of the training rows, if it follows cheaply from their being whitened."""
        if not self._whitened or design is not self._whitened[0].design:
            return None
        others, basis = self._whitened[1:], self.basis
        if sum(source.design.n_rows for source in others) > design.n_rows / 4:
            return None
        gram = -basis.ridge * basis.norm_matrix
        for view, other, _ in others:
            part = smooth_hessian(other, Curvature(view.weight[:, None].to(self.device)), 1)
            gram[: basis.rank, : basis.rank] -= part[: basis.rank, : basis.rank]
        gram.diagonal().add_(1)
        return gram

    def covering(self, problem: Problem) -> "Cache":
        """Return a cache for a problem that may have more rows than the basis has seen."""
        new = [term.inputs for term in problem.terms.values() if term.inputs not in self._sources]
        if not new:
            return self
        # Without a penalty, or in a subspace, the new rows may need directions that it lacks.
        if self._ridge == 0 or self.basis.rank < len(self.basis.mean):
            return Cache(problem, self.features, self.device, self.settings, self._encoded)
        self._previous = None  # This is no path.
        for inputs in new:
            self._add_source(inputs, *self._view(inputs))
        return self

    def _add_source(self, inputs: Inputs, view: View, gain: float) -> None:
        design = make_design(view, self.basis, self._largest_copy)
        self._sources[inputs] = _Source(view, design, gain)

    def unpenalized(self, problem: Problem) -> "Cache":
        """Return the cache of the same rows for a problem with alpha = 0, and fewer terms."""
        if self.basis.ridge == 0 and len(self._sources) == 1:
            return self
        problem = replace(problem, is_auxiliary=True)  # The user's own alpha is not 0.
        return Cache(problem, self.features, self.device, self.settings, self._encoded)

    def program(self, problem: Problem) -> Program:
        terms = problem.in_force
        # Terms share outputs if they have the same inputs, and all or none of them read residuals.
        shared = list(dict.fromkeys((term.inputs, _has_origin(term)) for term in terms.values()))
        parts: list[Part] = []
        targets: dict[int, Tensor] = {}
        for key, term in terms.items():
            position = shared.index((term.inputs, _has_origin(term)))
            if _has_origin(term):
                origin = targets.setdefault(position, term.target)
                zeros = origin.new_zeros(()).expand_as(origin)
                target = zeros if origin is term.target else term.target - origin
                term = replace(term, target=target)
            else:
                term = self._without_offset(term)
            parts += self._parts(key, term, position)
        sources = [self._sources[inputs] for inputs, _ in shared]
        return Program(
            parts,
            [source.design for source in sources],
            [self._origin(targets[i]) if i in targets else None for i in range(len(sources))],
            Penalty(problem.alpha, self.basis),
            self.basis,
            self._scales,
            self._group,
            self.settings,
            [source.view for source in sources],
            any(part.envelope.cost for part in parts),
        )

    def _origin(self, target: Tensor) -> Tensor:
        target = target.to(self.device)
        return target - self.basis.offset if isinstance(self.basis.offset, Tensor) else target

    def _without_offset(self, term: Term) -> Term:
        """Restate a linear bound for outputs that lack the basis's offset."""
        if not (isinstance(self.basis.offset, Tensor) and term.constant):
            return term
        assert isinstance(term.loss, Shortfall) and term.tolerance is not None
        shift = term.loss.error(term.constant * self.basis.offset.cpu(), term.target)
        return replace(term, tolerance=term.tolerance - shift)

    def _parts(self, key: Key, term: Term, source: int) -> list[Part]:
        loss, target = term.loss, term.target.to(self.device)
        weight = term.weight.unsqueeze(1).contiguous().to(self.device)
        gain = self._sources[term.inputs].gain
        natural = loss.at_error(gain * self._scales.spread)
        threshold, tolerance, gamma = weight.new_zeros(1, 1), None, 0.0
        if term.constrained and term.tolerance is not None:
            rows = slice(1 if term.threshold.stride(0) == 0 else None)
            tolerance = term.tolerance[rows].unsqueeze(1).to(self.device)
            threshold = term.threshold[rows].clamp(max=FAR).unsqueeze(1).to(self.device)
            gamma = term.gamma

        if isinstance(loss, SmoothLoss):
            smooth = SmoothEnvelope(loss, target, weight, threshold, term.cost, gamma)
            return [Part(key, smooth, source, tolerance, gain, natural)]
        assert isinstance(loss, PolyhedralLoss)
        parts = []
        if term.cost:  # cost·|r| is itself a hinge, with threshold 0 and cap `cost`.
            cost = PolyhedralEnvelope(loss, target, weight, weight.new_zeros(1, 1), 0.0, term.cost)
            parts.append(Part((OBJECTIVE, 0), cost, source, None, gain, natural))
        if gamma:
            bound = PolyhedralEnvelope(loss, target, weight, threshold, 0.0, gamma)
            parts.append(Part(key, bound, source, tolerance, gain, natural))
        return parts

    def system(self, program: Program) -> System:
        n_outputs = len(self._baseline)
        is_small = n_outputs == 1 or self.basis.size * n_outputs <= self.settings.largest_hessian
        if not (self.basis.whitened and is_small):
            return IterativeSystem(program)
        self._direct = DirectSystem(program, n_outputs, self._direct, self._gram)
        return self._direct

    def parameters(self, function: Function | None) -> Tensor:
        """Return the θ of an earlier model with these features, or else of the best constant."""
        basis, shape = self.basis, (len(self._baseline), len(self.basis.mean))
        if isinstance(function, LinearFunction) and function.is_like(self.features, shape):
            weights = (function.coef.T, function.intercept)
            return basis.parameters(*(torch.tensor(a).to(self.device) for a in weights))
        theta = self._baseline.new_zeros(basis.size, shape[0])
        if basis.intercept:
            theta[-1] = self._baseline - basis.offset
        return theta

    def extrapolate(self, theta: Tensor) -> Tensor:
        """Guess the next solution of a path, from this one and the one passed before it."""
        previous, self._previous = self._previous, theta
        return theta if previous is None else previous.lerp(theta, 2.0)

    def function(self, theta: Tensor) -> LinearFunction:
        coef, intercept = (each.cpu().numpy() for each in self.basis.weights(theta))
        return LinearFunction(coef.T.copy(), intercept.copy(), self.features)


def _has_origin(term: Term) -> bool:
    return term.loss.of_residual and term.constant == 1
