"""Boosting on the augmented Lagrangian, with a step of the multipliers in every round."""

import numpy as np
import torch

from skeverywhere._core.objective import cost_and_complementarity
from skeverywhere._core.problem import Problem, Solution
from skeverywhere._models.base import Model
from skeverywhere._models.boosting import Boosting
from skeverywhere._solvers.base import Settings, Solver
from skeverywhere._solvers.boosting.ensemble import Ensemble
from skeverywhere._solvers.boosting.lagrangian import Lagrangian
from skeverywhere._solvers.training.lagrangian import STOPPED
from skeverywhere._solvers.training.start import with_scales
from skeverywhere._solvers.training.validation import Split

MOST_ROUNDS = 10  # Times n_estimators, while a hard constraint fails.
DISCOUNT = 0.97  # Of the objective in each of those further rounds, so that it stops pulling back.
UNMET = (
    "{:,} rounds of boosting did not meet every hard constraint. Check those rows. Otherwise raise "
    "max_iter, num_leaves or max_bin, or use a finite gamma."
)
DIFFERENCES = (
    " A bound on a difference is hard for trees. Increasing and Decreasing hold by construction, "
    "and a column that the preprocessor drops has no effect."
)


class Boost(Solver):
    """The solver of :class:`Boosting`. It always starts afresh, or the trees would pile up."""

    _uses_torch = False

    def _unsupported(self, problem: Problem, model: Model) -> str | None:
        if not isinstance(model, Boosting):
            return "it needs model='boosting'"
        if problem.group.size > 1:
            return "trees cannot be grown across ranks; set distributed=False"
        return None

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        assert isinstance(model, Boosting)
        problem = with_scales(problem)
        most_rounds = settings.max_iter or MOST_ROUNDS * model.n_estimators
        n_rounds, scores = min(model.n_estimators, most_rounds), []
        if model.validation is not None:
            scores = _validation_curve(problem, model, n_rounds, settings.seed)
            n_rounds = int(np.argmin(scores)) + 1

        ensemble = Ensemble(model, problem, settings.seed)
        lagrangian = Lagrangian(problem, ensemble.stack, ensemble.outputs)
        for n_iter in range(1, most_rounds + 1):
            if n_iter == n_rounds + 1:
                ensemble.allow_small_leaves()
            _round(ensemble, lagrangian, DISCOUNT ** max(n_iter - n_rounds, 0))
            record = lagrangian.summary()
            if n_iter <= min(n_rounds, len(scores)):
                record["validation_objective"] = scores[n_iter - 1]
            finished = n_iter >= n_rounds and lagrangian.holds()
            done = 1.0 if finished else n_iter / max(n_rounds, n_iter + 1)
            stopped = settings.report(record, done, ensemble.function)
            if finished or stopped:
                break

        advice = None
        if not finished:
            compares = any(len(term.inputs) > 1 for term in problem.hard.values())
            advice = STOPPED if stopped else UNMET.format(n_iter) + DIFFERENCES * compares
        return Solution(ensemble.function(), lagrangian.multipliers(), n_iter, advice=advice)


def _round(ensemble: Ensemble, lagrangian: Lagrangian, discount: float = 1.0) -> None:
    ensemble.grow(*lagrangian.derivatives(discount))
    lagrangian.update()
    if lagrangian.tie_broken_invariances():
        ensemble.take_back()
        lagrangian.update()
        _round(ensemble, lagrangian, discount)


def _validation_curve(problem: Problem, model: Boosting, n_rounds: int, seed: int) -> list[float]:
    """Return the objective on held-out rows after each round, until it has stopped falling."""
    assert model.validation is not None
    split = Split(problem, model.validation, seed)
    ensemble = Ensemble(model, split.training, seed, split.validation.views)
    lagrangian = Lagrangian(split.training, ensemble.stack, ensemble.outputs)
    scores: list[float] = []
    for n_iter in range(n_rounds):
        _round(ensemble, lagrangian)
        scores.append(cost_and_complementarity(split.validation, ensemble.outputs, {})[0])
        if n_iter - np.argmin(scores) >= model.patience:
            break
    return scores
