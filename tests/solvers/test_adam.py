"""The mini-batch solver: its optimum, its schedule, early stopping and the finish."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from skeverywhere import MLP, Adam, CustomConstraint, Module
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere._solvers.training import batches
from tests.gradient_problems import PROBLEMS, Z, fit, three, two, weights, y


def network(kind=Regressor, *args, **parameters):
    return kind(*args, **{"model": MLP(16), "max_iter": 20, "random_state": 0, **parameters})


@pytest.mark.parametrize("name", PROBLEMS)
def test_linear_model_is_within_one_percent_of_the_certified_optimum(name):
    exact, model = fit(name, solver="newton"), fit(name, solver="adam")
    assert model.certificate_.status == "local"
    assert exact.certificate_.dual <= model.certificate_.primal <= 1.01 * exact.certificate_.primal


@pytest.mark.parametrize("gamma", [0.1, 5.0])
@pytest.mark.parametrize("kind", ["linear", MLP(8)])
def test_clipping(kind, gamma):
    model = network(Regressor, 50.0, gamma, model=kind, solver=Adam(0.02), max_iter=150).fit(Z, y)
    errors = np.abs(model.predict(Z) - y)
    outside, inside = errors > 60, errors < 40
    assert outside.any() and inside.any()
    assert (model.dual_coef_[outside] == gamma).all()
    assert (model.dual_coef_[inside] == 0).all()
    assert ((model.dual_coef_ >= 0) & (model.dual_coef_ <= gamma)).all()
    assert model.certificate_.n_saturated == model.history_["n_saturated"][-1]


def test_is_the_papers_algorithm():
    """Full batches, so that a loop written by hand must take the very same steps."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 1, dtype=torch.float64)
    solver = Adam(0.1, 512, final_learning_rate=0.01, dual_step_size=0.1, warmup=5, finish=0)
    module = Module(layer, standardize_target=False)
    model = Classifier(0.3, 0.5, model=module, alpha=5e-4, solver=solver, max_iter=30).fit(Z, two)

    groups = [{"params": layer.weight, "weight_decay": 5e-4}, {"params": layer.bias}]
    optimizer = torch.optim.Adam(groups, 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30, 0.01)
    dual_coef, labels = torch.zeros(len(Z), dtype=torch.float64), torch.tensor(two).double()
    for step in range(30):
        logits = layer(torch.tensor(Z))[:, 0]
        losses = torch.nn.functional.softplus(logits) - labels * logits
        if step >= 5:
            dual_coef = (dual_coef + 0.1 * (losses.detach() - 0.3)).clamp(0, 0.5)
        optimizer.zero_grad()
        ((1 + dual_coef) * losses).mean().backward()
        optimizer.step()
        schedule.step()
    assert_allclose(model.model_.module.weight.detach(), layer.weight.detach(), atol=1e-8)
    assert_allclose(model.dual_coef_, dual_coef, atol=1e-8)
    assert 0 < (dual_coef == 0.5).sum() < (dual_coef > 0).sum()


def test_restart_equals_a_fresh_fit_at_the_same_tolerance():
    restarted = network(solver=Adam(restart=True)).fit(Z, y)
    fresh = network(Regressor, restarted.tolerance_).fit(Z, y)
    assert_array_equal(restarted.predict(Z), fresh.predict(Z))
    assert network().fit(Z, y).certificate_.primal < restarted.certificate_.primal


def test_history_describes_the_fit():
    model = network(Regressor, 70.0, solver=Adam(0.02, 32), max_iter=60).fit(Z, y, 1 + weights)
    history, certificate = model.history_, model.certificate_
    assert {len(column) for column in history.values()} == {model.n_iter_} == {60}
    assert not history["dual_max"][:6].any() and history["dual_max"][6] > 0
    last = {key: column[-1] for key, column in history.items()}
    assert_allclose(last["objective"], certificate.primal, rtol=1e-3)
    assert_allclose(
        last["loss"], np.average((model.predict(Z) - y) ** 2, weights=1 + weights), 1e-3
    )
    assert_allclose(last["max_violation"], certificate.max_violation, rtol=1e-2)
    assert_allclose(last["dual_mean"], model.dual_coef_.mean())
    assert abs(last["n_violated"] - certificate.n_violated) <= 2


@pytest.mark.parametrize(("unit", "offset"), [(1e-8, 0), (1e12, 0), (1, 1e12)])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_units_of_the_target_change_nothing(loss, unit, offset):
    def fitted(unit, offset):
        over = {"over": CustomConstraint(lambda output, y: output - y, 30 * unit, gamma=np.inf)}
        model = network(loss=loss, constraints=over, alpha=0.01, solver=Adam(finish=0))
        with pytest.warns(ConvergenceWarning, match="leave its finish on"):
            return model.fit(Z, y * unit + offset)

    expected, model = fitted(1, 0), fitted(unit, offset)
    assert_allclose((model.predict(Z) - offset) / unit, expected.predict(Z), atol=0.1)
    assert_allclose(model.dual_coef_, expected.dual_coef_, atol=1e-3)


