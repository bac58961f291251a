"""scikit-learn's perceptrons."""

import copy
from typing import Any

import numpy as np

from skeverywhere._core.link import IDENTITY, LOG, LOGIT
from skeverywhere._forms.additive import Line
from skeverywhere._forms.base import Form, Unread
from skeverywhere._forms.network import Layer, Perceptron, relu
from skeverywhere._readers.registry import Reading, reads

LINKS = {"identity": IDENTITY, "exp": LOG, "logistic": LOGIT, "softmax": None}
SEVERAL_LABELS = "a classifier with several labels for each row is not read"


@reads("sklearn", "MLPRegressor", "MLPClassifier")
def _mlp(model: Any) -> Reading:
    if model.out_activation_ == "logistic" and model.n_outputs_ > 1:
        return Reading(Unread(SEVERAL_LABELS), None)
    bare = copy.copy(model)
    bare.out_activation_ = "identity"
    return Reading(_form(model), LINKS[model.out_activation_], bare._forward_pass_fast)


def _form(model: Any) -> Form:
    matrices = [coef.T.astype(np.float64) for coef in model.coefs_]
    biases = [bias.astype(np.float64) for bias in model.intercepts_]
    if not all(np.isfinite(part).all() for part in matrices + biases):
        return Unread("the network's weights are not finite")
    if len(matrices) == 1:
        return Line(matrices[0], biases[0])
    if model.activation == "identity":
        return Unread("activation='identity' is not read; a linear model would allow a proof")
    if model.activation == "logistic":  # It is (1 + tanh(x/2))/2.
        for k in range(len(matrices) - 1):
            matrices[k], biases[k] = matrices[k] / 2, biases[k] / 2
            matrices[k + 1] = matrices[k + 1] / 2
            biases[k + 1] = biases[k + 1] + matrices[k + 1].sum(axis=1)
    *hidden, last = zip(matrices, biases, strict=True)
    is_curved = model.activation != "relu"
    layers = [*(Layer(m, bias, len(bias) * is_curved, relu) for m, bias in hidden), Layer(*last)]
    origin, eps = np.zeros(matrices[0].shape[1]), float(np.finfo(model.coefs_[0].dtype).eps)
    return Perceptron(origin, origin + 1, layers, 1.0, np.zeros(model.n_outputs_), eps)
