"""A LightGBM booster in training, which grows trees from the derivatives that it is given."""

import math
import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.extras import require_lightgbm
from skeverywhere._core.problem import Problem
from skeverywhere._core.robust import quantile, tails_of
from skeverywhere._core.rows import Rows
from skeverywhere._models.boosting import BoostedFunction, Boosting, TreeInputs

LONGEST_STEP = 10.0  # Of a leaf, in spreads. Newton's step is unbounded where a loss flattens.
# A robust loss's spread leaves out far targets, which may be right. Its curvature limits the steps.
UNLIMITED = {"max_delta_step": 0.0, "min_sum_hessian_in_leaf": 1e-12}
# Leaves that follow the noise draw a quantile towards the median on new rows. So the further it is
# from there, the more a split must gain: up to this many times what a random one does.
SIGNIFICANCE = 9.0
TINY = 1e-15  # Smaller columns and targets get a unit of their own.
UNSAFE_IN_NAMES = r'[\s\x00-\x1f\\",:=\[\]{}]'
RAREST_MISSING = 5e-5  # A share of the rows. LightGBM's sample for its bins might not show fewer.


class Stack:
    """Several views as one table."""

    def __init__(self, views: Sequence[Rows]) -> None:
        ends = np.cumsum([len(rows) for rows in views]).tolist()
        self.spans = dict(zip(views, map(slice, [0, *ends], ends), strict=False))
        self.points = np.concatenate([rows.data for rows in views])


class Ensemble:
    """The trees so far, and their outputs on the problem's views and on any `held_out` ones."""

    def __init__(
        self, model: Boosting, problem: Problem, seed: int, held_out: Sequence[Rows] = ()
    ) -> None:
        assert problem.domain is not None
        self._lightgbm = lightgbm = require_lightgbm()
        self._task, self._axes = problem.task, problem.domain.axes
        self.stack = Stack(problem.views)
        self._held_out = Stack(held_out) if held_out else None
        # LightGBM gives every output the same monotone constraints, so some are grown negated.
        signs = model._output_signs
        self._signs = np.ones(self._task.n_outputs) if signs is None else signs
        self._inputs, self._unit = _inputs(problem, self.stack), _unit(self._task.spread)
        tails = tails_of(problem.objective.loss)
        self._significance = SIGNIFICANCE * abs(2 * tails.level - 1) if tails else 0.0
        parameters = _parameters(model, problem, len(self.stack.points), seed)
        dataset = partial(
            lightgbm.Dataset,
            feature_name=_names(problem.domain.keys),
            categorical_feature=[j for j, axis in enumerate(self._axes) if not axis.ordered],
            params=parameters,
        )
        table = dataset(self._inputs(self.stack.points)).construct()
        if not any(map(table.feature_num_bin, range(len(self._axes)))):
            table = dataset(np.ones_like(self.stack.points))  # LightGBM fails on nothing but zeros.
        self._booster = lightgbm.Booster(parameters, table)
        if self._held_out:
            points = self._inputs(self._held_out.points)
            self._booster.add_valid(dataset(points, reference=table), "held out")
        self._outputs: dict[Rows, Tensor] = {}
        self._read()

    def outputs(self, rows: Rows) -> Tensor:
        return self._outputs[rows]

    def _read(self) -> None:
        """Fetch LightGBM's running scores, which it hands to metrics only."""

        def keep(stack: Stack, scores: np.ndarray) -> list[Any]:
            z = scores.reshape(len(scores), -1) * (self._signs * self._unit) + self._task.baseline
            self._outputs |= {rows: torch.from_numpy(z[span]) for rows, span in stack.spans.items()}
            return []

        self._booster.eval_train(lambda scores, _: keep(self.stack, scores))
        if held_out := self._held_out:
            self._booster.eval_valid(lambda scores, _: keep(held_out, scores))

    def grow(self, gradient: np.ndarray, hessian: np.ndarray) -> None:
        """Add a tree for each output, unless no split is allowed."""
        # In spreads, since LightGBM works in float32. Its learning rate restores the unit.
        derivatives = gradient * (self._signs / self._task.spread), hessian
        if self._significance:
            by_chance = np.square(derivatives[0]).sum() / (hessian.sum() or 1.0)
            self._booster.reset_parameter({"min_gain_to_split": self._significance * by_chance})
        if len(self._signs) == 1:
            derivatives = derivatives[0][:, 0], hessian[:, 0]
        self._booster.update(fobj=lambda scores, table: derivatives)
        self._read()

    def take_back(self) -> None:
        self._booster.rollback_one_iter()
        self._read()

    def allow_small_leaves(self) -> None:
        """Let the next trees single out a row or a rare category."""
        self._significance = 0.0
        self._booster.reset_parameter(
            {
                "min_data_in_leaf": 1,
                "min_data_per_group": 1,
                "cat_smooth": 0,
                "min_gain_to_split": 0,
            }
        )

    def function(self) -> BoostedFunction:
        """Return a copy whose raw scores are the outputs, and which reads pandas' categories."""
        text = self._booster.model_to_string()
        booster = self._lightgbm.Booster(model_str=text)
        labels = [list(axis.labels) for axis in self._axes if axis.labels is not None]
        if all(isinstance(label, str | int | float) for label in chain(*labels)):
            booster.pandas_categorical = labels  # It is stored as JSON, which has no intervals.
        start = self._task.baseline / self._unit
        for tree, n_leaves in enumerate(re.findall(r"\nnum_leaves=(\d+)\n", text)):
            turn, k = divmod(tree, len(self._signs))
            for leaf in range(int(n_leaves) if turn == 0 or self._signs[k] < 0 else 0):
                value = self._signs[k] * booster.get_leaf_output(tree, leaf)
                booster.set_leaf_output(tree, leaf, value + start[k] * (turn == 0))
        return BoostedFunction(booster, inputs=self._inputs, unit=self._unit)


