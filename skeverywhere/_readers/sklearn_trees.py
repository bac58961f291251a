"""scikit-learn's trees, forests, gradient boosting and histogram boosting."""

import copy
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from skeverywhere._core.link import IDENTITY, LOG, LOGIT, Link
from skeverywhere._forms.base import Unread
from skeverywhere._forms.trees import LEAF, Tree, TreeEnsemble
from skeverywhere._readers.coding import (
    NO_LABEL,
    Coding,
    as_numbers,
    averaged,
    changed,
    constant,
    last_that_rounds_to,
    members,
)
from skeverywhere._readers.registry import Reading, reads

LINKS = {"IdentityLink": IDENTITY, "LogLink": LOG, "LogitLink": LOGIT}
AVERAGED = ("DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees")


@reads("sklearn", *(name + task for name in AVERAGED for task in ("Regressor", "Classifier")))
def _forest(model: Any) -> Reading:
    """A classifier averages the probabilities in its leaves, with no link, so those are its f."""
    if is_classifier(model) and model.n_outputs_ > 1:
        return Reading(Unread("a classifier with several targets is not read"), None)
    parts, trees = getattr(model, "estimators_", [model]), []
    for part in parts:
        values = part.tree_.value.reshape(part.tree_.node_count, -1) / len(parts)
        shape = _tree(part.tree_)
        trees += [shape._replace(output=k, value=value) for k, value in enumerate(values.T)]
    form = TreeEnsemble(trees, model.n_features_in_, values.shape[1])

    def rewritten(new: TreeEnsemble) -> Any:
        other, width = copy.deepcopy(model), form.n_outputs
        for t, part in enumerate(getattr(other, "estimators_", [other])):
            own = slice(t * width, (t + 1) * width)
            _write(part.tree_, trees[own], new.trees[own], len(parts))
        return other

    return Reading(
        form, steps=(Coding(),), are_probabilities=is_classifier(model), rewritten=rewritten
    )


@reads("sklearn", "GradientBoostingRegressor", "GradientBoostingClassifier")
def _gradient_boosting(model: Any) -> Reading:
    if model.init_ != "zero" and not _is_constant(model.init_):
        reason = (
            f"the trees start from init={type(model.init_).__name__}, which a proof cannot read; "
            "the default init would allow one"
        )
        return Reading(Unread(reason), _link(model))
    start = model._raw_predict_init(np.zeros((1, model.n_features_in_)))[0]
    trees = [constant(k, value) for k, value in enumerate(start)]
    for (_, k), part in np.ndenumerate(model.estimators_):
        value = model.learning_rate * part.tree_.value.ravel()
        trees.append(_tree(part.tree_)._replace(output=k, value=value))
    form = TreeEnsemble(trees, model.n_features_in_, len(start))

    def rewritten(new: TreeEnsemble) -> Any:
        other = copy.deepcopy(model)
        for t, part in enumerate(other.estimators_.flat, len(start)):
            _write(part.tree_, [trees[t]], [new.trees[t]], 1 / model.learning_rate)
        return other

    return Reading(form, _link(model), steps=(Coding(),), rewritten=rewritten)


@reads("sklearn", "HistGradientBoostingRegressor", "HistGradientBoostingClassifier")
def _histogram_boosting(model: Any) -> Reading:
    n_inputs, start = model.n_features_in_, np.ravel(model._baseline_prediction)
    is_label = np.zeros(n_inputs, bool) if model.is_categorical_ is None else model.is_categorical_
    order = np.argsort(~is_label, kind="stable")  # The trees see the categorical columns first.
    trees = [constant(k, value) for k, value in enumerate(start)]
    for predictors in model._predictors:
        trees += [_predictor(each, k, order) for k, each in enumerate(predictors)]
    convert = as_numbers if model._preprocessor is None else partial(_encoded, model, order)
    discrete = tuple(np.flatnonzero(is_label).tolist())
    coding = Coding(convert, discrete, is_literal=True, encoder=model._preprocessor)
    form = TreeEnsemble(trees, n_inputs, len(start))

    def rewritten(new: TreeEnsemble) -> Any:
        other = copy.deepcopy(model)
        for t, predictor in enumerate(chain(*other._predictors), len(start)):
            if changed([trees[t]], [new.trees[t]]):
                predictor.nodes["value"] = averaged(new.trees[t], predictor.nodes["count"] * 1.0)
        return other

    return Reading(form, _link(model), model._raw_predict, (coding,), rewritten=rewritten)


def _write(tree: Any, old: list[Tree], new: list[Tree], factor: float) -> None:
    """Give a tree the values of another for each of its outputs, times a factor."""
    if changed(old, new):
        values = [averaged(each, tree.weighted_n_node_samples) for each in new]
        tree.value[...] = factor * np.transpose(values).reshape(tree.value.shape)


def _link(model: Any) -> Link | None:
    return LINKS.get(type(model._loss.link).__name__)


def _is_constant(init: Any) -> bool:
    is_dummy = type(init) in (DummyRegressor, DummyClassifier)
    return is_dummy and init.strategy not in ("stratified", "uniform")


def _tree(tree: Any) -> Tree:
    """Return a tree's splits, which compare the inputs as float32."""
    is_leaf = tree.children_left < 0
    return Tree(
        0,
        np.where(is_leaf, LEAF, tree.feature),
        last_that_rounds_to(tree.threshold),
        {},
        tree.missing_go_to_left > 0,
        np.where(is_leaf, 0, tree.children_left),
        np.where(is_leaf, 0, tree.children_right),
        np.zeros(tree.node_count),
    )


def _encoded(model: Any, order: np.ndarray, X: Any) -> np.ndarray:
    return model._preprocessor.transform(X)[:, np.argsort(order)]


def _predictor(predictor: Any, output: int, order: np.ndarray) -> Tree:
    nodes = predictor.nodes
    is_leaf, missing_left = nodes["is_leaf"] > 0, nodes["missing_go_to_left"] > 0
    categories = {
        node: [NO_LABEL] * int(missing_left[node])
        + members(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        for node in np.flatnonzero((nodes["is_categorical"] > 0) & ~is_leaf).tolist()
    }
    return Tree(
        output,
        np.where(is_leaf, LEAF, order[nodes["feature_idx"]]),
        nodes["num_threshold"].copy(),
        categories,
        missing_left,
        nodes["left"].astype(int),
        nodes["right"].astype(int),
        nodes["value"].copy(),
    )
