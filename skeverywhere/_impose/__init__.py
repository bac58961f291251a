"""Fits under requirements on a whole domain."""
