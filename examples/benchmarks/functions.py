"""
Functions to approximate
========================

The test functions of the approximation benchmark, each with the ranges of its columns.
"""

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.optimize import elementwise
from scipy.special import ndtr

BOREHOLE = {
    0: (0.05, 0.15),
    1: (100, 50_000),
    2: (63_070, 115_600),
    3: (990, 1110),
    4: (63.1, 116),
    5: (700, 820),
    6: (1120, 1680),
    7: (9855, 12_045),
}
OTL_CIRCUIT = {0: (50, 150), 1: (25, 70), 2: (0.5, 3), 3: (1.2, 2.5), 4: (0.25, 1.2), 5: (50, 300)}
CALL = {"strike": (60, 140), "volatility": (0.1, 0.5)}
GAS = {"v": (1, 3), "T": (300, 600)}
ISHIGAMI = dict.fromkeys(range(3), (-np.pi, np.pi))
TYPE_K = {0: (0, 20.644)}  # In mV, from 0 to 500 °C.
# Both polynomials are from NIST Monograph 175, lowest power first.
TYPE_K_REFERENCE = [
    -0.176004136860e-1,
    0.389212049750e-1,
    0.185587700320e-4,
    -0.994575928740e-7,
    0.318409457190e-9,
    -0.560728448890e-12,
    0.560750590590e-15,
    -0.320207200030e-18,
    0.971511471520e-22,
    -0.121047212750e-25,
]
TYPE_K_INVERSE = [
    0.0,
    2.508355e1,
    7.860106e-2,
    -2.503131e-1,
    8.315270e-2,
    -1.228034e-2,
    9.804036e-4,
    -4.413030e-5,
    1.057734e-6,
    -1.052755e-8,
]


def borehole(X):
    """The flow of water through a borehole, in m³ a year (Harper and Gupta, 1983)."""
    rw, r, Tu, Hu, Tl, Hl, L, Kw = X.T
    log = np.log(r / rw)
    return 2 * np.pi * Tu * (Hu - Hl) / (log * (1 + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


def otl_circuit(X):
    """The midpoint voltage of a push-pull circuit (Ben-Ari and Steinberg, 2007)."""
    Rb1, Rb2, Rf, Rc1, Rc2, beta = X.T
    gain = beta * (Rc2 + 9)
    base = 12 * Rb2 / (Rb1 + Rb2) + 0.74
    return (base * gain + 11.35 * Rf + 0.74 * Rf * gain / Rc1) / (gain + Rf)


def pressure(X):
    """Van der Waals' equation of state."""
    return 8.314 * X["T"] / (X["v"] - 0.04) - 140 / X["v"] ** 2


def ishigami(X):
    """Ishigami's test function for sensitivity analysis."""
    return np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2


def type_k_voltage(celsius):
    """The reference function of a type K thermocouple above 0 °C, in mV (NIST Monograph 175)."""
    bump = 0.1185976 * np.exp(-1.183432e-4 * (celsius - 126.9686) ** 2)
    return polyval(celsius, TYPE_K_REFERENCE) + bump


def type_k_temperature(X):
    """The exact inverse of the reference function."""
    return elementwise.find_root(lambda t, mv: type_k_voltage(t) - mv, (-1, 501), args=(X[:, 0],)).x


def call_price(X):
    """The Black–Scholes price of a one-year call on a spot of 100, with no interest."""
    strike, volatility = X["strike"].to_numpy(), X["volatility"].to_numpy()
    d = np.log(100 / strike) / volatility + volatility / 2
    return 100 * ndtr(d) - strike * ndtr(d - volatility)
