"""Numbers, tables and names as C99 reads them."""

import json
import re
import textwrap
from typing import Any

import numpy as np

C_TYPES = {"float32": "float", "float64": "double"}
KEYWORDS = """asm auto bool break case char const continue default do double else enum extern false
float for goto if inline int linux long main register restrict return short signed sizeof static
struct switch true typedef typeof union unix unsigned void volatile while"""
# Compilers know these without a header, also with a prefix for complex or a suffix for the type.
MATH = """abs a?(cos|sin|tan)h? arg atan2 cbrt ceil conj copysign drem erfc? exp(2|10|m1)? fabs fdim
finite floor fma fmax fmin fmod fpclassify frexp hypot ilogb imag [jy][01n] ldexp [lt]?gamma
l?l?(abs|rint|round) log(2|10|1p|b)? modf nan nearbyint next(after|toward) pow proj real remainder
remquo scalbl?n? signbit significand sqrt trunc"""
LIBRARY = """abort alloca (c|m|re)alloc exit fork free fwrite f?put(c|s|char) imaxabs r?index
v?(f|s|sn)?(printf|scanf) mem(chr|cmp|cpy|move|set) strn?(cat|cmp|cpy|dup|len) str(r?chr|c?spn|str)
strpbrk strftime tow?(lower|upper) isw?(alnum|alpha|blank|cntrl|x?digit|graph|lower|print|punct)
isw?(space|upper) is(finite|inf|nan|normal|unordered) is(greater|less|lessgreater)(equal)?
(float|double)_t math_errhandling NAN INFINITY (FP|HUGE|M|MATH)_.*"""
TAKEN = re.compile(
    "|".join([*f"{KEYWORDS} {LIBRARY}".split(), f"c?({'|'.join(MATH.split())})[fl]?"])
)


def check_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(
            "name must be a C identifier: an ASCII letter, and then letters, digits or "
            f"underscores; got {name!r}."
        )
    if TAKEN.fullmatch(name):
        raise ValueError(f"C or its library has taken the name {name!r}. Try '{name}_approx'.")


def quoted(value: Any) -> str:
    """Return a user's name as one line of ASCII, which cannot end a comment or form a trigraph."""
    return re.sub(r"\*|(?<=\?)\?", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(str(value)))


def literal(value: Any) -> str:
    """Return the shortest constant that a compiler reads back as this NumPy scalar."""
    if value.dtype.kind == "i":
        return str(value)
    return repr(float(np.format_float_scientific(value))) + "f" * (value.dtype == np.float32)


def plus(value: Any) -> str:
    """Return the text that adds a constant, which is none for zero."""
    return f" {'-' if value < 0 else '+'} {literal(abs(value))}" if value else ""


def table(name: str, values: np.ndarray) -> str:
    """Declare a constant array of any shape."""
    kind = C_TYPES.get(values.dtype.name, "int")
    sizes = "".join(f"[{size}]" for size in values.shape)
    declaration = f"static const {kind} {name}{sizes} = {_braced(values)};"
    return textwrap.fill(declaration, 96, subsequent_indent="    ", break_on_hyphens=False)


def _braced(values: Any) -> str:
    return f"{{{', '.join(map(_braced, values))}}}" if values.ndim else literal(values)
