"""No result depends on the settings of a caller's own torch code."""

import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

import skeverywhere as sk
from tests.kinds import KINDS, classification, classifier, regression, regressor

X, y = regression()
LABELS = classification(n_classes=3)[1]


@contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


# The meta device stands for a GPU: its tensors mix with no others, and give no arrays.
SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "device block": lambda: torch.device("meta"),
    "default device": lambda: changed(torch.set_default_device, "meta", None),
    "default dtype": lambda: changed(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "inference mode": torch.inference_mode,
}


def network():
    return torch.nn.Linear(3, 1, dtype=torch.float32)


def use(model, targets):
    model = pickle.loads(pickle.dumps(model.fit(X, targets)))
    return [
        getattr(model, "predict_proba", model.predict)(X),
        model.dual_coef_,
        model.violation(X, targets),
        sk.metrics.tail_error(model, X, targets),
        str(sk.violation_bound(model, X, targets)),
        sk.error_bound(model, X, targets, coverage=0.5),
        str(sk.audit(model, X, targets)),
        sk.inspection.sensitivity(model, 0.01),
        sk.inspection.row_report(model, X, targets).to_dict(),
    ]


def verdict(**parameters):
    model = regressor(**parameters).fit(X, y)
    found = sk.verify(model, sk.Bounded(-50, 50), sk.Box.from_rows(X), max_evaluations=200)
    return found.status, found.worst


def approximation():
    return sk.approximate(lambda X: np.exp(X[:, 0]), sk.Box({0: (0, 1)}), 0.01).predict([[0.5]])


def generalization():
    model = regressor(fit_intercept=False).fit(X, y)
    bound = sk.inspection.generalization_bound(model, X, y, model_norm=9, row_norm=9, target_norm=9)
    return vars(bound)


STEP, UP = {"up": sk.Monotonic(sk.Shift(0, 1.0))}, {"up": sk.Increasing(0)}
ENTRIES = {
    **{kind: lambda kind=kind: use(regressor(kind), y) for kind in KINDS},
    "float32 module": lambda: use(regressor("module", model=sk.Module(network)), y),
    "classes": lambda: use(classifier(), LABELS),
    "requirement": lambda: use(regressor(model=sk.Spline(3), constraints=UP), y),
    "monotone network": lambda: use(regressor("mlp", constraints=UP), y),
    "constraint": lambda: regressor(constraints=STEP).fit(X, y).violation(X, constraint="up"),
    "search": lambda: use(sk.PointwiseConstrainedRegressorCV(1.0, [0, 2], cv=2), y),
    "gamma path": lambda: dict(sk.gamma_path(regressor("mlp"), X, y, [0, 1], cv=2)),
    "tolerance path": lambda: dict(sk.tolerance_path(regressor(), X, y, 2)),
    "smallest tolerance": lambda: float(sk.smallest_tolerance(regressor(), X, y)),
    "verify": lambda: [verdict(), verdict(kind="mlp"), verdict(kind="kernel")],
    "approximate": approximation,
    "export": lambda: sk.export_c(regressor(model=sk.Spline(3), constraints=UP).fit(X, y)),
    "generalization": generalization,
}


def state():
    probe = torch.empty(0)
    return probe.device, probe.dtype, torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()


@pytest.mark.parametrize("entry", ENTRIES)
def test_settings_change_no_result_and_stay_set(entry):
    expected = ENTRIES[entry]()
    for name, setting in SETTINGS.items():
        with setting():
            before = state()
            assert_equal(ENTRIES[entry](), expected, err_msg=name)
            assert state() == before


def test_a_module_may_use_autocast_itself():
    seen = set()

    class Mixed(torch.nn.Linear):
        @torch.autocast("cpu")
        def forward(self, X):
            output = super().forward(X)
            seen.add(output.dtype)
            return output

    assert np.isfinite(regressor("module", model=Mixed(3, 1)).fit(X, y).predict(X)).all()
    assert seen == {torch.bfloat16}
