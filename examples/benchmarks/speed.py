"""
The cost of a certified fit
===========================

Times the whole ``fit``, at the default ``tol`` and with the ordinary fit behind
``tolerance="auto"``, beside scikit-learn's unconstrained models and the peers. Contenders run in
turn in one process, and medians are reported. Every fit must be "optimal", and its objective is
recomputed on all rows. It needs the ``benchmark`` extra::

    python examples/benchmarks/speed.py [--device cuda] [--only regression small] [--tables FOLDER]
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import speed_hard
import speed_threads
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, Ridge
from timing import ALPHA, GAMMA, extra_megabytes, make_data, medians, ours, resident_megabytes

from skeverywhere import gamma_path


def make_texts(n_rows=100_000, n_words=50_000, n_draws=55):
    """Return TF-IDF rows with Zipf's word frequencies, and a noisy score of each."""
    rng = np.random.default_rng(0)
    frequency = 1 / (np.arange(n_words) + 10)
    words = rng.choice(n_words, n_rows * n_draws, p=frequency / frequency.sum()).astype(np.int32)
    starts = np.arange(n_rows + 1, dtype=np.int32) * n_draws
    counts = sparse.csr_array((np.ones(len(words)), words, starts), shape=(n_rows, n_words))
    counts.sum_duplicates()
    X = TfidfTransformer().fit_transform(counts)
    return X, X @ rng.standard_normal(n_words) + 0.5 * rng.standard_t(5, n_rows)


def ordinary(n_rows, n_classes):
    if n_classes:
        return LogisticRegression(C=1 / (ALPHA * n_rows), solver="newton-cholesky", tol=1e-8)
    return Ridge(alpha=ALPHA * n_rows / 2)


def objective(losses, threshold, coef, alpha=ALPHA):
    excess = np.maximum(losses - threshold, 0)
    return losses.mean() + GAMMA * excess.mean() + alpha / 2 * np.square(coef).sum()


def checked(model, X, y):
    """Return a fit's objective, recomputed from its predictions."""
    if is_classifier(model):
        losses, threshold = -model.predict_log_proba(X)[np.arange(len(y)), y], model.tolerance_
    else:
        losses, threshold = (model.predict(X) - y) ** 2, model.tolerance_**2
    coef, alpha, certificate = model.coef_, model.alpha, model.certificate_
    if alpha == "auto":
        squares = X.multiply(X) if sparse.issparse(X) else X**2
        coef, alpha = coef * np.sqrt(squares.mean(axis=0) - X.mean(axis=0) ** 2), ALPHA
    value = objective(losses, threshold, coef, alpha)
    if certificate.status != "optimal" or not np.isclose(value, certificate.primal, 1e-9, 0):
        raise RuntimeError(f"The objective is {value}, but the certificate says:\n{certificate}")
    return value


def against_ordinary(n_rows, n_classes, device, n_repeats=5, n_columns=50):
    X, y = make_data(n_rows, n_columns, n_classes)
    model, rival = ours(n_classes, device), ordinary(n_rows, n_classes)
    we, they = medians(lambda: model.fit(X, y), lambda: rival.fit(X, y), n_repeats=n_repeats)
    checked(model, X, y)
    name = type(rival).__name__
    print(
        f"{n_rows:,}x{n_columns}, {kind(n_classes)}: {we:.4f} s; {name} {they:.4f} s; "
        f"{we / they:.2f}x"
    )
    return we


def kind(n_classes):
    return f"{n_classes} classes" if n_classes else "regression"


def regression(device, n_classes=0):
    fewer, more = (against_ordinary(n, n_classes, device) for n in (100_000, 1_000_000))
    print(f"ten times the rows, {kind(n_classes)}: {more / fewer:.1f}x the time")


def two_classes(device):
    regression(device, n_classes=2)


def ten_classes(device):
    against_ordinary(50_000, 10, device, n_repeats=3)


def small(device):
    for n_classes in (0, 2):
        against_ordinary(1000, n_classes, device, n_repeats=101, n_columns=20)
        against_ordinary(10_000, n_classes, device, n_repeats=31)


def clarabel(device):
    for n_classes in (0, 2):
        _against_clarabel(n_classes, device)


def _against_clarabel(n_classes, device):
    import cvxpy as cp

    X, y = make_data(10_000, 50, n_classes)
    model, values = ours(n_classes, device, alpha=ALPHA).fit(X, y), []

    def solve():
        coef, intercept, bound = cp.Variable(50), cp.Variable(), cp.Variable(len(y))
        z = X @ coef + intercept
        loss = cp.logistic(cp.multiply(1 - 2 * y, z)) if n_classes else cp.square(z - y)
        threshold = model.tolerance_ if n_classes else model.tolerance_**2
        total = cp.mean(bound + GAMMA * cp.pos(bound - threshold))
        total += ALPHA / 2 * cp.sum_squares(coef)
        cp.Problem(cp.Minimize(total), [loss <= bound]).solve("CLARABEL")
        values.append(objective(loss.value, threshold, coef.value))

    # Ours is short enough for one slow start to matter, so it is itself a median.
    our_times = []
    they, _ = medians(
        solve, lambda: our_times.extend(medians(lambda: model.fit(X, y), n_repeats=5)), n_repeats=3
    )
    we, difference = np.median(our_times), values[-1] / checked(model, X, y) - 1
    print(
        f"10,000x50, {kind(n_classes)}: {1000 * we:.0f} ms; cvxpy with Clarabel {they:.2f} s; "
        f"{they / we:.0f}x faster; its objective differs by {difference:+.0e}"
    )


def rehline(device):
    X, y = make_data(100_000, 50)
    for alpha in (1e-1, 1e-2, 1e-4):
        _against_rehline(X, y, alpha, device)


