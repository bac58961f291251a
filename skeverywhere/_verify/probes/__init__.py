"""The questions that requirements ask of a model."""
