"""The exact solver of convex problems with models that are linear in their parameters."""
