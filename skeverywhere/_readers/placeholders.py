"""Stand-ins for a number, an array and a frame, which write what is done with them on a tape.

An array holds its symbols in an array of objects, so NumPy itself indexes and broadcasts them.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from skeverywhere._forms.formula.steps import OPERATIONS
from skeverywhere._readers.tape import Tape

# NumPy's own code for these works on objects.
REARRANGING: set[Any] = {
    *(np.stack, np.column_stack, np.hstack, np.vstack, np.concatenate, np.broadcast_arrays),
    *(np.transpose, np.reshape, np.ravel, np.squeeze, np.expand_dims, np.copy),
    *(np.atleast_1d, np.atleast_2d, np.shape, np.ndim, np.size),
    *(np.zeros_like, np.ones_like, np.full_like, np.empty_like),
    *(np.matmul, np.dot, np.einsum, np.diff, np.polyval),
}
FOLDS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
METHODS = {*FOLDS, "mean", "clip", "dot", "ravel", "squeeze", "transpose"}
PLAIN = "a conversion to plain numbers, as by float(), math or np.asarray(dtype=float)"


class Placeholder(NDArrayOperatorsMixin):
    tape: Tape

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:
        name = ufunc.__name__
        if not self.tape.is_open:
            return getattr(ufunc, method)(*_without_rows(inputs), **options)
        if method != "__call__" or options:
            self.tape.refuse(f"{name}.{method}" if method != "__call__" else f"{name}'s options")
        if ufunc is np.matmul:
            return self.__array_function__(ufunc, (), inputs, {})
        if name in OPERATIONS and OPERATIONS[name].compute is not ufunc:
            self.tape.refuse(f"another library's {name}")
        result, (target, *_) = self._map(name, *inputs), out or [None]
        if isinstance(target, Array | np.ndarray) and unwrapped(target).dtype == object:
            unwrapped(target)[...] = unwrapped(result)
            return target
        if isinstance(target, np.ndarray):  # As in `total += column`, which takes our result.
            self.tape.borrow(target, self._positions(result))
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not self.tape.is_open:
            return function(*_without_rows(args), **options)
        if function in REARRANGING:
            return self._wrap(function(*unwrapped(args), **options))
        if function not in FUNCTIONS:
            self.tape.refuse(function.__name__)
        return FUNCTIONS[function](self, *args, **options)

    def __bool__(self) -> NoReturn:
        self.tape.refuse("a branch on a value; np.where would allow one")

    def __float__(self) -> NoReturn:
        self.tape.refuse(PLAIN)

    __int__ = __index__ = __float__

    def __format__(self, spec: str = "") -> str:
        return self.tape.refuse("a conversion to text") if self.tape.is_open else repr(self)

    __str__ = __format__

    def __reduce__(self) -> Any:
        if self.tape.is_open:
            self.tape.refuse("a copy for another process")
        return np.array, (_without_rows(self),)

    def _map(self, name: str, *operands: Any) -> Any:
        """Apply an operation to each entry."""
        arrays = np.broadcast_arrays(*(np.asarray(unwrapped(x), dtype=object) for x in operands))
        symbols = np.empty(arrays[0].shape, dtype=object)
        for index in np.ndindex(symbols.shape):
            positions = (Symbol.of(self.tape, array[index]).position for array in arrays)
            symbols[index] = Symbol(self.tape, self.tape.apply(name, *positions))
        for x in operands:
            if isinstance(x, Frame) and x.shape == symbols.shape:
                return Frame(self.tape, symbols, x.columns)
        return self._wrap(symbols[()])

    def _positions(self, x: Any) -> set[int]:
        return {Symbol.of(self.tape, each).position for each in unwrapped(x).flat}

    def _lacks(self, name: str) -> NoReturn:
        """Note an attribute that real rows have, since the function may catch the error."""
        if not name.startswith("_") and any(hasattr(kind, name) for kind in self._kinds()):
            self.tape.refusal = self.tape.refusal or f"the attribute {name!r}"
        raise AttributeError(name, name=name)

    def _kinds(self) -> list[type]:
        """Return the classes for which it may stand."""
        return [np.ndarray]

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(self._wrap, value))
        is_ours = isinstance(value, np.ndarray) and value.dtype == object
        return self._array(value) if is_ours else value

    def _array(self, symbols: np.ndarray) -> "Array":
        return Array(self.tape, symbols)

    def _fold(self, x: Any, axis: int | None = None, *, keepdims: bool = False, name: str) -> Any:
        symbols = np.asarray(unwrapped(self._map("multiply", x, 1.0)))  # Booleans become numbers.
        if axis is None or symbols.ndim < 2:
            self.tape.refuse("a sum or an extreme over the rows")
        parts = np.moveaxis(symbols, axis, 0)
        total = reduce(partial(self._map, FOLDS[name]), map(self._array, parts))
        return np.expand_dims(total, axis) if keepdims else total

    def _mean(self, x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return np.sum(x, axis, keepdims=keepdims) / x.shape[axis]

    def _norm(self, x: Any, ord: Any = None, axis: int | None = None, **options: Any) -> Any:
        if ord not in (None, 2):
            self.tape.refuse(f"a norm of order {ord}")
        return np.sqrt(np.sum(x * x, axis, **options))

    def _clip(self, x: Any, a_min: Any = None, a_max: Any = None, **ends: Any) -> Any:
        low = ends.pop("min", ends.pop("lower", a_min))
        high = ends.pop("max", ends.pop("upper", a_max))
        if ends:
            self.tape.refuse("clip's options")
        x = x if low is None else np.maximum(x, low)
        return x if high is None else np.minimum(x, high)

    def _where(self, condition: Any, first: Any, second: Any) -> Any:
        return self._map("where", condition, first, second)

    def _select(self, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
        for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
            default = self._where(condition, choice, default)
        return default


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): partial(Placeholder._fold, name=name) for name in FOLDS},
    np.amax: partial(Placeholder._fold, name="max"),
    np.amin: partial(Placeholder._fold, name="min"),
    np.mean: Placeholder._mean,
    np.linalg.norm: Placeholder._norm,
    np.clip: Placeholder._clip,
    np.where: Placeholder._where,
    np.select: Placeholder._select,
}


class Symbol(Placeholder):
    """One number: the value of a step."""

    def __init__(self, tape: Tape, position: int) -> None:
        self.tape, self.position = tape, position

    @classmethod
    def of(cls, tape: Tape, value: Any) -> "Symbol":
        value = value[()] if isinstance(value, np.ndarray) else value
        if isinstance(value, Symbol) and value.tape is tape:
            return value
        return cls(tape, tape.number(value))

    def __getattr__(self, name: str) -> Any:
        """On an array of objects, np.exp calls each one's method of that name."""
        if not isinstance(getattr(np, name, None), np.ufunc):
            self._lacks(name)
        return partial(self._map, name, self)


