"""What the gradient-based solvers, adam and lbfgs, have in common."""
