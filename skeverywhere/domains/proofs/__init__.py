"""Proofs of claims, with a module for each kind of model."""
