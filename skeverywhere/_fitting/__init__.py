"""From a spec and rows to results. Nothing here knows the estimators."""
