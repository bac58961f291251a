"""Gradient-boosted trees, which LightGBM grows."""

import copy
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from skeverywhere._core.checks import check_count, check_number
from skeverywhere._core.extras import require_lightgbm
from skeverywhere._core.rows import Rows
from skeverywhere._models.base import Model

if TYPE_CHECKING:
    from lightgbm import Booster

MOST_LEAVES = 2**17  # LightGBM's limit.


class TreeInputs(NamedTuple):
    """From coordinates to what LightGBM reads rightly. The defaults change nothing."""

    has_labels: np.ndarray | bool = False  # Their coordinate −1 is a new label, and so is missing.
    fill: np.ndarray | float = math.nan  # For a NaN where the trees learned none, and would read 0.
    unit: np.ndarray | float = 1.0  # A power of two, since LightGBM takes up to 1e-35 for zero.

    def __call__(self, points: np.ndarray) -> np.ndarray:
        is_missing = np.isnan(points) | ((points < 0) & self.has_labels)
        return np.where(is_missing, self.fill, points) / self.unit


@dataclass(frozen=True, eq=False, repr=False)
class BoostedFunction:
    """The raw scores of a LightGBM booster, the starting constant included."""

    booster: "Booster"
    output_range: tuple[float, float] = (-math.inf, math.inf)  # Outputs are clipped to it.
    inputs: TreeInputs = TreeInputs()  # noqa: RUF009
    unit: float = 1.0  # Of the scores. It is 1 unless the targets are tiny.

    def outputs(self, rows: Rows) -> np.ndarray:
        scores = self.booster.predict(self.inputs(rows.data), raw_score=True)
        return (self.unit * np.reshape(scores, (len(rows), -1))).clip(*self.output_range)

    def clipped(self, output_range: tuple[float, float]) -> "BoostedFunction":
        return replace(self, output_range=output_range)

    def shifted(self, shift: float) -> "BoostedFunction":
        """Move the one output through the first tree's leaves, so that the booster says it all."""
        booster = copy.deepcopy(self.booster)
        for leaf in range(booster.dump_model(1)["tree_info"][0]["num_leaves"]):
            booster.set_leaf_output(0, leaf, booster.get_leaf_output(0, leaf) + shift / self.unit)
        return replace(self, booster=booster)

    def __getstate__(self) -> dict[str, Any]:
        # As text, so that LightGBM is imported safely before it loads the trees.
        text = self.booster.model_to_string()
        return vars(self) | {"booster": text, "inputs": self.inputs._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        lightgbm, booster = require_lightgbm(), state["booster"]
        booster = lightgbm.Booster(model_str=booster) if isinstance(booster, str) else booster
        vars(self).update(state, booster=booster, inputs=TreeInputs(**state.get("inputs", {})))

    def squared_norm(self) -> float:
        return 0.0

    def importances(self) -> np.ndarray:
        gains = self.booster.feature_importance("gain")
        return gains / (gains.sum() or 1.0)

    def __repr__(self) -> str:
        return f"BoostedFunction({self.booster.num_trees()} trees)"


class Boosting(Model):
    """One LightGBM ensemble, with each row's multiplier updated in every round.

    It reads raw columns: numbers, strings, categories and missing values. :class:`Increasing`,
    :class:`Decreasing` and :class:`Bounded` hold by construction, and the leaves are moved to meet
    :class:`Indifferent`, as by :func:`repair`. While a hard constraint on rows fails, more trees
    are added, up to the estimator's `max_iter` rounds in all; by default, ten times `n_estimators`.
    The fitted `lightgbm.Booster` is the estimator's `model_.booster`. It needs the extra
    `skeverywhere[boosting]`.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of rounds. Each adds a tree for each output.
    learning_rate : float, default=0.1
        The share of its Newton step that each tree takes, up to 1.
    num_leaves : int, default=31
        The most leaves of a tree.
    max_depth : int, default=None
        The greatest depth of a tree. None sets no limit.
    min_child_samples : int, default=20
        The fewest rows of a leaf. A row with a large weight or multiplier counts as several.
    max_bin : int, default=255
        The most intervals into which a column of numbers is cut.
    colsample_bytree : float, default=1.0
        The share of the columns that each tree draws.
    reg_lambda : float, default=0.0
        Shrinks each leaf's step, as this many more rows with no gradient would.
    validation : float, default=None
        The share of the rows on which to choose the number of rounds, up to `n_estimators`. A
        first fit without them finds where their objective is lowest. The model is then fitted on
        all rows, so that the constraints cover them all.
    patience : int, default=10
        With `validation`, the first fit stops after this many rounds without a lower objective.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from skeverywhere import Boosting, Increasing, PointwiseConstrainedRegressor
    >>> model = PointwiseConstrainedRegressor(
    ...     100, np.inf, model=Boosting(50), constraints={"bmi": Increasing("bmi")}
    ... ).fit(*load_diabetes(return_X_y=True, as_frame=True))
    >>> model.certificate_.feasible, model.certificate_.verdicts["bmi"].status
    (True, 'proved')
    """

    _accepts_nan = True
    _reads_domain = True
    _ignores = ("alpha", "fit_intercept")
    # Output k may move with input j only in the direction of _output_signs[k] * _input_signs[j].
    _input_signs: np.ndarray | None = None
    _output_signs: np.ndarray | None = None

    def __init__(
        self,
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        num_leaves: int = 31,
        *,
        max_depth: int | None = None,
        min_child_samples: int = 20,
        max_bin: int = 255,
        colsample_bytree: float = 1.0,
        reg_lambda: float = 0.0,
        validation: float | None = None,
        patience: int = 10,
    ) -> None:
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.num_leaves = num_leaves
        self.max_depth = max_depth
        self.min_child_samples = min_child_samples
        self.max_bin = max_bin
        self.colsample_bytree = colsample_bytree
        self.reg_lambda = reg_lambda
        self.validation = validation
        self.patience = patience

    def _keeps_directions(self, *, is_encoded: bool, has_swaps: bool) -> bool:
        return not has_swaps  # Its leaves are then moved, and kept in order on the domain alone.

    def _validate(self) -> None:
        for name in ("n_estimators", "min_child_samples", "patience"):
            check_count(name, getattr(self, name))
        check_count("max_bin", self.max_bin, minimum=2)
        check_number("reg_lambda", self.reg_lambda)
        if check_count("num_leaves", self.num_leaves, minimum=2) > MOST_LEAVES:
            raise ValueError(f"num_leaves must be at most {MOST_LEAVES}; got {self.num_leaves}.")
        if self.max_depth is not None:
            check_count("max_depth, unless None,", self.max_depth)
        for name in ("learning_rate", "colsample_bytree"):
            if check_number(name, getattr(self, name), positive=True) > 1:
                raise ValueError(f"{name} must be at most 1; got {getattr(self, name)!r}.")
        if self.validation is not None and not 0 < check_number("validation", self.validation) < 1:
            raise ValueError(f"validation must be between 0 and 1; got {self.validation!r}.")
