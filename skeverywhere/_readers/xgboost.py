"""XGBoost's models, read from the JSON in which it stores them. It computes in float32."""

import copy
import json
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from skeverywhere._core.link import IDENTITY, LOG, LOGIT, Link
from skeverywhere._forms.additive import Line
from skeverywhere._forms.base import Form, Unread
from skeverywhere._forms.single_line import EPS32, SingleLine
from skeverywhere._forms.trees import LEAF, Tree, TreeEnsemble
from skeverywhere._readers.coding import (
    NO_LABEL,
    Coding,
    as_numbers,
    changed,
    constant,
    discrete_inputs,
    last_that_rounds_to,
)
from skeverywhere._readers.registry import Reading, reads
from skeverywhere._table.columns import Column

LINKS: dict[str, Link] = {
    **dict.fromkeys(["binary:logistic", "reg:logistic"], LOGIT),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], LOG),
    **dict.fromkeys(["survival:cox", "survival:aft"], LOG),
}
TWO_BLANKS = (
    "XGBoost takes both the zeros of sparse rows and missing={} for missing values; dense rows "
    "would allow a proof"
)

Record = dict[str, Any]


@reads("xgboost", "XGBModel", "XGBRegressor", "XGBClassifier", "XGBRanker")
@reads("xgboost", "XGBRFRegressor", "XGBRFClassifier")
def _model(model: Any) -> Reading:
    learner = _stored(model)["learner"]
    sizes, is_classifier = learner["learner_model_param"], hasattr(model, "classes_")
    if is_classifier and int(sizes["num_target"]) > 1:
        return Reading(Unread("a classifier with several labels for each row is not read"), None)
    link = LINKS.get(learner["objective"]["name"], IDENTITY)
    n_outputs = max(int(sizes["num_class"]), int(sizes["num_target"]))
    start = np.zeros(n_outputs) + _single(link.outputs(_single(json.loads(sizes["base_score"]))))
    known = None if is_classifier and link is not LOGIT else link
    reading = Reading(Unread(""), known, partial(model.predict, output_margin=True))
    missing = np.nan if model.missing is None else float(model.missing)
    if learner["gradient_booster"]["name"] == "gblinear":
        line, rewritten = _line(learner, start, missing), partial(_with_line, model, start[0])
        return reading._replace(form=line, steps=(Coding(_filled),), rewritten=rewritten)

    form = _ensemble(model, learner, start, missing)
    labels = partial(_labels, _forest(learner))
    coding = Coding(partial(as_numbers, labels=labels), discrete_inputs(form.trees))

    def on_sparse() -> Form:
        if np.nan_to_num(missing):
            return Unread(TWO_BLANKS.format(missing))
        return _ensemble(model, learner, start, 0.0)

    return reading._replace(
        form=form,
        steps=(coding,),
        on_sparse=on_sparse if missing != 0 else None,
        rewritten=partial(_with_leaves, model, form),
        splits_at_values=True,
    )


@reads("xgboost", "Booster")
def _booster(booster: Any) -> Reading:
    raise TypeError(
        "XGBoost's Booster predicts only on a DMatrix. Make an XGBRegressor or an XGBClassifier, "
        "call its load_model(booster.save_raw()), and pass that."
    )


def _stored(model: Any) -> Record:
    return json.loads(model.get_booster().save_raw("json"))


def _loaded(model: Any, stored: Record) -> Any:
    other = copy.deepcopy(model)
    other.get_booster().load_model(bytearray(json.dumps(stored, ensure_ascii=False).encode()))
    return other


def _shortest(numbers: np.ndarray) -> list[float]:
    """Round to float32, in the few digits that XGBoost itself would write."""
    return numbers.astype(np.float32).astype(str).astype(np.float64).tolist()


def _with_line(model: Any, start: float, line: Line) -> Any:
    stored, weights = _stored(model), np.vstack([line.coef.T, line.intercept - start])
    stored["learner"]["gradient_booster"]["model"]["weights"] = _shortest(weights.ravel())
    return _loaded(model, stored)


def _with_leaves(model: Any, old: TreeEnsemble, new: TreeEnsemble) -> Any:
    stored, t = _stored(model), old.n_outputs  # The first trees are the constants.
    for record, _, weight in _predicting(model, stored["learner"]):
        nodes = _nodes(record)
        name, places = _places(record, nodes)
        own, t = slice(t, t + len(places)), t + len(places)
        if changed(old.trees[own], new.trees[own]):
            is_leaf = new.trees[own][0].feature == LEAF
            values = np.array([tree.value[is_leaf] for tree in new.trees[own]]) / weight
            where = places[:, is_leaf].ravel().tolist()
            for place, value in zip(where, _shortest(values.ravel()), strict=True):
                record[name][place] = value
    return _loaded(model, stored)


def _single(numbers: Any) -> np.ndarray:
    return np.asarray(numbers, dtype=np.float32).astype(np.float64)


