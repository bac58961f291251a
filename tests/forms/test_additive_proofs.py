"""Proofs for linear and spline models, against searches that only ever call the model."""

from dataclasses import replace
from itertools import product

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline

from skeverywhere._core.rows import DenseRows
from skeverywhere._forms.claim import CONSTANT, Claim, Readout
from skeverywhere._forms.spline_basis import CurveBasis, LevelBasis
from skeverywhere._forms.spline_features import Effect, SplineFeatures
from skeverywhere._models.linear import Identity, LinearFunction
from skeverywhere._table.domain import Axis, Domain
from tests.forms.proving import conditions, prove

pytestmark = pytest.mark.filterwarnings("error")

ONE = np.ones(1)
UNIT = Axis("x", 0.0, 1.0)
MIXED = Domain(
    (
        Axis("x", -1.0, 2.0),
        Axis("gaps", 0.0, 1.0, missing=True),
        Axis("label", 0.0, 2.0, (0.0, 1.0, 2.0), ("a", "b", "c"), missing=True),
        Axis("size", 1.0, 8.0, (1.0, 2.0, 4.0, 8.0)),
    )
)


def affine(domain, scale=1.0, shift=0.0, error=0.0):
    """Return the readout of scale·x + shift, which passes missing values on."""
    axes = list(enumerate(domain.axes))
    return Readout(
        scale * domain.low + shift,
        np.arange(len(axes)),
        scale * np.array([axis.levels is None for axis in domain.axes], dtype=float),
        {j: scale * np.subtract(a.levels, a.low)[:, None] for j, a in axes if a.levels},
        {j: np.full((1, 1), np.nan) for j, axis in axes if axis.missing},
        error,
    )


def values_of(axis, n_points):
    values = np.linspace(axis.low, axis.high, n_points) if axis.levels is None else axis.levels
    return np.append(values, [np.nan] * axis.missing)


def sample(domain, n_points, rng):
    return np.column_stack([rng.choice(values_of(a, 1001), n_points) for a in domain.axes])


def spline(domain, degree=2, groups=(), n_knots=5, seed=0, n_outputs=1):
    """Return a spline with random weights."""
    rng = np.random.default_rng(seed)
    weight = np.full(200, 1 / 200)
    bases = tuple(
        LevelBasis.fit(len(axis.labels), x, weight)
        if axis.labels
        else CurveBasis.fit(axis, x, weight, n_knots, degree)
        for axis, x in zip(domain.axes, sample(domain, 200, rng).T, strict=True)
    )
    groups = [(i,) for i in range(len(bases))] + list(groups)
    effects = (Effect(g, tuple(bases[i].size for i in g), 0.7 ** len(g)) for g in groups)
    features = SplineFeatures(bases, tuple(effects))
    coef = rng.normal(size=(n_outputs, features.size))
    return LinearFunction(coef, rng.normal(size=n_outputs), features)


def with_bspline_coefficients(function, values):
    """Return a curve of one input, on the same knots."""
    basis = replace(function.features.bases[0], coefficients=values[:, None], missing=np.zeros(1))
    features = SplineFeatures((basis,), (Effect((0,), (1,)),))
    return LinearFunction(np.ones((1, 1)), np.zeros(1), features)


def searched(function, domain, claim, encode=lambda points: points, n_points=25):
    """Return the largest value or divided difference on a grid."""
    grids = [
        values_of(axis._replace(missing=False), 601)
        if j == claim.axis
        else values_of(axis, n_points)
        for j, axis in enumerate(domain.axes)
    ]
    points = np.stack(np.meshgrid(*grids, indexing="ij"), axis=-1)
    outputs = function.outputs(DenseRows(encode(points.reshape(-1, len(grids))))) @ claim.weights
    table = np.moveaxis(outputs.reshape(points.shape[:-1]), claim.axis or 0, -1)
    for order in range(1, claim.order + 1):
        x = grids[claim.axis]
        table = order * np.diff(table) / (x[order:] - x[:-order])
    return table.max()


def proved(function, domain, claim, limit, readout=None):
    return prove(function, readout or affine(domain), domain, claim._replace(limit=limit)).proved


