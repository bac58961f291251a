"""Proofs for polynomials, kernels and networks, against what `outputs` computes."""

from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skeverywhere import MLP, Kernel, PointwiseConstrainedRegressor
from skeverywhere._core.group import Group
from skeverywhere._core.rows import DenseRows
from skeverywhere._forms import kernel, network, polynomial
from skeverywhere._forms.branch_and_bound import Operator
from skeverywhere._forms.claim import Claim
from skeverywhere._models.kernel import KernelFeatures, Similarity
from skeverywhere._models.linear import LinearFunction
from skeverywhere._models.polynomial import ChebyshevFeatures, Polynomial, list_exponents
from skeverywhere._readers.preprocessor import read
from skeverywhere._readers.registry import form_of
from skeverywhere._table.domain import Axis, Domain
from tests.forms import proving

PROVERS = {"polynomial": polynomial, "kernel": kernel, "relu": network, "tanh": network}
CASES = [*product(["polynomial", "kernel"], range(3)), ("relu", 0), ("tanh", 0)]
WEIGHTS = np.array([1.0, -0.5])
ONE = np.ones(1)


def cube(n_axes):
    return Domain(tuple(Axis(j, -1.0, 1.0) for j in range(n_axes)))


def perceptron(X, sizes, activation, n_outputs, gain=1):
    """Return an untrained network. A gain on its parameters makes it wavier."""
    task = SimpleNamespace(n_outputs=n_outputs, unit=1.0, baseline=np.zeros(n_outputs), spread=1.0)
    rows, weight = DenseRows(X), torch.full((len(X),), 1 / len(X), dtype=torch.float64)
    problem = SimpleNamespace(task=task, train=rows, typical=(rows, weight), group=Group())
    function = MLP(sizes, activation=activation, dropout=0.1)._build(problem, seed=0)
    for parameter in function.parameters():
        parameter.data *= gain
    if n_outputs > 1:
        function.baseline += 5
        function.spread *= 3
    return function


@cache
def function_of(kind, n_inputs):
    """Return a wavy function with two outputs."""
    rng = np.random.default_rng(n_inputs)
    X = rng.uniform(-1, 1, (300, n_inputs))
    y = np.sin(X @ rng.normal(size=(n_inputs, 2)) * 2) + 0.3 * rng.normal(size=(300, 2))
    if PROVERS[kind] is network:
        return perceptron(X, (24, 16, 16), kind, n_outputs=2, gain=3)
    model = (
        Polynomial(6 if n_inputs < 4 else 3) if kind == "polynomial" else Kernel(n_components=100)
    )
    return PointwiseConstrainedRegressor(None, model=model, random_state=0).fit(X, y).model_


def measure(function, points, order, step=1e-3):
    """Return a central difference along the first axis, which is a derivative nearby."""
    stencil = [{0: 1}, {1: 0.5, -1: -0.5}, {1: 1, 0: -2, -1: 1}][order]
    shift = step * np.eye(points.shape[1])[0]
    parts = [c * function.outputs(DenseRows(points + k * shift)) for k, c in stencil.items()]
    return sum(parts) @ WEIGHTS / step**order


def claim_of(order, limit, weights=WEIGHTS, axis=0):
    return Claim(weights, axis if order else None, order, limit)


def prove(kind, function, domain, claim, steps=(), **options):
    return proving.prove(function, read(steps, domain, np.array), domain, claim, **options)


@pytest.mark.parametrize(("kind", "order"), CASES)
def test_each_bound_contains_the_values_in_its_box(kind, order):
    function, claim, none = function_of(kind, 3), claim_of(order, 0.0), np.empty(0, int)
    operator = Operator(np.array([order, 0, 0]), none, np.empty((1, 0)), ONE, none)
    extra = [read([], cube(3), np.array)] * (kind == "kernel")
    bound = PROVERS[kind].bound(form_of(function), claim, *extra, operator)
    rng = np.random.default_rng(0)
    center = rng.uniform(-1.2, 1.2, (60, 3))
    radius = np.geomspace(0.003, 2, 60)[:, None] * rng.uniform(0.5, 1, (60, 3))
    shares = np.clip(rng.uniform(-2, 2, (200, 1, 3)), -1, 1)
    points = np.vstack(center + shares * (radius - [1e-3 * (order > 0), 0, 0]))
    values = measure(function, points, order)
    upper, _ = bound.upper(center, radius)
    gaps = upper - values.reshape(200, 60).max(axis=0)
    assert gaps.min() >= 0
    assert gaps[:5].max() < 0.01 * np.ptp(values)
    np.testing.assert_allclose(bound.values(points), values, atol=1e-3 * np.ptp(values))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("kind", "order"), CASES)
