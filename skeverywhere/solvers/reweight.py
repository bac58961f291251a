"""Dual ascent around any estimator that takes sample weights.

For fixed multipliers the Lagrangian is a weighted loss, which the estimator minimises as it always
does. One fit may overshoot, but the objective is convex in the predictions, so the best average of
all the fits is cheap to find. That is the paper's convex hull of the hypothesis class.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from skeverywhere._core.certificate import Outputs, objective_and_complementarity, violations
from skeverywhere._core.dual_step import dual_step
from skeverywhere._core.problem import ERROR_BOUND, Key, Problem, Solution, Term
from skeverywhere._core.rows import Rows
from skeverywhere._core.tasks import Task
from skeverywhere.models.base import Model
from skeverywhere.models.estimator import (
    AverageFunction,
    EstimatorModel,
    concatenate,
    response,
    to_outputs,
)
from skeverywhere.solvers.base import Settings, Solver

N_ROUNDS = 20
N_ROUNDS_HARD, MOST_ROUNDS_HARD = 50, 100
GROWTH, SHRINKAGE = 3 / 2, 2 / 3  # Of a row's step, when its direction holds and when it turns.
LONGEST_STEP = 3.0  # An outlier's loss says little about the weight that it needs.
LARGEST_MULTIPLIER = 1e8  # Beyond it, other rows vanish from a sum in float32.
MARGIN = 1e-2  # Hard constraints aim this far inside, since the fits hover around their aim.


class Reweight(Solver):
    """Refit a scikit-learn estimator with weights 1 + λ, and average the fits.

    `solver="auto"` picks this solver when `model` is a scikit-learn estimator. Each round fits a
    clone, and then raises λ on the rows that exceed their tolerance and lowers it on the others.
    The result is the average of the fits that has the lowest objective. `max_iter` counts the
    rounds. The default is 20, or with a hard constraint 50, and up to 100 while it is violated.
    No lower bound is proved.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from skeverywhere import PointwiseConstrainedRegressor, Reweight
    >>> model = PointwiseConstrainedRegressor(
    ...     model=DecisionTreeRegressor(max_depth=3), solver=Reweight(), random_state=0
    ... )
    >>> model.fit(*load_diabetes(return_X_y=True)).certificate_.status
    'local'
    """

    _uses_torch = False

    def _unsupported(self, problem: Problem, model: Model) -> str | None:
        if not isinstance(model, EstimatorModel):
            return "it needs a scikit-learn estimator as the model"
        if problem.group.size > 1:
            return (
                "a scikit-learn model cannot be fitted across ranks; fit it in one process, or use "
                "model='linear', 'kernel' or 'mlp'"
            )
        objections = (_term_objection(key, term, problem) for key, term in problem.terms.items())
        return _estimator_objection(model.estimator, problem.task) or next(
            filter(None, objections), None
        )

    @torch.inference_mode(False)
    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        assert isinstance(model, EstimatorModel)
        ascents = {
            key: _Ascent(term, problem, start.multipliers.get(key) if start else None)
            for key, term in problem.terms.items()
            if term.constrained
        }
        hard = any(term.hard for term in problem.terms.values())
        n_rounds = settings.max_iter or (N_ROUNDS_HARD if hard else N_ROUNDS)
        most_rounds = settings.max_iter or MOST_ROUNDS_HARD
        rng = np.random.default_rng(settings.seed)
        ordinary = _ordinary_fit(start)
        average = _Average(problem)

        for n_iter in range(1, most_rounds + 1):
            if n_iter == 1 and ordinary is not None:
                average.add(ordinary)
            else:
                X, y, weight = _weighted_rows(problem, list(ascents.values()))
                average.add(model._fit(X, y, weight, problem.task, rng))
            # A hinge that is steeper than every multiplier acts as a hard constraint.
            steepness = 10 * max([1.0, *(a.multipliers.max().item() for a in ascents.values())])
            average.rebalance(steepness, thorough=n_iter % 10 == 0)
            moved = [ascent.step(average.leaning_to_latest) for ascent in ascents.values()]
            enough = n_iter >= n_rounds and average.meets_hard_constraints()
            if finished := enough or n_iter == most_rounds or not any(moved):
                average.rebalance(steepness, thorough=True)
                if not average.meets_hard_constraints():
                    average.rebalance(1e3 * steepness, thorough=True)
            record = _record(problem, average, ascents)
            done = 1.0 if finished else n_iter / max(n_rounds, n_iter + 1)
            stopped = settings.report(record, done, average.function)
            if finished or stopped:
                break

        advice = None
        if not finished:
            advice = f"A callback stopped the fit after {n_iter} rounds."
        elif not average.meets_hard_constraints():
            advice = (
                f"No average of {n_iter} reweighted fits met every hard constraint. Give the model "
                "more capacity, raise max_iter or the tolerance, or use a finite gamma."
            )
        multipliers = {key: ascent.multipliers.numpy() for key, ascent in ascents.items()}
        return Solution(
            average.function(), multipliers, n_iter, advice=advice, preliminary=settings.preliminary
        )


class _Ascent:
    """The multipliers of one term, each with a step size of its own.

    The weight that a row needs is anywhere from 1 to the number of rows, and there are only tens of
    rounds to find it. So a step grows while its direction holds and shrinks when it turns (Rprop).
    """

    def __init__(self, term: Term, problem: Problem, start: np.ndarray | None) -> None:
        self.term = term
        self.loss = problem.task.loss
        self.cap = min(term.gamma, LARGEST_MULTIPLIER)
        self.aim = _aim(term, MARGIN)
        self.unit = len(term) / len(problem.train)  # The λ that adds one training row's weight.
        self.multipliers = torch.from_numpy(np.zeros(len(term)) if start is None else start.copy())
        self.multipliers.clamp_(max=self.cap).masked_fill_(term.threshold.isinf(), 0.0)
        self.size = torch.full_like(self.multipliers, self.unit)
        self.direction = torch.zeros_like(self.multipliers)

    def step(self, outputs: Outputs) -> bool:
        """Step on the losses at these outputs, and say whether any multiplier moved."""
        term, z = self.term, self.term.combine(outputs)
        losses = self.loss.value(z, term.target)
        mean_loss = (term.weight * losses.abs()).sum()
        # On the side that is left free, a larger error means more room.
        losses = torch.where(term.loss.error(z, term.target) < 0, -losses.abs(), losses)

        direction = (losses - self.aim).sign()
        agreement, self.direction = direction * self.direction, direction
        self.size[agreement > 0] *= GROWTH
        self.size[agreement < 0] *= SHRINKAGE

        before = self.multipliers
        stepped = self.size * dual_step(before / self.size, losses, self.aim, np.inf, mean_loss)
        after = torch.minimum(stepped, before + LONGEST_STEP * self.size).clamp_(max=self.cap)
        at_bound = (after == 0) | (after == self.cap)
        self.size[at_bound] = self.size[at_bound].clamp(max=self.unit)
        self.size.clamp_(min=1e-12 * self.unit)
        self.multipliers = after
        return not torch.equal(before, after)


class _Average:
    """The fits so far, and the weights on them that give the lowest objective."""

    def __init__(self, problem: Problem) -> None:
        self.views = problem.views
        # Copies, since autograd refuses tensors that were made in a caller's inference mode.
        self.terms = [
            replace(term, target=term.target.clone(), weight=term.weight.clone())
            for term in problem.terms.values()
        ]
        self.n_classes = len(problem.task.labels)
        self.estimators: list[Any] = []
        self.responses: dict[Rows, Tensor] = {}  # (n_rows, n_columns, n_fits)
        self.weights = np.zeros(0)

    def add(self, estimator: Any) -> None:
        """Take in a fit. All but the first start at weight zero."""
        for rows in self.views:
            values = torch.tensor(response(estimator, rows, self.n_classes), device="cpu")
            if not values.isfinite().all():
                raise ValueError(
                    f"{type(estimator).__name__} gave predictions that are not finite in round "
                    f"{len(self.estimators) + 1}. Lower its learning rate, or gamma."
                )
            earlier = [self.responses[rows]] if self.estimators else []
            self.responses[rows] = torch.cat([*earlier, values.unsqueeze(2)], dim=2)
        self.weights = np.append(self.weights, 0.0 if self.estimators else 1.0)
        self.estimators.append(estimator)

    def outputs(self, rows: Rows) -> Tensor:
        return self._blend(rows, torch.from_numpy(self.weights))

    def leaning_to_latest(self, rows: Rows) -> Tensor:
        """Return the outputs that the multipliers step on.

        Single trees jump about, so that steps on the latest fit alone shrink to nothing. The
        average alone answers a step too late, and the multipliers overshoot.
        """
        latest = to_outputs(self.responses[rows][:, :, -1], self.n_classes)
        return self.outputs(rows).lerp(latest, 0.2)

    def meets_hard_constraints(self) -> bool:
        return not any(violations(term, self.outputs).any() for term in self.terms if term.hard)

    def function(self) -> AverageFunction:
        used = np.flatnonzero(self.weights)
        estimators = tuple(self.estimators[position] for position in used)
        return AverageFunction(estimators, self.weights[used], self.n_classes)

    def rebalance(self, steepness: float, *, thorough: bool) -> None:
        """Improve the weights. The objective has kinks, so keep the best point that is seen."""
        n_fits = len(self.weights)
        lowest = self._penalised(torch.from_numpy(self.weights), steepness).item()
        if n_fits == 1 or lowest == 0:
            return
        scale = abs(lowest)

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal lowest
            point = np.where(point > 1e-9, point, 0.0)
            point /= point.sum()
            weights = torch.from_numpy(point).requires_grad_()
            value = self._penalised(weights, steepness)
            if value.item() < lowest:
                lowest, self.weights = value.item(), point
            return value.item() / scale, torch.autograd.grad(value, weights)[0].numpy() / scale

        # Start inside the simplex: where a probability is clipped, there is no gradient.
        first = 0.99 * self.weights + 0.01 / n_fits
        total = {"type": "eq", "fun": lambda point: point.sum() - 1, "jac": np.ones_like}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Values in x were outside bounds")
            minimize(
                evaluate,
                first,
                jac=True,
                method="SLSQP",
                bounds=[(0, 1)] * n_fits,
                constraints=total,
                options={"maxiter": 200 if thorough else 10},
            )

    def _blend(self, rows: Rows, weights: Tensor) -> Tensor:
        return to_outputs(self.responses[rows] @ weights, self.n_classes)

    def _penalised(self, weights: Tensor, steepness: float) -> Tensor:
        """Return the objective, with a steep hinge in place of each hard constraint."""
        outputs = {rows: self._blend(rows, weights) for rows in self.responses}
        total = weights.new_zeros(())
        for term in self.terms:
            losses = term.loss.value(term.combine(outputs.__getitem__), term.target)
            values = term.cost * losses
            if term.constrained:
                gamma = steepness if term.hard else term.gamma
                values = values + gamma * (losses - _aim(term, MARGIN / 10)).relu()
            total = total + (term.weight * values).sum()
        return total


def _aim(term: Term, margin: float) -> Tensor:
    return term.threshold * (1 - margin) if term.hard else term.threshold


def _ordinary_fit(start: Solution | None) -> Any:
    """Return the fit behind tolerance="auto", which is this fit's first round."""
    if start and start.preliminary and isinstance(start.function, AverageFunction):
        return start.function.estimators[0] if start.n_iter == 1 else None
    return None


