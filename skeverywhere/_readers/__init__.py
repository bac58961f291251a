"""Reads what another library has fitted, so that a proof can speak of it."""
