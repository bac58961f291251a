"""
Approximations, their proofs, and their rivals
==============================================

Prints the tables of :ref:`approximation_measured`, in about two minutes. The checks share no code
with the library's own search.
"""

import ctypes
import itertools
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import functions
import numpy as np
import pandas as pd
from scipy.interpolate import AAA
from scipy.optimize import minimize
from scipy.special import erf, expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from tables import print_table

import skeverywhere as sk

RNG = np.random.default_rng(1)
CURVES = {"exp": (np.exp, 0, 1), "erf": (erf, 0.1, 2), "atan": (np.arctan, 0.1, 1)}


def rows(box, unit):
    """Map points of the unit cube into a dict of ranges."""
    low, high = np.array(list(box.values()), dtype=float).T
    X = (low + unit * (high - low)).clip(low, high)
    return X if 0 in box else pd.DataFrame(X, columns=list(box))


def worst_error(predict, function, box):
    """Search all corners and 150,000 points, most on faces, and climb from the worst 30 apart."""
    n_columns = len(box)

    def errors(unit):
        return np.abs(predict(rows(box, unit)) - function(rows(box, unit)))

    def negated(point):  # With its gradient, from differences towards the centre.
        steps = np.where(point < 0.5, 1e-6, -1e-6)
        values = errors(np.vstack([point, point + np.diag(steps)])) / largest
        return -values[0], (values[0] - values[1:]) / steps

    corners = list(itertools.product([0, 1], repeat=n_columns))
    spread = [(k * (RNG.random((50_000, n_columns)) - 0.5) + 0.5).clip(0, 1) for k in (1, 3, 6)]
    points = np.unique(np.vstack([corners, *spread]), axis=0)
    found = np.concatenate([errors(part) for part in np.array_split(points, 40)])
    points, largest, bounds = points[np.argsort(-found)], found.max(), [(0, 1)] * n_columns
    firsts = np.unique((3 * points[:20_000]).round(), axis=0, return_index=True)[1]
    climbs = (minimize(negated, x, jac=True, bounds=bounds) for x in points[np.sort(firsts)[:30]])
    return largest * max(1, *(-climb.fun for climb in climbs))


def least_squares(model, function, box, *, chebyshev):
    """Fit the same kind of model with no requirement, on as many evaluations."""
    unit = RNG.random((model.certificate_.verdicts["function"].n_evaluations, len(box)))
    X = rows(box, np.sin(np.pi / 2 * unit) ** 2 if chebyshev else unit)
    rival = sk.PointwiseConstrainedRegressor(None, model=model.model, domain=sk.Box(box))
    return rival.fit(X, np.ravel(function(X)))


def compare(name, function, box, tolerance, **options):
    start = time.perf_counter()
    model = sk.approximate(function, sk.Box(box), tolerance, **options)
    seconds, verdict = time.perf_counter() - start, model.certificate_.verdicts["function"]
    rivals = [least_squares(model, function, box, chebyshev=flag) for flag in (False, True)]
    checked = [f"{worst_error(each.predict, function, box):.3g}" for each in [model, *rivals]]
    return model, {
        "function": name,
        "degree": model.model.degree,
        "tolerance": tolerance,
        "s": f"{seconds:.1f}",
        "evaluations": f"{verdict.n_evaluations:,}",
        "verdict": verdict.status,
        "found": f"{verdict.worst:.3g}",
        **dict(zip(["checked", "uniform", "Chebyshev"], checked, strict=True)),
    }


def of_one_column(curve):
    return lambda X: curve(X[:, 0])


def crowded(low, high, n):
    """Return even points, and as many again that crowd towards the low end."""
    even = np.linspace(0, 1, n)
    return np.unique((low + (high - low) * np.r_[even, even**8]).clip(low, high))


