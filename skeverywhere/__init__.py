"""scikit-learn estimators that bound the error on every row."""

__version__ = "0.1.0"
