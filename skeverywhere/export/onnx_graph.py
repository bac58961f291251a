"""A list of ONNX nodes, written as calls."""

from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np

from skeverywhere._core.extras import require

ML = "ai.onnx.ml"
OPSETS, IR_VERSION = {"": 19, ML: 5}, 10

Value = str  # The name of a tensor.


class Graph:
    """`graph("Add", a, 1.0)` adds a node, and returns its output. What is no name is a constant."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.onnx = require("onnx", "export_onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        names = set(taken)
        self._names = (name for k in count() if (name := f"v{k}") not in names)

    def __call__(
        self, operator: str, *inputs: Any, name: str = "", domain: str = "", **attributes: Any
    ) -> Value:
        names = [each if isinstance(each, Value) else self.constant(each) for each in inputs]
        given = {k: self._tensor(v) if type(v) is np.ndarray else v for k, v in attributes.items()}
        name = name or next(self._names)
        self.nodes.append(
            self.onnx.helper.make_node(operator, names, [name], domain=domain, **given)
        )
        return name

    def constant(self, values: Any) -> Value:
        self.constants.append(self._tensor(np.asarray(values), name := next(self._names)))
        return name

    def type_of(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def cast(self, x: Value, dtype: Any) -> Value:
        return self("Cast", x, to=self.type_of(dtype))

    def columns(self, x: Value, index: Any) -> Value:
        return self("Gather", x, np.asarray(index, dtype=np.int64), axis=1)

    def rows(self, table: np.ndarray, index: Value) -> Value:
        """Look up a table of shape (k, m) at an index of shape (n, 1), which gives (n, m)."""
        return self("GatherND", table, index)

    def rank(self, x: Value, edges: np.ndarray, test: str = "Greater") -> Value:
        """Count the edges that each number of a column has passed."""
        return self("ReduceSum", self.cast(self(test, x, edges), np.int64), np.array([1]))

    def clip(self, x: Value, low: Any, high: Any) -> Value:
        """Unlike the operator, this keeps NaN."""
        x = self("Where", self("Less", x, low), low, x)
        return self("Where", self("Greater", x, high), high, x)

    def _tensor(self, values: np.ndarray, name: str | None = None) -> Any:
        values = values.astype(object) if values.dtype.kind == "U" else values
        return self.onnx.numpy_helper.from_array(values, name)