def proof(name, function, box, tolerance):
    """Time a formula, and the same function as a black box, which is only searched."""

    def black_box(X):
        return function(X) if isinstance(X, np.ndarray | pd.DataFrame) else None

    seconds = []
    for each in black_box, function:
        start = time.perf_counter()
        model = sk.approximate(each, sk.Box(box), tolerance)
        seconds.append(f"{time.perf_counter() - start:.2f}")
    if len(box) == 1:
        x = crowded(*box[0], 200_000)[:, None]
        worst = np.abs(model.predict(x) - function(x)).max()
    else:
        worst = worst_error(model.predict, function, box)
    verdict = model.certificate_.verdicts["function"]
    return {
        "formula": name,
        "columns": len(box),
        "tolerance": tolerance,
        "model": f"{type(model.model).__name__.lower()}, {model.model.degree}",
        "verdict": verdict.status,
        "bound / checked": f"{verdict.bound / worst:.3f}",
        **dict(zip(["searched, s", "proved, s"], seconds, strict=True)),
    }


def against_rational(name, curve, ends, tolerance):
    """Count operations, for the fewest terms with which AAA's error is no larger than ours."""
    model = sk.approximate(of_one_column(curve), sk.Box({0: ends}), tolerance)
    x, samples, degree = crowded(*ends, 20_000), crowded(*ends, 1000), model.model.degree
    worst = np.abs(model.predict(x[:, None]) - curve(x)).max()
    for n_terms in range(2, 100):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            rational = AAA(samples, curve(samples), rtol=0, max_terms=n_terms, clean_up=False)
        if np.abs(rational(x) - curve(x)).max() <= worst:
            break
    is_spline = isinstance(model.model, sk.Spline)
    n_pieces = len(model.model.knots[0]) - 1 if is_spline else 1
    return {
        "function": f"{name} on {ends}",
        "error": f"{worst:.1e}",
        "degree": degree,
        "pieces": n_pieces,
        # De Boor's recurrence and the sum, or else Chebyshev's recurrence and the sum.
        "operations": (3 * degree + 2) * (degree + 1) if is_spline else 5 * degree,
        "comparisons": n_pieces - 1,
        "AAA's terms": n_terms,
        "AAA's operations": 5 * n_terms + 1,
    }


