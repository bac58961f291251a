"""Users' modules that follow other conventions than ours."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from skeverywhere import Module
from tests.kinds import classification, classifier, regression, regressor


class Ending(nn.Linear):
    def __init__(self, n_outputs, last):
        super().__init__(3, n_outputs)
        self.last = last

    def forward(self, X):
        self.kept = super().forward(X)  # As for an attention map.
        return self.last(self.kept)


@pytest.mark.parametrize(
    ("n_outputs", "last", "name"),
    [
        (1, nn.Sigmoid(), "sigmoid"),
        (1, lambda z: z.sigmoid_().squeeze(1), "sigmoid"),
        (1, lambda z: z.sigmoid().flatten().double(), "sigmoid"),
        (1, lambda z: torch.cat([-z, z], dim=1).softmax(dim=1)[:, 1], "softmax"),
        (3, nn.Softmax(dim=1), "softmax"),
    ],
)
def test_probabilities_in_place_of_logits(n_outputs, last, name):
    model = classifier("module", model=Ending(n_outputs, last))
    with pytest.warns(UserWarning, match=f"ends in a {name}, but .* logits"):
        model.fit(*classification(n_classes=max(n_outputs, 2)))


@pytest.mark.filterwarnings("error")
def test_other_uses_of_a_sigmoid_give_no_warning():
    gated, logs = Ending(1, lambda z: z.sigmoid() * z), Ending(3, nn.LogSoftmax(dim=1))
    classifier("module", model=gated).fit(*classification())
    classifier("module", model=logs).fit(*classification(n_classes=3))
    regressor("module", model=Ending(1, nn.Sigmoid())).fit(*regression())


class Lookup(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).sum(dim=1)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("layer", [nn.EmbeddingBag, Lookup])
def test_sparse_gradients_train_as_dense_ones(layer, solver):
    tokens, y = np.random.default_rng(0).integers(10, size=(40, 3)), regression()[1]

    def fit(sparse):
        module = Module(partial(layer, 10, 1, sparse=sparse, dtype=torch.float64))
        return regressor(model=module, solver=solver, alpha=0.1, max_iter=8).fit(tokens, y)

    assert_allclose(fit(sparse=True).predict(tokens), fit(sparse=False).predict(tokens))
