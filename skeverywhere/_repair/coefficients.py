"""A line's coefficients, which are few enough for the active-set method."""

from collections.abc import Sequence

import daqp
import numpy as np
from scipy import sparse

from skeverywhere._forms.additive import Line
from skeverywhere._forms.base import Form, Scope
from skeverywhere._forms.claim import Claim, Indifference
from skeverywhere._forms.single_line import ranges
from skeverywhere._repair.unknowns import Inequalities, Unknowns

RIDGE = 1e-8  # Decides between lines that agree on the rows.
# One-hot columns make the Hessian nearly singular. Without proximal steps, rounding then makes the
# two sides of an equality seem to conflict.
PROXIMAL = 1e-3
NEGLIGIBLE = 1e-10  # Of the outputs' spread. A coefficient with less effect is meant to be zero.


class Coefficients(Unknowns):
    """The values are each output's coefficients and then its intercept."""

    noun, margins = "coefficients", (0.0, 1e-7, 1e-5, 1e-3)

    def __init__(self, line: Line, inputs: np.ndarray, scope: Scope) -> None:
        super().__init__(scope, line.outputs(inputs))
        self._line, self._values = line, np.column_stack([line.coef, line.intercept])
        has_intercept = line.intercept.any()  # Or else it was fitted without one, and stays so.
        mean = inputs.mean(axis=0) * has_intercept
        sizes = np.sqrt(np.square(inputs - mean).mean(axis=0))
        self._ranges = np.fmax(ranges(scope), sizes)
        sizes = np.where(sizes > 1e-6 * self._ranges, sizes, self._ranges)
        sizes[sizes == 0] = 1.0
        # From steps on standardised inputs to the change in one output's values.
        basis = sparse.vstack([sparse.diags_array(1 / sizes), -(mean / sizes)[None]])
        design = (inputs - mean) / sizes
        if has_intercept:
            basis = sparse.hstack([basis, np.eye(len(mean) + 1, 1, -len(mean))])
            design = np.column_stack([design, np.ones(len(design))])
        outputs = np.eye(len(line.coef))
        self._basis = self.spread * sparse.kron(outputs, basis, format="csr")
        gram = design.T @ design / len(design)
        self._hessian = np.kron(outputs, gram + RIDGE * np.eye(len(gram)))

    def values_of(self, form: Form) -> np.ndarray:
        assert isinstance(form, Line)
        return np.column_stack([form.coef, form.intercept]).ravel()

    def at(self, inputs: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
        return self._rows(inputs, 1.0, weights)

    def implying(self, claim: Claim) -> Inequalities:
        conditions = self._line.conditions(claim, self.scope, nearest=False)
        assert conditions is not None and claim.axis is not None
        axis, ones = self.scope.domain.axes[claim.axis], np.ones(len(conditions.rows))
        size = max(self.spread / (axis.high - axis.low), abs(claim.limit))
        rows = self._rows(conditions.rows, 0.0, claim.weights)
        return Inequalities(rows, claim.limit * ones, size * ones)

    def ignoring(self, claim: Indifference) -> Inequalities:
        is_own = np.append(np.isin(self.scope.readout.sources, claim.axes), False)
        index = np.flatnonzero(np.outer(claim.weights, is_own))
        return Inequalities.fixing(np.zeros(self._values.size), index)

    def always(self) -> Inequalities:
        index = np.flatnonzero(np.diff(self._basis.indptr) == 0)  # Intercepts that stay zero.
        return Inequalities.fixing(self._values.ravel(), index)

    def nearest(self, blocks: Sequence[Inequalities]) -> Form | None:
        rows, limits, _ = Inequalities.joined(blocks)
        matrix, room = (rows @ self._basis).toarray(), limits - rows @ self._values.ravel()
        lengths = np.linalg.norm(matrix, axis=1)
        if (room[lengths == 0] < 0).any():
            return None
        matrix, room, lengths = (part[lengths > 0] for part in (matrix, room, lengths))
        step, _, flag, _ = daqp.solve(
            self._hessian,
            np.zeros(len(self._hessian)),
            matrix / lengths[:, None],
            room / lengths,
            primal_tol=1e-11,
            eps_prox=PROXIMAL,
        )
        if flag < 1:
            return None
        values = self._values + (self._basis @ step).reshape(self._values.shape)
        coef = values[:, :-1]
        is_zero = (abs(coef) * self._ranges < NEGLIGIBLE * self.spread) & (self._ranges > 0)
        return type(self._line)(np.where(is_zero, 0.0, coef), values[:, -1])

    def _rows(self, inputs: np.ndarray, one: float, weights: np.ndarray) -> sparse.csr_array:
        design = np.column_stack([inputs, np.full(len(inputs), one)])
        products = np.atleast_2d(weights)[:, :, None] * design[:, None]
        return sparse.csr_array(products.reshape(len(inputs), self._values.size))
