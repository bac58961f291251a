"""The built-in network and users' modules, with every kind of requirement and of input."""

import copy
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import Parallel, delayed
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import nn

from skeverywhere import (
    MLP,
    Adam,
    CustomConstraint,
    InfeasibleToleranceError,
    Invariance,
    Module,
    Monotonic,
    RequiredCases,
    Shift,
    StayClose,
    TotalVariation,
)
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor

rng = np.random.default_rng(0)
X = rng.normal(size=(101, 3))
y = X[:, 0] ** 2 - X[:, 1] + 0.5 * X[:, 2]
two, three = (y > 1).astype(int), np.digitize(y, [0.3, 1.5])


def quick(kind=Regressor, *args, **parameters):
    defaults = {"model": MLP(16), "solver": Adam(0.03), "max_iter": 15, "random_state": 0}
    return kind(*args, **defaults | parameters)


def perceptron(*middle, n_outputs=1):
    return nn.Sequential(nn.Linear(3, 16), *middle, nn.Tanh(), nn.Linear(16, n_outputs))


@pytest.mark.parametrize("solver", [Adam(0.03, 32), "lbfgs"])
def test_all_hard_constraints_at_once(solver):
    cases, wanted = np.array([[4.0, 4, 4], [-4, 4, 0]]), np.array([-3.0, 5.0])
    constraints = {
        "same": Invariance([Shift(2, 1.0), Shift(2, -1.0)], 0.2),
        "rising": Monotonic(Shift(1, -0.5)),
        "cases": RequiredCases(cases, wanted, 0.05),
        "floor": CustomConstraint(lambda output, y: -output, 1.5),
    }
    max_iter = 300 if solver == "lbfgs" else 20
    model = quick(Regressor, 1.5, np.inf, constraints=constraints, solver=solver, max_iter=max_iter)
    predictions = model.fit(X, y).predict(X)
    assert np.abs(predictions - y).max() <= 1.5
    for step in ([0, 0, 1], [0, 0, -1]):
        assert np.abs(model.predict(X + step) - predictions).max() <= 0.2
    assert (model.predict(X - [0, 0.5, 0]) >= predictions).all()
    assert np.abs(model.predict(cases) - wanted).max() <= 0.05
    assert predictions.min() >= -1.5 > y.min()
    assert model.constraints_["same"].dual_coef_.shape == (101, 2)
    assert model.score(X, y) > 0.8


@pytest.mark.parametrize("labels", [two, three])
def test_constraints_of_a_classifier(labels):
    cases, wanted = X[:2] + 3, [0, 1]
    constraints = {
        "same": Invariance(Shift(2, 1.0), 0.3),
        "rising": Monotonic(Shift(1, -0.5), label=labels.max()),
        "cases": RequiredCases(cases, wanted, margin=1.0),
    }
    model = Classifier(None, model="mlp", constraints=constraints, random_state=0).fit(X, labels)
    assert model.certificate_.feasible
    assert_array_equal(model.predict(cases), wanted)
    assert (model.predict_proba(X - [0, 0.5, 0]) >= model.predict_proba(X))[:, -1].all()
    assert model.score(X, labels) > 0.7


def test_soft_constraint_saturates_where_it_is_violated():
    same = {"same": Invariance(Shift(1, 1.0), 0.1, gamma=0.2)}
    result = quick(Regressor, None, constraints=same, max_iter=60).fit(X, y).constraints_["same"]
    clear = result.violation_ > 0.2
    assert clear.sum() > 50
    assert (result.dual_coef_[clear] == 0.2).all()


@pytest.mark.parametrize("kl", ["forward", "reverse"])
def test_stay_close_to_a_classifier(kl):
    reference, new = LogisticRegression().fit(X, two), np.array([[5.0, 0, 5], [5, 1, 5]])
    objective = StayClose(reference, X, kl=kl)
    model = Classifier(0.1, np.inf, model="mlp", objective=objective, random_state=0)
    model.fit(new, [0, 0])
    assert reference.predict(new).all()
    assert model.predict_proba(new)[:, 0].min() >= np.exp(-0.1)
    assert np.abs(model.predict_proba(X) - reference.predict_proba(X)).mean() < 0.05


