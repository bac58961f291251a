"""Warnings of a fit that its constraints have flattened, as a wrong direction does."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.stats import rankdata
from sklearn.utils import _safe_indexing

from skeverywhere._core.problem import Function, Outputs, output_cache
from skeverywhere._core.sample import Sample
from skeverywhere._core.torch_defaults import torch_defaults
from skeverywhere._fitting.domain import probes_of
from skeverywhere._fitting.result import Result
from skeverywhere._fitting.row_fitter import RowFitter
from skeverywhere._models.linear import Linear
from skeverywhere._table.changes import read_column
from skeverywhere._table.columns import Column, column_names, is_frame

FLAT_SHARE = 0.1  # Of a constant's loss. A model that explains less may have been flattened.
N_ROWS, N_LINES = 5000, 32  # That are tested, and on which a column's effect is measured.
# A column is flat if the rows ask for so many times its effect the other way, by so many standard
# errors.
FLAT_RATIO, SIGNIFICANCE = 4.0, 4.0
LEAST_TILT = 0.01  # Of the targets' spread.
WHOLE = (
    "The hard constraints have flattened the model to nearly a constant: it explains under a third "
    "of what it does without them. Check their directions. If they are right, this kind of model "
    "cannot bend to them: use model='spline' with Increasing or Decreasing."
)


@torch_defaults()
def flattening(fitter: RowFitter, result: Result, outputs: Outputs) -> str:
    """Say what hard constraints have flattened, if anything."""
    if fitter.spec.objective or not result.task.loss.convex:
        return ""
    columns = _flat_columns(fitter, result, outputs) if fitter.spec.requirements else []
    if _is_nearly_constant(fitter, result):
        return " ".join([WHOLE, *columns])
    return " ".join(["The hard constraints have flattened a column.", *columns]) if columns else ""


def _flat_columns(fitter: RowFitter, result: Result, outputs: Outputs) -> list[str]:
    train, domain, task, found = fitter.data.train, result.encoder.domain, result.task, []
    assert domain is not None
    if len(train) > N_ROWS:
        train = train.subset(np.linspace(0, len(train) - 1, N_ROWS, dtype=int))
    term, z = train.term(task.loss), outputs(train.rows)
    before, weight = term.loss.value(z, term.target).numpy(), train.weight.numpy()
    bases = None

    def gains_of(tilt: np.ndarray, size: float) -> np.ndarray:
        moved = z + torch.tensor(max(size, LEAST_TILT * task.spread) * tilt)
        return weight * (before - term.loss.value(moved, term.target).numpy())

    for name, probes in probes_of(fitter.spec, domain, task).items():
        claims = [probe.claim for probe in probes if probe.claim and probe.claim.is_direction]
        if not claims or (j := claims[0].axis) is None or j in result.encoder.held:
            continue
        wrong = np.sum([claim.weights for claim in claims], axis=0)
        key = column_names(train.X)[j] if is_frame(train.X) else j
        x = domain.axes[j].coordinates(Column(read_column(train.X, key)))
        if not wrong.any() or np.isnan(x).all():
            continue
        ranks = np.nan_to_num((rankdata(x, nan_policy="omit") - 0.5) / (~np.isnan(x)).sum() - 0.5)
        tilt = np.outer(ranks, wrong / (wrong @ wrong))
        if gains_of(tilt, 0.0).sum() <= 0:  # The loss is convex, so no larger tilt gains either.
            continue
        if bases is None:
            some = np.linspace(0, len(train) - 1, N_LINES, dtype=int)
            bases = domain.points(_safe_indexing(train.X, some))
        ends = np.tile(bases, (2, 1))
        ends[:, j] = np.repeat([np.nanmin(x), np.nanmax(x)], N_LINES)
        at_ends = result.function.outputs(
            result.encoder(domain.rows(domain.project(ends)), warn=False)
        )
        effect = np.subtract(*np.split(at_ends @ wrong, 2)).mean()
        gains = gains_of(tilt, FLAT_RATIO * effect)
        if gains.sum() > SIGNIFICANCE * math.sqrt(gains @ gains):
            requirement = type(fitter.spec.requirements[name]).__name__
            found.append(
                f"Constraint {name!r}, {requirement} in {domain.keys[j]!r}, leaves that column "
                "almost no effect, since the rows go the other way. It is about "
                f"{probes[0].about or 'the prediction'}: check its direction"
                f"{' and its label=' * task.is_classification}."
            )
    return found


def _is_nearly_constant(fitter: RowFitter, result: Result) -> bool:
    """Say whether hard constraints leave a model that explains little of what it could."""
    spec, train = fitter.spec, fitter.data.train
    binds = any(
        constraint.gamma == math.inf and result.by_constraint[name].dual_coef_.any()
        for name, constraint in spec.constraints.items()
    )
    binds = any(train.group.gather(binds))
    # A plain linear model shows a flat effect in its coefficients.
    if not (spec.requirements or (binds and type(spec.model) is not Linear)):
        return False
    constant = _mean_loss(train, None)
    if result.certificate.primal < (1 - FLAT_SHARE) * constant:  # It is above the mean loss.
        return False
    saving = constant - _mean_loss(train, result.function)
    if saving > FLAT_SHARE * constant:
        return False
    # The error bound stays, since what it costs is not the fault of the constraints.
    problem = fitter.problem(result.tolerance, result.gamma)
    objective = {key: term for key, term in problem.terms.items() if term.cost}
    problem = replace(problem, terms=objective | problem.error_bound)
    solver, settings = fitter.configure(problem)
    model = fitter.model if isinstance(fitter.model, Linear) else spec.model
    free = solver._solve(problem, model, None, settings).function
    return constant - _mean_loss(train, free) > max(FLAT_SHARE * constant, 3 * saving)


def _mean_loss(train: Sample, function: Function | None) -> float:
    """Return a model's mean loss, or that of the best constant."""
    constant = torch.tensor(train.task.baseline).expand(len(train), -1)
    outputs = (lambda rows: constant) if function is None else output_cache(function)
    losses = train.term(train.task.loss).losses(outputs)
    return train.group.total((train.weight * losses).sum().item())
