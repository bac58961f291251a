"""What is required on the domain holds beyond it, as far as its verdict says."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import skeverywhere as sk

Regressor, Classifier = sk.PointwiseConstrainedRegressor, sk.PointwiseConstrainedClassifier
MODELS = {
    "linear": {},
    "spline": {"model": sk.Spline(5)},
    "pairs": {"model": sk.Spline(4, interactions=1)},
    "polynomial": {"model": sk.Polynomial(3)},
    "kernel": {"model": sk.Kernel(n_components=10), "random_state": 0},
    "mlp": {"model": sk.MLP((8,)), "solver": sk.LBFGS(), "max_iter": 5, "random_state": 0},
    "boosting": {"model": sk.Boosting(10, min_child_samples=3)},
}
pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:The hard constraints have flattened"),
]


def rows(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(1, 2, (80, 2))
    return X, np.tanh(5 * (X[:, 0] - 1.5)) * X[:, 1] + 0.1 * rng.normal(size=80)


def far_lines(predict, seed=0):
    """Return predictions of shape (n_lines, n_steps), along column 0 and far beyond the rows."""
    steps = np.unique([-1e4, -30, *np.linspace(-1, 4, 51), 30, 1e4])
    others = np.r_[1.5, np.random.default_rng(seed).normal(size=8) * 10.0 ** np.arange(-1, 3, 0.5)]
    return np.array([predict(np.c_[steps, np.full(len(steps), other)]) for other in others])


def never_falls(lines):
    return (np.diff(lines) >= -1e-9 * (1 + abs(lines[:, 1:]))).all()


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=4)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.booleans())
def test_a_direction_and_a_range_hold_far_outside_the_box(
    kind, seed, is_bounded, scales, is_narrow
):
    rules = {"up": sk.Increasing(0)} | ({"range": sk.Bounded(-1, 1.2)} if is_bounded else {})
    model = Regressor(constraints=rules, **MODELS[kind]).set_params(
        preprocessor=StandardScaler() if scales else None,
        domain=sk.Box({0: (1.2, 1.7)}) if is_narrow else None,
    )
    lines = far_lines(model.fit(*rows(seed)).predict, seed)
    assert never_falls(lines)
    assert not is_bounded or -1 <= lines.min() <= lines.max() <= 1.2
    for name, verdict in model.certificate_.verdicts.items():
        assert (verdict.status, verdict.reach) == ("proved", "everywhere"), name
        assert sk.verify(model, rules[name]).reach == "everywhere"


@pytest.mark.parametrize("kind", MODELS)
def test_so_do_those_of_a_probability(kind):
    X, y = rows()
    rules = {"up": sk.Increasing(0), "range": sk.Bounded(0.05, 0.9)}
    model = Classifier(constraints=rules, **MODELS[kind]).fit(X, y > 0)
    lines = far_lines(lambda X: model.predict_proba(X)[:, 1])
    assert never_falls(lines) and 0.05 <= lines.min() <= lines.max() <= 0.9


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()])
@pytest.mark.parametrize("kind", ["linear", "spline"])
def test_a_slope_and_a_bend_go_on(kind, preprocessor):
    X, y = rows()
    rules = {"slope": sk.Slope(0, 0.5, 3), "bend": sk.Convex(0)}
    model = Regressor(constraints=rules, preprocessor=preprocessor, **MODELS[kind]).fit(X, y)
    steps = np.linspace(-20, 20, 401)
    slopes = np.diff(model.predict(np.c_[steps, np.full(401, 9.0)])) / 0.1
    assert 0.5 - 1e-9 <= slopes.min() <= slopes.max() <= 3 + 1e-9 and np.diff(slopes).min() > -1e-9
    assert {verdict.reach for verdict in model.certificate_.verdicts.values()} == {"everywhere"}


def test_a_range_wins_over_a_bend_and_the_verdict_says_so():
    X, _ = rows()
    rules = {"bend": sk.Convex(0), "cap": sk.Bounded(upper=4.5)}
    model = Regressor(model="spline", constraints=rules).fit(X, X[:, 0] ** 2)
    assert far_lines(model.predict).max() == 4.5
    reaches = {name: (v.status, v.reach) for name, v in model.certificate_.verdicts.items()}
    assert reaches == {"bend": ("proved", "domain"), "cap": ("proved", "everywhere")}
    assert sk.verify(model, rules["bend"], sk.Box({0: (1, 9)})).status == "refuted"


@pytest.mark.parametrize("kind", ["polynomial", "kernel", "pairs"])
def test_a_proof_that_was_not_built_in_stops_at_the_domain(kind):
    X, _ = rows()
    model = Regressor(None, **MODELS[kind]).fit(X, X[:, 0] + np.sin(X.sum(axis=1)) / 9)
    verdict = sk.verify(model, sk.Increasing(0), sk.Box({0: (1.3, 1.6), 1: (1.3, 1.6)}))
    assert (verdict.status, verdict.reach) == ("proved", "domain")
    assert repr(verdict) == "proved on the whole domain"


@pytest.mark.parametrize("kind", ["linear", "spline", "polynomial"])
def test_a_direction_holds_behind_a_step_that_no_proof_reads(kind):
    model = Regressor(constraints={"up": sk.Increasing(0)}, **MODELS[kind])
    model.set_params(preprocessor=FunctionTransformer(np.cos)).fit(*rows())
    lines = far_lines(model.predict)
    assert np.diff(lines).min() > -1e-3 and model.certificate_.verdicts["up"].status == "searched"


def test_trees_whose_leaves_were_moved_keep_their_direction():
    X, y = rows()
    rules = {"up": sk.Increasing(0), "same": sk.Indifferent(1, 0.1)}
    model = Regressor(constraints=rules, domain=sk.Box({0: (1.2, 1.7)}), **MODELS["boosting"])
    assert never_falls(far_lines(model.fit(X, y).predict))
    assert model.certificate_.verdicts["up"].reach == "everywhere"


def test_a_code_that_training_never_saw_keeps_its_place():
    X = pd.DataFrame({"grade": np.tile([1, 2, 4, 5], 20)})
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["grade"]))
    model = Regressor(preprocessor=encoder, constraints={"up": sk.Increasing("grade")})
    curve = model.fit(X, X.grade**2).predict(pd.DataFrame({"grade": range(-2, 9)}))
    assert never_falls(curve[None]) and np.ptp(curve) > 20


def test_a_column_that_never_varied_cannot_go_the_wrong_way():
    X, y = rows()
    X[:, 0] = 1.5
    model = Regressor(constraints={"up": sk.Increasing(0)}, fit_intercept=False).fit(X, y - 9)
    assert never_falls(far_lines(model.predict))


def test_sparse_rows_and_frames_are_clamped_as_arrays_are():
    X, y = rows()
    X[::3] = 0
    far = np.random.default_rng(0).normal(size=(50, 2)) * 5
    model = Regressor(constraints={"up": sk.Increasing(0)}, **MODELS["kernel"]).fit(X, y)
    expected = model.predict(far.clip(X.min(axis=0), X.max(axis=0)))
    assert_allclose(model.predict(far), expected)
    assert_allclose(model.predict(sparse.csr_array(far)), expected, atol=1e-9)
    assert_allclose(model.predict(pd.DataFrame(far)), expected)


def test_a_proof_through_a_pipeline_knows_of_the_clamp():
    X, y = rows()
    model = Regressor(constraints={"up": sk.Increasing(0)}, **MODELS["polynomial"])
    pipeline = make_pipeline(StandardScaler(), model).fit(X, y)
    assert sk.verify(pipeline, sk.Increasing(0), sk.Box.from_rows(X)).status != "refuted"
    assert (
        sk.verify(pipeline, sk.Slope(0, 1e-9), sk.Box({0: (0, 3), 1: (1, 2)})).status == "refuted"
    )


def test_a_polynomial_without_an_intercept_stays_zero_at_the_origin():
    X, _ = rows()
    model = Regressor(constraints={"up": sk.Increasing(0)}, fit_intercept=False)
    model.set_params(**MODELS["polynomial"]).fit(X, X[:, 0] ** 2 + X[:, 1])
    assert model.predict([[0, 0]]) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("model", [sk.Kernel(n_components=30), sk.Polynomial(3)], ids=str)
def test_a_curve_under_directions_is_no_worse_than_the_best_line(model):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 4))
    y = X @ [3, 2, 0, 1] + 0.3 * rng.normal(size=150)
    rules = {f"up {j}": sk.Increasing(j) for j in range(4)}
    line, curve = (Regressor(model=m, constraints=rules, random_state=0) for m in ("linear", model))
    assert curve.fit(X, y).score(X, y) >= line.fit(X, y).score(X, y) - 1e-4


@pytest.mark.parametrize(
    ("model", "target", "about"),
    [
        (Classifier(), lambda y: np.where(y > 0, "good", "bad"), "the log odds of class 'good'"),
        (Regressor(loss="poisson"), np.exp, "the log of the prediction"),
        (Regressor(), np.exp, ""),
    ],
)
def test_a_verdict_and_an_audit_say_what_they_are_about(model, target, about):
    X, y = rows()
    model.set_params(constraints={"up": sk.Increasing(0)}).fit(X, target(y))
    verdict = model.certificate_.verdicts["up"]
    assert verdict.about == about and about in repr(verdict)
    assert about in " ".join(repr(sk.audit(model, X[:40], target(y)[:40])).split())


def test_a_direction_against_the_rows_is_named_with_its_class():
    X, y = rows()
    labels = np.where(y + 3 * (X[:, 1] - 1.5) > 0, "bad", "good")
    with pytest.warns(UserWarning, match="flattened.*'up'.*class 'good'.*label="):
        Classifier(constraints={"up": sk.Increasing(0)}).fit(X, labels)
    Classifier(constraints={"up": sk.Increasing(0, label="bad")}).fit(X, labels)
