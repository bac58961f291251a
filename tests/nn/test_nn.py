import copy
import io
import math
import pickle
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

from skeverywhere._core.dual_step import dual_step
from skeverywhere.nn import IndexedDataset, PointwiseConstraint

INF, NAN = math.inf, math.nan
STORED_STATE = Path(__file__).parents[1] / "fixtures" / "format1" / "constraint_state.pt"


def assert_values(actual, expected):
    assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype))


def random_batches(n_samples=20, n_batches=30):
    generator = torch.Generator().manual_seed(0)
    for _ in range(n_batches):
        index = torch.randint(n_samples, (8,), generator=generator)
        yield torch.rand(8, generator=generator) * index / 5, index


# Steps worked by hand


def test_fixed_step_value_and_gradient():
    constraint = PointwiseConstraint(4, 1.0, gamma=2.0, step_size=0.5)
    losses = torch.tensor([2.0, 9.0, 0.0], requires_grad=True)
    value = constraint(losses, [3, 0, 1])
    value.backward()
    assert_values(constraint.dual_coef, [2, 0, 0, 0.5])
    assert_values(value, (0.5 * 1 + 2 * 8) / 3)
    assert_values(losses.grad, [0.5 / 3, 2 / 3, 0])
    assert not any(buffer.requires_grad for buffer in constraint.buffers())

    constraint(torch.tensor([0.0]), [0])
    assert_values(constraint.dual_coef, [1.5, 0, 0, 0.5])


def test_auto_step_divides_by_the_larger_of_tolerance_and_running_mean():
    constraint = PointwiseConstraint(4, [1.0, 8.0, -5.0, 1.0])
    constraint(torch.tensor([3.0, 9.0]), [0, 1])  # The mean is 6.
    constraint(torch.tensor([-2.0, 2.0]), [2, 3])  # The mean of the epoch is 4.
    assert_values(constraint.dual_coef, [2 / 6, 1 / 8, 3 / 5, 1 / 4])
    constraint(torch.tensor([12.0]), [3])  # One row is a quarter of an epoch.
    assert_values(constraint.mean_loss, 0.75 * 4 + 0.25 * 12)


def test_dual_step_leaves_its_arguments_alone():
    arguments = torch.ones(2), torch.tensor([0.0, 5.0]), torch.tensor(1.0), 2.5, torch.tensor(2.0)
    before = copy.deepcopy(arguments)
    assert_values(dual_step(*arguments), [0.5, 2.5])
    assert_close(arguments, before)


def test_warmup_counts_rows():
    constraint = PointwiseConstraint(3, 1.0, step_size=1.0, warmup=4)
    for index in [0, 1, 2], [0]:
        assert constraint(torch.full((len(index),), 2.0), index) == 0
    constraint(torch.tensor([2.0]), [1])
    assert_values(constraint.dual_coef, [0, 1, 0])


@pytest.mark.parametrize("gamma, expected", [(0, 0), (INF, 99)])
def test_extreme_gamma(gamma, expected):
    constraint = PointwiseConstraint(1, 1.0, gamma, step_size=1.0)
    constraint(torch.tensor([100.0]), [0])
    assert_values(constraint.dual_coef, [expected])


@pytest.mark.parametrize("n_samples", [3, None])
def test_repeated_row_counts_as_its_worst(n_samples):
    constraint = PointwiseConstraint(n_samples, 1.0, step_size=1.0)
    losses = torch.tensor([0.0, 1.5, 3.0, 0.0], requires_grad=True)  # Row 2 is within on average.
    value = constraint(losses, [2, 0, 2, 2])
    value.backward()
    assert_values(constraint.dual_coef, [0.5, 0, 2][: n_samples or 0])
    assert_values(value, (3 * 2 * 2 + 0.5 * 0.5) / 4)
    assert_values(losses.grad, [0, 0.5 / 4, 3 * 2 / 4, 0])


