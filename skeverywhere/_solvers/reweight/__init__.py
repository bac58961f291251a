"""The solver for any scikit-learn estimator that takes sample weights."""
