"""Reads fitted models as forms, and fitted preprocessors as readouts."""

from skeverywhere._readers import lightgbm, networks, own  # noqa: F401  They register themselves.