def test_the_limit_that_can_be_proved_is_the_maximum(kind, order, sign):
    function, grid = function_of(kind, 2), np.linspace(-1, 1, 101)
    values = sign * measure(function, np.array(list(product(grid, grid))), order)
    worst, scale = values.max(), np.ptp(values)
    attempt = prove(kind, function, cube(2), claim_of(order, worst - 1e-4 * scale, sign * WEIGHTS))
    assert not attempt.proved
    found = sign * measure(function, attempt.suspects, order)
    assert abs(attempt.suspects).max() <= 1
    assert found.min() > worst - 2e-4 * scale
    assert found[0] == found.max()
    claim = claim_of(order, found[0] + 1e-3 * scale, sign * WEIGHTS)
    assert prove(kind, function, cube(2), claim).proved


@pytest.mark.parametrize("kind", PROVERS)
def test_a_failure_by_a_billionth_is_not_proved(kind):
    function = function_of(kind, 2)
    peak = prove(kind, function, cube(2), claim_of(0, -100.0)).suspects[:1]
    assert not prove(kind, function, cube(2), claim_of(0, measure(function, peak, 0)[0] - 1e-9))[0]


@pytest.mark.parametrize("offset", [0.0, 1e9])
@pytest.mark.parametrize("order", range(3))
def test_a_narrow_failure_of_a_polynomial_is_found(order, offset):
    # Its derivative is 1e-9 − ‖x − peak‖², which is positive on a billionth of the square.
    def target(X):
        x, y = (X - offset - [0.3141, -0.2718]).T
        return [
            1e-9 - y**2 - x**2,
            (1e-9 - y**2) * x - x**3 / 3,
            (1e-9 - y**2) * x**2 / 2 - x**4 / 12,
        ][order]

    X = offset + np.random.default_rng(0).uniform(-1, 1, (200, 2))
    model = PointwiseConstrainedRegressor(None, model=Polynomial(4)).fit(X, target(X))
    attempt = prove("polynomial", model.model_, Domain.of(X), claim_of(order, 0.0, ONE))
    assert not attempt.proved
    np.testing.assert_allclose(attempt.suspects[0] - offset, [0.3141, -0.2718], atol=1e-3)
    assert prove("polynomial", model.model_, Domain.of(X), claim_of(order, 2e-9, ONE)).proved


@pytest.mark.parametrize(("order", "height"), [(0, 1), (1, np.exp(-0.5)), (2, 2 * np.exp(-1.5))])
def test_a_narrow_bump_of_a_kernel_is_not_missed(order, height):
    similarity = Similarity("rbf", {"gamma": 0.5e12}, np.array([[0.3141, -0.2718]]))
    bump = LinearFunction(np.ones((1, 1)), np.zeros(1), KernelFeatures(similarity, np.ones((1, 1))))
    claim = claim_of(order, height * 1e6**order * (1 - 1e-9), ONE)
    assert not prove("kernel", bump, cube(2), claim, max_boxes=5000).proved
    near = Domain((Axis(0, 0.3140, 0.31411), Axis(1, -0.27181, -0.2717)))
    assert not prove("kernel", bump, near, claim).proved
    assert prove("kernel", bump, near, claim._replace(limit=claim.limit * 1.001)).proved


def test_a_narrow_spike_of_a_network_is_found():
    # max(0, 1 − 1e6·‖x − peak‖₁)
    spike = perceptron(np.array([[-1.0, -1.0], [1.0, 1.0]]), (4, 1), "relu", n_outputs=1)
    signs, peak = np.vstack([np.eye(2), -np.eye(2)]), np.array([0.3141, -0.2718])
    center, scale = spike.center.numpy(), spike.scale.numpy()
    values = [
        signs * scale,
        signs @ (center - peak),
        np.full((1, 4), -1e6),
        ONE,
        ONE[None],
        0 * ONE,
    ]
    for parameter, value in zip(spike.parameters(), values, strict=True):
        parameter.data = torch.tensor(value)
    attempt = prove("relu", spike, cube(2), claim_of(0, 0.5, ONE))
    assert not attempt.proved
    assert spike.outputs(DenseRows(attempt.suspects))[0, 0] > 0.5
    assert not prove("relu", spike, cube(2), claim_of(0, 1 - 1e-9, ONE)).proved
    assert prove("relu", spike, cube(2), claim_of(0, 1.001, ONE)).proved


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("kind", "order", "axis"),
    [(kind, order, axis) for kind, order in CASES for axis in ([0, 1, 2] if order else [0])],
)
def test_levels_and_missing_values_behind_a_preprocessor(kind, order, axis, sign):
    domain = Domain(
        (
            Axis(0, 10.0, 30.0, missing=True),
            Axis(1, 0.0, 7.0, (0.0, 1.0, 2.5, 3.0, 7.0), missing=True),
            Axis(2, 0.0, 2.0, (0.0, 1.0, 2.0)),
        )
    )
    ticks = [np.linspace(10, 30, 401), domain.axes[1].levels, domain.axes[2].levels]
    grid = np.array(list(product([*ticks[0], np.nan], [*ticks[1], np.nan], ticks[2])))
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="constant", fill_value=35), StandardScaler()), [0]),
        (make_pipeline(SimpleImputer(), StandardScaler()), [1]),
        (OneHotEncoder(drop="first", sparse_output=False), [2]),
    ).fit(grid)
    function = function_of(kind, 4)
    values = sign * function.outputs(DenseRows(steps.transform(grid))) @ WEIGHTS
    if order:
        x = np.array(ticks[axis])
        values = np.moveaxis(values.reshape(402, 6, 3), axis, -1)[..., : len(x)]
        for n in range(1, order + 1):
            values = n * np.diff(values) / (x[n:] - x[:-n])
    below = claim_of(order, values.max() - 1e-7, sign * WEIGHTS, axis)
    attempt = prove(kind, function, domain, below, [steps])
    assert not attempt.proved
    assert np.isin(attempt.suspects[:, 2], ticks[2]).all()
    margin = (0.02 if axis == 0 and order else 1e-3) * np.ptp(values)
    assert prove(
        kind, function, domain, below._replace(limit=values.max() + margin), [steps]
    ).proved