class Array(Placeholder):
    """An array of one row. In a log that the function has kept, it later counts as having none."""

    dtype = np.dtype(float)

    def __init__(self, tape: Tape, symbols: np.ndarray) -> None:
        self.tape, self.symbols = tape, symbols

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.tape.is_open:
            return np.empty(self.shape, dtype)
        return self.symbols.copy() if copy else self.symbols

    @property
    def shape(self) -> tuple[int, ...]:
        return self.symbols.shape if self.tape.is_open else (0, *self.symbols.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self._wrap, self.symbols[: len(self)])

    def __getitem__(self, key: Any) -> Any:
        if not self.tape.is_open:
            return np.asarray(self)[key]
        if any(isinstance(k, Placeholder) for k in (key if isinstance(key, tuple) else [key])):
            self.tape.refuse("a choice of rows by their values; np.where would allow one")
        return self._wrap(self.symbols[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, Array) and key.shape == self.shape and np.ndim(value) == 0:
            key, value = ..., np.where(key, value, self)
        self.symbols[key] = unwrapped(value)

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(getattr(np, name), self)
        if name in ("T", "ndim", "size"):
            return self._wrap(getattr(self.symbols, name))
        if name in ("reshape", "flatten"):
            return lambda *args: self._wrap(getattr(self.symbols, name)(*args))
        return self._lacks(name)

    def copy(self) -> "Array":
        return self._array(self.symbols.copy())

    def astype(self, dtype: Any, copy: bool = True) -> "Array":
        if np.dtype(dtype) != self.dtype:
            self.tape.refuse(f"a conversion to {np.dtype(dtype)}")
        is_new = copy or any(map(self.tape.is_condition, self._positions(self)))
        return self * 1.0 if is_new else self


class Series(Array):
    """What comes from a frame, with the methods of pandas too."""

    def _array(self, symbols: np.ndarray) -> "Array":
        return Series(self.tape, symbols)

    def _kinds(self) -> list[type]:
        pandas = sys.modules.get("pandas")
        return [np.ndarray, pandas.Series, pandas.DataFrame] if pandas else [np.ndarray]

    @property
    def values(self) -> Array:
        view = self.symbols.view()
        view.flags.writeable = False  # Whether a write reaches the frame depends on the release.
        return self._array(view)

    def to_numpy(self, dtype: Any = float, copy: bool = False) -> Array:
        return self.values.astype(dtype, copy)

    def clip(self, *args: Any, **options: Any) -> Any:
        return self._clip(self, *args, **options)

    def abs(self) -> Any:
        return np.abs(self)

    def pow(self, exponent: Any) -> Any:
        return self**exponent

    def where(self, condition: Any, other: Any) -> Any:
        return self._where(condition, self, other)


class Frame(Series):
    def __init__(self, tape: Tape, symbols: np.ndarray, columns: Sequence[Any]) -> None:
        super().__init__(tape, symbols)
        self.columns = list(columns)

    @property
    def iloc(self) -> Array:
        return self.values

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return Frame(self.tape, self.symbols[:, list(map(self.columns.index, key))], key)
        return self.values[:, self.columns.index(key)].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self.columns:
            self.columns.append(key)
            self.symbols = np.column_stack([self.symbols, [None]])
        self.symbols = self.symbols.copy()  # Views keep the old column.
        self.symbols[:, self.columns.index(key)] = unwrapped(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("columns", ()) and name not in vars(self):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self.columns else super().__getattr__(name)

    def copy(self) -> "Frame":
        return self[self.columns]


def unwrapped(value: Any) -> Any:
    """Replace each placeholder by an array of its symbols."""
    if isinstance(value, tuple | list):
        return type(value)(map(unwrapped, value))
    if isinstance(value, Symbol):
        return np.array(value, dtype=object)
    return value.symbols if isinstance(value, Array) else value


def _without_rows(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_without_rows, value))
    return np.empty(getattr(value, "shape", 0)) if isinstance(value, Placeholder) else value