def test_finish_meets_a_bound_that_the_epochs_left_violated():
    model = network(Regressor, 90.0, np.inf).fit(Z, y)
    assert model.history_["n_violated"][model.n_iter_ - 1] > 0
    assert np.abs(model.predict(Z) - y).max() <= 90
    assert model.certificate_.status == "local"


def test_finish_that_fails_says_so():
    model = network(Regressor, 1.0, np.inf, model=MLP(2), solver=Adam(finish=50))
    with pytest.warns(ConvergenceWarning, match="fails by up to .* on rows .* larger model"):
        model.fit(Z, y)
    assert model.certificate_.status == "not_converged"
    assert np.isfinite(model.predict(Z)).all()


@pytest.mark.parametrize("criterion", ["objective", "loss", "accuracy"])
def test_best_epoch_on_given_rows_is_restored(criterion):
    X, X_held, labels, held = 50 * Z[:40], 50 * Z[40:], three[:40] + 10, three[40:] + 10
    solver = Adam(0.1, 16, validation=(X_held, held), criterion=criterion, warmup=6, patience=8)
    model = network(Classifier, 0.3, solver=solver, preprocessor=StandardScaler(), max_iter=100)
    scores = model.fit(X, labels).history_[f"validation_{criterion}"]
    loss = log_loss(held, model.predict_proba(X_held))
    measured = {
        "objective": loss + 5 * model.violation(X_held, held).mean(),
        "loss": loss,
        "accuracy": model.score(X_held, held),
    }
    best = 2 + np.argmin(-scores[2:] if criterion == "accuracy" else scores[2:])
    assert model.n_iter_ == best + 1 + 8 < 100
    assert_allclose(measured[criterion], scores[best], rtol=1e-4)
    assert_allclose(model.dual_coef_.mean(), model.history_["dual_mean"][best])


def test_held_out_rows_are_certified_but_not_trained_on():
    model = network(Regressor, 1e-3, solver=Adam(validation=0.25), warm_start=True).fit(Z, y)
    held_out = model.dual_coef_ == 0
    assert held_out.sum() == 30
    assert model.certificate_.n_violated == len(y)
    # Swapping held-out targets keeps the scale of y, and must change no training step.
    swapped = y.copy()
    swapped[held_out] = y[held_out][::-1]
    assert_allclose(clone(model).fit(Z, swapped).history_["loss"], model.history_["loss"], 1e-5)
    assert_array_equal(model.fit(Z, y).dual_coef_ == 0, held_out)


def test_hard_bound_on_held_out_rows_is_not_claimed():
    model = network(Regressor, 40.0, np.inf, model=MLP(64), solver=Adam(validation=0.6))
    with pytest.warns(ConvergenceWarning, match="held out for validation"):
        model.fit(Z[:50], y[:50])
    assert not model.dual_coef_[model.violation_ > 0].any()


@pytest.mark.parametrize("kind", ["linear", MLP(8)])
def test_rows_that_do_not_fit_on_the_device_give_the_same_model(kind, monkeypatch):
    model = network(model=kind, solver=Adam(batch_size=50), max_iter=5, device="cpu")
    expected = model.fit(Z, y).predict(Z)
    monkeypatch.setattr(batches, "HOST_BUDGET", 0)
    assert_allclose(model.fit(Z, y).predict(Z), expected)


def test_divergence_is_blamed_on_the_training():
    with pytest.raises(ValueError, match=r"Training diverged in epoch .*learning_rate"):
        network(model=MLP(), solver=Adam(1e20)).fit(Z, y)
    with pytest.warns(ConvergenceWarning, match="Training diverged.*learning_rate"):
        model = network(Regressor, 70.0, model=MLP(), solver=Adam(100.0)).fit(Z, y)
    assert model.certificate_.status == "not_converged"


def test_warmup_that_covers_the_whole_fit_is_reported():
    with pytest.warns(ConvergenceWarning, match="never moved"):
        network(solver=Adam(warmup=20)).fit(Z, y)


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (Adam(0), "learning_rate"),
        (Adam(np.nan), "learning_rate"),
        (Adam(batch_size=0.5), "batch_size"),
        (Adam(final_learning_rate=1.0), "at most the learning rate"),
        (Adam(dual_step_size="fast"), "dual_step_size"),
        (Adam(warmup=-1), "warmup"),
        (Adam(finish=True), "finish"),
        (Adam(patience=3), "need validation"),
        (Adam(validation=1.0), "between 0 and 1"),
        (Adam(validation=1e-3), "holds out none"),
        (Adam(validation=0.2, criterion="accuracy"), "for classifiers"),
        (Adam(validation=(Z, y[:5])), "inconsistent numbers"),
        (Adam(validation=(Z[:, :2], y)), "must match"),
    ],
)
def test_bad_parameters(solver, message):
    with pytest.raises(ValueError, match=message):
        network(solver=solver).fit(Z, y)


def test_scikit_learn_model_is_refused():
    with pytest.raises(ValueError, match="use 'reweight'"):
        Regressor(model=Ridge(), solver="adam").fit(Z, y)
