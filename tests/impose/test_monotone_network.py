"""Monotone networks and their proofs, against searches that only ever call the model."""

import pickle
from copy import deepcopy
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from skeverywhere import LBFGS, MLP, Adam, PointwiseConstrainedRegressor
from skeverywhere._core.group import Group
from skeverywhere._core.rows import DenseRows
from skeverywhere._forms.claim import Claim
from skeverywhere._forms.network import bound
from skeverywhere._impose.construction import monotone_network
from skeverywhere._readers.preprocessor import read
from skeverywhere._readers.registry import form_of
from skeverywhere._table.domain import Axis, Domain
from skeverywhere._verify.response import Response
from skeverywhere.requirements import Convex, Decreasing, Increasing, Slope
from tests.forms.proving import prove

pytestmark = pytest.mark.filterwarnings("error")

ONE = np.ones(1)
MIXED = Domain(
    (
        Axis(0, -1.0, 2.0),
        Axis(1, 0.0, 1.0, missing=True),
        Axis(2, 1.0, 8.0, (1.0, 2.0, 4.0, 8.0)),
        Axis(3, 0.0, 1.0, (0.0, 1.0)),
        Axis(4, 0.0, 2.0, (0.0, 1.0, 2.0)),
        Axis(5, -1.0, 1.0),
    )
)


def cube(n_axes, size=1.0):
    return Domain(tuple(Axis(j, -size, size) for j in range(n_axes)))


def sample(domain, n_points=400):
    rng = np.random.default_rng(0)
    quantiles = rng.uniform(-0.2, 1.2, (n_points, len(domain.axes))).clip(0, 1)
    return domain.with_missing(domain.at(quantiles), rng)


def claims_of(requirements, domain, labels=(), n_outputs=1):
    response = Response(n_outputs, labels=list(labels))
    return [probe.claim for r in requirements for probe in r._probes(domain, response)]


def network(model, domain, claims, steps=(), noise=0.5):
    """Return a network for these claims with arbitrary weights, and what a proof of it needs."""
    readout, n_outputs = read(steps, domain, np.array), len(claims[0].weights)
    encode = make_pipeline(*steps).transform if steps else np.asarray
    model, holds = monotone_network(model, readout, claims)
    rows, weight = DenseRows(encode(sample(domain))), torch.full((400,), 1 / 400).double()
    task = SimpleNamespace(n_outputs=n_outputs, unit=1.0, baseline=np.ones(n_outputs), spread=2.0)
    problem = SimpleNamespace(task=task, train=rows, typical=(rows, weight), group=Group())
    function, rng = model._build(problem, seed=0), np.random.default_rng(0)
    for parameter in function.parameters():
        parameter.data += torch.from_numpy(rng.normal(0, noise, parameter.shape))
    return SimpleNamespace(
        function=function,
        readout=readout,
        holds=holds,
        predict=lambda points: function.outputs(DenseRows(encode(points))),
        proves=lambda claim: prove(function, readout, domain, claim).proved,
    )


def largest_rise(predict, domain, claim):
    axis = domain.axes[claim.axis]
    line = axis.levels or np.linspace(axis.low, axis.high, 20)
    points = np.repeat(sample(domain, 200), len(line), axis=0)
    points[:, claim.axis] = np.tile(line, 200)
    return np.diff((predict(points) @ claim.weights).reshape(200, -1)).max()


