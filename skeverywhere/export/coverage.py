"""Which models a writer covers."""

from collections.abc import Container
from itertools import product
from typing import Any

from skeverywhere._estimators.unwrap import METHODS, layers
from skeverywhere._fitting.result import Result
from skeverywhere._forms.base import Form, unclipped
from skeverywhere._readers.registry import form_of

KNOWN = {"sklearn", "skeverywhere", "imblearn"}  # The last one's Pipeline only skips its samplers.


def check_predicts_as_usual(estimator: Any) -> None:
    """Refuse an estimator or a wrapper that overrides how the fitted function predicts."""
    for layer, method in product(layers(estimator), sorted(METHODS)):
        owners = [each for each in (layer, *type(layer).__mro__) if method in vars(each)]
        are_known = [each is not layer and _package(each) in KNOWN for each in owners]
        if any(are_known) and not are_known[0]:
            raise ValueError(
                f"{type(layer).__name__} has a {method} of its own, which an export would leave "
                "out. Export a model without it, and repeat that change where the export runs."
            )


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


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
