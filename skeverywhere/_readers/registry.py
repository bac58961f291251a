"""From a fitted model to its form. A reader registers itself for the classes that it knows."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from skeverywhere._core.link import IDENTITY, Link
from skeverywhere._forms.base import Form, Unread

BLACK_BOX = (
    "{} is a black box, which can be searched but not proved. A proof reads scikit-learn's linear "
    "models, trees, boosting and perceptrons, LightGBM, XGBoost and skeverywhere's own estimators, "
    "and no subclass of them."
)


class Reading(NamedTuple):
    """A model's form, and how that stands to the model's rows and predictions."""

    form: Form
    # From f to the prediction, or to the second of two classes' probability. None: it is unknown.
    link: Link | None = IDENTITY
    scores: Callable[[Any], np.ndarray] | None = None  # f, unless a usual method returns that.
    steps: tuple[Any, ...] = ()  # What the model itself does to its rows, before the form.
    are_probabilities: bool = False  # Whether f is the probability of each class.
    on_sparse: Callable[[], Form] | None = None  # The form, if sparse rows give another.
    # Returns a copy of the model with the leaves or coefficients of a form of the same shape.
    rewritten: Callable[[Any], Any] | None = None
    names: list[str] | None = None  # Of its columns, if it has them but no `feature_names_in_`.
    splits_at_values: bool = False  # Whether thresholds are training values, and not between two.


Reader = TypeVar("Reader", bound=Callable[[Any], Form | Reading])
_READERS: dict[tuple[str, str], Callable[[Any], Form | Reading]] = {}


def reads(package: str, *names: str) -> Callable[[Reader], Reader]:
    """Register a reader for these classes of a package, which need not be installed."""

    def register(reader: Reader) -> Reader:
        _READERS.update({(package, name): reader for name in names})
        return reader

    return register


def package_of(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def reading_of(model: Any) -> Reading:
    """Read a model. A subclass may do anything, so its class must be registered itself."""
    reader = _READERS.get((package_of(model), type(model).__name__))
    if reader is None:
        return black_box(model)
    found = reader(model)
    return Reading(found) if isinstance(found, Form) else found


def black_box(model: Any) -> Reading:
    return Reading(Unread(BLACK_BOX.format(type(model).__name__)), None)


def form_of(model: Any) -> Form:
    return reading_of(model).form
