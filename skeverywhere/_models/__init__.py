"""The kinds of model that an estimator can fit."""
