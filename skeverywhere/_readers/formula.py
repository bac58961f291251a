"""Reads a Python function as a formula, by calling it on a placeholder for one row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skeverywhere._forms.formula.steps import Formula
from skeverywhere._readers.placeholders import Array, Frame, Symbol, unwrapped
from skeverywhere._readers.tape import Tape
from skeverywhere._table.domain import Domain

BLACK_BOX = "The function is a black box, so a larger error may exist. A proof cannot follow {}."


def trace(function: Callable[[Any], Any], domain: Domain) -> Formula | str:
    """Return the formula that a function computes, or why there is none.

    A function may treat a placeholder unlike real rows, so compare the formula with its values.

    Examples
    --------
    >>> domain = Domain.of(np.array([[0.0], [1.0]]))
    >>> [step.name for step in trace(lambda X: np.exp(-X[:, 0]), domain).steps]
    ['column', 'negative', 'exp']
    >>> trace(lambda X: np.floor(X[:, 0]), domain)
    'The function is a black box, so a larger error may exist. A proof cannot follow floor.'
    """
    for axis in domain.axes:
        if axis.has_labels or axis.missing or axis.dtype == "bool":
            return BLACK_BOX.format(f"column {axis.key!r}, which does not hold just numbers")
    tape = Tape()
    row = np.array([[Symbol(tape, tape.column(j)) for j in range(len(domain.axes))]])
    rows = Array(tape, row) if domain.container == "numpy" else Frame(tape, row, domain.keys)
    try:
        with np.errstate(all="ignore"):
            (result,) = np.asarray(unwrapped(function(rows)), dtype=object).ravel()
        formula = tape.formula(Symbol.of(tape, result).position)
    except AttributeError as error:
        return BLACK_BOX.format(tape.refusal or f"the attribute {error.name!r}")
    except (Exception, SystemExit) as error:  # It was written for numbers, and owes us nothing.
        return BLACK_BOX.format(tape.refusal or f"it: a placeholder gave {error!r:.200}")
    finally:
        tape.close()
    # The function may have caught a refusal, and gone another way.
    return BLACK_BOX.format(tape.refusal) if tape.refusal else formula
