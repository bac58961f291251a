"""Verdicts on a whole domain: what a requirement asks, the search, and the proof."""
