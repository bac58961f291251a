"""Each form in ONNX, from its inputs to its outputs before any clipping or link."""

import math
from collections.abc import Callable
from functools import partial, reduce, singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import BSpline

from skeverywhere._estimators.raw_columns import RawColumns
from skeverywhere._forms.additive import Line, SplineExpansion
from skeverywhere._forms.base import Form
from skeverywhere._forms.polynomial import ChebyshevSeries
from skeverywhere._forms.spline_basis import CurveBasis
from skeverywhere._forms.trees import TreeEnsemble
from skeverywhere.export.onnx_graph import ML, Graph, Value
from skeverywhere.export.splines import as_curve
from skeverywhere.export.trees import exact_splits

LARGEST = np.finfo(np.float64).max
BRANCH_LEQ, BRANCH_MEMBER = 0, 6

Inputs = Callable[[RawColumns], Value]  # Writes the inputs that a reading of the columns gives.


@singledispatch
def outputs_of(form: Form, graph: Graph, columns: RawColumns, inputs: Inputs) -> Value:
    """Write the outputs, of shape (n, n_outputs)."""
    raise NotImplementedError


@outputs_of.register
def _(form: Line, graph: Graph, columns: RawColumns, inputs: Inputs) -> Value:
    return graph("Add", graph("MatMul", inputs(columns), form.coef.T), form.intercept)


@outputs_of.register
def _(form: ChebyshevSeries, graph: Graph, columns: RawColumns, inputs: Inputs) -> Value:
    t = graph("Div", graph("Sub", inputs(columns), form.center), form.scale)
    T, twice = [graph("Add", graph("Mul", t, 0.0), 1.0), t], graph("Add", t, t)
    while len(T) <= form.exponents.max():
        T.append(graph("Sub", graph("Mul", twice, T[-1]), T[-2]))
    # Every term's first factor, then its second, and so on. The rest of a term's factors are T_0.
    n_factors = np.count_nonzero(form.exponents, axis=1).max(initial=1)
    axes = np.argsort(form.exponents == 0, axis=1, kind="stable")[:, :n_factors]
    places = np.take_along_axis(form.exponents, axes, axis=1) * len(form.center) + axes
    factors = map(partial(graph.columns, graph("Concat", *T, axis=1)), places.T)
    terms = reduce(partial(graph, "Mul"), factors)
    return graph("Add", graph("MatMul", terms, form.coef.T), form.intercept)


class Pieces(NamedTuple):
    """An input's features as polynomials: before its knots, between them, after, and if missing."""

    coef: np.ndarray  # (degree + 1, n_pieces, n_features)
    piece: Value
    distance: Value  # From the start of the piece.

    @classmethod
    def of(cls, graph: Graph, basis: CurveBasis, x: Value) -> "Pieces":
        edges = np.unique(basis.knots)
        spline = BSpline.construct_fast(basis.knots, basis.coefficients, basis.degree)
        coef = np.zeros((basis.degree + 1, len(edges) + 2, basis.size))
        for order in range(basis.degree + 1):
            coef[order, 1:-2] = spline(edges[:-1], order) / math.factorial(order)
        coef[0, [0, -2, -1]] = basis(np.array([edges[0], edges[-1], np.nan]))
        if basis.continues:
            coef[1, [0, -2]] = basis.end_slopes
        is_missing, starts = graph("IsNaN", x), np.r_[edges[0], edges, 0.0][:, None]
        piece = graph.rank(x, edges, "GreaterOrEqual")
        piece = graph("Where", is_missing, np.int64(len(edges) + 1), piece)
        distance = graph("Where", is_missing, 0.0, graph("Sub", x, graph.rows(starts, piece)))
        return cls(coef, piece, graph("Clip", distance, -LARGEST, LARGEST))

    def times(self, graph: Graph, weights: np.ndarray) -> Value:
        """Return the first features times a matrix, by Horner's rule."""
        total, *others = (
            graph.rows(c[:, : len(weights)] @ weights, self.piece) for c in self.coef[::-1]
        )
        for coef in others:
            total = graph("Add", graph("Mul", total, self.distance), coef)
        return total


@outputs_of.register
def _(form: SplineExpansion, graph: Graph, columns: RawColumns, inputs: Inputs) -> Value:
    t, features, effects = inputs(columns), form.features, []
    bases = enumerate(map(as_curve, features.bases))
    pieces = [Pieces.of(graph, basis, graph.columns(t, [i])) for i, basis in bases]
    for (own, shape, scale), span in zip(features.effects, features.spans, strict=True):
        weights = scale * form.coef[:, span].T
        effect, width = pieces[own[0]].times(graph, weights.reshape(shape[0], -1)), weights.size
        for i, before, rank in zip(own[1:], shape, shape[1:], strict=False):
            width //= before
            margin = graph("Unsqueeze", pieces[i].times(graph, np.eye(rank)), np.array([1]))
            tensor = graph("Reshape", effect, np.array([-1, rank, width // rank]))
            effect = graph("Squeeze", graph("MatMul", margin, tensor), np.array([1]))
        effects.append(effect)
    return reduce(partial(graph, "Add"), [*effects, graph.constant(form.intercept)])


@outputs_of.register
def _(form: TreeEnsemble, graph: Graph, columns: RawColumns, inputs: Inputs) -> Value:
    splits, columns = exact_splits(form, columns)
    modes = np.full(len(splits.feature), BRANCH_LEQ, dtype=np.uint8)
    modes[list(splits.categories)] = BRANCH_MEMBER
    members = [x for _, labels in sorted(splits.categories.items()) for x in (*labels, np.nan)]
    attributes: dict[str, Any] = {"membership_values": np.array(members)} if members else {}
    lists = {
        "tree_roots": splits.roots,
        "nodes_featureids": splits.feature,
        "nodes_missing_value_tracks_true": splits.missing_left,
        "leaf_targetids": splits.output,
    }
    for side, child in {"true": splits.left, "false": splits.right}.items():
        lists[f"nodes_{side}leafs"] = child < 0
        lists[f"nodes_{side}nodeids"] = np.where(child < 0, ~child, child)
    attributes |= {name: values.astype(int).tolist() for name, values in lists.items()}
    attributes |= {"nodes_modes": modes, "nodes_splits": splits.threshold}
    return graph(
        "TreeEnsemble",
        inputs(columns),
        domain=ML,
        n_targets=form.n_outputs,
        leaf_weights=splits.value,
        **attributes,
    )