def test_stay_close_to_a_regressor():
    reference, new = LinearRegression().fit(X, y), np.array([[5.0, 0, 5], [5, 1, 5]])
    model = Regressor(0.1, np.inf, model="mlp", objective=StayClose(reference, X), random_state=0)
    assert_allclose(model.fit(new, [-1.0, -1.01]).predict(new), [-1.0, -1.01], atol=0.1)
    assert np.abs(model.predict(X) - reference.predict(X)).mean() < 0.2


def test_total_variation_uses_the_slack():
    x = np.linspace(0, 1, 30)
    model = quick(Regressor, 0.2, np.inf, objective=TotalVariation(), max_iter=150)
    predictions = model.fit(x[:, None], x).predict(x[:, None])
    assert np.abs(predictions - x).max() <= 0.2
    assert 0.6 <= np.abs(np.diff(predictions)).sum() < 0.7


def test_callable_objective():
    def pinball(output, y):
        return torch.maximum(0.9 * (y - output), 0.1 * (output - y))

    noise = np.random.default_rng(1).normal(size=101)
    model = quick(Regressor, None, objective=pinball, alpha=1.0, max_iter=150).fit(X, noise)
    assert_allclose(model.predict(X), np.quantile(noise, 0.9), atol=0.1)


def test_conflicting_copies_of_a_row_are_named():
    with pytest.raises(InfeasibleToleranceError) as caught:
        quick(Regressor, 0.1, np.inf).fit(np.vstack([X, X[7]]), np.append(y, y[7] + 1))
    assert_array_equal(caught.value.rows, [7, 101])


def test_mlp_ignores_the_scale_and_offset_of_columns():
    moved = X * [1e-6, 1e6, 1] + [0, 0, 1e9]
    assert_allclose(quick().fit(moved, y).predict(moved), quick().fit(X, y).predict(X), atol=1e-3)


def test_mlp_leaves_rare_indicators_small():
    rare = np.column_stack([X, np.arange(101) == 0, np.zeros(101)])
    assert_allclose(quick().fit(rare, y).model_.scale, [*X.std(axis=0), 1, 1])


def test_weights_act_as_copies_in_full_batches():
    counts = np.random.default_rng(0).integers(0, 3, 101)
    model = quick(Regressor, 0.5, solver=Adam(0.03, 512, dual_step_size=0.1))
    expected = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).predict(X)
    assert_allclose(model.fit(X, y, counts).predict(X), expected, atol=1e-3)
    assert not model.dual_coef_[counts == 0].any()


def test_fitted_model_is_a_torch_module():
    model = quick().fit(X, np.column_stack([y, -y]))
    assert_allclose(model.model_(torch.tensor(X)).detach(), model.predict(X), atol=1e-12)
    assert_allclose(model.predict(X[:1]), model.predict(X)[:1], atol=1e-12)
    assert_allclose(model.predict(sparse.csr_array(X)), model.predict(X), atol=1e-12)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("rows", "target"), [(X[:1], y[:1]), (X[:20], y[:20]), (X, np.full(101, 3.0))]
)
def test_few_rows_and_constant_targets(rows, target):
    model = quick(solver=Adam(0.03, 1024), max_iter=60).fit(rows, target)
    assert np.abs(model.predict(rows) - target).max() < 0.3