def _targets(term: Term, task: Task) -> np.ndarray:
    """Return a term's targets as an estimator takes them, with classes by position."""
    target = term.target
    if task.is_classification and target.is_floating_point():
        target = target.argmax(dim=1) if task.n_outputs > 1 else (target > 0).long()
    return target.squeeze(-1).numpy() if target.ndim > 1 else target.numpy()


def _weighted_rows(
    problem: Problem, ascents: list[_Ascent]
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Return the rows, targets and weights whose weighted loss is the Lagrangian."""
    X, y, weight = problem.train.data, problem.y, problem.sample_weight
    active = [ascent for ascent in ascents if ascent.multipliers.any()]
    if not active:
        return X, y, weight
    # Not normalised, so that the estimator's own penalty keeps its meaning.
    given = np.ones(len(y)) if weight is None else weight
    parts = [(X, y, given.astype(np.float64))]
    for ascent in active:
        term, multipliers = ascent.term, ascent.multipliers.numpy()
        if _is_on_training_rows(term, problem):
            np.add(parts[0][2], given * multipliers, out=parts[0][2])
            continue
        used = np.flatnonzero(multipliers)
        extra = given.sum() * term.weight.numpy() * multipliers
        rows = _safe_indexing(term.inputs[0][1].data, used)
        parts.append((rows, _targets(term, problem.task)[used], extra[used]))
    Xs, ys, weights = zip(*parts, strict=True)
    return concatenate(Xs), np.concatenate(ys), np.concatenate(weights)


def _record(problem: Problem, average: _Average, ascents: dict[Key, _Ascent]) -> dict[str, float]:
    """Describe the average so far, as a row of `history_`."""
    outputs = {rows: average.outputs(rows) for rows in problem.views}.__getitem__
    terms = problem.terms.values()
    objective, _ = objective_and_complementarity(problem, Solution(average.function(), {}), outputs)
    loss = sum(
        (t.weight * t.loss.value(t.combine(outputs), t.target)).sum() for t in terms if t.cost
    )
    violation = np.concatenate([violations(term, outputs) for term in terms])
    multipliers = np.concatenate([a.multipliers.numpy() for a in ascents.values()] or [np.zeros(1)])
    return {
        "objective": objective,
        "loss": float(loss),
        "n_violated": int(np.count_nonzero(violation)),
        "max_violation": float(violation.max()),
        "dual_mean": float(multipliers.mean()),
        "dual_max": float(multipliers.max()),
        "n_saturated": sum(int((a.multipliers >= a.term.gamma).sum()) for a in ascents.values()),
    }


def _is_on_training_rows(term: Term, problem: Problem) -> bool:
    if term.inputs != ((1.0, problem.train),):
        return False
    return np.array_equal(_targets(term, problem.task), problem.y)


def _term_objection(key: Key, term: Term, problem: Problem) -> str | None:
    instead = "use model='linear', 'kernel' or 'mlp'"
    if term.cost and not (term.loss == problem.task.loss and _is_on_training_rows(term, problem)):
        return f"a scikit-learn model minimises only its own loss; drop objective=, or {instead}"
    if not term.constrained:
        return None
    if len(term.inputs) > 1:
        return (
            f"constraint {key[0]!r} compares two predictions, which no sample weight can express; "
            f"{instead}, or the estimator's own monotonic constraints"
        )
    if key[0] != ERROR_BOUND and term.loss != problem.task.loss:
        return (
            f"constraint {key[0]!r} bounds something other than the loss, which no sample weight "
            f"can express; use RequiredCases with a tolerance, or {instead}"
        )
    return None


def _estimator_objection(estimator: Any, task: Task) -> str | None:
    name = type(estimator).__name__
    kind = "classifier" if task.is_classification else "regressor"
    if not (is_classifier if task.is_classification else is_regressor)(estimator):
        return f"{name} is not a {kind}; pass a {kind} as the model"
    if not has_fit_parameter(estimator, "sample_weight"):
        return (
            f"{name}.fit has no sample_weight parameter; use an estimator that has one, such as "
            f"HistGradientBoosting{kind.title()}, and give any transformers as preprocessor="
        )
    if task.is_classification and not hasattr(estimator, "predict_proba"):
        return (
            f"{name} has no predict_proba, and so no log loss; use an estimator that has one, or "
            "wrap it in CalibratedClassifierCV"
        )
    return None
