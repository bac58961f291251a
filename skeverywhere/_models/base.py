"""What an estimator needs from a kind of model."""

from typing import Any

from skeverywhere._core.parameters import Configurable
from skeverywhere._core.rows import Rows, numeric_rows


class Model(Configurable):
    """A kind of model, before fitting. Solvers know the subclasses that they can train."""

    _is_tabular = True  # Raw rows form a table, whose columns can be counted and named.
    _accepts_sparse = True
    _accepts_nan = False
    _reads_domain = False  # Its rows are the coordinates of `Problem.domain`.
    _warns_outside_domain = False
    _meets_origin = False  # Whether, without an intercept, it is zero there.
    _alpha: float | None = None  # What it uses in place of the estimator's alpha.
    _when_infeasible = ""  # A sentence on how to make the model more flexible.
    _ignores: tuple[str, ...] = ()  # Parameters of the estimator that must keep their defaults.

    def _validate(self) -> None:
        """Raise a ValueError that names a bad parameter."""

    def _keeps_directions(self, *, is_encoded: bool, has_swaps: bool) -> bool:
        """Say whether directions that hold on the domain go on beyond it.

        `is_encoded` says whether the column of some direction is read as labels, and `has_swaps`
        whether `Indifferent` is asked at a tolerance above zero.
        """
        return False

    def _n_weights(self, rows: Rows) -> float:
        """Return about how many weights each row meets, for the choice of a device."""
        return rows.data.size / len(rows)

    def _rows(self, X: Any) -> Rows:
        """Check preprocessed rows and wrap them."""
        return numeric_rows(X)
