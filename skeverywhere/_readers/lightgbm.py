"""Trees that LightGBM has grown, read from the text in which it stores them."""

import copy
import pickle
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from skeverywhere._core.link import IDENTITY, LOG, LOGIT, Link
from skeverywhere._forms.base import Clipped, Form, Unread
from skeverywhere._forms.trees import LEAF, Tree, TreeEnsemble
from skeverywhere._models.boosting import BoostedFunction
from skeverywhere._readers.coding import (
    Coding,
    as_numbers,
    averaged,
    changed,
    discrete_inputs,
    members,
)
from skeverywhere._readers.registry import Reading, reads
from skeverywhere._table.columns import container_of

ZERO = float(np.float32(1e-35))  # LightGBM reads any number up to this size as 0.
IS_CATEGORICAL, MISSING_LEFT, ZERO_IS_MISSING, NAN_IS_MISSING = 1, 2, 4, 8  # In a decision_type.
TREE, END = "\nTree=", "\nend of trees\n"
LINKS: dict[str, Link] = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile"], IDENTITY),
    **dict.fromkeys(["mape", "lambdarank", "rank_xendcg", "custom"], IDENTITY),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], LOG),
    **dict.fromkeys(["binary sigmoid:1", "cross_entropy"], LOGIT),
}
LINEAR_LEAVES = (
    "with linear_tree=True each leaf is a line, which a proof cannot read; constant leaves would "
    "allow one"
)
STOPS_EARLY = "pred_early_stop leaves out trees row by row; a model without it would allow a proof"

Record = dict[str, str]


class Text(NamedTuple):
    """A model's text: the fields of its head, and those of each tree."""

    head: Record
    trees: list[Record]

    @classmethod
    def of(cls, booster: Any) -> "Text":
        """Read the trees that predict, which after early stopping may not be all."""
        head, *trees = map(_record, booster.model_to_string().partition(END)[0].split(TREE))
        return cls(head, trees)

    @property
    def n_outputs(self) -> int:
        return int(self.head["num_tree_per_iteration"])

    @property
    def n_averaged(self) -> int:
        """What the sum of the trees is divided by: their number in a forest, and else 1."""
        return len(self.trees) // self.n_outputs if "average_output" in self.head else 1

    def ensemble(self) -> TreeEnsemble:
        n_outputs, n_inputs = self.n_outputs, int(self.head["max_feature_idx"]) + 1
        trees = [_tree(each, t % n_outputs, self.n_averaged) for t, each in enumerate(self.trees)]
        blanks = {
            int(i): (-ZERO, ZERO)
            for record in self.trees
            for i in _field(record, "split_feature")[
                _field(record, "decision_type") & (IS_CATEGORICAL | ZERO_IS_MISSING)
                == ZERO_IS_MISSING
            ]
        }
        return TreeEnsemble(trees, n_inputs, n_outputs, blanks=blanks)


@reads("skeverywhere", "BoostedFunction")
def _boosted(function: BoostedFunction) -> Form:
    form = Text.of(function.booster).ensemble()
    fill, unit = (
        np.broadcast_to(x, form.n_inputs) for x in (function.inputs.fill, function.inputs.unit)
    )
    for t, tree in enumerate(form.trees):
        threshold, filled = tree.threshold * unit[tree.feature], fill[tree.feature]
        missing_left = np.where(np.isnan(filled), tree.missing_left, filled <= threshold)
        value = function.unit * tree.value
        form.trees[t] = tree._replace(threshold=threshold, missing_left=missing_left, value=value)
    return Clipped.of(form, function.output_range)


@reads("lightgbm", "Booster", "LGBMModel", "LGBMRegressor", "LGBMClassifier", "LGBMRanker")
def _model(model: Any) -> Reading:
    booster = getattr(model, "booster_", model)
    names = booster.feature_name()
    is_named = names != [f"Column_{j}" for j in range(len(names))]
    return _reading(model, booster)._replace(names=names if is_named else None)


