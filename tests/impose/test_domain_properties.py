"""Whatever is proved survives a dense search, and whatever is refuted shows its failure."""

import warnings

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler

from skeverywhere import (
    MLP,
    Adam,
    Bounded,
    Box,
    Concave,
    Convex,
    Decreasing,
    Increasing,
    Kernel,
    PointwiseConstrainedClassifier,
    PointwiseConstrainedRegressor,
    Polynomial,
    Slope,
    Spline,
    verify,
)
from tests.dense_search import assert_holds, assert_shows_failure

MODELS = st.one_of(
    st.just("linear"),
    st.builds(Spline, st.integers(3, 6), st.integers(1, 3), st.integers(0, 1), st.just(1e-3)),
    st.builds(Polynomial, st.integers(1, 3)),
    st.just(Kernel(n_components=20)),
    st.builds(MLP, st.just(8), activation=st.sampled_from(["relu", "tanh"])),
)


@st.composite
def problems(draw):
    """Draw an estimator, its rows and targets, and a requirement that a constant meets."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    n_columns, n_classes = draw(st.integers(1, 2)), draw(st.sampled_from([0, 0, 2, 3]))
    scale, offset = draw(st.sampled_from([(1, 0), (5, -20), (0.1, 1)]))
    unit = rng.uniform(size=(60, n_columns))
    y = np.sin(unit @ rng.normal(0, 3, n_columns) + rng.normal()) + 0.3 * rng.normal(size=60)
    column, label = draw(st.integers(0, n_columns - 1)), None
    if n_classes:
        y, label = y.argsort().argsort() * n_classes // 60, draw(st.integers(0, n_classes - 1))
    requirements = [kind(column, label=label) for kind in (Increasing, Decreasing, Convex, Concave)]
    steepest = draw(st.sampled_from([0.5, 3, 30])) / scale
    requirements.append(Slope(column, -steepest, steepest, label=label))
    if n_classes < 3:
        ends = draw(st.sampled_from([(0.2, 0.8), (0.05, None), (None, 0.95)]))
        requirements.append(Bounded(*ends, label=label))
    model = draw(MODELS)
    estimator = (PointwiseConstrainedClassifier if n_classes else PointwiseConstrainedRegressor)(
        None,
        model=model,
        preprocessor=draw(st.sampled_from([None, StandardScaler()])),
        solver=Adam(0.05, finish=20) if isinstance(model, MLP) else "auto",
        max_iter=5 if isinstance(model, MLP) else None,
        random_state=0,
    )
    return estimator, offset + scale * unit, y, draw(st.sampled_from(requirements))


def fitted(estimator, X, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The hard constraints have flattened")
        estimator.fit(X, y)
    assert bool(caught) == (estimator.certificate_.status == "not_converged")
    return estimator


def assert_is_true(verdict, model, requirement, X):
    low, high = X.min(axis=0), X.max(axis=0)
    if verdict.status == "proved":
        assert_holds(model, requirement, low, high, n_lines=40, n_steps=401)
    elif verdict.status == "refuted":
        assert_shows_failure(model, requirement, verdict.rows, low, high)
    else:
        assert verdict.reason


@settings(max_examples=settings().max_examples // 2)
@given(problems())
def test_the_verdict_of_a_fit_is_true(problem):
    estimator, X, y, requirement = problem
    # Training a network to a curvature takes too long for this suite.
    assume(not (isinstance(estimator.model, MLP) and isinstance(requirement, Convex | Concave)))
    model = fitted(estimator.set_params(constraints={"it": requirement}), X, y)
    verdict = model.certificate_.verdicts["it"]
    assert_is_true(verdict, model, requirement, X)
    if verdict.status == "refuted":
        assert (model.certificate_.status, model.certificate_.feasible) == ("not_converged", False)


@settings(max_examples=2 * settings().max_examples)
@given(problems())
def test_the_verdict_on_a_model_fitted_without_the_requirement_is_true(problem):
    estimator, X, y, requirement = problem
    model = fitted(estimator, X, y)
    verdict = verify(model, requirement, Box.from_rows(X), max_evaluations=2000)
    assert_is_true(verdict, model, requirement, X)
