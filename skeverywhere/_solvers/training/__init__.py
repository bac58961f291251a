"""What adam and lbfgs have in common. Boosting borrows the scales and the validation split."""