def _against_rehline(X, y, alpha, device):
    from rehline import ReHLine

    model = ours(0, device, alpha=alpha, fit_intercept=False).fit(X, y)  # ReHLine has none.
    k, e = 1 / (len(y) * alpha), model.tolerance_
    P, Q = np.outer([1, -1], np.ones(len(y))), np.array([-y, y])
    plain, excess = np.sqrt(2 * k), np.sqrt(2 * k * GAMMA)
    peer = ReHLine(
        U=2 * e * k * GAMMA * P,
        V=2 * e * k * GAMMA * (Q - e),
        S=np.vstack([plain * P, excess * P]),
        T=np.vstack([plain * Q, excess * (Q - e)]),
        Tau=np.full((4, len(y)), np.inf),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # It is reported below.
        n_repeats = 3 if alpha > 1e-3 else 1  # There the peer takes minutes.
        we, they = medians(lambda: model.fit(X, y), lambda: peer.fit(X), n_repeats=n_repeats)
    difference = (
        objective((X @ peer.coef_ - y) ** 2, e**2, peer.coef_, alpha) / checked(model, X, y) - 1
    )
    print(
        f"100,000x50, alpha {alpha:g}: {we:.3f} s; ReHLine {they:.2f} s, "
        f"converged {peer.converged_}; {they / we:.0f}x faster; "
        f"its objective differs by {difference:+.0e}"
    )


def path(device):
    for n_rows, n_columns, n_classes in [
        (1000, 20, 0),
        (1000, 20, 2),
        (100_000, 50, 0),
        (100_000, 50, 2),
    ]:
        _against_cold_fits(*make_data(n_rows, n_columns, n_classes), n_classes, device)


def _against_cold_fits(X, y, n_classes, device):
    model, gammas = ours(n_classes, device), np.geomspace(0.1, 100, 20)
    warm, cold = medians(
        lambda: gamma_path(model, X, y, gammas=gammas),
        lambda: [clone(model).set_params(gamma=gamma).fit(X, y) for gamma in gammas],
        n_repeats=3,
    )
    print(
        f"20 gammas, {len(X):,}x{X.shape[1]}, {kind(n_classes)}: {warm:.2f} s; "
        f"cold fits {cold:.2f} s; {warm / cold:.2f} of their time"
    )


def _dense_memory(n_classes, device):
    ours(n_classes, device).fit(*make_data(1000, 50, n_classes))  # Load the libraries' own code.
    X, y = make_data(1_000_000, 50, n_classes)
    extra = extra_megabytes(lambda: ours(n_classes, device).fit(X, y))
    share = extra * 1e6 / X.nbytes
    return f"1,000,000x50, {kind(n_classes)}: extra peak {extra:.0f} MB, {share:.2f} of X"


def _sparse_fit(n_classes, device):
    X, score = make_texts()
    y = (score > np.median(score)).astype(int) if n_classes else score
    model = ours(n_classes, device, alpha=ALPHA, tol=1e-6)
    (seconds,) = medians(lambda: model.fit(X, y), n_repeats=1)
    checked(model, X, y)
    return (
        f"sparse 100,000x50,000, {X.nnz / len(y):.0f} entries a row, {kind(n_classes)}: "
        f"{seconds:.1f} s; peak of the whole process {resident_megabytes('VmHWM'):.0f} MB"
    )


def _in_fresh_processes(measure, device):
    for n_classes in (0, 2):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, n_classes, device).result())


def memory(device):
    _in_fresh_processes(_dense_memory, device)


def texts(device):
    _in_fresh_processes(_sparse_fit, device)


def network(device):
    import network_speed

    network_speed.main(device)


def boosting(device):
    from lightgbm import LGBMRegressor

    X, y = make_data(50_000, 20)
    model, rival = ours(0, "cpu", tolerance=1.5, model="boosting"), LGBMRegressor(verbose=-1)
    we, they = medians(lambda: model.fit(X, y), lambda: rival.fit(X, y), n_repeats=9)
    print(f"boosting under a bound, 50,000x20: {we:.2f} s; LightGBM {they:.2f} s; {we / they:.2f}x")


def real_tables(folder, device):
    import pandas as pd
    import tables

    for name in tables.TARGETS:
        frame, y = tables.load(folder, name)
        classifies = name in ("adult", "satimage")
        y = np.unique(y, return_inverse=True)[1] if classifies else y
        unscaled = pd.get_dummies(frame).to_numpy(dtype=float)
        for scaling, X in [
            ("unscaled", unscaled),
            ("scaled", tables.encoder().fit_transform(frame)),
        ]:
            model = ours(classifies, device)
            (seconds,) = medians(lambda: model.fit(X, y), n_repeats=3)  # noqa: B023
            checked(model, X, y)
            print(f"{name}, {len(X):,}x{X.shape[1]}, {scaling}: {seconds:.3f} s")


BENCHMARKS = [
    regression,
    two_classes,
    ten_classes,
    clarabel,
    rehline,
    small,
    path,
    network,
    memory,
    texts,
    boosting,
    speed_threads.threads,
    speed_hard.hard,
    speed_hard.smallest,
    speed_hard.shifts,
    speed_hard.spline,
    speed_hard.synchronizations,
]


def main():
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    parser = argparse.ArgumentParser(description="Time certified fits against their peers.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="*", choices=by_name, default=list(by_name))
    parser.add_argument("--tables", help="a folder with the five UCI tables, to time them too")
    arguments = parser.parse_args()
    for name in arguments.only:
        by_name[name](arguments.device)
    if arguments.tables:
        real_tables(arguments.tables, arguments.device)


if __name__ == "__main__":
    main()
