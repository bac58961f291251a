"""Numbers, tables and names as C99 reads them."""

import json
import re
import textwrap
from typing import Any

import numpy as np

C_TYPES = {"float32": "float", "float64": "double"}
LARGEST_INT = 2**15 - 1  # That C promises.
KEYWORDS = """asm auto bool break case char const continue default do double else enum extern false
float for goto if inline int linux long main register restrict return short signed sizeof static
struct switch true typedef typeof union unix unsigned void volatile while NAN INFINITY"""
# An approximation is easily named after one of these, and would replace it in the whole program.
MATH = """abs a?(cos|sin|tan)h? arg atan2 cbrt ceil conj copysign drem erfc? exp(2|10|m1)? fabs fdim
finite floor fma fmax fmin fmod fpclassify frexp hypot ilogb imag [jy][01n] ldexp [lt]?gamma
l?l?(abs|rint|round) log(2|10|1p|b)? modf nan nearbyint next(after|toward) pow proj real remainder
remquo scalbl?n? signbit significand sqrt trunc"""
TAKEN = re.compile("|".join([*KEYWORDS.split(), f"c?({'|'.join(MATH.split())})[fl]?"]))
HEXADECIMAL = re.compile(r"-?0x[0-9a-f.]+p[-+][0-9]+")


def check_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(
            "name must be a C identifier: an ASCII letter, and then letters, digits or "
            f"underscores; got {name!r}."
        )
    if TAKEN.fullmatch(name):
        raise ValueError(
            f"C or its maths library has taken the name {name!r}. Try '{name}_approx'."
        )


def quoted(value: Any) -> str:
    """Return a user's name as one line of ASCII, which cannot end a comment or form a trigraph."""
    return re.sub(r"\*|(?<=\?)\?", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(str(value)))


def rounded(values: Any, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = np.asarray(values).astype(dtype)
    if np.isinf(result).any():
        raise ValueError(f"The model has numbers too large for {dtype}. Change the units.")
    return result


def literal(value: Any) -> str:
    """Return a NumPy scalar as an exact constant.

    A compiler may read a decimal in more precision than its type has (C99, 5.2.4.2.2), which gives
    another number.
    """
    if value.dtype.kind in "iu":
        return str(value)
    if np.isnan(value):
        return "NAN"
    return re.sub(r"\.?0*p", "p", float(value).hex()) + "f" * (value.dtype == np.float32)


def glossed(line: str) -> str:
    """Repeat a line's constants in decimal, for the reader."""
    decimals = [f"{float.fromhex(found):.7g}" for found in HEXADECIMAL.findall(line)]
    return f"{line}  // {', '.join(decimals)}" if decimals else line


def plus(value: Any) -> str:
    """Return the text that adds a constant, which is none for zero."""
    return f" {'-' if value < 0 else '+'} {literal(abs(value))}" if value else ""


def table(name: str, values: np.ndarray) -> str:
    """Declare a constant array of any shape."""
    whole = "int" if abs(values).max() <= LARGEST_INT else "long"
    kind = {**C_TYPES, "uint8": "unsigned char"}.get(values.dtype.name, whole)
    sizes = "".join(f"[{size}]" for size in values.shape)
    declaration = f"static const {kind} {name}{sizes} = {_braced(values)};"
    return textwrap.fill(declaration, 96, subsequent_indent="    ", break_on_hyphens=False)


def _braced(values: Any) -> str:
    return f"{{{', '.join(map(_braced, values))}}}" if values.ndim else literal(values)