def weights(constraint, losses, *args, **kwargs):
    losses = torch.tensor(losses, requires_grad=True)
    return torch.autograd.grad(constraint(losses, *args, **kwargs), losses)[0] * len(losses)


@pytest.mark.parametrize("n_samples", [4, None])
@pytest.mark.parametrize("update", [None, False], ids=["once", "again"])
def test_a_row_is_pushed_at_its_first_visit(n_samples, update):
    constraint, losses = PointwiseConstraint(n_samples, 1.0), [0.0, 1.0, 1.03125, 1.5]
    if update is False:
        weights(constraint, losses, range(4))
    assert_values(weights(constraint, losses, range(4), update=update), [0, 0, 50 / 32, 5])


def test_later_visits_have_the_multiplier_alone():
    constraint = PointwiseConstraint(4, 1.0, INF, warmup=2)
    assert_values(weights(constraint, [1.5, 0.5], [0, 1]), [0, 0])
    assert_values(weights(constraint, [1.5, 0.5], [0, 1]), [5, 0])
    assert_values(weights(constraint, [1.5, 1.5, 0.0], [0, 2, 3]), [1, 5, 0])


def test_a_stream_warms_up_and_resumes():
    whole, resumed = (PointwiseConstraint(None, 0.0, INF, warmup=2) for _ in "ab")
    assert_values(weights(whole, [1.0, 3.0]), [0, 0])
    resumed.load_state_dict(whole.state_dict())
    for constraint in whole, resumed:
        assert_values(weights(constraint, [2.0, 2.0]), [50, 50])


@pytest.mark.parametrize("n_samples", [2000, None])
def test_one_epoch_lowers_the_violations_on_new_rows(n_samples):
    X = torch.randn(4000, 2, generator=torch.Generator().manual_seed(0))

    def violation_rate(gamma):
        """Learn the first column, while no output may exceed 0.5."""
        weight, constraint = torch.zeros(3), PointwiseConstraint(n_samples, 0.5, gamma)
        optimizer = torch.optim.SGD([weight.requires_grad_()], lr=0.05)
        for index in torch.arange(2000).split(20):
            outputs = X[index] @ weight[:2] + weight[2]
            optimizer.zero_grad()
            ((outputs - X[index, 0]).square().mean() + constraint(outputs, index)).backward()
            optimizer.step()
        return (X[2000:] @ weight[:2] + weight[2] > 0.5).float().mean()

    assert violation_rate(5.0) < 0.5 * violation_rate(0.0)


@pytest.mark.parametrize("n_samples", [80, None])
@pytest.mark.parametrize("when", [0, 3])
@pytest.mark.parametrize("tolerance", [0.0, 1.0])
def test_a_spike_does_not_slow_later_steps(n_samples, when, tolerance):
    constraint = PointwiseConstraint(n_samples, tolerance, INF)
    losses = torch.full((10, 8), 2.0)
    losses[when, 0] = 1e9
    for batch in zip(losses, torch.arange(80).reshape(10, 8), strict=True):
        constraint(*batch)
    assert_values(constraint.mean_loss, 2 + (5 - 1) * 2 / 80)
    assert (constraint.dual_coef <= 5).all()


def test_the_scale_follows_a_lasting_rise():
    constraint = PointwiseConstraint(4, 0.0)
    for loss in [0.0, 1e-3, *[1e3] * 10]:
        constraint(torch.full((4,), loss), range(4))
    assert_values(constraint.mean_loss, 1e3)


@pytest.mark.parametrize("n_samples", [3, None])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_mask_takes_the_mean_over_a_rows_tokens(n_samples, dtype):
    constraint = PointwiseConstraint(n_samples, -1.0, step_size=0.5)
    losses = torch.tensor([[1.0, 5.0, NAN], [1.0, INF, 9.0], [7.0, 7.0, 7.0]], requires_grad=True)
    mask = torch.tensor([[1, 1, 0], [1, 0, 0], [0, 0, 0]]).to(dtype)
    value = constraint(losses, range(3), mask=mask)
    value.backward()
    assert_values(value, (2 * 4 + 1 * 2) / 3)
    assert_values(3 * losses.grad, [[1, 1, 0], [1, 0, 0], [0, 0, 0]])
    assert_values(constraint.dual_coef, [2, 1, 0][: n_samples or 0])
    with pytest.raises(ValueError, match="Shift the mask"):
        constraint(losses[:, 1:], range(3), mask=mask)


