"""Moves a fitted form's leaves or coefficients as little as it takes to meet some requirements."""