@cache
def preprocessor():
    X = sample(MIXED)
    flipped = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    parts = (StandardScaler(), [0, 5]), (flipped, [1]), (OrdinalEncoder(), [2])
    step = make_column_transformer(*parts, (OneHotEncoder(sparse_output=False), [3, 4]))
    return step.set_params(transformer_weights={"pipeline": -2.0}).fit(X)


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh"])
@pytest.mark.parametrize("sizes", [(), 5, (6, 4, 3)])
def test_any_weights_are_monotone_through_a_preprocessor(sizes, activation):
    wanted = [Decreasing(0), Increasing(1), Increasing(2), Decreasing(3), Increasing(4)]
    claims = claims_of(wanted, MIXED, n_outputs=2)
    net = network(MLP(sizes, activation=activation, dropout=0.2), MIXED, claims, [preprocessor()])
    assert net.holds == [True] * 8 + [False] * 2  # Three indicators have no common sign.
    for claim in claims[:8]:
        assert net.proves(claim)
        assert largest_rise(net.predict, MIXED, claim) <= 1e-12
        assert not net.proves(claim._replace(weights=-claim.weights))
        assert not net.proves(claim._replace(limit=-1e-300))
        assert claim.axis == 3 or not net.proves(claim._replace(order=2))
    for claim in [*claims[8:], *claims_of([Increasing(5), Decreasing(5)], MIXED, n_outputs=2)]:
        assert not net.proves(claim) or largest_rise(net.predict, MIXED, claim) <= 1e-12


def test_several_labels_share_columns():
    wanted = [Increasing(0, label="a"), Decreasing(0, label="c"), Increasing(1, label="b")]
    claims = claims_of(wanted, domain := cube(3), "abcd", 4)
    net = network(MLP((5, 5)), domain, claims)
    assert all(net.holds)
    for claim in claims:
        assert net.proves(claim)
        assert largest_rise(net.predict, domain, claim) <= 1e-12
        assert largest_rise(net.predict, domain, claim._replace(weights=-claim.weights)) > 1e-3


def test_only_a_limit_of_zero_is_built_in():
    model, domain = MLP(), cube(2)
    readout = read([], domain, np.array)
    claims = claims_of([Slope(0, -1, 1), Slope(0, 1), Convex(1)], domain)
    assert monotone_network(model, readout, claims) == (model, [False] * 4)
    assert monotone_network(model, readout, []) == (model, [])
    claims = claims_of([Slope(0, 0, 1), Slope(0, -1)], domain)
    assert monotone_network(model, readout, claims)[1] == [True, False, True]


def test_another_domain_is_proved_by_its_own_readout():
    (claim,) = claims_of([Increasing(0)], cube(40))
    function, wide = network(MLP(4), cube(40), [claim]).function, cube(40, 1e6)
    readout = read([], wide, np.array)
    assert prove(function, readout, wide, claim).proved
    assert not prove(function, readout._replace(slopes=-readout.slopes), wide, claim).proved
    gaps = Domain((*wide.axes[:-1], wide.axes[-1]._replace(missing=True)))
    assert not prove(function, read([], gaps, np.array), gaps, claim).proved


TAMPERINGS = {
    "first sign": lambda f: f.module.sign_0[0, 0].mul_(-1e-30),
    "hidden sign": lambda f: f.module.sign_1[1, 2].neg_(),
    "last sign": lambda f: f.module.sign_2[0, 0].neg_(),
    "freed weight": lambda f: (f.module.free_1[0, 0].add_(2), f.module.weights[1][0, 0].fill_(-1)),
    "leak into the free path": lambda f: f.module.free_0[4:, 0].fill_(1),
    "weight": lambda f: f.module.weights[1][5, 5].fill_(np.nan),
    "bias": lambda f: f.module.biases[0][0].fill_(np.inf),
    "scale": lambda f: f.scale[0].neg_(),
    "spread": lambda f: f.spread.neg_(),
    "unit": lambda f: vars(f.module).update(n_tanh=(3, 4)),
    "activation": lambda f: setattr(f.module, "activation", torch.nn.Softmax(dim=1)),
}