def test_gamma_and_tolerance_can_be_assigned():
    constraint = PointwiseConstraint(3, 1.0, step_size=1.0)
    constraint(torch.full((3,), 4.0), range(3))
    constraint.gamma, constraint.tolerance = 2, [4.5, 0.0, INF]
    assert_values(constraint.dual_coef, [2, 2, 0])
    constraint.double()(torch.full((3,), 4.0), range(3))
    assert_values(constraint.dual_coef, [1.5, 2, 0])
    for name in "gamma", "tolerance":
        with pytest.raises(ValueError, match=f"^{name}"):
            setattr(constraint, name, NAN)
    constraint.gamma, constraint.tolerance = INF, 0
    assert_values(weights(constraint, [4.0] * 3, range(3)), [5.5, 6, 4])
    assert "tolerance" not in constraint.state_dict()


@pytest.mark.parametrize("n_samples", [4, None])
def test_stats_describe_the_last_update(n_samples):
    constraint = PointwiseConstraint(n_samples, 1.0, gamma=2.0, step_size=1.0)
    assert set(constraint.stats().values()) == {0.0}
    constraint(torch.tensor([0.0, 1.0, 2.0, 5.0]), range(4))
    constraint(torch.zeros(4), range(4), update=False)
    assert constraint.stats() == {
        "violation_rate": 0.5,
        "max_violation": 4,
        "mean_multiplier": 0.75,
        "saturated_rate": 0.25,
        "mean_loss": 2,
        "rows_seen": 4,
    }
    assert {type(value) for value in constraint.stats().values()} == {float}


def test_only_a_stream_goes_without_an_index_or_with_one_tolerance():
    with pytest.raises(ValueError, match="n_samples=None"):
        PointwiseConstraint(2, 1.0)(torch.ones(2))
    with pytest.raises(ValueError, match="one number for a stream"):
        PointwiseConstraint(None, [1.0, 2.0])
    with pytest.raises(ValueError, match='reduction="none"'):
        PointwiseConstraint(None, 1.0)(torch.ones(()))


def test_solver_step_is_the_public_step_and_returns_a_copy():
    public, lean = PointwiseConstraint(20, 1.0), PointwiseConstraint(20, 1.0)
    for losses, _ in random_batches():
        index = torch.arange(3, 11)
        public(losses, index)
        multipliers = lean._step(losses.requires_grad_(), index)
        assert not multipliers.requires_grad
        assert torch.equal(multipliers, public.dual_coef[index])
        multipliers.add_(1)
    assert public.dual_coef.any()


# Scale and precision


@pytest.mark.parametrize("factor", [1e-16, 1e-3, 1e24])
@pytest.mark.parametrize("tolerance", [0.0, 1.0, np.linspace(-0.5, 3, 20)])
def test_unit_of_the_loss_does_not_matter(factor, tolerance):
    plain, scaled = PointwiseConstraint(20, tolerance), PointwiseConstraint(20, tolerance * factor)
    for losses, index in random_batches():
        plain(losses, index)
        assert scaled(losses * factor, index).isfinite()
    assert ((plain.dual_coef > 0) & (plain.dual_coef < 5)).any()
    assert_close(scaled.dual_coef, plain.dual_coef)