def against_gaussian_process(name, function, box, degrees, budget=400):
    """Give each a few hundred evaluations. We get the better of two degrees, in hindsight."""
    X, errors = rows(box, np.sin(np.pi / 2 * RNG.random((budget, len(box)))) ** 2), []
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(len(box)))
    rival = make_pipeline(MinMaxScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        rival.set_params(gaussianprocessregressor__alpha=1e-8).fit(X, function(X))
        for model in map(sk.Polynomial, degrees):
            fit = sk.approximate(
                lambda X: function(np.asarray(X, float)),  # A simulator has no formula to read.
                sk.Box(box),
                "smallest",
                model=model,
                max_evaluations=budget,
            )
            errors.append(worst_error(fit.predict, function, box))
    return {
        "function": name,
        "approximate": f"{min(errors):.3g}",
        "Gaussian process": f"{worst_error(rival.predict, function, box):.3g}",
    }


def excess_over_best(errors, degree):
    """Bound the worst error's share above the best possible, by de la Vallée Poussin's theorem.

    If the error alternates in sign at degree + 2 points, no polynomial beats the least of them.
    """
    runs = np.split(errors, np.flatnonzero(np.diff(errors > 0)) + 1)
    peaks = np.array([run[np.abs(run).argmax()] for run in runs])
    for level in np.sort(np.abs(peaks))[::-1]:
        if np.count_nonzero(np.diff(peaks[np.abs(peaks) >= level] > 0)) > degree:
            return np.abs(peaks).max() / level - 1
    return np.inf


def equioscillation(name, relative):
    """Fit each degree whose best error is between 1e-4 and 1e-10."""
    curve, low, high = CURVES[name]
    box, x = {0: (low, high)}, np.linspace(low, high, 200_001)[:, None]
    scale, found = np.abs(curve(x[:, 0])) if relative else 1, []
    for degree in itertools.count(2):
        tolerance = sk.Relative("smallest") if relative else "smallest"
        model = sk.approximate(curve, sk.Box(box), tolerance, model=sk.Polynomial(degree))
        fits = [model, *(least_squares(model, curve, box, chebyshev=c) for c in (False, True))]
        errors = [(fit.predict(x) - curve(x[:, 0])) / scale for fit in fits]
        worst, *rivals = np.abs(errors).max(axis=1)
        if 1e-10 <= worst <= 1e-4:
            found.append([degree, excess_over_best(errors[0], degree), *(rivals / worst)])
        if worst < 1e-10:
            degrees, excess, uniform, chebyshev = np.array(found).T
            return {
                "function": name,
                "error": "relative" if relative else "absolute",
                "degrees": f"{degrees[0]:.0f} to {degrees[-1]:.0f}",
                "above the best": f"{excess.max():.2%}",
                "uniform": f"{np.median(uniform):.1f}×",
                "Chebyshev": f"{np.median(chebyshev):.1f}×",
            }


def compiled(model):
    """Return the model as float32 C, on rows of one column."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "model.c"), Path(folder, "model.so")
        source.write_text(sk.export_c(model))
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        predict = ctypes.CDLL(library).predict
    predict.restype = ctypes.c_float
    return lambda X: np.array([predict(ctypes.byref(ctypes.c_float(x))) for x in X[:, 0]])


def main():
    shape = {"+": sk.Bounded(0), "falls": sk.Decreasing("strike"), "convex": sk.Convex("strike")}
    type_k = "type K", functions.type_k_temperature, functions.TYPE_K
    borehole = "borehole", functions.borehole, functions.BOREHOLE
    circuit = "OTL circuit", functions.otl_circuit, functions.OTL_CIRCUIT
    jobs = [
        compare(*borehole, 2.05, model=sk.Polynomial(3)),
        compare(*circuit, 0.0078, model=sk.Polynomial(4)),
        compare(*type_k, 0.05),
        compare(*type_k, "smallest", model=sk.Polynomial(9)),
        compare("call price", functions.call_price, functions.CALL, 0.1, constraints=shape),
    ]
    print_table("Worst errors", [row for _, row in jobs])
    print("call price:", {k: v.status for k, v in jobs[-1][0].certificate_.verdicts.items()})

    x = np.linspace(0, 20.644, 200_001)[:, None]
    inverses = {
        "NIST's inverse": np.polynomial.polynomial.polyval(x[:, 0], functions.TYPE_K_INVERSE),
        "0.05, as float32 C": compiled(jobs[2][0])(x),
        "smallest, as float32 C": compiled(jobs[3][0])(x),
    }
    for name, celsius in inverses.items():
        print(f"type K, {name}: {np.abs(celsius - functions.type_k_temperature(x)).max():.4f} °C")

    formulas = [
        ("exp", of_one_column(np.exp), {0: (0, 1)}, 1e-10),
        ("erf", of_one_column(erf), {0: (0.1, 2)}, 1e-8),
        ("atan", of_one_column(np.arctan), {0: (0.1, 1)}, 1e-6),
        ("type K voltage", of_one_column(functions.type_k_voltage), {0: (0, 500)}, 1e-3),
        ("sigmoid", of_one_column(expit), {0: (-60, 60)}, 1e-4),
        ("sqrt", of_one_column(np.sqrt), {0: (0, 1)}, 1e-4),
        ("log", of_one_column(np.log), {0: (1e-6, 1)}, 1e-4),
        ("van der Waals", functions.pressure, functions.GAS, 1),
        ("call price", functions.call_price, functions.CALL, 0.01),
        ("Ishigami", functions.ishigami, functions.ISHIGAMI, 0.05),
    ]
    print_table("Proofs", list(itertools.starmap(proof, formulas)))
    steep = ("sqrt", np.sqrt, (0, 1)), ("log", np.log, (1e-6, 1)), ("tanh", np.tanh, (-10, 10))
    rationals = [against_rational(*each, size) for each in steep for size in (1e-3, 1e-6)]
    print_table("Operations for one evaluation", rationals)
    costly = [against_gaussian_process(*each, (2, 3)) for each in (borehole, circuit)]
    print_table("Worst errors after 400 evaluations", costly)

    curves = itertools.product(CURVES, [False, True])
    print_table('Curves with "smallest"', list(itertools.starmap(equioscillation, curves)))


if __name__ == "__main__":
    main()
