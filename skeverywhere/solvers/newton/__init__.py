"""The exact solver of convex problems with linear and kernel models."""
