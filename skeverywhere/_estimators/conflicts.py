"""The wording of a conflict between hard constraints."""

import numpy as np

from skeverywhere._core.problem import ERROR_BOUND, Conflict
from skeverywhere.exceptions import InfeasibleToleranceError

ELSEWHERE = "on other ranks"


def listed(rows: np.ndarray) -> str:
    shown = ", ".join(map(str, rows[:10]))
    return shown + (f" and {len(rows) - 10:,} more" if len(rows) > 10 else "")


def infeasibility_error(
    conflict: Conflict, positions: dict[str, np.ndarray], tolerance: float | np.ndarray, auto: bool
) -> InfeasibleToleranceError:
    """Word a conflict. `positions` holds each owner's conflicting rows, as the user counts them."""
    rows = positions.get(ERROR_BOUND, np.empty(0, dtype=np.intp))
    others = {name: index for name, index in positions.items() if name != ERROR_BOUND}
    named = " and ".join(f"{name!r} (rows {listed(index)})" for name, index in others.items())
    # In a distributed fit, all the conflicting rows may be on other ranks.
    if ERROR_BOUND not in positions and np.isinf(conflict.factor):
        message = (
            f"No model of this kind meets the hard constraints {named or ELSEWHERE}. Loosen one, "
            f"give it a finite gamma, or use a more flexible model.{conflict.reason}"
        )
        return InfeasibleToleranceError(message, rows, np.inf, others)

    if np.ndim(tolerance):
        smallest = conflict.factor
        subject, need = "these tolerances", f"They must grow by a factor above {smallest:.10g}."
    else:
        smallest = conflict.factor * float(tolerance)
        subject = f"tolerance={tolerance:.10g}"
        need = f"The smallest feasible tolerance is at least {smallest:.10g}."
    company = f", together with the constraints {named}" if others else ""
    message = (
        f"No model of this kind meets {subject} on every row. {need} The conflicting rows are "
        f"{listed(rows) or ELSEWHERE}{company}."
        f"{conflict.reason} Raise the tolerance, or use a finite gamma to let some rows miss it."
    )
    if auto:
        message += (
            " tolerance='auto' is a quantile of an ordinary fit's errors, which the worst rows "
            "exceed by design, so it seldom suits gamma=np.inf."
        )
    return InfeasibleToleranceError(message, rows, smallest, others)