@pytest.mark.parametrize("name", TAMPERINGS)
def test_a_tampered_network_is_not_proved(name):
    (claim,) = claims_of([Increasing(0)], cube(2))
    net = network(MLP((4, 4), activation="gelu"), cube(2), [claim])
    assert net.proves(claim)
    with torch.no_grad():
        TAMPERINGS[name](net.function)
    assert not net.proves(claim)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_bound_on_a_box_contains_its_values(activation):
    claims = claims_of([Increasing(0), Decreasing(1)], cube(4))
    net, rng = (
        network(MLP((8, 8), activation=activation), cube(4), claims),
        np.random.default_rng(0),
    )
    center, radius = rng.uniform(-1, 1, (100, 4)), 10 ** rng.uniform(-4, 0.5, (100, 4))
    points = center + radius * rng.uniform(-2, 2, (200, 100, 4)).clip(-1, 1)
    values = net.predict(points.reshape(-1, 4)).reshape(200, 100)
    for sign in (1, -1):
        upper, _ = bound(form_of(net.function), Claim(sign * ONE, None, 0, 0.0), None).upper(
            center, radius
        )
        assert (sign * values <= upper).all()


@pytest.mark.parametrize("n_axes, n_monotone", [(6, 2), (30, 28), (3, 3)])
@pytest.mark.parametrize("sign", [1, -1])
def test_bounds_are_proved_and_only_true_ones(n_axes, n_monotone, sign):
    domain = cube(n_axes)
    claims = claims_of(map(Increasing, range(n_monotone)), domain)
    net, points = network(MLP((8, 8)), domain, claims, noise=0.2), sample(domain, 20_000)
    points[:, :n_monotone] = sign
    peak = (sign * net.predict(points)).max()
    assert net.proves(Claim(sign * ONE, None, 0, peak + 0.05))
    attempt = prove(net.function, net.readout, domain, Claim(sign * ONE, None, 0, peak - 1e-3))
    assert not attempt.proved
    assert sign * net.predict(attempt.suspects)[0, 0] > peak - 1e-3


def test_a_column_fixed_at_its_peak_keeps_its_rounding_and_its_missing_value():
    domain = Domain((Axis(0, 0.0, 1.0, missing=True),))
    imputer = SimpleImputer(strategy="constant", fill_value=2.0).fit([[0.0]])
    net = network(MLP(()), domain, claims_of([Increasing(0)], domain), [imputer])
    low, high, missing = net.predict(np.array([[0.0], [1.0], [np.nan]]))[:, 0]
    assert not net.proves(Claim(ONE, None, 0, (high + missing) / 2))
    assert net.proves(Claim(ONE, None, 0, missing + 1e-9))
    claim = Claim(-ONE, None, 0, 0.9e-6 * (high - low) - low)
    assert net.proves(claim)
    rough = net.readout._replace(error=1e-6, missing={})
    assert not prove(net.function, rough, Domain((Axis(0, 0.0, 1.0),)), claim).proved


@pytest.mark.parametrize(
    "solver, max_iter", [(Adam(learning_rate=0.03), 60), (LBFGS(), 40)], ids=["adam", "lbfgs"]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_it_trains_pickles_and_starts_warm(solver, max_iter):
    domain, X = cube(2), sample(cube(2), 200)
    y, readout = np.tanh(3 * X[:, 0]) + abs(X[:, 1]), read([], domain, np.array)
    rising, falling = claims_of([Increasing(0), Decreasing(0)], domain)
    model, _ = monotone_network(MLP((8, 8)), readout, [rising])
    fitted = PointwiseConstrainedRegressor(None, model=model, solver=solver, random_state=0)
    assert fitted.set_params(max_iter=max_iter).fit(X, y).score(X, y) > 0.95
    again = pickle.loads(pickle.dumps(fitted))
    assert_array_equal(again.predict(X), fitted.predict(X))
    assert prove(again.model_, readout, domain, rising).proved

    fitted.set_params(warm_start=True, max_iter=1)
    assert deepcopy(fitted).fit(X, y).score(X, y) > clone(fitted).fit(X, y).score(X, y) + 0.1
    fitted.set_params(model=monotone_network(MLP((8, 8)), readout, [falling])[0])
    assert prove(fitted.fit(X, y).model_, readout, domain, falling).proved