def test_zero_loss_and_zero_tolerance():
    constraint = PointwiseConstraint(2, 0.0)
    assert constraint(torch.zeros(2), [0, 1]) == 0
    assert_values(constraint.dual_coef, [0, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gamma", [0.1, 0.7, 1e-6, 1e12])
def test_clip_rounds_down(gamma, dtype):
    constraint = PointwiseConstraint(1, 0.0, gamma, step_size=1.0, dtype=dtype).half()
    constraint(torch.tensor([1e20]), [0])
    assert gamma * (1 - torch.finfo(dtype).eps) <= constraint.dual_coef.item() <= gamma


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_multipliers_ignore_casts_and_autocast(dtype):
    constraint = PointwiseConstraint(1, 1.0, step_size=1e-4)
    constraint.dual_coef.fill_(1.0001)
    torch.nn.Sequential(constraint).to(dtype).type(dtype)
    losses = torch.tensor([2.0], dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        constraint(losses, [0]).backward()
    assert_close(constraint.dual_coef, torch.tensor([1.0002]))
    assert_values(losses.grad, [1.0002])


@pytest.mark.parametrize("tolerance", [1.0, np.ones(3)])
def test_follows_the_device_and_never_reads_from_it(tolerance):
    # Meta tensors hold no data, so anything that would wait for a GPU raises.
    constraint = PointwiseConstraint(3, tolerance).to("meta", torch.float16)
    assert constraint(torch.ones(3, device="meta"), [0, 2, 2]).is_meta
    assert all(buffer.is_meta for buffer in constraint.buffers())
    assert constraint.dual_coef.dtype == torch.float32
    assert "n_samples=3" in repr(constraint)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler's own, which it hides.
@pytest.mark.parametrize("nested", [False, True])
def test_compiles_once(nested):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    eager, inner = (PointwiseConstraint(20, np.linspace(0, 2, 20), warmup=30) for _ in "ab")

    def objective(losses, index):
        for constraint in [inner]:  # The compiler gives up on a frame that breaks in a loop.
            return constraint(losses.abs(), index)

    counter, n_frames = CompileCounter(), []
    compiled = torch.compile(objective if nested else inner, backend=counter)
    for losses, index in random_batches(n_batches=8):
        losses.requires_grad_()
        values = compiled(losses, index), eager(losses.abs(), index)
        assert_close(*values)
        assert_close(*(torch.autograd.grad(value, losses)[0] * losses for value in values))
        n_frames.append(counter.frame_count)
    assert n_frames[0] == n_frames[-1]
    assert_close(inner.state_dict(), eager.state_dict())


def test_needs_no_float64():
    class RefuseFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    constraint = PointwiseConstraint(3, np.ones(3))
    with RefuseFloat64():
        constraint.load_state_dict(constraint.to("cpu").state_dict())
        assert constraint(torch.full((2,), 2.0), [0, 0]) == 5


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_gpu_matches_cpu():
    device = torch.accelerator.current_accelerator()
    on_cpu = PointwiseConstraint(20, np.linspace(0, 2, 20))
    on_gpu = copy.deepcopy(on_cpu).to(device)
    for losses, index in random_batches():
        assert_close(on_gpu(losses.to(device), index).cpu(), on_cpu(losses, index))
    assert_close(on_gpu.dual_coef.cpu(), on_cpu.dual_coef)


# Values that are not finite


@pytest.mark.parametrize("step_size", ["auto", 1.0])
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_non_finite_loss_skips_its_row_and_reaches_the_value(bad, step_size):
    constraint = PointwiseConstraint(2, 1.0, step_size=step_size)
    constraint(torch.tensor([2.0, 2.0]), [0, 1])
    step = constraint.dual_coef[0].item()
    assert not constraint(torch.tensor([bad, 2.0]), [0, 1]).isfinite()
    assert not constraint(torch.tensor([bad, bad]), [0, 1]).isfinite()
    assert_values(constraint.dual_coef, [step, 2 * step])
    assert constraint.mean_loss == 2


def test_grad_scaler_skips_an_overflowing_batch():
    weight = torch.nn.Parameter(torch.ones(()))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu")
    constraint = PointwiseConstraint(2, 0.5)
    scaler.scale(constraint((weight * torch.tensor([1.0, INF])) ** 2, [0, 1])).backward()
    scaler.step(optimizer)
    assert weight == 1
    assert constraint.dual_coef[0] > 0 == constraint.dual_coef[1]


@pytest.mark.parametrize("step_size", ["auto", 0.5])
@pytest.mark.parametrize("tolerance, multipliers", [([INF, 1.0], [0, 0.5]), (INF, [0, 0])])
def test_infinite_tolerance_frees_a_row(tolerance, multipliers, step_size):
    constraint = PointwiseConstraint(2, tolerance, step_size=step_size)
    losses = torch.tensor([2.0, 2.0], requires_grad=True)
    value = constraint(losses, [0, 1])
    value.backward()
    assert_values(constraint.dual_coef, multipliers)
    pushed = [0, 5 if step_size == "auto" and multipliers[1] else multipliers[1]]
    assert_values(value, pushed[1] / 2)
    assert_values(2 * losses.grad, pushed)


# When it updates


@pytest.mark.parametrize(
    "training, update, steps",
    [(True, None, 1), (False, None, 0), (True, False, 0), (False, True, 1)],
)
def test_update_overrides_the_mode(training, update, steps):
    constraint = PointwiseConstraint(1, 1.0).train(training)
    constraint(torch.tensor([2.0]), [0], update=update)
    assert constraint.rows_seen == steps
    assert constraint.mean_loss == 2 * steps
    assert constraint.dual_coef == 0.5 * steps


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("update, steps", [(None, 0), (True, 1)])
def test_an_evaluation_that_forgets_eval_changes_nothing(context, update, steps):
    constraint = PointwiseConstraint(1, 1.0)
    with context():
        constraint(torch.tensor([2.0]), [0], update=update)
    assert constraint.rows_seen == constraint.n_visits == steps
    assert (constraint.mean_loss, constraint.dual_coef) == (2 * steps, 0.5 * steps)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_steps_once(use_reentrant):
    constraint = PointwiseConstraint(2, 1.0, step_size=0.1)
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    constraint(x.detach() ** 2, [0, 1])
    checkpoint(
        lambda x: constraint(x**2, [0, 1], update=False), x, use_reentrant=use_reentrant
    ).backward()
    assert_values(constraint.dual_coef, [0.3, 0.8])
    assert_values(x.grad, [0.3 * 2, 0.8 * 3])


def test_a_later_step_does_not_change_an_earlier_gradient():
    constraint = PointwiseConstraint(1, 1.0, step_size=1.0)
    losses = torch.tensor([2.0], requires_grad=True)
    (constraint(losses, [0]) + constraint(losses, [0])).backward()
    assert losses.grad == 1 + 2


def test_empty_batch_changes_nothing():
    constraint = PointwiseConstraint(2, [1.0, 2.0])
    assert constraint(torch.zeros(0), []) == 0
    assert constraint.rows_seen == constraint.mean_loss == 0


# Whole problems


@pytest.fixture(scope="module")
def line():
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(32), rng.uniform(-1, 1, 32)]
    return X, X @ [1.0, 2.0] + rng.exponential(size=32)


def test_minibatches_reach_the_clipped_optimum(line):
    X, y = line
    tolerance, coef = np.linspace(0.5, 1.5, 32), cp.Variable(2)

    def objective(coef):
        losses = cp.square(X @ coef - y)
        return cp.mean(losses + 5 * cp.pos(losses - tolerance))

    optimum = cp.Problem(cp.Minimize(objective(coef))).solve(cp.CLARABEL)
    assert objective(np.linalg.lstsq(X, y, rcond=None)[0]).value > 1.05 * optimum

    dataset = IndexedDataset(TensorDataset(torch.tensor(X), torch.tensor(y)))
    loader = DataLoader(dataset, 16, shuffle=True, generator=torch.Generator().manual_seed(0))
    weight = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    constraint = PointwiseConstraint(32, tolerance, gamma=5.0)
    for _ in range(150):
        for (inputs, targets), index in loader:
            losses = (inputs @ weight - targets) ** 2
            optimizer.zero_grad()
            (losses.mean() + constraint(losses, index)).backward()
            optimizer.step()
        schedule.step()
    assert objective(weight.detach().numpy()).value == pytest.approx(optimum, rel=1e-3)


def test_two_hard_constraints_reach_the_exact_multipliers():
    # min mean (x − t)² with x ≤ 1 and −x ≤ 2: x = clip(t), and λ = 2·|t − x|.
    target, index = torch.tensor([3.0, 0.0, -2.5]), torch.arange(3)
    x = torch.zeros(3, requires_grad=True)
    upper, lower = PointwiseConstraint(3, 1.0, INF), PointwiseConstraint(3, 2.0, INF)
    optimizer = torch.optim.SGD([x], lr=1.0)
    for _ in range(80):
        optimizer.zero_grad()
        (((x - target) ** 2).mean() + upper(x, index) + lower(-x, index)).backward()
        optimizer.step()
    assert x.tolist() == pytest.approx([1, 0, -2], abs=1e-4)
    assert upper.dual_coef.tolist() == pytest.approx([4, 0, 0], abs=1e-4)
    assert lower.dual_coef.tolist() == pytest.approx([0, 0, 1], abs=1e-4)


# Stored state


@pytest.mark.parametrize("stop", [2, 15], ids=["during warm-up", "after it"])
def test_resuming_gives_the_same_result(stop):
    whole, resumed = (torch.nn.Sequential(PointwiseConstraint(20, 1.0, warmup=40)) for _ in "ab")
    batches = list(random_batches())
    for batch in batches[:stop]:
        whole[0](*batch)
    file = io.BytesIO()
    torch.save(whole.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    unpickled = pickle.loads(pickle.dumps(whole))
    for batch in batches[stop:]:
        assert whole[0](*batch) == resumed[0](*batch) == unpickled[0](*batch)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("way", ["load", "assign", "reset"])
def test_the_tolerance_survives_deferred_initialization(way, device):
    tolerance = np.r_[np.linspace(0, 2, 19), INF]
    expected = PointwiseConstraint(20, tolerance)
    with torch.device(device):
        model = torch.nn.Sequential(PointwiseConstraint(20, tolerance))
    if way != "assign":
        model.to_empty(device="cpu")
    if way == "reset":
        model[0].reset_parameters()
    else:
        expected(*next(random_batches()))
        model[0].load_state_dict(copy.deepcopy(expected.state_dict()), assign=way == "assign")
    for batch in random_batches(n_batches=5):
        assert model[0](*batch) == expected(*batch)
    assert_close(model[0].state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_format_1_loads():
    # Saved after one call of PointwiseConstraint(4, 1.0) on losses [0, 2, 3, 3].
    constraint = PointwiseConstraint(4, 1.0)
    constraint.load_state_dict(torch.load(STORED_STATE, weights_only=True))
    assert_values(constraint.dual_coef, [0, 0.5, 1, 1])
    assert (constraint.mean_loss, constraint.rows_seen) == (2, 4)
    assert_values(weights(constraint, [3.0] * 4, range(4)), constraint.dual_coef)  # No new push.


def test_loaded_multipliers_respect_the_new_parameters():
    constraint = PointwiseConstraint(4, [1.0, 1.0, 1.0, INF], gamma=0.75)
    constraint.load_state_dict(torch.load(STORED_STATE, weights_only=True))
    assert_values(constraint.dual_coef, [0, 0.5, 0.75, 0])


def test_newer_format_is_refused_before_anything_loads():
    state = torch.load(STORED_STATE, weights_only=True) | {"format_version": torch.tensor(2)}
    model = torch.nn.Sequential(PointwiseConstraint(4, 1.0))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        model.load_state_dict({f"0.{key}": value for key, value in state.items()}, strict=False)
    assert not model[0].dual_coef.any()


# Input


@pytest.mark.parametrize(
    "name, value",
    [
        *[("n_samples", value) for value in (0, 3.0, "all")],
        *[("tolerance", value) for value in (NAN, -INF, "auto", None, [1, 2], [[1]] * 3, 1e39)],
        *[("gamma", value) for value in (-1, NAN, "5")],
        *[("step_size", value) for value in (0, NAN, INF, "fast")],
        *[("warmup", value) for value in (-1, 0.5)],
        ("dtype", torch.float16),
    ],
)
def test_bad_parameter(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        PointwiseConstraint(**{"n_samples": 3, "tolerance": 1.0, name: value})


@pytest.mark.parametrize(
    "losses, index, error, message",
    [
        (torch.ones(2, 1), [0, 1], ValueError, "shape"),
        (torch.ones(2), [[0], [1]], ValueError, "shape"),
        (torch.ones(2, 1), [[0], [1]], ValueError, "shape"),
        (torch.ones(2), [0], ValueError, "shape"),
        (torch.ones(()), [0, 1], ValueError, 'reduction="none"'),
        (torch.ones(2), [0, -1], IndexError, r"\[0, 3\)"),
        (torch.ones(2), [0, 3], IndexError, r"\[0, 3\)"),
        (torch.ones(2), [0.0, 1.0], TypeError, "integer"),
        (torch.ones(2), [True, False], TypeError, "integer"),
        (np.ones(2), [0, 1], TypeError, "Tensor"),
        (torch.ones(2, device="meta"), [0, 1], ValueError, r"constraint\.to"),
    ],
)
def test_bad_batch_changes_nothing(losses, index, error, message):
    constraint = PointwiseConstraint(3, 0.5)
    with pytest.raises(error, match=message):
        constraint(losses, index)
    assert constraint.rows_seen == 0


@pytest.mark.parametrize(
    "index",
    [np.arange(3)[::-2], torch.tensor([2, 0], dtype=torch.uint8), torch.tensor([2, 1, 0])[::2]],
)
def test_index_containers(index):
    constraint = PointwiseConstraint(3, np.broadcast_to(1, 3), step_size=1.0)
    constraint(torch.tensor([2.0, 3.0]), index)
    assert_values(constraint.dual_coef, [2, 0, 1])


def test_tolerance_is_copied():
    tolerance = torch.ones(2, dtype=torch.float64, requires_grad=True)
    constraint = PointwiseConstraint(2, tolerance, dtype=torch.float64)
    tolerance.data.fill_(9)
    assert constraint(torch.full((2,), 2.0), [0, 1]) == 5


def test_indexed_dataset_yields_positions_under_shuffling():
    dataset = IndexedDataset(10 * torch.arange(7))
    loader = DataLoader(dataset, 7, shuffle=True, generator=torch.Generator().manual_seed(0))
    [(rows, index)] = loader
    assert torch.equal(rows, 10 * index)
    assert index.tolist() != sorted(index.tolist()) == list(range(7))


def test_indexed_dataset_adds_an_entry_to_dicts():
    rows = [{"x": 5}, {"x": 7}]
    assert IndexedDataset(rows)[1] == ({"x": 7}, 1)
    [batch] = DataLoader(IndexedDataset(rows, key="row"), 2, sampler=[1, 0])
    assert {key: values.tolist() for key, values in batch.items()} == {"x": [7, 5], "row": [1, 0]}
    assert rows == [{"x": 5}, {"x": 7}]
    with pytest.raises(ValueError, match="already have an entry 'x'"):
        IndexedDataset(rows, key="x")[0]
    with pytest.raises(TypeError, match="rows that are dicts"):
        IndexedDataset([(1, 2)], key="row")[0]


@pytest.mark.parametrize("stream", [ChainDataset([]), iter([1, 2])])
def test_indexed_dataset_refuses_streams(stream):
    with pytest.raises(TypeError, match="length"):
        IndexedDataset(stream)
