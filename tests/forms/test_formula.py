"""Enclosures of formulas and of models, against mpmath and exact fractions."""

from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder

from skeverywhere import Box, Convex, Polynomial, Spline
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere._core.link import IDENTITY
from skeverywhere._forms.formula.error import ErrorBound, columns_on
from skeverywhere._forms.formula.intervals import Interval
from skeverywhere._forms.formula.pieces import pieces_of
from skeverywhere._forms.formula.steps import COLUMN, NUMBER, OPERATIONS, RAISE, Formula, Step

UNARY = {
    **{name: getattr(mp, name) for name in ["sqrt", "exp", "expm1", "log", "log10", "log1p"]},
    **{name: getattr(mp, name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{f"arc{n}": getattr(mp, f"a{n}") for n in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **dict.fromkeys(["absolute", "fabs"], abs),
    **dict.fromkeys(["radians", "deg2rad"], lambda a: a * (np.pi / 180)),
    **dict.fromkeys(["degrees", "rad2deg"], lambda a: a * (180 / np.pi)),
    "erf": mp.erf,
    "erfc": mp.erfc,
    "ndtr": mp.ncdf,
    "sign": mp.sign,
    "exp2": lambda a: 2**a,
    "log2": lambda a: mp.log(a, 2),
    "expit": lambda a: 1 / (1 + mp.exp(-a)),
    "logit": lambda a: mp.log(a / (1 - a)),
    "cbrt": lambda a: mp.sign(a) * mp.cbrt(abs(a)),
    "positive": lambda a: a,
    "negative": lambda a: -a,
    "reciprocal": lambda a: 1 / a,
    "square": lambda a: a * a,
}
BINARY = {
    **dict.fromkeys(["maximum", "fmax"], max),
    **dict.fromkeys(["minimum", "fmin"], min),
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "power": lambda a, b: a**b,
    "hypot": mp.hypot,
    "arctan2": mp.atan2,
    "logaddexp": lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
}
COMPARISONS = {
    "greater": lambda a, b: a > b,
    "less": lambda a, b: a < b,
    "greater_equal": lambda a, b: a >= b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
    "not_equal": lambda a, b: a != b,
}
LOGIC = {"logical_not": lambda a: not a, "logical_and": min, "logical_or": max}
EXACT = UNARY | BINARY | COMPARISONS | LOGIC
PLANE = Box({0: (-4, 4), 1: (-4, 4)})._to_domain(None)
X, Y = (COLUMN, 0), (COLUMN, 1)


def grown(trees):
    tests = st.tuples(st.sampled_from(list(COMPARISONS)), trees, trees)
    tests |= st.tuples(st.sampled_from(["logical_and", "logical_or"]), tests, tests)
    return st.one_of(
        st.tuples(st.sampled_from(list(UNARY)), trees),
        st.tuples(st.sampled_from(list(BINARY)), trees, trees),
        st.tuples(st.sampled_from(["add", "subtract", "multiply", "divide"]), trees, trees),
        st.tuples(st.just(RAISE), trees, st.sampled_from([-3, -0.5, 0, 0.3, 1.5, 2, 5])),
        st.tuples(st.just("where"), tests | st.tuples(st.just("logical_not"), tests), trees, trees),
    )


NUMBERS = st.tuples(st.just(NUMBER), st.sampled_from([0, 1, -2, 0.1, 1e-9, 30.7, 1e9]))
TREES = st.recursive(st.sampled_from([X, Y]) | st.just(X) | NUMBERS, grown, max_leaves=7)


def formula_of(tree):
    steps = []

    def add(name, *parts):
        operands = tuple(add(*part) for part in parts if isinstance(part, tuple))
        steps.append(Step(name, operands, *(float(p) for p in parts if not isinstance(p, tuple))))
        return len(steps) - 1

    add(*tree)
    return Formula(tuple(steps))


def exactly(tree, point):
    """Raise an ArithmeticError where it is undefined, and OverflowError where mpmath is slow."""
    name, *parts = tree
    if name in (COLUMN, NUMBER):
        return mp.mpf(point[parts[0]] if name == COLUMN else parts[0])
    if name == "where":
        return exactly(parts[1] if exactly(parts[0], point) else parts[2], point)
    if name == RAISE:
        value = exactly(parts[0], point) ** parts[1]
    else:
        value = mp.mpmathify(EXACT[name](*(exactly(part, point) for part in parts)) + 0)
    if not (isinstance(value, mp.mpf) and mp.isfinite(value)):
        raise ArithmeticError
    if value and not 1e-50 < abs(value) < 1e50:
        raise OverflowError
    return value


def boxes(rng, domain, n, finest):
    """Return boxes of all sizes, some with an end at a round number, and a point in each."""
    center = domain.at(rng.random((n, len(domain.axes))))
    radius = (domain.high - domain.low) * 10 ** rng.uniform(finest, -0.5, center.shape)
    center[::4] = domain.project(center[::4].round() + radius[::4])
    shares = rng.uniform(-1.3, 1.3, center.shape).clip(-1, 1)
    shares[:, [axis.levels is not None for axis in domain.axes]] = 0
    return center, radius, domain.project(center + shares * radius)


def polynomial_at(taylor, columns, points, box):
    t = [
        (mp.mpf(x) - column.taylor.coef[0, box]) / column.taylor.coef[1, box]
        for x, column in zip(points[box], columns, strict=True)
    ]
    exponents = taylor.basis.exponents[taylor.terms].tolist()
    powers = (mp.fprod(a**k for a, k in zip(t, row, strict=True)) for row in exponents)
    return mp.fdot(taylor.coef[:, box].tolist(), powers)


@mp.workdps(120)
def check(tree, seed, n_boxes):
    """Return the errors of the Taylor models that were compared."""
    center, radius, points = boxes(np.random.default_rng(seed), PLANE, n_boxes, -6)
    with np.errstate(all="ignore"):
        columns = columns_on(PLANE, center, radius)
        found, errors = formula_of(tree).enclose(columns), []
        largest = found.taylor.largest()[0]
    for box in np.flatnonzero(np.isfinite(found.taylor.error)):
        try:
            value = exactly(tree, points[box])
        except OverflowError:
            continue
        except ArithmeticError:
            # NumPy, too, makes numbers of NaN in these.
            assert "where" in repr(tree) or ", 0)" in repr(tree)
            continue
        slack = 1e-60 * abs(value) + 1e-110
        assert found.span.low[box] - slack <= value <= found.span.high[box] + slack
        gap = abs(polynomial_at(found.taylor, columns, points, box) - value)
        assert gap <= found.taylor.error[box] + slack
        assert not abs(value) > largest[box]
        errors.append(found.taylor.error[box])
    return errors


def test_every_operation_has_an_exact_counterpart():
    assert OPERATIONS.keys() == {*EXACT, "where"}


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_each_operation_is_enclosed_closely(name):
    inner = X if name == "arccosh" else ("multiply", X, (NUMBER, 0.4))
    errors = check((name, inner) if name in UNARY else (name, inner, Y), 0, 60)
    assert len(errors) > 10 and np.quantile(errors, 0.25) < 1e-12


@settings(max_examples=150, deadline=None, derandomize=True)
@given(TREES, st.integers(0, 1000))
def test_any_formula_is_enclosed(tree, seed):
    check(tree, seed, 12)


ENDS = st.floats(-1e200, 1e200) | st.sampled_from([0.0, 1.0, -0.5, 3.0, 0.1, 1e-300, 2.0**26 + 1])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(ENDS, ENDS, st.sampled_from(["__add__", "__mul__", "__truediv__"]))
def test_intervals_round_outwards(a, b, name):
    with np.errstate(all="ignore"):
        found = getattr(Interval(*np.full((2, 1), a)), name)(Interval(*np.full((2, 1), b)))
    if name == "__truediv__" and not b:
        assert np.isnan([found.low, found.high]).all()
    else:
        assert found.low.item() <= getattr(Fraction(a), name)(Fraction(b)) <= found.high.item()


SCALED = make_column_transformer((MinMaxScaler((3, 5)), [1, 0]))
ENCODED = make_column_transformer((MinMaxScaler(), [0]), (OneHotEncoder(), [1]))


@pytest.mark.filterwarnings("ignore:.*outside")
@pytest.mark.parametrize("overhang", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"model": "linear"},
        {"model": "linear", "preprocessor": ENCODED},
        {"model": Polynomial(12)},
        {"model": Polynomial(4), "preprocessor": SCALED},
        {"model": Polynomial(5), "fit_intercept": False},
        {"model": Spline(6, 1, [(0, 1)], 1e-9)},
        {"model": Spline(5, 5, [(0, 1)], 1e-9), "preprocessor": SCALED},
        {"model": Spline(degree=3, smoothing=1e-9, knots={0: [1e-3, 0.01, 0.2, 0.21, 1]})},
        {"model": Spline(6, 2), "constraints": {"bowl": Convex(0)}},
    ],
    ids=lambda options: " ".join(map(str, [options["model"], *options]))[:70],
)
@mp.workdps(40)
def test_predictions_lie_in_a_model_s_enclosure(options, overhang):
    rng = np.random.default_rng(0)
    rows, is_encoded = rng.uniform(0, 3, (400, 2)), options.get("preprocessor") is ENCODED
    rows[:, 1] = rows[:, 1].round() if is_encoded else rows[:, 1]
    model = Regressor(None, **options).fit(rows, rows[:, 0] ** 2 + np.sin(4 * rows.prod(axis=1)))
    ends = rows[:, 0].min() - overhang, rows[:, 0].max() + overhang
    domain = Box({0: ends, 1: {0, 1, 2, 3} if is_encoded else (0.1, 2.9)})._to_domain(None)
    prover = model._result.encoder.prover(domain)
    form, one = prover.form(model._result.function), np.ones(1)
    parts = form, pieces_of(form, one), prover.readout, domain, one, IDENTITY
    center, radius, points = boxes(rng, domain, 120, -3)
    with np.errstate(all="ignore"):
        columns = columns_on(domain, center, radius)
        taylor = ErrorBound(formula_of(X), *parts, None)._predictions(columns).taylor
    for box, value in enumerate(model.predict(points).tolist()):
        assert abs(polynomial_at(taylor, columns, points, box) - value) <= taylor.error[box]
    assert taylor.error.min() < 1e-8
