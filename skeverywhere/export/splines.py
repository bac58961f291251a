"""A spline's effects on curves alone, so that a writer has one kind of basis."""

import numpy as np

from skeverywhere._forms.spline_basis import Basis, CurveBasis


def as_curve(basis: Basis) -> CurveBasis:
    """Return a basis of labels as steps. The first step, at −1, is for a new label."""
    if isinstance(basis, CurveBasis):
        return basis
    knots = np.arange(-1.0, basis.n_labels + 1)
    return CurveBasis(knots, 0, basis(knots[:-1]), basis(np.array([np.nan]))[0])