def _inputs(problem: Problem, stack: Stack) -> TreeInputs:
    """Read a missing value as the median in each ordered column that has none to learn from."""
    assert problem.domain is not None
    axes, (rows, weight) = problem.domain.axes, problem.typical
    fill = np.full(len(axes), np.nan)
    for j in np.flatnonzero(np.isnan(stack.points).mean(axis=0) < RAREST_MISSING):
        if axes[j].ordered and (known := ~np.isnan(rows.data[:, j])).any():
            fill[j] = quantile(rows.data[known, j], 0.5, weight.numpy()[known])
    sizes = np.fmax.reduce(np.abs(stack.points), axis=0)
    has_labels = np.array([axis.labels is not None for axis in axes])
    return TreeInputs(has_labels, fill, np.array([_unit(size) for size in sizes]))


def _unit(size: float) -> float:
    return 2.0 ** math.floor(math.log2(size)) if 0 < size < TINY else 1.0


def _parameters(model: Boosting, problem: Problem, n_stacked: int, seed: int) -> dict[str, Any]:
    copies = n_stacked / len(problem.typical[0])  # A transformed row is not one more example.
    return {
        "objective": "none",
        "num_class": problem.task.n_outputs,
        "learning_rate": model.learning_rate * problem.task.spread / _unit(problem.task.spread),
        **(UNLIMITED if tails_of(problem.objective.loss) else {"max_delta_step": LONGEST_STEP}),
        "num_leaves": model.num_leaves,
        "max_depth": model.max_depth or -1,
        "min_data_in_leaf": round(model.min_child_samples * copies),
        "max_bin": model.max_bin,
        "feature_fraction": model.colsample_bytree,
        "lambda_l2": model.reg_lambda,
        "monotone_constraints": None if model._input_signs is None else model._input_signs.tolist(),
        # A hard constraint may need a single row split off. Otherwise this is LightGBM's default.
        "min_data_in_bin": 1 if problem.hard else 3,
        "feature_pre_filter": False,
        # Otherwise LightGBM times two methods, whose sums differ in their last digits.
        "force_row_wise": True,
        "deterministic": True,
        "seed": seed,
        "verbosity": -1,
    }


def _names(keys: Sequence[Any]) -> list[str]:
    """Spell the columns' names without what LightGBM refuses, or fails to escape in its JSON."""
    names = [re.sub(UNSAFE_IN_NAMES, "_", str(key)) or "_" for key in keys]
    return names if len(set(names)) == len(names) else [f"{n}_{j}" for j, n in enumerate(names)]
