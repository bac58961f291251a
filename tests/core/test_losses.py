"""One set of properties over every loss."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from skeverywhere._core.losses import base, deviance, logits, residual

N = 200


def real(n_outputs):
    return lambda generator: torch.randn(N, n_outputs, generator=generator, dtype=torch.float64)


def signs(generator):
    return real(1)(generator).sign()


def positive(generator):
    return real(1)(generator).exp()


def counts(generator):
    return positive(generator).floor()


def one_hot(generator):
    return torch.eye(4, dtype=torch.float64)[real(4)(generator).argmax(dim=1)]


def probabilities(n_classes):
    def draw(generator):
        p = real(n_classes)(generator).softmax(dim=1)
        p[0] = torch.eye(n_classes)[0]  # Trees give zeros.
        return p

    return draw


# A loss, its number of outputs, and its targets.
LOSSES = [
    (residual.SquaredError(), 1, real(1)),
    (residual.SquaredError(), 3, real(3)),
    (residual.SquaredTargetError(1), 3, real(3)),
    (residual.AbsoluteTargetError(1, 3), 3, real(3)),
    (residual.LogitDistance(), 4, real(4)),
    *[(residual.HuberError(0.7, side), 1, real(1)) for side in residual.SIGNS],
    *[(residual.SquaredError().on_side(side), 1, real(1)) for side in ("over", "under")],
    *[(residual.AbsoluteError(side), 1, real(1)) for side in residual.SIGNS],
    *[(residual.PinballLoss(0.9, side), 1, real(1)) for side in residual.SIGNS],
    *[(deviance.PoissonDeviance(side), 1, counts) for side in residual.SIGNS],
    *[(deviance.GammaDeviance(side), 1, positive) for side in residual.SIGNS],
    (deviance.LogError("over"), 1, real(1)),
    (logits.BinaryLogLoss(), 1, signs),
    (logits.MultinomialLogLoss(), 4, one_hot),
    (logits.BinaryDivergence(), 1, probabilities(2)),
    (logits.MultinomialDivergence(), 4, probabilities(4)),
    (logits.ReverseDivergence(), 1, probabilities(2)),
    (logits.ReverseDivergence(), 4, probabilities(4)),
    (logits.Shortfall(2.5), 1, signs),
    (logits.RivalLead(), 4, one_hot),
]


def over(kind=base.RowLoss, convex=False):
    chosen = [e for e in LOSSES if isinstance(e[0], kind) and (e[0].convex or not convex)]
    return pytest.mark.parametrize("case", chosen, ids=lambda e: f"{e[0]}-{e[1]}", indirect=True)


@pytest.fixture
def case(request):
    """A loss, its targets, and a function that draws outputs."""
    loss, n_outputs, targets = request.param
    generator = torch.Generator().manual_seed(0)
    return loss, targets(generator), lambda size=2.0: size * real(n_outputs)(generator)


def dot(a, b):
    return (a * b).sum(dim=1)


def test_every_loss_is_covered():
    defined = {
        kind
        for module in (deviance, logits, residual)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, base.RowLoss) and not inspect.isabstract(kind)
    }
    assert defined == {type(loss) for loss, _, _ in LOSSES}


@over()
def test_the_threshold_is_the_loss_at_the_tolerance(case):
    loss, target, draw = case
    z, tolerance = draw(), draw()[:, 0].abs()
    value, error = loss.value(z, target), loss.error(z, target)
    assert value.shape == error.shape == (N,)
    beyond = torch.zeros(N, dtype=torch.bool)
    for side in loss.sides():
        counted = side.error(z, target) > 0
        assert_close(side.row_threshold(error, target)[counted], value[counted])
        beyond |= side.value(z, target) > side.row_threshold(tolerance, target)
        assert side.row_threshold(torch.full_like(error, torch.inf), target).isposinf().all()
    assert torch.equal(beyond, error > tolerance)


@over(deviance.Deviance)
def test_a_bound_on_a_mean_is_linear_in_its_log(case):
    loss, target, draw = case
    z, tolerance = draw(), draw()[:, 0].abs()
    for side in loss.sides():
        line = side.straightened(tolerance, target)
        excess = line.loss.value(z, line.target) - line.tolerance
        assert torch.equal(excess > 0, side.error(z, target) > tolerance)
        edge, bounded = z - residual.SIGNS[side.side][0] * excess[:, None], excess.isfinite()
        assert_close(side.steepness(edge, target)[bounded, 0], line.slope[bounded])


@over()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_autograd_stays_finite_far_out(case, dtype):
    loss, target, draw = case
    z = draw(20.0 if isinstance(loss, deviance.Deviance) else 1e3).to(dtype).requires_grad_()
    value = loss.value(z, target.to(dtype))
    value.sum().backward()
    assert value.dtype == dtype
    assert value.isfinite().all()
    assert z.grad.isfinite().all()


@over(convex=True)
def test_convexity(case):
    loss, target, draw = case
    a, b = draw(), draw()
    chord = (loss.value(a, target) + loss.value(b, target)) / 2
    assert (loss.value((a + b) / 2, target) <= chord + 1e-12).all()


@over(base.SmoothLoss)
def test_derivatives_match_finite_differences(case):
    loss, target, draw = case
    z, direction, step = draw(), draw(1.0), 1e-6
    if isinstance(loss, residual.LogitDistance):  # The solver moves logits only along contrasts.
        direction -= direction.mean(dim=1, keepdim=True)
    here, ahead, behind = (loss.expand(z + t * direction, target) for t in (0, step, -step))
    close = {"rtol": 1e-6, "atol": 1e-7}
    assert_close(here.value[:, 0], loss.value(z, target))
    slope = (ahead.value - behind.value)[:, 0] / (2 * step)
    assert_close(dot(here.gradient, direction), slope, **close)
    bend = (ahead.gradient - behind.gradient) / (2 * step)
    assert_close(here.curvature.times(direction), bend, **close)
    for k, unit in enumerate(torch.eye(z.shape[1], dtype=z.dtype)):
        column = here.curvature.times(unit.expand_as(z))
        assert_close(here.curvature.diagonal().expand_as(z)[:, k], column[:, k])


@over(base.SmoothLoss)
@pytest.mark.parametrize("spread", [2.0, 40.0])
@pytest.mark.parametrize("size", [0.0, 1e-3, 0.3, 5.0])
def test_a_tilted_tangent_stays_under_the_loss(case, spread, size):
    loss, target, draw = case
    z, wanted = draw(spread), draw(size)
    if isinstance(loss, residual.LogitDistance | logits.MultinomialLogLoss):  # Contrasts only.
        wanted -= wanted.mean(dim=1, keepdim=True)
    here = loss.expand(z, target)
    change, drop = loss.fenchel_gap(z, target, wanted.clone())
    assert (drop >= -1e-14).all()
    for distance in (1e-3, 0.1, 1.0, 10.0, 1e3):
        for _ in range(5):
            move = draw(distance)
            line = (here.value - drop)[:, 0] + dot(here.gradient + change, move)
            value = loss.value(z + move, target)
            assert (line <= value + 1e-12 * (1 + distance + value)).all()


@over(base.SmoothLoss)
def test_a_tilted_tangent_touches_the_loss(case):
    loss, target, draw = case
    z, there = draw(), draw()
    here, other = loss.expand(z, target), loss.expand(there, target)
    change, drop = loss.fenchel_gap(z, target, other.gradient - here.gradient)
    assert_close(here.gradient + change, other.gradient)
    assert_close((here.value - drop)[:, 0] + dot(other.gradient, there - z), other.value[:, 0])


@over(base.PolyhedralLoss)
def test_pieces_are_affine_and_slope_is_the_adjoint(case):
    loss, target, draw = case
    z, move = draw(), draw()
    pieces = loss.pieces(z, target)
    real_piece = pieces > -base.FAR
    change = loss.linear(move, target)
    assert_close((loss.pieces(z + move, target) - pieces)[real_piece], change[real_piece])
    mixture = pieces.cos().abs() * real_piece
    assert_close(dot(loss.slope(mixture, target), move), dot(mixture, change))
