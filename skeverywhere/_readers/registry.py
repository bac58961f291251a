"""From a fitted model to its form. A reader registers itself for the classes that it knows."""

from collections.abc import Callable
from typing import Any, TypeVar

from skeverywhere._forms.base import Form, Unread

Reader = TypeVar("Reader", bound=Callable[[Any], Form])

BLACK_BOX = (
    "The model is a black box, which can be searched but not proved. For a proof, fit a "
    "skeverywhere estimator with the requirement among its constraints."
)
_READERS: dict[tuple[str, str], Callable[[Any], Form]] = {}


def reads(package: str, *names: str) -> Callable[[Reader], Reader]:
    """Register a reader for these classes of a package, which need not be installed."""

    def register(reader: Reader) -> Reader:
        _READERS.update({(package, name): reader for name in names})
        return reader

    return register


def form_of(model: Any) -> Form:
    """Read a model. A subclass may do anything, so its class must be registered itself."""
    reader = _READERS.get((type(model).__module__.partition(".")[0], type(model).__name__))
    return Unread(BLACK_BOX) if reader is None else reader(model)
