"""Plots, as Display classes in the manner of scikit-learn."""