def claims(n_axes, weights=ONE):
    derivatives = [(axis, order) for axis in range(n_axes) for order in (1, 2)]
    return [Claim(weights, axis, order, 0.0) for axis, order in [(None, 0), *derivatives]]


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("groups", [[], [(0, 1), (0, 2), (1, 3)], [(0, 1), (0, 1, 3)]])
def test_nothing_that_a_search_refutes_is_proved(degree, groups):
    function = spline(MIXED, degree, groups, n_knots=3 if groups else 5, seed=degree, n_outputs=2)
    for claim in claims(4, np.array([1.0, -0.5])):
        worst = searched(function, MIXED, claim, n_points=4 if claim.order else 40)
        assert not proved(function, MIXED, claim, worst - 1e-7 * abs(worst))
        kinked = degree == 1 and claim.order == 2 and claim.axis < 2
        assert kinked or proved(function, MIXED, claim, 1e4)


@pytest.mark.parametrize("degree", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_additive_values_are_bounded_exactly(degree, sign):
    function, claim = spline(MIXED, degree, seed=degree), Claim(sign * ONE, None, 0, 0.0)
    suspects = prove(function, affine(MIXED), MIXED, claim).suspects
    values = sign * function.outputs(DenseRows(suspects))[:, 0]
    assert len(np.unique(np.nan_to_num(suspects, nan=-9), axis=0)) >= 12
    assert (np.diff(values) < 1e-11).all()
    assert values[0] >= searched(function, MIXED, claim, n_points=60) - 1e-12
    assert proved(function, MIXED, claim, values[0] + 1e-11)
    assert not proved(function, MIXED, claim, np.nextafter(values[0], -np.inf))


@pytest.mark.parametrize(("degree", "order"), [*product([2, 3, 5], [1, 2]), (1, 1)])
@pytest.mark.parametrize("scale", [1.0, -0.3])
@pytest.mark.parametrize("ends", [(0.0, 1.0), (0.31, 0.62)])
def test_additive_derivatives_are_bounded_exactly(degree, order, scale, ends):
    function = spline(Domain((UNIT,)), degree, seed=degree)
    basis, (low, high) = function.features.bases[0], sorted((np.array(ends) - 0.1) / scale)
    curve = BSpline(basis.knots, 0.7 * basis.coefficients @ function.coef[0], degree)
    domain, claim = Domain((Axis("x", low, high),)), Claim(ONE, 0, order, 0.0)
    readout = affine(domain, scale, 0.1, 1e-15)
    point = prove(function, readout, domain, claim).suspects[0, 0]
    worst, *others = scale**order * curve(
        scale * np.append(point, np.linspace(low, high)) + 0.1, order
    )
    assert worst >= max(others) - 1e-9
    assert proved(function, domain, claim, worst + 1e-10 * max(abs(worst), 10), readout)
    assert not proved(function, domain, claim, worst - 1e-13 * abs(worst), readout)


def test_two_hundred_columns_and_a_large_offset():
    domain = Domain(tuple(Axis(j, 1e9, 1e9 + 1) for j in range(200)))
    function, claim = spline(domain), Claim(ONE, None, 0, 0.0)
    worst = function.outputs(DenseRows(prove(function, affine(domain), domain, claim).suspects))[0]
    assert proved(function, domain, claim, worst[0] * (1 + 1e-11))
    assert not proved(function, domain, claim, worst[0] * (1 - 1e-15))


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_a_violation_a_trillionth_wide_is_found(degree):
    inner = np.concatenate([[0.2], 0.5 + 1e-12 * np.arange(5), [0.8]])
    knots = np.pad([0, *inner, 1], degree, mode="edge")
    function, domain = spline(Domain((UNIT,)), degree), Domain((UNIT,))
    basis = replace(function.features.bases[0], knots=knots)
    function = replace(function, features=replace(function.features, bases=(basis,)))
    values = -np.convolve(knots[1:-1], np.ones(degree) / degree, "valid")  # f(x) = −x
    claim = Claim(ONE, 0, 1, 0.0)
    assert proved(with_bspline_coefficients(function, values), domain, claim, 0.0)
    values[degree + 2] += 1e-11
    attempt = prove(with_bspline_coefficients(function, values), affine(domain), domain, claim)
    assert not attempt.proved
    assert abs(attempt.suspects[0, 0] - 0.5) < 1e-11
    assert searched(with_bspline_coefficients(function, values), domain, claim) < 0


def test_a_cubic_that_barely_crosses_between_knots():
    domain = Domain((UNIT,))
    function = spline(domain, 3, n_knots=2)
    for excess in (1e-12, -1e-12):
        slopes = excess - np.array([1, -2, 4]) / 9  # f' = excess − (x − 1/3)²
        cubic = with_bspline_coefficients(function, np.cumsum([0, *slopes]) / 3)
        assert proved(cubic, domain, Claim(ONE, 0, 1, 0.0), 0.0) == (excess < 0)


@pytest.mark.parametrize("degree", [1, 2])
def test_beyond_its_domain_a_spline_is_flat_and_has_a_kink(degree):
    function = spline(Domain((UNIT,)), degree, n_knots=3)
    values = np.array([0, 1, 4.0] if degree == 1 else [0, 1, 4, 7.0])
    function = with_bspline_coefficients(function, values)  # Rising and convex.
    convex, rising = Claim(-ONE, 0, 2, 0.0), Claim(-ONE, 0, 1, 0.0)
    for low, high in [(0, 1), (-1, 1), (0, np.nextafter(1, 2)), (1, 2), (-3, -2)]:
        domain = Domain((Axis("x", float(low), float(high)),))
        assert proved(function, domain, convex, 0.0) == (not low < 1 < high)
        assert proved(function, domain, rising, 0.0)
        assert proved(function, domain, rising, -0.1) == ((low, high) == (0, 1))
    wide = Domain((Axis("x", 0.0, 2.0),))
    assert not proved(function, wide, convex, 1e9)
    assert prove(function, affine(wide), wide, convex).suspects[0, 0] == 1


def one_hot_and_indicator():
    """Return a readout of MIXED that imputes, marks gaps, encodes labels and drops the size."""

    def encode(points):
        x, gaps, label, _ = points.T
        hot = label[:, None] == np.arange(3)
        return np.column_stack(
            [1 - x / 2, np.nan_to_num(gaps, nan=0.4), np.isnan(gaps), hot, 0 * x]
        )

    low = np.array([[axis.low for axis in MIXED.axes]])

    def moved(j, values):
        return encode(np.where(np.arange(4) == j, np.reshape(values, (-1, 1)), low)) - encode(low)

    sources = np.array([0, 1, 1, 2, 2, 2, CONSTANT])
    slopes = (moved(0, [0.0]) + moved(1, [1.0]))[0]
    tables = {j: moved(j, MIXED.axes[j].levels)[:, sources == j] for j in (2, 3)}
    missing = {j: moved(j, [np.nan])[:, sources == j] for j in (1, 2)}
    return encode, Readout(encode(low)[0], sources, slopes, tables, missing, 1e-15)


@pytest.mark.parametrize("groups", [None, [], [(1, 2), (3, 4), (0, 3), (0, 6), (0, 3, 5)]])
def test_through_a_preprocessor(groups):
    encode, readout = one_hot_and_indicator()
    if groups is None:
        function = LinearFunction(np.random.default_rng(0).normal(size=(1, 7)), ONE, Identity())
    else:
        function = spline(Domain((Axis(0, 0.0, 1.5), *[UNIT] * 6)), 2, groups, n_knots=3)
    for claim in claims(4):
        worst = searched(function, MIXED, claim, encode, 5 if claim.order else 150)
        assert not proved(function, MIXED, claim, worst - 1e-7 * (1 + abs(worst)), readout)
        assert groups or proved(function, MIXED, claim, worst + 0.02 * (1 + abs(worst)), readout)


def test_claims_that_hold_identically_are_proved_without_conditions():
    readout = one_hot_and_indicator()[1]
    linear = LinearFunction(np.ones((1, 7)), ONE, Identity())
    curved = spline(Domain((UNIT,) * 7))
    sizes = Domain((Axis("size", 0.1, 0.7, (0.1, 0.3, 0.7)), Axis("fixed", 2.0, 2.0)))
    plain = LinearFunction(np.ones((1, 2)), ONE, Identity())
    cases = [
        (linear, readout, MIXED, 3, 1),
        (curved, readout, MIXED, 3, 1),
        (linear, readout, MIXED, 0, 2),
        (plain, affine(sizes, 0.3, error=1e-15), sizes, 0, 2),
        (plain, affine(sizes), sizes, 1, 1),
    ]
    for (function, readout, domain, axis, order), sign in product(cases, [1, -1]):
        claim = Claim(sign * ONE, axis, order, 0.0)
        assert prove(function, readout, domain, claim).proved
        found = conditions(function, readout, domain, claim)
        assert found.rows.shape == (0, function.coef.shape[1])
    assert all(proved(spline(MIXED), MIXED, claim, 0.0) for claim in claims(4, 0 * ONE))


def test_what_cannot_be_read_is_not_proved():
    domain, claim = Domain((UNIT,)), Claim(ONE, 0, 1, 1e9)
    twice = Readout(np.zeros(2), np.zeros(2, int), np.ones(2), {}, {}, 0.0)
    function = spline(Domain((UNIT, UNIT)))
    attempt = prove(function, twice, domain, claim)
    assert not attempt.proved
    assert "more than once" in attempt.reason
    assert conditions(function, twice, domain, claim) is None
    function = spline(MIXED, 3)
    function.coef[0, 0] = np.nan
    assert not any(proved(function, MIXED, claim, 1e9) for claim in claims(1))


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_exact_conditions_are_the_slopes_at_their_points(axis):
    function = spline(MIXED)
    claim = Claim(ONE, axis, 1, 0.0)
    rows, points, exact = conditions(function, affine(MIXED), MIXED, claim)
    moved, levels = points.copy(), MIXED.axes[axis].levels
    moved[:, axis] = (
        levels[1:] if levels else points[:, axis] + 1e-7 * np.sign(0.5 - points[:, axis])
    )
    change = function.features(DenseRows(moved)).data - function.features(DenseRows(points)).data
    assert exact
    assert_allclose(rows, change / (moved - points)[:, [axis]], atol=1e-4)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize(("axis", "order"), [(0, 1), (0, 2), (3, 1)])
@pytest.mark.parametrize("groups", [[], [(0, 1), (0, 2), (0, 3), (1, 3)]])
def test_a_fit_under_the_conditions_is_proved(degree, axis, order, groups):
    target, readout = spline(MIXED, degree, groups, n_knots=4), affine(MIXED)
    features, claim = target.features, Claim(ONE, axis, order, 0.0)
    coef, function, rows = cp.Variable(features.size), target, np.empty((0, features.size))
    for _ in range(20 if groups else 1):
        found = conditions(function, readout, MIXED, claim, nearest=function is not target)
        rows = np.vstack([rows, found.rows])
        problem = cp.Problem(
            cp.Minimize(cp.sum_squares(coef - target.coef[0])), [rows @ coef <= -1e-5]
        )
        problem.solve(cp.CLARABEL)
        function = replace(target, coef=coef.value[None])
        if prove(function, readout, MIXED, claim).proved:
            break
    else:
        pytest.fail("The conditions did not lead to a proof.")
    assert searched(function, MIXED, claim, n_points=5) < 1e-7
    assert found.exact == (not groups and (axis == 3 or degree - order <= 1)) or degree == 1


@pytest.mark.parametrize("levels", [None, (0.0, 0.5, 1.0)])
@pytest.mark.parametrize("is_spline", [False, True])
def test_an_input_near_zero_is_known_only_to_a_share_of_its_range(levels, is_spline):
    domain = Domain((UNIT._replace(levels=levels),))
    function = LinearFunction(np.ones((1, 1)), np.zeros(1), Identity())
    if is_spline:  # A straight line, on knots that reach past the domain.
        curve = spline(Domain((Axis("x", -1.0, 2.0),)), degree=1)
        function = with_bspline_coefficients(curve, curve.features.bases[0].knots[1:-1])
    claim, readout = Claim(-ONE, None, 0, 0.0), affine(domain, error=1e-6)
    assert not proved(function, domain, claim, 0.9e-6, readout)
    assert proved(function, domain, claim, 1e-5, readout)
