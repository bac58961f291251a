"""A fit or a proof leaves alone what other threads share."""

import ast
from pathlib import Path

import numpy as np
import torch

from skeverywhere._core.rows import as_tensor

PACKAGE = Path(__file__).parents[1] / "skeverywhere"


def test_no_function_changes_the_filters_of_warnings():
    """Two threads that leave `catch_warnings` out of order keep a filter on for good."""
    found = [
        f"{path.name}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if getattr(node, "attr", "") in ("catch_warnings", "filterwarnings", "simplefilter")
    ]
    assert not found


def test_a_read_only_array_is_viewed_without_a_warning():
    array = np.arange(6.0).reshape(2, 3).T
    array.flags.writeable = False
    torch.set_warn_always(True)
    try:
        tensor = as_tensor(array)
    finally:
        torch.set_warn_always(False)
    assert (tensor.data_ptr(), tensor.tolist()) == (array.ctypes.data, array.tolist())
    assert not array.flags.writeable
