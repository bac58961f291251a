"""Formulas, and the bound on a model's error against one, by Taylor models."""