def _reading(model: Any, booster: Any) -> Reading:
    text = Text.of(booster)
    objective = text.head.get("objective", "custom")
    link, is_classifier = LINKS.get(objective), hasattr(model, "classes_")
    if link is None and not is_classifier:
        return Reading(Unread(f"the objective {objective!r} has a link that a proof cannot read"))
    if booster is not model and model.get_params().get("pred_early_stop"):
        return Reading(Unread(STOPS_EARLY), None)

    def scores(X: Any) -> np.ndarray:
        return model.predict(X, raw_score=True) / text.n_averaged

    link = None if is_classifier and link is not LOGIT else link
    if any(record.get("is_linear") == "1" for record in text.trees):
        return Reading(Unread(LINEAR_LEAVES), link, scores)
    form = text.ensemble()
    coding = Coding(partial(_coded, booster.pandas_categorical), discrete_inputs(form.trees))

    def rewritten(new: TreeEnsemble) -> Any:
        other = with_leaves(booster, form, new, text.n_averaged)
        return copy.deepcopy(model, {id(booster): other})

    return Reading(form, link, scores, (coding,), rewritten=rewritten)


def with_leaves(booster: Any, old: TreeEnsemble, new: TreeEnsemble, factor: float) -> Any:
    """Return a copy of a booster that was read as `old`, with `factor` times the new leaves."""
    body, end, tail = booster.model_to_string(num_iteration=-1).partition(END)
    head, *blocks = body.split(TREE)
    for t, (before, tree) in enumerate(zip(old.trees, new.trees, strict=True)):
        if changed([before], [tree]):
            record, is_leaf = _record(blocks[t]), tree.feature == LEAF
            weights = np.zeros(len(is_leaf))
            weights[is_leaf] = _field(record, "leaf_weight", float)
            values = factor * averaged(tree, weights)
            for name, part in ("leaf_value", is_leaf), ("internal_value", ~is_leaf):
                line = f"\n{name}={' '.join(map(repr, values[part].tolist()))}"
                blocks[t] = blocks[t].replace(f"\n{name}={record[name]}", line)
    head = head.replace(f"\ntree_sizes={_record(head)['tree_sizes']}", "")  # They are optional.
    other = pickle.loads(pickle.dumps(booster))  # A copy would forget the best iteration.
    return other.model_from_string(TREE.join([head, *blocks]) + end + tail)


def _record(block: str) -> Record:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _coded(categories: list[list[Any]] | None, X: Any) -> np.ndarray:
    """Code pandas' categorical columns by the categories of the fit, which come in their order."""
    if container_of(X) != "pandas":
        return as_numbers(X)
    coded = [j for j, dtype in enumerate(X.dtypes) if dtype == "category"]
    if categories is not None and len(coded) != len(categories):
        raise ValueError("LightGBM needs the categorical columns that it was fitted on")
    learned = dict(zip(coded, categories or (), strict=False))
    return as_numbers(X, lambda j, column: learned.get(j, column.categories))


def _field(record: Record, name: str, dtype: type = int) -> np.ndarray:
    return np.array(record.get(name, "").split(), dtype=dtype)


def _tree(record: Record, output: int, n_averaged: int) -> Tree:
    """Return a tree whose nodes are the splits, and then the leaves."""
    field = partial(_field, record)
    threshold, kind = field("threshold", float), field("decision_type")
    values = field("leaf_value", float) / n_averaged
    n_splits, none = len(kind), np.zeros(len(values), dtype=int)
    is_categorical = kind & IS_CATEGORICAL > 0
    bitsets = np.split(field("cat_threshold"), field("cat_boundaries")[1:])
    categories = {
        node: members(bitsets[int(threshold[node])])
        for node in np.flatnonzero(is_categorical).tolist()
    }
    has_missing = kind & (ZERO_IS_MISSING | NAN_IS_MISSING) > 0  # Or else NaN is read as 0.
    missing_left = np.where(has_missing, kind & MISSING_LEFT > 0, threshold >= 0) & ~is_categorical
    around_zero = np.where(threshold < 0, np.nextafter(-ZERO, -1), ZERO)
    threshold = np.where(abs(threshold) <= ZERO, around_zero, threshold)
    left, right = (
        np.r_[np.where(child < 0, n_splits + ~child, child), none]
        for child in (field("left_child"), field("right_child"))
    )
    return Tree(
        output,
        np.r_[field("split_feature"), none + LEAF],
        np.r_[np.where(is_categorical, 0.0, threshold), none],
        categories,
        np.r_[missing_left, none > 0],
        left,
        right,
        np.r_[np.zeros(n_splits), values],
    )
