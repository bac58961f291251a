"""The base of every public object that has parameters."""

import functools
import inspect
from typing import Any

from sklearn.base import BaseEstimator


class Configurable(BaseEstimator):
    """A `BaseEstimator` whose old pickles gain the parameters that were added since."""

    @classmethod
    @functools.cache
    def _defaults(cls) -> dict[str, Any]:
        """Return the defaults of our own class, which a user's subclass may not repeat."""
        ours = next(base for base in cls.__mro__ if base.__module__.split(".")[0] == "skeverywhere")
        parameters = inspect.signature(ours).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(self._defaults() | state)
