"""The public export to ONNX."""

import json
from functools import partial, reduce
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._estimators.unwrap import unwrap
from skeverywhere._fitting.result import Result
from skeverywhere._readers.registry import form_of
from skeverywhere._verify.response import Response
from skeverywhere.box import Box
from skeverywhere.export.coverage import check_predicts_as_usual, exportable
from skeverywhere.export.onnx_forms import outputs_of
from skeverywhere.export.onnx_graph import IR_VERSION, OPSETS, Graph, Value
from skeverywhere.export.onnx_inputs import declared, inputs, numbers

if TYPE_CHECKING:
    import onnx

INVERSE_LINKS = {"identity": "Identity", "log": "Exp"}


def export_onnx(estimator: Any) -> "onnx.ModelProto":
    """Return a linear, polynomial, spline or boosted model in ONNX, with its preprocessing.

    It computes in float64, and clamps the columns and clips the result as the estimator does. It
    needs the extra `skeverywhere[onnx]`.

    Parameters
    ----------
    estimator : estimator
        A fitted constrained estimator, alone or in a pipeline or a search. Steps before the model
        may be scikit-learn's scalers, encoders and SimpleImputer.

    Returns
    -------
    onnx.ModelProto
        It has an input of shape (n, 1) for each raw column, with the column's name: strings for
        text, and float64 for anything else. A model that was fitted on an array has one input, "X",
        which is of strings if any column is text. The output is "prediction", or for a classifier
        "label" and "probabilities". The metadata has the "requirements" with their verdicts, as
        JSON, the "domain" and the "certificate".

    Notes
    -----
    A missing number is NaN, and a missing label is the empty string. ONNX Runtime turns Python's
    missing values into "None", "nan" and "<NA>", so those are missing too. Any of the four that was
    a label in training stays that label.

    A graph cannot raise an error. Where `predict` would, such as for a new label that an encoder
    refuses, the prediction or the probabilities are NaN, and the label means nothing. Infinite
    numbers are not refused. A label in another spelling is a new one. A Pipeline does not record
    the type of a column that it drops, so that input is float64, and any number will do.

    Examples
    --------
    >>> import numpy as np
    >>> from onnxruntime import InferenceSession
    >>> from skeverywhere import PointwiseConstrainedRegressor, export_onnx
    >>> model = PointwiseConstrainedRegressor(None, alpha=0).fit([[0], [1], [2]], [1, 3, 5])
    >>> session = InferenceSession(export_onnx(model).SerializeToString())
    >>> session.run(["prediction"], {"X": np.array([[10.0]])})
    [array([21.])]
    """
    result = unwrap(estimator).result
    check_predicts_as_usual(estimator)
    form, columns = exportable(result, outputs_of.registry, "export_onnx"), RawColumns.of(estimator)
    texts = () if columns.encoding.before else (result.summary or {}).get("texts", ())
    given, returned = declared(columns.layout, texts), _returned(result)
    if taken := given.keys() & {"", *returned}:
        raise ValueError(f"In ONNX, a column cannot have the name {taken.pop()!r}. Rename it.")
    graph, refusals = Graph(given), []

    def write_inputs(reading: RawColumns) -> Value:
        t, found = inputs(graph, reading, numbers(graph, reading, given))
        refusals.extend(found)
        return t

    f = outputs_of(form, graph, columns, write_inputs)
    if np.isfinite(ends := form_of(result.function).output_range).any():
        f = graph.clip(f, *map(float, ends))
    _finish(graph, reduce(partial(graph, "Add"), refusals, f), result)

    helper = graph.onnx.helper

    def info(name: str, kind: Any, *shape: int) -> Any:
        return helper.make_tensor_value_info(name, graph.type_of(kind), ["n", *shape])

    ports = ([info(name, *each) for name, each in side.items()] for side in (given, returned))
    model = helper.make_model(
        helper.make_graph(graph.nodes, type(estimator).__name__, *ports, graph.constants),
        opset_imports=[helper.make_opsetid(*pair) for pair in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="skeverywhere",
        producer_version=import_module("skeverywhere").__version__,
    )
    helper.set_model_props(model, _metadata(result))
    return model


def _classes(result: Result) -> np.ndarray:
    classes = np.array(result.task.labels)
    return classes.astype(object) if classes.dtype.kind == "U" else classes


def _returned(result: Result) -> dict[str, tuple[Any, ...]]:
    """Return the type of each output, and its shape after the rows."""
    task = result.task
    if task.is_classification:
        return {"label": (_classes(result).dtype,), "probabilities": (float, len(task.labels))}
    return {"prediction": (float, task.n_outputs) if task.n_outputs > 1 else (float,)}


def _finish(graph: Graph, f: Value, result: Result) -> None:
    task = result.task
    if not task.is_classification:
        f = f if task.n_outputs > 1 else graph.columns(f, 0)
        graph(INVERSE_LINKS[task.link.name], f, name="prediction")
        return
    logits = f if task.n_outputs > 1 else graph("Mul", f, np.array([0.0, 1.0]))
    graph("Softmax", logits, axis=1, name="probabilities")
    graph("Gather", _classes(result), graph("ArgMax", logits, axis=1, keepdims=0), name="label")


def _metadata(result: Result) -> dict[str, str]:
    domain, response, found = result.encoder.domain, Response.of(result.task), {}
    for name, requirement in (result.requirements or {}).items():
        assert domain is not None
        verdict = result.certificate.verdicts[name]
        found[name] = {
            "requirement": " ".join(repr(requirement).split()),
            "statement": requirement._statement(domain, response),
            "verdict": verdict.status,
            "details": repr(verdict),
        }
    metadata = {"requirements": json.dumps(found), "certificate": repr(result.certificate)}
    return metadata if domain is None else metadata | {"domain": repr(Box._from_domain(domain))}
