"""The solver for networks: the paper's primal-dual algorithm."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

from skeverywhere._core.checks import check_choice, check_count, check_number
from skeverywhere._core.objective import holds
from skeverywhere._core.problem import Problem, Solution, output_cache
from skeverywhere._models.base import Model
from skeverywhere._solvers.base import Settings, Solver
from skeverywhere._solvers.training.descent import Descent, Plan, Sampler
from skeverywhere._solvers.training.lagrangian import STOPPED, finish
from skeverywhere._solvers.training.start import live_problem, objection_to
from skeverywhere._solvers.training.terms import LiveProblem
from skeverywhere._solvers.training.validation import EarlyStopping, Split, given_rows

# Without max_iter: epochs enough for this many steps, within these limits.
DEFAULT_STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 3000, 40, 300


class Adam(Solver):
    """Mini-batch Adam on the model, and a clipped ascent step on each batch's multipliers.

    The estimator's `max_iter` is the number of epochs; by default, enough for 3,000 steps, and
    from 40 to 300. Its `alpha` is the weight decay, and its `tol` plays no part. The fit proves
    no lower bound, so its status is at best "local".

    Parameters
    ----------
    learning_rate : float or "auto", default="auto"
        The first step size. "auto" is 0.003 for networks, and 0.02 for other models.
    batch_size : int, default=128
        The largest number of rows in a step, for each set of rows and over all ranks.
    final_learning_rate : float, default=0.0
        The step size falls to this along a cosine. Set it to `learning_rate` for no decay.
    dual_step_size : float or "auto", default="auto"
        The step of the multipliers. "auto" follows the size of the losses, and needs no tuning. It
        also lowers Adam's β₁ from 0.9, to 0.5 at least, if an epoch has under ten steps.
    warmup : int or "auto", default="auto"
        The number of steps before the multipliers start to move. "auto" is a tenth of all steps,
        or none when training continues from an earlier fit.
    restart : bool, default=False
        Whether to start afresh after the ordinary fit behind `tolerance="auto"`, as the paper
        does. By default, training continues from that fit.
    validation : float or tuple (X, y), default=None
        A fraction of the training rows to hold out, or raw rows of your own. The model and the
        multipliers of the best epoch after the warm-up are kept. Held-out training rows have
        multipliers of zero, and still count in the certificate.
    criterion : {"objective", "loss", "accuracy"}, default="objective"
        What is measured on the validation rows. "objective" is the mean loss plus, for a finite
        gamma, gamma times the mean excess over the tolerance.
    patience : int, default=None
        Stop after this many epochs without a better validation score. None runs them all.
    finish : int, default=2000
        Where hard constraints still fail after the last epoch, the largest number of full-batch
        L-BFGS passes to spend on them. 0 leaves them as they are.

    See Also
    --------
    LBFGS : Full-batch training.
    skeverywhere.nn.PointwiseConstraint : The same multiplier step, for a loop of one's own.

    Notes
    -----
    The estimator's `history_` has an entry per epoch, from each row as it was in its last batch,
    and then one per round of L-BFGS. Its keys are `objective`, `loss`, `n_violated`,
    `max_violation`, `dual_mean`, `dual_max`, `n_saturated`, `learning_rate` and
    `validation_<criterion>`.

    Inputs stay on the device if they fit in a quarter of its free memory, and otherwise go over
    batch by batch. Embeddings with ``sparse=True`` train as dense ones do, and save no memory.

    The paper's appendix O-B has ``tolerance_quantile=0.75``, ``alpha=5e-4``, ``max_iter=280`` and::

        Adam(2e-5, 512, final_learning_rate=5e-7, dual_step_size=0.1, warmup=120, restart=True,
             validation=(X_val, y_val), criterion="accuracy", finish=0)

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skeverywhere import Adam, PointwiseConstrainedClassifier
    >>> solver = Adam(batch_size=32, validation=0.2, criterion="accuracy", patience=10)
    >>> model = PointwiseConstrainedClassifier(0.5, model="mlp", solver=solver, random_state=0)
    >>> model.fit(*load_iris(return_X_y=True)).certificate_.status
    'local'
    >>> bool(model.history_["validation_accuracy"].max() > 0.9)
    True
    """

    def __init__(
        self,
        learning_rate: float | Literal["auto"] = "auto",
        batch_size: int = 128,
        *,
        final_learning_rate: float = 0.0,
        dual_step_size: float | Literal["auto"] = "auto",
        warmup: int | Literal["auto"] = "auto",
        restart: bool = False,
        validation: float | tuple[Any, Any] | None = None,
        criterion: str = "objective",
        patience: int | None = None,
        finish: int = 2000,
    ) -> None:
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.final_learning_rate = final_learning_rate
        self.dual_step_size = dual_step_size
        self.warmup = warmup
        self.restart = restart
        self.validation = validation
        self.criterion = criterion
        self.patience = patience
        self.finish = finish

    def _validate(self) -> None:
        for name in ("learning_rate", "dual_step_size"):
            if getattr(self, name) != "auto":
                check_number(name, getattr(self, name), positive=True)
        if self.warmup != "auto":
            check_count("warmup", self.warmup, minimum=0)
        check_count("batch_size", self.batch_size)
        check_number("final_learning_rate", self.final_learning_rate)
        check_choice("restart", self.restart, [False, True])
        check_choice("criterion", self.criterion, ["objective", "loss", "accuracy"])
        check_count("finish", self.finish, minimum=0)
        if self.patience is not None:
            check_count("patience", self.patience)
        if self.validation is None:
            if self.patience is not None or self.criterion != "objective":
                raise ValueError("patience and criterion need validation: a fraction, or (X, y).")
            return
        is_fraction = isinstance(self.validation, Real) and 0 < float(self.validation) < 1
        is_pair = isinstance(self.validation, tuple | list) and len(self.validation) == 2
        if not (is_fraction or is_pair):
            raise ValueError(
                "validation must be a fraction between 0 and 1, a tuple (X, y) or None; "
                f"got {self.validation!r:.60}."
            )

    def _unsupported(self, problem: Problem, model: Model) -> str | None:
        if self.criterion == "accuracy" and not problem.task.is_classification:
            return "criterion='accuracy' is for classifiers; use 'objective' or 'loss'"
        return objection_to(model)

    def _solve(
        self, problem: Problem, model: Model, start: Solution | None, settings: Settings
    ) -> Solution:
        if self.restart and start is not None and start.preliminary:
            start = None
        if self.validation is None:
            return self._fit(problem, None, model, start, settings)
        if isinstance(self.validation, tuple | list):
            held_out = given_rows(problem, *self.validation, self.criterion)
            return self._fit(problem, held_out, model, start, settings)

        split = Split(problem, float(self.validation), settings.seed)
        start = start and split.narrow(start)
        solution = self._fit(split.training, split.validation, model, start, settings)
        if solution.advice is None and not holds(problem, output_cache(solution.function)):
            advice = (
                "These rows were held out for validation, so training never saw them. "
                "Pass other rows as validation=(X, y), or use a finite gamma."
            )
            solution = replace(solution, advice=advice)
        return replace(solution, multipliers=split.widen(solution.multipliers))

    def _fit(
        self,
        problem: Problem,
        held_out: Problem | None,
        model: Model,
        start: Solution | None,
        settings: Settings,
    ) -> Solution:
        with live_problem(problem, model, start, settings) as live:
            chunk_size = live.trainable.chunk_size or self.batch_size
            sampler = Sampler(live, self.batch_size, settings.seed)
            plan = self._plan(live, sampler.n_steps, settings)
            descent = Descent(live, sampler, plan, self.dual_step_size)
            stopping = None
            if held_out is not None:
                stopping = EarlyStopping(live, held_out, self.criterion, chunk_size)
            live.refresh(live.chunks(chunk_size))
            objectives = [live.initial_objective()]

            for epoch in range(1, plan.n_epochs + 1):
                descent.run_epoch()
                record = live.summary() | {"learning_rate": plan.learning_rate(descent.n_steps)}
                if not math.isfinite(record["objective"]):
                    raise ValueError(
                        f"Training diverged in epoch {epoch}: the objective is no longer finite. "
                        f"Pass solver=Adam(learning_rate=...) with less than {plan.first_rate:g}."
                    )
                objectives.append(record["objective"])
                if stopping is not None:
                    record |= stopping.judge(may_keep=descent.n_steps > plan.warmup)
                interrupted = settings.report(record, epoch / plan.n_epochs, live.snapshot)
                if interrupted or (stopping is not None and stopping.n_stale == self.patience):
                    break
            if stopping is not None:
                stopping.restore()

            advice = _divergence(objectives, problem) or _idle_multipliers(plan)
            if not live.holds():
                advice = self._finish(live, chunk_size, settings, interrupted) or advice
            return Solution(live.trainable.export(), live.multipliers(), epoch, advice=advice)

    def _plan(self, live: LiveProblem, steps_per_epoch: int, settings: Settings) -> Plan:
        """Settle what was left to "auto"."""
        default = min(max(math.ceil(DEFAULT_STEPS / steps_per_epoch), FEWEST_EPOCHS), MOST_EPOCHS)
        n_epochs = settings.max_iter or default
        n_steps, trainable = n_epochs * steps_per_epoch, live.trainable
        rate = trainable.learning_rate if self.learning_rate == "auto" else self.learning_rate
        if self.final_learning_rate > rate:
            raise ValueError(f"final_learning_rate must be at most the learning rate, {rate:g}.")
        warmup = n_steps // 10 * (not trainable.is_warm) if self.warmup == "auto" else self.warmup
        warmup = int(warmup) if live.constraints else 0
        return Plan(n_epochs, n_steps, warmup, float(rate), float(self.final_learning_rate))

    def _finish(
        self, live: LiveProblem, chunk_size: int, settings: Settings, interrupted: bool
    ) -> str | None:
        """Drive the violations of hard constraints to zero, or say why some are left."""
        if interrupted:
            return STOPPED
        if not self.finish:
            return "Adam alone seldom meets hard constraints exactly: leave its finish on."
        if finish(live, chunk_size, self.finish, settings.report):
            return None
        return (
            "Check those rows. Otherwise loosen the constraints, give them a finite gamma, use a "
            "larger model, or train for longer: raise max_iter, or Adam's finish."
        )


def _divergence(objectives: list[float], problem: Problem) -> str | None:
    """Notice training that blew up and did not recover, though it stayed finite."""
    first, last, peak = objectives[0], objectives[-1], max(objectives)
    size = max(abs(first), problem.task.unit)
    if peak - first > 100 * size and last - first > -0.1 * size:
        return (
            f"Training diverged: the objective went from {first:.3g} to {peak:.3g}, and ended at "
            f"{last:.3g}. Pass solver=Adam(learning_rate=...) with a smaller rate."
        )
    return None


def _idle_multipliers(plan: Plan) -> str | None:
    if plan.warmup < plan.n_steps:
        return None
    return (
        f"The multipliers never moved, since warmup={plan.warmup} covers all {plan.n_steps} steps. "
        "Lower it, or raise max_iter."
    )
