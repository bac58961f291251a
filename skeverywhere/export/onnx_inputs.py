"""A model's inputs in ONNX, from the raw columns."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from skeverywhere._estimators.raw_columns import NEW, Lookup, RawColumns
from skeverywhere._table.domain import Axis, Domain
from skeverywhere.export.onnx_graph import ML, Graph, Value

# The first is the one to use. ONNX Runtime makes the others of Python's missing values.
MISSING_TEXTS = ("", "None", "nan", "<NA>")


def declared(layout: Domain, texts: Container[int]) -> dict[str, tuple[type, int]]:
    """Return the type and the width of each input of the graph."""
    kinds = [object if a.labels or j in texts else float for j, a in enumerate(layout.axes)]
    if layout.container == "numpy":
        return {"X": (object if object in kinds else float, len(kinds))}
    return {str(key): (kind, 1) for key, kind in zip(layout.keys, kinds, strict=True)}


def numbers(graph: Graph, columns: RawColumns, given: dict[str, tuple[type, int]]) -> Value:
    """Return the raw columns as one table, in which a label is its position, or −1 if it is new."""
    if given.get("X") == (float, len(columns.layout.axes)):
        return "X"
    parts, is_array = [], columns.layout.container == "numpy"
    for j, axis in enumerate(columns.layout.axes):
        name = "X" if is_array else str(axis.key)
        x = graph.columns(name, [j]) if is_array else name
        if given[name][0] is object:
            x = _from_text(graph, x, axis.labels or (), is_number=j in columns.sources)
        parts.append(x)
    return graph("Concat", *parts, axis=1)


def _from_text(graph: Graph, x: Value, labels: Sequence[object], *, is_number: bool) -> Value:
    codes = dict.fromkeys(MISSING_TEXTS, -2) | {str(label): k for k, label in enumerate(labels)}
    table: dict[str, Any] = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
    found = graph("LabelEncoder", x, domain=ML, default_int64=-1, **table)
    is_missing = graph("Equal", found, np.int64(-2))
    if is_number and not labels:
        found = graph("Where", is_missing, np.array("0"), x)
    return graph("Where", is_missing, np.nan, graph.cast(found, float))


def inputs(graph: Graph, columns: RawColumns, x: Value) -> tuple[Value, list[Value]]:
    """Return the model's inputs, and columns that are NaN where a category is refused, or 0."""
    affine, n_inputs = columns.inputs, len(columns.sources)
    index, (low, high) = affine.column.copy(), np.tile([[-np.inf], [np.inf]], n_inputs)
    pool = [x]
    for i, axis in columns.clamps.items():
        if axis.levels is None:
            low[i], high[i] = axis.low, axis.high
        else:
            pool.append(_snapped(graph, graph.columns(x, [index[i]]), axis))
            index[i] = len(columns.layout.axes) + len(pool) - 2
    raw = graph.columns(graph("Concat", *pool, axis=1), index)
    t = graph.clip(raw, low, high) if columns.clamps else raw
    t = graph("Add", graph("Mul", graph("Sub", t, affine.origin), affine.slope), affine.offset)
    parts = [graph("Where", graph("IsNaN", raw), columns.fill, t)]
    index, width, refusals = np.arange(n_inputs), n_inputs, []
    for j, lookup in columns.lookups.items():
        if len(lookup.inputs):
            code = _code(graph, graph.columns(x, [j]), lookup, columns.layout.axes[j])
            parts.append(graph.rows(lookup.table, code))
            index[lookup.inputs] = width + np.arange(len(lookup.inputs))
            width += len(lookup.inputs)
            if lookup.refused.any():
                refusals.append(graph.rows(np.where(lookup.refused, np.nan, 0.0)[:, None], code))
    return graph.columns(graph("Concat", *parts, axis=1), index), refusals


def _snapped(graph: Graph, x: Value, axis: Axis) -> Value:
    levels = np.array(axis.levels)
    middles = np.append((levels[1:] + levels[:-1]) / 2, np.inf)
    return graph("Where", graph("IsNaN", x), x, graph.rows(levels[:, None], graph.rank(x, middles)))


def _code(graph: Graph, x: Value, lookup: Lookup, axis: Axis) -> Value:
    """Return the row of the lookup's table that each value has."""
    x, n = _snapped(graph, x, lookup.clamp) if lookup.clamp else x, len(lookup.levels)
    if axis.labels is None:
        place = graph.rank(x, np.append(lookup.levels[:-1], np.inf))
        is_known = graph("Equal", graph.rows(lookup.levels[:, None], place), x)
        code = graph("Where", is_known, place, np.int64(NEW))
    else:
        code = graph.cast(x, np.int64)
    return graph("Where", graph("IsNaN", x), np.int64(n), code)