def _line(learner: Record, start: np.ndarray, missing: float) -> Form:
    if np.nan_to_num(missing):
        return Unread(f"gblinear reads {missing} as 0; missing=np.nan would allow a proof")
    weights = _single(learner["gradient_booster"]["model"]["weights"]).reshape(-1, len(start))
    return SingleLine(weights[:-1].T, weights[-1] + start[0])  # Every output takes the first start.


def _filled(X: Any) -> np.ndarray:
    return np.nan_to_num(as_numbers(X))


def _forest(learner: Record) -> Record:
    booster = learner["gradient_booster"]
    return booster.get("gbtree", booster)["model"]


def _predicting(model: Any, learner: Record) -> list[tuple[Record, int, float]]:
    """Return each tree up to the best round, with its first output and its weight."""
    forest = _forest(learner)
    trees, best = forest["trees"], getattr(model, "best_iteration", None)
    weights = _single(learner["gradient_booster"].get("weight_drop", [1] * len(trees)))
    count = len(trees) if best is None else forest["iteration_indptr"][best + 1]
    return list(zip(trees, forest["tree_info"], weights.tolist(), strict=True))[:count]


def _ensemble(model: Any, learner: Record, start: np.ndarray, missing: float) -> TreeEnsemble:
    trees = [constant(k, value) for k, value in enumerate(start)]
    for record, first, weight in _predicting(model, learner):
        nodes = _nodes(record)
        shape = _tree(record, nodes, missing)
        name, places = _places(record, nodes)
        values = weight * _single(record[name])[places] * (shape.feature == LEAF)
        trees += [shape._replace(output=first + k, value=row) for k, row in enumerate(values)]
    n_inputs, blanks = int(learner["learner_model_param"]["num_feature"]), {}
    if not np.isnan(missing):
        low, high = _last_below(missing), last_that_rounds_to(_single(missing))
        numbers = set(range(n_inputs)).difference(discrete_inputs(trees))
        blanks = dict.fromkeys(numbers, (float(np.nextafter(low, np.inf)), float(high)))
    return TreeEnsemble(trees, n_inputs, len(start), eps=EPS32, blanks=blanks)


def _nodes(record: Record) -> np.ndarray:
    """List the nodes from the root down. Pruning leaves others in the arrays."""
    left, right, nodes = record["left_children"], record["right_children"], [0]
    for node in nodes:  # It grows as it goes.
        nodes += [left[node], right[node]] if left[node] >= 0 else []
    return np.array(nodes)


def _places(record: Record, nodes: np.ndarray) -> tuple[str, np.ndarray]:
    """Name the array that has the leaves' values, and each node's place in it for each output."""
    if (width := int(record["tree_param"]["size_leaf_vector"])) <= 1:
        return "split_conditions", nodes[None]
    if "leaf_weights" not in record:
        return "base_weights", width * nodes + np.arange(width)[:, None]
    is_leaf = np.array(record["left_children"]) < 0
    numbers = np.where(is_leaf, record["right_children"], 0)
    return "leaf_weights", width * numbers[nodes] + np.arange(width)[:, None]


def _last_below(limits: Any) -> np.ndarray:
    return last_that_rounds_to(np.nextafter(np.asarray(limits, np.float32), np.float32(-np.inf)))


def _tree(record: Record, nodes: np.ndarray, missing: float) -> Tree:
    def field(name: str) -> np.ndarray:
        return np.array(record[name])[nodes]

    is_split, is_categorical = field("left_children") >= 0, field("split_type") > 0
    first = (2 * np.cumsum(is_split) - 1) * is_split
    # The listed categories go right in XGBoost, so those nodes have their children swapped.
    missing_left = (field("default_left") > 0) != is_categorical
    blank = {NO_LABEL, int(missing)} if missing.is_integer() else {NO_LABEL}
    categories, position = {}, {node: i for i, node in enumerate(nodes.tolist())}
    spans = (record[f"categories_{part}"] for part in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*spans, strict=True):
        if (i := position.get(node)) is not None and is_split[i]:
            listed = set(record["categories"][start : start + size])
            categories[i] = sorted(listed | blank if missing_left[i] else listed - blank)
    return Tree(
        0,
        np.where(is_split, field("split_indices"), LEAF),
        np.where(is_categorical, 0.0, _last_below(field("split_conditions"))),
        categories,
        missing_left,
        first + (is_split & is_categorical),
        first + (is_split & ~is_categorical),
        np.zeros(len(nodes)),
    )


def _labels(forest: Record, j: int, column: Column) -> Any:
    """Return the categories of the fit, or the column's own if XGBoost has not kept those whole."""
    if column.dtype != "category":
        return None
    stored = (forest.get("cats", {}).get("enc") or {j: {"values": []}})[j]
    learned = stored["values"]
    if "offsets" in stored:
        text = bytes(byte % 256 for byte in learned)
        learned = [text[a:b].decode(errors="replace") for a, b in pairwise(stored["offsets"])]
    return learned if set(column.categories or ()) <= set(learned) else column.categories
