"""
The cost of a constrained network
=================================

Time a constrained network fit against a plain torch loop and against Cooper.

All train a 64×64 perceptron on batches of 128 with fused Adam, in turn, in one process::

    python examples/benchmarks/network_speed.py [--device cuda] [--cpu-time]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import cooper
import numpy as np
import torch
from sklearn.datasets import make_friedman1
from sklearn.preprocessing import scale

from skeverywhere import PointwiseConstrainedRegressor

N_ROWS, N_EPOCHS, BATCH_SIZE = 12_800, 20, 128
TOLERANCE, GAMMA, ALPHA, LEARNING_RATE = 0.35, 5.0, 1e-4, 3e-3

Predictor = Callable[[], np.ndarray]


class Loop:
    """The parts that the two hand-written loops share."""

    def __init__(self, X: np.ndarray, y: np.ndarray, device: str) -> None:
        torch.manual_seed(0)
        self.X, self.y = (torch.tensor(a, dtype=torch.float32, device=device) for a in (X, y))
        self.network = torch.nn.Sequential(
            torch.nn.Linear(X.shape[1], 64),
            torch.nn.ReLU(),
            torch.nn.Linear(64, 64),
            torch.nn.ReLU(),
            torch.nn.Linear(64, 1),
        ).to(device)
        self.optimizer = torch.optim.Adam(
            self.network.parameters(), LEARNING_RATE, weight_decay=ALPHA, fused=True
        )

    def batches(self, n_epochs: int):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, n_epochs)
        for _ in range(n_epochs):
            yield from torch.randperm(len(self.X), device=self.X.device).split(BATCH_SIZE)
            schedule.step()

    def predict(self) -> np.ndarray:
        return self.network(self.X)[:, 0].numpy(force=True)


def plain(X: np.ndarray, y: np.ndarray, device: str) -> Predictor:
    loop = Loop(X, y, device)
    for index in loop.batches(N_EPOCHS):
        loss = torch.nn.functional.mse_loss(loop.network(loop.X[index])[:, 0], loop.y[index])
        loop.optimizer.zero_grad()
        loss.backward()
        loop.optimizer.step()
    return loop.predict


class ClippedMultiplier(cooper.multipliers.IndexedMultiplier):
    @torch.no_grad()
    def post_step_(self) -> None:
        self.weight.clamp_(0, GAMMA)


class BoundedErrors(cooper.ConstrainedMinimizationProblem):
    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.loop = loop
        self.bound = cooper.Constraint(
            constraint_type=cooper.ConstraintType.INEQUALITY,
            multiplier=ClippedMultiplier(num_constraints=len(loop.X), device=loop.X.device),
        )

    def compute_cmp_state(self, index: torch.Tensor) -> cooper.CMPState:
        losses = (self.loop.network(self.loop.X[index])[:, 0] - self.loop.y[index]).square()
        excess = losses - TOLERANCE**2
        state = cooper.ConstraintState(
            violation=excess / len(index), strict_violation=excess, constraint_features=index
        )
        return cooper.CMPState(loss=losses.mean(), observed_constraints={self.bound: state})


def with_cooper(X: np.ndarray, y: np.ndarray, device: str) -> Predictor:
    loop = Loop(X, y, device)
    problem = BoundedErrors(loop)
    # The step that "auto" settles on.
    ascent = torch.optim.SGD(problem.dual_parameters(), lr=TOLERANCE**-2, maximize=True)
    optimizer = cooper.optim.AlternatingDualPrimalOptimizer(
        cmp=problem, primal_optimizers=loop.optimizer, dual_optimizers=ascent
    )
    for index in loop.batches(N_EPOCHS):
        optimizer.roll(compute_cmp_state_kwargs={"index": index})
    return loop.predict


def ours(X: np.ndarray, y: np.ndarray, device: str, auto: bool = False) -> Predictor:
    # "auto" trains twice, so each part gets half of the epochs.
    tolerance, n_epochs = ("auto", N_EPOCHS // 2) if auto else (TOLERANCE, N_EPOCHS)
    model = PointwiseConstrainedRegressor(
        tolerance, GAMMA, model="mlp", alpha=ALPHA, max_iter=n_epochs, device=device, random_state=0
    ).fit(X, y)
    return lambda: model.predict(X)


def objective(errors: np.ndarray) -> float:
    return float(np.mean(errors**2 + GAMMA * np.maximum(errors**2 - TOLERANCE**2, 0)))


def main(
    device: str = "cpu", n_repeats: int = 7, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Print and return the median seconds of each way to train."""
    X, y = map(scale, make_friedman1(N_ROWS, n_features=20, noise=1.0, random_state=0))
    contenders = {
        "plain loop": plain,
        "skeverywhere": ours,
        "skeverywhere, auto": lambda *data: ours(*data, auto=True),
        "Cooper": with_cooper,
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    objectives = {}
    for _ in range(n_repeats + 1):
        for name, train in contenders.items():
            start = clock()
            predict = train(X, y, device)
            if torch.device(device).type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(clock() - start)
            objectives[name] = objective(predict() - y)

    # The first round pays for imports and warm-up.
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    print(f"{N_ROWS:,}×{X.shape[1]}, {N_EPOCHS} epochs in all, on {device}")
    for name, seconds in medians.items():
        ratio = seconds / medians["plain loop"]
        print(f"{name:20}{seconds:7.2f} s{ratio:7.2f}× plain   objective {objectives[name]:.4f}")
    print(f"Cooper takes {medians['Cooper'] / medians['skeverywhere']:.2f}× our time")
    if objectives["skeverywhere"] > min(objectives["plain loop"], 1.05 * objectives["Cooper"]):
        raise RuntimeError("Our objective is worse than a rival's, so the times do not compare.")
    return medians


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    arguments = parser.parse_args()
    main(arguments.device, clock=time.process_time if arguments.cpu_time else time.perf_counter)
