"""Nested parameters through a dict of constraints."""

from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator

from skeverywhere._core.parameters import Configurable
from skeverywhere._estimators.validation import warn_if_no_bound

_CLASS_BEHIND = {
    "mlp": "MLP()",
    "kernel": "Kernel()",
    "spline": "Spline()",
    "boosting": "Boosting()",
    "adam": "Adam()",
    "lbfgs": "LBFGS()",
    "reweight": "Reweight()",
}


class NestedParameters(Configurable):
    """Makes `constraints__name` and `constraints__name__gamma` parameters, as a search needs."""

    tolerance: Any
    constraints: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters, with those of the named constraints.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include nested parameters.

        Returns
        -------
        dict
            Parameters by name.
        """
        parameters = super().get_params(deep=deep)
        if deep and isinstance(self.constraints, Mapping):
            for name, constraint in self.constraints.items():
                parameters[f"constraints__{name}"] = constraint
                inner = constraint.get_params() if isinstance(constraint, BaseEstimator) else {}
                parameters.update({f"constraints__{name}__{k}": v for k, v in inner.items()})
        return parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters, such as `gamma` or `constraints__name__gamma`.

        Parameters
        ----------
        **params : dict
            Parameters by name.

        Returns
        -------
        self
            The estimator.
        """
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        if "gamma" in params and "tolerance" not in params:  # All that is seen of a grid search.
            warn_if_no_bound(self.tolerance)
        # Shorter keys first, so that an object is replaced before its parameters are set.
        for key in sorted((key for key in params if "__" in key), key=lambda k: k.count("__")):
            owner, _, rest = key.partition("__")
            current = getattr(self, owner, None)
            if owner == "constraints":
                self._set_constraint(rest, params[key])
            elif isinstance(current, str):
                remedy = _CLASS_BEHIND.get(current, "an object that has it")
                raise ValueError(
                    f"Cannot set {key}, since {owner}={current!r} is a string: pass {remedy}."
                )
            else:
                super().set_params(**{key: params[key]})
        return self

    def _set_constraint(self, key: str, value: Any) -> None:
        name, _, rest = key.partition("__")
        if name not in (self.constraints or {}):
            raise ValueError(
                f"There is no constraint {name!r}; the names are {list(self.constraints or {})}."
            )
        if rest:
            self.constraints[name].set_params(**{rest: value})
        else:
            self.constraints = {**self.constraints, name: value}
