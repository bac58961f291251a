import ctypes
import re
import shutil
import subprocess
from itertools import count

import numpy as np
import pytest

COMPILER = shutil.which("cc")
FLAGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2", "-ffp-contract=off"]
LOOP = """
void run(const {real} *x, long n, long d, {real} *y)
{{ for (long i = 0; i < n; i++) y[i] = {name}(x + i * d); }}
"""


@pytest.fixture
def compiled(tmp_path):
    if COMPILER is None:
        pytest.skip("needs a C compiler")
    numbers = count()

    def run(source, rows, name="predict", flags=()):
        real = re.search(rf"^(\w+) {name}\(", source, re.MULTILINE)[1]
        library = tmp_path / f"model{next(numbers)}.so"
        command = [COMPILER, *FLAGS, *flags, "-shared", "-fPIC", "-xc", "-", "-o", library, "-lm"]
        subprocess.run(command, input=(source + LOOP.format(**locals())).encode(), check=True)
        x = np.ascontiguousarray(rows, dtype={"float": np.float32, "double": np.float64}[real])
        values = np.empty(len(x), x.dtype)
        ctypes.CDLL(library).run(x.ctypes, *map(ctypes.c_long, x.shape), values.ctypes)
        return values

    return run