@pytest.mark.parametrize("kind", PROVERS)
def test_a_dropped_column_has_a_slope_of_exactly_zero(kind):
    steps = [make_column_transformer(("passthrough", [1, 2])).fit(np.eye(3))]
    assert prove(kind, function_of(kind, 2), cube(3), claim_of(1, 0.0), steps).proved
    assert not prove(kind, function_of(kind, 2), cube(3), claim_of(1, -1e-300), steps).proved


@pytest.mark.parametrize("levels", [None, (-1.0, 0.25, 0.5, 1.0)])
def test_what_a_polynomial_does_identically_is_proved(levels):
    domain = Domain((Axis(0, -1.0, 1.0, levels), Axis(1, -1.0, 1.0)))
    features = ChebyshevFeatures(np.zeros(2), np.ones(2), list_exponents([1, 3], 3))
    linear = LinearFunction(np.full((1, 7), 0.3), np.array([0.1]), features)
    flat = LinearFunction(np.zeros((1, 7)), np.array([0.1]), features)
    for weights in (ONE, -ONE):
        assert prove("polynomial", linear, domain, claim_of(2, 0.0, weights)).proved
        assert prove("polynomial", flat, domain, claim_of(1, 0.0, weights)).proved
    assert prove("polynomial", flat, domain, claim_of(0, 0.1, ONE)).proved
    assert not prove("polynomial", flat, domain, claim_of(0, np.nextafter(0.1, 0), ONE)).proved


def test_suspects_are_several_and_apart():
    features = ChebyshevFeatures(np.zeros(1), np.ones(1), list_exponents([8], 8))
    wave = LinearFunction(np.eye(9)[8:], np.zeros(1), features)
    suspects = prove("polynomial", wave, cube(1), claim_of(0, 0.9, ONE)).suspects
    np.testing.assert_allclose(np.sort(suspects[:, 0]), np.cos(np.linspace(np.pi, 0, 5)), atol=1e-3)


def test_the_budget_is_kept_and_progress_is_reported():
    function, seen = function_of("relu", 3), []
    peak = prove("relu", function, cube(3), claim_of(0, -100.0)).suspects[:1]
    claim = claim_of(0, measure(function, peak, 0)[0] + 1e-3)
    attempt = prove(
        "relu", function, cube(3), claim, max_boxes=10, progress=lambda *x: seen.append(x)
    )
    assert not attempt.proved
    assert "budget of 10 boxes" in attempt.reason
    assert seen[-1] == (10, 10)


def test_what_cannot_be_bounded_gets_a_reason():
    X = np.random.default_rng(0).uniform(size=(20, 2))
    laplacian = PointwiseConstrainedRegressor(None, model=Kernel("laplacian")).fit(X, X).model_
    twice = make_column_transformer(("passthrough", [0]), ("passthrough", [0])).fit(X)
    with_missing = Domain((Axis(0, 0.0, 1.0), Axis(1, 0.0, 1.0, missing=True)))
    claim, slope = claim_of(0, 100.0), claim_of(1, 100.0)
    attempts = {
        "kernel='rbf'": prove("kernel", laplacian, cube(2), claim),
        "12 numeric columns": prove("kernel", function_of("kernel", 12), cube(12), claim),
        "twice": prove("kernel", function_of("kernel", 2), cube(2), slope, [twice]),
        "imputer": prove("kernel", function_of("kernel", 2), with_missing, claim),
        "derivatives": prove("relu", function_of("relu", 2), cube(2), slope),
        "'relu' or 'tanh'": prove("relu", perceptron(X, 4, "gelu", 2), cube(2), claim),
    }
    for words, attempt in attempts.items():
        assert not attempt.proved
        assert words in attempt.reason
