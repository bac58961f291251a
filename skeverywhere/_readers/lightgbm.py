"""Trees that LightGBM has grown."""

from typing import Any

import numpy as np

from skeverywhere._forms.base import Clipped, Form
from skeverywhere._forms.trees import LEAF, Tree, TreeEnsemble
from skeverywhere._models.boosting import BoostedFunction
from skeverywhere._readers.registry import reads


@reads("skeverywhere", "BoostedFunction")
def _boosted(function: BoostedFunction) -> Form:
    dump = function.booster.dump_model()
    n_inputs, n_outputs = len(dump["feature_names"]), dump["num_tree_per_iteration"]
    fill, unit = (
        np.broadcast_to(x, n_inputs) for x in (function.inputs.fill, function.inputs.unit)
    )
    trees = []
    for info in dump["tree_info"]:
        tree = _tree(info["tree_structure"], info["tree_index"] % n_outputs)
        threshold, filled = tree.threshold * unit[tree.feature], fill[tree.feature]
        missing_left = np.where(np.isnan(filled), tree.missing_left, filled <= threshold)
        value = function.unit * tree.value
        trees.append(tree._replace(threshold=threshold, missing_left=missing_left, value=value))
    return Clipped.of(TreeEnsemble(trees, n_inputs, n_outputs), function.output_range)


def _tree(root: dict[str, Any], output: int) -> Tree:
    nodes, records, categories = [root], [], {}
    for i, node in enumerate(nodes):  # It grows as it goes.
        if "leaf_value" in node:
            records.append((LEAF, 0.0, False, i, i, node["leaf_value"]))
            continue
        threshold, missing_left = node["threshold"], node["default_left"]
        if node["decision_type"] != "<=":
            categories[i], threshold = list(map(int, str(threshold).split("||"))), 0.0
        elif node["missing_type"] == "None":  # NaN is read as zero.
            missing_left = threshold >= 0
        children = len(nodes), len(nodes) + 1
        records.append((node["split_feature"], threshold, missing_left, *children, 0.0))
        nodes += [node["left_child"], node["right_child"]]
    feature, threshold, *others = map(np.array, zip(*records, strict=True))
    return Tree(output, feature, threshold, categories, *others)
