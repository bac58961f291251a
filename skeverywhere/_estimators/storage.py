"""The format of pickled estimators."""

from typing import TypeVar

T = TypeVar("T")

# Raise this when fitted state, or a class inside it, changes. `__setstate__` must then migrate
# every earlier format, and tests/fixtures must gain models of the new one.
FORMAT_VERSION = 1


def new_estimator(cls: type[T], format_version: int) -> T:
    """Begin to unpickle an estimator. This runs before any of its state is read."""
    if format_version > FORMAT_VERSION:
        raise ValueError(
            f"This {cls.__name__} was stored in format {format_version}, and this version of "
            f"skeverywhere reads formats up to {FORMAT_VERSION}. Upgrade skeverywhere to open it."
        )
    return cls.__new__(cls)