@pytest.mark.parametrize(
    "kind", [MLP(8), MLP(8, dropout=0.2), Module(lambda: perceptron(nn.Dropout(0.2)))]
)
def test_seed_fixes_the_model_and_global_generators_stay_as_they_were(kind):
    def predictions(seed):
        return quick(model=kind, max_iter=3, random_state=seed).fit(X, y).predict(X)

    before = torch.get_rng_state()
    expected = predictions(0)
    in_threads = Parallel(2, prefer="threads")(delayed(predictions)(seed) for seed in (0, 0, 1))
    assert torch.equal(before, torch.get_rng_state())
    assert_array_equal(in_threads[:2], [expected, expected])
    assert not np.allclose(in_threads[2], expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fit_where_gradients_are_off(mode):
    model = quick(Regressor, 1.0, np.inf, constraints={"same": Invariance(Shift(2, 0.1), 0.1)})
    expected = model.fit(X, y).predict(X)
    with mode():
        assert_array_equal(model.fit(X, y).predict(X), expected)


def test_warm_start():
    model = quick(Regressor, 0.2, warm_start=True).fit(X, y)
    first, before = model.model_, copy.deepcopy(model.model_.state_dict())
    objective = model.certificate_.primal
    assert model.fit(X, y).certificate_.primal < objective
    assert model.n_iter_ == 15
    torch.testing.assert_close(first.state_dict(), before)
    assert model.set_params(gamma=0.5).fit(X, y).dual_coef_.max() == 0.5
    assert model.fit(X[:-1], y[:-1]).dual_coef_.shape == (100,)
    cold = clone(model.set_params(model=MLP(5))).fit(X, y)
    assert_array_equal(model.fit(X, y).predict(X), cold.predict(X))


def test_failed_refit_leaves_the_earlier_model():
    model = quick(model=MLP(), warm_start=True).fit(X, y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match="diverged"):
        model.set_params(solver=Adam(1e20)).fit(X, y)
    assert_array_equal(model.predict(X), expected)


def test_fine_tuning_starts_from_a_copy_and_keeps_frozen_parameters():
    torch.manual_seed(0)
    module = nn.Sequential(nn.ReLU(inplace=True), perceptron())
    module[1][0].requires_grad_(False)
    before, rows = copy.deepcopy(module.state_dict()), X.astype(np.float32)
    kind = Module(module, standardize_target=False)
    barely = quick(model=kind, solver=Adam(1e-9)).fit(rows, 100 * y)
    assert_allclose(barely.predict(rows), module(torch.tensor(rows)).detach()[:, 0], atol=1e-5)

    trained = quick(model=kind).fit(rows, y).model_.module
    assert torch.equal(trained[1][0].weight, module[1][0].weight)
    assert not torch.equal(trained[1][2].weight, module[1][2].weight)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and module[1][2].weight.grad is None
    assert_array_equal(rows, X.astype(np.float32))


@pytest.mark.parametrize("batch_size", [2, 4])
def test_batch_normalization_never_gets_a_single_row(batch_size):
    one = {"one": RequiredCases(X[:1], y[:1], 0.1, gamma=1.0)}
    kind = Module(lambda: perceptron(nn.BatchNorm1d(16)))
    model = quick(Regressor, 1.0, model=kind, solver=Adam(0.01, batch_size), max_iter=2)
    assert model.set_params(constraints=one).fit(X, y).certificate_.status == "local"


def test_batch_normalization_does_not_hide_a_shift():
    same = {"same": Invariance(Shift(1, 1.0), 0.2, gamma=100.0)}
    kind = Module(lambda: perceptron(nn.BatchNorm1d(16)))
    model = quick(Regressor, None, model=kind, constraints=same, max_iter=80).fit(X, y)
    assert np.abs(model.predict(X + np.array([0, 1, 0])) - model.predict(X)).mean() < 0.3


def test_both_sides_of_a_difference_share_one_dropout_mask():
    same = {"same": Invariance(Shift(0, 1e-6), 1e-3, gamma=1.0)}
    model = quick(Regressor, None, model=MLP(16, dropout=0.5), constraints=same).fit(X, y)
    assert not model.history_["n_violated"].any()


def test_shared_rows_are_evaluated_once_in_a_step():
    calls = []
    module = perceptron()
    module.register_forward_hook(lambda layer, *_: calls.append(layer.training))
    constraints = {
        "same": Invariance(Shift(2, 1.0), 0.1, gamma=1.0),
        "floor": CustomConstraint(lambda output, y: -output, 1.5, gamma=1.0),
    }
    quick(Regressor, 1.0, model=module, constraints=constraints, max_iter=3).fit(X, y)
    assert sum(calls) == 2 * 3


def test_images_and_lazy_layers():
    images = (rng.random((40, 1, 4, 4)) * 4).astype(np.uint8)
    bright = images.mean(axis=(1, 2, 3)) > 1.5

    def network():
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.LazyLinear(1), nn.Flatten(0))

    model = quick(Classifier, model=Module(network), max_iter=150).fit(images, bright)
    assert model.score(images, bright) > 0.9


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.uint8])
def test_integer_tokens(dtype):
    tokens = np.random.default_rng(0).integers(0, 5, (40, 3)).astype(dtype)
    kind = Module(lambda: nn.Sequential(nn.EmbeddingBag(5, 8), nn.Linear(8, 1)))
    model = quick(model=kind, max_iter=40).fit(tokens, tokens.sum(axis=1))
    assert model.score(tokens, tokens.sum(axis=1)) > 0.95


