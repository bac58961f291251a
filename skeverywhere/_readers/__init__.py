"""Reads fitted models as forms, and fitted preprocessors as readouts."""

from skeverywhere._readers import (  # noqa: F401  They register themselves.
    lightgbm,
    networks,
    own,
    sklearn_linear,
    sklearn_networks,
    sklearn_trees,
    xgboost,
)
