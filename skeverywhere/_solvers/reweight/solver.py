"""Dual ascent around any estimator that takes sample weights.

For fixed multipliers the Lagrangian is a weighted loss, which the estimator minimises as it always
does. One fit may overshoot, but the objective is convex in the predictions, so the best average of
all the fits is cheap to find. That is the paper's convex hull of the hypothesis class.
"""

from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import _safe_indexing

from skeverywhere._core.objective import cost_and_complementarity, holds, violations
from skeverywhere._core.problem import ERROR_BOUND, Key, Problem, Solution, Term
from skeverywhere._core.tasks import Task
from skeverywhere._models.base import Model
from skeverywhere._models.estimator import AverageFunction, EstimatorModel
from skeverywhere._solvers.base import Settings, Solver
from skeverywhere._solvers.reweight.ascent import Ascent
from skeverywhere._solvers.reweight.average import Average
from skeverywhere._solvers.reweight.refitting import holds_out_rows, refit, takes_weights
from skeverywhere._table.frames import concatenate

N_ROUNDS = 20
N_ROUNDS_HARD, MOST_ROUNDS_HARD = 50, 100


class Reweight(Solver):
    """Refit a scikit-learn estimator with weights 1 + λ, and average the fits.

    `solver="auto"` picks this solver when `model` is a scikit-learn estimator. Each round fits a
    clone, and then raises λ on the rows that exceed their tolerance and lowers it on the others.
    The result is the average of the fits that has the lowest objective. `max_iter` counts the
    rounds. The default is 20, or with a hard constraint 50, and up to 100 while it is violated.
    No lower bound is proved.

    Three settings of the estimator would work against λ, and are adapted. Balanced class weights
    and a fractional `max_samples` follow the weights given to `fit`, and early stopping holds out
    other rows in each round.

    Notes
    -----
    The estimator's `model_.estimators` holds the fits, which know classes by their position in
    `classes_`, and `model_.weights` holds their weights. Classifiers average their probabilities,
    which are floored at 1e-15 so that logits are finite. DataFrames, categories, missing values and
    sparse matrices reach the wrapped estimator as they are.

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
        first = _estimator_objection(model.estimator, problem.task)
        return first or next(filter(None, objections), None)

    @torch.inference_mode(False)
    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        assert isinstance(model, EstimatorModel)
        ascents = {
            key: Ascent(term, problem, start.multipliers.get(key) if start else None)
            for key, term in problem.terms.items()
            if term.constrained
        }
        n_rounds = settings.max_iter or (N_ROUNDS_HARD if problem.hard else N_ROUNDS)
        most_rounds = settings.max_iter or MOST_ROUNDS_HARD
        rng = np.random.default_rng(settings.seed)
        ordinary = _ordinary_fit(start)
        average = Average(problem)

        for n_iter in range(1, most_rounds + 1):
            if n_iter == 1 and ordinary is not None:
                average.add(ordinary)
            else:
                estimator = model._clone(problem.task, rng)
                if active := [ascent for ascent in ascents.values() if ascent.multipliers.any()]:
                    refit(estimator, *_weighted_rows(problem, active), problem, n_iter)
                else:
                    weight = problem.sample_weight
                    estimator.fit(problem.train.data, problem.y, sample_weight=weight)
                average.add(estimator)
            # A hinge that is steeper than every multiplier acts as a hard constraint.
            steepness = 10 * max([1.0, *(a.multipliers.max().item() for a in ascents.values())])
            average.rebalance(steepness, thorough=n_iter % 10 == 0)
            moved = [ascent.step(average.leaning_to_latest) for ascent in ascents.values()]
            enough = n_iter >= n_rounds and holds(problem, average.outputs)
            if finished := enough or n_iter == most_rounds or not any(moved):
                average.rebalance(steepness, thorough=True)
                if not holds(problem, average.outputs):
                    average.rebalance(1e3 * steepness, thorough=True)
            record = _record(problem, average, ascents)
            done = 1.0 if finished else n_iter / max(n_rounds, n_iter + 1)
            stopped = settings.report(record, done, average.function)
            if finished or stopped:
                break

        advice = None
        if not finished:
            advice = f"A callback stopped the fit after {n_iter} rounds."
        elif not holds(problem, average.outputs):
            advice = (
                f"No average of {n_iter} reweighted fits met every hard constraint. Give the model "
                "more capacity, raise max_iter or the tolerance, or use a finite gamma."
            )
            if holds_out_rows(model.estimator, len(problem.y)):
                advice += " The model's early_stopping keeps rows out of each fit: turn it off."
        multipliers = {key: ascent.multipliers.numpy() for key, ascent in ascents.items()}
        return Solution(
            average.function(), multipliers, n_iter, advice=advice, preliminary=settings.preliminary
        )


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


def _weighted_rows(problem: Problem, active: list[Ascent]) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return the rows, targets and weights whose weighted loss is the Lagrangian."""
    X, y, weight = problem.train.data, problem.y, problem.sample_weight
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


def _record(problem: Problem, average: Average, ascents: dict[Key, Ascent]) -> dict[str, float]:
    """Describe the average so far, as a row of `history_`."""
    outputs = {rows: average.outputs(rows) for rows in problem.views}.__getitem__
    objective, _ = cost_and_complementarity(problem, outputs, {})
    loss = (problem.objective.weight * problem.objective.losses(outputs)).sum()
    violation = np.concatenate([violations(term, outputs) for term in problem.terms.values()])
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
    instead = "use model='boosting' for trees, or 'linear', 'kernel' or 'mlp'"
    if term.cost and not (term.loss == problem.task.loss and _is_on_training_rows(term, problem)):
        return f"a scikit-learn model minimises only its own loss; drop objective=, or {instead}"
    if not term.constrained:
        return None
    if term.loss.output is not None:
        return (
            "a sample weight cannot tell a row's targets apart; for a tolerance on each, use "
            f"MultiOutputRegressor, or {instead}"
        )
    if len(term.inputs) > 1:
        return (
            f"constraint {key[0]!r} compares two predictions, which no sample weight can express; "
            f"{instead}"
        )
    if key[0] != ERROR_BOUND and term.loss not in problem.task.loss.sides():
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
    if not task.link.is_identity:
        return (
            f"loss='poisson' and loss='gamma' need a model of the log mean, which {name} does not "
            "give; use model='boosting', 'spline' or 'linear'"
        )
    if not takes_weights(estimator):
        return (
            f"{name}.fit has no sample_weight parameter; use an estimator that has one, or "
            "model='boosting', and give any transformers as preprocessor="
        )
    if task.is_classification and not hasattr(estimator, "predict_proba"):
        return (
            f"{name} has no predict_proba, and so no log loss; use an estimator that has one, or "
            "wrap it in CalibratedClassifierCV"
        )
    return None
