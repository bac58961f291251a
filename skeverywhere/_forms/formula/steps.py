"""A formula as a list of steps, each of which is computed by NumPy or enclosed on boxes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from skeverywhere._forms.formula.enclosure import Enclosure

COLUMN, NUMBER, RAISE = "column", "number", "raise"


class Operation(NamedTuple):
    compute: Callable[..., Any]
    enclose: Callable[..., Enclosure]
    is_condition: bool = False  # Whether its values are booleans.
    n_conditions: int = 0  # Of its first operands, which it reads as booleans.


def _unequal(a: Enclosure, b: Enclosure) -> Enclosure:
    return abs(a - b).greater(a.like(0))


def _not(a: Enclosure) -> Enclosure:
    return a.like(1) - a


def _hypot(a: Enclosure, b: Enclosure) -> Enclosure:
    return (a * a + b * b).apply("sqrt")


def _arctan2(y: Enclosure, x: Enclosure) -> Enclosure:
    return y.like(2) * (y / (_hypot(x, y) + x)).apply("arctan")


def _cbrt(a: Enclosure) -> Enclosure:
    root = abs(a).apply(Fraction(1, 3))
    return a.greater(a.like(0)).choose(root, -root)


def _logaddexp(a: Enclosure, b: Enclosure) -> Enclosure:
    return a.maximum(b) + (-abs(a - b)).apply("exp").apply("log1p")


_ELEMENTARY = [
    *(np.sqrt, np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p),
    *(np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan),
    *(np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh),
    *(special.erf, special.erfc, special.ndtr, special.expit),
]
_OPERATIONS = [
    *(Operation(f, partial(Enclosure.apply, name=f.__name__)) for f in _ELEMENTARY),
    Operation(np.positive, lambda a: a),
    Operation(np.negative, operator.neg),
    Operation(np.add, operator.add),
    Operation(np.subtract, operator.sub),
    Operation(np.multiply, operator.mul),
    Operation(np.divide, operator.truediv),
    Operation(np.reciprocal, lambda a: a**-1),
    Operation(np.square, lambda a: a * a),
    Operation(np.power, lambda a, b: (b * a.apply("log")).apply("exp")),
    Operation(np.cbrt, _cbrt),
    Operation(np.hypot, _hypot),
    Operation(np.arctan2, _arctan2),
    Operation(np.logaddexp, _logaddexp),
    Operation(special.logit, lambda a: (a / _not(a)).apply("log")),
    *(Operation(f, lambda a: a * a.like(np.pi / 180)) for f in (np.radians, np.deg2rad)),
    *(Operation(f, lambda a: a * a.like(180 / np.pi)) for f in (np.degrees, np.rad2deg)),
    *(Operation(f, abs) for f in (np.absolute, np.fabs)),
    *(Operation(f, Enclosure.maximum) for f in (np.maximum, np.fmax)),
    *(Operation(f, Enclosure.minimum) for f in (np.minimum, np.fmin)),
    Operation(np.sign, lambda a: a.greater(a.like(0)) - a.like(0).greater(a)),
    Operation(np.greater, Enclosure.greater, True),
    Operation(np.less, lambda a, b: b.greater(a), True),
    Operation(np.greater_equal, lambda a, b: _not(b.greater(a)), True),
    Operation(np.less_equal, lambda a, b: _not(a.greater(b)), True),
    Operation(np.not_equal, _unequal, True),
    Operation(np.equal, lambda a, b: _not(_unequal(a, b)), True),
    Operation(np.logical_not, _not, True, 1),
    Operation(np.logical_and, Enclosure.minimum, True, 2),
    Operation(np.logical_or, Enclosure.maximum, True, 2),
    Operation(np.where, Enclosure.choose, False, 1),
]
OPERATIONS = {each.compute.__name__: each for each in _OPERATIONS}


class Step(NamedTuple):
    """An operation on earlier steps, or else a `COLUMN`, a `NUMBER`, or `RAISE` to a number."""

    name: str
    operands: tuple[int, ...] = ()
    number: float = 0.0


@dataclass(frozen=True)
class Formula:
    """A real function of the raw columns: the value of its last step."""

    steps: tuple[Step, ...]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Compute it in floating point."""

        def compute(name: str, *operands: np.ndarray) -> np.ndarray:
            return np.asarray(OPERATIONS[name].compute(*operands), dtype=float)

        with np.errstate(all="ignore"):
            return self._run(list(points.T), partial(np.full, len(points)), compute)

    def enclose(self, columns: Sequence[Enclosure]) -> Enclosure:
        return self._run(columns, columns[0].like, lambda name, *a: OPERATIONS[name].enclose(*a))

    def _run(
        self, columns: Sequence[Any], constant: Callable[[float], Any], apply: Callable[..., Any]
    ) -> Any:
        last_use = {j: i for i, step in enumerate(self.steps) for j in step.operands}
        values: dict[int, Any] = {}
        for i, (name, operands, number) in enumerate(self.steps):
            if name == COLUMN:
                values[i] = columns[int(number)]
            elif name == NUMBER:
                values[i] = constant(number)
            elif name == RAISE:
                values[i] = values[operands[0]] ** number
            else:
                values[i] = apply(name, *(values[j] for j in operands))
            for j in {j for j in operands if last_use[j] == i}:
                del values[j]
        return values[len(self.steps) - 1]
