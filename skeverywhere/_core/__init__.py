"""The problem as solvers see it, and the certificate of its solution."""
