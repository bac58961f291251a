"""Which models a writer covers."""

from collections.abc import Container

from skeverywhere._fitting.result import Result
from skeverywhere._forms.base import Form, unclipped
from skeverywhere._readers.registry import form_of


def exportable(result: Result, forms: Container[type], writer: str) -> Form:
    """Return the fitted function before any clipping, or say why a writer cannot have it."""
    form = unclipped(form_of(result.function))
    if type(form) not in forms:
        raise ValueError(
            f"{writer} covers model='linear', Polynomial, Spline and Boosting; this model is "
            f"{type(result.encoder.model).__name__}. Fit one of those, or approximate this "
            "estimator's predict with one."
        )
    return form
