"""Losses of one row. Outputs `z` always have shape (n_rows, n_outputs)."""
