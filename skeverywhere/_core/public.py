"""Public objects go by the paths that users import, in pickles and tracebacks too."""

from collections.abc import Mapping
from typing import Any


def publish(package: Mapping[str, Any]) -> None:
    """Make a package, given as its globals, the home of the classes and functions in `__all__`."""
    for name in package["__all__"]:
        if callable(package[name]):
            package[name].__module__ = package["__name__"]
