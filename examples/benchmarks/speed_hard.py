"""
The cost of hard bounds
=======================

The rows of ``speed.py`` that time hard fits beside DAQP and PIQP, the smallest tolerance beside
HiGHS, and constraints on rows and on the domain.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from scipy.optimize import linprog
from timing import ALPHA, GAMMA, extra_megabytes, make_data, medians, ours

import skeverywhere as sk


def quadratic_program(X, y, tolerance):
    """Return H, f, A and the limits of Aθ, for the objective θᵀHθ/2 + fᵀθ of a hard fit."""
    A = np.column_stack([X, np.ones(len(X))])
    H = 2 * A.T @ A / len(X) + ALPHA * np.diag([1.0] * X.shape[1] + [0.0])
    return H, -2 * y @ A / len(X), A, y - tolerance, y + tolerance


def with_daqp(*problem):
    import daqp

    H, f, A, lower, upper = quadratic_program(*problem)
    return daqp.solve(H, f, A, upper, lower)[0]


def with_piqp(*problem):
    import piqp

    H, f, A, lower, upper = quadratic_program(*problem)
    solver = piqp.DenseSolver()
    solver.setup(np.asfortranarray(H), f, G=np.asfortranarray(A), h_l=lower, h_u=upper)
    solver.solve()
    return solver.result.x


def hard(device):
    for shape in (1000, 20), (10_000, 50), (100_000, 50):
        _against_quadratic_solvers(*make_data(*shape), device)


def _against_quadratic_solvers(X, y, device):
    """Ask for a worst error half way from the least possible to that of an ordinary fit."""
    model = ours(0, device, tolerance=None, gamma=np.inf, alpha=ALPHA)
    worst = np.abs(model.fit(X, y).predict(X) - y).max()
    tolerance = (sk.smallest_tolerance(model, X, y) + worst) / 2
    model.set_params(tolerance=tolerance)
    we, least, daqp = medians(
        lambda: model.fit(X, y),
        lambda: sk.smallest_tolerance(model, X, y),
        lambda: with_daqp(X, y, tolerance),
        n_repeats=7,
    )
    (piqp,) = medians(lambda: with_piqp(X, y, tolerance), n_repeats=3)
    if model.certificate_.status != "optimal":
        raise RuntimeError(str(model.certificate_))
    for solve in with_daqp, with_piqp:
        np.testing.assert_allclose(solve(X, y, tolerance)[:-1], model.coef_, atol=1e-4)
    print(
        f"hard, {len(X):,}x{X.shape[1]}: {1000 * we:.1f} ms; {we / daqp:.2f}x DAQP; "
        f"{we / piqp:.2f}x PIQP; the smallest tolerance takes {least / we:.1f} such fits"
    )


def smallest(device):
    """A polynomial of degree 4 in 6 columns, which has 209 terms and a constant."""
    points = np.random.default_rng(0).uniform(-1, 1, (2048, 6))
    powers = [power for power in np.ndindex((5,) * 6) if 0 < sum(power) <= 4]
    X = chebvander(points, 4)[:, np.arange(6), powers].prod(axis=2)
    y, found = 1 / (2 + points.mean(axis=1) + points[:, 0] * points[:, 1] / 2), {}

    def with_highs():
        A, ones = np.column_stack([X, np.ones(len(X))]), np.ones((len(X), 1))
        cost, matrix = np.r_[np.zeros(A.shape[1]), 1], np.block([[A, -ones], [-A, -ones]])
        found["HiGHS"] = linprog(cost, matrix, np.r_[y, -y], bounds=(None, None)).fun

    we, they = medians(
        lambda: found.update(ours=sk.smallest_tolerance(ours(0, device), X, y)),
        with_highs,
        n_repeats=3,
    )
    print(
        f"smallest tolerance, 2,048x209: {we:.2f} s; HiGHS {they:.2f} s; {we / they:.3f}x; "
        f"it differs by {found['HiGHS'] / found['ours'] - 1:+.0e}"
    )


def _fifty_shifts(device):
    X, y = make_data(100_000, 50)
    rising = {"up": sk.Monotonic([sk.Shift(column, 0.1) for column in range(50)])}
    model, free = ours(0, device, gamma=GAMMA, constraints=rising), ours(0, device)
    model.fit(X[:1000], y[:1000])  # Load the libraries' own code.
    extra = extra_megabytes(lambda: model.fit(X, y))
    we, they = medians(lambda: model.fit(X, y), lambda: free.fit(X, y), n_repeats=3)
    return (
        f"50 Shifts, 100,000x50: {we:.2f} s, {model.certificate_.status}; {we / they:.1f}x the fit "
        f"without them; extra peak {extra:.0f} MB, {extra * 1e6 / X.nbytes:.1f} of X"
    )


def shifts(device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(_fifty_shifts, device).result())


def spline(device):
    model = ours(0, device, tolerance=None, model="spline", constraints={"down": sk.Decreasing(0)})
    small, large = (make_data(n_rows, 8) for n_rows in (10_000, 100_000))
    fewer, more = medians(lambda: model.fit(*small), lambda: model.fit(*large), n_repeats=3)
    print(f"monotone spline, 10,000x8: {fewer:.2f} s; ten times the rows: {more / fewer:.1f}x")


def synchronizations(device):
    """Count the calls that would make the host wait for a GPU, in the steps of a whole solve."""
    from skeverywhere._solvers.newton import solver

    class Counter(torch.overrides.TorchFunctionMode):
        waits = frozenset({"item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__"})
        n_calls = n_waits = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.n_calls += function.__name__ != "__get__"
            self.n_waits += function.__name__ in self.waits or "force" in (kwargs or {})
            return function(*args, **kwargs or {})

    def counted(*arguments, minimize=solver.minimize):
        with counter:
            return minimize(*arguments)

    for name, n_classes, options in [
        ("Huber loss", 0, {"tolerance": 1.0, "loss": sk.Huber(0.5)}),
        ("Huber loss, hard", 0, {"tolerance": 2.2, "loss": sk.Huber(0.5), "gamma": np.inf}),
        ("three classes", 3, {"tolerance": 1.5}),
        ("two classes", 2, {"tolerance": 1.0}),
    ]:
        counter, model = Counter(), ours(n_classes, device, **options)
        with mock.patch.object(solver, "minimize", counted):
            n_steps = model.fit(*make_data(1000, 20, n_classes)).n_iter_
        print(
            f"{name}, {n_steps} Newton steps: {counter.n_waits / n_steps:.1f} host "
            f"synchronisations and {counter.n_calls / n_steps:.0f} torch calls in each"
        )
