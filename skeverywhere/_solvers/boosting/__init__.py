"""The solver for boosted trees."""