class Pair(NamedTuple):
    values: torch.Tensor
    name: str


class Box:
    def __init__(self, values):
        self.values = values

    def to(self, device):
        return Box(self.values.to(device))


class Unpacking(nn.Module):
    def __init__(self, unpack):
        super().__init__()
        self.unpack, self.layers = unpack, perceptron()

    def forward(self, batch):
        return self.layers(self.unpack(batch))


def stack(records):
    return torch.tensor([[record[key] for key in "abc"] for record in records])


RECORDS = [dict(zip("abc", row, strict=True)) for row in X.tolist()]


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda values: values.double().numpy(), lambda batch: batch),
        (lambda values: (None, [values]), lambda batch: batch[1][0]),
        (lambda values: {"x": Pair(values, "text")}, lambda batch: batch["x"].values),
        (Box, lambda batch: batch.values),
    ],
)
@pytest.mark.parametrize("records", [RECORDS, pd.DataFrame(RECORDS, index=range(101, 0, -1))])
def test_records_give_the_model_of_the_same_array(records, pack, unpack):
    kind = Module(lambda: Unpacking(unpack), lambda records: pack(stack(records)))
    model = quick(model=kind, max_iter=3).fit(records, y, np.arange(101) % 3)
    expected = quick(model=Module(perceptron), max_iter=3).fit(X, y, np.arange(101) % 3)
    assert_allclose(model.predict(records), expected.predict(X), atol=1e-5)
    assert not hasattr(model, "n_features_in_")


def test_records_with_a_search_a_transform_and_a_split():
    def moved(records):
        return [record | {"c": record["c"] + 1} for record in records]

    model = quick(Classifier, 0.5, model=Module(perceptron, stack), max_iter=4)
    model.set_params(constraints={"c": Invariance(moved, 0.1, gamma=1.0)}, solver__validation=0.2)
    search = GridSearchCV(model, {"solver__learning_rate": [1e-9, 0.1]}, cv=2, error_score="raise")
    assert search.fit(RECORDS, X[:, 1] > 0).best_params_ == {"solver__learning_rate": 0.1}


@pytest.mark.parametrize(
    ("module", "kind", "target", "message"),
    [
        (nn.Linear(3, 2), Classifier, two, r"\(3, 1\), a single logit .* got shape \(3, 2\)"),
        (nn.Linear(3, 1), Classifier, three, r"\(2, 3\), one logit per class"),
        (nn.Linear(3, 2), Regressor, y, "one prediction per target"),
        (nn.RNN(3, 1), Regressor, y, "got tuple"),
        (nn.Tanh(), Regressor, y, "no parameters"),
    ],
)
def test_unfit_module_is_explained(module, kind, target, message):
    with pytest.raises(ValueError, match=message):
        quick(kind, model=module).fit(X, target)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"model": MLP((8, 0))}, "hidden_layer_sizes"),
        ({"model": MLP("wide")}, "hidden_layer_sizes"),
        ({"model": MLP(activation="step")}, "activation"),
        ({"model": MLP(dropout=1.0)}, "dropout"),
        ({"model": Module("resnet")}, "module must be"),
        ({"model": Module(list)}, "must return a torch.nn.Module"),
        ({"model": Module(perceptron, collate=3)}, "collate"),
        ({"fit_intercept": False}, "would be ignored"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        quick(**parameters).fit(X, y)
